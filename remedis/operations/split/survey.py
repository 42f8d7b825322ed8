"""A pass that only compares: for --check, verify, and the reports of rollback."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from remedis.operations.events import Event, Progress
from remedis.operations.headroom import Memory
from remedis.operations.split.reconciler import Case, Reconciler, Seen, size_of
from remedis.operations.split.rules import Verdict
from remedis.operations.split.source import Source
from remedis.operations.split.targets import Cell
from remedis.rdb.memory import Model, allocated, string_size
from remedis.results import Finding, Table, Value
from remedis.server.connection import Server
from remedis.text import show

_SAMPLES = 5
_COMPACT_ENTRIES, _COMPACT_BYTES = 128, 64  # the servers' default limits for a listpack
_TABLE_SLOT, _TTL = 16, 40


def cases(reconciler: Reconciler, source: Source, label: str) -> Iterator[Case | Event]:
    """Every field of the source, then every field that only the journal has."""
    seen, done = Seen(reconciler.journal), 0
    for page in source.pages():
        for _, row_id, *_ in reconciler.journal.sources(list(page)):
            seen.mark(row_id)
        for batch in reconciler.batches(list(page)):
            yield from reconciler.examine(batch, page)
            done += len(batch)
            yield Progress(label, done, max(done, source.length), "fields")
    for names in seen.unseen():
        for batch in reconciler.batches(names):
            yield from reconciler.examine(batch, source.read(batch))
            yield Progress(label, done, done, "fields")


def action(case: Case) -> str:
    return "deleted" if case.cell.content is None else "created" if case.held is None else "updated"


def verify(reconciler: Reconciler, source: Source, counts: Counter[str]) -> Iterator[Event]:
    """A critical finding for each difference."""
    stale = {"created": "is missing", "updated": "is out of date", "deleted": "outlives its field"}
    for case in cases(reconciler, source, "verifying"):
        if isinstance(case, Finding):
            difference = case
        elif not isinstance(case, Case):
            yield case
            continue
        elif case.verdict is Verdict.CONFLICT:
            difference = reconciler.conflict(case)
        elif case.verdict is Verdict.WRITE:
            message = f"the target of field {show(case.name)} {stale[action(case)]}"
            difference = Finding("difference", "warning", show(case.cell.place.key), message)
        elif reconciler.lost(case):
            message = (
                "it is gone, and a server has restarted since the copy: --prefer source copies it "
                "again, and --prefer target accepts it"
            )
            difference = Finding("lost", "warning", show(case.cell.place.key), message)
        else:
            theirs = "deleted_targets" if case.held is None and case.cell.content is not None else "changed_targets"
            counts["current" if case.verdict is Verdict.CURRENT else theirs] += 1
            continue
        counts["differences"] += 1
        yield Finding(difference.code, "critical", difference.subject, difference.message)
    if gone := counts["deleted_targets"]:
        message = (
            f"{gone:,} of our targets are gone, which counts as the application's doing; if "
            "it deletes none, look for eviction"
        )
        yield Finding("targets-gone", "warning", show(source.key), message)


class Forecast:
    """What a copy would do, and the memory that it needs."""

    def __init__(self, reconciler: Reconciler, source: Source) -> None:
        self.counts: Counter[str] = Counter()
        self._reconciler = reconciler
        self._source = source
        self._samples: list[list[Value]] = []
        self._needs: Counter[Server] = Counter()
        release = reconciler.keyspace.primaries[0].release
        self._model = Model(release.engine == "valkey", release.version)

    def run(self) -> Iterator[Event]:
        with closing(sqlite3.connect("")) as keys:
            keys.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
            for case in cases(self._reconciler, self._source, "planning"):
                if not isinstance(case, Case):
                    yield case
                elif case.verdict is Verdict.CONFLICT:
                    yield self._reconciler.conflict(case)
                elif case.verdict is Verdict.WRITE:
                    self.counts[action(case)] += 1
                    if case.held is None:
                        key, inner = case.cell.place
                        new = inner is None or keys.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount
                        self._add(case, bool(new))

    def tables(self) -> Iterator[Table]:
        if self._samples:
            yield Table("samples", dict.fromkeys(["field", "key", "holds"], "text"), self._samples)
        if self._needs:
            rooms = [(server, needed, Memory.of(server).room) for server, needed in self._needs.items()]
            rows: list[list[Value]] = [[server.endpoint.address, needed, room] for server, needed, room in rooms]
            yield Table("memory", {"server": "text", "needed": "bytes", "room": "bytes"}, rows)

    def require_room(self) -> None:
        for server, needed in self._needs.items():
            Memory.of(server).require(needed, server.endpoint.address)

    def _add(self, case: Case, new_key: bool) -> None:
        (key, inner), content, expires_at = case.cell
        self.counts["keys"] += new_key
        overhead = self._model.key(len(key)) + _TABLE_SLOT + _TTL * bool(expires_at)
        self._needs[self._reconciler.keyspace.primary_of(key)] += overhead * new_key + self._memory(case.cell)
        if len(self._samples) < _SAMPLES:
            # Names only: the values are the users' data.
            names = list(content) if isinstance(content, dict) else [] if inner is None else [inner]
            holds = f"fields {', '.join(map(show, names[:6]))}{', ...' * (len(names) > 6)}" if names else "a string"
            self._samples.append([show(case.name), show(key), holds])

    def _memory(self, cell: Cell) -> int:
        layout, inner = self._reconciler.layout, cell.place.field
        if not isinstance(cell.content, dict) and inner is None:
            return string_size(size_of(cell.content))
        pairs = cell.content if isinstance(cell.content, dict) else {inner or b"": cell.content or b""}
        entries = self._source.length // layout.buckets if layout.kind == "buckets" else len(pairs)
        if entries <= _COMPACT_ENTRIES and max(map(len, [*pairs, *pairs.values()])) <= _COMPACT_BYTES:
            return allocated(8 + size_of(pairs) + 5 * len(pairs))
        fields = sum(self._model.element("hash", len(name), len(value)) + _TABLE_SLOT for name, value in pairs.items())
        return int(fields) + 100
