"""The one batch that archives and removes a string."""

from dataclasses import dataclass
from typing import Any

from remedis.archive.format import Batch
from remedis.keyspace.conditional import ConditionalWrite
from remedis.server.pacing import BYTES_PER_ELEMENT as BYTES_PER_ELEMENT
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, NextBatch, RemovalBatch


@dataclass
class StringRemoval(KeyRemoval):
    """Saves a string, which is read in pieces, and unlinks it if it is unchanged."""

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Read the whole string, and return a batch that archives it and unlinks it if it is unchanged.

        Return None if the key is gone.
        """
        key = self.key
        if (pieces := (yield from reader.string_pieces(key))) is None:
            self.length = 0
            return None
        value = b"".join(piece for _, piece in pieces)
        self.length = len(value)
        guards: list[tuple[Command, Any]] = [(("EXISTS", key), 1), (self.read_length, self.length), *pieces]
        write = ConditionalWrite(key, guards, [self.keyspace.unlink(key)], heavy=len(pieces) > 1)
        batch = Batch(key, "string", self.length, [value], empties=True)
        weight = len(pieces[0][1]) // BYTES_PER_ELEMENT if pieces else 0
        return RemovalBatch(write, 0, 0, batch, weight=weight, size=self.length, last=True)
