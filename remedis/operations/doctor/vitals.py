"""Checks of how a server is running."""

import time
from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event
from remedis.keyspace.members import replicas_in
from remedis.operations.doctor.check import CheckContext, NotApplicable, watch
from remedis.toolkit.headroom import Memory
from remedis.toolkit.slowlog import read_entries, switched_off

_STALL = 0.025  # seconds; the baseline's latency threshold
_MOST_STALLS = 5
_ACK_WAIT = 2.2  # a replica reports its offset once a second
_NEARLY_FULL = 0.9
_LATENCY_CAUSES = {
    "expire-del": ("freeing a key that expired", "harden"),
    "expire-cycle": ("expiring keys", "harden"),
    "eviction-del": ("freeing a key that was evicted", "harden"),
    "eviction-cycle": ("evicting keys", "harden"),
    "fork": ("a fork, which takes longer the more data there is", "bigkeys"),
    "command": ("a command that is no longer in the slowlog", "slowlog"),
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
            entry.remedy(check.context),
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
            cause, task = _LATENCY_CAUSES.get(event, (f"the event {event}", "slowlog"))
            check.metrics["worst_stall_seconds"] = max(seconds, check.metrics.get("worst_stall_seconds", 0.0))
            yield _stall(check, event, f"{cause} held", seconds, at, check.context.command(task))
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
            f"{last:,}; their memory is still taken"
        )
        yield check.finding("lazy-free-backlog", "warning", "lazyfree_pending_objects", message, "bigkeys")


def replication(check: CheckContext) -> Iterator[Event]:
    info = check.server.info("replication")
    if info.get("master_link_status") == "down":
        message = (
            "this replica has no link to its primary, "
            f"{info['master_host']}:{info['master_port']}, so its data grows stale"
        )
        yield check.finding("replica-lag", "critical", "replication", message, "hosts")
    if not replicas_in(info):
        if check.is_primary:
            raise NotApplicable
        return
    offset, started = int(info["master_repl_offset"]), time.monotonic()
    ticks = watch(_ACK_WAIT, "waiting for the replicas")
    while (behind := [r for r in replicas_in(info) if r["state"] != "online" or int(r["offset"]) < offset]) and (
        tick := next(ticks, None)
    ):
        yield tick
        info = check.server.info("replication")
    check.metrics["replicas_behind"] = len(behind)
    for replica in behind:
        gap = format_size(int(info["master_repl_offset"]) - int(replica["offset"]))
        waited = format_duration(max(time.monotonic() - started, int(replica["lag"])))
        message = f"is {gap} and at least {waited} behind" if replica["state"] == "online" else "is still synchronising"
        yield check.finding("replica-lag", "warning", f"{replica['ip']}:{replica['port']}", message, "slowlog")


def memory(check: CheckContext) -> Iterator[Event]:
    usage = Memory.of(check.server)
    check.metrics |= {"memory_used_bytes": usage.used, "memory_limit_bytes": usage.limit}
    if usage.limit and usage.used >= usage.limit * _NEARLY_FULL:
        refuses = usage.policy == "noeviction"
        message = f"{format_size(usage.used)} of {format_size(usage.limit)} is used; at the limit it "
        message += "refuses writes" if refuses else f"evicts keys ({usage.policy})"
        severe = refuses and usage.used >= usage.limit * 0.98
        yield check.finding("memory", "critical" if severe else "warning", "maxmemory", message, "bigkeys")


def _stall(check: CheckContext, subject: str, cause: str, seconds: float, at: int, remedy: str) -> Finding:
    ago = format_duration(max(1, round(check.server.now_ms() / 1000 - at)))
    message = f"{cause} the server for {format_duration(seconds)}, {ago} ago"
    if critical := seconds > check.client_timeout:
        message += f". Clients give up after {format_duration(check.client_timeout)}, retry, and so write twice"
    return Finding("stall", "critical" if critical else "warning", subject, message, remedy)
