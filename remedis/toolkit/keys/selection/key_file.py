"""--keys-from: a file of key names, or the CSV of `bigkeys`. It is checked whole, and kept on disk."""

import csv
import hashlib
import re
import sqlite3
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from remedis.core.errors import UsageError
from remedis.core.files import version_of
from remedis.core.text import parse_name, printable

LONGEST_LINE = 2**17  # characters, which is the most that Python's CSV reader takes in a field
_PAGE = 2000
_MOST_TITLE_ROWS = 20  # above the header of a CSV
_DELIMITERS = ",;\t"
_OTHER_COLUMNS = {"database", "type", "size_in_bytes", "host", "db"}  # beside `key`, in a report on big keys
_TITLE = re.compile(r"[a-z][a-z _()-]*")
_USUAL_TITLE = re.compile(r"(?<![a-z])(keys?|keyname|name|type|size|bytes|memory|ttl|db|database|host)(?![a-z])")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_LINE_ENDS = {"\n": "LF", "\r\n": "CR LF", "\r": "CR"}
_NUMBERED = re.compile(r' *\d+\) "')  # as redis-cli lists keys in a terminal

# The host and the database, where the file says them, and the key.
Row = tuple[str | None, int | None, bytes]


class KeyFile:
    """The keys that a file names. Threads may share it."""

    def __init__(self, name: str, file: TextIO) -> None:
        """Read the file's keys into a temporary SQLite database, each once, and note the file's digest.

        Raise UsageError for a bad line. `name` is the file's name, for errors and to tell a CSV.
        """
        self.name = name
        self._checksum = hashlib.sha256()
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        try:
            self._database.execute("CREATE TABLE listed (host, db, key)")
            self._database.executemany("INSERT INTO listed VALUES (?, ?, ?)", self._rows(file))
            self._database.execute(
                "CREATE TABLE keys AS SELECT * FROM listed GROUP BY db, key, host ORDER BY db, key, host"
            )
        except sqlite3.Error as error:
            raise UsageError(f"cannot keep the keys of {name} in the temporary folder: {error}") from None
        self.digest = self._checksum.hexdigest()
        # For each host and database: the first row, the last row, and how many there are.
        self._spans = self._select("SELECT host, db, min(rowid), max(rowid), count() FROM keys GROUP BY host, db")

    @property
    def hosts(self) -> set[str]:
        """The hosts that the file names."""
        return {host for host, *_ in self._spans if host}

    def databases(self, hosts: Collection[str]) -> set[int | None]:
        """Return the databases with keys for these hosts. None stands for keys whose database the file does not say."""
        return {db for host, db, *_ in self._spans if host is None or host in hosts}

    def count(self, hosts: Collection[str], db: int | None) -> int:
        """Return how many names the file has for these hosts and this database.

        A `db` of None stands for the names without a database. Names without a host count for every host.
        """
        return sum(span[4] for span in self._spans_of(hosts, db))

    def pages(self, hosts: Collection[str], db: int | None, skip: int = 0) -> Iterator[list[bytes]]:
        """Yield the keys for these hosts and this database, a page at a time, after the first `skip` pages.

        A `db` of None stands for the names without a database. Names without a host are for every host.
        """
        spans = self._spans_of(hosts, db)
        first = min(span[2] for span in spans)
        last = max(span[3] for span in spans)
        for start in range(first + skip * _PAGE, last + 1, _PAGE):
            rows = self._select(
                "SELECT host, key FROM keys WHERE rowid BETWEEN ? AND ?", start, min(last, start + _PAGE - 1)
            )
            yield list(dict.fromkeys(key for host, key in rows if host is None or host in hosts))

    def _spans_of(self, hosts: Collection[str], db: int | None) -> list[Any]:
        """Return (host, db, first row, last row, count) for each group of keys that is for this database and hosts.

        Keys for which the file names no host are for every host.
        """
        return [span for span in self._spans if span[1] == db and (span[0] is None or span[0] in hosts)]

    def _select(self, query: str, *values: object) -> list[Any]:
        """Run one query under the lock, and return its rows."""
        with self._lock:
            return self._database.execute(query, values).fetchall()

    def _rows(self, file: TextIO) -> Iterator[Row]:
        """Yield the host, database and key of each line, of a CSV or a plain list. Raise UsageError for a bad one."""
        lines = enumerate(self._lines(file), 1)
        filled = ((number, line) for number, line in lines if line.strip())
        start = list(islice(filled, _MOST_TITLE_ROWS))
        is_named_csv = self.name.lower().endswith((".csv", ".tsv"))
        for position, (_, line) in enumerate(start):
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                header = [cell.strip(' "').lower() for cell in line.split(delimiter)]
                is_first = position == 0 and (is_named_csv or _reads_as_header(header))
                if "key" in header and (is_first or _OTHER_COLUMNS & set(header)):
                    yield from self._csv_rows(chain(start[position + 1 :], filled), header, delimiter)
                    return
        self._refuse_columns(start if is_named_csv else start[:1], is_named_csv=is_named_csv)
        for number, line in chain(start, filled):
            yield None, None, self._name(line, number)

    def _refuse_columns(self, lines: Iterable[tuple[int, str]], *, is_named_csv: bool) -> None:
        """Raise UsageError if one of these (number, text) lines shows a table, though no `key` column was found.

        Each of its rows would be taken for one name. With `is_named_csv` (a .csv or .tsv file), any delimiter shows it.
        """
        for number, line in lines:
            cells = [cell.strip(' "').lower() for cell in re.split(f"[{_DELIMITERS}]", line)]
            has_columns = len(cells) > 1 and not _QUOTED.fullmatch(line.strip())
            if has_columns and (is_named_csv or _reads_as_header(cells)):
                raise self._mistake(
                    number,
                    "this is a table, and no column has the header `key`. Give the column of names that header; "
                    "if the line is one name, put it in quotes",
                )

    def _lines(self, file: TextIO) -> Iterator[str]:
        """Yield the lines without their ends, and add them to the checksum.

        Raise UsageError for a line that is too long or holds NUL, or that ends in another way than those before it.
        """
        first = 0  # the number of the first line that is not empty
        first_end = ""
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise self._mistake(number, f"the line is longer than the limit of {LONGEST_LINE:,} characters")
            if "\0" in line:
                raise self._mistake(number, "it holds NUL bytes; save the file with the encoding UTF-8")
            text = line.rstrip("\r\n")
            end = line[len(text) :]
            if text and not first:
                first = number
                first_end = end
            elif text and end not in (first_end, ""):
                raise self._mistake(
                    number,
                    f"it ends with {_LINE_ENDS[end]}, and line {first} with {_LINE_ENDS[first_end]}, so a carriage "
                    'return may be part of a name. End all lines alike, and write such a name as "a\\rb"',
                )
            # Saved plans and cursors hold this checksum, and it takes every line end as LF.
            self._checksum.update((text + "\n" if end else text).encode(errors="surrogateescape"))
            yield text

    def _csv_rows(self, lines: Iterator[tuple[int, str]], header: list[str], delimiter: str) -> Iterator[Row]:
        """Yield the host, database and key of each row. Raise UsageError for a malformed one."""
        for number, line in lines:
            try:
                (cells,) = csv.reader([line], delimiter=delimiter, strict=True)
            except csv.Error:
                raise self._mistake(number, "a quote is out of place, or not closed") from None
            if not any(cell.strip() for cell in cells):  # a spreadsheet's empty row
                continue
            if len(cells) != len(header):
                raise self._mistake(number, f"it has {len(cells)} columns, and the header has {len(header)}")
            row = dict(zip(header, cells, strict=True))
            database = row.get("database", row.get("db", "")).strip()
            if database and not re.fullmatch("[0-9]{1,9}", database):
                raise self._mistake(number, f"the database is {database!r}, and not a number")
            if not row["key"]:
                raise self._mistake(number, "the key is empty")
            host = printable(row.get("host", "").strip())
            yield host or None, int(database) if database else None, self._name(row["key"], number)

    def _name(self, text: str, number: int) -> bytes:
        """Return the key that the text on line `number` names, without any quotes.

        Raise UsageError for bad quotes, outer spaces or redis-cli's numbered list.
        """
        bare = text.strip()
        if bare.startswith('"'):
            if not _QUOTED.fullmatch(bare):
                raise self._mistake(
                    number, 'a name that starts with " must end with one, and write an inner one as \\"'
                )
            return parse_name(bare)
        if _NUMBERED.match(text):
            raise self._mistake(number, "this is redis-cli's numbered list; make the file with `redis-cli --scan`")
        if bare != text:
            raise self._mistake(number, "the name starts or ends with a space; remove it, or put the name in quotes")
        return text.encode(errors="surrogateescape")

    def _mistake(self, number: int, cause: str) -> UsageError:
        """Return the error for a line of the file."""
        return UsageError(f"{self.name}:{number}: {cause}")


def _reads_as_header(cells: list[str]) -> bool:
    """Return whether the cells are titles of columns: several plain words, of which one is usual in such a table."""
    are_words = len(cells) > 1 and all(_TITLE.fullmatch(cell) for cell in cells)
    return are_words and any(_USUAL_TITLE.search(cell) for cell in cells)


def load_key_file(path: Path) -> KeyFile:
    """Return the keys in a file. It is read once, though a plan, a run and several hosts ask for it."""
    return _load(path, sys.stdin if str(path) == "-" else version_of(path))


@lru_cache(maxsize=4)
def _load(path: Path, _version: object) -> KeyFile:
    """Read a key file, or standard input for -. Raise UsageError if that fails. `_version` only keys the cache."""
    from_stdin = str(path) == "-"
    try:
        source = sys.stdin.fileno() if from_stdin else path
        with open(source, encoding="utf-8-sig", errors="surrogateescape", newline="", closefd=not from_stdin) as file:
            return KeyFile("standard input" if from_stdin else str(path), file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
