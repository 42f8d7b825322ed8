"""A cut is the work on one key. It looks, and names the next bite."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from remedis.archive.format import Batch
from remedis.fleet.guarded import Guarded
from remedis.fleet.keyspace import Keyspace
from remedis.results import Finding
from remedis.server.wire import Command

FIRST_BITE = 32


@dataclass(slots=True)
class Bite:
    unit: Guarded
    count: int  # elements that it removes
    length: int  # of the key before it
    batch: Batch | None = None  # what must be on disk first
    weight: int = 0  # the work that it took, where that is more than `count`
    last: bool = False
    cursor: bytes = b""


# Yields reads, is sent their replies, and returns the next bite: None when nothing is left to take.
Look = Generator[list[Command], list[Any], Bite | None]


@dataclass
class Cut:
    """Keeps its place across lost connections: it moves on only when a bite is confirmed."""

    key: bytes
    type: str
    before: int
    goal: int  # about how many elements are to go, or to be looked at
    keyspace: Keyspace
    archiving: bool = False
    whole: bool = False  # the key is being deleted
    length: int = field(init=False)
    removed: int = 0
    worked: int = 0
    cursor: bytes = b""
    ramp: int = FIRST_BITE  # each key starts small, since its elements may be heavier than the last one's
    heft: int = 0  # how many small elements one of its own counts as; 0 until it is weighed
    conflicts: int = 0
    done: bool = False
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.length = self.before

    def look(self, most: int) -> Look:
        raise NotImplementedError

    def conflict(self) -> None:
        """The key changed between the look and the write."""
        self.conflicts += 1
        self.ramp = max(1, self.ramp // 2)

    def bite(
        self,
        length: int,
        count: int,
        writes: list[Command],
        guards: list[tuple[Command, Any]] | None = None,
        items: list[Any] | None = None,
    ) -> Bite:
        batch = Batch(self.key, self.type, length, items, empties=count >= length) if items else None
        return Bite(Guarded(self.key, guards or (), writes), count, length, batch)
