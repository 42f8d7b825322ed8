"""Reading an archive key by key, through an index on disk."""

import fcntl
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from remedis.archive.format import GROUP, ArchiveSource, Batch, Verifier, parse_batch, to_bytes
from remedis.archive.writer import lock
from remedis.core.errors import Failure


class Part(NamedTuple):
    """Where a batch is, and what planning needs to know of it."""

    number: int
    offset: int
    type: str
    elements: int
    expires_at: int | None
    run: int
    deletes: bool  # it is the last batch of a key that `delete` removed
    in_doubt: bool
    size: int  # of its line, which no item exceeds
    empties: bool  # nothing of the key, or of the group, was left afterwards
    run_id: str  # as in the history; empty for the first release


class Section(NamedTuple):
    """What one task has appended to an archive. A playbook's run can have several."""

    number: int  # the `run` of its parts
    run_id: str
    started: float


class RunPart(NamedTuple):
    """What one run has saved in an archive: all of it, or some of the file's sections. Written as RUN or RUN@2-3."""

    run_id: str
    sections: range | None = None

    @classmethod
    def parse(cls, text: str) -> "RunPart":
        if found := re.fullmatch(r"(.+)@(\d{1,9})-(\d{1,9})", text):
            return cls(found[1], range(int(found[2]), int(found[3]) + 1))
        return cls(text)

    def __str__(self) -> str:
        return f"{self.run_id}@{self.sections[0]}-{self.sections[-1]}" if self.sections else self.run_id

    def covers(self, part: Part) -> bool:
        return part.run_id == self.run_id and (self.sections is None or part.run in self.sections)


@dataclass(slots=True)
class ArchivedKey:
    """What an archive holds of one key: batches from the newest to the oldest."""

    db: int
    key: bytes
    parts: list[Part]
    older: list[Part]  # of an earlier key with the same name
    groups: list[Part]  # consumer groups and pending entries, taken from a stream that stayed


class ArchiveReader:
    """An archive that has been verified and indexed."""

    def __init__(self, file: BinaryIO, path: Path, index: sqlite3.Connection) -> None:
        self._file = file
        self._index = index
        self.identity = ""  # stays the same when runs are appended, or the file is moved
        self.path = path
        self.sections: dict[int, Section] = {}
        index.execute(
            "CREATE TABLE part (n INTEGER PRIMARY KEY, offset, type, count, expires_at, run, deletes, in_doubt, "
            "size, empties, run_id, source, db, key)"
        )
        verifier = Verifier(file, path)
        run, task, run_id = 0, "", ""
        names: dict[str, ArchiveSource] = {}
        for offset, record in verifier:
            match record["record"]:
                case "run":
                    run, task, run_id = run + 1, record["task"], record.get("id", "")
                    self.identity = self.identity or record["started"]
                    self.sections[run] = Section(run, run_id, datetime.fromisoformat(record["started"]).timestamp())
                case "source":
                    names[record["source"]] = ArchiveSource.of(record)
                case "batch":
                    empties = record.get("empties", False)
                    part = Part(
                        number=record["n"],
                        offset=offset,
                        type=record["type"],
                        elements=record["count"],
                        expires_at=record.get("expires_at"),
                        run=run,
                        deletes=task == "delete" and empties,
                        in_doubt=True,
                        size=verifier.line_size,
                        empties=empties,
                        run_id=run_id,
                    )
                    row = *part, record["source"], record["db"], to_bytes(record["key"])
                    index.execute("INSERT INTO part VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
                case "settled":
                    index.executemany("UPDATE part SET in_doubt = 0 WHERE n = ?", zip(record["removed"]))
                    index.executemany("DELETE FROM part WHERE n = ?", zip(record["kept"]))
        index.execute("CREATE INDEX by_key ON part (source, db, key)")
        self.finished = verifier.finished
        self.sources = {
            name: names.get(name, ArchiveSource()) for (name,) in index.execute("SELECT DISTINCT source FROM part")
        }

    def databases(self, sources: list[str]) -> list[int]:
        return [db for (db,) in self._select("DISTINCT db", sources, "ORDER BY db")]

    def count_keys(self, sources: list[str]) -> int:
        return sum(1 for _ in self._select("DISTINCT db, key", sources, ""))

    def sections_of(self, run_id: str) -> list[Section]:
        """Return the sections in which this run has saved something."""
        numbers = self._index.execute("SELECT DISTINCT run FROM part WHERE run_id = ? ORDER BY run", [run_id])
        return [self.sections[number] for (number,) in numbers]

    def entries(self, sources: list[str], only: RunPart | None = None) -> Iterator[ArchivedKey]:
        for (db, key), rows in groupby(self._select("*", sources, "ORDER BY db, key, n DESC"), itemgetter(-2, -1)):
            parts = [Part(*row[:-3]) for row in rows]
            if only:
                parts = list(filter(only.covers, parts))
            if parts:
                data = [part for part in parts if part.type != GROUP]
                end = _end_of_newest_key(data)
                yield ArchivedKey(db, key, data[:end], data[end:], [part for part in parts if part.type == GROUP])

    def parts_of(self, sources: list[str], db: int, key: bytes) -> list[Part]:
        """Return all batches of one key, from the newest to the oldest."""
        rows = self._select("*", sources, "AND db = ? AND key = ? ORDER BY n DESC", db, key)
        return [Part(*row[:-3]) for row in rows]

    def batch(self, part: Part) -> Batch:
        pieces, at = [b""], part.offset
        while b"\n" not in pieces[-1]:
            pieces.append(os.pread(self._file.fileno(), 1024 << min(len(pieces) * 2 - 2, 14), at))
            if not pieces[-1]:
                raise Failure("the archive was cut short while it was being read")
            at += len(pieces[-1])
        return parse_batch(b"".join(pieces).partition(b"\n")[0])

    def _select(self, columns: str, sources: list[str], rest: str, *values: object) -> sqlite3.Cursor:
        marks = ",".join("?" * len(sources))
        return self._index.execute(f"SELECT {columns} FROM part WHERE source IN ({marks}) {rest}", [*sources, *values])


def _end_of_newest_key(parts: list[Part]) -> int:
    """The parts from this index on are of an earlier key with the same name."""
    for index, part in enumerate(parts[1:], 1):
        if part.type != parts[0].type or (part.deletes and part.run != parts[index - 1].run):
            return index
    return len(parts)


@contextmanager
def open_for_reading(path: Path) -> Iterator[ArchiveReader]:
    """Checks the whole file first."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    with file, closing(sqlite3.connect("", check_same_thread=False)) as index:
        lock(file, path, fcntl.LOCK_SH)
        try:
            reader = ArchiveReader(file, path, index)
        except sqlite3.Error as error:
            raise Failure(f"cannot index {path} in the temporary folder: {error}") from None
        yield reader
