"""Sizes from the last report, for the growth since."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, find_record_id, index_addresses
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.state.folder import Migration, State

REMEMBERED = 10_000  # keys of each host
FAMILY = -1  # in place of a database
_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (source TEXT PRIMARY KEY, taken REAL);
CREATE TABLE IF NOT EXISTS sizes (source TEXT, db INTEGER, name BLOB, size INTEGER, PRIMARY KEY (source, db, name));
"""
_MIGRATIONS: list[Migration] = [_SCHEMA, partial(index_addresses, query="SELECT source FROM reports")]


@dataclass(frozen=True)
class EarlierReport:
    """When the last report was made, and its sizes by database and name."""

    taken: float
    sizes: dict[tuple[int, bytes], int]


def recall(state: State, origin: Path | ReadOnlyKeyspace) -> EarlierReport | None:
    """`origin` is a dump file, or the one shard that was scanned."""
    with state.database("bigkeys", _MIGRATIONS, create=False) as database:
        source = str(origin) if isinstance(origin, Path) else find_record_id(database, *_identity(origin))
        report = database.execute("SELECT taken FROM reports WHERE source = ?", (source,)).fetchone()
        rows = database.execute("SELECT db, name, size FROM sizes WHERE source = ?", (source,))
        return EarlierReport(report[0], {(db, name): size for db, name, size in rows}) if report else None


def remember(state: State, origin: Path | ReadOnlyKeyspace, sizes: Iterable[tuple[int, bytes, int]]) -> None:
    with state.database("bigkeys", _MIGRATIONS) as database, database:
        source = str(origin) if isinstance(origin, Path) else claim_record_id(database, *_identity(origin))
        database.execute("REPLACE INTO reports VALUES (?, ?)", (source, time.time()))
        database.execute("DELETE FROM sizes WHERE source = ?", (source,))
        database.executemany("REPLACE INTO sizes VALUES (?, ?, ?, ?)", ((source, *row) for row in sizes))


def _identity(shard: ReadOnlyKeyspace) -> tuple[KeyspaceIdentity, ReadOnlyKeyspace | None]:
    """The shards of a cluster share its identity, so each goes by that of its primary."""
    if shard.is_cluster:
        return KeyspaceIdentity.of_server(shard.primaries[0]), None
    return KeyspaceIdentity.of(shard), shard
