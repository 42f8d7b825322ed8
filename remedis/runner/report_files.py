"""The report files of a playbook's step that goes through its hosts in parts, as under `serial`."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from remedis.core.results import Value
from remedis.framework.events import CsvFile, HtmlFile, MetricsFile, TextFile

ReportFile = CsvFile | HtmlFile | MetricsFile | TextFile
_Rows = dict[Hashable, list[Sequence[Value]]]  # by what they are about


class ReportFiles:
    """What each part of a step's hosts has put into each file, so that a later part does not overwrite it."""

    def __init__(self) -> None:
        """Start with no file known."""
        self._parts: dict[Path, dict[frozenset[str], _Rows | MetricsFile | None]] = {}

    def add(
        self, file: ReportFile, hosts: Collection[str], options: str, primaries: Mapping[str, set[str]]
    ) -> ReportFile:
        """Remember the report `file` of these hosts, and return the file to write, joined with earlier hosts' reports.

        Only CSV and metrics can be joined. Other files get a name such as report.part2.html. A retry replaces its part.
        A key is listed once per `options` and keyspace. `primaries` identifies each host's keyspace by its primaries.
        """
        parts = self._parts.setdefault(file.path, {})
        if isinstance(file, CsvFile):
            parts[frozenset(hosts)] = _by_key(file, options, primaries)
            joined: _Rows = {}
            for part in parts.values():
                joined |= part if isinstance(part, dict) else {}
            return replace(file, rows=[row for rows in joined.values() for row in rows])
        if isinstance(file, MetricsFile):
            parts[frozenset(hosts)] = file
            samples = [sample for part in parts.values() if isinstance(part, MetricsFile) for sample in part.samples]
            return replace(file, samples=samples)
        parts[frozenset(hosts)] = None
        number = list(parts).index(frozenset(hosts)) + 1
        return replace(file, path=file.path.with_stem(f"{file.path.stem}.part{number}")) if number > 1 else file


def _by_key(file: CsvFile, options: str, primaries: Mapping[str, set[str]]) -> _Rows:
    """Return a CSV file's rows, grouped by the Redis key that they are about, so that a later part can replace them.

    A group is one digest of `options`, keyspace, database and key. Without a key column, only equal rows are grouped.
    `primaries` has, by host, the names of its keyspace's primaries, which stand for that keyspace.
    """
    grouped: _Rows = {}
    for row in file.rows:
        cells = dict(zip(file.header, row, strict=False))
        host = str(cells.get("host"))
        keyspace = frozenset(primaries.get(host, [host]))
        subject = (cells.get("db", cells.get("database")), cells["key"]) if "key" in cells else repr(row)
        grouped.setdefault((options, keyspace, subject), []).append(row)
    return grouped
