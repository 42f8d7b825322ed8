"""What a stream holds beside its entries: its IDs, its groups and their pending entries."""

from typing import Any

from remedis.archive.format import Batch
from remedis.keyspace.conditional import ConditionalWrite
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.info import as_dict
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.removal.key_removal import NextBatch, RemovalBatch
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after

_PENDING_PAGE = 500


def last_batch(keyspace: ReadOnlyKeyspace, key: bytes) -> NextBatch:
    """Return the batch that archives an emptied stream's IDs and groups and unlinks it. None if it is gone."""
    (exists,) = yield [("EXISTS", key)]
    if not exists:
        return None
    stream, listed = yield from read_state(keyspace, key)
    write = ConditionalWrite(key, [(("XLEN", key), 0), (("XINFO", "GROUPS", key), listed)], [keyspace.unlink(key)])
    return RemovalBatch(write, 0, 0, Batch(key, "stream", 0, [], stream=stream, empties=True), last=True)


def read_state(keyspace: ReadOnlyKeyspace, key: bytes) -> Reads[tuple[dict[str, Any], list[Any]]]:
    """Read a stream's IDs, counters, groups and pending entries. Return (that state, the raw XINFO GROUPS reply).

    The state is a dict in the form that an archive keeps.
    """
    info, listed = yield [("XINFO", "STREAM", key), ("XINFO", "GROUPS", key)]
    groups = []
    for group in map(as_dict, listed):
        (consumers,) = yield [("XINFO", "CONSUMERS", key, group["name"])]
        pending: list[Any] = []
        while True:
            start = id_after(pending[-1][0]) if pending else b"-"
            (page,) = yield [("XPENDING", key, group["name"], start, "+", _PENDING_PAGE)]
            pending += pending_items(page, keyspace.primary_of(key).now_ms())
            if len(page) < _PENDING_PAGE or page[-1][0] == MAX_ID:
                break
        groups.append(
            {
                "name": group["name"],
                "last_delivered_id": group["last-delivered-id"],
                "entries_read": group.get("entries-read"),
                "consumers": [as_dict(consumer)["name"] for consumer in consumers],
                "pending": pending,
            }
        )
    about = as_dict(info)
    stream = {
        "last_id": about["last-generated-id"],
        "entries_added": about.get("entries-added"),
        "groups": groups,
    }
    if about.get("max-deleted-entry-id", b"0-0") != b"0-0":
        stream["max_deleted_id"] = about["max-deleted-entry-id"]
    if "idmp-duration" in about:
        fields = {"duration": "idmp-duration", "maxsize": "idmp-maxsize", "producers": "pids-tracked"}
        stream["idempotence"] = {name: about[field] for name, field in fields.items()}
    return stream, listed


def pending_items(page: list[Any], now_ms: int) -> list[Any]:
    """Return XPENDING's entries with the time of delivery in place of the idle time, or with 0 after XNACK."""
    return [[entry, consumer, now_ms - idle if idle >= 0 else 0, times] for entry, consumer, idle, times in page]
