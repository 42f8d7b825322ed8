"""The types of keys, and how long a key is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from remedis.keyspace.keyspace import Readable
from remedis.server.pacing import Batches
from remedis.toolkit.keys.reading.round_trips import ask_each

LENGTH_COMMANDS = {
    "list": "LLEN",
    "zset": "ZCARD",
    "hash": "HLEN",
    "set": "SCARD",
    "stream": "XLEN",
    "string": "STRLEN",
}
UNITS = {
    "list": "elements",
    "zset": "members",
    "hash": "fields",
    "set": "members",
    "stream": "entries",
    "string": "bytes",
}
TYPE_NAMES = {"zset": "sorted set"}


def is_module_type(kind: str) -> bool:
    """Return whether a reply of TYPE names a module's type. A module decides for itself how UNLINK frees its values."""
    return kind not in (*LENGTH_COMMANDS, "array", "none")


class KeyInfo(NamedTuple):
    """A key, its type ('none' if it is gone) and its length (None if that was not read, or its type has none)."""

    key: bytes
    type: str
    length: int | None


def describe(where: Readable, batches: Batches, keys: Sequence[bytes], *, lengths: bool = True) -> list[KeyInfo]:
    """Return each key's type and, with `lengths`, its length.

    Reading the lengths resets the keys' idle times before Redis 7.2. Reading the types never does.
    A key that is gone, or that changes its type between the two reads, has the type 'none'.
    """
    types = [(kind or b"none").decode() for kind in ask_each(where, batches, ("TYPE",), keys)]
    found: dict[bytes, Any] = {}
    if lengths:
        for kind in LENGTH_COMMANDS.keys() & types:
            alike = [key for key, its_type in zip(keys, types, strict=True) if its_type == kind]
            found.update(zip(alike, ask_each(where, batches, (LENGTH_COMMANDS[kind],), alike), strict=True))
    replaced = {key for key, length in found.items() if length is None}
    return [
        KeyInfo(key, "none" if key in replaced else kind, found.get(key)) for key, kind in zip(keys, types, strict=True)
    ]
