"""What a run reports. `Report.to_dict()` is the document that --json prints."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from remedis.core.secrets import without_secrets

Status = Literal["ok", "changed", "skipped", "failed", "unreachable"]
Severity = Literal["info", "warning", "critical"]
StopReason = Literal["max-runtime", "SIGINT", "SIGTERM"]
Value = str | int | float | bool | None
ColumnKind = Literal[
    "text", "prose", "count", "bytes", "growth", "seconds", "percent", "bar", "command", "detail", "hidden"
]
RECAP_COLUMNS = ("ok", "changed", "unreachable", "failed", "skipped", "rescued", "ignored")
_STATUSES = ("skipped", "ok", "changed", "failed", "unreachable")


@dataclass(frozen=True, slots=True)
class Change:
    """One thing before and after. None means that it does not exist."""

    subject: str
    before: Value
    after: Value
    unit: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that the operator should know, and the command that deals with it."""

    code: str
    severity: Severity
    subject: str
    message: str
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of plain values. A column's kind tells the output how to show it."""

    name: str
    columns: dict[str, ColumnKind]
    rows: Sequence[Sequence[Value]]
    most_shown: int | None = None  # with more rows, a terminal shows those at both ends

    def records(self) -> list[dict[str, Value]]:
        """Return each row as a mapping from column to value."""
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


@dataclass(frozen=True, slots=True)
class Diff:
    """An edit to a file, in unified format, with secrets hidden."""

    path: str
    lines: Sequence[str]


@dataclass(slots=True)
class Result:
    """What one task did on one host."""

    task: str
    host: str
    status: Status = "ok"
    message: str = ""
    changes: list[Change] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    longest_batch_ms: float = 0.0
    changes_omitted: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    diffs: list[Diff] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    same_as: str | None = None  # for a skipped host: the one whose result covers it
    unfinished: bool = False
    ignored: bool = False
    rescued: bool = False  # a block's rescue has taken over
    step: int = 0  # in a playbook: the same number for all items of a loop
    reply: Any = None  # of a playbook's redis step

    @property
    def failed(self) -> bool:
        """Whether the task has failed on this host, or could not reach it."""
        return self.status in ("failed", "unreachable")

    def to_dict(self) -> dict[str, Any]:
        """Return all its fields as a dict for --json, with each table as a list of rows under the table's name."""
        return {**asdict(self), "tables": _by_name(self.tables)}


@dataclass(slots=True)
class Report:
    """What a whole run did. Its own tables span the hosts."""

    check: bool
    results: list[Result] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stopped: StopReason | None = None
    run: str | None = None  # its id in the history; a check has none
    has_work: bool = False  # of a check: whether the real run would have anything to do

    @property
    def recap(self) -> dict[str, dict[str, int]]:
        """For each host, the number of its steps in each column of the recap, such as "ok", "changed" and "failed".

        As in Ansible, a step with a loop counts once, and a changed step counts as "ok" too.
        """
        steps: dict[tuple[str, int], list[Result]] = {}
        for position, result in enumerate(self.results):
            steps.setdefault((result.host, result.step or -position), []).append(result)
        recap: dict[str, dict[str, int]] = {}
        for (host, _), results in steps.items():
            tally = recap.setdefault(host, dict.fromkeys(RECAP_COLUMNS, 0))
            for column in _counted_as(results):
                tally[column] += 1
        return recap

    @property
    def exit_code(self) -> int:
        """The first that applies: 130 or 143 for a signal, 1 failed, 4 unfinished, 3 critical finding, else 0."""
        if self.stopped in ("SIGINT", "SIGTERM"):
            return 130 if self.stopped == "SIGINT" else 143
        counted = [result for result in self.results if not (result.ignored or result.rescued)]
        if any(result.failed for result in counted):
            return 1
        if any(result.unfinished for result in self.results):
            return 4
        critical = any(finding.severity == "critical" for result in counted for finding in result.findings)
        return 3 if critical else 0

    def to_dict(self) -> dict[str, Any]:
        """Return the document that --json prints, with known secrets hidden."""
        document = {
            "run": self.run,
            "check": self.check,
            "results": [result.to_dict() for result in self.results],
            "tables": _by_name(self.tables),
            "warnings": self.warnings,
            "stopped": self.stopped,
            "recap": self.recap,
            "exit_code": self.exit_code,
        }
        return dict(without_secrets(document))


def worst_of(results: Sequence[Result]) -> Result:
    """Return the result with the worst status, or a skipped one if there is none.

    From best to worst, the order is skipped, ok, changed, failed, unreachable.
    """
    return max(results, key=lambda result: _STATUSES.index(result.status), default=Result("", "", "skipped"))


def _counted_as(results: Sequence[Result]) -> list[str]:
    """Return the recap columns, such as "ok" and "changed", that one step adds to, given its results on one host.

    The worst result decides. A changed step also counts as "ok", and so does an ignored failure.
    """
    worst = worst_of(results)
    changed = ["changed"] if any(result.status == "changed" for result in results) else []
    if worst.ignored:
        return ["ok", "ignored", *changed]
    if worst.rescued:
        return ["rescued"]
    return ["ok", "changed"] if worst.status == "changed" else [worst.status]


def _by_name(tables: list[Table]) -> dict[str, list[dict[str, Value]]]:
    """Return the rows as mappings, by table name. Tables of the same name are joined."""
    named: dict[str, list[dict[str, Value]]] = {}
    for table in tables:
        named.setdefault(table.name, []).extend(table.records())
    return named
