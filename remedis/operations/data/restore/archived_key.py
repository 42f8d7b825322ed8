"""A key that an archive holds whole, as a source for a sink."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from remedis.archive.reader import ArchivedKey, ArchiveReader, end_of_newest_key
from remedis.operations.data.restore.lists import parts_that_left
from remedis.toolkit.keys.stream_ids import id_order
from remedis.toolkit.keys.transfer.whole_key import Digest, WholeKey, digest_of_groups, is_among, with_metadata


class KeyInArchive(WholeKey):
    """A key that was deleted or replaced. Of an element that was saved twice, the newer copy comes later."""

    def __init__(self, reader: ArchiveReader, entry: ArchivedKey) -> None:
        """Take the type and the TTL from the newest batch. Of a list, keep only the batches that really left it."""
        newest = entry.parts[0]
        super().__init__(entry.key, newest.type, newest.expires_at or 0)
        self._reader = reader
        self._parts = parts_that_left(reader, entry.parts) if self.type == "list" else entry.parts

    def batches(self) -> Iterator[list[Any]]:
        """Yield the archived items in the key's order: a list's head before its tail, and each stream entry once."""
        oldest_first = map(self._reader.batch, reversed(self._parts))
        if self.type == "list":
            yield from (batch.items for batch in oldest_first if batch.side == "head")
            yield from (batch.items for batch in map(self._reader.batch, self._parts) if batch.side != "head")
        elif self.type == "stream":
            top = (0, 0)
            for batch in oldest_first:
                if entries := [entry for entry in batch.items if id_order(entry[0]) > top]:
                    top = id_order(entries[-1][0])
                    yield entries
        else:
            yield from (batch.items for batch in oldest_first)

    def stream_state(self) -> dict[str, Any] | None:
        """Return a stream's last id and consumer groups from its newest archived batch, or None if that has none."""
        return self._reader.batch(self._parts[0]).stream

    def digest(self) -> int:
        """Read all its batches, and return the digest of its contents, its TTL and its consumer groups."""
        contents = Digest(self.type)
        for items in self.batches():
            contents.add(items)
        return with_metadata(contents.value, self.expires_at, digest_of_groups(self.stream_state()))


def as_before_the_run(reader: ArchiveReader, entry: ArchivedKey) -> tuple[ArchivedKey, list[int]]:
    """Return a key as it was before the run that overwrote it, and the digests of the contents that the run gave it.

    `entry` has the batches of that run alone, which may have trimmed or overwritten the key before.
    Batches from before someone else's write stay in `older`. A key that was not overwritten is returned as it is.
    """
    if entry.parts[0].replaced_by is None:
        return entry, []
    digests = [entry.parts[0].replaced_by]
    while entry.older:
        end = end_of_newest_key(entry.older)
        earlier, last = entry.older[:end], entry.older[0]
        digest = KeyInArchive(reader, entry).digest()
        if last.replaced_by is None:
            if last.type != entry.parts[0].type or last.type == "stream" or any(part.empties for part in earlier):
                break
            parts = entry.parts + earlier  # they were trimmed from it
        elif is_among(digest, [last.replaced_by, KeyInArchive(reader, replace(entry, parts=earlier)).digest()]):
            parts = earlier  # the run had written these contents itself, or has saved them twice
        elif is_among(last.replaced_by, digests):
            entry = replace(entry, older=entry.older[end:])  # the same write was tried again, on newer contents
            continue
        else:
            break
        digests.append(digest)
        entry = replace(entry, parts=parts, older=entry.older[end:])
    return entry, digests
