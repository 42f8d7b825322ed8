"""Checks that look inside streams and sets, for what applications leave behind."""

from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event, Progress
from remedis.operations.diagnose.doctor.check import CheckContext
from remedis.operations.diagnose.doctor.sample import KeySample, SampledKey
from remedis.toolkit.advice.queues import shape_of
from remedis.toolkit.keys.families import family_of
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.groups import ConsumerGroup, judge_group, read_groups
from remedis.toolkit.keys.stream_ids import MAX_ID, id_after

_MOST_STREAMS = 100  # of a sample's keys, that are looked into
_MOST_GROUPS = 100  # of each stream
_MOST_SETS = 20
_MANY_ENTRIES = 1000
_MEMBERS = 100  # looked at in each set
_LEAST_SET_SIZE = 4096  # bytes
_IN_USE = 30  # seconds since a key was last used


def streams(check: CheckContext) -> Iterator[Event]:
    """Yield findings for consumer groups that no longer read, and for pending entries whose message is gone.

    Raise Failure if a stream was skipped to keep its idle time.
    It looks at the largest sampled streams of a primary, and raises NotApplicable on a replica.
    """
    unread = 0
    for sample in check.each_sample():
        reader = ValueReader(sample.server)
        for key in sample.largest(_MOST_STREAMS, "stream"):
            if not _may_read(check, sample, key):
                unread += 1
            elif sample.server.call("TYPE", key.name) == b"stream":
                length = sample.server.call("XLEN", key.name)
                for group in run_reads(sample.server, read_groups(key.name))[:_MOST_GROUPS]:
                    yield from _dead_group(check, sample, reader, key, group, length)
                    yield from _orphans(check, sample, reader, key, group, length)
                    yield Progress("looking at streams")
    if unread:
        raise Failure(
            f"a look inside {count(unread, 'idle stream')} would reset idle times; --allow-touch accepts that"
        )


def dangling_members(check: CheckContext) -> Iterator[Event]:
    """Yield findings for sets and sorted sets whose members name keys that are gone.

    Raise Failure if a set was skipped to keep its idle time.
    It looks at the largest sampled sets of a primary, and raises NotApplicable on a replica.
    """
    unread = 0
    for sample in check.each_sample():
        for key in sample.largest(_MOST_SETS, "set", "zset"):
            if key.size < _LEAST_SET_SIZE or shape_of(key.name, key.type):
                continue
            if not _may_read(check, sample, key):
                unread += 1
                continue
            yield from _dangling(check, sample, key)
            yield Progress("looking at sets")
    if unread:
        raise Failure(f"a look inside {count(unread, 'idle set')} would reset idle times; --allow-touch accepts that")


def _may_read(check: CheckContext, sample: KeySample, key: SampledKey) -> bool:
    """Return whether a sampled key may be read: idle times are kept, --allow-touch is given, or the key is in use.

    Before Redis 7.2 a read resets the idle time. That is no loss for a key in use, but --check does not do it.
    """
    run = check.context.run
    if sample.server.keeps_idle_times or run.allow_touch:
        return True
    if run.check:
        return False
    (idle,) = sample.server.pipeline([("OBJECT", "IDLETIME", key.name)], allow=("ERR", "NOPERM"))
    return isinstance(idle, int) and idle <= _IN_USE


def _dead_group(
    check: CheckContext, sample: KeySample, reader: ValueReader, key: SampledKey, group: ConsumerGroup, length: int
) -> Iterator[Finding]:
    """Yield a warning if a consumer group is behind, and has no consumer or has not read within --since.

    `length` is the stream's number of entries. Having no consumer counts only on a long stream.
    The remedy is `trim --drop-group --check`.
    """
    server = sample.server
    if group.last_delivered_id == MAX_ID:
        return
    if not run_reads(server, reader.next_entries(key.name, id_after(group.last_delivered_id), b"+", 1, ids_only=True)):
        return
    if length >= _MANY_ENTRIES and not group.consumers:
        evidence = "has no consumer"
    elif run_reads(server, judge_group(server, reader, key.name, group, check.since, server.now_ms())):
        evidence = f"has not been read for {format_duration(check.since)}"
    else:
        return
    message = (
        f"its group {show(group.name)} is behind and {evidence}, so the stream cannot be trimmed; it has "
        f"{count(length, 'entry')}. Start its consumers, or drop the group if nothing needs it"
    )
    flags = {"key": key.name, "drop_group": group.name, "db": server.db or None}
    yield check.finding("dead-group", "warning", show(key.name), message, "trim", **flags, check=True)


def _orphans(
    check: CheckContext, sample: KeySample, reader: ValueReader, key: SampledKey, group: ConsumerGroup, length: int
) -> Iterator[Finding]:
    """Yield a warning if a consumer group has many pending entries whose message is gone.

    `length` is the stream's number of entries.
    Many is 1,000 or more. The remedy is `trim --drop-orphans --check`.
    """
    server = sample.server
    orphans = group.pending - length
    if orphans < _MANY_ENTRIES <= group.pending:
        oldest = run_reads(server, reader.next_entries(key.name, b"-", b"+", 1, ids_only=True))
        up_to = oldest[0][0] if oldest else b"+"
        orphans = len(server.call("XPENDING", key.name, group.name, "-", up_to, _MANY_ENTRIES + 1)) - 1
    if orphans >= _MANY_ENTRIES:
        message = (
            f"takes {format_size(key.size)} for {count(length, 'entry')}: its group {show(group.name)} has at least "
            f"{orphans:,} pending entries whose message is gone. Its consumers must send XACK"
        )
        flags = {"key": key.name, "drop_orphans": True, "db": server.db or None}
        yield check.finding("orphan-pending", "warning", show(key.name), message, "trim", **flags, check=True)


def _dangling(check: CheckContext, sample: KeySample, key: SampledKey) -> Iterator[Finding]:
    """Yield a warning if most sampled members of a set or sorted set name keys that are gone.

    It reads some members, and sends EXISTS for each. A set whose members do not seem to be keys' names is skipped.
    """
    try:
        reading = ValueReader(sample.server).next_names(key.name, key.type, b"0", b"*", _MEMBERS)
        members = run_reads(sample.server, reading)[1][: 2 * _MEMBERS]
    except ElementTooLarge:
        return
    if len(members) < _MEMBERS / 2 or not all(b":" in member and len(member) < 1024 for member in members):
        return
    exist = (check.context.keyspace if check.member.nodes else sample.server).each(("EXISTS",), members)
    # Members that merely look like names of keys are no evidence.
    name_keys = any(exist) or family_of(members[0]) in sample.families or b"tag" in key.name.lower()
    if name_keys and (gone := exist.count(0)) > len(members) / 2:
        message = (
            f"{gone} of {len(members)} sampled members name keys that are gone, such as "
            f"{show(members[exist.index(0)])}. Drop them only if the members are meant to name keys"
        )
        flags = {"key": key.name, "drop_missing": b"*", "db": sample.server.db or None}
        yield check.finding("dangling-members", "warning", show(key.name), message, "trim", **flags, check=True)
