"""Every command: the tasks, and the tools that are not run against a fleet's hosts."""

from importlib import import_module
from typing import TYPE_CHECKING

from remedis.framework import registry

if TYPE_CHECKING:
    from remedis.cli.command import CliCommand


def by_purpose() -> dict[str, dict[str, str]]:
    """Return {purpose: {task name: summary}}, where a purpose is what an operator is trying to do.

    Tools such as `play` are included. Tasks from plug-ins come last, under "Your own tasks".
    """
    rest = summaries()
    grouped = {purpose: {name: rest.pop(name) for name in names} for purpose, names in registry.PURPOSES.items()}
    return grouped | {"Your own tasks": rest} if rest else grouped


def summaries() -> dict[str, str]:
    """Return the one-line description of each task and tool, by its name."""
    return registry.summaries() | registry.TOOLS


def exists(name: str) -> bool:
    """Return whether a task or a tool has this name."""
    return name in registry.TOOLS or registry.exists(name)


def load(name: str) -> "CliCommand":
    """Import a task or a tool, and return its command."""
    if name in registry.TOOLS:
        command: CliCommand = import_module(f"remedis.cli.tools.{name}").COMMAND
        return command
    from remedis.cli.command import for_operation

    return for_operation(registry.load(name))
