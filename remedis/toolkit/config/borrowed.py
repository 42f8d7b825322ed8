"""Settings that a task changes for a while. They are recorded first, so that the next run can put them back."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, create_index, find_record_id
from remedis.server.connection import ReadOnlyServer, Server
from remedis.state.folder import Migration, State
from remedis.toolkit.config.live import read_live, set_live

_MIGRATIONS: list[Migration] = [
    "CREATE TABLE borrowed (server TEXT, task TEXT, settings TEXT, PRIMARY KEY (server, task));",
    partial(create_index, identities={}),
]

# For each setting: its own value, and ours.
Borrowed = dict[str, tuple[str, str]]


class CannotBorrow(Failure):
    """The server has refused a setting."""


class BorrowedSettings:
    """Those of one task on one server."""

    def __init__(self, state: State, task: str) -> None:
        self._state = state
        self._task = task

    def left_by_killed_run(self, server: ReadOnlyServer) -> Borrowed:
        with self._state.database("borrowed", _MIGRATIONS, create=False) as database:
            where = find_record_id(database, KeyspaceIdentity.of_server(server)), self._task
            row = database.execute("SELECT settings FROM borrowed WHERE server = ? AND task = ?", where).fetchone()
        return {name: (own, ours) for name, (own, ours) in json.loads(row[0]).items()} if row else {}

    @contextmanager
    def borrowing(self, server: Server, wanted: Mapping[str, str]) -> Iterator[None]:
        live = read_live(server, wanted)
        borrowed = {name: (own, wanted[name]) for name, own in live.items() if own != wanted[name]}
        self._save(server, borrowed)
        try:
            for name, (_, ours) in borrowed.items():
                if objection := set_live(server, name, ours):
                    raise CannotBorrow(objection)
            yield
        finally:
            try:
                self.put_back(server, borrowed)
            except TransientError:
                self.put_back(server, borrowed)  # on a new connection; writing a setting twice does no harm

    def put_back(self, server: Server, borrowed: Borrowed) -> list[Change]:
        """A setting that someone else has changed since stays as it is."""
        live, changes = read_live(server, borrowed), []
        for name, (own, ours) in reversed(borrowed.items()):
            if live.get(name) == ours:
                if set_live(server, name, own) or read_live(server, [name])[name] != own:
                    raise Failure(f"{name} is still {ours}; set it back to {own}")
                changes.append(Change(name, ours, own))
        self._save(server, {})
        return changes

    def _save(self, server: ReadOnlyServer, borrowed: Borrowed) -> None:
        with self._state.database("borrowed", _MIGRATIONS) as database, database:
            row = claim_record_id(database, KeyspaceIdentity.of_server(server)), self._task, json.dumps(borrowed)
            database.execute("REPLACE INTO borrowed VALUES (?, ?, ?)", row)
