"""Carrying over a change to a few elements of a big key, without copying the key again."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from remedis.core.text import show
from remedis.framework.context import ApplyContext
from remedis.framework.events import Progress
from remedis.operations.data.copy.journal import CopiedKeys
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.elements import write_element
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after, id_order
from remedis.toolkit.keys.transfer.builder import element_writes, field_ttl_writes
from remedis.toolkit.keys.transfer.reader import NAMED_ELEMENTS, LiveKey
from remedis.toolkit.keys.transfer.sink import AdaptedKey, KeyspaceSink
from remedis.toolkit.keys.transfer.streams import group_changes, lost_state, stream_writes
from remedis.toolkit.keys.transfer.whole_key import GROUPS_IN_FLUX, Digest, digest_of_groups, is_among, with_metadata


class Patch:
    """Brings one key of the target up to date in place. The journal's digest follows each batch."""

    def __init__(self, source: LiveKey, held: LiveKey, sink: KeyspaceSink, claims: CopiedKeys, digest: int) -> None:
        """Prepare to update `held`, the target's key, from `source`. `digest` is the journal's digest of `held`."""
        self._source = source
        self._held = held
        self._sink = sink
        self._keyspace = ApplyContext(sink.context).keyspace
        self._claims = claims
        self._key = source.key
        self._expires_at, self._groups = claims.metadata(self._key)
        self._contents = with_metadata(digest, -self._expires_at, -self._groups)
        self._adapted = AdaptedKey(source, sink)

    def run(self, names: Sequence[bytes]) -> Generator[Progress, None, bool]:
        """Update the target's key in place: the named elements or a stream's entries and groups, and then its TTL.

        Return False if that cannot be done, and the key must be copied whole.
        It waits until the replicas have the writes.
        """
        if not is_among(self._held.expires_at, [self._expires_at]):  # someone else has set it
            return False
        if self._source.type == "stream":
            if not (yield from self._stream()):
                return False
        elif names and self._source.type not in NAMED_ELEMENTS:
            return False
        elif names:
            yield from self._elements(names)
        expires_at = self._adapted.expires_at
        if expires_at != self._held.expires_at:
            self._intend(self._contents, expires_at, self._groups)
            self._keyspace.call(*(("PEXPIREAT", self._key, expires_at) if expires_at else ("PERSIST", self._key)))
        self._keyspace.await_replicas()
        return True

    def _elements(self, names: Sequence[bytes]) -> Iterator[Progress]:
        """Write the named elements to the target, then remove those of them that the source no longer has."""
        kind = self._source.type
        departed = set(names)
        for items in map(self._adapted.adapted, self._source.named(names)):
            for some in self._sink.builder.split(self._key, kind, items):
                present = list(some) if kind == "set" else [item[0] for item in some]
                departed.difference_update(present)
                writes = element_writes(self._key, kind, some)
                if kind == "hash":
                    writes += field_ttl_writes(self._key, some)
                yield self._write(writes, self._held_items(present), some)
        # Last, so that the key is never empty for a moment, which would cost it its TTL.
        for gone in self._sink.builder.split(self._key, kind, sorted(departed)):
            writes = [write_element(NAMED_ELEMENTS[kind], self._key, name, None) for name in gone]
            yield self._write(writes, self._held_items(gone), [])

    def _held_items(self, names: Sequence[bytes]) -> list[Any]:
        """Return the target's elements that have these names."""
        return [item for items in self._held.named(names) for item in items]

    def _stream(self) -> Generator[Progress, None, bool]:
        """Update a stream's entries and groups in place. Return False if it must be copied whole instead.

        New entries are appended, and those that the source has trimmed are removed. It cannot be done in place if
        someone else has changed the target's groups or added entries, or if pending entries would be lost.
        """
        key = self._key
        keyspace = self._keyspace
        builder = self._sink.builder
        ours, theirs = self._source.stream_state() or {}, self._held.stream_state() or {}
        self._sink.guard()
        if self._groups not in (digest_of_groups(theirs), GROUPS_IN_FLUX):
            return False
        if id_order(theirs["last_id"]) > id_order(ours["last_id"]) or theirs["last_id"] == MAX_ID:
            return False
        for entries in self._source.entries(id_after(theirs["last_id"])):
            for some in builder.split(key, "stream", entries):
                yield self._write(element_writes(key, "stream", some), [], some)
        writes = [*stream_writes(keyspace, key, ours, []), *group_changes(keyspace, key, ours, theirs)]
        self._intend(self._contents, self._expires_at, GROUPS_IN_FLUX)
        for commands in builder.split(key, "groups", writes):
            keyspace.pipeline(commands, allow=("BUSYGROUP",))
            yield Progress(f"groups of {show(key)}")
        self._intend(self._contents, self._expires_at, digest_of_groups(self._held.stream_state()))
        if any("pending" in words for words in lost_state(keyspace, key, ours)):
            return False
        yield from self._trim()
        return True

    def _trim(self) -> Iterator[Progress]:
        """Remove the entries of the target's stream that are older than the source's oldest, and yield progress."""
        key, reader = self._key, self._source.reader
        oldest = run_reads(reader.keyspace, reader.values.next_entries(key, b"-", b"+", 1, ids_only=True))
        first = oldest[0][0] if oldest else MAX_ID
        length = self._held.length()
        for entries in self._sink.reader.values.stream_pages(key, b"-", first):
            if gone := [entry for entry in entries if entry[0] != first]:
                length -= len(gone)
                yield self._write([("XTRIM", key, "MAXLEN", length)], gone, [])

    def _write(self, writes: Sequence[Command], old: Sequence[Any], new: Sequence[Any]) -> Progress:
        """Record the key's next digest in the journal, send `writes` to the target, and return the progress.

        `old` are the elements that the writes overwrite or remove, and `new` those that they put in.
        Before any element is lost, the sink's guard raises if the source has been flushed since the patch began.
        """
        if old:
            self._sink.guard()
        contents = Digest(self._source.type, self._contents).remove(old).add(new).value
        self._intend(contents, self._expires_at, self._groups)
        self._keyspace.pipeline(writes)
        return Progress(show(self._key))

    def _intend(self, contents: int, expires_at: int, groups: int) -> None:
        """Record in the journal what the key is about to hold, along with what it holds now.

        `contents` is the digest of its elements, and `groups` that of its consumer groups.
        """
        before = with_metadata(self._contents, self._expires_at, self._groups)
        self._claims.intend([self._key], [with_metadata(contents, expires_at, groups)], [before], [expires_at], groups)
        self._contents = contents
        self._expires_at = expires_at
        self._groups = groups
