"""The base of the tasks that change who is what."""

import re
from collections.abc import Collection, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

from remedis.core.errors import Failure, UsageError
from remedis.core.options import flag
from remedis.core.results import ColumnKind, Finding, Table, Value
from remedis.core.text import count, did_you_mean
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Pause, Step
from remedis.framework.operation import Impact, Operation
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.toolkit.config.borrowed import still_borrowed
from remedis.toolkit.config.logins import require_rights
from remedis.toolkit.groups.announcement import PRIORITY
from remedis.toolkit.groups.handover import (
    EndHandOver,
    HandOver,
    ReturnPriorities,
    TellSentinels,
    check_hand_over,
    require_no_open_slot,
)
from remedis.toolkit.groups.membership import Follow, FullSync
from remedis.toolkit.groups.persistence import warn_of_blind_save, warn_of_data_missed_at_start
from remedis.toolkit.groups.picture import Group, is_ghost
from remedis.toolkit.groups.planner import (
    UNKNOWN,
    Promote,
    Reinstate,
    Repoint,
    Resync,
    Role,
    Roles,
    Transition,
    replicas_of,
    roles_after,
)
from remedis.toolkit.groups.settings import read_settings, replicas_needed
from remedis.toolkit.groups.successor import require_databases, require_login, require_modules, roles_of
from remedis.toolkit.groups.survey import GaveUp, look, wait_for
from remedis.toolkit.groups.writes import reporting_failed_snapshots
from remedis.toolkit.keys.headroom import check_backlog

# Released as rebalance's own. A change of roles must not meet a move of slots, so they share it.
TOPOLOGY_LOCK = "rebalance"
# The record of the last `failover`, which overrules an unfinished restart's wish to give a role back.
CHOSEN_PRIMARY = "failover"
_RECONNECT = 2.0  # seconds; a replica tries once a second
_COLUMNS: dict[str, ColumnKind] = dict.fromkeys(["server", "machine", "before", "after"], "text")


class GroupOperation(Operation[Action]):
    """Works on each primary with its replicas, and on each cluster."""

    scope: ClassVar[Scope] = Scope.GROUP
    impact: ClassVar[Impact] = Impact.REMOVES

    def lock_name(self) -> str | None:
        """Return TOPOLOGY_LOCK, which all tasks that change roles or move slots share, so that they never overlap."""
        return TOPOLOGY_LOCK

    def plan(self, context: PlanContext) -> Actions:
        """Wait for loads and syncs, and yield the steps that end an earlier hand-over, then those of `plan_group`.

        The job's first plan also stores the roles that it sees, for the table of before and after.
        """
        group = yield from _when_at_rest(context)
        yield from finish_hand_overs(context, group)
        roles = serving_roles(context, group)
        first_roles(context, roles)
        yield from self.plan_group(group, roles, context)

    def plan_group(self, group: Group, roles: Roles, context: PlanContext) -> Actions:
        """Yield the task's own steps. `roles` are those after any stuck hand-over has been ended."""
        raise NotImplementedError

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run the step. If it fails, also report any primary that a failed snapshot has stopped."""
        return reporting_failed_snapshots(context, work.run(context))


def serving_roles(context: PlanContext, group: Group) -> dict[str, Role]:
    """Return each member's role by name, as it will be once a primary that is stuck in a FAILOVER serves again."""
    return roles_after(roles_of(context, group), *(Reinstate(name) for name in _stuck(group)))


def _stuck(group: Group) -> list[str]:
    """Return the servers that are in a FAILOVER while no other is a primary."""
    return [each.name for each in group.live if each.is_handing_over and group.primaries in ([], [each])]


def _when_at_rest(context: PlanContext) -> Generator[Pause, None, Group]:
    """Wait until each member has loaded its data and is in sync, and return the group as it is then.

    If the wait runs out, return it all the same. A member that is down is waited for only when the job plans again
    after a fault.
    There is no wait during a stuck FAILOVER, or if the Sentinels have missed a hand-over.
    """
    group = look(context)
    is_after_a_fault = context.job.plans > 1

    def unrest(now: Group) -> str | None:
        """Return a message on a member that is not in sync, or None if there is none to wait for.

        A stuck FAILOVER, or a hand-over that the Sentinels have missed, gives None too, since a step must end it.
        """
        members = [each for each in now.members.values() if each.connection or each.is_loading or is_after_a_fault]
        restless = [each.name for each in members if not (each.is_healthy or (now.is_cluster and now.is_dead(each)))]
        is_passing = restless and not _stuck(now) and not _unannounced(now)
        return f"{restless[0]} is not in sync" if is_passing else None

    if not unrest(group):
        return group
    with suppress(GaveUp):
        if not (is_after_a_fault or _is_syncing(group)):
            yield from wait_for(context, lambda now: None if _is_syncing(now) else unrest(now), _RECONNECT)
        return (yield from wait_for(context, unrest))
    return look(context)


def _is_syncing(group: Group) -> bool:
    """Return whether any member is loading its data or is in a full sync.

    A sync that still waits for the primary's fork counts too. Only the primary shows that one.
    """
    members = group.members.values()
    is_waiting = any("state=wait_bgsave" in line for member in members for line in member.info.values())
    return is_waiting or any(member.is_catching_up for member in members)


def _unannounced(group: Group) -> tuple[str, str] | None:
    """Return the names of the old and the new primary, if all live Sentinels have missed a hand-over. Else None.

    They have if all name the same server, which is by now a healthy replica of the group's only primary.
    """
    believed = {group.believed_primary(sentinel) for sentinel in group.live_sentinels}
    old = group.members.get(believed.pop()) if len(believed) == 1 else None
    if old and old.is_healthy and [group.primary_of(old)] == [primary.name for primary in group.primaries]:
        return old.name, group.primaries[0].name
    return None


def finish_hand_overs(context: PlanContext, group: Group) -> Actions:
    """Yield the steps that end a stuck FAILOVER, tell Sentinels of a hand-over, and put borrowed priorities back.

    A run that was cut off can leave these. The servers show it, so any run can finish it.
    """
    for name in _stuck(group):
        primary = group.members[name]
        others = [each.name for each in group.live if each is not primary]
        target = group.primary_of(primary) if group.primary_of(primary) in others else next(iter(others), name)
        yield EndHandOver(name, target or name).as_step()
    if pair := _unannounced(group):
        yield TellSentinels(*pair).as_step()
    yield from returned_priorities(context, group)


def returned_priorities(context: PlanContext, group: Group) -> Iterator[Step[Action]]:
    """Yield the step that puts back the replica priorities which a killed hand-over has borrowed, if there are any."""
    borrowed = {
        member.name: change
        for member in (group.live if group.sentinels else ())
        for change in still_borrowed(context, member.server)
        if change.subject == PRIORITY
    }
    if borrowed:
        yield ReturnPriorities(borrowed).as_step()


def action_for(
    context: PlanContext,
    group: Group,
    roles: Roles,
    transition: Transition,
    *,
    follows_a_drain: bool = False,
    restarted: Container[str] = (),
) -> Generator[Finding, None, Action]:
    """Check the servers for a Promote, Repoint or Resync, yield the findings, and return the action that makes it.

    Raise Failure if a server is not fit for it, and ValueError for any other transition.
    With `follows_a_drain`, open slots are no obstacle, since the drain closes them first.
    The servers in `restarted` will have started from their files by then.
    """
    match transition:
        case Promote(replica, _):
            if not follows_a_drain:  # which closes the slots that a killed run has left open
                require_no_open_slot(context, group, group.member(roles[replica].primary or ""))
            yield from check_hand_over(context, group, roles, transition)
            for name in () if group.sentinels else (roles[replica].primary or "", replica):
                yield from warn_of_blind_save(context, group.member(name))
            yield from () if replica in restarted else warn_of_data_missed_at_start(context, group.member(replica))
            return HandOver(roles[replica].primary or "", transition)
        case Repoint(replica, primary):
            require_login(group.member(replica), group.member(primary))
            is_within_its_shard = roles[replica].shard == roles[primary].shard
            if not is_within_its_shard:  # it takes a full sync
                require_modules(group.member(primary), group.member(replica))
                require_databases(group.member(primary), group.member(replica))
                yield from check_backlog(primary, group.member(primary).server)
            return Follow(replica, roles[replica].primary or "", primary, is_within_its_shard)
        case Resync(replica):
            if not group.is_cluster:
                require_rights(group.member(replica).server, replica, ["multi", "exec", "replicaof"])
            return FullSync(replica)
    raise ValueError(transition)


def require_enough_replicas(group: Group, before: Roles, after: Roles) -> None:
    """Raise Failure if a primary would be left with fewer healthy replicas than its min-replicas-to-write.

    `before` and `after` are the roles around a change. Only a primary that is new, or loses a replica, is checked.
    """
    for name in (role.name for role in after.values() if role.serves and role.healthy and not role.primary):
        had, left = (sum(replica.healthy for replica in replicas_of(roles, name)) for roles in (before, after))
        is_affected = left < had or before[name].primary
        if is_affected and (needed := replicas_needed(read_settings(group.member(name)))) > left:
            raise Failure(
                f"{name} has min-replicas-to-write {needed} and would be left with {count(left, 'replica')}, so it "
                "would refuse all writes. Add a replica first, or lower that setting"
            )


def with_roles(roles: Roles, plan: Sequence[Transition]) -> Iterator[tuple[Roles, Transition]]:
    """Yield a pair for each transition of the plan: the roles just before it, and the transition."""
    for transition in plan:
        yield roles, transition
        roles = roles_after(roles, transition)


def first_roles(context: PlanContext, roles: Roles) -> Roles:
    """Return the roles from before the job changed anything.

    The first call in a job stores `roles`. Later calls ignore the argument, and return the stored ones.
    """
    kept: list[Roles] = context.job.kept(_no_roles)
    kept += [] if kept else [roles]
    return kept[0]


def _no_roles() -> list[Roles]:
    """Return an empty list, in which a job keeps the roles that its first plan saw."""
    return []


def topology_table(context: PlanContext, after: Roles, restarted: Collection[str] = ()) -> Table:
    """Return a table of each server's machine, its role when the job began, and its role in `after`.

    The servers in `restarted` get ', restarted' after their new role.
    """
    before = first_roles(context, after)
    everyone = {**after, **before}
    order = sorted(everyone.values(), key=lambda role: (role.primary or role.name, bool(role.primary), role.name))
    rows: list[list[Value]] = []
    for role in order:
        then, now = describe_role(before.get(role.name)), describe_role(after.get(role.name))
        rows.append([role.name, role.machine, then, f"{now}, restarted" if role.name in restarted else now])
    return Table("topology", _COLUMNS, rows)


def describe_role(role: Role | None) -> str:
    """Return a role in the words of the topology table, such as 'replica of a (no link)'."""
    if not role:
        return "not a member"
    if role.primary == UNKNOWN:
        return "replica of no member" if role.holding else "down"
    what = f"replica of {role.primary}" if role.primary else "primary" if role.serves else "primary without slots"
    return what if role.healthy else f"{what} ({'no link' if role.holding else 'down'})"


def without_ghosts(group: Group, roles: Roles) -> dict[str, Role]:
    """Return the roles without the entries of nodes whose address another has taken."""
    return {name: role for name, role in roles.items() if not is_ghost(group.members[name])}


def with_outage(said: str, counts: Mapping[str, int]) -> str:
    """Return the message `said`, with "; no primary for ..." added if `counts["no_primary_ms"]` is not 0."""
    milliseconds = counts["no_primary_ms"]
    return f"{said}; no primary for {format_duration(milliseconds / 1000)}" if milliseconds else said


def require_known(run: Run, option: str, words: Iterable[str]) -> None:
    """Raise UsageError if one of `words` is no inventory host, and looks like no address or node id.

    The words were given for the flag `option`, which the message names.
    A misspelt host would otherwise be in no selected group, and the run would succeed.
    """
    names = run.fleet.names if run.fleet else {}
    for word in words:
        if word not in names and not re.fullmatch(r".+:[0-9]+|[0-9a-f]{40}", word):
            raise UsageError(f"{flag(option)}: there is no host {word}.{did_you_mean(word, names)}")


def host_called(context: PlanContext, word: str) -> Host | None:
    """Return the host with this inventory name or `host:port` address, listed or not. For any other word, None."""
    if word in context.fleet.names:
        return context.fleet.host(word)
    address, _, port = word.rpartition(":")
    return context.fleet.locate(context.host, address, int(port)) if address and port.isdecimal() else None
