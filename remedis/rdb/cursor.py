"""Lengths and strings: what everything in a dump is made of."""

import mmap

import lzf

from remedis.core.errors import UsageError

_INTEGER_WIDTHS = {0xC0: 1, 0xC1: 2, 0xC2: 4}
_LZF = 0xC3
_MOST_EXPANSION = 100  # LZF turns three bytes into 264 at most


class Damaged(UsageError):
    """The dump cannot be read on from here."""


class DumpCursor:
    """A reading position in a dump. A length that points past the end is refused before anything is allocated."""

    def __init__(self, data: mmap.mmap, name: str) -> None:
        self.data = data
        self.name = name
        self.at = 0

    def damaged(self, cause: str, at: int | None = None) -> Damaged:
        """Return a Damaged error with the file's name, the offset `at` (by default the cursor's) and the cause."""
        return Damaged(f"{self.name}: at offset {self.at if at is None else at:d}: {cause}")

    def skip(self, size: int) -> None:
        """Move past `size` bytes, and raise Damaged if the file ends before that."""
        if size > len(self.data) - self.at:
            raise self.damaged(
                f"the file ends {size - len(self.data) + self.at:,} bytes short; it is truncated or damaged"
            )
        self.at += size

    def take(self, size: int) -> bytes:
        """Return the next `size` bytes, and move past them."""
        self.skip(size)
        return self.data[self.at - size : self.at]

    def byte(self) -> int:
        """Return the next byte, and move past it."""
        return self.take(1)[0]

    def length(self) -> int:
        """Read a number in RDB's length encoding. Raise Damaged if none starts here."""
        first = self.byte()
        if first < 0x80:
            return first if first < 0x40 else (first & 0x3F) << 8 | self.byte()
        if first > 0x81:
            raise self.damaged(f"0x{first:02x} does not start a length", self.at - 1)
        return int.from_bytes(self.take(4 if first == 0x80 else 8))

    def lengths(self, number: int) -> None:
        """Move past so many encoded lengths."""
        for _ in range(number):
            self.length()

    def count(self) -> int:
        """Read and return a number of elements. Raise Damaged if fewer bytes than that are left in the file."""
        start = self.at
        number = self.length()
        if number > len(self.data) - self.at:
            raise self.damaged(
                f"{number:,} elements cannot fit in the rest of the file; it is truncated or damaged", start
            )
        return number

    def string(self) -> bytes:
        """Read a string. One that is stored as an integer gives its digits, and a compressed one is unpacked."""
        start = self.at
        first = self.data[self.at] if self.at < len(self.data) else self.byte()
        if first < 0x40 and (end := start + 1 + first) <= len(self.data):  # most strings are this short
            self.at = end
            return self.data[start + 1 : end]
        self.at += 1
        if width := _INTEGER_WIDTHS.get(first):
            return b"%d" % int.from_bytes(self.take(width), "little", signed=True)
        if first != _LZF:
            self.at = start
            return self.take(self.length())
        packed, size = self._compressed(start)
        try:
            unpacked: bytes | None = lzf.decompress(self.take(packed), size)
        except ValueError:
            unpacked = None
        if unpacked is None or len(unpacked) != size:
            raise self.damaged("compressed data is damaged", start)
        return unpacked

    def skip_string(self) -> int:
        """Skip a string without unpacking it, and return its length."""
        start = self.at
        first = self.byte()
        if first < 0x40:
            self.skip(first)
            return first
        if first == _LZF:
            packed, size = self._compressed(start)
            self.skip(packed)
            return size
        self.at = start
        if first in _INTEGER_WIDTHS:
            return len(self.string())
        self.skip(size := self.length())
        return size

    def string_lengths(self, number: int, gap: int = 0) -> list[int]:
        """Skip `number` strings, each followed by `gap` bytes, and return their lengths.

        The length of a string that is stored as an integer is an estimate. This is the hot loop for big keys.
        """
        data = self.data
        at = self.at
        step = 1 + gap
        found: list[int] = []
        note = found.append
        try:
            for _ in range(number):
                first = data[at]
                if first < 0x40:
                    at += first + step
                    note(first)
                elif first < 0x80:
                    size = (first & 0x3F) << 8 | data[at + 1]
                    at += size + step + 1
                    note(size)
                elif 0xC0 <= first <= 0xC2:  # an integer, which has about this many digits
                    at += (1, 2, 4)[first - 0xC0] + step
                    note((2, 5, 6)[first - 0xC0])
                elif first == _LZF and (packed := data[at + 1]) < 0x40 and (size := data[at + 2]) < 0x80:
                    wide = size >= 0x40
                    note((size & 0x3F) << 8 | data[at + 3] if wide else size)
                    at += packed + step + 2 + wide
                else:
                    self.at = at
                    note(self.skip_string())
                    at = self.at + gap
        except IndexError:
            at = max(at, len(data) + 1)
        self.skip(at - self.at)
        return found

    def _compressed(self, start: int) -> tuple[int, int]:
        """Read an LZF string's compressed and full sizes. Raise Damaged at offset `start` if they are impossible."""
        packed, size = self.length(), self.length()
        if not 0 < size <= min(packed * _MOST_EXPANSION, 2**32 - 1):
            raise self.damaged(f"{packed:,} compressed bytes cannot hold {size:,}", start)
        return packed, size
