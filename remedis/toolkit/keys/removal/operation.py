"""ArchivingOperation: the base of the tasks that remove data, and can save it first."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from remedis.core.options import File
from remedis.framework.context import Run
from remedis.framework.events import Work
from remedis.inventory.host import Host
from remedis.toolkit.keys.operation import KeyOperation
from remedis.toolkit.keys.removal.archiving import ARCHIVE_TURN, prepare_archive


class ArchivingOperation(KeyOperation[Work]):
    """Works on chosen keys, and takes --archive."""

    archive: File | None = Field(None, description="Save what is removed to this file first, for `restore`.")

    def work_for(self, host: Host) -> dict[str, Any]:
        """Return the options, with only whether there is an archive, since its path does not affect the data."""
        return dict(self) | {"archive": bool(self.archive)}

    def turn_name(self, host: Host) -> str | None:
        """Return the lock that archiving tasks share, or None without --archive."""
        return ARCHIVE_TURN if self.archive else None

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Check the keys' options, and that the archive can be written."""
        super().prepare(run, hosts)
        prepare_archive(run, self.archive)
