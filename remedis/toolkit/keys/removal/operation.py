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
        """Return the options that define the work, with `archive` as True or False.

        The archive's path does not affect the data.
        """
        return dict(self) | {"archive": bool(self.archive)}

    def turn_name(self, host: Host) -> str | None:
        """Return the name of the lock by which runs that archive or restore take turns, or None without --archive."""
        return ARCHIVE_TURN if self.archive else None

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise if --db, --keys-from or --archive cannot be used. Open the archive, or in a check only test it."""
        super().prepare(run, hosts)
        prepare_archive(run, self.archive)
