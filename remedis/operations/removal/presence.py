"""Whether an archived batch is on the server: for a run that was cut off, and for restore."""

from typing import Any

from remedis.archive.format import Batch
from remedis.fleet.keyspace import Keyspace
from remedis.server.wire import Command

_SLICE = 256


def compare(keyspace: Keyspace, batch: Batch, expired_by: int = 0) -> tuple[int, int]:
    """How many of the items of a hash, set, sorted set, stream or string are missing, and how many differ.

    A field whose TTL ended by `expired_by` is not missed.
    """
    key, missing, different = batch.key, 0, 0
    if batch.type == "string":
        (value,), piece = batch.items, _SLICE * 1024
        same = keyspace.call("STRLEN", key) == len(value) and all(
            keyspace.call("GETRANGE", key, start, start + piece - 1) == value[start : start + piece]
            for start in range(0, len(value), piece)
        )
        return 0, int(not same)
    for start in range(0, len(batch.items), _SLICE):
        items = batch.items[start : start + _SLICE]
        for item, found in zip(items, keyspace.pipeline([_probe(batch, item) for item in items]), strict=True):
            if found in (None, 0, []):
                missing += not (batch.type == "hash" and len(item) > 2 and item[2] <= expired_by)
            elif batch.type == "zset":
                different += float(found) != float(item[1])
            elif batch.type != "set":
                different += found != ([item] if batch.type == "stream" else item[1])
    return missing, different


def still_there(keyspace: Keyspace, batch: Batch) -> bool:
    """Whether a batch in doubt was not removed. Where that cannot be told it counts as removed, which loses nothing."""
    if keyspace.call("TYPE", batch.key).decode() != batch.type:
        return False
    if batch.type == "list":
        return list_holds(keyspace, batch)
    return compare(keyspace, batch) == (0, 0)


def list_holds(keyspace: Keyspace, batch: Batch) -> bool:
    """Whether the items are where they were when the list had `batch.length` elements."""
    count, length = len(batch.items), batch.length
    # Counted from its own end, a place stays put under pushes to the other end, and the other way round.
    if batch.side == "head":
        spans = [(0, count - 1), (-length, count - length - 1)]
    else:
        spans = [(-count, -1), (length - count, length - 1)]
    now, at_end = keyspace.pipeline([("LLEN", batch.key), ("LRANGE", batch.key, *spans[0])])
    if at_end == batch.items:
        return not batch.repeats or now == length
    return bool(now > length and keyspace.call("LRANGE", batch.key, *spans[1]) == batch.items)


def _probe(batch: Batch, item: Any) -> Command:
    if batch.type == "set":
        return ("SISMEMBER", batch.key, item)
    if batch.type == "stream":
        return ("XRANGE", batch.key, item[0], item[0])
    return ("HGET" if batch.type == "hash" else "ZSCORE", batch.key, item[0])
