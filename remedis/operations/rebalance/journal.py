"""What an unfinished run had in hand: the slots that it may have opened, what it moved, and settings to put back."""

import json
import sqlite3
from dataclasses import asdict, dataclass, field

from remedis.fleet.identity import KeyspaceIdentity
from remedis.fleet.identity_index import claim_record_id, create_index, find_record_id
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


def _index_node_ids(database: sqlite3.Connection) -> None:
    nodes = [node for (node,) in database.execute("SELECT node FROM unfinished")]
    create_index(database, {node: KeyspaceIdentity.from_version_1(node_ids=[node]) for node in nodes})


_MIGRATIONS = ("CREATE TABLE IF NOT EXISTS unfinished (node TEXT PRIMARY KEY, record TEXT);", _index_node_ids)


def load(target: Target) -> Record:
    with target.run.state.database("rebalance", _MIGRATIONS, create=False) as database:
        cluster = find_record_id(database, KeyspaceIdentity.of(target.keyspace), target.keyspace)
        row = database.execute("SELECT record FROM unfinished WHERE node = ?", (cluster,)).fetchone()
    stored = json.loads(row[0]) if row else {}
    transfers = [
        Transfer(**{**transfer, "confirmed": Position(**transfer["confirmed"])})
        for transfer in stored.pop("transfers", ())
    ]
    return Record(**stored, transfers=transfers)


def save(target: Target, record: Record) -> None:
    with target.run.state.database("rebalance", _MIGRATIONS) as database, database:
        cluster = claim_record_id(database, KeyspaceIdentity.of(target.keyspace), target.keyspace)
        database.execute("REPLACE INTO unfinished VALUES (?, ?)", (cluster, json.dumps(asdict(record))))
