"""Waiting until a primary's replicas have what was written to it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from remedis.core.errors import Failure, TransientError
from remedis.keyspace.members import replicas_in
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import parse_fields
from remedis.server.replication_stream import StreamPosition, head_of

_TIMEOUT_MS = 1000
_ACK_PERIOD = 1.1  # seconds; how often a replica reports its offset when nobody asks
_LONGEST_TICK = 0.02  # seconds
_SHORTEST_KEY = len(b"$0\r\n\r\n")  # bytes in the stream


def within(seconds: float, condition: Callable[[], object]) -> bool:
    """Poll the condition for up to `seconds`, and return whether it became true. A TransientError counts as false.

    It ignores requests to stop the run, since paused writers may be waiting for the outcome.
    """
    started = time.monotonic()
    while True:
        with suppress(TransientError):
            if condition():
                return True
        if (waited := time.monotonic() - started) > seconds:
            return False
        time.sleep(min(_LONGEST_TICK, 0.001 + waited / 8))


def has_reached(replica: ReadOnlyServer, position: StreamPosition) -> bool:
    """Return whether a replica has its primary's stream up to this position, by the replica's own INFO."""
    info = replica.info("replication")
    if info.get("master_replid2") == position.replication_id:  # there has been a failover since
        return int(info["second_repl_offset"]) > position.offset
    is_that_stream = info.get("master_replid") == position.replication_id
    return is_that_stream and int(info.get("slave_repl_offset", -1)) >= position.offset


def catches_up(primary: ReadOnlyServer, replica: ReadOnlyServer, seconds: float) -> bool:
    """Return whether the replica gets, within this time, all that the primary has now."""
    head = head_of(primary.info("replication"))
    return within(seconds, lambda: has_reached(replica, head))


def has_as_many_keys(primary: ReadOnlyServer, replica: ReadOnlyServer, seconds: float, share: float = 1.0) -> bool:
    """Return whether, within `seconds`, the replica catches up and holds at least `share` of its primary's key count.

    Equal offsets do not prove that: a replica may evict by itself, or take writes.
    """

    def is_seen() -> bool:
        """Count the primary's keys, wait for the replica to reach that offset, and return whether it has enough.

        Writes that reach the replica after that offset are allowed for, since they may have removed keys.
        """
        head, expected = _keys_at_offset(primary)
        if not within(seconds, lambda: has_reached(replica, head)):
            return False
        position, found = _keys_at_offset(replica)
        # The stream between the two looks names each key that it removes. After a flush, the next looks agree.
        return found + (position.offset - head.offset) // _SHORTEST_KEY >= expected * share

    return within(seconds, is_seen)


def _keys_at_offset(server: ReadOnlyServer) -> tuple[StreamPosition, int]:
    """Return a server's position in the stream and its number of keys, both of one instant."""
    info = server.info("default")
    databases = (line for name, line in info.items() if name.startswith("db") and name[2:].isdecimal())
    return head_of(info), sum(int(parse_fields(line)["keys"]) for line in databases)


class ReplicaConfirmation:
    """Confirms that all replicas of one primary have its writes.

    WAIT covers only the writes of its own connection, and on a new one it answers at once.
    There, and where WAIT is forbidden, the replication offsets decide.
    """

    def __init__(self, primary: ReadOnlyServer, replicas: Sequence[ReadOnlyServer]) -> None:
        self._primary = primary
        self._replicas = replicas
        self._reachable = True  # whether we can ask the replicas themselves
        self._writes: int | None = None  # the primary's counters at the last confirmation
        self._connections: int | None = None

    def wait(self) -> None:
        """Wait until every replica has our writes. Raise TransientError if one does not confirm them in time.

        It returns at once if there are no replicas, or if nothing was written since the last confirmation.
        Otherwise it sends WAIT or compares offsets, and then notes the writes as confirmed.
        """
        primary = self._primary
        if not self._replicas or self._writes == primary.link.writes:
            return
        if not self._confirmed_by_wait():
            self._await_offset()
        self._writes = primary.link.writes
        self._connections = primary.link.connections

    def have_reached(self, position: StreamPosition, *, ask_them: bool = True) -> bool:
        """Return whether all replicas have reached this position in the replication stream, without waiting.

        The primary hears their offsets only once a second, so with `ask_them` they are also asked directly.
        If asking them fails, the answer is False, and later calls go by the primary alone.
        """
        online = [each for each in replicas_in(self._primary.info("replication")) if each["state"] == "online"]
        if sum(int(each["offset"]) >= position.offset for each in online) >= len(self._replicas):
            return True
        if not (ask_them and self._reachable and len(online) >= len(self._replicas)):
            return False
        try:
            return all(has_reached(replica, position) for replica in self._replicas)
        except Failure:
            self._reachable = False
            return False

    def _confirmed_by_wait(self) -> bool:
        """Send WAIT, and return True if all replicas confirm our writes. Raise TransientError if too few do.

        Return False if WAIT cannot tell: it is forbidden, or the connection is new since the last confirmation.
        """
        primary = self._primary
        expected = len(self._replicas)
        if primary.link.connections != self._connections:
            return False
        confirmed = primary.attempt("WAIT", expected, _TIMEOUT_MS)
        if confirmed is not None and confirmed < expected:
            raise self._unconfirmed()
        return confirmed is not None and primary.link.connections == self._connections

    def _await_offset(self) -> None:
        """Wait until all replicas have the primary's present offset. Raise TransientError after about two seconds."""
        info = self._primary.info("replication")
        position = StreamPosition(info.get("master_replid", ""), int(info["master_repl_offset"]))
        started = time.monotonic()
        can_prompt = True
        while not self.have_reached(position, ask_them=not can_prompt):
            waited = time.monotonic() - started
            if waited > _TIMEOUT_MS / 1000 + _ACK_PERIOD:
                raise self._unconfirmed()
            # Asking for one replica too many makes the primary ask them all for their offsets now.
            can_prompt = self._primary.attempt("WAIT", len(self._replicas) + 1, 1) is not None
            time.sleep(min(0.05, waited / 4))

    def _unconfirmed(self) -> TransientError:
        """Return the error that says whether a replica lags, or has left."""
        lagging = len(replicas_in(self._primary.info("replication"))) >= len(self._replicas)
        return TransientError(f"a replica of {self._primary.endpoint.address} {'lags' if lagging else 'has left'}")
