"""Copies the records that earlier releases kept in five files into the one store. Those files stay as they are."""

import sqlite3
from functools import partial
from typing import NamedTuple

from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import create_index, index_addresses
from remedis.state.folder import Migration, State


class _ReleasedStore(NamedTuple):
    """A file's migrations, and a query for its records: the owner's id, the name, the time and the value."""

    migrations: list[Migration]
    query: str


def _index_node_ids(database: sqlite3.Connection) -> None:
    """Migrate an earlier release's rebalance journal: create its `identities` table, from each record's node id."""
    nodes = [node for (node,) in database.execute("SELECT node FROM unfinished")]
    create_index(database, {node: KeyspaceIdentity.from_version_1(node_ids=[node]) for node in nodes})


_STORES = {
    "borrowed": _ReleasedStore(
        [
            "CREATE TABLE borrowed (server TEXT, task TEXT, settings TEXT, PRIMARY KEY (server, task));",
            partial(create_index, identities={}),
        ],
        "SELECT server, 'borrowed:' || task, 0, settings FROM borrowed WHERE settings != '{}'",
    ),
    "harden": _ReleasedStore(
        [
            "CREATE TABLE IF NOT EXISTS servers (server TEXT PRIMARY KEY, record TEXT);",
            partial(index_addresses, query="SELECT server FROM servers"),
            "CREATE TABLE undos (server TEXT, id TEXT, undo TEXT, PRIMARY KEY (server, id));",
        ],
        "SELECT server, 'harden', 0, record FROM servers "
        "UNION ALL SELECT server, 'harden-undo:' || id, rowid, undo FROM undos",
    ),
    "roles": _ReleasedStore(
        [
            "CREATE TABLE notes (server TEXT, name TEXT, written REAL, value TEXT, PRIMARY KEY (server, name));",
            partial(create_index, identities={}),
        ],
        "SELECT server, name, written, value FROM notes WHERE value != 'null'",
    ),
    "rebalance": _ReleasedStore(
        ["CREATE TABLE IF NOT EXISTS unfinished (node TEXT PRIMARY KEY, record TEXT);", _index_node_ids],
        "SELECT node, 'rebalance', 0, record FROM unfinished",
    ),
    "slowlog": _ReleasedStore(
        [
            "CREATE TABLE IF NOT EXISTS cursors (server TEXT, purpose TEXT, run_id TEXT, last_id INTEGER, "
            "file TEXT, offset INTEGER, PRIMARY KEY (server, purpose));",
            partial(index_addresses, query="SELECT DISTINCT server FROM cursors"),
        ],
        "SELECT server, 'slowlog:' || purpose, 0, json_array(run_id, last_id, file, offset) FROM cursors",
    ),
}


def copy_released_records(state: State, records: sqlite3.Connection) -> None:
    """Copy the records from the files of earlier releases into the store, and leave those files unchanged."""
    unchanged = State(state.folder, check=True)
    for name, store in _STORES.items():
        if not (state.folder / f"{name}.sqlite").exists():
            continue
        with unchanged.database(name, store.migrations) as released:
            identities = dict(released.execute("SELECT id, identity FROM identities"))
            for owner, record, written, value in released.execute(store.query):
                row = record, identities[owner], written, value
                records.execute("INSERT INTO records (name, identity, written, value) VALUES (?, ?, ?, ?)", row)
