"""Checks for stalls, and for a backlog of keys to free."""

from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext, watch
from remedis.toolkit.activity.slowlog import (
    LATENCY_CAUSES,
    STALL,
    SlowlogEntry,
    latency_spikes,
    lazy_freeing_advice,
    outside_scripts,
    read_entries,
    switched_off,
)
from remedis.toolkit.advice.remedies import Advice

_MOST_STALLS = 5


def slow_commands(check: CheckContext) -> Iterator[Event]:
    """Yield findings for the worst recent stalls in the slowlog. Raise Failure if the slowlog is off.

    Stalls of one command on one family of keys make one finding. The longest entry's time is recorded as a metric.
    """
    server = check.server
    oldest = server.now_ms() / 1000 - check.since
    entries = outside_scripts((yield from read_entries(server)))
    recent = sorted((entry for entry in entries if entry.time >= oldest), key=lambda entry: -entry.seconds)
    check.metrics["worst_stall_seconds"] = recent[0].seconds if recent else 0.0
    causes: dict[tuple[str, bytes | None], list[SlowlogEntry]] = {}
    for entry in recent:
        if entry.seconds >= min(STALL, check.client_timeout):
            causes.setdefault((entry.command, entry.family), []).append(entry)
    for (command, family), (worst, *others) in list(causes.items())[:_MOST_STALLS]:
        keys = worst.key if all(other.key == worst.key for other in others) else family
        subject = command + ("" if keys is None else f" {show(keys)}")
        cause = f"{len(others) + 1:,} calls were slow; the worst, from" if others else "from"
        cause += f" {worst.caller}{',' if others else ''} held"
        yield _stall(check, subject, cause, worst.seconds, worst.time, worst.advice(check.context))
    if switched_off(server):
        raise Failure("the slowlog is switched off")


def latency_events(check: CheckContext) -> Iterator[Event]:
    """Yield findings for stalls that LATENCY has and the slowlog lacks. Raise Failure if the monitor may be off.

    The metric worst_stall_seconds is raised if one of these stalls is longer.
    """
    server = check.server
    oldest = server.now_ms() / 1000 - check.since
    known = check.metrics.get("worst_stall_seconds", 0.0)
    for event, history in (spikes := latency_spikes(server)).items():
        seconds, at = max(((seconds, at) for at, seconds in history if at >= oldest), default=(0.0, 0))
        explained = "command" in event and seconds <= known + 0.002
        if seconds >= min(STALL, check.client_timeout) and not explained:
            cause, cure = LATENCY_CAUSES.get(event, (f"the event {event}", "LATENCY DOCTOR explains it"))
            advice = lazy_freeing_advice(check.context, cure) if cure.startswith("lazyfree") else Advice("", cure)
            check.metrics["worst_stall_seconds"] = max(seconds, check.metrics.get("worst_stall_seconds", 0.0))
            yield _stall(check, event, f"{cause} held", seconds, at, advice)
    threshold = server.setting("latency-monitor-threshold")
    if threshold == "0":
        raise Failure("the latency monitor is off, so stalls outside commands go unseen")
    if threshold is None and not spikes:
        raise Failure("the latency monitor has no events, and without CONFIG there is no telling whether it is on")


def lazy_free_backlog(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if keys wait to be freed, and their number does not fall within --sample-for.

    Their number is recorded as a metric. Raise Failure if INFO does not show it.
    """

    def pending() -> int:
        """Return how many keys wait to be freed now. Raise Failure if INFO does not say."""
        if (keys := check.server.info("memory").get("lazyfree_pending_objects")) is None:
            raise Failure("INFO does not show the backlog")
        return int(keys)

    first = check.metrics["lazyfree_pending_objects"] = pending()
    for tick in watch(check.sample_for if first else 0, "watching the lazy-free backlog"):
        if (now := pending()) < first:
            return
        check.metrics["lazyfree_pending_objects"] = now
        yield tick
    if first:
        last = int(check.metrics["lazyfree_pending_objects"])
        message = (
            f"{first:,} keys waited to be freed, and {format_duration(check.sample_for)} later "
            f"{last:,}; their memory is still taken. Pause mass deletions until it has drained"
        )
        yield Finding("lazy-free-backlog", "warning", "lazyfree_pending_objects", message)


def _stall(check: CheckContext, subject: str, cause: str, seconds: float, at: int, advice: Advice) -> Finding:
    """Return the finding for a stall of `seconds`. It is critical if that is longer than --client-timeout.

    `cause` begins the message, as in "a fork held". `at` is a Unix time by the server's clock.
    """
    ago = format_duration(max(1, round(check.server.now_ms() / 1000 - at)))
    message = f"{cause} the server for {format_duration(seconds)}, {ago} ago"
    if critical := seconds > check.client_timeout:
        message += f". Clients give up after {format_duration(check.client_timeout)}, retry, and so write twice"
    return Finding("stall", "critical" if critical else "warning", subject, advice.after(message), advice.remedy)
