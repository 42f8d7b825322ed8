"""A step of a rebalance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from remedis.operations.events import Event, Step


@dataclass
class Work:
    run: Callable[[], Iterator[Event]]
    tries: int = 0  # a second try does nothing, and makes the plan start again


Events = Iterator[Step[Work] | Event]
