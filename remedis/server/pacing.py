"""Batches that follow the time a server really spends, and never exceed a budget of bytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

T = TypeVar("T")

MAX_BATCH_BYTES = 256 * 1024
BYTES_PER_ELEMENT = 256  # a bigger value counts as several elements
# Aim below the budget: the next batch is an estimate, and servers are noisy.
AIM = 0.6
_LEAST_BATCH = 2  # elements; the bytes of such a batch are taken to be what every batch costs


class Metered(Protocol):
    """A connection to a server that may be short of memory."""

    def share_of_allowance(self, size: int) -> float:
        """Return what share `size` bytes are of the most that a request may bring or ask for."""


@dataclass(slots=True)
class RunningBatch:
    """One batch while it runs."""

    size: int  # how many elements it may take
    done: int  # how many it took; the caller corrects this where it differs from `size`
    seconds: float = 0.0  # the longest that one of its requests held a server
    traffic: dict[Metered, int] = field(default_factory=dict)  # the most bytes of one request on each connection


@dataclass(kw_only=True)
class Pacer:
    """The time that one job has cost the servers, and the batches that are under way."""

    budget: float = 0.002
    busy: float = 0.0
    longest: float = 0.0
    rest: Callable[[], None] = lambda: None  # the runner's way to keep to --duty
    running: list[RunningBatch] = field(default_factory=list)
    # Computing that can be done while a server works. Each item is a short stretch of it, which sends nothing.
    meanwhile: Iterator[object] = field(default_factory=lambda: iter(()))

    def work_until(self, has_replied: Callable[[], bool]) -> None:
        """Do our own background computing while a server works, until `has_replied()` is true or none is left.

        That work is the iterator `meanwhile`, which does a short stretch for each item.
        """
        for _ in self.meanwhile:
            if has_replied():
                return

    def charge(self, seconds: float, *, to_batch: bool = True) -> None:
        """Add a request's server time to the job's total, and keep track of the longest request.

        With `to_batch`, the time also counts towards sizing the innermost running batch.
        """
        self.busy += seconds
        self.longest = max(self.longest, seconds)
        if to_batch and self.running:
            innermost = self.running[-1]
            innermost.seconds = max(innermost.seconds, seconds)

    def charge_traffic(self, link: Metered, size: int) -> None:
        """Count the bytes that one request takes in a server's memory towards sizing the innermost running batch."""
        if self.running:
            traffic = self.running[-1].traffic
            traffic[link] = max(traffic.get(link, 0), size)

    def batches(self, start: int = 16, limit: int = 4096) -> "Batches":
        """Return a new `Batches`, which sizes batches by server time: `start` elements at first, at most `limit`."""
        return Batches(self, start, limit)


class BatchSize:
    """The next batch's size. It starts small, doubles while there is room, and shrinks at once after a slow batch."""

    def __init__(self, budget: float, start: int = 16, limit: int = 4096) -> None:
        """Start at `start` items, and never exceed `limit`. `budget` is the seconds that one batch may take."""
        self._aim = budget * AIM
        self._limit = limit
        self.value = min(start, limit)

    def observe(self, seconds: float, items: int, memory_share: float = 0.0) -> None:
        """Set the next batch's size, given that the last batch of `items` items took `seconds`.

        The size shrinks at once after a slow batch. After a quick one that was at least half full, it at most doubles.
        `memory_share` is how much of a full cache's allowance the batch took. Above 1, it counts as slow.
        """
        seconds = max(seconds, memory_share * self._aim)
        fitting = int(max(min(items, self.value), 1) * self._aim / max(seconds, 1e-6))
        if seconds > self._aim:
            self.value = max(1, fitting)
        elif items * 2 >= self.value:  # a batch that was far from full says little about a full one
            self.value = max(self.value, min(fitting, self.value * 2, self._limit))


class Batches:
    """The batches of one kind of work. Each is sized before it runs, timed while it runs, and followed by a rest."""

    def __init__(self, pacer: Pacer, start: int, limit: int) -> None:
        """Start with batches of `start` items, which may grow to `limit`."""
        self._pacer = pacer
        self._size = BatchSize(pacer.budget, start, limit)
        self._fixed_bytes = 0

    @property
    def size(self) -> int:
        """How many elements the next batch may take."""
        return self._size.value

    @contextmanager
    def batch(self) -> Iterator[RunningBatch]:
        """Yield one batch, with its size, for the requests that are sent inside the `with` block.

        Afterwards, size the next batch from their time and their bytes on the server, and rest to keep to --duty.
        """
        running = RunningBatch(self.size, self.size)
        self._pacer.running.append(running)
        try:
            yield running
        finally:
            self._pacer.running = [other for other in self._pacer.running if other is not running]
        self._size.observe(running.seconds, running.done, self._memory_share(running))
        self._pacer.rest()

    def _memory_share(self, ended: RunningBatch) -> float:
        """Return how much of a full cache's allowance a batch took, without the bytes that no smaller batch would save.

        Such bytes, like the list of a stream's groups, show in a tiny batch. They are remembered until one takes fewer.
        """
        most = max(ended.traffic.values(), default=0)
        self._fixed_bytes = most if ended.size <= _LEAST_BATCH else min(self._fixed_bytes, most)
        shares = (link.share_of_allowance(size - self._fixed_bytes) for link, size in ended.traffic.items())
        return max(shares, default=0.0)

    def without_end(self) -> Iterator[RunningBatch]:
        """Yield batches until the caller stops, for work that follows a cursor or drains a queue.

        Each has the size that it may take. It is timed and followed by a rest, as in `batch`.
        """
        while True:
            with self.batch() as running:
                yield running

    def split(
        self,
        items: Sequence[T],
        size_of: Callable[[T], int] | None = None,
        *,
        max_bytes: int = MAX_BATCH_BYTES,
        bytes_per_element: int = BYTES_PER_ELEMENT,
    ) -> Iterator[Sequence[T]]:
        """Yield the items in batches. Each is timed and followed by a rest, as in `batch`.

        With `size_of`, which gives an item's bytes, a batch holds at most `max_bytes`, or else one item.
        An item then counts as one more element for each `bytes_per_element` that it has.
        """
        start = 0
        while start < len(items):
            with self.batch() as running:
                batch = items[start : start + running.size]
                running.done = len(batch)
                if size_of:
                    count, running.done = _fit(list(map(size_of, batch)), running.size, max_bytes, bytes_per_element)
                    batch = batch[:count]
                start += len(batch)
                yield batch


def _fit(sizes: list[int], room: int, max_bytes: int, bytes_per_element: int) -> tuple[int, int]:
    """Return how many of the first items fit in a batch, at least one, and how many elements those count as.

    `sizes` has each item's bytes, for at most `room` items. A batch holds `room` elements and `max_bytes` bytes.
    An item counts as one element, and one more for each `bytes_per_element`.
    """
    if max(sizes) < bytes_per_element and sum(sizes) <= max_bytes:
        return len(sizes), len(sizes)
    total_bytes = weight = 0
    for count, size in enumerate(sizes):
        item_weight = 1 + size // bytes_per_element
        if count and (total_bytes + size > max_bytes or weight + item_weight > room):
            return count, weight
        total_bytes += size
        weight += item_weight
    return len(sizes), weight
