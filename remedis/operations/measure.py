"""How much memory keys take, found without a stall.

MEMORY USAGE looks at five elements unless told otherwise, and can then be twenty times out. Looking at all of
them is a stall. So each key is asked again with a larger sample, for as long as it may be larger than the last.
"""

from collections.abc import Sequence

from remedis.fleet.keyspace import Keyspace
from remedis.server.connection import Server

SAMPLES = (32, 512, 4096)
_LEAST_ELEMENT = 24  # bytes; no element of a sampled encoding takes less


class Scales:
    def __init__(self, where: Keyspace | Server) -> None:
        self._where = where
        self._sizes = [where.session.batch_size(start=max(16, samples), limit=2**16) for samples in (16, *SAMPLES[1:])]

    def screen(self, keys: Sequence[bytes]) -> list[int | None]:
        """Exact for strings and small collections. None for a key that is gone."""
        size = self._sizes[0]
        found: list[int | None] = []
        while len(found) < len(keys):
            batch = keys[len(found) : len(found) + size.value]
            found += self._where.each(("MEMORY", "USAGE"), batch, ("SAMPLES", SAMPLES[0]))
            size.observe(self._where.spent, len(batch))
        return found

    def weigh(self, keys: Sequence[bytes]) -> list[int]:
        """Exact up to SAMPLES[-1] elements, or as many nodes of a list or stream; 0 for a key that is gone."""
        found = [size or 0 for size in self.screen(keys)]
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
                replies = self._where.each(("MEMORY", "USAGE"), [keys[i] for i in batch], ("SAMPLES", samples))
                size.observe(self._where.spent, weight)
                for index, reply in zip(batch, replies, strict=True):
                    found[index] = reply or 0
        return found
