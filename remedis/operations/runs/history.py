"""The `history` task."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, ClassVar

from pydantic import Field

from remedis.core.options import Metavar, Period, Text
from remedis.core.results import ColumnKind, Result, Table, Value
from remedis.core.text import count, first_few
from remedis.framework import registry
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Event, Summary, Tally
from remedis.framework.operation import Impact, Operation
from remedis.framework.views import Layout, Sentence, Sheet
from remedis.state.history import PastRun

_RUN_COLUMNS: dict[str, ColumnKind] = {
    "run": "text",
    "started": "hidden",
    "outcome": "text",
    "who": "text",
    "hosts": "text",
    "seconds": "hidden",
    "exit_code": "hidden",
    "command": "command",
    "changed": "detail",
    "error": "detail",
    "archive": "detail",
    "only_read": "hidden",
}
_RESULT_COLUMNS: dict[str, ColumnKind] = {"task": "text", "host": "text", "status": "text", "message": "detail"}
_MOST_LISTED = 10_000
_MOST_SHOWN = 20


class History(Operation[None]):
    """List past runs: who ran what, how it ended, and what it changed. With RUN, show that run in full.

    It reads the state folder, and no server. Checks are not listed. A run's id starts with its time, in UTC.
    """

    scope: ClassVar[Scope] = Scope.LOCAL
    impact: ClassVar[Impact] = Impact.REPORTS
    positional: ClassVar[str | None] = "run"
    recorded: ClassVar[bool] = False
    example: ClassVar[str] = "remedis history --since 7d --failed"

    run: Annotated[Text, Metavar("RUN")] | None = Field(None, description="A run's id, or the end of it.")
    since: Period | None = Field(None, description="Only runs that began within this time.")
    failed: bool = Field(False, description="Only runs that failed, were refused or were killed.")
    all: bool = Field(False, description="Also show the runs that only read. --json always has them.")

    def output_layout(self, check: bool) -> Layout:
        """Return how the terminal shows the result: as a report for one run, and as an overview for the list."""
        return Layout.REPORT if self.run else Layout.OVERVIEW

    def plan(self, context: PlanContext) -> Iterator[Event]:
        """Yield the table of past runs, or the results of the one run that is asked for.

        The list is filtered by --since and --failed, has the oldest run first, and comes with a count and a summary.
        """
        history = context.run.history
        if self.run:
            past = history.find(self.run)
            yield Summary(f"run {past.id} began at {_time(past.started)}: {past.outcome}")
            yield Table("runs", _RUN_COLUMNS, [_row(past)])
            yield Table("results", _RESULT_COLUMNS, [result[:4] for result in past.results])
            return
        runs = history.runs(time.time() - self.since if self.since else 0)
        rows: list[list[Value]] = []
        for past in runs:
            if self.failed and not past.went_wrong:
                continue
            # Scheduled reports must not push the changes out of the list.
            if len(rows) < _MOST_LISTED or not _only_read(past):
                rows.append(_row(past))
        yield Tally(runs=len(rows))
        yield Summary(f"{count(len(rows), 'run') if rows else 'no such run'} in {context.run.state.folder}")
        yield Table("runs", _RUN_COLUMNS, rows[::-1])

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Sheet]:
        """Yield the list of runs for the terminal. Without --all it leaves out those that only read.

        Without --all or --since it has only the newest 20. A sentence above it says how many are left out.
        """
        if self.run or not results[0].tables:
            return
        (table,) = results[0].tables
        wanted = [row for row in table.rows if self.all or not row[-1]]
        shown = wanted if self.all or self.since else wanted[-_MOST_SHOWN:]
        said = [f"{results[0].message[:1].upper()}{results[0].message[1:]}."]
        if reports := len(table.rows) - len(wanted):
            said.append(f"{reports:,} only read; --all shows them.")
        if older := len(wanted) - len(shown):
            said.append(f"{older:,} are older than these; --since shows them.")
        yield Sheet([Sentence(" ".join(said)), Table(table.name, table.columns, shown)])


def _only_read(past: PastRun) -> bool:
    """Return whether a run wrote nothing, and either ran to its end or was only a diagnosis."""
    tasks = {result.task for result in past.results} or {past.command.split()[1]}
    is_report = tasks <= set(registry.SUBJECTS["diagnose"]) and "--kill" not in past.command.split()
    return not past.undo_records and (past.outcome in ("ok", "critical") or is_report)


def _row(past: PastRun) -> list[Value]:
    """Return one run's row of the history's table, in the order of `_RUN_COLUMNS`.

    It has the id, the times and the outcome, who ran what on which hosts, the first changes and errors, the archives,
    and last whether the run only read.
    """
    hosts = dict.fromkeys([*(result.host for result in past.results), *(record.host for record in past.undo_records)])
    changed = [f"{result.host}: {result.message}" for result in past.results if result.status == "changed"]
    reported = {(result.task, result.host) for result in past.results}
    cut_off = dict.fromkeys(record.host for record in past.undo_records if (record.task, record.host) not in reported)
    changed += [f"{host}: it had begun; the audit log has what it did" for host in cut_off]
    errors = [f"{r.host}: {r.message}" for r in past.results if r.status in ("failed", "unreachable")]
    return [
        past.id,
        _time(past.started),
        past.outcome,
        past.who,
        first_few(list(hosts)),
        round(past.ended - past.started, 3) if past.ended else None,
        past.exit_code,
        past.command,
        first_few(changed),
        past.error or first_few(errors),
        ", ".join(past.archives),
        _only_read(past),
    ]


def _time(seconds: float) -> str:
    """Return a time as ISO 8601 in UTC, to the second."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
