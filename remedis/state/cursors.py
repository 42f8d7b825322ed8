"""How far a scan had come when its run was stopped or killed."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from remedis.state.folder import State

_MIGRATIONS = ("CREATE TABLE cursors (scan TEXT PRIMARY KEY, position TEXT, began REAL);",)
_KEPT_FOR = 90 * 86_400  # seconds


class SavedCursor:
    """The place in one scan. Two runs share it if all that `scan` describes is the same.

    It only says where to begin: keys may have come since, so a run that resumes also scans from the start.
    """

    def __init__(self, state: State, scan: object, resources: ExitStack) -> None:
        """Load the saved `position` of the scan that the JSON value `scan` identifies. It is None if there is none.

        The database is opened for writing only when needed, and closes with `resources`.
        """
        self._state = state
        self._resources = resources
        self._scan = hashlib.sha256(json.dumps(scan, sort_keys=True).encode()).hexdigest()
        with state.database("cursors", _MIGRATIONS, create=False) as database:
            row = database.execute("SELECT position, began FROM cursors WHERE scan = ?", [self._scan]).fetchone()
        self.position: list[int] | None = json.loads(row[0]) if row else None
        self.began: float = row[1] if row else time.time()

    def save(self, position: list[int]) -> None:
        """Store the scan's position in the state folder, so that a later run can resume from there.

        `position` is the database's number, followed by the place of the scan within that database.
        """
        self.position = position
        with self._database as database:
            database.execute("REPLACE INTO cursors VALUES (?, ?, ?)", (self._scan, json.dumps(position), self.began))

    def forget(self) -> None:
        """Delete the saved position, so that the next scan begins at the start. Cursors over 90 days old go too."""
        if self.position is not None:
            with self._database as database:
                database.execute(
                    "DELETE FROM cursors WHERE scan = ? OR began < ?", [self._scan, time.time() - _KEPT_FOR]
                )
        self.position, self.began = None, time.time()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        """The store of cursors, which is opened at the first use."""
        database = self._resources.enter_context(self._state.database("cursors", _MIGRATIONS))
        database.execute("PRAGMA synchronous=NORMAL")  # a lost cursor costs only time
        return database


@contextmanager
def open_cursor(state: State, scan: object) -> Iterator[SavedCursor]:
    """Yield the SavedCursor for `scan`, a JSON value that identifies a scan. Its store is closed after the block."""
    with ExitStack() as resources:
        yield SavedCursor(state, scan, resources)
