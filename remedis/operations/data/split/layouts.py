"""Where each field of the source goes. Nothing here touches a server."""

import json
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain, count
from typing import Any, Literal, NamedTuple
from zlib import crc32

from remedis.keyspace.cluster import slot_of
from remedis.toolkit.keys.reading.elements import CollectionType

MAX_MEMBERS = 1000
Kind = Literal["json", "string", "prefix", "buckets"]
Content = bytes | dict[bytes, bytes]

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


class ProtectedTarget(LayoutMismatch):
    """A field's target is a key that no task may change."""


class Place(NamedTuple):
    """A target: a key, or a field of one."""

    key: bytes
    field: bytes | None  # None where the whole key belongs to one field of the source


@dataclass(frozen=True)
class Layout:
    """The rule that maps a field of the source to its target."""

    kind: Kind
    source: bytes
    head: bytes  # --into, before and after its *
    tail: bytes
    separator: bytes
    buckets: int
    retired: bytes
    type: CollectionType = "hash"  # of the source, and of the keys that its fields share
    protected: re.Pattern[bytes] | None = None

    @property
    def shares_keys(self) -> bool:
        return self.kind in ("prefix", "buckets")

    @property
    def pattern(self) -> bytes:
        return self.head + b"*" + self.tail

    def place(self, field: bytes) -> Place:
        inner = None
        if self.kind == "prefix":
            field, found, inner = field.partition(self.separator)
            if not (found and field):
                raise LayoutMismatch("its name has no prefix and separator")
        elif self.kind == "buckets":
            field, inner = b"%d" % (crc32(field) % self.buckets), field
        key = self.head + field + self.tail
        if key in (self.source, self.retired):
            raise LayoutMismatch("its target would be the source itself")
        if self.protected and self.protected.fullmatch(key):
            raise ProtectedTarget("redis_protect covers its target")
        return Place(key, inner)

    def is_protected(self, field: bytes) -> bool:
        """Return whether redis_protect covers a field's target."""
        try:
            self.place(field)
        except LayoutMismatch as misfit:
            return isinstance(misfit, ProtectedTarget)
        return False

    def own_keys(self, fields: list[bytes]) -> list[bytes]:
        """Return the key of each field's `place`, in a layout that shares none."""
        keys = [self.head + field + self.tail for field in fields]
        if self.protected or self.source in keys or self.retired in keys:
            return [self.place(field).key for field in fields]
        return keys

    def field_at(self, place: Place) -> bytes | None:
        """Return the field of the source whose target this is, if there can be one."""
        part = place.key[len(self.head) : len(place.key) - len(self.tail)]
        if place.field is not None:
            part = part + self.separator + place.field if self.kind == "prefix" else place.field
        try:
            return part if self.place(part) == place else None
        except LayoutMismatch:
            return None

    def content(self, value: bytes) -> Content:
        return members_of(value) if self.kind == "json" else value


def members_of(value: bytes) -> dict[bytes, bytes]:
    """Return a JSON object's members. A string loses its quotes; anything else is the text that was written."""
    pairs = _SIMPLE_MEMBER.findall(value) if value.isascii() else []
    members = dict(pairs)
    return members if 0 < len(members) == len(pairs) <= MAX_MEMBERS and b"" not in members else _parse_object(value)


def _parse_object(value: bytes) -> dict[bytes, bytes]:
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
    """Return a hash as a JSON object. A hash has no types, so `bare` says which members were no strings before."""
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
    return json.dumps(text.decode(), ensure_ascii=False).encode()


def _is_bare_json(text: bytes) -> bool:
    try:
        value = b'{"a":%b}' % text
        return members_of(value) == {b"a": text} and text not in (b"NaN", b"Infinity", b"-Infinity")
    except LayoutMismatch:
        return False


def fingerprint(content: Content) -> int:
    """Return a 64-bit digest of a value. Journals hold these, so the method must never change."""
    value = spelling(content) if isinstance(content, dict) else content
    return int.from_bytes(blake2b(value, digest_size=8).digest(), signed=True)


def fingerprints(values: Iterable[bytes]) -> list[int]:
    """Return the `fingerprint` of each value, in half the time."""
    digests = b"".join([blake2b(value, digest_size=8).digest() for value in values])
    return list(struct.unpack(f">{len(digests) // 8}q", digests))


def spelling(members: dict[bytes, bytes]) -> bytes:
    # We write only UTF-8, which has neither byte, so with the count no other hash can spell the same.
    return b"%d:%b" % (len(members), b"\xff".join(sorted(map(b"\xfe".join, members.items()))))


def retired_name(source: bytes) -> bytes:
    """Return the source's name after the cutover. It is in the same slot, so that RENAME works in a cluster."""
    suffix = b":remedis-retired"
    tags = chain([b"{%b}" % source, source], (b"{%d}%b" % (number, source) for number in count()))
    return next(name + suffix for name in tags if slot_of(name + suffix) == slot_of(source))
