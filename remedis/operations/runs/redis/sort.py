"""The keys that SORT reads through its BY and GET patterns. The server does not count them as the command's keys."""

import heapq
from collections.abc import Sequence

from remedis.framework.context import PlanContext
from remedis.toolkit.keys.sizing.sizer import KeySizer

_READ_ALL = {b"list": ("LRANGE", 0, -1), b"set": ("SMEMBERS",), b"zset": ("ZRANGE", 0, -1)}
_PAGE = 200  # keys that are measured at once


def bytes_behind_patterns(context: PlanContext, key: bytes, options: Sequence[bytes]) -> int:
    """Return about how many bytes a SORT of this small key, with these options, may read from other keys.

    It reads the key's elements, and measures the keys that they lead to. A hash counts as a whole.
    Under LIMIT, a GET pattern counts with only that many of its biggest keys.
    """
    patterns, limit = _patterns_and_limit(options)
    if not patterns or not (read := _READ_ALL.get(context.keyspace.call("TYPE", key))):
        return 0
    elements = context.keyspace.call(read[0], key, *read[1:])
    sizer = KeySizer(context.keyspace, may_read_keys=context.may_read_keys)
    total = 0
    for option, pattern in patterns:
        prefix, _, rest = pattern.partition(b"*")
        suffix, _, field = rest.partition(b"->")
        keys = [prefix + element + (suffix if field else rest) for element in elements]
        sizes = [size for at in range(0, len(keys), _PAGE) for size in sizer.measure(keys[at : at + _PAGE])]
        total += sum(heapq.nlargest(limit, sizes) if option == b"GET" and limit is not None else sizes)
    return total


def _patterns_and_limit(options: Sequence[bytes]) -> tuple[list[tuple[bytes, bytes]], int | None]:
    """Return each BY or GET with its pattern, if that has a star, and the count of LIMIT, or None for no bound."""
    patterns, limit = [], None
    words = iter(options)
    for option in map(bytes.upper, words):
        if option in (b"BY", b"GET") and b"*" in (pattern := next(words, b"")):
            patterns.append((option, pattern))
        elif option == b"STORE":
            next(words, b"")
        elif option == b"LIMIT":
            _, most = next(words, b""), next(words, b"")
            limit = int(most) if most.isdigit() else None
    return patterns, limit
