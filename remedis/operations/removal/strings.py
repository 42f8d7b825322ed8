"""The one bite that archives and removes a string."""

from dataclasses import dataclass
from typing import Any

from remedis.archive.format import Batch
from remedis.fleet.guarded import Guarded
from remedis.operations.removal.cut import Bite, Cut, Look
from remedis.server.wire import Command

BYTES_PER_ELEMENT = 256  # a string counts as this many bytes to an element, to size batches
_PIECE = 256 * 1024


@dataclass
class StringCut(Cut):
    def look(self, most: int) -> Look:
        key = self.key
        exists, self.length = yield [("EXISTS", key), ("STRLEN", key)]
        if not exists:
            return None
        guards: list[tuple[Command, Any]] = [(("EXISTS", key), 1), (("STRLEN", key), self.length)]
        for start in range(0, self.length, _PIECE):
            read: Command = ("GETRANGE", key, start, start + _PIECE - 1)
            guards.append((read, (yield [read])[0]))
        value = b"".join(piece for _, piece in guards[2:])
        unit = Guarded(key, guards, [self.keyspace.unlink(key)], heavy=self.length > _PIECE)
        batch = Batch(key, "string", self.length, [value], empties=True)
        return Bite(unit, 0, 0, batch, weight=min(self.length, _PIECE) // BYTES_PER_ELEMENT, last=True)
