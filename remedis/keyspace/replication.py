"""Waiting until a primary's replicas have what was written to it."""

import time
from collections.abc import Sequence

from remedis.core.errors import Failure, TransientError
from remedis.keyspace.members import replicas_in
from remedis.server.connection import ReadOnlyServer

_TIMEOUT_MS = 1000
_ACK_PERIOD = 1.1  # seconds; how often a replica reports its offset when nobody asks


class ReplicaConfirmation:
    """Confirms the writes to one primary.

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
        """Raises TransientError if a replica does not confirm in time."""
        primary = self._primary
        if not self._replicas or self._writes == primary.link.writes:
            return
        if not self._confirmed_by_wait():
            self._await_offset()
        self._writes, self._connections = primary.link.writes, primary.link.connections

    def _confirmed_by_wait(self) -> bool:
        primary, expected = self._primary, len(self._replicas)
        if primary.link.connections != self._connections:
            return False
        confirmed = primary.attempt("WAIT", expected, _TIMEOUT_MS)
        if confirmed is not None and confirmed < expected:
            raise self._unconfirmed()
        return confirmed is not None and primary.link.connections == self._connections

    def _await_offset(self) -> None:
        info = self._primary.info("replication")
        offset, replication_id = int(info["master_repl_offset"]), info.get("master_replid")
        started = time.monotonic()
        while not self._acknowledged(info, offset):
            waited = time.monotonic() - started
            if waited > _TIMEOUT_MS / 1000 + _ACK_PERIOD:
                raise self._unconfirmed()
            # Asking for one replica too many makes the primary ask them all for their offsets now.
            asked = self._primary.attempt("WAIT", len(self._replicas) + 1, 1) is not None
            if not asked and self._replicas_have(offset, replication_id):
                return
            time.sleep(min(0.05, waited / 4))
            info = self._primary.info("replication")

    def _acknowledged(self, info: dict[str, str], offset: int) -> bool:
        current = [r for r in replicas_in(info) if r["state"] == "online" and int(r["offset"]) >= offset]
        return len(current) >= len(self._replicas)

    def _replicas_have(self, offset: int, replication_id: str | None) -> bool:
        if not self._reachable:
            return False
        try:
            views = [replica.info("replication") for replica in self._replicas]
        except Failure:
            self._reachable = False
            return False
        return all(
            view.get("master_replid") == replication_id and int(view.get("slave_repl_offset", -1)) >= offset
            for view in views
        )

    def _unconfirmed(self) -> TransientError:
        lagging = len(replicas_in(self._primary.info("replication"))) >= len(self._replicas)
        return TransientError(f"a replica of {self._primary.endpoint.address} {'lags' if lagging else 'has left'}")
