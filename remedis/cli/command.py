"""A command: its flags, its help, and how it runs to an exit code."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from remedis.cli.flags import JSON, YES, Flag, describe, documentation, flags_of, parse, refilled
from remedis.core.errors import Failure, UsageError
from remedis.core.options import Options
from remedis.core.results import Report
from remedis.framework.operation import Operation
from remedis.output.screen import Screen
from remedis.output.streams import write
from remedis.runnable import Runnable, runnable_for
from remedis.runner.control import Control
from remedis.runner.request import Request
from remedis.runner.settings import Settings
from remedis.state.plan import Plan


@dataclass
class CliCommand:
    """A task or a tool, as the command line offers it."""

    name: str
    model: type[Options]
    example: str
    action: Callable[[dict[str, Any], Screen], int]
    on_fleet: bool = True  # whether it takes the shared flags
    positional: str | None = None

    @cached_property
    def own_flags(self) -> list[Flag]:
        """The flags of this task alone."""
        return flags_of(self.model)

    @cached_property
    def shared_flags(self) -> list[Flag]:
        """The flags that all tasks take. A command that needs no inventory takes only --yes."""
        return [*flags_of(Settings), JSON] if self.on_fleet else [YES]

    @property
    def usage(self) -> str:
        """The first line of its --help."""
        positional = [flag.metavar for flag in self.own_flags if flag.field == self.positional]
        if self.positional and not self.model.model_fields[self.positional].is_required():
            positional = [f"[{word}]" for word in positional]
        return " ".join(["remedis", self.name, *positional, "[FLAGS]"])

    def help(self) -> str:
        """Return the text of its --help."""
        sections = [f"usage: {self.usage}", refilled(documentation(self.model)), f"example:\n  {self.example}"]
        if own := [flag for flag in self.own_flags if flag.field != self.positional]:
            sections.append(f"flags:\n{describe(own)}")
        if self.on_fleet:
            sections.append(f"flags that tasks share:\n{describe(self.shared_flags)}")
        return "\n\n".join(sections) + "\n"

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the values of the flags in `words`, by field name.

        For --help, print the help and exit with 0. For a mistake, print it and exit with 2.
        """
        return self.parse_until(words, lambda _: False)[0]

    def parse_until(self, words: Sequence[str], is_task: Callable[[str], bool]) -> tuple[dict[str, Any], list[str]]:
        """Parse the flags up to the next task's name in a chain of tasks. Return their values, and the unread words.

        Like `parse`, it exits after --help, and with 2 after a mistake.
        """
        if {"--help", "-h"} & set(words):
            write(sys.stdout, self.help())
            raise SystemExit(0)
        try:
            given, rest = parse(words, [*self.own_flags, *self.shared_flags], self.positional, is_task)
            required = self.positional and self.model.model_fields[self.positional].is_required()
            if required and self.positional not in given:
                raise UsageError(f"the {self.positional} is missing: {self.usage}")
        except UsageError as mistake:
            Screen(json="--json" in words).error(f"{self.name}: {mistake}")
            raise SystemExit(2) from None
        return given, rest

    def run(self, given: dict[str, Any]) -> int:
        """Run the command with the parsed flags in `given`, and return its exit code.

        A UsageError is printed and gives 2. A Failure is printed and gives 1. Ctrl-C gives 130.
        The screen is closed at the end, and characters that standard output cannot encode are printed as escapes.
        """
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        screen = Screen(json=bool(given.get("json")))
        try:
            return self.action(given, screen)
        except UsageError as mistake:
            screen.error(f"{self.name}: {mistake}")
            return 2
        except Failure as failure:
            screen.error(f"{self.name}: {failure}", exit_code=1)
            return 1
        except KeyboardInterrupt:
            return 130
        finally:
            screen.close()


def for_operation(model: type[Operation[Any]]) -> CliCommand:
    """Return the command that runs a task from the command line."""

    def action(given: dict[str, Any], screen: Screen) -> int:
        """Make the task and its settings from the parsed flags, run it, and return the exit code."""
        return carry_out(runnable_for(model.of(given)), Settings.of(given), screen)

    example = model.example if "example" in vars(model) else f"remedis {model.task()} --check"
    return CliCommand(model.task(), model, example, action, positional=model.positional)


def carry_out(work: Runnable, settings: Settings, screen: Screen) -> int:
    """Run a task or a playbook, print its report, and return the exit code.

    If it needs confirmation and has no --yes or --check, first show its plan and ask, and then keep to that plan.
    Raise UsageError if the answer is no, or there is no terminal to ask in.
    If that plan has no work, is refused or is stopped, nothing is asked, and its report is the final one.
    But a task without work that verifies its outcome still runs to do that, and may take no step.
    """
    approved = None
    if not (settings.yes or settings.check) and work.needs_confirmation(settings):
        if not screen.can_ask:
            raise UsageError(
                "this changes data, and there is no terminal to ask in. Add --yes, or --check to see the plan."
            )
        approved = Plan()
        with stop_on_signals() as control:
            shown = work.perform(Request(settings, screen, control, planned=approved).with_settings(check=True))
        if approved.has_outcome_to_verify and not (shown.has_work or shown.exit_code):
            approved.allows_steps = False
        elif shown.stopped or not shown.has_work or _is_refused(shown, approved):
            shown.check = False
            screen.finish(shown)
            return shown.exit_code
        elif not screen.confirm("Go ahead?"):
            raise UsageError("not confirmed; nothing was changed")
    with stop_on_signals() as control:
        report = work.perform(Request(settings, screen, control, approved=approved))
    screen.finish(report)
    return report.exit_code


def _is_refused(shown: Report, plan: Plan) -> bool:
    """Return whether the check before the prompt has failed, and either exceeds --max-keys or has planned nothing.

    `shown` is that check's report. No question is asked then: it would look like an offer to override the guard.
    """
    is_over_limit = any(finding.subject == "--max-keys" for result in shown.results for finding in result.findings)
    return shown.exit_code == 1 and (is_over_limit or not plan.sections)


@contextmanager
def stop_on_signals() -> Iterator[Control]:
    """Yield a control that SIGINT and SIGTERM stop, and restore the old handlers afterwards.

    The first signal stops the run at a safe point. The same signal again kills it, and the next run recovers.
    """
    control = Control()

    def stop(number: int, _frame: object) -> None:
        """Ask the run to stop, and let the same signal kill the process the next time."""
        signal.signal(number, signal.SIG_DFL)
        control.stop("SIGINT" if number == signal.SIGINT else "SIGTERM")

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield control
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
