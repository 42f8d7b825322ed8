"""How much memory a trim would free. A key's elements may differ in size, so some of those that go are looked at."""

from statistics import fmean

from remedis.core.errors import CommandError
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.reading.values import ValueReader, size_of
from remedis.toolkit.keys.removal.groups import GroupRemoval, OrphanRemoval
from remedis.toolkit.keys.removal.key_removal import KeyRemoval
from remedis.toolkit.keys.removal.ordered import EndRemoval, ScoreRemoval
from remedis.toolkit.keys.removal.scanned import ScanRemoval

_WORTH_SAMPLING = 64 * 1024  # bytes
_PLACES = 24
_ELEMENT_OVERHEAD = {"list": 3, "stream": 12, "set": 28, "hash": 32, "zset": 85}  # bytes, about
_PENDING_ENTRY = 85  # bytes, about
_CLOSE = 1.4  # a sample that is within this factor of the key's mean shows that its elements are alike


def would_free(reader: ValueReader, removal: KeyRemoval, size: int) -> int:
    """Estimate the bytes that a removal would free from a key of `size` bytes. It may read sample elements.

    `removal.removed` must already hold the number of elements that would go.
    """
    if isinstance(removal, GroupRemoval | OrphanRemoval):
        return min(size, removal.removed * _PENDING_ENTRY)
    table = _lasting_table(removal, size)
    size -= table
    in_proportion = size * removal.removed // max(removal.before, 1)
    if size < _WORTH_SAMPLING or not removal.length:
        return in_proportion
    try:
        going, staying = _sample(reader, removal)
    except CommandError:  # the key has just been replaced, or this user may not read it
        return in_proportion
    if not going:
        return in_proportion
    overhead = _ELEMENT_OVERHEAD[removal.type] - table // max(removal.before, 1)
    by_sample = removal.removed * (fmean(going) + overhead)
    if staying and 1 / _CLOSE < (fmean(going) + overhead) / (fmean(staying) + overhead) < _CLOSE:
        return in_proportion
    if staying and by_sample > removal.length * (fmean(staying) + overhead) * 10:
        return max(int(by_sample), size - int(removal.length * (fmean(staying) + overhead)))
    if not staying and 1 / _CLOSE < by_sample / max(in_proportion, 1) < _CLOSE:
        return (in_proportion + int(by_sample)) // 2  # its table may or may not shrink with it
    return int(by_sample)


def _lasting_table(removal: KeyRemoval, size: int) -> int:
    """Return the bytes of a key's hash table that a removal does not free.

    Valkey's table shrinks only later, as the key is used. It has buckets of 64 bytes for seven elements each.
    """
    is_valkey = removal.keyspace.primary_of(removal.key).release.engine == "valkey"
    if not is_valkey or removal.type in ("list", "stream") or size < _WORTH_SAMPLING:
        return 0
    buckets = 1 << (removal.before // 7).bit_length()
    return min(size // 2, 64 * buckets) if removal.length else 0


def _sample(reader: ValueReader, removal: KeyRemoval) -> tuple[list[int], list[int]]:
    """Return (sizes of some elements that go, sizes of some that stay), in bytes.

    A list is empty where its sizes cannot be had cheaply.
    """
    key, names = removal.key, removal.samples
    if isinstance(removal, ScanRemoval):
        values = run_reads(removal.keyspace, reader.value_sizes(key, names)) if removal.type == "hash" else None
        return [len(name) + value for name, value in zip(names, values or [0] * len(names), strict=True)], []
    if not isinstance(removal, EndRemoval | ScoreRemoval):
        return [], []
    head = removal.removed if removal.side == "head" else removal.length
    first, second = _sizes(reader, removal, 0, head), _sizes(reader, removal, head, removal.before - head)
    return (first, second) if removal.side == "head" else (second, first)


def _sizes(reader: ValueReader, removal: KeyRemoval, start: int, count: int) -> list[int]:
    """Read up to 24 elements of the removal's key, and return their sizes in bytes.

    They are spread evenly over the `count` elements that begin at the index `start`.
    """
    sizes: list[int] = []
    for index in sorted({start + count * (2 * place + 1) // (2 * _PLACES) for place in range(_PLACES)}):
        try:
            sizes += map(size_of, reader.range(removal.key, removal.type, index, 1))
        except ElementTooLarge as too_large:
            sizes.append(too_large.size)
    return sizes
