"""Whether a target's replicas have what it was given, and whether that outlived a failover or a restart."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from remedis.core.errors import Failure, TransientError
from remedis.framework.context import ApplyContext
from remedis.framework.events import Event, Pause, Progress
from remedis.framework.steps import Action
from remedis.keyspace.cluster import read_nodes
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.members import Member, node_host, replicas_in
from remedis.keyspace.replication import ReplicaConfirmation
from remedis.server.replication_stream import StreamPosition
from remedis.toolkit.groups.picture import Group

_CONFIRM_SECONDS = 3.0  # with slots open; a replica reports its offset once a second
_HOLD_SECONDS = 60.0
_SILENT_SECONDS = 2


@dataclass
class Position:
    """A point in a primary's replication stream, and the replicas that can take over from that primary."""

    node: str
    replicas: list[str]
    run_id: str
    replication_id: str
    offset: int

    @classmethod
    def of(cls, peer: Member, replicas: list[str]) -> Self:
        """Return a primary's position now, with these ids of replicas. Raise TransientError if it is a replica now."""
        info = peer.server.info("replication")
        if info["role"] != "master":
            raise TransientError(f"{peer.name} has become a replica")
        run_id = peer.server.about.get("run_id", "")
        return cls(peer.id, replicas, run_id, info.get("master_replid", ""), int(info.get("master_repl_offset", 0)))

    def successor(self, cluster: Group) -> Member | None:
        """Return the current primary of this position's shard, or None if the cluster has forgotten the whole shard.

        Raise TransientError if the shard is still known, and has no live primary.
        """
        known = {node.id for peer in cluster.primaries for node in peer.nodes}
        own = cluster.by_id.get(self.node)
        followed = own.own.primary_id if own else None
        primaries = {peer.id: peer for peer in cluster.primaries}
        for node in (*self.replicas, self.node, followed):
            if node in primaries:
                return primaries[node]
        if known & {self.node, *self.replicas}:
            raise TransientError(f"node {self.node} was given slots and is down, and no replica has taken over")
        return None

    def inherited_by(self, peer: Member | None) -> float:
        """Return the offset up to which the primary `peer` has this position's replication stream.

        That is infinity if it is the same process on the same stream, and -1 if it has none of it, or is None.
        """
        if peer is None:
            return -1
        info = peer.server.info("replication")
        former = info.get("master_replid2", "").strip("0")
        # A primary takes a new replication id, and keeps no former one, when its first replica connects.
        same_stream = info.get("master_replid", "") == self.replication_id or not former
        if same_stream and peer.server.about.get("run_id", "") == self.run_id:
            return float("inf")
        if info.get("master_replid2") == self.replication_id:
            return int(info["second_repl_offset"]) - 1
        return -1


class ReplicaWatch:
    """The replicas of one primary. One that is failing counts too: it can come back, and be promoted."""

    def __init__(self, keyspace: ReadOnlyKeyspace, primary: Member) -> None:
        """Find the primary's replicas now, from the cluster's list of nodes."""
        self._keyspace = keyspace
        self._primary = primary
        self.confirmed: Position | None = None
        self.find_replicas()

    def position(self) -> Position:
        """Return where the primary stands in its replication stream now."""
        return Position.of(self._primary, self.replicas)

    def confirm(self, progress: Progress) -> Iterator[Event]:
        """Wait until every replica has all that the primary has now, and store that position in `confirmed`.

        Yield `progress` meanwhile. Raise TransientError if it takes over three seconds.
        """
        position = self.position()
        started = time.monotonic()
        while not self._reached(position):
            if (waited := time.monotonic() - started) > _CONFIRM_SECONDS:
                raise TransientError(f"a replica of {self._primary.name} has stopped following it")
            time.sleep(min(0.05, 0.0005 + waited / 4))
            yield progress
        self.confirmed = position

    def hold(self) -> Iterator[Event]:
        """Wait until every replica has caught up with the primary. The run can be stopped meanwhile.

        Raise Failure after a minute. A full sync is given as long as it takes.
        It yields Pauses, and reads the list of replicas again about once a second.
        """
        name = self._primary.name
        started = time.monotonic()
        while not self._reached(position := self.position()):
            yield Pause(0.02, f"for the replicas of {name} to catch up")
            for _ in range(12):
                if self._reached(position):
                    return
                yield Pause(0.1, f"for the replicas of {name} to catch up")
            if any(replica["state"] != "online" for replica in self._listed()):
                started = time.monotonic()  # a full sync takes as long as it takes
            if time.monotonic() - started > _HOLD_SECONDS:
                raise Failure(
                    f"a replica of {name} does not follow it, so a failover would lose keys that move there. "
                    "Bring it back, or remove it with `remedis remove-node --dead`, and run again."
                )
            self.find_replicas()

    def all_connected(self) -> bool:
        """Return whether the primary's INFO lists all its replicas as online, with a lag of at most two seconds."""
        heard = [r for r in self._listed() if r["state"] == "online" and int(r["lag"]) <= _SILENT_SECONDS]
        return len(heard) >= len(self.replicas)

    def _listed(self) -> list[dict[str, str]]:
        """Return the replicas that the primary's INFO lists now."""
        return replicas_in(self._primary.server.info("replication"))

    def _reached(self, position: Position) -> bool:
        """Return whether all replicas have reached this position. With no replicas, return True.

        WAIT cannot tell, since these writes came from the source node, and not from our connection.
        """
        return not self.replicas or self._confirmation.have_reached(
            StreamPosition(position.replication_id, position.offset)
        )

    def find_replicas(self) -> None:
        """Read the primary's CLUSTER NODES, and set `replicas` to the node ids of its replicas.

        Also set `may_fail_over`, which is True if any node is a replica, since the cluster can give it to this primary.
        Later waits are for the replicas that are found here.
        """
        primary, hosts = self._primary, self._keyspace.topology.hosts_by_id
        known = read_nodes(primary.server)
        # A cluster gives a spare replica to a primary that has none, and a failed node comes back as one.
        self.may_fail_over = any(node.primary_id for node in known)
        nodes = [node for node in known if node.primary_id == primary.id and node.has_address]
        self.replicas = [node.id for node in nodes]
        found = [hosts.get(node.id) or node_host(node, primary.host, self._keyspace.fleet) for node in nodes]
        self._confirmation = ReplicaConfirmation(primary.server, list(map(self._keyspace.server, found)))


@dataclass
class AwaitReplicas(Action):
    """Wait until the replicas of these primaries follow them, before they are given keys."""

    primaries: Sequence[Member]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until the replicas of each primary have all its writes."""
        for primary in dict.fromkeys(self.primaries):
            yield from ReplicaWatch(context.keyspace, primary).hold()
