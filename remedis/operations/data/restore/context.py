"""What the plan and the writes of a restore share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from remedis.archive.format import Batch
from remedis.archive.reader import ArchivedKey, ArchiveReader
from remedis.framework.context import PlanContext
from remedis.operations.data.restore.journal import RestoreJournal, RestorePoint
from remedis.operations.data.restore.lists import parts_that_left
from remedis.server.protocol import Command
from remedis.toolkit.keys.headroom import Headroom
from remedis.toolkit.keys.reading.values import size_of
from remedis.toolkit.keys.removal.presence import Presence
from remedis.toolkit.keys.stream_ids import id_order

_PENDING_ENTRY_BYTES = 400  # of memory, at most


@dataclass
class KeyRestore:
    """One key that comes back over many batches."""

    entry: ArchivedKey
    mark: RestorePoint
    before: int | None  # the key's length, if it exists
    missing: int
    resumed: bool = False  # an earlier attempt was cut off
    added: int = 0  # by the replies
    passed: int = 0  # items that have been sent, in a key that is no list


class RestoreContext:
    """An archive, the keyspace that it goes into, and the journal of earlier runs."""

    def __init__(
        self,
        reader: ArchiveReader,
        journal: RestoreJournal,
        context: PlanContext,
        *,
        keep_ttls: bool,
        allow_stall: bool,
    ) -> None:
        """Set up the readers and batches for the job's keyspace. `keep_ttls` is False under --ignore-ttl."""
        self.reader = reader
        self.journal = journal
        self.keyspace = context.keyspace
        self.presence = Presence(context.keyspace, allow_stall=allow_stall)
        self.budget = self.presence.values.budget
        self.keep_ttls = keep_ttls
        self.batches = context.session.batches(limit=1024)
        self.headroom = Headroom(context.keyspace)

    def require_gentle(self, entry: ArchivedKey) -> None:
        """Raise ElementTooLarge if an archived element of this key is so big that writing it would stall the server.

        Call it before any of the key is written.
        """
        for part in entry.parts:
            if part.size > self.budget.for_element(entry.key):
                self.budget.require_gentle(entry.key, max(map(size_of, self.reader.batch(part).items), default=0))

    def group_batches(self, key: bytes, writes: Iterable[Command]) -> Iterator[Sequence[Command]]:
        """Yield `writes`, the commands that rebuild the consumer groups of the stream `key`, in batches.

        Raise Failure before a batch that would not fit below maxmemory.
        """
        for commands in self.batches.split(list(writes)):
            self.headroom.require_for(key, _PENDING_ENTRY_BYTES * len(commands))
            yield commands

    def whole_key(self, entry: ArchivedKey) -> KeyRestore:
        """Return the work that restores a key which the server lacks.

        For a list, it leaves out batches that were archived twice, or that an earlier restore has put back.
        Those that were archived twice are also dropped from `entry.parts`.
        """
        newest = entry.parts[0]
        earlier = self.journal.mark(entry)
        floor = 0
        if newest.type == "list":
            entry.parts = parts_that_left(self.reader, entry.parts)
            if earlier and self.journal.is_current(entry, earlier):
                floor = earlier.newest if earlier.done and earlier.newest < newest.number else earlier.floor
        missing = sum(part.elements for part in entry.parts if part.number > floor)
        return KeyRestore(entry, RestorePoint(newest.number, floor, created=True, base=0), None, missing)

    def keeps_ttl_of(self, batch: Batch, item: Any) -> bool:
        """Return whether an archived item is a hash field with a TTL, and this restore sets that TTL again.

        It does not with --ignore-ttl, or on a server without TTLs for fields.
        """
        return batch.type == "hash" and len(item) > 2 and self.keep_ttls and self.keyspace.offers("hpexpireat")

    def has_expired(self, batch: Batch, item: Any) -> bool:
        """Return whether an archived hash field's own TTL has run out. A TTL that is not restored never has."""
        return self.keeps_ttl_of(batch, item) and item[2] <= self.keyspace.primary_of(batch.key).now_ms()

    def last_entry_id(self, key: bytes) -> tuple[int, int]:
        """Return the id of a stream's newest entry as two numbers, or (0, 0) if it has none."""
        newest = self.keyspace.call("XREVRANGE", key, "+", "-", "COUNT", 1)
        return id_order(newest[0][0]) if newest else (0, 0)
