"""Slow commands summed up by command and key family."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from remedis.core.results import ColumnKind, Result, Table, Value
from remedis.core.text import count, first_few, show
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext
from remedis.framework.views import Sentence, Sheet
from remedis.toolkit.activity.slowlog import SlowlogEntry
from remedis.toolkit.advice.merging import findings_once
from remedis.toolkit.keys.families import MAX_FAMILIES, OTHERS

_MOST_NAMES = 1000
_COLUMNS: dict[str, ColumnKind] = {
    "command": "text",
    "count": "count",
    "worst": "seconds",
    "total": "seconds",
    "hosts": "text",
    "clients": "text",
    "family": "text",
    "remedy": "command",
}


@dataclass
class _Group:
    """The entries of one command on one family of keys."""

    count: int = 0
    total: float = 0.0
    worst: float = -1.0
    remedy: str = ""  # for the worst entry
    hosts: Counter[str] = field(default_factory=Counter)
    clients: Counter[str] = field(default_factory=Counter)


class Digest:
    """The slow commands of all hosts, in groups."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, bytes | None], _Group] = {}
        self._lock = threading.Lock()

    def add(self, context: PlanContext, entries: Sequence[SlowlogEntry]) -> None:
        """Count the entries in their groups, by command and family. Those of remedis itself share one group.

        Each group keeps its total and its worst time, the remedy for its worst entry, and its hosts and clients.
        """
        with self._lock:
            for entry in entries:
                name = ("(batches)", None) if entry.is_remedis else (entry.command, entry.family)
                if name not in self._groups and len(self._groups) >= MAX_FAMILIES:
                    name = entry.command, OTHERS
                group = self._groups.setdefault(name, _Group())
                group.count, group.total = group.count + 1, group.total + entry.seconds
                if entry.seconds > group.worst:
                    group.worst, group.remedy = entry.seconds, "" if entry.is_remedis else entry.advice(context).remedy
                group.hosts[context.host.name] += 1
                if len(group.clients) < _MOST_NAMES:
                    group.clients[entry.client_label] += 1

    def table(self, limit: int) -> Table:
        """Return the table of the `limit` groups with the most total time. A group is one command on one family."""
        rows: list[list[Value]] = [
            [
                command,
                g.count,
                g.worst,
                g.total,
                _leading(g.hosts),
                _leading(g.clients),
                (family and show(family)) or None,
                g.remedy,
            ]
            for (command, family), g in sorted(self._groups.items(), key=lambda item: -item[1].total)[:limit]
        ]
        return Table("digest", _COLUMNS, rows)

    def sheet(self, limit: int, results: Sequence[Result], since: float | None, *, shipping: bool) -> Sheet:
        """Return the report for the terminal: the totals, the top `limit` groups, and each kind of finding once.

        `since` is the value of --since. With `shipping`, the totals say how many entries went to --ndjson.
        """
        read = [result for result in results if "entries" in result.counts]
        totals = sum((Counter(result.counts) for result in read), Counter[str]())
        said = f"{count(totals['entries'], 'slow command')} on {count(len(read), 'server')}"
        said += f" in the last {format_duration(since)}" if since else ""
        said += f", {totals['new']:,} new" + (f", {totals['shipped']:,} shipped" if shipping else "")
        parts: list[Sentence | Table] = [Sentence(f"{said}.", "heading")] if read else []
        parts.append(self.table(limit))
        if alarms := {f.code[5:].upper() for result in results for f in result.findings if f.severity == "critical"}:
            hosts = [result.host for result in results if any(f.severity == "critical" for f in result.findings)]
            parts.append(
                Sentence(f"critical: a slow {', '.join(sorted(alarms))} is new on {first_few(hosts)}.", "critical")
            )
        return Sheet([*parts, *findings_once(results, lambda finding: finding.severity != "critical")])


def _leading(names: Counter[str]) -> str:
    """Return the two commonest names, and how many others there are."""
    leading = ",".join(name for name, _ in names.most_common(2))
    return f"{leading},+{len(names) - 2}" if len(names) > 2 else leading
