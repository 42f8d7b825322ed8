"""The `schema` command."""

from typing import Any

from remedis.cli.command import CliCommand
from remedis.core.options import Options
from remedis.output.screen import Screen
from remedis.playbook.schema import playbook_schema


class Schema(Options):
    """Print the JSON Schema of playbooks, which gives editors completion. `init` puts a copy beside the playbooks."""


def _schema(given: dict[str, Any], screen: Screen) -> int:
    """Print the JSON Schema of playbooks, and return the exit code."""
    screen.document(playbook_schema())
    return 0


COMMAND = CliCommand("schema", Schema, "remedis schema > playbooks/schema.json", _schema, on_fleet=False)
