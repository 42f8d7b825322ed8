"""Redis's glob patterns, for names that are matched here and not on a server."""

import os
import re
from collections.abc import Iterable, Sequence

from remedis.core.text import show

_TOKEN = re.compile(rb"\\.|\[\^?(?:\\.|[^\]])*\]?|.", re.DOTALL)
_CLASS_ITEM = re.compile(rb"\\(.)|([^\]])-(.)|([^\]])", re.DOTALL)


def compile_glob(pattern: bytes) -> re.Pattern[bytes]:
    """Return a regular expression whose `fullmatch` matches the same keys as this glob does in SCAN's MATCH.

    That holds for any pattern that `unambiguous_glob` accepts.
    """
    pieces = [b""]
    for token in _TOKEN.findall(pattern):
        if token == b"*":
            pieces.append(b"")
        else:
            pieces[-1] += _one_byte(token)
    if len(pieces) == 1:
        return re.compile(pieces[0], re.DOTALL)
    # Atomic groups keep a pattern with many stars from backtracking exponentially.
    middle = b"".join(b"(?>.*?%b)" % piece for piece in pieces[1:-1])
    return re.compile(pieces[0] + middle + b".*" + pieces[-1], re.DOTALL)


def unambiguous_glob(pattern: bytes) -> bytes:
    """Return the glob unchanged. Raise ValueError if a server may misread a [range] in it.

    That is a range whose hyphen comes before ] or a backslash, as in [a-], or one with only one end in ASCII.
    """
    for token in _TOKEN.findall(pattern):
        if not token.startswith(b"["):
            continue
        for _, low, high, _ in _CLASS_ITEM.findall(token[1:].removeprefix(b"^")):
            if high in (b"]", b"\\"):
                raise ValueError(
                    f"in {show(pattern)}, Redis reads -{high.decode()} as the end of a range; "
                    "for a hyphen, put it first, as in [-a-z_]"
                )
            # The server compares C chars, which are signed on x86 and unsigned on ARM.
            if low.isascii() != high.isascii():
                raise ValueError(
                    f"in {show(pattern)}, a range has only one end in ASCII; servers differ on what that matches"
                )
    return pattern


def escape_glob(literal: bytes) -> bytes:
    """Return a glob that matches only this name, with a backslash before each special character."""
    return re.sub(rb"[*?\[\]\\]", rb"\\\g<0>", literal)


def _one_byte(token: bytes) -> bytes:
    """Return the regular expression for a glob token that matches one byte: ?, a [class] or a literal."""
    if token == b"?":
        return b"."
    if not token.startswith(b"["):
        return re.escape(token[-1:])
    negated = token.startswith(b"[^")
    members: set[int] = set()
    for escaped, low, high, single in _CLASS_ITEM.findall(token[1 + negated :]):
        ends = escaped or single or low + high
        members.update(range(min(ends), max(ends) + 1))
    if negated:
        members = set(range(256)) - members
    return b"[%b]" % b"".join(b"\\x%02x" % member for member in members) if members else b"(?!)"


def compile_globs(patterns: Iterable[bytes]) -> re.Pattern[bytes]:
    """Return one regular expression, for `fullmatch`, that stands for any of the globs. With none, nothing matches."""
    return re.compile(b"|".join(compile_glob(pattern).pattern for pattern in patterns) or b"(?!)", re.DOTALL)


def covering_glob(patterns: Sequence[bytes]) -> bytes:
    """Return one SCAN pattern that matches every key that any of these patterns matches, and possibly more keys."""
    if len(set(patterns)) == 1:
        return patterns[0]
    literal_starts = [re.split(rb"[*?\[\\]", pattern, maxsplit=1)[0] for pattern in patterns]
    return (os.path.commonprefix(literal_starts) or b"") + b"*"  # noqa: RUF071
