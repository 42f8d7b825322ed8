"""Comparing fields with their targets and with the journal. Nothing here writes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.events import Progress
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.operations.split.journal import SeenRows, SplitJournal
from remedis.operations.split.layouts import Content, Layout, LayoutMismatch, fingerprint
from remedis.operations.split.rules import UNKNOWN, Row, Status, Verdict, has_expired, judge, resolve
from remedis.operations.split.source import TTL_JITTER_MS, Fields, SourceHash
from remedis.operations.split.target_reader import UNRECOGNISED, TargetReader
from remedis.operations.split.targets import Cell
from remedis.toolkit.reading.values import ValueReader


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
    lost: bool = False  # a restart may have undone our write

    @property
    def action(self) -> str:
        """What a write would do to the target."""
        if self.cell.content is None:
            return "deleted"
        return "created" if self.held is None else "updated"

    @property
    def matches(self) -> bool:
        """Whether the target was seen with the field's value."""
        return self.held is not None and self.held_fingerprint == self.wanted.written

    @property
    def is_gone(self) -> bool:
        """Whether the target was copied, and has been deleted or evicted since."""
        return self.verdict in (Verdict.THEIRS, Verdict.AGREED) and self.action == "created"


class FieldComparer:
    """Reads the source and the targets, and gives each field its verdict."""

    def __init__(self, keyspace: ReadOnlyKeyspace, layout: Layout, journal: SplitJournal, *, allow_stall: bool) -> None:
        self.keyspace = keyspace
        self.layout = layout
        self.journal = journal
        self.values = ValueReader(keyspace, allow_stall)
        self.targets = TargetReader(keyspace, layout, self.values)
        self.problems: Counter[str] = Counter()  # of the last pass

    def open(self, key: bytes) -> SourceHash:
        """Begin a pass."""
        self.problems.clear()
        source = SourceHash(self.keyspace, self.values, key, self.journal.about.expires_at)
        self.journal.about.expires_at = source.expires_at
        return source

    def compare_all(
        self, source: SourceHash, label: str, *, departed: bool = True
    ) -> Iterator[FieldState | Finding | Progress]:
        """Every field of the source, and then, with `departed`, every field that only the journal has."""
        seen, done = SeenRows(self.journal), 0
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
        self, source: SourceHash, names: Sequence[bytes], progress: Progress
    ) -> Iterator[FieldState | Finding | Progress]:
        for batch, fields in source.read(names):
            yield from self.compare(batch, fields)
            yield progress

    def compare(self, names: Sequence[bytes], fields: Fields) -> Iterator[FieldState | Finding]:
        """A name that is not in `fields` has left the source."""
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
        now_ms = max(primary.now_ms() for primary in self.keyspace.primaries) + TTL_JITTER_MS
        states = []
        for (name, cell), held in zip(cells.items(), contents, strict=True):
            wanted = Row(None, None, None)
            if cell.content is not None:
                wanted = Row(fingerprint(fields[name][0]), cell.expires_at, fingerprint(cell.content))
            states.append(self._judge(name, cell, rows.get(name), wanted, held, cell.place.key in foreign, now_ms))
        if self.journal.about.restarted:
            self._mark_lost(states)
        yield from states

    def foreign_hashes(self, cells: Sequence[Cell]) -> set[bytes]:
        """Shared hashes that exist, and that we did not make."""
        if not self.layout.shares_keys:
            return set()
        keys = list({cell.place.key for cell in cells})
        return self.targets.existing(list(set(keys) - self.journal.owned(keys)))

    def dispute(self, state: FieldState) -> Finding:
        """The finding for a conflict, or for a target that a restart may have lost."""
        if state.lost:
            self.problems["lost"] += 1
            message = (
                f"it is {'gone' if state.held is None else 'not as remedis left it'}, and a server has restarted since "
                "the copy: --prefer source copies it again, and --prefer target accepts it"
            )
            return Finding("lost", "warning", show(state.cell.place.key), message)
        self.problems["conflicts"] += 1
        cause = "it exists, and remedis did not make it" if state.foreign else "it and its field have both changed"
        message = f"{cause}, so field {show(state.name)} is not carried over; --prefer settles that"
        return Finding("conflict", "warning", show(state.cell.place.key), message)

    def misfit(self, name: bytes, misfit: LayoutMismatch) -> Finding:
        self.problems["misfits"] += 1
        message = f"this field does not fit the layout {self.layout.kind}: {misfit}"
        return Finding("misfit", "warning", show(name), message)

    def _judge(
        self, name: bytes, cell: Cell, stored: Row | None, wanted: Row, held: Content | None, foreign: bool, now_ms: int
    ) -> FieldState:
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

    def _mark_lost(self, states: Sequence[FieldState]) -> None:
        """An older dump lacks a target, or has it with an earlier value or TTL of ours."""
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
            state.lost = actual is not None and (wanted is None or actual < wanted - TTL_JITTER_MS)
