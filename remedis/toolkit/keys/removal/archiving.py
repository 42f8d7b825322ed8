"""The archive's side of a removal: a batch is saved first, and marked as removed once the replicas agree."""

import os
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from remedis.archive.format import ArchiveSource, Batch, Verifier
from remedis.archive.writer import check_writable, open_for_writing
from remedis.core.errors import Failure
from remedis.core.key_page import KeyPage
from remedis.core.text import show
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import Progress
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.state.history import UndoBy
from remedis.toolkit.keys.removal.archive_sources import identified_sources, member_names
from remedis.toolkit.keys.removal.key_removal import RemovalBatch
from remedis.toolkit.keys.removal.presence import still_there
from remedis.toolkit.keys.transfer.whole_key import WholeKey

# Runs that archive or restore take turns: if their batches of one list were mixed, no undo could put it in order.
ARCHIVE_TURN = "archives"
_EXPIRY_KEPT = 2.0  # seconds


def prepare_archive(run: Run, path: Path | None, *, for_replaced: bool = False) -> None:
    """Open the archive for the run, or in a check only test it. Raise if it cannot be added to.

    This comes before any server is touched.
    `for_replaced` says that it is to hold overwritten keys, so an archive of format 1 is refused.
    In a check, an archive without its end record sets `run.has_work`, since the run would write that record.
    """
    is_current = True
    if path and _takes_our_output(path):
        raise Failure(f"{path} is where this run's output goes, which would overwrite the archive; name another file")
    if path and not run.check:
        is_current = run.opened(open_for_writing, path.absolute(), run.state.run_id).takes_pages
    elif path:
        check_writable(path)
        if path.exists():
            with path.open("rb") as file:
                deque(verifier := Verifier(file, path), maxlen=0)
            is_current = verifier.version > 1
            run.has_work |= not verifier.finished  # the run ends the file, even if it has nothing left to remove
    if for_replaced and not is_current:
        raise Failure(f"{path} is in format 1, which cannot hold replaced keys; name a new file")


def _takes_our_output(path: Path) -> bool:
    """Return whether standard output or standard error is redirected to this file."""
    with suppress(OSError):
        return path.is_file() and any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def undo_by_archive(path: Path | None) -> UndoBy:
    """Return how `undo` can take a removal back: by this archive, or not at all if there is none."""
    if path:
        return UndoBy("archive", str(path.absolute()))
    return UndoBy("nothing", "it removed data without --archive, so there is no copy")


class Archiver:
    """Saves the batches of one keyspace, and keeps track of those whose removal is not confirmed."""

    def __init__(self, context: PlanContext, path: Path, task: str, source: str | None = None) -> None:
        """Open the archive, and settle the batches that an earlier run has left unconfirmed.

        With `source`, the batches go under that name, so that `restore --source` can take them alone.
        """
        self._keyspace = context.keyspace
        self._writer = context.run.opened(open_for_writing, path.absolute(), context.run.state.run_id)
        self._task = task
        # A keyspace keeps the name that it has in the archive, whichever member leads to it now.
        identity = KeyspaceIdentity.of(self._keyspace)
        name = context.host.name
        self._sources = [source] if source else identified_sources(self._writer.sources, identity, context)
        self._sources = self._sources or [self._writer.new_source(name, f"{name}@{min(identity.primaries)}")]
        self._about = ArchiveSource(frozenset(member_names(context)), identity.to_json())
        self._numbers: list[int | None] = []  # in the archive, of the batches that were saved last
        self._last_expiries: tuple[list[bytes], float, list[int | None]] = [], 0.0, []
        self.resolve_unconfirmed()

    @classmethod
    def of(cls, context: PlanContext, path: Path | None, task: str) -> "Archiver | None":
        """Return an archiver for this path, or None if there is no path or the run is a check."""
        return cls(context, path, task) if path and not context.run.check else None

    def save(self, planned: Sequence[RemovalBatch]) -> None:
        """Write each batch's `archived` items to the archive, with its key's expiry, and return once they are on disk.

        They stay in doubt until `confirm` says whether they were removed.
        """
        keyspace = self._keyspace
        batches = [batch.archived for batch in planned if batch.archived]
        for batch, expires_at in zip(batches, self._expiries(batches), strict=True):
            batch.expires_at = expires_at
        numbers = iter(
            self._writer.save(batches, self._sources[0], self._about, keyspace.db, self._task) if batches else []
        )
        self._numbers = [next(numbers) if batch.archived else None for batch in planned]

    def confirm(self, removed: Sequence[bool]) -> None:
        """Wait for the replicas, then mark each batch of the last `save` as removed or not, as `removed` says."""
        # Else a failover could bring back elements that the archive counts as gone.
        self._keyspace.await_replicas()
        self._writer.settle({n: gone for n, gone in zip(self._numbers, removed, strict=True) if n is not None})
        self._numbers = []

    @property
    def takes_pages(self) -> bool:
        """Whether the archive's format can hold a page of small keys in one line."""
        return self._writer.takes_pages

    def save_page(self, page: KeyPage, replaced_by: list[int] | None = None) -> int:
        """Save a page of small keys in the archive, and return its number there once it is on disk.

        For keys that are to be overwritten, `replaced_by` holds the digest of each one's new value.
        """
        return self._writer.save_page(page, replaced_by, self._sources[0], self._about, self._keyspace.db, self._task)

    def confirm_page(self, number: int, kept: Sequence[int]) -> None:
        """Wait for the replicas, then mark a page's keys as removed, except those at the indexes in `kept`."""
        self._keyspace.await_replicas()
        self._writer.settle({number: True} | {number + 1 + index: False for index in kept})

    def save_replaced(self, key: WholeKey, replaced_by: int) -> Generator[Progress, None, list[int]]:
        """Save a whole key that is about to be overwritten, and return the numbers of its batches in the archive.

        `replaced_by` is the digest of the key's new value.
        The key is read in batches, with progress after each. A string's pieces are joined into one batch.
        Keep those numbers for `withdraw`, in case the key is not overwritten after all.
        """
        stream, length = key.stream_state(), key.length()
        last = Batch(key.key, key.type, 0, [], key.expires_at or None, stream=stream, empties=True)
        numbers: list[int] = []
        for items in filter(None, key.batches()):
            if key.type == "string":
                last.items += items
            else:
                if last.items:
                    numbers += self._save_one(replace(last, stream=None, empties=False, continued=True))
                last.items, last.length, length = items, length, length - len(items)
            last.side = "head" if key.type == "list" else None
            yield Progress(f"saving {show(key.key)}")
        if key.type == "string":
            last.items = [b"".join(last.items)]
            last.length = len(last.items[0])
        return numbers + self._save_one(replace(last, first=min(numbers, default=None), replaced_by=replaced_by))

    def save_copy(self, batch: Batch) -> None:
        """Save a batch and mark it as removed at once, since its key is about to go as a whole."""
        self._writer.settle(dict.fromkeys(self._save_one(batch), True))

    def withdraw(self, numbers: Sequence[int]) -> None:
        """Mark the archive's batches with these numbers as not removed, since their data has stayed on the server."""
        self._writer.settle(dict.fromkeys(numbers, False))

    def _expiries(self, batches: Sequence[Batch]) -> list[int | None]:
        """Return when each batch's key expires, in Unix milliseconds, or None without a TTL.

        Over a slow link, a recent answer for the same key is used again, except for the key's last batch.
        """
        keys, (last_keys, asked_at, expiries) = [batch.key for batch in batches], self._last_expiries
        is_fresh = keys == last_keys and time.monotonic() - asked_at < _EXPIRY_KEPT
        if not (is_fresh and len(keys) == 1 and self._keyspace.primary_of(keys[0]).link.is_slow) or batches[0].empties:
            expiries = self._keyspace.expiries(keys)
            self._last_expiries = keys, time.monotonic(), expiries
        return expiries

    def _save_one(self, batch: Batch) -> list[int]:
        """Save one batch in the archive, and return its number there as a list of one."""
        return self._writer.save([batch], self._sources[0], self._about, self._keyspace.db, self._task)

    def resolve_unconfirmed(self) -> list[bool]:
        """Look for each unconfirmed batch on the server, and mark it in the archive as removed or not.

        Such batches were on their way when a run or a connection was cut.
        Return, for each batch of the last `save`, whether it has left the server.
        """
        keyspace = self._keyspace
        doubts = self._writer.in_doubt(self._sources, keyspace.db)
        pages = self._writer.pages_in_doubt(self._sources, keyspace.db)
        doubts |= {saved.number_of(index): saved.batch(index) for saved in pages for index in range(len(saved.page))}
        gone = {number: not still_there(keyspace, batch) for number, batch in doubts.items()}
        if any(gone.values()):
            keyspace.await_replicas()
        if not all(gone.values()):
            keyspace.session.require_fenced()
        self._writer.settle(gone | {saved.number: True for saved in pages})
        numbers, self._numbers = self._numbers, []
        return [number is not None and gone.get(number, False) for number in numbers]
