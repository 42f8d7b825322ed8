"""Putting back what a stream holds beside its entries, and naming what could not be."""

from collections.abc import Iterator
from typing import Any

from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.info import as_dict
from remedis.server.protocol import Command
from remedis.toolkit.keys.stream_ids import id_order


def missing_groups(keyspace: ReadOnlyKeyspace, key: bytes, stream: dict[str, Any]) -> list[Any]:
    """Return the consumer groups of an archived or copied stream that the server's stream lacks."""
    there = {as_dict(group)["name"] for group in keyspace.call("XINFO", "GROUPS", key)}
    return [group for group in stream["groups"] if group["name"] not in there]


def stream_writes(
    keyspace: ReadOnlyKeyspace, key: bytes, stream: dict[str, Any], groups: list[Any]
) -> Iterator[Command]:
    """Yield the commands that give a stream the last ID and counters in `stream`, and then make these groups.

    Its entries must be written already. The groups get their consumers and pending entries. A missing key is created.
    """
    about = as_dict(keyspace.call("XINFO", "STREAM", key)) if keyspace.call("EXISTS", key) else {}
    if not about:  # the only way to make an empty stream
        yield ("XGROUP", "CREATE", key, "remedis", 0, "MKSTREAM")
        yield ("XGROUP", "DESTROY", key, "remedis")
    if stream["last_id"] != b"0-0" and id_order(about.get("last-generated-id", b"0-0")) <= id_order(stream["last_id"]):
        counters = {"ENTRIESADDED": stream["entries_added"], "MAXDELETEDID": stream.get("max_deleted_id")}
        known = [word for pair in counters.items() if _counts_reads(keyspace) and pair[1] for word in pair]
        yield ("XSETID", key, stream["last_id"], *known)
    idempotence = stream.get("idempotence")
    if idempotence and keyspace.offers("xcfgset"):
        duration, size = idempotence["duration"], idempotence["maxsize"]
        if (duration, size) != (about.get("idmp-duration"), about.get("idmp-maxsize")):
            yield ("XCFGSET", key, "IDMP-DURATION", duration, "IDMP-MAXSIZE", size)
    for group in groups:
        yield from group_creation(keyspace, key, group)  # after XSETID, which caps its counter
        yield from pending_writes(keyspace, key, group)


def group_creation(keyspace: ReadOnlyKeyspace, key: bytes, group: dict[str, Any]) -> Iterator[Command]:
    """Yield the commands that create a consumer group at its old position."""
    yield ("XGROUP", "CREATE", key, group["name"], group["last_delivered_id"], "MKSTREAM")
    read = group["entries_read"] if _counts_reads(keyspace) else None
    counter = () if read is None else ("ENTRIESREAD", read)
    # A worker may have made the group first, at the stream's end.
    yield ("XGROUP", "SETID", key, group["name"], group["last_delivered_id"], *counter)


def _counts_reads(keyspace: ReadOnlyKeyspace) -> bool:
    """Return whether the server keeps a group's count of entries read."""
    return keyspace.offers("xgroup|create")  # subcommands and read counters both came with 7.0


def lost_state(keyspace: ReadOnlyKeyspace, key: bytes, stream: dict[str, Any]) -> Iterator[str]:
    """Compare a restored stream with its saved state `stream`, and yield a phrase for each thing that it lacks.

    Those are pending entries, their XNACK marks, the max-deleted-entry-id, and the ids of idempotent producers.
    """
    pending = {group["name"]: group["pending"] for group in map(as_dict, keyspace.call("XINFO", "GROUPS", key))}
    if any(pending.get(group["name"], 0) < len(group["pending"]) for group in stream["groups"]):
        yield "some pending entries, whose messages had been deleted or have been acknowledged since"
    released = (_was_released(group, entry) for group in stream["groups"] for entry in group["pending"])
    if not keyspace.offers("xnack") and any(released):
        yield "the XNACK of some pending entries, which now belong to a consumer with an empty name"
    if stream.get("max_deleted_id") and not keyspace.offers("xgroup|create"):
        yield "its max-deleted-entry-id"
    if stream.get("idempotence", {}).get("producers"):
        yield "the ids of its idempotent producers, which no command reads, so a message sent again is added again"


def pending_writes(keyspace: ReadOnlyKeyspace, key: bytes, group: dict[str, Any]) -> Iterator[Command]:
    """Yield the commands that put back a group's consumers and its pending entries."""
    name = group["name"]
    if keyspace.offers("xautoclaim"):  # it came with CREATECONSUMER
        yield from (("XGROUP", "CREATECONSUMER", key, name, consumer) for consumer in group["consumers"])
    for entry in group["pending"]:
        entry_id, consumer, delivered_at, deliveries = entry
        if _was_released(group, entry) and keyspace.offers("xnack"):
            yield ("XNACK", key, name, "FAIL", "IDS", 1, entry_id, "RETRYCOUNT", deliveries, "FORCE")
        else:
            claim = ("TIME", delivered_at, "RETRYCOUNT", deliveries, "FORCE", "JUSTID")
            yield ("XCLAIM", key, name, consumer, 0, entry_id, *claim)


def _was_released(group: dict[str, Any], entry: list[Any]) -> bool:
    """Return whether XNACK has left a pending entry without a consumer."""
    return entry[1] == b"" and (not entry[2] or b"" not in group["consumers"])


def group_changes(
    keyspace: ReadOnlyKeyspace, key: bytes, wanted: dict[str, Any], held: dict[str, Any]
) -> Iterator[Command]:
    """Yield the commands that turn a stream's groups from the state `held`, which it has now, into `wanted`."""
    there = {group["name"]: group for group in held["groups"]}
    for group in wanted["groups"]:
        name = group["name"]
        old = there.pop(group["name"], None)
        if old is None:
            yield from group_creation(keyspace, key, group)
            yield from pending_writes(keyspace, key, group)
            continue
        read = ("ENTRIESREAD", group["entries_read"]) if _counts_reads(keyspace) and group["entries_read"] else ()
        yield ("XGROUP", "SETID", key, name, group["last_delivered_id"], *read)
        before = {entry[0]: (entry[1], entry[3]) for entry in old["pending"]}
        changed = [entry for entry in group["pending"] if before.pop(entry[0], None) != (entry[1], entry[3])]
        yield from pending_writes(keyspace, key, {**group, "pending": changed})
        yield from (("XACK", key, name, entry_id) for entry_id in before)
        for consumer in set(old["consumers"]).difference(group["consumers"]):
            yield ("XGROUP", "DELCONSUMER", key, name, consumer)
    yield from (("XGROUP", "DESTROY", key, name) for name in there)
