"""Reading one value of any type: its size in memory, and on request its number of elements."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from remedis.rdb import packed
from remedis.rdb.cursor import DumpCursor
from remedis.rdb.memory import Model, allocated, string_size

_CHUNK = 2**15  # elements at a time, so that memory does not grow with a key
_MODULE_NAME_DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
STREAM_GENERATIONS = {15: 1, 19: 2, 21: 3, 26: 4, 27: 5}


@dataclass(frozen=True)
class Blob:
    """A value that is one string in a compact encoding."""

    type: str
    encoding: str
    entries: Callable[[bytes], list[int]]
    per_element: int = 1


BLOBS = {
    9: Blob("hash", "zipmap", packed.zipmap, 2),
    10: Blob("list", "ziplist", packed.ziplist),
    11: Blob("set", "intset", packed.intset),
    12: Blob("zset", "ziplist", packed.ziplist, 2),
    13: Blob("hash", "ziplist", packed.ziplist, 2),
    16: Blob("hash", "listpack", packed.listpack, 2),
    17: Blob("zset", "listpack", packed.listpack, 2),
    20: Blob("set", "listpack", packed.listpack),
}
_HASH_WITH_TTLS = Blob("hash", "listpackex", packed.listpack, 3)


@dataclass(slots=True)
class Value:
    """What a value is and how much memory it takes, without its content."""

    type: str
    encoding: str
    size: int
    elements: int | None = 0
    largest: int | None = 0


class _Skipped(NamedTuple):
    """What is known of some elements that the reader has moved past."""

    name_lengths: list[int]
    value_lengths: list[int]  # empty unless they are a hash's fields
    with_ttl: int = 0


class DumpValueReader:
    """Sizes the value at a dump's cursor, and moves past it."""

    def __init__(self, cursor: DumpCursor, model: Model, *, valkey_format: bool) -> None:
        """Read from `cursor`, and size by `model`. With `valkey_format`, types from 22 on have Valkey's meaning."""
        self.model = model
        self._cursor = cursor
        self._valkey_format = valkey_format  # types 22 and up mean different things to the two engines

    def read(self, code: int, *, detail: bool) -> Value | None:
        """Move past a value, and return its type, encoding and estimated memory size, or None for an unknown type.

        Compact encodings are unpacked only with `detail`. Without it, their element counts are not valid.
        """
        cursor = self._cursor
        if code == 0:
            integer = cursor.data[cursor.at : cursor.at + 1] in (b"\xc0", b"\xc1", b"\xc2")
            length = cursor.skip_string()
            encoding = "int" if integer else "embstr" if length <= 44 else "raw"
            return Value("string", encoding, 0 if integer else string_size(length), length, length)
        if code in BLOBS:
            return self._blob(BLOBS[code], detail)
        if self._valkey_format and code > 21:
            return self._elements("hash", self._fields_with_ttls(after=True)) if code == 22 else None
        return self._collection(code, detail)

    def _collection(self, code: int, detail: bool) -> Value | None:
        """Move past a value that is no string or plain blob, and return its type, encoding and estimated size.

        Return None for an unknown type code. With `detail`, compact encodings are unpacked to count their elements.
        """
        cursor = self._cursor
        match code:
            case 1 | 2:
                return self._elements("list" if code == 1 else "set", self._members(0))
            case 3 | 5:
                return self._elements("zset", self._members_with_text_scores if code == 3 else self._members(8))
            case 4:
                return self._elements("hash", self._fields)
            case 7:
                return self._module()
            case 14 | 18:
                return self._quicklist(code == 18, detail)
            case 15 | 19 | 21 | 26 | 27:
                return self._stream(STREAM_GENERATIONS[code])
            case 22 | 24:
                cursor.skip(8 * (code == 24))  # the earliest expiry
                return self._elements("hash", self._fields_with_ttls(after=False))
            case 23 | 25:
                cursor.skip(8 * (code == 25))
                return self._blob(_HASH_WITH_TTLS, detail)
            case 28:
                return self._array()
        return None

    def skip_module_data(self) -> int:
        """Skip a module's data, and return its size.

        Module data says what each of its parts is, so it can be skipped without the module.
        """
        cursor = self._cursor
        size = 0
        while part := cursor.length():
            if part == 5:
                size += cursor.skip_string()
                continue
            if part > 5:
                raise cursor.damaged(f"module data has a part of unknown kind {part}")
            if part > 2:  # a float or a double
                cursor.skip(4 * (part - 2))
            else:
                cursor.length()
            size += 8
        return size

    def _blob(self, blob: Blob, detail: bool) -> Value:
        """Move past a value in a compact encoding, and return its type, encoding and size in memory.

        With `detail` it is unpacked, to add its number of elements and the length of its largest.
        """
        if not detail:
            return Value(blob.type, blob.encoding, allocated(self._cursor.skip_string()))
        length, entries = self._unpack(blob.entries)
        named = (
            entries[::2] if blob.type == "zset" else entries if blob.per_element < 3 else entries[::3] + entries[1::3]
        )
        return Value(
            blob.type, blob.encoding, allocated(length), len(entries) // blob.per_element, max(named, default=0)
        )

    def _unpack(self, entries: Callable[[bytes], list[int]]) -> tuple[int, list[int]]:
        """Read a string in a compact encoding, and return its length and those of its entries.

        `entries` is the encoding's parser. Raise Damaged if it fails.
        """
        start = self._cursor.at
        blob = self._cursor.string()
        try:
            return len(blob), entries(blob)
        except IndexError:
            raise self._cursor.damaged(f"a {entries.__name__} is damaged", start) from None

    def _elements(self, kind: str, read: Callable[[int], _Skipped]) -> Value:
        """Move past a collection that is stored element by element, and return its estimated size and its length.

        `read(n)` skips n elements.
        """
        count = self._cursor.count()
        size = 0.0
        largest = 0
        for start in range(0, count, _CHUNK):
            names, values, timed = read(min(_CHUNK, count - start))
            if values:
                shapes = Counter(zip(names, values, strict=True))
                size += sum(self.model.element(kind, *shape) * times for shape, times in shapes.items())
                largest = max(largest, *map(max, shapes))
            else:
                lengths = Counter(names)
                size += sum(self.model.element(kind, length) * times for length, times in lengths.items())
                largest = max(largest, *lengths)
            size += timed * self.model.field_ttl
        if kind == "list":
            return Value(kind, "linkedlist", int(size) + 48 * count, count, largest)
        size += self.model.table(count) + (750 if kind == "zset" else 80)
        return Value(kind, "skiplist" if kind == "zset" else "hashtable", int(size), count, largest)

    def _members(self, gap: int) -> Callable[[int], _Skipped]:
        """Return a `read` function for `_elements` that skips members, each with `gap` bytes after it for a score."""
        return lambda number: _Skipped(self._cursor.string_lengths(number, gap), [])

    def _members_with_text_scores(self, number: int) -> _Skipped:
        """Skip this many members of an old sorted set, whose scores are text, and return their lengths."""
        cursor = self._cursor
        names = []
        for _ in range(number):
            names.append(cursor.skip_string())
            cursor.skip(digits if (digits := cursor.byte()) < 253 else 0)  # 253 and up: NaN and the infinities
        return _Skipped(names, [])

    def _fields(self, number: int) -> _Skipped:
        """Skip this many fields of a hash, and return the lengths of their names and values."""
        lengths = self._cursor.string_lengths(2 * number)
        return _Skipped(lengths[::2], lengths[1::2])

    def _fields_with_ttls(self, *, after: bool) -> Callable[[int], _Skipped]:
        """Return a `read` function for `_elements` that skips hash fields that may have TTLs.

        With `after`, a TTL follows the value in eight bytes, as in Valkey. Redis writes it first, as a length.
        """

        def read(number: int) -> _Skipped:
            """Skip `number` fields, and return the lengths of their names and values, and how many have a TTL."""
            cursor = self._cursor
            lengths = []
            timed = 0
            for _ in range(number):
                timed += not after and cursor.length() > 0
                lengths += cursor.string_lengths(2)
                timed += after and cursor.take(8) != b"\xff" * 8
            return _Skipped(lengths[::2], lengths[1::2], timed)

        return read

    def _quicklist(self, of_listpacks: bool, detail: bool) -> Value:
        """Move past a quicklist, whose nodes are listpacks or else ziplists, and return its estimated size.

        Its number of elements and its largest one are right only with `detail`.
        """
        cursor = self._cursor
        size = 40
        elements = 0
        largest = 0
        for _ in range(cursor.count()):
            plain = of_listpacks and cursor.length() == 1  # one big element, in a node of its own
            if plain or not detail:
                length = cursor.skip_string()
                entries = [length]
            else:
                length, entries = self._unpack(packed.listpack if of_listpacks else packed.ziplist)
            size += self.model.list_node(length)
            elements += len(entries)
            largest = max(largest, max(entries, default=0))
        return Value("list", "quicklist", size, elements, largest)

    def _stream(self, generation: int) -> Value:
        """Move past a stream with its groups, and return its length and its estimated size.

        `generation` is the version of the stream's format, from `STREAM_GENERATIONS`.
        """
        cursor = self._cursor
        size = 600
        for _ in range(cursor.count()):
            cursor.skip_string()  # the node's first ID
            size += self.model.stream_node(cursor.skip_string())
        if (length := cursor.length()) > size:
            raise cursor.damaged(f"a stream of {size:,} bytes cannot hold {length:,} entries")
        cursor.lengths(2 if generation == 1 else 7)
        for _ in range(cursor.count()):  # groups
            size += cursor.skip_string() + 300
            cursor.lengths(2 if generation == 1 else 3)
            for _ in range(cursor.count()):  # pending entries: an ID, a time and a count
                cursor.skip(24)
                cursor.length()
                size += self.model.pending_entry
            for _ in range(cursor.count()):  # consumers
                size += cursor.skip_string() + 300
                cursor.skip(16 if generation >= 3 else 8)
                cursor.skip(16 * cursor.length())
            if generation >= 5:  # entries that were handed back by XNACK
                cursor.skip(16 * cursor.length())
        if generation >= 4:  # what idempotent producers have sent
            cursor.lengths(2)
            for _ in range(cursor.count()):
                size += cursor.skip_string()
                for _ in range(cursor.count()):
                    size += cursor.skip_string() + 56
                    cursor.lengths(2)
            cursor.lengths(2)
        return Value("stream", "stream", size, length, None)

    def _module(self) -> Value:
        """Move past a module's value, and return a Value with its size, and the module's name as its `encoding`."""
        identity = self._cursor.length()
        name = "".join(_MODULE_NAME_DIGITS[identity >> shift & 63] for shift in range(58, 9, -6))
        return Value("module", name, self.skip_module_data(), None, None)

    def _array(self) -> Value:
        """Move past an array, and return its length, its estimated size and its largest element."""
        cursor = self._cursor
        size = 100
        largest = 0
        count = cursor.count()
        cursor.lengths(cursor.length() == 1)  # where the next insert goes
        for _ in range(count):
            cursor.length()  # the index
            if (tag := cursor.length()) > 3:
                raise cursor.damaged(f"an array has an element of unknown kind {tag}")
            if tag in (1, 2):  # a number
                cursor.skip(8)
            else:
                largest = max(largest, length := cursor.skip_string())
                size += allocated(length + 2) if tag == 0 else 0  # a short string fits in its pointer
            size += 10
        return Value("array", "sliced-array", size, count, largest)
