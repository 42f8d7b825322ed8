"""Builds a key under another name, a batch at a time, so that clients never see half of it."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, groupby
from typing import Any

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.text import show
from remedis.framework.events import Progress
from remedis.keyspace.conditional import in_slices
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.keyspace.names import name_beside
from remedis.keyspace.transaction import Transaction
from remedis.keyspace.ttl import ttl_command
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.keys.headroom import Headroom
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, UNITS
from remedis.toolkit.keys.reading.byte_budget import ByteBudget
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.reading.values import size_of
from remedis.toolkit.keys.removal.freeing import LARGEST_GENTLE_FREE
from remedis.toolkit.keys.removal.stream_state import read_state
from remedis.toolkit.keys.sizing.sizer import FREED_AT_ONCE
from remedis.toolkit.keys.stream_ids import id_order
from remedis.toolkit.keys.transfer.streams import lost_state, stream_writes
from remedis.toolkit.keys.transfer.whole_key import Digest, WholeKey, digest_of_groups

DRAFT_SUFFIX = b":remedis-draft"
DRAFT_TTL_MS = 15 * 60 * 1000  # renewed with each batch, so that a run which is killed leaves nothing for long
_ELEMENT_OVERHEAD = 100  # bytes of memory, at most, beside an element's own
_PLACEHOLDER = [b"", b""]
_LIST_NODE = 8192  # bytes, by default


class NotLoadable(Failure):
    """The target has no way to hold a value, as when it lacks the module."""


@dataclass
class Draft:
    """A key that is being built."""

    name: bytes
    type: str
    digest: Digest
    length: int = 0  # by the server's replies
    size: int = 0  # about how many bytes have been written
    exists: bool = False
    has_field_ttls: bool = False
    groups: int = 0  # their digest, for a stream
    lost: list[str] = field(default_factory=list)  # what a stream is without, in words

    def is_whole(self, keyspace: Keyspace) -> bool:
        """Return whether the draft's key exists with the length that was written, so it has not expired or changed."""
        if not keyspace.call("EXISTS", self.name):
            return False
        if self.type not in LENGTH_COMMANDS:
            return True
        length = int(keyspace.call(LENGTH_COMMANDS[self.type], self.name))
        return length == self.length or (self.has_field_ttls and length < self.length)


def element_writes(key: bytes, kind: str, items: Sequence[Any]) -> list[Command]:
    """Return the commands that write items to a key of this type, such as HSET, RPUSH or, for a string, APPEND."""
    if kind == "hash":
        return in_slices(("HSET", key), [word for item in items for word in item[:2]], 2)
    if kind == "zset":
        return in_slices(("ZADD", key), [word for member, score in items for word in (score, member)], 2)
    if kind == "stream":
        return [("XADD", key, entry_id, *words) for entry_id, words in items]
    if kind == "string":
        return [("APPEND", key, piece) for piece in items]
    return in_slices(("RPUSH" if kind == "list" else "SADD", key), items)


def field_ttl_writes(key: bytes, items: Sequence[Any]) -> list[Command]:
    """Return the commands that give hash fields their TTLs, one for each time of expiry."""
    timed = sorted((item[2], item[0]) for item in items if len(item) > 2)
    alike = ((at, [name for _, name in group]) for at, group in groupby(timed, lambda pair: pair[0]))
    return [("HPEXPIREAT", key, at, "FIELDS", len(names), *names) for at, names in alike]


def is_free_for_draft(keyspace: ReadOnlyKeyspace, name: bytes) -> bool:
    """Return whether no key has this name, or only one with a TTL so short that it counts as an old draft."""
    ttl = int(keyspace.call("PTTL", name))
    return ttl != -1 and ttl <= DRAFT_TTL_MS


class KeyBuilder:
    """Builds drafts in one keyspace."""

    def __init__(self, keyspace: Keyspace, budget: ByteBudget, headroom: Headroom) -> None:
        """Set up to write drafts within `budget` and `headroom`, with a batch size of its own for each type."""
        self._keyspace = keyspace
        self._budget = budget
        self._headroom = headroom
        self._batches = {kind: keyspace.session.batches(limit=1024) for kind in (*LENGTH_COMMANDS, "groups")}

    def draft_of(self, source: WholeKey) -> Draft:
        """Return an empty draft for the key, under a name that is free. Nothing is written yet."""
        in_its_slot = self._keyspace.keeps_slots_apart([source.key, source.key + DRAFT_SUFFIX])
        suffixes = chain([DRAFT_SUFFIX], (b":%d%b" % (number, DRAFT_SUFFIX) for number in count(2)))
        names = (name_beside(source.key, suffix, in_its_slot) for suffix in suffixes)
        name = next(name for name in names if is_free_for_draft(self._keyspace, name))
        return Draft(name, source.type, Digest(source.type))

    def build(self, draft: Draft, source: WholeKey) -> Iterator[Progress]:
        """Write the source's contents to the draft's temporary key, in batches, and yield the progress.

        Whatever has the draft's name is unlinked first. The draft's length and digest follow what is written.
        The key gets a short TTL. A stream gets its groups too, and a module's value is made by RESTORE.
        """
        self._keyspace.call(*self._keyspace.unlink(draft.name))  # of a run that was cut off
        if source.is_opaque:
            self._restore(draft, source)
        elif state := source.stream_state():
            yield from self._build_stream(draft, source, state)
        else:
            for items in source.batches():
                draft.digest.add(items)
                yield from self._write(draft, source, items)

    def discard(self, draft: Draft) -> None:
        """Remove a half-built key. A failure to do so is ignored.

        A big one gets more parts first, since UNLINK frees a key of few parts on the command thread.
        """
        with suppress(Failure):
            is_big = draft.size > LARGEST_GENTLE_FREE and draft.type != "string"
            if is_big and self._keyspace.call("EXISTS", draft.name):
                self._send(draft, _padding(draft))
        with suppress(Failure):  # then its TTL takes it
            self._keyspace.call(*self._keyspace.unlink(draft.name))

    def split(self, key: bytes, kind: str, items: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yield the items in batches that the server has the time and the room for.

        Raise Failure if it lacks the memory for a batch, or if an element is too large.
        """
        most_bytes = self._budget.for_batch(key)
        if kind == "string":
            items = [piece[at : at + most_bytes] for piece in items for at in range(0, len(piece) or 1, most_bytes)]
        for some in self._batches[kind].split(items, size_of, max_bytes=most_bytes):
            self._budget.require_gentle(key, size_of(some[0]))
            self._headroom.require_for(key, size_of(some) + _ELEMENT_OVERHEAD * len(some))
            yield some

    def _write(self, draft: Draft, source: WholeKey, items: Sequence[Any]) -> Iterator[Progress]:
        """Add items and any field TTLs to the draft in batches. After each, wait for the replicas and yield progress.

        Raise Failure if the server lacks the memory for a batch.
        The draft's `length`, `size` and `has_field_ttls` follow what is written.
        """
        kind, name = draft.type, draft.name
        for some in self.split(source.key, kind, items):
            if kind == "string":  # it grows by doubling at first, and may be moved as it does
                self._headroom.require_for(name, min(draft.length, 2**20))
            writes = element_writes(name, kind, some)
            ttls = field_ttl_writes(name, some) if kind == "hash" else []
            replies = self._send(draft, [*writes, *ttls])
            if kind in ("hash", "set", "zset"):
                draft.length += sum(replies[: len(writes)])
            else:
                draft.length += sum(map(len, some)) if kind == "string" else len(some)
            draft.size += size_of(some)
            draft.has_field_ttls |= bool(ttls)
            self._keyspace.await_replicas()
            yield Progress(show(source.key), draft.length, None, UNITS[kind])

    def _send(self, draft: Draft, writes: Sequence[Command]) -> list[Any]:
        """Write to a draft, renew its TTL, and return the replies.

        The first write is a transaction, so that no draft lacks a TTL. It sets `draft.exists`.
        Raise TransientError if someone else writes the draft's key during that transaction.
        """
        keyspace = self._keyspace
        commands = [*writes, ttl_command(keyspace, draft.name, DRAFT_TTL_MS)]
        if draft.exists:
            return keyspace.pipeline(commands)
        transaction = Transaction(keyspace.writable(keyspace.primary_of(draft.name)))
        transaction.watch([draft.name])
        if (replies := transaction.commit(commands)) is None:
            raise TransientError(f"someone else has written {show(draft.name)}")
        draft.exists = True
        return replies

    def _build_stream(self, draft: Draft, source: WholeKey, state: dict[str, Any]) -> Iterator[Progress]:
        """Write a stream's entries to the draft, then the IDs, groups and pending entries in `state`. Yield progress.

        No command makes an entry pending without its message, so a placeholder stands in for each that is gone.
        The placeholders are deleted at the end. What could not be rebuilt is noted in `draft.lost`.
        `draft.groups` gets the digest of the groups as the server has them then.
        """
        keyspace = self._keyspace
        name = draft.name
        placeholders, leading = yield from self._write_entries(draft, source, state)
        groups = stream_writes(keyspace, name, state, state["groups"])
        removals = in_slices(("XDEL", name), placeholders[leading:])
        draft.length -= len(placeholders)
        # Unlike XDEL, XTRIM leaves max-deleted-entry-id alone.
        lengths = reversed(range(draft.length, draft.length + leading, 1024))
        trims: list[Command] = [("XTRIM", name, "MAXLEN", length) for length in lengths]
        for commands in self._batches["groups"].split(list(chain(groups, removals, trims)), _weight):
            self._headroom.require_for(name, size := 4 * _ELEMENT_OVERHEAD * len(commands))
            self._send(draft, commands)
            draft.size += size
            yield Progress(f"groups of {show(source.key)}")
        draft.lost = list(lost_state(keyspace, name, state))
        draft.groups = digest_of_groups(run_reads(keyspace, read_state(keyspace, name, with_consumers=False))[0])

    def _write_entries(
        self, draft: Draft, source: WholeKey, state: dict[str, Any]
    ) -> Generator[Progress, None, tuple[list[bytes], int]]:
        """Write a stream's entries to the draft, with a placeholder for each pending entry whose message is gone.

        Return the ids of the placeholders, and how many of them come before the first entry.
        The real entries are added to the draft's digest, and progress is yielded.
        """
        pending = deque(sorted({entry[0] for group in state["groups"] for entry in group["pending"]}, key=id_order))
        while pending and id_order(pending[-1]) > id_order(state["last_id"]):  # delivered since the stream was read
            pending.pop()
        placeholders: list[bytes] = []
        leading = None
        for entries in filter(None, source.batches()):
            draft.digest.add(entries)
            if leading is None:
                leading = sum(id_order(entry_id) < id_order(entries[0][0]) for entry_id in pending)
            yield from self._write(draft, source, list(_with_placeholders(entries, pending, placeholders)))
        yield from self._write(draft, source, [[entry_id, _PLACEHOLDER] for entry_id in pending])
        placeholders += pending
        return placeholders, len(placeholders) if leading is None else leading

    def _restore(self, draft: Draft, source: WholeKey) -> None:
        """Make the draft from an opaque payload, by RESTORE. Raise NotLoadable if the server refuses it.

        It raises Failure if the payload is too large or memory is short. Afterwards the draft has its digest.
        """
        for (payload,) in source.batches():
            self._budget.require_gentle(source.key, len(payload))
            self._headroom.require_for(draft.name, 4 * len(payload))
            try:
                (reply,) = self._keyspace.pipeline([("RESTORE", draft.name, DRAFT_TTL_MS, payload)], allow=("ERR",))
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                raise NotLoadable(str(refusal)) from None
            if isinstance(reply, ErrorReply):
                raise NotLoadable(f"this server cannot load a value of type {source.type}, and says: {reply}"[:200])
            draft.digest.add([payload])
            draft.exists = True


def _padding(draft: Draft) -> list[Command]:
    """Return commands that add so many elements, nodes or groups to a draft that UNLINK frees it in the background."""
    names = [b"remedis-%d" % number for number in range(FREED_AT_ONCE)]
    if draft.type == "stream":
        return [("XGROUP", "CREATE", draft.name, name, 0) for name in names]
    if draft.type == "list":
        return element_writes(draft.name, "list", [bytes(_LIST_NODE)] * len(names))
    return element_writes(draft.name, draft.type, names if draft.type == "set" else [[name, 0] for name in names])


def _with_placeholders(entries: Iterable[Any], pending: deque[bytes], placeholders: list[bytes]) -> Iterator[Any]:
    """Yield the entries in order, with a placeholder for each id in `pending` that is missing before one of them.

    Ids that are passed are taken out of `pending`. Those that get a placeholder are added to `placeholders`.
    """
    for entry in entries:
        while pending and id_order(pending[0]) <= id_order(entry[0]):
            if (entry_id := pending.popleft()) != entry[0]:
                placeholders.append(entry_id)
                yield [entry_id, _PLACEHOLDER]
        yield entry


def _weight(command: Command) -> int:
    """Return the extra bytes that a command counts as in a batch: many for XDEL and XTRIM, which free entries."""
    return 2**16 if command[0] in ("XDEL", "XTRIM") else 0
