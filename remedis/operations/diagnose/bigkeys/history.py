"""Earlier reports, for the growth since. The older they are, the fewer stay, and the less each holds."""

import json
import sqlite3
import time
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from remedis.core.text import parse_name, show
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, find_record_id, index_addresses
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.state.folder import Migration, State
from remedis.state.thinning import DAY, HOUR, surplus

REMEMBERED = 10_000  # keys of each host, in its last report
FAMILY, OWNER = -1, -2  # in place of a database
_KEPT_LONG = 300  # keys, and as many families and owners, in any earlier report
_SPACINGS = ((DAY, HOUR), (35 * DAY, DAY), (400 * DAY, 7 * DAY))
_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (source TEXT PRIMARY KEY, taken REAL);
CREATE TABLE IF NOT EXISTS sizes (source TEXT, db INTEGER, name BLOB, size INTEGER, PRIMARY KEY (source, db, name));
"""
_SERIES = "CREATE TABLE series (source TEXT, taken REAL, total INTEGER, sizes BLOB, PRIMARY KEY (source, taken))"

Sizes = dict[tuple[int, bytes], int]  # by database and name


@dataclass(frozen=True)
class EarlierReport:
    """A stored report: when it was made, the size of all its keys, and the sizes that it has kept."""

    taken: float
    total: int
    sizes: Sizes

    def size_of(self, kind: int, name: bytes) -> int | None:
        """Return the size of a family or an owner: 0 if it had no keys then, and None if the report does not say.

        `kind` is FAMILY or OWNER.
        """
        if (kind, name) in self.sizes:
            return self.sizes[kind, name]
        return 0 if self._is_whole_by_kind[kind] else None

    @cached_property
    def _is_whole_by_kind(self) -> dict[int, bool]:
        """A map from FAMILY and from OWNER to whether the stored sizes of that kind cover the report's total."""
        sums = {kind: sum(size for (db, _), size in self.sizes.items() if db == kind) for kind in (FAMILY, OWNER)}
        return {kind: size >= self.total for kind, size in sums.items()}


def recall(state: State, origin: Path | ReadOnlyKeyspace, within: float | None) -> EarlierReport | None:
    """Return the oldest stored report of the last `within` seconds, or the newest one if `within` is not given.

    Return None if there is no such report. `origin` is a dump file, or one shard.
    """
    order = "taken" if within else "taken DESC"
    query = f"SELECT taken, total, sizes FROM series WHERE source = ? AND taken >= ? ORDER BY {order} LIMIT 1"
    with state.database("bigkeys", _MIGRATIONS, create=False) as database:
        source = str(origin) if isinstance(origin, Path) else find_record_id(database, *_identity(origin))
        row = database.execute(query, (source, time.time() - within if within else 0)).fetchone()
    return EarlierReport(row[0], row[1], _unpacked(row[2])) if row else None


def remember(state: State, origin: Path | ReadOnlyKeyspace, total: int, sizes: Sizes) -> None:
    """Store a report in the state folder, so that later reports can show growth.

    `origin` is a dump file, or one shard. `total` is the bytes of all its keys.
    `sizes` has the bytes of each big key, family and owner.
    Older reports are shortened or deleted, as `add_report` says.
    """
    with state.database("bigkeys", _MIGRATIONS) as database, database:
        source = str(origin) if isinstance(origin, Path) else claim_record_id(database, *_identity(origin))
        add_report(database, source, EarlierReport(time.time(), total, sizes))


def add_report(database: sqlite3.Connection, source: str, report: EarlierReport) -> None:
    """Store a report for `source`, cut its previous one down to the largest entries, and thin out its older ones.

    Reports of any source that are more than 400 days old are deleted.
    """
    last = "SELECT taken, sizes FROM series WHERE source = ? ORDER BY taken DESC LIMIT 1"
    for taken, packed in database.execute(last, (source,)).fetchall():
        shorter = _packed(_largest(_unpacked(packed)))
        database.execute("UPDATE series SET sizes = ? WHERE (source, taken) = (?, ?)", (shorter, source, taken))
    database.execute(
        "REPLACE INTO series VALUES (?, ?, ?, ?)", (source, report.taken, report.total, _packed(report.sizes))
    )
    times = [taken for (taken,) in database.execute("SELECT taken FROM series WHERE source = ?", (source,))]
    gone = [(source, taken) for taken in surplus(times, report.taken, _SPACINGS)]
    database.executemany("DELETE FROM series WHERE (source, taken) = (?, ?)", gone)
    database.execute("DELETE FROM series WHERE taken < ?", (report.taken - _SPACINGS[-1][0],))


def _largest(sizes: Sizes) -> Sizes:
    """Return only the largest keys, families and owners, up to `_KEPT_LONG` of each."""
    kinds: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
    for place in sorted(sizes, key=lambda place: -sizes[place]):
        kinds[min(0, place[0])].append(place)
    return {place: sizes[place] for places in kinds.values() for place in places[:_KEPT_LONG]}


def _packed(sizes: Sizes) -> bytes:
    """Return the sizes as compressed JSON."""
    return zlib.compress(json.dumps([(db, show(name), size) for (db, name), size in sizes.items()]).encode())


def _unpacked(packed: bytes) -> Sizes:
    """Return the sizes that `_packed` has stored."""
    return {(db, parse_name(name)): size for db, name, size in json.loads(zlib.decompress(packed))}


def _keep_a_series(database: sqlite3.Connection) -> None:
    """Migrate the database from version 2, which kept one report for each source, to a series of reports."""
    database.execute(_SERIES)
    for source, taken in database.execute("SELECT source, taken FROM reports").fetchall():
        rows = database.execute("SELECT db, name, size FROM sizes WHERE source = ?", (source,))
        sizes = {(db, name): size for db, name, size in rows}
        total = sum(size for (db, _), size in sizes.items() if db == FAMILY)
        database.execute("INSERT INTO series VALUES (?, ?, ?, ?)", (source, taken, total, _packed(sizes)))
    database.execute("DROP TABLE sizes")
    database.execute("DROP TABLE reports")


_MIGRATIONS: list[Migration] = [_SCHEMA, partial(index_addresses, query="SELECT source FROM reports"), _keep_a_series]


def _identity(shard: ReadOnlyKeyspace) -> tuple[KeyspaceIdentity, ReadOnlyKeyspace | None]:
    """Return the two arguments by which a shard's stored reports are looked up: an identity, and a keyspace.

    Outside a cluster they are the shard's identity and the shard. The shards of a cluster share one identity,
    so there they are the identity of the shard's primary, and None.
    """
    if shard.is_cluster:
        return KeyspaceIdentity.of_server(shard.primaries[0]), None
    return KeyspaceIdentity.of(shard), shard
