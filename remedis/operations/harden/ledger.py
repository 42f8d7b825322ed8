"""What harden remembers of each server between runs. It holds no secret value."""

import json
from dataclasses import asdict, dataclass, field

from remedis.operations.base import Target

_SCHEMA = "CREATE TABLE IF NOT EXISTS servers (server TEXT PRIMARY KEY, record TEXT);"


@dataclass
class Undo:
    """The last run that changed something. It is written before the change, so a kill loses nothing."""

    live: dict[str, list[str | None]] = field(default_factory=dict)  # name: before, after; None if secret
    saved: dict[str, str | None] = field(default_factory=dict)  # name: the value written to a file
    files: dict[str, list[str]] = field(default_factory=dict)  # path: its backup, the SHA-256 of the new text
    rewritten: bool = False  # by CONFIG REWRITE, unseen
    complete: bool = False  # if not, the next run is its second half


@dataclass
class Record:
    run_id: str = ""  # of the process that the two lists are about
    unsaved: list[str] = field(default_factory=list)  # set live, and not known to be in a file
    unproven: list[str] = field(default_factory=list)  # saved, but something unseen may override them
    overridden: list[str] = field(default_factory=list)  # saved, and yet a restart lost them
    undo: Undo | None = None


def load(target: Target) -> Record:
    with target.run.state.database("harden", [_SCHEMA], create=False) as database:
        row = database.execute(
            "SELECT record FROM servers WHERE server = ?", (target.host.endpoint.identity,)
        ).fetchone()
    stored = json.loads(row[0]) if row else {}
    undo = stored.pop("undo", None)
    return Record(**stored, undo=Undo(**undo) if undo else None)


def save(target: Target, record: Record) -> None:
    with target.run.state.database("harden", [_SCHEMA]) as database, database:
        database.execute(
            "REPLACE INTO servers VALUES (?, ?)", (target.host.endpoint.identity, json.dumps(asdict(record)))
        )
