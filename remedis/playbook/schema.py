"""The JSON Schema of a playbook, made from the operations."""

from typing import Any

from remedis.framework import registry
from remedis.playbook.model import step_names

_TEMPLATE = {"type": "string", "pattern": r"\{\{"}
_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}


def playbook_schema() -> dict[str, Any]:
    step = {
        "type": "object",
        "additionalProperties": False,
        "oneOf": [{"required": [task]} for task in step_names()],
        "properties": {
            "name": {"type": "string"},
            "loop": {"anyOf": [{"type": "array"}, _TEMPLATE], "description": "Run once for each item."},
            "when": {"type": ["string", "boolean", "array"], "description": "Run only where this is true."},
            "tags": _TEXTS,
            "register": {"type": "string", "description": "Keep the result in this variable."},
            "ignore_errors": {"type": ["boolean", "string"]},
            "vars": {"type": "object"},
            **{name: _options(task) for name, task in step_names().items()},
        },
    }
    play = {
        "type": "object",
        "additionalProperties": False,
        "required": ["hosts", "tasks"],
        "properties": {
            "name": {"type": "string"},
            "hosts": {**_TEXTS, "description": "An Ansible host pattern."},
            "vars": {"type": "object"},
            "serial": {"type": ["integer", "string", "array"], "description": "Hosts in each rolling batch."},
            "tags": _TEXTS,
            "schedule": {"type": "string", "description": "A cron expression, for `remedis schedule`."},
            "gather_facts": {"const": False},
            "tasks": {"type": "array", "items": step},
        },
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "remedis playbook",
        "type": "array",
        "items": play,
    }


def _options(task: str) -> dict[str, Any]:
    model = registry.load(task).model_json_schema()
    return {
        "description": registry.summaries()[task],
        "type": "object" if "required" in model else ["object", "null"],
        "additionalProperties": False,
        "required": model.get("required", []),
        "properties": {name: _option(field) for name, field in model["properties"].items()},
    }


def _option(field: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in field.items() if name in ("type", "enum", "items", "minimum", "maximum")}
    forms = [form for form in field.get("anyOf", [own]) if form.get("type") != "null"]
    forms += [form["items"] for form in forms if "items" in form]  # one value stands for a list of one
    return {"description": field.get("description", ""), "anyOf": [*forms, _TEMPLATE]}
