"""Settings that `reclaim` changes for a while. They are recorded first, so that the next run can put them back."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change
from remedis.framework.context import ApplyContext, PlanContext
from remedis.keyspace.identity_index import claim_record_id, create_index, find_record_id
from remedis.state.folder import Migration
from remedis.toolkit.config.live import read_live, set_live

_MIGRATIONS: list[Migration] = [
    "CREATE TABLE borrowed (server TEXT PRIMARY KEY, settings TEXT);",
    partial(create_index, identities={}),
]

# For each setting: its own value, and ours.
Borrowed = dict[str, tuple[str, str]]


def left_by_killed_run(context: PlanContext) -> Borrowed:
    with context.run.state.database("reclaim", _MIGRATIONS, create=False) as database:
        server = find_record_id(database, context.identity())
        row = database.execute("SELECT settings FROM borrowed WHERE server = ?", [server]).fetchone()
    return {name: (own, ours) for name, (own, ours) in json.loads(row[0]).items()} if row else {}


@contextmanager
def borrowing(context: ApplyContext, wanted: Mapping[str, str]) -> Iterator[None]:
    live = read_live(context.server, wanted)
    borrowed = {name: (own, wanted[name]) for name, own in live.items() if own != wanted[name]}
    _save(context, borrowed)
    try:
        for name, (_, ours) in borrowed.items():
            if objection := set_live(context.server, name, ours):
                raise CannotBorrow(objection)
        yield
    finally:
        try:
            put_back(context, borrowed)
        except TransientError:
            put_back(context, borrowed)  # on a new connection; writing a setting twice does no harm


class CannotBorrow(Failure):
    """The server has refused a setting."""


def put_back(context: ApplyContext, borrowed: Borrowed) -> list[Change]:
    """A setting that someone else has changed since stays as it is."""
    server, changes = context.server, []
    live = read_live(server, borrowed)
    for name, (own, ours) in reversed(borrowed.items()):
        if live.get(name) == ours:
            if set_live(server, name, own) or read_live(server, [name])[name] != own:
                raise Failure(f"{name} is still {ours}; set it back to {own}")
            changes.append(Change(name, ours, own))
    _save(context, {})
    return changes


def _save(context: PlanContext, borrowed: Borrowed) -> None:
    with context.run.state.database("reclaim", _MIGRATIONS) as database, database:
        server = claim_record_id(database, context.identity())
        database.execute("REPLACE INTO borrowed VALUES (?, ?)", (server, json.dumps(borrowed)))
