"""Every run that was not a check: who ran what, how it ended, and what it takes to undo it."""

import fcntl
import json
import sqlite3
import threading
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from remedis.core.errors import Failure, UsageError
from remedis.core.results import Result
from remedis.core.text import hide_url_passwords, parse_name, printable, show_all
from remedis.state.folder import State

_SCHEMA = """
CREATE TABLE runs (
    id TEXT PRIMARY KEY, started REAL, who TEXT, command TEXT, fleet TEXT, ended REAL, exit_code INTEGER, error TEXT
);
CREATE INDEX runs_by_start ON runs (started);
CREATE TABLE results (run TEXT, task TEXT, host TEXT, status TEXT, message TEXT, counts TEXT);
CREATE INDEX results_by_run ON results (run);
CREATE TABLE undo_records (run TEXT, task TEXT, host TEXT, selected TEXT, identity TEXT, kind TEXT, detail TEXT);
CREATE INDEX undo_records_by_run ON undo_records (run);
CREATE TABLE ttls (run TEXT, host TEXT, db INTEGER, slack_ms INTEGER, expiries BLOB);
CREATE INDEX ttls_by_run ON ttls (run, host, db);
"""
_MIGRATIONS = (_SCHEMA, "ALTER TABLE ttls ADD COLUMN earlier BLOB;")
_KEEP_UNEVENTFUL = 90 * 86_400
_KEEP_THEIR_RESULTS = 3 * 86_400  # seconds

Outcome = Literal["ok", "changed", "critical", "failed", "refused", "stopped", "killed", "running"]
_OUTCOMES: dict[int, Outcome] = {1: "failed", 2: "refused", 3: "critical"}


class UndoBy(NamedTuple):
    """What takes a step back. `detail` is the archive's path, or the reason why nothing can."""

    kind: Literal["archive", "ttls", "settings", "nothing"]
    detail: str = ""


class UndoRecord(NamedTuple):
    """Says that a run began to change one server or keyspace. It is written before the change."""

    task: str
    host: str
    selected: list[str]  # the inventory's hosts that led to it
    identity: dict[str, Any]
    undo_by: UndoBy


class PastResult(NamedTuple):
    """What one task did on one host."""

    task: str
    host: str
    status: str
    message: str
    counts: dict[str, int]


class GivenTtls(NamedTuple):
    """Keys that got a TTL, each with the time at which it expires, give or take `slack_ms`."""

    expiries: dict[bytes, int]
    slack_ms: int
    earlier: Mapping[bytes, int] = MappingProxyType({})  # when each was to expire before, if it had a TTL


@dataclass(frozen=True)
class PastRun:
    """One run, as the history has it."""

    id: str
    started: float
    who: str
    command: str
    fleet: dict[str, Any]  # the shared flags that select its hosts again
    ended: float | None
    exit_code: int | None
    error: str
    outcome: Outcome
    results: list[PastResult]
    undo_records: list[UndoRecord]

    @property
    def went_wrong(self) -> bool:
        """Whether it has failed, was refused or was killed."""
        return self.outcome in ("failed", "refused", "killed")

    @property
    def archives(self) -> list[str]:
        """The paths of the archives that it has written."""
        ways = (record.undo_by for record in self.undo_records)
        return list(dict.fromkeys(way.detail for way in ways if way.kind == "archive"))


class RunHistory:
    """The history in one state folder. It writes the run of that `State`, and reads any. Threads may share it."""

    def __init__(self, state: State) -> None:
        """Open nothing yet. The database in `state`'s folder is opened at the first use, and closed by `close`."""
        self._state = state
        self._resources = ExitStack()
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def begin(self, command: str, fleet: Mapping[str, Any]) -> None:
        """Record that this run has started, mark it as running, and delete old runs that changed nothing.

        `fleet` has the flags that select the run's hosts, such as `inventory` and `limit`.
        """
        self._state.prepare()
        self._resources.enter_context(_held(self._marker(self._state.run_id)))
        row = self._state.run_id, time.time(), self._state.who, printable(command), json.dumps(fleet)
        with self._transaction(create=True) as database:
            database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, NULL, NULL, '')", row)
            _forget_uneventful_runs(database)

    def add_results(self, results: Iterable[Result]) -> None:
        """Store this run's task results in the history, without the servers' replies, which may hold users' values.

        A result that only refers to another host's (`same_as`) is left out.
        """
        rows = [
            (
                self._state.run_id,
                r.task,
                printable(r.host),
                r.status,
                printable(_without_reply(r)),
                json.dumps(r.counts),
            )
            for r in results
            if not r.same_as
        ]
        with self._transaction() as database:
            database.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?)", rows)

    def add_undo_record(self, record: UndoRecord) -> None:
        """Store that this run is about to change a server or keyspace, and what can undo that, such as an archive."""
        where = printable(record.host), json.dumps(record.selected), json.dumps(record.identity)
        row = self._state.run_id, record.task, *where, *record.undo_by
        with self._transaction() as database:
            database.execute("INSERT INTO undo_records VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def save_ttls(self, host: str, db: int, given: GivenTtls, replacing: int | None = None) -> int:
        """Store the expiry times that one batch gives to keys in this host's database, for undo. Return the row's id.

        Pass that id as `replacing` to overwrite the row with more exact times.
        """
        pairs = [show_all(list(given.expiries)), list(given.expiries.values())]
        packed = zlib.compress(json.dumps(pairs).encode(), 1)
        earlier = (
            zlib.compress(json.dumps(list(map(given.earlier.get, given.expiries))).encode(), 1)
            if given.earlier
            else None
        )
        with self._transaction() as database:
            row = replacing, self._state.run_id, printable(host), db, given.slack_ms, packed, earlier
            added = database.execute(
                "REPLACE INTO ttls (rowid, run, host, db, slack_ms, expiries, earlier) VALUES (?, ?, ?, ?, ?, ?, ?)",
                row,
            )
            return added.lastrowid or 0

    def end(self, exit_code: int, error: str = "") -> None:
        """Store that this run has ended, with its exit code and any error."""
        with self._transaction() as database:
            ending = time.time(), exit_code, printable(hide_url_passwords(error)), self._state.run_id
            database.execute("UPDATE runs SET ended = ?, exit_code = ?, error = ? WHERE id = ?", ending)

    def close(self) -> None:
        """Close the database, and remove the marker file that shows this run as running."""
        self._resources.close()
        self._connection = None

    def runs(self, since: float = 0) -> Iterator[PastRun]:
        """Yield the runs that started at or after the Unix time `since`, the newest first, without the current run."""
        query = "SELECT id FROM runs WHERE started >= ? AND id != ? ORDER BY started DESC"
        for (run_id,) in self._select(query, since, self._state.run_id):
            yield self._read(run_id)

    def runs_that_wrote(self, since: float) -> Iterator[PastRun]:
        """Yield the runs that began to change a server, and ended at or after the Unix time `since`.

        Such a run has an undo record. For one without a recorded end, its start counts.
        """
        query = "SELECT id FROM runs WHERE coalesce(ended, started) >= ? AND id IN (SELECT run FROM undo_records)"
        for (run_id,) in self._select(query, since):
            yield self._read(run_id)

    def find(self, run_id: str) -> PastRun:
        """Return another run by its id, or by the start or end of it. Raise UsageError if none or several fit."""
        word = run_id.strip().lower()
        query = "SELECT id FROM runs WHERE id != ?1 AND (instr(id, ?2) = 1 OR substr(id, -length(?2)) = ?2) LIMIT 2"
        found = self._select(query, self._state.run_id, printable(word)) if word else []
        if len(found) > 1:
            raise UsageError(f"several runs fit {run_id}; give the whole id, as `remedis history` shows it")
        if not found:
            raise UsageError(f"there is no run {run_id} in {self._state.folder}; `remedis history` lists the runs")
        return self._read(found[0][0])

    def archives_since(self, moment: float) -> list[Path]:
        """Return the archives of the runs that ended at or after the Unix time `moment`, or have no known end."""
        query = (
            "SELECT DISTINCT detail FROM undo_records JOIN runs ON run = id "
            "WHERE kind = 'archive' AND (ended IS NULL OR ended >= ?)"
        )
        return [Path(detail) for (detail,) in self._select(query, moment)]

    def has_shortened_ttls(self, run_id: str) -> bool:
        """Return whether a run has replaced TTLs that keys already had, as `expire --cap` does."""
        return bool(list(self._select("SELECT 1 FROM ttls WHERE run = ? AND earlier IS NOT NULL LIMIT 1", run_id)))

    def given_ttls(self, run_id: str, hosts: Collection[str]) -> Iterator[tuple[int, GivenTtls]]:
        """Yield (database, TTLs) for each batch in which a run set TTLs on these hosts, sorted by database."""
        for row, host in self._select("SELECT rowid, host FROM ttls WHERE run = ? ORDER BY db, rowid", run_id):
            if host not in hosts:
                continue
            query = "SELECT db, slack_ms, expiries, earlier FROM ttls WHERE rowid = ?"
            ((db, slack_ms, packed, before),) = self._select(query, row)
            names, times = json.loads(zlib.decompress(packed))
            expiries = dict(zip(map(parse_name, names), times, strict=True))
            earlier = zip(expiries, json.loads(zlib.decompress(before)), strict=True) if before else ()
            yield db, GivenTtls(expiries, slack_ms, {key: at for key, at in earlier if at})

    def _read(self, run_id: str) -> PastRun:
        """Return a run with its results and undo records. With no end and no live process, it counts as killed."""
        is_running = _is_held(self._marker(run_id))  # asked first, so that a run which ends just now is not "killed"
        ((_, started, who, command, fleet, ended, code, error),) = self._select(
            "SELECT * FROM runs WHERE id = ?", run_id
        )
        results = [
            PastResult(task, host, status, message, json.loads(counts))
            for _, task, host, status, message, counts in self._select("SELECT * FROM results WHERE run = ?", run_id)
        ]
        records = [
            UndoRecord(task, host, json.loads(selected), json.loads(identity), UndoBy(*way))
            for _, task, host, selected, identity, *way in self._select(
                "SELECT * FROM undo_records WHERE run = ?", run_id
            )
        ]
        outcome: Outcome
        if code is None:
            outcome = "running" if is_running else "killed"
        elif code:
            outcome = _OUTCOMES.get(code, "stopped")
        else:
            outcome = "changed" if any(result.status == "changed" for result in results) else "ok"
        return PastRun(run_id, started, who, command, json.loads(fleet), ended, code, error, outcome, results, records)

    def _marker(self, run_id: str) -> Path:
        """Return the path of the file that shows that a run is still going."""
        return self._state.folder / f"{run_id}.running"

    def _select(self, query: str, *values: object) -> list[Any]:
        """Run one query, and return its rows."""
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield the database in a transaction, one thread at a time. Raise Failure for an error from SQLite.

        With `create`, a missing file is created, but only by the first call, which opens the database.
        """
        with self._lock:
            if not self._connection:
                opened = self._state.database("history", _MIGRATIONS, create=create)
                self._connection = self._resources.enter_context(opened)
                # A kill loses nothing at this level, and a record for each batch costs no wait for the disk.
                self._connection.execute("PRAGMA synchronous=NORMAL")
            try:
                with self._connection:
                    yield self._connection
            except sqlite3.Error as error:
                raise Failure(f"cannot keep the history in {self._state.folder}: {error}") from None


def _without_reply(result: Result) -> str:
    """Return a result's message without the server's reply, which may be a user's value. A failure's stays whole."""
    return result.message if result.reply is None or result.failed else result.message.partition(": ")[0]


def _forget_uneventful_runs(database: sqlite3.Connection) -> None:
    """Delete history of old runs that have no undo record, so that frequent reports do not fill the disk.

    Their ok and skipped results go after 3 days. After 90 days the whole run goes, if it exited with 0 or 3,
    or was a run of `doctor`.
    """
    uneventful = "SELECT id FROM runs WHERE started BETWEEN ? AND ? AND id NOT IN (SELECT run FROM undo_records)"
    now = time.time()
    # Each run clears the stretch that has aged since the run before it.
    (last,) = database.execute("SELECT started FROM runs ORDER BY started DESC LIMIT 1 OFFSET 1").fetchone() or (0,)
    aged = [last - _KEEP_THEIR_RESULTS - 3600, now - _KEEP_THEIR_RESULTS]
    database.execute(f"DELETE FROM results WHERE status IN ('ok', 'skipped') AND run IN ({uneventful})", aged)
    reports = f"{uneventful} AND (exit_code IN (0, 3) OR command GLOB 'remedis doctor*')"
    database.execute(f"DELETE FROM results WHERE run IN ({reports})", [0, now - _KEEP_UNEVENTFUL])
    database.execute(f"DELETE FROM runs WHERE id IN ({reports})", [0, now - _KEEP_UNEVENTFUL])


@contextmanager
def _held(marker: Path) -> Iterator[None]:
    """Create and lock the marker file that shows that this run is alive, and delete it at the end of the block.

    A lock on a file ends with its process, however that ends.
    """
    try:
        file = marker.open("wb")
    except OSError as error:
        raise UsageError(f"cannot write to {marker.parent}: {error.strerror}") from None
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)


def _is_held(marker: Path) -> bool:
    """Return whether a live run holds the lock on this file."""
    try:
        with marker.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False
