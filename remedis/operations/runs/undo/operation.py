"""Which tasks take a run back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from remedis.archive.reader import RunPart, Section, open_for_reading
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
from remedis.toolkit.keys.transfer.destination import TARGET_OF_COPY


class Undo(Composite):
    """Take back one run: its part of an archive, the TTLs that it gave, or its settings.

    What has changed since stays as it is, and the exit code is then 1. `remedis history` lists the runs.
    """

    positional: ClassVar[str | None] = "run"
    example: ClassVar[str] = "remedis undo 20260301-033000-9f3a1c --check"

    run: Annotated[Text, Metavar("RUN")] = Field(description="The run's id, or the end of it.")
    allow_stall: bool = Field(False, description="Also restore strings and elements that are too big to go gently.")

    def fleet(self, run: Run) -> Mapping[str, Any]:
        """Return the options that select the past run's hosts, changed to include the targets of a copy.

        For a copy, that adds the targets' URLs, or drops --limit.
        """
        past = run.history.find(self.run)
        targets = [record.selected[0] for record in past.undo_records if record.task == TARGET_OF_COPY]
        if not targets:
            return past.fleet
        # A copy has changed its target, which that run did not select.
        urls = [target for target in targets if "://" in target]
        if urls and ("url" in past.fleet or len(urls) == len(targets) == len(_changed(past))):
            return {"url": urls + (past.fleet.get("url", []) if len(_changed(past)) > len(urls) else [])}
        return {name: value for name, value in past.fleet.items() if name != "limit"}

    def subtasks(self, run: Run) -> Iterator[Subtask | Result]:
        """Yield the tasks that undo the run, and a failed result for each change that cannot be undone.

        Archives are restored first, the newest first, and then TTLs and settings are put back. A run that changed
        nothing gives one ok result. Raise UsageError if that run is still in progress.
        """
        past = run.history.find(self.run)
        if past.outcome == "running":
            raise UsageError(f"run {past.id} is still at work; stop it first")
        if not past.undo_records:
            yield Result(self.task(), LOCALHOST, "ok", f"nothing to undo: run {past.id} changed nothing")
        records: dict[UndoBy, list[UndoRecord]] = defaultdict(list)
        for record in reversed(_changed(past)):
            records[record.undo_by].append(record)
        sections: dict[UndoBy, list[Section]] = {}
        possible = []
        for undo_by, alike in records.items():
            try:
                if undo_by.kind == "nothing":
                    raise Failure(undo_by.detail)
                if undo_by.kind == "archive":
                    sections[undo_by] = _sections(Path(undo_by.detail), past)
                possible.append(undo_by)
            except Failure as obstacle:
                yield from self._refusals(past, alike, str(obstacle))
        # Data comes first, since a key must be back before its TTL can go.
        others = [(undo_by, RunPart(past.id)) for undo_by in possible if undo_by not in sections]
        for undo_by, part in _last_first(sections, past.id) + others:
            origins = [
                Origin(each.host, each.selected, KeyspaceIdentity.from_json(each.identity)) for each in records[undo_by]
            ]
            operation = _operation(undo_by, str(part), origins, allow_stall=self.allow_stall)
            title = f"undo {past.id}: {undo_by.detail or undo_by.kind}"
            # Once it is undone, what the application removes must not come back with a second undo.
            yield Subtask(operation, title, origins=origins, once=f"undo {part} {undo_by.detail or undo_by.kind}")

    def _refusals(self, past: PastRun, records: Sequence[UndoRecord], obstacle: str) -> Iterator[Result]:
        """Yield a failed result for each task and host in `records` that has changed something.

        `obstacle` is the reason why those changes cannot be undone.
        """
        for task, host in dict.fromkeys((record.task, record.host) for record in records):
            if not _changed_nothing(past, task, host):
                yield Result(self.task(), host, "failed", f"this {task} cannot be undone: {obstacle}")


def _changed(past: PastRun) -> list[UndoRecord]:
    """Return the undo records for what a run has changed.

    A copy's archive records for its sources are left out: a copy changes its target, which has its own records.
    """
    return [record for record in past.undo_records if (record.task, record.undo_by.kind) != ("copy", "archive")]


def _sections(path: Path, past: PastRun) -> list[Section]:
    """Return the past run's sections of the archive at `path`. Raise Failure if the file is gone or has none."""
    if not path.exists():
        cure = command_line("restore", archive="FILE", run=past.id)
        raise Failure(f"its archive {path} is gone. If it was moved: {cure}")
    with open_for_reading(path) as reader:
        if not (sections := reader.sections_of(past.id)):
            raise Failure(f"{path} holds nothing of it")
    return sections


def _last_first(sections: Mapping[UndoBy, list[Section]], run_id: str) -> list[tuple[UndoBy, RunPart]]:
    """Return (archive, part of the run) pairs in the order to restore them, the newest first.

    `sections` has the run's sections in each archive.
    An archive is listed more than once if a playbook went back to it after writing to another.
    """
    if len(sections) == 1:
        return [(archive, RunPart(run_id)) for archive in sections]
    timeline = sorted((each.started, each.number, archive) for archive, its in sections.items() for each in its)
    parts = []
    for archive, in_a_row in groupby(timeline, itemgetter(2)):
        numbers = [number for _, number, _ in in_a_row]
        parts.append((archive, RunPart(run_id, range(numbers[0], numbers[-1] + 1))))
    return parts[::-1]


def _changed_nothing(past: PastRun, task: str, host: str) -> bool:
    """Return whether a task's steps on this host all ended without a change.

    A step may begin, and then find nothing to do.
    """
    statuses = {result.status for result in past.results if (result.task, result.host) == (task, host)}
    return statuses == {"ok"} and past.outcome != "killed"


def _operation(undo_by: UndoBy, run: str, origins: Sequence[Origin], *, allow_stall: bool) -> Operation[Any]:
    """Return the operation that takes back one kind of change: `UndoTtls`, `restore` or `harden --undo`.

    `run` names the run, or a part of it. `origins` are the hosts that it changed. `allow_stall` goes to `restore`.
    """
    options: dict[str, Any]
    if undo_by.kind == "ttls":
        return UndoTtls(run=run)
    if undo_by.kind == "archive":
        task = "restore"
        options = {"archive": undo_by.detail, "unfinished": True, "allow_stall": allow_stall}
    else:
        task = "harden"
        options = {"undo": True, "discover": not all(origin.selected for origin in origins)}
    return registry.load(task).of({"run": run, **options})
