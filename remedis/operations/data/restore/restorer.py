"""Putting elements back into a key, batch by batch under a journal."""

from collections.abc import Iterator, Sequence
from typing import Any

from remedis.archive.format import Batch
from remedis.core.results import Change, Finding
from remedis.core.text import show
from remedis.framework.events import Effect, Event, Progress, Tally
from remedis.keyspace.conditional import ConditionalWrite, write_conditionally
from remedis.keyspace.keyspace import Keyspace
from remedis.operations.data.restore.context import KeyRestore, RestoreContext
from remedis.operations.data.restore.lists import ArchivedList
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, UNITS
from remedis.toolkit.keys.reading.values import size_of
from remedis.toolkit.keys.removal.additions import additions, field_ttls, in_push_order
from remedis.toolkit.keys.stream_ids import id_order
from remedis.toolkit.keys.transfer.streams import lost_state, missing_groups, stream_writes

_ELEMENT_OVERHEAD = 100  # bytes of memory, at most, beside an element's own
_TAKEN_FROM_LIST = "a worker may have taken them, out of order. A second restore can give it the same ones again"


class Restorer:
    """Writes an archive's keys into one keyspace."""

    def __init__(self, restore: RestoreContext, keyspace: Keyspace) -> None:
        """Take the archive, the journal and the limits of batches from `restore`. `keyspace` is where it writes."""
        self.reader = restore.reader
        self.journal = restore.journal
        self.presence = restore.presence
        self.keyspace = keyspace
        self._restore = restore
        self._budget = restore.budget
        self._keep_ttls = restore.keep_ttls
        self._batches = restore.batches
        self._headroom = restore.headroom

    def extend(self, work: KeyRestore) -> Iterator[Event]:
        """Put a key's archived elements back, and mark the key as done in the journal.

        A stream also gets its consumer groups. A key that the restore has created also gets its TTL.
        Yield progress, and a finding if the key has lost elements meanwhile.
        It waits until the replicas have the writes, before it marks the key.
        """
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
            advice = _TAKEN_FROM_LIST if kind == "list" else "run again to see whether any archived one is gone"
            message = f"it lost elements while it was being restored; {advice}"
            yield Finding("changed-meanwhile", "warning" if length else "critical", show(entry.key), message)
        yield self._progress(work, length)

    def _push(self, work: KeyRestore) -> Iterator[Event]:
        """Push a list's archived elements back, the newest batch first, each to the end of the list that it left.

        A push is not safe to repeat, so each is recorded in the journal before and after it is sent.
        It goes on from `work.mark`, updates that and `work.added`, and yields progress after each push.
        It waits until the replicas have the writes.
        """
        entry = work.entry
        mark = work.mark
        keyspace = self.keyspace
        parts = [part for part in entry.parts if part.number > mark.floor]
        length = keyspace.call("LLEN", entry.key)
        passed = 0
        if mark.in_flight:  # a push is the one write that is not safe to repeat
            position = ArchivedList(self.reader, self.presence, entry.key, parts, length).position(mark, current=True)
            if not position or position <= mark.position:
                keyspace.session.require_fenced()
            work.added += max(0, (position or 0) - mark.position)
            mark.position = position or 0
            mark.in_flight = 0
        for part in parts:
            start = max(0, mark.position - passed)
            passed = passed + part.elements
            if start >= part.elements:
                continue
            batch = self.reader.batch(part)
            for items in self._checked_batches(entry.key, in_push_order(batch)[start:]):
                keyspace.router.require_same_term(keyspace.primary_of(entry.key))  # else the list could get a gap
                mark.in_flight = len(items)
                mark.length = length
                self.journal.save(entry, mark)
                length = keyspace.pipeline(additions(batch, items))[-1]
                keyspace.await_replicas()
                mark.position, mark.in_flight, work.added = mark.position + len(items), 0, work.added + len(items)
                self.journal.save(entry, mark)  # if the run stops here, a consumer may take the evidence
                yield self._progress(work, length)

    def _add(self, work: KeyRestore) -> Iterator[Event]:
        """Add the archived elements to a key that is no list, skipping the batches that were sent before.

        Yield progress, and a warning if the server cannot set the TTLs of a hash's fields.
        `work.added` and `work.passed` are kept up to date, so that a retry goes on from there.
        A stream takes only the entries above its last id.
        """
        entry = work.entry
        kind = work.entry.parts[0].type
        passed = 0
        top = self._restore.last_entry_id(entry.key) if kind == "stream" else (0, 0)
        for part in reversed(entry.parts) if kind == "stream" else entry.parts:
            passed += part.elements
            if passed <= work.passed:
                continue
            batch = self.reader.batch(part)
            if kind == "stream":
                batch.items = [item for item in batch.items if id_order(item[0]) > top]
                top = id_order(batch.items[-1][0]) if batch.items else top
            for items in self._checked_batches(entry.key, batch.items):
                work.added += self._write(work, batch, items)
                yield self._progress(work, (work.before or 0) + work.added)
            yield from self._lost_field_ttls(batch)
            work.passed = passed

    def _write(self, work: KeyRestore, batch: Batch, items: Sequence[Any]) -> int:
        """Add these `items` of an archived batch to the key, wait for the replicas, and return how many were new.

        Hash fields get their archived TTLs, and those whose TTL has run out are left out.
        """
        timed = [item for item in items if self._restore.keeps_ttl_of(batch, item)] if batch.type == "hash" else []
        plain = [item for item in items if len(item) < 3] if timed else items
        replies = self.keyspace.pipeline(additions(batch, plain))
        added = len(replies) if batch.type == "stream" else sum(replies)
        if timed:
            added += self._write_timed_fields(
                work, batch, [i for i in timed if not self._restore.has_expired(batch, i)]
            )
        self.keyspace.await_replicas()
        return added

    def _write_timed_fields(self, work: KeyRestore, batch: Batch, items: list[Any]) -> int:
        """Add hash fields with their TTLs, and return how many were new.

        A field and its TTL go in together, so that no kill can come between them.
        """
        key = batch.key
        while True:
            exists = self.keyspace.pipeline([("HEXISTS", key, item[0]) for item in items])
            absent = [item for item, there in zip(items, exists, strict=True) if not there]
            guards = [(("HEXISTS", key, item[0]), 0) for item in absent]
            write = ConditionalWrite(key, guards, additions(batch, absent) + field_ttls(key, absent))
            if not absent or write_conditionally(self.keyspace, [write])[0]:
                break
            self.keyspace.session.rest()
        if work.resumed and len(absent) < len(items):  # the first release set a TTL after its field
            same = [item for item, same in self.presence.compare(Batch(key, "hash", 0, items)) if same]
            self.keyspace.pipeline([("HPEXPIREAT", key, item[2], "NX", "FIELDS", 1, item[0]) for item in same])
        return len(absent)

    def _finish_stream(self, work: KeyRestore) -> Iterator[Event]:
        """Put back a stream's last id and its consumer groups, and warn of state that this server cannot take.

        If the stream was there before, and no restore of it was cut off, only its missing groups are made.
        """
        keyspace = self.keyspace
        key = work.entry.key
        if not (stream := self.reader.batch(work.entry.parts[0]).stream):
            return
        # The groups of a finished restore may be in use, and must not be wound back.
        finished_before = work.before is not None and not work.resumed
        groups = missing_groups(keyspace, key, stream) if finished_before else stream["groups"]
        for commands in self._restore.group_batches(key, stream_writes(keyspace, key, stream, groups)):
            keyspace.pipeline(commands, allow=("BUSYGROUP",))
            yield Progress(f"groups of {show(key)}")
        if lost := list(lost_state(keyspace, key, stream)):
            yield Finding("stream-state-lost", "warning", show(key), f"it is back without {'; '.join(lost)}")

    def _set_expiry(self, work: KeyRestore) -> None:
        """Give a key its archived TTL, if the restore has created it and TTLs are kept."""
        if work.mark.created and self._keep_ttls and (expires_at := work.entry.parts[0].expires_at):
            self.keyspace.call("PEXPIREAT", work.entry.key, expires_at)

    def _checked_batches(self, key: bytes, items: list[Any]) -> Iterator[Sequence[Any]]:
        """Yield the items in batches that are small enough to write to `key`.

        Raise Failure before an element that would stall the server, or a batch that would not fit below maxmemory.
        """
        for some in self._batches.split(items, size_of, max_bytes=self._budget.for_batch(key)):
            self._budget.require_gentle(key, size_of(some[0]))
            self._require_free_memory(some)
            yield some

    def _lost_field_ttls(self, batch: Batch) -> Iterator[Finding]:
        """Yield a warning if a hash's fields had TTLs, and the server cannot set them."""
        timed = batch.type == "hash" and self._keep_ttls and any(len(item) > 2 for item in batch.items)
        if timed and not self.keyspace.offers("hpexpireat"):
            message = "this server has no TTLs for hash fields, so its fields are back without theirs"
            yield Finding("field-ttls-lost", "warning", show(batch.key), message)

    def _require_free_memory(self, items: Sequence[Any]) -> None:
        """Raise Failure unless these elements fit below maxmemory."""
        if self._headroom.matters:
            self._headroom.require(size_of(items) + _ELEMENT_OVERHEAD * len(items))

    def _progress(self, work: KeyRestore, length: int) -> Progress:
        """Return a Progress event that says how many of the key's missing elements have been added.

        It also carries the change so far, from the key's length before the restore to `length`, and a count of one key.
        The runner records those if the step ends here.
        """
        key, kind = work.entry.key, work.entry.parts[0].type
        so_far = restored(key, kind, work.before, length)
        return Progress(show(key), min(work.added, work.missing), work.missing, UNITS[kind], so_far)


def restored(key: bytes, kind: str, before: int | None, after: int) -> list[Effect]:
    """Return the Change in length of one restored key of type `kind`, and a Tally of one key.

    `before` and `after` are its lengths. `before` is None if the key did not exist.
    """
    return [Change(show(key), before, after, UNITS[kind]), Tally(keys=1)]
