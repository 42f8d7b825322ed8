"""What tasks that write report files share."""

import os
from pathlib import Path

from remedis.core.errors import UsageError


def check_destination(flag: str, path: Path | None) -> None:
    """Better now than after a scan of an hour."""
    if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
        cause = "it is a folder" if path.is_dir() else f"{path.parent} is not a folder that can be written to"
        raise UsageError(f"{flag}: cannot write {path}: {cause}")
