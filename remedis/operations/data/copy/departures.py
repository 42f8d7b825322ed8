"""The copied keys that the source no longer has, and whether they are few enough to remove."""

import csv
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from remedis.core.files import replacing_text
from remedis.core.text import count, show
from remedis.framework.events import Progress
from remedis.operations.data.copy.lane import Lane
from remedis.toolkit.keys.transfer.whole_key import CLOCK_ERROR_MS

_FEW = 10
_PAGE = 1000


class Departures:
    """Finds the keys that have left the source unseen.

    The application may have deleted them, or the source may have lost them, and then the target has the last copies.
    Only their number tells which. Each database and each shard is judged alone, since it can be emptied alone.
    """

    def __init__(self) -> None:
        """Open a temporary SQLite database for the keys, which lasts until `close`."""
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE departed (db, to_db, key, is_missing)")
        self._copied = Counter[tuple[int, str]]()
        self._missing = Counter[tuple[int, str]]()

    def close(self) -> None:
        """Close the database that holds the keys' names."""
        self._database.close()

    def find(self, lane: Lane, chosen: Callable[[list[bytes]], list[bytes]]) -> Iterator[Progress]:
        """Record the copied keys that have left the source, and count those that the target still holds unexpired.

        `lane` has the two databases and their journal. `chosen` filters the journal's key names to the followed ones.
        Yield progress.
        """
        source, target = lane.reader.keyspace, lane.sink.keyspace

        def places(keys: set[bytes]) -> Iterator[tuple[int, str]]:
            """Return the source's database and the address of the key's primary, once for each of these keys."""
            return ((source.db, source.primary_of(key).endpoint.address) for key in keys)

        for keys in map(chosen, lane.claims.pages()):
            existing = lane.reader.existing(keys)
            self._copied.update(places(existing))
            if departed := [key for key in keys if key not in existing]:
                expired = lane.claims.expired(departed, target.primaries[0].now_ms() + CLOCK_ERROR_MS)
                missing = lane.sink.reader.existing(departed) - expired
                self._copied.update(places(missing))
                self._missing.update(places(missing))
                rows = [(source.db, target.db, key, key in missing) for key in departed]
                self._database.executemany("INSERT INTO departed VALUES (?, ?, ?, ?)", rows)
            yield Progress("looking for the copied keys in the source")

    def excess(self) -> str:
        """Return a message on the first database and shard that lacks too many copied keys, or '' if none does.

        Too many is over a tenth of its copied keys and over 10, or over half of them. Call `find` first.
        """
        for (db, address), missing in self._missing.items():
            copied = self._copied[db, address]
            if missing > min(max(_FEW, copied // 10), copied // 2):
                return f"db {db} of {address} lacks {missing:,} of the {count(copied, 'key')} copied from it"
        return ""

    def pages(self, db: int) -> Iterator[list[bytes]]:
        """Yield, a page at a time, the copied keys that `find` saw to be gone from this database of the source."""
        rows = self._database.execute("SELECT key FROM departed WHERE db = ?", [db])
        while keys := [key for (key,) in rows.fetchmany(_PAGE)]:
            yield keys

    def save(self, path: Path) -> None:
        """Write the keys that the source has lost, and the target still holds, as a CSV file for --keys-from."""
        rows = self._database.execute("SELECT key, to_db FROM departed WHERE is_missing")
        with replacing_text(path, 0o600) as file:
            writer = csv.writer(file)
            writer.writerow(("key", "db"))
            writer.writerows((show(key), db) for key, db in rows)
