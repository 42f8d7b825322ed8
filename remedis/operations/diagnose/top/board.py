"""The latest look at each server, as tables for the whole fleet."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from remedis.core.results import ColumnKind, Table, Value
from remedis.core.text import count, first_few
from remedis.core.units import format_duration
from remedis.framework.views import Sentence, Sheet
from remedis.toolkit.activity.attribution import NOT_SEEN, Attribution, Source, Usage, heaviest
from remedis.toolkit.activity.counters import hit_rate
from remedis.toolkit.activity.profile import Profile

_SERVER_COLUMNS: dict[str, ColumnKind] = {
    "host": "text",
    "load": "percent",
    "commands_per_second": "count",
    "bytes_in_per_second": "bytes",
    "bytes_out_per_second": "bytes",
    "hit_rate": "percent",
    "clients": "count",
    "new_connections_per_second": "count",
    "evictions_per_second": "count",
}
_HEADINGS = {
    "commands_per_second": "commands/s",
    "bytes_in_per_second": "in/s",
    "bytes_out_per_second": "out/s",
    "new_connections_per_second": "connects/s",
    "evictions_per_second": "evictions/s",
    "calls_per_second": "calls/s",
    "seconds_per_call": "each",
}
_MOST_ROWS = 100
_IDLE = 0.02  # of the main thread's time


@dataclass(frozen=True)
class Look:
    """What is kept of one server's profile."""

    host: str
    row: list[Value]
    load: float
    usages: Sequence[Usage]
    connections: dict[str, int]  # by client
    sampled: int
    not_sampled: str
    has_hot_keys: bool
    has_times: bool  # whether INFO has commandstats

    @classmethod
    def of(cls, host: str, profile: Profile, attribution: Attribution) -> "Look":
        """Return what `top` shows of one server, from a profile and its attribution.

        That is its row of rates, the sources of its load, each client's number of connections, and how it was sampled.
        """
        commands = sum(stats.calls for stats in profile.commands.values()) / profile.seconds
        hits = hit_rate(profile.start, profile.after.reading)
        row: list[Value] = [
            host,
            round(100 * profile.load, 1),
            round(commands if profile.after.commands else profile.rate("commands")),
            round(profile.rate("bytes_in")),
            round(profile.rate("bytes_out")),
            None if hits is None else round(hits, 1),
            profile.after.reading.clients,
            round(profile.new_connections),
            round(profile.rate("evicted")),
        ]
        connections = {client: len(addresses) for client, addresses in attribution.connections.items()}
        sampled = len(profile.sample.commands)
        has_hot_keys = bool(profile.hot_keys)
        usages = attribution.usages
        if has_hot_keys and not sampled:
            usages = _with_hot_families(usages, profile, attribution)
        evidence = sampled, profile.not_sampled, has_hot_keys, bool(profile.after.commands)
        return cls(host, row, profile.load, usages, connections, *evidence)


def _with_hot_families(usages: Sequence[Usage], profile: Profile, attribution: Attribution) -> list[Usage]:
    """Return the usages, with each one of an unknown family split among the families that HOTKEYS has timed.

    Without a MONITOR sample, nothing links a key to a command or a client. So all are split in the same proportions.
    """
    shares: dict[str, float] = defaultdict(float)
    for key, share in profile.hot_keys.items():
        shares[attribution.family_of(key)] += share
    shares[NOT_SEEN] = max(0.0, 1 - sum(shares.values()))
    parts = [usage for usage in usages if usage.source.family != NOT_SEEN]
    for source, calls, seconds in (usage for usage in usages if usage.source.family == NOT_SEEN):
        parts += [Usage(source._replace(family=name), calls * share, seconds * share) for name, share in shares.items()]
    return parts


class Board:
    """The latest look at each server, from which `top` draws its screen. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._looks: dict[str, Look] = {}
        self._silent: dict[str, str] = {}  # why each server that has gone does not answer
        self._undrawn: set[str] = set()
        self._drawn_at = time.monotonic()

    def add(self, look: Look) -> None:
        """Store a server's latest measurements in place of its last ones, and count the server as answering."""
        with self._lock:
            self._looks[look.host] = look
            self._silent.pop(look.host, None)
            self._undrawn.add(look.host)

    def lose(self, host: str, cause: str) -> None:
        """Drop a server's last measurements, and note why it does not answer."""
        with self._lock:
            self._looks.pop(host, None)
            self._silent[host] = cause
            self._undrawn.add(host)

    def is_due(self, period: float) -> bool:
        """Return whether to redraw the screen now. True restarts the timer, so only one thread draws each screen.

        `period` is the seconds between screens. One is due after half of that if every server has reported anew,
        and else after one and a half times that.
        """
        with self._lock:
            is_whole = self._undrawn >= self._looks.keys() | self._silent.keys()
            waited = time.monotonic() - self._drawn_at
            if waited < (period / 2 if is_whole else period * 1.5):
                return False
            self._undrawn, self._drawn_at = set(), time.monotonic()
            return True

    def tables(self) -> list[Table]:
        """Return the tables of servers, commands, families and clients, each with the busiest first."""
        looks = self._busiest_first()
        return [
            Table("servers", _SERVER_COLUMNS, [look.row for look in looks]),
            _ranking("commands", "command", looks, lambda source: source.label),
            _ranking("families", "family", looks, lambda source: source.family),
            _ranking("clients", "client", looks, lambda source: source.client),
        ]

    def sheet(self, seconds: float, rows: int) -> Sheet:
        """Return the screen of `top`: a sentence on the busiest server, the tables and the notes.

        `seconds` is how long the servers were watched, and `rows` is the most rows of each table.
        """
        looks = self._busiest_first()
        with self._lock:
            silent = [Sentence(f"{host} does not answer: {cause}", "critical") for host, cause in self._silent.items()]
        if not looks:
            return Sheet(silent or [Sentence("No server was watched to the end.")])
        tables = [_for_reading(table, rows, len(looks)) for table in self.tables()]
        return Sheet([_answer(looks[0], len(looks)), *silent, *tables, *_notes(looks, seconds, rows)])

    def _busiest_first(self) -> list[Look]:
        """Return each server's latest measurements, the highest load first."""
        with self._lock:
            return sorted(self._looks.values(), key=lambda look: (-look.load, look.host))


def _ranking(name: str, column: str, looks: Sequence[Look], part: Callable[[Source], str]) -> Table:
    """Return the table `name`, which ranks commands, families or clients by their time on all servers.

    `part` picks the command, family or client from a source. `column` is the heading for what it picks.
    A row has the share of the time, the calls a second, the time of a call, and the server on which it takes most.
    Only the top rows are kept. The table "clients" also has each one's connections and machines.
    """
    seconds: dict[str, Counter[str]] = defaultdict(Counter)  # by label, then by host
    calls: dict[str, float] = defaultdict(float)
    machines: dict[str, set[str]] = defaultdict(set)
    for look in looks:
        for usage in look.usages:
            label = part(usage.source)
            seconds[label][look.host] += usage.seconds  # type: ignore[assignment]
            calls[label] += usage.calls
            machines[label].add(usage.source.machine)
    whole = sum(by_host.total() for by_host in seconds.values()) or 1
    columns: dict[str, ColumnKind] = {"share": "percent", "calls_per_second": "count", "seconds_per_call": "seconds"}
    columns |= {"mostly_on": "text"}
    columns |= {"connections": "count", "from": "text"} if name == "clients" else {}
    rows: list[list[Value]] = []
    for label in sorted(seconds, key=lambda label: (-seconds[label].total(), label))[:_MOST_ROWS]:
        total = seconds[label].total()
        row: list[Value] = [round(100 * total / whole, 1), _rounded(calls[label])]
        row += [round(total / calls[label], 7) if calls[label] else None, seconds[label].most_common(1)[0][0]]
        if name == "clients":
            connections = sum(look.connections.get(label, 0) for look in looks)
            row += [connections or None, first_few(sorted(machines[label] - {"", label}), 1)]
        rows.append([*row, label])
    return Table(name, {**columns, column: "text"}, rows)


def _rounded(rate: float) -> float:
    """Return a rate as a whole number, or with one decimal below 10."""
    return round(rate) if rate >= 10 else round(rate, 1)


def _for_reading(table: Table, rows: int, servers: int) -> Table:
    """Return a table for the screen, cut to `rows` rows and with short headings.

    `servers` is how many servers were watched. If it is 1, the column that names the server is hidden.
    """
    columns = {
        _HEADINGS.get(name, name): "hidden" if name == "mostly_on" and servers == 1 else kind
        for name, kind in table.columns.items()
    }
    return Table(table.name, columns, table.rows[:rows])


def _answer(look: Look, servers: int) -> Sentence:
    """Return the headline: how busy the busiest of `servers` servers is, and what takes most of its time."""
    said = f"{look.host} is {look.load:.0%} busy" + (f", the most of {servers:,} servers" if servers > 1 else "")
    if look.load < _IDLE or not (first := heaviest(look.usages)):
        return Sentence(f"{said}.", "heading")
    share = first.seconds / sum(usage.seconds for usage in look.usages)
    return Sentence(f"{said}. {first.source.description} takes {share:.0%} of its commands' time.", "heading")


def _notes(looks: Sequence[Look], seconds: float, rows: int) -> Iterator[Sentence]:
    """Yield the footnotes of `top`: what is measured, what is estimated, and which servers were not sampled.

    `seconds` is how long the servers were watched. With more servers than `rows`, a note says that the list is cut.
    """
    if len(looks) > rows:
        yield Sentence(f"The {rows} busiest of {len(looks):,} servers are listed, and the shares are of all.", "note")
    sampled = sum(look.sampled for look in looks)
    sources = [f"a sample of {count(sampled, 'command')}"] if sampled else []
    sources += ["HOTKEYS"] if any(look.has_hot_keys for look in looks) else []
    yield Sentence(
        f"Measured over {format_duration(seconds)}: the servers' rows, and each command's time. Estimated: which "
        f"script, family and client has it, from {', '.join([*sources, 'the slowlog'])} and CLIENT LIST.",
        "note",
    )
    causes: dict[str, list[str]] = defaultdict(list)
    for look in looks:
        if cause := look.not_sampled if look.has_times else "INFO has no commandstats":
            causes[cause].append(look.host)
    for cause, hosts in list(causes.items())[:3]:
        yield Sentence(f"No sample of {first_few(hosts)}: {cause}. A client goes by its last command.", "info")
