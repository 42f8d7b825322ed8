"""The events of all hosts as one table, one sheet and one page."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from remedis.core.results import Table, Value
from remedis.core.text import count, first_few
from remedis.core.units import format_duration
from remedis.framework.events import HtmlFile
from remedis.framework.views import Sentence, Sheet
from remedis.operations.diagnose.timeline.sources import ServerPast
from remedis.state.counters import Reading
from remedis.toolkit.activity.counters import baseline
from remedis.toolkit.activity.past import PastEvent

_MOST_SHOWN = 60  # events in the terminal
_MOST_ON_PAGE = 2000  # events
_MOST_SERIES = 8  # hosts in a chart
_MOST_BLIND_SPOTS = 6
_REPEATS = 3  # from this many on, the same event on one host is one row
_BURST = 10  # times the rate of the span before or after
_ROUTINE = ("fork", "sync", "evictions", "errors", "stall")  # in the order in which they give way in a long list

Point = tuple[float, float | None]


class Row(NamedTuple):
    """An event, and where it was."""

    event: PastEvent
    host: str


@dataclass
class FleetPast:
    """What is known of a stretch of time."""

    start: float
    end: float
    pasts: Mapping[str, ServerPast]
    runs: Sequence[Row]

    @cached_property
    def rows(self) -> list[Row]:
        """The events in time order. A stall or a run is placed by its start, and any other event by its end.

        They are those of all servers, with each series merged into one, and the runs of remedis.
        """
        rows = [Row(event, host) for host, past in self.pasts.items() for event in _joined(past.events)]
        return sorted([*rows, *self.runs], key=lambda row: (_place(row.event), row.event.kind != "restart", row.host))

    def table(self) -> Table:
        """Return the table of all events, for --json."""
        rows: list[list[Value]] = [
            [_iso(event.start), _iso(event.end) if _is_span(event) else None, host, event.kind, event.what]
            for event, host in self.rows
        ]
        return Table("events", dict.fromkeys(["when", "until", "host", "kind", "what"], "text"), rows)

    def blind_spots(self) -> Table:
        """Return the table of what could not be seen on each host."""
        rows = [[host, spot] for host, past in self.pasts.items() for spot in past.blind_spots]
        return Table("blind_spots", {"host": "text", "what": "text"}, rows)

    def sheet(self) -> Sheet:
        """Return the timeline for the terminal: a headline, a shortened list of events, and the blind spots."""
        shown, left_out = _abridged(self.rows, _MOST_SHOWN)
        table = Table(
            "events",
            {"when": "text", "host": "text", "kind": "text", "what": "prose"},
            [[self._when(event), host, event.kind, event.what] for event, host in shown],
        )
        notes = [Sentence(f"Left out, and in --json: {left_out}.", "info")] if left_out else []
        if any(_is_span(event) for event, _ in shown):
            notes.append(Sentence("A..B means at some time, or several times, between the two.", "note"))
        spots = self._blind_spots_by_cause()
        notes += [Sentence(spot, "note") for spot in spots[:_MOST_BLIND_SPOTS]]
        if more := len(spots[_MOST_BLIND_SPOTS:]):
            notes.append(Sentence(f"--json has {more:,} more blind spots.", "note"))
        return Sheet([Sentence(self._headline(), "heading"), table, *notes])

    def page(self, path: Path) -> HtmlFile:
        """Return the HTML page with the events, and charts of latency, memory, commands and evictions.

        The charts show the hosts with the most events. The page is not written yet.
        """
        shown, left_out = _abridged(self.rows, _MOST_ON_PAGE)
        # Lines for a hundred servers would hide each other, so those with the most events get one.
        hosts = sorted(self.pasts, key=lambda host: -len(self.pasts[host].events))[:_MOST_SERIES]
        pasts = [self.pasts[host] for host in hosts]
        start = max(self.start, self._first_known(shown) - 0.02 * (self.end - self._first_known(shown)) - 1)
        span = self.end - start
        charts = [
            ("Latency", "each slow command and spike", "seconds", [_spikes(past) for past in pasts]),
            ("Memory", "in use", "bytes", [[(each.at, each.memory) for each in past.readings] for past in pasts]),
            (
                "Commands",
                "a second",
                "count",
                [_rates(past.readings, self.start, lambda r: r.commands) for past in pasts],
            ),
            (
                "Evictions",
                "a second",
                "count",
                [_rates(past.readings, self.start, lambda r: r.evicted) for past in pasts],
            ),
        ]
        events = [
            {
                "when": self._when(event),
                "host": host,
                "kind": event.kind,
                "what": event.what,
                "left": 100 * max(0, event.start - start) / span,
                "width": 100 * (event.end - max(start, event.start)) / span,
            }
            for event, host in shown
        ]
        values = {
            "headline": self._headline(),
            "start": start,
            "end": self.end,
            "ticks": [self._clock(start + span * part / 4) for part in range(5)],
            "hosts": hosts,
            "unplotted": len(self.pasts) - len(hosts),
            "charts": charts,
            "events": events,
            "left_out": left_out,
            "blind_spots": self._blind_spots_by_cause(),
        }
        return HtmlFile(path, "timeline.html.j2", values)

    def _first_known(self, rows: Sequence[Row]) -> float:
        """Return the earliest time of which a reading or an event is known."""
        readings = (past.readings[0].at for past in self.pasts.values() if past.readings)
        return min([*readings, *(row.event.start for row in rows)], default=self.start)

    def _headline(self) -> str:
        """Return a sentence that counts the events by kind, and names the period."""
        kinds = Counter(row.event.kind for row in self.rows)
        listed = ", ".join(f"{number:,} {kind}" for kind, number in kinds.most_common())
        said = f"{count(kinds.total(), 'event')} ({listed})" if kinds else "No event is known"
        now = datetime.fromtimestamp(self.end).astimezone()
        return f"{said} in the {format_duration(self.end - self.start)} before {now:%Y-%m-%d %H:%M:%S %Z}."

    def _blind_spots_by_cause(self) -> list[str]:
        """Return one sentence for each blind spot, with the hosts that have it."""
        hosts: dict[str, list[str]] = defaultdict(list)
        for host, past in self.pasts.items():
            for spot in past.blind_spots:
                hosts[spot].append(host)
        everywhere = len(self.pasts) > 1
        return [
            f"Blind on {'all' if everywhere and len(names) == len(self.pasts) else first_few(names)}: {spot}."
            for spot, names in hosts.items()
        ]

    def _when(self, event: PastEvent) -> str:
        """Return an event's time, or its start and its end."""
        return f"{self._clock(event.start)}..{self._clock(event.end)}" if _is_span(event) else self._clock(event.start)

    def _clock(self, at: float) -> str:
        """Return a Unix time as local time: HH:MM:SS on the timeline's last day, and else MM-DD HH:MM."""
        moment = datetime.fromtimestamp(at)
        is_today = moment.date() == datetime.fromtimestamp(self.end).date()
        return f"{moment:%H:%M:%S}" if is_today else f"{moment:%m-%d %H:%M}"


def _is_span(event: PastEvent) -> bool:
    """Return whether an event ends in a later second than it began."""
    return int(event.end) > int(event.start)


def _place(event: PastEvent) -> float:
    """Return the time at which an event is listed: the start of a stall or a run, and the end of any other."""
    return event.start if event.kind in ("stall", "run") else event.end


def _iso(at: float) -> str:
    """Return a time as ISO 8601 in UTC, to the second."""
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")


def _joined(events: Sequence[PastEvent]) -> Iterator[PastEvent]:
    """Yield the events, with each series merged into one event and all others as they are.

    A series is evictions or forks in spans that touch, or the same fork, sync or error three times or more.
    """
    series: dict[tuple[str, str], list[list[PastEvent]]] = {}
    for event in sorted(events):
        is_counted = event.kind in ("evictions", "fork") and event.amount > 0
        runs = series.setdefault((event.kind, "" if is_counted else event.what), [])
        goes_on = bool(runs) and (
            _continues(runs[-1][-1], event) if is_counted else event.kind in ("fork", "sync", "errors")
        )
        if not goes_on:
            runs.append([])
        runs[-1].append(event)
    for (kind, what), runs in series.items():
        for run in runs:
            if len(run) < (_REPEATS if what else 2):
                yield from run
                continue
            total = round(sum(event.amount for event in run))
            counted = f"evicted {count(total, 'key')}" if kind == "evictions" else f"forked {count(total, 'time')}"
            yield run[0]._replace(
                end=run[-1].end, what=f"{what}, {len(run):,} times" if what else counted, amount=total
            )


def _continues(earlier: PastEvent, later: PastEvent) -> bool:
    """Return whether two events touch in time and have about the same rate, so that they can share a row.

    A burst keeps a row of its own, which shows when it was.
    """
    slower, faster = sorted(event.amount / max(1, event.end - event.start) for event in (earlier, later))
    return later.start <= earlier.end and faster <= slower * _BURST


def _abridged(rows: list[Row], most: int) -> tuple[list[Row], str]:
    """Return at most `most` rows, and text that counts the dropped ones by kind.

    Routine kinds such as forks and syncs are dropped first, and the oldest first within a kind.
    """
    by_weight = sorted(
        range(len(rows)),
        key=lambda at: _ROUTINE.index(kind) if (kind := rows[at].event.kind) in _ROUTINE else len(_ROUTINE),
    )
    gone = set(by_weight[: max(0, len(rows) - most)])
    kinds = Counter(rows[at].event.kind for at in gone)
    return [row for at, row in enumerate(rows) if at not in gone], ", ".join(
        f"{n:,} {kind}" for kind, n in kinds.items()
    )


def _spikes(past: ServerPast) -> list[Point]:
    """Return the chart points (time, seconds) that draw each stall as a vertical line. A None ends each line."""
    return [point for at, seconds in past.stalls for point in ((at, 0), (at, seconds), (at, None))]


def _rates(readings: Sequence[Reading], since: float, counter: Callable[[Reading], int]) -> list[Point]:
    """Return chart points (time, rate a second) for the value that `counter` takes from each reading.

    The line is level between two readings. A rate of None breaks it, at a restart or a reset of the counters.
    It begins at the server's start only if that is after the Unix time `since`.
    """
    points: list[Point] = []
    for earlier, later in zip([None, *readings], readings, strict=False):
        before = baseline(earlier, later)
        if before is not earlier:
            points.append((before.at, None))
        if earlier is None and before.at < since:
            continue
        rate = round((counter(later) - counter(before)) / max(1.0, later.at - before.at), 1)
        points += [(before.at, rate), (later.at, rate)]
    return points
