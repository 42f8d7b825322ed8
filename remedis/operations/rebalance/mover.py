"""Carries out moves and repairs, by whichever method two nodes have."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from remedis.errors import Failure
from remedis.fleet.cluster import as_ranges
from remedis.operations.base import Target
from remedis.operations.bigkeys.remedies import remedy_for
from remedis.operations.events import Effect, Event, Progress, Tally
from remedis.operations.measure import THOROUGH, Scales
from remedis.operations.rebalance import atomic, checks, classic, journal, loads, repair
from remedis.operations.rebalance.nodes import Cluster, Peer, agreement, count_keys, set_slots, spans
from remedis.operations.rebalance.replicas import ReplicaWatch
from remedis.operations.rebalance.spool import Spool
from remedis.results import Change, Finding
from remedis.server.connection import Server
from remedis.text import count, show
from remedis.units import format_duration, format_size

if TYPE_CHECKING:
    from remedis.operations.rebalance.operation import Rebalance

_LISTED_KEYS = 50_000  # a slot cannot be listed in pages, and this many take a few milliseconds


class Mover:
    """Moves slots from one node to another, and keeps the journal of it."""

    def __init__(self, options: "Rebalance", target: Target, record: journal.Record, contents: loads.Contents) -> None:
        self._options = options
        self._target = target
        self._record = record
        self._contents = contents
        self._folder = target.run.state.folder

    def is_atomic(self, source: Peer, target: Peer) -> bool:
        if self._options.method == "classic":
            return False
        if (obstacle := atomic.obstacle(source, target)) and self._options.method == "atomic":
            raise Failure(f"--method atomic is not possible: {obstacle}")
        if self._options.method == "auto" and target.has_replicas:
            return False  # the servers hand slots over, and drop the source's keys, without waiting for replicas
        return not obstacle

    def stall(self, peer: Peer, slot: int) -> Finding | None:
        (db, key), size = self._contents.notable[slot], self._contents.largest[slot]
        kind, seconds = checks.stall_of(peer.database(db), key, size)
        if seconds <= self._options.stall_limit:
            return None
        cost = f"moving its {format_size(size)} stalls {peer.name} for about {format_duration(seconds)}"
        if self._options.allow_stall:
            return Finding("stall", "warning", show(key), cost)
        message = f"pins slot {slot}: {cost}. Shrink it, or add --allow-stall"
        if self._options.method == "auto" and atomic.obstacle(peer, peer) is None:
            message += " or --method atomic"
        return Finding(
            "pinned", "warning", show(key), message, remedy_for(key, kind, None, db, self._target.host.selector)
        )

    def move(
        self, source: Peer, target: Peer, slots: list[int], keys: list[int], done: int, total: int
    ) -> Iterator[Event]:
        keyspace = self._target.keyspace
        watch = ReplicaWatch(keyspace, target)
        by_key = None if self.is_atomic(source, target) else self._classic(source, target)
        planned = [keys[slot] for slot in slots]
        self._record.transfers.append(transfer := journal.Transfer(source.id, watch.position(), slots, planned))
        self._note_slots(slots)
        label, here, begun = f"{source.name} to {target.name}", 0, 0
        arrived = list(keys)
        try:
            for window in self._windows(slots, keys, watch, by_key=bool(by_key)):
                progress = Progress(label, done + here, total, "slots", safe=False)
                watch = ReplicaWatch(keyspace, target)
                yield from watch.confirm(progress)
                begun += len(window)
                if by_key:
                    yield from by_key.move(window, watch, progress)
                else:
                    yield from self._move_atomically(source, target, window, watch, progress)
                transfer.confirmed = watch.confirmed or watch.position()
                for counts in count_keys(target, window):
                    for slot, number in counts.items():
                        arrived[slot] = number
                here += len(window)
                self._target.done_writing = done + here == total
                yield Progress(label, done + here, total, "slots", moved(source, target, slots[:here], arrived))
        finally:
            transfer.slots, transfer.keys = slots[:begun], [arrived[slot] for slot in slots[:begun]]
            journal.save(self._target, self._record)
        # A node that takes slots before it has heard of the last move can leave the nodes with different maps.
        yield from agreement(self._target.keyspace)

    def mend(self, cluster: Cluster, fix: repair.Fix, change: Change) -> Iterator[Event]:
        slot, target = fix.slot, fix.target
        self._note_slots([slot])
        if source := fix.source:
            checks.require_fit(source, target)
            for server in source.databases():
                names = server.call("CLUSTER", "GETKEYSINSLOT", slot, 10_000)
                self._contents.note(server.db, names, Scales(server).weigh(names, THOROUGH))
            if slot in self._contents.notable and (stall := self.stall(source, slot)) and not self._options.allow_stall:
                raise Failure(f"slot {slot} stays open, since {stall.subject} {stall.message}")
            watch, progress = ReplicaWatch(self._target.keyspace, target), Progress(f"closing slot {slot}", safe=False)
            yield from watch.confirm(progress)
            yield from self._classic(source, target).move([slot], watch, progress)
        elif slot not in target.own.slots:
            yield from repair.assign(cluster, target, [slot], ())
        for peer in cluster.primaries:
            flagged = peer is not source and slot in (*peer.own.migrating, *peer.own.importing)
            if flagged and peer.server.info("replication")["role"] == "master":
                set_slots(peer.server, [slot], "STABLE")
        yield Progress(f"closing slot {slot}", so_far=[change, Tally(repaired=1)])

    def _windows(self, slots: list[int], keys: list[int], watch: ReplicaWatch, *, by_key: bool) -> Iterator[list[int]]:
        if by_key:
            return classic.windows(slots, keys, classic.WINDOW, classic.WINDOW_KEYS)
        most = atomic.TASK_RANGES if len(as_ranges(slots)) > atomic.TASK_RANGES else atomic.TASK_SLOTS
        if not watch.replicas:
            return classic.windows(slots, keys, most, atomic.TASK_KEYS)
        bytes_per_key = atomic.SPOOLED_TASK_BYTES // atomic.SPOOLED_TASK_KEYS
        weights = [max(number, size // bytes_per_key) for number, size in zip(keys, self._contents.size, strict=True)]
        return classic.windows(slots, weights, most, atomic.SPOOLED_TASK_KEYS)

    def _move_atomically(
        self, source: Peer, target: Peer, slots: list[int], watch: ReplicaWatch, progress: Progress
    ) -> Iterator[Event]:
        if not watch.replicas:
            yield from atomic.move(source, target, slots, watch, progress)
            return
        spool = Spool(source.id, watch.position(), atomic=True)
        for server in source.databases():
            yield from self._copy_slots(spool, server, slots, progress)
        yield from spool.findings()
        yield from watch.confirm(progress)
        spool.before = watch.position()
        spool.save(self._folder)
        yield from atomic.move(source, target, slots, watch, progress)
        spool.offset_after = watch.position().offset
        try:
            yield from watch.confirm(progress)
        except Failure:
            spool.save(self._folder)
            raise
        spool.remove(self._folder)

    def _copy_slots(self, spool: Spool, server: Server, slots: list[int], progress: Progress) -> Iterator[Event]:
        names: list[bytes] = []
        for batch in server.session.batches(start=1, limit=256).split(slots, self._contents.size.__getitem__):
            listed = server.pipeline([("CLUSTER", "GETKEYSINSLOT", slot, _LISTED_KEYS) for slot in batch])
            for slot, keys in zip(batch, listed, strict=True):
                names += keys
                if len(keys) == _LISTED_KEYS:
                    spool.partial_slots.append(slot)
            yield progress
        sizes = dict(zip(names, Scales(server).weigh(names, THOROUGH), strict=True))
        most_bytes = float("inf") if self._options.allow_stall else checks.largest_gentle(self._options.stall_limit)
        for _ in spool.copy(server, sizes, most_bytes):
            yield progress

    def _require_gentle(self, server: Server, key: bytes, size: int) -> None:
        """With a margin, so that a key that was just below the limit in the plan leaves no slot open."""
        seconds = checks.stall_of(server, key, size)[1]
        if seconds > 2 * self._options.stall_limit and not self._options.allow_stall:
            raise Failure(
                f"{show(key)} has grown to {format_size(size)}, and moving it would stall its node for about "
                f"{format_duration(seconds)}. Its slot stays open. Shrink it or add --allow-stall, and run again."
            )

    def _classic(self, source: Peer, target: Peer) -> classic.ClassicMover:
        options = self._options
        return classic.ClassicMover(
            source, target, self._folder, self._require_gentle, allow_stall=options.allow_stall, prefer=options.prefer
        )

    def _note_slots(self, slots: Sequence[int]) -> None:
        self._record.ranges = [list(span) for span in as_ranges({*self._record.slots, *slots})]
        journal.save(self._target, self._record)


def moved(source: Peer, target: Peer, slots: Sequence[int], keys: Sequence[int]) -> list[Effect]:
    moving = sum(map(keys.__getitem__, slots))
    subject = f"{count(len(slots), 'slot')} with {count(moving, 'key')} ({spans(slots)})"
    return [Change(subject, source.name, target.name), Tally(slots=len(slots), keys=moving)]
