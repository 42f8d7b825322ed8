"""Appending to an archive, so that a kill at any byte loses nothing."""

import fcntl
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

from remedis.archive.format import (
    HEADER,
    ArchiveSource,
    Batch,
    SavedPage,
    Verifier,
    batch_record,
    page_record,
    parse_batch,
    parse_page,
    seal,
)
from remedis.core.errors import Failure
from remedis.core.files import sync_folder
from remedis.core.key_page import KeyPage


class ArchiveWriter:
    """Appends to an archive. A batch is in doubt from its sync until its removal from the server is settled."""

    def __init__(self, file: BinaryIO, path: Path, run_id: str) -> None:
        """Verify the file, and note which of its batches are in doubt. Raise Failure if it is damaged.

        An incomplete last line is cut off, and an empty file gets its header.
        """
        self._file = file
        self._path = path
        self._run_id = run_id
        self._lock = threading.RLock()
        self._doubts: dict[int, tuple[str, int, int]] = {}  # number: source, database, offset
        self._page_doubts: dict[int, tuple[str, int, int]] = {}
        self.sources: dict[str, ArchiveSource] = {}
        self._reserved: set[str] = set()
        self._last_number = 0
        self._has_failed = False  # whether a write has raised Failure
        self._task = ""  # of the last run record that we wrote
        verifier = Verifier(file, path)
        for offset, record in verifier:
            if record["record"] in ("batch", "page"):
                self._note_saved(record, offset)
                self.sources.setdefault(record["source"], ArchiveSource())
            elif record["record"] == "source":
                self.sources[record["source"]] = ArchiveSource.of(record)
            elif record["record"] == "settled":
                self._note_settled(record["removed"] + record["kept"])
        # A release that knows only version 1 would pass over a page in such a file without a word.
        self.takes_pages = verifier.version > 1
        self._size = verifier.size
        self._checksum = verifier.checksum
        self._finished = verifier.finished
        if os.fstat(file.fileno()).st_size > self._size:
            file.truncate(self._size)  # half a line was never synced, so its data never left the server
        if not self._size:
            self._append([HEADER], sync=True)
            sync_folder(path)

    def new_source(self, *choices: str) -> str:
        """Reserve and return a name for a new source: the first of `choices` that this archive does not use yet.

        If all are taken, a number is added to the last one.
        """
        with self._lock:
            numbered = (f"{choices[-1]}-{number}" for number in count(2))
            name = next(name for name in chain(choices, numbered) if name not in self.sources.keys() | self._reserved)
            self._reserved.add(name)
            return name

    def save(self, batches: Sequence[Batch], source: str, about: ArchiveSource, db: int, task: str) -> list[int]:
        """Append batches, and return their record numbers once they are synced to disk.

        `source` is the archive's name for their keyspace, and `about` has that keyspace's hosts and identity.
        The batches are in doubt until `settle` is called for them, unless their key is being replaced.
        """
        with self._lock:
            numbers = list(range(self._last_number + 1, self._last_number + 1 + len(batches)))
            records = [batch_record(batch, n, source, db) for n, batch in zip(numbers, batches, strict=True)]
            self._save(records, source, about, task)
            return numbers

    def save_page(
        self, page: KeyPage, replaced_by: list[int] | None, source: str, about: ArchiveSource, db: int, task: str
    ) -> int:
        """Append a page of small keys, and return its record number once it is synced to disk.

        For keys that are being overwritten, `replaced_by` has the digests of their new contents.
        `source` is the archive's name for their keyspace, and `about` has that keyspace's hosts and identity.
        """
        with self._lock:
            saved = SavedPage(self._last_number + 1, page, replaced_by)
            self._save([page_record(saved, source, db)], source, about, task)
            return saved.number

    def _save(self, records: list[dict[str, Any]], source: str, about: ArchiveSource, task: str) -> None:
        """Append batch or page records, sync them to disk, and note them as in doubt until they are settled.

        A `run` record goes first if `task` is new, and a `source` record if the keyspace's description `about` is.
        """
        if task != self._task:
            started = datetime.now(UTC).isoformat(timespec="microseconds")
            self._append([{"record": "run", "task": task, "started": started, "id": self._run_id}], sync=False)
            self._task = task
        if about != self.sources.get(source):
            record = {"record": "source", "source": source, "names": sorted(about.names)}
            self._append([{**record, "identity": about.identity}], sync=False)
            self.sources = {**self.sources, source: about}  # a new one, since other hosts may be reading
        for saved, offset in zip(records, self._append(records, sync=True), strict=True):
            self._note_saved(saved, offset)

    def _note_saved(self, record: dict[str, Any], offset: int) -> None:
        """Note the last record number in use, and remember this batch or page as in doubt, with its line's offset.

        A record of a key that is being replaced is never in doubt.
        """
        is_page = record["record"] == "page"
        self._last_number = record["n"] + (record["count"] if is_page else 0)
        # A key that was to be replaced needs no look: if it is still there, `restore` finds it so.
        if "replaced_by" not in record and "continued" not in record:
            (self._page_doubts if is_page else self._doubts)[record["n"]] = record["source"], record["db"], offset

    def _note_settled(self, numbers: Iterable[int]) -> None:
        """Note that these batches or pages are no longer in doubt."""
        for number in numbers:
            self._doubts.pop(number, None)
            self._page_doubts.pop(number, None)

    def settle(self, outcomes: dict[int, bool]) -> None:
        """Append a line that says, by number, which batches were removed from the server (True) or kept (False).

        They are then no longer in doubt. The line is not synced: if it is lost, the next run looks at the server.
        """
        if not outcomes:
            return
        removed, kept = ([n for n, gone in outcomes.items() if gone is which] for which in (True, False))
        with self._lock:
            self._append([{"record": "settled", "removed": removed, "kept": kept}], sync=False)
            self._note_settled(outcomes)

    def in_doubt(self, sources: Collection[str], db: int) -> dict[int, Batch]:
        """Return the saved batches, by number, for which no line says whether they were removed.

        Only those of these sources and this database are included. They are read back from the file, with their items.
        """
        return {number: parse_batch(line) for number, line in self._lines(self._doubts, sources, db)}

    def pages_in_doubt(self, sources: Collection[str], db: int) -> list[SavedPage]:
        """Return the saved pages for which no line says whether their keys were removed."""
        return [parse_page(line) for _, line in self._lines(self._page_doubts, sources, db)]

    def _lines(
        self, doubts: dict[int, tuple[str, int, int]], sources: Collection[str], db: int
    ) -> Iterator[tuple[int, bytes]]:
        """Yield (record number, its line in the file) for each of `doubts` from these sources and this database.

        `doubts` maps the number of each unsettled record to its (source, database, offset).
        """
        # Not by its path, which someone may have removed. The other file object's buffer may be out of date.
        with self._lock, open(self._file.fileno(), "rb", closefd=False) as file:
            for number, (source, its_db, offset) in doubts.items():
                if source in sources and its_db == db:
                    file.seek(offset)
                    yield number, file.readline()

    def close(self) -> None:
        """Append and sync the end record, without which `restore` refuses the archive. The file stays open.

        Raise Failure if that write fails, unless an earlier write has failed already.
        It does nothing if the file ends with that record already.
        """
        if self._finished:
            return
        is_reported = self._has_failed
        try:
            self._append([{"record": "end"}], sync=True)
        except Failure:
            if not is_reported:
                raise

    def _append(self, records: Sequence[dict[str, Any]], *, sync: bool) -> list[int]:
        """Write the records as checksummed lines at the end of the file, and return the offset of each.

        With `sync`, wait for the disk. Raise Failure if the write fails, or the file was moved or changed.
        A failed write is cut off the file again. A successful one advances the writer's checksum and size.
        """
        lines = []
        offsets = []
        checksum = self._checksum
        size = self._size
        for record in records:
            line, checksum = seal(record, checksum)
            lines.append(line)
            offsets.append(size)
            size += len(line)
        data = memoryview(b"".join(lines))
        descriptor = self._file.fileno()
        self._require_in_place(self._size)
        try:
            while data:
                data = data[os.pwrite(descriptor, data, size - len(data)) :]
            if sync:
                os.fsync(descriptor)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(descriptor, self._size)
            self._has_failed = True
            raise Failure(
                f"cannot write to {self._path}: {error.strerror}. Nothing more is removed; "
                "make room, and run again with the same file."
            ) from None
        self._require_in_place(size)
        self._checksum = checksum
        self._size = size
        self._finished = False
        return offsets

    def _require_in_place(self, size: int) -> None:
        """Raise Failure unless the path still leads to our open file, and that file has exactly `size` bytes.

        A write to a deleted file succeeds, and is lost.
        """
        with suppress(OSError):
            found = self._path.stat()
            if os.path.samestat(found, os.fstat(self._file.fileno())) and found.st_size == size:
                return
        self._has_failed = True
        raise Failure(
            f"something else has moved, deleted or changed {self._path} during the run, so nothing more is removed. "
            "Keep what is left of that file, and run again with a new one."
        )


@contextmanager
def open_for_writing(path: Path, run_id: str) -> Iterator[ArchiveWriter]:
    """Create or verify an archive, lock it, and yield a writer that appends. Write the end record on leaving.

    Raise Failure if the file cannot be opened, or another run is using it.
    """
    check_writable(path)
    try:
        # The archive holds the data itself, so only its owner may read it.
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
    except OSError as error:
        raise Failure(f"cannot open {path}: {error.strerror}") from None
    with file:
        lock(file, path, fcntl.LOCK_EX)
        writer = ArchiveWriter(file, path, run_id)
        try:
            yield writer
        except BaseException:
            with suppress(Failure):  # it would hide the first error
                writer.close()
            raise
        writer.close()


def check_writable(path: Path) -> None:
    """Raise Failure unless the path is a plain file that can be written, or can be created."""
    if path.exists() and not path.is_file():
        raise Failure(f"{path} is not a plain file, so it cannot keep an archive")
    if not path.parent.is_dir():
        raise Failure(f"cannot create {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Failure(f"cannot write to {path}: permission denied")


def lock(file: BinaryIO, path: Path, mode: int) -> None:
    """Lock the file without waiting, and raise Failure if another run is using it. `mode` is LOCK_SH or LOCK_EX."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Failure(f"another remedis run is using {path}") from None
