"""Reading an archive key by key, through an index on disk."""

import fcntl
import json
import os
import re
import sqlite3
import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from remedis.archive.format import (
    GROUP,
    ArchiveSource,
    Batch,
    SavedPage,
    Verifier,
    as_bytes,
    batch_record,
    parse_batch,
    parse_page,
    seal,
    to_bytes,
)
from remedis.archive.writer import lock
from remedis.core.errors import Failure


class Part(NamedTuple):
    """The index entry of a batch: where it is, and what planning needs to know of it."""

    number: int
    offset: int  # negative for a key that was taken out of a page
    type: str
    elements: int
    expires_at: int | None
    run: int
    deletes: bool  # it is the last batch of a key that `delete` removed
    in_doubt: bool
    size: int  # of its line, which no item exceeds
    empties: bool  # nothing of the key, or of the group, was left afterwards
    run_id: str  # as in the history; empty for the first release
    replaced_by: int | None = None  # the digest of what took the place of the key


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
        """Return the run id, and the range of sections if there is one, from `RUN` or `RUN@FIRST-LAST`."""
        if found := re.fullmatch(r"(.+)@(\d{1,9})-(\d{1,9})", text):
            return cls(found[1], range(int(found[2]), int(found[3]) + 1))
        return cls(text)

    def __str__(self) -> str:
        """Return `RUN`, or `RUN@FIRST-LAST` if it has a range of sections, as `parse` reads it."""
        return f"{self.run_id}@{self.sections[0]}-{self.sections[-1]}" if self.sections else self.run_id

    def covers(self, part: "Part | PageEntry") -> bool:
        """Return whether a batch or a page was written by this run, and in one of `sections` if those are given."""
        return part.run_id == self.run_id and (self.sections is None or part.run in self.sections)


class PageEntry(NamedTuple):
    """The index entry of a page: where it is, and whose it is."""

    number: int
    offset: int
    keys: int
    run: int
    run_id: str
    in_doubt: bool
    source: str
    db: int


class ArchivedPage(NamedTuple):
    """A page, and the indexes of those keys of which the archive holds nothing else."""

    entry: PageEntry
    saved: SavedPage
    indexes: range | list[int]


@dataclass(slots=True)
class ArchivedKey:
    """What an archive holds of one key: batches from the newest to the oldest."""

    db: int
    key: bytes
    parts: list[Part]
    older: list[Part]  # of an earlier key with the same name
    groups: list[Part]  # consumer groups and pending entries, taken from a stream that stayed


_SCHEMA = """
PRAGMA journal_mode=OFF;
CREATE TABLE part (
    n INTEGER PRIMARY KEY, offset, type, count, expires_at, run, deletes, in_doubt, size, empties, run_id, replaced_by,
    source, db, key
);
CREATE TABLE page (n INTEGER PRIMARY KEY, offset, count, run, run_id, in_doubt, source, db);
CREATE TABLE name (hash INTEGER, page INTEGER);
CREATE TABLE left_out (n INTEGER PRIMARY KEY);
CREATE TABLE single (n INTEGER PRIMARY KEY, line);
"""
_SHARED_NAMES = """
SELECT page, json_group_array(hash) FROM name
WHERE hash IN (SELECT hash FROM name GROUP BY hash HAVING count(*) > 1) AND page IS NOT NULL GROUP BY page
"""
_hash = hash  # of a key's name. The index ends with the process, and two names with one hash only cost time
_CONTINUED = 2  # in the column in_doubt, until the key's last batch has come


class ArchiveReader:
    """An archive that has been verified and indexed.

    The keys of a page have no rows. Only one that the archive has twice is taken out, and becomes a part.
    """

    def __init__(self, file: BinaryIO, path: Path, index: sqlite3.Connection) -> None:
        """Verify the whole file, and index what it holds. Raise Failure if it is damaged or is no archive.

        The index goes into `index`, an empty SQLite database. Batches that stayed on the server are left out.
        It also sets `sections`, `sources`, `identity` and `finished` from the file.
        """
        self._file = file
        self._index = index
        self._lock = threading.RLock()
        self.identity = ""  # stays the same when runs are appended, or the file is moved
        self.path = path
        self.sections: dict[int, Section] = {}
        self._server_changes: list[int] = []  # the number of the last record before each restart or failover
        index.executescript(_SCHEMA)
        verifier = Verifier(file, path)
        section = Section(0, "", 0.0)
        task = ""
        number = 0
        names: dict[str, ArchiveSource] = {}
        for offset, record in verifier:
            number = record.get("n", number) + (record["count"] if record["record"] == "page" else 0)
            match record["record"]:
                case "run":
                    started = datetime.fromisoformat(record["started"]).timestamp()
                    section = Section(section.number + 1, record.get("id", ""), started)
                    task = record["task"]
                    self.identity = self.identity or record["started"]
                    self.sections[section.number] = section
                case "source":
                    source = ArchiveSource.of(record)
                    if names.get(record["source"], source).primaries != source.primaries:
                        self._server_changes.append(number)
                    names[record["source"]] = source
                case "batch":
                    self._index_batch(record, offset, verifier.line_size, section, task)
                case "page":
                    self._index_page(record, offset, section)
                case "settled":
                    for table in ("part", "page"):
                        index.executemany(f"UPDATE {table} SET in_doubt = 0 WHERE n = ?", zip(record["removed"]))
                    index.executemany("DELETE FROM part WHERE n = ?", zip(record["kept"]))
                    index.executemany("INSERT OR IGNORE INTO left_out VALUES (?)", zip(record["kept"]))
        index.execute("DELETE FROM part WHERE in_doubt = ?", [_CONTINUED])
        self._take_out_shared_names()
        index.execute("CREATE INDEX by_key ON part (source, db, key)")
        self.finished = verifier.finished
        in_use = index.execute("SELECT source FROM part UNION SELECT source FROM page")
        self.sources = {name: names.get(name, ArchiveSource()) for (name,) in in_use}

    def databases(self, sources: list[str]) -> list[int]:
        """Return the numbers of the databases in which these sources have keys."""
        paged = {entry.db for entry in self._page_entries(sources)}
        return sorted(paged.union(db for (db,) in self._select("DISTINCT db", sources, "")))

    def count_keys(self, sources: list[str]) -> int:
        """Return how many keys the archive holds for these sources."""
        paged = sum(entry.keys - len(self._left_out(entry)) for entry in self._page_entries(sources))
        return paged + sum(1 for _ in self._select("DISTINCT db, key", sources, ""))

    def sections_of(self, run_id: str) -> list[Section]:
        """Return the sections in which this run has saved something."""
        query = "SELECT run FROM part WHERE run_id = ?1 UNION SELECT run FROM page WHERE run_id = ?1 ORDER BY run"
        return [self.sections[number] for (number,) in self._index.execute(query, [run_id])]

    def sources_of(self, only: RunPart | None) -> set[str]:
        """Return the names of the sources from which this run has saved something, or of all if `only` is None."""
        if not only:
            return set(self.sources)
        query = "SELECT source, run FROM part WHERE run_id = ?1 UNION SELECT source, run FROM page WHERE run_id = ?1"
        rows = self._index.execute(query, [only.run_id])
        return {source for source, section in rows if only.sections is None or section in only.sections}

    def pages(self, sources: list[str], db: int, only: RunPart | None = None) -> Iterator[ArchivedPage]:
        """Yield one database's pages of small keys. With `only`, yield just those that this run has saved.

        A page's `indexes` leave out the keys that stayed on the server, and those that `entries` yields.
        """
        for entry in self._page_entries(sources):
            if entry.db == db and (not only or only.covers(entry)):
                saved = parse_page(self._line(entry.offset))
                left_out = self._left_out(entry)
                indexes = range(entry.keys)
                wanted = [index for index in indexes if saved.number_of(index) not in left_out] if left_out else indexes
                yield ArchivedPage(entry, saved, wanted)

    def single(self, page: ArchivedPage, index: int) -> ArchivedKey:
        """Return the key at `index` of a page as an ArchivedKey, so that it can be restored on its own."""
        return ArchivedKey(
            page.entry.db, page.saved.page.keys[index], [self._part(page.entry, page.saved, index)], [], []
        )

    def entries(self, sources: list[str], db: int, only: RunPart | None = None) -> Iterator[ArchivedKey]:
        """Yield one database's keys that are indexed as batches, in order of name. `pages` yields all the others.

        With `only`, just the batches that this run has saved are included.
        Each key's batches are divided into its own, those of earlier keys with its name, and those of its groups.
        In each ArchivedKey, those are `parts`, `older` and `groups`.
        """
        for key, rows in groupby(self._select("*", sources, "AND db = ? ORDER BY key, n DESC", db), itemgetter(-1)):
            parts = [Part(*row[:-3]) for row in rows]
            if only:
                parts = list(filter(only.covers, parts))
            if parts:
                data = [part for part in parts if part.type != GROUP]
                end = end_of_newest_key(data)
                yield ArchivedKey(db, key, data[:end], data[end:], [part for part in parts if part.type == GROUP])

    def parts_of(self, sources: list[str], db: int, key: bytes) -> list[Part]:
        """Return the index entries of all batches of one key, from the newest to the oldest.

        A key that was saved in a page of small keys gives one entry. A key that is not in the archive gives none.
        """
        rows = self._select("*", sources, "AND db = ? AND key = ? ORDER BY n DESC", db, key)
        if parts := [Part(*row[:-3]) for row in rows]:
            return parts
        query = "SELECT DISTINCT page.* FROM name JOIN page ON page.n = name.page WHERE hash = ? AND db = ?"
        for entry in map(PageEntry._make, self._index.execute(query, (_hash(key), db)).fetchall()):
            saved = parse_page(self._line(entry.offset))
            if entry.source in sources and key in saved.page.keys:
                index = saved.page.keys.index(key)
                if saved.number_of(index) not in self._left_out(entry):
                    return [self._part(entry, saved, index)]
        return []

    def servers_changed_between(self, earlier: Part, later: Part) -> bool:
        """Return whether a primary of one of the archive's sources restarted or failed over between two batches."""
        return bisect_left(self._server_changes, earlier.number) < bisect_left(self._server_changes, later.number)

    def batch(self, part: Part) -> Batch:
        """Read and return the batch, with its items, that an entry of the index points to."""
        if part.offset < 0:
            return parse_batch(self._index.execute("SELECT line FROM single WHERE n = ?", [part.number]).fetchone()[0])
        return parse_batch(self._line(part.offset))

    def _index_batch(self, record: dict[str, Any], offset: int, size: int, section: Section, task: str) -> None:
        """Add a batch to the index. It is in doubt until a later line settles it, unless its key was replaced.

        `offset` and `size` are those of its line in the file. `task` is the task that saved it.
        A replaced key's batches are marked as incomplete until its last one comes, which settles them all.
        """
        empties = record.get("empties", False)
        key = to_bytes(record["key"])
        replaced_by = int(record["replaced_by"], 16) if "replaced_by" in record else None
        part = Part(
            number=record["n"],
            offset=offset,
            type=record["type"],
            elements=record["count"],
            expires_at=record.get("expires_at"),
            run=section.number,
            deletes=(task == "delete" and empties) or replaced_by is not None,
            in_doubt=replaced_by is None,
            size=size,
            empties=empties,
            run_id=section.run_id,
            replaced_by=replaced_by,
        )
        self._insert(part, record["source"], record["db"], key)
        if record.get("continued"):
            self._index.execute("UPDATE part SET in_doubt = ? WHERE n = ?", (_CONTINUED, part.number))
        if "first" in record:
            query = "UPDATE part SET in_doubt = 0 WHERE n >= ? AND source = ? AND db = ? AND key = ?"
            self._index.execute(query, (record["first"], record["source"], record["db"], key))

    def _index_page(self, record: dict[str, Any], offset: int, section: Section) -> None:
        """Add a page of small keys to the index, with the hashes of their names. `offset` is that of its line.

        The page is in doubt until a later line says that it was removed, unless its keys were overwritten.
        """
        about = record["count"], section.number, section.run_id, "replaced_by" not in record
        row = record["n"], offset, *about, record["source"], record["db"]
        self._index.execute("INSERT INTO page VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        self._add_names(as_bytes(record["keys"]), record["n"])

    def _add_names(self, keys: Iterable[bytes], page: int | None) -> None:
        """Add the hashes of these key names to the index. `page` is their page's number, or None for batches' keys."""
        # One statement for a page is several times quicker than one for each key.
        query = "INSERT INTO name SELECT value, ? FROM json_each(?)"
        self._index.execute(query, (page, json.dumps(list(map(_hash, keys)))))

    def _take_out_shared_names(self) -> None:
        """Index a page's key as a batch of its own wherever the archive holds its name more than once.

        The key is then marked as left out of its page, so that all batches of one name are restored together.
        """
        index = self._index
        if index.execute("SELECT 1 FROM page").fetchone():
            keys = index.execute("SELECT DISTINCT key FROM part")
            while rows := keys.fetchmany(4096):
                self._add_names((key for (key,) in rows), None)
        index.execute("CREATE INDEX by_hash ON name (hash)")
        for number, listed in index.execute(_SHARED_NAMES):
            entry = PageEntry(*index.execute("SELECT * FROM page WHERE n = ?", [number]).fetchone())
            saved = parse_page(self._line(entry.offset))
            shared = set(json.loads(listed))
            left_out = self._left_out(entry)
            for place, key in enumerate(saved.page.keys):
                if _hash(key) in shared and saved.number_of(place) not in left_out and self._is_shared(entry, key):
                    self._insert(self._part(entry, saved, place), entry.source, entry.db, key)
                    index.execute("INSERT INTO left_out VALUES (?)", [saved.number_of(place)])

    def _is_shared(self, entry: PageEntry, key: bytes) -> bool:
        """Return whether this key name may occur again in the archive, in a batch or a page of the same database."""
        query = (
            "SELECT count(*) FROM name LEFT JOIN page ON page.n = name.page WHERE hash = ? AND coalesce(db, ?2) = ?2"
        )
        return bool(self._index.execute(query, (_hash(key), entry.db)).fetchone()[0] > 1)

    def _part(self, entry: PageEntry, saved: SavedPage, index: int) -> Part:
        """Copy the key at `index` of a page into the index's database as a batch, and return a Part for reading it."""
        batch, number = saved.batch(index), saved.number_of(index)
        line, _ = seal(batch_record(batch, number, entry.source, entry.db), 0)
        with self._lock:
            self._index.execute("INSERT OR IGNORE INTO single VALUES (?, ?)", (number, line))
        return Part(
            number=number,
            offset=-1,
            type=batch.type,
            elements=batch.count,
            expires_at=batch.expires_at,
            run=entry.run,
            deletes=True,
            in_doubt=entry.in_doubt,
            size=len(line),
            empties=True,
            run_id=entry.run_id,
            replaced_by=batch.replaced_by,
        )

    def _insert(self, part: Part, source: str, db: int, key: bytes) -> None:
        """Add a row for one batch of a key to the SQLite index, under its source and its database."""
        row = *part, source, db, key
        self._index.execute(f"INSERT INTO part VALUES ({','.join('?' * len(row))})", row)

    def _page_entries(self, sources: list[str]) -> list[PageEntry]:
        """Return the index entry (number, offset, run and database) of each page of small keys from these sources."""
        entries = map(PageEntry._make, self._index.execute("SELECT * FROM page").fetchall())
        return [entry for entry in entries if entry.source in sources]

    def _left_out(self, entry: PageEntry) -> set[int]:
        """Return the record numbers of a page's keys that stayed on the server, or are indexed as batches."""
        query = "SELECT n FROM left_out WHERE n > ?1 AND n <= ?1 + ?2"
        return {number for (number,) in self._index.execute(query, (entry.number, entry.keys))}

    def _line(self, at: int) -> bytes:
        """Return the line that starts at this offset. Raise Failure if the file ends before the line does."""
        pieces = [b""]
        while b"\n" not in pieces[-1]:
            pieces.append(os.pread(self._file.fileno(), 1024 << min(len(pieces) * 2 - 2, 14), at))
            if not pieces[-1]:
                raise Failure("the archive was cut short while it was being read")
            at += len(pieces[-1])
        return b"".join(pieces).partition(b"\n")[0]

    def _select(self, columns: str, sources: list[str], rest: str, *values: object) -> sqlite3.Cursor:
        """Run a SELECT of `columns` on the index's batches from these sources, and return the cursor.

        `rest` is SQL that follows the WHERE condition, and `values` fill its placeholders.
        """
        marks = ",".join("?" * len(sources))
        return self._index.execute(f"SELECT {columns} FROM part WHERE source IN ({marks}) {rest}", [*sources, *values])


def end_of_newest_key(parts: list[Part]) -> int:
    """Return how many of a name's batches, newest first, belong to the latest key that had this name.

    The other batches are of earlier keys, which were deleted or overwritten, or had another type.
    """
    for index, part in enumerate(parts[1:], 1):
        is_deleted = part.deletes and part.run != parts[index - 1].run
        # A key that was replaced is whole in its own batches.
        ends_replaced = parts[0].replaced_by is not None and part.run != parts[0].run
        if part.type != parts[0].type or is_deleted or ends_replaced or part.replaced_by is not None:
            return index
    return len(parts)


@contextmanager
def open_for_reading(path: Path, may_be_in_use: bool = False) -> Iterator[ArchiveReader]:
    """Verify and index a whole archive, and yield its reader. Raise Failure if it is unreadable or damaged.

    An archive that a run is writing to is refused too. With `may_be_in_use`, it is read as it is now, without a lock.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    with file, closing(sqlite3.connect("", check_same_thread=False)) as index:
        if not may_be_in_use:
            lock(file, path, fcntl.LOCK_SH)
        try:
            reader = ArchiveReader(file, path, index)
        except sqlite3.Error as error:
            raise Failure(f"cannot index {path} in the temporary folder: {error}") from None
        yield reader
