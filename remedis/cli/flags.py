"""Flags made from the fields of a model, and a strict reading of the command line."""

import inspect
import re
import shutil
import textwrap
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from remedis.core.errors import UsageError
from remedis.core.options import Options, flag, metavar_of, type_parts
from remedis.core.text import did_you_mean

ALIASES = {
    "-i": "--inventory",
    "-l": "--limit",
    "-C": "--check",
    "--dry": "--check",
    "-e": "--var",
    "--extra-vars": "--var",
    "-t": "--tags",
}
_NEVER_A_VALUE = ("-i", "-C")
# Double quotes around a backslash are redis-cli's form of a binary name, and stay.
_PAIR = re.compile(r"""\s*(\w+)=(?:'([^']*)'|"([^"\\]*)"|("[^"]*"|(?:\{\{.*?\}\}|[^\s'"])*+))(?:\s+|$)""")


@dataclass(frozen=True)
class Flag:
    """One field of a model, as a flag."""

    field: str
    metavar: str  # empty for a switch
    repeatable: bool
    help: str
    choices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The flag as it is typed, such as --keep-last."""
        return flag(self.field)

    @property
    def usage(self) -> str:
        """The flag with the placeholder of its value."""
        return f"{self.name} {self.metavar}".rstrip()


JSON = Flag("json", "", False, "Print one JSON document on standard output, and nothing else there.")
YES = Flag("yes", "", False, "This command asks nothing; it takes the flag so that a script can give it to any.")


def flags_of(model: type[Options]) -> list[Flag]:
    """Return one Flag for each field of a model, with its placeholder, its choices, and help that names its default."""
    found = []
    for name, field in model.model_fields.items():
        parts = [*type_parts(field.annotation), *field.metadata]
        choices = next((typing.get_args(part) for part in parts if typing.get_origin(part) is Literal), ())
        metavar = "" if field.annotation is bool else "|".join(choices) or metavar_of(field)
        repeatable = any(typing.get_origin(part) in (tuple, dict) for part in parts)
        text = field.description or ""
        if not field.is_required() and field.default not in (None, False, (), {}):
            text = f"{text.removesuffix('.')} (default: {field.default})."
        found.append(Flag(name, metavar, repeatable, text, choices))
    return found


def parse(
    words: Sequence[str], flags: Sequence[Flag], positional: str | None, ends_at: Callable[[str], bool]
) -> tuple[dict[str, Any], list[str]]:
    """Return the flags' values by field, and the unread words from the next task's name on.

    `positional` is the field that takes a word without a flag. `ends_at` says whether a word names a task.
    Raise UsageError for an unknown flag, a missing value, a stray word, or a single value that is given twice.
    """
    by_name = {flag.name: flag for flag in flags if flag.field != positional}
    takes_words = any(flag.repeatable and flag.field == positional for flag in flags)
    given: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        name = ALIASES.get(name, name)
        if word == "--":
            raise UsageError("arguments after -- are not taken; remove the --")
        # A command's own words may start with a dash, as -1 and -inf do.
        if positional and takes_words and not name.startswith("--") and (positional in given or word[:1] != "-"):
            given.setdefault(positional, []).append(word)
            continue
        if not word.startswith("-") and positional and positional not in given:
            given[positional] = word
            continue
        if not word.startswith("-"):
            if ends_at(word):
                return given, [word, *rest]
            raise _stray_word(given)
        if name not in by_name:
            hint = did_you_mean(name, by_name)
            raise UsageError(f"there is no flag {name}.{hint or ' See --help.'}")
        _store(by_name[name], value if equals else None, rest, given)
        if name == "--var" and not word.startswith(name):
            given["var"][-1:] = _pairs_in(given["var"][-1])
    return given, []


def _pairs_in(text: str) -> list[str]:
    """Return each NAME=VALUE in the value of -e, as Ansible reads "a=1 b='x y'". Other text stays whole."""
    if not text or _PAIR.sub("", text):
        return [text]
    return [f"{name}={''.join(value)}" for name, *value in _PAIR.findall(text)]


def _store(known: Flag, value: str | None, rest: Iterator[str], given: dict[str, Any]) -> None:
    """Store one flag's value in `given`. Raise UsageError for a missing, unwanted or repeated value.

    `value` is what stood after an =. Without one, a flag that needs a value takes the next word from `rest`.
    """
    if not known.metavar:
        if value is not None:
            raise UsageError(f"{known.name} takes no value")
        given[known.field] = True
        return
    if value is None:
        value = next(rest, "--")
        if value.startswith("--") or value in _NEVER_A_VALUE:
            raise UsageError(f"{known.name} needs a value: {known.usage}")
    if known.repeatable:
        given[known.field] = [*given.pop(known.field, []), value]
    elif known.field in given:
        raise UsageError(f"{known.name} is given twice")
    else:
        given[known.field] = value


def _stray_word(given: dict[str, Any]) -> UsageError:
    """Return the error for a word that belongs to no flag.

    The word is not repeated, since it may be half of a password.
    """
    if not given:
        return UsageError("a stray word. Each value follows its flag, as hosts follow --limit; see --help.")
    last = flag(next(reversed(given)))
    return UsageError(f"a stray word after {last}. Quote a pattern, and repeat a flag for each of its values.")


def describe(flags: Sequence[Flag]) -> str:
    """Return the flags with their help, in two columns for --help."""
    lines = []
    for known in flags:
        short = [alias for alias, name in ALIASES.items() if name == known.name and len(alias) == 2]
        usage = "  " + ", ".join([known.usage, *short])
        wrapped = textwrap.wrap(known.help, _width() - 27, break_on_hyphens=False)
        lines += [usage] if len(usage) > 25 else [usage.ljust(27) + wrapped.pop(0)]
        lines += [" " * 27 + line for line in wrapped]
    return "\n".join(lines)


def documentation(model: type[Options]) -> str:
    """Return a model's docstring, without its indentation."""
    return inspect.cleandoc(model.__doc__ or "")


def refilled(text: str) -> str:
    """Return the text with each paragraph wrapped to the terminal's width."""
    return "\n\n".join(textwrap.fill(part, _width(), break_on_hyphens=False) for part in text.split("\n\n"))


def _width() -> int:
    """Return the width for help texts: the terminal's, within 60 to 110 columns."""
    return max(60, min(shutil.get_terminal_size().columns, 110))
