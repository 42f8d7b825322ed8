"""A server's counters: reading them, leaving them in the state folder, and their growth between two readings."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.framework.events import Bookkeeping
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import parse_fields
from remedis.state.counters import Reading, open_counters, readings_since

_ID_LENGTH = 12
_START_SLACK = 3  # seconds; an uptime is in whole ones
_COUNTERS = Reading._fields.index("commands")


class CommandStats(NamedTuple):
    """How often a command has run, and the server's time for that."""

    calls: int
    seconds: float


class Snapshot:
    """One INFO of all sections."""

    def __init__(self, server: ReadOnlyServer) -> None:
        """Send INFO to the server now, and keep its counters and the time."""
        self.info = server.info("all")
        at = time.time()
        # Our own thread may have waited for its turn. Within one process, the server's clock times a rate better.
        self.clock = int(self.info.get("server_time_usec", 0)) / 1e6 or at
        self.commands = {
            name: CommandStats(int(fields.get("calls", 0)), int(fields.get("usec", 0)) / 1e6)
            for name, fields in self._lines("cmdstat_").items()
        }
        self.reading = self._reading(at)

    def number(self, name: str) -> int:
        """Return a field of INFO, or 0 where the server lacks it."""
        value = self.info.get(name, "")
        return int(value) if value.lstrip("-").isdecimal() else 0

    def _lines(self, prefix: str) -> dict[str, dict[str, str]]:
        """Return the parsed lines of INFO whose names have this prefix, by the rest of their names."""
        return {name[len(prefix) :]: parse_fields(line) for name, line in self.info.items() if name.startswith(prefix)}

    def _reading(self, at: float) -> Reading:
        """Return the counters that are stored for `timeline`, from this INFO. `at` is its Unix time by our clock."""
        info, number = self.info, self.number
        is_replica = "master_host" in info
        thread = "_main_thread" if "used_cpu_sys_main_thread" in info else ""
        return Reading(
            at=at,
            run_id=info.get("run_id", "")[:_ID_LENGTH],
            uptime=number("uptime_in_seconds"),
            follows=f"{info['master_host']}:{info['master_port']}" if is_replica else "",
            promoted_from="" if is_replica else _promoted_from(info),
            loaded_keys=0 if is_replica or _promoted_from(info) else number("rdb_last_load_keys_loaded"),
            memory=number("used_memory") - number("mem_not_counted_for_evict"),
            memory_limit=number("maxmemory"),
            keys=sum(int(fields.get("keys", 0)) for db, fields in self._lines("db").items() if db.isdecimal()),
            clients=number("connected_clients"),
            fork_seconds=number("latest_fork_usec") / 1e6,
            commands=number("total_commands_processed"),
            # The time of EXEC is that of its commands once more.
            command_seconds=round(sum(stats.seconds for name, stats in self.commands.items() if name != "exec"), 6),
            cpu_seconds=round(sum(float(info.get(f"used_cpu_{mode}{thread}", 0)) for mode in ("sys", "user")), 4),
            connections=number("total_connections_received"),
            refused_connections=number("rejected_connections"),
            hits=number("keyspace_hits"),
            misses=number("keyspace_misses"),
            bytes_in=number("total_net_input_bytes"),
            bytes_out=number("total_net_output_bytes"),
            evicted=number("evicted_keys"),
            forks=number("total_forks"),
            full_syncs=number("sync_full"),
            errors=_error_counts(self._lines("errorstat_")),
        )


def _promoted_from(info: Mapping[str, str]) -> str:
    """Return the first characters of the replication id that a server followed before its promotion, or ''.

    From Redis 7.0 on, a primary that loads a dump has a second id too. It has never received a stream, though.
    """
    second_id = info.get("master_replid2", "")
    has_followed = info.get("total_net_repl_input_bytes") != "0"
    return second_id[:_ID_LENGTH] if second_id.strip("0") and has_followed else ""


def _error_counts(lines: Mapping[str, Mapping[str, str]]) -> dict[str, int]:
    """Return the counts of the 20 commonest error codes. `lines` has the fields of INFO errorstats, by code.

    Only short codes in capital letters count, since a script can make up codes that hold anything.
    """
    counts = {code: int(fields.get("count", 0)) for code, fields in lines.items() if code.isalpha() and code.isupper()}
    return {code: counts[code] for code in sorted(counts, key=lambda code: -counts[code])[:20] if len(code) <= 20}


def keep(context: PlanContext, reading: Reading) -> Bookkeeping:
    """Return the event that stores a reading in the state folder. If that fails, it reports a finding and goes on.

    `timeline` and `doctor` later compare the stored readings. Nothing is stored until the runner handles the event.
    """

    def write(_: object) -> None:
        """Store the reading, or report a "not-recorded" finding if that fails."""
        try:
            context.run.opened(open_counters, context.run.state).add(context.host.endpoint.identity, reading)
        except Failure as failure:
            context.report(Finding("not-recorded", "info", "counters", f"timeline will lack this reading: {failure}"))

    return Bookkeeping(write)


def readings_until(context: PlanContext, now: Reading, seconds: float) -> list[Reading]:
    """Return the stored readings that cover the last `seconds`, the oldest first, and then `now`.

    If the stored ones cannot be read, report a note and return only `now`.
    """
    try:
        stored = readings_since(context.run.state, context.host.endpoint.identity, now.at - seconds)
    except (Failure, OSError) as failure:
        context.report(Finding("not-recorded", "info", "counters", f"the earlier readings are left out: {failure}"))
        stored = []
    return [*(reading for reading in stored if reading.at < now.at), now]


def at_start(reading: Reading) -> Reading:
    """Return a copy of a reading with all counters at zero, dated at the start of its process."""
    zeros = dict.fromkeys(Reading._fields[_COUNTERS:], 0)
    return Reading(**{**reading._asdict(), **zeros, "at": reading.started, "uptime": 0, "errors": {}})


def has_restarted(earlier: Reading, later: Reading) -> bool:
    """Return whether the later reading is of a new process that started after the earlier reading.

    A process that was running before the earlier reading is another server, and no restart.
    """
    return later.run_id != earlier.run_id and later.started >= earlier.at - _START_SLACK


def baseline(earlier: Reading | None, later: Reading) -> Reading:
    """Return the reading to subtract from `later`: `earlier` if the two are comparable, or else one with zero counters.

    They are not comparable if `earlier` is None, is of another process, or is from before CONFIG RESETSTAT.
    Either way, all of the difference has happened since the time of the returned reading.
    """
    if not earlier or earlier.run_id != later.run_id:
        return at_start(later)
    counters = zip(earlier[_COUNTERS:-1], later[_COUNTERS:-1], strict=True)
    if any(after < before for before, after in counters):  # type: ignore[operator]
        return at_start(later)._replace(at=earlier.at, cpu_seconds=earlier.cpu_seconds)  # CONFIG RESETSTAT
    return earlier


def hit_rate(before: Reading, after: Reading) -> float | None:
    """Return the percentage of key look-ups between two readings that found their key, or None without look-ups."""
    hits, misses = after.hits - before.hits, after.misses - before.misses
    return 100 * hits / (hits + misses) if hits + misses > 0 else None
