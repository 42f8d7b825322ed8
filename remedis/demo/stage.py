"""Runs the demo's commands for real, and tells what happens."""

import shlex
from collections.abc import Callable
from pathlib import Path

from remedis.errors import Failure
from remedis.output.screen import Screen
from remedis.results import Report
from remedis.sandbox.servers import Sandbox

# Takes a task's name and its flags, as typed.
Perform = Callable[[list[str]], Report]


class Stage:
    def __init__(self, sandbox: Sandbox, screen: Screen, perform: Perform, scale: float) -> None:
        self.sandbox = sandbox
        self.screen = screen
        self.scale = scale
        self._perform = perform

    def heading(self, text: str) -> None:
        self.screen.say(f"\n== {text}", "bold cyan")

    def say(self, text: str) -> None:
        self.screen.say(text)

    def remedis(self, command: str, inventory: Path) -> Report:
        self.screen.say(f"\n$ {command}", "bold")
        own = ["--inventory", str(inventory), "--state-dir", str(self.sandbox.folder / "state")]
        report = self._perform([*shlex.split(command)[1:], *own])
        if report.stopped:
            raise KeyboardInterrupt
        if failed := next((result for result in report.results if result.failed), None):
            raise Failure(f"the demo's `{command}` failed: {failed.message}")
        return report
