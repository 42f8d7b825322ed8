"""What a copy would do, for --check and for the check of free memory."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from remedis.core.errors import Failure
from remedis.core.results import Severity, Table, Value
from remedis.core.text import count, show
from remedis.framework.events import Event
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.limits import many_are_gone
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.rules import Verdict
from remedis.operations.data.split.source import Source
from remedis.operations.data.split.survey import removable_orphans
from remedis.operations.data.split.targets import Cell, size_of
from remedis.operations.data.split.verification import gone_failure, gone_finding
from remedis.rdb.memory import Model, allocated, string_size
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory

_SAMPLES = 5
_COMPACT_ENTRIES, _COMPACT_BYTES = 128, 64  # the servers' default limits for a listpack
_TABLE_SLOT = 16  # bytes for a key or a field in its hash table
_TTL = 40  # bytes


class Forecast:
    """What a copy would do, and the memory that it needs."""

    def __init__(self, split: SplitRun, source: Source) -> None:
        """Start with nothing counted, and choose the model of memory use that fits the server's engine and version."""
        self.counts: Counter[str] = Counter()
        self._split = split
        self._comparer = split.comparer
        self._source = source
        self._gone = 0
        self._samples: list[list[Value]] = []
        self._needs: Counter[ReadOnlyServer] = Counter()
        release = self._comparer.keyspace.primaries[0].release
        self._model = Model(release.engine == "valkey", release.version)

    def run(self, gone_severity: Severity) -> Iterator[Event]:
        """Compare the source with its targets, and count in `counts` what a copy would create, update and delete.

        Yield progress, and warnings of conflicts and of fields that do not fit the layout.
        Many missing targets get a finding of `gone_severity`.
        Raise Failure if the copy would delete too many targets.
        It also collects the samples and each server's need of memory, for `tables` and `require_room`.
        """
        with closing(sqlite3.connect("")) as keys:
            keys.execute("CREATE TABLE seen (key BLOB PRIMARY KEY) WITHOUT ROWID")
            may_delete = self._split.journal.about.stage != "cut"
            for state in self._comparer.compare_all(self._source, "planning", departed=may_delete):
                if not isinstance(state, FieldState):
                    yield state
                elif self._split.would_write(state):
                    self._count(state, keys)
                elif state.lost or state.verdict in (Verdict.CONFLICT, Verdict.WRITE):
                    yield self._comparer.dispute(state)
                elif state.is_gone:
                    self._gone += 1
        if orphans := (yield from removable_orphans(self._split, self._source)):
            self.counts["deleted"] += len(orphans)
        if self._many_gone and self._split.prefer == "source":
            self.counts["created"] += self._gone
        elif self._many_gone:
            yield gone_finding(self._source, self._gone, gone_severity)
        self._split.limit.require(self._source, self.counts["deleted"], self._source.length)

    def require_ready_for_cutover(self) -> None:
        """Raise Failure if fields do not fit the layout, targets are in conflict or lost, or many are gone.

        --prefer target accepts all but the misfits. Either value of --prefer accepts the gone targets.
        """
        problems, prefer = self._comparer.problems, self._split.prefer
        blocking = problems["misfits"] if prefer == "target" else problems.total()
        if blocking:
            raise Failure(f"not ready for the cutover, because of {count(blocking, 'difference')}")
        if self._many_gone and not prefer:
            raise gone_failure(self._source, self._gone)

    def tables(self) -> Iterator[Table]:
        """Yield a table of sample targets, and one of the memory that each server needs and has."""
        if self._samples:
            yield Table("samples", dict.fromkeys(["field", "key", "holds"], "text"), self._samples)
        if self._needs:
            rooms = [(server, needed, Memory.of(server).room) for server, needed in self._needs.items()]
            rows: list[list[Value]] = [[server.endpoint.address, needed, room] for server, needed, room in rooms]
            yield Table("memory", {"server": "text", "needed": "bytes", "room": "bytes"}, rows)

    def require_room(self) -> None:
        """Raise Failure unless each server has room below its maxmemory for the new targets that `run` has counted."""
        for server, needed in self._needs.items():
            Memory.of(server).require(needed, server.endpoint.address)

    @property
    def _many_gone(self) -> bool:
        """Whether `run` has found so many targets gone that expiry or eviction is the likely cause."""
        return many_are_gone(self._gone, len(self._comparer.journal))

    def _count(self, state: FieldState, keys: sqlite3.Connection) -> None:
        """Count one write as created, updated or deleted. For a new target, add the memory that it needs.

        `keys` is a temporary table of the shared target keys seen so far, so that each is counted once.
        """
        self.counts[state.action] += 1
        if state.action == "created":
            key, inner = state.cell.place
            new = inner is None or keys.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount
            self._add(state, bool(new))

    def _add(self, state: FieldState, new_key: bool) -> None:
        """Add a new target to its server's memory needs, and to the first few samples.

        `new_key` says that the target's key has not been counted yet. It is then counted, with its own memory.
        """
        key, expires_at = state.cell.place.key, state.cell.expires_at
        self.counts["keys"] += new_key
        needed = self._memory(state.cell)
        if new_key:
            needed += self._model.key(len(key)) + _TABLE_SLOT + (_TTL if expires_at else 0)
        self._needs[self._comparer.keyspace.primary_of(key)] += needed
        if len(self._samples) < _SAMPLES:
            self._samples.append([show(state.name), show(key), _describe(state.cell)])

    def _memory(self, cell: Cell) -> int:
        """Estimate the bytes that a target's contents take, without its key."""
        layout = self._comparer.layout
        inner = cell.place.field
        if not isinstance(cell.content, dict) and inner is None:
            return string_size(size_of(cell.content))
        pairs = cell.content if isinstance(cell.content, dict) else {inner or b"": cell.content or b""}
        entries = self._source.length // layout.buckets if layout.kind == "buckets" else len(pairs)
        if entries <= _COMPACT_ENTRIES and max(map(len, [*pairs, *pairs.values()])) <= _COMPACT_BYTES:
            return allocated(8 + size_of(pairs) + 5 * len(pairs))
        fields = sum(
            self._model.element(layout.type, len(name), len(value)) + _TABLE_SLOT for name, value in pairs.items()
        )
        return int(fields) + 100


def _describe(cell: Cell) -> str:
    """Return a target's description for the table of samples: its field names, or "a string".

    The values are left out, since they are the users' data.
    """
    if isinstance(cell.content, dict):
        names = list(map(show, cell.content))
        return "fields " + ", ".join(names if len(names) <= 6 else [*names[:6], "..."])
    return "a string" if cell.place.field is None else f"fields {show(cell.place.field)}"
