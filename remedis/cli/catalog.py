"""Every command: the operations, and the tools that are not run against a fleet's hosts."""

from importlib import import_module
from typing import TYPE_CHECKING

from remedis import operations

if TYPE_CHECKING:
    from remedis.cli.command import Command

TOOLS = {
    "play": "Run a playbook.",
    "schedule": "Turn a playbook's schedules into systemd timers, cron entries or Kubernetes CronJobs.",
    "init": "Make a starter folder with an inventory and playbooks.",
    "sandbox": "Start local servers with an inventory, to practise on.",
    "demo": "Replay the incidents on local servers, and cure them.",
    "schema": "Print the JSON Schema of playbooks, for editors.",
    "completion": "Print a completion script for bash, zsh or fish.",
}
SUMMARIES = operations.CATALOG | TOOLS


def load(name: str) -> "Command":
    if name in TOOLS:
        command: Command = import_module(f"remedis.cli.tools.{name}").COMMAND
        return command
    from remedis.cli.command import for_operation

    return for_operation(operations.load(name))
