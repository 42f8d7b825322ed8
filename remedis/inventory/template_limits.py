"""The limit on the work that one template may cause."""

from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from itertools import islice
from typing import Any, cast

from remedis.core.documents import CHARACTERS_PER_VALUE
from remedis.core.errors import MissingEnvironment, UsageError

MAX_WORK = 2_000_000  # for one value: turns of loops, and items that filters, calls and operators make
_MAX_BITS = 2**14  # of a whole number
work_left: ContextVar[int] = ContextVar("work_left", default=MAX_WORK)


class TooCostly(Exception):
    """A template has passed MAX_WORK."""


class UnsetVariable(Exception):
    """lookup('env') has found nothing, and the template has no default for that."""


def spend(work: int) -> None:
    """Subtract `work` from the allowance of the template being rendered. Raise TooCostly when that runs out."""
    left = work_left.get() - work
    work_left.set(left)
    if left < 0:
        raise TooCostly


def _size(value: Any) -> int:
    """Return how many values a text or a collection counts as, for the limit on a template's work."""
    if isinstance(value, str):
        return len(value) // CHARACTERS_PER_VALUE
    return len(value) if isinstance(value, list | tuple | range | dict) else 0


def metered(value: Any) -> Any:
    """Count a value against the template's limit on work, and return the value. Raise TooCostly past the limit.

    An iterator or a dict's view becomes a list, as in Ansible. Otherwise `not (names | select)` would never be true.
    """
    if isinstance(value, Iterator | MappingView):
        value = list(islice(cast("Iterable[Any]", value), work_left.get() + 1))
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise TooCostly
    spend(1 + _size(value))
    return value


def multiply(left: Any, right: Any) -> Any:
    """Return left * right, but raise TooCostly if that would repeat a text or a list past the limit."""
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            items = len(repeated) * times
            if items > MAX_WORK * (CHARACTERS_PER_VALUE if isinstance(repeated, str) else 1):
                raise TooCostly
    return left * right


def power(base: Any, exponent: Any) -> Any:
    """Return base ** exponent, but raise TooCostly if that would be too large a whole number."""
    if isinstance(base, int) and isinstance(exponent, int) and (base.bit_length() - 1) * exponent > _MAX_BITS:
        raise TooCostly
    return base**exponent


def as_plain_value(value: Any) -> Any:
    """Return the value fully rendered, as plain lists and dicts. Raise UsageError if a part of it is undefined.

    Each part counts against the template's limit on work, so this may raise TooCostly.
    """
    spend(1 + _size(value) if isinstance(value, str) else 1)
    if isinstance(value, Mapping):
        return {key: as_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return [as_plain_value(item) for item in value]
    if type(value).__name__.endswith("Undefined"):
        kind = MissingEnvironment if value._undefined_exception is UnsetVariable else UsageError
        raise kind(value._undefined_message)
    return value
