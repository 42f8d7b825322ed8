"""The settings by which a primary needs its replicas, and they find it."""

from collections.abc import Iterator, Mapping, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.core.text import count
from remedis.keyspace.members import replicas_in
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config.live import read_live
from remedis.toolkit.groups.settings import DEFAULTS, replicas_needed

_SETTINGS = ("min-replicas-to-write", "min-replicas-max-lag")
_ADDRESS = ("port", "tls-port", "bind")


def require_replicas(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if a new min-replicas-to-write or min-replicas-max-lag would make a primary refuse writes."""
    new = {change.subject: str(change.after) for change in changes if change.subject in _SETTINGS}
    new = {name: value for name, value in new.items() if value.isdecimal()}  # the server will refuse anything else
    if not new:
        return
    replication = server.info("replication")
    # An empty server is being set up, and its replicas may be yet to come.
    if not (replication["role"] == "master" and server.databases()):
        return
    now = read_live(server, _SETTINGS)
    then = now | new
    lags = [int(replica["lag"]) for replica in replicas_in(replication) if replica["state"] == "online"]

    def in_step(settings: Mapping[str, str]) -> int:
        """Return how many online replicas lag by no more than the min-replicas-max-lag of these settings."""
        return sum(lag <= int(settings["min-replicas-max-lag"]) for lag in lags)

    if in_step(now) >= replicas_needed(now) and in_step(then) < replicas_needed(then):
        raise Failure(
            f"it has {count(in_step(then), 'replica')} in step, so with min-replicas-to-write "
            f"{replicas_needed(then)} it would refuse all writes; nothing was changed. Connect the replicas first."
        )


def warn_of_new_address(server: ReadOnlyServer, changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield a warning for each port or bind address that a server gives up.

    Its clients and replicas stay connected, so the harm shows only when they must connect again.
    """
    for change in (change for change in changes if change.subject in _ADDRESS):
        before = str(change.before) or DEFAULTS["bind"]  # Redis 6.2 shows its default as nothing
        given_up = set(before.split()) - {"0", *str(change.after).split()}
        if given_up:
            replicas = len(list(replicas_in(server.info("replication"))))
            message = f"it has {count(replicas, 'replica')}. A replica or client" if replicas else "a client"
            message += " that knows only the old value stays connected, but cannot connect again"
            yield Finding("address-changes", "warning", change.subject, message)


def warn_of_refused_reads(server: ReadOnlyServer, changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield a warning if a replica that has lost its primary is to stop serving stale data."""
    for change in (change for change in changes if change.subject == "replica-serve-stale-data"):
        if str(change.after).lower() == "no" and server.info("replication").get("master_link_status") == "down":
            message = "its link to its primary is down, so it refuses all reads until that is back"
            yield Finding("reads-refused", "warning", change.subject, message)
