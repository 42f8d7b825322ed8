"""Readings of the servers' counters. Two of them say what happened in between."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.state.folder import State
from remedis.state.thinning import DAY, HOUR, MINUTE, surplus

_SCHEMA = """
CREATE TABLE readings (server TEXT, at REAL, fields TEXT, PRIMARY KEY (server, at)) WITHOUT ROWID;
CREATE TABLE thinned (server TEXT PRIMARY KEY, at REAL);
"""
_MIGRATIONS = (_SCHEMA,)
_SPACINGS = ((HOUR, 1), (DAY, MINUTE), (7 * DAY, 5 * MINUTE), (60 * DAY, HOUR), (400 * DAY, DAY))
_SINCE = """
SELECT at, fields FROM readings WHERE server = ?1
AND at >= coalesce((SELECT max(at) FROM readings WHERE server = ?1 AND at <= ?2), ?2) ORDER BY at
"""


class Reading(NamedTuple):
    """What one INFO said. The stored form goes by position, so a new field goes last, with a default."""

    at: float  # seconds since 1970 by our clock, so that a server's own may be wrong
    run_id: str
    uptime: int
    follows: str  # its primary's address; empty for a primary
    promoted_from: str  # the replication id that it had as a replica, where it has been promoted since its start
    loaded_keys: int  # from its files, at its start
    memory: int
    memory_limit: int
    keys: int
    clients: int
    fork_seconds: float  # of its last fork
    # These count up from the start of the process, or from CONFIG RESETSTAT.
    commands: int
    command_seconds: float
    cpu_seconds: float  # of the main thread
    connections: int
    refused_connections: int
    hits: int
    misses: int
    bytes_in: int
    bytes_out: int
    evicted: int
    forks: int
    full_syncs: int
    errors: dict[str, int]

    @property
    def started(self) -> float:
        """When the server started, in seconds since 1970."""
        return self.at - self.uptime


def readings_since(state: State, server: str, since: float) -> list[Reading]:
    """Return a server's readings after the Unix time `since`, led by the last one at or before it. Oldest first.

    `server` is the `identity` of the server's endpoint.
    """
    with state.database("counters", _MIGRATIONS, create=False) as database:
        rows = database.execute(_SINCE, (server, since)).fetchall()
    return [Reading(at, *json.loads(fields)) for at, fields in rows]


class CounterWriter:
    """Stores readings, and thins out the old ones. Threads may share it."""

    def __init__(self, state: State, resources: ExitStack) -> None:
        """Open nothing yet. The database is opened at the first reading, and closes with `resources`."""
        self._state = state
        self._resources = resources
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    def add(self, server: str, reading: Reading) -> None:
        """Store a reading, and thin out the old ones. Raise Failure if the state folder cannot be written.

        `server` is the `identity` of the endpoint that the reading is from.
        """
        row = server, reading.at, json.dumps(reading[1:], separators=(",", ":"))
        try:
            with self._lock, self._opened() as database:
                database.execute("REPLACE INTO readings VALUES (?, ?, ?)", row)
                _thin_out(database, server, reading.at)
        except (sqlite3.Error, OSError) as error:
            raise Failure(f"cannot keep the counters in {self._state.folder}: {error}") from None

    def _opened(self) -> sqlite3.Connection:
        """Return the connection to the counters database, and open it at the first call."""
        if not self._database:
            self._database = self._resources.enter_context(self._state.database("counters", _MIGRATIONS))
            self._database.execute("PRAGMA synchronous=NORMAL")  # a lost reading only makes one span longer
        return self._database


@contextmanager
def open_counters(state: State) -> Iterator[CounterWriter]:
    """Yield a writer of counter readings, whose store is closed at the end of the block."""
    with ExitStack() as resources:
        yield CounterWriter(state, resources)


def _thin_out(database: sqlite3.Connection, server: str, now: float) -> None:
    """Thin out a server's old readings, and delete all readings of servers that have not been seen for 60 days.

    It does nothing if it has run for this server in the last hour.
    """
    last = database.execute("SELECT at FROM thinned WHERE server = ?", (server,)).fetchone()
    if last and abs(now - last[0]) < HOUR:
        return
    database.execute("REPLACE INTO thinned VALUES (?, ?)", (server, now))
    times = [at for (at,) in database.execute("SELECT at FROM readings WHERE server = ?", (server,))]
    gone = [(server, at) for at in surplus(times, now, _SPACINGS)]
    database.executemany("DELETE FROM readings WHERE server = ? AND at = ?", gone)
    # In a fleet whose addresses change, most servers are never seen again.
    oldest = now - _SPACINGS[-2][0]
    database.execute("DELETE FROM readings WHERE server IN (SELECT server FROM thinned WHERE at < ?)", (oldest,))
    database.execute("DELETE FROM thinned WHERE at < ?", (oldest,))
