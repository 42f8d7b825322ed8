"""How long the keys of each family have left, from a bounded sample."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median_low

from remedis.toolkit.keys.families import MAX_FAMILIES, Families, family_of

_PER_FAMILY = 200  # a scan's order is that of a hash table, so its first keys are a fair sample
_MOST = 100_000  # TTLs of one host


class TtlSample:
    """Some TTLs of each family on one host, in seconds."""

    def __init__(self) -> None:
        self._families: dict[bytes, tuple[bytes, list[float]]] = {}  # each with an example
        self._size = 0

    def add(self, ttls: Iterable[tuple[bytes, float]]) -> None:
        """Add each key's TTL to its family's sample, unless the sample is full."""
        for key, ttl in ttls:
            name = family_of(key)
            if name not in self._families and len(self._families) < MAX_FAMILIES:
                self._families[name] = key, [ttl]
            elif name in self._families and len(known := self._families[name][1]) < _PER_FAMILY and self._size < _MOST:
                known.append(ttl)
                self._size += 1

    def examples(self) -> Iterable[tuple[bytes, list[float]]]:
        """Return one key of each family, with the sampled TTLs of that family."""
        return self._families.values()


def ttls_by_family(samples: Iterable[TtlSample], families: Families) -> dict[bytes, tuple[float, float]]:
    """Return the median and the longest sampled TTL of each family, in seconds, by its name in `families`."""
    ttls: dict[bytes, list[float]] = defaultdict(list)
    for sample in samples:
        for example, some in sample.examples():
            ttls[families.name_of(example)] += some
    return {name: (round(median_low(some)), round(max(some))) for name, some in ttls.items()}
