"""The removal of elements from one key, a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from remedis.archive.format import Batch
from remedis.core.results import Finding, Severity
from remedis.core.text import show
from remedis.keyspace.conditional import ConditionalWrite
from remedis.keyspace.conditional_script import IfTimeAllows
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.server.protocol import Command
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, UNITS
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.reading.values import ValueReader

FIRST_BATCH = 32
# Elements that are freed unseen by one command. At a megabyte each, they take 30 ms.
_FREED_IN_A_CHUNK = 256


@dataclass(slots=True)
class RemovalBatch:
    """One batch of a removal."""

    write: ConditionalWrite
    count: int  # elements that it is to remove; with none, it removes the key itself
    length: int  # of the key before it
    archived: Batch | None = None  # what must be on disk first
    weight: int = 0  # the work that it took, where that is more than `count`
    size: int = 0  # bytes of values that its guards compare
    last: bool = False
    cursor: bytes = b""
    items: list[Any] = field(default_factory=list)  # what it removes, where that was read


# The reads that find the next batch, or None when nothing is left to remove.
NextBatch = Reads[RemovalBatch | None]


@dataclass
class KeyRemoval:
    """The removal from one key. It keeps its place across lost connections, and moves on only when confirmed."""

    key: bytes
    type: str
    before: int
    goal: int  # about how many elements are to go, or to be looked at
    keyspace: ReadOnlyKeyspace
    archiving: bool = False
    dry_run: bool = False  # it only counts what would go
    whole: bool = False  # the key is being deleted
    length: int = field(init=False)
    length_seen_at: float = 0.0  # over a slow link, where a reply's length saves asking for it
    removed: int = 0  # as the server's replies counted them
    deleted: bool = False  # whether it was our write that ended the key
    worked: int = 0
    cursor: bytes = b""
    batch_limit: int = FIRST_BATCH  # each key starts small, since its elements may be heavier than the last one's
    element_weight: int = 0  # how many small elements one of its own counts as; 0 until its size is estimated
    small_size: int | None = None  # its bytes, if they are known and one batch can carry them all
    conflicts: int = 0
    done: bool = False
    spared: bool = False  # the key no longer passes the filters that chose it
    samples: list[bytes] = field(default_factory=list)  # some of the names that a dry run has found
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Start the key's current `length` at `before`, its length before the removal."""
        self.length = self.before

    @property
    def small(self) -> bool:
        """Whether one batch is known to carry the whole key."""
        return self.small_size is not None

    @property
    def reads_values(self) -> bool:
        """Whether finding a batch means reading elements, and not only counting them. True by default."""
        return True

    @property
    def frees_values(self) -> bool:
        """Whether it removes the key's own elements, so that their size decides on a stall. True by default."""
        return True

    @property
    def read_length(self) -> Command:
        """The command that asks for the key's length."""
        return (LENGTH_COMMANDS[self.type], self.key)

    @property
    def chunk(self) -> int:
        """How many elements one command may free without a look at their sizes."""
        return max(1, _FREED_IN_A_CHUNK // self.element_weight)

    @property
    def unit(self) -> str:
        """What its elements are called, such as 'fields'."""
        return UNITS[self.type]

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Yield the reads that find a batch of about `most` elements. Return it, or None if nothing is left."""
        raise NotImplementedError

    def batches_after(self, batch: RemovalBatch, reader: ValueReader, most: int) -> list[RemovalBatch]:
        """Return up to `most` further batches that can be sent before the reply to `batch` comes. By default none.

        Each of them must have a guard on the key's length.
        """
        return []

    def conflict(self) -> None:
        """Note that the key changed between the look and the write, and halve the next batch."""
        self.conflicts += 1
        self.batch_limit = max(1, self.batch_limit // 2)

    def look_again(self) -> None:
        """Forget what was read ahead, since the last batch may be incomplete. By default nothing is kept."""

    def give_up(self, code: str, severity: Severity, message: str, remedy: str = "") -> None:
        """End the removal from this key, with a finding that says why."""
        self.done = True
        self.findings.append(Finding(code, severity, show(self.key), message, remedy))

    def limit_without_scripts(self, reader: ValueReader, count: int) -> int:
        """Return `count`, capped for a big key where EVAL is not allowed. The cap is noted in `reader` for a finding.

        Only a script can stop when the elements turn out to be big, so without one a batch stays small.
        """
        if self.small or count <= _FREED_IN_A_CHUNK or self.keyspace.allows_scripts():
            return count
        reader.took_small_chunks = True
        return _FREED_IN_A_CHUNK

    def batch(
        self,
        length: int,
        count: int,
        writes: Sequence[Command],
        guards: Sequence[tuple[Command, Any]] = (),
        items: list[Any] | None = None,
    ) -> RemovalBatch:
        """Return a batch whose writes remove `count` of the key's `length` elements. Any `items` are to be archived.

        A read of the key's length follows the writes. For a list one comes first too, since LTRIM tells no count.
        """
        if writes:
            before = [self.read_length] if self.type == "list" else []
            writes = [*before, *writes, self.read_length]
        archived = Batch(self.key, self.type, length, items, empties=count >= length) if items else None
        return RemovalBatch(ConditionalWrite(self.key, guards, writes), count, length, archived, items=items or [])

    def shrink(self, reader: ValueReader, length: int, count: int, shrink_to: Callable[[int], Command]) -> RemovalBatch:
        """Return a batch that trims up to `count` of the key's `length` elements, in chunks, without reading them.

        `shrink_to(n)` returns the command that trims the key to n elements.
        """
        count = self.limit_without_scripts(reader, count)
        stops = [] if self.small else range(length - self.chunk, length - count, -self.chunk)
        return self.batch(length, count, while_time_allows([shrink_to(stop) for stop in (*stops, length - count)]))

    def outcome(self, batch: RemovalBatch, replies: list[Any]) -> tuple[int, int]:
        """Return how many elements the writes of `batch` have removed, and how many are left."""
        removed = replies[0] - replies[-1] if self.type == "list" else sum(filter(None, replies[:-1]))
        return int(removed), int(replies[-1])

    def removed_after_lost_reply(self, batch: RemovalBatch) -> int | None:
        """Return how many elements of a batch whose reply was lost have gone. None if it was not carried out."""
        if not batch.count:
            return None if self.keyspace.call("EXISTS", self.key) else 0
        (length,) = self.keyspace.pipeline([self.read_length], allow=("WRONGTYPE",))
        return min(batch.count, batch.length - length) if isinstance(length, int) and length < batch.length else None

    def after_write(self, keyspace: Keyspace, batch: RemovalBatch) -> None:
        """Do any follow-up work once a batch has been written. By default there is none."""


def while_time_allows(writes: list[Command]) -> list[Command]:
    """Mark several writes so that a script stops between them when its time is up. A single one always runs."""
    return [IfTimeAllows(write) for write in writes] if len(writes) > 1 else writes
