"""Takes removals to their end: many small keys in one batch, a big key over many."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from remedis.errors import Failure, Refused
from remedis.fleet.guarded import NoAtomicWrite, Outcome, run_guarded
from remedis.operations.base import Target
from remedis.operations.byte_budget import ElementTooLarge
from remedis.operations.measure import Scales
from remedis.operations.reading import ValueReader
from remedis.operations.removal.archiving import Archiver
from remedis.operations.removal.cut import Bite, Cut
from remedis.operations.round_trips import run_together
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.units import format_size

# Even UNLINK frees a string on the command thread, at about 0.12 ms a megabyte. So it is with one element.
LARGEST_GENTLE_FREE = 32 * 2**20
_KEY_COST = 8  # what a key costs beside its elements, in elements
_SMALL_ELEMENT = 1024  # bytes
_EXACT_UP_TO = 512  # elements; a key with more is sized by a sample
_MAX_CONFLICTS = 40  # in a row, on one key

Planned = list[tuple[Cut, Bite]]


class Shredder:
    """Runs removals in batches. While a task plans, it looks and counts without removing."""

    def __init__(self, target: Target, archiver: Archiver | None = None, *, allow_stall: bool = False) -> None:
        self.reader = ValueReader(target.keyspace, allow_stall)
        self._keyspace = target.keyspace
        self._archiver = archiver
        self._allow_stall = allow_stall
        # Any batch can meet a table that has begun to shrink, where an element costs three times as much.
        self._batches = target.session.batches(limit=1024 if archiver else 2048)
        self._scales = Scales(self._keyspace)
        self._unconfirmed: Planned = []  # sent, with no reply yet

    def rounds(self, cuts: Sequence[Cut]) -> Iterator[Cut]:
        """Yields, after each batch, the first removal in it."""
        self._resolve_unconfirmed()
        self._weigh([cut for cut in cuts if not cut.done and not cut.heft])
        queue = deque(cut for cut in cuts if not cut.done)
        if cuts and not queue:
            yield cuts[0]  # what has just been resolved is progress too
        while queue:
            with self._batches.step() as step:
                taken, planned = self._plan_batch(queue, step.size)
                step.done = _KEY_COST * len(taken) + sum(max(b.count, b.weight) * cut.heft for cut, b in planned)
                if self._keyspace.session.may_write:
                    self._remove(planned)
                else:
                    for cut, bite in planned:
                        _advance(cut, bite, bite.count, bite.length - bite.count)
            queue.extendleft(cut for cut in reversed(taken) if not cut.done)
            yield taken[0]

    def _weigh(self, cuts: Sequence[Cut]) -> None:
        """The first batch cannot be sized by an earlier one, and a few elements of megabytes are a stall."""
        collections = {cut.key: cut.length for cut in cuts if cut.type != "string"}
        sizes = self._scales.sample(collections, _EXACT_UP_TO)
        for cut in cuts:
            size = cut.length if cut.type == "string" else sizes.get(cut.key)
            mean = 0 if cut.type == "string" else (size or 0) // max(cut.length, 1)
            cut.heft = 1 + mean // _SMALL_ELEMENT
            exact = cut.type == "string" or cut.length <= _EXACT_UP_TO
            if size is not None and exact and size <= self.reader.budget.for_batch(cut.key):
                cut.small_size = size
            if mean > LARGEST_GENTLE_FREE and not self._allow_stall:
                message = f"left in place: freeing elements of {format_size(mean)} stalls the server; add --allow-stall"
                cut.give_up("would-stall", "critical", message)

    def _plan_batch(self, queue: deque[Cut], room: int) -> tuple[list[Cut], Planned]:
        """Take removals from the queue until the batch is full, of elements or of bytes."""
        taken: list[Cut] = []
        planned: Planned = []
        bytes_left = self.reader.budget.for_batch(queue[0].key)
        while queue and (not taken or (bytes_left > MAX_BATCH_BYTES // 2 and room >= _cost(queue[0], room))):
            shares = _next_shares(queue, room, bytes_left)
            found = self._look(shares)
            taken += (cut for cut, _ in shares)
            planned += found
            room -= sum(_cost(cut, share * cut.heft) for cut, share in shares)
            bytes_left -= sum(bite.size for _, bite in found)
        return taken, planned

    def _look(self, shares: list[tuple[Cut, int]]) -> Planned:
        planned = []
        lengths = [cut.length for cut, _ in shares]
        outcomes = run_together(self._keyspace, [cut.look(self.reader, most) for cut, most in shares])
        for (cut, _), last_length, outcome in zip(shares, lengths, outcomes, strict=True):
            if isinstance(outcome, Failure):
                _stop_at(cut, outcome)
            elif outcome:
                planned.append((cut, outcome))
            elif last_length and not cut.length:
                _note_vanished(cut)
            else:
                cut.done = True
        return planned

    def _remove(self, planned: Planned) -> None:
        if self._archiver:
            self._archiver.save([bite for _, bite in planned])
        self._unconfirmed = planned
        try:
            outcomes = self._write(planned)
        except (Refused, NoAtomicWrite):
            with suppress(Failure):
                self._resolve_unconfirmed()
            raise
        if self._archiver:
            self._archiver.confirm([outcome is not None for outcome in outcomes])
        self._unconfirmed = []
        for (cut, bite), replies in zip(planned, outcomes, strict=True):
            if replies is not None:
                _account(cut, bite, replies)
            elif not cut.done:
                self._note_conflict(cut)

    def _write(self, planned: Planned) -> list[Outcome]:
        light = iter(run_guarded(self._keyspace, [bite.unit for _, bite in planned if not bite.unit.heavy]))
        return [self._write_heavy(cut, bite) if bite.unit.heavy else next(light) for cut, bite in planned]

    def _write_heavy(self, cut: Cut, bite: Bite) -> Outcome:
        try:
            return run_guarded(self._keyspace, [bite.unit])[0]
        except NoAtomicWrite:
            if self._allow_stall or bite.size <= self.reader.budget.for_element(cut.key):
                return run_guarded(self._keyspace, [replace(bite.unit, heavy=False)])[0]
        message = (
            "left in place: over maxmemory this server has no gentle way to remove a big string only if it is "
            "unchanged. Run again now that there is more room, or add --allow-stall"
        )
        cut.give_up("would-stall", "critical", message)
        return None

    def _resolve_unconfirmed(self) -> None:
        """Find out what became of the batch that was on its way when the connection was lost."""
        if self._archiver:
            outcomes = zip(self._unconfirmed, self._archiver.resolve_unconfirmed(), strict=False)
            removed = [bite.count if gone else None for (_, bite), gone in outcomes]
        else:
            removed = [self._removed_since(cut, bite) for cut, bite in self._unconfirmed]
        for (cut, bite), count in zip(self._unconfirmed, removed, strict=False):
            if count is not None and bite.unit.writes:
                _advance(cut, bite, count, bite.length - count, complete=count == bite.count)
        self._unconfirmed = []

    def _removed_since(self, cut: Cut, bite: Bite) -> int | None:
        if not bite.count:
            return None if self._keyspace.call("EXISTS", cut.key) else 0
        (length,) = self._keyspace.pipeline([cut.read_length], allow=("WRONGTYPE",))
        return min(bite.count, bite.length - length) if isinstance(length, int) and length < bite.length else None

    def _note_conflict(self, cut: Cut) -> None:
        cut.conflict()
        if cut.conflicts >= _MAX_CONFLICTS:
            cure = "pause its writers" if self._keyspace.session.scripting else "pause its writers, or allow EVAL"
            cut.give_up("too-busy", "critical", f"it changes faster than it can be removed safely; {cure}")


def _next_shares(queue: deque[Cut], room: int, bytes_left: int) -> list[tuple[Cut, int]]:
    """Removals that can be read in one round trip, each with the number of elements that it may take.

    A key of unknown size may use the whole budget of bytes, so it is read alone.
    """
    shares: list[tuple[Cut, int]] = []
    while queue:
        cut = queue[0]
        size = (bytes_left if cut.small_size is None else cut.small_size) if cut.reads_values else 0
        if shares and (room < _cost(cut, room) or size > bytes_left or (cut.reads_values and not cut.small)):
            break
        shares.append((queue.popleft(), _share(cut, room)))
        room, bytes_left = room - _cost(cut, room), bytes_left - size
        if cut.reads_values and not cut.small:
            break
    return shares


def _share(cut: Cut, room: int) -> int:
    return max(1, min(room // cut.heft, cut.ramp))


def _cost(cut: Cut, room: int) -> int:
    if cut.type == "string":
        return cut.goal + _KEY_COST
    return min(_share(cut, room), max(cut.goal - cut.worked, 1)) * cut.heft + _KEY_COST


def _account(cut: Cut, bite: Bite, replies: list[int]) -> None:
    if not bite.count:
        _advance(cut, bite, 0, bite.length)
        return
    removed, length = cut.count_removed(replies), replies[-1]
    if not removed and not length:
        _note_vanished(cut)
    else:
        _advance(cut, bite, removed, length, complete=None not in replies)


def _advance(cut: Cut, bite: Bite, removed: int, length: int, *, complete: bool = True) -> None:
    """`complete` is false if the server left out some of the batch's writes."""
    cut.removed += removed
    cut.worked += max(removed, bite.weight, 1)
    cut.length, cut.conflicts = length, 0
    cut.ramp = min(cut.ramp * 2, 2**16)
    unlinked = bool(bite.unit.writes) and not bite.count
    cut.deleted = unlinked or (bool(removed) and not length and cut.type != "stream")
    if complete:
        cut.cursor, cut.done = bite.cursor, bite.last
    # A key that appears under the same name from now on is the application's.
    cut.done |= cut.deleted
    if not cut.done and cut.removed > 2 * max(cut.goal, 1000):
        message = "it is written to faster than it shrinks, so this run stops short of the goal"
        cut.give_up("outpaced", "critical" if cut.whole else "warning", message)


def _stop_at(cut: Cut, failure: Failure) -> None:
    if isinstance(failure, ElementTooLarge):
        cut.give_up(failure.code, "critical", f"{'the rest is ' if cut.removed else ''}left in place: {failure.cause}")
    elif isinstance(failure, Refused) and "no such key" in failure.reply:
        _note_vanished(cut)
    elif isinstance(failure, Refused) and ("WRONGTYPE" in failure.reply or failure.code == "NOGROUP"):
        cut.give_up("key-replaced", "warning", "it was replaced meanwhile, and is left as it is now")
    else:
        raise failure


def _note_vanished(cut: Cut) -> None:
    cut.length, cut.done = 0, True
    if cut.archiving or cut.removed:
        message = f"it expired, or someone else removed it, after remedis had removed {cut.removed:,} of its elements"
        cut.give_up("key-vanished", "warning", f"{message}; the archive has no more" if cut.archiving else message)
