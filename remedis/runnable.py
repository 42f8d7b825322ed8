"""What one command runs, with its entry in the history and its saved plan."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remedis.core.errors import UsageError
from remedis.core.options import Options
from remedis.core.results import Report, Result
from remedis.core.text import HIDDEN, command_line
from remedis.framework.operation import Operation
from remedis.operations.runs.apply import Apply
from remedis.output.lines import result_lines
from remedis.runner.engine import Engine
from remedis.runner.request import Request
from remedis.runner.settings import Settings
from remedis.state.plan import Plan
from remedis.state.plan_file import PlanSource, check_plan_destination, load_plan, save_plan

if TYPE_CHECKING:
    from remedis.playbook.options import PlayOptions

_LONGEST_COMMAND = 4000  # characters, in the history


class Runnable(ABC):
    """What one command runs: a task, a playbook, or a playbook's saved plan."""

    def __init__(self, name: str, options: Options, positional: str | None) -> None:
        """Keep the command's name and options. `positional` names the option that is given without a flag."""
        self.name = name
        self._options = options
        self._positional = positional

    @abstractmethod
    def needs_confirmation(self, settings: Settings) -> bool:
        """Return whether it removes something, and so needs --yes or an answer at the prompt."""

    @abstractmethod
    def _run(self, engine: Engine) -> None:
        """Run the task or the playbook in `engine`, which collects the results in its report."""

    def perform(self, request: Request) -> Report:
        """Run the task or the playbook in a new engine, and return its report. With --save-plan, write the plan too.

        Raise UsageError beforehand if the saved plan would hold a password.
        """
        settings = request.settings
        if settings.save_plan:
            check_plan_destination(settings.save_plan)
            if HIDDEN in str(self._source({}).options):
                cure = "put the command in a playbook" if self.name == "redis" else "move it to the inventory"
                raise UsageError(f"--save-plan writes no password, and no value that may be one; {cure}")
            request = replace(request, planned=Plan())
        with Engine(replace(request, command=self._command(settings))) as engine:
            self._run(engine)
        if settings.save_plan and request.planned:
            self._save(settings.save_plan, request.planned, engine)
        return engine.report

    def _save(self, path: Path, plan: Plan, engine: Engine) -> None:
        """Write the plan to a file for `remedis apply`, and print that command.

        If the run was stopped or planned no change, only warn that no file was written.
        """
        if engine.report.stopped or not plan.sections:
            cause = "the run was stopped" if engine.report.stopped else "no task that changes anything was planned"
            engine.warn(f"{path} was not written: {cause}")
            return
        source = self._source(engine.fleet_flags)
        if inventory := source.fleet.get("inventory"):
            fleet = {**source.fleet, "inventory": str(Path(inventory).absolute())}
            source = replace(source, fleet=fleet, relative_inventory=os.path.relpath(inventory))
        save_plan(path, plan, source, engine.state.who, _explain)
        engine.observer.note(f"Wrote {path}. To carry it out: {command_line('apply', str(path))}")

    def _source(self, fleet: dict[str, Any]) -> PlanSource:
        """Return what a saved plan needs to run this again: the task, its options, and `fleet`.

        `fleet` holds the flags that select the hosts, such as `inventory` or `url`.
        """
        return PlanSource(self.name, self._options.as_given(), fleet)

    def _command(self, settings: Settings) -> str:
        """Return the command line of this run for the history, cut short if it is long."""
        flags = self._options.as_flags()
        given = flags.pop(self._positional or "", [])
        words = [str(word) for word in (given if isinstance(given, list) else [given])]
        command = command_line(self.name, *words, **flags, **settings.as_flags())
        return command if len(command) <= _LONGEST_COMMAND else command[:_LONGEST_COMMAND] + " ..."


class OneTask(Runnable):
    """A single task, on the selected hosts."""

    def __init__(self, operation: Operation[Any]) -> None:
        """Make a task with its options ready to run, under the task's own name."""
        super().__init__(operation.task(), operation, operation.positional)
        self._operation = operation

    def needs_confirmation(self, settings: Settings) -> bool:
        """Return whether the task, with its options, needs --yes or an answer at the prompt."""
        return self._operation.needs_confirmation

    def _run(self, engine: Engine) -> None:
        """Run the task on the hosts that the engine's settings select."""
        engine.run(engine.assign(self._operation))


class Playbook(Runnable):
    """A playbook, which is validated as a whole before it runs."""

    def __init__(self, options: "PlayOptions") -> None:
        """Make `play` with these options ready to run. The playbook is not read yet."""
        super().__init__("play", options, "file")
        self._play = options
        self._sha256 = ""  # of its files, once they have been read

    def needs_confirmation(self, settings: Settings) -> bool:
        """Validate the playbook, and return whether one of its steps removes something."""
        from remedis.playbook.book import Book
        from remedis.playbook.validation import validate

        return validate(Book(self._play, settings))

    def _run(self, engine: Engine) -> None:
        """Load and validate the playbook, and play it. A failure is posted where --notify says."""
        from remedis.playbook.book import Book
        from remedis.playbook.notification import notifying_of_failure
        from remedis.playbook.player import Player
        from remedis.playbook.validation import validate

        with notifying_of_failure(self._play, engine):
            book = Book(self._play, engine.settings)
            validate(book)
            self._sha256 = book.loader.sha256
            Player(book, engine).play()

    def _source(self, fleet: dict[str, Any]) -> PlanSource:
        """Return what a saved plan needs to run the playbook again, with the hash of its files and without --notify."""
        options = self._play.as_given()
        options.pop("notify", None)
        return PlanSource(self.name, options, fleet, self._sha256)


class SavedPlaybook(Runnable):
    """The saved plan of a playbook, for `apply`. The playbook runs again, since its conditions must be tested again."""

    def __init__(self, operation: Apply) -> None:
        """Make `apply` of a playbook's saved plan ready to run. The plan's file is not read yet."""
        super().__init__(operation.task(), operation, operation.positional)
        self._file = operation.file

    def needs_confirmation(self, settings: Settings) -> bool:
        """Return True: applying a playbook's saved plan always needs confirmation."""
        return True

    def _run(self, engine: Engine) -> None:
        """Run a saved plan's playbook, changing no more than that plan lists.

        Raise UsageError if the playbook's files have changed since the plan was made.
        """
        from remedis.playbook.book import Book
        from remedis.playbook.options import PlayOptions
        from remedis.playbook.player import Player
        from remedis.playbook.validation import validate

        plan, source = load_plan(self._file)
        options = PlayOptions(**source.options)
        settings = engine.settings.on_fleet(source.fleet_here)
        book = Book(options, settings)
        validate(book)
        if book.loader.sha256 != source.playbook_sha256:
            raise UsageError(
                f"{options.file} or a file in it has changed since {self._file} was made. Make the plan again."
            )
        plan.begin_applying()
        engine.request = replace(
            engine.request, settings=settings, approved=engine.request.approved or plan, saved=plan
        )
        Player(book, engine).play()


def runnable_for(operation: Operation[Any]) -> Runnable:
    """Return what runs this task. For `apply` of a saved playbook, that is the playbook."""
    if isinstance(operation, Apply) and load_plan(operation.file)[1].task == "play":
        return SavedPlaybook(operation)
    return OneTask(operation)


def _explain(result: Result) -> list[str]:
    """Return a result's lines as the terminal shows them, for the comments of a saved plan."""
    return [line.text for line in result_lines(result, tables=True)]
