"""How far each key of an archive has been put back."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

from remedis.archive.reader import Entry
from remedis.operations.base import Target

_SCHEMA = """
CREATE TABLE IF NOT EXISTS restored (
    archive TEXT, db INTEGER, key BLOB, target TEXT,
    newest INTEGER, floor INTEGER, position INTEGER, in_flight INTEGER, length INTEGER, created INTEGER, done INTEGER,
    PRIMARY KEY (archive, db, key, target)
);
CREATE TABLE IF NOT EXISTS targets (target TEXT, name TEXT, PRIMARY KEY (target, name));
"""


@dataclass
class Mark:
    newest: int  # the newest batch of this restore
    floor: int = 0  # batches up to this one were put back by an earlier restore
    position: int = 0  # elements that are back
    in_flight: int = 0  # list elements whose push was not confirmed
    length: int = 0  # of the list before that push
    created: bool = False
    done: bool = False


class Journal:
    def __init__(self, database: sqlite3.Connection, archive: str, target: Target) -> None:
        self._database = database
        self._archive = archive
        self._target = target
        known: dict[str, set[str]] = {}
        for name, other in database.execute("SELECT target, name FROM targets"):
            known.setdefault(name, set()).add(other)
        # After a failover the keyspace goes by another member's name.
        self._former_names = set(target.keyspace.recognise(known))
        self._names_noted: set[str] = set()

    def mark(self, entry: Entry) -> Mark | None:
        keyspace = self._target.keyspace
        rows = self._database.execute(
            "SELECT * FROM restored WHERE archive = ? AND db = ? AND key = ? ORDER BY rowid DESC",
            (self._archive, keyspace.db, entry.key),
        )
        return next((Mark(*row[4:]) for row in rows if row[3] in keyspace.names | self._former_names), None)

    def save(self, entry: Entry, mark: Mark) -> None:
        where = self._archive, self._target.keyspace.db, entry.key, self._target.host.name
        new = self._target.keyspace.names - self._names_noted
        self._names_noted |= new
        with self._database:
            self._database.executemany("REPLACE INTO targets VALUES (?, ?)", [(where[-1], name) for name in new])
            self._database.execute(f"REPLACE INTO restored VALUES ({','.join('?' * 11)})", (*where, *astuple(mark)))


@contextmanager
def open_journal(archive: str, target: Target) -> Iterator[Journal]:
    with target.run.state.database("restore", [_SCHEMA], create=not target.run.check) as database:
        yield Journal(database, archive, target)
