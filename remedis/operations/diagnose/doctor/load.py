"""Checks of what a server is doing now. They share one look at its traffic, which a quiet server is spared."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration
from remedis.framework.events import Event, Progress
from remedis.operations.diagnose.doctor.check import CheckContext, watch
from remedis.operations.diagnose.doctor.recent import recent_readings
from remedis.toolkit.activity.attribution import Attribution, heaviest
from remedis.toolkit.activity.counters import Snapshot, baseline
from remedis.toolkit.activity.profile import Profile, watch_server
from remedis.toolkit.activity.sampling import Sample

_GLANCE = 0.1  # seconds
_SATURATED = 0.8  # of the main thread's time
_HEAVY_SHARE = 0.25  # of the time
_HEAVY_CALL = 0.0002  # seconds
_REALLY_AT_WORK = 0.1  # of a processor
_STORM = 100  # connections in a second
_LEAST_STORM = 20  # connections in all
_MANY_CONNECTIONS = 5000  # between two readings
_STEADY = 10  # connections in a second
_BUSY = 100  # commands a second
_HOT = 0.25  # of the sampled commands
_LEAST_HOT = 50  # commands


@dataclass
class _Traffic:
    """What has been seen of one server's traffic."""

    profile: Profile | None = None
    attribution: Attribution | None = None  # none on a quiet server


def saturation(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if the main thread is nearly always busy, or spends much of its time on slow commands.

    The warning names the command and the client that take the most time. The load is recorded as a metric.
    """
    profile, attribution = yield from _look(check)
    check.metrics["main_thread_load"] = round(profile.load, 3)
    if not attribution or profile.rate("cpu_seconds") < _REALLY_AT_WORK:
        return
    # Behind such commands every client waits, long before the thread is full.
    heavy = sum(stats.seconds for stats in profile.commands.values() if stats.seconds >= stats.calls * _HEAVY_CALL)
    if profile.load < _SATURATED and heavy < _HEAVY_SHARE * profile.seconds:
        return
    message = f"is {profile.load:.0%} busy, so commands wait for their turn"
    if first := heaviest(attribution.usages):
        source, calls, seconds = first
        share = seconds / sum(usage.seconds for usage in attribution.usages)
        message += (
            f". {source.description} takes about {share:.0%} of the commands' time: {calls:,.0f} calls a "
            f"second, of {format_duration(seconds / calls)} each. Have that client ask less often, or for less"
        )
    yield check.finding("saturated", "warning", "the main thread", message, "top")


def connection_storm(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if clients open connections at a high rate, now or within --since.

    The present rate comes from watching the server, and the earlier ones from its stored counters.
    """
    profile, attribution = yield from _look(check)
    rate = profile.new_connections
    cure = "Have it keep a pool of connections"
    if attribution and rate >= _STORM and rate * profile.seconds >= _LEAST_STORM:
        openers = Counter(attribution.short_lived_connections())
        who = f", most of them from {openers.most_common(1)[0][0]}" if openers.total() else ""
        yield Finding("connection-storm", "warning", "connections", f"{rate:,.0f} new ones a second{who}. {cure}")
        return
    readings = recent_readings(check)
    now = readings[-1].at
    for earlier, later in reversed(list(pairwise([None, *readings]))):
        assert later
        before = baseline(earlier, later)
        opened = later.connections - before.connections
        seconds = max(1.0, later.at - before.at)
        if before.at >= now - check.since and opened >= max(_MANY_CONNECTIONS, seconds * _STEADY):
            message = (
                f"{opened:,} were opened within {format_duration(round(seconds))}, which ended "
                f"{format_duration(max(1, round(now - later.at)))} ago. While it goes on, top names the client. {cure}"
            )
            yield Finding("connection-storm", "warning", "connections", message)
            return


def hot_keys(check: CheckContext) -> Iterator[Event]:
    """Yield a warning for each key that has a quarter or more of a busy server's commands, in a sample by MONITOR.

    Raise Failure if the server is busy and MONITOR could not be used.
    """
    profile, attribution = yield from _look(check)
    if not attribution or profile.rate("commands") < _BUSY:
        return
    if profile.not_sampled:
        raise Failure(profile.not_sampled)
    sampled = attribution.keys.total()
    for key, commands in attribution.keys.most_common(3):
        if commands >= max(sampled * _HOT, _LEAST_HOT):
            message = f"takes {commands / sampled:.0%} of the {sampled:,} commands that were sampled"
            if check.member.nodes:
                yield check.finding("hot-key", "warning", show(key), message, "rebalance", by="ops", check=True)
            else:
                yield Finding("hot-key", "warning", show(key), f"{message}. Cache it in the clients, or spread it out")


def _look(check: CheckContext) -> Generator[Progress, None, tuple[Profile, Attribution | None]]:
    """Return the server's traffic profile, and which commands and clients cause it (None on a quiet server).

    A glance at INFO decides. A busy server is then sampled by MONITOR for --sample-for, while progress is yielded.
    The checks of one job share one measurement.
    """
    traffic = check.context.job.kept(_Traffic)
    server = check.server
    if not traffic.profile:
        before = Snapshot(server)
        yield from watch(min(_GLANCE, check.sample_for), "watching")
        profile = Profile(before, Snapshot(server), Sample())
        calls = sum(stats.calls for stats in profile.commands.values())
        is_busy = calls and max(calls / profile.seconds, before.number("instantaneous_ops_per_sec")) >= _BUSY / 2
        if is_busy or (calls and profile.load >= _REALLY_AT_WORK) or profile.new_connections >= _STORM / 2:
            profile = yield from watch_server(server, check.sample_for, len(check.context.selected))
            traffic.attribution = Attribution(server, profile)
        traffic.profile = profile
    return traffic.profile, traffic.attribution
