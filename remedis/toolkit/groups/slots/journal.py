"""What an unfinished run had in hand: the slots that it may have opened, what it moved, and settings to put back."""

import json
import sqlite3
from dataclasses import asdict, dataclass, field

from remedis.framework.context import PlanContext
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, create_index, find_record_id
from remedis.toolkit.groups.slots.replicas import Position


@dataclass
class Transfer:
    """Slots given to one target, with the number of keys in each."""

    source: str
    confirmed: Position  # the target's, when its replicas last had everything
    slots: list[int]
    keys: list[int]


@dataclass
class RebalanceRecord:
    """The journal's entry for one cluster. `ranges` are the slots that may be open."""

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


def load(context: PlanContext) -> RebalanceRecord:
    with context.run.state.database("rebalance", _MIGRATIONS, create=False) as database:
        cluster = find_record_id(database, KeyspaceIdentity.of(context.keyspace), context.keyspace)
        row = database.execute("SELECT record FROM unfinished WHERE node = ?", (cluster,)).fetchone()
    stored = json.loads(row[0]) if row else {}
    transfers = [
        Transfer(**{**transfer, "confirmed": Position(**transfer["confirmed"])})
        for transfer in stored.pop("transfers", ())
    ]
    return RebalanceRecord(**stored, transfers=transfers)


def save(context: PlanContext, record: RebalanceRecord) -> None:
    with context.run.state.database("rebalance", _MIGRATIONS) as database, database:
        cluster = claim_record_id(database, KeyspaceIdentity.of(context.keyspace), context.keyspace)
        database.execute("REPLACE INTO unfinished VALUES (?, ?)", (cluster, json.dumps(asdict(record))))
