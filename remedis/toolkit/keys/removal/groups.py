"""Removals of consumer groups, and of pending entries whose message is gone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from remedis.archive.format import GROUP, Batch
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.keyspace.conditional import ConditionalWrite, in_slices
from remedis.keyspace.keyspace import Keyspace
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.round_trips import Reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.key_removal import KeyRemoval, NextBatch, RemovalBatch
from remedis.toolkit.keys.removal.presence import Presence
from remedis.toolkit.keys.removal.stream_state import MOST_CONSUMERS, pending_items
from remedis.toolkit.keys.selection.idle import may_be_newly_promoted
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after, id_order


class ConsumerGroup(NamedTuple):
    """A consumer group, as XINFO GROUPS has it."""

    name: bytes
    pending: int
    last_delivered_id: bytes
    entries_read: int | None
    consumers: int


def read_groups(key: bytes) -> Reads[list[ConsumerGroup]]:
    """Read a stream's consumer groups, and return them."""
    (listed,) = yield [("XINFO", "GROUPS", key)]
    return [
        ConsumerGroup(
            group["name"], group["pending"], group["last-delivered-id"], group.get("entries-read"), group["consumers"]
        )
        for group in map(as_dict, listed)
    ]


def judge_group(
    server: ReadOnlyServer, reader: ValueReader, key: bytes, group: ConsumerGroup, seconds: float, now_ms: int
) -> Reads[bool | None]:
    """Return True if no consumer has used the group for `seconds`, False if one has, and None if that is unknown.

    It goes by the consumers' idle times, or else by the age of the first undelivered entry at server time `now_ms`.
    """
    if group.consumers > MOST_CONSUMERS:
        return None
    someone_waits = _has_blocked_reader(server)  # first, so that one who blocks meanwhile shows as a recent consumer
    (listed,) = yield [("XINFO", "CONSUMERS", key, group.name)]
    consumers = [as_dict(consumer) for consumer in listed]
    if any(consumer["idle"] < seconds * 1000 for consumer in consumers):
        return False
    # Since Redis 7.2, a read that finds nothing counts too. But a consumer's idle time grows while it is blocked.
    # And no replica hears of such a read, so a promoted one does not know of it.
    if consumers and "inactive" in consumers[0] and not (someone_waits or may_be_newly_promoted(server, seconds)):
        return True
    # Otherwise only an entry that has waited all this time shows that nobody asks.
    if group.last_delivered_id == MAX_ID:
        return None
    unread = yield from reader.next_entries(key, id_after(group.last_delivered_id), b"+", 1, ids_only=True)
    return True if unread and id_order(unread[0][0])[0] <= now_ms - seconds * 1000 else None


def _has_blocked_reader(server: ReadOnlyServer) -> bool:
    """Return whether a client may be waiting in XREADGROUP. No command tells for which group."""
    clients = server.info("clients")
    # Since Redis 7.2 this counts the keys that XREADGROUP waits for, and not those of BLPOP or XREAD.
    return clients.get("total_blocking_keys_on_nokey", clients.get("blocked_clients")) != "0"


@dataclass
class _PendingRemoval(KeyRemoval):
    """What the removals from a stream's groups share. Its elements are pending entries, and the groups themselves."""

    groups: list[bytes] = field(default_factory=list)  # those still to work on

    @property
    def unit(self) -> str:
        """Always 'pending entries', as the name of what it removes."""
        return "pending entries"

    @property
    def frees_values(self) -> bool:
        """Always false: the stream's entries stay."""
        return False

    def outcome(self, batch: RemovalBatch, replies: list[Any]) -> tuple[int, int]:
        """Return (removed, left), counted in pending entries and groups, from the replies to XACK or XGROUP DESTROY."""
        return sum(replies), batch.length - sum(replies)

    def removed_after_lost_reply(self, batch: RemovalBatch) -> int | None:
        """Return the batch's count if the server shows that it was carried out despite a lost reply, or else None."""
        described = Batch(self.key, GROUP, 0, batch.items, stream={"name": self.groups[0]})
        return None if Presence(self.keyspace).holds(described) else batch.count

    def _current_group(self) -> Reads[ConsumerGroup | None]:
        """Return the first of `groups` that still exists, or None. Those that have gone are taken off that list."""
        found = {group.name: group for group in (yield from read_groups(self.key))}
        self.groups = [name for name in self.groups if name in found]
        return found[self.groups[0]] if self.groups else None

    def _next_group(self) -> RemovalBatch:
        """Take the first group off `groups`, and return an empty batch, which is the last if no group is left."""
        del self.groups[0]
        return RemovalBatch(ConditionalWrite(self.key, (), ()), 0, self.length, last=not self.groups)

    def _pending(self, group: ConsumerGroup, most: int) -> Reads[list[Any]]:
        """Read a group's next `most` pending entries, each as [id, consumer, delivery time, count].

        They start at the id in `cursor`, or at the first one if that is empty.
        """
        (page,) = yield [("XPENDING", self.key, group.name, self.cursor or b"-", "+", most)]
        return pending_items(page, self.keyspace.primary_of(self.key).now_ms())

    def _acknowledge(
        self, group: ConsumerGroup, items: list[Any], guards: Sequence[tuple[Command, Any]] = ()
    ) -> RemovalBatch:
        """Return the batch that acknowledges these pending entries, if the guards hold.

        It sends XACK, and carries the entries with their group's description for the archive.
        """
        writes = in_slices(("XACK", self.key, group.name), [item[0] for item in items])
        archived = Batch(self.key, GROUP, self.length, items, stream=_description(group)) if items else None
        return RemovalBatch(ConditionalWrite(self.key, guards, writes), len(items), self.length, archived, items=items)


@dataclass
class OrphanRemoval(_PendingRemoval):
    """Acknowledges the pending entries whose message is gone. No id comes back, so this needs no guard."""

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Return a batch that acknowledges pending entries without a message, or None after the last group.

        It looks at up to `most` pending entries from the cursor on. At a group's end, it goes on to the next group.
        """
        if not (group := (yield from self._current_group())):
            return None
        if self.cursor == MAX_ID or not (pending := (yield from self._pending(group, most))):
            return self._next_group()
        entries = yield from reader.next_entries(self.key, pending[0][0], pending[-1][0], most, ids_only=True)
        # The read may have stopped early, so it says nothing about what comes after its last entry.
        seen_up_to = entries[-1][0] if entries else pending[-1][0]
        present = {entry[0] for entry in entries}
        seen = [item for item in pending if id_order(item[0]) <= id_order(seen_up_to)]
        batch = self._acknowledge(group, [item for item in seen if item[0] not in present])
        batch.weight, batch.cursor = len(pending), MAX_ID if seen_up_to == MAX_ID else id_after(seen_up_to)
        return batch


@dataclass
class GroupRemoval(_PendingRemoval):
    """Drops groups. XGROUP DESTROY frees a pending list on the command thread, so that is emptied first."""

    idle: float | None = None  # seconds for which a group must still be unused
    dropped: list[bytes] = field(default_factory=list)

    def next_batch(self, reader: ValueReader, most: int) -> NextBatch:
        """Return a batch that acknowledges a group's pending entries, destroys it, or skips it with a finding.

        A group is skipped if it is in use again, or has so many consumers that freeing them would stall the server.
        The group is destroyed once it has no pending entries. Return None if no group is left.
        """
        if not (group := (yield from self._current_group())):
            return None
        if group.consumers > MOST_CONSUMERS and not reader.budget.allow_stall:
            message = f"listing and freeing the {group.consumers:,} consumers of {show(group.name)} stalls the server"
            self.findings.append(Finding("would-stall", "critical", show(self.key), f"{message}; add --allow-stall"))
            return self._next_group()
        # A delivery or an acknowledgement changes this summary, so a group that wakes up is looked at again.
        read_summary: Command = ("XPENDING", self.key, group.name)
        (summary,) = yield [read_summary]
        guards = [(read_summary, summary)] if self.idle or self.archiving else []
        server = self.keyspace.primary_of(self.key)
        if self.idle and not (yield from judge_group(server, reader, self.key, group, self.idle, server.now_ms())):
            message = f"group {show(group.name)} is in use again, and stays"
            if self.removed:
                message += ", without the pending entries that had gone by then"
            self.findings.append(Finding("changed-meanwhile", "warning", show(self.key), message))
            return self._next_group()
        if pending := (yield from self._pending(group, most)):
            return self._acknowledge(group, pending, guards)
        (consumers,) = yield [("XINFO", "CONSUMERS", self.key, group.name)]
        description = _description(group, [as_dict(consumer)["name"] for consumer in consumers])
        write = ConditionalWrite(self.key, guards, [("XGROUP", "DESTROY", self.key, group.name)])
        return RemovalBatch(write, 1, self.length, Batch(self.key, GROUP, 0, [], stream=description, empties=True))

    def after_write(self, keyspace: Keyspace, batch: RemovalBatch) -> None:
        """Move a group from `groups` to `dropped` if this batch has destroyed it. Set `done` if none is left."""
        if batch.count and not batch.items:
            self.dropped.append(self.groups.pop(0))
            self.done |= not self.groups


def _description(group: ConsumerGroup, consumers: Sequence[bytes] = ()) -> dict[str, Any]:
    """Return a group as an archive keeps it: its name, last delivered id, entries read and consumers' names."""
    return {
        "name": group.name,
        "last_delivered_id": group.last_delivered_id,
        "entries_read": group.entries_read,
        "consumers": list(consumers),
    }
