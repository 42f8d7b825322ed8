"""A short, bounded sample of which keys the clients use."""

import re
import selectors
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import cast

from remedis.core.text import parse_name, quote
from remedis.framework.events import Event, Progress
from remedis.server.connection import ReadOnlyServer
from remedis.server.feed import Feed
from remedis.toolkit.activity.clients import read_clients
from remedis.toolkit.activity.key_positions import first_key_positions

# MONITOR slows a server down and buffers for us, so the sample ends early on a busy one.
MOST_COMMANDS = 100_000
MOST_BYTES = 32 * 2**20
_WORD = rb'("(?:[^"\\]++|\\.)*+")'
_LINE = re.compile(rb'^\+[\d.]+ \[\d+ (?!lua\])\S+\] "([\w.]+)" %b(?: %b(?: %b)?)?' % ((_WORD,) * 3), re.MULTILINE)
_LINE_WITH_CLIENT = re.compile(rb'^\+[\d.]+ \[(\d+) (\S+)\] "([\w.]+)"(.*)', re.MULTILINE)
_SEVERAL_KEYS = re.compile(rb"[sz](inter|union|diff)\w*|zrangestore|geosearchstore|smove", re.IGNORECASE)
SCRIPTS = {b"eval", b"evalsha", b"eval_ro", b"evalsha_ro", b"fcall", b"fcall_ro"}


def sample_traffic(
    servers: Sequence[ReadOnlyServer], seconds: float, most: int = MOST_COMMANDS
) -> Generator[Event, None, list[Counter[bytes]]]:
    """Run MONITOR on all servers at once, and return for each server how many commands each key had.

    It ends after `seconds`, or sooner when one server has sent `most` commands or `MOST_BYTES`.
    """
    seen: list[Counter[tuple[bytes, ...]]] = [Counter() for _ in servers]

    def take(index: int, lines: bytes) -> None:
        # Only a script's key is as far on as the third word; elsewhere that may be a large value.
        """Count the commands in these lines of MONITOR for the server at `index`, by name and first arguments."""
        seen[index].update(words if words[0].lower() in SCRIPTS else words[:2] for words in _LINE.findall(lines))

    yield from _monitor(servers, seconds, most, take)
    return [_by_key(server, words) for server, words in zip(servers, seen, strict=True)]


def commands_on_key(
    servers: Sequence[ReadOnlyServer], key: bytes, db: int, seconds: float
) -> Generator[Event, None, list[Counter[bytes]]]:
    """Run MONITOR for up to `seconds`, and count on each server the commands whose first argument is this key.

    Commands on several sets, such as ZINTERSTORE, count if the key is any of their arguments.
    The counts are by command name. Those of remedis do not count.
    Raise TooManyClients if the CLIENT LIST that tells them apart would stall a server.
    """
    seen: list[Counter[tuple[bytes, bytes]]] = [Counter() for _ in servers]
    callers = [b""] * len(servers)
    quoted = b" " + quote(key).encode()

    def take(index: int, lines: bytes) -> None:
        """Count the commands on the key in these lines of MONITOR for the server at `index`, by client and name."""
        for database, client, name, arguments in _LINE_WITH_CLIENT.findall(lines):
            if client != b"lua":  # a script's commands follow the EVAL of whoever runs it
                callers[index] = client
            if int(database) == db and (
                arguments.startswith(quoted) or (_SEVERAL_KEYS.fullmatch(name) and quoted in arguments)
            ):
                seen[index][callers[index], name.lower()] += 1

    yield from _monitor(servers, seconds, MOST_COMMANDS, take)
    found: list[Counter[bytes]] = [Counter() for _ in servers]
    for server, by_client, commands in zip(servers, seen, found, strict=True):
        ours = {client.address.encode() for client in read_clients(server) if client.is_remedis} if by_client else set()
        for (client, name), times in by_client.items():
            if client not in ours:
                commands[name] += times
    return found


def _monitor(
    servers: Sequence[ReadOnlyServer], seconds: float, most: int, take: Callable[[int, bytes], None]
) -> Iterator[Progress]:
    """Run MONITOR on each server, and call `take` with the server's index and whole lines of its output.

    It ends after `seconds`, or sooner when one server has sent `most` commands or `MOST_BYTES`.
    """
    rests = [b""] * len(servers)
    commands = [0] * len(servers)
    received = [0] * len(servers)
    with ExitStack() as stack:
        ready = stack.enter_context(selectors.DefaultSelector())
        for index, server in enumerate(servers):
            ready.register(stack.enter_context(closing(server.monitor())), selectors.EVENT_READ, index)
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and max(commands) < most and max(received) < MOST_BYTES:
            for event, _ in ready.select(min(left, 0.1)):
                index = event.data
                data = cast(Feed, event.fileobj).read(2**18)
                lines, _, rests[index] = (rests[index] + data).rpartition(b"\n")
                take(index, lines)
                commands[index] += data.count(b"\n")
                received[index] += len(data)
            # Not a point to pause at: the servers would buffer all the while.
            yield Progress("sampling the traffic", max(commands), None, "commands", safe=False)


def _by_key(server: ReadOnlyServer, seen: Counter[tuple[bytes, ...]]) -> Counter[bytes]:
    """Return how many of the sampled commands each key had. Only a first argument or a script's first key counts.

    `seen` counts tuples of a command's name and its first arguments, as MONITOR quotes them.
    """
    positions = first_key_positions(server, (words[0].lower() for words in seen))
    keys: Counter[bytes] = Counter()
    for (name, *words), times in seen.items():
        if positions.get(name.lower()) == 1 or (len(words) == 3 and words[1] != b'"0"' and words[2]):
            keys[parse_name(words[-1].decode("ascii", "replace"))] += times
    return keys
