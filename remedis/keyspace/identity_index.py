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
    """Create the index in a migration from version 1, whose record ids were addresses. `query` selects them."""
    addresses = [address for (address,) in database.execute(query)]
    create_index(database, {address: KeyspaceIdentity.from_version_1(primaries={address: ""}) for address in addresses})


def find_record_id(
    database: sqlite3.Connection, identity: KeyspaceIdentity, keyspace: ReadOnlyKeyspace | None = None
) -> str | None:
    """Return the record id whose stored identity best matches `identity`, or None if none matches.

    A shared run, replication or node id beats a shared address. With `keyspace`, which only a single server's identity
    goes without, recorded servers may be asked whether they live on apart from it.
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
    """Return this keyspace's record id, or a new one. Store `identity` under it, since ids change with each restart."""
    record_id = find_record_id(database, identity, keyspace) or uuid4().hex
    _store(database, record_id, identity)
    return record_id


def _store(database: sqlite3.Connection, record_id: str, identity: KeyspaceIdentity) -> None:
    """Save the identity of the keyspace that a record belongs to."""
    stored = json.dumps(identity.to_json(), ensure_ascii=False)
    database.execute("REPLACE INTO identities VALUES (?, ?)", (record_id, stored))
