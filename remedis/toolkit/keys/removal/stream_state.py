"""What a stream holds beside its entries: its IDs, its groups and their pending entries."""

from typing import Any

from remedis.archive.format import Batch
from remedis.core.text import show
from remedis.keyspace.conditional import ConditionalWrite
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.info import as_dict
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.removal.key_removal import NextBatch, RemovalBatch
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after

MOST_CONSUMERS = 10_000  # XINFO CONSUMERS lists them all at once, at about 0.4 µs each
_PENDING_PAGE = 500


class TooManyConsumers(ElementTooLarge):
    """A group's consumers cannot be listed without a stall. Like an element, their list cannot be divided."""

    def __init__(self, key: bytes, group: bytes, consumers: int) -> None:
        """Explain that listing so many consumers of this group needs --allow-stall."""
        super().__init__(key, 0)
        self.cause = f"listing the {consumers:,} consumers of {show(group)} stalls the server; add --allow-stall"
        self.code = "would-stall"
        self.args = (f"{show(key)}: {self.cause}",)


def last_batch(keyspace: ReadOnlyKeyspace, key: bytes, *, allow_stall: bool) -> NextBatch:
    """Return the batch that archives an emptied stream's IDs and groups and unlinks it. None if it is gone."""
    (exists,) = yield [("EXISTS", key)]
    if not exists:
        return None
    stream, listed = yield from read_state(keyspace, key, allow_stall=allow_stall)
    write = ConditionalWrite(key, [(("XLEN", key), 0), (("XINFO", "GROUPS", key), listed)], [keyspace.unlink(key)])
    return RemovalBatch(write, 0, 0, Batch(key, "stream", 0, [], stream=stream, empties=True), last=True)


def read_state(
    keyspace: ReadOnlyKeyspace, key: bytes, *, allow_stall: bool = False, with_consumers: bool = True
) -> Reads[tuple[dict[str, Any], list[Any]]]:
    """Read a stream's IDs, counters, groups and pending entries. Return (that state, the raw XINFO GROUPS reply).

    The state is a dict in the form that an archive keeps. Without `with_consumers`, its lists of consumers are empty.
    Raise TooManyConsumers if listing them would stall the server, unless `allow_stall`.
    """
    info, listed = yield [("XINFO", "STREAM", key), ("XINFO", "GROUPS", key)]
    groups = []
    for group in map(as_dict, listed):
        consumers: list[Any] = []
        if with_consumers:
            if group["consumers"] > MOST_CONSUMERS and not allow_stall:
                raise TooManyConsumers(key, group["name"], group["consumers"])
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
    """Return XPENDING's entries as [id, consumer, time of delivery in Unix ms, number of deliveries].

    The time is `now_ms` less the idle time, or 0 for an entry that XNACK has handed back.
    """
    return [[entry, consumer, now_ms - idle if idle >= 0 else 0, times] for entry, consumer, idle, times in page]
