"""A key that an archive holds whole, as a source for a sink."""

from collections.abc import Iterator
from typing import Any

from remedis.archive.reader import ArchivedKey, ArchiveReader
from remedis.operations.data.restore.lists import parts_that_left
from remedis.toolkit.keys.stream_ids import id_order
from remedis.toolkit.keys.transfer.whole_key import WholeKey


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
