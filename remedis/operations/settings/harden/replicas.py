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
_WRITES = ("set", "setex", "hset", "lpush", "rpush", "sadd", "zadd", "xadd")


def require_replicas(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if a new min-replicas-to-write or min-replicas-max-lag would make a primary in use refuse writes.

    A server that nobody uses yet is being set up, and its replicas may be yet to come.
    """
    if (shortage := _shortage(server, changes)) and _is_in_use(server):
        raise Failure(f"{shortage}; nothing was changed. Connect the replicas first.")


def warn_of_refused_writes(server: ReadOnlyServer, changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield a warning if a primary is to need more replicas than it has."""
    if shortage := _shortage(server, changes):
        yield Finding("writes-refused", "warning", "min-replicas-to-write", f"{shortage} until its replicas connect")


def _is_in_use(server: ReadOnlyServer) -> bool:
    """Return whether a server holds keys, has a blocked client, or shows past writes, as a drained queue does."""
    return bool(
        server.databases()
        or int(server.info("clients").get("blocked_clients", 0))
        or int(server.info("persistence").get("rdb_changes_since_last_save", 0))
        or {f"cmdstat_{name}" for name in _WRITES} & server.info("commandstats").keys()
    )


def _shortage(server: ReadOnlyServer, changes: Sequence[Change]) -> str | None:
    """Return a message if the changes would make a primary start to refuse writes for lack of replicas, or None."""
    new = {change.subject: str(change.after) for change in changes if change.subject in _SETTINGS}
    new = {name: value for name, value in new.items() if value.isdecimal()}  # the server will refuse anything else
    if not new:
        return None
    replication = server.info("replication")
    if replication["role"] != "master":
        return None
    now = read_live(server, _SETTINGS)
    then = now | new
    lags = [int(replica["lag"]) for replica in replicas_in(replication) if replica["state"] == "online"]

    def in_step(settings: Mapping[str, str]) -> int:
        """Return how many online replicas lag by no more than the min-replicas-max-lag of these settings."""
        return sum(lag <= int(settings["min-replicas-max-lag"]) for lag in lags)

    if in_step(now) >= replicas_needed(now) and in_step(then) < replicas_needed(then):
        return (
            f"it has {count(in_step(then), 'replica')} in step, so with min-replicas-to-write "
            f"{replicas_needed(then)} it would refuse all writes"
        )
    return None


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
