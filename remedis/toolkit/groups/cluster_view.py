"""The cluster as each of its nodes sees it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from remedis.core.errors import CommandError, Failure, Loading, TransientError
from remedis.core.options import as_written
from remedis.framework.events import Event, Progress
from remedis.inventory.host import Host
from remedis.keyspace.cluster import SLOTS, Node, as_ranges, read_nodes
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.info import as_dict
from remedis.server.protocol import Argument, Command

AGREEMENT_TIMEOUT = 30.0
_BUS_OFFSET = 10_000


@dataclass(eq=False)
class NodeView:
    """One node, and the cluster as it saw it."""

    host: Host
    server: ReadOnlyServer
    view: list[Node]
    _databases: dict[int, ReadOnlyServer] = field(default_factory=dict)

    @cached_property
    def own(self) -> Node:
        return next(node for node in self.view if "myself" in node.flags)

    @property
    def id(self) -> str:
        return self.own.id

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def has_replicas(self) -> bool:
        return any(node.primary_id == self.id for node in self.view)

    def database(self, db: int) -> ReadOnlyServer:
        if db == self.server.db:
            return self.server
        if db not in self._databases:
            self._databases[db] = self.server.another_connection(db)
        return self._databases[db]

    def databases(self) -> list[ReadOnlyServer]:
        """Those that hold keys now. Valkey can have several in a cluster, and counts a slot's keys in each apart."""
        return [self.database(db) for db in sorted({0, *self.server.databases()})]

    def address_of(self, other: "NodeView") -> tuple[str, int]:
        """Where this node's MIGRATE reaches another. CLUSTER NODES gives the port of our own kind, TLS or plain."""
        node = next(node for node in self.view if node.id == other.id)
        setting = self.server.setting("tls-cluster")
        if setting and (setting == "yes") == bool(self.host.endpoint.tls):
            return node.host, node.port
        ports = self._ports_of(other)
        if setting:
            return node.host, ports.get("tls-port" if setting == "yes" else "port") or node.port
        usual = node.bus_port - _BUS_OFFSET
        return node.host, usual if usual in ports.values() else node.port

    def _ports_of(self, other: "NodeView") -> dict[str, int]:
        names = ("port", "tls-port")
        (shards,) = self.server.pipeline([("CLUSTER", "SHARDS")], allow=("ERR", "NOPERM"))
        if not isinstance(shards, list):
            return {name: int(other.server.config(name).get(name, 0)) for name in names}
        nodes = [as_dict(node) for shard in shards for node in as_dict(shard)["nodes"]]
        return {name: node.get(name, 0) for node in nodes if node["id"].decode() == other.id for name in names}


class ClusterView:
    """A look at every node, taken once."""

    def __init__(self, keyspace: ReadOnlyKeyspace) -> None:
        self.peers: dict[str, NodeView] = {}
        self.unreachable: dict[str, str] = {}  # by name: why
        for node_id, host in keyspace.topology.hosts_by_id.items():
            try:
                server = keyspace.server(host)
                self.peers[node_id] = NodeView(host, server, read_nodes(server))
            except Loading:
                continue  # a drained node that has turned replica may say so even to CLUSTER NODES
            except TransientError as fault:
                self.unreachable[host.name] = str(fault)
        self.primaries = sorted(
            (peer for peer in self.peers.values() if peer.own.is_primary), key=lambda peer: peer.name
        )

    @property
    def owners(self) -> list[str]:
        """By slot: the node that claims it, or '' where none does."""
        owners = [""] * SLOTS
        for peer in self.primaries:
            for first, last in peer.own.ranges:
                owners[first : last + 1] = [peer.id] * (last - first + 1)
        return owners

    @property
    def open_slots(self) -> set[int]:
        return {slot for peer in self.primaries for slot in (*peer.own.migrating, *peer.own.importing)}

    def disagreeing_nodes(self) -> list[str]:
        claims = {peer.id: peer.own.ranges for peer in self.primaries if peer.own.ranges}
        return [peer.name for peer in self.peers.values() if {n.id: n.ranges for n in peer.view if n.ranges} != claims]

    def replicas_of(self, peer: NodeView) -> list[str]:
        return [other.name for other in self.peers.values() if other.own.primary_id == peer.id]

    def require_health(self, *, resuming: bool) -> None:
        """A run that a failover cut off goes on without the node that died."""
        if self.unreachable and not resuming:
            name, why = next(iter(self.unreachable.items()))
            raise Failure(
                f"cannot reach {name}, so nothing is moved: {why} Bring it back, or remove it with `remedis "
                "remove-node --dead`."
            )
        for peer in self.primaries:
            if b"cluster_state:ok" not in peer.server.call("CLUSTER", "INFO"):
                raise TransientError(f"{peer.name} says that the cluster is down")
            if failing := [node for node in peer.view if node.failing and (node.ranges or not resuming)]:
                raise Failure(f"{peer.name} sees {failing[0].host}:{failing[0].port} as failing, so nothing is moved")


def await_agreement(keyspace: ReadOnlyKeyspace, seconds: float = AGREEMENT_TIMEOUT) -> Iterator[Event]:
    """Ends when all nodes have the same map."""
    started = time.monotonic()
    while disagreeing := (cluster := ClusterView(keyspace)).disagreeing_nodes():
        if set(cluster.unreachable) & {
            shard.primary.name for shard in keyspace.topology.shards if shard.node and shard.node.ranges
        }:
            raise TransientError(next(iter(cluster.unreachable.values())))
        if (waited := time.monotonic() - started) > seconds:
            raise Failure(f"the nodes disagree about who has which slots: {', '.join(disagreeing[:5])}. Try --repair.")
        time.sleep(min(0.2, 0.005 + waited / 4))
        yield Progress("waiting for all nodes to agree")


def count_keys(peer: NodeView, slots: Sequence[int]) -> Iterator[dict[int, int]]:
    """Keys in each slot, in all databases, a batch at a time."""
    databases = peer.databases()
    for batch in peer.server.session.batches(start=256).split(slots):
        numbers = [b"%d" % slot for slot in batch]
        counts = [server.each(("CLUSTER", "COUNTKEYSINSLOT"), numbers) for server in databases]
        yield dict(zip(batch, map(sum, zip(*counts, strict=True)), strict=True))


def set_slots(server: Server, slots: Sequence[int], *state: Argument) -> None:
    send_slot_commands(server, [("CLUSTER", "SETSLOT", slot, *state) for slot in slots])


def send_slot_commands(server: Server, commands: Sequence[Command]) -> list[Any]:
    try:
        return server.pipeline(commands)
    except CommandError as refusal:
        if refusal.code != "ERR" or refusal.forbidden:
            raise
        # The slot's owner or a node's role is not what we saw.
        raise TransientError(f"{server.endpoint.address}: {refusal}") from None


def spans(slots: Sequence[int], most: int | None = 6) -> str:
    ranges = [f"{first}-{last}" if first < last else str(first) for first, last in as_ranges(slots)]
    return ", ".join([*ranges[:most], "..."] if most and len(ranges) > most else ranges)


def read_weight(value: object) -> float:
    text = as_written(value).strip()
    if not text.replace(".", "", 1).isdecimal() or float(text) > 10**6:
        raise ValueError(f"expected a number from 0 to 1,000,000, not {text!r}")
    return float(text)
