"""The commands that put archived items back. None of them replaces a value that is there."""

from collections.abc import Iterator
from typing import Any

from remedis.archive.format import Batch
from remedis.fleet.guarded import in_slices
from remedis.fleet.keyspace import Keyspace
from remedis.operations.removal.strings import BYTES_PER_ELEMENT
from remedis.server.wire import Argument, Command


def size_of(item: Any) -> int:
    if isinstance(item, list):
        return sum(map(size_of, item))
    return len(item) if isinstance(item, bytes) else 0


def weight_of(item: Any) -> int:
    return 1 + size_of(item) // BYTES_PER_ELEMENT


def in_push_order(batch: Batch) -> list[Any]:
    return batch.items[::-1] if batch.side == "head" else batch.items


def additions(batch: Batch, items: list[Any]) -> list[Command]:
    """`items` are some of the batch's, in push order."""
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
    return [("HPEXPIREAT", key, item[2], "FIELDS", 1, item[0]) for item in items if len(item) > 2]


def stream_state(keyspace: Keyspace, key: bytes, stream: dict[str, Any]) -> Iterator[Command]:
    """Groups, consumers, pending entries and the last ID, for a stream whose entries are back."""
    counts_reads = keyspace.offers("xgroup|create")  # subcommands and read counters both came with 7.0
    if not stream["groups"]:  # the only way to make an empty stream
        yield ("XGROUP", "CREATE", key, "remedis", 0, "MKSTREAM")
        yield ("XGROUP", "DESTROY", key, "remedis")
    added: tuple[Argument, ...] = ("ENTRIESADDED", stream["entries_added"])
    for group in stream["groups"]:
        yield ("XGROUP", "CREATE", key, group["name"], group["last_delivered_id"], "MKSTREAM")
    if stream["last_id"] != b"0-0":
        yield ("XSETID", key, stream["last_id"], *(added if counts_reads and stream["entries_added"] else ()))
    for group in stream["groups"]:
        name, read = group["name"], group["entries_read"]
        if counts_reads and read is not None:  # after XSETID, since it is capped at the entries added
            yield ("XGROUP", "SETID", key, name, group["last_delivered_id"], "ENTRIESREAD", read)
        if keyspace.offers("xautoclaim"):  # it came with CREATECONSUMER
            yield from (("XGROUP", "CREATECONSUMER", key, name, consumer) for consumer in group["consumers"])
        for entry_id, consumer, delivered_at, deliveries in group["pending"]:
            claim = ("TIME", delivered_at, "RETRYCOUNT", deliveries, "FORCE", "JUSTID")
            yield ("XCLAIM", key, name, consumer, 0, entry_id, *claim)
