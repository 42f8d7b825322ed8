"""The options and the plan of `restart`."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

from remedis.core.errors import Failure, UsageError
from remedis.core.results import Finding, Result, Table, Value
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import Event
from remedis.framework.operation import Order
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.operations.topology.restart.actions import (
    RestartSentinel,
    RestartServer,
    refusing_writes,
    require_same_node,
    unsettled,
    unverified_restarts,
)
from remedis.operations.topology.restart.checks import check_server, is_durable, require_quorum, require_sentinel_quorum
from remedis.operations.topology.restart.goal import RestartGoal, answering, finished_records
from remedis.operations.topology.restart.stand_in import HandOverUntold, outage_of
from remedis.toolkit.config.restart_command import require_own_command, restart_script
from remedis.toolkit.groups.handover import HandOver
from remedis.toolkit.groups.membership import Follow, FullSync
from remedis.toolkit.groups.operation import (
    GroupOperation,
    action_for,
    serving_roles,
    topology_table,
    with_outage,
    with_roles,
    without_ghosts,
)
from remedis.toolkit.groups.persistence import SaveRoles
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import (
    Reboot,
    Repoint,
    Resync,
    Roles,
    Transition,
    plan_promotion,
    plan_regrouping,
    plan_restart,
    roles_after,
)
from remedis.toolkit.groups.successor import AWAITS_FULL_SYNC
from remedis.toolkit.groups.survey import look, wait_for


class Restart(GroupOperation):
    """Restart the selected servers one at a time, with no acknowledged write lost. It is also how to upgrade.

    Replicas go first, and each primary hands over before its turn. The next server waits until the last has loaded
    and caught up. The inventory's redis_service or redis_restart_command says how to restart a server.
    """

    order: ClassVar[Order] = Order.UNTIL_A_FAILURE
    no_undo: ClassVar[str] = "a restart cannot be taken back"
    example: ClassVar[str] = "remedis restart --limit cache --check"

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if a server has no restart command or service, or if a host has one and no file access."""
        for host in hosts:
            if not restart_script(host) and not host.sentinel_service:
                raise UsageError(f"{host.name} needs redis_service or redis_restart_command in the inventory")
            if restart_script(host) and not host.file_access:
                raise UsageError(f"{host.name} needs ansible_connection (local or ssh), so that remedis can restart it")

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return which server processes are to be restarted, and which server is to be the primary afterwards."""
        group = look(context)
        return asdict(RestartGoal.resolve(context, group, serving_roles(context, group), earlier))

    def plan_group(self, group: Group, roles: Roles, context: PlanContext) -> Actions:
        """Yield the steps that restart the servers one at a time and then the Sentinels, and the table of roles.

        Each primary with a replica hands over first. A restart that was cut off goes on, with a note. If that has left
        a replica in the primary's place, set `job.outage`, so that the job does not pause before the role is back.
        Raise Failure if a member is down or not in sync, if one has lost data, or if a restart would not be safe.
        """
        goal = RestartGoal(**context.goal)
        servers = answering(group)
        require_same_node(context, group)
        roles = without_ghosts(group, roles)
        stand_in = (
            roles[goal.primary].primary if goal.primary and goal.primary in roles and not context.run.check else None
        )
        context.job.outage = outage_of(context, goal, stand_in) if stand_in and stand_in in roles else None
        down = [name for name, role in roles.items() if not role.healthy] + sorted(goal.run_ids.keys() - servers.keys())
        if down:
            raise Failure(f"nothing is restarted while {first_few(list(dict.fromkeys(down)))} is down or not in sync")
        yield from _passed_over(group, context)
        left = [name for name in goal.run_ids if not goal.is_restarted(name, servers[name])]
        is_resumed = len(left) < len(goal.run_ids) or bool(goal.primary and roles[goal.primary].primary)
        if is_resumed and context.job.plans == 1:
            message = f"goes on with a restart that was cut off; {count(len(goal.run_ids) - len(left), 'server')} done"
            yield Finding("resumed", "info", context.host.name, f"{message} already")
        for finding in unverified_restarts(context, group, goal):
            yield finding
            if finding.severity == "critical" and left:  # the next server may well lose its data in the same way
                raise Failure(
                    f"nothing more is restarted, since {finding.subject} has lost data in its restart. Find the cause. "
                    "To go on without that data, leave that server out of --limit"
                )
        for name in left:
            require_own_command(context, context.fleet.host(name), servers[name])
        # A node that was cut off in the middle of its full sync stands alone for now.
        slotless = [each for each in group.primaries if each.node and not each.node.ranges]
        actions: list[Action] = [
            FullSync(each.name) for each in slotless if context.records.get(each.server, AWAITS_FULL_SYNC)
        ]
        for name in roles.keys() & left:
            member = group.members[name]
            next_release = goal.next_release(context, group, member)
            roles[name] = replace(
                roles[name], durable=member.is_primary and is_durable(member), next_release=next_release
            )
        plan = _transitions(group, roles, goal, left)
        actions += yield from _actions(context, group, roles, plan, goal)
        actions += [SaveRoles(goal.regrouped)] if is_resumed and goal.regrouped else []
        for sentinel in (each for each in group.live_sentinels if each.name in left):
            require_sentinel_quorum(group, sentinel.name)
            actions.append(RestartSentinel(goal, sentinel.host))
        yield from (action.as_step() for action in actions)
        yield topology_table(context, roles_after(roles, *plan), goal.run_ids)

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Wait until all are new processes and the group has settled and takes writes. Yield its roles and releases.

        The records of this restart are marked for removal.
        """
        goal = RestartGoal(**context.goal)

        def unmet(group: Group) -> str | None:
            """Return a reason to wait, or None: an old process, a role not given back, or an unsettled group.

            A primary that refuses writes counts too.
            """
            servers = answering(group)
            old = (name for name in goal.run_ids if name not in servers or not goal.is_restarted(name, servers[name]))
            if name := next(old, None):
                return f"{name} is not back as a new process"
            if goal.primary and not group.member(goal.primary).is_primary:
                return f"{goal.primary} does not have its role back"
            return unsettled(group) or refusing_writes(group, goal.run_ids)

        group = yield from wait_for(context, unmet)
        servers = answering(group)
        context.run.goal_records += finished_records(context, servers)
        yield topology_table(context, without_ghosts(group, group.roles()), goal.run_ids)
        rows: list[list[Value]] = [[name, each.release.engine, each.release.number] for name, each in servers.items()]
        yield Table("releases", dict.fromkeys(["server", "engine", "version"], "text"), rows)

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table]:
        """Yield each group's table of roles."""
        yield from (table for result in results for table in result.tables if table.name == "topology")

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the servers restarted, the failovers made and the time without a primary, or that nothing is left."""
        if not counts["restarted"]:
            return (
                f"made {count(counts['failovers'], 'failover')}"
                if counts["failovers"] and not check
                else "nothing is left to restart"
            )
        said = f"{'would restart' if check else 'restarted'} {count(counts['restarted'], 'server')}"
        return with_outage(
            f"{said}, with {count(counts['failovers'], 'failover')}" if counts["failovers"] else said, counts
        )


def _transitions(group: Group, roles: Roles, goal: RestartGoal, left: Sequence[str]) -> list[Transition]:
    """Return the transitions that finish an earlier run, restart the servers `left`, and restore the old primary.

    Raise Failure if a restart would leave a cluster without a majority of its primaries.
    """
    names = [name for name in left if name in roles]
    require_quorum(group, roles, names)
    # First what a run that was cut off has left half done.
    plan = plan_regrouping(roles, goal.regrouped)
    plan += [Resync(name) for name in goal.run_ids if name in roles and name not in left and roles[name].diverged]
    plan += plan_restart(roles_after(roles, *plan), names)
    now = roles_after(roles, *plan)
    # Clients that know one address need their primary back.
    if goal.primary and now[goal.primary].primary:
        # The stand-in keeps the replicas that it had before, so that a chain stays one.
        chained = roles.keys() - goal.regrouped if goal.regrouped else set()
        way_back = plan_promotion(now, goal.primary)
        plan += [each for each in way_back if not (isinstance(each, Repoint) and each.replica in chained)]
    return plan


def _actions(
    context: PlanContext, group: Group, roles: Roles, plan: Sequence[Transition], goal: RestartGoal
) -> Generator[Finding, None, list[Action]]:
    """Return the step for each transition, and yield the findings of its checks. Raise Failure if a server is unfit.

    The restart step of `goal.primary` is also given the later hand-over steps, to take its role back if its command
    fails.
    """
    actions: list[Action] = []
    for before, transition in with_roles(roles, plan):
        if isinstance(transition, Reboot):
            member = group.members[transition.server]
            role = before[transition.server]
            yield from check_server(context, group, member, before)
            actions.append(RestartServer(goal, member.host, role.primary, role.next_release or role.release))
        else:
            restarted = [each.host.name for each in actions if isinstance(each, RestartServer)]
            action = yield from action_for(context, group, before, transition, restarted=restarted)
            if isinstance(action, HandOver) and goal.primary:
                action = HandOverUntold(action.primary, action.promotion, goal)
            actions.append(action)
    for index, action in enumerate(actions):
        if isinstance(action, RestartServer) and action.host.name == goal.primary:
            action.take_back = [each for each in actions[index + 1 :] if isinstance(each, HandOver | Follow)]
    return actions


def _passed_over(group: Group, context: PlanContext) -> Iterator[Finding]:
    """Yield a warning for each named Sentinel that is not restarted, since the inventory does not say how."""
    for sentinel in group.sentinels:
        if sentinel.name in context.run.named and not restart_script(sentinel.host):
            message = (
                "is not restarted: it has no redis_service or redis_restart_command. Select the servers themselves "
                "to restart those"
            )
            yield Finding("not-restarted", "warning", sentinel.name, message)
