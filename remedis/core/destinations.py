"""Checks the file that a report or a plan is to go to, before the work begins."""

import os
from pathlib import Path

from remedis.core.errors import UsageError

# How the files begin that hold the only copy of some data, or a record that cannot be made again.
_NEVER_REPLACED = {
    b'{"record":"header","format":"remedis-archive"': "an archive",
    b"REDIS0": "a dump",
    b"VALKEY0": "a dump",
    b"SQLite format 3": "a journal",
}


def check_destination(flag: str, path: Path | None) -> None:
    """Raise UsageError if the path cannot be written, or holds an archive, an RDB dump or an SQLite journal.

    Any other existing file may be replaced. `flag` names the option in the message.
    """
    if not path:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        cause = "it is a folder" if path.is_dir() else f"{path.parent} is not a folder that can be written to"
        raise UsageError(f"{flag}: cannot write {path}: {cause}")
    start = first_bytes(path)
    for signature, kind in _NEVER_REPLACED.items():
        if start.startswith(signature):
            raise UsageError(f"{flag}: {path} is {kind}, and would be lost; choose another file")


def first_bytes(path: Path) -> bytes:
    """Return the first 100 bytes of a regular file, or b"" if the path is missing, unreadable or anything else."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(100)
