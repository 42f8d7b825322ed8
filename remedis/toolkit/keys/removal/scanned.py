"""Removals that find their elements by HSCAN, SSCAN or ZSCAN."""

from dataclasses import dataclass
from typing import NamedTuple

from remedis.core.globs import compile_glob
from remedis.keyspace.conditional import in_slices
from remedis.keyspace.conditional_script import MAX_ARGUMENTS, AtLeast
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, NextBatch, RemovalBatch

_REMOVE_COMMANDS = {"hash": "HDEL", "set": "SREM", "zset": "ZREM"}
_SAMPLES = 32
_LONGEST_USUAL_PAGE = 1024  # names. A scan gives an intset or a listpack whole, whatever its COUNT


class _Rest(NamedTuple):
    """The names of an overlong page that are left once the batch that was planned at `worked` is done."""

    worked: int
    cursor: bytes
    names: list[bytes]


@dataclass
class ScanRemoval(KeyRemoval):
    """Drops the fields or members that match a pattern."""

    pattern: bytes = b"*"
    _rest: _Rest | None = None

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Scan about `most` more elements, and return a batch that removes those that match. None if the key is empty.

        In a dry run the batch only counts them, and some of their names go into `samples`.
        A page that is far longer than was asked for is kept, and goes over several batches.
        """
        (self.length,) = yield [self.read_length]
        if not self.length:
            return None
        kept = self._rest if self._rest and self._rest.worked < self.worked else None
        cursor, names = (kept.cursor, kept.names) if kept else (yield from self._next_names(reader, most))
        is_overlong = kept or len(names) > max(2 * most, _LONGEST_USUAL_PAGE)
        rest = names[most:] if is_overlong else []
        names = yield from self._chosen(names[:most] if is_overlong else names)
        if not names or self.dry_run:
            self.samples += names[: _SAMPLES - len(self.samples)]
            batch = self.batch(self.length, len(names), [])
        elif self._reads_first:
            batch = yield from self._archived(reader, names)
        else:
            # A hash's values are freed unseen. They come in random order, so their mean size does not jump.
            some = names[: 2 * most] if self.element_weight > 1 else names
            batch = self.batch(self.length, len(some), [(_REMOVE_COMMANDS[self.type], self.key, *some)])
        batch.weight = min(most, self.length)
        self._rest = _Rest(self.worked, cursor, names[batch.count :] + rest) if rest else None
        # What did not fit in this batch, and is not kept, is found again from the same cursor.
        finished = batch.count == len(names) and not rest
        batch.cursor = cursor if finished else self.cursor
        # A key that is being deleted is scanned again, for what was added behind the cursor.
        batch.last = finished and cursor == b"0" and not self.whole
        return batch

    def look_again(self) -> None:
        """Drop the kept rest of an overlong page, so that the page is scanned again."""
        self._rest = None

    @property
    def _reads_first(self) -> bool:
        """Whether the elements are read before they go, as for an archive."""
        return self.archiving

    def _chosen(self, names: list[bytes]) -> Reads[list[bytes]]:
        """Return those of the matching names that are to be removed: by default, all of them."""
        yield from ()
        return names

    def _next_names(self, reader: ValueReader, most: int) -> Reads[tuple[bytes, list[bytes]]]:
        """Return the next cursor, and the names on the scan's next page that match the pattern.

        For a hash with a few big values, HKEYS gives all names at once instead, and the cursor is 0.
        """
        if self.type == "hash" and not self.small and self.element_weight > 1 and not self.cursor:
            names = yield from reader.all_field_names(self.key, self.length)
            if names is not None:
                return b"0", list(filter(compile_glob(self.pattern).fullmatch, names))
        cursor = self.cursor or b"0"
        cursor, names = yield from reader.next_names(self.key, self.type, cursor, self.pattern, most, self.small)
        return cursor, list(dict.fromkeys(names))

    def _archived(self, reader: ValueReader, names: list[bytes]) -> Reads[RemovalBatch]:
        """Read these elements for the archive, and return a batch that removes them if they are unchanged.

        For a hash, the batch may take only the first of `names`: as many as fit the budget of bytes.
        """
        if self.type == "hash":
            return (yield from self._archived_fields(reader, names))
        writes = in_slices((_REMOVE_COMMANDS[self.type], self.key), names)
        if self.type == "set":  # a member has no value that could change
            batch = self.batch(self.length, len(names), writes, [(self.read_length, AtLeast(len(names)))], names)
        else:
            # ZSCAN can round a score that ZSCORE gives exactly.
            reads: list[Command] = [("ZSCORE", self.key, name) for name in names]
            scores = yield reads
            items = [[name, score] for name, score in zip(names, scores, strict=True) if score is not None]
            batch = self.batch(self.length, len(names), writes, list(zip(reads, scores, strict=True)), items)
        batch.size = sum(map(len, names))
        return batch

    def _archived_fields(self, reader: ValueReader, names: list[bytes]) -> Reads[RemovalBatch]:
        """Read as many fields as fit, with their TTLs, and return a batch that removes them if they are unchanged."""
        found = yield from reader.next_values(self.key, names, self.small)
        names = names[: len(found)]
        values = dict(zip(names, found, strict=True))
        expected = (found[start : start + MAX_ARGUMENTS] for start in range(0, len(found), MAX_ARGUMENTS))
        guards = list(zip(in_slices(("HMGET", self.key), names), expected, strict=True))
        items: list[list[object]] = [[name, value] for name, value in values.items() if value is not None]
        if items and self.keyspace.offers("hpexpiretime"):
            replies = yield field_expiries(self.key, [name for name, value in values.items() if value is not None])
            for item, expires_at in zip(items, (at for reply in replies for at in reply), strict=True):
                if expires_at > 0:
                    item.append(expires_at)
        batch = self.batch(self.length, len(names), in_slices(("HDEL", self.key), names), guards, items)
        batch.size = sum(map(len, filter(None, found)))
        return batch


def field_expiries(key: bytes, fields: list[bytes]) -> list[Command]:
    """Return the commands that read when these fields of a hash expire."""
    slices = (fields[start : start + MAX_ARGUMENTS] for start in range(0, len(fields), MAX_ARGUMENTS))
    return [("HPEXPIRETIME", key, "FIELDS", len(names), *names) for names in slices]
