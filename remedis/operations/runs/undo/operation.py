"""Which tasks take a run back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from remedis.archive.reader import open_for_reading
from remedis.core.errors import Failure, UsageError
from remedis.core.options import Metavar, Text
from remedis.core.results import Result
from remedis.core.text import command_line
from remedis.framework import registry
from remedis.framework.composite import Composite, Origin, Subtask
from remedis.framework.context import Run
from remedis.framework.operation import Operation
from remedis.inventory.host import LOCALHOST
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.operations.runs.undo.ttls import UndoTtls
from remedis.state.history import PastRun, UndoBy, UndoRecord


class Undo(Composite):
    """Take back one run: its part of an archive, the TTLs that it gave, or its settings.

    What has changed since stays as it is. `remedis history` lists the runs.
    """

    positional: ClassVar[str | None] = "run"
    example: ClassVar[str] = "remedis undo 20260301-033000-9f3a1c --check"

    run: Annotated[Text, Metavar("RUN")] = Field(description="The run's id, or the end of it.")

    def fleet(self, run: Run) -> Mapping[str, Any]:
        return run.history.find(self.run).fleet

    def subtasks(self, run: Run) -> Iterator[Subtask | Result]:
        past = run.history.find(self.run)
        if past.outcome == "running":
            raise UsageError(f"run {past.id} is still at work; stop it first")
        if not past.undo_records:
            yield Result(self.task(), LOCALHOST, "ok", f"nothing to undo: run {past.id} changed nothing")
        records: dict[UndoBy, list[UndoRecord]] = defaultdict(list)
        for record in reversed(past.undo_records):
            records[record.undo_by].append(record)
        for undo_by, alike in records.items():
            if obstacle := _obstacle(undo_by, past):
                for task, host in dict.fromkeys((record.task, record.host) for record in alike):
                    if not _changed_nothing(past, task, host):
                        yield Result(self.task(), host, "failed", f"this {task} cannot be undone: {obstacle}")
                continue
            origins = [Origin(each.host, each.selected, KeyspaceIdentity.from_json(each.identity)) for each in alike]
            operation = _operation(undo_by, past, origins)
            yield Subtask(operation, f"undo {past.id}: {undo_by.detail or undo_by.kind}", origins=origins)


def _obstacle(undo_by: UndoBy, past: PastRun) -> str | None:
    if undo_by.kind == "nothing":
        return undo_by.detail
    if undo_by.kind != "archive":
        return None
    if not (path := Path(undo_by.detail)).exists():
        return f"its archive {path} is gone. If it was moved: {command_line('restore', archive='FILE', run=past.id)}"
    try:
        with open_for_reading(path) as reader:
            has_run = reader.has_run(past.id)
    except Failure as failure:
        return str(failure)
    return None if has_run else f"{path} holds nothing of it"


def _changed_nothing(past: PastRun, task: str, host: str) -> bool:
    """A step may begin, and then find nothing to do."""
    statuses = {result.status for result in past.results if (result.task, result.host) == (task, host)}
    return statuses == {"ok"} and past.outcome != "killed"


def _operation(undo_by: UndoBy, past: PastRun, origins: Sequence[Origin]) -> Operation[Any]:
    options: dict[str, Any]
    if undo_by.kind == "ttls":
        return UndoTtls(run=past.id)
    if undo_by.kind == "archive":
        task, options = "restore", {"archive": undo_by.detail, "unfinished": True}
    else:
        task, options = "harden", {"undo": True, "discover": not all(origin.selected for origin in origins)}
    return registry.load(task).of({"run": past.id, **options})
