"""Where each field of the source goes. Nothing here touches a server."""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain, count
from typing import Literal, NamedTuple
from zlib import crc32

from remedis.keyspace.cluster import slot_of
from remedis.operations.data.split.json_objects import LayoutMismatch, members_of, spelling
from remedis.toolkit.keys.reading.elements import CollectionType

Kind = Literal["json", "string", "prefix", "buckets"]
Content = bytes | dict[bytes, bytes]
_BLANK_HASHER = blake2b(digest_size=8)  # copying one is quicker than making one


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
        """Whether several fields go into one target key."""
        return self.kind in ("prefix", "buckets")

    @property
    def pattern(self) -> bytes:
        """The pattern of the targets' names."""
        return self.head + b"*" + self.tail

    def place(self, field: bytes) -> Place:
        """Return a field's target: its key, and its name within that key (None if it has the whole key).

        Raise LayoutMismatch if it has none, or that key is the source or is protected.
        """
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
        """Return each field's target key, in a layout where each field has a key of its own.

        Raise LayoutMismatch if one would be the source or a protected key.
        """
        keys = [self.head + field + self.tail for field in fields]
        if self.protected or self.source in keys or self.retired in keys:
            return [self.place(field).key for field in fields]
        return keys

    def field_at(self, place: Place) -> bytes | None:
        """Return the name of the source's field that the layout maps to `place`, or None if it maps none there."""
        part = place.key[len(self.head) : len(place.key) - len(self.tail)]
        if place.field is not None:
            part = part + self.separator + place.field if self.kind == "prefix" else place.field
        try:
            return part if self.place(part) == place else None
        except LayoutMismatch:
            return None

    def content(self, value: bytes) -> Content:
        """Return what a field's target is to hold: the members of the JSON object in the json layout, or else `value`.

        Raise LayoutMismatch if the json layout cannot make a hash of the value.
        """
        return members_of(value) if self.kind == "json" else value


def fingerprint(content: Content) -> int:
    """Return a 64-bit digest of a value, or of a hash's fields in any order.

    Journals hold these, so the method must never change.
    """
    value = spelling(content) if isinstance(content, dict) else content
    return int.from_bytes(blake2b(value, digest_size=8).digest(), signed=True)


def fingerprints(values: Iterable[bytes]) -> list[int]:
    """Return the `fingerprint` of each value. It takes half the time of calling that function for each."""
    digests = []
    for value in values:
        hasher = _BLANK_HASHER.copy()
        hasher.update(value)
        digests.append(hasher.digest())
    return list(struct.unpack(f">{len(digests)}q", b"".join(digests)))


def retired_name(source: bytes) -> bytes:
    """Return the source's name after the cutover. It is in the same slot, so that RENAME works in a cluster."""
    suffix = b":remedis-retired"
    tags = chain([b"{%b}" % source, source], (b"{%d}%b" % (number, source) for number in count()))
    return next(name + suffix for name in tags if slot_of(name + suffix) == slot_of(source))
