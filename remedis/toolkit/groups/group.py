"""A primary with its replicas, or a cluster, as each of its servers sees it now. Some of them may be down."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from remedis.core.errors import Failure, Loading, TransientError
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext
from remedis.framework.events import Pause
from remedis.inventory.host import Host, is_port
from remedis.keyspace.cluster import Node, read_nodes
from remedis.keyspace.members import Member, mode_of, node_host, replica_addresses
from remedis.server.connection import ReadOnlyServer
from remedis.server.session import Session
from remedis.toolkit.groups.planner import Role
from remedis.toolkit.groups.sentinels import Sentinel, Sentinels, find_sentinels, read_sentinels

_POLL = 0.1  # seconds


@dataclass
class Peer:
    """One server of a group. Without a `server`, it does not answer."""

    host: Host
    server: ReadOnlyServer | None = None
    replication: dict[str, str] = field(default_factory=dict)
    loading: bool = False
    view: list[Node] = field(default_factory=list)  # in a cluster: every node, as this one sees it
    node: Node | None = None  # in a cluster: by its own account, or else by another's

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def live(self) -> ReadOnlyServer:
        if not self.server:
            raise TransientError(f"{self.name} does not answer")
        return self.server

    @property
    def is_primary(self) -> bool:
        if self.replication:
            return self.replication["role"] == "master"
        return bool(self.node and self.node.is_primary)

    @property
    def is_healthy(self) -> bool:
        linked = self.is_primary or self.replication.get("master_link_status") == "up"
        return bool(self.server and linked and not self.loading)

    @property
    def is_catching_up(self) -> bool:
        return self.loading or self.replication.get("master_sync_in_progress") == "1"

    @property
    def offset(self) -> int:
        return int(self.replication.get("master_repl_offset", 0))

    @property
    def machine(self) -> str:
        named = self.host.text("ansible_host", "ansible_ssh_host") if self.host.listed else None
        return named or self.host.endpoint.host


class ServerGroup:
    """Looks at a group again and again, and remembers its servers while they are away."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self._session = Session(context.session.network)
        self._hosts = {member.host.name: member.host for member in context.members}
        self.is_cluster = bool(context.members[0].nodes)
        self._ids = {node.id for member in context.members for node in member.nodes}
        self.peers: dict[str, Peer] = {}
        self.sentinels = Sentinels()
        self._sentinel_hosts: list[Host] | None = [] if self.is_cluster else None
        self.look()

    def close(self) -> None:
        self._session.close()

    def expect(self, host: Host) -> None:
        """A server that is about to join."""
        self._hosts[host.name] = host

    def look(self) -> None:
        self._session.close()
        self.peers = self._read_cluster() if self.is_cluster else self._read_replication()
        self._hosts |= {name: peer.host for name, peer in self.peers.items()}
        if self._sentinel_hosts is None:
            self._sentinel_hosts = find_sentinels(self._context, self._hosts.values(), self.live[0].live)
        self.sentinels = read_sentinels(self._context, self._sentinel_hosts, self._session)
        self._sentinel_hosts = [sentinel.host for sentinel in self.sentinels.all]

    @property
    def live(self) -> list[Peer]:
        if not (answering := [peer for peer in self.peers.values() if peer.server]):
            raise TransientError("none of its servers answers")
        return answering

    def find(self, word: str) -> Peer | None:
        """By its name, its address or its node id."""
        for peer in self.peers.values():
            if word in (peer.name, peer.host.endpoint.address, peer.node and peer.node.id):
                return peer
        return None

    def locate(self, sentinel: Sentinel, entry: Mapping[str, Any]) -> str:
        """The name of the server at an address that a Sentinel gives."""
        return sentinel.located(self._context.fleet, entry).name

    def primary_of(self, peer: Peer) -> str | None:
        if peer.is_primary:
            return None
        if peer.node:
            return next(
                (other.name for other in self.peers.values() if other.node and other.node.id == peer.node.primary_id),
                "?",
            )
        if not peer.replication:
            return next((other.name for other in self.peers.values() if other.is_primary), "?")
        address = peer.replication["master_host"], int(peer.replication["master_port"])
        return self._context.fleet.locate(peer.host, *address).name

    def roles(self) -> dict[str, Role]:
        return {
            name: Role(
                name,
                peer.machine,
                self.primary_of(peer),
                peer.is_healthy,
                serves=bool(not peer.node or peer.node.ranges or not peer.is_primary),
                promotable=_is_promotable(peer) and (self.is_cluster or self._can_pause_writes),
            )
            for name, peer in sorted(self.peers.items())
        }

    def address_of(self, peer: Peer) -> tuple[str, int]:
        """Where the other servers reach it, which need not be where we do."""
        for other in self.live:
            if other.replication.get("master_port") and self.primary_of(other) == peer.name:
                return other.replication["master_host"], int(other.replication["master_port"])
            for address in replica_addresses(other.replication):
                if self._context.fleet.locate(other.host, *address).name == peer.name:
                    return address
        return announced_address(peer.host, peer.live)

    def wait(self, obstacle: Callable[[], str | None], patience: float) -> Iterator[Pause]:
        """Until `obstacle` names none. Time does not count while a server loads or synchronises."""
        started = deadline_from = time.monotonic()
        while True:
            try:
                self.look()
                if not (reason := obstacle()):
                    return
            except TransientError as fault:
                reason = str(fault)
            if any(peer.is_catching_up for peer in self.peers.values()):
                deadline_from = time.monotonic()
            if time.monotonic() - deadline_from > patience:
                raise Failure(f"gave up after {format_duration(patience)}: {reason}")
            yield Pause(min(5 * _POLL, _POLL / 4 + (time.monotonic() - started) / 10), reason)

    def not_following(self, replica: str, primary: str | None) -> str | None:
        """Why it is not yet a healthy replica of that primary, and in a cluster known to all as one."""
        peer = self.peers[replica]
        if not (peer.is_healthy and self.primary_of(peer) == primary):
            return f"{replica} has not synchronised with {primary}"
        return self.disagreement() if self.is_cluster else None

    def disagreement(self) -> str | None:
        """In a cluster: where the live nodes differ about who is what. A failover gets no votes until they agree."""
        own = {peer.node.id: _facts(peer.node) for peer in self.live if peer.node}
        for peer in self.live:
            seen = {node.id: node for node in peer.view}
            for node_id, facts in own.items():
                if node_id not in seen or _facts(seen[node_id]) != facts or seen[node_id].failing:
                    return f"{peer.name} has not heard the news of {(self.find(node_id) or peer).name}"
        return None

    @property
    def _can_pause_writes(self) -> bool:
        return all(peer.live.offers("failover") for peer in self.live)

    def _read_replication(self) -> dict[str, Peer]:
        peers: dict[str, Peer] = {}
        run_ids, waiting = set(), list(self._hosts.values())
        for host in waiting:
            if host.name in peers:
                continue
            peer = self._read(host)
            if peer.server and (run_id := peer.server.about.get("run_id", host.name)) in run_ids:
                continue  # a second name for one server
            peers[host.name] = peer
            if peer.server:
                run_ids.add(run_id)
                waiting += Member(host, run_id, peer.replication, []).peers(self._context.fleet)
        return peers

    def _read_cluster(self) -> dict[str, Peer]:
        by_id: dict[str, Peer] = {}
        hearsay: dict[str, tuple[Node, Host]] = {}
        waiting, asked = list(self._hosts.values()), set()
        for host in waiting:
            if host.name in asked:
                continue
            asked.add(host.name)
            peer = self._read(host)
            if not (peer.node and {node.id for node in peer.view} & self._ids):  # it is down, or has been reset
                continue
            by_id.setdefault(peer.node.id, peer)
            for node in peer.view:
                if node.id not in hearsay and is_port(node.port):
                    waiting.append(found := node_host(node, host, self._context.fleet))
                    hearsay[node.id] = node, found
                hearsay.setdefault(node.id, (node, host.peer("", 0, node.id)))
        names = {peer.name for peer in by_id.values()}
        for node_id, (node, host) in hearsay.items():
            by_id.setdefault(node_id, Peer(replace(host, name=node_id) if host.name in names else host, node=node))
        return {peer.name: peer for peer in by_id.values()}

    def _read(self, host: Host) -> Peer:
        server = self._session.connect(host.endpoint)
        try:
            replication, loading = server.info("replication"), server.info("persistence").get("loading") == "1"
            view = read_nodes(server) if self.is_cluster else []
        except Loading:
            return Peer(host, loading=True)
        except TransientError:
            return Peer(host)
        return Peer(
            host, server, replication, loading, view, next((node for node in view if "myself" in node.flags), None)
        )


def announced_address(host: Host, server: ReadOnlyServer) -> tuple[str, int]:
    """For a server that no other knows yet. Behind a tunnel, its own address is only the loopback."""
    settings = server.config("*-announce-*")
    prefix = "cluster" if mode_of(server) == "cluster" else "replica"
    name = host.machine if host.endpoint.tunnel or host.endpoint.socket else host.endpoint.host
    port = (
        int(settings.get(f"{prefix}-announce-port") or 0)
        or int(server.about.get("tcp_port") or 0)
        or host.endpoint.port
    )
    try:
        addresses = sorted(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))  # IPv4 first
        return settings.get(f"{prefix}-announce-ip") or str(addresses[0][4][0]), port
    except OSError as error:
        raise Failure(f"cannot resolve {name}: {error.strerror}") from None


def _is_promotable(peer: Peer) -> bool:
    return peer.node is not None or peer.replication.get("slave_priority") != "0"


def _facts(node: Node) -> object:
    return node.primary_id, node.ranges, node.epoch if node.ranges else None


def is_dead(group: ServerGroup, peer: Peer) -> bool:
    """Whether the cluster has lost a node too, and not only we."""
    seen = [node for other in group.live for node in other.view if peer.node and node.id == peer.node.id]
    return not (peer.server or peer.loading) and all(node.failing or not node.linked for node in seen)
