"""What a change of roles had set out to do, for the run that finds it cut off."""

import json
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, create_index, find_record_id
from remedis.server.connection import ReadOnlyServer
from remedis.state.folder import Migration, State

_MIGRATIONS: list[Migration] = [
    "CREATE TABLE notes (server TEXT, name TEXT, written REAL, value TEXT, PRIMARY KEY (server, name));",
    partial(create_index, identities={}),
]
_KEPT = 86_400  # seconds; a run that comes later means a new round


class Notes:
    """Notes under one name, each about one server. They outlive that server's restart."""

    def __init__(self, state: State, name: str) -> None:
        self._state = state
        self._name = name

    def get(self, server: ReadOnlyServer) -> Any:
        with self._state.database("roles", _MIGRATIONS, create=False) as database:
            where = find_record_id(database, KeyspaceIdentity.of_server(server)), self._name, time.time() - _KEPT
            row = database.execute(
                "SELECT value FROM notes WHERE server = ? AND name = ? AND written > ?", where
            ).fetchone()
        return json.loads(row[0]) if row else None

    def set(self, servers: Mapping[ReadOnlyServer, object]) -> None:
        """All at once. None takes a note away."""
        with self._state.database("roles", _MIGRATIONS) as database, database:
            for server, value in servers.items():
                row = (
                    claim_record_id(database, KeyspaceIdentity.of_server(server)),
                    self._name,
                    time.time(),
                    json.dumps(value),
                )
                database.execute("REPLACE INTO notes VALUES (?, ?, ?, ?)", row)

    def forget(self, servers: Iterable[KeyspaceIdentity]) -> None:
        with self._state.database("roles", _MIGRATIONS) as database, database:
            for server in servers:
                where = find_record_id(database, server), self._name
                database.execute("DELETE FROM notes WHERE server = ? AND name = ?", where)
