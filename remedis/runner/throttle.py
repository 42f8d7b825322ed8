"""Between batches: rest, and wait while the fleet needs it."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from remedis.core.text import count
from remedis.core.units import format_duration
from remedis.keyspace.members import replicas_in
from remedis.runner.control import Control
from remedis.runner.settings import Settings
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import parse_info
from remedis.server.session import Session

POLL = 0.1
_LONGEST_REST = 10.0  # a batch that took far longer than any budget was held up by something else
_ACK_PERIOD = 1.1  # how often a replica reports its offset when nobody asks


class Throttle:
    """Holds one job to --duty, --max-lag and --pause-file."""

    def __init__(self, settings: Settings, control: Control, session: Session, say: Callable[[str], None]) -> None:
        """Start pacing the session's work. `say` is called with the reason whenever the job has to wait."""
        self._settings = settings
        self._control = control
        self._session = session
        self._say = say
        self._health: dict[ReadOnlyServer, _PrimaryHealth] = {}
        self._busy = session.busy
        self._rested_at = time.monotonic()
        self._polled_at = 0.0

    def rest(self) -> None:
        """Sleep long enough to keep the server's busy time within --duty, but at most 10 s.

        Time that went on our own work or on the network counts as rest.
        """
        due = self._rested_at + (self._session.busy - self._busy) * 100 / self._settings.duty
        if self._settings.duty < 100 and (owed := due - time.monotonic()) > 0:
            self._control.wait(min(owed, _LONGEST_REST))
        self._busy, self._rested_at = self._session.busy, time.monotonic()

    def wait(self, written_to: Sequence[ReadOnlyServer]) -> None:
        """Wait while the pause file exists, or while a primary in `written_to` needs a break from our writes.

        It needs one while a replica lags beyond --max-lag, or its lazy-free backlog has grown.
        Raise Stopped if the run is to end.
        The pause file and the servers are checked at most once in each `_period`. Other calls check only for a stop.
        """
        self._control.sleep()
        if time.monotonic() - self._polled_at < self._period(written_to):
            return
        while reason := self._reason(written_to):
            self._say(reason)
            self._control.sleep(POLL)
        self._polled_at = time.monotonic()

    def _period(self, written_to: Sequence[ReadOnlyServer]) -> float:
        """Return the seconds between two checks of the servers' health. A slow link makes this longer.

        With replicas or a pause file, it is at most half of --max-lag. It is never less than POLL.
        """
        period = max((server.link.poll_period for server in written_to), default=0.0)
        if self._settings.pause_file or any(health.has_replicas for health in self._health.values()):
            period = min(period, self._settings.max_lag / 2)
        return max(POLL, period)

    def _reason(self, written_to: Sequence[ReadOnlyServer]) -> str | None:
        """Return why to wait: the pause file, a replica's lag or a growing lazy-free backlog. Return None to go on."""
        if (pause_file := self._settings.pause_file) and pause_file.exists():
            return f"{pause_file} exists"
        for server in written_to:
            health = self._health.setdefault(server, _PrimaryHealth(server))
            # One round trip for both, since a slow link would spend much of its time on these looks.
            replication, memory = map(parse_info, server.pipeline([("INFO", "replication"), ("INFO", "memory")]))
            if reason := health.replica_lag(replication, self._settings.max_lag) or health.growing_backlog(memory):
                return reason
        return None


class _PrimaryHealth:
    """The health of one primary. Lag is the age of the oldest write that a replica has not confirmed."""

    def __init__(self, server: ReadOnlyServer) -> None:
        """Start watching a primary, with no writes, replicas or lazy-free backlog seen yet."""
        self.has_replicas = False
        self._server = server
        self._offsets: deque[tuple[int, float]] = deque()
        self._writes = 0
        self._backlog = 0

    def replica_lag(self, info: dict[str, str], allowed: float) -> str | None:
        """Return a reason to wait if a replica is syncing or more than `allowed` seconds behind, and otherwise None.

        `info` is the primary's INFO replication. After new writes, this sends WAIT, so that replicas report at once.
        It also sets `has_replicas`, and remembers the offsets of our writes until all replicas have confirmed them.
        """
        replicas = replicas_in(info)
        self.has_replicas = bool(replicas)
        if not replicas:
            return None
        slowest = min(replicas, key=lambda replica: (replica["state"] == "online", int(replica["offset"])))
        name = f"replica {slowest['ip']}:{slowest['port']}"
        now = time.monotonic()
        if slowest["state"] != "online":
            return f"{name} is synchronising"
        offset, confirmed = int(info["master_repl_offset"]), int(slowest["offset"])
        if self._writes != self._server.link.writes:
            self._writes = self._server.link.writes
            # WAIT makes the replicas report at once.
            asked = self._server.attempt("WAIT", len(replicas), 1) is not None
            self._offsets.append((offset, now if asked else now + _ACK_PERIOD))
        while self._offsets and self._offsets[0][0] <= confirmed:
            self._offsets.popleft()
        lag = now - self._offsets[0][1] if self._offsets else 0.0
        if confirmed < offset:
            lag = max(lag, int(slowest["lag"]) - 2)  # whole seconds of silence, of which two can be normal
        return f"{name} is {format_duration(lag)} behind" if lag > allowed else None

    def growing_backlog(self, memory: dict[str, str]) -> str | None:
        """Return a reason to wait if the lazy-free backlog in INFO `memory` has grown from above 0, or else None.

        Once it grows, wait until it is back where it was. A mere halt in its growth would let it creep up.
        When None is returned, the present backlog becomes the size that later calls compare with.
        """
        backlog = int(memory.get("lazyfree_pending_objects", 0))
        if backlog > self._backlog > 0:
            return f"the lazy-free backlog has grown to {count(backlog, 'key')}"
        self._backlog = backlog
        return None
