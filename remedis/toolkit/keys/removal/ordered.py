"""Removals from an end of a list or a sorted set. Each write says where to end up, or is conditional."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from remedis.archive.format import Side
from remedis.keyspace.conditional import ConditionalWrite
from remedis.keyspace.conditional_script import AtLeast, Between
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.reading.values import ValueReader, range_command, size_of
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, NextBatch, RemovalBatch, while_time_allows

_JUST_NOW = 0.005  # seconds
_LOOK_BEYOND = 16
_MOST_KEPT_AHEAD = 32 * 1024  # bytes
_SMALL_TIE = 1024


class _ReadAhead(NamedTuple):
    """The elements that will be at a key's end once `removed` have gone."""

    removed: int
    side: Side
    known: list[Any]
    more: Callable[[], list[Any]]


@dataclass
class _OrderedRemoval(KeyRemoval):
    """What the removals by position share. A sorted set's head is its lowest scores."""

    side: Side = "head"
    _ahead: _ReadAhead | None = None

    @property
    def reads_values(self) -> bool:
        """True only while archiving, since a removal by position needs no look at the elements."""
        return self.archiving

    def _read_end(self, reader: ValueReader, count: int, skip: int = 0) -> Reads[list[Any]]:
        """Read up to `count` elements at the end that is being removed, after the outermost `skip`.

        It may give fewer if they are big. A sorted set's elements are [member, score].
        """
        first = skip if self.side == "head" else -skip - 1
        return reader.next_range(self.key, self.type, first, count, self.small)

    def _read_with_beyond(self, reader: ValueReader, count: int) -> Reads[tuple[list[Any], list[Any]]]:
        """Read up to `count` items at the end being removed. Return (those, any further items that are known already).

        Over a slow link it also asks early for the next batch, so that this read travels with the coming write.
        Each write's guard makes sure that what was read so early is still there.
        """
        server = self.keyspace.primary_of(self.key)
        ahead = self._ahead
        self._ahead = None
        if not server.link.is_slow or self.small or count < 4 * _LOOK_BEYOND or not self.keyspace.allows_scripts():
            return (yield from self._read_end(reader, count)), []
        known: list[Any] = []
        if ahead and (ahead.removed, ahead.side) == (self.removed, self.side) and not self.conflicts:
            known = ahead.known + ahead.more() if self.side == "head" else ahead.more() + ahead.known
        if len(known) < 2 * _LOOK_BEYOND:
            known = yield from self._read_end(reader, count + _LOOK_BEYOND)
        if len(known) < 2 * _LOOK_BEYOND:  # it has few elements, or big ones
            return known, []
        items = self._outermost(known, min(count, len(known) - _LOOK_BEYOND))
        rest = known[len(items) :] if self.side == "head" else known[: -len(items)]
        if size_of(rest) <= _MOST_KEPT_AHEAD:
            first = len(known) if self.side == "head" else -len(known) - 1
            wanted = count + _LOOK_BEYOND - len(rest)
            more = reader.range_ahead(server, self.key, self.type, first, max(1, wanted))
            self._ahead = _ReadAhead(self.removed + len(items), self.side, rest, more)
        return items, rest

    def _outermost(self, items: list[Any], count: int) -> list[Any]:
        """Return those `count` of the elements that are nearest to the end that is being removed."""
        return items[:count] if self.side == "head" else items[-count:]

    def _archived(self, length: int, items: list[Any], guards: list[tuple[Command, Any]]) -> RemovalBatch:
        """Return a batch that archives these items at the key's end, and removes them if they are still there.

        `length` is the key's length now. The checks on the items are appended to `guards`, the caller's own conditions.
        """
        count = len(items)
        at_head = self.side == "head"
        scored = self.type == "zset"
        first, last = (0, count - 1) if at_head else (-count, -1)
        values = list(chain.from_iterable(items)) if scored else items
        if count > 1 and not self.small:
            # If others have removed elements, the range may hold big ones by now. Its inner end tells, and cheaply.
            inner = last if at_head else first
            expected = items[inner] if scored else [items[inner]]
            guards.append((range_command(self.key, self.type, inner, inner), expected))
        guards.append((range_command(self.key, self.type, first, last), values))
        if scored:
            write: Command = ("ZREMRANGEBYRANK", self.key, first, last)
        else:
            write = ("LTRIM", self.key, count, -1) if at_head else ("LTRIM", self.key, 0, -count - 1)
        batch = self.batch(length, count, [write], guards, items)
        batch.size = sum(map(len, values))
        return batch


@dataclass
class EndRemoval(_OrderedRemoval):
    """Drops elements from one end until `keep` are left."""

    keep: int = 0

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Return a batch that removes up to `most` elements at one end, or None once only `keep` are left.

        A stream that is empty by then gets one more batch, which unlinks it.
        `length` is read again unless it is recent and far above `keep`. Only a batch for an archive reads elements.
        """
        # A reply is half a round trip old when it comes. A batch that archives has guards, which allow for more.
        trips = self.keyspace.primary_of(self.key).link.round_trip * (3 if self.archiving else 0)
        if time.monotonic() - self.length_seen_at > _JUST_NOW + trips or self.length - most <= self.keep:
            (self.length,) = yield [self.read_length]
        length = self.length
        if (count := min(most, length - self.keep)) <= 0:
            return (yield from self._unlink_empty_stream()) if self.type == "stream" else None
        if self.archiving:
            return (yield from self._read(reader, length, count))
        # The far end goes first, so that readers never see a gap, and the goal holds at every moment.
        batch = self.shrink(reader, length, count, self._shrink_to)
        batch.last = length - batch.count == self.keep and self.type != "stream"
        return batch

    def batches_after(self, batch: RemovalBatch, reader: ValueReader, most: int) -> list[RemovalBatch]:
        """Return up to `most` batches of the same size, to send before the reply to `batch`. Each guards the length.

        The key's last batch is never among them. While archiving there are none.
        """
        if self.archiving or not batch.count:
            return []
        following: list[RemovalBatch] = []
        length = batch.length - batch.count
        # The last one waits for its turn, so that the key's end is seen as always.
        while len(following) < most and length - batch.count > self.keep:
            ahead = self.shrink(reader, length, batch.count, self._shrink_to)
            # If an earlier batch ran out of time, this one would have its rest to free as well.
            ahead.write = replace(
                ahead.write, guards=[(self.read_length, Between(length - self.chunk, length + self.chunk // 2))]
            )
            following.append(ahead)
            length -= batch.count
        return following

    def conflict(self) -> None:
        """Note a failed guard, and halve the next batch. If the whole key is to go, switch to its other end."""
        super().conflict()
        if self.whole:  # the other end may be the quiet one
            self.side = "tail" if self.side == "head" else "head"

    def _shrink_to(self, length: int) -> Command:
        """Return the LTRIM, ZREMRANGEBYRANK or XTRIM that drops elements at `side` until `length` are left."""
        if self.type == "stream":
            return ("XTRIM", self.key, "MAXLEN", length)
        if self.type == "zset":
            return ("ZREMRANGEBYRANK", self.key, *((0, -length - 1) if self.side == "head" else (length, -1)))
        if not length:
            return ("LTRIM", self.key, 1, 0)
        return ("LTRIM", self.key, *((-length, -1) if self.side == "head" else (0, length - 1)))

    def _unlink_empty_stream(self) -> NextBatch:
        """Return the batch that unlinks a stream if it still has no entries, or None if the key is gone.

        Other types vanish with their last element.
        """
        (exists,) = yield [("EXISTS", self.key)]
        if not exists:
            return None
        return RemovalBatch(
            ConditionalWrite(self.key, [(self.read_length, 0)], [self.keyspace.unlink(self.key)]), 0, 0, last=True
        )

    def _read(self, reader: ValueReader, length: int, count: int) -> NextBatch:
        """Read up to `count` elements at the key's end, and return the batch that archives and removes them.

        Its guards check that they are unchanged, and that `keep` elements remain. If none is there, it is empty.
        For a list, the archive also notes the side, and whether the next elements repeat these.
        """
        items, further = yield from self._read_with_beyond(reader, count)
        if not items:  # it has shrunk since the look at its length
            return self.batch(length, 0, [])
        batch = self._archived(length, items, [(self.read_length, AtLeast(self.keep + len(items)))])
        if batch.archived and self.type == "list":
            batch.archived.side = self.side
            batch.archived.repeats = len(items) < length and (
                yield from self._starts_the_same_without(reader, items, further)
            )
        batch.last = length - len(items) == self.keep and not self.whole
        return batch

    def _starts_the_same_without(self, reader: ValueReader, items: list[bytes], further: list[bytes]) -> Reads[bool]:
        """Return whether the elements that follow `items` repeat them, so that the list's end looks the same after.

        `further` holds any of those following elements that have been read already.
        """
        count = min(len(items), _LOOK_BEYOND)
        try:
            further = self._outermost(further, count) or (yield from self._read_end(reader, count, skip=len(items)))
        except ElementTooLarge:
            return False
        return bool(further) and further == self._outermost(items, len(further))


@dataclass
class ScoreRemoval(_OrderedRemoval):
    """Drops the members of a sorted set whose score is below a bound."""

    bound: float = 0.0

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Return a batch that removes about `most` of the lowest members, or None once none is below the bound.

        It updates `length` first. For an archive, the members are read. Otherwise they go unread, by score or by rank.
        """
        self.length, below = yield [self.read_length, self._count_below]
        if not below:
            return None
        length = self.length
        count = min(most, below)
        if self.archiving:
            lowest, _ = yield from self._read_with_beyond(reader, count)
            items = [item for item in lowest if float(item[1]) < self.bound]
            if not items:
                return None
            batch = self._archived(length, items, [])
        elif count == below and (self.small or count <= self.chunk):
            batch = self.batch(length, count, [("ZREMRANGEBYSCORE", self.key, "-inf", self._count_below[-1])])
        elif self.keyspace.allows_scripts():
            batch = self._by_rank(length, count)
        else:
            batch = yield from self._by_score(reader, length, self.limit_without_scripts(reader, count))
        batch.last = batch.count == below
        return batch

    @property
    def _count_below(self) -> Command:
        """The command that counts the members below the bound."""
        return ("ZCOUNT", self.key, "-inf", f"({self.bound!r}")

    def _by_rank(self, length: int, count: int) -> RemovalBatch:
        """Return a batch that removes the `count` lowest members by rank, from a sorted set of `length` members.

        Its guard checks that so many members are still below the bound, since only then is a rank safe.
        """
        chunks = [min(self.chunk, count - done) for done in range(0, count, self.chunk)]
        writes: list[Command] = [("ZREMRANGEBYRANK", self.key, 0, chunk - 1) for chunk in chunks]
        return self.batch(length, count, while_time_allows(writes), [(self._count_below, AtLeast(count))])

    def _by_score(self, reader: ValueReader, length: int, count: int) -> Reads[RemovalBatch]:
        """Return a batch that removes about `count` of the lowest of `length` members by ZREMRANGEBYSCORE.

        That needs no guard, so it suits a busy key where there are no scripts.
        If too many members share the lowest score, the batch goes by rank instead.
        """
        edge = yield from self._read_end(reader, 1, skip=count - 1)
        if not edge or float(score := edge[0][1]) >= self.bound:
            return self.batch(length, 0, [])
        up_to, under = yield [("ZCOUNT", self.key, "-inf", limit) for limit in (score, b"(" + score)]
        if up_to <= max(count, _SMALL_TIE):
            return self.batch(length, up_to, [("ZREMRANGEBYSCORE", self.key, "-inf", score)])
        if under:
            return self.batch(length, under, [("ZREMRANGEBYSCORE", self.key, "-inf", b"(" + score)])
        return self._by_rank(length, count)  # more members share this score than fit in a batch
