"""Comparing fields with their targets and with the journal. Nothing here writes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.events import Progress
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.operations.data.split.journal import SeenRows, SplitJournal
from remedis.operations.data.split.json_objects import LayoutMismatch
from remedis.operations.data.split.layouts import Content, Layout, Place, fingerprint
from remedis.operations.data.split.marks import Lead
from remedis.operations.data.split.rules import (
    UNKNOWN,
    Row,
    Status,
    Verdict,
    has_expired,
    judge,
    once_targets_lead,
    resolve,
    while_source_leads,
)
from remedis.operations.data.split.source import Fields, Source
from remedis.operations.data.split.target_reader import UNRECOGNISED, TargetReader
from remedis.operations.data.split.targets import Cell
from remedis.toolkit.keys.reading.elements import ElementReader
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.transfer.whole_key import CLOCK_ERROR_MS, outlives


@dataclass(slots=True)
class FieldState:
    """One field, seen from all three sides."""

    name: bytes
    cell: Cell
    row: Row | None
    wanted: Row
    held: Content | None
    held_fingerprint: int | None
    verdict: Verdict
    foreign: bool  # its target key is not one that we made
    settled: bool  # whether `row` is what the journal has
    value: bytes | None = None  # the field's
    lost: bool = False  # a restart may have undone our write

    @property
    def action(self) -> str:
        """What a write would do to the target: "created", "updated" or "deleted"."""
        if self.cell.content is None:
            return "deleted"
        return "created" if self.held is None else "updated"

    @property
    def matches(self) -> bool:
        """Whether the target exists, and holds what the layout makes of the field's present value."""
        return self.held is not None and self.held_fingerprint == self.wanted.written

    @property
    def is_gone(self) -> bool:
        """Whether the field exists, but its target has been deleted or evicted since it was copied."""
        return self.verdict in (Verdict.THEIRS, Verdict.AGREED) and self.action == "created"


class FieldComparer:
    """Reads the source and the targets, and gives each field its verdict."""

    def __init__(self, keyspace: ReadOnlyKeyspace, layout: Layout, journal: SplitJournal, *, allow_stall: bool) -> None:
        """Make the readers, and read from the journal which side is the truth in a dual-write split."""
        self.keyspace = keyspace
        self.layout = layout
        self.journal = journal
        self.values = ValueReader(keyspace, allow_stall)
        self.targets = TargetReader(keyspace, layout, self.values)
        self._elements = ElementReader(keyspace, self.values, layout.type)
        self.problems: Counter[str] = Counter()  # of the last pass
        self.lead: Lead | None = None  # in a dual-write deploy
        self._is_lead_presumed = False  # the targets lead because of a cutover, with no hand-over before it
        self.read_lead()

    def read_lead(self) -> None:
        """Read from the journal which side is the truth (`lead`), since another run may have changed that.

        `lead` is None after the cutover or a rollback, and in a split without dual writes.
        """
        about = self.journal.about
        self.lead = (
            self.journal.marks.lead if about.dual_write and about.stage in ("new", "copying", "cutting") else None
        )
        self._is_lead_presumed = bool(self.journal.marks.get("presumed"))

    def open(self, key: bytes) -> Source:
        """Begin a new pass: reset the counts of problems, read which side leads, and return the Source at `key`.

        The source's expiry time is also noted in the journal's state, for the next pass.
        """
        self.problems.clear()
        self.read_lead()
        retired = key == self.layout.retired
        source = Source(
            self.keyspace, self.values, key, self.layout.type, self.journal.about.expires_at, retired=retired
        )
        self.journal.about.expires_at = source.expires_at
        return source

    def compare_all(
        self, source: Source, label: str, *, departed: bool = True
    ) -> Iterator[FieldState | Finding | Progress]:
        """Compare every field of the source with its target, and yield its state, or a finding if it does not fit.

        With `departed`, then do so for the fields that only the journal has. `label` names the progress.
        """
        seen = SeenRows(self.journal)
        done = 0
        for page in source.pages():
            for _, row_id, *_ in self.journal.sources(list(page)):
                seen.mark(row_id)
            yield from self.compare(list(page), page)
            done += len(page)
            yield Progress(label, done, max(done, source.length), "fields")
        if departed:
            for names in seen.unseen():
                yield from self.look_up(source, names, Progress(label, done, done, "fields"))

    def look_up(
        self, source: Source, names: Sequence[bytes], progress: Progress
    ) -> Iterator[FieldState | Finding | Progress]:
        """Read these fields from the source, and yield the state of each, or a warning if it does not fit the layout.

        Yield `progress` after each batch.
        """
        for batch, fields in source.read(names):
            yield from self.compare(batch, fields)
            yield progress

    def steady(
        self, source: Source, names: Sequence[bytes]
    ) -> Iterator[tuple[list[FieldState | Finding], list[bytes]]]:
        """Compare these fields with their targets, and yield (states and findings, changed names) for each batch.

        In a dual-write deploy a field that differs is read again. If it has changed, only its name is yielded.
        Otherwise a dual write between the two reads would show as an old field beside a new target.
        """
        for batch, fields in source.read(names):
            compared = list(self.compare(batch, fields))
            unequal = [s.name for s in compared if isinstance(s, FieldState) and s.held_fingerprint != s.wanted.written]
            moving = {
                name
                for again, now in source.read(unequal if self.lead else [])
                for name in again
                if now.get(name) != fields.get(name)
            }
            yield (
                [each for each in compared if not (isinstance(each, FieldState) and each.name in moving)],
                list(moving),
            )

    def compare(self, names: Sequence[bytes], fields: Fields) -> Iterator[FieldState | Finding]:
        """Compare these fields with their targets. A name that is not in `fields` has left the source.

        Yield each field's state, or a warning if its value does not fit the layout.
        A state has the verdict on which side has changed since the journal's row. It allows for the side that leads in
        a dual-write deploy, for TTLs that are the application's by now, and for writes that a restart may have lost.
        Misfits are counted in `problems`.
        """
        cells = {}
        for name in names:
            value, expires_at = fields.get(name, (None, None))
            try:
                content = None if value is None else self.layout.content(value)
                cells[name] = Cell(self.layout.place(name), content, expires_at)
            except LayoutMismatch as misfit:
                yield self.misfit(name, misfit)
        rows, foreign = self.journal.rows(list(cells)), self.foreign_hashes(list(cells.values()))
        contents = self.targets.read([cell.place for cell in cells.values()])
        now_ms = max(primary.now_ms() for primary in self.keyspace.primaries) + CLOCK_ERROR_MS
        earlier = self.journal.earlier([cell.place.key for cell in cells.values()]) if self.lead else set()
        states = []
        for (name, cell), held in zip(cells.items(), contents, strict=True):
            wanted = Row(None, None, None)
            if cell.content is not None:
                wanted = Row(fingerprint(fields[name][0]), cell.expires_at, fingerprint(cell.content))
            state = self._judge(name, cell, rows.get(name), wanted, held, cell.place.key in foreign, now_ms)
            state.value = fields[name][0] if name in fields else None
            states.append(self._by_lead(state, earlier=cell.place.key in earlier) if self.lead else state)
        if self.lead == "targets" or self.journal.about.stage in ("cut", "cleaning"):
            self._keep_longer_ttls(states)
        if self.journal.about.restarted and self.lead != "source":
            self._mark_lost(states)
        yield from states

    def foreign_hashes(self, cells: Sequence[Cell]) -> set[bytes]:
        """Return the shared target keys of these cells that exist and belong to someone else.

        Those that the split has made, or that can be shown to be the application's dual writes, are left out.
        Once new code may write a target alone, only keys that existed before the split count.
        """
        if not self.layout.shares_keys:
            return set()
        journal = self.journal
        keys = list({cell.place.key for cell in cells})
        others = self.targets.existing(list(set(keys) - journal.owned(keys)))
        if not journal.about.dual_write:
            return others
        has_begun = journal.about.copied or journal.marks.get("surveyed")
        earlier = journal.earlier(list(others)) if has_begun else others
        if self.lead not in ("source", "unproven"):  # by now, new code may write a target alone
            return earlier
        return {key for key in others if not self._is_dual_write(key, earlier=key in earlier)}

    def _is_dual_write(self, key: bytes, *, earlier: bool) -> bool:
        """Return whether a target key that several fields share can be taken for the application's dual write.

        It must hold only what the layout puts there. If it is older than the split (`earlier`),
        the source must also have all of its fields, and at least one of them with the same value.
        """
        layout = self.layout
        has_equal = False
        if self.keyspace.call("TYPE", key).decode() not in (layout.type, "none"):
            return False
        for page in self._elements.pages(key):
            held = {layout.field_at(Place(key, name)): value for name, value in page}
            if None in held:
                return False
            for fields in self._elements.read(layout.source, [name for name in held if earlier and name is not None]):
                if any(value is None for _, value in fields):
                    return False
                has_equal |= any(held[name] == value for name, value in fields)
        return has_equal or not earlier

    def dispute(self, state: FieldState) -> Finding:
        """Count a field as a conflict, or its target as possibly lost in a restart, and return the warning for it."""
        if state.lost:
            self.problems["lost"] += 1
            message = (
                f"it is {'gone' if state.held is None else 'not as remedis left it'}, and a server has restarted since "
                "the copy: --prefer source copies it again, and --prefer target accepts it"
            )
            return Finding("lost", "warning", show(state.cell.place.key), message)
        self.problems["conflicts"] += 1
        cause = "it exists, and remedis did not make it" if state.foreign else "it and its field have both changed"
        cure = "--prefer settles that"
        if state.foreign:
            cure = "rename that key, or choose another --into"
            cure += "" if self.lead else ". --prefer target accepts the key, and gives up the field's value"
        if state.verdict is Verdict.WRITE:
            cause = "only its field has changed since verify: old code is left, or new code has put a value back"
        elif self.lead == "source" and not state.foreign:
            cause = "it was there before the copy, with something else"
            cure = "rename that key, or overwrite it with --prefer source"
        message = f"{cause}, so field {show(state.name)} is not carried over; {cure}"
        return Finding("conflict", "warning", show(state.cell.place.key), message)

    def misfit(self, name: bytes, misfit: LayoutMismatch) -> Finding:
        """Count a field that does not fit the layout, and return the warning for it."""
        self.problems["misfits"] += 1
        message = f"this field does not fit the layout {self.layout.kind}: {misfit}"
        return Finding("misfit", "warning", show(name), message)

    def _judge(
        self, name: bytes, cell: Cell, stored: Row | None, wanted: Row, held: Content | None, foreign: bool, now_ms: int
    ) -> FieldState:
        """Return a field's state, with the verdict on whether the field, its target or both have changed.

        `stored` is the journal's row, `wanted` the row that a write would leave, and `held` the target's contents.
        `foreign` says that the target's key is someone else's. A write to such a key becomes a conflict.
        Raise Failure if an unconfirmed write of ours does not show in the target, and may still arrive.
        """
        target = None if held is None else fingerprint(held)
        if stored and stored.status == Status.IN_DOUBT and (target != stored.written or target == stored.previous):
            self.keyspace.session.require_fenced()
        row = resolve(stored, target)
        if row and has_expired(row, wanted, target, now_ms):
            row = Row(UNKNOWN, UNKNOWN, None)
        verdict = judge(row, wanted, target)
        foreign |= not self.layout.shares_keys and row is None and held is not None
        if foreign and verdict is Verdict.WRITE:
            verdict = Verdict.CONFLICT
        return FieldState(
            name, cell, row, wanted, held, target, verdict, foreign or held is UNRECOGNISED, row == stored
        )

    def _by_lead(self, state: FieldState, *, earlier: bool) -> FieldState:
        """Adjust a field's verdict in place for the side that leads in a dual-write deploy, and return the state.

        `earlier` says that the target's key existed before the split began.
        `state.foreign` is set anew too: only a target of another type, or one in someone else's shared key, counts as
        foreign. Such a target is always a conflict.
        """
        verdict, target = state.verdict, state.held_fingerprint
        in_foreign_key = self.layout.shares_keys and state.foreign and state.cell.content is not None
        state.foreign = state.held is UNRECOGNISED or in_foreign_key
        if state.foreign:
            state.verdict = Verdict.CONFLICT
        elif self.lead == "source":
            state.verdict = while_source_leads(
                verdict, state.row, state.wanted, target, copied=self.journal.about.copied and not earlier
            )
        elif self.lead == "targets":
            state.verdict = once_targets_lead(verdict, target, saw_dual_writes=not self._is_lead_presumed)
        return state

    def _keep_longer_ttls(self, states: Sequence[FieldState]) -> None:
        """Change the verdict from WRITE to AGREED where a write would do nothing but shorten a target's life.

        New code renews only the targets, and an operator may let the retired source expire.
        """
        only_ttl = [state for state in states if state.verdict is Verdict.WRITE and state.matches]
        expiries = self.targets.expiries_at([state.cell.place for state in only_ttl])
        for state, actual in zip(only_ttl, expiries, strict=True):
            if outlives(actual, state.cell.expires_at):
                state.verdict = Verdict.AGREED

    def _mark_lost(self, states: Sequence[FieldState]) -> None:
        """Set `lost` on the fields whose targets may have lost our write when a server restarted from an older dump.

        Such a target is missing, may hold an earlier value of ours, or expires before its field.
        """
        matching = []
        for state in states:
            row = state.row
            if not row or row.status != Status.OURS or state.verdict in (Verdict.WRITE, Verdict.CONFLICT):
                continue
            if state.matches:
                matching.append(state)
            elif state.cell.content is not None:
                state.lost = state.held is None or row.previous is not None
        expiries = self.targets.expiries([state.cell.place.key for state in matching])
        for state, actual in zip(matching, expiries, strict=True):
            wanted = state.cell.expires_at
            state.lost = outlives(wanted, actual)
