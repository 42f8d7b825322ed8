"""The report files of a playbook's step that goes through its hosts in parts, as under `serial`."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from remedis.framework.events import CsvFile, HtmlFile, MetricsFile, TextFile

ReportFile = CsvFile | HtmlFile | MetricsFile | TextFile


class ReportFiles:
    """What each part of a step's hosts has put into each file, so that a later part does not overwrite it."""

    def __init__(self) -> None:
        self._parts: dict[Path, dict[frozenset[str], CsvFile | MetricsFile | None]] = {}

    def add(self, file: ReportFile, hosts: Collection[str]) -> ReportFile:
        """Keep the report on these hosts, and return the file to write.

        Rows and metrics are joined with those of the earlier parts. Pages and playbooks cannot be, so each later one
        gets a name such as report.part2.html. A retry on the same hosts replaces their part.
        """
        parts = self._parts.setdefault(file.path, {})
        if isinstance(file, CsvFile):
            parts[frozenset(hosts)] = replace(file, rows=list(file.rows))
            return replace(
                file, rows=[row for part in parts.values() if isinstance(part, CsvFile) for row in part.rows]
            )
        if isinstance(file, MetricsFile):
            parts[frozenset(hosts)] = file
            samples = [sample for part in parts.values() if isinstance(part, MetricsFile) for sample in part.samples]
            return replace(file, samples=samples)
        parts[frozenset(hosts)] = None
        number = list(parts).index(frozenset(hosts)) + 1
        return replace(file, path=file.path.with_stem(f"{file.path.stem}.part{number}")) if number > 1 else file
