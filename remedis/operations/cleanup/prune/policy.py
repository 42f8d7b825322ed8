"""A retention policy: a list of trim, delete and expire steps, written as in a playbook."""

from functools import partial
from typing import Any, NamedTuple

from remedis.core.documents import Map
from remedis.core.errors import UsageError
from remedis.core.text import did_you_mean, first_few, show
from remedis.framework import registry
from remedis.framework.written import step_operation
from remedis.inventory.templating import Variables
from remedis.toolkit.keys.operation import KeyOperation

TASKS = ("trim", "delete", "expire")
MAX_RULES = 200
_SHAPE = "a policy is a list of rules, each starting with `- trim:`, `- delete:` or `- expire:`"


class PolicyRule(NamedTuple):
    """One step of a policy."""

    name: str
    operation: KeyOperation[Any]
    place: str  # where it is written


def parse_policy(document: object, place: str, variables: Variables) -> list[PolicyRule]:
    """Return the rules of a policy, with its variables filled in. Raise UsageError if it is invalid.

    `place` is where it was written, for the parts that do not know their own line.
    """
    if isinstance(document, str) and "{{" in document:
        document = variables.render(document, place, "the policy")
    if not isinstance(document, list | tuple) or not all(isinstance(step, dict) for step in document):
        raise UsageError(f"{place}: {_SHAPE}")
    if len(document) > MAX_RULES:
        raise UsageError(f"{place}: a policy may have {MAX_RULES} rules, and this has {len(document):,}")
    return [_rule(step, f"{place}: rule {number}", variables) for number, step in enumerate(document, 1)]


def _rule(step: dict[str, Any], place: str, variables: Variables) -> PolicyRule:
    """Return one step of a policy as a rule, with its variables filled in, and a default name if it has none.

    Raise UsageError unless it is one trim, delete or expire with valid options. An expire's `no_ttl` is dropped.
    """
    if unknown := min(step.keys() - {*TASKS, "name"}, default=None):
        hint = did_you_mean(unknown, TASKS)
        if any(unknown in registry.load(task).model_fields for task in TASKS if task in step):
            hint = " It is an option: indent it further than its task."
        raise UsageError(
            f"{_place(step, unknown, place)}: a rule is a trim, a delete or an expire, not {unknown}.{hint}"
        )
    tasks = [task for task in TASKS if task in step]
    if len(tasks) != 1:
        raise UsageError(
            f"{_place(step, None, place)}: a rule has one task, and this has {' and '.join(tasks) or 'none'}"
        )
    task = tasks[0]
    options = step[tasks[0]]
    place = _place(step, tasks[0], place)
    if not isinstance(options, dict):
        raise UsageError(f"{place}: write the options of {task} as `name: value` lines below it")
    if "keys_from" in options:
        raise UsageError(f"{_place(options, 'keys_from', place)}: a rule finds its keys by match or key")
    given = {name: variables.render(value, _place(options, name, place), name) for name, value in options.items()}
    place_of = partial(_place, options, otherwise=place)
    operation = step_operation(registry.load(task), task, given, options, place_of)
    if task == "expire" and "no_ttl" in given:
        del given["no_ttl"]  # it holds anyway. As a filter, it would pass the key to a later rule in the next run
        operation = step_operation(registry.load(task), task, given, options, place_of)
    assert isinstance(operation, KeyOperation)
    chosen = first_few([show(name) for name in (*operation.match, *operation.key)])
    return PolicyRule(str(variables.render(step.get("name"), place, "name") or f"{task} {chosen}"), operation, place)


def _place(mapping: object, key: str | None, otherwise: str) -> str:
    """Return "file:line" for a key of a YAML mapping, or `otherwise` if the mapping came from no file."""
    return mapping.place(key) if isinstance(mapping, Map) else otherwise
