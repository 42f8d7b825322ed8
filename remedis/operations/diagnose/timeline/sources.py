"""What one server and the state folder know of the past, and where they know nothing."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.state.counters import Reading
from remedis.toolkit.activity.counters import Snapshot, readings_until
from remedis.toolkit.activity.past import PastEvent, past_events
from remedis.toolkit.activity.server_log import LogLine, read_log
from remedis.toolkit.activity.slowlog import (
    LATENCY_CAUSES,
    STALL,
    SlowlogEntry,
    latency_spikes,
    outside_scripts,
    read_entries,
    switched_off,
)

_LONG_GAP = 1800  # seconds between two readings
_ONE_EPISODE = 60  # seconds between stalls of one cause
_NO_READINGS = "no earlier doctor, hosts or top has left its counters, so evictions and errors have no time"


@dataclass
class ServerPast:
    """One server's events, what to plot of it, and what could not be seen."""

    readings: Sequence[Reading]
    events: list[PastEvent] = field(default_factory=list)
    stalls: list[tuple[float, float]] = field(default_factory=list)  # the time and the seconds of each
    blind_spots: list[str] = field(default_factory=list)


def look_back(context: PlanContext, seconds: float) -> Generator[Finding, None, ServerPast]:
    """Return a server's events and blind spots in the last `seconds`, from its counters, log, slowlog and LATENCY.

    Yield the findings that come up as the stalls are read.
    The result also has the readings of the counters, and each stall's time and length, for the charts.
    """
    now = Snapshot(context.server).reading
    since = now.at - seconds
    past = ServerPast(readings_until(context, now, seconds))
    past.events = past_events(past.readings, _log(context, since, past), since)
    past.blind_spots += _gaps(past.readings, since)
    if now.started > since:
        past.blind_spots.append("the slowlog and LATENCY begin with the last start")
    yield from _stalls(context.server, since, past)
    return past


def _log(context: PlanContext, since: float, past: ServerPast) -> list[LogLine]:
    """Return the server's log lines, or an empty list if the log cannot be read.

    Add a blind spot to `past` if it is unreadable, or begins after both the time `since` and the server's start.
    """
    try:
        log = read_log(context)
    except TransientError:
        raise
    except Failure as failure:
        past.blind_spots.append(f"the log was not read: {failure}")
        return []
    if not log or log[0].at > max(since, past.readings[-1].started + 5):
        past.blind_spots.append("the log was rotated or is long, and the part that was read covers only the end")
    return log


def _gaps(readings: Sequence[Reading], since: float) -> Iterator[str]:
    """Yield a sentence if the stored counters leave a blind spot after the Unix time `since`.

    They do if there is no earlier reading, or if two readings are more than 30 minutes apart.
    """
    if len(readings) == 1:
        yield _NO_READINGS
        return
    times = [max(since, readings[0].started), *(max(since, reading.at) for reading in readings)]
    if max(later - earlier for earlier, later in pairwise(times)) > _LONG_GAP:
        yield f"some readings of the counters are more than {format_duration(_LONG_GAP)} apart"


def _stalls(server: ReadOnlyServer, since: float, past: ServerPast) -> Iterator[Finding]:
    """Add the stalls in the slowlog and LATENCY to `past`, with a blind spot for what either cannot show.

    Yield a finding if the server lacks the memory to list its whole slowlog.
    Only those after the Unix time `since` count. All go into `past.stalls`, and those of 25 ms or more into its events.
    """
    ahead = server.now_ms() / 1000 - time.time()  # of our clock
    entries: list[SlowlogEntry] = []
    try:
        entries = yield from read_entries(server)
        if switched_off(server):
            past.blind_spots.append("the slowlog is switched off")
        elif entries and entries[0].id > 0 and entries[0].time - ahead > since:
            past.blind_spots.append("the slowlog was full or was reset, and has lost its older entries")
    except CommandError:
        past.blind_spots.append("SLOWLOG is not allowed")
    stalls = [(entry.time, entry.seconds, _cause(entry)) for entry in outside_scripts(entries)]
    try:
        spikes = latency_spikes(server)
        if server.setting("latency-monitor-threshold") == "0":
            past.blind_spots.append("the latency monitor is off, so stalls outside commands go unseen; harden sets it")
    except CommandError:
        spikes = {}
        past.blind_spots.append("LATENCY is not allowed")
    logged = {entry.time + shift for entry in entries for shift in range(-1, 2 + int(entry.seconds))}
    for event, history in spikes.items():
        cause = LATENCY_CAUSES.get(event, (f"the event {event}",))[0]
        stalls += [(at, seconds, cause) for at, seconds in history if not ("command" in event and at in logged)]
    # A time in the future comes of a clock that was set back since.
    recent = sorted(
        (at - ahead, seconds, cause) for at, seconds, cause in stalls if since <= at - ahead <= time.time() + 2
    )
    past.stalls = [(at, seconds) for at, seconds, _ in recent]
    past.events += _episodes([stall for stall in recent if stall[1] >= STALL])


def _cause(entry: SlowlogEntry) -> str:
    """Return a slowlog entry in words: the command, the family of its key, and the client."""
    keys = "" if entry.family is None else f" {show(entry.family)}"
    return f"{entry.command}{keys} from {entry.client_label}"


def _episodes(stalls: Sequence[tuple[float, float, str]]) -> Iterator[PastEvent]:
    """Yield the stalls as events. Stalls of one cause that are at most a minute apart make one event.

    `stalls` has (Unix time, seconds, cause) for each, the oldest first.
    """
    episodes: dict[str, list[list[tuple[float, float]]]] = {}
    for at, seconds, cause in stalls:
        earlier = episodes.setdefault(cause, [])
        if not earlier or at - earlier[-1][-1][0] > _ONE_EPISODE:
            earlier.append([])
        earlier[-1].append((at, seconds))
    for cause, some in episodes.items():
        for episode in some:
            worst = max(seconds for _, seconds in episode)
            how_long = f"{len(episode):,} times, for up to" if len(episode) > 1 else "for"
            what = f"{cause} held the server {how_long} {format_duration(worst)}"
            yield PastEvent(episode[0][0], episode[-1][0], "stall", what, worst)
