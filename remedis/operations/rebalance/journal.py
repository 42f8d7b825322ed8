"""What an unfinished run had in hand: the slots that it may have opened, and settings to put back."""

import json
from dataclasses import asdict, dataclass, field

from remedis.operations.base import Target

_SCHEMA = "CREATE TABLE IF NOT EXISTS unfinished (node TEXT PRIMARY KEY, record TEXT);"


@dataclass
class Record:
    ranges: list[list[int]] = field(default_factory=list)
    stats_turned_on: list[str] = field(default_factory=list)  # node ids

    @property
    def slots(self) -> set[int]:
        return {slot for first, last in self.ranges for slot in range(first, last + 1)}


def load(target: Target) -> Record:
    """A cluster has no name, so a record is filed under one of its nodes."""
    with target.run.state.database("rebalance", [_SCHEMA], create=False) as database:
        rows = database.execute("SELECT node, record FROM unfinished").fetchall()
    return next(
        (Record(**json.loads(text)) for node, text in rows if node in target.keyspace.layout.hosts_by_id), Record()
    )


def save(target: Target, record: Record) -> None:
    nodes = list(target.keyspace.layout.hosts_by_id)
    with target.run.state.database("rebalance", [_SCHEMA]) as database, database:
        database.executemany("DELETE FROM unfinished WHERE node = ?", zip(nodes))
        if record != Record():
            database.execute("INSERT INTO unfinished VALUES (?, ?)", (nodes[0], json.dumps(asdict(record))))
