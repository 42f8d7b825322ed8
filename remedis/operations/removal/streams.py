"""Cuts from the old end of a stream."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from remedis.archive.format import Batch
from remedis.fleet.guarded import Guarded, in_slices
from remedis.operations.removal.cut import Bite, Cut, Look
from remedis.results import Finding
from remedis.server.connection import as_dict
from remedis.server.wire import Command
from remedis.text import show

_PENDING_PAGE = 500


def id_order(entry_id: bytes) -> tuple[int, int]:
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds), int(sequence)


def id_after(entry_id: bytes) -> bytes:
    """Redis 6.0 has no exclusive ranges."""
    milliseconds, sequence = id_order(entry_id)
    return b"%d-%d" % ((milliseconds, sequence + 1) if sequence < 2**64 - 1 else (milliseconds + 1, 0))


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
            return (yield from self._close()) if self.whole else None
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

    def _close(self) -> Look:
        """The last bite of a stream that is archived whole: its IDs and its groups."""
        key = self.key
        (exists,) = yield [("EXISTS", key)]
        if not exists:
            return None
        read_groups: Command = ("XINFO", "GROUPS", key)
        info, listed = yield [("XINFO", "STREAM", key), read_groups]
        groups = []
        for group in map(as_dict, listed):
            (consumers,) = yield [("XINFO", "CONSUMERS", key, group["name"])]
            pending: list[Any] = []
            while True:
                start = id_after(pending[-1][0]) if pending else b"-"
                (page,) = yield [("XPENDING", key, group["name"], start, "+", _PENDING_PAGE)]
                now = self.keyspace.primary_of(key).now_ms()
                pending += [[entry, consumer, now - idle, deliveries] for entry, consumer, idle, deliveries in page]
                if len(page) < _PENDING_PAGE:
                    break
            groups.append(
                {
                    "name": group["name"],
                    "last_delivered_id": group["last-delivered-id"],
                    "entries_read": group.get("entries-read"),
                    "consumers": [as_dict(consumer)["name"] for consumer in consumers],
                    "pending": pending,
                }
            )
        about = as_dict(info)
        stream = {
            "last_id": about["last-generated-id"],
            "entries_added": about.get("entries-added"),
            "groups": groups,
        }
        self.cursor = b""
        unit = Guarded(key, [(("XLEN", key), 0), (read_groups, listed)], [self.keyspace.unlink(key)])
        return Bite(unit, 0, 0, Batch(key, "stream", 0, [], stream=stream, empties=True), last=True)
