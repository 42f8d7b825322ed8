"""Writing a file on this machine so that a reader, or a crash, never meets half of it."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from remedis.core.errors import Failure, UsageError


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is synced and atomically replaces `path` when the block ends without an error.

    If `path` is a device or a pipe, it is opened and written directly.
    `mode`, less the umask, gives the new file's permissions. If `path` is a symbolic link, its target is replaced.
    """
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
        return
    final = path.resolve()
    draft = final.with_name(f".{final.name}.{os.getpid()}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
        sync_folder(final)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Fsync the folder that holds the file at `path`, so that a new or renamed file survives a crash."""
    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def replacing_text(path: Path, mode: int = 0o666) -> Iterator[TextIO]:
    """Yield a UTF-8 temporary file, which atomically replaces `path` when the block ends without an error.

    Raise Failure for an OSError.
    """
    try:
        with replacing(path, mode) as file:
            text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
            yield text
            text.detach()
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


def version_of(path: Path) -> object:
    """Return a cache key that changes when the file does. Raise UsageError if the file cannot be found.

    The key of a pipe never changes, since a pipe can be read only once.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    changed = (status.st_ctime_ns, status.st_size) if stat.S_ISREG(status.st_mode) else None
    return status.st_dev, status.st_ino, changed
