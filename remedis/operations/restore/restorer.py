"""Putting keys back: small ones whole and many at a time, big ones batch by batch under a journal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from remedis.archive.format import Batch
from remedis.archive.reader import Entry, Reader
from remedis.fleet.guarded import Guarded, write_guarded
from remedis.operations.base import Target
from remedis.operations.events import Effect, Event, Progress, Tally
from remedis.operations.headroom import Headroom
from remedis.operations.key_types import LENGTH_COMMANDS, UNITS
from remedis.operations.reading import size_of
from remedis.operations.removal.presence import Presence
from remedis.operations.removal.stream_ids import id_order
from remedis.operations.restore.journal import Journal, Mark
from remedis.operations.restore.lists import ArchivedList, parts_that_left
from remedis.operations.restore.streams import lost_state, missing_groups, stream_writes
from remedis.operations.restore.writes import additions, field_ttls, in_push_order
from remedis.results import Change, Finding
from remedis.server.pacing import BYTES_PER_ELEMENT
from remedis.text import show

_ELEMENT_OVERHEAD = 100  # bytes of memory, at most, beside an element's own
_KEY_COST = 4  # in elements
SMALL_KEY_ELEMENTS = 256  # a key of up to this many, and this many bytes, is made in one go
SMALL_KEY_BYTES = 64 * 1024


@dataclass
class Fresh:
    """Keys that are absent, and that one batch each brings back."""

    entries: list[Entry]
    progress: Progress
    position: int = 0
    effects: list[Effect] = field(default_factory=list)


@dataclass
class Gradual:
    """One key that comes back over many batches."""

    entry: Entry
    mark: Mark
    before: int | None  # the key's length, if it exists
    missing: int
    resumed: bool = False  # an earlier attempt was cut off
    added: int = 0  # by the replies
    passed: int = 0  # items that have been sent, in a key that is no list


class Restorer:
    """Writes an archive's keys into one keyspace."""

    def __init__(self, reader: Reader, journal: Journal, target: Target, *, keep_ttls: bool, allow_stall: bool) -> None:
        self.reader = reader
        self.journal = journal
        self.keyspace = target.keyspace
        self.presence = Presence(target.keyspace, allow_stall=allow_stall)
        self._budget = self.presence.values.budget
        self._keep_ttls = keep_ttls
        self._batches = target.session.batches(limit=1024)
        self._headroom = Headroom(target.keyspace)

    def require_gentle(self, entry: Entry) -> None:
        """Raise ElementTooLarge before any of the key is written."""
        for part in entry.parts:
            if part.size > self._budget.for_element(entry.key):
                self._budget.require_gentle(entry.key, max(map(size_of, self.reader.batch(part).items), default=0))

    def whole_key(self, entry: Entry) -> Gradual:
        """The work for a key that is absent."""
        newest, earlier, floor = entry.parts[0], self.journal.mark(entry), 0
        if newest.type == "list":
            entry.parts = parts_that_left(self.reader, entry.parts)
            if earlier and self.journal.is_current(entry, earlier):
                floor = earlier.newest if earlier.done and earlier.newest < newest.number else earlier.floor
        missing = sum(part.elements for part in entry.parts if part.number > floor)
        return Gradual(entry, Mark(newest.number, floor, created=True, base=0), None, missing)

    def create(self, work: Fresh) -> Iterator[Event]:
        while work.position < len(work.entries):
            with self._batches.step() as step:
                batches, step.done = self._next_keys(work, step.size)
                self._make_room([item for batch in batches for item in batch.items])
                units = [self._creation(batch) for batch in batches]
                made = write_guarded(self.keyspace, units)
            for batch, unit, created in zip(batches, units, made, strict=True):
                # A big string is set without a guard, and a lost reply hides what was made: look at those.
                if (created and unit.guards) or self.presence.holds(batch):
                    work.effects += restored(batch.key, batch.type, None, batch.count)
                    yield from self._lost_field_ttls(batch)
                else:
                    yield Finding("conflict", "critical", show(batch.key), "not restored: it has just been created")
            work.position += len(batches)
            yield Progress("restoring", work.progress.done, work.progress.total, so_far=[*work.effects])

    def extend(self, work: Gradual) -> Iterator[Event]:
        entry, kind = work.entry, work.entry.parts[0].type
        if kind == "list":
            yield from self._push(work)
        else:
            self.journal.save(entry, work.mark)
            yield from self._add(work)
        if kind == "stream":
            yield from self._finish_stream(work)
        self._set_expiry(work)
        self.keyspace.await_replicas()
        work.mark.done = True
        self.journal.save(entry, work.mark)
        length = self.keyspace.call(LENGTH_COMMANDS[kind], entry.key)
        if length < (work.before or 0) + work.added:
            message = "it lost elements while it was being restored; run again to see whether any archived one is gone"
            yield Finding("changed-meanwhile", "warning" if length else "critical", show(entry.key), message)
        yield self._progress(work, length)

    def keeps_ttl_of(self, batch: Batch, item: Any) -> bool:
        return batch.type == "hash" and len(item) > 2 and self._keep_ttls and self.keyspace.offers("hpexpireat")

    def has_expired(self, batch: Batch, item: Any) -> bool:
        return self.keeps_ttl_of(batch, item) and item[2] <= self.keyspace.primary_of(batch.key).now_ms()

    def last_entry_id(self, key: bytes) -> tuple[int, int]:
        newest = self.keyspace.call("XREVRANGE", key, "+", "-", "COUNT", 1)
        return id_order(newest[0][0]) if newest else (0, 0)

    def _push(self, work: Gradual) -> Iterator[Event]:
        """Undo the removals from the last to the first, so each batch meets the end of the list that it left."""
        entry, mark, keyspace = work.entry, work.mark, self.keyspace
        parts = [part for part in entry.parts if part.number > mark.floor]
        length, passed = keyspace.call("LLEN", entry.key), 0
        if mark.in_flight:  # a push is the one write that is not safe to repeat
            position = ArchivedList(self.reader, self.presence, entry.key, parts, length).position(mark, current=True)
            if not position or position <= mark.position:
                keyspace.session.require_fenced()
            work.added += max(0, (position or 0) - mark.position)
            mark.position, mark.in_flight = position or 0, 0
        for part in parts:
            start, passed = max(0, mark.position - passed), passed + part.elements
            if start >= part.elements:
                continue
            batch = self.reader.batch(part)
            for items in self._split(entry.key, in_push_order(batch)[start:]):
                mark.in_flight, mark.length = len(items), length
                self.journal.save(entry, mark)
                length = keyspace.pipeline(additions(batch, items))[-1]
                keyspace.await_replicas()
                mark.position, mark.in_flight, work.added = mark.position + len(items), 0, work.added + len(items)
                yield self._progress(work, length)

    def _add(self, work: Gradual) -> Iterator[Event]:
        entry, kind, passed = work.entry, work.entry.parts[0].type, 0
        top = self.last_entry_id(entry.key) if kind == "stream" else (0, 0)
        for part in reversed(entry.parts) if kind == "stream" else entry.parts:
            passed += part.elements
            if passed <= work.passed:
                continue
            batch = self.reader.batch(part)
            if kind == "stream":
                batch.items = [item for item in batch.items if id_order(item[0]) > top]
                top = id_order(batch.items[-1][0]) if batch.items else top
            for items in self._split(entry.key, batch.items):
                work.added += self._write(work, batch, items)
                yield self._progress(work, (work.before or 0) + work.added)
            yield from self._lost_field_ttls(batch)
            work.passed = passed

    def _write(self, work: Gradual, batch: Batch, items: Sequence[Any]) -> int:
        """Returns how many elements were added."""
        timed = [item for item in items if self.keeps_ttl_of(batch, item)] if batch.type == "hash" else []
        plain = [item for item in items if len(item) < 3] if timed else items
        replies = self.keyspace.pipeline(additions(batch, plain))
        added = len(replies) if batch.type == "stream" else sum(replies)
        if timed:
            added += self._write_timed_fields(work, batch, [i for i in timed if not self.has_expired(batch, i)])
        self.keyspace.await_replicas()
        return added

    def _write_timed_fields(self, work: Gradual, batch: Batch, items: list[Any]) -> int:
        """A field and its TTL go in together, so that no kill can come between them."""
        key = batch.key
        while True:
            exists = self.keyspace.pipeline([("HEXISTS", key, item[0]) for item in items])
            absent = [item for item, there in zip(items, exists, strict=True) if not there]
            guards = [(("HEXISTS", key, item[0]), 0) for item in absent]
            unit = Guarded(key, guards, additions(batch, absent) + field_ttls(key, absent))
            if not absent or write_guarded(self.keyspace, [unit])[0]:
                break
            self.keyspace.session.rest()
        if work.resumed and len(absent) < len(items):  # the first release set a TTL after its field
            same = [item for item, same in self.presence.compare(Batch(key, "hash", 0, items)) if same]
            self.keyspace.pipeline([("HPEXPIREAT", key, item[2], "NX", "FIELDS", 1, item[0]) for item in same])
        return len(absent)

    def _finish_stream(self, work: Gradual) -> Iterator[Event]:
        keyspace, key = self.keyspace, work.entry.key
        if not (stream := self.reader.batch(work.entry.parts[0]).stream):
            return
        # The groups of a finished restore may be in use, and must not be wound back.
        finished_before = work.before is not None and not work.resumed
        groups = missing_groups(keyspace, key, stream) if finished_before else stream["groups"]
        for commands in self._batches.split(list(stream_writes(keyspace, key, stream, groups))):
            keyspace.pipeline(commands, allow=("BUSYGROUP",))
            yield Progress(f"groups of {show(key)}")
        if lost := list(lost_state(keyspace, key, stream)):
            yield Finding("stream-state-lost", "warning", show(key), f"it is back without {'; '.join(lost)}")

    def _set_expiry(self, work: Gradual) -> None:
        if work.mark.created and self._keep_ttls and (expires_at := work.entry.parts[0].expires_at):
            self.keyspace.call("PEXPIREAT", work.entry.key, expires_at)

    def _split(self, key: bytes, items: list[Any]) -> Iterator[Sequence[Any]]:
        for some in self._batches.split(items, size_of, max_bytes=self._budget.for_batch(key)):
            self._budget.require_gentle(key, size_of(some[0]))
            self._make_room(some)
            yield some

    def _next_keys(self, work: Fresh, room: int) -> tuple[list[Batch], int]:
        """The keys of the next batch, and how many elements they count as."""
        batches: list[Batch] = []
        weight = size = 0
        max_bytes = self._budget.for_batch(work.entries[work.position].key)
        for entry in islice(work.entries, work.position, None):
            part = entry.parts[0]
            cost = _KEY_COST + (1 if part.type == "string" else part.elements) + part.size // BYTES_PER_ELEMENT
            if batches and (weight + cost > room or size + part.size > max_bytes):
                break
            batches.append(self.reader.batch(part))
            weight, size = weight + cost, size + part.size
        return batches, weight

    def _creation(self, batch: Batch) -> Guarded:
        key, expires_at = batch.key, self._keep_ttls and batch.expires_at
        writes = additions(batch, in_push_order(batch))
        if batch.type == "string" and batch.length >= SMALL_KEY_BYTES:  # a script would copy it twice
            self._budget.require_gentle(key, batch.length)
            left = max(1, (expires_at or 0) - self.keyspace.primary_of(key).now_ms())
            return Guarded(key, (), [(*writes[0], "PX", left) if expires_at else writes[0]])
        if batch.type == "hash":
            writes += field_ttls(key, [item for item in batch.items if self.keeps_ttl_of(batch, item)])
        if expires_at:
            writes.append(("PEXPIREAT", key, expires_at))
        return Guarded(key, [(("EXISTS", key), 0)], writes)

    def _lost_field_ttls(self, batch: Batch) -> Iterator[Finding]:
        timed = batch.type == "hash" and self._keep_ttls and any(len(item) > 2 for item in batch.items)
        if timed and not self.keyspace.offers("hpexpireat"):
            message = "this server has no TTLs for hash fields, so its fields are back without theirs"
            yield Finding("field-ttls-lost", "warning", show(batch.key), message)

    def _make_room(self, items: Sequence[Any]) -> None:
        if self._headroom.matters:
            self._headroom.require(size_of(items) + _ELEMENT_OVERHEAD * len(items))

    def _progress(self, work: Gradual, length: int) -> Progress:
        key, kind = work.entry.key, work.entry.parts[0].type
        so_far = restored(key, kind, work.before, length)
        return Progress(show(key), min(work.added, work.missing), work.missing, UNITS[kind], so_far)


def restored(key: bytes, kind: str, before: int | None, after: int) -> list[Effect]:
    return [Change(show(key), before, after, UNITS[kind]), Tally(keys=1)]
