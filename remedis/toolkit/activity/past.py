"""What has happened on a server, from its counters and its log."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from remedis.core.text import count
from remedis.core.units import format_duration, format_size
from remedis.state.counters import Reading
from remedis.toolkit.activity.counters import baseline, has_restarted
from remedis.toolkit.activity.server_log import LogLine

Kind = Literal["stall", "restart", "failover", "sync", "fork", "evictions", "errors", "run"]

STARTED, RESTARTED, PROMOTED = "started", "restarted", "was promoted to primary"
# Each of these means that the server turned work away.
_REFUSALS = ("OOM", "MISCONF", "NOREPLICAS", "READONLY", "CLUSTERDOWN", "BUSY")
_ROUTINE = ("MOVED", "ASK", "REDIRECT", "NOSCRIPT", "BUSYGROUP", "TRYAGAIN", "UNBLOCKED")
_HANDSHAKE_ERRORS = 4  # a client tries this many commands that an old server or a narrow ACL refuses
_MANY_ERRORS = 100
_ERROR_SHARE = 0.01  # of the commands
_SLACK = 3  # seconds, between the times that two sources give for one event
_ADDRESS = r"([\w.:\[\]-]{1,80})"
_PRIMARY = "(?:MASTER|PRIMARY)"
_PHRASES: list[tuple[re.Pattern[str], Kind, str]] = [
    (re.compile(pattern), kind, what)  # type: ignore[misc]
    for pattern, kind, what in (
        (rf"{_PRIMARY} MODE enabled|Failover election won|Taking over the \w+ \(user", "failover", PROMOTED),
        (rf"(?:REPLICAOF|SLAVE OF) {_ADDRESS} enabled", "failover", "became a replica of {}"),
        (rf"Failover target {_ADDRESS} is synced", "failover", "became a replica of {}"),
        (r"Configuration change detected\. Reconfiguring myself as a replica", "failover", "became a replica"),
        (r"Starting BGSAVE for SYNC", "sync", "forked for a full sync"),
        (rf"{_PRIMARY} <-> REPLICA sync: Finished with success", "sync", "finished a full sync from its primary"),
        (r"Connection with (?:master|primary) lost", "sync", "lost the link to its primary"),
        (rf"Connection with replica {_ADDRESS} lost", "sync", "lost its replica {}"),
        (r"Background saving started", "fork", "forked for a snapshot"),
        (r"Background append only file rewriting started", "fork", "forked to rewrite its AOF"),
        (r"Background saving (?:error|terminated by signal)|Can't save in background", "errors", "a snapshot failed"),
        (r"Asynchronous AOF fsync is taking too long", "stall", "waited for the disk, to sync its AOF"),
        (r"(?:Lua slow|Slow) script detected", "stall", "a script outran its time limit, and clients got BUSY"),
        (r"Client id=\d+ .*(?:closed|scheduled to be closed)", "errors", "closed a client with a full output buffer"),
    )
]
_ANY_PHRASE = re.compile("|".join(phrase.pattern for phrase, _, _ in _PHRASES))
_CLEAN_END = re.compile(r"\w+ is now ready to exit")


class PastEvent(NamedTuple):
    """Something that happened between two times by our clock. They are equal where the moment is known."""

    start: float
    end: float
    kind: Kind
    what: str
    amount: float = 0  # keys, errors, or the seconds of a stall

    @classmethod
    def at(cls, moment: float, kind: Kind, what: str, amount: float = 0) -> "PastEvent":
        """Return an event that begins and ends at the Unix time `moment`.

        `what` describes it in words, and `amount` is its number of keys or errors, or the seconds of a stall.
        """
        return cls(moment, moment, kind, what, amount)


def past_events(readings: Sequence[Reading], log: Sequence[LogLine], since: float) -> list[PastEvent]:
    """Return the events that the counters and the log show, and that ended after `since`, the oldest first.

    Where both show an event, only the log's is kept, since it has the exact time.
    The events are starts, failovers, syncs, forks, evictions, errors and stalls. `since` is a Unix time.
    """
    logged = list(_from_log(log))
    counted = [event for pair in pairwise([None, *readings]) for event in _between(*pair)]
    starts = [event for event in counted if event.kind == "restart"]
    events = [event for event in counted if not _is_logged(event, logged, log[0].at if log else 0)]
    # The log cannot tell a restart from a first start once it has been rotated, and the counters can.
    events += [
        event._replace(what=RESTARTED)
        if event.what == STARTED and any(_overlap(event, start) and start.what != STARTED for start in starts)
        else event
        for event in logged
    ]
    latest = readings[-1].at + 60 if readings else float("inf")
    return sorted(event for event in events if since <= event.end <= latest)


def _overlap(one: PastEvent, other: PastEvent) -> bool:
    """Return whether two events are of one kind, and at about the same time."""
    return one.kind == other.kind and one.start - _SLACK <= other.end and other.start - _SLACK <= one.end


def _is_logged(event: PastEvent, logged: Sequence[PastEvent], log_start: float) -> bool:
    """Return whether the log already shows an event that was worked out from the counters.

    `logged` are the log's events. `log_start` is the time of its first line, or 0 without a log.
    """
    if event.kind in ("evictions", "errors"):
        return False
    if event.kind == "fork" and log_start and log_start <= event.start + _SLACK:
        return True  # also those for a sync, which the log lists as that
    same = (other for other in logged if _overlap(event, other))
    if event.kind == "restart":
        return any(other.what != "shut down" for other in same)
    if event.kind == "failover":
        return any((other.what == PROMOTED) == (event.what == PROMOTED) for other in same)
    return any(event.kind != "sync" or "full sync" in other.what for other in same)


def _between(earlier: Reading | None, later: Reading | None) -> Iterator[PastEvent]:
    """Yield the starts, failovers, full syncs, forks, evictions and errors that two readings of the counters show.

    Without `earlier`, they are those since the server's start.
    """
    assert later
    is_same = earlier is not None and earlier.run_id == later.run_id
    if earlier and is_same and later.uptime < earlier.uptime - _SLACK:  # one of the two clocks was set back
        return
    if not is_same:
        is_restart = bool(later.loaded_keys or (earlier and has_restarted(earlier, later)))
        yield PastEvent.at(later.started, "restart", RESTARTED if is_restart else STARTED)
    before = baseline(earlier, later)
    span = before.at, later.at
    if earlier and (is_same or has_restarted(earlier, later)) and later.follows not in ("", earlier.follows):
        yield PastEvent(*span, "failover", f"became a replica of {later.follows}")
    elif not later.follows and _is_newly_promoted(earlier if is_same else None, later):
        yield PastEvent(*span, "failover", PROMOTED)
    if (syncs := later.full_syncs - before.full_syncs) > 0:
        yield PastEvent(*span, "sync", f"served {count(syncs, 'full sync')}", syncs)
    if (forks := later.forks - before.forks) > 0:
        what = f"forked {count(forks, 'time')}; the last held it for {format_duration(later.fork_seconds)}"
        yield PastEvent(*span, "fork", what, forks)
    if (evicted := later.evicted - before.evicted) > 0:
        limit = f", at its maxmemory of {format_size(later.memory_limit)}" if later.memory_limit else ""
        yield PastEvent(*span, "evictions", f"evicted {count(evicted, 'key')}{limit}", evicted)
    if errors := notable_errors(before, later):
        yield PastEvent(*span, "errors", describe_errors(errors), sum(errors.values()))


def _is_newly_promoted(earlier: Reading | None, later: Reading) -> bool:
    """Return whether a server that is a primary in the later reading has become one since the earlier.

    Without `earlier`, return whether it has been promoted since its start.
    """
    if not earlier:
        return bool(later.promoted_from)
    return bool(earlier.follows) or later.promoted_from not in ("", earlier.promoted_from)


def notable_errors(before: Reading, after: Reading) -> dict[str, int]:
    """Return how many errors clients got between two readings, by code, with refused connections as "maxclients".

    Refusals such as OOM always count, routine codes such as MOVED never, and others only if there are many.
    """
    refused = after.refused_connections - before.refused_connections
    found = {"maxclients": refused} if refused > 0 else {}
    if after.errors == before.errors:
        return found
    many = max(_MANY_ERRORS, (after.commands - before.commands) * _ERROR_SHARE)
    handshakes = (after.connections - before.connections) * _HANDSHAKE_ERRORS
    for code, total in after.errors.items():
        new = total - before.errors.get(code, 0)
        least = 1 if code in _REFUSALS else many + (handshakes if code in ("ERR", "NOPERM") else 0)
        if new >= least and code not in _ROUTINE:
            found[code] = new
    return found


def describe_errors(errors: dict[str, int]) -> str:
    """Return a server's error counts in words, the commonest first."""
    listed = ", ".join(f"{number:,} {code}" for code, number in sorted(errors.items(), key=lambda item: -item[1]))
    return f"answered with errors: {listed}"


def _from_log(log: Sequence[LogLine]) -> Iterator[PastEvent]:
    """Yield an event for each start, shutdown and other known phrase in the log.

    The phrases tell of failovers, syncs, forks, failed snapshots, stalls and closed clients.
    A start is a restart if the log shows an earlier run, and then says if that had no clean shutdown.
    """
    has_run = ended_cleanly = False
    for line in log:
        if line.text.startswith("Server initialized"):
            cause = "" if ended_cleanly else ", with no clean shutdown before: it was killed, or crashed"
            yield PastEvent.at(line.at, "restart", RESTARTED + cause if has_run else STARTED)
            has_run, ended_cleanly = True, False
        elif _CLEAN_END.match(line.text):
            has_run = ended_cleanly = True
            yield PastEvent.at(line.at, "restart", "shut down")
        elif _ANY_PHRASE.match(line.text):
            has_run = True
            found, kind, what = next(
                (m, kind, what) for phrase, kind, what in _PHRASES if (m := phrase.match(line.text))
            )
            yield PastEvent.at(line.at, kind, what.format(*found.groups()))
