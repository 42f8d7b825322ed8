"""The pages of ansible-doc, made from the tasks' fields."""

import json
from collections.abc import Collection
from typing import Any

from remedis.ansible.step import SHARED_OPTIONS
from remedis.cli.flags import documentation, flags_of
from remedis.core.options import Options
from remedis.framework import registry
from remedis.framework.written import with_option_names
from remedis.runner.settings import Settings

_TYPES = {"": "bool", "N": "int", "PERCENT": "int", "NUMBER": "float", "FILE": "path", "DIR": "path"}  # by metavar
_LIMIT = "A host pattern. The step works on all these hosts in one run, and not on one host of the play at a time."
_NOTES = [
    "It runs on the control machine, and connects by the host's variables, such as redis_port and redis_password.",
    "A keyspace is changed once, however many of its members are in the play. All of them get that result.",
    "Writing the step is the confirmation. With --check --diff it shows its plan, and changes nothing.",
    "It returns the host's result as `remedis --json` has it, with `changed`, `failed`, `skipped`, `msg` and `run`.",
]
_ATTRIBUTES = {
    "check_mode": {"description": "Shows the plan, and writes nothing.", "support": "full"},
    "diff_mode": {"description": "Shows each change.", "support": "full"},
}


class ModuleDocFragment:
    """Ansible's documentation fragments. The attribute ADD_NODE is the page of the task add-node."""

    def __getattr__(self, name: str) -> str:
        """Return a built-in task's page as JSON, loading the task only now."""
        task = name.lower().replace("_", "-")
        if task not in registry.BUILT_IN:
            raise AttributeError(name)
        return json.dumps(_page(registry.load(task)))


def _page(model: type[Options]) -> dict[str, Any]:
    """Return the page that `ansible-doc` shows for a task."""
    options = _options(model, model.model_fields) | _options(Settings, SHARED_OPTIONS)
    options["limit"]["description"] = _LIMIT
    paragraphs = with_option_names(documentation(model), model).split("\n\n")
    return {
        "description": [" ".join(paragraph.split()) for paragraph in paragraphs],
        "options": options,
        "notes": _NOTES,
        "attributes": _ATTRIBUTES,
    }


def _options(model: type[Options], names: Collection[str]) -> dict[str, dict[str, Any]]:
    """Return ansible-doc's entry for each of the model's fields that is among these names."""
    options: dict[str, dict[str, Any]] = {}
    for flag in flags_of(model):
        if flag.field in names:
            options[flag.field] = {
                "description": with_option_names(flag.help, model),
                "type": "raw" if flag.repeatable else _TYPES.get(flag.metavar, "str"),
                "required": model.model_fields[flag.field].is_required(),
                **({"choices": flag.choices} if flag.choices else {}),
            }
    return options
