"""How far a scan had come when its run was stopped or killed."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

from remedis.state.folder import State

_MIGRATIONS = ("CREATE TABLE cursors (scan TEXT PRIMARY KEY, position TEXT, began REAL);",)
_SAVE_EVERY = 0.1  # seconds


class SavedCursor:
    """The place in one scan. Two runs share it if all that `scan` describes is the same."""

    def __init__(self, database: sqlite3.Connection, scan: object) -> None:
        self._database = database
        self._scan = hashlib.sha256(json.dumps(scan, sort_keys=True).encode()).hexdigest()
        row = database.execute("SELECT position, began FROM cursors WHERE scan = ?", [self._scan]).fetchone()
        self.position: list[int] | None = json.loads(row[0]) if row else None
        self.began: float = row[1] if row else time.time()
        self._saved_at = time.monotonic()

    def advance(self, position: list[int]) -> None:
        """Everything before this position is done."""
        self.position = position
        if time.monotonic() - self._saved_at > _SAVE_EVERY:
            self.save()

    def save(self) -> None:
        with self._database:
            if self.position is None:
                self._database.execute("DELETE FROM cursors WHERE scan = ?", [self._scan])
            else:
                row = self._scan, json.dumps(self.position), self.began
                self._database.execute("REPLACE INTO cursors VALUES (?, ?, ?)", row)
        self._saved_at = time.monotonic()


@contextmanager
def open_cursor(state: State, scan: object) -> Iterator[SavedCursor]:
    """The cursor is kept if the block is cut short, and forgotten if it comes to its end."""
    with state.database("cursors", _MIGRATIONS) as database:
        database.execute("PRAGMA synchronous=NORMAL")  # a lost cursor costs only time
        cursor = SavedCursor(database, scan)
        try:
            yield cursor
            cursor.position = None
        finally:
            cursor.save()
