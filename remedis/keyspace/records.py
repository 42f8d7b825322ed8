"""Small records that belong to one server or keyspace, such as a borrowed setting or the last slowlog entry seen."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.released_records import copy_released_records
from remedis.server.connection import ReadOnlyServer
from remedis.state.folder import Migration, State

_SCHEMA = """
CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, identity TEXT, written REAL, value TEXT);
CREATE INDEX records_by_name ON records (name);
"""
_CANDIDATES = """
SELECT id, name, identity, written, value FROM records
WHERE name BETWEEN ? AND ? AND EXISTS (SELECT 1 FROM json_each(?) WHERE instr(identity, json_each.value))
"""

# What a record is about. It is found again by what the servers report, never by a name in the inventory.
Owner = ReadOnlyServer | ReadOnlyKeyspace


class Record(NamedTuple):
    """One stored value. `written` is in seconds since 1970."""

    id: int
    name: str
    written: float
    value: Any


class ReadOnlyRecords:
    """Reads the records in a state folder."""

    def __init__(self, state: State) -> None:
        self._state = state

    def get(self, owner: Owner, name: str, max_age: float = float("inf")) -> Any:
        """Return the value stored under `name` for a server or keyspace, or None if it is missing or too old.

        `max_age` is in seconds.
        """
        with self._database(create=False) as database:
            found = _find(database, owner, name, name)
        return found[0].value if found and time.time() - found[0].written < max_age else None

    def starting_with(self, owner: Owner, prefix: str) -> list[Record]:
        """Return the owner's records whose names start with `prefix`, the newest first."""
        with self._database(create=False) as database:
            found = _find(database, owner, prefix, prefix + "\x7f")
        return sorted(found, key=lambda record: record.written, reverse=True)

    @contextmanager
    def _database(self, *, create: bool) -> Iterator[sqlite3.Connection]:
        """Yield the SQLite database of records, inside one transaction. Only `create` makes a missing file."""
        migrations: list[Migration] = [partial(_create, self._state)]
        with self._state.database("records", migrations, create=create) as database, database:
            yield database


class Records(ReadOnlyRecords):
    """Reads and writes the records in a state folder."""

    def put(self, owner: Owner, name: str, value: object) -> int:
        """Store a JSON value under `name` for a server or keyspace, replacing any earlier one.

        Return the record's id, for `remove_by_id`, once the record is on disk.
        """
        identity = json.dumps(_identity_of(owner).to_json(), ensure_ascii=False)
        with self._database(create=True) as database:
            record_id = next((record.id for record in _find(database, owner, name, name)), None)
            row = record_id, name, identity, time.time(), json.dumps(value)
            return database.execute("REPLACE INTO records VALUES (?, ?, ?, ?, ?)", row).lastrowid or 0

    def remove(self, owner: Owner, name: str) -> None:
        """Remove the record of this name that belongs to a keyspace or a server, if there is one."""
        with self._database(create=False) as database:
            found = _find(database, owner, name, name)
        for record in found:
            self.remove_by_id(record.id)

    def remove_by_id(self, record_id: int) -> None:
        """Delete the record with this id from the state folder's database, if it is there."""
        with self._database(create=True) as database:
            database.execute("DELETE FROM records WHERE id = ?", [record_id])


def _create(state: State, database: sqlite3.Connection) -> None:
    """Create the tables, and copy in the records of earlier releases."""
    for statement in filter(str.strip, _SCHEMA.split(";")):
        database.execute(statement)
    copy_released_records(state, database)


def _identity_of(owner: Owner) -> KeyspaceIdentity:
    """Return the identity of a keyspace, or of one server."""
    return KeyspaceIdentity.of(owner) if isinstance(owner, ReadOnlyKeyspace) else KeyspaceIdentity.of_server(owner)


def _find(database: sqlite3.Connection, owner: Owner, first: str, last: str) -> list[Record]:
    """Return the record that best matches the owner, for each name that sorts from `first` to `last`, inclusive."""
    identity = _identity_of(owner)
    records: dict[int, Record] = {}
    owners_by_name: dict[str, dict[int, KeyspaceIdentity]] = {}
    rows = database.execute(_CANDIDATES, [first, last, json.dumps(identity.search_terms())]).fetchall()
    for record_id, name, recorded, written, value in rows:
        records[record_id] = Record(record_id, name, written, json.loads(value))
        owners_by_name.setdefault(name, {})[record_id] = KeyspaceIdentity.from_json(json.loads(recorded))
    keyspace = owner if isinstance(owner, ReadOnlyKeyspace) else None
    best = (identity.find(owners, keyspace)[0] for owners in owners_by_name.values())
    return [records[record_id] for record_id in best if record_id is not None]
