"""Putting back the consumer groups and pending entries that were taken from a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from remedis.archive.reader import ArchivedKey, Part
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.framework.events import Effect, Event, Progress, Tally
from remedis.keyspace.keyspace import Keyspace
from remedis.operations.data.restore.context import RestoreContext
from remedis.operations.data.restore.journal import RestorePoint
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.removal.groups import read_groups
from remedis.toolkit.keys.transfer.streams import group_creation, pending_writes


@dataclass
class GroupRestore:
    """One group of one stream."""

    entry: ArchivedKey
    group: dict[str, Any]  # as its newest batch describes it
    parts: list[Part]
    exists: bool

    def effects(self) -> list[Effect]:
        """Return a Change that names the restored consumer group, and a Tally of one key.

        If the group exists already, the Change names only its pending entries.
        """
        name = f"group {show(self.group['name'])}"
        return [
            Change(show(self.entry.key), None, f"pending entries of {name}" if self.exists else name),
            Tally(keys=1),
        ]


def plan_groups(restore: RestoreContext, entry: ArchivedKey) -> Iterator[GroupRestore | Event]:
    """Yield a GroupRestore for each archived consumer group of a stream that is to be put back.

    For a group that is back already, yield a count. For one that cannot come back, yield a warning.
    """
    key = entry.key
    keyspace = restore.keyspace
    if keyspace.call("TYPE", key) != b"stream":
        yield Finding("changed-since", "warning", show(key), "its groups are not restored, since the stream is gone")
        return
    existing = {group.name for group in run_reads(keyspace, read_groups(key))}
    for group, parts in _by_group(restore, entry):
        name = group["name"]
        was_dropped = parts[0].empties
        mark = restore.journal.for_group(name).mark(entry)
        mark = mark if mark and mark.newest == parts[0].number else None
        if name in existing and mark and mark.done:
            yield Tally(present_keys=1)
        elif name in existing and was_dropped and not (mark or parts[0].in_doubt):
            yield Finding(
                "changed-since", "warning", show(key), f"group {show(name)} exists again, and is left as it is"
            )
        elif name in existing and not mark and not _any_message_left(restore, key, parts):
            message = f"the pending entries of group {show(name)} cannot come back, since their messages are gone"
            yield Finding("stream-state-lost", "warning", show(key), message)
        elif name in existing or was_dropped:
            yield GroupRestore(entry, group, parts, name in existing)
        else:
            yield Finding("changed-since", "warning", show(key), f"group {show(name)} has been dropped since")


def restore_group(work: GroupRestore, restore: RestoreContext, keyspace: Keyspace) -> Iterator[Event]:
    """Create one consumer group if it is missing, put back its pending entries, and record that in the journal.

    Yield progress, and a warning for pending entries whose messages are gone.
    Raise Failure before a batch that would not fit below maxmemory.
    It waits until the replicas have the writes.
    """
    key = work.entry.key
    name = work.group["name"]
    journal = restore.journal.for_group(name)
    mark = RestorePoint(work.parts[0].number)
    journal.save(work.entry, mark)
    if not work.exists:
        keyspace.pipeline(list(group_creation(keyspace, key, work.group)), allow=("BUSYGROUP",))
    refused = 0
    for part in work.parts:
        batch = restore.reader.batch(part)
        writes = pending_writes(keyspace, key, {**(batch.stream or {}), "pending": batch.items})
        for commands in restore.group_batches(key, writes):
            refused += keyspace.pipeline(commands).count([])
            yield Progress(f"groups of {show(key)}", so_far=work.effects())
    keyspace.await_replicas()
    mark.done = True
    journal.save(work.entry, mark)
    if refused:
        message = f"group {show(name)} is back without {count(refused, 'pending entry')}, whose messages are gone"
        yield Finding("stream-state-lost", "warning", show(key), message)
    yield Progress(f"groups of {show(key)}", so_far=work.effects())


def _by_group(restore: RestoreContext, entry: ArchivedKey) -> Iterable[tuple[dict[str, Any], list[Part]]]:
    """Return a stream's archived consumer groups, each as its newest description and its batches, newest first.

    The batches of an earlier group that had the same name and was dropped are left out.
    """
    found: dict[bytes, tuple[dict[str, Any], list[Part]]] = {}
    complete = set()
    for part in entry.groups:
        group = restore.reader.batch(part).stream or {}
        if part.empties and group["name"] in found:
            complete.add(group["name"])
        if group["name"] not in complete:
            found.setdefault(group["name"], (group, []))[1].append(part)
    return found.values()


def _any_message_left(restore: RestoreContext, key: bytes, parts: list[Part]) -> bool:
    """Return whether the stream still has the message of any pending entry in the archived batches `parts`.

    No command makes an entry pending without its message. A batch's newest entry is the last to be trimmed.
    """
    for part in parts:
        for newest, *_ in restore.reader.batch(part).items[-1:]:
            if run_reads(restore.keyspace, restore.presence.values.next_entries(key, newest, newest, 1, ids_only=True)):
                return True
    return False
