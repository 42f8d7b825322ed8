"""Keeps the sources of one run from overwriting each other's copies under --replace."""

import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.key_page import KeyPage
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Tally
from remedis.toolkit.keys.transfer.differences import Clocks
from remedis.toolkit.keys.transfer.sink import Claims, KeyspaceSink, Planned, SinkOptions
from remedis.toolkit.keys.transfer.whole_key import WholeKey


class _Offers:
    """Which sources have offered each key of the target: a table in a temporary file, which the jobs share."""

    def __init__(self) -> None:
        """Create the table in a temporary database, which is closed when nobody holds this object any more."""
        self._database = database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        self._lock = threading.Lock()
        database.execute("CREATE TABLE offer (db, key, source, PRIMARY KEY (db, key, source)) WITHOUT ROWID")

    def add(self, db: int, keys: Sequence[bytes], source: str) -> None:
        """Note that the host named `source` has these keys to copy into the target's database `db`."""
        with self._lock:
            self._database.executemany("REPLACE INTO offer VALUES (?, ?, ?)", ((db, key, source) for key in keys))

    def of_several(self, db: int, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of these keys that more than one source has offered for the target's database `db`."""
        query = "SELECT count(*) FROM offer WHERE db = ? AND key = ?"
        with self._lock:
            return {key for key in keys if self._database.execute(query, (db, key)).fetchone()[0] > 1}


class SharedSink(KeyspaceSink):
    """The sink of one of several sources. It does not replace a key that another source has too."""

    def __init__(self, target: PlanContext, options: SinkOptions, clocks: Clocks, source: PlanContext) -> None:
        """Make the sink for `target`, and open the run's shared table of which source has which key.

        Raise Failure if this run has no place to share that table between its sources.
        """
        if source.run.kept_for_step is None:
            raise Failure("with `replace`, several sources could overwrite each other's keys. Name them all in `limit`")
        super().__init__(target, options, clocks, source)
        self._offers = source.run.kept_for_step(_Offers)
        self._source_name = source.host.name

    def plan(self, source: KeyPage | WholeKey, claims: Claims | None = None) -> Planned:
        """Record the keys in `source` as offered by this source host, and return their planned writes and conflicts.

        `claims` has the digests of our own earlier copies, which may be overwritten.
        """
        self._offers.add(
            self.keyspace.db, source.keys if isinstance(source, KeyPage) else [source.key], self._source_name
        )
        return super().plan(source, claims)

    def replaceable(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return the keys that may be replaced, without those that several sources have."""
        return super().replaceable(keys) - self._offers.of_several(self.keyspace.db, keys)

    def conflicts(self, keys: Sequence[bytes], *, is_removal: bool = False) -> Iterator[Event]:
        """Yield a finding and a count for these conflicting keys. Those that another source has too say so.

        `is_removal` says that the keys were to be removed, not written. They then all get the usual finding.
        """
        shared = set() if is_removal else self._offers.of_several(self.keyspace.db, keys)
        for key in sorted(shared):
            message = "not copied: another source has this key too. Copy it from one source, with --limit"
            yield Finding("conflict", "critical", show(key), message)
            yield Tally(conflicts=1)
        if others := [key for key in keys if key not in shared]:
            yield from super().conflicts(others, is_removal=is_removal)
