from typing import Any

from remedis.cli.command import Command
from remedis.options import Options
from remedis.output.screen import Screen
from remedis.playbook.schema import playbook_schema


class Schema(Options):
    """Print the JSON Schema of playbooks, which gives editors completion. `init` puts a copy beside the playbooks."""


def _schema(given: dict[str, Any], screen: Screen) -> int:
    screen.document(playbook_schema())
    return 0


COMMAND = Command("schema", Schema, "remedis schema > playbooks/schema.json", _schema, on_fleet=False)
