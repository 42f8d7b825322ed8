"""Key names as text that is safe to print and can be pasted back."""

import re
import shlex
from collections.abc import Iterable, Sequence

from remedis.core.secrets import HIDDEN as HIDDEN
from remedis.core.secrets import hide_secrets

_ESCAPES = {0x5C: "\\\\", 0x22: '\\"', 0x0A: "\\n", 0x0D: "\\r", 0x09: "\\t", 0x07: "\\a", 0x08: "\\b"}
_UNESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"a": b"\a", b"b": b"\b"}
_QUOTED = re.compile(rb'"((?:[^"\\]|\\.)*)"', re.DOTALL)
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_PLAIN = re.compile(rb"[!#-~]*")
_URL_SECRET = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]*")


def quote(name: bytes, also: bytes = b"") -> str:
    """Return a name in redis-cli's quoted form. The characters in `also` are escaped too."""
    body = "".join(_ESCAPES.get(b) or (chr(b) if 0x20 <= b < 0x7F and b not in also else f"\\x{b:02x}") for b in name)
    return f'"{body}"'


def show(name: bytes) -> str:
    """Return a key name as plain text, or in redis-cli's quoted form if it could be misread.

    A name is quoted if it is empty, is not printable UTF-8, has a space at either end, or starts with a double quote.
    """
    text = name.decode(errors="surrogateescape")
    plain = text and text.isprintable() and text == text.strip() and not text.startswith('"')
    return text if plain else quote(name)


def show_all(names: Sequence[bytes]) -> list[str]:
    """Return `show` of each name. It is quick for a page of plain ASCII, which is the usual case."""
    if names and all(names) and _PLAIN.fullmatch(b"".join(names)):
        return b" ".join(names).decode().split(" ")
    return [show(name) for name in names]


class Verbatim(str):
    """Text from a server that is in quotes of its own. As a key's name, it keeps them."""


def parse_name(text: str) -> bytes:
    """Return the bytes of a key name, undoing `show`. Escapes are resolved only if the text is in double quotes."""
    raw = text.encode(errors="surrogateescape")  # UTF-8 whatever the locale, as in `show`
    if not (quoted := _QUOTED.fullmatch(raw)):
        return raw
    return _ESCAPE.sub(
        lambda escape: bytes([int(escape[1], 16)]) if escape[1] else _UNESCAPES.get(escape[2], escape[2]),
        quoted[1],
    )


def printable(text: str) -> str:
    """Return text that is safe to print: unprintable characters are escaped, and known secrets become stars."""
    text = hide_secrets(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def hide_url_passwords(text: str) -> str:
    """Return the text with stars for each URL's login (user name and password), and for each `password=` value."""
    return _URL_SECRET.sub(lambda secret: f"{HIDDEN}@" if secret[0].endswith("@") else HIDDEN, text)


class CommandLine(str):
    """A remedis command for a shell, which remembers what it was made of."""

    task: str
    flags: dict[str, object]


def command_line(task: str, /, *positional: str, **flags: object) -> CommandLine:
    """Return a `remedis` command that can be pasted. None and False leave a flag out; a list repeats it."""
    given = {name: value for name, value in flags.items() if value is not None and value is not False and value != []}
    words = ["remedis", task, *map(shlex.quote, positional)]
    for name, values in given.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if value is True:
                words.append(flag)
            else:
                text = show(value) if isinstance(value, bytes) else str(value)
                words.append(flag + ("=" if text.startswith("-") else " ") + shlex.quote(text))
    line = CommandLine(" ".join(words))
    line.task = task
    line.flags = given
    return line


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return ' Did you mean X?' with the closest known word, or '' if none is close."""
    import difflib

    by_folded = {name.lower(): name for name in known}
    closest = difflib.get_close_matches(word.lower(), by_folded, n=1)
    return f" Did you mean {by_folded[closest[0]]}?" if closest else ""


def count(number: int, noun: str) -> str:
    """Return a number with its noun: '1 key', '2,000 keys', '3 entries'."""
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def singular(unit: str) -> str:
    """Return a unit as it reads after 1: 'entry' for 'entries', 'field carried over' for 'fields carried over'."""
    return re.sub(r"^(\w+?)(ies|s)\b", lambda noun: noun[1] + "y" * (noun[2] == "ies"), unit) if unit != "ms" else unit


def is_secret(name: str) -> bool:
    """Return whether the name of a variable or a setting suggests a password or a token."""
    return bool(re.search(r"pass(?!ed|es|ive|ing)|auth$|secret|token|(^|_)pwd?$", name, re.IGNORECASE))


def first_few(items: Sequence[str], most: int = 3) -> str:
    """Return the start of a list in words: 'a, b, c, and 4 more'."""
    listed = ", ".join(items[:most])
    return f"{listed}, and {len(items) - most:,} more" if len(items) > most else listed
