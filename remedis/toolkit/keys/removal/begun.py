"""The keys that a rule has begun to empty. That work shrinks and touches them, so its filters may no longer pass."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.framework.events import Bookkeeping
from remedis.keyspace.records import Record, Records
from remedis.toolkit.keys.key_types import KeyInfo, describe
from remedis.toolkit.keys.reading.round_trips import Reads, run_together
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.groups import GroupRemoval, OrphanRemoval
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, RemovalBatch
from remedis.toolkit.keys.selection.choice import KeyChoice

_PREFIX = "begun:"
_KEPT_FOR = 86_400  # seconds
_NAMES_MARKED = 16
# A rule that differs only in these is the same rule.
_INCIDENTAL = ("allow_stall", "archive", "keys_from", "max_keys", "method", "trust_idle")


@dataclass(frozen=True)
class _Trace:
    """What a key looks like if only our batches have changed it."""

    type: str
    before: int | None  # its length before the first batch; None where the work does not change that
    goal: int  # at this length or below, nothing is left to do
    lengths: list[int]  # with and without the batches that were sent last
    cursor: str
    marks: list[str]  # digests of a few elements, of which some outlast those batches
    at: float = field(compare=False)


class BegunKeys:
    """One rule's half-removed keys in one database. Only --min-size and --idle make them worth a record."""

    def __init__(self, choice: KeyChoice, context: PlanContext, *, may_read_keys: bool) -> None:
        """Set up for the rule with this `choice`. Its record is loaded at the first use, with --min-size or --idle.

        Without `may_read_keys`, only the types of keys are asked for, and not their lengths or elements.
        """
        self._choice = choice
        self._context = context
        self._keyspace = context.keyspace
        self._may_read_keys = may_read_keys
        self._is_needed = bool(choice.min_size or choice.idle)
        self._has_dropped = False  # a trace that the record still holds

    def among(self, keys: Iterable[bytes]) -> list[bytes]:
        """Return those of these keys whose removal an earlier run has begun."""
        return list(filter(self._traces.__contains__, keys)) if self._traces else []

    def as_left(self, keys: Iterable[bytes]) -> list[bytes]:
        """Return the half-removed keys among these whose length and sampled elements are as our last batch left them.

        Where keys may not be read, return all begun ones, and leave that check to the run.
        """
        if not (begun := self.among(keys)) or not self._may_read_keys:
            return begun
        alike = [
            info.key
            for info in self._describe(begun)
            if self._is_unfinished(info) and info.length in self._traces[info.key].lengths
        ]
        found = self._marks({key: self._traces[key] for key in alike})
        return [key for key in alike if set(found[key]) & set(self._traces[key].marks)]

    def unfinished(self, keys: Iterable[bytes]) -> list[bytes]:
        """Return the begun keys among these that may still be half removed, and forget the other begun ones.

        It asks the server for their types and lengths. One that is gone, whole again or at its goal is forgotten.
        """
        found = self._describe(self.among(keys))
        self._drop(info.key for info in found if not self._is_unfinished(info))
        return self.among(info.key for info in found)

    def finding(self, key: bytes) -> Finding:
        """Return the critical finding that a key stays half removed, since it no longer passes the filters."""
        message = (
            "left half removed: a stopped run began on it, it no longer passes the filters, and the application may "
            "have used or replaced it since. Finish it by --key without --min-size and --idle, or undo that run"
        )
        return Finding("half-removed", "critical", show(key), message)

    def note_sending(self, batches: Sequence[tuple[KeyRemoval, RemovalBatch]]) -> None:
        """Save in the state folder the lengths and cursor that these batches will leave half-removed keys with.

        Call it before they are sent, so that a later run can know the keys. It acts only with --min-size or --idle.
        """
        if not self._is_needed:
            return
        traces: dict[bytes, _Trace] = {}
        for removal, batch in batches:
            key = removal.key
            if not batch.count or (key not in self._traces and (batch.last or batch.count >= batch.length)):
                continue
            trace = traces.get(key) or self._trace_of(removal)
            lengths = [*(trace.lengths if key in traces else [batch.length]), batch.length - batch.count]
            traces[key] = replace(trace, lengths=lengths, cursor=batch.cursor.decode() or "0")
        self._keep(traces)

    def note_outcome(self, removals: Sequence[KeyRemoval]) -> None:
        """Forget the keys that are finished, and record a key's real length where it may not be the expected one.

        Call it after a batch. A new length is saved in the state folder at once, but only with --min-size.
        """
        traces = {}
        for removal in removals:
            if not (removal.worked and (trace := self._traces.get(removal.key))):
                continue
            if removal.done and not any(finding.severity == "critical" for finding in removal.findings):
                self._drop([removal.key])
            elif removal.type == "stream" or removal.length not in trace.lengths:
                traces[removal.key] = replace(trace, lengths=[removal.length])
        self._keep(traces)

    def flush(self) -> None:
        """Save the record of half-removed keys if some were dropped from it. Call this only while a step is applied."""
        if self._has_dropped:
            self._store(Records(self._context.run.state))

    def tidy(self) -> Iterator[Bookkeeping]:
        """Forget keys that are gone or of another type. Yield an event that saves this and drops stale records."""
        found = describe(self._keyspace, self._context.session.batches(), list(self._traces), lengths=False)
        self._drop(info.key for info in found if info.type != self._traces[info.key].type)
        if self._has_dropped or any(_is_stale(record.written) for record in self._records):
            yield Bookkeeping(self._store)

    @cached_property
    def _name(self) -> str:
        """The name of the record for this database and these options."""
        choice = self._choice
        options = [(name, value) for name, value in sorted(choice) if value and name not in _INCIDENTAL]
        return f"{_PREFIX}{self._keyspace.db}:{_digest((type(choice).__name__, options))}"

    @cached_property
    def _records(self) -> list[Record]:
        """The state folder's records of half-removed keys in this keyspace. Empty without --min-size and --idle."""
        return self._context.records.starting_with(self._keyspace, _PREFIX) if self._is_needed else []

    @cached_property
    def _traces(self) -> dict[bytes, _Trace]:
        """The recorded state of each key that a run with these options left half removed, within the last day."""
        stored = {record.name: record.value for record in self._records}.get(self._name, {})
        return {bytes.fromhex(key): _Trace(**trace) for key, trace in stored.items() if not _is_stale(trace["at"])}

    @cached_property
    def _reader(self) -> ValueReader:
        """The reader of elements in the job's keyspace."""
        return ValueReader(self._keyspace)

    def _describe(self, keys: list[bytes]) -> list[KeyInfo]:
        """Return the types of these keys, and their lengths if keys may be read."""
        return describe(self._keyspace, self._context.session.batches(), keys, lengths=self._may_read_keys)

    def _is_unfinished(self, info: KeyInfo) -> bool:
        """Return whether a begun key is half removed: of the same type, shorter than at first, and above its goal.

        A key that is as long as it was, as after an undo, is whole. If lengths cannot tell, return True.
        """
        trace = self._traces[info.key]
        if info.type != trace.type:
            return False
        return info.length is None or trace.before is None or trace.goal < info.length < trace.before

    def _trace_of(self, removal: KeyRemoval) -> _Trace:
        """Return the record of what this half-removed key should look like: its type, lengths and sampled elements.

        If the key has none, has changed type or has outgrown its first length, drop any old one and return a new one.
        """
        trace = self._traces.get(removal.key)
        if trace and trace.type == removal.type and (trace.before is None or removal.before <= trace.before):
            return trace
        self._drop(self.among([removal.key]))
        return _first_trace(removal)

    def _keep(self, traces: dict[bytes, _Trace]) -> None:
        """Add these half-removed keys' traces to the record, and save it in the state folder.

        With --min-size, each gets digests of a few of its elements. Without it, a key's first trace is never replaced.
        """
        if not self._choice.min_size:  # no look at a key can make up for --idle, so its first trace will do
            traces = {key: trace for key, trace in traces.items() if key not in self._traces}
        if traces:
            marks = self._marks(traces) if self._choice.min_size else {}
            for key, trace in traces.items():
                self._traces[key] = replace(trace, marks=marks.get(key, []), at=time.time())
            self._store(Records(self._context.run.state))

    def _drop(self, keys: Iterable[bytes]) -> None:
        """Take these keys out of the half-removed ones in memory, and note that the record has to be saved again."""
        for key in keys:
            del self._traces[key]
            self._has_dropped = True

    def _store(self, records: Records) -> None:
        """Write the traces to the rule's record, or remove it if there are none. Remove stale records too."""
        while self._records and _is_stale(self._records[-1].written):
            records.remove_by_id(self._records.pop().id)
        if self._traces:
            records.put(self._keyspace, self._name, {key.hex(): asdict(trace) for key, trace in self._traces.items()})
        else:
            records.remove(self._keyspace, self._name)
        self._has_dropped = False

    def _marks(self, traces: dict[bytes, _Trace]) -> dict[bytes, list[str]]:
        """Return digests of a few elements of each key, by which it can be recognised later.

        A key whose elements cannot be read gets an empty list, and is then never taken for the same.
        """
        found = run_together(self._keyspace, [self._some_elements(key, trace) for key, trace in traces.items()])
        return {
            key: [] if isinstance(elements, Failure) else list(map(_digest, elements))
            for key, elements in zip(traces, found, strict=True)
        }

    def _some_elements(self, key: bytes, trace: _Trace) -> Reads[Sequence[object]]:
        """Read and return a few elements by which a half-removed key can be recognised later.

        These are names at the trace's cursor for a hash or set, a stream's first id, or else the two end elements.
        """
        reader = self._reader
        if trace.type in ("hash", "set"):
            _, names = yield from reader.next_names(key, trace.type, trace.cursor.encode(), b"*", _NAMES_MARKED)
            return names[-_NAMES_MARKED:]
        if trace.type == "stream":
            entries = yield from reader.next_entries(key, b"-", b"+", 1, ids_only=True)
            return [entry[0] for entry in entries]
        head = yield from reader.next_range(key, trace.type, 0, 1)
        tail = yield from reader.next_range(key, trace.type, -1, 1)
        return [("head", head), ("tail", tail)]


def _first_trace(removal: KeyRemoval) -> _Trace:
    """Return a new trace for a key whose removal begins now: its type, its length, and the length to end at."""
    before = None if isinstance(removal, GroupRemoval | OrphanRemoval) else removal.before
    goal = -1 if removal.whole else getattr(removal, "keep", 0)  # an emptied stream is still to be unlinked
    return _Trace(removal.type, before, goal, [], "0", [], time.time())


def _is_stale(written: float) -> bool:
    """Return whether a record that was written at this time is too old to keep."""
    return time.time() - written > _KEPT_FOR


def _digest(value: object) -> str:
    """Return a short hash of a value."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
