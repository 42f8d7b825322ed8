"""What `copy --follow` has written to a target, and how far it has followed the source."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from remedis.framework.context import ApplyContext, PlanContext
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.toolkit.keys.transfer.sink import Claims

_SCHEMA = """
CREATE TABLE copied (
    db INTEGER, to_db INTEGER, key BLOB, written INTEGER, previous INTEGER, expires_at INTEGER, stream_groups INTEGER,
    PRIMARY KEY (db, to_db, key)
) WITHOUT ROWID;
CREATE TABLE state (about TEXT);
"""
_RECORD = "copy:"
_AT_ONCE = 500


@dataclass
class FollowState:
    """What is known of the source and the target as a whole."""

    # For each shard: the replication id and the offset up to which every change has been carried over.
    positions: list[list[Any]] = field(default_factory=list)
    valid_for: str = ""  # the choice of keys and the target's processes, as they were then


class CopiedKeys(Claims):
    """The digest of what was last written to each key of one database. Any other contents are someone else's."""

    follows = True

    def __init__(self, database: sqlite3.Connection, db: int, to_db: int) -> None:
        """Use the journal's rows for the copy from the source's database `db` to the target's `to_db`."""
        self._database = database
        self._columns = f"{db:d}, {to_db:d}"
        self._here = f"db = {db:d} AND to_db = {to_db:d}"

    def of(self, keys: Sequence[bytes]) -> Mapping[bytes, Collection[int]]:
        """Return the digests that our copy of each key may have. Keys that the journal lacks are left out.

        A key has the digest of its last write, and also the one before while that write is not confirmed.
        """
        rows = self._select("written, previous", keys)
        return {key: {written} if previous is None else {written, previous} for key, written, previous in rows}

    def metadata(self, key: bytes) -> tuple[int, int]:
        """Return a copied key's expiry in Unix milliseconds (0 for none), and the digest of its consumer groups."""
        ((_, expires_at, groups),) = self._select("expires_at, stream_groups", [key])
        return expires_at, groups

    def expired(self, keys: Sequence[bytes], now_ms: int) -> set[bytes]:
        """Return those of these keys whose TTL, as the journal has it, ends by the Unix time `now_ms`."""
        return {key for key, expires_at in self._select("expires_at", keys) if 0 < expires_at <= now_ms}

    def intend(
        self,
        keys: Sequence[bytes],
        new: Sequence[int],
        old: Sequence[int | None],
        expiries: Sequence[int],
        groups: int = 0,
    ) -> None:
        """Record a write of these keys before it is sent. `new` has their digests after it, and `old` those before.

        `expiries` has their new expiry times. `groups` is the digest of a stream's consumer groups.
        """
        with self._database:
            rows = sorted(zip(keys, new, old, expiries, strict=True), key=lambda row: row[0])
            self._database.executemany(f"REPLACE INTO copied VALUES ({self._columns}, ?, ?, ?, ?, {groups:d})", rows)

    def confirm(self, keys: Sequence[bytes]) -> None:
        """Note that the last writes of these keys have arrived, by dropping their previous digests."""
        with self._database:
            query = f"UPDATE copied SET previous = NULL WHERE {self._here} AND key = ? AND previous IS NOT NULL"
            self._database.executemany(query, zip(keys))

    def forget(self, keys: Sequence[bytes]) -> None:
        """Remove these keys from the journal."""
        with self._database:
            self._database.executemany(f"DELETE FROM copied WHERE {self._here} AND key = ?", zip(keys))

    def pages(self) -> Iterator[list[bytes]]:
        """Yield the names of all copied keys, a page at a time. The journal may be written between pages."""
        query = f"SELECT key FROM copied WHERE {self._here} AND key >= ? ORDER BY key LIMIT 1000"
        start = b""
        while keys := [key for (key,) in self._database.execute(query, [start])]:
            yield keys
            start = keys[-1] + b"\0"

    def _select(self, columns: str, keys: Sequence[bytes]) -> Iterator[Any]:
        """Yield a row of the key and these SQL `columns`, for each of the keys that the journal has."""
        for start in range(0, len(keys), _AT_ONCE):
            some = keys[start : start + _AT_ONCE]
            query = f"SELECT key, {columns} FROM copied WHERE {self._here} AND key IN ({','.join('?' * len(some))})"
            yield from self._database.execute(query, some).fetchall()


class CopyJournal:
    """The SQLite file of one source and one target."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        """Load the saved state of `copy --follow`, if any. `name` is the journal's file name, without its extension."""
        self.name = name  # within the state folder, without an ending
        self._database = database
        stored = database.execute("SELECT about FROM state").fetchone()
        self.state = FollowState(**json.loads(stored[0])) if stored else FollowState()

    def claims(self, db: int, to_db: int) -> CopiedKeys:
        """Return the journal's part for the keys copied from the source's database `db` to the target's `to_db`."""
        return CopiedKeys(self._database, db, to_db)

    def databases(self) -> list[int]:
        """Return the source's databases of which the journal has copied keys."""
        query = "SELECT min(db) FROM copied WHERE db > ?"
        found = [-1]
        while (following := self._database.execute(query, found[-1:]).fetchone()[0]) is not None:
            found.append(following)
        return found[1:]

    def save(self) -> None:
        """Write the journal's state to its file."""
        with self._database:
            self._database.execute("REPLACE INTO state (rowid, about) VALUES (1, ?)", [json.dumps(asdict(self.state))])

    def disown(self) -> None:
        """Erase all copied keys and stream positions from the journal, so that no later run removes those keys."""
        self._database.execute("DELETE FROM copied")
        self.state = FollowState()
        self.save()


@contextmanager
def open_journal(source: PlanContext, target: PlanContext) -> Iterator[CopyJournal]:
    """Open the journal of `copy --follow` for this source and target.

    Only if `source` is an ApplyContext is a missing journal created, and the target's present identity saved.
    """
    identity = target.identity()
    records = source.records.starting_with(source.keyspace, _RECORD)
    found, _ = identity.find({each.name: KeyspaceIdentity.from_json(each.value) for each in records}, target.keyspace)
    name = found or _RECORD + os.urandom(8).hex()
    if isinstance(source, ApplyContext):
        source.records.put(source.keyspace, name, identity.to_json())
    name = name.replace(":", "/")
    with source.run.state.database(name, [_SCHEMA], create=isinstance(source, ApplyContext)) as database:
        # That is safe against a kill. What a power cut loses only makes keys look like someone else's.
        database.execute("PRAGMA synchronous=NORMAL")
        database.execute("PRAGMA cache_size=-16000")
        yield CopyJournal(database, name)
