"""The cluster as each of its nodes sees it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remedis.errors import Disrupted, Failure
from remedis.fleet.cluster import SLOTS, Node, read_nodes
from remedis.fleet.host import Host
from remedis.fleet.keyspace import Keyspace
from remedis.operations.events import Event, Progress
from remedis.server.connection import Server

AGREEMENT_TIMEOUT = 30.0


@dataclass(eq=False)
class Peer:
    host: Host
    server: Server
    view: list[Node]

    @property
    def own(self) -> Node:
        return next(node for node in self.view if "myself" in node.flags)

    @property
    def id(self) -> str:
        return self.own.id

    @property
    def name(self) -> str:
        return self.host.name


class Cluster:
    """A look at every node, taken once."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.peers: dict[str, Peer] = {}
        self.unreachable: dict[str, str] = {}  # by name: why
        for node_id, host in keyspace.layout.hosts_by_id.items():
            try:
                server = keyspace.server(host)
                self.peers[node_id] = Peer(host, server, read_nodes(server))
            except Disrupted as fault:
                # A drained node that has turned replica may be loading, and say so even to CLUSTER NODES.
                if "loading" not in str(fault):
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

    def dissenters(self) -> list[str]:
        claims = {peer.id: peer.own.ranges for peer in self.primaries if peer.own.ranges}
        return [peer.name for peer in self.peers.values() if {n.id: n.ranges for n in peer.view if n.ranges} != claims]

    def replicas_of(self, peer: Peer) -> list[str]:
        return [other.name for other in self.peers.values() if other.own.primary_id == peer.id]

    def require_health(self, *, resuming: bool) -> None:
        """A run that a failover cut off goes on without the node that died."""
        if self.unreachable and not resuming:
            name, why = next(iter(self.unreachable.items()))
            raise Failure(
                f"cannot reach {name}, so nothing is moved: {why} Bring it back, or remove it with CLUSTER FORGET."
            )
        for peer in self.primaries:
            if b"cluster_state:ok" not in peer.server.call("CLUSTER", "INFO"):
                raise Disrupted(f"{peer.name} says that the cluster is down")
            if failing := [node for node in peer.view if node.failing and (node.ranges or not resuming)]:
                raise Failure(f"{peer.name} sees {failing[0].host}:{failing[0].port} as failing, so nothing is moved")


def agreement(keyspace: Keyspace, seconds: float = AGREEMENT_TIMEOUT) -> Iterator[Event]:
    """Ends when all nodes have the same map."""
    started = time.monotonic()
    while dissenters := (cluster := Cluster(keyspace)).dissenters():
        if set(cluster.unreachable) & {
            shard.primary.name for shard in keyspace.layout.shards if shard.node and shard.node.ranges
        }:
            raise Disrupted(next(iter(cluster.unreachable.values())))
        if (waited := time.monotonic() - started) > seconds:
            raise Failure(f"the nodes disagree about who has which slots: {', '.join(dissenters[:5])}. Try --repair.")
        time.sleep(min(0.2, 0.005 + waited / 4))
        yield Progress("waiting for all nodes to agree")


def count_keys(server: Server, slots: Sequence[int]) -> Iterator[dict[int, int]]:
    """Keys in each slot, a batch at a time."""
    size, start = server.session.batch_size(start=256), 0
    while batch := slots[start : start + size.value]:
        counts = server.each(("CLUSTER", "COUNTKEYSINSLOT"), [b"%d" % slot for slot in batch])
        size.observe(server.spent, len(batch))
        start += len(batch)
        yield dict(zip(batch, counts, strict=True))
