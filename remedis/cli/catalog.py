"""Every command: the tasks, and the tools that are not run against a fleet's hosts."""

from importlib import import_module
from typing import TYPE_CHECKING

from remedis.framework import registry

if TYPE_CHECKING:
    from remedis.cli.command import CliCommand


def summaries() -> dict[str, str]:
    return registry.summaries() | registry.TOOLS


def exists(name: str) -> bool:
    return name in registry.TOOLS or registry.exists(name)


def load(name: str) -> "CliCommand":
    if name in registry.TOOLS:
        command: CliCommand = import_module(f"remedis.cli.tools.{name}").COMMAND
        return command
    from remedis.cli.command import for_operation

    return for_operation(registry.load(name))
