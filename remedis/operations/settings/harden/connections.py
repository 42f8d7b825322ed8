"""The settings by which a server refuses new connections."""

from collections.abc import Sequence

from remedis.core.errors import Failure
from remedis.core.results import Change
from remedis.core.text import count
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config.live import PORTS

_LISTENERS = (*PORTS, "unixsocket")


def require_a_listener(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if the changes close a server's last port or socket. Nobody could open it again."""
    new = {change.subject: str(change.after) for change in changes if change.subject in _LISTENERS}
    if new and all(new.get(name, server.setting(name)) in (None, "", "0") for name in _LISTENERS):
        raise Failure(
            "it would listen nowhere, and would not start again; nothing was changed. Open another port first"
        )


def require_free_connections(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if the changes lower maxclients to the number of open connections, or below it.

    No client could connect then, not even a run that would raise the limit again.
    """
    for change in changes:
        now, then = str(change.before), str(change.after)
        if change.subject != "maxclients" or not (now.isdecimal() and then.isdecimal()) or int(then) >= int(now):
            continue
        info = server.info("clients")
        taken = sum(int(info.get(name, 0)) for name in ("connected_clients", "cluster_connections"))
        # The limit covers replicas too, which connected_clients leaves out.
        taken += int(server.info("replication").get("connected_slaves", 0))
        if taken >= int(then):
            raise Failure(
                f"it has {count(taken, 'connection')}, so with maxclients {then} it would refuse new ones; "
                "nothing was changed. Close some first, or choose a higher limit."
            )
