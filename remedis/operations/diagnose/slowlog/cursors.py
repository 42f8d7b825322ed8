"""How far each server's slowlog has been dealt with."""

from dataclasses import astuple, dataclass
from typing import Literal

from remedis.keyspace.records import ReadOnlyRecords, Records
from remedis.server.connection import ReadOnlyServer

# Each has a cursor of its own, so that a look by hand takes nothing from the job that ships or alerts.
Purpose = Literal["seen", "notified", "shipped"]


@dataclass(frozen=True)
class SlowlogCursor:
    """The last slowlog entry that was read. Ids start again when a server restarts, and go on after SLOWLOG RESET."""

    run_id: str = ""
    last_id: int = -1
    # While events are being appended: where they begin, so that after a kill the file can tell how far it got.
    file: str | None = None
    offset: int | None = None

    def position(self, run_id: str) -> int:
        """Return the id of the last entry that was seen, or -1 if the server's present `run_id` shows a restart."""
        return self.last_id if run_id == self.run_id else -1


def load(records: ReadOnlyRecords, server: ReadOnlyServer, purpose: Purpose) -> SlowlogCursor:
    """Return how far a server's slowlog has been seen, notified or shipped, as `purpose` says. At first it is empty."""
    return SlowlogCursor(*records.get(server, f"slowlog:{purpose}") or ())


def save(records: Records, server: ReadOnlyServer, purpose: Purpose, cursor: SlowlogCursor) -> None:
    """Store how far a server's slowlog has been seen, notified or shipped, as `purpose` says."""
    records.put(server, f"slowlog:{purpose}", astuple(cursor))
