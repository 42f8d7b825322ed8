"""A sample of the commands that a server runs, taken in short bursts so that a busy server barely feels it."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from remedis.core.text import parse_name
from remedis.framework.events import Progress
from remedis.server.connection import ReadOnlyServer
from remedis.server.feed import Feed
from remedis.toolkit.activity.traffic import SCRIPTS

_MOST_COMMANDS, _LEAST_COMMANDS = 10_000, 400  # in one server's sample
_FLEET_COMMANDS = 40_000  # in the samples of all servers together
_SHARE = 0.03  # of the commands that the server runs meanwhile
_ALWAYS_AFFORDABLE = 2000  # commands
_BYTES_PER_COMMAND = 800  # on average; with larger ones, the sample has fewer
_MOST_BURSTS, _LEAST_BURSTS = 10, 2
_BURST_EVERY = 0.5  # seconds
_TICK = 0.1  # seconds
_WORD = rb'(?: ("(?:[^"\\\n]++|\\.)*+"))?'
_LINE = re.compile(rb'^\+(\d+\.\d+) \[(\d+) (\S+)\] "([\w.-]{1,60})"' + _WORD * 3, re.MULTILINE)
_SETNAME = re.compile(
    rb'^\+[\d.]+ \[\d+ (\S+)\] "(?:client|hello)"[^\n]*? "setname" ("[^\n ]{1,200}")', re.MULTILINE | re.IGNORECASE
)
_LONGEST_KEY = 1024
_KEY_AFTER_A_WORD = {b"object", b"memory", b"xinfo", b"xgroup", b"bitop"}


class SampledCommand(NamedTuple):
    """One command of a client. It holds no value."""

    name: bytes  # in lower case
    script: str  # its SHA, or the name of a function
    word: bytes  # in quotes: the key if this command has one there, and else perhaps a secret, so never to be shown
    db: int
    address: bytes
    gap: float  # seconds since the server's last command, and so the most that this one took


@dataclass
class Sample:
    """The commands that were seen, and what the clients have called themselves meanwhile."""

    commands: list[SampledCommand] = field(default_factory=list)
    in_scripts: Counter[bytes] = field(default_factory=Counter)  # the commands that scripts called
    names: dict[bytes, bytes] = field(default_factory=dict)  # by address
    bodies: dict[bytes, str] = field(default_factory=dict)  # the SHA of each script, by its quoted text
    connections: int = 0  # that the sampling has opened


def take_sample(server: ReadOnlyServer, seconds: float, servers: int, rate: int, into: Sample) -> Iterator[Progress]:
    """Sample the server's commands into `into` for `seconds`, by short bursts of MONITOR, and yield progress.

    The sample's size depends on `rate`, the server's commands a second, and on how many `servers` are watched at once.
    The time is cut into intervals. In each, MONITOR is on only until that interval has its share of the sample.
    """
    affordable = max(_ALWAYS_AFFORDABLE, int(rate * seconds * _SHARE))
    quota = max(_LEAST_COMMANDS, min(_MOST_COMMANDS, _FLEET_COMMANDS // servers, affordable))
    bursts = max(_LEAST_BURSTS, min(_MOST_BURSTS, round(seconds / _BURST_EVERY), quota // 200))
    started = time.monotonic()
    ends = [started + seconds * (number + 1) / bursts for number in range(bursts)]
    while ends:
        into.connections += 1
        with closing(server.monitor()) as feed:
            received = yield from _burst(feed, ends, quota // bursts)
        _parse(received, quota, into)
        while ends and (left := ends[0] - time.monotonic()) > 0:
            time.sleep(min(left, _TICK))
            yield Progress("watching", len(into.commands), None, "commands")
        ends = [end for end in ends if end > time.monotonic()]


def _burst(feed: Feed, ends: list[float], quota: int) -> Generator[Progress, None, bytes]:
    """Read and return MONITOR's output, until one interval has `quota` commands or all intervals have passed.

    `ends` has the end time of each interval. Those that have passed are removed from it.
    """
    chunks: list[bytes] = []
    lines = size = 0
    ticked = time.monotonic()
    while ends and lines < quota and size < quota * _BYTES_PER_COMMAND:
        chunks.append(data := feed.read(2**16))
        lines += data.count(b"\n")
        size += len(data)
        if not data:
            time.sleep(0.002 if lines > quota / 20 else 0.02)
        if (now := time.monotonic()) >= ends[0]:
            del ends[0]
            lines = size = 0
        if now - ticked > _TICK:
            ticked = now
            yield Progress("watching", safe=False)  # no point to pause at: the server would buffer all the while
    return b"".join(chunks)


def _parse(received: bytes, quota: int, into: Sample) -> None:
    """Add the commands and client names in MONITOR's output to the sample, up to twice the quota of commands.

    Each command keeps its name, the word that may be its key, its client, and the time since the command before.
    Commands that scripts call are only counted, in `into.in_scripts`.
    """
    whole = received.rpartition(b"\n")[0]
    into.names |= {address: parse_name(name.decode("ascii", "replace")) for address, name in _SETNAME.findall(whole)}
    commands = into.commands
    last = None
    script_began = None
    for stamp, db, address, name, first, second, third in _LINE.findall(whole):
        name = name.lower()
        at = float(stamp)
        if address == b"lua":
            into.in_scripts[name] += 1
            last = at
            continue
        # A script is listed before it runs, and any other command afterwards.
        if script_began is not None:
            commands[-1] = commands[-1]._replace(gap=at - script_began)
        if len(commands) >= 2 * quota:
            return
        script, script_began = "", None
        if name in SCRIPTS:
            script = _script_name(name, first, into.bodies)
            script_began = at
            first = b"" if second == b'"0"' else third
        elif name in _KEY_AFTER_A_WORD:
            first = second
        gap = float("inf") if last is None or script else at - last
        commands.append(
            SampledCommand(name, script, first if len(first) <= _LONGEST_KEY else b"", int(db), address, gap)
        )
        last = at


def _script_name(command: bytes, word: bytes, known: dict[bytes, str]) -> str:
    """Return a script's SHA or a function's name, from `word`, the quoted first argument of EVAL, EVALSHA or FCALL.

    The SHA of a script's text is cached in `known`.
    """
    if command.startswith((b"evalsha", b"fcall")):
        name = word.strip(b'"')[:64].decode("ascii", "replace")
        return name if command.startswith(b"fcall") else name.lower()
    if word not in known:
        known[word] = hashlib.sha1(parse_name(word.decode("ascii", "replace")), usedforsecurity=False).hexdigest()
    return known[word]


def has_key(command: SampledCommand, positions: dict[bytes, int]) -> bool:
    """Return whether `command.word`, its one stored argument, is a key. `positions` come from `first_key_positions`."""
    is_key = command.name in SCRIPTS or command.name in _KEY_AFTER_A_WORD or positions.get(command.name) == 1
    return is_key and bool(command.word)
