"""An operation from a step that someone has written, in a playbook or a policy."""

from collections.abc import Callable, Mapping
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.options import BadOption, Options, flag
from remedis.framework.operation import Operation

# An empty list for one of these is the same as leaving it out, and so widens what a task takes.
FILTERS = ("match", "type", "key", "rdb", "name", "addr", "id")


def step_operation(
    model: type[Operation[Any]],
    task: str,
    given: Mapping[str, Any],
    written: Mapping[str, Any],
    place_of: Callable[[str | None], str],
) -> Operation[Any]:
    """Return the task class `model` built from the options of a step in a playbook or a policy.

    Raise UsageError for a bad option, or a filter that has come out empty. `place_of` gives an option's place for it.
    `written` has the options as in the file, and `given` has them with their templates rendered.
    """
    for name, value in given.items():
        if value is None:  # read as "not given", it would drop a filter
            raise UsageError(f"{place_of(name)}: {name} has no value")
        if name in FILTERS and value == []:
            raise UsageError(f"{place_of(name)}: {name} is an empty list; is a variable empty?")
    if "{{" in str(written.get("match")) and "match" in given:
        patterns = given["match"] if isinstance(given["match"], list) else [given["match"]]
        if not all(str(pattern).strip("*") for pattern in patterns):
            raise UsageError(f"{place_of('match')}: match came out as {given['match']!r}; is a variable empty?")
    try:
        return model(**given)
    except BadOption as bad:
        message = with_option_names(str(bad), model)
        raise BadOption(f"{place_of(bad.option)}: {task}: {message}", bad.option) from None


def with_option_names(text: str, model: type[Options]) -> str:
    """Return a message with each flag of `model` spelt as in a playbook: keep_last in place of --keep-last."""
    for name in sorted(model.model_fields, key=len, reverse=True):
        text = text.replace(flag(name), name)
    return text
