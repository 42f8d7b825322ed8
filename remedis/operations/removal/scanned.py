"""Cuts that find their elements by HSCAN, SSCAN or ZSCAN."""

from dataclasses import dataclass
from typing import Any

from remedis.fleet.guarded import MAX_ARGUMENTS, in_slices
from remedis.operations.keys import LENGTH_COMMANDS
from remedis.operations.removal.cut import Cut, Look
from remedis.server.wire import Command

_COMMANDS = {"hash": ("HSCAN", "HDEL"), "set": ("SSCAN", "SREM"), "zset": ("ZSCAN", "ZREM")}


@dataclass
class ScanCut(Cut):
    pattern: bytes = b"*"

    def look(self, most: int) -> Look:
        key, (scan, remove) = self.key, _COMMANDS[self.type]
        # NOVALUES came with TTLs on fields in Redis, and before them in Valkey.
        bare = self.type == "hash" and not self.archiving and self.keyspace.offers("hpexpiretime")
        self.length, (cursor, found) = yield [
            (LENGTH_COMMANDS[self.type], key),
            (scan, key, self.cursor or b"0", "MATCH", self.pattern, "COUNT", most, *["NOVALUES"] * bare),
        ]
        if not (length := self.length):
            return None
        names = list(dict.fromkeys(found if bare or self.type == "set" else found[::2]))
        guards: list[tuple[Command, Any]] = []
        items: list[Any] = []
        if self.archiving and self.type == "set":
            items = names  # a member has no value that could change
        elif self.archiving and self.type == "zset" and names:
            # ZSCAN can round a score that ZSCORE gives exactly.
            reads: list[Command] = [("ZSCORE", key, name) for name in names]
            scores = yield reads
            guards = list(zip(reads, scores, strict=True))
            items = [[name, score] for name, score in zip(names, scores, strict=True) if score is not None]
        elif self.archiving and names:
            values = dict(zip(found[::2], found[1::2], strict=True))
            guards = [(read, [values[name] for name in read[2:]]) for read in in_slices(("HMGET", key), names)]
            items = [list(item) for item in values.items()]
            if self.keyspace.offers("hpexpiretime"):
                replies = yield field_expiries(key, names)
                for item, expires_at in zip(items, (at for reply in replies for at in reply), strict=True):
                    item += [expires_at] * (expires_at > 0)
        bite = self.bite(length, len(names), in_slices((remove, key), names), guards, items)
        bite.weight, bite.cursor = min(most, length), cursor
        # A key that is being archived whole is scanned again, for what was added behind the cursor.
        bite.last = cursor == b"0" and not (self.whole and self.archiving)
        return bite


def field_expiries(key: bytes, fields: list[bytes]) -> list[Command]:
    slices = (fields[start : start + MAX_ARGUMENTS] for start in range(0, len(fields), MAX_ARGUMENTS))
    return [("HPEXPIRETIME", key, "FIELDS", len(names), *names) for names in slices]
