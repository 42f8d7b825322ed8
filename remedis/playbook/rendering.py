"""A step, with one host's variables, as the operations that it stands for."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from remedis.core.errors import UsageError
from remedis.core.options import BadOption, to_bool
from remedis.core.text import did_you_mean
from remedis.framework.operation import Operation
from remedis.framework.written import step_operation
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


def calls(step: PlaybookStep, variables: Variables, unsure: Collection[str] = ()) -> Iterator[Call]:
    """`unsure` names the results that a check has registered, and that the real run may see otherwise."""
    if "loop" not in step.source:
        yield _call(step, variables, None, unsure)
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
        yield _call(step, variables.extended(facts={"item": item}), item, unsure)


def ignores_errors(step: PlaybookStep, variables: Variables) -> bool:
    place = step.source.place("ignore_errors")
    try:
        return to_bool(_render(step.source.get("ignore_errors", False), place, "ignore_errors", variables))
    except NotYet:
        return False
    except ValueError as error:
        raise UsageError(f"{place}: ignore_errors: {error}") from None


def _call(step: PlaybookStep, variables: Variables, item: Any, unsure: Collection[str] = ()) -> Call:
    ruled_out = _ruled_out(step, variables.extended(facts=dict.fromkeys(unsure, Pending())))
    if ruled_out:
        return Call(None, step.name, item)
    try:
        return _rendered_call(step, variables, item, undecided=ruled_out is None)
    except UsageError:
        if unsure and ruled_out is None and _ruled_out(step, variables):  # its options need what the check lacks
            return Call(None, step.name, item, undecided=True)
        raise


def _rendered_call(step: PlaybookStep, variables: Variables, item: Any, *, undecided: bool) -> Call:
    given, waiting = {}, set()
    for name, value in {**step.options, "": step.name}.items():
        place = step.options.place(name) if name else step.source.place("name")
        try:
            given[name] = _render(value, place, name or "name", variables)
        except NotYet:
            waiting.add(name)
    title = str(given.pop("", None) or step.name)
    try:
        operation = step_operation(step.operation, step.task, given, step.options, step.options.place)
    except BadOption as bad:
        if waiting - {""} and bad.option not in given:
            return Call(None, title, item, undecided=True)
        raise
    if waiting - {""}:
        return Call(None, title, item, undecided=True)
    return Call(operation, title, item, undecided=undecided)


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
