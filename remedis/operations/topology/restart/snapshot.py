"""Getting a server's last write onto its disk, in files that it can load. Its restart may well end in SIGKILL."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from remedis.core.errors import Failure
from remedis.framework.context import ApplyContext
from remedis.framework.events import Pause
from remedis.keyspace.members import Member
from remedis.server.session import Session
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import wait_for

PAUSE_MS = 30_000  # it ends by itself if we are killed
_RENEW_EVERY = 1.0  # seconds
_SAVING = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")


@dataclass
class Hold:
    """A pause of a server's writes."""

    is_in_force: bool  # Redis 6.0 cannot pause writes alone
    is_left_to_lapse: bool = False


@contextmanager
def holding_writes(context: ApplyContext, member: Member) -> Iterator[Hold]:
    """Pause a server's writes for the block, and yield the Hold. A replica then applies none from its primary.

    A thread renews the pause each second. CLIENT UNPAUSE ends it after the block, unless `is_left_to_lapse` is set on
    the Hold: then it runs out by itself. Before Redis 6.2 nothing is paused.
    """
    with closing(Session(context.session.network)) as session:
        server = context.writable(session.connect(member.host.endpoint))
        stopping = threading.Event()

        def renew() -> None:
            """Send CLIENT PAUSE WRITE again each second until `stopping` is set, and ignore any Failure."""
            while not stopping.wait(_RENEW_EVERY):
                with suppress(Failure):  # the link refuses a new process
                    server.call("CLIENT", "PAUSE", PAUSE_MS, "WRITE")

        hold = Hold(member.server.release.version >= (6, 2))
        if not hold.is_in_force:
            yield hold
            return
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            server.call("CLIENT", "PAUSE", PAUSE_MS, "WRITE")
            yield hold
        finally:
            stopping.set()
            renewer.join()
            with suppress(Failure):
                if not hold.is_left_to_lapse:
                    server.call("CLIENT", "UNPAUSE")


def save(context: ApplyContext, name: str, hold: Hold) -> Iterator[Pause]:
    """Have the server `name` run BGREWRITEAOF if it has an AOF, or else BGSAVE, and wait for the end.

    Raise Failure if that fails, or if the dump lacks writes although `hold` has paused them.
    An old AOF may be damaged, or hold commands that the new process refuses. A new one is only the data.
    """

    def is_busy(group: Group) -> str | None:
        """Return a reason to wait while the server runs a BGSAVE, or has an AOF rewrite running or scheduled."""
        return f"{name} is saving its data" if any(group.member(name).info[flag] == "1" for flag in _SAVING) else None

    member = (yield from wait_for(context, is_busy)).member(name)
    has_aof = member.info["aof_enabled"] == "1"
    context.writable(member.server).call("BGREWRITEAOF" if has_aof else "BGSAVE")
    info = (yield from wait_for(context, is_busy)).member(name).info
    is_stale = not has_aof and hold.is_in_force and info["rdb_changes_since_last_save"] != "0"
    if is_stale or info["aof_last_bgrewrite_status" if has_aof else "rdb_last_bgsave_status"] != "ok":
        raise Failure(f"{name} is not restarted, since it could not save its data")
