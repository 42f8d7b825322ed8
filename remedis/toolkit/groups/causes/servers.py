"""Causes that lie in one server."""

import time
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

from remedis.core.errors import Failure
from remedis.core.text import count
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.server.refusals import is_busy
from remedis.toolkit.activity.server_log import read_log
from remedis.toolkit.config.stopped import DAMAGED_AOF, StoppedServer
from remedis.toolkit.groups.causes.cause import Cause, unused_archive
from remedis.toolkit.groups.one_primary import has_started_afresh, likeliest_primary
from remedis.toolkit.groups.picture import Group, is_only_behind, may_lose_keys
from remedis.toolkit.groups.settings import read_settings
from remedis.toolkit.groups.successor import login_obstacle
from remedis.toolkit.groups.versions import can_load

# The masteruser of a replica that `repair` has detached. No primary knows it, so the replica asks for no sync.
DETACHED = "remedis-detached"
_RECENT = 120  # seconds
# What a replica logs when a sync fails, and what that means.
_SYNC_FAULTS = {
    "Opening the temp file needed": "it cannot make a file in its dir. See to that folder's owner and mode",
    "Write error or short write": "it cannot write the dump. Make room on its disk",
    "Failed trying to load": "it cannot load the dump. Give it the modules of its primary",
    "SSL routines": "its TLS handshake fails. See to its tls-replication and its certificates",
    "NOPERM": "its masteruser may not replicate. Give that user +psync +replconf +ping, and +sync for a dual channel",
}


class SyncFault(Enum):
    """The failures of a sync that `repair` has a step for."""

    LOGIN = auto()
    RELEASE = auto()


def busy_script(group: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield a cause for each server that answers only BUSY, since a script or a function is running."""
    # Others miss a busy server as if it were dead, and it must not be replaced for that.
    symptoms = ("no-primary", "majority-lost", "sentinel-blind", "replica-lag", "node-down", "cluster-down", "errors")
    for member in (each for each in group.absent if is_busy(each.problem)):
        evidence = "a script or a function has outrun its time limit, and every other client gets BUSY"
        yield Cause("busy-script", member.name, evidence, symptoms)


def wont_start(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield a cause for each stopped server whose log shows that its last start has failed."""
    stopped = (each for each in group.absent if not (each.refuses_us or is_busy(each.problem)))
    for member in (each for each in stopped if each.host.file_access):
        with suppress(Failure):  # its machine may be down as well
            if failure := StoppedServer(context, member.host).last_failure():
                evidence, task = f"it exited at its last start: {failure}", "repair" if failure == DAMAGED_AOF else None
                symptoms = ["no-primary", "majority-lost", "cluster-down"] if _has_no_stand_in(group, member) else []
                yield Cause("wont-start", member.name, evidence, ["node-down", *symptoms], task)


def _has_no_stand_in(group: Group, member: Member) -> bool:
    """Return whether no other server can replace this stopped one, so that the group serves only once it starts."""
    return not group.live or (group.is_cluster and group.absent == [member] and not group.replicas_of(member))


def sync_failing(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield a cause for each replica that cannot sync with its healthy primary, where the reason can be found."""
    for replica in (each for each in group.live if not (each.is_healthy or each.is_loading)):
        primary = group.members.get(group.primary_of(replica) or "")
        if primary and primary.is_healthy:
            with suppress(Failure):  # a cause that we may not see stays a symptom
                yield from _failing_sync(context, group, replica, primary)


def _failing_sync(context: PlanContext, group: Group, replica: Member, primary: Member) -> Iterator[Cause]:
    """Yield at most one cause: a dump that the replica cannot load, a refused login, or a fault in its recent log."""

    def cause(why: str, fault: SyncFault | None = None) -> Cause:
        """Return a `sync-failing` Cause with the reason `why`. Only with a `fault` is `repair` its cure.

        A login fault also gets the flags that guard the replica's keys, and --to if the primary seems emptied.
        """
        evidence = f"it cannot synchronise with {primary.name}: {why}"
        flags = _flags_for_a_login(replica, primary) if fault is SyncFault.LOGIN else {}
        if fault is SyncFault.LOGIN and (doubt := emptied_primary(group, replica, primary)):
            evidence += f". {doubt}"
            flags["to"] = likeliest_primary(group.roles(), None)
        return Cause("sync-failing", replica.name, evidence, ["replica-lag"], fault and "repair", flags, details=fault)

    ours, theirs = replica.server.release, primary.server.release
    is_detached = read_settings(replica).get("masteruser") == DETACHED
    if not can_load(ours, theirs) and (is_detached or not _can_resume(replica, primary)):
        why = f"{ours} cannot load the dump of {theirs}"
        if is_detached:
            yield cause(f"{why}. It is detached meanwhile. Restart it as {theirs}")
        else:
            forks = int(primary.info.get("sync_full", 0))
            yield cause(f"{why}, which forks for each attempt ({forks:,} full syncs so far)", SyncFault.RELEASE)
    elif not _is_getting_data(replica) and (problem := login_obstacle(replica, primary)):
        yield cause("it was detached, and need not be any more" if is_detached else problem, SyncFault.LOGIN)
    elif replica.host.file_access:
        lines = [line.text for line in read_log(context.on(replica.host)) if line.at > time.time() - _RECENT]
        since = max((number for number, line in enumerate(lines) if "Finished with success" in line), default=0)
        logged = "\n".join(lines[since:])
        yield from [cause(meaning) for phrase, meaning in _SYNC_FAULTS.items() if phrase in logged][:1]


def _is_getting_data(replica: Member) -> bool:
    """Return whether a replica is loading, or has received part of a dump."""
    # Valkey shows a sync in progress also while its primary refuses it.
    return replica.is_loading or int(replica.info.get("master_sync_read_bytes", 0)) > 0


def emptied_primary(group: Group, replica: Member, primary: Member) -> str | None:
    """Return a message that asks for --to, if the primary seems to have restarted empty. Else return None.

    Only the failing sync then keeps the replica's data from being erased. Clusters are not checked.
    """
    roles = group.roles()
    pair = {member.name: roles[member.name] for member in (replica, primary)}
    if group.is_cluster or not primary.is_primary or not has_started_afresh(pair, pair[primary.name]):
        return None
    return (
        f"{primary.name} seems to have restarted empty: it has {count(primary.keys, 'key')}, and {replica.name} has "
        f"{replica.keys:,}. Choose with --to which one is to be the primary"
    )


def _flags_for_a_login(replica: Member, primary: Member) -> dict[str, object]:
    """Return the `repair` flags for mending a replica's login, or {} if the sync that follows can cost it no key.

    They are --check with --archive. A cluster node gets --check, with --accept-loss if it only seems to be behind.
    """
    if not may_lose_keys(replica, primary):
        return {}
    if replica.node:
        return {"accept_loss": is_only_behind(replica, primary), "check": True}
    return {"archive": unused_archive(replica.name), "check": True}


def has_writes_of_its_own(replica: Member, primary: Member) -> bool:
    """Return whether a replica has keys, and is ahead of the primary or has a history that the primary lacks."""
    if not replica.server.databases():
        return False
    ends = primary.info["master_repl_offset"], primary.info["second_repl_offset"]
    end = dict(zip(primary.histories, ends, strict=False)).get(replica.replication_id)
    return end is None or replica.offset > int(end)


def _can_resume(replica: Member, primary: Member) -> bool:
    """Return whether a replica could resume by a partial sync from the primary's backlog, and so needs no dump."""
    is_in_backlog = replica.offset + 1 >= int(primary.info["repl_backlog_first_byte_offset"])
    return is_in_backlog and replica.replication_id in primary.histories and not replica.is_catching_up
