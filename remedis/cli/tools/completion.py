"""The `completion` command."""

from typing import Any, Literal

from pydantic import Field

from remedis.cli import catalog
from remedis.cli.command import CliCommand
from remedis.core.assets import render
from remedis.core.options import Options
from remedis.output.screen import Screen


class Completion(Options):
    """Print a script that completes tasks, flags and their values."""

    shell: Literal["bash", "zsh", "fish"] = Field(description="The shell.")


def _completion(given: dict[str, Any], screen: Screen) -> int:
    """Print the completion script for a shell, and return the exit code."""
    shell = Completion.of(given).shell
    tasks = {}
    for command in map(catalog.load, catalog.summaries()):
        tasks[command.name] = [f for f in (*command.own_flags, *command.shared_flags) if f.field != command.positional]
    screen.say(render("completion.fish.j2" if shell == "fish" else "completion.sh.j2", tasks=tasks, shell=shell))
    return 0


COMMAND = CliCommand(
    "completion", Completion, 'eval "$(remedis completion bash)"', _completion, on_fleet=False, positional="shell"
)
