"""The archive's side of a removal: a batch is saved first, and marked as removed once the replicas agree."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from remedis.archive.format import ArchiveSource, Verifier
from remedis.archive.writer import check_writable, open_for_writing
from remedis.framework.context import PlanContext, Run
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.state.history import UndoBy
from remedis.toolkit.keys.removal.archive_sources import identified_sources, member_names
from remedis.toolkit.keys.removal.key_removal import RemovalBatch
from remedis.toolkit.keys.removal.presence import still_there

# Runs that archive or restore take turns: if their batches of one list were mixed, no undo could put it in order.
ARCHIVE_TURN = "archives"


def prepare_archive(run: Run, path: Path | None) -> None:
    """Refuse a file that cannot be added to, before any server is touched."""
    if path and not run.check:
        run.opened(open_for_writing, path.absolute(), run.state.run_id)
    elif path:
        check_writable(path)
        if path.exists():
            with path.open("rb") as file:
                deque(Verifier(file, path), maxlen=0)


def undo_by_archive(path: Path | None) -> UndoBy:
    if path:
        return UndoBy("archive", str(path.absolute()))
    return UndoBy("nothing", "it removed data without --archive, so there is no copy")


class Archiver:
    """Saves the batches of one keyspace, and keeps track of those whose removal is not confirmed."""

    def __init__(self, context: PlanContext, path: Path, task: str) -> None:
        self._keyspace = context.keyspace
        self._writer = context.run.opened(open_for_writing, path.absolute(), context.run.state.run_id)
        self._task = task
        # A keyspace keeps the name that it has in the archive, whichever member leads to it now.
        identity = KeyspaceIdentity.of(self._keyspace)
        name = context.host.name
        self._sources = identified_sources(self._writer.sources, identity, context)
        self._sources = self._sources or [self._writer.new_source(name, f"{name}@{min(identity.primaries)}")]
        self._about = ArchiveSource(frozenset(member_names(context)), identity.to_json())
        self._numbers: list[int | None] = []  # in the archive, of the batches that were saved last
        self.resolve_unconfirmed()

    @classmethod
    def of(cls, context: PlanContext, path: Path | None, task: str) -> "Archiver | None":
        return cls(context, path, task) if path and not context.run.check else None

    def save(self, planned: Sequence[RemovalBatch]) -> None:
        """Returns once they are on disk."""
        keyspace = self._keyspace
        batches = [batch.archived for batch in planned if batch.archived]
        for batch, expires_at in zip(batches, keyspace.expiries([batch.key for batch in batches]), strict=True):
            batch.expires_at = expires_at
        numbers = iter(
            self._writer.save(batches, self._sources[0], self._about, keyspace.db, self._task) if batches else []
        )
        self._numbers = [next(numbers) if batch.archived else None for batch in planned]

    def confirm(self, removed: Sequence[bool]) -> None:
        """Note which of the batches that were saved last have left the server."""
        # Else a failover could bring back elements that the archive counts as gone.
        self._keyspace.await_replicas()
        self._writer.settle({n: gone for n, gone in zip(self._numbers, removed, strict=True) if n is not None})
        self._numbers = []

    def resolve_unconfirmed(self) -> list[bool]:
        """Look for the batches that were on their way when a run or a connection was cut.

        Returns, for those that were saved last, whether each has left the server.
        """
        keyspace = self._keyspace
        doubts = self._writer.in_doubt(self._sources, keyspace.db)
        gone = {number: not still_there(keyspace, batch) for number, batch in doubts.items()}
        if any(gone.values()):
            keyspace.await_replicas()
        if not all(gone.values()):
            keyspace.session.require_fenced()
        self._writer.settle(gone)
        numbers, self._numbers = self._numbers, []
        return [number is not None and gone.get(number, False) for number in numbers]
