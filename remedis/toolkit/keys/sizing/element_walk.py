"""A closer look at one big key: its size from elements all over it."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from remedis.core.text import show
from remedis.framework.events import Progress
from remedis.rdb.memory import Model
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.sizing.sizer import SAMPLES

_STRIDE = 3
_LEAST_READ = 50_000  # elements
_MOST_READ = 256 * 2**20  # bytes
_PRECISION = 0.015  # the standard error that ends a walk
_LIST_REACH = 128 * 2**20  # bytes from either end
_WINDOW_BYTES = 2**18

# For each element: the length of its name, and for a hash that of its value too.
Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class KeySize:
    """The memory that a key takes."""

    size: int
    largest: int | None = None  # the longest element that was seen, if elements were read


def measure_closely(
    server: ReadOnlyServer, key: bytes, kind: str, length: int, sampled: int, *, may_read_keys: bool = True
) -> Generator[Progress, None, KeySize]:
    """Return a big key's size, by ever larger samples of MEMORY USAGE and, if need be, by reading elements.

    `length` is its number of elements. `sampled` is an earlier, rough size in bytes.
    Progress is yielded meanwhile. Without `may_read_keys`, the last sample stands and no element is read.
    """
    samples = SAMPLES[-1]
    size = sampled
    if kind == "string":
        return KeySize(size)
    # Some servers know a key's size at once, and a list has few nodes: go on while asking stays cheap.
    while True:
        (usage,) = server.pipeline([("MEMORY", "USAGE", key, "SAMPLES", samples)], allow=("ERR", "NOPERM"))
        if isinstance(usage, Exception):
            break
        size = usage or 0
        if samples >= length:
            return KeySize(size)
        if server.spent * _STRIDE > server.session.budget:
            break
        samples *= _STRIDE
        yield Progress(f"measuring {show(key)}")
    if kind not in _WALKS or not may_read_keys:
        return KeySize(size)
    try:
        return (yield from _walk(server, key, kind, length, size))
    except ElementTooLarge as too_large:
        return KeySize(max(size, too_large.size), too_large.size)


def _walk(
    server: ReadOnlyServer, key: bytes, kind: str, length: int, sampled: int
) -> Generator[Progress, None, KeySize]:
    """Return a key's estimated size, from elements all over it. Stop reading once their mean is known well enough.

    `length` is its number of elements. `sampled` is its rough size in bytes, which stands if none is read.
    Progress is yielded meanwhile. The result also has the size of the longest element that was seen.
    """
    model = Model(server.release.engine == "valkey", server.release.version)
    seen = largest = 0
    total = squares = 0.0
    for windows, shapes in enumerate(_WALKS[kind](server, key, kind, length, sampled), 1):
        if shapes:
            counted = Counter(shapes)
            weight = sum(model.element(kind, *shape) * times for shape, times in counted.items())
            seen = seen + len(shapes)
            total = total + weight
            squares = squares + weight**2 / len(shapes)
            largest = max(largest, *map(max, counted))
        yield Progress(f"measuring {show(key)}", seen, length, "elements")
        relative_variance = (squares * seen / total**2 - 1) / windows if total else 1.0
        if total > _MOST_READ or (seen >= _LEAST_READ and windows >= 64 and relative_variance < _PRECISION**2):
            break
    if not seen:
        return KeySize(sampled)
    return KeySize(int(total / seen * length) + (0 if kind == "list" else model.table(length)), largest)


def _by_scan(server: ReadOnlyServer, key: bytes, kind: str, length: int, sampled: int) -> Iterator[Shapes]:
    """Scan a hash or a set, and yield pages of sizes in bytes: (field, value) or (member,) for each element.

    A hash table's order is random, so any part of a scan is a fair sample.
    """
    reader = ValueReader(server)
    batches = server.session.batches(limit=1024)
    cursor = b"0"
    while True:
        with batches.batch() as batch:
            cursor, names = run_reads(server, reader.next_names(key, kind, cursor, b"*", batch.size))
            values = run_reads(server, reader.value_sizes(key, names)) if kind == "hash" else None
        if kind == "hash" and values is None:
            values = [len(value or b"") for value in reader.fields(key, names)]
        yield list(zip(map(len, names)) if values is None else zip(map(len, names), values, strict=True))
        if cursor == b"0":
            return


def _by_position(server: ReadOnlyServer, key: bytes, kind: str, length: int, sampled: int) -> Iterator[Shapes]:
    """Yield the sizes of a list's or sorted set's elements, one short range of indexes at a time.

    The ranges are spread evenly, so the caller may stop early. `sampled` is the key's rough size in bytes.
    """
    # Reaching the middle of a huge list is a stall in itself, so only its two ends are sampled.
    reach = length * _LIST_REACH // max(sampled, 1) if kind == "list" else length
    width = max(1, min(256, _WINDOW_BYTES * length // max(sampled, 1)))
    windows = -(-min(length, 2 * reach) // width)
    bits = windows.bit_length()
    reader = ValueReader(server)
    for turn in range(1 << bits):
        if (window := int(f"{turn:0{bits}b}"[::-1], 2)) < windows:
            start = window * width + (max(0, length - 2 * reach) if window * width >= reach else 0)
            pages = reader.range_pages(key, kind, start, width)
            yield [(len(item if kind == "list" else item[0]),) for page in pages for item in page]


_WALKS = {"hash": _by_scan, "set": _by_scan, "list": _by_position, "zset": _by_position}
