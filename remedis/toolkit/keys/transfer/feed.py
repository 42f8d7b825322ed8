"""What has changed in a source, by a replica's stream. The values are then read from the primary."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Generic, TypeVar

from remedis.core.errors import Failure, TransientError
from remedis.framework.operation import PlanAgain
from remedis.inventory.host import Host
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.link import Link
from remedis.server.replication_stream import NoStream, ReplicationStream, StreamPosition, can_continue, head_of

T = TypeVar("T")

TICK = 0.25  # seconds
_POLL = 0.02  # seconds
_MOST_LAG = 3.0  # seconds; a replica that is further behind is given up
_MOST_PENDING = 200_000  # changes; beyond that a full pass is as quick, and takes no memory
_ZADD_OPTIONS = {b"NX", b"XX", b"GT", b"LT", b"CH", b"INCR"}
# Where the names of elements are among the words of a command.
_NAMES = {
    **dict.fromkeys([b"HSET", b"HMSET", b"HSETNX"], slice(2, None, 2)),
    **dict.fromkeys([b"HDEL", b"SADD", b"SREM", b"ZREM"], slice(2, None)),
    **dict.fromkeys([b"HINCRBY", b"HINCRBYFLOAT"], slice(2, 3)),
    **dict.fromkeys([b"ZINCRBY", b"SMOVE"], slice(3, 4)),
}
_WITH_FIELDS_CLAUSE = {b"HSETEX": 2, b"HGETEX": 1, b"HGETDEL": 1, b"HPEXPIREAT": 1, b"HPERSIST": 1}  # words a field


def named_elements(command: Sequence[bytes]) -> tuple[Sequence[bytes], Sequence[bytes]] | None:
    """Return (keys, the fields or members changed in them) for a replicated write such as HSET, SREM or ZADD.

    Return None for a command whose arguments do not name all that it changes.
    """
    name = command[0].upper()
    if name in _NAMES:
        return command[1 : 3 if name == b"SMOVE" else 2], command[_NAMES[name]]
    if name == b"ZADD":
        return command[1:2], list(dropwhile(lambda word: word.upper() in _ZADD_OPTIONS, command[2:]))[1::2]
    if name in _WITH_FIELDS_CLAUSE:
        clause = list(dropwhile(lambda word: word.upper() != b"FIELDS", command[2:]))
        return (command[1:2], clause[2 :: _WITH_FIELDS_CLAUSE[name]]) if clause[2:] else None
    return None


def flushes_a_slot(command: Sequence[bytes]) -> bool:
    """Return whether this is Valkey's CLUSTER FLUSHSLOT, which empties a slot in every database and names no key."""
    return command[0].upper() == b"CLUSTER" and command[1].upper() == b"FLUSHSLOT"


def attach(
    primary: ReadOnlyServer, replica: Host | None, saved: Iterable[StreamPosition]
) -> tuple[ReplicationStream, bool]:
    """Open a replica's replication stream. Return it, and whether it goes on from a saved position without a gap.

    Raise NoStream if there is no replica, or if it lags or refuses.
    """
    # A primary would count us as a replica, in WAIT and in min-replicas-to-write.
    if not replica:
        raise NoStream("its primary has no healthy replica")
    server, second = (Server(Link(replica.endpoint, primary.session)) for _ in range(2))
    try:
        replication = _caught_up(server, head_of(primary.info("replication")))
        position = next((each for each in saved if can_continue(replication, each)), None)
        return ReplicationStream(server, second, position or head_of(replication)), bool(position)
    except Failure as failure:
        server.close()
        second.close()
        raise NoStream(str(failure).rstrip(".")) from None


def _caught_up(replica: Server, head: StreamPosition) -> dict[str, str]:
    """Wait for a replica to reach its primary's position `head`, and return its INFO replication.

    Raise NoStream if it does not do so soon. Its link status is no proof: a cut link shows as up for a minute.
    """
    deadline = time.monotonic() + _MOST_LAG / 2
    while head_of(replication := replica.info("replication")).offset < head.offset:
        if time.monotonic() > deadline:
            raise NoStream(f"the replica {replica.endpoint.address} is behind its primary")
        time.sleep(_POLL)
    return replication


@dataclass(frozen=True)
class PendingChanges(Generic[T]):
    """What has changed up to a position in the stream, and when the first of it arrived."""

    changes: list[T]
    everything: bool
    position: StreamPosition
    since: float


class ChangeFeed(Generic[T]):
    """Reads the stream in a thread, so that the replica never has to buffer it while we copy or wait.

    `sort` is given each command with its database, which is None until the stream has said. It returns the changes
    that matter, or None if anything may have changed. What it raises becomes the feed's `fault`.
    """

    def __init__(
        self,
        stream: ReplicationStream,
        sort: Callable[[Sequence[bytes], int | None], Iterable[T] | None],
        arrived: threading.Event | None = None,
    ) -> None:
        """Start the thread that reads the stream. `arrived` is set when changes come, and feeds may share it."""
        self._stream = stream
        self._sort = sort
        self._arrived = arrived or threading.Event()  # several feeds may share one
        self._lock = threading.Lock()
        self._db: int | None = None
        self._changes: set[T] = set()
        self._everything = False
        self._since: float | None = None
        self._closing = False
        self.position = stream.position
        self.fault: Exception | None = None
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def take(self, wait: float) -> PendingChanges[T]:
        """Return the changes gathered so far, and clear them. Wait up to `wait` seconds if there are none.

        The result also has the stream's `position`, and in `since` when the first change came (time.monotonic).
        Its `everything` is true, and it lists no changes, if any key may have changed.
        """
        if wait and not (self._since or self.fault):
            self._arrived.clear()
            self._arrived.wait(0 if self._since else wait)
        with self._lock:
            since = self._since or time.monotonic()
            pending = PendingChanges(list(self._changes), self._everything, self.position, since)
            self._changes = set()
            self._everything = False
            self._since = None
            return pending

    def catch_up(self, primary: ReadOnlyServer, offset: int) -> None:
        """Wait until the feed has read the primary's writes up to this replication offset.

        Raise the feed's fault if it has one, or TransientError after a few seconds.
        """
        deadline = time.monotonic() + _MOST_LAG
        while self.position.offset < offset:
            if self.fault:
                raise self.fault
            if time.monotonic() > deadline:
                raise TransientError(f"the replica of {primary.endpoint.address} is behind it")
            time.sleep(_POLL / 10)

    def close(self) -> None:
        """Stop the thread that reads the stream, and wait for its end."""
        self._closing = True
        self._thread.join()

    def _read(self) -> None:
        """Gather changes from the stream until the feed is closed. Keep any error in `fault`.

        The stream is closed at the end, and an error wakes whoever waits for changes.
        """
        try:
            while not self._closing:
                self._note(self._stream.read())
        except Exception as fault:
            self.fault = fault
            self._arrived.set()
        finally:
            self._stream.close()

    def _note(self, commands: list[list[bytes]]) -> None:
        """Pass replicated commands to `sort`, add their changes to the pending ones, and wake whoever waits for them.

        It also follows SELECT and the stream's position. If too many changes gather, everything counts as changed.
        """
        changes: list[T] = []
        everything = False
        for command in commands:
            if command[0].upper() == b"SELECT":
                self._db = int(command[1])
            else:
                changed = self._sort(command, self._db)
                everything |= changed is None
                changes += changed or ()
        with self._lock:
            self._changes.update(changes)
            self._everything |= everything or len(self._changes) > _MOST_PENDING
            if self._everything:
                self._changes.clear()
            self.position = self._stream.position
            if changes or everything:
                self._since = self._since or time.monotonic()
                self._arrived.set()


class StreamHealth:
    """Measures the stream against the primary. A replica that is cut off is as silent as one whose primary is idle."""

    def __init__(
        self, primary: ReadOnlyServer, feed: ChangeFeed[T], has_moved: Callable[[], bool] = lambda: False
    ) -> None:
        """Watch `feed` against its primary. `has_moved` tells whether the followed data has gone to another one."""
        self._primary = primary
        self._received: Callable[[], int] = lambda: feed.position.offset
        self._has_moved = has_moved
        self._checked_at = 0.0
        self._heads: deque[tuple[int, float]] = deque()  # the primary's offsets that we have not reached, and when

    def is_good(self) -> bool:
        """Return whether the feed has received all that the primary had written a few seconds ago.

        Raise PlanAgain if the primary was demoted, or `has_moved()` is true.
        At most once in each TICK, it asks the primary for its offset, and notes that for `behind_since`.
        """
        now = time.monotonic()
        if now - self._checked_at >= TICK:
            replication = self._primary.info("replication")
            if replication["role"] != "master" or self._has_moved():
                raise PlanAgain
            self._heads.append((head_of(replication).offset, now))
            self._checked_at = now
        return not any(offset > self._received() and now - at > _MOST_LAG for offset, at in self._heads)

    def behind_since(self, carried_over: StreamPosition) -> float | None:
        """Return since when (time.monotonic) the primary has been seen ahead of `carried_over`, or None if it has not.

        `carried_over` is the position up to which changes have been applied. Offsets up to it are forgotten.
        """
        while self._heads and self._heads[0][0] <= carried_over.offset:
            self._heads.popleft()
        return self._heads[0][1] if self._heads else None
