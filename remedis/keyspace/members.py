"""A server as a member of its group: what it says of itself, and which hosts the addresses that it names stand for."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from remedis.core.errors import CommandError, Failure, Loading, TransientError
from remedis.core.text import did_you_mean
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host, is_port
from remedis.keyspace.cluster import Node, read_nodes
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict, parse_fields
from remedis.server.network import Network
from remedis.server.session import Session

_ASKED_AT_ONCE = 64

Address = tuple[str, int]


@dataclass(frozen=True, eq=False)
class Member:
    """One server, and what it said at one moment. If it said nothing, `problem` has the reason."""

    host: Host
    run_id: str = ""
    info: dict[str, str] = field(default_factory=dict)  # of INFO: at least replication and persistence
    nodes: list[Node] = field(default_factory=list)  # its view of its cluster; empty outside one
    sentinels: Sequence[Host] = ()  # the selected ones that name it as their primary
    untied: Sequence[str] = ()  # a server of each other group that only the inventory's groups connect with its own
    connection: ReadOnlyServer | None = None  # in the picture of a group
    ports: frozenset[int] = frozenset()  # those that it listens on or announces, where they were asked for
    hearsay: Node | None = None  # another node's line for it
    problem: str = ""
    refuses_us: bool = False  # it has answered with an error, and so is alive
    _databases: dict[int, ReadOnlyServer] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """Its host's name: the one in the inventory, or its address if it is not listed."""
        return self.host.name

    @property
    def server(self) -> ReadOnlyServer:
        """Its connection. Raises TransientError if it has none."""
        if not self.connection:
            raise TransientError(f"{self.name} does not answer")
        return self.connection

    @property
    def replication(self) -> dict[str, str]:
        """Its INFO, which has at least the replication section."""
        return self.info

    @cached_property
    def node(self) -> Node | None:
        """Its own line of CLUSTER NODES, or else another node's line for it. None if there is neither."""
        return next((node for node in self.nodes if "myself" in node.flags), self.hearsay)

    @property
    def own(self) -> Node:
        """Its entry in CLUSTER NODES, like `node`, but never None. Use it only for a member of a cluster."""
        assert self.node
        return self.node

    @property
    def id(self) -> str:
        """Its node id, which outlives a restart. Outside a cluster, its run id."""
        return self.node.id if self.node else self.run_id

    @property
    def is_primary(self) -> bool:
        """Whether it is a primary, by its INFO or, if it did not answer, by another node's CLUSTER NODES."""
        if "role" in self.info:
            return self.info["role"] == "master"
        return bool(self.node and self.node.is_primary)

    @property
    def is_loading(self) -> bool:
        """Whether it is loading its data."""
        return self.info.get("loading") == "1"

    @property
    def is_healthy(self) -> bool:
        """Whether it has a connection, has loaded its data, and is a primary or a replica whose link is up."""
        is_linked = self.is_primary or self.info.get("master_link_status") == "up"
        return bool(self.connection and is_linked and not self.is_loading)

    @property
    def is_catching_up(self) -> bool:
        """Whether it is loading its data, or in a full sync."""
        return self.is_loading or self.info.get("master_sync_in_progress") == "1"

    @property
    def is_handing_over(self) -> bool:
        """Whether it is in the middle of a FAILOVER, and so holds all writes."""
        return self.info.get("master_failover_state", "no-failover") != "no-failover"

    @property
    def is_detached(self) -> bool:
        """Whether it is a replica of port 0, and so follows no server.

        `repair` puts a stray primary in this state while it saves that server's data.
        """
        return self.info.get("master_port") == "0"

    @property
    def keys(self) -> int:
        """The number of keys in all databases. It is 0 unless `info` includes the keyspace section."""
        return self._sum_over_databases("keys")

    @property
    def lasting_keys(self) -> int:
        """The number of keys without a TTL. It is 0 unless `info` includes the keyspace section."""
        return self.keys - self._sum_over_databases("expires")

    @property
    def has_replicas(self) -> bool:
        """Whether a replica is connected to it, or in a cluster is assigned to it."""
        return any(node.primary_id == self.id for node in self.nodes) if self.nodes else bool(replicas_in(self.info))

    @property
    def replication_id(self) -> str:
        """The id that a primary shares with the replicas that have synchronised with it."""
        return self.info.get("master_replid", self.run_id)

    @property
    def offset(self) -> int:
        """Its replication offset, or 0 if it has not said."""
        return int(self.info.get("master_repl_offset", 0))

    @property
    def histories(self) -> list[str]:
        """Its replication id and, if it has one, the id that it had before the last promotion."""
        return [each for each in (self.replication_id, self.info.get("master_replid2", "")) if each.strip("0")]

    @property
    def keyspace_id(self) -> str:
        """An id that all members of its keyspace share: the cluster's lowest node id, or else the replication id."""
        # An entry without an address is not passed on, so nodes that have joined since do not know it.
        return next((node.id for node in self.nodes if node.has_address), self.replication_id)

    @property
    def followed_address(self) -> Address:
        """The host and port by which this replica reaches its primary, from its INFO."""
        return self.info["master_host"], int(self.info["master_port"])

    def _sum_over_databases(self, count: str) -> int:
        """Return the total over all databases of the INFO keyspace field named `count`, such as 'keys'."""
        return sum(int(parse_fields(line)[count]) for name, line in self.info.items() if re.fullmatch(r"db\d+", name))

    def database(self, db: int) -> ReadOnlyServer:
        """Return a connection to one of its databases, and reuse it at the next call."""
        if db == self.server.db:
            return self.server
        if db not in self._databases:
            self._databases[db] = self.server.another_connection(db)
        return self._databases[db]

    def databases(self) -> list[ReadOnlyServer]:
        """Return a connection to database 0, and one to each other that holds keys now."""
        return [self.database(db) for db in sorted({0, *self.server.databases()})]

    def primary(self, fleet: Fleet) -> Host:
        """Return the host that this replica follows, or raise Failure if it is detached.

        If the inventory lacks that address, this may connect to listed hosts to find the one that is meant.
        """
        followed = (node for node in self.nodes if node.id == self.own.primary_id and node.has_address)
        if node := next(followed, None):
            return node_host(node, self.host, fleet)
        if self.is_detached:
            raise Failure(f"{self.name} follows no server. If `remedis repair` was cut off, run it again")
        address = self.followed_address

        def is_it(other: Member) -> bool:
            """Return whether `other` is the server that this replica follows, by replication id and role or port."""
            made_its_history = other.is_primary and other.replication_id == self.replication_id
            return made_its_history or (self._shares_data_with(other) and address[1] in other.ports)

        return _find(fleet, self.host, address, is_it)

    def replicas(self, fleet: Fleet, *, online_only: bool = False) -> list[Host]:
        """Return the hosts of its connected replicas. With `online_only`, leave out those that are still syncing.

        In a cluster, return all its assigned replicas that are not failing, provided that at least one is connected.
        """
        addresses = replica_addresses(self.info, online_only=online_only)
        if self.nodes:
            following = [node for node in self.nodes if node.primary_id == self.id and node.has_address]
            return [node_host(node, self.host, fleet) for node in following if addresses and not node.failing]
        found: list[Host] = []
        for address in addresses:

            def is_it(other: Member, port: int = address[1]) -> bool:
                """Return whether `other` is the replica that INFO lists on `port`: it has this data and that port."""
                return self._shares_data_with(other) and port in other.ports

            found.append(_find(fleet, self.host, address, is_it, taken=found))
        return found

    def peers(self, fleet: Fleet) -> list[Host]:
        """Return the hosts of its cluster's other nodes, or outside a cluster those of its replicas and its primary."""
        if self.nodes:
            others = [node for node in self.nodes if node.has_address and "myself" not in node.flags]
            return [node_host(node, self.host, fleet) for node in others]
        follows_a_port = not self.is_primary and is_port(self.followed_address[1])
        return [*self.replicas(fleet), *([self.primary(fleet)] if follows_a_port else [])]

    def _shares_data_with(self, other: "Member") -> bool:
        """Return whether `other` is a different process whose replication id is this one's current or previous id.

        The previous id counts because `other` may have been asked before the last failover.
        """
        history = self.replication_id, self.info.get("master_replid2")
        return other.run_id != self.run_id and other.replication_id in history


class _Directory:
    """Finds the host of a server that another one names by an address.

    Behind NAT, a port-forward or a sidecar, and where a server has two ports, the inventory has another address for
    it. So listed hosts are asked who they are: those near the server that named it first, and each once.
    """

    def __init__(self) -> None:
        """Start with empty caches, by host and by address, which threads share under a lock."""
        self._lock = threading.Lock()
        self._answers: dict[str, Member | None] = {}  # by host
        self._found_at: dict[Address, list[Host]] = defaultdict(list)

    def find(
        self, fleet: Fleet, namer: Host, address: Address, is_it: Callable[[Member], bool], taken: Collection[Host] = ()
    ) -> Host:
        """Return the host that the server `namer` means by an address, leaving out the hosts in `taken`.

        That is the listed host at the address, else a listed one whose answer `is_it` accepts, else an unlisted host.
        To find the second kind, it connects to listed hosts: earlier matches for the address first, then those in the
        smallest group of `namer`, then the rest. Their answers and the match are remembered.
        """
        guess = fleet.locate(namer, *address)
        excluded = {namer.name, *(host.name for host in taken)}
        if guess.listed and guess.name not in excluded:
            return guess
        listed = [host for host in fleet.usable if host.name not in excluded and not host.sentinel_service]
        group = min(namer.groups, key=lambda name: len(fleet.groups.get(name, ())), default="all")
        near = set(fleet.groups.get(group, ()))

        def among(hosts: Sequence[Host]) -> Host | None:
            """Return the one of these hosts whose answer `is_it` accepts, a primary if there are several, or None.

            Hosts that have not been asked who they are yet are asked first.
            """
            self._ask([host for host in hosts if host.name not in self._answers])
            fitting = [answer for host in hosts if (answer := self._answers[host.name]) and is_it(answer)]
            # Where all listen on one port, a replica's siblings fit as well as its primary does.
            return max(fitting, key=lambda answer: answer.is_primary).host if fitting else None

        with self._lock:
            earlier = [host for host in self._found_at[address] if host in listed]
            if not (found := among(earlier)):
                self._ask(earlier)  # ids change with a restart and a failover
                found = among(earlier) or next((host for host in earlier if not self._answers[host.name]), None)
            found = found or among([host for host in listed if host.name in near])
            is_elsewhere = not found and any(host.name not in near for host in listed)
            if is_elsewhere and (namer.sentinel_service or not among([guess])):
                found = among(listed)
            if found and found not in earlier:
                self._found_at[address].append(found)
        return found or (namer.peer(*address) if guess.listed else guess)

    def _ask(self, hosts: Sequence[Host]) -> None:
        """Connect to the hosts in parallel, and store each in `_answers` as a Member, or None if it fails."""

        def ask(host: Host) -> Member | None:
            """Connect to a host and return it as a Member with its ports, or None if that fails."""
            with suppress(Failure), closing(Session(network)) as session:
                server = session.connect(host.endpoint)
                return replace(identify(host, server), ports=ports_of(server))
            return None

        if hosts:
            with closing(Network()) as network, ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
                self._answers |= zip((host.name for host in hosts), pool.map(ask, hosts), strict=True)


_directories: WeakKeyDictionary[Fleet, _Directory] = WeakKeyDictionary()


def _find(
    fleet: Fleet, namer: Host, address: Address, is_it: Callable[[Member], bool], taken: Collection[Host] = ()
) -> Host:
    """Return the host that the server `namer` means by an address: a listed host if one fits, else an unlisted one.

    `is_it` recognises the server where the inventory has it at another address. Hosts in `taken` are left out.
    """
    return _directories.setdefault(fleet, _Directory()).find(fleet, namer, address, is_it, taken)


def ports_of(server: ReadOnlyServer) -> frozenset[int]:
    """Return the ports that a server listens on or announces: port, tls-port and replica-announce-port, without 0."""
    settings = server.config("*port")
    numbers = [server.about.get("tcp_port"), *map(settings.get, ("port", "tls-port", "replica-announce-port"))]
    return frozenset(int(number) for number in numbers if number) - {0}


def replicas_in(replication: dict[str, str]) -> list[dict[str, str]]:
    """Return the real replicas in INFO's replication section, each with its ip, port, state, offset and lag.

    Clients such as `redis-cli --replica`, which name no port and confirm no offset, are left out.
    A replica on a Unix socket has no port either, but it does confirm an offset.
    """
    listed = [parse_fields(value) for name, value in replication.items() if re.fullmatch(r"slave\d+", name)]
    return [entry for entry in listed if is_port(int(entry["port"])) or int(entry["offset"]) > 0]


def replica_addresses(replication: dict[str, str], *, online_only: bool = False) -> list[Address]:
    """Return the (ip, port) of each replica in INFO's replication section, except those without a TCP port.

    With `online_only`, leave out those that are still syncing.
    """
    replicas = [replica for replica in replicas_in(replication) if replica["state"] == "online" or not online_only]
    return [(replica["ip"], int(replica["port"])) for replica in replicas if is_port(int(replica["port"]))]


def node_host(node: Node, seed_node: Host, fleet: Fleet) -> Host:
    """Return the host of a cluster node, which must have an address. `seed_node` is the host that listed the node.

    If the inventory lacks the node's address, this may connect to listed hosts to find the one with that node id.
    """
    if "myself" in node.flags:
        return seed_node
    # A certificate is more likely to hold the announced name than the address.
    address = (seed_node.endpoint.tls and node.hostname) or node.host, node.port
    return _find(fleet, seed_node, address, lambda other: other.id == node.id)


def watched_host(entry: Mapping[str, Any], sentinel: Host, fleet: Fleet) -> Host:
    """Return the host of the server in `entry`, which is from a Sentinel's SENTINEL MASTER or SLAVES reply.

    If the inventory lacks that address, this may connect to listed hosts to find the one with that run id.
    """
    return _find(fleet, sentinel, address_in(entry), lambda other: other.run_id == entry["runid"].decode())


def address_in(entry: Mapping[str, Any]) -> Address:
    """Return the (ip, port) in a Sentinel's entry for a server, such as its reply to SENTINEL MASTER."""
    return entry["ip"].decode(), int(entry["port"])


def mode_of(server: ReadOnlyServer) -> str:
    """Return 'standalone', 'cluster' or 'sentinel'."""
    return server.about.get("server_mode") or server.about.get("redis_mode", "standalone")


def require_no_sentinel(server: ReadOnlyServer) -> None:
    """Raise Failure if the server is a Sentinel, and name the services that it watches."""
    if mode_of(server) == "sentinel":
        services = ", ".join(_services(server)) or "none"
        raise Failure(f"this is a Sentinel. Set redis_sentinel_master to the service to act on (it has: {services}).")


def identify(host: Host, server: ReadOnlyServer) -> Member:
    """Ask a server for its INFO and any CLUSTER NODES, and return it as a Member.

    Raise Failure for a Sentinel, and Loading while the server loads its data.
    """
    require_no_sentinel(server)
    if (persistence := server.info("persistence")).get("loading") == "1":
        raise Loading(
            "the server is still loading its data. Wait until `INFO persistence` shows loading:0, then run again."
        )
    nodes = read_nodes(server) if mode_of(server) == "cluster" else []
    return Member(host, server.about.get("run_id", host.name), persistence | server.info("replication"), nodes)


def service_hosts(sentinel: Host, session: Session, fleet: Fleet, *, at_work: Container[str] = ()) -> list[Host]:
    """Ask a Sentinel for its service's primary and replicas, and return their hosts, the primary first.

    Raise TransientError during a failover, and Failure if it is no Sentinel or does not watch the service.
    A failover is no error if the primary is one of the hosts `at_work`, whose jobs run in any case.
    """
    service = sentinel.sentinel_service
    assert service
    server = connect_to_sentinel(sentinel, session)
    try:
        if mode_of(server) != "sentinel":
            raise Failure("redis_sentinel_master is set, but this server is no Sentinel; check redis_port")
        if service not in (known := _services(server)):
            raise Failure(f"this Sentinel does not watch {service}.{did_you_mean(service, known)}")
        primary = as_dict(server.call("SENTINEL", "MASTER", service))
        replicas = [as_dict(replica) for replica in server.call("SENTINEL", "SLAVES", service)]
    finally:
        server.close()
    promoting = b"failover_in_progress" in primary["flags"] or any(b"promoted" in each["flags"] for each in replicas)
    if promoting and watched_host(primary, sentinel, fleet).name not in at_work:
        raise TransientError(f"{service} is failing over; run again when Sentinel has finished")
    # Sentinel remembers every client that has ever asked its primary for a dump, as a replica on port 0.
    return [watched_host(entry, sentinel, fleet) for entry in (primary, *replicas) if is_port(int(entry["port"]))]


def _services(sentinel: ReadOnlyServer) -> list[str]:
    """Return the names of the services that a Sentinel watches."""
    return [as_dict(service)["name"].decode(errors="replace") for service in sentinel.call("SENTINEL", "MASTERS")]


def connect_to_sentinel(host: Host, session: Session) -> ReadOnlyServer:
    """Return a connection to a Sentinel, with the login in redis_sentinel_username and redis_sentinel_password.

    A Sentinel often has no password where its servers have one, so their login is tried only after NOAUTH.
    """
    password = host.text("redis_sentinel_password")
    login = replace(
        host.endpoint,
        username=host.text("redis_sentinel_username"),
        password=password,
        old_password=host.endpoint.old_password if password == host.endpoint.password else None,
    )
    try:
        (server := session.connect(login)).connect()
    except CommandError as refusal:
        if refusal.code != "NOAUTH":
            raise
        server = session.connect(host.endpoint)
    return server
