"""A first look at a host: what it is, and which other servers it belongs with."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace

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
_asking_for_ids = threading.Lock()


@dataclass(frozen=True)
class Member:
    """A server, with what it said of its role when it was first asked."""

    host: Host
    run_id: str
    replication: dict[str, str]
    nodes: list[Node]  # empty outside a cluster
    sentinels: Sequence[Host] = ()  # those that name it as their primary

    @property
    def is_primary(self) -> bool:
        return self.replication["role"] == "master"

    @property
    def replication_id(self) -> str:
        """Shared by a primary and the replicas that have synchronised with it."""
        return self.replication.get("master_replid", self.run_id)

    @property
    def keyspace_id(self) -> str:
        return self.nodes[0].id if self.nodes else self.replication_id

    def primary(self, fleet: Fleet) -> Host:
        """Of a replica."""
        return fleet.locate(self.host, self.replication["master_host"], int(self.replication["master_port"]))

    def peers(self, fleet: Fleet) -> list[Host]:
        """Its cluster's other nodes, or else its primary and its replicas."""
        if self.nodes:
            others = [node for node in self.nodes if is_port(node.port) and not node.flags & {"myself", "noaddr"}]
            return [node_host(node, self.host, fleet) for node in others]
        addresses = replica_addresses(self.replication)
        if not self.is_primary:
            addresses.append((self.replication["master_host"], int(self.replication["master_port"])))
        return [fleet.locate(self.host, address, port) for address, port in addresses if is_port(port)]


def replicas_in(replication: dict[str, str]) -> list[dict[str, str]]:
    """The replicas in INFO's replication section: ip, port, state, offset and lag.

    INFO also lists clients that only read the stream or fetch a dump, such as `redis-cli --replica`. Those name
    no port and confirm no offset. A real replica on a Unix socket has no port either, but it does confirm.
    """
    listed = [parse_fields(value) for name, value in replication.items() if re.fullmatch(r"slave\d+", name)]
    return [entry for entry in listed if is_port(int(entry["port"])) or int(entry["offset"]) > 0]


def replica_addresses(replication: dict[str, str], *, online_only: bool = False) -> list[tuple[str, int]]:
    """Where the replicas listen, for those that can be reached over the network."""
    replicas = [replica for replica in replicas_in(replication) if replica["state"] == "online" or not online_only]
    return [(replica["ip"], int(replica["port"])) for replica in replicas if is_port(int(replica["port"]))]


def node_host(node: Node, seed_node: Host, fleet: Fleet) -> Host:
    if "myself" in node.flags:
        return seed_node
    # A certificate is more likely to hold the announced name than the address.
    found = fleet.locate(seed_node, (seed_node.endpoint.tls and node.hostname) or node.host, node.port)
    if found.listed:
        return found
    # Behind NAT or a port-forward, the inventory has another address for it than it announces.
    with _asking_for_ids:
        if node.id not in fleet.by_node_id:
            _ask_for_ids(seed_node, fleet)
    if node.id not in fleet.by_node_id:
        return found
    fleet.add_alias(node.host, node.port, fleet.by_node_id[node.id])
    return fleet.by_node_id[node.id]


def _ask_for_ids(seed_node: Host, fleet: Fleet) -> None:
    """Each host that shares its smallest group with the seed is asked once."""
    group = min(seed_node.groups, key=lambda name: len(fleet.groups.get(name, ())), default="all")
    names = set(fleet.groups.get(group, ())) - fleet.asked_for_id - {seed_node.name}
    if not (hosts := [host for host in fleet.usable if host.name in names and not host.sentinel_service]):
        return
    fleet.asked_for_id |= names

    def ask(host: Host) -> None:
        with suppress(Failure), closing(Session(network)) as session:
            own = [node for node in identify(host, session.connect(host.endpoint)).nodes if "myself" in node.flags]
            fleet.by_node_id |= {node.id: host for node in own}

    with closing(Network()) as network, ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        list(pool.map(ask, hosts))


def mode_of(server: ReadOnlyServer) -> str:
    return server.about.get("server_mode") or server.about.get("redis_mode", "standalone")


def identify(host: Host, server: ReadOnlyServer) -> Member:
    if mode_of(server) == "sentinel":
        services = ", ".join(_services(server)) or "none"
        raise Failure(f"this is a Sentinel. Set redis_sentinel_master to the service to act on (it has: {services}).")
    if server.info("persistence").get("loading") == "1":
        raise Loading(
            "the server is still loading its data. Wait until `INFO persistence` shows loading:0, then run again."
        )
    nodes = read_nodes(server) if mode_of(server) == "cluster" else []
    return Member(host, server.about.get("run_id", host.name), server.info("replication"), nodes)


def service_hosts(sentinel: Host, session: Session, fleet: Fleet) -> list[Host]:
    """The current primary of a Sentinel's service, then its replicas."""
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
    promoting = b"failover_in_progress" in primary["flags"]
    if promoting or any(b"promoted" in replica["flags"] for replica in replicas):
        raise TransientError(f"{service} is failing over; run again when Sentinel has finished")
    # Sentinel remembers every client that has ever asked its primary for a dump, as a replica on port 0.
    addresses = [(node["ip"].decode(), int(node["port"])) for node in (primary, *replicas)]
    return [fleet.locate(sentinel, address, port) for address, port in addresses if is_port(port)]


def _services(sentinel: ReadOnlyServer) -> list[str]:
    return [as_dict(service)["name"].decode(errors="replace") for service in sentinel.call("SENTINEL", "MASTERS")]


def connect_to_sentinel(host: Host, session: Session) -> ReadOnlyServer:
    """A Sentinel often has no password where its servers have one, so theirs is only the second try."""
    login = replace(
        host.endpoint,
        username=host.text("redis_sentinel_username"),
        password=host.text("redis_sentinel_password"),
    )
    try:
        (server := session.connect(login)).connect()
    except CommandError as refusal:
        if refusal.code != "NOAUTH":
            raise
        server = session.connect(host.endpoint)
    return server
