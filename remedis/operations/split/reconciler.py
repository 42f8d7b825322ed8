"""A pass over the source that brings the targets up to date."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from remedis.fleet.keyspace import Keyspace
from remedis.operations.events import Changes, Event, Progress, Tally
from remedis.operations.headroom import Headroom
from remedis.operations.split.journal import Journal
from remedis.operations.split.layouts import Content, Layout, Misfit, fingerprint
from remedis.operations.split.rules import Row, Status, Verdict, judge, resolve
from remedis.operations.split.source import Fields, Source
from remedis.operations.split.targets import ALIEN, Cell, Targets
from remedis.results import Finding
from remedis.server.pacing import BatchSize
from remedis.text import show

T = TypeVar("T")
Preference = Literal["source", "target"]
_MOST_DEFERRED = 20_000
_MEMORY_PER_FIELD = 300  # bytes beside its value, at most


@dataclass(slots=True)
class Case:
    """One field, seen from all three sides."""

    name: bytes
    cell: Cell
    row: Row | None
    wanted: Row
    held: Content | None
    verdict: Verdict
    foreign: bool  # its target key is not one that we made
    settled: bool  # whether `row` is what the journal has


class Reconciler:
    def __init__(self, keyspace: Keyspace, layout: Layout, journal: Journal, prefer: Preference | None) -> None:
        self.keyspace = keyspace
        self.layout = layout
        self.journal = journal
        self.targets = Targets(keyspace, layout)
        self.problems: Counter[str] = Counter()  # of the last pass
        self._prefer = prefer
        self._headroom = Headroom(keyspace)
        self._creations = keyspace.session.batch_size(limit=200)  # WATCH slows down with the square of this
        self._looks = keyspace.session.batch_size(limit=1024)
        self._updates = keyspace.session.batch_size(limit=1024)

    def open(self, key: bytes) -> Source:
        self.journal.merge()
        self.problems.clear()
        source = Source(self.keyspace, key, self.journal.about.expires_at)
        self.targets.key_expires_at = self.journal.about.expires_at = source.expires_at
        return source

    def run(self, source: Source, label: str) -> Iterator[Event]:
        """Fields that are new are copied in bulk. Those that changed, or went, get the three-way rule."""
        journal, seen, done = self.journal, Seen(self.journal), 0
        thorough = self._prefer is not None and journal.about.restarted
        deferred: list[bytes] = []
        for page in source.pages():
            done += len(page)
            progress = Progress(label, done, max(done, source.length), "fields")
            changed = []
            for name, row_id, known, expires_at, status in journal.sources(list(page)) if seen.any else ():
                seen.mark(row_id)
                value, expiry = page.pop(name)
                if fingerprint(value) != known or expiry != expires_at or status == Status.IN_DOUBT or thorough:
                    changed.append(name)
            yield from self._reconcile(source, changed, progress)
            yield from self._create(page, deferred, progress)
            if len(deferred) > _MOST_DEFERRED:
                journal.merge()
                yield from self._reconcile(source, deferred, progress)
                deferred = []
            yield progress
        progress = Progress(label, done, done, "fields")
        for names in seen.unseen():
            yield from self._reconcile(source, names, progress)
        journal.merge()
        yield from self._reconcile(source, list(dict.fromkeys(deferred)), progress)
        journal.about.restarted &= not thorough
        journal.commit()

    def examine(self, names: Sequence[bytes], fields: Fields) -> Iterator[Case | Finding]:
        """Compare, in one batch, without writing. A name that is not in `fields` has left the source."""
        cells = {}
        for name in names:
            try:
                value, expires_at = fields.get(name, (None, None))
                cells[name] = Cell(
                    self.layout.place(name), None if value is None else self.layout.content(value), expires_at
                )
            except Misfit as misfit:
                yield self._misfit(name, misfit)
        rows, foreign = self.journal.rows(list(cells)), self._foreign_hashes(list(cells.values()))
        contents = self.targets.read([cell.place for cell in cells.values()])
        self._looks.observe(self.keyspace.spent, len(cells))
        for (name, cell), held in zip(cells.items(), contents, strict=True):
            target = None if held is None else fingerprint(held)
            row = resolve(rows.get(name), target)
            wanted = Row(None, None, None)
            if cell.content is not None:
                wanted = Row(fingerprint(fields[name][0]), cell.expires_at, fingerprint(cell.content))
            verdict = judge(row, wanted, target)
            alien = cell.place.key in foreign or (not self.layout.shares_keys and row is None and held is not None)
            if alien and verdict is Verdict.WRITE:
                verdict = Verdict.CONFLICT
            yield Case(name, cell, row, wanted, held, verdict, alien or held is ALIEN, row == rows.get(name))

    def batches(self, items: Sequence[T], size: BatchSize | None = None) -> Iterator[Sequence[T]]:
        start = 0
        while batch := items[start : start + (size or self._looks).value]:
            start += len(batch)
            yield batch

    def conflict(self, case: Case) -> Finding:
        self.problems["conflicts"] += 1
        cause = "it exists, and remedis did not make it" if case.foreign else "it and its field have both changed"
        message = f"{cause}, so field {show(case.name)} is not carried over; --prefer settles that"
        return Finding("conflict", "warning", show(case.cell.place.key), message)

    def lost(self, case: Case) -> bool:
        """After a restart, a target that is gone may never have reached the disk."""
        ours = case.row is not None and case.row.status == Status.OURS
        return self.journal.about.restarted and ours and case.verdict is Verdict.THEIRS and case.held is None

    def write(self, cases: Sequence[Case], progress: Progress) -> Iterator[Event]:
        """The journal hears of each write before the server does, so a kill in between is harmless."""
        for batch in self.batches(cases, self._updates):
            previous = [None if case.held is None else fingerprint(case.held) for case in batch]
            if self.layout.shares_keys:
                self.journal.own(case.cell.place.key for case in batch if case.cell.content is not None)
            self.journal.put(
                {
                    case.name: case.wanted._replace(previous=before, status=Status.IN_DOUBT)
                    for case, before in zip(batch, previous, strict=True)
                }
            )
            made = self.targets.replace([(case.cell, case.held, self._sets_ttl(case)) for case in batch])
            self._updates.observe(self.keyspace.spent, len(batch))
            self.keyspace.await_replicas()
            outcomes = list(zip(batch, made, strict=True))
            self.journal.put({c.name: (c.wanted if c.wanted.source else None) if ok else c.row for c, ok in outcomes})
            self.problems["raced"] += made.count(False)
            done = [case for case, ok in outcomes if ok]
            yield from _effects("deleted", [case.cell for case in done if case.cell.content is None])
            written = [case for case in done if case.cell.content is not None]
            yield from _effects("created", [case.cell for case in written if case.held is None])
            yield from _effects("updated", [case.cell for case in written if case.held is not None])
            yield progress

    def _reconcile(self, source: Source, names: Sequence[bytes], progress: Progress) -> Iterator[Event]:
        for batch in self.batches(names):
            notes: dict[bytes, Row | None] = {}
            writes = []
            for case in self.examine(batch, source.read(batch)):
                if isinstance(case, Finding):
                    yield case
                    continue
                disputed = case.verdict is Verdict.CONFLICT or self.lost(case)
                if case.verdict is Verdict.WRITE or (disputed and self._prefer == "source" and not case.foreign):
                    writes.append(case)
                elif case.verdict is Verdict.AGREED or (disputed and self._prefer == "target"):
                    notes[case.name] = case.wanted._replace(status=Status.THEIRS) if case.wanted.source else None
                    yield Tally(left_to_the_application=1)
                else:
                    notes |= {} if case.settled else {case.name: case.row}
                    yield from [self.conflict(case)] if case.verdict is Verdict.CONFLICT else ()
            self.journal.put(notes)
            self._make_room([case.cell for case in writes if case.held is None])
            yield from self.write(writes, progress)
            yield progress

    def _create(self, fields: Fields, deferred: list[bytes], progress: Progress) -> Iterator[Event]:
        """A field whose target exists is deferred: the scan may have given it twice, and the target be ours."""
        layout, cells = self.layout, {}
        for name, (value, expires_at) in fields.items():
            try:
                cells[name] = Cell(layout.place(name), layout.content(value), expires_at)
            except Misfit as misfit:
                yield self._misfit(name, misfit)
        taken: set[bytes] = set()
        for batch in self.batches(list(cells.values()), self._creations):
            taken |= self._occupied(batch)
        deferred += [name for name, cell in cells.items() if cell.place.key in taken]
        if not (names := [name for name, cell in cells.items() if cell.place.key not in taken]):
            return
        self._make_room([cells[name] for name in names])
        if layout.shares_keys:
            self.journal.own({cells[name].place.key for name in names})
        self.journal.intend(
            (name, fingerprint(fields[name][0]), fields[name][1], fingerprint(cells[name].content or b""))
            for name in names
        )
        made: list[bool] = []
        for some in self.batches(names, self._creations):
            made += self.targets.create([cells[name] for name in some])
            self._creations.observe(self.keyspace.spent, len(some))
            yield Progress(progress.label, progress.done, progress.total, "fields", safe=False)
        self.keyspace.await_replicas()
        failed = [name for name, ok in zip(names, made, strict=True) if not ok]
        self.journal.confirm(failed)
        deferred += failed
        yield from _effects("created", [cells[name] for name, ok in zip(names, made, strict=True) if ok])

    def _occupied(self, cells: Sequence[Cell]) -> set[bytes]:
        if not self.layout.shares_keys:
            return self.targets.existing([cell.place.key for cell in cells])
        # Looking first keeps a kill from making the application's field look like ours.
        contents = self.targets.read([cell.place for cell in cells])
        filled = {cell.place.key for cell, held in zip(cells, contents, strict=True) if held is not None}
        return filled | self._foreign_hashes(cells)

    def _foreign_hashes(self, cells: Sequence[Cell]) -> set[bytes]:
        if not self.layout.shares_keys:
            return set()
        keys = list({cell.place.key for cell in cells})
        return self.targets.existing(list(set(keys) - self.journal.owned(keys)))

    def _sets_ttl(self, case: Case) -> bool:
        """A TTL that the application gave the target stays, unless the source's has changed."""
        return bool(case.cell.expires_at) or (case.row is not None and case.row.expires_at is not None)

    def _make_room(self, cells: Sequence[Cell]) -> None:
        if cells and self._headroom.matters:
            self._headroom.require(sum(_MEMORY_PER_FIELD + size_of(cell.content) for cell in cells))

    def _misfit(self, name: bytes, misfit: Misfit) -> Finding:
        self.problems["misfits"] += 1
        return Finding(
            "misfit", "warning", show(name), f"this field does not fit the layout {self.layout.kind}: {misfit}"
        )


class Seen:
    """Which of the journal's rows a pass has met. The others have left the source."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._last = journal.last_id
        self._bits = bytearray(self._last // 8 + 1)
        self.any = self._last > 0

    def mark(self, row_id: int) -> None:
        if row_id <= self._last:
            self._bits[row_id >> 3] |= 1 << (row_id & 7)

    def unseen(self) -> Iterator[list[bytes]]:
        for start in range(0, len(self._bits), 512):
            gaps = ((at, byte) for at, byte in enumerate(self._bits[start : start + 512], start) if byte != 0xFF)
            ids = [at * 8 + bit for at, byte in gaps for bit in range(8) if not byte >> bit & 1]
            if names := self._journal.fields_with([row_id for row_id in ids if row_id <= self._last]):
                yield names


def size_of(content: Content | None) -> int:
    if isinstance(content, dict):
        return sum(map(len, content)) + sum(map(len, content.values()))
    return len(content or b"")


def _effects(what: str, cells: Sequence[Cell]) -> Iterator[Event]:
    if cells:
        keys = list(dict.fromkeys(cell.place.key for cell in cells))
        yield Changes(keys, None if what == "created" else "our copy", None if what == "deleted" else what)
        yield Tally({what: len(cells)})
