"""The keys of a dump with their values, as plain data that any server takes."""

import math
import mmap
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

from remedis.core.key_page import PAGE_BYTES, SMALL_KEY_BYTES, SMALL_KEY_WORDS, KeyPage, as_items, words_per_item
from remedis.rdb import unpack
from remedis.rdb.cursor import DumpCursor
from remedis.rdb.dump import Dump
from remedis.rdb.payload import payload_of
from remedis.rdb.values import BLOBS, STREAM_GENERATIONS

_UNPACKERS = {"zipmap": unpack.zipmap, "ziplist": unpack.ziplist, "intset": unpack.intset, "listpack": unpack.listpack}
# The codes whose value is a flat list of words, or a string.
_PLAIN_TYPES = {0: "string", 1: "list", 2: "set", 3: "zset", 4: "hash", 5: "zset", 14: "list", 18: "list"}
_PLAIN_TYPES |= {code: blob.type for code, blob in BLOBS.items()}
_KEYS_IN_A_PAGE = 4096
_BATCH_WORDS = 2048
_BATCH_BYTES = 256 * 1024
_MOST_MAPPED = 16 * 2**20  # bytes of a big value that are read before their memory is given back
_UNKNOWN_COUNT = 2**64 - 1
_SPECIAL_SCORES = {253: b"nan", 254: b"inf", 255: b"-inf"}


@dataclass(frozen=True, slots=True)
class DumpedKey:
    """A key that does not fit a page, and where its value is."""

    key: bytes
    type: str  # a module's name for a module's value
    expires_at: int
    code: int
    start: int
    end: int


class DumpContents(Dump):
    """Reads the values of chosen keys. Memory does not grow with the file, nor with a key's number of elements."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        """Open a dump to read its keys with their contents. `name` stands for the file in error messages."""
        super().__init__(file, name)
        self._pages: dict[str, KeyPage] = {}

    def keys(self, wanted: Callable[[int, bytes], object]) -> Iterator[tuple[int, KeyPage | DumpedKey | None]]:
        """Yield (database, item) for the keys that `wanted(db, name)` accepts. The checksum is not verified here.

        The item is a KeyPage of small keys, a DumpedKey for any other key, or now and then None, to show progress.
        It reads on from the cursor to the dump's end, and raises Damaged for bad data.
        """
        cursor, data = self._cursor, self._data
        db = expires_at = gathered = 0
        page_start = 0
        while True:
            start = cursor.at
            code = data[start] if start < self.size else cursor.byte()
            cursor.at += 1
            if code in (0xFE, 0xFF) or gathered >= _KEYS_IN_A_PAGE or start - page_start >= PAGE_BYTES:
                yield from ((db, page) for page in self._pages.values() or [None])
                self._sum_up_to(start)
                self._pages = {}
                gathered = 0
                page_start = start
            if code == 0xFF:
                return
            if code == 0xFE:
                db = cursor.length()
            elif code in (0xFC, 0xFD):
                stored = int.from_bytes(cursor.take(8 if code == 0xFC else 4), "little", signed=True)
                expires_at = max(1, stored * (1 if code == 0xFC else 1000))
            elif code < 0x40 or not self._skip_opcode(code):
                if not wanted(db, key := cursor.string()):
                    self._skip_value(code, start)
                elif isinstance(taken := self._take(code, start, key, expires_at), DumpedKey):
                    yield db, taken
                else:
                    gathered += taken
                expires_at = 0

    def batches(self, key: DumpedKey) -> Iterator[list[Any]]:
        """Yield a key's value in batches, each a list of items in the same form as an archive's `Batch.items`."""
        cursor = self._cursor_at(key.start)
        given_back = key.start
        for items in self._items(key, cursor):
            yield items
            if cursor.at - given_back > _MOST_MAPPED:
                self._data.madvise(mmap.MADV_DONTNEED)
                given_back = cursor.at

    def stream_state(self, key: DumpedKey) -> dict[str, Any]:
        """Return what a stream has besides its entries: its last ID, its counters and its consumer groups.

        It is a dict as an archive keeps it, with `last_id`, `entries_added` and `groups`. It is read from the file.
        """
        cursor = self._cursor_at(key.start)
        generation = STREAM_GENERATIONS[key.code]
        cursor.string_lengths(2 * cursor.count())
        cursor.length()
        state: dict[str, Any] = {"last_id": _id(cursor), "entries_added": None}
        if generation >= 2:
            _id(cursor)  # the first entry's
            if (deleted := _id(cursor)) != b"0-0":
                state["max_deleted_id"] = deleted
            state["entries_added"] = cursor.length()
        state["groups"] = [_group(cursor, generation) for _ in range(cursor.count())]
        if generation >= 4:
            state["idempotence"] = {name: cursor.length() for name in ("duration", "maxsize", "producers")}
        return state

    def _take(self, code: int, key_start: int, key: bytes, expires_at: int) -> DumpedKey | int:
        """Read past a value. Add a small key to its page and return its weight, or else return a DumpedKey.

        The weight counts towards a full page: 1, more for a long value, and 0 for a dropped empty collection.
        `code` is the RDB type code, and `key_start` is the key's offset, for errors.
        """
        cursor = self._cursor
        kind = _PLAIN_TYPES.get(code)
        start = cursor.at
        is_one_string = code == 0 or code in BLOBS
        # The usual case: a length of one or two bytes.
        if not (is_one_string and start < self.size and self._data[start] < 0x80):
            described = self._skip_value(code, key_start)
            if not kind or described.size > SMALL_KEY_BYTES:
                name = described.encoding if described.type == "module" else described.type
                return DumpedKey(key, name, expires_at, code, start, cursor.at)
            cursor.at = start
        assert kind
        value: Any
        if code == 0:
            value = cursor.string()
        else:
            value = self._blob(cursor, code) if is_one_string else list(chain.from_iterable(self._words(cursor, code)))
            if len(value) > SMALL_KEY_WORDS:
                return DumpedKey(key, kind, expires_at, code, start, cursor.at)
            if not value:  # old servers could save an empty key, which no server loads
                return 0
        if kind not in self._pages:
            self._pages[kind] = KeyPage(kind)
        self._pages[kind].add(key, value, expires_at)
        return 1 + len(value) // (1024 if code == 0 else 16)

    def _skip_value(self, code: int, key_start: int) -> Any:
        """Move past a value of the RDB type `code`, and return a Value with its type, encoding and size in memory.

        Raise Damaged, at the offset `key_start`, if the RDB type code is unknown.
        """
        if code > 28 or code in (6, 8) or not (described := self._values.read(code, detail=False)):
            raise self._unknown(code, key_start)
        return described

    def _cursor_at(self, offset: int) -> DumpCursor:
        """Return a new cursor at this offset of the dump."""
        cursor = DumpCursor(self._data, self._cursor.name)
        cursor.at = offset
        return cursor

    def _items(self, key: DumpedKey, cursor: DumpCursor) -> Iterator[list[Any]]:
        """Return an iterator over batches of the key's items, read from `cursor`, which is at the value's start.

        A type that only a server can read, such as a module's, gives one payload for RESTORE.
        """
        if key.code == 0:
            return _pieces(cursor)
        if key.code in _PLAIN_TYPES:
            return (as_items(key.type, words) for words in self._words(cursor, key.code))
        if key.type == "stream":
            return _entries(cursor)
        if key.type == "hash":
            return self._timed_fields(cursor, key.code)
        return iter([[payload_of(bytes([key.code]) + self._data[key.start : key.end], self._version)]])

    def _blob(self, cursor: DumpCursor, code: int) -> list[bytes]:
        """Read a value that is one string in a compact encoding, and return its entries. Raise Damaged if it is bad."""
        start = cursor.at
        blob = BLOBS[code]
        words = _unpacked(cursor, blob.encoding)
        if len(words) % words_per_item(blob.type):
            raise cursor.damaged(f"a {blob.encoding} is damaged", start)
        if blob.type == "zset":
            _require_scores(cursor, words[1::2], start)
        return words

    def _words(self, cursor: DumpCursor, code: int) -> Iterator[list[bytes]]:
        """Yield a list, set, hash or sorted set in flat batches, such as [field, value, field, value, ...]."""
        if code in BLOBS:
            words = self._blob(cursor, code)
            yield from (words[at : at + _BATCH_WORDS] for at in range(0, len(words), _BATCH_WORDS))
        elif code in (14, 18):
            yield from _gathered(_node(cursor, code) for _ in range(cursor.count()))
        else:
            yield from _gathered(_element(cursor, code) for _ in range(cursor.count()))

    def _timed_fields(self, cursor: DumpCursor, code: int) -> Iterator[list[Any]]:
        """Yield a hash's fields in batches, each as [name, value], with its expiry time if it has one."""
        is_valkey = self._engine == b"VALKEY"
        earliest = int.from_bytes(cursor.take(8), "little") if code in (24, 25) else 1
        if code in (23, 25):
            start = cursor.at
            words = _unpacked(cursor, "listpack")
            with _damage(cursor, "a listpack", start):
                triples = list(zip(words[::3], words[1::3], map(int, words[2::3]), strict=True))
            yield [[name, value, at] if at else [name, value] for name, value, at in triples]
            return
        items: list[Any] = []
        batch_start = cursor.at
        for _ in range(cursor.count()):
            # Redis writes a field's time before it, counted from the earliest. Valkey writes it after the value.
            at = 0 if is_valkey else (offset := cursor.length()) and offset + earliest - 1
            item: list[Any] = [cursor.string(), cursor.string()]
            at = int.from_bytes(cursor.take(8), "little", signed=True) if is_valkey else at
            items.append([*item, at] if at > 0 else item)
            if len(items) * 2 >= _BATCH_WORDS or cursor.at - batch_start >= _BATCH_BYTES:
                yield items
                items = []
                batch_start = cursor.at
        yield items


@contextmanager
def _damage(cursor: DumpCursor, what: str, start: int) -> Iterator[None]:
    """Raise Damaged, saying that `what` is damaged at offset `start`, if the block raises IndexError or ValueError."""
    try:
        yield
    except (IndexError, ValueError):
        raise cursor.damaged(f"{what} is damaged", start) from None


def _unpacked(cursor: DumpCursor, encoding: str) -> list[bytes]:
    """Read a string in a compact encoding, and return its entries. Raise Damaged if it cannot be unpacked."""
    start = cursor.at
    blob = cursor.string()
    try:
        return _UNPACKERS[encoding](blob)
    except (IndexError, ValueError):
        raise cursor.damaged(f"a {encoding} is damaged", start) from None


def _require_scores(cursor: DumpCursor, scores: list[bytes], start: int) -> None:
    """Raise Damaged at offset `start` unless each score is a number. Infinity counts as one, and NaN does not."""
    try:
        if not any(map(math.isnan, map(float, scores))):
            return
    except ValueError:
        pass
    raise cursor.damaged("a score is not a number", start)


def _gathered(runs: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
    """Join short lists of byte strings, and yield the result whenever it fills a batch, and at the end."""
    words: list[bytes] = []
    size = 0
    for run in runs:
        words += run
        size += sum(map(len, run))
        if len(words) >= _BATCH_WORDS or size >= _BATCH_BYTES:
            yield words
            words = []
            size = 0
    if words:
        yield words


def _node(cursor: DumpCursor, code: int) -> list[bytes]:
    """Read one node of a quicklist, and return its elements. The RDB type `code` tells a ziplist from a listpack."""
    if code == 14:
        return _unpacked(cursor, "ziplist")
    is_plain = cursor.length() == 1  # one big element, in a node of its own
    return [cursor.string()] if is_plain else _unpacked(cursor, "listpack")


def _element(cursor: DumpCursor, code: int) -> list[bytes]:
    """Read one element, and return [member], [field, value] or [member, score], as the RDB type `code` says."""
    name = cursor.string()
    if code in (1, 2):
        return [name]
    if code == 4:
        return [name, cursor.string()]
    start = cursor.at
    if code == 5:
        score = b"%a" % struct.unpack("<d", cursor.take(8))
    else:
        score = _SPECIAL_SCORES.get(digits := cursor.byte()) or cursor.take(digits)
    _require_scores(cursor, [score], start)
    return [name, score]


def _pieces(cursor: DumpCursor) -> Iterator[list[bytes]]:
    """Yield a string's value in pieces, each as a batch of one item."""
    if cursor.data[cursor.at] >= 0xC0:  # compressed as a whole
        value = cursor.string()
        yield from ([value[at : at + _BATCH_BYTES]] for at in range(0, len(value), _BATCH_BYTES))
        return
    length = cursor.length()
    yield from ([cursor.take(min(_BATCH_BYTES, length - done))] for done in range(0, length, _BATCH_BYTES))


def _entries(cursor: DumpCursor) -> Iterator[list[Any]]:
    """Read a stream's nodes, and yield each one's entries as a list of [id, [field, value, ...]]."""
    for _ in range(cursor.count()):
        start = cursor.at
        first_id = cursor.string()
        words = _unpacked(cursor, "listpack")
        with _damage(cursor, "a node of a stream", start):
            entries = unpack.stream_node(first_id, words)
        if entries:
            yield entries


def _id(cursor: DumpCursor) -> bytes:
    """Read a stream id that is stored as two lengths, and return it as `ms-seq`."""
    return b"%d-%d" % (cursor.length(), cursor.length())


def _raw_id(cursor: DumpCursor) -> bytes:
    """Read a stream id that is stored as 16 bytes, and return it as `ms-seq`."""
    return b"%d-%d" % struct.unpack(">QQ", cursor.take(16))


def _group(cursor: DumpCursor, generation: int) -> dict[str, Any]:
    """Read a stream's consumer group, with its consumers and its pending entries.

    `generation` is the version of the stream's format, from `STREAM_GENERATIONS`.
    """
    group: dict[str, Any] = {"name": cursor.string(), "last_delivered_id": _id(cursor), "consumers": []}
    read = cursor.length() if generation >= 2 else _UNKNOWN_COUNT
    group["entries_read"] = None if read == _UNKNOWN_COUNT else read
    pending: dict[bytes, list[Any]] = {}
    for _ in range(cursor.count()):
        entry_id = _raw_id(cursor)
        pending[entry_id] = [entry_id, b"", int.from_bytes(cursor.take(8), "little"), cursor.length()]
    for _ in range(cursor.count()):
        group["consumers"].append(consumer := cursor.string())
        cursor.skip(16 if generation >= 3 else 8)
        for _ in range(cursor.count()):
            with _damage(cursor, "a consumer's list of pending entries", cursor.at):
                pending.get(_raw_id(cursor), [])[1] = consumer
    if generation >= 5:  # entries that were handed back by XNACK, which have no consumer
        cursor.skip(16 * cursor.length())
    return group | {"pending": list(pending.values())}
