"""The `play` command."""

from typing import Any

from remedis.cli.command import CliCommand, carry_out
from remedis.output.screen import Screen
from remedis.playbook.options import PlayOptions
from remedis.runnable import Playbook
from remedis.runner.settings import Settings


def _play(given: dict[str, Any], screen: Screen) -> int:
    """Run a playbook, and return the exit code."""
    return carry_out(Playbook(PlayOptions.of(given)), Settings.of(given), screen)


COMMAND = CliCommand(
    "play", PlayOptions, "remedis play playbooks/nightly-trim.yml --var keep=500 --check", _play, positional="file"
)
