"""Writes that happen only if a key still holds what was read from it.

A script does this without minding writes to other parts of the key, and it runs over maxmemory, where
MULTI fails on Redis 7.0 and earlier. Where scripting is forbidden, WATCH takes its place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha1
from typing import Any

from remedis.errors import Disrupted, Failure, Refused
from remedis.fleet.cluster import slot_of
from remedis.fleet.keyspace import Keyspace
from remedis.server.connection import Server
from remedis.server.refusals import explain
from remedis.server.wire import Argument, Command, ErrorReply

MAX_ARGUMENTS = 4000  # Lua's unpack stops near 8,000

# ARGV is a run of commands, each led by its length and by what it must answer; '' marks a write.
_SCRIPT = """
local function flatten(reply, out)
  if type(reply) == 'table' then
    for i = 1, #reply do flatten(reply[i], out) end
  elseif type(reply) == 'string' then
    out[#out + 1] = struct.pack('>I4c0', #reply, reply)
  else
    out[#out + 1] = reply and string.format(':%.0f', reply) or '-'
  end
  return out
end
local at = 1
while at <= #ARGV do
  local length, expected = tonumber(ARGV[at]), ARGV[at + 1]
  local reply = redis.pcall(unpack(ARGV, at + 2, at + 1 + length))
  if type(reply) == 'table' and reply.err then
    return expected ~= '' and string.find(reply.err, 'WRONGTYPE') and 0 or reply
  elseif #expected == 40 then
    if redis.sha1hex(table.concat(flatten(reply, {}))) ~= expected then return 0 end
  elseif expected ~= '' and reply < tonumber(expected) then
    return 0
  end
  at = at + 2 + length
end
return 1
"""


@dataclass(frozen=True, slots=True)
class AtLeast:
    minimum: int


@dataclass(frozen=True, slots=True)
class Guarded:
    """Writes to one key, and the reads that must first give the expected replies."""

    key: bytes
    guards: Sequence[tuple[Command, Any]]
    writes: Sequence[Command]
    heavy: bool = False  # the guards are too much for one batch, so only WATCH will do


class NoAtomicWrite(Failure):
    """Neither a script nor a transaction can run here."""


def write_guarded(keyspace: Keyspace, units: Sequence[Guarded]) -> list[bool]:
    """For each unit, whether its guards held and its writes were made."""
    done = [True] * len(units)
    scripted = [i for i, unit in enumerate(units) if unit.guards and not unit.heavy and keyspace.scripting]
    if scripted:
        try:
            replies = keyspace.pipeline([_as_script(units[index]) for index in scripted])
        except Refused as refusal:
            if not (refusal.forbidden and "eval" in refusal.reply.lower()):
                raise
            keyspace.scripting = False
            return write_guarded(keyspace, units)
        for index, reply in zip(scripted, replies, strict=True):
            done[index] = reply == 1
    spent = keyspace.spent if scripted else 0.0
    if plain := [(index, write) for index, unit in enumerate(units) if not unit.guards for write in unit.writes]:
        replies = keyspace.pipeline([write for _, write in plain], allow=("WRONGTYPE",))
        for (index, _), reply in zip(plain, replies, strict=True):
            done[index] &= not isinstance(reply, ErrorReply)  # a key of another type has taken its place
        spent = max(spent, keyspace.spent)
    watched: dict[object, list[int]] = {}
    for index, unit in enumerate(units):
        if unit.guards and (unit.heavy or not keyspace.scripting):
            together = unit.key if unit.heavy else keyspace.is_cluster and slot_of(unit.key)
            watched.setdefault(together, []).append(index)
    for indexes in watched.values():
        for index, outcome in zip(indexes, _watch(keyspace, [units[i] for i in indexes]), strict=True):
            done[index] = outcome
        spent = max(spent, keyspace.spent)
    keyspace.spent = spent
    return done


def in_slices(prefix: Command, arguments: Sequence[Argument], width: int = 1) -> list[Command]:
    """One command, cut into several that a script can unpack. `width` arguments belong together."""
    step = MAX_ARGUMENTS // width * width
    return [(*prefix, *arguments[start : start + step]) for start in range(0, len(arguments), step)]


def _as_script(unit: Guarded) -> Command:
    arguments: list[Argument] = []
    for read, expected in unit.guards:
        digest = expected.minimum if isinstance(expected, AtLeast) else _digest(expected)
        arguments += (len(read), digest, *read)
    for write in unit.writes:
        arguments += (len(write), b"", *write)
    return ("EVAL", _SCRIPT, 1, unit.key, *arguments)


def _digest(reply: Any) -> str:
    return sha1(b"".join(_flatten(reply)), usedforsecurity=False).hexdigest()


def _flatten(reply: Any) -> Iterator[bytes]:
    for item in reply if isinstance(reply, list) else [reply]:
        if isinstance(item, bytes):
            yield len(item).to_bytes(4) + item
        elif isinstance(item, list):
            yield from _flatten(item)
        else:
            yield b"-" if item is None else b":%d" % item


def _holds(reply: Any, expected: Any) -> bool:
    if isinstance(expected, AtLeast):
        return isinstance(reply, int) and reply >= expected.minimum
    return bool(reply == expected)


def _watch(keyspace: Keyspace, units: list[Guarded]) -> list[bool]:
    server, asking = keyspace.primary_of(units[0].key), False
    (answer,) = server.pipeline([("EXISTS", units[0].key)], allow=("MOVED", "ASK"))
    if isinstance(answer, ErrorReply):
        server, asking = keyspace.follow(answer)
    if len(units) > 1 and keyspace.has_open_slots:  # keys of one slot may be on two nodes
        return [outcome for unit in units for outcome in _watch(keyspace, [unit])]
    try:
        held = _transact(keyspace, server, [("ASKING",)] * asking, units)
    except Failure:
        server.close()  # which ends the WATCH too
        raise
    if held is None and len(units) > 1:  # one busy key must not hold up the others
        return [outcome for unit in units for outcome in _watch(keyspace, [unit])]
    return held or [False]


def _transact(keyspace: Keyspace, server: Server, lead: list[Command], units: list[Guarded]) -> list[bool] | None:
    def send(commands: Sequence[Command]) -> list[Any]:
        replies = server.pipeline([part for command in commands for part in (*lead, command)], ("WRONGTYPE",))
        keyspace.spent = max(keyspace.spent, server.spent)
        return replies[len(lead) :: len(lead) + 1]

    keyspace.spent = 0.0
    wire = server.wire()
    reads = [read for unit in units for read, _ in unit.guards]
    watch: Command = ("WATCH", *(unit.key for unit in units))
    if units[0].heavy:
        send([watch])
        replies = (send([read])[0] for read in reads)
    else:
        replies = (reply for reply in send([watch, *reads])[1:])
    held = [all([_holds(next(replies), expected) for _, expected in unit.guards]) for unit in units]  # noqa: C419
    if server.wire() is not wire:
        raise Disrupted("the connection broke during a WATCH")
    writes = [write for unit, holds in zip(units, held, strict=True) if holds for write in unit.writes]
    try:
        outcome = server.pipeline([*lead, ("MULTI",), *writes, ("EXEC",)])[-1]
    except Refused as refusal:
        if refusal.code != "OOM":
            raise
        raise NoAtomicWrite(
            "the server is over maxmemory and refuses transactions, and a script cannot be used. "
            "Allow EVAL for this user, or free some memory first."
        ) from None
    keyspace.spent = max(keyspace.spent, server.spent)
    for reply in outcome or ():
        if isinstance(reply, ErrorReply):
            raise explain(reply, server.endpoint)
    return None if outcome is None else held
