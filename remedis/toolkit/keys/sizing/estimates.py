"""The sizes of keys on a server without MEMORY USAGE: each one's length, times the size of a few of its elements."""

from collections.abc import Sequence

from remedis.core.errors import CommandError, Failure
from remedis.keyspace.keyspace import Readable
from remedis.server.pacing import Batches
from remedis.toolkit.keys.key_types import KeyInfo, describe
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import Reads, run_together
from remedis.toolkit.keys.reading.values import ValueReader, size_of

_KEY_OVERHEAD = 56  # bytes
_ELEMENT_OVERHEAD = {"list": 2, "stream": 12, "set": 32, "hash": 48, "zset": 80}
_SAMPLE = 8
_KEYS_AT_ONCE = 16  # each reply may use the whole budget of bytes


def estimate_sizes(
    where: Readable, batches: Batches, keys: Sequence[bytes], *, may_read_keys: bool
) -> list[int | None]:
    """Return each key's size in bytes without MEMORY USAGE, from its length and a few of its elements.

    A key that is gone gives None. One that cannot be sized gives 1, as all do without `may_read_keys`.
    """
    described = describe(where, batches, keys, lengths=may_read_keys)
    collections = [info for info in described if info.length and info.type in _ELEMENT_OVERHEAD]
    reader = ValueReader(where)
    element_sizes = {}
    for some in where.session.batches(start=4, limit=_KEYS_AT_ONCE).split(collections):
        for info, mean in zip(some, run_together(where, [_mean_element(reader, info) for info in some]), strict=True):
            if isinstance(mean, Failure) and not isinstance(mean, CommandError):
                raise mean
            element_sizes[info.key] = _ELEMENT_OVERHEAD[info.type] + (mean if isinstance(mean, int) else 0)
    sizes: list[int | None] = []
    for key, kind, length in described:
        if length is None or kind == "none":
            sizes.append(None if kind == "none" else 1)
        else:
            sizes.append(_KEY_OVERHEAD + len(key) + length * element_sizes.get(key, 1))
    return sizes


def _mean_element(reader: ValueReader, info: KeyInfo) -> Reads[int]:
    """Return the mean bytes of a few of a key's elements, or the size of one that is too large to read."""
    key, kind, _ = info
    try:
        if kind in ("hash", "set"):
            _, items = yield from reader.next_names(key, kind, b"0", b"*", _SAMPLE)
        elif kind == "stream":
            items = yield from reader.next_entries(key, b"-", b"+", _SAMPLE)
        else:
            items = yield from reader.next_range(key, kind, 0, _SAMPLE)
    except ElementTooLarge as too_large:
        return too_large.size
    values = (yield from reader.value_sizes(key, items)) if kind == "hash" and items else None
    return (size_of(items) + sum(values or ())) // max(1, len(items))
