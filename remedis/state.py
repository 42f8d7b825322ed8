"""The state folder: journals, cursors and the audit log. Nothing is kept on the servers."""

import json
import os
import socket
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from remedis.errors import Failure, UsageError

AUDIT_VERSION = 1
_LOCK_WAIT = 30  # seconds


class State:
    def __init__(self, folder: Path | None) -> None:
        self._chosen = folder or os.environ.get("REMEDIS_STATE_DIR")

    @cached_property
    def folder(self) -> Path:
        if self._chosen:
            return Path(self._chosen).expanduser().absolute()
        from platformdirs import user_state_path

        return user_state_path("remedis")

    def prepare(self) -> None:
        """Refuse to start a run whose changes could not be recorded."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(self._open_audit_log())
        except OSError as error:
            raise UsageError(
                f"cannot write to the state folder {self.folder}: {error.strerror}. Choose another with --state-dir."
            ) from None

    def audit(self, task: str, host: str, entry: Mapping[str, object]) -> None:
        when = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"version": AUDIT_VERSION, "when": when, "who": self._who, "task": task, "host": host, **entry}
        try:
            # One write to a file in append mode, so that lines from parallel runs do not mix.
            with open(self._open_audit_log(), "ab") as log:  # noqa: PTH123
                log.write(json.dumps(line).encode() + b"\n")
        except OSError as error:
            raise Failure(f"cannot write the audit log in {self.folder}: {error.strerror}") from None

    @contextmanager
    def database(self, name: str, version: int, schema: str, *, create: bool = True) -> Iterator[sqlite3.Connection]:
        """A SQLite file with a schema version. Without `create`, a missing one reads as empty."""
        path = self.folder / f"{name}.sqlite"
        try:
            if create:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            where = path if create or path.exists() else ":memory:"
            with closing(sqlite3.connect(where, timeout=_LOCK_WAIT, check_same_thread=False)) as database:
                (found,) = database.execute("PRAGMA user_version").fetchone()
                if found > version:
                    raise Failure(f"{path} was written by a newer remedis (format {found}); upgrade this one")
                if not found:
                    _switch_to_wal(database)
                    database.executescript(f"BEGIN IMMEDIATE; {schema} PRAGMA user_version={version}; COMMIT;")
                database.execute("PRAGMA synchronous=NORMAL")
                yield database
        except sqlite3.Error as error:
            raise Failure(f"cannot use {path}: {error}") from None

    def _open_audit_log(self) -> int:
        return os.open(self.folder / "audit.ndjson", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    @cached_property
    def _who(self) -> str:
        import getpass

        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            user = str(os.getuid())
        return f"{user}@{socket.gethostname()}"


def _switch_to_wal(database: sqlite3.Connection) -> None:
    """This statement fails at once, whatever the timeout, while another connection is creating the file."""
    deadline = time.monotonic() + _LOCK_WAIT
    while True:
        try:
            database.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)
