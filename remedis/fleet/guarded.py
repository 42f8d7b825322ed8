"""Writes that happen only if a key still holds what was read from it.

A script does this without minding writes to other parts of the key, and it runs over maxmemory, where
MULTI fails on Redis 7.0 and earlier. WATCH takes its place where scripting is forbidden. It also goes first
for big values, which Lua is slow to take in: the comparison is then made here, not on the server.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from remedis.errors import Disrupted, Failure, Refused
from remedis.fleet.cluster import slot_of
from remedis.fleet.guarded_script import MAX_ARGUMENTS as MAX_ARGUMENTS
from remedis.fleet.guarded_script import AtLeast as AtLeast
from remedis.fleet.guarded_script import IfTimeAllows, as_script, flatten, script_arguments
from remedis.fleet.keyspace import Keyspace
from remedis.server.connection import Server
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.server.protocol import Argument, Command, ErrorReply
from remedis.server.refusals import explain

_SCRIPTS_AT_ONCE = 100  # each carries 2 KB of Lua

# The replies of a unit's writes, or None if they were not made.
Outcome = list[Any] | None


@dataclass(frozen=True, slots=True)
class Guarded:
    """Writes to one key, and the reads that must first give the expected replies."""

    key: bytes
    guards: Sequence[tuple[Command, Any]]
    writes: Sequence[Command]
    heavy: bool = False  # the guards are too much for one batch, so only WATCH will do

    @property
    def needs_script(self) -> bool:
        return bool(self.guards) or IfTimeAllows in map(type, self.writes)

    @property
    def compares_big_values(self) -> bool:
        values = (flatten(expected) for _, expected in self.guards if isinstance(expected, bytes | list))
        return self.heavy or sum(sum(map(len, some)) for some in values) > 2 * MAX_BATCH_BYTES


class NoAtomicWrite(Failure):
    """Neither a script nor a transaction can run here."""


def write_guarded(keyspace: Keyspace, units: Sequence[Guarded]) -> list[bool]:
    """For each unit, whether its guards held and its writes were made."""
    return [outcome is not None for outcome in run_guarded(keyspace, units)]


def run_guarded(keyspace: Keyspace, units: Sequence[Guarded]) -> list[Outcome]:
    """Each unit's outcome."""
    outcomes: dict[int, Outcome] = {}
    light = {index: unit for index, unit in enumerate(units) if not unit.compares_big_values}
    scripted = {index: unit for index, unit in light.items() if unit.needs_script}
    if scripted and (replies := _by_script(keyspace, list(scripted.values()))) is not None:
        outcomes.update(zip(scripted, replies, strict=True))
    if plain := {index: unit for index, unit in light.items() if index not in outcomes and not unit.guards}:
        outcomes.update(zip(plain, _unguarded(keyspace, list(plain.values())), strict=True))
    by_slot: dict[int, list[int]] = {}
    for index in sorted(light.keys() - outcomes.keys()):
        by_slot.setdefault(slot_of(units[index].key) if keyspace.is_cluster else 0, []).append(index)
    for indexes in by_slot.values():
        outcomes.update(zip(indexes, _by_watch(keyspace, [units[index] for index in indexes]), strict=True))
    return [outcomes[index] if index in light else _with_big_values(keyspace, unit) for index, unit in enumerate(units)]


def in_slices(prefix: Command, arguments: Sequence[Argument], width: int = 1) -> list[Command]:
    """One command, cut into several that a script can unpack. `width` arguments belong together."""
    step = MAX_ARGUMENTS // width * width
    return [(*prefix, *arguments[start : start + step]) for start in range(0, len(arguments), step)]


def _by_script(keyspace: Keyspace, units: Sequence[Guarded]) -> list[Outcome] | None:
    """None where scripts are not allowed."""
    session = keyspace.session
    if not session.scripting:
        return None
    # In a cluster a script may name the keys of one slot only.
    groups = [[unit] for unit in units] if keyspace.is_cluster else [units]
    scripts = [
        as_script([unit.key for unit in group], [script_arguments(u.guards, u.writes) for u in group], session.budget)
        for group in groups
    ]
    replies: list[Any] = []
    try:
        for start in range(0, len(scripts), _SCRIPTS_AT_ONCE):
            replies += chain.from_iterable(keyspace.pipeline(scripts[start : start + _SCRIPTS_AT_ONCE]))
    except Refused as refusal:
        if not refusal.forbids("eval"):
            raise
        session.scripting = False
        return None
    return [reply if isinstance(reply, list) else None for reply in replies]


def _unguarded(keyspace: Keyspace, units: Sequence[Guarded]) -> list[Outcome]:
    replies = iter(keyspace.pipeline([write for unit in units for write in unit.writes], allow=("WRONGTYPE",)))
    outcomes = [[next(replies) for _ in unit.writes] for unit in units]
    # The error means that a key of another type has taken its place.
    return [None if ErrorReply in map(type, outcome) else outcome for outcome in outcomes]


def _with_big_values(keyspace: Keyspace, unit: Guarded) -> Outcome:
    """A script is the second choice, for a key that is too busy for WATCH and a server that is too full for MULTI."""
    refusal = None
    try:
        if (outcomes := _transact(keyspace, [unit])) is not None:
            return outcomes[0]
    except NoAtomicWrite as no_transaction:
        refusal = no_transaction
    if not unit.heavy and (outcomes := _by_script(keyspace, [unit])) is not None:
        return outcomes[0]
    if refusal:
        raise refusal
    return None


def _by_watch(keyspace: Keyspace, units: list[Guarded]) -> list[Outcome]:
    # While a slot is open, its keys may be on two nodes.
    if (len(units) == 1 or not keyspace.has_open_slots) and (outcomes := _transact(keyspace, units)) is not None:
        return outcomes
    if len(units) == 1:
        return [None]
    # One busy key must not hold up the others.
    return [outcome for unit in units for outcome in _by_watch(keyspace, [unit])]


def _transact(keyspace: Keyspace, units: list[Guarded]) -> list[Outcome] | None:
    """None if a watched key was written meanwhile."""
    server, lead = _route(keyspace, units[0].key)
    try:
        held = _watch_and_compare(server, lead, units)
        writes = [write for unit, holds in zip(units, held, strict=True) if holds for write in unit.writes]
        replies = _execute(server, lead, writes)
    except Failure:
        server.close()  # which ends the WATCH too
        raise
    if replies is None:
        return None
    remaining = iter(replies)
    return [[next(remaining) for _ in unit.writes] if holds else None for unit, holds in zip(units, held, strict=True)]


def _route(keyspace: Keyspace, key: bytes) -> tuple[Server, list[Command]]:
    """The server that has the key, and what must lead each command there."""
    server = keyspace.primary_of(key)
    if keyspace.is_cluster:
        (answer,) = server.pipeline([("EXISTS", key)], allow=("MOVED", "ASK"))
        if isinstance(answer, ErrorReply):
            server, asking = keyspace.follow(answer)
            return server, [("ASKING",)] if asking else []
    return server, []


def _watch_and_compare(server: Server, lead: list[Command], units: list[Guarded]) -> list[bool]:
    def send(commands: Sequence[Command]) -> list[Any]:
        replies = server.pipeline([part for command in commands for part in (*lead, command)], ("WRONGTYPE",))
        return replies[len(lead) :: len(lead) + 1]

    wire = server.wire()
    watch: Command = ("WATCH", *(unit.key for unit in units))
    if units[0].compares_big_values:
        send([watch])
        held = [all(_holds(send([read])[0], expected) for read, expected in units[0].guards)]
    else:
        replies = iter(send([watch, *(read for unit in units for read, _ in unit.guards)])[1:])
        matches = [[_holds(next(replies), expected) for _, expected in unit.guards] for unit in units]
        held = list(map(all, matches))
    if server.wire() is not wire:
        raise Disrupted("the connection broke during a WATCH")
    return held


def _holds(reply: Any, expected: Any) -> bool:
    if isinstance(expected, AtLeast):
        return isinstance(reply, int) and reply >= expected.minimum
    return bool(reply == expected)


def _execute(server: Server, lead: list[Command], writes: list[Command]) -> list[Any] | None:
    try:
        replies: list[Any] | None = server.pipeline([*lead, ("MULTI",), *writes, ("EXEC",)])[-1]
    except Refused as refusal:
        if refusal.code != "OOM":
            raise
        raise NoAtomicWrite(
            "the server is over maxmemory and refuses transactions, and a script cannot be used. "
            "Allow EVAL for this user, or free some memory first."
        ) from None
    for reply in replies or ():
        if isinstance(reply, ErrorReply):
            raise explain(reply, server.endpoint)
    return replies
