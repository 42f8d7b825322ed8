"""Removes small keys with one script for each batch, which sizes them too. So none can grow between the two."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

from remedis.core.errors import CommandError
from remedis.framework.events import Changes, Event, Progress, Tally
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.server.scripts import GARBAGE_COLLECTION
from remedis.toolkit.keys.sizing.sizer import FREED_AT_ONCE

SMALL_KEY = 2**13  # bytes; freeing this much takes as long as removing a key does

# It answers with the number of keys that went, their bytes, and the places of the keys that are too big or missing.
# The write comes last, so an error means that nothing has changed.
_SCRIPT = (
    GARBAGE_COLLECTION
    + f"""
local call, small, count, bytes, others = redis.call, {{}}, 0, 0, {{}}
for i = 1, #KEYS do
  local key = KEYS[i]
  local size = call('MEMORY', 'USAGE', key, 'SAMPLES', '{FREED_AT_ONCE + 1}')
  if size and size <= {SMALL_KEY} then
    count = count + 1
    small[count] = key
    bytes = bytes + size
  else
    others[#others + 1] = i - 1
  end
end
local removed = count > 0 and call('UNLINK', unpack(small)) or 0
collect_garbage()
return {{removed, bytes, others}}
"""
).encode()


class SmallKeyRemover:
    """The script's batches on one database, for as long as the server takes them."""

    def __init__(self, keyspace: ReadOnlyKeyspace) -> None:
        self.batches = keyspace.session.batches(start=32)
        # In a cluster, a script's keys must share a slot.
        self.is_usable = not keyspace.is_cluster and keyspace.session.scripting


@dataclass
class SmallKeyRemoval:
    """The removal of those keys of a page that turn out to be small."""

    keys: list[bytes]
    remover: SmallKeyRemover
    progress: Progress
    kept: list[bytes] = field(default_factory=list)  # the keys that need a closer look
    _answered: int = 0  # how many keys, from the first on, have had their reply
    _in_flight: Sequence[bytes] = ()

    def run(self, keyspace: Keyspace) -> Iterator[Event]:
        if self._in_flight:  # its reply was lost
            exists = keyspace.each(("EXISTS",), self._in_flight)
            yield from self._settle(list(compress(range(len(exists)), exists)), len(exists) - sum(exists), 0)
        for batch in self.remover.batches.split(self.keys[self._answered :]):
            self._in_flight = batch
            try:
                removed, freed, others = keyspace.call("EVAL", _SCRIPT, len(batch), *batch)
            except CommandError:  # the ordinary way needs fewer rights, and names those that it lacks
                self.remover.is_usable = False
                self.kept += self.keys[self._answered :]
                return
            yield from self._settle(others, removed, freed)

    def _settle(self, kept_at: list[int], removed: int, freed: int) -> Iterator[Event]:
        """Count the batch that was in flight. `kept_at` has the indexes of the keys that it did not remove."""
        gone = list(self._in_flight)
        self._answered += len(gone)
        self._in_flight = ()
        self.kept += [gone.pop(index) for index in reversed(kept_at)]
        if removed:
            yield Changes(gone, "key", None)
            yield Tally(keys=removed, bytes=freed)
        yield self.progress
