"""Takes removals to their end: many small keys in one batch, a big key over many."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from remedis.core.errors import CommandError, Failure
from remedis.core.units import format_size
from remedis.framework.context import PlanContext
from remedis.keyspace.conditional import Replies, run_conditionally, run_spaced
from remedis.keyspace.keyspace import Keyspace
from remedis.keyspace.transaction import NoAtomicWrite
from remedis.server.pacing import AIM, MAX_BATCH_BYTES
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import run_together
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.archiving import Archiver
from remedis.toolkit.keys.removal.freeing import LARGEST_GENTLE_FREE
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, RemovalBatch
from remedis.toolkit.keys.selection.filters import ServerFilters
from remedis.toolkit.keys.sizing.sizer import KeySizer

_KEY_COST = 8  # what a key costs beside its elements, in elements
_SMALL_ELEMENT = 1024  # bytes
_EXACT_UP_TO = 512  # elements; a key with more is sized by a sample
_STEADY = 1024  # a key's batches have grown this far without trouble
_MOST_AHEAD = 15  # batches; a network that holds them up can deliver them back to back
_MAX_CONFLICTS = 40  # in a row, on one key

Planned = list[tuple[KeyRemoval, RemovalBatch]]


class BatchRemover:
    """Runs removals in batches that are bounded by time and by bytes."""

    def __init__(
        self,
        context: PlanContext,
        filters: ServerFilters | None,
        archiver: Archiver | None,
        *,
        allow_stall: bool = False,
    ) -> None:
        """Set up the batches. Keys are checked again by `filters`, and saved first by `archiver`, where given."""
        self.reader = ValueReader(context.keyspace, allow_stall)
        self._keyspace = context.keyspace
        self._filters = filters
        self._archiver = archiver
        self._allow_stall = allow_stall
        # Any batch can meet a table that has begun to shrink, where an element costs three times as much.
        self._batches = context.session.batches(limit=1024 if archiver else 2048)
        self._interval = context.session.budget * AIM * 100 / context.run.duty  # between batches that are sent ahead
        self._sizer = KeySizer(self._keyspace)
        self._unconfirmed: Planned = []  # sent, with no reply yet
        self._written: deque[tuple[KeyRemoval, RemovalBatch]] = deque()  # still to be given to `after_write`

    def remove(self, removals: Sequence[KeyRemoval], keyspace: Keyspace) -> Iterator[KeyRemoval]:
        """Remove the elements from the keys, batch by batch, and yield each batch's first removal to show progress.

        Batches whose replies were lost earlier are settled first. Each removal gathers its own counts and findings.
        """
        self._resolve_unconfirmed(keyspace)
        begun = self._filters.begun if self._filters else None
        for removal in self._in_batches(removals, partial(self._remove, keyspace)):
            if begun:
                begun.note_outcome(removals)
            yield removal
        if begun:
            begun.flush()

    def count(self, removals: Sequence[KeyRemoval]) -> Iterator[KeyRemoval]:
        """Go through the batches as `remove` does, and yield the same, but write nothing.

        Each removal is marked as a dry run, and its `removed` counts what would go.
        """
        for removal in removals:
            removal.dry_run = True
        return self._in_batches(removals, _pretend)

    def _in_batches(self, removals: Sequence[KeyRemoval], carry_out: Callable[[Planned], None]) -> Iterator[KeyRemoval]:
        """Find the removals' next batches, and pass them to `carry_out` in groups, until every removal is done.

        The sizes of the elements are estimated first, which ends a removal whose elements are too big.
        After each group, yield its first removal, to show progress.
        """
        self._estimate_element_sizes(
            [removal for removal in removals if not removal.done and not removal.element_weight]
        )
        queue = deque(removal for removal in removals if not removal.done)
        if removals and not queue:
            yield removals[0]  # what has just been resolved is progress too
        while queue:
            with self._batches.batch() as running:
                taken, planned = self._plan_batch(queue, running.size)
                weights = (max(batch.count, batch.weight) * removal.element_weight for removal, batch in planned)
                running.done = _KEY_COST * len(taken) + sum(weights)
                carry_out(planned)
            queue.extendleft(removal for removal in reversed(taken) if not removal.done)
            yield taken[0]

    def _estimate_element_sizes(self, removals: Sequence[KeyRemoval]) -> None:
        """Set each removal's `element_weight` and `small_size` by a sample. End those whose elements are too big.

        The first batch cannot be sized by an earlier one, and a few elements of megabytes are a stall.
        """
        collections = {removal.key: removal.length for removal in removals if removal.type != "string"}
        sizes = self._sizer.sample(collections, _EXACT_UP_TO)
        for removal in removals:
            size = removal.length if removal.type == "string" else sizes.get(removal.key)
            mean = 0 if removal.type == "string" else (size or 0) // max(removal.length, 1)
            removal.element_weight = 1 + mean // _SMALL_ELEMENT
            exact = removal.type == "string" or removal.length <= _EXACT_UP_TO
            if size is not None and exact and size <= self.reader.budget.for_batch(removal.key):
                removal.small_size = size
            if mean > LARGEST_GENTLE_FREE and removal.frees_values and not self._allow_stall:
                message = f"left in place: freeing elements of {format_size(mean)} stalls the server; add --allow-stall"
                removal.give_up("would-stall", "critical", message)

    def _plan_batch(self, queue: deque[KeyRemoval], room: int) -> tuple[list[KeyRemoval], Planned]:
        """Take removals from the queue until a batch of `room` small elements is full.

        Return (the removals taken, a (removal, batch) pair for each of them that has a next batch).
        """
        taken: list[KeyRemoval] = []
        planned: Planned = []
        bytes_left = self.reader.budget.for_batch(queue[0].key)
        while queue and (not taken or (bytes_left > MAX_BATCH_BYTES // 2 and room >= _cost(queue[0], room))):
            shares = _next_shares(queue, room, bytes_left)
            found = self._find_batches(shares)
            taken += (removal for removal, _ in shares)
            planned += found
            room -= sum(_cost(removal, share * removal.element_weight) for removal, share in shares)
            bytes_left -= sum(batch.size for _, batch in found)
        return taken, planned

    def _find_batches(self, shares: list[tuple[KeyRemoval, int]]) -> Planned:
        """Return (removal, its next batch) for each (removal, most elements) in `shares`.

        Mark a removal as done instead if it is finished, fails the filters or cannot go on.
        """
        planned = []
        self._spare_changed_keys([removal for removal, _ in shares if not removal.dry_run])
        shares = [(removal, most) for removal, most in shares if not removal.done]
        lengths = [removal.length for removal, _ in shares]
        outcomes = run_together(self._keyspace, [removal.next_batch(self.reader, most) for removal, most in shares])
        if self._filters:
            self._filters.note_read(removal.key for removal, _ in shares)
        for (removal, _), last_length, outcome in zip(shares, lengths, outcomes, strict=True):
            if isinstance(outcome, Failure):
                _stop_at(removal, outcome)
            elif outcome:
                planned.append((removal, self._guarded(outcome)))
            elif last_length and not removal.length:
                _note_vanished(removal)
            else:
                removal.done = True
        return planned

    def _spare_changed_keys(self, removals: list[KeyRemoval]) -> None:
        """Check the filters again, and end each removal whose key no longer passes, as after a use or a new TTL.

        A key that is partly removed by then gets a warning.
        """
        if not self._filters:
            return
        for begun in (False, True):
            some = {removal.key: removal for removal in removals if bool(removal.removed) is begun}
            refused = any(removal.conflicts for removal in some.values())
            passing = self._filters.recheck(list(some), untouched=not begun, at_once=refused)
            for removal in map(some.__getitem__, some.keys() - set(passing)):
                removal.done = removal.spared = True
                if begun:
                    message = (
                        f"it was used or changed after {removal.removed:,} {removal.unit} had gone; the rest stays"
                    )
                    removal.give_up("changed-meanwhile", "warning", message)

    def _guarded(self, batch: RemovalBatch) -> RemovalBatch:
        """Add the filters' conditions to the batch's guards, and return the batch."""
        write = batch.write
        if self._filters and write.writes and (conditions := self._filters.conditions(write.key)):
            batch.write = replace(write, guards=[*conditions, *write.guards])
        return batch

    def _remove(self, keyspace: Keyspace, planned: Planned) -> None:
        """Archive the batches if there is an archive, send them, and update each removal from the replies.

        A batch whose guards failed counts as a conflict. Over a slow link, further batches are sent without waiting.
        Beforehand, the keys are recorded as half removed where the filters need that. Afterwards, `after_write` runs.
        """
        ahead = self._batches_ahead(planned)
        if self._filters:
            self._filters.begun.note_sending([*planned, *((planned[0][0], batch) for batch in ahead)])
        if ahead:
            self._remove_without_waiting(keyspace, planned[0][0], [planned[0][1], *ahead])
            return
        if self._archiver:
            self._archiver.save([batch for _, batch in planned])
        self._unconfirmed = planned
        try:
            outcomes = self._write(keyspace, planned)
        except (CommandError, NoAtomicWrite):
            with suppress(Failure):
                self._resolve_unconfirmed(keyspace)
            raise
        if self._archiver:
            self._archiver.confirm([outcome is not None for outcome in outcomes])
        self._unconfirmed = []
        for (removal, batch), replies in zip(planned, outcomes, strict=True):
            if replies is not None:
                _account(removal, batch, replies)
                if keyspace.primary_of(removal.key).link.is_slow:
                    removal.length_seen_at = time.monotonic()
                self._written.append((removal, batch))
            elif not removal.done:
                self._note_conflict(removal)
        self._look_after_writes(keyspace)

    def _look_after_writes(self, keyspace: Keyspace) -> None:
        """Call each removal's `after_write` for its written batches.

        A batch stays queued until that call returns, so that a lost connection skips none.
        """
        while self._written:
            removal, batch = self._written[0]
            removal.after_write(keyspace, batch)
            self._written.popleft()

    def _batches_ahead(self, planned: Planned) -> list[RemovalBatch]:
        """Return the further batches of a key to send before the reply to the planned one, or [] if that is not safe.

        This is only for one big key over a slow link, where waiting for each reply takes longer than the work.
        """
        if len(planned) != 1:
            return []
        ((removal, batch),) = planned
        link = self._keyspace.primary_of(removal.key).link
        is_steady = removal.batch_limit >= _STEADY and not (removal.conflicts or batch.write.guards)
        if not link.is_slow or not (is_steady and link.has_clock and self._keyspace.allows_scripts()):
            return []
        return removal.batches_after(batch, self.reader, min(_MOST_AHEAD, int(3 * link.round_trip / self._interval)))

    def _remove_without_waiting(self, keyspace: Keyspace, removal: KeyRemoval, batches: list[RemovalBatch]) -> None:
        """Send one key's batches at intervals, without waiting for each reply, and then count the results."""
        self._unconfirmed = [(removal, batch) for batch in batches]
        try:
            outcomes = run_spaced(keyspace, [batch.write for batch in batches], self._interval)
        except CommandError:
            with suppress(Failure):
                self._resolve_unconfirmed(keyspace)
            raise
        self._unconfirmed = []
        if outcomes[0] is None:
            self._note_conflict(removal)
        for batch, replies in zip(batches, outcomes, strict=True):
            if replies is not None and not removal.done:
                _account(removal, batch, replies)
        if outcomes[-1] is not None:
            removal.length_seen_at = time.monotonic()

    def _write(self, keyspace: Keyspace, planned: Planned) -> list[Replies]:
        """Send the conditional writes, and return each one's replies, or None if it was not carried out.

        A write whose guards compare a big string goes on its own, and its key is given up if that would be a stall.
        """
        light = iter(run_conditionally(keyspace, [batch.write for _, batch in planned if not batch.write.heavy]))
        return [
            self._write_heavy(keyspace, removal, batch) if batch.write.heavy else next(light)
            for removal, batch in planned
        ]

    def _write_heavy(self, keyspace: Keyspace, removal: KeyRemoval, batch: RemovalBatch) -> Replies:
        """Send a write whose guards compare a big string, and return its replies, or None if it was not carried out.

        If it can only be done with a stall, and that is not allowed, give the key up with a critical finding.
        """
        try:
            return run_conditionally(keyspace, [batch.write])[0]
        except NoAtomicWrite:
            if self._allow_stall or batch.size <= self.reader.budget.for_element(removal.key):
                return run_conditionally(keyspace, [replace(batch.write, heavy=False)])[0]
        message = (
            "left in place: over maxmemory this server has no gentle way to remove a big string only if it is "
            "unchanged. Run again now that there is more room, or add --allow-stall"
        )
        removal.give_up("would-stall", "critical", message)
        return None

    def _resolve_unconfirmed(self, keyspace: Keyspace) -> None:
        """Find out which batches without a reply were carried out, and count those in their removals.

        Any archive is told which have gone. Then `after_write` runs for each written batch that has not had it yet.
        No cursor moves on, since it may be the application that has removed elements.
        """
        if self._archiver:
            outcomes = zip(self._unconfirmed, self._archiver.resolve_unconfirmed(), strict=False)
            removed = [batch.count if gone else None for (_, batch), gone in outcomes]
        else:
            removed = [removal.removed_after_lost_reply(batch) for removal, batch in self._unconfirmed]
        for (removal, batch), count in zip(self._unconfirmed, removed, strict=False):
            if count is not None and batch.write.writes:
                _advance(removal, batch, count, batch.length - count, complete=False)
                self._written.append((removal, batch))
        self._unconfirmed = []
        self._look_after_writes(keyspace)

    def _note_conflict(self, removal: KeyRemoval) -> None:
        """Count a write whose guards failed, and give the key up after too many in a row."""
        removal.conflict()
        if removal.conflicts >= _MAX_CONFLICTS:
            cure = "pause its writers" if self._keyspace.session.scripting else "pause its writers, or allow EVAL"
            removal.give_up("too-busy", "critical", f"it changes faster than it can be removed safely; {cure}")


def _next_shares(queue: deque[KeyRemoval], room: int, bytes_left: int) -> list[tuple[KeyRemoval, int]]:
    """Pop the removals that can be read in one round trip, and return (removal, most elements) for each.

    `room` and `bytes_left` are what the batch can still take, in small elements and in bytes.
    A key of unknown size may use the whole budget of bytes, so it is read alone.
    """
    shares: list[tuple[KeyRemoval, int]] = []
    while queue:
        removal = queue[0]
        size = (bytes_left if removal.small_size is None else removal.small_size) if removal.reads_values else 0
        if shares and (
            room < _cost(removal, room) or size > bytes_left or (removal.reads_values and not removal.small)
        ):
            break
        shares.append((queue.popleft(), _share(removal, room)))
        room = room - _cost(removal, room)
        bytes_left = bytes_left - size
        if removal.reads_values and not removal.small:
            break
    return shares


def _share(removal: KeyRemoval, room: int) -> int:
    """Return how many of a key's elements may go in a batch that has `room` for so many small elements."""
    return max(1, min(room // removal.element_weight, removal.batch_limit))


def _cost(removal: KeyRemoval, room: int) -> int:
    """Return how much of a batch's `room`, counted in small elements, this key's next share would take."""
    if removal.type == "string":
        return removal.goal + _KEY_COST
    return min(_share(removal, room), max(removal.goal - removal.worked, 1)) * removal.element_weight + _KEY_COST


def _pretend(planned: Planned) -> None:
    """Advance each removal as if its batch had been written, for a dry run."""
    for removal, batch in planned:
        _advance(removal, batch, batch.count, batch.length - batch.count)


def _account(removal: KeyRemoval, batch: RemovalBatch, replies: list[int]) -> None:
    """Update a removal from the replies to its batch, or end it if they show that the key has vanished."""
    if not batch.count:
        _advance(removal, batch, 0, batch.length)
        return
    removed, length = removal.outcome(batch, replies)
    if not removed and not length:
        _note_vanished(removal)
    else:
        _advance(removal, batch, removed, length, complete=None not in replies)


def _advance(removal: KeyRemoval, batch: RemovalBatch, removed: int, length: int, *, complete: bool = True) -> None:
    """Update a removal's counts, cursor and `done` after a batch that took `removed` elements and left `length`.

    Give it up if the key grows faster than it shrinks. `complete` is false if some of the writes may not have run.
    """
    removal.removed += removed
    removal.worked += max(removed, batch.weight, 1)
    removal.length = length
    removal.conflicts = 0
    removal.batch_limit = min(removal.batch_limit * 2, 2**16)
    unlinked = bool(batch.write.writes) and not batch.count
    removal.deleted = unlinked or (bool(removed) and not length and removal.type != "stream")
    if complete:
        removal.cursor = batch.cursor
        removal.done = batch.last
    else:
        removal.look_again()
    # A key that appears under the same name from now on is the application's.
    removal.done |= removal.deleted
    if not removal.done and removal.removed > 2 * max(removal.goal, 1000):
        message = "it is written to faster than it shrinks, so this run stops short of the goal"
        removal.give_up("outpaced", "critical" if removal.whole else "warning", message)


def _stop_at(removal: KeyRemoval, failure: Failure) -> None:
    """End the removal, with a finding, if `failure` says an element is too large or the key is gone or replaced.

    Raise any other failure.
    """
    if isinstance(failure, ElementTooLarge):
        removal.give_up(
            failure.code, "critical", f"{'the rest is ' if removal.removed else ''}left in place: {failure.cause}"
        )
    elif isinstance(failure, CommandError) and "no such key" in failure.reply:
        _note_vanished(removal)
    elif isinstance(failure, CommandError) and ("WRONGTYPE" in failure.reply or failure.code == "NOGROUP"):
        removal.give_up("key-replaced", "warning", "it was replaced meanwhile, and is left as it is now")
    else:
        raise failure


def _note_vanished(removal: KeyRemoval) -> None:
    """End the removal of a key that is gone, with a warning if it was being archived or was partly removed."""
    removal.length = 0
    removal.done = True
    if removal.archiving or removal.removed:
        message = (
            f"it expired, or someone else removed it, after remedis had removed {removal.removed:,} of its elements"
        )
        removal.give_up(
            "key-vanished", "warning", f"{message}; the archive has no more" if removal.archiving else message
        )
