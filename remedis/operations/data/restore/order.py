"""The order in which a list's batches go back. Each returns to the end that it left, so the last must go first."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from remedis.archive.reader import ArchivedKey, ArchiveReader, Part, RunPart, Section, open_for_reading
from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.operations.data.restore.context import RestoreContext
from remedis.operations.data.restore.journal import RestorePoint
from remedis.operations.data.restore.lists import ArchivedList, parts_that_left
from remedis.operations.data.restore.saved_twice import saved_once
from remedis.toolkit.keys.removal.archive_sources import identified_sources


class Removal(NamedTuple):
    """What one task has taken from one key."""

    reader: ArchiveReader
    section: Section
    parts: list[Part]


class RemovalOrder:
    """The removals from the keys of one keyspace, by this archive and by the others in the history."""

    def __init__(
        self, restore: RestoreContext, sources: list[str], identity: KeyspaceIdentity, context: PlanContext
    ) -> None:
        """Set up the look-ups. `sources` are the names that the archive has for the keyspace being restored."""
        self._restore = restore
        self._sources = sources
        self._identity = identity
        self._context = context
        self._others: dict[float, list[tuple[ArchiveReader, list[str]]]] = {}

    def later(self, entry: ArchivedKey, floor: int = 0) -> list[Removal]:
        """Return what other runs have removed from this key since the entry's oldest batch, the newest removal first.

        The other archives in the history count too.
        The entry's batches up to number `floor` are ignored, since an earlier restore has put them back.
        Each Removal has the archive's reader, the run's section in it, and the batches.
        """
        reader = self._restore.reader
        newest = entry.parts[0]
        own = {part.run for part in entry.parts if part.number > floor} or {newest.run}
        since = reader.sections[min(own)].started
        # After a delete, the name stands for another key.
        until = reader.sections[newest.run].started if newest.deletes else float("inf")
        archives = [(reader, self._sources)]
        if entry.db == self._restore.keyspace.db:
            archives += self._other_archives(since)
        removals = [
            Removal(archive, archive.sections[number], list(parts))
            for archive, sources in archives
            for number, parts in groupby(archive.parts_of(sources, entry.db, entry.key), attrgetter("run"))
            if since < archive.sections[number].started < until and not (archive is reader and number in own)
        ]
        same_type = [removal for removal in removals if removal.parts[0].type == newest.type]
        return sorted(same_type, key=lambda removal: -removal.section.started)

    def first_not_back(self, entry: ArchivedKey, floor: int, length: int) -> Removal | None:
        """Return the newest removal from this list, by a run after the entry's, that is not put back. Otherwise None.

        It has to be restored before this entry, or the elements would be out of order.
        The entry's batches up to number `floor` are back already. `length` is the list's length on the server.
        """
        for removal in self.later(entry, floor):
            mark = self._mark_of(removal.reader, entry, removal.parts[0], own=True)
            if not (mark or removal.parts[0].empties):  # a small list that was emptied comes back without a mark
                return removal
            if not (mark and self._restore.journal.is_current(entry, mark)):  # a restart may have lost that restore
                archived = self._list(removal.reader, entry, saved_once(removal.reader, removal.parts).parts, length)
                if not archived.scattered(archived.total):
                    return removal
        return None

    def leave_out_restored(self, entry: ArchivedKey, length: int) -> bool:
        """Drop from a list's entry the batches that an `undo`, or a restore with another --run, has put back.

        Return False, and drop none, if the list now holds only a part of those batches: that is a conflict.
        Otherwise return True. `length` is the list's length on the server.
        """
        reader = self._restore.reader
        marks = {part: mark for part in entry.parts if (mark := self._mark_of(reader, entry, part, own=False))}
        if not marks:
            return True
        rest = [part for part in entry.parts if part not in marks]
        current = all(self._restore.journal.is_current(entry, mark) for mark in marks.values())
        back = self._list(reader, entry, list(marks), length)
        if (rest and current) or back.scattered(back.total, self._list(reader, entry, rest, length) if rest else None):
            entry.parts = rest
            return True
        return not (current and back.shows_in_list(back.total))

    def leave_out_archived_again(self, entry: ArchivedKey) -> None:
        """Drop from an absent list's entry the batches that an `undo` put back and a later run archived again.

        Runs are undone newest first. So if an older run was undone first, that was before the newer run began.
        """
        marks = self._restore.journal.finished_marks(self._restore.reader.identity, entry.key, own=False)
        kept: list[Part] = []
        last_turn = -1
        for _, group in groupby(entry.parts, attrgetter("run")):
            parts = list(group)
            undone = [turn for turn, (only, mark) in enumerate(marks) if _covers(only, mark, parts[0])]
            turn = max(undone, default=len(marks))
            if turn >= last_turn or not self._stayed_back(entry, marks[turn][1], parts, kept):
                kept += parts
            last_turn = max(last_turn, turn)
        entry.parts = kept

    def _stayed_back(self, entry: ArchivedKey, mark: RestorePoint, parts: list[Part], later: list[Part]) -> bool:
        """Return whether the restored batches `parts` were still in the list when the `later` ones were archived.

        They were if the server has not restarted or failed over since `mark`. Otherwise `later`'s contents decide.
        """
        if self._restore.journal.is_current(entry, mark):
            return True
        read = self._restore.reader.batch
        first = read(parts[-1])
        return read(later[-1]).length >= first.length and any(first.items[0] in read(part).items for part in later)

    def _mark_of(self, reader: ArchiveReader, entry: ArchivedKey, part: Part, *, own: bool) -> RestorePoint | None:
        """Return the restore point of a finished restore that included this batch of a key, or None.

        Without `own`, restores with the same archive and the same --run (or none) as this one do not count.
        """
        marks = self._restore.journal.finished_marks(reader.identity, entry.key, own=own)
        return next((mark for only, mark in marks if _covers(only, mark, part)), None)

    def _list(self, reader: ArchiveReader, entry: ArchivedKey, parts: list[Part], length: int) -> ArchivedList:
        """Return an ArchivedList of those batches that really left the list. `length` is its length on the server."""
        return ArchivedList(reader, self._restore.presence, entry.key, parts_that_left(reader, parts), length)

    def _other_archives(self, since: float) -> list[tuple[ArchiveReader, list[str]]]:
        """Return the history's other archives since the Unix time `since`, as (reader, its names for this keyspace).

        The list is empty if the archive that is being restored is not from this keyspace.
        """
        if since not in self._others:
            is_home = identified_sources(self._restore.reader.sources, self._identity, self._context)
            self._others[since] = list(self._open_others(since)) if is_home else []
        return self._others[since]

    def _open_others(self, since: float) -> Iterator[tuple[ArchiveReader, list[str]]]:
        """Open the history's other archives since the Unix time `since`, and skip those that cannot be read.

        Yield each reader with the names of its sources that are this keyspace.
        """
        run = self._context.run
        for path in set(run.history.archives_since(since)) - {self._restore.reader.path.absolute()}:
            with suppress(Failure):  # an archive that is gone or damaged is never put back
                # Its run may have had its turn here, and still be at work on other hosts.
                reader = run.opened(open_for_reading, path, True)
                if reader.identity != self._restore.reader.identity:
                    yield reader, identified_sources(reader.sources, self._identity, self._context)


def _covers(only: RunPart | None, mark: RestorePoint, part: Part) -> bool:
    """Return whether the restore that left `mark` included this batch. `only` is that restore's --run, if any."""
    return mark.newest >= part.number and (not only or only.covers(part))
