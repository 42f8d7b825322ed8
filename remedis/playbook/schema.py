"""The JSON Schema of a playbook, made from the operations."""

from typing import Any

from remedis.framework import registry
from remedis.playbook.model import BLOCK_SECTIONS, LOCAL_STEPS, operation_of, step_names

_TEMPLATE = {"type": "string", "pattern": r"\{\{"}
_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}
_FILE = {"type": ["string", "object"]}
_STEPS = {"type": "array", "items": {"$ref": "#/definitions/step"}}
_CONDITION = {"type": ["string", "boolean", "array"]}
_SWITCH = {"type": ["boolean", "string"]}
_INHERITED = {
    "name": {"type": "string"},
    "when": {**_CONDITION, "description": "Run only where this is true."},
    "tags": _TEXTS,
    "vars": {"type": "object"},
    "ignore_errors": _SWITCH,
    "check_mode": {**_SWITCH, "description": "With true: only plan, even in a real run."},
    "run_once": {**_SWITCH, "description": "Run on the first host, for all."},
}
_OF_A_STEP = {
    "loop": {"anyOf": [{"type": "array"}, _TEMPLATE], "description": "Run once for each item."},
    "register": {"type": "string", "description": "Keep the result in this variable."},
    "failed_when": {**_CONDITION, "description": "Fail where this is true, and only there."},
    "until": {**_CONDITION, "description": "Try again until this is true."},
    "retries": {"type": ["integer", "string"]},
    "delay": {"type": ["number", "string"], "description": "Seconds between attempts."},
}


def playbook_schema() -> dict[str, Any]:
    """Return the JSON Schema of a playbook, with the options of every task."""
    doing = {name: _options(name) for name in step_names()} | _ansible_steps()
    step = {
        "type": "object",
        "additionalProperties": False,
        "oneOf": [{"required": [name]} for name in (*doing, "block")],
        "properties": {**_INHERITED, **_OF_A_STEP, **dict.fromkeys(BLOCK_SECTIONS, _STEPS), **doing},
    }
    play = {
        "type": "object",
        "additionalProperties": False,
        "oneOf": [{"required": ["hosts", "tasks"]}, *({"required": [name]} for name in _spellings("import_playbook"))],
        "properties": {
            **_INHERITED,
            **dict.fromkeys(_spellings("import_playbook"), _FILE),
            "hosts": {**_TEXTS, "description": "An Ansible host pattern."},
            "vars_files": {"type": ["string", "array"], "description": "Files of variables, which may be vaults."},
            "serial": {"type": ["integer", "string", "array"], "description": "Hosts in each rolling batch."},
            "schedule": {"type": "string", "description": "A cron expression, for `remedis schedule`."},
            "gather_facts": {"const": False},
            "tasks": _STEPS,
        },
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "remedis playbook",
        "type": "array",
        "items": play,
        "definitions": {"step": step},
    }


def _spellings(name: str) -> tuple[str, str]:
    """Return a step's short name, and its name in ansible.builtin."""
    return name, f"ansible.builtin.{name}"


def _ansible_steps() -> dict[str, Any]:
    """Return the schemas of the steps that Ansible has too, by their short and their ansible.builtin names."""
    steps: dict[str, Any] = {"include_tasks": _FILE, "import_tasks": _FILE}
    for name, options in LOCAL_STEPS.items():
        properties: dict[str, Any] = {option: {} for option in options}
        steps[name] = {
            "type": ["object", "string", "null"],
            "properties": properties,
            "additionalProperties": not options,
        }
    return {spelling: schema for name, schema in steps.items() for spelling in _spellings(name)}


def _options(task: str) -> dict[str, Any]:
    """Return the JSON Schema of one task's options."""
    model = operation_of(task).model_json_schema()
    return {
        "description": registry.summaries().get(step_names()[task], "Send one command, and register its reply."),
        "type": "object" if "required" in model else ["object", "null"],
        "additionalProperties": False,
        "required": model.get("required", []),
        "properties": {name: _option(field) for name, field in model["properties"].items()},
    }


def _option(field: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of an option as a playbook may write it: also as a template, or one value for a list."""
    own = {name: value for name, value in field.items() if name in ("type", "enum", "items", "minimum", "maximum")}
    forms = [form for form in field.get("anyOf", [own]) if form.get("type") != "null"]
    forms += [form["items"] for form in forms if "items" in form]  # one value stands for a list of one
    return {"description": field.get("description", ""), "anyOf": [*forms, _TEMPLATE]}
