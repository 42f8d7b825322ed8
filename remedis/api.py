"""Running tasks from Python."""

from contextlib import closing
from pathlib import Path
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.results import Report
from remedis.framework.operation import Operation
from remedis.output.delivery import ReportSender
from remedis.runner.control import Control
from remedis.runner.engine import Engine
from remedis.runner.observer import Observer
from remedis.runner.settings import Settings


def run(operation: Operation[Any], **shared: Any) -> Report:
    """Run one task and return its report, whose `to_dict()` is what --json prints.

    The keywords are the shared flags: `inventory`, `url`, `limit`, `check`, `yes`, `budget` and so on.
    Bad input raises UsageError, and nothing is changed. A host that fails is a result, not an exception.
    """
    settings = Settings(**shared)
    if operation.needs_confirmation and not (settings.yes or settings.check):
        raise UsageError(f"{operation.task()} changes data: pass yes=True, or check=True to see its plan")
    return execute(operation, settings, ReportSender(), Control())


def play(file: str | Path, **given: Any) -> Report:
    """Run a playbook. The keywords are `var`, `tags`, `skip_tags` and `only`, and the shared flags as for `run`."""
    from remedis.playbook.options import PlayOptions
    from remedis.playbook.player import Player

    own = {name: given.pop(name) for name in PlayOptions.model_fields.keys() & given.keys()}
    settings = Settings(**given)
    player = Player(PlayOptions.of({"file": file, **own}), settings)
    if player.validate() and not (settings.yes or settings.check):
        raise UsageError("this playbook changes data: pass yes=True, or check=True to see its plan")
    return player.play(settings, ReportSender(), Control())


def execute(operation: Operation[Any], settings: Settings, observer: Observer, control: Control) -> Report:
    with closing(Engine(settings, observer, control)) as engine:
        engine.run(engine.assign(operation))
        return engine.report
