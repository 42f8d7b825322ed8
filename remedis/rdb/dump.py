"""A dump file, read once from start to end."""

import mmap
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import BinaryIO

import anycrc

from remedis.rdb.cursor import Cursor, Damaged
from remedis.rdb.memory import Model, allocated, string_size
from remedis.rdb.values import BLOBS, Value, ValueReader

_NEWEST = {b"REDIS": 14, b"VALKEY": 80}
# For a dump that does not name its writer: the first release with its format.
_FIRST_RELEASES = {10: (7, 0), 11: (7, 2), 12: (7, 4), 13: (8, 6), 14: (8, 8), 80: (9, 0)}
_PAGE = 8192
_WINDOW = 8 * 2**20
_SHORT = 2**14


@dataclass(frozen=True, slots=True)
class Key:
    db: int
    name: bytes
    value: Value  # its size includes the key's own
    expires_at: int | None


@dataclass(slots=True)
class Page:
    """Consecutive keys of one database. Only the big ones get a record of their own."""

    db: int
    names: list[bytes] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    with_ttl: list[int] = field(default_factory=list)  # indexes into `names`
    big: list[Key] = field(default_factory=list)


@cache
def _value_costs() -> list[list[int]]:
    """Sizes by type and length. A look-up outside these tables raises IndexError, which ends a skim."""
    strings = [string_size(length) for length in range(_SHORT)]
    blobs = [allocated(length) for length in range(_SHORT)]
    return [blobs if code in BLOBS else [] if code else strings for code in range(max(BLOBS) + 1)]


class Dump:
    def __init__(self, file: BinaryIO, name: str) -> None:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Damaged(f"{name} is not a plain file; save the dump to one first")
        if not status.st_size:
            raise Damaged(f"{name}: at offset 0: the file is empty")
        self.size = status.st_size
        self.warnings: list[str] = []
        self.facts: dict[bytes, bytes] = {}  # what the dump says of itself
        self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._cursor = Cursor(self._data, name)
        self._crc = anycrc.Model("CRC64-REDIS")
        self._checksum = self._summed = 0
        self._read_header()
        self._choose_model()
        self._value_costs = _value_costs()

    @property
    def position(self) -> int:
        return self._cursor.at

    @property
    def saved_at_ms(self) -> int | None:
        return int(seconds) * 1000 if re.fullmatch(rb"\d{1,11}", seconds := self.facts.get(b"ctime", b"")) else None

    def pages(self, detail_from: int) -> Iterator[Page]:
        """Keys of at least `detail_from` bytes are described in full. The checksum is checked at the end."""
        cursor, page, expires_at = self._cursor, Page(0), None
        while True:
            if expires_at is None:
                self._skim(page, detail_from)
            start, code = cursor.at, cursor.byte()
            if code in (0xFE, 0xFF) or len(page.names) >= _PAGE or start - self._summed > _WINDOW:
                self._sum_up_to(start)
                yield page
                page = Page(page.db)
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

    def _skim(self, page: Page, detail_from: int) -> None:
        """Take a run of small keys whose value is one string. Most of a dump is this, so it is all inline."""
        data, at, names, sizes = self._data, self._cursor.at, page.names, page.sizes
        key_costs, value_costs = self._key_costs, self._value_costs
        try:
            for index in range(len(names), _PAGE):
                here = at
                timed = (code := data[here]) == 0xFC
                if timed:
                    code = data[here := here + 9]
                if code >= 0xF8:  # the idle time or the frequency, where the server evicts
                    if code > 0xF9 or (code == 0xF8 and data[here + 1] > 0x80):
                        break
                    here += 2 if code == 0xF9 else (2, 3, 6)[data[here + 1] >> 6]
                    code = data[here]
                if (length := data[here + 1]) >= 0x40:
                    if length >= 0x80:
                        break
                    length = (length & 0x3F) << 8 | data[(here := here + 1) + 1]
                costs, end = value_costs[code], here + 2 + length
                if (first := data[end]) < 0x40:
                    size, after = costs[first], end + 1 + first
                elif first < 0x80:
                    first = (first & 0x3F) << 8 | data[end + 1]
                    size, after = costs[first], end + 2 + first
                elif 0xC0 <= first <= 0xC2 and not code:
                    size, after = 0, end + (2, 3, 5)[first - 0xC0]
                elif first == 0xC3:
                    spans, after = [], end + 1
                    for _ in "compressed", "whole":
                        wide = (first := data[after]) >= 0x40
                        spans.append((first - 0x40) << 8 | data[after + 1] if wide else first)
                        after += 1 + wide
                    if spans[0] >= _SHORT:
                        break
                    size, after = costs[spans[1]], after + spans[0]
                else:
                    break
                if (size := size + key_costs[length]) >= detail_from:
                    break
                names.append(data[here + 2 : end])
                sizes.append(size)
                if timed:
                    page.with_ttl.append(index)
                at = after
        except IndexError:
            pass  # another type, a long value or the end of the file: the careful path tells which
        self._cursor.skip(at - self._cursor.at)

    def _read_key(self, code: int, page: Page, expires_at: int | None, detail_from: int) -> None:
        cursor, start = self._cursor, self._cursor.at - 1
        if code > 28 or code in (6, 8):
            raise self._unknown(code, start)
        name, value_start = cursor.string(), cursor.at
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
        if code == 6:
            return self._cursor.damaged("module data from before Redis 4.0 can be read only by its module", at)
        cause = "newer than this remedis" if self._too_new else "damaged"
        return self._cursor.damaged(f"there is no value type {code}; the file is {cause}", at)

    def _skip_opcode(self, code: int) -> bool:
        cursor = self._cursor
        match code:
            case 0xFA:
                name, value = cursor.string(), cursor.string()
                if name in (b"redis-ver", b"valkey-ver", b"ctime") and name not in self.facts:
                    self.facts[name] = value
                    self._choose_model()
            case 0xFB:  # the sizes of the tables
                cursor.lengths(2)
            case 0xF9:  # the key's frequency
                cursor.skip(1)
            case 0xF8 | 0x6B:  # the key's idle time, as Redis and as Redis Enterprise write it
                cursor.length()
            case 0xF7:  # a module's own data
                cursor.lengths(3)
                self._values.skip_module_data()
            case 0xF6:  # a function, as the release candidates of 7.0 wrote it
                cursor.string_lengths(2)
                cursor.string_lengths(1 + bool(cursor.length()))
            case 0xF5:  # a library of functions
                cursor.skip_string()
            case 0xF4:  # a slot and its sizes
                cursor.lengths(3)
            case 0xF3 if self._engine == b"VALKEY":  # an import of slots that is under way
                cursor.skip_string()
                cursor.lengths(2 * cursor.count())
            case 0xF3:  # what modules have attached to the key
                for _ in range(cursor.count()):
                    cursor.skip(4)
                    self._values.skip_module_data()
            case _:
                return False
        return True

    def _read_header(self) -> None:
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
        stated = self.facts.get(b"valkey-ver") or self.facts.get(b"redis-ver", b"")
        version = tuple(map(int, re.findall(rb"\d{1,4}", stated)[:3]))
        if not version or version[0] > 100:  # a development build calls itself 255.255.255
            version = _FIRST_RELEASES.get(self._version, (8, 8) if self._too_new else (6, 0))
        model = Model(self._engine == b"VALKEY" or b"valkey-ver" in self.facts, version)
        self._values = ValueReader(self._cursor, model, valkey_format=self._engine == b"VALKEY")
        self._key_costs = [model.key(length) for length in range(512)]

    def _sum_up_to(self, end: int) -> None:
        """Add to the checksum, and give the pages that are done with back to the system."""
        while self._summed < end:
            start, stop = self._summed, min(end, self._summed + _WINDOW)
            self._checksum = self._crc.calc(self._data[start:stop], self._checksum)
            behind = max(0, start - start % mmap.PAGESIZE - _WINDOW)  # a fault maps the pages around it back in
            self._data.madvise(mmap.MADV_DONTNEED, behind, stop - behind)
            self._summed = stop

    def _check_ending(self) -> None:
        cursor = self._cursor
        if self._version >= 5:
            self._sum_up_to(end := cursor.at)
            stored = int.from_bytes(cursor.take(8), "little")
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
