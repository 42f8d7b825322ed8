"""Watches a server for a few seconds: its load, and whose commands make it."""

import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from remedis.core.errors import CommandError
from remedis.core.units import format_size
from remedis.framework.events import Progress
from remedis.server.connection import ReadOnlyServer
from remedis.state.counters import Reading
from remedis.toolkit.activity.clients import Client, TooManyClients, read_clients
from remedis.toolkit.activity.counters import CommandStats, Snapshot, baseline
from remedis.toolkit.activity.sampling import Sample, take_sample
from remedis.toolkit.activity.slowlog import SlowlogEntry, read_entries

_LEAST_FREE = 32 * 2**20  # below maxmemory, for what MONITOR buffers
_LARGE_REQUEST = 128  # KB on average; MONITOR spells each value out on the command thread
# What remedis sends while it watches, and at most how often for each of its connections.
_OWN_COMMANDS = {"auth", "client", "command", "hotkeys", "info", "monitor", "select", "slowlog", "time"}
_OWN_CALLS = 10


@dataclass
class Profile:
    """Two readings of a server, and what was seen between them."""

    before: Snapshot
    after: Snapshot
    sample: Sample
    not_sampled: str = ""  # why MONITOR was not used
    clients: list[Client] = field(default_factory=list)
    slow: list[SlowlogEntry] = field(default_factory=list)
    hot_keys: Counter[bytes] = field(default_factory=Counter)  # the share of the commands' time, from HOTKEYS

    @property
    def seconds(self) -> float:
        """The seconds between the two readings, and at least a millisecond."""
        return max(self.after.clock - self.before.clock, 1e-3)

    @property
    def start(self) -> Reading:
        """The reading that rates are counted from: the first, or one with zero counters after a restart or a reset."""
        return baseline(self.before.reading, self.after.reading)

    def rate(self, counter: str) -> float:
        """Return the growth per second of the field of `Reading` that `counter` names."""
        return float(getattr(self.after.reading, counter) - getattr(self.start, counter)) / self.seconds

    @property
    def new_connections(self) -> float:
        """The new connections in a second, without our own."""
        return max(0.0, self.rate("connections") - self.sample.connections / self.seconds)

    @property
    def load(self) -> float:
        """The share of the time, from 0 to 1, in which the main thread was working or waiting for a CPU."""
        loop = (self.after.number("eventloop_duration_sum") - self.before.number("eventloop_duration_sum")) / 1e6
        in_commands = sum(stats.seconds for stats in self.commands.values())
        return min(1.0, max(self.rate("cpu_seconds"), loop / self.seconds, in_commands / self.seconds))

    @property
    def commands(self) -> dict[str, CommandStats]:
        """A map from each command's name to its calls and its seconds between the two readings of INFO commandstats.

        EXEC is left out, since its time is that of its commands once more. So is a command that remedis sends too, such
        as INFO, if it had few calls.
        A script's time includes that of the commands which it calls. So if the sample saw a command inside scripts, its
        calls and seconds are scaled down to the share that clients sent directly.
        After a restart or a reset of the counters, it counts from zero.
        """
        earlier = self.before.commands if self.start is self.before.reading else {}
        sent = Counter(command.name for command in self.sample.commands)
        own_calls = _OWN_CALLS * (self.sample.connections + 1)
        found = {}
        for name, stats in self.after.commands.items():
            was = earlier.get(name, CommandStats(0, 0))
            calls, seconds = stats.calls - was.calls, stats.seconds - was.seconds
            if name == "exec" or (name.partition("|")[0] in _OWN_COMMANDS and calls <= own_calls):
                continue
            if inside := self.sample.in_scripts[name.encode()]:
                direct = sent[name.encode()] / (sent[name.encode()] + inside)
                calls = round(calls * direct)
                seconds = seconds * direct
            if calls > 0:
                found[name] = CommandStats(calls, max(0.0, seconds))
        return found


def watch_server(
    server: ReadOnlyServer, seconds: float, servers: int, before: Snapshot | None = None
) -> Generator[Progress, None, Profile]:
    """Watch a server for `seconds`, with bursts of MONITOR where that is safe and allowed, and return its profile.

    The more `servers` are watched at once, the smaller the sample. `before` is the first INFO, if one is at hand.
    Progress is yielded meanwhile. If commands ran, the profile also gets CLIENT LIST and the new slowlog entries.
    """
    last_slow = server.attempt("SLOWLOG", "GET", 1)
    before = before or Snapshot(server)
    sample = Sample()
    until = time.monotonic() + seconds
    if not (obstacle := _monitor_obstacle(before)):
        try:
            yield from take_sample(server, seconds, servers, before.number("instantaneous_ops_per_sec"), sample)
        except CommandError as refusal:
            obstacle = "MONITOR is not allowed" if refusal.forbidden else f"MONITOR failed: {refusal}"
    yield from _wait(until)
    profile = Profile(before, Snapshot(server), sample, obstacle)
    if profile.commands:
        with suppress(CommandError, TooManyClients):
            profile.clients = read_clients(server)
        if last_slow is not None:
            profile.slow = _entries_only(read_entries(server, last_slow[0][0] if last_slow else -1))
    return profile


def _monitor_obstacle(snapshot: Snapshot) -> str:
    """Return why MONITOR would harm the server now, or '' if it is safe.

    It would if little memory is free below maxmemory, or if the clients send very large requests.
    """
    reading = snapshot.reading
    incoming = float(snapshot.info.get("instantaneous_input_kbps", 0))
    free = max(0, reading.memory_limit - reading.memory)
    if reading.memory_limit and free < max(_LEAST_FREE, incoming * 1024):
        return f"MONITOR buffers the clients' values on the server, which has only {format_size(free)} free"
    if incoming / max(1, snapshot.number("instantaneous_ops_per_sec")) > _LARGE_REQUEST:
        return "MONITOR would stall the server, since the clients send large values"
    return ""


def _wait(until: float) -> Iterator[Progress]:
    """Sleep until `time.monotonic()` reaches `until`, and yield progress often, so that the run can be stopped."""
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        yield Progress("watching")


def _entries_only(reading: Generator[object, None, list[SlowlogEntry]]) -> list[SlowlogEntry]:
    """Run a `read_entries` generator to its end, and return its entries.

    A slowlog that is cut short only makes the estimate rougher, so its finding is dropped.
    """
    while True:
        try:
            next(reading)
        except StopIteration as end:
            return list(end.value)
