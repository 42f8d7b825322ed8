"""How far each server's slowlog has been dealt with."""

from dataclasses import dataclass
from typing import Literal

from remedis.operations.base import Target

_SCHEMA = """
CREATE TABLE IF NOT EXISTS cursors (
    server TEXT, purpose TEXT, run_id TEXT, last_id INTEGER, file TEXT, offset INTEGER, PRIMARY KEY (server, purpose)
);
"""
# Each has a cursor of its own, so that a look by hand takes nothing from the job that ships or alerts.
Purpose = Literal["seen", "notified", "shipped"]


@dataclass(frozen=True)
class Cursor:
    """Ids start again when a server restarts, and go on after SLOWLOG RESET."""

    run_id: str = ""
    last_id: int = -1
    # While events are being appended: where they begin, so that after a kill the file can tell how far it got.
    file: str | None = None
    offset: int | None = None

    def position(self, run_id: str) -> int:
        return self.last_id if run_id == self.run_id else -1


def load(target: Target, purpose: Purpose) -> Cursor:
    with target.run.state.database("slowlog", [_SCHEMA], create=False) as database:
        query = "SELECT run_id, last_id, file, offset FROM cursors WHERE server = ? AND purpose = ?"
        return Cursor(*database.execute(query, (target.host.endpoint.identity, purpose)).fetchone() or ())


def save(target: Target, purpose: Purpose, cursor: Cursor) -> None:
    with target.run.state.database("slowlog", [_SCHEMA]) as database, database:
        row = target.host.endpoint.identity, purpose, cursor.run_id, cursor.last_id, cursor.file, cursor.offset
        database.execute("REPLACE INTO cursors VALUES (?, ?, ?, ?, ?, ?)", row)
