"""Checks of whether a group would outlive the loss of a server or a machine."""

from collections.abc import Iterator

from remedis.core.results import Finding
from remedis.core.text import command_line, count, first_few
from remedis.framework.events import Event
from remedis.inventory.host import is_loopback
from remedis.keyspace.members import replicas_in
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.toolkit.groups.planner import Role, Roles, plan_spread, primaries_by_machine, replicas_of
from remedis.toolkit.groups.sentinels import is_watched


def redundancy(check: CheckContext) -> Iterator[Event]:
    """Yield findings for a group that lacks Sentinels or replicas, or that depends on one machine.

    One server checks for the group: a primary with replicas or Sentinels, or the node that examines the cluster.
    Any other raises NotApplicable.
    """
    if check.member.nodes:
        if not check.examines_cluster:
            raise NotApplicable
    elif not (check.is_primary and (replicas_in(check.member.replication) or is_watched(check.server))):
        raise NotApplicable
    roles = check.group.roles()
    primaries = [role for role in roles.values() if role.serves and role.healthy and not role.primary]
    yield from _quorum(check)
    if check.group.sentinels or (check.group.is_cluster and any(role.primary for role in roles.values())):
        for primary in primaries:
            if not any(check.group.members[replica.name].connection for replica in replicas_of(roles, primary.name)):
                yield _no_replica(check, primary)
    yield from _same_machine(check, roles, primaries)


def _quorum(check: CheckContext) -> Iterator[Finding]:
    """Yield a critical finding if too few Sentinels answer for a failover, or else a warning if one is down.

    A group without Sentinels gets none.
    """
    group = check.group
    down = [sentinel.name for sentinel in group.sentinels if not sentinel.connection]
    live, needed = len(group.live_sentinels), group.sentinels_needed
    if not group.sentinels or (not down and live >= needed):
        return
    evidence = f"{live} of {count(len(group.sentinels), 'Sentinel')} answer, and a failover needs {needed}"
    if all(sentinel.host.listed for sentinel in group.live_sentinels):  # so the others' addresses may be retired
        down = [sentinel.name for sentinel in group.sentinels if sentinel.host.listed and not sentinel.connection]
    cure = f"Start {', '.join(down)}" if down else "Add Sentinels, or lower the quorum"
    if live < needed:
        yield Finding("no-quorum", "critical", group.sentinels[0].service, f"{evidence}. {cure}")
    else:
        yield Finding("sentinel-down", "warning", group.sentinels[0].service, f"{evidence}. {cure}")


def _no_replica(check: CheckContext, primary: Role) -> Finding:
    """Return the warning for a primary without a replica. Its remedy adds a listed spare, if there is one."""
    context, message = check.context, "has no replica, so nothing can take over from it"
    for spare in context.fleet.usable:
        if spare.text("redis_replica_of") == primary.name and spare.name not in check.group.members:
            return Finding("no-replica", "warning", primary.name, message, command_line("add-node", **spare.selector))
    message += f". Start an empty server, and list it with redis_replica_of={primary.name}"
    if "url" in context.host.selector:
        return Finding("no-replica", "warning", primary.name, message)
    remedy = command_line("add-node", check=True, inventory=context.host.selector.get("inventory"))
    return Finding("no-replica", "warning", primary.name, message, remedy)


def _same_machine(check: CheckContext, roles: Roles, primaries: list[Role]) -> Iterator[Finding]:
    """Yield warnings where one machine holds a primary with all its replicas, or half of the primaries or more.

    A group that is wholly on the loopback gets only a note, and none if it has no replica.
    """
    if all(is_loopback(role.machine) for role in roles.values()):
        if len(roles) > 1 and any(role.primary for role in roles.values()):
            yield Finding("same-machine", "info", "loopback", "all servers of this group are on one machine")
        return
    exposed = [p for p in primaries if {replica.machine for replica in replicas_of(roles, p.name)} == {p.machine}]
    for primary in exposed:
        replicas = first_few([replica.name for replica in replicas_of(roles, primary.name)])
        message = f"shares {primary.machine} with every replica that it has. Move {replicas} to another machine"
        yield Finding("same-machine", "warning", primary.name, message)
    for machine, number in primaries_by_machine(roles).most_common(1):
        if len(primaries) > 2 and number >= len(primaries) / 2:
            message = f"has {number} of {len(primaries)} primaries. Without it, the rest are too few to elect new ones"
            if plan_spread(roles):
                yield check.finding("same-machine", "warning", machine, message, "failover", spread=True)
            else:
                yield Finding("same-machine", "warning", machine, f"{message}. Move a shard to a further machine")
