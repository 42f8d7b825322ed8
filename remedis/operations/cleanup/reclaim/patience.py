"""When to stop waiting for a server that defragments. Its own counters tell whether it is still at work."""

from collections.abc import Mapping
from typing import NamedTuple

from remedis.toolkit.keys.allocator import Footprint

PROGRESS = 0.02  # the share by which a size must fall to count as a gain
_PATIENCE = 3  # seconds
_PASSES = 2  # a page comes free only when its last allocation has moved, which can take a second pass
_SMALL_ALLOCATION = 16  # bytes


class DefragWork(NamedTuple):
    """The server's counters of defragmenting, since it started."""

    keys: int  # looked at; a big key counts once for each of its parts
    allocations: int  # looked at
    moved: int

    @classmethod
    def of(cls, stats: Mapping[str, str]) -> "DefragWork":
        """Read the counters from the fields of INFO stats."""

        def number(name: str) -> int:
            """Return the counter `active_defrag_<name>`, or 0 if INFO lacks it."""
            return int(stats.get(f"active_defrag_{name}", 0))

        return cls(number("key_hits") + number("key_misses"), number("hits") + number("misses"), number("hits"))


class Patience:
    """Decides how long to wait for defragmenting: until the server stands still, or a whole pass has gained nothing."""

    def __init__(self, before: Footprint, keys: int, work: DefragWork) -> None:
        """Start from the server's memory, its number of keys and its defrag counters, as they are before the wait."""
        self._keys = keys
        self._most_allocations = before.data // _SMALL_ALLOCATION
        self._least = before.fragmented
        self._work = self._work_at_gain = work
        self._now = self._gained_at = self._worked_at = self._moved_at = 0.0  # seconds

    def note(self, fragmented: int, work: DefragWork, seconds: float) -> None:
        """Record the fragmented bytes and the defrag counters, read `seconds` after the last call.

        It notes when the server last worked, moved data and lowered its fragmentation. `lasts` goes by those times.
        """
        self._now += seconds
        if work != self._work:
            self._worked_at = self._now
        if work.moved != self._work.moved:
            self._moved_at = self._now
        if work.keys < self._work.keys:  # CONFIG RESETSTAT
            self._work_at_gain = work
        if fragmented < self._least * (1 - PROGRESS):
            self._least = fragmented
            self._gained_at = self._now
            self._work_at_gain = work
        self._work = work

    @property
    def lasts(self) -> bool:
        """Whether to keep waiting: there was a recent gain, or the server is still working through its data."""
        if self._now - self._gained_at < _PATIENCE + self._gained_at / 2:
            return True
        if self._now - self._worked_at >= _PATIENCE:
            return False
        if self._work.keys - self._work_at_gain.keys < _PASSES * self._keys:
            return True
        # Inside big keys, moves are the only sign. They need a bound, since a server can move data for ever in vain.
        is_moving = self._now - self._moved_at < _PATIENCE
        return is_moving and self._work.allocations - self._work_at_gain.allocations < self._most_allocations
