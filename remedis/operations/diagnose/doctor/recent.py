"""Checks for what may be over by now: a restart, a failover, errors and evictions."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.text import command_line, count
from remedis.core.units import exact_duration, format_duration, format_size
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Tally
from remedis.operations.diagnose.doctor.check import CheckContext
from remedis.state.counters import Reading
from remedis.toolkit.activity.counters import Snapshot, baseline, keep, readings_until
from remedis.toolkit.activity.past import PROMOTED, RESTARTED, PastEvent, describe_errors, notable_errors, past_events
from remedis.toolkit.activity.server_log import LogLine, read_log

_MANY_EVICTED = 0.1  # of the keys that are left
_LONG_SPAN = 1.5  # times --since; what lies in a longer span may be old


def recent_readings(check: CheckContext) -> list[Reading]:
    """Return the readings of the server's INFO counters that cover --since. The last one is from this run."""
    return check.context.job.kept(_Readings).of(check.context, check.since)


class _Readings:
    """A server's stored counter readings, which are loaded once for a job."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []

    def of(self, context: PlanContext, seconds: float) -> list[Reading]:
        """Return the server's counter readings of the last `seconds`, and load them only at the first call."""
        self._readings = self._readings or readings_until(context, Snapshot(context.server).reading, seconds)
        return self._readings


def events(check: CheckContext) -> Iterator[Event]:
    """Store this run's counters, and yield findings for restarts, failovers, errors and evictions within --since."""
    readings = recent_readings(check)
    now = readings[-1]
    yield keep(check.context, now)
    if now.uptime + 1 <= check.since:  # an uptime is rounded down
        yield Tally(recently_started=1)
    found = past_events(readings, _log(check, readings), now.at - check.since)
    if restarts := [event for event in found if event.what.startswith(RESTARTED)]:
        last = restarts[-1]
        message = f"it {RESTARTED} {_ago(last, now)}{last.what.removeprefix(RESTARTED)}"
        message += f" ({len(restarts):,} restarts in all)" if len(restarts) > 1 else ""
        before = [reading for reading in readings if reading.run_id != now.run_id]
        message += f". It had {count(before[-1].keys, 'key')}, and has {now.keys:,}" if before else ""
        yield _finding(check, "restarted", "warning", "process", message)
    if promotions := [event for event in found if event.what == PROMOTED]:
        message = f"it {PROMOTED} {_ago(promotions[-1], now)}. See that the old primary follows it, and the clients too"
        yield _finding(check, "failed-over", _severity(check, promotions[-1:], now), "role", message)
    yield from _errors(check, readings)
    if evictions := [event for event in found if event.kind == "evictions"]:
        yield _evicting(check, evictions, now)


def _log(check: CheckContext, readings: Sequence[Reading]) -> list[LogLine]:
    """Return the server's log lines if it may have started or been promoted within --since, and else an empty list.

    A log that cannot be read gives an empty list too.
    The log is read through the host's file access.
    """
    now = readings[-1]
    is_long_promoted = readings[0].promoted_from == now.promoted_from and readings[0].at <= now.at - check.since
    if now.uptime < check.since or (now.promoted_from and not is_long_promoted):
        with suppress(Failure):
            return read_log(check.context)
    return []


def _errors(check: CheckContext, readings: Sequence[Reading]) -> Iterator[Finding]:
    """Yield one finding that sums up the notable error replies within --since, if there were any.

    They come from the growth between the `readings`: refusals such as OOM, and other codes if there are many.
    """
    now = readings[-1]
    totals = Counter[str]()
    spans = list[PastEvent]()
    for earlier, later in pairwise([None, *readings]):
        if later and later.at >= now.at - check.since:
            before = baseline(earlier, later)
            if errors := notable_errors(before, later):
                spans.append(PastEvent(before.at, later.at, "errors", ""))
                totals.update(errors)
    if spans:
        message = f"it {describe_errors(totals)}, {_ago(spans[-1]._replace(start=spans[0].start), now)}"
        if totals["OOM"]:
            message += f". OOM is a write that was refused at maxmemory; {_memory_now(check)}"
        yield _finding(check, "errors", _severity(check, spans, now), "replies", message)


def _memory_now(check: CheckContext) -> str:
    """Return words for how much of maxmemory is in use now."""
    memory = check.memory
    if not memory.limit:
        return "there is no limit now, so someone has removed it since"
    return f"now {format_size(memory.used)} of {format_size(memory.limit)} is used, under {memory.policy}"


def _evicting(check: CheckContext, evictions: Sequence[PastEvent], now: Reading) -> Finding:
    """Return the finding that says how many keys the server has evicted, and when. For a few it is a note."""
    evicted = round(sum(event.amount for event in evictions))
    when = _ago(evictions[-1]._replace(start=evictions[0].start), now)
    limit = f" within its limit of {format_size(now.memory_limit)}" if now.memory_limit else ""
    message = f"it evicted {count(evicted, 'key')} {when}, and holds {now.keys:,}{limit}"
    severity = _severity(check, evictions, now) if evicted >= now.keys * _MANY_EVICTED else "info"
    return _finding(check, "evicting", severity, "maxmemory", message)


def _severity(check: CheckContext, found: Sequence[PastEvent], now: Reading) -> Severity:
    """Return 'warning' if one of the events began in the last 1.5 times --since, and else 'info'.

    An event that is known only to lie in a longer span may be old.
    """
    return "warning" if any(now.at - event.start <= check.since * _LONG_SPAN for event in found) else "info"


def _ago(event: PastEvent, now: Reading) -> str:
    """Return how long before the reading `now` an event was: "X ago", "within the last X" or "between X and Y ago"."""
    earliest, latest = (format_duration(max(1, math.ceil(now.at - at))) for at in (event.start, event.end))
    if earliest == latest:
        return f"{latest} ago"
    return f"within the last {earliest}" if event.end >= now.at else f"between {earliest} and {latest} ago"


def _finding(check: CheckContext, code: str, severity: Severity, subject: str, message: str) -> Finding:
    """Return a finding about the past, with `timeline` as its remedy.

    No command takes the past back. The timeline shows what else happened then, on any host.
    """
    selector = {name: value for name, value in check.context.host.selector.items() if name != "limit"}
    return Finding(
        code, severity, subject, message, command_line("timeline", since=exact_duration(check.since), **selector)
    )
