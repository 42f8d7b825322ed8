"""What a run has found, over all hosts. Big keys go to a temporary file, since there may be millions."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from remedis.operations.diagnose.bigkeys.history import EarlierReport
from remedis.operations.diagnose.bigkeys.ttls import TtlSample
from remedis.server.memory import Memory
from remedis.toolkit.keys.families import Families


class BigKey(NamedTuple):
    """One big key on one host."""

    host: str
    db: int
    key: bytes
    type: str
    encoding: str
    size: int
    elements: int | None
    largest: int | None
    expires_at: int | None  # milliseconds since 1970
    ttl: float | None  # seconds, at the time of the scan or the dump


class BigKeyIndex:
    """The big keys and the families of all hosts, sorted by size."""

    def __init__(self, database: sqlite3.Connection) -> None:
        """Create the table of big keys in this empty database, and empty maps for the other results of each host."""
        self._database = database
        self._lock = threading.Lock()
        self.families: dict[str, Families] = {}  # of the hosts that were scanned to the end
        self.earlier: dict[str, EarlierReport | None] = {}
        self.totals: dict[str, int] = {}  # bytes in all keys
        self.memory: dict[str, Memory] = {}  # of the primaries
        self.ttls: dict[str, TtlSample] = {}
        self.selectors: dict[str, dict[str, str]] = {}
        columns = ", ".join(BigKey._fields)
        database.execute(f"CREATE TABLE big ({columns}, PRIMARY KEY (host, db, key))")

    def start(self, host: str, selector: dict[str, str]) -> None:
        """Begin a host's scan, and drop the keys and TTLs of any earlier attempt.

        `selector` has the flags that choose this host in a remedy's command line.
        """
        self.selectors[host] = selector
        self.ttls[host] = TtlSample()
        with self._lock:
            self._database.execute("DELETE FROM big WHERE host = ?", (host,))

    def add(self, keys: Iterable[BigKey]) -> None:
        """Store these big keys."""
        with self._lock:
            self._database.executemany(f"REPLACE INTO big VALUES ({','.join('?' * len(BigKey._fields))})", keys)

    def count(self, least: int, host: str | None = None) -> int:
        """Return how many stored keys take at least `least` bytes, on one host or on all."""
        query = "SELECT count(*) FROM big WHERE size >= ? AND host = coalesce(?, host)"
        return int(self._database.execute(query, (least, host)).fetchone()[0])

    def largest(self, least: int, host: str | None = None, limit: int = -1) -> Iterator[BigKey]:
        """Return the keys of at least `least` bytes, the largest first, on one host or on all.

        It returns at most `limit` of them. -1 means all.
        """
        query = (
            "SELECT * FROM big WHERE size >= ? AND host = coalesce(?, host) ORDER BY size DESC, host, db, key LIMIT ?"
        )
        return map(BigKey._make, self._database.execute(query, (least, host, limit)))


@contextmanager
def open_index() -> Iterator[BigKeyIndex]:
    """Open a temporary database for a run's big keys."""
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        yield BigKeyIndex(database)
