"""The `history` task."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, ClassVar

from pydantic import Field

from remedis.core.options import Metavar, Period, Text
from remedis.core.results import ColumnKind, Table, Value
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Scope
from remedis.framework.events import Event, Summary, Tally
from remedis.framework.operation import Impact, Operation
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

    def plan(self, context: PlanContext) -> Iterator[Event]:
        history = context.run.history
        if self.run:
            past = history.find(self.run)
            yield Summary(f"run {past.id} began at {_time(past.started)}: {past.outcome}")
            yield Table("runs", _RUN_COLUMNS, [_row(past)])
            yield Table("results", _RESULT_COLUMNS, [result[:4] for result in past.results])
            return
        runs = history.runs(time.time() - self.since if self.since else 0)
        rows = [
            _row(past) for past in islice((past for past in runs if past.went_wrong or not self.failed), _MOST_LISTED)
        ]
        yield Tally(runs=len(rows))
        yield Summary(f"{count(len(rows), 'run') if rows else 'no such run'} in {context.run.state.folder}")
        yield Table("runs", _RUN_COLUMNS, rows[::-1], None if self.since else _MOST_SHOWN)


def _row(past: PastRun) -> list[Value]:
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
    ]


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
