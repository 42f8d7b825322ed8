"""All findings of a restore, for --csv. A result lists only the first thousand."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from remedis.core.results import Finding
from remedis.framework.events import CsvFile

_HEADER = ("host", "database", "key", "code", "severity", "message")


class FindingList:
    """The findings of all hosts for --csv, in a temporary file. A finding that is made again is listed once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        """Create the table in this empty database."""
        self._database = database
        self._lock = threading.Lock()
        database.execute("CREATE TABLE found (host, db, key, code, severity, message, UNIQUE (host, db, key, code))")

    def add(self, host: str, db: int, finding: Finding) -> None:
        """Store one finding about a key."""
        row = host, db, finding.subject, finding.code, finding.severity, finding.message
        with self._lock:
            self._database.execute("REPLACE INTO found VALUES (?, ?, ?, ?, ?, ?)", row)

    def as_csv(self, path: Path) -> CsvFile:
        """Return all findings as the file for --csv."""
        return CsvFile(path, _HEADER, self._database.execute("SELECT * FROM found ORDER BY host, db, key"))


@contextmanager
def open_finding_list() -> Iterator[FindingList]:
    """Open a temporary database for a run's findings."""
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        yield FindingList(database)
