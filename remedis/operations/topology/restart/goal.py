"""The goal of a rolling restart: these processes are gone, and this server is the primary."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Self

from remedis.core.errors import Failure, TransientError
from remedis.core.text import first_few, is_secret
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import Release
from remedis.toolkit.config.goals import same
from remedis.toolkit.config.restart_command import installed_release, restart_script
from remedis.toolkit.groups.operation import CHOSEN_PRIMARY
from remedis.toolkit.groups.persistence import config_files
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Roles
from remedis.toolkit.groups.settings import read_settings

_RELEASED_RECORD = "restart"  # the run id, whether it was a primary, and when its command was sent
# The part of the goal that outlives its command: a restart of any of the group's servers gives the role back.
LENT_ROLE = "lent-role"
_KEPT_FOR = 86_400  # seconds


@dataclass
class RestartGoal:
    """The processes to restart, and the `primary` that gets its role back: None under Sentinel or in a cluster."""

    run_ids: dict[str, str]  # by host
    primary: str | None
    since: float  # in seconds since 1970
    regrouped: list[str] = field(default_factory=list)  # a primary that hands over, and its direct replicas
    releases: dict[str, list[str]] = field(default_factory=dict)  # by host: the one it ran, and the one installed
    saved: dict[str, list[str]] = field(default_factory=dict)  # by host: a digest of each setting in its files

    @classmethod
    def resolve(cls, context: PlanContext, group: Group, roles: Roles, earlier: Any) -> Self:
        """Return the goal for the selected servers: the run ids to replace, and the primary that gets its role back.

        It also notes each server's release and saved settings, and claims the servers for this job. `earlier` is an
        unfinished run's goal as a dict, if any. What is still valid of it is kept, but a server whose program or files
        have changed since its restart is restarted again. Raise Failure if a primary that lent its role in such a run
        is now apart from its replicas.
        """
        servers = _selected(context, group)
        kept = cls(**earlier) if earlier else cls._released(context, servers)
        lent = context.records.get(context.keyspace, LENT_ROLE, _KEPT_FOR)
        if lent and not earlier:
            kept = replace(kept, **lent)
        for name in servers.keys() & roles.keys() & kept.run_ids.keys():
            if kept.is_restarted(name, servers[name]) and kept._is_outdated(context, group.members[name]):
                kept._forget(name)
        run_ids = {name: kept.run_ids.get(name) or run_id_of(server) for name, server in servers.items()}
        # One that is away just now is still to be waited for.
        run_ids |= {name: run_id for name, run_id in kept.run_ids.items() if name in context.run.named}
        goal = cls(run_ids, None, time.time(), [], dict(kept.releases), dict(kept.saved))
        for name in (servers.keys() & roles.keys()) - goal.releases.keys():
            installed = installed_release(context, context.fleet.host(name), servers[name])
            goal.releases[name] = [str(servers[name].release), str(installed or servers[name].release)]
            if (saved := _saved_settings(context, group.members[name])) is not None:
                goal.saved[name] = sorted(saved)
        if group.is_cluster:
            return goal
        # A failover since then is the operator's last word on who is the primary.
        is_overruled = context.records.get(context.keyspace, CHOSEN_PRIMARY, time.time() - kept.since)
        primary = next((name for name, role in roles.items() if not role.primary), None)
        if lent and not is_overruled:
            _require_one_group(context, roles, lent["primary"], lent["regrouped"])
        if not is_overruled:
            goal.since = kept.since
            goal.regrouped = kept.regrouped
            # Unless the unfinished run has lent the role, someone else has moved it, and the clients with it.
            primary = kept.primary if kept.primary in roles and (lent or not earlier) else primary
        if primary in run_ids and not goal.regrouped:
            goal.regrouped = [name for name, role in roles.items() if primary in (name, role.primary)]
        goal.primary = None if group.sentinels else primary
        return goal

    def next_release(self, context: PlanContext, group: Group, member: Member) -> Release | None:
        """Return the release that a server is expected to come back as, or None if no change is expected.

        The restart command may start a program that remedis cannot see. Then the restarted servers show its release.
        """
        running = member.server.release
        installed = installed_release(context, member.host, member.server)
        if installed and installed != running:
            return installed
        surprises = (
            other.server.release
            for other in group.live
            if self.releases.get(other.name) == [str(running)] * 2 and other.server.release != running
        )
        return next(surprises, None)

    def is_restarted(self, name: str, server: ReadOnlyServer) -> bool:
        """Return whether a server is another process than when the goal was set."""
        return run_id_of(server) != self.run_ids[name]

    def lent_role(self) -> dict[str, Any]:
        """Return the record that lets a later run give the primary its role back: `primary`, `since`, `regrouped`."""
        return {"primary": self.primary, "since": self.since, "regrouped": self.regrouped}

    def _is_outdated(self, context: PlanContext, member: Member) -> bool:
        """Return whether a restarted server needs another restart, since its program or files have changed again."""
        installed = installed_release(context, member.host, member.server)
        if installed and str(installed) not in (str(member.server.release), *self.releases.get(member.name, ())[1:]):
            return True
        before = self.saved.get(member.name)
        now = _saved_settings(context, member) or {}
        return before is not None and any(digest not in before and not is_live for digest, is_live in now.items())

    def _forget(self, name: str) -> None:
        """Take a server out of the goal."""
        del self.run_ids[name]
        self.releases.pop(name, None)
        self.saved.pop(name, None)

    @classmethod
    def _released(cls, context: PlanContext, servers: Mapping[str, ReadOnlyServer]) -> Self:
        """Return a goal made from the records that an older remedis left of an unfinished restart. It may be empty."""
        goal = cls({}, None, time.time())
        for name, server in servers.items():
            for record in context.records.starting_with(server, _RELEASED_RECORD):
                if record.name == _RELEASED_RECORD and time.time() - record.written < _KEPT_FOR:
                    goal.run_ids[name], was_primary, _ = record.value
                    goal.since = min(goal.since, record.written)
                    goal.primary = name if was_primary else goal.primary
        return goal


def _require_one_group(context: PlanContext, roles: Roles, lender: str, regrouped: list[str]) -> None:
    """Raise Failure if `lender`, a primary that handed over in a restart, is now apart from its former replicas.

    `regrouped` names it and those replicas. `roles` has the servers that are in the group now.
    """
    replicas = [name for name in regrouped if name != lender]
    if lender in roles and (not replicas or roles.keys() & replicas):
        return
    keep = context.command("failover", to=next((name for name, role in roles.items() if not role.primary), lender))
    raise Failure(
        f"{lender} handed over in a restart that was cut off, and is now apart from {first_few(replicas)}. "
        f"If it has restarted since, there are two primaries: run `remedis repair` on both. If they are meant to be "
        f"apart, run `{keep}`"
    )


def _saved_settings(context: PlanContext, member: Member) -> dict[str, bool] | None:
    """Return {digest: whether the server runs with that value}, for each setting in a server's config files.

    A digest is a hash of the name and the saved value. Secrets and replicaof are left out.
    Return None if the files cannot be read.
    """
    found = {}
    try:
        files = config_files(context, member)
        for name, live in read_settings(member).items():
            if name != "replicaof" and not is_secret(name) and (value := files.at_start(name)) is not None:
                digest = sha256(f"{name} {value}".encode(errors="surrogateescape")).hexdigest()[:12]
                found[digest] = same(name, value, live)
    except TransientError:
        raise
    except Failure:
        return None
    return found


def answering(group: Group) -> dict[str, ReadOnlyServer]:
    """Return the servers and the Sentinels that answer, by name."""
    return {each.name: each.server for each in group.live} | {each.name: each.server for each in group.live_sentinels}


def _selected(context: PlanContext, group: Group) -> dict[str, ReadOnlyServer]:
    """Return the selected servers and Sentinels that answer and have a restart command, and claim them for this job.

    One that another job has claimed is left out.
    """
    claims = context.run.shared(_claims)
    job = context.host.name
    return {
        name: server
        for name, server in answering(group).items()
        if name in context.run.named
        and restart_script(context.fleet.host(name))
        and claims.setdefault(server.endpoint.identity, job) == job
    }


def _claims() -> dict[str, str]:
    """Return an empty dict, in which a run notes which job restarts each server. Groups may share their Sentinels."""
    return {}


def finished_records(context: PlanContext, servers: Mapping[str, ReadOnlyServer]) -> list[int]:
    """Return the ids of the records to remove once the restart has succeeded.

    Those are the record of a primary's lent role, and any that an older remedis has left.
    """
    lent = context.records.starting_with(context.keyspace, LENT_ROLE)
    found = (each for server in servers.values() for each in context.records.starting_with(server, _RELEASED_RECORD))
    return [record.id for record in (*lent, *found) if record.name in (LENT_ROLE, _RELEASED_RECORD)]


def run_id_of(server: ReadOnlyServer) -> str:
    """Return the server's run id. Raise Failure if it shows none."""
    if not (run_id := server.about.get("run_id")):
        raise Failure(f"{server.endpoint.address} has no run id, so its restart could not be verified")
    return run_id
