"""Running tasks from Python."""

from pathlib import Path
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.results import Report
from remedis.framework.operation import Operation
from remedis.framework.written import FILTERS
from remedis.output.delivery import ReportSender
from remedis.runnable import Playbook, Runnable, runnable_for
from remedis.runner.request import Request
from remedis.runner.settings import Settings


def run(operation: Operation[Any], **shared: Any) -> Report:
    """Run one task and return its report, whose `to_dict()` is what --json prints.

    The keywords are the shared flags: `inventory`, `url`, `limit`, `check`, `yes`, `budget` and so on.
    Bad input raises UsageError, and nothing is changed. A host that fails is a result, not an exception.
    """
    if operation.needs_confirmation:
        for name in operation.model_fields_set.intersection(FILTERS):
            if getattr(operation, name) == ():
                raise UsageError(f"{name} is an empty list, which filters nothing; leave it out if that is meant")
    return _run_unasked(runnable_for(operation), Settings(**shared))


def play(file: str | Path, **given: Any) -> Report:
    """Run a playbook, and return its report. The keywords are the flags of `play`, and the shared ones of `run`."""
    from remedis.playbook.options import PlayOptions

    own = {name: given.pop(name) for name in PlayOptions.model_fields.keys() & given.keys()}
    return _run_unasked(Playbook(PlayOptions.of({"file": file, **own})), Settings(**given))


def _run_unasked(work: Runnable, settings: Settings) -> Report:
    """Run a task or a playbook without a prompt, and return its report.

    Raise UsageError if it needs confirmation, and has neither `yes` nor `check`, or if `url` is an empty list.
    """
    if "url" in settings.model_fields_set and not (settings.url or settings.inventory):
        raise UsageError("url is an empty list; to work on the default inventory, leave it out")
    if not (settings.yes or settings.check) and work.needs_confirmation(settings):
        raise UsageError(f"{work.name} changes data: pass yes=True, or check=True to see its plan")
    return work.perform(Request(settings, ReportSender()))
