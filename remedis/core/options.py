"""The base of every set of options, and the kinds of value that options take."""

import math
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, WithJsonSchema
from pydantic.fields import FieldInfo

from remedis.core.errors import UsageError
from remedis.core.globs import unambiguous_glob
from remedis.core.text import HIDDEN, Verbatim, did_you_mean, hide_url_passwords, is_secret, parse_name, show
from remedis.core.units import exact_duration, exact_size, parse_duration, parse_size

T = TypeVar("T")


class BadOption(UsageError):
    """A UsageError that knows which option is at fault, so a playbook can point at its line."""

    def __init__(self, message: str, option: str | None) -> None:
        """Keep `option`, the name of the field that is at fault, or None if the error is not about one field."""
        super().__init__(message)
        self.option = option


class Options(BaseModel):
    """Fields written once, for flags, help, playbook steps, the JSON Schema and Python."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, validate_default=True)

    def __init__(self, **given: Any) -> None:
        """Validate the options, and raise BadOption for the first that is wrong."""
        try:
            super().__init__(**given)
        except ValidationError as invalid:
            raise self._explain(invalid.errors()[0]) from None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Return validated options from the entries of `given` that are this model's fields. Ignore the others."""
        return cls(**{name: value for name, value in given.items() if name in cls.model_fields})

    def as_given(self) -> dict[str, Any]:
        """Return the options that were set, as a playbook would write them. Passwords and tokens are hidden."""
        given = {}
        for name, field in type(self).model_fields.items():
            if name in self.model_fields_set and (value := getattr(self, name)) is not None:
                given[name] = _written(value, metavar_of(field))
        return given

    def as_flags(self) -> dict[str, object]:
        """Return the options that were set, as keyword arguments for `command_line`.

        A mapping becomes a list of NAME=VALUE texts. Passwords and tokens are hidden.
        """
        flags: dict[str, object] = {}
        for name, value in self.as_given().items():
            flags[name] = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else value
        return flags

    @classmethod
    def _explain(cls, error: Mapping[str, Any]) -> BadOption:
        """Return a BadOption for a pydantic error. Its message names the flag, and hides the passwords in URLs."""
        option = str(error["loc"][0]) if error["loc"] else None
        if option and error["type"] == "extra_forbidden":
            return BadOption(f"there is no option {option}.{did_you_mean(option, cls.model_fields)}", option)
        if error["type"] == "value_error":
            problem = str(error["ctx"]["error"])
        elif error["type"] == "missing":
            problem = "is required"
        else:
            problem = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
        return BadOption(hide_url_passwords(f"{flag(option)}: {problem}" if option else problem), option)


@dataclass(frozen=True)
class Metavar:
    """What stands for the value in --help."""

    word: str


def type_parts(annotation: Any) -> Iterator[Any]:
    """Yield a field's type, and every type and annotation inside it."""
    yield annotation
    if typing.get_origin(annotation) in (typing.Annotated, typing.Union, types.UnionType, tuple):
        for argument in typing.get_args(annotation):
            yield from type_parts(argument)


def metavar_of(field: FieldInfo) -> str:
    """Return the placeholder that --help shows for a field's value."""
    words = [part.word for part in (*type_parts(field.annotation), *field.metadata) if isinstance(part, Metavar)]
    return words[-1] if words else "VALUE"


def _written(value: Any, metavar: str) -> Any:
    """Return an option's value as a playbook would write it, with passwords and tokens hidden.

    `metavar` is the option's placeholder in --help. It tells a DURATION, a SIZE or a URL from other values.
    """
    if isinstance(value, tuple | list):
        return [_written(item, metavar) for item in value]
    if isinstance(value, Mapping):
        return {name: HIDDEN if is_secret(name) else _written(item, "") for name, item in value.items()}
    if isinstance(value, bytes):
        return show(value)
    if metavar == "DURATION":
        return exact_duration(value)
    if metavar == "SIZE":
        return exact_size(value)
    if metavar == "URL":  # the address of a chat holds its token
        return hide_url_passwords(value) if re.match(r"(rediss?|valkeys?|unix)://", value) else HIDDEN
    return value if isinstance(value, bool | int | float) else str(value)


def flag(field: str) -> str:
    """Return the flag of a field: --keep-last for keep_last."""
    return "--" + field.replace("_", "-")


def as_typed(default: str) -> Any:
    """Return the text unchanged, with the type Any, so that a field of any type can have a default such as "5s".

    The field parses that text like a user's input, and --help shows it as it is.
    """
    return default


def as_written(value: object) -> str:
    """Return a string, a number or a path as text. Raise ValueError for anything else, including a boolean.

    A number from a file keeps its spelling, so that key 010 is not key 8.
    """
    if value is None:
        raise ValueError("expected text, but this is null or empty. If you mean that as text, put it in quotes")
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise ValueError(f"expected text, but this reads as {type(value).__name__}; put it in quotes")
    return getattr(value, "written", None) or str(value)


def as_pairs(given: object) -> dict[str, Any]:
    """Return a dict from a mapping, or from one or more NAME=VALUE texts. Raise ValueError for anything else."""
    if isinstance(given, Mapping):
        return {str(name): value for name, value in given.items()}
    items = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, str) and "=" in item[1:] for item in items):
        raise ValueError("expected NAME=VALUE")
    return {name.strip(): value for name, _, value in (str(item).partition("=") for item in items)}


def _filled(value: object) -> str:
    """Return a string, a number or a path as text. Raise ValueError if it is empty, or is of another type."""
    if not (text := as_written(value)):
        raise ValueError("is empty")
    return text


def _name(value: object) -> bytes:
    """Return an option's value as the bytes of a key name. Raise ValueError for an empty text.

    Text in double quotes loses them, and its escapes are resolved. Bytes and Verbatim text are taken as they are.
    """
    if isinstance(value, Verbatim):
        return value.encode()
    return value if isinstance(value, bytes) else parse_name(_filled(value))


def _pattern(value: object) -> bytes:
    """Return an option's value as a glob for key names. Raise ValueError if it is empty or has an ambiguous range."""
    if not (pattern := _name(value)):
        raise ValueError("is empty")
    return unambiguous_glob(pattern)


def parse_count(value: object, least: int = 0) -> int:
    """Return a whole number, `least` or more, such as 1000 or 1_000. Raise ValueError for anything else."""
    text = as_written(value).strip()
    if not re.fullmatch(r"[0-9]+(_[0-9]{3})*", text) or len(text) > 18:
        raise ValueError(f"expected a whole number, {least} or more, not {text!r}")
    if int(text) < least:
        raise ValueError(f"must be at least {least}")
    return int(text)


def _positive(value: object) -> int:
    """Return an option's value as a whole number. Raise ValueError unless it is 1 or more."""
    return parse_count(value, least=1)


def _number(value: object) -> float:
    """Return an option's value as a finite number, or raise ValueError."""
    try:
        if math.isfinite(number := float(as_written(value))):
            return number
    except ValueError:
        pass
    raise ValueError(f"expected a number, not {value!r}")


def _duration(value: object) -> float:
    """Return the seconds in a timedelta, or in a text such as 5m. Raise ValueError for anything else."""
    return value.total_seconds() if isinstance(value, timedelta) else parse_duration(as_written(value))


def _period(value: object) -> float:
    """Return a duration in seconds, and raise ValueError unless it is longer than zero."""
    if (seconds := _duration(value)) <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def _listed(value: object) -> object:
    """Return a list as a tuple, and any other value as a tuple of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _reads(reader: Callable[[Any], object]) -> BeforeValidator:
    """Return a validator that parses an option's value with this function."""
    return BeforeValidator(reader)


_SCALAR = WithJsonSchema({"type": ["string", "number"]})
_STRING = WithJsonSchema({"type": "string"})

Text = Annotated[str, _reads(_filled), _SCALAR, Metavar("NAME")]
Url = Annotated[str, _reads(_filled), Metavar("URL")]
Name = Annotated[bytes, _reads(_name), _SCALAR, Metavar("NAME")]
Glob = Annotated[bytes, _reads(_pattern), _SCALAR, Metavar("GLOB")]
Count = Annotated[int, _reads(parse_count), Metavar("N")]
Positive = Annotated[int, _reads(_positive), Metavar("N")]
Number = Annotated[float, _reads(_number), Metavar("NUMBER")]
Size = Annotated[int, _reads(lambda value: parse_size(as_written(value))), _SCALAR, Metavar("SIZE")]
Duration = Annotated[float, _reads(_duration), _STRING, Metavar("DURATION")]
Period = Annotated[float, _reads(_period), _STRING, Metavar("DURATION")]
File = Annotated[Path, _reads(lambda value: Path(_filled(value)).expanduser()), _STRING, Metavar("FILE")]
Folder = Annotated[File, Metavar("DIR")]
Repeated = Annotated[tuple[T, ...], _reads(_listed)]


def to_bool(value: object) -> bool:
    """Read yes/no, true/false, on/off or 1/0, in any case. Raise ValueError for anything else."""
    word = str(value).strip().lower()
    if word not in ("yes", "true", "on", "1", "no", "false", "off", "0"):
        raise ValueError(f"expected yes or no, not {value!r}")
    return word in ("yes", "true", "on", "1")
