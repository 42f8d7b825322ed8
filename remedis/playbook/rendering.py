"""A step, with one host's variables, as the operations that it stands for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from remedis.core.errors import UsageError
from remedis.core.options import BadOption, flag, to_bool
from remedis.core.text import did_you_mean
from remedis.framework.operation import Operation
from remedis.inventory.templating import Variables
from remedis.playbook.model import PlaybookStep

MAX_LOOP = 10_000


class NotYet(Exception):
    """The value depends on a result that no step has registered so far."""


class Pending:
    """Stands for a registered result while the playbook is checked."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NotYet

    __getattr__ = __getitem__ = __iter__ = __str__ = __bool__ = __len__ = __contains__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __int__ = __float__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = _refuse


@dataclass(frozen=True)
class Call:
    """One turn of a step's loop. Without an operation, `when` has ruled it out."""

    operation: Operation[Any] | None
    name: str
    item: Any = None
    undecided: bool = False  # it waits for a registered result


def calls(step: PlaybookStep, variables: Variables) -> Iterator[Call]:
    if "loop" not in step.source:
        yield _call(step, variables, None)
        return
    try:
        items = _render(step.source["loop"], step.source.place("loop"), "loop", variables)
    except NotYet:
        # A test such as `item is string` gives an answer for the stand-in that says nothing of the real items.
        unknown = variables.extended(facts={"item": Pending()})
        if "item" in str(step.conditions) and _ruled_out(step, unknown):
            yield Call(None, step.name, undecided=True)
        else:
            yield _call(step, unknown, None)
        return
    except UsageError:
        # As in Ansible, `when: names is defined` guards a loop over names.
        if _ruled_out(step, variables.extended(facts={"item": Pending()})):
            return
        raise
    if not isinstance(items, list):
        raise UsageError(f'{step.source.place("loop")}: loop takes a list, such as [a, b] or "{{{{ names }}}}"')
    if len(items) > MAX_LOOP:
        raise UsageError(f"{step.source.place('loop')}: loop takes at most {MAX_LOOP:,} items, not {len(items):,}")
    for item in items:
        yield _call(step, variables.extended(facts={"item": item}), item)


def ignores_errors(step: PlaybookStep, variables: Variables) -> bool:
    place = step.source.place("ignore_errors")
    try:
        return to_bool(_render(step.source.get("ignore_errors", False), place, "ignore_errors", variables))
    except NotYet:
        return False
    except ValueError as error:
        raise UsageError(f"{place}: ignore_errors: {error}") from None


def _call(step: PlaybookStep, variables: Variables, item: Any) -> Call:
    if (ruled_out := _ruled_out(step, variables)) is True:
        return Call(None, step.name, item)
    given, waiting = {}, set()
    for name, value in {**step.options, "": step.name}.items():
        place = step.options.place(name) if name else step.source.place("name")
        try:
            given[name] = _render(value, place, name or "name", variables)
        except NotYet:
            waiting.add(name)
        if given.get(name) is None and name not in waiting:
            raise UsageError(f"{place}: {name} has no value")
    title = str(given.pop("", step.name))
    if "{{" in str(step.options.get("match")) and not str(given.get("match", "?")).strip("*"):
        raise UsageError(f"{step.options.place('match')}: match came out as {given['match']!r}; is a variable empty?")
    try:
        operation = step.operation(**given)
    except BadOption as bad:
        if waiting - {""} and bad.option not in given:
            return Call(None, title, item, undecided=True)
        message = str(bad)
        for name in sorted(step.operation.model_fields, key=len, reverse=True):
            message = message.replace(flag(name), name)
        raise UsageError(f"{step.options.place(bad.option)}: {step.task}: {message}") from None
    if waiting - {""}:
        return Call(None, title, item, undecided=True)
    return Call(operation, title, item, undecided=ruled_out is None)


def _ruled_out(step: PlaybookStep, variables: Variables) -> bool | None:
    """None where that is not known yet."""
    place, decided = step.source.place("when"), True
    for condition in step.conditions:
        try:
            bare = isinstance(condition, str) and "{{" not in condition
            # In a statement a backslash escapes, as it does in Ansible's conditions.
            expression = f"{{% set _holds = {condition} %}}{{{{ _holds }}}}" if bare else condition
            holds = _render(expression, place, "when", variables)
        except NotYet:
            decided = False
            continue
        if not isinstance(holds, bool):
            raise UsageError(
                f"{place}: when must be true or false, not {type(holds).__name__}; compare, or add `| bool`"
            )
        if not holds:
            return True
    return False if decided else None


def _render(value: Any, place: str, name: str, variables: Variables) -> Any:
    try:
        rendered = variables.render(value, place, name)
        if any(isinstance(part, Pending) for part in (rendered if isinstance(rendered, list) else [rendered])):
            raise NotYet
        return rendered
    except NotYet:
        from remedis.inventory.jinja import referenced_names

        # The rest of the expression was not reached, but its names can be checked.
        if isinstance(value, str) and "default" not in value and "defined" not in value:
            unknown = min(referenced_names(value) - set(variables), default=None)
            if unknown:
                raise UsageError(f"{place}: '{unknown}' is undefined.{did_you_mean(unknown, variables)}") from None
        raise
