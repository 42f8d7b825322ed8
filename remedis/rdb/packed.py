"""The compact encodings. Each function gives the length of every entry, and raises IndexError on damage."""

_LISTPACK_INTEGERS = {0xF1: 2, 0xF2: 3, 0xF3: 4, 0xF4: 8}
_ZIPLIST_INTEGERS = {0xC0: 2, 0xD0: 4, 0xE0: 8, 0xF0: 3, 0xFE: 1}
_END = 0xFF


def _digits(raw: bytes) -> int:
    """Return how many characters a little-endian integer has in decimal."""
    return len(str(int.from_bytes(raw, "little", signed=True)))


def listpack(blob: bytes) -> list[int]:
    """Return the length of each entry of a listpack. An integer counts as its decimal text."""
    return _equal_lengths(blob) or _each_length(blob)


def _equal_lengths(blob: bytes) -> list[int]:
    """Return the lengths of a listpack's entries if all are strings of one length under 4,096 bytes, and else [].

    Lists of ids are often like that. One slice then checks all their headers, with no loop.
    """
    first = blob[6]
    if 0x80 <= first < 0xC0:
        header = blob[6:7]
        length = first & 0x3F
    elif 0xE0 <= first < 0xF0:
        header = blob[6:8]
        length = int.from_bytes(header) & 0x0FFF
    else:
        return []
    size = len(header) + length
    stride = size + (1 if size < 128 else 2)
    count, rest = divmod(len(blob) - 7, stride)
    if rest or blob[-1] != _END:
        return []
    is_even = all(blob[at:-1:stride].count(byte) == count for at, byte in enumerate(header, start=6))
    return [length] * count if is_even else []


def _each_length(blob: bytes) -> list[int]:
    """Walk a listpack entry by entry, and return their lengths."""
    found = []
    at = 6
    while (first := blob[at]) != _END:
        if first < 0x80:
            size = 1
            length = len(str(first))
        elif first < 0xC0:
            length = first & 0x3F
            size = 1 + length
        elif first < 0xE0:
            number = (first & 0x1F) << 8 | blob[at + 1]
            size = 2
            length = len(str(number - (number >> 12) * 8192))
        elif first < 0xF0:
            length = (first & 0x0F) << 8 | blob[at + 1]
            size = 2 + length
        elif first == 0xF0:
            length = int.from_bytes(blob[at + 1 : at + 5], "little")
            size = 5 + length
        elif width := _LISTPACK_INTEGERS.get(first):
            size = 1 + width
            length = _digits(blob[at + 1 : at + 1 + width])
        else:
            raise IndexError
        found.append(length)
        # An entry ends with its own size, in seven bits to a byte.
        at += size + (1 if size < 128 else 2 + (size >= 16_383) + (size >= 2_097_151) + (size >= 268_435_455))
    return found


def ziplist(blob: bytes) -> list[int]:
    """Return the length of each entry of a ziplist. An integer counts as its decimal text."""
    found = []
    at = 10
    while blob[at] != _END:
        at += 5 if blob[at] == 0xFE else 1  # the size of the entry before
        first = blob[at]
        if first < 0xC0:
            header = (1, 2, 5)[first >> 6]
            length = int.from_bytes(
                blob[at + 1 : at + 5] if header == 5 else bytes([first & 0x3F]) + blob[at + 1 : at + header]
            )
            at += header + length
        elif width := _ZIPLIST_INTEGERS.get(first):
            length = _digits(blob[at + 1 : at + 1 + width])
            at += 1 + width
        elif 0xF1 <= first <= 0xFD:
            length = len(str(first - 0xF1))
            at += 1
        else:
            raise IndexError
        found.append(length)
    return found


def zipmap(blob: bytes) -> list[int]:
    """Return the length of each entry of a zipmap: a field, its value, the next field, and so on."""
    found: list[int] = []
    at = 1
    while (length := blob[at]) != _END:
        if length == 0xFE:
            length = int.from_bytes(blob[at + 1 : at + 5], "little")
            at += 4
        # A value has a count of spare bytes before it, and those bytes after it.
        at += 1 + length + (1 + blob[at + 1] if len(found) % 2 else 0)
        found.append(length)
    return found


def intset(blob: bytes) -> list[int]:
    """Return the length of each member of an intset as decimal text. Raise IndexError if it is damaged."""
    width, count = (int.from_bytes(blob[start : start + 4], "little") for start in (0, 4))
    if width not in (2, 4, 8) or len(blob) != 8 + width * count:
        raise IndexError
    return [_digits(blob[at : at + width]) for at in range(8, len(blob), width)]
