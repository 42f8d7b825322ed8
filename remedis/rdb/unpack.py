"""The entries of the compact encodings. Each function raises IndexError or ValueError on damage."""

import struct
from typing import Any

_LISTPACK_INTEGERS = {0xF1: 2, 0xF2: 3, 0xF3: 4, 0xF4: 8}
_ZIPLIST_INTEGERS = {0xC0: 2, 0xD0: 4, 0xE0: 8, 0xF0: 3, 0xFE: 1}
_END = 0xFF
_SMALL_NUMBERS = [b"%d" % number for number in range(128)]
_DELETED, _SAME_FIELDS = 1, 2  # flags of a stream's entry
_ID_PARTS = 2**64


def _number(raw: bytes) -> bytes:
    """Return a little-endian integer in decimal."""
    return b"%d" % int.from_bytes(raw, "little", signed=True)


def listpack(blob: bytes) -> list[bytes]:
    """Return the elements of a listpack, with numbers in decimal. Raise IndexError if it is damaged."""
    found: list[bytes] = []
    at = 6
    add = found.append
    while (first := blob[at]) != _END:
        if first < 0x80:
            add(_SMALL_NUMBERS[first])
            at += 2
        elif first < 0xC0:
            end = at + first - 0x7F
            add(blob[at + 1 : end])
            at = end + 1
        elif first < 0xE0:
            number = (first & 0x1F) << 8 | blob[at + 1]
            add(b"%d" % (number - (number >> 12) * 8192))
            at += 3
        elif width := _LISTPACK_INTEGERS.get(first):
            add(_number(blob[at + 1 : at + 1 + width]))
            at += width + 2
        elif first <= 0xF0:
            is_short = first < 0xF0
            length = (first & 0x0F) << 8 | blob[at + 1] if is_short else int.from_bytes(blob[at + 1 : at + 5], "little")
            size = length + (2 if is_short else 5)
            add(blob[at + size - length : at + size])
            # An entry ends with its own size, in seven bits to a byte.
            at += size + (1 if size < 128 else 2 + (size >= 16_383) + (size >= 2_097_151) + (size >= 268_435_455))
        else:
            raise IndexError
    return found


def ziplist(blob: bytes) -> list[bytes]:
    """Return the elements of a ziplist, with numbers in decimal. Raise IndexError if it is damaged."""
    found = []
    at = 10
    while blob[at] != _END:
        at += 5 if blob[at] == 0xFE else 1  # the size of the entry before
        first = blob[at]
        if first < 0x40:
            start = at + 1
            length = first
        elif first < 0x80:
            start = at + 2
            length = (first & 0x3F) << 8 | blob[at + 1]
        elif first < 0xC0:
            start = at + 5
            length = int.from_bytes(blob[at + 1 : at + 5])
        elif first in _ZIPLIST_INTEGERS or 0xF1 <= first <= 0xFD:
            start = at + 1
            length = _ZIPLIST_INTEGERS.get(first, 0)
        else:
            raise IndexError
        at = start + length
        raw = blob[start:at]
        found.append(raw if first < 0xC0 else _number(raw) if length else _SMALL_NUMBERS[first - 0xF1])
    return found


def zipmap(blob: bytes) -> list[bytes]:
    """Return the fields and values of a zipmap, in turn."""
    found: list[bytes] = []
    at = 1
    while (length := blob[at]) != _END:
        if length == 0xFE:
            length = int.from_bytes(blob[at + 1 : at + 5], "little")
            at += 4
        # A value has a count of spare bytes before it, and those bytes after it.
        start, spare = (at + 2, blob[at + 1]) if len(found) % 2 else (at + 1, 0)
        found.append(blob[start : start + length])
        at = start + length + spare
    return found


def intset(blob: bytes) -> list[bytes]:
    """Return the members of an intset in decimal. Raise IndexError if it is damaged."""
    width, count = (int.from_bytes(blob[start : start + 4], "little") for start in (0, 4))
    if width not in (2, 4, 8) or len(blob) != 8 + width * count:
        raise IndexError
    return [b"%d" % number for number in struct.unpack_from(f"<{count}{'hiq'[width // 4]}", blob, 8)]


def stream_node(first_id: bytes, words: list[bytes]) -> list[Any]:
    """Return the entries of one stream node as [id, [field, value, ...]], without the deleted ones.

    `words` is the node's unpacked listpack, whose IDs are relative to `first_id`.
    """
    milliseconds, sequence = int.from_bytes(first_id[:8]), int.from_bytes(first_id[8:])
    fields = words[3 : 3 + int(words[2])]
    entries = []
    at = 4 + len(fields)
    while at < len(words):
        flags = int(words[at])
        entry_id = (milliseconds + int(words[at + 1])) % _ID_PARTS, (sequence + int(words[at + 2])) % _ID_PARTS
        if flags & _SAME_FIELDS:
            end = at + 3 + len(fields)
            content = [word for pair in zip(fields, words[at + 3 : end], strict=True) for word in pair]
        else:
            end = at + 4 + 2 * int(words[at + 3])
            content = words[at + 4 : end]
        if not at < end < len(words) or not content:
            raise IndexError
        if not flags & _DELETED:
            entries.append([b"%d-%d" % entry_id, content])
        at = end + 1
    return entries
