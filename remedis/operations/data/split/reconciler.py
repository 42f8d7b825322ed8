"""A pass over the source that brings the targets up to date."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.events import Changes, Event, Pause, Progress, Tally
from remedis.framework.operation import PlanAgain
from remedis.keyspace.keyspace import Keyspace
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.first_copy import NewFields
from remedis.operations.data.split.journal import SeenRows
from remedis.operations.data.split.layouts import fingerprint
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.rules import UNKNOWN, Row, Status, Verdict
from remedis.operations.data.split.source import Fields, Source
from remedis.operations.data.split.survey import removable_orphans
from remedis.operations.data.split.targets import Cell, Replacement, TargetWriter, size_of
from remedis.toolkit.keys.headroom import Headroom
from remedis.toolkit.keys.reading.elements import element_is
from remedis.toolkit.keys.transfer.swap import PageSwapper
from remedis.toolkit.keys.transfer.whole_key import CLOCK_ERROR_MS

SECOND_WRITE = 1.0  # seconds within which an application that has written the source has written the target too
_THERE_BEFORE = Row(UNKNOWN, UNKNOWN, None, status=Status.THEIRS)
_MOST_DEFERRED = 20_000
_MEMORY_PER_FIELD = 300  # bytes beside its value, at most


class _ScannedPage(NamedTuple):
    """A page of the source: how many fields it has, those for the three-way rule, and those to copy in bulk."""

    fields: int
    to_look_at: list[bytes]
    new: NewFields | None


class Reconciler:
    """Writes the targets. The journal hears of each write before the server does, so a kill in between is harmless."""

    def __init__(self, split: SplitRun, keyspace: Keyspace) -> None:
        """Make the writers, the check of free memory and the batch sizes for writing this split's targets."""
        self.comparer = split.comparer
        self.limit = split.limit
        self.prefer = split.prefer
        self._split = split
        self._keyspace = keyspace
        self._layout = split.layout
        self._journal = split.journal
        self._writer = TargetWriter(self._keyspace, self._layout)
        self._headroom = Headroom(self._keyspace)
        self._swapper = PageSwapper(keyspace, self.comparer.values.budget)
        # WATCH, which stands in for scripts, slows down with the square of this.
        self._creations = keyspace.session.batches(limit=1024 if keyspace.allows_scripts() else 200)
        self._updates = self._keyspace.session.batches(limit=1024)
        self._source_key = split.key
        self._copy_gone = self._look_at_all = False
        self.raced: set[bytes] = set()  # fields that changed under us, and need another look
        self.may_write: Callable[[], bool] = lambda: True  # asked before each batch
        # Writes whose reply was lost, by field: what each did, and the fingerprint that it leaves.
        self._unanswered: dict[bytes, tuple[str, int | None]] = {}

    def run(
        self,
        source: Source,
        label: str,
        *,
        copy_gone: bool = False,
        delete: bool = True,
        look_at_all: bool = False,
        is_last_step: bool = False,
    ) -> Iterator[Event]:
        """Make one pass over the source: create, update and (with `delete`) delete targets to match its fields.

        `copy_gone` makes missing targets again, though the application may have deleted them. `look_at_all` also reads
        the targets of unchanged fields. `is_last_step` lets a first copy leave `SplitJournal.merge` to a later run.
        Yield progress, the changes and the findings. At the end, commit to the journal that a pass is complete.
        Raise Failure if it would delete too many targets.
        """
        self._confirm_earlier_writes()
        journal = self._journal
        seen = SeenRows(self._journal)
        done = 0
        self._copy_gone = copy_gone
        self._writer.key_expires_at = source.expires_at
        self._look_at_all = look_at_all or copy_gone or journal.about.restarted
        self.raced.clear()
        self._source_key = source.key
        # Where the application writes the targets too, only the first copy may take a field as it was scanned.
        in_bulk = self.comparer.lead is None or (self.comparer.lead == "source" and not journal.about.copied)
        deferred: list[bytes] = []
        for page in self._ahead(source, seen, in_bulk=in_bulk):
            done += page.fields
            progress = Progress(label, done, max(done, source.length), "fields")
            yield from self._reconcile(source, page.to_look_at, progress)
            if page.new:
                yield from self._create(page.new, deferred, progress)
            if len(deferred) > _MOST_DEFERRED:
                journal.merge()
                yield from self._reconcile(source, list(dict.fromkeys(deferred)), progress)
                deferred = []
            yield progress
        progress = Progress(label, done, done, "fields")
        if deferred or seen.any or look_at_all or not is_last_step:
            journal.merge()
        yield from self._reconcile(source, list(dict.fromkeys(deferred)), progress)
        if delete and look_at_all and journal.about.copied:
            yield from self._delete_orphans(source, progress)
        if delete:
            yield from self._delete_departed(source, seen, progress)
        # Such a pass has looked at every target.
        journal.about.restarted &= bool(self.comparer.problems["lost"] or self.comparer.problems["raced"])
        journal.about.copied = True
        journal.commit()

    def carry_over(self, source: Source, names: Sequence[bytes], progress: Progress) -> Iterator[Event]:
        """Bring the targets of just these fields in line with the source, deleting those whose field is gone.

        It first waits for the replicas, and empties `raced`. Yield `progress`, the changes and the findings. Raise
        Failure if it would delete too many targets.
        """
        self._confirm_earlier_writes()
        self._copy_gone = False
        self._writer.key_expires_at = source.expires_at
        self.raced.clear()
        self._source_key = source.key
        departed: list[bytes] = []
        yield from self._reconcile(source, names, progress, departed=departed)
        if departed:
            self.limit.require(source, len(departed), self.limit.require_intact(source))
            yield from self._reconcile(source, departed, progress, delete=True)

    def would_write(self, state: FieldState) -> bool:
        """Return whether this field's target is to be written, by `SplitRun.would_write`.

        In a pass that was run with `copy_gone`, a target that was copied and is gone now is written too.
        """
        return self._split.would_write(state) or (self._copy_gone and state.is_gone)

    def write(self, states: Sequence[FieldState], progress: Progress) -> Iterator[Event]:
        """Write or delete these fields' targets by compare-and-set. Each batch is recorded in the journal first.

        Fields that were not written are added to `raced`, for another look.
        Yield the changes and `progress`. Raise Failure if memory is short, or a value would stall a server.
        A batch is skipped while `may_write` returns False.
        It waits until the replicas have the writes.
        """
        self._require_room([(state.cell, size_of(state.cell.content), size_of(state.held)) for state in states])
        max_bytes = self.comparer.targets.batch_bytes(state.cell.place.key for state in states)
        for batch in self._updates.split(states, _bytes_to_write, max_bytes=max_bytes):
            if not self.may_write():
                self.raced.update(state.name for state in batch)
                continue
            if self._layout.shares_keys:
                self._journal.own(state.cell.place.key for state in batch if state.cell.content is not None)
            if self.comparer.lead:
                self._journal.remove_earlier(state.cell.place.key for state in batch)
            self._journal.put(
                {c.name: c.wanted._replace(previous=c.held_fingerprint, status=Status.IN_DOUBT) for c in batch}
            )
            unanswered = {state.name: (state.action, state.wanted.written) for state in batch if not state.matches}
            self._unanswered |= unanswered
            made = self._writer.replace([self._replacement(state) for state in batch])
            for name in unanswered:
                del self._unanswered[name]
            outcomes = list(zip(batch, made, strict=True))
            for action in ("deleted", "created", "updated"):
                yield from _effects(
                    action, [state.cell.place.key for state, ok in outcomes if ok and state.action == action]
                )
            self._keyspace.await_replicas()
            self._journal.put({state.name: _row_after_write(state) if ok else state.row for state, ok in outcomes})
            self.comparer.problems["raced"] += made.count(False)
            self.raced.update(state.name for state, ok in outcomes if not ok)
            yield progress

    def count_unanswered(self, states: Sequence[FieldState]) -> Iterator[Event]:
        """Yield the changes and counts for our writes whose reply was lost, if these states show that they happened.

        These fields are then taken off the list of unanswered writes, so that none is counted twice.
        """
        done: dict[str, list[bytes]] = {}
        for state in states:
            action, written = self._unanswered.pop(state.name, ("", None))
            if action and written == state.held_fingerprint:
                done.setdefault(action, []).append(state.cell.place.key)
        for action, keys in done.items():
            yield from _effects(action, keys)

    def _confirm_earlier_writes(self) -> None:
        """Wait for the replicas, since a write that was cut off may be on the primary alone.

        If the journal counted it as made, an old value that a failover brings back would look like the application's.
        """
        self._keyspace.await_replicas()

    def _take_changed(self, page: Fields, seen: SeenRows) -> list[bytes]:
        """Remove from `page` the fields that the journal knows, and mark them as seen. Return those to compare again.

        Those are the changed and the unconfirmed ones, or all of them in a pass that looks at every target.
        """
        look_at_all = self._look_at_all
        changed = []
        for name, row_id, known, expires_at, status in self._journal.sources(list(page)):
            seen.mark(row_id)
            value, expiry = page.pop(name)
            if look_at_all or fingerprint(value) != known or expiry != expires_at or status == Status.IN_DOUBT:
                changed.append(name)
        return changed

    def _delete_orphans(self, source: Source, progress: Progress) -> Iterator[Event]:
        """Delete the targets whose fields are in neither the source nor the journal, where `removable_orphans` allows.

        Yield the progress and the deletions. Raise Failure if that would delete too many.
        """
        if orphans := (yield from removable_orphans(self._split, source)):
            self.limit.require(source, len(orphans), self.limit.require_intact(source))
            yield from self._reconcile(source, orphans, progress, delete=True)

    def _delete_departed(self, source: Source, seen: SeenRows, progress: Progress) -> Iterator[Event]:
        """Delete the targets of the fields that have left the source.

        Raise Failure instead if the source is gone or has collapsed, or if the deletions would exceed their limit.
        They are the journal's rows that `seen` has not marked. Afterwards, --prefer source allows no more mass
        deletion.
        """
        length = self.limit.require_intact(source)
        if not self.limit.allows(sum(map(len, seen.unseen())), length):
            deletions = 0  # fewer, if the application has deleted targets itself
            for names in seen.unseen():
                for state in self.comparer.look_up(source, names, progress):
                    if isinstance(state, Progress):
                        yield state
                    elif isinstance(state, FieldState) and state.action == "deleted" and self.would_write(state):
                        deletions += 1
            self.limit.require(source, deletions, length)
        for names in seen.unseen():
            yield from self._reconcile(source, names, progress, delete=True)
        self.limit.end_pass(length)

    def _reconcile(
        self,
        source: Source,
        names: Sequence[bytes],
        progress: Progress,
        *,
        delete: bool = False,
        departed: list[bytes] | None = None,
    ) -> Iterator[Event]:
        """Compare these fields with their targets, write the targets that differ, and report the conflicts.

        Only with `delete` is the target of a field that has left the source deleted.
        Otherwise the field's name is appended to `departed`, if that is given.
        The journal is updated for the other fields too. Those that changed while they were read are added to `raced`.
        """
        for compared, moving in self.comparer.steady(source, names):
            self.raced.update(moving)
            self.comparer.problems["raced"] += len(moving)
            yield from (finding for finding in compared if isinstance(finding, Finding))
            states = [state for state in compared if isinstance(state, FieldState)]
            yield from self.count_unanswered(states)
            yield from self._leave([state for state in states if not self.would_write(state)])
            writes = [state for state in states if self.would_write(state)]
            if not delete:
                if departed is not None:
                    departed += [state.name for state in writes if state.action == "deleted"]
                writes = [state for state in writes if state.action != "deleted"]
            yield from self._notice_old_code(source, writes)
            yield from self.write(writes, progress)
            yield progress

    def _notice_old_code(self, source: Source, writes: Sequence[FieldState]) -> Iterator[Event]:
        """Record the source as the truth again if a field in `writes` still differs from its target a second later.

        Old code has then written it, so the reads cannot have moved to the targets.
        It acts only while the lead is "unproven": `verify` has found no difference, but has seen no dual write.
        It also asks the next pass to look at every target.
        """
        ahead = {state.name: state.wanted for state in writes if state.action != "created" and not state.matches}
        if self.comparer.lead != "unproven" or not ahead:
            return
        yield Pause(SECOND_WRITE, "")
        for compared, _ in self.comparer.steady(source, list(ahead)):
            if any(
                isinstance(state, FieldState) and state.verdict is Verdict.WRITE and not state.matches
                for state in compared
            ):
                self._journal.marks.set("lead", "source")
                self._journal.marks.set("look_at_all", True)
                self.comparer.read_lead()

    def _replacement(self, state: FieldState) -> Replacement:
        """Return the compare-and-set write that brings a field's target up to date.

        In a dual-write deploy outside a cluster, the write also requires that the field still has the copied value.
        """
        layout = self._layout
        guards = []
        if self.comparer.lead and not self._keyspace.is_cluster:
            guards.append(element_is(layout.type, self._source_key, state.name, state.value))
        return Replacement(state.cell, state.held, _sets_ttl(state), guards)

    def _leave(self, states: Sequence[FieldState]) -> Iterator[Event]:
        """Update the journal for the fields whose targets are not to be written, and warn of their conflicts.

        Count the targets that the application has written, and extend our TTL on them if the source's was extended. In
        a dual-write split, also record that a dual write has been seen. --prefer target accepts the conflicts.
        """
        notes: dict[bytes, Row | None] = {}
        theirs = []
        for state in states:
            disputed = state.lost or state.verdict in (Verdict.CONFLICT, Verdict.WRITE)
            if disputed and self.prefer != "target":
                yield self.comparer.dispute(state)
                if self.comparer.lead == "source" and not state.row and not state.foreign:
                    notes[state.name] = _THERE_BEFORE
            elif self._is_ours_after_restart(state):
                notes[state.name] = _row_after_write(state)
            elif disputed or state.verdict is Verdict.AGREED:
                theirs.append(state)
                notes[state.name] = self._row_of_theirs(state)
            if not state.settled:
                notes.setdefault(state.name, state.row)
        yield from self._extend_ttls(theirs)
        if self.comparer.lead:
            self._journal.remove_earlier(s.cell.place.key for s in theirs if s.matches and not s.foreign)
        self._journal.put(notes)
        if theirs and self.comparer.lead:
            self._journal.marks.set("dual_writes", True)
            yield Tally(dual_writes=len(theirs))
        elif theirs:
            yield Tally(left_to_the_application=len(theirs))

    def _row_of_theirs(self, state: FieldState) -> Row | None:
        """Return the journal's row for a target that the application has written, or None if its field is gone.

        After a dual write the target still counts as ours, so a later change to either side shows.
        Otherwise the row marks the target as the application's.
        """
        if state.action == "deleted":
            return None
        return state.wanted if self.comparer.lead else state.wanted._replace(status=Status.THEIRS)

    def _is_ours_after_restart(self, state: FieldState) -> bool:
        """Return whether a field and its target have both changed only because a restart loaded an older dump.

        They are equal again, and the target still counts as ours.
        """
        ours = state.row is not None and state.row.status == Status.OURS and not state.lost
        return self._journal.about.restarted and ours and state.verdict is Verdict.AGREED and state.matches

    def _extend_ttls(self, states: Sequence[FieldState]) -> Iterator[Event]:
        """Lengthen or remove the TTLs that we gave to targets which the application has written since.

        Such a target must not expire by our old TTL once the source's has been extended or removed.
        Raise PlanAgain if one keeps that TTL, as a busy key can where WATCH must replace scripts.
        It waits until the replicas have the writes.
        """
        given = {}
        for state in states:
            old = state.row.expires_at if state.row else None
            new = self._writer.expiry_of_key(state.cell)
            if old and state.action == "updated" and not state.foreign and (new is None or new > old):
                given[state.cell.place.key] = state.cell, old
        for batch in self._updates.split(list(given.values())):
            made = self._writer.replace_ttls(batch)
            yield from _effects("updated", [cell.place.key for (cell, _), ok in zip(batch, made, strict=True) if ok])
            self._keyspace.await_replicas()
            missed = {cell.place.key: old for (cell, old), ok in zip(batch, made, strict=True) if not ok}
            expiries = zip(missed.values(), self.comparer.targets.expiries(list(missed)), strict=True)
            if any(actual and abs(actual - old) < CLOCK_ERROR_MS for old, actual in expiries):
                raise PlanAgain("a target was written while its TTL was being extended")

    def _ahead(self, source: Source, seen: SeenRows, *, in_bulk: bool) -> Iterator[_ScannedPage]:
        """Scan the source, and yield a _ScannedPage for each page. Mark the journal's rows in `seen`.

        Each has the number of fields scanned, the names of those to compare with their targets, and with `in_bulk` the
        new fields, prepared for a bulk copy. Without it, new fields are among those to compare. The scan stays a page
        ahead, so that the next page is prepared while this one is written.
        """
        session = self._keyspace.session
        waiting = None
        try:
            for page in source.pages():
                count = len(page)
                changed = self._take_changed(page, seen) if seen.any else []
                scanned = (
                    _ScannedPage(count, changed, NewFields(self._layout, page))
                    if in_bulk
                    else _ScannedPage(count, [*changed, *page], None)
                )
                if waiting and waiting.new:
                    deque(waiting.new.work, maxlen=0)
                session.meanwhile = scanned.new.work if scanned.new else iter(())
                if waiting:
                    yield waiting
                waiting = scanned
        finally:
            session.meanwhile = iter(())
        if waiting:
            yield waiting

    def _create(self, new: NewFields, deferred: list[bytes], progress: Progress) -> Iterator[Event]:
        """Create the targets of a page of new fields, and warn of each field that does not fit the layout.

        Append to `deferred` the fields whose targets exist already. Those are compared later, since the scan may
        have given a field twice, and its target may be ours.
        """
        deque(new.work, maxlen=0)
        yield from (self.comparer.misfit(name, misfit) for name, misfit in new.misfits)
        if taken := self._occupied(new):
            deferred += new.leave_out(taken)
        if new.page:
            yield from self._create_free(new, deferred, replace(progress, safe=False))

    def _create_free(self, new: NewFields, failed_so_far: list[bytes], progress: Progress) -> Iterator[Event]:
        """Record the new fields in the journal, and create their targets, which were just seen to be absent.

        Append to `failed_so_far` the fields whose targets exist by now. Yield `progress` and the changes.
        Raise Failure if memory is short, or a value would stall a server.
        It waits until the replicas have the writes.
        """
        keys = new.page.keys
        rows = new.rows
        largest = max(new.sizes)
        self.comparer.values.require_gentle(keys[new.sizes.index(largest)], largest)
        if self._headroom.matters:
            self._headroom.require(sum(new.sizes) + _MEMORY_PER_FIELD * len(keys))
        if self._layout.shares_keys:
            self._journal.own(set(keys))
        self._journal.intend(rows)
        max_bytes = self.comparer.targets.batch_bytes(keys)
        failed: set[int] = set()
        answered = 0
        try:
            for batch in self._creations.split(range(len(keys)), new.sizes.__getitem__, max_bytes=max_bytes):
                indexes = range(batch[0], batch[-1] + 1)
                failed.update(indexes[place] for place in self._create_batch(new, indexes))
                answered = indexes.stop
                yield progress
            self._keyspace.await_replicas()
        except Failure:
            self._unanswered |= {rows.names[at]: ("created", rows.written[at]) for at in range(answered, len(keys))}
            yield from _effects("created", [key for at, key in enumerate(keys[:answered]) if at not in failed])
            raise
        self._journal.confirm(rows, failed)
        failed_so_far += (rows.names[at] for at in sorted(failed))
        yield from _effects("created", [key for at, key in enumerate(keys) if at not in failed] if failed else keys)

    def _create_batch(self, new: NewFields, indexes: range) -> list[int]:
        """Create the targets at these indexes, and return the positions in the batch of those that already existed."""
        if not self._layout.shares_keys:
            return self._swapper.swap(self._keyspace, None, new.page.pick(indexes))
        return [place for place, is_made in enumerate(self._writer.create(new.cells(indexes))) if not is_made]

    def _occupied(self, new: NewFields) -> set[bytes]:
        """Return the keys in which a new field's target exists already, and the shared keys that are someone else's.

        It asks the server. The fields of these keys cannot be created in bulk.
        """
        targets = self.comparer.targets
        if not self._layout.shares_keys:
            return targets.existing(new.page.keys)
        # Looking first keeps a kill from making the application's field look like ours.
        filled = compress(new.page.keys, targets.filled(new.places))
        return set(filled) | self.comparer.foreign_hashes(new.cells(range(len(new.page))))

    def _require_room(self, writes: Sequence[tuple[Cell, int, int]]) -> None:
        """Raise Failure if the servers lack memory for these writes, or a value is so big that it would stall one.

        Each write is a cell, its new size and its old size.
        """
        if not writes:
            return
        cell, new, old = max(writes, key=lambda write: max(write[1:]))
        self.comparer.values.require_gentle(cell.place.key, max(new, old))
        if self._headroom.matters:
            self._headroom.require(sum(max(0, new - old) if old else new + _MEMORY_PER_FIELD for _, new, old in writes))


def _bytes_to_write(state: FieldState) -> int:
    """Return the bytes that a write moves: the new value, and the old one that its compare-and-set reads."""
    return size_of(state.cell.content) + size_of(state.held)


def _sets_ttl(state: FieldState) -> bool:
    """Return whether a write also sets or clears its target's TTL.

    It does if the field has or had a TTL, or the target was lost. Otherwise the application's own TTL stays.
    """
    return state.lost or bool(state.cell.expires_at) or (state.row is not None and state.row.expires_at is not None)


def _row_after_write(state: FieldState) -> Row | None:
    """Return the journal's row for a target that we have written, or None if we have deleted it."""
    if state.action == "deleted":
        return None
    if state.row and state.row.written == state.wanted.written:
        return state.wanted._replace(previous=state.row.previous)
    return state.wanted._replace(previous=state.row.written if state.row else None)


def _effects(what: str, targets: Sequence[bytes]) -> Iterator[Event]:
    """Yield the changes and the count for targets that were created, updated or deleted, as `what` says.

    `targets` has a shared key once for each of its fields. Each is counted, but the key is reported once.
    """
    if targets:
        keys = list(dict.fromkeys(targets))
        yield Changes(keys, None if what == "created" else "our copy", None if what == "deleted" else what)
        yield Tally({what: len(targets)})
