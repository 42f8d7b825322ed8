"""Carries out moves and repairs, by whichever method two nodes have."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from remedis.core.errors import Failure
from remedis.core.results import Change
from remedis.core.text import count, show
from remedis.core.units import format_duration, format_size
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Pause, Progress, Tally
from remedis.framework.steps import Action
from remedis.keyspace.cluster import as_ranges, read_nodes
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots import atomic, checks, classic, journal, repair
from remedis.toolkit.groups.slots.methods import MoveMethods
from remedis.toolkit.groups.slots.nodes import await_agreement, count_keys, list_keys, set_slots, spans
from remedis.toolkit.groups.slots.replicas import ReplicaWatch
from remedis.toolkit.groups.slots.spool import Spool
from remedis.toolkit.keys.headroom import MOST_GROWTH
from remedis.toolkit.keys.sizing.sizer import THOROUGH, KeySizer

_LISTED_KEYS = 50_000  # a slot cannot be listed in pages, and this many take a few milliseconds


class Mover:
    """Moves slots from one node to another, and keeps the journal of it."""

    def __init__(self, context: ApplyContext, methods: MoveMethods, record: journal.RebalanceRecord) -> None:
        self._context = context
        self._methods = methods
        self._options = methods.options
        self._contents = methods.contents
        self._record = record
        self._folder = context.run.state.folder

    def move(
        self, source: Member, target: Member, slots: list[int], keys: list[int], done: int, total: int
    ) -> Iterator[Event]:
        """Move the slots in batches, record them in the journal, and wait until all nodes agree on the new owner.

        `keys` has the number of keys in each slot. Progress is yielded, counted from `done` of the plan's `total`
        slots. Raise Failure if the target has no room or evicts keys, and TransientError if its replicas fall behind.
        At the end, wait for the source's replicas too. After the plan's last slot, set the session's `done_writing`.
        """
        keyspace = self._context.keyspace
        watch = ReplicaWatch(keyspace, target)
        by_key = None if self._methods.is_atomic(source, target) else self._classic(source, target)
        planned = [keys[slot] for slot in slots]
        self._record.transfers.append(transfer := journal.Transfer(source.id, watch.position(), slots, planned))
        self._note_slots(slots)
        label = f"{source.name} to {target.name}"
        here = 0
        begun = 0
        arrived = list(keys)
        try:
            windows = self._windows(slots, keys, watch, by_key=bool(by_key))
            for window in windows if by_key else self._fitting(windows, target):
                progress = Progress(label, done + here, total, "slots", safe=False)
                watch = ReplicaWatch(keyspace, target)
                yield from watch.confirm(progress)
                begun += len(window)
                evicted = _evicted_keys(target)
                if by_key:
                    yield from by_key.move(window, watch, progress)
                else:
                    yield from self._move_atomically(source, target, window, watch, progress)
                transfer.confirmed = watch.confirmed or watch.position()
                for counts in count_keys(target, window):
                    for slot, number in counts.items():
                        arrived[slot] = number
                here += len(window)
                self._context.session.done_writing = done + here == total
                yield Progress(label, done + here, total, "slots", moved(source, target, slots[:here], arrived))
                if any(keys[slot] for slot in window):
                    _require_no_eviction(target, evicted)
        finally:
            transfer.slots = slots[:begun]
            transfer.keys = [arrived[slot] for slot in slots[:begun]]
            journal.save(self._context, self._record)
        # A node that takes slots before it has heard of the last move can leave the nodes with different maps.
        yield from await_agreement(self._context)
        # A replica that has missed the move would keep its old keys, out of every client's reach, once promoted.
        if source.has_replicas and any("myself" in node.flags and node.ranges for node in read_nodes(source.server)):
            yield from ReplicaWatch(keyspace, source).confirm(Progress(f"waiting for the replicas of {source.name}"))

    def close_slot(self, cluster: Group, fix: repair.Fix) -> Iterator[Event]:
        """Close the slot of `fix`: MIGRATE its remaining keys to the target or, if it has no owner, assign it there.

        Then clear its MIGRATING and IMPORTING flags on every primary. Raise Failure if a key is too big to move.
        The slot is first added to the journal, and keys move only once the target's replicas have caught up.
        """
        slot, target = fix.slot, fix.target
        self._note_slots([slot])
        if source := fix.source:
            checks.require_fit(source, target)
            for server in source.databases():
                names = list_keys(server, [slot], 10_000)[0].keys
                self._contents.note(server.db, names, KeySizer(server).measure(names, THOROUGH))
            if (
                slot in self._contents.notable
                and (stall := self._methods.stall(source, slot))
                and not self._options.allow_stall
            ):
                raise Failure(f"slot {slot} stays open, since {stall.subject} {stall.message}")
            watch = ReplicaWatch(self._context.keyspace, target)
            progress = Progress(f"closing slot {slot}", safe=False)
            yield from watch.confirm(progress)
            if source.id not in self._record.sources:  # so that the next run finds this move's spool
                self._record.transfers.append(journal.Transfer(source.id, watch.position(), [], []))
                journal.save(self._context, self._record)
            yield from self._classic(source, target).move([slot], watch, progress)
        elif slot not in target.own.slots:
            for _ in repair.AssignSlots(cluster, target, [slot]).run(self._context):
                yield Progress(f"closing slot {slot}", safe=False)
        for peer in cluster.primaries:
            flagged = peer is not source and slot in (*peer.own.migrating, *peer.own.importing)
            if flagged and peer.server.info("replication")["role"] == "master":
                set_slots(self._context.writable(peer.server), [slot], "STABLE")

    def _windows(self, slots: list[int], keys: list[int], watch: ReplicaWatch, *, by_key: bool) -> Iterator[list[int]]:
        """Return the slots in batches, sized for MIGRATE if `by_key`, and else for an atomic migration.

        `keys` has the number of keys in each slot. An atomic batch is smaller if the target has replicas.
        """
        if by_key:
            return classic.windows(slots, keys, classic.WINDOW, classic.WINDOW_KEYS)
        most = atomic.TASK_RANGES if len(as_ranges(slots)) > atomic.TASK_RANGES else atomic.TASK_SLOTS
        if not watch.replicas:
            return classic.windows(slots, keys, most, atomic.TASK_KEYS)
        bytes_per_key = atomic.SPOOLED_TASK_BYTES // atomic.SPOOLED_TASK_KEYS
        weights = [max(number, size // bytes_per_key) for number, size in zip(keys, self._contents.size, strict=True)]
        return classic.windows(slots, weights, most, atomic.SPOOLED_TASK_KEYS)

    def _fitting(self, windows: Iterator[list[int]], target: Member) -> Iterator[list[int]]:
        """Yield the batches of slots, split so that each fits below the target's maxmemory even if its keys grow.

        An atomic import ignores maxmemory. Raise Failure once the target has no room for the next one.
        """
        for slots in windows:
            while slots:
                memory = Memory.of(target.server)
                totals = list(accumulate(self._contents.size[slot] for slot in slots))
                fitting = max(1, bisect_right(totals, memory.free / MOST_GROWTH)) if memory.limit else len(slots)
                memory.require(totals[fitting - 1], target.name)
                yield slots[:fitting]
                slots = slots[fitting:]

    def _move_atomically(
        self, source: Member, target: Member, slots: list[int], watch: ReplicaWatch, progress: Progress
    ) -> Iterator[Event]:
        """Migrate the slots atomically. If the target has replicas, keep the keys in a spool until those have them.

        Yield `progress`, and a warning for what is too big for the spool.
        """
        if not watch.replicas:
            yield from atomic.move(self._context, source, target, slots, watch, progress)
            return
        spool = Spool(source.id, watch.position(), atomic=True)
        for server in source.databases():
            yield from self._copy_slots(spool, server, slots, progress)
        yield from spool.findings()
        yield from watch.confirm(progress)
        spool.before = watch.position()
        spool.save(self._folder)
        yield from atomic.move(self._context, source, target, slots, watch, progress)
        spool.offset_after = watch.position().offset
        try:
            yield from watch.confirm(progress)
        except Failure:
            spool.save(self._folder)
            raise
        spool.remove(self._folder)

    def _copy_slots(
        self, spool: Spool, server: ReadOnlyServer, slots: list[int], progress: Progress
    ) -> Iterator[Event]:
        """Read the keys of these slots from `server` into the spool, in memory, and yield `progress` meanwhile.

        Of a key too big for --stall-limit only the name is kept. A slot with too many keys to list is noted as partial.
        """
        names: list[bytes] = []
        for batch in server.session.batches(start=1, limit=256).split(slots, self._contents.size.__getitem__):
            for slot, listing in zip(batch, list_keys(server, batch, _LISTED_KEYS), strict=True):
                names += listing.keys
                if listing.is_partial:
                    spool.partial_slots.append(slot)
            yield progress
        sizes = dict(zip(names, KeySizer(server).measure(names, THOROUGH), strict=True))
        most_bytes = float("inf") if self._options.allow_stall else checks.largest_gentle(self._options.stall_limit)
        for _ in spool.copy(server, sizes, most_bytes):
            yield progress

    def _require_gentle(self, server: ReadOnlyServer, key: bytes, size: int) -> None:
        """Raise Failure if MIGRATE of this key would take over twice --stall-limit, unless --allow-stall is given.

        The margin is there so that a key that was just below the limit in the plan leaves no slot open.
        """
        seconds = checks.stall_of(server, key, size)[1]
        if seconds > 2 * self._options.stall_limit and not self._options.allow_stall:
            raise Failure(
                f"{show(key)} has grown to {format_size(size)}, and moving it would stall its node for about "
                f"{format_duration(seconds)}. Its slot stays open. Shrink it or add --allow-stall, and run again."
            )

    def _classic(self, source: Member, target: Member) -> classic.ClassicMover:
        """Return the mover that takes slots from one node to another by MIGRATE."""
        options = self._options
        return classic.ClassicMover(
            self._context, source, target, self._require_gentle, allow_stall=options.allow_stall, prefer=options.prefer
        )

    def _note_slots(self, slots: Sequence[int]) -> None:
        """Add these slots to the journal, and store it."""
        self._record.ranges = [list(span) for span in as_ranges({*self._record.slots, *slots})]
        journal.save(self._context, self._record)


def _evicted_keys(node: Member) -> int:
    """Return how many keys a node has evicted so far."""
    return int(node.server.info("stats").get("evicted_keys", 0))


def _require_no_eviction(target: Member, before: int) -> None:
    """Raise Failure if a move's target has evicted keys since its count was `before`."""
    if (evicted := _evicted_keys(target) - before) > 0:
        raise Failure(
            f"{target.name} has evicted {count(evicted, 'key')} while it took slots, so no more are moved. The keys "
            "may take more memory there than on their source. Raise its maxmemory"
        )


def moved(source: Member, target: Member, slots: Sequence[int], keys: Sequence[int]) -> list[Effect]:
    """Return the effects of a move: the slots' change of owner, and the counts of slots and of keys.

    `keys` has the number of keys in each slot of the cluster.
    """
    moving = sum(map(keys.__getitem__, slots))
    subject = f"{count(len(slots), 'slot')} with {count(moving, 'key')} ({spans(slots)})"
    return [Change(subject, source.name, target.name), Tally(slots=len(slots), keys=moving)]


def parse_move(item: bytes) -> tuple[int, str, str] | None:
    """Return the slot and the names of its source and target from a plan's item, or None if that is no move."""
    found = re.fullmatch(r"slot (\d+): (.+) -> (.+)", item.decode(errors="replace"))
    return (int(found[1]), found[2], found[3]) if found else None


@dataclass
class AwaitMigrations(Action):
    """Wait for the atomic migrations that these nodes go on with after their client has gone."""

    nodes: Sequence[Member]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until none of the nodes is in an atomic migration."""
        while any(atomic.busy(node.server) for node in self.nodes):
            yield Pause(0.2, "for an atomic migration that is under way")


@dataclass
class MoveSlots(Action):
    """Move slots from one node to another. `done` and `total` count the slots of the whole plan."""

    methods: MoveMethods
    record: journal.RebalanceRecord
    source: Member
    target: Member
    slots: list[int]
    keys: list[int]  # in each slot of the cluster
    done: int
    total: int

    def effects(self) -> Sequence[Effect]:
        """Return the change of these slots' owner from source to target, and the counts of slots and keys that move."""
        return moved(self.source, self.target, self.slots, self.keys)

    def plan_items(self) -> Sequence[bytes]:
        """Return one line for each slot, 'slot NNNNN: SOURCE -> TARGET', which a saved plan must have."""
        return [f"slot {slot:05d}: {self.source.name} -> {self.target.name}".encode() for slot in self.slots]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Move the slots and their keys to the target, atomically or by MIGRATE, and yield progress and warnings."""
        mover = Mover(context, self.methods, self.record)
        return mover.move(self.source, self.target, self.slots, self.keys, self.done, self.total)


@dataclass
class CloseSlot(Action):
    """Finish, or call off, the move of a slot that was left open."""

    methods: MoveMethods
    record: journal.RebalanceRecord
    cluster: Group
    fix: repair.Fix

    def effects(self) -> Sequence[Effect]:
        """Return the change of the slot from open to owned by the fix's target, and a count of one repaired slot."""
        return [Change(f"slot {self.fix.slot}", "open", f"on {self.fix.target.name}"), Tally(repaired=1)]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Close one open slot: finish its move, or only clear its flags if no key has to move."""
        yield from Mover(context, self.methods, self.record).close_slot(self.cluster, self.fix)
        yield Progress(f"closing slot {self.fix.slot}", so_far=self.effects())
