"""What earlier runs did to each key of an archive. It is a hint: the server's data decides."""

import copy
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

from remedis.archive.reader import ArchivedKey, RunPart
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.identity_index import claim_record_id, create_index, find_record_id
from remedis.keyspace.routing import is_same_term, run_id_in
from remedis.state.folder import State
from remedis.toolkit.keys.removal.archive_sources import member_names

_SCHEMA = """
CREATE TABLE IF NOT EXISTS restored (
    archive TEXT, db INTEGER, key BLOB, target TEXT, newest INTEGER, floor INTEGER, position INTEGER,
    in_flight INTEGER, length INTEGER, created INTEGER, done INTEGER, PRIMARY KEY (archive, db, key, target)
);
CREATE TABLE IF NOT EXISTS targets (target TEXT, name TEXT, PRIMARY KEY (target, name));
"""


def _add_identities(database: sqlite3.Connection) -> None:
    """Migrate the journal to version 2, which knows a keyspace by its identity."""
    create_index(database, {})
    database.execute("ALTER TABLE restored ADD COLUMN run_id TEXT DEFAULT ''")
    database.execute("ALTER TABLE restored ADD COLUMN base INTEGER")


_MIGRATIONS = (_SCHEMA, _add_identities)


@dataclass
class RestorePoint:
    """How far the restore of one key had come."""

    newest: int  # the newest batch of this restore
    floor: int = 0  # a list's batches up to this one were put back by an earlier restore
    position: int = 0  # list elements that are back
    in_flight: int = 0  # list elements whose push was not confirmed
    length: int = 0  # of the list before that push
    created: bool = False
    done: bool = False
    term: str = ""  # of the key's primary, in the column run_id; in another term, confirmed writes may be lost
    base: int | None = None  # the list's length without the restored elements


class RestoreJournal:
    """The marks of one archive on one keyspace."""

    def __init__(
        self,
        database: sqlite3.Connection,
        archive: str,
        run_id: str | None,
        context: PlanContext,
        identity: KeyspaceIdentity,
    ) -> None:
        """Find this keyspace in the journal. `archive` is the archive's identity, and `run_id` the value of --run."""
        self._database = database
        self._archive = f"{archive} {run_id}" if run_id else archive  # one run's part has marks of its own
        self._keyspace = context.keyspace
        self._identity = identity
        self._id = find_record_id(database, identity, context.keyspace)
        # Version 1 has only names, which another fleet can share. Its marks have no run id, so none is trusted.
        names = member_names(context) | identity.addresses
        self._named = {name for name, other in database.execute("SELECT target, name FROM targets") if other in names}
        self._identity_saved = False

    def mark(self, entry: ArchivedKey) -> RestorePoint | None:
        """Return the restore point that says how far this key was restored from this archive, or None if it was not."""
        return self._mark(entry, self._archive)

    def finished_marks(self, archive: str, key: bytes, *, own: bool) -> list[tuple[RunPart | None, RestorePoint]]:
        """Return a key's finished restores from an archive, oldest first, each as (its --run or None, restore point).

        `archive` is the archive's identity.
        Without `own`, restores with the same archive and the same --run (or none) as this one are left out.
        """
        query = "SELECT * FROM restored WHERE archive >= ?1 AND archive < ?1 || '!' AND db = ?2 AND key = ?3 AND done"
        found = []
        for row in self._database.execute(f"{query} ORDER BY rowid", (archive, self._keyspace.db, key)).fetchall():
            label = row[0]
            limit = row[0].removeprefix(archive).strip()
            if self._is_this_keyspace(row[3]) and "group " not in limit and (own or label != self._archive):
                found.append((RunPart.parse(limit) if limit else None, RestorePoint(*row[4:])))
        return found

    def cut_off_restore(self, entry: ArchivedKey) -> str | None:
        """Return the --run of another restore from this archive that stopped in the middle of this key, or None.

        Return '' if that restore had no --run.
        One whose batches are all older than the entry's does not count, since it can go on only after ours.
        """
        archive = self._archive.partition(" ")[0]
        query = (
            "SELECT archive, target FROM restored WHERE archive >= ?1 AND archive < ?1 || '!' AND db = ?2 AND key = ?3 "
            "AND NOT done AND newest >= ?4"
        )
        oldest = min(part.number for part in entry.parts)
        for label, target in self._database.execute(query, (archive, self._keyspace.db, entry.key, oldest)):
            if self._is_this_keyspace(target) and label != self._archive and "group " not in label:
                return RunPart.parse(label.removeprefix(archive).strip()).run_id
        return None

    def _is_this_keyspace(self, target: str) -> bool:
        """Return whether `target`, a keyspace's id or name in a journal row, means the one that is being restored."""
        return target == self._id or target in self._named

    def for_group(self, name: bytes) -> "RestoreJournal":
        """Return a view of this journal that keeps separate restore points for the consumer group of this name."""
        journal = copy.copy(self)
        journal._archive = f"{self._archive} group {show(name)}"
        return journal

    def _mark(self, entry: ArchivedKey, archive: str) -> RestorePoint | None:
        """Return the latest restore point of this key on this keyspace, or None.

        `archive` is the journal's label: the archive's identity, followed by any --run and consumer group.
        """
        rows = self._database.execute(
            "SELECT * FROM restored WHERE archive = ? AND db = ? AND key = ? ORDER BY rowid DESC",
            (archive, self._keyspace.db, entry.key),
        )
        return next((RestorePoint(*row[4:]) for row in rows if self._is_this_keyspace(row[3])), None)

    def is_current(self, entry: ArchivedKey, mark: RestorePoint) -> bool:
        """Return whether the key's primary has neither restarted nor changed its role since the mark was saved."""
        return run_id_in(mark.term) in self._identity.run_ids and is_same_term(mark.term, self._term(entry))

    def save(self, entry: ArchivedKey, mark: RestorePoint) -> None:
        """Commit `mark` as the key's restore point, after setting its `term` to that of the key's primary."""
        mark.term = self._term(entry)
        with self._database:
            if not self._identity_saved:
                self._id = claim_record_id(self._database, self._identity, self._keyspace)
            row = self._archive, self._keyspace.db, entry.key, self._id, *astuple(mark)
            self._database.execute(f"REPLACE INTO restored VALUES ({','.join('?' * len(row))})", row)
        self._identity_saved = True

    def _term(self, entry: ArchivedKey) -> str:
        """Return the term of the primary that serves a key: its run id, and whom it followed before a promotion."""
        return self._keyspace.router.term_of(self._keyspace.primary_of(entry.key))


def create_journal(state: State) -> None:
    """Create the journal's file, or migrate it."""
    with state.database("restore", _MIGRATIONS):
        pass


@contextmanager
def open_journal(
    archive: str, run_id: str | None, context: PlanContext, identity: KeyspaceIdentity
) -> Iterator[RestoreJournal]:
    """Open the journal of restores from one archive to one keyspace. It creates no file.

    `archive` is the archive's identity, and `run_id` the value of --run.
    """
    with context.run.state.database("restore", _MIGRATIONS, create=False) as database:
        yield RestoreJournal(database, archive, run_id, context, identity)
