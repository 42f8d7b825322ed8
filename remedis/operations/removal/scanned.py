"""Removals that find their elements by HSCAN, SSCAN or ZSCAN."""

from dataclasses import dataclass

from remedis.fleet.guarded import in_slices
from remedis.fleet.guarded_script import MAX_ARGUMENTS, AtLeast
from remedis.globs import compile_glob
from remedis.operations.reading import ValueReader
from remedis.operations.removal.cut import Bite, Cut, Look
from remedis.operations.round_trips import Reads
from remedis.server.protocol import Command

_REMOVE_COMMANDS = {"hash": "HDEL", "set": "SREM", "zset": "ZREM"}


@dataclass
class ScanCut(Cut):
    """Drops the fields or members that match a pattern."""

    pattern: bytes = b"*"

    def look(self, reader: ValueReader, most: int) -> Look:
        (self.length,) = yield [self.read_length]
        if not self.length:
            return None
        cursor, names = yield from self._next_names(reader, most)
        if not names or not self.keyspace.session.may_write:
            bite = self.bite(self.length, len(names), [])
        elif self.archiving:
            bite = yield from self._archived(reader, names)
        else:
            # A hash's values are freed unseen. They come in random order, so their mean size does not jump.
            some = names[: 2 * most] if self.heft > 1 else names
            bite = self.bite(self.length, len(some), [(_REMOVE_COMMANDS[self.type], self.key, *some)])
        bite.weight = min(most, self.length)
        # What did not fit in this batch is found again from the same cursor.
        finished = bite.count == len(names)
        bite.cursor = cursor if finished else self.cursor
        # A key that is being deleted is scanned again, for what was added behind the cursor.
        bite.last = finished and cursor == b"0" and not self.whole
        return bite

    def _next_names(self, reader: ValueReader, most: int) -> Reads[tuple[bytes, list[bytes]]]:
        if self.type == "hash" and not self.small and self.heft > 1 and not self.cursor:
            names = yield from reader.all_field_names(self.key, self.length)
            if names is not None:
                return b"0", list(filter(compile_glob(self.pattern).fullmatch, names))
        cursor = self.cursor or b"0"
        cursor, names = yield from reader.next_names(self.key, self.type, cursor, self.pattern, most, self.small)
        return cursor, list(dict.fromkeys(names))

    def _archived(self, reader: ValueReader, names: list[bytes]) -> Reads[Bite]:
        if self.type == "hash":
            return (yield from self._archived_fields(reader, names))
        writes = in_slices((_REMOVE_COMMANDS[self.type], self.key), names)
        if self.type == "set":  # a member has no value that could change
            bite = self.bite(self.length, len(names), writes, [(self.read_length, AtLeast(len(names)))], names)
        else:
            # ZSCAN can round a score that ZSCORE gives exactly.
            reads: list[Command] = [("ZSCORE", self.key, name) for name in names]
            scores = yield reads
            items = [[name, score] for name, score in zip(names, scores, strict=True) if score is not None]
            bite = self.bite(self.length, len(names), writes, list(zip(reads, scores, strict=True)), items)
        bite.size = sum(map(len, names))
        return bite

    def _archived_fields(self, reader: ValueReader, names: list[bytes]) -> Reads[Bite]:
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
        bite = self.bite(self.length, len(names), in_slices(("HDEL", self.key), names), guards, items)
        bite.size = sum(map(len, filter(None, found)))
        return bite


def field_expiries(key: bytes, fields: list[bytes]) -> list[Command]:
    slices = (fields[start : start + MAX_ARGUMENTS] for start in range(0, len(fields), MAX_ARGUMENTS))
    return [("HPEXPIRETIME", key, "FIELDS", len(names), *names) for names in slices]
