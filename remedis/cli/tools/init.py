"""The `init` command."""

from pathlib import Path
from typing import Any

from pydantic import Field

from remedis.cli.command import CliCommand
from remedis.core.assets import asset
from remedis.core.errors import UsageError
from remedis.core.options import Folder, Options
from remedis.output.screen import Screen


class Init(Options):
    """Make a starter folder with inventory/ and playbooks/. Files that are already there are kept."""

    folder: Folder = Field(description="Where to put them.")


def _init(given: dict[str, Any], screen: Screen) -> int:
    """Copy the sample inventory and playbooks into a folder, keeping files that exist, and return the exit code.

    It then prints what to do next. Raise UsageError if a file cannot be created.
    """
    folder = Init.of(given).folder
    try:
        for name in ("inventory", "playbooks"):
            for source in sorted(path for path in asset(name).rglob("*") if path.is_file()):
                _copy(source, folder / name / source.relative_to(asset(name)), screen)
    except OSError as error:
        raise UsageError(f"cannot create {error.filename}: {error.strerror}") from None
    screen.say(
        f"\nList your servers in {folder}/inventory/hosts.ini. Then, in {folder}:\n  "
        "remedis hosts\n  remedis harden --check"
    )
    return 0


def _copy(source: Path, copy: Path, screen: Screen) -> None:
    """Copy a file unless the copy exists, and say whether it was created or kept."""
    if copy.exists():
        screen.say(f"kept     {copy}", "cyan")
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(source.read_bytes())
    screen.say(f"created  {copy}", "green")


COMMAND = CliCommand("init", Init, "remedis init ops", _init, on_fleet=False, positional="folder")
