"""The commands that put archived items back. None of them replaces a value that is there."""

from collections.abc import Sequence
from typing import Any

from remedis.archive.format import Batch
from remedis.keyspace.conditional import in_slices
from remedis.server.protocol import Command


def in_push_order(batch: Batch) -> list[Any]:
    """Return a batch's items in the order in which to push them back: reversed if they left a list's head."""
    return batch.items[::-1] if batch.side == "head" else batch.items


def additions(batch: Batch, items: Sequence[Any]) -> list[Command]:
    """Return the commands that add `items` to the batch's key, such as RPUSH or HSETNX. None overwrites a value.

    `items` are some of the batch's, in the order that `in_push_order` gives.
    """
    key = batch.key
    match batch.type:
        case "list":
            return in_slices(("LPUSH" if batch.side == "head" else "RPUSH", key), items)
        case "set":
            return in_slices(("SADD", key), items)
        case "zset":
            return in_slices(("ZADD", key, "NX"), [part for member, score in items for part in (score, member)], 2)
        case "hash":
            return [("HSETNX", key, item[0], item[1]) for item in items]
        case "stream":
            return [("XADD", key, entry_id, *fields) for entry_id, fields in items]
    return [("SET", key, items[0], "NX")]


def field_ttls(key: bytes, items: list[Any]) -> list[Command]:
    """Return the commands that give hash fields their archived TTLs, one for each field that has one."""
    return [("HPEXPIREAT", key, item[2], "FIELDS", 1, item[0]) for item in items if len(item) > 2]
