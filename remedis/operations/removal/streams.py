"""Cuts from the old end of a stream."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from remedis.fleet.guarded import in_slices
from remedis.operations.removal.cut import Cut, Look
from remedis.operations.removal.stream_ids import id_after, id_order
from remedis.operations.removal.stream_state import last_batch
from remedis.results import Finding
from remedis.server.connection import as_dict
from remedis.server.wire import Command
from remedis.text import show


@dataclass
class StreamCut(Cut):
    keep: int = 0
    before_ms: int | None = None

    def look(self, most: int) -> Look:
        key = self.key
        self.length, entries = yield [
            ("XLEN", key),
            ("XRANGE", key, self.cursor or b"-", self._end, "COUNT", most),
        ]
        length = self.length
        if not self.keyspace.session.may_write:
            length -= self.removed  # a plan walks on without removing
        entries = entries[: max(0, length - self.keep)]
        if not entries:
            self.cursor = b""
            return (yield from last_batch(self.keyspace, key)) if self.whole else None
        if not self.whole:
            entries = yield from self._not_needed(entries)
            if not entries:
                return None
        cursor = id_after(entries[-1][0])
        # Redis 6.0 has no MINID, and 6.2.6's can take newer entries too. Subcommands came with 7.0.
        if self.keyspace.offers("xgroup|create"):
            writes: list[Command] = [("XTRIM", key, "MINID", cursor)]
        else:
            writes = in_slices(("XDEL", key), [entry[0] for entry in entries])
        # Entries never change, so the first one shows that this is still the same stream.
        same_stream = [(("XRANGE", key, "-", "+", "COUNT", 1), entries[:1])]
        bite = self.bite(length, len(entries), writes, *((same_stream, entries) if self.archiving else ()))
        if bite.batch:
            bite.batch.empties = False  # a stream outlives its entries
        bite.cursor, bite.last = cursor, not self.whole and length - len(entries) == self.keep
        return bite

    def conflict(self) -> None:
        super().conflict()
        self.cursor = b""

    @property
    def _end(self) -> bytes:
        return b"+" if self.before_ms is None else b"%d" % (self.before_ms - 1)

    def _not_needed(self, entries: list[Any]) -> Generator[list[Command], list[Any], list[Any]]:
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
