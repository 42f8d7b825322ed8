"""A step's keywords and options, with one host's variables."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, NoReturn

from remedis.core.documents import Constants, Map, Vaulted
from remedis.core.errors import UsageError
from remedis.core.options import BadOption, as_written, to_bool
from remedis.core.text import HIDDEN, did_you_mean, hide_url_passwords
from remedis.framework.operation import Operation
from remedis.framework.written import step_operation
from remedis.inventory.masking import secrets_masked
from remedis.inventory.templating import ValueNotKnown, Variables
from remedis.playbook.model import Condition, PlaybookStep

MAX_LOOP = 10_000
NO_ITEM = object()  # for the one turn of a step without a loop


class UnknownValue:
    """A stand-in for a registered result, or for a loop's item, while the playbook is checked."""

    def _refuse(self, *_: object) -> NoReturn:
        """Raise ValueNotKnown, at any use of the value."""
        raise ValueNotKnown

    __getattr__ = __getitem__ = __iter__ = __str__ = __bool__ = __len__ = __contains__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __int__ = __float__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = _refuse


@dataclass(frozen=True)
class Call:
    """One turn of a step on one host."""

    name: str
    runs: bool | None  # None while its condition waits for a result
    operation: Operation[Any] | None = None  # where it is to run, has a server, and its options are known

    @property
    def undecided(self) -> bool:
        """Whether a check cannot tell yet if the step will run."""
        return self.runs is None


def items_of(step: PlaybookStep, variables: Variables) -> Sequence[Any]:
    """Return the items of the step's loop, or [NO_ITEM] if it has no loop.

    Raise ValueNotKnown if they come from a result that is not there yet.
    """
    if "loop" not in step.source:
        return [NO_ITEM]
    place = step.source.place("loop")
    try:
        items = render(step.source["loop"], place, "loop", variables)
    except UsageError:
        # As in Ansible, `when: names is defined` guards a loop over names.
        if holds(step.inherited.conditions, with_item(variables, UnknownValue())) is False:
            return []
        raise
    if not isinstance(items, list):
        raise UsageError(f'{place}: loop takes a list, such as [a, b] or "{{{{ names }}}}"')
    if len(items) > MAX_LOOP:
        raise UsageError(f"{place}: loop takes at most {MAX_LOOP:,} items, not {len(items):,}")
    return items


def labels_of(step: PlaybookStep, items: Sequence[Any], variables: Variables) -> dict[int, str]:
    """Return {id(item): text to show} for the items of the step's loop, with secrets hidden in the texts."""
    if "loop" not in step.source or not items:
        return {}
    masked = shown(step.source["loop"], step.source.place("loop"), "loop", variables)
    if not isinstance(masked, list) or len(masked) != len(items):
        return {}
    return {id(item): hide_url_passwords(str(label)) for item, label in zip(items, masked, strict=True)}


def with_item(variables: Variables, item: Any) -> Variables:
    """Return the variables with a loop's `item`, if there is one."""
    return variables if item is NO_ITEM else variables.extended(facts={"item": item})


def is_on(step: PlaybookStep, keyword: str, variables: Variables) -> bool | None:
    """Return whether ignore_errors, check_mode or run_once is on. Return None if it is not set, or not known yet."""
    if keyword not in step.inherited.switches:
        return None
    value, place = step.inherited.switches[keyword]
    try:
        return to_bool(render(value, place, keyword, variables))
    except ValueNotKnown:
        return None
    except ValueError as error:
        raise UsageError(f"{place}: {keyword}: {error}") from None


def number_of(source: Map, name: str, variables: Variables, default: float) -> float:
    """Return the keyword `name` of `source` as a rendered number, or `default` if it is missing.

    Raise UsageError unless it is 0 or more, and below 10**9.
    """
    value = render(source.get(name, default), source.place(name), name, variables)
    try:
        if 0 <= (number := float(as_written(value))) < 10**9:
            return number
    except ValueError:
        pass
    raise UsageError(f"{source.place(name)}: {name} takes a number, 0 or more")


def call_of(step: PlaybookStep, variables: Variables, check_only: Collection[str] = ()) -> Call:
    """Render a step with these variables, and return a Call: its title, whether it runs, and its operation.

    `runs` is None while that cannot be decided. The operation is None for a skipped step, for one that needs no
    server, and while an option is not known.
    `check_only` names variables whose values may differ in a real run. A condition that uses one stays undecided.
    """
    runs = holds(step.inherited.conditions, with_unknown(variables, check_only))
    if runs is False:
        return Call(partial_title(step, variables), False)
    try:
        title = _title(step, variables)
        if step.is_local or step.task == "include_tasks":
            return Call(title, runs)
        operation = operation_of(step, variables)
        return Call(title, runs if operation else None, operation)
    except UsageError:
        if check_only and runs is None and holds(step.inherited.conditions, variables) is False:
            return Call(step.name, None)  # its options need what the check lacks
        raise


def with_unknown(variables: Variables, check_only: Collection[str]) -> Variables:
    """Return the variables with a stand-in for each name in `check_only`, whose use raises ValueNotKnown."""
    return variables.extended(facts=dict.fromkeys(check_only, UnknownValue())) if check_only else variables


def partial_title(step: PlaybookStep, variables: Variables) -> str:
    """Return the step's rendered name, with `...` for each template that cannot be rendered, such as `item`."""

    def rendered(template: str) -> str | None:
        """Return the template rendered with its secrets hidden, or None if it is invalid or needs an unknown value."""
        try:
            return str(shown(template, step.source.place("name"), "name", variables))
        except (UsageError, ValueNotKnown):
            return None

    return rendered(step.name) or re.sub(r"\{\{.*?\}\}", lambda found: rendered(found[0]) or "...", step.name)


def _title(step: PlaybookStep, variables: Variables) -> str:
    """Return the step's rendered name with secrets hidden, or as it is written while a value is not known."""
    try:
        return str(shown(step.name, step.source.place("name"), "name", variables) or step.name)
    except ValueNotKnown:
        return step.name


def operation_of(step: PlaybookStep, variables: Variables) -> Operation[Any] | None:
    """Render the step's options and return its operation, or None if an option needs a step that has not run.

    Raise UsageError for an invalid option, also if another one is not known yet.
    """
    given = {}
    for name, value in step.options.items():
        with suppress(ValueNotKnown):
            given[name] = _times_as_text(render(value, step.options.place(name), name, variables))
    is_whole = len(given) == len(step.options)
    try:
        operation = step_operation(step.operation, step.task, given, step.options, step.options.place)
    except BadOption as bad:
        if is_whole or bad.option in given:
            raise
        return None
    return operation if is_whole else None


def _times_as_text(value: Any) -> Any:
    """Return an option's value with each date or time, such as that of now(), as text."""
    if isinstance(value, list) and any(isinstance(each, date) for each in value):
        return [_times_as_text(each) for each in value]
    return str(value) if isinstance(value, date) else value


def holds(conditions: Sequence[Condition], variables: Variables, keyword: str = "when") -> bool | None:
    """Return False if a condition is false, None if one is not known yet, and otherwise True.

    Raise UsageError for a condition whose value is not a boolean.
    """
    decided = True
    for condition, place in conditions:
        try:
            bare = isinstance(condition, str) and "{{" not in condition
            # In a statement a backslash escapes, as it does in Ansible's conditions.
            expression = f"{{% set _holds = {condition} %}}{{{{ _holds }}}}" if bare else condition
            verdict = render(expression, place, keyword, variables)
        except ValueNotKnown:
            decided = False
            continue
        if not isinstance(verdict, bool):
            kind = type(verdict).__name__
            raise UsageError(f"{place}: {keyword} must be true or false, not {kind}; compare, or add `| bool`")
        if not verdict:
            return False
    return True if decided else None


def shown(value: Any, place: str, name: str, variables: Variables) -> Any:
    """Return the rendered value for a person to read, with stars for every secret in it.

    `place` (file:line) and `name` identify the value in an error.
    """
    plain = render(value, place, name, variables)
    if "{" not in str(value) and not isinstance(value, Vaulted | dict | list):
        return plain
    try:
        with secrets_masked():
            return render(value, place, name, variables)
    except UsageError:  # it computes something from a secret
        return HIDDEN


def render(value: Any, place: str, name: str, variables: Variables) -> Any:
    """Return the value with its templates rendered. Raise ValueNotKnown if it needs a step that has not run.

    Raise UsageError for a bad template or an undefined variable. `place` (file:line) and `name` go in its message.
    """
    try:
        rendered = variables.render(value, place, name)
        if _has_unknown(rendered):
            raise ValueNotKnown
        return rendered
    except ValueNotKnown:
        from remedis.inventory.jinja import referenced_names

        # The rest of the expression was not reached, but its names can be checked.
        if isinstance(value, str) and "default" not in value and "defined" not in value:
            unknown = min((name for name in referenced_names(value) if name not in variables), default=None)
            if unknown:
                raise UsageError(f"{place}: '{unknown}' is undefined.{did_you_mean(unknown, variables)}") from None
        raise


def _has_unknown(value: Any) -> bool:
    """Return whether a value is or contains an UnknownValue, the stand-in for what only a real run will know."""
    if isinstance(value, list | dict) and not isinstance(value, Constants):
        return any(map(_has_unknown, value.values() if isinstance(value, dict) else value))
    return isinstance(value, UnknownValue)
