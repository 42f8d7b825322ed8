"""How far each server's slowlog has been dealt with."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, find_record_id, index_addresses
from remedis.server.connection import ReadOnlyServer
from remedis.state.folder import Migration, State

_SCHEMA = """
CREATE TABLE IF NOT EXISTS cursors (
    server TEXT, purpose TEXT, run_id TEXT, last_id INTEGER, file TEXT, offset INTEGER, PRIMARY KEY (server, purpose)
);
"""
_MIGRATIONS: list[Migration] = [_SCHEMA, partial(index_addresses, query="SELECT DISTINCT server FROM cursors")]
# Each has a cursor of its own, so that a look by hand takes nothing from the job that ships or alerts.
Purpose = Literal["seen", "notified", "shipped"]


@dataclass(frozen=True)
class SlowlogCursor:
    """Ids start again when a server restarts, and go on after SLOWLOG RESET."""

    run_id: str = ""
    last_id: int = -1
    # While events are being appended: where they begin, so that after a kill the file can tell how far it got.
    file: str | None = None
    offset: int | None = None

    def position(self, run_id: str) -> int:
        return self.last_id if run_id == self.run_id else -1


def load(state: State, server: ReadOnlyServer, purpose: Purpose) -> SlowlogCursor:
    with state.database("slowlog", _MIGRATIONS, create=False) as database:
        record_id = find_record_id(database, KeyspaceIdentity.of_server(server))
        query = "SELECT run_id, last_id, file, offset FROM cursors WHERE server = ? AND purpose = ?"
        return SlowlogCursor(*database.execute(query, (record_id, purpose)).fetchone() or ())


def save(state: State, server: ReadOnlyServer, purpose: Purpose, cursor: SlowlogCursor) -> None:
    with state.database("slowlog", _MIGRATIONS) as database, database:
        record_id = claim_record_id(database, KeyspaceIdentity.of_server(server))
        row = record_id, purpose, cursor.run_id, cursor.last_id, cursor.file, cursor.offset
        database.execute("REPLACE INTO cursors VALUES (?, ?, ?, ?, ?, ?)", row)
