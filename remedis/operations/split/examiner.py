"""Comparing fields with their targets and with the journal. Nothing here writes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remedis.fleet.keyspace import Keyspace
from remedis.operations.events import Progress
from remedis.operations.reading import ValueReader
from remedis.operations.split.journal import Journal, Seen
from remedis.operations.split.layouts import Content, Layout, Misfit, fingerprint
from remedis.operations.split.rules import UNKNOWN, Row, Status, Verdict, has_expired, judge, resolve
from remedis.operations.split.source import TTL_JITTER_MS, Fields, Source
from remedis.operations.split.target_reader import ALIEN, TargetReader
from remedis.operations.split.targets import Cell
from remedis.results import Finding
from remedis.text import show


@dataclass(slots=True)
class Case:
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


class Examiner:
    """Reads the source and the targets, and gives each field its verdict."""

    def __init__(self, keyspace: Keyspace, layout: Layout, journal: Journal, *, allow_stall: bool) -> None:
        self.keyspace = keyspace
        self.layout = layout
        self.journal = journal
        self.values = ValueReader(keyspace, allow_stall)
        self.targets = TargetReader(keyspace, layout, self.values)
        self.problems: Counter[str] = Counter()  # of the last pass

    def open(self, key: bytes) -> Source:
        """Begin a pass."""
        self.problems.clear()
        source = Source(self.keyspace, self.values, key, self.journal.about.expires_at)
        self.journal.about.expires_at = source.expires_at
        return source

    def survey(self, source: Source, label: str, *, departed: bool = True) -> Iterator[Case | Finding | Progress]:
        """Every field of the source, and then, with `departed`, every field that only the journal has."""
        seen, done = Seen(self.journal), 0
        for page in source.pages():
            for _, row_id, *_ in self.journal.sources(list(page)):
                seen.mark(row_id)
            yield from self.examine(list(page), page)
            done += len(page)
            yield Progress(label, done, max(done, source.length), "fields")
        if departed:
            for names in seen.unseen():
                yield from self.look_up(source, names, Progress(label, done, done, "fields"))

    def look_up(
        self, source: Source, names: Sequence[bytes], progress: Progress
    ) -> Iterator[Case | Finding | Progress]:
        for batch, fields in source.read(names):
            yield from self.examine(batch, fields)
            yield progress

    def examine(self, names: Sequence[bytes], fields: Fields) -> Iterator[Case | Finding]:
        """A name that is not in `fields` has left the source."""
        cells = {}
        for name in names:
            value, expires_at = fields.get(name, (None, None))
            try:
                content = None if value is None else self.layout.content(value)
                cells[name] = Cell(self.layout.place(name), content, expires_at)
            except Misfit as misfit:
                yield self.misfit(name, misfit)
        rows, foreign = self.journal.rows(list(cells)), self.foreign_hashes(list(cells.values()))
        contents = self.targets.read([cell.place for cell in cells.values()])
        now_ms = max(primary.now_ms() for primary in self.keyspace.primaries) + TTL_JITTER_MS
        cases = []
        for (name, cell), held in zip(cells.items(), contents, strict=True):
            wanted = Row(None, None, None)
            if cell.content is not None:
                wanted = Row(fingerprint(fields[name][0]), cell.expires_at, fingerprint(cell.content))
            cases.append(self._judge(name, cell, rows.get(name), wanted, held, cell.place.key in foreign, now_ms))
        if self.journal.about.restarted:
            self._mark_lost(cases)
        yield from cases

    def foreign_hashes(self, cells: Sequence[Cell]) -> set[bytes]:
        """Shared hashes that exist, and that we did not make."""
        if not self.layout.shares_keys:
            return set()
        keys = list({cell.place.key for cell in cells})
        return self.targets.existing(list(set(keys) - self.journal.owned(keys)))

    def dispute(self, case: Case) -> Finding:
        """The finding for a conflict, or for a target that a restart may have lost."""
        if case.lost:
            self.problems["lost"] += 1
            message = (
                f"it is {'gone' if case.held is None else 'not as remedis left it'}, and a server has restarted since "
                "the copy: --prefer source copies it again, and --prefer target accepts it"
            )
            return Finding("lost", "warning", show(case.cell.place.key), message)
        self.problems["conflicts"] += 1
        cause = "it exists, and remedis did not make it" if case.foreign else "it and its field have both changed"
        message = f"{cause}, so field {show(case.name)} is not carried over; --prefer settles that"
        return Finding("conflict", "warning", show(case.cell.place.key), message)

    def misfit(self, name: bytes, misfit: Misfit) -> Finding:
        self.problems["misfits"] += 1
        message = f"this field does not fit the layout {self.layout.kind}: {misfit}"
        return Finding("misfit", "warning", show(name), message)

    def _judge(
        self, name: bytes, cell: Cell, stored: Row | None, wanted: Row, held: Content | None, foreign: bool, now_ms: int
    ) -> Case:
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
        return Case(name, cell, row, wanted, held, target, verdict, foreign or held is ALIEN, row == stored)

    def _mark_lost(self, cases: Sequence[Case]) -> None:
        """An older dump lacks a target, or has it with an earlier value or TTL of ours."""
        matching = []
        for case in cases:
            row = case.row
            if not row or row.status != Status.OURS or case.verdict in (Verdict.WRITE, Verdict.CONFLICT):
                continue
            if case.matches:
                matching.append(case)
            elif case.cell.content is not None:
                case.lost = case.held is None or row.previous is not None
        expiries = self.targets.expiries([case.cell.place.key for case in matching])
        for case, actual in zip(matching, expiries, strict=True):
            wanted = case.cell.expires_at
            case.lost = actual is not None and (wanted is None or actual < wanted - TTL_JITTER_MS)
