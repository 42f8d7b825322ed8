"""What harden remembers of each server between runs. It holds no secret value."""

import json
from dataclasses import asdict, dataclass, field
from functools import partial
from uuid import uuid4

from remedis.framework.context import PlanContext
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, find_record_id, index_addresses
from remedis.state.folder import Migration

_MIGRATIONS: list[Migration] = [
    "CREATE TABLE IF NOT EXISTS servers (server TEXT PRIMARY KEY, record TEXT);",
    partial(index_addresses, query="SELECT server FROM servers"),
    "CREATE TABLE undos (server TEXT, id TEXT, undo TEXT, PRIMARY KEY (server, id));",
]


@dataclass
class Undo:
    """The last run that changed something. It is written before the change, so a kill loses nothing."""

    live: dict[str, list[str | None]] = field(default_factory=dict)  # name: before, after; None if secret
    saved: dict[str, str | None] = field(default_factory=dict)  # name: the value written to a file
    files: dict[str, list[str]] = field(default_factory=dict)  # path: its backup, the SHA-256 of the new text
    rewritten: bool = False  # by CONFIG REWRITE, unseen
    complete: bool = False  # if not, the next run is its second half
    runs: list[str] = field(default_factory=list)  # their ids in the history
    id: str = field(default_factory=lambda: uuid4().hex)


@dataclass
class HardenRecord:
    """Which settings of one server may not survive a restart, and how to undo the last change."""

    run_id: str = ""  # of the process that the two lists are about
    unsaved: list[str] = field(default_factory=list)  # set live, and not known to be in a file
    unproven: list[str] = field(default_factory=list)  # saved, but something unseen may override them
    overridden: list[str] = field(default_factory=list)  # saved, and yet a restart lost them
    undo: Undo | None = None
    at_restart: dict[str, str] = field(default_factory=dict)  # values that are in the file alone; secrets are hidden


def load(context: PlanContext) -> HardenRecord:
    with context.run.state.database("harden", _MIGRATIONS, create=False) as database:
        server = find_record_id(database, KeyspaceIdentity.of_server(context.server))
        row = database.execute("SELECT record FROM servers WHERE server = ?", (server,)).fetchone()
    stored = json.loads(row[0]) if row else {}
    undo = stored.pop("undo", None)
    return HardenRecord(**stored, undo=Undo(**undo) if undo else None)


def save(context: PlanContext, record: HardenRecord) -> None:
    identity = KeyspaceIdentity.of_server(context.server)
    with context.run.state.database("harden", _MIGRATIONS) as database, database:
        server = claim_record_id(database, identity)
        database.execute("REPLACE INTO servers VALUES (?, ?)", (server, json.dumps(asdict(record))))
        if record.undo and record.undo.runs:
            row = server, record.undo.id, json.dumps(asdict(record.undo))
            database.execute("REPLACE INTO undos VALUES (?, ?, ?)", row)


def undos_of_run(context: PlanContext, run_id: str) -> list[Undo]:
    """From the newest. A playbook may have hardened the server in several steps."""
    with context.run.state.database("harden", _MIGRATIONS, create=False) as database:
        server = find_record_id(database, KeyspaceIdentity.of_server(context.server))
        query = "SELECT undo FROM undos WHERE server = ? AND instr(undo, ?) ORDER BY rowid DESC"
        found = [Undo(**json.loads(stored)) for (stored,) in database.execute(query, (server, run_id))]
    return [undo for undo in found if run_id in undo.runs]
