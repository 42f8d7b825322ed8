"""Putting keys back: small ones whole and many at a time, big ones batch by batch under a journal."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from remedis.archive.format import Batch
from remedis.archive.reader import Entry, Part, Reader
from remedis.errors import Disrupted, Failure
from remedis.fleet.guarded import Guarded, write_guarded
from remedis.operations.base import Target
from remedis.operations.events import Effect, Event, Progress, Tally
from remedis.operations.headroom import Headroom
from remedis.operations.key_types import LENGTH_COMMANDS, UNITS
from remedis.operations.removal.presence import compare, list_holds, still_there
from remedis.operations.removal.stream_ids import id_order
from remedis.operations.restore.journal import Journal, Mark
from remedis.operations.restore.writes import (
    additions,
    field_ttls,
    in_push_order,
    size_of,
    stream_state,
    weight_of,
)
from remedis.results import Change, Finding
from remedis.text import count, show

_ELEMENT_OVERHEAD = 100  # bytes of memory, at most, beside an element's own
_SMALL = 256  # the heaviest key that is made in one go


@dataclass
class Fresh:
    """Keys that are absent, and that one batch each brings back."""

    entries: list[Entry]
    progress: Progress
    position: int = 0
    effects: list[Effect] = field(default_factory=list)


@dataclass
class Gradual:
    entry: Entry
    mark: Mark
    before: int | None  # the key's length, if it exists


class Restorer:
    def __init__(self, reader: Reader, journal: Journal, target: Target, *, keep_ttls: bool) -> None:
        self.reader = reader
        self.journal = journal
        self._keyspace = target.keyspace
        self._keep_ttls = keep_ttls
        self._size = target.session.batch_size(limit=1024)
        self._headroom = Headroom(target.keyspace)

    def create(self, work: Fresh) -> Iterator[Event]:
        keyspace = self._keyspace
        while work.position < len(work.entries):
            batches: list[Batch] = []
            weight = 0
            for entry in islice(work.entries, work.position, None):
                batch = self.reader.batch(entry.parts[0])
                heaviness = 4 + sum(map(weight_of, batch.items))
                if batches and weight + heaviness > self._size.value:
                    break
                batches.append(batch)
                weight += heaviness
            self._make_room([item for batch in batches for item in batch.items])
            if weight > _SMALL and len(batches) == 1 and batches[0].type != "string":
                yield from self.extend(self.gradual(work.entries[work.position], None, None))
                made = [True]
            else:
                made = write_guarded(keyspace, [self._creation(batch) for batch in batches])
                self._size.observe(keyspace.spent, weight)
            for batch, created in zip(batches, made, strict=True):
                # A big string is set without a guard, and a lost reply hides what was made: look at those.
                if (created and size_of(batch.items) < _SMALL * 256) or self.is_whole(batch):
                    work.effects += restored(batch.key, batch.type, None, batch.count)
                    yield from self._lost_field_ttls(batch, batch.items)
                else:
                    yield Finding("conflict", "critical", show(batch.key), "not restored: it has just been created")
            work.position += len(batches)
            yield Progress("restoring", work.progress.done, work.progress.total, so_far=[*work.effects])

    def gradual(self, entry: Entry, mark: Mark | None, length: int | None) -> Gradual:
        newest = entry.parts[0].number
        if mark is None or mark.newest != newest or length is None:
            floor = mark.floor if mark else 0
            if mark and mark.done and mark.newest != newest:
                floor = mark.newest
            mark = Mark(newest, floor, created=length is None)
        return Gradual(entry, mark, length)

    def extend(self, work: Gradual) -> Iterator[Event]:
        """Undo the removals from the last to the first, so each batch meets the end of the list that it left."""
        entry, mark, keyspace = work.entry, work.mark, self._keyspace
        kind = entry.parts[0].type
        parts = [part for part in entry.parts if part.number > mark.floor]
        total, passed, differing = sum(part.elements for part in parts), 0, 0
        self.journal.save(entry, mark)
        for part in reversed(parts) if kind == "stream" else parts:
            start, passed = mark.position - passed, passed + part.elements
            if start >= part.elements:
                continue
            batch = self.reader.batch(part)
            if self._never_left(part, batch, mark, start):
                mark.position = passed
                continue
            items = in_push_order(batch)
            start += self._landed(batch, items[start:], mark)
            differing += 0 if mark.created or kind not in ("hash", "zset") else compare(keyspace, batch)[1]
            while start < len(items):
                some = self._next_items(items, start)
                yield from self._add(entry, mark, batch, some)
                start += len(some)
                so_far = restored(entry.key, kind, work.before, keyspace.call(LENGTH_COMMANDS[kind], entry.key))
                yield Progress(show(entry.key), mark.position, total, UNITS[kind], so_far)
        yield from self._finish(entry, mark)
        if differing:
            message = f"kept the server's newer value of {count(differing, 'archived element')}"
            yield Finding("newer-data", "warning", show(entry.key), message)
        so_far = restored(entry.key, kind, work.before, keyspace.call(LENGTH_COMMANDS[kind], entry.key))
        yield Progress(show(entry.key), total, total, UNITS[kind], so_far)

    def is_whole(self, batch: Batch) -> bool:
        """Whether the server holds the batch's items, as they were."""
        if self._keyspace.call("TYPE", batch.key).decode() != batch.type:
            return False
        return list_holds(self._keyspace, batch) if batch.type == "list" else self.compare(batch) == (0, 0)

    def compare(self, batch: Batch) -> tuple[int, int]:
        """How many of the batch's items a restore would add, and how many have another value now."""
        timed = self._keep_ttls and self._keyspace.offers("hpexpireat")
        return compare(self._keyspace, batch, self._keyspace.primary_of(batch.key).now_ms() if timed else 0)

    def _never_left(self, part: Part, batch: Batch, mark: Mark, start: int) -> bool:
        return bool(part.in_doubt) and not start and not mark.in_flight and still_there(self._keyspace, batch)

    def _landed(self, batch: Batch, rest: list[Any], mark: Mark) -> int:
        """How many of the items that come next are there already, after a write that was not confirmed."""
        landed = 0
        if batch.type == "stream":
            newest = self._keyspace.call("XREVRANGE", batch.key, "+", "-", "COUNT", 1)
            landed = sum(id_order(item[0]) <= id_order(newest[0][0]) for item in rest) if newest else 0
            if landed and compare(self._keyspace, Batch(batch.key, "stream", 0, rest[:landed])) != (0, 0):
                raise Failure(f"{show(batch.key)} has got newer entries, and a stream takes no older ones after them")
        elif mark.in_flight:
            sent = rest[: mark.in_flight]
            pushed = Batch(batch.key, "list", mark.length + len(sent), sent, side=batch.side)
            pushed.items = in_push_order(pushed)
            unchanged = self._keyspace.call("LLEN", batch.key) == mark.length
            landed = len(sent) if not unchanged and list_holds(self._keyspace, pushed) else 0
        mark.position, mark.in_flight = mark.position + landed, 0
        return landed

    def _next_items(self, items: list[Any], start: int) -> list[Any]:
        end, weight = start, 0
        while end < len(items) and weight < self._size.value:
            weight += weight_of(items[end])
            end += 1
        return items[start:end]

    def _add(self, entry: Entry, mark: Mark, batch: Batch, items: list[Any]) -> Iterator[Finding]:
        keyspace = self._keyspace
        self._make_room(items)
        if batch.type == "list":  # the one write that is not safe to repeat
            mark.in_flight, mark.length = len(items), keyspace.call("LLEN", batch.key)
            if mark.created and mark.position and not mark.length:
                mark.position = mark.in_flight = 0
                raise Disrupted(f"{show(batch.key)} vanished while it was being restored")
            self.journal.save(entry, mark)
        replies = keyspace.pipeline(additions(batch, items))
        self._size.observe(keyspace.spent, sum(map(weight_of, items)))
        if batch.type == "hash" and self._keep_ttls and keyspace.offers("hpexpireat"):
            added = [item for item, new in zip(items, replies, strict=True) if new or mark.created]
            keyspace.pipeline(field_ttls(batch.key, added))
        yield from self._lost_field_ttls(batch, items)
        keyspace.await_replicas()
        mark.position, mark.in_flight = mark.position + len(items), 0
        self.journal.save(entry, mark)

    def _finish(self, entry: Entry, mark: Mark) -> Iterator[Event]:
        keyspace, newest = self._keyspace, entry.parts[0]
        if newest.type == "stream" and (stream := self.reader.batch(newest).stream):
            commands = stream_state(keyspace, entry.key, stream)
            while some := list(islice(commands, min(self._size.value, _SMALL))):
                keyspace.pipeline(some, allow=("BUSYGROUP",))
                yield Progress(f"groups of {show(entry.key)}")
        if mark.created and newest.expires_at and self._keep_ttls:
            keyspace.call("PEXPIREAT", entry.key, newest.expires_at)
        keyspace.await_replicas()
        mark.done = True
        self.journal.save(entry, mark)

    def _creation(self, batch: Batch) -> Guarded:
        key, expires_at = batch.key, self._keep_ttls and batch.expires_at
        writes = additions(batch, in_push_order(batch))
        if batch.type == "string" and size_of(batch.items) >= _SMALL * 256:  # a script would copy it twice
            left = max(1, (expires_at or 0) - self._keyspace.primary_of(key).now_ms())
            return Guarded(key, (), [(*writes[0], "PX", left) if expires_at else writes[0]])
        if batch.type == "hash" and self._keep_ttls and self._keyspace.offers("hpexpireat"):
            writes += field_ttls(key, batch.items)
        if expires_at:
            writes.append(("PEXPIREAT", key, expires_at))
        return Guarded(key, [(("EXISTS", key), 0)], writes)

    def _lost_field_ttls(self, batch: Batch, items: list[Any]) -> Iterator[Finding]:
        timed = batch.type == "hash" and self._keep_ttls and any(len(item) > 2 for item in items)
        if timed and not self._keyspace.offers("hpexpireat"):
            message = "this server has no TTLs for hash fields, so its fields are back without theirs"
            yield Finding("field-ttls-lost", "warning", show(batch.key), message)

    def _make_room(self, items: list[Any]) -> None:
        self._headroom.require(size_of(items) + _ELEMENT_OVERHEAD * len(items))


def restored(key: bytes, kind: str, before: int | None, after: int) -> list[Effect]:
    return [Change(show(key), before, after, UNITS[kind]), Tally(keys=1)]
