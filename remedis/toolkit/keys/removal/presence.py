"""Whether an archived batch is on the server: for a run that was cut off, and for restore."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from remedis.archive.format import GROUP, Batch
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.reading.values import ValueReader, size_of
from remedis.toolkit.keys.removal.additions import in_push_order
from remedis.toolkit.keys.stream_ids import id_after

CONVINCING = 16  # fewer matching elements than this can be chance
_DEEPEST = 20_000  # elements from a list's end, within which a batch is looked for
_MOST_CANDIDATES = 20
_PAGE = 256


class Presence:
    """Looks for archived items, in batches that are bounded by bytes."""

    def __init__(self, keyspace: ReadOnlyKeyspace, *, allow_stall: bool = False) -> None:
        """Set up to look at elements in this keyspace. With `allow_stall`, none is too large to read."""
        self.values = ValueReader(keyspace, allow_stall)
        self._keyspace = keyspace
        self._batches = keyspace.session.batches(start=64, limit=1024)

    def compare(self, batch: Batch) -> Iterator[tuple[Any, bool | None]]:
        """Yield each item with True if the server has it unchanged, False if changed, None if missing.

        A missing string gives False. This is not for lists.
        """
        key, items = batch.key, batch.items
        if batch.type == "string":
            same = self._keyspace.call("STRLEN", key) == len(items[0]) and self.values.string(key) == items[0]
            yield items[0], same
        elif batch.type == "hash":
            for item, value in zip(items, self.values.fields(key, [item[0] for item in items]), strict=True):
                yield item, None if value is None else value == item[1]
        elif batch.type == "stream":
            found = dict(self._entries(key, items[0][0], items[-1][0])) if items else {}
            yield from ((item, found[item[0]] == item[1] if item[0] in found else None) for item in items)
        else:
            yield from self._compare_members(batch)

    def holds(self, batch: Batch) -> bool:
        """Return whether the server holds all of the batch's items, as they were.

        For a batch of a consumer group, it looks only for the first pending entry, or with none for the group.
        """
        if batch.type == GROUP:
            return self._group_holds(batch)
        if self._keyspace.call("TYPE", batch.key).decode() != batch.type:
            return False
        if batch.type == "list":
            return self._list_holds(batch)
        return all(same for _, same in self.compare(batch))

    def list_has(self, key: bytes, start: int, items: Sequence[bytes]) -> bool:
        """Return whether the list has exactly these elements from index `start`, which may be negative.

        The first element is compared alone before the rest, since most mismatches show there.
        """
        try:
            return all(self.values.range(key, "list", start, len(some)) == some for some in (items[:1], items))
        except ElementTooLarge as error:
            if error.size not in map(len, items):
                return False
            raise

    def _list_holds(self, batch: Batch) -> bool:
        """Return whether the list still has the batch's items, allowing for pushes and pops since it was saved."""
        count = len(batch.items)
        length = batch.length
        # Counted from its own end, a place stays put under pushes to the other end, and the other way round.
        from_own_end, from_other_end = (0, -length) if batch.side == "head" else (-count, length - count)
        now = self._keyspace.call("LLEN", batch.key)
        if self.list_has(batch.key, from_own_end, batch.items):
            return not batch.repeats or now == length
        if now > length and self.list_has(batch.key, from_other_end, batch.items):
            return True
        return not batch.repeats and self.list_shows(batch.key, batch.side, in_push_order(batch), length)

    def list_shows(self, key: bytes, side: str | None, pushed: Sequence[bytes], length: int) -> bool:
        """Return whether elements that were once at a list's `side` (head or tail) are still in it, or some of them.

        `pushed` holds them in the order of their pushes, and `length` is the list's length with all of them in it.
        The application may have popped some of them since, or pushed others after them.
        """
        now = self._keyspace.call("LLEN", key)
        matches = (depth for depth, element in enumerate(self._from_end(key, side, now)) if element == pushed[0])
        for depth in islice(matches, _MOST_CANDIDATES):
            left = list(pushed[: depth + 1])
            start = depth + 1 - len(left) if side == "head" else -depth - 1
            # A few equal elements can be chance, unless the length agrees too.
            is_convincing = len(set(left)) >= CONVINCING or now == length - len(pushed) + len(left)
            if is_convincing and self.list_has(key, start, left[::-1] if side == "head" else left):
                return True
        return False

    def _from_end(self, key: bytes, side: str | None, length: int) -> Iterator[bytes]:
        """Yield the elements of a list of `length` from its `side` (head, else tail) inwards, to a limited depth."""
        for depth in range(0, min(length, _DEEPEST), _PAGE):
            count = min(_PAGE, length - depth)
            if side == "head":
                yield from self.values.range(key, "list", depth, count)
            else:
                yield from reversed(self.values.range(key, "list", -depth - count, count))

    def _group_holds(self, batch: Batch) -> bool:
        """Return whether a consumer group still has a batch's pending entries, or for a batch of none, still exists.

        A batch goes whole, so its first pending entry speaks for all.
        """
        assert batch.stream
        first = batch.items[0][0] if batch.items else b"0-0"
        look: Command = ("XPENDING", batch.key, batch.stream["name"], first, first, 1)
        (found,) = self._keyspace.pipeline([look], allow=("NOGROUP", "WRONGTYPE"))
        return isinstance(found, list) and bool(found or not batch.items)

    def _compare_members(self, batch: Batch) -> Iterator[tuple[Any, bool | None]]:
        """Yield each item of a set or sorted set, and whether the server has it unchanged: None if it is missing."""
        key = batch.key
        budget = self.values.budget
        for items in self._batches.split(batch.items, size_of, max_bytes=budget.for_batch(key)):
            budget.require_gentle(key, size_of(items[0]))
            if batch.type == "set":
                found = self._keyspace.pipeline([("SISMEMBER", key, member) for member in items])
                yield from ((member, True if there else None) for member, there in zip(items, found, strict=True))
            else:
                scores = self._keyspace.pipeline([("ZSCORE", key, member) for member, _ in items])
                for item, score in zip(items, scores, strict=True):
                    yield item, None if score is None else float(score) == float(item[1])

    def _entries(self, key: bytes, first: bytes, last: bytes) -> Iterator[Any]:
        """Yield a stream's entries from the id `first` to the id `last`, both included."""
        while True:
            with self._batches.batch() as running:
                entries = run_reads(self._keyspace, self.values.next_entries(key, first, last, running.size))
                running.done = len(entries)
            yield from entries
            if not entries or entries[-1][0] == last:
                return
            first = id_after(entries[-1][0])


def still_there(keyspace: ReadOnlyKeyspace, batch: Batch) -> bool:
    """Return whether the server still holds a batch whose removal was not confirmed.

    Return False if an element is too large to compare. To count the batch as removed loses no data.
    """
    # An element of this size was read once already, so its run was allowed to.
    was_allowed = max(map(size_of, batch.items), default=0) > ValueReader(keyspace).budget.for_element(batch.key)
    try:
        return Presence(keyspace, allow_stall=was_allowed).holds(batch)
    except ElementTooLarge:
        return False
