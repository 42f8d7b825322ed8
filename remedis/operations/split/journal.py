"""What remedis last wrote for each field of one split, and which phase the split is in."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from typing import Any, Literal

from remedis.operations.base import Target
from remedis.operations.split.rules import Row, Status

# A first copy appends to `fresh`, which is sorted into `fields` in one go. Inserting at random into
# an index would cost a page of disk for each field.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS split (about TEXT);
CREATE TABLE IF NOT EXISTS fields (
    id INTEGER PRIMARY KEY, field BLOB UNIQUE, source INTEGER, expires_at INTEGER, written INTEGER,
    previous INTEGER, status INTEGER
);
CREATE TABLE IF NOT EXISTS fresh (field BLOB, source INTEGER, expires_at INTEGER, written INTEGER);
CREATE TABLE IF NOT EXISTS owned (key BLOB PRIMARY KEY) WITHOUT ROWID;
"""
_AT_ONCE = 500

Stage = Literal["new", "copying", "cutting", "cut", "rolling-back", "rolled-back", "closed"]


@dataclass
class About:
    stage: Stage = "new"
    options: dict[str, Any] = field(default_factory=dict)
    servers: list[str] = field(default_factory=list)  # names and addresses that the keyspace has gone by
    run_ids: dict[str, str] = field(default_factory=dict)  # of the primaries, by address
    restarted: bool = False  # if so, a missing target may be lost, not deleted
    expires_at: int | None = None  # the source's
    confirmed: int = 0  # rows of `fresh` up to this one are on the server


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        stored = database.execute("SELECT about FROM split").fetchone()
        self.about = About(**json.loads(stored[0])) if stored else About()

    def commit(self) -> None:
        self._database.execute("REPLACE INTO split (rowid, about) VALUES (1, ?)", [json.dumps(asdict(self.about))])
        self._database.commit()

    def enter(self, stage: Stage) -> None:
        self.about.stage = stage
        if stage == "closed":
            for table in ("fields", "fresh", "owned"):
                self._database.execute(f"DELETE FROM {table}")
        self.commit()
        if stage == "closed":
            self._database.execute("VACUUM")

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM fields").fetchone()[0])

    @property
    def last_id(self) -> int:
        return int(self._database.execute("SELECT coalesce(max(id), 0) FROM fields").fetchone()[0])

    def sources(self, fields: Sequence[bytes]) -> Iterator[tuple[bytes, int, int | None, int | None, int]]:
        """Field, id, source, expiry and status: all that a pass needs to skip a field that has not changed."""
        return self._where_in("SELECT field, id, source, expires_at, status FROM fields WHERE field", fields)

    def rows(self, fields: Sequence[bytes]) -> dict[bytes, Row]:
        query = "SELECT field, source, expires_at, written, previous, status FROM fields WHERE field"
        return {name: Row(*row) for name, *row in self._where_in(query, fields)}

    def fields_with(self, ids: Sequence[int]) -> list[bytes]:
        return [name for (name,) in self._where_in("SELECT field FROM fields WHERE id", ids)]

    def put(self, rows: dict[bytes, Row | None]) -> None:
        self._database.executemany("DELETE FROM fields WHERE field = ?", [[n] for n, row in rows.items() if not row])
        self._database.executemany(
            "INSERT INTO fields VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (field) DO UPDATE "
            "SET source = ?2, expires_at = ?3, written = ?4, previous = ?5, status = ?6",
            [(name, *row) for name, row in rows.items() if row],
        )
        self._database.commit()

    def intend(self, rows: Iterable[tuple[bytes, int, int | None, int]]) -> None:
        """Before new targets are made."""
        # sqlite3 looks for an adapter for each bytes and None, which takes longer than the insert.
        native = [(bytearray(name), source, expires_at or 0, written) for name, source, expires_at, written in rows]
        self._database.executemany("INSERT INTO fresh VALUES (?, ?, nullif(?, 0), ?)", native)
        self.commit()

    def confirm(self, failed: Sequence[bytes]) -> None:
        """After they are."""
        unconfirmed = "DELETE FROM fresh WHERE rowid > ? AND field = ?"
        self._database.executemany(unconfirmed, [(self.about.confirmed, name) for name in failed])
        self.about.confirmed = self._database.execute("SELECT coalesce(max(rowid), 0) FROM fresh").fetchone()[0]
        self.commit()

    def merge(self) -> None:
        if not self._database.execute("SELECT 1 FROM fresh").fetchone():
            return
        self._database.execute(
            "REPLACE INTO fields SELECT NULL, field, source, expires_at, written, NULL, "
            "CASE WHEN rowid > ? THEN ? ELSE ? END FROM fresh ORDER BY field, rowid",
            (self.about.confirmed, Status.IN_DOUBT, Status.OURS),
        )
        self._database.execute("DELETE FROM fresh")
        self.about.confirmed = 0
        self.commit()

    def owned(self, keys: Sequence[bytes]) -> set[bytes]:
        """Which of these hashes, that several fields share, did not exist until we made them."""
        return {key for (key,) in self._where_in("SELECT key FROM owned WHERE key", keys)}

    def own(self, keys: Iterable[bytes]) -> None:
        self._database.executemany("INSERT OR IGNORE INTO owned VALUES (?)", zip(keys))

    def _where_in(self, query: str, values: Sequence[object]) -> Iterator[Any]:
        for start in range(0, len(values), _AT_ONCE):
            some = values[start : start + _AT_ONCE]
            yield from self._database.execute(f"{query} IN ({','.join('?' * len(some))})", some).fetchall()


@contextmanager
def open_journal(target: Target, source: bytes, *, create: bool) -> Iterator[Journal]:
    """The journal of this key on this keyspace, under whichever of its members it was begun."""
    state, keyspace = target.run.state, target.keyspace
    hosts = [host for shard in keyspace.layout.shards for host in (shard.primary, *shard.replicas)]
    servers = keyspace.names | {host.endpoint.identity for host in hosts}
    stem = "split/" + sha256(b"%d:%b" % (keyspace.db, source)).hexdigest()[:16]
    name = f"{stem}-{sha256(target.host.name.encode()).hexdigest()[:8]}"
    for path in sorted(state.folder.glob(f"{stem}-*.sqlite")):
        with state.database(f"split/{path.stem}", [_SCHEMA], create=False) as database:
            if servers & set(Journal(database).about.servers):
                name = f"split/{path.stem}"
    with state.database(name, [_SCHEMA], create=create) as database:
        database.execute("PRAGMA cache_size=-16000")
        journal = Journal(database)
        journal.about.servers = sorted(servers | set(journal.about.servers))
        yield journal
