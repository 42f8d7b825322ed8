"""Runs the demo's commands for real, and tells what happens."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path

from remedis.core.errors import Failure
from remedis.core.results import Report
from remedis.output.screen import Screen
from remedis.sandbox.servers import Sandbox

# Takes a task's name and its flags, as typed.
Perform = Callable[[list[str]], Report]


class Presenter:
    """Prints each command of the demo, and runs it."""

    def __init__(self, sandbox: Sandbox, screen: Screen, perform: Perform, scale: float) -> None:
        """Set up the demo. `perform` runs a task from its name and flags, and `scale` multiplies the data's size."""
        self.sandbox = sandbox
        self.screen = screen
        self.scale = scale
        self._perform = perform

    def heading(self, text: str) -> None:
        """Print the heading of a part of the demo, after an empty line."""
        self.screen.say(f"\n== {text}", "bold cyan")

    def say(self, text: str) -> None:
        """Print a line of the demo's story."""
        self.screen.say(text)

    def use(self, inventory: Path) -> None:
        """Set the environment variables that give later commands this inventory, and the sandbox's state folder."""
        os.environ |= {"REMEDIS_INVENTORY": str(inventory), "REMEDIS_STATE_DIR": str(self.sandbox.folder / "state")}

    def follow_advice(self, report: Report, code: str, more: str = "") -> None:
        """Run the remedy of the report's first finding with this code. Raise Failure if there is no such finding.

        The remedy's --check is dropped, and the flags in `more` are added.
        """
        advice = [finding.remedy for result in report.results for finding in result.findings if finding.code == code]
        if not advice:
            raise Failure(f"the demo expected doctor to find {code}, and it did not")
        self.remedis(f"{advice[0].replace(' --check', '')} {more}".rstrip())

    def remedis(self, command: str) -> Report:
        """Print and run a command, and return its report. Raise Failure if it fails, KeyboardInterrupt if stopped."""
        self.screen.say(f"\n$ {command}", "bold")
        report = self._perform(shlex.split(command)[1:])
        if report.stopped:
            raise KeyboardInterrupt
        if failed := next((result for result in report.results if result.failed), None):
            raise Failure(f"the demo's `{command}` failed: {failed.message}")
        return report
