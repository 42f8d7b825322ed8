"""The script behind a conditional write: it compares, and then writes."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from remedis.server.protocol import Argument, Command
from remedis.server.scripts import GARBAGE_COLLECTION

MAX_ARGUMENTS = 4000  # Lua's unpack stops near 8,000
_NIL = os.urandom(12).hex().encode()  # stands for a nil reply, which no value can be mistaken for


@dataclass(frozen=True, slots=True)
class AtLeast:
    """An expected reply that is any number from this one up."""

    minimum: int


@dataclass(frozen=True, slots=True)
class OneOf:
    """An expected reply that is any of these."""

    replies: tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class Between:
    """An expected reply that is any number from one to the other."""

    minimum: int
    maximum: int


class IfTimeAllows(tuple[Argument, ...]):
    """A write that the script leaves out once the batch has used up its time. Its reply is then None."""

    __slots__ = ()


# After _NIL and the seconds allowed, ARGV has for each key the number of its arguments, and then a run of entries:
# a role, the number of words in the command, the number of expected values, the words, and the values.
_SCRIPT = (
    GARBAGE_COLLECTION
    + """
local null, allowed, compared = ARGV[1], tonumber(ARGV[2]), 0
local function equal(reply)
  if type(reply) == 'table' and not reply.ok then
    for i = 1, #reply do
      if reply[i] == ARGV[compared + 1] then compared = compared + 1
      elseif not equal(reply[i]) then return false end
    end
    return true
  end
  if type(reply) == 'table' then reply = reply.ok
  elseif type(reply) == 'number' then reply = string.format('%.0f', reply) end
  compared = compared + 1
  return (reply or null) == ARGV[compared]
end

-- From Redis 7.2 on, TIME stands still inside a script. From 7.4 on there is os.clock.
local system, started, chunks = rawget(_G, 'os'), nil, 0
local function clock()
  if system and system.clock then return system.clock() end
  local time = redis.pcall('TIME')
  return time.err and 0 or time[1] + time[2] / 1e6
end
local function has_time()
  local now = clock()
  started, chunks = started or now, chunks + 1
  return chunks == 1 or (now - started < allowed and (now > started or chunks <= 4))
end

local function run(at, last)
  local replies, in_time = {}, true
  chunks = 0
  while at <= last do
    local role, last_word = ARGV[at], at + 2 + ARGV[at + 1]
    local last_value, reply = last_word + ARGV[at + 2], false
    if role == 'chunk' then in_time = in_time and has_time() end
    if role ~= 'chunk' or in_time then reply = redis.pcall(unpack(ARGV, at + 3, last_word)) end
    if type(reply) == 'table' and reply.err then
      return #replies == 0 and string.find(reply.err, 'WRONGTYPE') and 0 or reply
    elseif role == 'equal' then
      compared = last_word
      if not equal(reply) or compared ~= last_value then return 0 end
    elseif role == 'at-least' then
      if not reply or reply < tonumber(ARGV[last_value]) then return 0 end
    elseif role == 'between' then
      if reply < tonumber(ARGV[last_value - 1]) or reply > tonumber(ARGV[last_value]) then return 0 end
    elseif role == 'one-of' then
      local found = false
      for i = last_word + 1, last_value do compared = i - 1 found = found or equal(reply) end
      if not found then return 0 end
    else
      replies[#replies + 1] = reply
    end
    at = last_value + 1
  end
  return replies
end
local outcomes, at = {}, 3
for i = 1, #KEYS do
  local last = at + ARGV[at]
  outcomes[i] = run(at + 1, last)
  if outcomes[i] ~= 0 and outcomes[i].err then return outcomes[i] end
  at = last + 1
end
collect_garbage()
return outcomes
"""
).encode()


def as_script(keys: Sequence[bytes], arguments: Iterable[list[Argument]], seconds: float) -> Command:
    """Return the EVAL command for conditional writes. Its reply has each key's write replies, or 0 if a guard failed.

    `arguments` has the result of `script_arguments` for each key.
    After `seconds`, the script leaves out further `IfTimeAllows` writes.
    """
    counted = (word for words in arguments for word in (len(words), *words))
    return ("EVAL", _SCRIPT, len(keys), *keys, _NIL, f"{seconds:.6f}", *counted)


def script_arguments(guards: Sequence[tuple[Command, Any]], writes: Sequence[Command]) -> list[Argument]:
    """Return one key's guards and writes, encoded as arguments for the script that `as_script` builds."""
    arguments: list[Argument] = []
    for read, expected in guards:
        if isinstance(expected, AtLeast):
            arguments += ("at-least", len(read), 1, *read, expected.minimum)
        elif isinstance(expected, Between):
            arguments += ("between", len(read), 2, *read, expected.minimum, expected.maximum)
        elif isinstance(expected, OneOf):
            arguments += ("one-of", len(read), len(expected.replies), *read, *expected.replies)
        else:
            values = flatten(expected)
            arguments += ("equal", len(read), len(values), *read, *values)
    for write in writes:
        arguments += ("chunk" if isinstance(write, IfTimeAllows) else "write", len(write), 0, *write)
    return arguments


def flatten(reply: Any) -> list[bytes]:
    """Return a nested reply as a flat list of bytes, for the script to compare. Nil becomes the marker `_NIL`."""
    if not isinstance(reply, list):
        if isinstance(reply, bytes):
            return [reply]
        return [_NIL if reply is None else b"%d" % reply]
    if set(map(type, reply)) <= {bytes}:
        return reply
    return [value for item in reply for value in flatten(item)]
