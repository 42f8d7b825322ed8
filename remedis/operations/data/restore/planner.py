"""What a key that exists still lacks, found by looking at it."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from remedis.archive.format import Batch
from remedis.archive.reader import ArchivedKey
from remedis.core.errors import CommandError
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.framework.events import Event, Progress, Tally
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.operations.data.restore.context import KeyRestore, RestoreContext
from remedis.operations.data.restore.journal import RestorePoint
from remedis.operations.data.restore.lists import ArchivedList, parts_that_left
from remedis.toolkit.keys.key_types import TYPE_NAMES
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.removal.groups import read_groups
from remedis.toolkit.keys.removal.scanned import field_expiries
from remedis.toolkit.keys.stream_ids import id_order
from remedis.toolkit.keys.transfer.streams import missing_groups
from remedis.toolkit.keys.transfer.whole_key import outlives

PARTLY_BACK = "it was restored before, and only a part of that is in it now"
_EXISTS_AGAIN = "it exists again, with other contents"


class KeyPlanner:
    """Plans one key that is on the server. It yields events, and the work if there is any."""

    def __init__(self, restore: RestoreContext, entry: ArchivedKey, length: int, *, merge: bool) -> None:
        """Read how far an earlier restore came with this key. `length` is the key's length on the server now.

        Also decide whether adding to it needs --merge, as it does if the archived key was deleted and exists again.
        """
        self._restore = restore
        self._keyspace = restore.keyspace
        self._entry = entry
        self._length = length
        self._merge = merge
        self._newest = entry.parts[0]
        self._earlier = restore.journal.mark(entry)
        self._mark = self._earlier if self._earlier and self._earlier.newest == self._newest.number else None
        self._current = bool(self._earlier and restore.journal.is_current(entry, self._earlier))
        self._unfinished = bool(self._mark and not self._mark.done)
        self._needs_merge = self._newest.deletes and not self._newest.in_doubt and not merge
        self._was_made_by_others = self._needs_merge and not self._mark

    def plan(self, kind: str) -> Iterator[Event | KeyRestore]:
        """Compare the live key, whose type is `kind`, with the archive, and yield the KeyRestore for what it lacks.

        Yield a count instead if it lacks nothing, or a conflict if it cannot be restored.
        """
        if kind != self._newest.type:
            yield self._conflict(f"it is a {TYPE_NAMES.get(kind, kind)} now")
        elif kind == "list":
            yield from self._plan_list()
        else:
            found = yield from self._compare()
            yield from self._plan_stream(found) if kind == "stream" else self._plan_others(found)

    def _compare(self) -> Generator[Event, None, Counter[str]]:
        """Compare the archived elements with the key on the server, and return their counts.

        The counts are "missing", "same", "different" (another value), "without_ttl" (a field has lost its TTL)
        and "sooner" (a field expires sooner).
        """
        restore = self._restore
        found = Counter[str]()
        different: set[bytes] = set()
        for part in reversed(self._entry.parts):  # an element's newest copy has the last word
            batch = restore.reader.batch(part)
            compared = list(restore.presence.compare(batch))
            for item, same in compared:
                if same is None:
                    found["missing"] += not restore.has_expired(batch, item)
                elif same:
                    found["same"] += 1
                    different.discard(_name(item))
                else:
                    different.add(_name(item))
            equal = [item for item, same in compared if same]
            found["without_ttl"] += self._without_ttl(batch, equal)
            found["sooner"] += self._expiring_sooner(batch, equal)
            yield Progress(f"comparing {show(batch.key)}")
        found["different"] = len(different)
        return found

    def _without_ttl(self, batch: Batch, items: list[Any]) -> int:
        """Return how many of these hash fields had a TTL in the archive, and have none on the server."""
        timed = [item[0] for item in items if self._restore.keeps_ttl_of(batch, item)]
        replies = self._keyspace.pipeline([("HPEXPIRETIME", batch.key, "FIELDS", 1, name) for name in timed])
        return replies.count([-1])

    def _plan_others(self, found: Counter[str]) -> Iterator[Event | KeyRestore]:
        """Yield the KeyRestore that adds the missing elements to a hash, a set or a sorted set. Newer values stay.

        Yield a count if nothing is missing, and a conflict for a changed string or a key that someone has made anew.
        `found` has the counts from `_compare`.
        """
        # A key that we made, and that holds nothing but archived elements, is ours whatever has befallen the server.
        ours = self._mark and ((self._unfinished and self._current) or found["same"] >= self._length)
        changed = found["different"] + (0 if self._unfinished else found["without_ttl"])
        if not (found["missing"] or changed or (self._unfinished and ours)):
            yield self._already_there(fields_expire_sooner=bool(found["sooner"]))
        elif self._newest.type == "string":
            yield self._conflict("it has another value now")
        elif self._needs_merge and not ours:
            yield self._conflict(_EXISTS_AGAIN, mergeable=True)
        else:
            if changed:
                message = f"kept the server's newer value of {count(changed, 'archived element')}"
                yield Finding("newer-data", "warning", show(self._entry.key), message)
            if found["missing"] or self._unfinished:
                yield self._work(found["missing"], created=bool(ours and self._mark and self._mark.created))

    def _plan_stream(self, found: Counter[str]) -> Iterator[Event | KeyRestore]:
        """Yield the work that finishes an earlier restore of a stream, a conflict, or a tally if it is complete.

        `found` has the counts from `_compare`.
        """
        key, stream = self._entry.key, self._restore.reader.batch(self._newest).stream
        lacks_groups = stream and missing_groups(self._keyspace, key, stream)
        if found["different"] or (found["missing"] and not (self._mark and self._is_start_of_archive(found))):
            yield self._conflict("a stream takes no entries before those it has")
        elif found["missing"] or self._unfinished or (lacks_groups and self._mark):
            yield self._work(found["missing"], created=True)
        elif lacks_groups:
            yield self._conflict("it exists again, without all of its groups")
        elif stream and self._was_made_by_others and _has_other_positions(self._keyspace, key, stream):
            yield self._conflict("it exists again, and its groups have other positions or pending entries")
        else:
            yield self._already_there()

    def _already_there(self, *, fields_expire_sooner: bool = False) -> Tally | Finding:
        """Return a Tally of one present key, for a key that has all its archived elements.

        Return a conflict instead if someone has made it anew, and it expires sooner than the archived one.
        `fields_expire_sooner` says that some of its hash fields do, which is a conflict too.
        """
        if self._was_made_by_others and self._restore.keep_ttls:
            try:
                (expires_at,) = self._keyspace.expiries([self._entry.key])
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                expires_at = None  # an earlier release did not need that right
            if fields_expire_sooner or outlives(self._newest.expires_at, expires_at):
                message = "not restored: it is there, but expires sooner than it did. --replace gives it its old TTL"
                return Finding("conflict", "critical", show(self._entry.key), message)
        return Tally(present_keys=1)

    def _expiring_sooner(self, batch: Batch, items: list[Any]) -> int:
        """Return how many of these hash fields expire sooner on the server than they did in the archive."""
        if not (items and batch.type == "hash" and self._was_made_by_others and self._keyspace.offers("hpexpiretime")):
            return 0
        replies = self._keyspace.pipeline(field_expiries(batch.key, [item[0] for item in items]), allow=("NOPERM",))
        expiries = (max(at, 0) for reply in replies if isinstance(reply, list) for at in reply)
        return sum(outlives(sum(item[2:]), at) for item, at in zip(items, expiries, strict=False))

    def _is_start_of_archive(self, found: Counter[str]) -> bool:
        """Return whether the live stream holds just the archive's first entries, so that the rest can be appended.

        `found` has the counts from `_compare`.
        """
        top = self._restore.last_entry_id(self._entry.key)
        reader = self._restore.reader
        below = sum(id_order(item[0]) <= top for part in self._entry.parts for item in reader.batch(part).items)
        return found["same"] >= max(self._length, below)

    def _plan_list(self) -> Iterator[Event | KeyRestore]:
        """Yield the work for the part of a list that is not back, or a conflict, or a tally if it is complete.

        Warn if repeated values make it uncertain how much is back.
        Batches that never left the list are dropped from the entry. Raise Failure if an unconfirmed push
        may still arrive.
        """
        entry = self._entry
        entry.parts = parts_that_left(self._restore.reader, entry.parts)
        floor = self._mark.floor if self._mark else self._floor()
        archived = self._list_between(floor, self._newest.number)
        position = archived.position(self._mark, current=self._current)
        if position is None and not self._merge:
            yield conflict(entry.key, PARTLY_BACK, mergeable=True)
            return
        position = position or 0
        resumed = bool(self._mark and (position or self._current) and (position or not self._length))
        if position < archived.total and self._needs_merge and not resumed:
            yield self._conflict(_EXISTS_AGAIN, mergeable=True)
            return
        if not self._current and not archived.is_certain(position, was_begun=bool(self._mark)):
            message = f"its values repeat and its length has changed, so {position:,} are only taken to be back"
            yield Finding("list-uncertain", "warning", show(entry.key), message)
        if position == archived.total and not self._unfinished:
            yield self._already_there()
            return
        if self._mark and self._mark.in_flight:
            self._keyspace.session.require_fenced()
        work = self._work(archived.total - position, created=bool(resumed and self._mark and self._mark.created))
        work.mark = replace(work.mark, floor=floor, position=position, base=self._length - position)
        yield work

    def _floor(self) -> int:
        """Return the number of the list's newest batch that an earlier restore has put back, or 0 if there is none.

        Batches that were put back before the list was trimmed again must not go in twice.
        """
        earlier = self._earlier
        if not earlier:
            return 0
        if not earlier.done or not any(earlier.floor < part.number <= earlier.newest for part in self._entry.parts):
            return earlier.floor
        if self._current:
            return earlier.newest
        older = self._list_between(earlier.floor, earlier.newest)
        is_back = older.scattered(older.total, self._list_between(earlier.newest, self._newest.number))
        return earlier.newest if is_back else earlier.floor

    def _list_between(self, floor: int, newest: int) -> ArchivedList:
        """Return an ArchivedList of the batches whose numbers are above `floor` and at most `newest`."""
        parts = [part for part in self._entry.parts if floor < part.number <= newest]
        return ArchivedList(self._restore.reader, self._restore.presence, self._entry.key, parts, self._length)

    def _work(self, missing: int, *, created: bool) -> KeyRestore:
        """Return the restore of this key, which is to add `missing` elements.

        `created` says that a restore has made the key, so that it gets its archived TTL.
        """
        mark = RestorePoint(self._newest.number, created=created)
        return KeyRestore(self._entry, mark, self._length, missing, resumed=self._unfinished)

    def _conflict(self, reason: str, *, mergeable: bool = False) -> Finding:
        """Return the critical finding that this key is not restored, and why. With `mergeable`, it suggests --merge."""
        return conflict(self._entry.key, reason, mergeable=mergeable)


def conflict(key: bytes, reason: str, *, mergeable: bool = False) -> Finding:
    """Return the critical finding that a key is not restored, with the reason and what the operator can do.

    With `mergeable`, it also suggests --merge.
    """
    cure = "`restore` with --db, or into another server, takes it as it was"
    if mergeable:
        cure = f"--merge adds the archived elements, and {cure}"
    return Finding("conflict", "critical", show(key), f"not restored: {reason}; {cure}")


def _has_other_positions(keyspace: ReadOnlyKeyspace, key: bytes, stream: dict[str, Any]) -> bool:
    """Return whether an archived group has another last delivered id, or number of pending entries, on the server.

    `stream` is the stream's archived state, with its consumer groups.
    """
    now = {group.name: (group.last_delivered_id, group.pending) for group in run_reads(keyspace, read_groups(key))}
    return any(now.get(each["name"]) != (each["last_delivered_id"], len(each["pending"])) for each in stream["groups"])


def _name(item: Any) -> bytes:
    """Return the name of an archived element: a hash's field, a member, or a stream entry's id."""
    name: bytes = item[0] if isinstance(item, list) else item
    return name
