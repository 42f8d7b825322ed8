"""Rolling through hosts a few at a time, for --serial and for a play's `serial`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

from remedis.core.errors import UsageError

T = TypeVar("T")


def batch_sizes(serial: object, hosts: int) -> list[int]:
    """Return the batch sizes that Ansible's `serial` means: a number, a percentage of `hosts`, or a list of them.

    Raise UsageError for any other value.
    """
    sizes = []
    for size in serial if isinstance(serial, list) and serial else [serial]:
        if not (given := re.fullmatch(r"([1-9]\d{0,17})(%?)", str(size))):
            raise UsageError("serial is a number, a percentage or a list of them")
        sizes.append(max(1, int(given[1]) * hosts // 100) if given[2] else int(given[1]))
    return sizes


def in_batches(items: Sequence[T], sizes: Sequence[int]) -> Iterator[list[T]]:
    """Yield the items in batches of these sizes. The last size repeats."""
    waiting = iter(items)
    for size in chain(sizes, itertools.repeat(sizes[-1])):
        if not (batch := list(islice(waiting, size))):
            return
        yield batch
