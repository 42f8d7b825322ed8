"""The state folder: journals, cursors and the audit log. Nothing is kept on the servers."""

import json
import os
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from remedis.core.errors import Failure, UsageError
from remedis.core.secrets import without_secrets

AUDIT_VERSION = 2
_LOCK_WAIT = 30  # seconds

# One step from a format to the next: SQL, or a function. It runs in a transaction, which it must not commit.
Migration = str | Callable[[sqlite3.Connection], None]


class State:
    """One run's access to the state folder, with a new `run_id`. A check creates and migrates no database in it."""

    def __init__(self, folder: Path | None, *, check: bool = False) -> None:
        """Use `folder`, or else $REMEDIS_STATE_DIR, or else the default one, and make a run id. Nothing is created yet.

        `check` says that the run is under --check, and so must create and migrate no database.
        """
        self._check = check
        self.run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"
        self._chosen = folder or os.environ.get("REMEDIS_STATE_DIR")

    @cached_property
    def folder(self) -> Path:
        """The chosen folder, else $REMEDIS_STATE_DIR, else the user's default. Asking does not create it."""
        if self._chosen:
            return Path(self._chosen).expanduser().absolute()
        from platformdirs import user_state_path

        return user_state_path("remedis")

    def prepare(self) -> None:
        """Create the state folder and the audit log if they are missing. Raise UsageError if they cannot be written."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(self._open_audit_log())
        except OSError as error:
            raise UsageError(
                f"cannot write to the state folder {self.folder}: {error.strerror}. Choose another with --state-dir."
            ) from None

    def audit(self, task: str, host: str, entry: Mapping[str, object]) -> None:
        """Append a line of JSON to the audit log: the time, operator, run id, task, host and the fields of `entry`.

        Secrets are hidden. Raise Failure if the log cannot be written.
        """
        when = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"version": AUDIT_VERSION, "when": when, "who": self.who, "run": self.run_id}
        line |= {"task": task, "host": host, **entry}
        try:
            # One write to a file in append mode, so that lines from parallel runs do not mix.
            with open(self._open_audit_log(), "ab") as log:  # noqa: PTH123
                log.write(json.dumps(without_secrets(line), separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            raise Failure(f"cannot write the audit log in {self.folder}: {error.strerror}") from None

    @contextmanager
    def database(
        self, name: str, migrations: Sequence[Migration], *, create: bool = True
    ) -> Iterator[sqlite3.Connection]:
        """Yield a connection to `name`.sqlite, after applying the migrations that it lacks. Raise Failure on errors.

        Without `create`, or in a check, a missing file reads as empty. A check migrates only a temporary copy.
        Version N is what the first N migrations make, so never change a released migration; add another.
        """
        path = self.folder / f"{name}.sqlite"
        try:
            with closing(self._connect(path, len(migrations), create=create)) as database:
                database.execute("PRAGMA synchronous=FULL")
                _migrate(database, migrations)
                if (found := _version(database)) > len(migrations):
                    raise Failure(f"{path} was written by a newer remedis (format {found}); upgrade this one")
                yield database
        except sqlite3.Error as error:
            raise Failure(f"cannot use {path}: {error}") from None

    def _connect(self, path: Path, version: int, *, create: bool) -> sqlite3.Connection:
        """Open the SQLite file, or an empty database in memory if the file is missing and may not be created.

        In a check, a file older than `version` is copied, so that only the temporary copy is migrated.
        """
        if create and not self._check:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not path.exists():
            return _open(":memory:")
        database = _open(path)
        if not self._check or _version(database) >= version:
            return database
        with closing(database):
            database.backup(copy := _open(""))  # a temporary file, which SQLite deletes
        return copy

    def _open_audit_log(self) -> int:
        """Open the audit log for appending, for its owner alone, and return its descriptor."""
        return os.open(self.folder / "audit.ndjson", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    @cached_property
    def who(self) -> str:
        """The operator as user@machine. Under sudo, it is the user who ran sudo."""
        import getpass

        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            user = str(os.getuid())
        return f"{user}@{socket.gethostname()}"


def _open(where: Path | str) -> sqlite3.Connection:
    """Open an SQLite database that threads share, and that waits for other processes' locks."""
    return sqlite3.connect(where, timeout=_LOCK_WAIT, check_same_thread=False)


def _version(database: sqlite3.Connection) -> int:
    """Return the version of a database's format."""
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _migrate(database: sqlite3.Connection, migrations: Sequence[Migration]) -> None:
    """Apply the migrations that the file lacks, each in its own transaction. A new file also gets WAL mode."""
    if not _version(database):
        _switch_to_wal(database)
    while _version(database) < len(migrations):
        with database:
            database.execute("BEGIN IMMEDIATE")
            # Another run may have taken this step while we waited for the lock.
            if (version := _version(database)) >= len(migrations):
                return
            migration = migrations[version]
            if isinstance(migration, str):
                _run_script(database, migration)
            else:
                migration(database)
            database.execute(f"PRAGMA user_version={version + 1}")


def _run_script(database: sqlite3.Connection, script: str) -> None:
    """Run SQL statements inside the open transaction.

    `executescript` would commit the transaction first.
    """
    statement = ""
    for piece in script.split(";"):
        statement += piece + ";"
        if sqlite3.complete_statement(statement):
            database.execute(statement)
            statement = ""


def _switch_to_wal(database: sqlite3.Connection) -> None:
    """Turn on SQLite's write-ahead log, and wait if the file is busy.

    This statement fails at once, whatever the timeout, while another connection is creating the file.
    """
    deadline = time.monotonic() + _LOCK_WAIT
    while True:
        try:
            database.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)
