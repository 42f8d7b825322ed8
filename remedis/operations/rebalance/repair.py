"""Closing slots that a move left open, or whose keys it left on two nodes."""

from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from itertools import chain, compress

from remedis.errors import Failure
from remedis.operations.events import Event, Progress
from remedis.operations.rebalance.classic import send_slot_commands
from remedis.operations.rebalance.nodes import Cluster, Peer, count_keys
from remedis.server.wire import Command


@dataclass(frozen=True)
class Fix:
    """With a `source`, finish the move. Without, `target` has all the keys and only the flags are wrong."""

    slot: int
    source: Peer | None
    target: Peer


def misinformed(cluster: Cluster) -> dict[Peer, list[Command]]:
    """A node takes no news of a slot that it imports. After its source's failover it is down until it is told."""
    owners = cluster.owners
    corrections: dict[Peer, list[Command]] = {}
    for peer in cluster.primaries:
        believed = {slot: node.id for node in peer.view for slot in node.slots} if peer.own.importing else {}
        if wrong := [slot for slot in peer.own.importing if owners[slot] not in ("", peer.id, believed.get(slot))]:
            corrections[peer] = [("CLUSTER", "SETSLOT", slot, "NODE", owners[slot]) for slot in wrong]
    return corrections


def inform(peer: Peer, corrections: list[Command]) -> Iterator[Event]:
    send_slot_commands(peer.server, corrections)
    yield Progress(f"telling {peer.name} of a failover")


def hiders(cluster: Cluster) -> list[Peer]:
    """With its atomic migration, Redis began to hide the keys of a slot that the node neither owns nor imports."""
    return [peer for peer in cluster.primaries if peer.server.offers("cluster|migration")]


def reveal(cluster: Cluster, suspects: Collection[int]) -> Iterator[Event]:
    """Have each such node import each slot for a moment, and go on importing those in which it has keys."""
    owners = cluster.owners
    for peer in hiders(cluster):
        flagged = {*peer.own.importing, *peer.own.migrating}
        slots = [slot for slot in sorted(suspects) if owners[slot] not in ("", peer.id) and slot not in flagged]
        size = peer.server.session.batch_size(start=16, limit=256)
        while batch := slots[: size.value]:
            del slots[: len(batch)]
            opening = {slot: ("CLUSTER", "SETSLOT", slot, "IMPORTING", owners[slot]) for slot in batch}
            probes = [
                (opening[slot], ("CLUSTER", "COUNTKEYSINSLOT", slot), ("CLUSTER", "SETSLOT", slot, "STABLE"))
                for slot in batch
            ]
            counts = send_slot_commands(peer.server, list(chain.from_iterable(probes)))[1::3]
            size.observe(peer.server.spent, len(batch))
            if holding := list(compress(opening.values(), counts)):
                send_slot_commands(peer.server, holding)
            yield Progress(f"looking for hidden keys on {peer.name}")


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
