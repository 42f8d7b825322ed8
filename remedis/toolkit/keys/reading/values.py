"""Reading users' values, in replies that are bounded by bytes before they are built.

The last elements say nothing about the size of the next. Where a server can tell a size first, as for hash
values and strings, we ask. Elsewhere a script reads a few elements at a time, and stops at the budget.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

from remedis.core.errors import CommandError
from remedis.core.results import Finding
from remedis.keyspace.keyspace import Readable
from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Argument, Command
from remedis.server.scripts import ReadOnlyScript
from remedis.toolkit.keys.reading import scripts
from remedis.toolkit.keys.reading.byte_budget import ByteBudget
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge as ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import Reads, run_reads
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after

SCAN_COMMANDS = {"hash": "HSCAN", "set": "SSCAN", "zset": "ZSCAN"}
# A list, sorted set or stream can turn to big elements all at once, so its chunks are short.
_ORDERED_CHUNK = 8
# A hash table's order is random, so big elements show early, or are rare.
_SCAN_CHUNK = 256
_PLAIN_CHUNK = 16  # without scripts
_PLAIN_CHUNK_ELEMENT = 2**20  # a plain chunk must fit in free memory even if its elements have this size
_FEW_FIELDS = 1024
_FIELDS_THAT_ALWAYS_FIT = 64
_LONG_NAME = 1024  # bytes; on a nearly full cache, the names of more fields must fit even at this length


def size_of(item: Any) -> int:
    """Return the bytes in a value, or in a nested reply."""
    if isinstance(item, bytes):
        return len(item)
    return sum(map(size_of, item)) if isinstance(item, list | tuple) else 0


def pairs(flat: Sequence[bytes]) -> list[list[bytes]]:
    """Return a flat reply [a, b, c, d] as [[a, b], [c, d]]."""
    return list(map(list, zip(flat[::2], flat[1::2], strict=True)))


class ValueReader:
    """Reads the elements of keys. An item is an element, or [field, value], [member, score] or [id, fields].

    The `next_...` methods read one batch, and are run by `run_reads` or `run_together`. They return at least one
    element if there is any. With `small`, the caller knows that the whole key fits in the budget.
    """

    def __init__(self, where: Readable, allow_stall: bool = False) -> None:
        """Set up to read from a keyspace or one server. With `allow_stall`, no single element is too large."""
        self.budget = ByteBudget(where, allow_stall=allow_stall)
        self.took_small_chunks = False
        self._where = where
        self._field_sizes = True  # these two hold until a server refuses
        self._field_names = True
        self._batches = where.session.batches(limit=2048)
        self._field_batches = where.session.batches(start=64, limit=2048)

    def require_gentle(self, key: bytes, size: int) -> None:
        """Raise ElementTooLarge unless an element of this size may be read or written."""
        self.budget.require_gentle(key, size)

    def findings(self, subject: str) -> Iterator[Finding]:
        """Yield a finding if the work went in small chunks because EVAL is not allowed."""
        if self.took_small_chunks:
            message = (
                "EVAL is not allowed here, so nothing stops a batch at its budget of bytes. "
                "The work went in small chunks instead, which is slower"
            )
            yield Finding("small-steps", "info", subject, message)

    def pages(self, key: bytes, kind: str) -> Iterator[list[Any]]:
        """Yield all items of a collection, a batch at a time.

        A hash or set may give an item twice, or an empty page.
        """
        if kind in ("hash", "set"):
            return self._scanned_pages(key, kind)
        return self.stream_pages(key) if kind == "stream" else self.range_pages(key, kind, 0)

    def stream_pages(self, key: bytes, start: bytes = b"-", end: bytes = b"+") -> Iterator[list[Any]]:
        """Yield a stream's entries from `start` to `end`, a batch at a time."""
        while True:
            with self._batches.batch() as batch:
                entries = run_reads(self._where, self.next_entries(key, start, end, batch.size))
                batch.done = len(entries)
            if entries:
                yield entries
            if not entries or entries[-1][0] in (MAX_ID, end):
                return
            start = id_after(entries[-1][0])

    def range_pages(self, key: bytes, kind: str, start: int, count: int = 2**62) -> Iterator[list[Any]]:
        """Yield pages of a list or sorted set from index `start`, which is not negative."""
        while count > 0:
            with self._batches.batch() as batch:
                items = run_reads(self._where, self.next_range(key, kind, start, min(count, batch.size)))
                batch.done = len(items)
            if not items:
                return
            yield items
            start = start + len(items)
            count = count - len(items)

    def range(self, key: bytes, kind: str, start: int, count: int) -> list[Any]:
        """Return up to `count` items of a list or sorted set from index `start`, which may be negative as in LRANGE."""
        if start >= 0:
            return [item for page in self.range_pages(key, kind, start, count) for item in page]
        items: list[Any] = []
        count = min(count, -start)
        for batch in self._batches.without_end():
            wanted = min(count - len(items), batch.size)
            page = run_reads(self._where, self.next_range(key, kind, start + count - 1 - len(items), wanted))
            items[:0], batch.done = page, len(page)
            if not page or len(items) >= count:
                break
        return items

    def fields(self, key: bytes, names: Sequence[bytes]) -> list[bytes | None]:
        """Return the values of these fields of a hash, with None for an absent one."""
        return [value for page in self.field_pages(key, names) for _, value in page]

    def field_pages(self, key: bytes, names: Sequence[bytes]) -> Iterator[list[tuple[bytes, bytes | None]]]:
        """Yield each of these fields of a hash with its value, a batch at a time."""
        start = 0
        while start < len(names):
            with self._field_batches.batch() as batch:
                wanted = names[start : start + batch.size]
                count = self._fields_that_fit(key, wanted)
                values = run_reads(self._where, self.next_values(key, wanted[:count], small=count is not None))
                batch.done = len(values)
            start += len(values)
            yield list(zip(wanted, values, strict=False))

    def string(self, key: bytes) -> bytes | None:
        """Return a string's value. A big one is read in pieces, so a write in between can tear it."""
        pieces = run_reads(self._where, self.string_pieces(key))
        return None if pieces is None else b"".join(piece for _, piece in pieces)

    def string_pieces(self, key: bytes) -> Reads[list[tuple[Command, bytes]] | None]:
        """Read a string in pieces, and return (GETRANGE command, piece) for each. Return None if the key is gone."""
        exists, length = yield [("EXISTS", key), ("STRLEN", key)]
        pieces = []
        piece_size = self.budget.for_batch(key)
        for start in range(0, length, piece_size):
            read: Command = ("GETRANGE", key, start, min(start + piece_size, length) - 1)
            (piece,) = yield [read]
            pieces.append((read, piece))
        return pieces if exists else None

    def next_range(self, key: bytes, kind: str, first: int, count: int, small: bool = False) -> Reads[list[Any]]:
        """Read up to `count` items of a list or sorted set from index `first`, and return them from head to tail.

        From a negative index, the read goes towards the head.
        The read stops at the budget of bytes. Raise ElementTooLarge if the first item is too big to read.
        With `small`, the whole key is known to fit, so a plain LRANGE or ZRANGE reads them.
        """
        read_plainly = partial(self._plain_range, key, kind, first)
        if small or count <= 0:
            return (yield from read_plainly(count, []))
        command = "ZRANGE" if kind == "zset" else "LRANGE"
        reply = yield from self._run_script(scripts.RANGE, key, count, _ORDERED_CHUNK, command, first)
        if reply is None:
            return (yield from self._in_plain_chunks(key, count, read_plainly, backwards=first < 0))
        found, stopped_at, _ = reply
        if stopped_at and not found:
            self.require_gentle(key, stopped_at)
            return (yield from read_plainly(1, []))
        items = pairs(found) if kind == "zset" else found
        return items[::-1] if first < 0 else items

    def range_ahead(
        self, server: ReadOnlyServer, key: bytes, kind: str, first: int, count: int
    ) -> Callable[[], list[Any]]:
        """Ask early for the items that `next_range` would read, and return a function that gives them later.

        The request shares the next round trip. The function gives an empty list if the server refused it.
        """
        command = "ZRANGE" if kind == "zset" else "LRANGE"
        limits = count, self.budget.for_batch(key), _ORDERED_CHUNK
        reply = server.ask_ahead("EVAL", scripts.RANGE, 1, key, *limits, command, first)

        def items() -> list[Any]:
            """Return the items in the early request's reply, from head to tail, or [] if the server refused it."""
            try:
                found = pairs(reply()[0]) if kind == "zset" else reply()[0]
            except CommandError:  # the ordinary read deals with that
                return []
            return list(found[::-1] if first < 0 else found)

        return items

    def next_entries(
        self, key: bytes, start: bytes, end: bytes, count: int, small: bool = False, ids_only: bool = False
    ) -> Reads[list[Any]]:
        """Read up to `count` stream entries from id `start` to id `end`, as many as fit a batch, as [id, fields].

        Raise ElementTooLarge for a huge first entry, or with `ids_only` return that one without its fields.
        With `small`, the whole key is known to fit, so a plain XRANGE reads them.
        """
        read_plainly = partial(self._plain_entries, key, start, end)
        if small:
            return (yield from read_plainly(count, []))
        reply = yield from self._run_script(scripts.STREAM, key, count, _ORDERED_CHUNK, start, end)
        if reply is None:
            return (yield from self._in_plain_chunks(key, count, read_plainly))
        last_ids, too_big, _ = reply
        if too_big and ids_only:
            return [[last_ids[0], []]]
        self.require_gentle(key, too_big)
        return (yield from self._plain_entries(key, start, last_ids[0], count, [])) if last_ids else []

    def next_names(
        self, key: bytes, kind: str, cursor: bytes, pattern: bytes, count: int, small: bool = False
    ) -> Reads[tuple[bytes, list[bytes]]]:
        """Read one page of HSCAN, SSCAN or ZSCAN with MATCH `pattern`, and return (next cursor, names without values).

        Raise ElementTooLarge for a name too big to read. With `small`, the key is known to fit, so no size is checked.
        """
        scan = SCAN_COMMANDS[kind]
        # NOVALUES came with TTLs on fields in Redis, and before them in Valkey.
        if kind == "hash" and self._where.offers("hpexpiretime"):
            ((cursor, names),) = yield [(scan, key, cursor, "MATCH", pattern, "COUNT", count, "NOVALUES")]
            return cursor, names
        if kind != "hash" and cursor == b"0" and not small and self.budget.is_short_of_memory(key):
            yield from self._require_room_for_scan(key, kind)
        while not small:
            largest = self.budget.for_element(key)
            arguments = scan, cursor, pattern, largest
            reply = yield from self._run_script(scripts.SCAN, key, count, _SCAN_CHUNK, *arguments)
            if reply is None:
                count = min(count, self._plain_chunk(key))
                break
            chunks, stopped_at, next_cursor = reply
            if chunks:
                return next_cursor, list(chain.from_iterable(chunks))
            self.require_gentle(key, stopped_at)  # or else there is room for it by now
        ((cursor, found),) = yield [(scan, key, cursor, "MATCH", pattern, "COUNT", count)]
        return cursor, found if kind == "set" else found[::2]

    def next_values(self, key: bytes, names: Sequence[bytes], small: bool = False) -> Reads[list[bytes | None]]:
        """Read the values of the first of these hash fields, as many as fit in a batch. An absent field gives None.

        With `small`, they are known to fit, so all are read without asking for their sizes.
        """
        count = len(names)
        if not small:
            sizes = yield from self.value_sizes(key, names)
            count = self._plain_chunk(key) if sizes is None else self._fitting(key, sizes)
        (values,) = yield [("HMGET", key, *names[:count])]
        return list(values)

    def value_sizes(self, key: bytes, names: Sequence[bytes]) -> Reads[list[int] | None]:
        """Return the size of each field's value, or None where HSTRLEN is not allowed.

        A refusal is remembered, so that HSTRLEN is not tried again.
        """
        if self._field_sizes:
            try:
                return (yield [("HSTRLEN", key, name) for name in names])
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                self._field_sizes = False
        return None

    def all_field_names(self, key: bytes, length: int) -> Reads[list[bytes] | None]:
        """Return a hash's field names by HKEYS, or None if its `length` is too great or HKEYS is not allowed.

        This avoids HSCAN, which on an old server sends the values too. After a refusal, HKEYS is not tried again.
        """
        fitting = max(_FIELDS_THAT_ALWAYS_FIT, self.budget.for_element(key) // _LONG_NAME)
        if self._field_names and length <= min(_FEW_FIELDS, fitting):
            try:
                (names,) = yield [("HKEYS", key)]
                return list(names)
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                self._field_names = False
        return None

    def _require_room_for_scan(self, key: bytes, kind: str) -> Reads[None]:
        """Raise ElementTooLarge if a set's or sorted set's members are, by their mean size, too big to scan."""
        try:
            members, size = yield [("SCARD" if kind == "set" else "ZCARD", key), ("MEMORY", "USAGE", key)]
        except CommandError as refusal:
            if not refusal.forbidden:
                raise
        else:
            self.budget.require_room_for_scan(key, members, size or 0)

    def _fields_that_fit(self, key: bytes, names: Sequence[bytes]) -> int | None:
        """Return how many of the first fields fit in one batch, by their values' sizes. None if HSTRLEN is refused.

        Raise ElementTooLarge if the first value is too big to read. After a refusal, HSTRLEN is not tried again.
        """
        if self._field_sizes:
            try:
                return self._fitting(key, self._where.each(("HSTRLEN", key), names))
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                self._field_sizes = False
        return None

    def _scanned_pages(self, key: bytes, kind: str) -> Iterator[list[Any]]:
        """Yield pages of a set's members, or of a hash's fields with their values. A page may be empty."""
        cursor = b"0"
        while True:
            with self._batches.batch() as batch:
                cursor, names = run_reads(self._where, self.next_names(key, kind, cursor, b"*", batch.size))
            if kind == "set" or not names:
                yield names
            else:
                for page in self.field_pages(key, names):
                    yield [item for item in page if item[1] is not None]
            if cursor == b"0":
                return

    def _run_script(
        self, script: ReadOnlyScript, key: bytes, count: int, max_chunk: int, *arguments: Argument
    ) -> Reads[list[Any] | None]:
        """Run a script that reads up to `count` elements, at most `max_chunk` by one command, and return its reply.

        Where scripts are not allowed, set `took_small_chunks` and return None.
        A refusal of EVAL turns scripting off for the whole session.
        """
        if self._where.session.scripting:
            try:
                (reply,) = yield [("EVAL", script, 1, key, count, self.budget.for_batch(key), max_chunk, *arguments)]
                return list(reply)
            except CommandError as refusal:
                if not refusal.forbids("eval"):
                    raise
                self._where.session.scripting = False
        self.took_small_chunks = True
        return None

    def _in_plain_chunks(
        self, key: bytes, count: int, read: Callable[[int, list[Any]], Reads[list[Any]]], backwards: bool = False
    ) -> Reads[list[Any]]:
        """Read up to `count` items without a script, a few per round trip, and stop at the budget of bytes.

        `read(how_many, items_so_far)` reads the next few. With `backwards`, it works from the tail to the head.
        """
        items: list[Any] = []
        left = self.budget.for_batch(key)
        chunk = 1
        while len(items) < count:
            chunk = min(chunk, count - len(items))
            page = yield from read(chunk, items)
            for item in reversed(page) if backwards else page:
                left -= size_of(item)
                if left < 0 and items:
                    break
                items.append(item)
            if left < 0 or len(page) < chunk:
                break
            chunk = max(1, min(chunk * 2, self._plain_chunk(key), left * chunk // (size_of(page) + 1)))
        return items[::-1] if backwards else items

    def _plain_range(self, key: bytes, kind: str, first: int, count: int, so_far: list[Any]) -> Reads[list[Any]]:
        """Read the next `count` items of a list or sorted set by one LRANGE or ZRANGE, with no limit on bytes.

        `so_far` holds those already read from index `first`. From a negative index, the read goes towards the head.
        """
        if count <= 0:
            return []
        low = first + len(so_far) if first >= 0 else first - len(so_far) - count + 1
        (found,) = yield [range_command(key, kind, low, low + count - 1)]
        return pairs(found) if kind == "zset" else list(found)

    def _plain_entries(self, key: bytes, start: bytes, end: bytes, count: int, so_far: list[Any]) -> Reads[list[Any]]:
        """Read up to `count` stream entries up to id `end` by one XRANGE, with no limit on bytes.

        The read begins after the last entry in `so_far`, or at id `start` if that is empty.
        """
        if so_far and so_far[-1][0] == MAX_ID:
            return []
        (entries,) = yield [("XRANGE", key, id_after(so_far[-1][0]) if so_far else start, end, "COUNT", count)]
        return list(entries)

    def _plain_chunk(self, key: bytes) -> int:
        """Return how many elements of a key to read at once where scripts are not allowed."""
        return max(1, min(_PLAIN_CHUNK, 2 * self.budget.for_element(key) // _PLAIN_CHUNK_ELEMENT))

    def _fitting(self, key: bytes, sizes: list[int]) -> int:
        """Return how many leading values fit in a batch, at least one. Raise ElementTooLarge for a huge first one."""
        count = bisect_right(list(accumulate(sizes)), self.budget.for_batch(key))
        if not count:
            self.require_gentle(key, sizes[0])
        return max(1, count)


def range_command(key: bytes, kind: str, first: int, last: int) -> Command:
    """Return the command that reads a list or a sorted set from one index to another, with scores."""
    return ("ZRANGE", key, first, last, "WITHSCORES") if kind == "zset" else ("LRANGE", key, first, last)
