"""Checks for stalls, and for a backlog of keys to free."""

from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext, watch
from remedis.toolkit.activity.slowlog import read_entries, switched_off
from remedis.toolkit.advice.remedies import Advice

_STALL = 0.025  # seconds; the baseline's latency threshold
_MOST_STALLS = 5
# What each event is, and its cure where that is not lazy freeing.
_LATENCY_CAUSES = {
    "expire-del": ("freeing a key that expired", ""),
    "expire-cycle": ("expiring keys", ""),
    "eviction-del": ("freeing a key that was evicted", ""),
    "eviction-cycle": ("evicting keys", ""),
    "fork": ("a fork", "Let a replica take the snapshots, or keep less data on each server"),
    "command": ("a command that is no longer in the slowlog", "A longer slowlog would name the next one"),
}


def slow_commands(check: CheckContext) -> Iterator[Event]:
    server = check.server
    oldest = server.now_ms() / 1000 - check.since
    entries = yield from read_entries(server)
    recent = sorted((entry for entry in entries if entry.time >= oldest), key=lambda entry: entry.seconds)
    check.metrics["worst_stall_seconds"] = recent[-1].seconds if recent else 0.0
    worst = {
        (entry.command, entry.key): entry for entry in recent if entry.seconds >= min(_STALL, check.client_timeout)
    }
    for entry in sorted(worst.values(), key=lambda entry: -entry.seconds)[:_MOST_STALLS]:
        subject = entry.command + ("" if entry.key is None else f" {show(entry.key)}")
        yield _stall(
            check,
            subject,
            f"from {entry.client or 'a script'} held",
            entry.seconds,
            entry.time,
            entry.advice(check.context),
        )
    if switched_off(server):
        raise Failure("the slowlog is switched off")


def latency_events(check: CheckContext) -> Iterator[Event]:
    server = check.server
    oldest, known = server.now_ms() / 1000 - check.since, check.metrics.get("worst_stall_seconds", 0.0)
    for name, *_ in (latest := server.call("LATENCY", "LATEST")):
        event = name.decode(errors="replace")
        recent = [
            (milliseconds / 1000, at) for at, milliseconds in server.call("LATENCY", "HISTORY", name) if at >= oldest
        ]
        seconds, at = max(recent, default=(0.0, 0))
        explained = "command" in event and seconds <= known + 0.002
        if seconds >= min(_STALL, check.client_timeout) and not explained:
            cause, cure = _LATENCY_CAUSES.get(event, (f"the event {event}", "LATENCY DOCTOR explains it"))
            advice = Advice("", cure) if cure else Advice(check.context.command("harden"))
            check.metrics["worst_stall_seconds"] = max(seconds, check.metrics.get("worst_stall_seconds", 0.0))
            yield _stall(check, event, f"{cause} held", seconds, at, advice)
    threshold = server.setting("latency-monitor-threshold")
    if threshold == "0":
        raise Failure("the latency monitor is off, so stalls outside commands go unseen")
    if threshold is None and not latest:
        raise Failure("the latency monitor has no events, and without CONFIG there is no telling whether it is on")


def lazy_free_backlog(check: CheckContext) -> Iterator[Event]:
    def pending() -> int:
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
    ago = format_duration(max(1, round(check.server.now_ms() / 1000 - at)))
    message = f"{cause} the server for {format_duration(seconds)}, {ago} ago"
    if critical := seconds > check.client_timeout:
        message += f". Clients give up after {format_duration(check.client_timeout)}, retry, and so write twice"
    return Finding("stall", "critical" if critical else "warning", subject, advice.after(message), advice.remedy)
