"""Closing slots that a move left open, or whose keys it left on two nodes."""

from collections.abc import Collection, Generator
from dataclasses import dataclass

from remedis.errors import Failure
from remedis.operations.events import Event, Progress
from remedis.operations.rebalance.nodes import Cluster, Peer, count_keys


@dataclass(frozen=True)
class Fix:
    """With a `source`, finish the move. Without, `target` has all the keys and only the flags are wrong."""

    slot: int
    source: Peer | None
    target: Peer


def diagnose(cluster: Cluster, suspects: Collection[int]) -> Generator[Event, None, list[Fix]]:
    """A fix for each slot that needs one. It never picks an owner by counting keys: every key is kept."""
    owners, slots = cluster.owners, sorted({*suspects, *cluster.open_slots})
    strays: dict[int, list[Peer]] = {}
    for peer in cluster.primaries:
        for counts in count_keys(peer.server, [slot for slot in slots if owners[slot] != peer.id]):
            for slot in filter(counts.__getitem__, counts):
                strays.setdefault(slot, []).append(peer)
            yield Progress(f"looking for stray keys on {peer.name}")
    unclaimed = {slot for slot in slots if not owners[slot]}
    return [
        _fix(cluster, slot, cluster.peers.get(owners[slot]), strays.get(slot, []))
        for slot in sorted({*strays, *cluster.open_slots, *unclaimed})
    ]


def _fix(cluster: Cluster, slot: int, owner: Peer | None, strays: list[Peer]) -> Fix:
    importers = [peer for peer in cluster.primaries if slot in peer.own.importing and peer is not owner]
    if not owner:  # the source was told that the move is over, and the target was not
        if len(candidates := strays or importers) != 1:
            raise Failure(
                f"no node claims slot {slot}, and it is not clear which should; assign it with CLUSTER SETSLOT"
            )
        return Fix(slot, None, candidates[0])
    # While both flags are up, a client can make a key on the target at any moment, so the only safe way is on.
    under_way = [peer for peer in importers if owner.own.migrating.get(slot) == peer.id]
    return Fix(slot, owner, (under_way or strays)[0]) if under_way or strays else Fix(slot, None, owner)
