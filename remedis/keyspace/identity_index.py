"""The table by which a journal knows which of its records belong to the keyspace at hand."""

import json
import sqlite3
from collections.abc import Mapping
from uuid import uuid4

from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.keyspace import ReadOnlyKeyspace


def create_index(database: sqlite3.Connection, identities: Mapping[str, KeyspaceIdentity]) -> None:
    """Create the `identities` table during a migration, and store the given identity for each record id."""
    database.execute("CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT)")
    for record_id, identity in identities.items():
        _store(database, record_id, identity)


def index_addresses(database: sqlite3.Connection, query: str) -> None:
    """Migrate a version 1 journal, whose record ids were addresses: create its `identities` table from them.

    `query` is the SQL that selects those addresses.
    """
    addresses = [address for (address,) in database.execute(query)]
    create_index(database, {address: KeyspaceIdentity.from_version_1(primaries={address: ""}) for address in addresses})


def find_record_id(
    database: sqlite3.Connection, identity: KeyspaceIdentity, keyspace: ReadOnlyKeyspace | None = None
) -> str | None:
    """Return the id under which a journal keeps the records of the keyspace with this identity, or None.

    A shared run, replication or node id beats a shared address. With `keyspace`, this may connect to recorded
    servers, to rule out a detached copy. Leave `keyspace` out only for a single server's identity.
    """
    rows = database.execute(
        "SELECT id, identity FROM identities WHERE EXISTS (SELECT 1 FROM json_each(?) WHERE instr(identity, value))",
        [json.dumps(identity.search_terms())],
    )
    known = {str(record_id): KeyspaceIdentity.from_json(json.loads(stored)) for record_id, stored in rows}
    return identity.find(known, keyspace)[0]


def claim_record_id(
    database: sqlite3.Connection, identity: KeyspaceIdentity, keyspace: ReadOnlyKeyspace | None = None
) -> str:
    """Return the id that `find_record_id` finds for this keyspace, or else a new id, and store `identity` under it.

    The identity is stored each time, since a server's ids change with each restart.
    """
    record_id = find_record_id(database, identity, keyspace) or uuid4().hex
    _store(database, record_id, identity)
    return record_id


def _store(database: sqlite3.Connection, record_id: str, identity: KeyspaceIdentity) -> None:
    """Write an identity to the `identities` table under `record_id`, in place of any earlier one."""
    stored = json.dumps(identity.to_json(), ensure_ascii=False)
    database.execute("REPLACE INTO identities VALUES (?, ?)", (record_id, stored))
