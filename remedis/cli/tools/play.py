"""The `play` command."""

from typing import Any

from remedis.cli.command import CliCommand, carry_out
from remedis.output.screen import Screen
from remedis.playbook.options import PlayOptions
from remedis.runner.settings import Settings


def _play(given: dict[str, Any], screen: Screen) -> int:
    from remedis.playbook.player import Player

    settings = Settings.of(given)
    player = Player(PlayOptions.of(given), settings)
    return carry_out(
        lambda settings, control: player.play(settings, screen, control),
        settings,
        screen,
        needs_confirmation=player.validate(),
    )


COMMAND = CliCommand(
    "play", PlayOptions, "remedis play playbooks/nightly-trim.yml --var keep=500 --check", _play, positional="file"
)
