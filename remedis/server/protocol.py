"""Commands and replies, and packing commands in bulk."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import hiredis

Argument = bytes | str | int | float
Command = tuple[Argument, ...]

_MANY_WORDS = 100
_pack_command: Any = hiredis.pack_command


class ErrorReply(Exception):
    """An error as one reply among a pipeline's."""

    @property
    def code(self) -> str:
        """The error's first word, such as OOM."""
        return str(self).partition(" ")[0]


@dataclass(frozen=True, slots=True)
class Request:
    """Packed commands that are sent together."""

    packed: bytes
    count: int
    kinds: Sequence[Command]  # the start of at least one command of each name

    @classmethod
    def of(cls, commands: Sequence[Command]) -> "Request":
        """Return a request with these commands packed in Redis's wire protocol."""
        is_long = len(commands) == 1 and len(commands[0]) > _MANY_WORDS
        return cls(pack_long(commands[0]) if is_long else pack(commands), len(commands), commands)

    @classmethod
    def for_each(cls, prefix: Command, keys: Sequence[bytes], suffix: Command) -> "Request":
        """Return a request of `*prefix, key, *suffix` for each key."""
        return cls(pack_each(prefix, keys, suffix), len(keys), [prefix])


def pack(commands: Iterable[Command]) -> bytes:
    """Return the commands in Redis's wire protocol."""
    return b"".join(map(_pack_command, commands))


def pack_long(command: Command) -> bytes:
    """Return one command of many words in Redis's wire protocol, in half the time that hiredis takes."""
    words = [word if type(word) is bytes else _as_bytes(word) for word in command]
    lengths = list(map(len, words))
    headers = {length: b"\r\n$%d\r\n" % length for length in set(lengths)}
    parts = [b"\r\n"] * (2 * len(words) + 2)
    parts[0] = b"*%d" % len(words)
    parts[1:-1:2] = map(headers.__getitem__, lengths)
    parts[2::2] = words
    return b"".join(parts)


def _as_bytes(word: Argument) -> bytes:
    """Return one word of a command as bytes. A string or a number is encoded as text."""
    return str(word).encode() if isinstance(word, str | int | float) else word


def pack_each(prefix: Command, keys: Sequence[bytes], suffix: Command = ()) -> bytes:
    """Return `*prefix, key, *suffix` for each key in Redis's wire protocol. This is far faster than hiredis."""
    if not keys:
        return b""
    head, tail = (_pack_command(part).partition(b"\n")[2] if part else b"" for part in (prefix, suffix))
    start = b"*%d\r\n%b" % (len(prefix) + 1 + len(suffix), head)
    end = b"\r\n" + tail
    lengths = list(map(len, keys))
    before_key = {length: b"%b%b$%d\r\n" % (end, start, length) for length in set(lengths)}
    parts = [end] * (2 * len(keys) + 1)
    parts[:-1:2] = map(before_key.__getitem__, lengths)
    parts[1::2] = keys
    parts[0] = parts[0].removeprefix(end)
    return b"".join(parts)
