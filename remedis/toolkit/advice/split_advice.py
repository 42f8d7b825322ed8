"""The layout that fits a big key, by a look at some of its fields."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from remedis.core.errors import CommandError
from remedis.keyspace.keyspace import Readable
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.values import ValueReader

_SAMPLE = 200  # fields
_BUCKET = 100  # elements; a key of up to 128 small ones is kept in a compact encoding
_COMPACT = 64  # bytes
_MOST_IN_A_PREFIX = 50  # different endings, which then look like the names of attributes


class SplitAdvice(NamedTuple):
    """The options of a split, and why."""

    options: dict[str, object]
    reason: str


def advise_split(where: Readable, key: bytes, kind: str, length: int) -> SplitAdvice:
    """Return the `split` task's options that suit a key, such as `into` and `layout`, and the reason.

    Only a hash is read, for a sample of its fields.
    """
    items: list[Any] = []
    if kind == "hash":
        with suppress(ElementTooLarge, CommandError):
            for page in islice(ValueReader(where).pages(key, kind), 4):
                items += page[: _SAMPLE - len(items)]
    options, reason = choose_layout(items, kind, length)
    return SplitAdvice({"into": key.replace(b"*", b"_") + b":*", **options}, reason)


def choose_layout(items: Sequence[Any], kind: str, length: int) -> SplitAdvice:
    """Return the options of a split that suit a key of the type `kind` with `length` elements, and the reason.

    `items` is a sample of a hash's (field, value) pairs.
    JSON objects get the layout json, fields such as `id:name` get prefix, and small values get buckets.
    Any other hash gets string. A set or a sorted set always gets buckets.
    """
    in_buckets = {"layout": "buckets", "buckets": max(2, int(float(f"{length / _BUCKET:.1g}")))}
    if kind != "hash":
        return SplitAdvice(in_buckets, "a set or a sorted set is split by buckets")
    if items and all(_is_object(value) for _, value in items):
        return SplitAdvice({"layout": "json"}, "its values are JSON objects")
    for separator in (b":", b".", b"|", b"/"):
        parts = [name.partition(separator) for name, _ in items]
        endings = {ending for _, _, ending in parts}
        if all(prefix and found for prefix, found, _ in parts) and 1 < len(endings) <= min(
            _MOST_IN_A_PREFIX, len(parts) // 2
        ):
            options: dict[str, object] = {"layout": "prefix", "separator": None if separator == b":" else separator}
            return SplitAdvice(options, f"its fields are an id, a {separator.decode()} and one of a few names")
    if items and all(len(name) <= _COMPACT and len(value) <= _COMPACT for name, value in items):
        return SplitAdvice(in_buckets, "its values are small, and would take far more memory as keys of their own")
    return SplitAdvice({"layout": "string"}, "its values are large, and have no structure")


def _is_object(value: bytes) -> bool:
    """Return whether the value is a JSON object that is not empty."""
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return False
    return isinstance(parsed, dict) and bool(parsed)
