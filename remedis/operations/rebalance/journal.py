"""What an unfinished run had in hand: the slots that it may have opened, what it moved, and settings to put back."""

import json
import sqlite3
from dataclasses import asdict, dataclass, field

from remedis.fleet.identity import KeyspaceIdentity
from remedis.operations.base import Target
from remedis.operations.rebalance.replicas import Position


@dataclass
class Transfer:
    """Slots given to one target, with the number of keys in each."""

    source: str
    confirmed: Position  # the target's, when its replicas last had everything
    slots: list[int]
    keys: list[int]


@dataclass
class Record:
    ranges: list[list[int]] = field(default_factory=list)
    stats_turned_on: list[str] = field(default_factory=list)  # node ids
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def slots(self) -> set[int]:
        return {slot for first, last in self.ranges for slot in range(first, last + 1)}


def _file_by_identity(database: sqlite3.Connection) -> None:
    database.execute("CREATE TABLE runs (identity TEXT, record TEXT)")
    for node, record in database.execute("SELECT node, record FROM unfinished").fetchall():
        identity = KeyspaceIdentity.from_version_1(node_ids=[node])
        database.execute("INSERT INTO runs VALUES (?, ?)", (json.dumps(identity.to_json()), record))
    database.execute("DROP TABLE unfinished")


_MIGRATIONS = ("CREATE TABLE IF NOT EXISTS unfinished (node TEXT PRIMARY KEY, record TEXT);", _file_by_identity)


def load(target: Target) -> Record:
    with target.run.state.database("rebalance", _MIGRATIONS, create=False) as database:
        row = database.execute("SELECT record FROM runs WHERE rowid = ?", (_find(database, target),)).fetchone()
    stored = json.loads(row[0]) if row else {}
    transfers = [
        Transfer(**{**transfer, "confirmed": Position(**transfer["confirmed"])})
        for transfer in stored.pop("transfers", ())
    ]
    return Record(**stored, transfers=transfers)


def save(target: Target, record: Record) -> None:
    identity = json.dumps(KeyspaceIdentity.of(target.keyspace).to_json())
    with target.run.state.database("rebalance", _MIGRATIONS) as database, database:
        database.execute("DELETE FROM runs WHERE rowid = ?", (_find(database, target),))
        if record != Record():
            database.execute("INSERT INTO runs VALUES (?, ?)", (identity, json.dumps(asdict(record))))


def _find(database: sqlite3.Connection, target: Target) -> int | None:
    rows = database.execute("SELECT rowid, identity FROM runs")
    identities = {int(row): KeyspaceIdentity.from_json(json.loads(text)) for row, text in rows}
    return KeyspaceIdentity.of(target.keyspace).find(identities, target.keyspace)[0]
