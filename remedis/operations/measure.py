"""How much memory keys take, found without a stall.

MEMORY USAGE looks at five elements unless told otherwise, and can then be twenty times out. Looking at all of
them is a stall. So each key is asked again with a larger sample, for as long as it may be larger than the last.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from remedis.fleet.keyspace import Keyspace
from remedis.operations.events import Progress
from remedis.rdb.memory import Model
from remedis.server.connection import Server
from remedis.server.wire import Command, ErrorReply
from remedis.text import show

SAMPLES = (32, 512, 4096)
_LEAST_ELEMENT = 24  # bytes; no element of a sampled encoding takes less
_STRIDE = 3
_LEAST_READ = 50_000  # elements
_MOST_READ = 256 * 2**20  # bytes
_PRECISION = 0.015  # the standard error that ends a walk
_LIST_REACH = 128 * 2**20  # bytes from either end
_WINDOW_BYTES = 2**18


class Scales:
    def __init__(self, where: Keyspace | Server) -> None:
        self._where = where
        self._sizes = [where.session.batch_size(start=max(16, samples), limit=2**16) for samples in SAMPLES]

    def screen(self, keys: Sequence[bytes]) -> list[int | None]:
        """The cheapest look: exact for strings, and rough for collections. None for a key that is gone."""
        return self.ask(("MEMORY", "USAGE"), keys)

    def ask(self, prefix: Command, keys: Sequence[bytes], suffix: Command = ()) -> list[int | None]:
        """A quick command on each key, in batches."""
        size = self._sizes[0]
        found: list[int | None] = []
        while len(found) < len(keys):
            batch = keys[len(found) : len(found) + size.value]
            found += self._each(prefix, batch, suffix)
            size.observe(self._where.spent, len(batch))
        return found

    def weigh(self, keys: Sequence[bytes]) -> list[int]:
        """Exact up to SAMPLES[-1] elements, or as many nodes of a list or stream; 0 for a key that is gone."""
        found = [size or 0 for size in self.ask(("MEMORY", "USAGE"), keys, ("SAMPLES", SAMPLES[0]))]
        for last, samples, size in zip(SAMPLES, SAMPLES[1:], self._sizes[1:], strict=False):
            if max(found, default=0) <= last * _LEAST_ELEMENT:
                break
            unsure = [index for index, known in enumerate(found) if known > last * _LEAST_ELEMENT]
            while unsure:
                batch: list[int] = []
                weight = 0
                while unsure and weight < size.value:
                    batch.append(unsure.pop())
                    weight += min(samples, found[batch[-1]] // _LEAST_ELEMENT)
                replies = self._each(("MEMORY", "USAGE"), [keys[i] for i in batch], ("SAMPLES", samples))
                size.observe(self._where.spent, weight)
                for index, reply in zip(batch, replies, strict=True):
                    found[index] = reply or 0
        return found

    def _each(self, prefix: Command, keys: Sequence[bytes], suffix: Command) -> list[int | None]:
        if isinstance(self._where, Keyspace):
            return self._where.each(prefix, keys, suffix)
        # To one node, a key that has moved to another is gone.
        replies = self._where.each(prefix, keys, suffix, allow=("MOVED", "ASK"))
        if ErrorReply not in map(type, replies):
            return replies
        return [None if isinstance(reply, ErrorReply) else reply for reply in replies]


@dataclass(frozen=True)
class Weight:
    size: int
    largest: int | None = None  # the longest element that was seen, if elements were read


def weigh_closely(
    server: Server, key: bytes, kind: str, length: int, sampled: int
) -> Generator[Progress, None, Weight]:
    """Improve on `Scales.weigh` for a key with more elements than it samples."""
    samples, size = SAMPLES[-1], sampled
    # Some servers know a key's size at once, and a list has few nodes: go on while asking stays cheap.
    while samples < length and kind != "string":
        size = server.call("MEMORY", "USAGE", key, "SAMPLES", samples) or 0
        if server.spent * _STRIDE > server.session.budget:
            return (yield from _walk(server, key, kind, length, size)) if kind in _WALKS else Weight(size)
        samples *= _STRIDE
        yield Progress(f"measuring {show(key)}")
    return Weight(size if samples == SAMPLES[-1] else server.call("MEMORY", "USAGE", key, "SAMPLES", samples) or 0)


def _walk(server: Server, key: bytes, kind: str, length: int, sampled: int) -> Generator[Progress, None, Weight]:
    """Read elements from all over the key, until their mean size is known well enough."""
    model = Model(server.release.engine == "valkey", server.release.version)
    seen = largest = 0
    total = squares = 0.0
    for windows, elements in enumerate(_WALKS[kind](server, key, kind, length, sampled), 1):
        lengths = list(map(len, elements))
        shapes = Counter(zip(lengths[::2], lengths[1::2], strict=True) if kind == "hash" else zip(lengths))
        if number := shapes.total():
            weight = sum(model.element(kind, *shape) * times for shape, times in shapes.items())
            seen, total, squares = seen + number, total + weight, squares + weight**2 / number
            largest = max(largest, *lengths)
        yield Progress(f"measuring {show(key)}", seen, length, "elements")
        relative_variance = (squares * seen / total**2 - 1) / windows if total else 1.0
        if total > _MOST_READ or (seen >= _LEAST_READ and windows >= 64 and relative_variance < _PRECISION**2):
            break
    if not seen:
        return Weight(sampled)
    return Weight(int(total / seen * length) + (0 if kind == "list" else model.table(length)), largest)


def _by_scan(server: Server, key: bytes, kind: str, length: int, sampled: int) -> Iterator[list[bytes]]:
    """A hash table's order is random, so any part of a scan is a fair sample."""
    size, cursor = server.session.batch_size(limit=1024), b"0"
    while True:
        cursor, elements = server.call("HSCAN" if kind == "hash" else "SSCAN", key, cursor, "COUNT", size.value)
        size.observe(server.spent, size.value)
        yield elements
        if cursor == b"0":
            return


def _by_position(server: Server, key: bytes, kind: str, length: int, sampled: int) -> Iterator[list[bytes]]:
    """Windows in an order that covers the whole key evenly at every stage."""
    # Reaching the middle of a huge list is a stall in itself, so only its two ends are sampled.
    reach = length * _LIST_REACH // max(sampled, 1) if kind == "list" else length
    width = max(1, min(256, _WINDOW_BYTES * length // max(sampled, 1)))
    windows = -(-min(length, 2 * reach) // width)
    bits, size = windows.bit_length(), server.session.batch_size(limit=width)
    for turn in range(1 << bits):
        if (window := int(f"{turn:0{bits}b}"[::-1], 2)) < windows:
            start = window * width + (max(0, length - 2 * reach) if window * width >= reach else 0)
            yield server.call("LRANGE" if kind == "list" else "ZRANGE", key, start, start + size.value - 1)
            size.observe(server.spent, size.value)


_WALKS = {"hash": _by_scan, "set": _by_scan, "list": _by_position, "zset": _by_position}
