"""Removals from the old end of a stream."""

from dataclasses import dataclass
from typing import Any

from remedis.fleet.guarded import in_slices
from remedis.operations.reading import ValueReader
from remedis.operations.removal.cut import Bite, Cut, Look
from remedis.operations.removal.stream_ids import MAX_ID, id_after, id_order
from remedis.operations.removal.stream_state import last_batch
from remedis.operations.round_trips import Reads
from remedis.results import Finding
from remedis.server.connection import as_dict
from remedis.server.wire import Command
from remedis.text import show


@dataclass
class StreamCut(Cut):
    """Drops a stream's oldest entries, but none that a consumer group still needs, unless the whole key is to go."""

    keep: int = 0
    before_ms: int | None = None

    def look(self, reader: ValueReader, most: int) -> Look:
        (length,) = yield [self.read_length]
        self.length = length
        if not self.keyspace.session.may_write:
            length -= self.removed  # a plan walks on without removing
        entries: list[Any] = []
        if (count := min(most, length - self.keep)) > 0:
            start, ids_only = self.cursor or b"-", not self.archiving
            entries = yield from reader.next_entries(self.key, start, self._end, count, self.small, ids_only)
        if not entries:
            self.cursor = b""
            return (yield from last_batch(self.keyspace, self.key)) if self.whole else None
        if not self.whole and not (entries := (yield from self._not_needed(entries))):
            return None
        bite = self._up_to(length, entries)
        at_the_end = entries[-1][0] == MAX_ID
        bite.cursor = b"" if at_the_end else id_after(entries[-1][0])
        bite.last = not self.whole and (at_the_end or length - len(entries) == self.keep)
        return bite

    def _up_to(self, length: int, entries: list[Any]) -> Bite:
        key, newest = self.key, entries[-1][0]
        # Redis 6.0 has no MINID, and 6.2.6's can take newer entries too. Subcommands came with 7.0.
        if self.keyspace.offers("xgroup|create") and newest != MAX_ID:
            writes: list[Command] = [("XTRIM", key, "MINID", id_after(newest))]
        else:
            writes = in_slices(("XDEL", key), [entry[0] for entry in entries])
        if not self.archiving:
            return self.bite(length, len(entries), writes)
        # Entries never change, so the first one shows that this is still the same stream.
        same_stream = [(("XRANGE", key, "-", "+", "COUNT", 1), entries[:1])]
        bite = self.bite(length, len(entries), writes, same_stream, entries)
        if bite.batch:
            bite.batch.empties = False  # a stream outlives its entries
        bite.size = sum(sum(map(len, fields)) for _, fields in entries)
        return bite

    def conflict(self) -> None:
        super().conflict()
        self.cursor = b""

    @property
    def _end(self) -> bytes:
        return b"+" if self.before_ms is None else b"%d" % (self.before_ms - 1)

    def _not_needed(self, entries: list[Any]) -> Reads[list[Any]]:
        """Those before the first entry that a group has not read, or has not acknowledged."""
        (listed,) = yield [("XINFO", "GROUPS", self.key)]
        if not (groups := [as_dict(group) for group in listed]):
            return entries
        pending = yield [("XPENDING", self.key, group["name"], "-", "+", 1) for group in groups]
        needs = [
            (
                id_order(oldest[0][0] if oldest else id_after(group["last-delivered-id"])),
                group["name"],
                bool(oldest),
            )
            for group, oldest in zip(groups, pending, strict=True)
        ]
        needs += [(id_order(id_after(group["last-delivered-id"])), group["name"], False) for group in groups]
        first, name, unacknowledged = min(needs)
        free = [entry for entry in entries if id_order(entry[0]) < first]
        if not free:
            message = (
                f"entries from {entries[0][0].decode()} on stay, since group {show(name)} "
                f"has not {'acknowledged' if unacknowledged else 'read'} them"
            )
            self.findings.append(Finding("held-by-group", "warning", show(self.key), message))
        return free
