"""Carries out moves and repairs, by whichever method two nodes have."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from remedis.errors import Failure
from remedis.fleet.cluster import as_ranges
from remedis.operations.base import Target
from remedis.operations.bigkeys.remedies import remedy_for
from remedis.operations.events import Effect, Event, Progress, Tally
from remedis.operations.measure import Scales
from remedis.operations.rebalance import atomic, checks, classic, journal, loads, repair
from remedis.operations.rebalance.nodes import Cluster, Peer, agreement
from remedis.results import Change, Finding
from remedis.text import count, show
from remedis.units import format_duration, format_size

if TYPE_CHECKING:
    from remedis.operations.rebalance.operation import Rebalance


class Mover:
    def __init__(self, options: "Rebalance", target: Target, record: journal.Record, contents: loads.Contents) -> None:
        self._options = options
        self._target = target
        self._record = record
        self._contents = contents

    def is_atomic(self, source: Peer, target: Peer) -> bool:
        if self._options.method == "classic":
            return False
        if (obstacle := atomic.obstacle(source, target)) and self._options.method == "atomic":
            raise Failure(f"--method atomic is not possible: {obstacle}")
        return not obstacle

    def stall(self, peer: Peer, slot: int) -> Finding | None:
        key, size = self._contents.notable[slot], self._contents.largest[slot]
        kind, seconds = checks.stall_of(peer.server, key, size)
        if seconds <= self._options.stall_limit:
            return None
        cost = f"moving its {format_size(size)} stalls {peer.name} for about {format_duration(seconds)}"
        if self._options.allow_stall:
            return Finding("stall", "warning", show(key), cost)
        message = f"pins slot {slot}: {cost}. Shrink it, or add --allow-stall"
        return Finding(
            "pinned", "warning", show(key), message, remedy_for(key, kind, None, 0, self._target.host.selector)
        )

    def move(
        self, source: Peer, target: Peer, slots: list[int], keys: list[int], done: int, total: int
    ) -> Iterator[Event]:
        self._note_slots(slots)
        if self.is_atomic(source, target):
            move = partial(atomic.move, source, target)
            most = atomic.TASK_RANGES if len(as_ranges(slots)) > atomic.TASK_RANGES else atomic.TASK_SLOTS
            windows = classic.windows(slots, keys, most, atomic.TASK_KEYS)
        else:
            move = partial(self._classic(source, target).move)
            windows = classic.windows(slots, keys, classic.WINDOW, classic.WINDOW_KEYS)
        label, here = f"{source.name} to {target.name}", 0
        for window in windows:
            yield from move(window, Progress(label, done + here, total, "slots", safe=False))
            here += len(window)
            yield Progress(label, done + here, total, "slots", moved(source, target, slots[:here], keys))
        # A node that takes slots before it has heard of the last move can leave the nodes with different maps.
        yield from agreement(self._target.keyspace)

    def mend(self, cluster: Cluster, fix: repair.Fix, change: Change) -> Iterator[Event]:
        slot, target = fix.slot, fix.target
        self._note_slots([slot])
        if source := fix.source:
            checks.require_fit(source, target, classic=False)
            names = source.server.call("CLUSTER", "GETKEYSINSLOT", slot, 10_000)
            self._contents.note(names, Scales(source.server).weigh(names))
            if slot in self._contents.notable and (stall := self.stall(source, slot)) and not self._options.allow_stall:
                raise Failure(f"slot {slot} stays open, since {stall.subject} {stall.message}")
            yield from self._classic(source, target).move([slot], Progress(f"closing slot {slot}", safe=False))
        elif slot not in target.own.slots:
            classic.set_slots(target.server, [slot], "NODE", target.id)
        for peer in cluster.primaries:
            flagged = peer is not source and slot in (*peer.own.migrating, *peer.own.importing)
            if flagged and peer.server.info("replication")["role"] == "master":
                classic.set_slots(peer.server, [slot], "STABLE")
        yield Progress(f"closing slot {slot}", so_far=[change, Tally(repaired=1)])

    def _classic(self, source: Peer, target: Peer) -> classic.ClassicMover:
        options = self._options
        return classic.ClassicMover(
            source, target, self._contents, allow_stall=options.allow_stall, prefer=options.prefer
        )

    def _note_slots(self, slots: Sequence[int]) -> None:
        self._record.ranges = [list(span) for span in as_ranges({*self._record.slots, *slots})]
        journal.save(self._target, self._record)


def moved(source: Peer, target: Peer, slots: Sequence[int], keys: Sequence[int]) -> list[Effect]:
    moving = sum(map(keys.__getitem__, slots))
    subject = f"{count(len(slots), 'slot')} with {count(moving, 'key')} ({spans(slots)})"
    return [Change(subject, source.name, target.name), Tally(slots=len(slots), keys=moving)]


def spans(slots: Sequence[int]) -> str:
    ranges = [f"{first}-{last}" if first < last else str(first) for first, last in as_ranges(slots)]
    return ", ".join(ranges[:6] + ["..."] * (len(ranges) > 6))
