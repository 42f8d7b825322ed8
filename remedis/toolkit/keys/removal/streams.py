"""Removals from the old end of a stream."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from remedis.core.results import Finding
from remedis.core.text import show
from remedis.keyspace.conditional import in_slices
from remedis.keyspace.conditional_script import AtLeast
from remedis.server.info import as_dict
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, NextBatch, RemovalBatch, while_time_allows
from remedis.toolkit.keys.removal.stream_state import last_batch
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after, id_order

_NODE = 100  # entries, by default


class Needed(NamedTuple):
    """The first entry that a consumer group still needs."""

    first: tuple[int, int]
    group: bytes
    lacking: Literal["read", "acknowledged"]


@dataclass
class StreamRemoval(KeyRemoval):
    """Drops a stream's oldest entries, but none that a consumer group still needs, unless the whole key is to go."""

    keep: int = 0
    before_ms: int | None = None
    _by_nodes: bool = True
    _removed_before_nodes: int = -1  # `removed` before the last try at dropping whole nodes

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Return a batch that removes up to `most` of the oldest entries that may go, or None if there is none.

        If the whole key is to go, the last batch unlinks the emptied stream.
        Otherwise it keeps `keep` entries, and those from `before_ms` on. It warns if a group holds the next one back.
        Entries are read only for an archive, or where XTRIM cannot find the limit by itself. It updates `length`.
        """
        (length,) = yield [self.read_length]
        self.length = length
        if self.dry_run:
            length -= self.removed  # a plan walks on without removing
        count = min(most, length - self.keep)
        needed = (yield from self._first_needed()) if count > 0 and not self.whole else None
        if count > 0 and not self.archiving and (batch := self._unread(reader, length, count, needed)):
            return batch
        entries: list[Any] = []
        if count > 0:
            start = self.cursor or b"-"
            ids_only = not self.archiving
            entries = yield from reader.next_entries(self.key, start, self._end, count, self.small, ids_only)
        if not entries:
            self.cursor = b""
            if not self.whole:
                return None
            return (yield from last_batch(self.keyspace, self.key, allow_stall=reader.budget.allow_stall))
        if needed and not (entries := self._before(needed, entries)):
            return None
        batch = self._up_to(length, entries)
        at_the_end = entries[-1][0] == MAX_ID
        batch.cursor = b"" if at_the_end else id_after(entries[-1][0])
        batch.last = not self.whole and (at_the_end or length - len(entries) == self.keep)
        return batch

    def _unread(self, reader: ValueReader, length: int, count: int, needed: Needed | None) -> RemovalBatch | None:
        """Return a batch that trims up to `count` entries by XTRIM without reading them, or None if they must be read.

        `length` is the stream's length. `needed` is the oldest entry that a consumer group still needs, if any.
        With such an entry or with `before_ms`, only whole nodes go. After a try that removes nothing, it gives None.
        """
        key = self.key
        if needed is None and self.before_ms is None:
            count = length - self.keep if self.dry_run else count
            batch = self.shrink(reader, length, count, lambda stop: ("XTRIM", key, "MAXLEN", stop))
            batch.last = length - batch.count == self.keep
            return batch
        # A try that found no whole node to drop leaves the rest to batches that read.
        self._by_nodes &= self.removed > self._removed_before_nodes
        possible = self._by_nodes and not self.dry_run and self._has_minid
        if not (possible and min(count, self.chunk) >= _NODE and self.keyspace.allows_scripts()):
            return None
        self._removed_before_nodes = self.removed
        bounds = [needed.first] if needed else []
        bounds += [(self.before_ms, 0)] if self.before_ms else []
        bound = b"%d-%d" % min(*bounds, id_order(MAX_ID))
        limits = [min(self.chunk, count - done) for done in range(0, count, self.chunk)]
        writes = while_time_allows([("XTRIM", key, "MINID", "~", bound, "LIMIT", limit) for limit in limits])
        return self.batch(length, count, writes, [(self.read_length, AtLeast(self.keep + count))])

    @property
    def _has_minid(self) -> bool:
        """Whether the server has an XTRIM MINID that is safe to use, as it is from Redis 7.0 on."""
        # Redis 6.0 has no MINID, and 6.2.6's can take newer entries too. Subcommands came with 7.0.
        return self.keyspace.offers("xgroup|create")

    def _up_to(self, length: int, entries: list[Any]) -> RemovalBatch:
        """Return a batch that removes these oldest entries from a stream of `length`, by XTRIM or else by XDEL.

        While archiving, it also saves them, and its guard checks that the stream still begins with the first.
        """
        key = self.key
        newest = entries[-1][0]
        if newest == MAX_ID:  # no entry can follow it, and no MINID
            writes: list[Command] = [("XTRIM", key, "MAXLEN", 0)]
        elif self._has_minid:
            writes = [("XTRIM", key, "MINID", id_after(newest))]
        else:
            writes = in_slices(("XDEL", key), [entry[0] for entry in entries])
        if not self.archiving:
            return self.batch(length, len(entries), writes)
        # Entries never change, so the first one shows that this is still the same stream.
        same_stream = [(("XRANGE", key, "-", "+", "COUNT", 1), entries[:1])]
        batch = self.batch(length, len(entries), writes, same_stream, entries)
        if batch.archived:
            batch.archived.empties = False  # a stream outlives its entries
        batch.size = sum(sum(map(len, fields)) for _, fields in entries)
        return batch

    def conflict(self) -> None:
        """Count a failed guard, halve the next batch, and start again at the oldest entry."""
        super().conflict()
        self.cursor = b""

    @property
    def _end(self) -> bytes:
        """The id of the newest entry that may go, for XRANGE."""
        return b"+" if self.before_ms is None else b"%d" % (self.before_ms - 1)

    def _first_needed(self) -> Reads[Needed | None]:
        """Return the oldest entry that a consumer group still needs, or None for a stream without groups.

        A group needs what it has not read or not acknowledged. The result has the id, the group, and which of the two.
        """
        (listed,) = yield [("XINFO", "GROUPS", self.key)]
        if not (groups := [as_dict(group) for group in listed]):
            return None
        pending = yield [("XPENDING", self.key, group["name"], "-", "+", 1) for group in groups]
        needs = [Needed(id_order(id_after(group["last-delivered-id"])), group["name"], "read") for group in groups]
        for group, oldest in zip(groups, pending, strict=True):
            if oldest:
                needs.append(Needed(id_order(oldest[0][0]), group["name"], "acknowledged"))
        return min(needs)

    def _before(self, needed: Needed, entries: list[Any]) -> list[Any]:
        """Return those of `entries` that are older than `needed`, the first entry that a consumer group still needs.

        If none is older, add a warning to `findings` that the group holds them back.
        """
        free = [entry for entry in entries if id_order(entry[0]) < needed.first]
        if not free:
            message = (
                f"entries from {entries[0][0].decode()} on stay, since group {show(needed.group)} "
                f"has not {needed.lacking} them"
            )
            self.findings.append(Finding("held-by-group", "warning", show(self.key), message))
        return free
