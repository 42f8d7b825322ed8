"""JSON objects as hashes, and back. No number is rounded on the way, and no text is changed."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

MAX_MEMBERS = 1000
_MOST_IN_A_SHAPE = 100  # members; a longer pattern takes more time to compile than it saves

_SPACE = r"[ \t\r\n]*"
_MEMBER = re.compile(rf'{_SPACE}([{{,]){_SPACE}"((?:[^"\\\x00-\x1f]++|\\.)*+)"{_SPACE}:{_SPACE}')
# Numbers stay text, so that 1.10 and a 20-digit id are not rounded.
_scan_value: Any = json.JSONDecoder(parse_int=str, parse_float=str).scan_once  # type: ignore[attr-defined]

# Most objects have no escapes and nest no deeper than a flat array. One findall reads those in half the time.
_TEXT = rb'[^"\\\x00-\x1f]*+'
_BARE = rb"-?+(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+(?:[eE][-+]?+[0-9]++)?+|true|false|null"
_ARRAY = rb'\[(?:(?:"%b"|%b)(?:, ?+(?!\])|(?=\])))*+\]' % (_TEXT, _BARE)
_VALUE = rb'"?+((?<=")%b(?=")|(?<!")(?:%b|%b)(?!"))"?+' % (_TEXT, _BARE, _ARRAY)
_SIMPLE_MEMBER = re.compile(
    rb'(?:\A\{|(?!\A), ?+)"(%b)": ?+%b(?:\}\Z|(?=,))' % (_TEXT, _VALUE)
    + rb"|(?s:.+)"  # anything else shows as a member without a name
)


class LayoutMismatch(ValueError):
    """A field that the layout has no place for."""


class Hashes(NamedTuple):
    """Many hashes in columns."""

    words: list[list[bytes]]  # of each: fields and values in turn, as HSET takes them
    spellings: list[bytes]


def hashes_of(values: Sequence[bytes]) -> Hashes:
    """Return JSON objects as hashes: for each, the words for HSET, and the bytes that its fingerprint is made of.

    Raise LayoutMismatch if a value cannot be a hash. It is three times as quick where all have the same members.
    """
    names = tuple(members_of(values[0]))
    is_regular = len(values) > 2 and 1 < len(names) <= _MOST_IN_A_SHAPE and names == tuple(members_of(values[-1]))
    if is_regular and (hashes := _shape(names).read(values)):
        return hashes
    objects = list(map(members_of, values))
    return Hashes([list(chain.from_iterable(members.items())) for members in objects], list(map(spelling, objects)))


class _Shape:
    """Reads the objects that have these members in this order, each with one match."""

    def __init__(self, names: Sequence[bytes]) -> None:
        """Compile the regex that reads a JSON object with these member names, and the format for its `spelling`."""
        members = (b'"%b": ?+%b' % (re.escape(name), _VALUE) for name in names)
        self._match = re.compile(rb"\{%b\}" % b", ?+".join(members)).fullmatch
        self._has_plain_names = all(re.fullmatch(_TEXT, name) for name in names)
        self._words = [word for name in names for word in (name, b"")]
        # The names alone decide the order of a spelling, so one format serves all objects.
        self._spelling = spelling(dict.fromkeys(names, b"\0")).replace(b"%", b"%%").replace(b"\0", b"%b")
        self._in_order = itemgetter(*sorted(range(len(names)), key=lambda index: names[index] + b"\xfe"))

    def read(self, values: Sequence[bytes]) -> Hashes | None:
        """Return these JSON objects as hashes, or None if the regex cannot read one of them.

        It reads only ASCII without escapes or nested objects, with exactly this shape's members in their order.
        """
        if not (self._has_plain_names and all(map(bytes.isascii, values))):
            return None
        rows = list(map(re.Match.groups, filter(None, map(self._match, values))))
        if len(rows) < len(values):
            return None
        words = [self._words.copy() for _ in rows]
        for own, row in zip(words, rows, strict=True):
            own[1::2] = row
        return Hashes(words, list(map(self._spelling.__mod__, map(self._in_order, rows))))


_shape = lru_cache(maxsize=64)(_Shape)


def members_of(value: bytes) -> dict[bytes, bytes]:
    """Return a JSON object's members. A string loses its quotes; anything else is the text that was written.

    Raise LayoutMismatch if the value is no JSON object, is empty, has too many members or has a name twice.
    """
    pairs = _SIMPLE_MEMBER.findall(value) if value.isascii() else []
    members = dict(pairs)
    return members if 0 < len(members) == len(pairs) <= MAX_MEMBERS and b"" not in members else _parse_object(value)


def _parse_object(value: bytes) -> dict[bytes, bytes]:
    """Return a JSON object's members, or raise LayoutMismatch if it is invalid, empty, too big or has a name twice."""
    members: dict[bytes, bytes] = {}
    at = found = 0
    try:
        text = value.decode()
        while (member := _MEMBER.match(text, at)) and (member[1] == "{") == (not found):
            name = member[2]
            start = member.end()
            parsed, at = _scan_value(text, start)
            name = json.loads(f'"{name}"') if "\\" in name else name
            members[name.encode()] = (parsed if type(parsed) is str else text[start:at]).encode()
            found += 1
    except (ValueError, StopIteration, RecursionError):
        raise LayoutMismatch("its value is not valid JSON in UTF-8") from None
    if not found or text[at:].strip(" \t\r\n") != "}":
        empty = re.fullmatch(rb"\s*\{\s*\}\s*", value)
        raise LayoutMismatch("a hash cannot be empty" if empty else "its value is not a JSON object")
    if len(members) < found:
        raise LayoutMismatch("its object has a name twice")
    if found > MAX_MEMBERS:
        raise LayoutMismatch(f"its object has more than the limit of {MAX_MEMBERS:,} members")
    return members


def bare_members(value: bytes) -> dict[bytes, bool]:
    """Return, for each member of a JSON object, whether it is written without quotes."""
    return {name.encode(): not isinstance(member, str) for name, member in json.loads(value, parse_int=float).items()}


def object_of(members: dict[bytes, bytes], bare: Mapping[bytes, bool]) -> bytes:
    """Return a hash as a JSON object. A hash has no types, so `bare` says which members go without quotes.

    Raise LayoutMismatch if the hash holds bytes that are not UTF-8.
    """
    order = {name: rank for rank, name in enumerate(bare)}
    try:
        written = [
            b"%b:%b" % (_json_string(name), text if bare.get(name) and _is_bare_json(text) else _json_string(text))
            for name, text in sorted(members.items(), key=lambda member: order.get(member[0], len(order)))
        ]
    except UnicodeDecodeError:
        raise LayoutMismatch("its target holds bytes that are not UTF-8, which JSON cannot") from None
    return b"{%b}" % b",".join(written)


def _json_string(text: bytes) -> bytes:
    """Return UTF-8 text as a quoted JSON string."""
    return json.dumps(text.decode(), ensure_ascii=False).encode()


def _is_bare_json(text: bytes) -> bool:
    """Return whether the text is a JSON value other than a string, and so can be written without quotes."""
    try:
        value = b'{"a":%b}' % text
        return members_of(value) == {b"a": text} and text not in (b"NaN", b"Infinity", b"-Infinity")
    except LayoutMismatch:
        return False


def spelling(members: dict[bytes, bytes]) -> bytes:
    """Return a hash as bytes that do not depend on the order of its fields. Fingerprints are made of these."""
    # We write only UTF-8, which has neither byte, so with the count no other hash can spell the same.
    return b"%d:%b" % (len(members), b"\xff".join(sorted(map(b"\xfe".join, members.items()))))
