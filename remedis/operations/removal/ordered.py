"""Cuts from an end of a list or a sorted set. Each write says where to end up, never how far to step."""

from dataclasses import dataclass

from remedis.archive.format import Side
from remedis.fleet.guarded import AtLeast
from remedis.operations.keys import LENGTH_COMMANDS
from remedis.operations.removal.cut import Cut, Look
from remedis.server.wire import Command

_LOOK_BEYOND = 16
_SMALL_TIE = 1024


def pairs(flat: list[bytes]) -> list[list[bytes]]:
    return [flat[index : index + 2] for index in range(0, len(flat), 2)]


@dataclass
class EndCut(Cut):
    """Drops elements from one end until `keep` are left. A sorted set's head is its lowest scores."""

    side: Side = "head"
    keep: int = 0

    def look(self, most: int) -> Look:
        (length,) = yield [(LENGTH_COMMANDS[self.type], self.key)]
        self.length = length
        if (count := min(most, length - self.keep)) <= 0:
            return None
        if self.archiving:
            return (yield from self._read(length, count))
        # The far end goes first, so that readers never see a gap, and the goal holds at every moment.
        bite = self.bite(length, count, [self._shrink_to(length - count)])
        bite.last = length - count == self.keep
        return bite

    def conflict(self) -> None:
        super().conflict()
        if self.whole:  # the other end may be the quiet one
            self.side = "tail" if self.side == "head" else "head"

    def _shrink_to(self, length: int) -> Command:
        if self.type == "stream":
            return ("XTRIM", self.key, "MAXLEN", length)
        if self.type == "zset":
            return ("ZREMRANGEBYRANK", self.key, *((0, -length - 1) if self.side == "head" else (length, -1)))
        if not length:
            return ("LTRIM", self.key, 1, 0)
        return ("LTRIM", self.key, *((-length, -1) if self.side == "head" else (0, length - 1)))

    def _read(self, length: int, count: int) -> Look:
        """With an archive, exactly the saved elements go, under a guard that they are still there."""
        at_head = self.side == "head"
        span = (0, count - 1) if at_head else (-count, -1)
        enough = ((LENGTH_COMMANDS[self.type], self.key), AtLeast(self.keep + count))
        if self.type == "zset":
            read: Command = ("ZRANGE", self.key, *span, "WITHSCORES")
            (found,) = yield [read]
            write: Command = ("ZREMRANGEBYRANK", self.key, *span)
            items, repeats = pairs(found), False
        else:
            read = ("LRANGE", self.key, *span)
            extra = min(count, _LOOK_BEYOND)
            beyond = (count, count + extra - 1) if at_head else (-count - extra, -count - 1)
            found, further = yield [read, ("LRANGE", self.key, *beyond)]
            write = ("LTRIM", self.key, *((count, -1) if at_head else (0, -count - 1)))
            items, repeats = found, further == (found[:extra] if at_head else found[-extra:])
        if len(items) < count:  # it has shrunk since the look at its length
            return self.bite(len(items), 0, [])
        bite = self.bite(length, count, [write], [enough, (read, found)], items)
        if bite.batch and self.type == "list":
            bite.batch.side, bite.batch.repeats = self.side, repeats
        bite.last = length - count == self.keep and not self.whole
        return bite


@dataclass
class ScoreCut(Cut):
    """Drops the members of a sorted set whose score is below a bound."""

    bound: float = 0.0

    def look(self, most: int) -> Look:
        key = self.key
        count_below: Command = ("ZCOUNT", key, "-inf", f"({self.bound!r}")
        self.length, below = yield [("ZCARD", key), count_below]
        length, count = self.length, min(most, below)
        if not below:
            return None
        if self.archiving:
            (found,) = yield [("ZRANGE", key, 0, count - 1, "WITHSCORES")]
            items = [item for item in pairs(found) if float(item[1]) < self.bound]
            if not (count := len(items)):
                return None
            guard = (("ZRANGE", key, 0, count - 1, "WITHSCORES"), found[: count * 2])
            bite = self.bite(length, count, [("ZREMRANGEBYRANK", key, 0, count - 1)], [guard], items)
        elif count == below:
            bite = self.bite(length, count, [("ZREMRANGEBYSCORE", key, "-inf", count_below[-1])])
        else:
            return (yield from self._by_score(length, count, count_below))
        bite.last = count == below
        return bite

    def _by_score(self, length: int, count: int, count_below: Command) -> Look:
        (edge,) = yield [("ZRANGE", self.key, count - 1, count - 1, "WITHSCORES")]
        if not edge or float(edge[1]) >= self.bound:
            return self.bite(length, 0, [])
        up_to, under = yield [("ZCOUNT", self.key, "-inf", limit) for limit in (edge[1], b"(" + edge[1])]
        if up_to <= max(count, _SMALL_TIE):
            return self.bite(length, up_to, [("ZREMRANGEBYSCORE", self.key, "-inf", edge[1])])
        if under:
            return self.bite(length, under, [("ZREMRANGEBYSCORE", self.key, "-inf", b"(" + edge[1])])
        # More members share this score than fit in a batch. A rank is safe only while enough are below the bound.
        return self.bite(length, count, [("ZREMRANGEBYRANK", self.key, 0, count - 1)], [(count_below, AtLeast(count))])
