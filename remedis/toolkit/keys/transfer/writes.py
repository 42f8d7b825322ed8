"""The steps that a sink plans. Each can be run again after a lost reply."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from remedis.core.errors import CommandError
from remedis.core.key_page import KeyPage
from remedis.core.results import Finding, Severity
from remedis.core.text import show
from remedis.framework.context import ApplyContext
from remedis.framework.events import Changes, Effect, Event, Progress, Tally
from remedis.keyspace.keyspace import Keyspace
from remedis.keyspace.transaction import Transaction
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.transfer.builder import Draft, NotLoadable
from remedis.toolkit.keys.transfer.differences import differing
from remedis.toolkit.keys.transfer.reader import LiveKey
from remedis.toolkit.keys.transfer.whole_key import PagedKey, WholeKey, digests_of, with_metadata

if TYPE_CHECKING:
    from remedis.toolkit.keys.transfer.sink import Claims, KeyspaceSink

_TRIES = 4
_IN_PLACES = ("list", "string")  # whose places shift, so that no single change can be carried over
_KEY_OVERHEAD = 100  # bytes of memory beside a key's own
_DRAFT_TURN = "drafts"  # two runs would build a key under the same name


def is_key_change(refusal: CommandError) -> bool:
    """Return whether an error only says that a key has gone, or changed its type, while it was read."""
    return "WRONGTYPE" in refusal.reply or "no such key" in refusal.reply or refusal.code == "NOGROUP"


def effects_of(keys: Sequence[bytes], *, existed: bool, exists: bool, foreign: bool) -> list[Effect]:
    """Return the changes and counts for keys that are created, replaced or removed.

    `existed` and `exists` say whether the keys are there before and after the write.
    `foreign` says that remedis had not written their old values, so they count as replaced.
    """
    if not keys:
        return []
    if not exists:
        return [Changes(keys, "key", None), Tally(removed_keys=len(keys))]
    counts = Tally(keys=len(keys), replaced_keys=len(keys)) if foreign else Tally(keys=len(keys))
    return [Changes(keys, "key" if existed else None, "new contents" if existed else "key"), counts]


class Write(ABC):
    """A write to a sink's keyspace."""

    def __init__(self, sink: "KeyspaceSink", keys: list[bytes], claims: "Claims") -> None:
        """Prepare a write of these keys to `sink`. `claims` says which contents there are remedis's own."""
        self.sink = sink
        self.keys = keys
        self.progress = Progress("writing")  # of the whole task
        self.overwrites = False  # whether it is planned in place of contents that may be someone else's
        self._claims = claims

    @abstractmethod
    def effects(self) -> list[Effect]:
        """Return the changes and the counts of keys that this write is to make, without writing."""

    @abstractmethod
    def run(self) -> Iterator[Event]:
        """Write to the target. Yield the changes, counts and progress, and a finding for each key not written."""

    def _keyspace(self) -> Keyspace:
        """Return the target's keyspace, for writing."""
        return ApplyContext(self.sink.context).keyspace

    def _left(self, key: bytes, code: str, cause: str) -> Finding:
        """Return the critical finding that a key was not written, and why."""
        return Finding(code, "critical", show(key), f"not {self.sink.options.done}: {cause}")


class PageWrite(Write):
    """Creates, replaces or removes small keys, each only if it still holds what the plan saw."""

    def __init__(
        self, sink: "KeyspaceSink", old: KeyPage | None, new: KeyPage | None, claims: "Claims", *, saves: bool = False
    ) -> None:
        """Plan to turn `old` into `new`; None means absent. `saves` means `old` is not ours, and may be archived."""
        super().__init__(sink, (new or old or KeyPage("")).keys, claims)
        self._old = old
        self._new = new
        self.overwrites = saves
        self._tries = 1
        self._number: int | None = None  # of the old keys' page in the archive
        self._position = 0
        self._unanswered = range(0)
        self._refused: list[int] = []
        self._again: deque[Any] | None = None  # the plan for those keys; its writes can lose their replies too

    def effects(self) -> list[Effect]:
        """Return a change that lists all the page's keys as created, replaced or removed, and a tally of those keys."""
        return self._effects(self.keys)

    def run(self) -> Iterator[Event]:
        """Write the keys in batches, wait for the replicas, and plan again for those that changed meanwhile.

        Yield the changes and the progress. Raise Failure if the target lacks the memory for a batch.
        Keys that it overwrites are archived first, if there is an archive.
        When it is run again after a lost reply, it finds out which keys were written, and goes on from there.
        """
        sink = self.sink
        keyspace = self._keyspace()
        old = self._old
        new = self._new
        if self._unanswered:
            self._tries -= 1  # a lost reply is no sign of a busy key
            yield from self._note(self._unanswered, (yield from self._not_written(self._unanswered)))
        self._write_ahead()
        for batch in sink.swapper.batches(old, new, self._position):
            some = new and new.pick(batch)
            if some and sink.headroom.matters:
                sink.headroom.require(sum(some.costs()) * 5 // 4 + _KEY_OVERHEAD * len(some))
            self._unanswered = batch
            refused = sink.swapper.swap(keyspace, old and old.pick(batch), some)
            yield from self._note(batch, [batch[index] for index in refused])
            yield self.progress
        keyspace.await_replicas()
        if self._number is not None and sink.archiver:
            sink.archiver.confirm_page(self._number, self._refused)
        if self._refused:
            yield from self._look_again()

    def _write_ahead(self) -> None:
        """Before the write, archive the keys that are overwritten. With --follow, record the new digests as ours."""
        old = self._old
        new = self._new
        archiver = self.sink.archiver
        if old and new and self.overwrites and archiver and self._number is None:
            self._number = archiver.save_page(old, replaced_by=digests_of(new))
        if new and self._claims.follows and not self._position:
            ours = digests_of(old) if old and not self.overwrites else [None] * len(new)
            self._claims.intend(new.keys, digests_of(new), ours, new.expiries)

    def _note(self, batch: range, refused: list[int]) -> Iterator[Effect]:
        """Mark the keys at the indexes in `batch` as answered, and yield the change and count for those written.

        `refused` holds the indexes of the keys that were not written. They are kept for another try.
        """
        self._position, self._unanswered = batch.stop, range(0)
        self._refused += refused
        keys = self.keys[batch.start : batch.stop]
        if refused:
            keys = [self.keys[index] for index in sorted(set(batch).difference(refused))]
        yield from self._effects(keys)

    def _not_written(self, batch: range) -> Generator[Progress, None, list[int]]:
        """Return the indexes of the keys that a batch with a lost reply has not written. They are planned again.

        It finds that out by reading the keys on the target, and comparing them with the new contents.
        """
        places = {self.keys[index]: index for index in batch}
        if not self._new:
            return sorted(map(places.__getitem__, self.sink.reader.existing(list(places))))
        for held in self.sink.reader.read(list(places)):
            if isinstance(held, KeyPage):
                others = set(differing(self._new.pick(map(places.__getitem__, held.keys)), held, self.sink.ttl_check))
                for key in (key for index, key in enumerate(held.keys) if index not in others):
                    del places[key]
            elif (yield from self.sink.is_same(PagedKey(self._new, places[held.key]), held)):
                del places[held.key]
        return list(places.values())

    def _look_again(self) -> Iterator[Event]:
        """Plan and write the refused keys again. After too many tries, yield a finding for each instead."""
        sink = self.sink
        keys = [self.keys[index] for index in self._refused]
        if self._tries >= _TRIES:
            yield from (self._left(key, "too-busy", "it keeps changing in the target") for key in keys)
            return
        if self._again is None:
            page = self._new and self._new.pick(self._refused)
            self._again = deque(sink.plan_page(page, self._claims) if page else sink.plan_removal(keys, self._claims))
            for event in self._again:
                if isinstance(event, PageWrite):
                    event._tries = self._tries + 1
        while self._again:
            yield from sink.carry_out(iter([self._again[0]]))
            self._again.popleft()

    def _effects(self, keys: Sequence[bytes]) -> list[Effect]:
        """Return a change that lists these keys as created, replaced or removed, and a tally of how many they are."""
        return effects_of(keys, existed=bool(self._old), exists=bool(self._new), foreign=self.overwrites)


class KeyWrite(Write):
    """Builds one key beside its place, and renames it in one step. Without a source, it removes the key."""

    def __init__(
        self, sink: "KeyspaceSink", key: bytes, source: WholeKey | None, claims: "Claims", *, exists: bool
    ) -> None:
        """Plan to write `source` to the key. `exists` says that the target has a key of that name already."""
        super().__init__(sink, [key], claims)
        self._key = key
        self._source = source
        self._existed = self._is_foreign = exists
        self.overwrites = exists and bool(source)
        self._unanswered = False

    def effects(self) -> list[Effect]:
        """Return a change that shows the key as created, replaced or removed, and a tally of one such key."""
        return effects_of(self.keys, existed=self._existed, exists=bool(self._source), foreign=self._is_foreign)

    def run(self) -> Iterator[Event]:
        """Write or remove the key, yield its change and count, and wait for the replicas.

        After a lost reply it first looks whether that is done already.
        If it cannot be done, it yields a critical finding.
        """
        sink, source = self.sink, self._source
        try:
            if self._unanswered and (yield from self._has_arrived()):
                yield from self.effects()
            elif source:
                with sink.context.turn(_DRAFT_TURN, [sink.keyspace.primary_of(self._key)]):
                    yield from self._build_and_publish(source)
            else:
                yield from self._publish(None)
        except ElementTooLarge as error:
            yield self._left(self._key, error.code, error.cause)
        except NotLoadable as error:
            yield self._left(self._key, "cannot-load", str(error))
        self._keyspace().await_replicas()

    def _has_arrived(self) -> Generator[Progress, None, bool]:
        """Return whether the target holds what this write was to leave there: the source's key, or none."""
        held = self.sink.reader.whole_key(self._key)
        return (yield from self.sink.is_same(self._source, held)) if self._source else not held

    def _build_and_publish(self, source: WholeKey) -> Iterator[Event]:
        """Build a draft and put it in the key's place. Try a few times if the source changes while it is read.

        Yield a finding if the key is not copied, and a warning for what the copy may lack.
        What is left of the draft is removed in any case.
        """
        builder = self.sink.builder
        for _ in range(_TRIES):
            draft = builder.draft_of(source)
            try:
                has_changed = source.watch()
                try:
                    yield from builder.build(draft, source)
                except CommandError as refusal:
                    if not is_key_change(refusal):
                        raise
                    has_changed()
                    yield from self._changed_meanwhile("critical", "not copied: it was replaced or deleted meanwhile")
                    return
                changed = has_changed()
                if changed and not (yield from self._is_usable_after_change(source, draft)):
                    continue
                self.sink.guard()
                if draft.exists and (yield from self._publish(draft)):
                    yield from self._losses(source, draft, changed=changed)
                return
            finally:
                builder.discard(draft)
        cause = "it is written all the time, and cannot be read in one piece; pause its writers, and run again"
        if source.type not in _IN_PLACES:
            cause += ", or use --follow"
        yield self._left(self._key, "too-busy", cause)

    def _is_usable_after_change(self, source: WholeKey, draft: Draft) -> Generator[Progress, None, bool]:
        """Return whether a draft may take the key's place although its source was written while it was read.

        WATCH does not tell a new element from a new value, so the draft may mix two. A list or string is never usable.
        Others are usable if DUMP read them, or with --follow unless the key is gone, which cuts the read short.
        So is a stream whose second read gives the same entries.
        """
        if source.type in _IN_PLACES:
            return False
        if source.is_opaque:  # one command has read it all
            return True
        if self._claims.follows:  # the change comes next
            return not source.is_gone()
        try:
            return source.begins_as_watched() and draft.digest.value == (
                yield from self.sink.digest_of_contents(source)
            )
        except CommandError as refusal:
            if not is_key_change(refusal):
                raise
            return False

    def _publish(self, draft: Draft | None) -> Generator[Event, None, bool]:
        """Rename the draft to the key, or unlink the key if there is no draft. Return whether that was done.

        It archives what it replaces, and tries again if the key changes. A conflict or other obstacle yields a finding.
        It yields the change and its count. A draft that has expired, or a key that keeps changing, gets a finding too.
        """
        sink = self.sink
        key = self._key
        keyspace = self._keyspace()
        for _ in range(_TRIES):
            transaction = Transaction(keyspace.writable(keyspace.primary_of(key)))
            transaction.watch([key, draft.name] if draft else [key])
            if draft and not draft.is_whole(keyspace):
                transaction.abandon()
                yield self._left(key, "draft-lost", f"{show(draft.name)} expired or was changed meanwhile; run again")
                return False
            held = sink.reader.whole_key(key)
            if not (held or draft):
                transaction.abandon()
                return False
            ours = (yield from sink.own_digest(held, self._claims)) if held else None
            self._existed, self._is_foreign = bool(held), bool(held) and ours is None
            if obstacles := self._obstacles(held, draft):
                transaction.abandon()
                yield from obstacles
                return False
            saved = (yield from self._write_ahead(draft, held, ours)) if draft else []
            self._unanswered = True
            is_done = transaction.commit(self._writes(keyspace, draft)) is not None
            self._unanswered = False
            if is_done:
                yield from self.effects()
                return True
            if sink.archiver:
                sink.archiver.withdraw(saved)
        yield self._left(key, "too-busy", "it keeps changing in the target")
        return False

    def _write_ahead(
        self, draft: Draft, held: LiveKey | None, ours: int | None
    ) -> Generator[Progress, None, list[int]]:
        """Archive a key that is not ours before it is replaced, and record the new digest in the claims.

        `held` is the target's key, and `ours` is its digest if remedis wrote it.
        Return the numbers of the archive's batches.
        """
        expires_at = self._source.expires_at if self._source else 0
        digest = with_metadata(draft.digest.value, expires_at, draft.groups)
        saved: list[int] = []
        if held and self._is_foreign and self.sink.archiver:
            saved = yield from self.sink.archiver.save_replaced(held, digest)
        self._claims.intend(self.keys, [digest], [ours], [expires_at], draft.groups)
        return saved

    def _obstacles(self, held: LiveKey | None, draft: Draft | None) -> list[Event]:
        """Return the findings that forbid the write: a conflict, a value that cannot be archived, or a stall."""
        options = self.sink.options
        if self._is_foreign and not (draft and self.sink.replaceable(self.keys)):
            return list(self.sink.conflicts(self.keys, is_removal=not draft))
        if held and self._is_foreign and options.archive and held.is_opaque:
            return [self._left(self._key, "cannot-archive", f"the {held.type} in its place cannot be archived")]
        try:
            return [*self.sink.stalls(held)] if held else []
        except CommandError as refusal:
            if not is_key_change(refusal):
                raise
            return []  # the WATCH has seen that change

    def _writes(self, keyspace: Keyspace, draft: Draft | None) -> list[Command]:
        """Return the commands that put the draft in the key's place with its TTL, or that only unlink the key."""
        key = self._key
        if not (draft and self._source):
            return [keyspace.unlink(key)]
        expires_at = self._source.expires_at
        ttl: Command = ("PEXPIREAT", key, expires_at) if expires_at else ("PERSIST", key)
        # RENAME alone would free the old value on the command thread.
        return [keyspace.unlink(key), ("RENAME", draft.name, key), ttl]

    def _losses(self, source: WholeKey, draft: Draft, *, changed: bool) -> Iterator[Finding]:
        """Yield a warning for each thing that the copy may lack: field TTLs, stream state, or recent writes.

        `changed` says that the source's key was written while it was read. With --follow, that gets no warning.
        """
        subject = show(self._key)
        if source.lost_field_ttls:
            message = "this server has no TTLs for hash fields, so its fields are without theirs"
            yield Finding("field-ttls-lost", "warning", subject, message)
        if draft.lost:
            yield Finding("stream-state-lost", "warning", subject, f"it is without {'; '.join(draft.lost)}")
        if changed:
            message = "it was written while it was read, and may lack those changes; --follow keeps up with them"
            yield from self._changed_meanwhile("warning", message)

    def _changed_meanwhile(self, severity: Severity, message: str) -> Iterator[Finding]:
        """Yield a finding that the source's key changed while it was read. With --follow, yield nothing."""
        if not self._claims.follows:
            yield Finding("changed-meanwhile", severity, show(self._key), message)
