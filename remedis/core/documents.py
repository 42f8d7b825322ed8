"""Files that people write: text, and YAML read as Ansible reads it, with line numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from remedis.core.errors import UsageError
from remedis.core.units import format_size

MAX_FILE_SIZE = 32 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000  # counted with every alias expanded
CHARACTERS_PER_VALUE = 32  # so that a long text counts as many values

_BOOLEANS = {
    spelling: meaning
    for words, meaning in (("yes true on", True), ("no false off", False))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,60}|0[0-7_]{1,60}|0x[0-9a-fA-F][0-9a-fA-F_]{0,60})")
_FLOAT = re.compile(r"[-+]?[0-9][0-9_]*\.[0-9_]*([eE][-+][0-9]+)?")
_TAGS = {"!unsafe", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_INVISIBLE = "[\u00a0\u202f\u3000\u200b\u2060\ufeff]"
# What a web page or a word processor leaves in text, where it looks like YAML's own spaces and quotes.
_PASTED = {
    "a no-break or zero-width space": re.compile(rf"(\A|:|\A-){_INVISIBLE}|{_INVISIBLE}\Z"),
    "curly quotes": re.compile("\\A[\u2018\u201c\u201e].*[\u2019\u201c\u201d]\\Z"),
}


class _Spelt:
    """A number that remembers its spelling: the password 0123 is not 83."""

    written: str

    @classmethod
    def spelt(cls, value: float, written: str) -> Self:
        """Return a number that remembers how it was written."""
        number = cls(value)  # type: ignore[call-arg]
        number.written = written
        return number

    def __str__(self) -> str:
        """Return the number as it was written in the file, such as 0123."""
        return self.written


class Integer(_Spelt, int):
    """A whole number from a file."""


class Float(_Spelt, float):
    """A decimal number from a file."""


class Unsafe(str):
    """Text that is never rendered as a template."""


class Constants(list[Any]):
    """A list of scalars without a template, which need not be searched for one each time that it is used."""


def sequence(items: list[Any]) -> list[Any]:
    """Return the list, marked as Constants if no item can hold a template."""
    constant = all("{" not in item if isinstance(item, str) else isinstance(item, int | float) for item in items)
    return Constants(items) if constant else items


@dataclass(frozen=True)
class Vaulted:
    """A value encrypted by ansible-vault."""

    text: str


class Map(dict[str, Any]):
    """A mapping that knows where it and its keys were written."""

    def __init__(self, path: Path, line: int) -> None:
        """Start an empty mapping that was written at this line of the file `path`."""
        super().__init__()
        self.path = path
        self.line = line
        self.lines: dict[str, int] = {}

    def place(self, key: str | None = None) -> str:
        """Return `file:line` for a key of the mapping, or else for the mapping itself."""
        return f"{self.path}:{self.lines.get(key or '', self.line)}"


def read_text(path: Path) -> str:
    """Return a file's text. Raise UsageError if it is unreadable, too large, not UTF-8, or holds NUL bytes."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it again with the encoding UTF-8") from None
    if len(text) > MAX_FILE_SIZE:
        raise UsageError(f"{path} is larger than the limit of {format_size(MAX_FILE_SIZE)}")
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes; save it again with the encoding UTF-8")
    return text


def parse_yaml(text: str, path: Path, warnings: list[str] | None = None) -> Any:
    """Return the value of a YAML document. Raise UsageError if it is invalid, too large or nested too deeply.

    A likely mistake, such as a repeated key, is added to `warnings`. Without that list, it is an error too.
    """
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    # The parser would take minutes to count that far.
    if text.count("\n") + text.count(",") > MAX_VALUES:
        raise UsageError(f"{path}: more lines and commas than the limit of {MAX_VALUES:,} values")
    try:
        return _Builder(YAML(typ="safe", pure=True).parse(text), path, warnings).document()
    except MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a password.
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        line = error.problem_mark.line + 1
        for number, near in enumerate(text.split("\n", line)[:line], 1):
            if number >= line - 1 and re.search(_INVISIBLE, near):
                hint = f"; line {number} has a no-break or zero-width space"
        raise UsageError(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise UsageError(f"{path}:{line}: not valid YAML: {str(error).splitlines()[0]}") from None
    except (AssertionError, OverflowError, ValueError):  # how the parser meets a bad %YAML line or escape
        raise UsageError(f"{path}: not valid YAML: a bad %YAML version, or a bad \\u or \\U in double quotes") from None


class _Builder:
    """Builds values from parser events, so that a limit strikes before memory is spent."""

    def __init__(self, events: Iterator[Any], path: Path, warnings: list[str] | None) -> None:
        """Start on a file's events. Likely mistakes go to `warnings`, or raise UsageError if that is None."""
        self.events = events
        self.path = path
        self.warnings = warnings
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its size and its height
        self.deepest = 0
        self.size = 0

    def document(self) -> Any:
        """Return the value of the one YAML document, or None. Raise UsageError for a second that is not empty."""
        value = None
        for event in self.events:
            if _kind(event) == "DocumentStart":
                found = self.value(next(self.events), 0)
                if found is not None and value is not None:
                    raise self.error(event, "a second YAML document starts here; a file holds only one")
                value = value if found is None else found
        return value

    def value(self, event: Any, depth: int, unsafe: bool = False) -> Any:
        """Build and return the value that starts at this event, and remember it if it has an anchor.

        It reads the events of nested values too. Raise UsageError for an unknown tag or alias, or at a size limit.
        `unsafe` says that the value is inside an !unsafe tag, so its text is never rendered as a template.
        """
        kind = _kind(event)
        size_before = self.size
        deepest_before = self.deepest
        if kind == "Alias":
            if event.anchor not in self.anchors:
                raise self.error(event, "an alias without an anchor; quote text that starts with *")
            value, size, height = self.anchors[event.anchor]
            self.grow(event, size, depth + height)
            return value
        self.deepest = 0
        self.grow(event, 1, depth)
        tag = event.tag or ""
        unsafe |= tag == "!unsafe"
        if tag in ("!vault", "!vault-encrypted") and kind == "Scalar":
            value = Vaulted(event.value)
        elif tag and tag not in _TAGS:
            raise self.error(event, "an unknown YAML tag; quote text that starts with !")
        elif kind == "Scalar":
            value = self.scalar(event, tag)
            value = Unsafe(value) if unsafe and isinstance(value, str) else value
        elif kind == "SequenceStart":
            value = sequence([self.value(item, depth + 1, unsafe) for item in self.until("SequenceEnd")])
        else:
            value = self.mapping(event, depth + 1, unsafe)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - size_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return value

    def mapping(self, start: Any, depth: int, unsafe: bool) -> Map:
        """Build the mapping that begins at the event `start`, with its << merges.

        A repeated key is a warning, or a UsageError if no warnings are collected.
        `depth` is its level of nesting. With `unsafe`, its text is never rendered as a template.
        """
        mapping = Map(self.path, start.start_mark.line + 1)
        merged: list[Any] = []
        for event in self.until("MappingEnd"):
            if _kind(event) != "Scalar":
                raise self.error(event, "a key must be plain text; quote a value that starts with {{")
            key, value = self.text(event), self.value(next(self.events), depth, unsafe)
            if key == "<<" and not event.style:
                merged += value if isinstance(value, list) else [value]
                continue
            if key in mapping:
                self.doubt(event, f"{key} is already set on line {mapping.lines[key]}", "; the later one wins")
            mapping[key] = value
            mapping.lines[key] = event.start_mark.line + 1
        for source in merged:
            if not isinstance(source, Map):
                raise self.error(start, "<< merges mappings only")
            for key in [key for key in source if key not in mapping]:
                mapping[key], mapping.lines[key] = source[key], source.lines[key]
        return mapping

    def text(self, event: Any) -> str:
        """Return a scalar's text, and count its length against the limit on the document's size.

        Pasted curly quotes or invisible spaces give a warning, or a UsageError if no warnings are collected.
        """
        text: str = event.value
        self.grow(event, len(text) // CHARACTERS_PER_VALUE, 0)
        if text.isascii():
            return text
        for what, pasted in _PASTED.items():
            if not event.style and pasted.search(text):
                self.doubt(event, f"YAML reads {what} as part of the text; retype it, or put it in straight quotes")
        # JSON writes an emoji as two escapes, which the parser leaves apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def scalar(self, event: Any, tag: str) -> Any:
        """Return a YAML scalar as a text, a number, a boolean or None, by the rules that Ansible follows."""
        text = self.text(event)
        if tag.endswith((":str", "!unsafe")) or (event.style and not tag):
            return text
        if text in ("", "~", "null", "Null", "NULL"):
            return None
        digits = text.replace("_", "")
        if _INTEGER.fullmatch(text):
            octal = re.match(r"[-+]?0[0-7]", digits)
            return Integer.spelt(int(digits, 8 if octal else 0), text)
        if _FLOAT.fullmatch(text):
            return Float.spelt(float(digits), text)
        return _BOOLEANS.get(text, text)

    def until(self, end: str) -> Iterator[Any]:
        """Yield the parser's events up to the next one of the kind `end`, which is dropped."""
        while _kind(event := next(self.events)) != end:
            yield event

    def grow(self, event: Any, size: int, depth: int) -> None:
        """Add `size` to the count of values and note the depth. Raise UsageError if either is past its limit."""
        self.size += size
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.size > MAX_VALUES:
            raise self.error(event, f"more than the limit of {MAX_VALUES:,} values, with aliases expanded")

    def doubt(self, event: Any, problem: str, outcome: str = "") -> None:
        """Warn of a likely mistake, or raise UsageError if the caller collects no warnings.

        `outcome` is added to the warning only, such as "; the later one wins".
        """
        if self.warnings is None:
            raise self.error(event, problem)
        self.warnings.append(f"{self.error(event, problem)}{outcome}")

    def error(self, event: Any, problem: str) -> UsageError:
        """Return an error that names the file and the line of an event."""
        return UsageError(f"{self.path}:{event.start_mark.line + 1}: {problem}")


def _kind(event: object) -> str:
    """Return the kind of a YAML event, such as 'MappingEnd'."""
    return type(event).__name__.removesuffix("Event")
