"""A dump file, read once from start to end."""

import mmap
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import BinaryIO

import anycrc

from remedis.rdb.cursor import Damaged, DumpCursor
from remedis.rdb.memory import Model, allocated, string_size
from remedis.rdb.values import BLOBS, DumpValueReader, Value

_NEWEST = {b"REDIS": 14, b"VALKEY": 80}
# For a dump that does not name its writer: the first release with its format.
_FIRST_RELEASES = {10: (7, 0), 11: (7, 2), 12: (7, 4), 13: (8, 6), 14: (8, 8), 80: (9, 0)}
_PAGE = 8192
# Opcodes that only lengths follow: the tables' sizes, a slot's sizes, and a key's idle time (0x6B in Redis Enterprise).
_LENGTHS_AFTER = {0xFB: 2, 0xF4: 3, 0xF8: 1, 0x6B: 1}
_WINDOW = 8 * 2**20
_SHORT = 2**14


@dataclass(frozen=True, slots=True)
class Key:
    """A key of a dump that is described in full."""

    db: int
    name: bytes
    value: Value  # its size includes the key's own
    expires_at: int | None


@dataclass(slots=True)
class DumpPage:
    """Consecutive keys of one database. Only the big ones get a record of their own."""

    db: int
    names: list[bytes] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    with_ttl: list[int] = field(default_factory=list)  # indexes into `names`
    big: list[Key] = field(default_factory=list)


@cache
def _value_costs() -> list[list[int]]:
    """Return the bytes in memory of a one-string value, as a table indexed by RDB type code and then by length.

    A look-up outside the table raises IndexError, which ends `Dump._skim`.
    """
    strings = [string_size(length) for length in range(_SHORT)]
    blobs = [allocated(length) for length in range(_SHORT)]
    return [blobs if code in BLOBS else [] if code else strings for code in range(max(BLOBS) + 1)]


class Dump:
    """An RDB file, read from start to end in bounded memory."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        """Map the file and read its header. Raise Damaged if it is empty, or no plain file, or no dump."""
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Damaged(f"{name} is not a plain file; save the dump to one first")
        if not status.st_size:
            raise Damaged(f"{name}: at offset 0: the file is empty")
        self.size = status.st_size
        self.warnings: list[str] = []
        self.is_checksummed = False  # whether a checksum has vouched for it, which is known at its end
        self.facts: dict[bytes, bytes] = {}  # what the dump says of itself
        self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._cursor = DumpCursor(self._data, name)
        self._crc = anycrc.Model("CRC64-REDIS")
        self._checksum = self._summed = 0
        self._read_header()
        self._choose_model()
        self._value_costs = _value_costs()

    @property
    def position(self) -> int:
        """The offset in the file up to which it has been read."""
        return self._cursor.at

    @property
    def saved_at_ms(self) -> int | None:
        """When the dump was saved, in milliseconds since 1970, if it says."""
        return int(seconds) * 1000 if re.fullmatch(rb"\d{1,11}", seconds := self.facts.get(b"ctime", b"")) else None

    def pages(self, detail_from: int) -> Iterator[DumpPage]:
        """Yield the dump's keys, a page at a time. Raise Damaged for bad data, or at the end for a wrong checksum.

        Keys that take at least `detail_from` bytes of memory are also described in full, in the page's `big`.
        """
        cursor = self._cursor
        page = DumpPage(0)
        expires_at = None
        while True:
            if expires_at is None:
                self._skim(page, detail_from)
            start = cursor.at
            code = cursor.byte()
            if code in (0xFE, 0xFF) or len(page.names) >= _PAGE or start - self._summed > _WINDOW:
                self._sum_up_to(start)
                yield page
                page = DumpPage(page.db)
            if code == 0xFF:
                self._check_ending()
                return
            if code == 0xFE:
                page.db = cursor.length()
                if page.db >= 2**31:
                    raise cursor.damaged(f"there is no database {page.db:,}", start)
            elif code in (0xFC, 0xFD):
                expires_at = int.from_bytes(cursor.take(8 if code == 0xFC else 4), "little", signed=True)
                expires_at *= 1 if code == 0xFC else 1000
            elif not self._skip_opcode(code):
                self._read_key(code, page, expires_at, detail_from)
                expires_at = None

    def _skim(self, page: DumpPage, detail_from: int) -> None:
        """Add consecutive keys whose value is one string or compact blob to the page, and move the cursor past them.

        It stops at a key of `detail_from` bytes or more, at any other kind of key, or when the page is full.
        Most of a dump is such keys, so this is the fast path.
        """
        data = self._data
        at = self._cursor.at
        names = page.names
        sizes = page.sizes
        key_costs, value_costs = self._key_costs, self._value_costs
        # Another type, a long name or value, or the end of the file: `_read_key` tells which.
        with suppress(IndexError):
            for index in range(len(names), _PAGE):
                code = data[at]
                here = at
                timed = code == 0xFC
                if timed:
                    here += 9
                    code = data[here]
                if code >= 0xF8:
                    here = _after_eviction_data(data, here)
                    code = data[here]
                length = data[here + 1]
                start = here + 2
                if length >= 0x40:
                    length, start = _short_length(data, here + 1)
                end = start + length
                first = data[end]
                if first < 0x40:
                    size = value_costs[code][first]
                    after = end + 1 + first
                else:
                    size, after = _other_value(data, end, code, value_costs[code])
                size += key_costs[length]
                if size >= detail_from:
                    break
                names.append(data[start:end])
                sizes.append(size)
                if timed:
                    page.with_ttl.append(index)
                at = after
        self._cursor.skip(at - self._cursor.at)

    def _read_key(self, code: int, page: DumpPage, expires_at: int | None, detail_from: int) -> None:
        """Read one key of RDB type `code`, and add its name, its estimated size and whether it has a TTL to the page.

        A key of at least `detail_from` bytes also gets a full record in `page.big`. Raise Damaged for an unknown type.
        """
        cursor = self._cursor
        start = self._cursor.at - 1
        if code > 28 or code in (6, 8):
            raise self._unknown(code, start)
        name = cursor.string()
        value_start = cursor.at
        if not (value := self._values.read(code, detail=False)):
            raise self._unknown(code, start)
        key_cost = self._values.model.key(len(name))
        if value.size + key_cost >= detail_from:
            if code in BLOBS or value.encoding in ("quicklist", "listpackex"):
                cursor.at = value_start
                value = self._values.read(code, detail=True) or value
            page.big.append(Key(page.db, name, value, expires_at))
        value.size += key_cost
        if expires_at is not None:
            page.with_ttl.append(len(page.names))
        page.names.append(name)
        page.sizes.append(value.size)

    def _unknown(self, code: int, at: int) -> Damaged:
        """Return the Damaged error for an RDB type `code`, found at offset `at`, that remedis cannot read."""
        if code == 6:
            return self._cursor.damaged("module data from before Redis 4.0 can be read only by its module", at)
        cause = "newer than this remedis" if self._too_new else "damaged"
        return self._cursor.damaged(f"there is no value type {code}; the file is {cause}", at)

    def _skip_opcode(self, code: int) -> bool:
        """Move past the data of a metadata opcode, such as AUX, a function or a key's idle time, and return True.

        An AUX field is noted in `facts`. Return False, having read nothing, for any other code.
        """
        cursor = self._cursor
        match code:
            case 0xFA:
                self._note_fact(cursor.string(), cursor.string())
            case 0xF9:  # the key's frequency
                cursor.skip(1)
            case 0xF7:  # a module's own data
                cursor.lengths(3)
                self._values.skip_module_data()
            case 0xF6:  # a function, as the release candidates of 7.0 wrote it
                cursor.string_lengths(2)
                cursor.string_lengths(1 + bool(cursor.length()))
            case 0xF5:  # a library of functions
                cursor.skip_string()
            case 0xF3 if self._engine == b"VALKEY":  # an import of slots that is under way
                cursor.skip_string()
                cursor.lengths(2 * cursor.count())
            case 0xF3:  # what modules have attached to the key
                for _ in range(cursor.count()):
                    cursor.skip(4)
                    self._values.skip_module_data()
            case _:
                cursor.lengths(_LENGTHS_AFTER.get(code, 0))
                return code in _LENGTHS_AFTER
        return True

    def _note_fact(self, name: bytes, value: bytes) -> None:
        """Store an AUX field in `facts` if it is the server's version or the dump's time, and not yet known.

        Then choose the memory model again, since it depends on the version.
        """
        if name in (b"redis-ver", b"valkey-ver", b"ctime") and name not in self.facts:
            self.facts[name] = value
            self._choose_model()

    def _read_header(self) -> None:
        """Read the engine and the RDB version. Raise Damaged if it is no RDB file, and warn of a newer version."""
        start = self._data[:9]
        if not (header := re.fullmatch(rb"(REDIS|VALKEY)(\d+)", start)):
            hint = "; unpack it with gunzip first" if start.startswith(b"\x1f\x8b") else ""
            raise self._cursor.damaged(f"not an RDB file, which starts with REDIS or VALKEY and a version{hint}")
        self._cursor.skip(9)
        self._engine, self._version = header[1], int(header[2])
        self._too_new = self._version > _NEWEST[self._engine]
        if self._too_new:
            self.warnings.append(f"RDB version {self._version} is newer than any that this remedis knows")

    def _choose_model(self) -> None:
        """Choose how to estimate memory, by the release that wrote the dump, or else by its RDB version."""
        stated = self.facts.get(b"valkey-ver") or self.facts.get(b"redis-ver", b"")
        version = tuple(map(int, re.findall(rb"\d{1,4}", stated)[:3]))
        if not version or version[0] > 100:  # a development build calls itself 255.255.255
            version = _FIRST_RELEASES.get(self._version, (8, 8) if self._too_new else (6, 0))
        model = Model(self._engine == b"VALKEY" or b"valkey-ver" in self.facts, version)
        self._values = DumpValueReader(self._cursor, model, valkey_format=self._engine == b"VALKEY")
        self._key_costs = [model.key(length) for length in range(512)]

    def _sum_up_to(self, end: int) -> None:
        """Extend the checksum up to the offset `end`, and release the mapped memory of the bytes before it."""
        while self._summed < end:
            start = self._summed
            stop = min(end, self._summed + _WINDOW)
            self._checksum = self._crc.calc(self._data[start:stop], self._checksum)
            behind = max(0, start - start % mmap.PAGESIZE - _WINDOW)  # a fault maps the pages around it back in
            self._data.madvise(mmap.MADV_DONTNEED, behind, stop - behind)
            self._summed = stop

    def _check_ending(self) -> None:
        """Raise Damaged if the dump's checksum is wrong, and add a warning if it has none or bytes follow it.

        In an RDB version that is newer than remedis knows, a wrong checksum is only a warning.
        It reads the stored checksum, and sets `is_checksummed` if that matches.
        """
        cursor = self._cursor
        if self._version >= 5:
            self._sum_up_to(end := cursor.at)
            stored = int.from_bytes(cursor.take(8), "little")
            self.is_checksummed = stored == self._checksum
            if not stored:
                self.warnings.append("it was saved without a checksum, so damage may go unseen")
            elif stored != self._checksum and self._too_new:
                self.warnings.append("its checksum does not match: it is damaged, or that version sums differently")
            elif stored != self._checksum:
                raise cursor.damaged(f"the checksum is {stored:016x}, but the data gives {self._checksum:016x}", end)
        if cursor.at < self.size:
            self.warnings.append(
                f"{self.size - cursor.at:,} bytes after the dump were not read; is it an append-only file?"
            )


def _after_eviction_data(data: mmap.mmap, at: int) -> int:
    """Return the offset after the LFU or LRU opcode at `at` and its data. Raise IndexError for any other opcode.

    A server that evicts stores each key's frequency or idle time before the key.
    """
    if data[at] == 0xF9:
        return at + 2
    if data[at] != 0xF8 or data[at + 1] > 0x80:
        raise IndexError
    return at + (2, 3, 6)[data[at + 1] >> 6]


def _short_length(data: mmap.mmap, at: int) -> tuple[int, int]:
    """Return the RDB length of one or two bytes at `at`, and the offset after it. Raise IndexError for any other."""
    first = data[at]
    if first >= 0x80:
        raise IndexError
    return (first, at + 1) if first < 0x40 else ((first & 0x3F) << 8 | data[at + 1], at + 2)


def _other_value(data: mmap.mmap, at: int, code: int, costs: Sequence[int]) -> tuple[int, int]:
    """Return the memory size and end offset of a value that is an integer, is compressed, or has 64 bytes or more.

    `costs` has the memory size for each length. Raise IndexError for a value that the fast path cannot size.
    """
    first = data[at]
    if first >> 6 == 1:
        length = (first & 0x3F) << 8 | data[at + 1]
        return costs[length], at + 2 + length
    if 0xC0 <= first <= 0xC2 and code == 0:
        return 0, at + (2, 3, 5)[first - 0xC0]
    if first != 0xC3:
        raise IndexError
    compressed, at = _short_length(data, at + 1)
    whole, at = _short_length(data, at)
    return costs[whole], at + compressed
