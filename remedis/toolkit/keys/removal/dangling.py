"""Removals of the members and fields that name a key which is gone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from remedis.archive.format import Batch
from remedis.core.text import first_few, show
from remedis.keyspace.conditional import in_slices
from remedis.keyspace.keyspace import Keyspace
from remedis.server.protocol import ErrorReply
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.additions import additions, field_ttls
from remedis.toolkit.keys.removal.key_removal import NextBatch, RemovalBatch
from remedis.toolkit.keys.removal.scanned import ScanRemoval


def keys_named_by(names: Iterable[bytes], template: bytes) -> list[bytes]:
    """Return the key that each member stands for, with the member in the place of the template's `*`."""
    head, _, tail = template.partition(b"*")
    return [head + name + tail for name in names]


@dataclass
class DanglingRemoval(ScanRemoval):
    """Drops each member for which `template`, with the member in place of its *, names no key."""

    template: bytes = b"*"
    expires_at: int | None = None  # the key's, in case its last member has to be put back

    @property
    def _reads_first(self) -> bool:
        """Always true: the members are read before they go."""
        return True  # so that a member can be put back

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Return the next batch of members whose keys are gone, or None once the collection is empty.

        Where the slots allow it, the batch's guards check that those keys are still gone.
        If the batch would empty the collection, its expiry is noted in `expires_at`, in case a member is put back.
        """
        batch = yield from super().next_batch(reader, most)
        if not (batch and batch.items):
            return batch
        if batch.count >= batch.length:
            (self.expires_at,) = self.keyspace.expiries([self.key])
        named = self._keys_of(batch.items)
        if not self.keyspace.keeps_slots_apart([self.key, *named]):
            still_gone = [(command, 0) for command in in_slices(("EXISTS",), named)]
            batch.write = replace(batch.write, guards=[*batch.write.guards, *still_gone])
        return batch

    def after_write(self, keyspace: Keyspace, batch: RemovalBatch) -> None:
        """Put back the members whose keys have appeared meanwhile.

        The application may have made a key just now, and found its member still in place.
        Those members no longer count as removed. If the server refuses them, give up with a critical finding.
        """
        exists = keyspace.each(("EXISTS",), self._keys_of(batch.items))
        if not (revived := list(compress(batch.items, exists))):
            return
        writes = additions(Batch(self.key, self.type, 0, revived), revived)
        writes += field_ttls(self.key, revived) if self.type == "hash" else []
        if self.deleted and self.expires_at:
            writes.append(("PEXPIREAT", self.key, self.expires_at))
        if ErrorReply in map(type, keyspace.pipeline(writes, allow=("OOM", "WRONGTYPE", "NOPERM"))):
            keys = first_few([show(key) for key in self._keys_of(revived)])
            self.give_up(
                "not-put-back", "critical", f"{keys} appeared as its member went, and the server refuses to add it"
            )
            return
        self.removed, self.length, self.deleted = self.removed - len(revived), self.length + len(revived), False

    def _chosen(self, names: list[bytes]) -> Reads[list[bytes]]:
        """Return those of the members whose key does not exist."""
        exists = yield [("EXISTS", key) for key in keys_named_by(names, self.template)]
        return [name for name, found in zip(names, exists, strict=True) if not found]

    def _keys_of(self, items: list[Any]) -> list[bytes]:
        """Return the keys that these members stand for."""
        return keys_named_by(items if self.type == "set" else [item[0] for item in items], self.template)
