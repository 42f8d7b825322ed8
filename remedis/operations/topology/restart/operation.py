"""The options and the plan of `restart`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, ClassVar

from remedis.core.errors import Failure, TransientError, UsageError
from remedis.core.results import Finding, Result, Table, Value
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import Event
from remedis.framework.operation import Order
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.operations.topology.restart.actions import RestartSentinel, RestartServer, unsettled
from remedis.operations.topology.restart.checks import (
    check_server,
    is_durable,
    require_quorum,
    require_sentinel_quorum,
    restart_script,
)
from remedis.operations.topology.restart.goal import RestartGoal, released_records
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.groups.group import ServerGroup
from remedis.toolkit.groups.handover import hand_over, require_write_pause
from remedis.toolkit.groups.operation import GroupOperation, picture
from remedis.toolkit.groups.planner import Promote, Reboot, Roles, Transition, plan_restart, replicas_of, roles_after


def _claims() -> dict[object, str]:
    """Return the job that restarts each server. Groups may share their Sentinels."""
    return {}


class Restart(GroupOperation):
    """Restart the selected servers one at a time, with no acknowledged write lost. It is also how to upgrade.

    Replicas go first, and each primary hands over before its turn. The next server waits until the last has loaded
    and caught up. The inventory's redis_service or redis_restart_command says how to restart a server.
    """

    order: ClassVar[Order] = Order.UNTIL_A_FAILURE
    no_undo: ClassVar[str] = "a restart cannot be taken back"
    example: ClassVar[str] = "remedis restart --limit cache --check"

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        for host in hosts:
            if not restart_script(host) and not host.sentinel_service:
                raise UsageError(f"{host.name} needs redis_service or redis_restart_command in the inventory")
            if restart_script(host) and not host.file_access:
                raise UsageError(f"{host.name} needs ansible_connection (local or ssh), so that remedis can restart it")

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        with closing(ServerGroup(context)) as group:
            servers = _selected(group, context)
            primaries = [peer.name for peer in group.live if peer.is_primary]
            primary = None if group.is_cluster or group.sentinels else next(iter(primaries), None)
            return asdict(RestartGoal.resolve(context, servers, primary, earlier))

    def verify(self, context: PlanContext) -> Iterator[Event]:
        goal = RestartGoal(**context.goal)
        with closing(ServerGroup(context)) as group:
            servers = {host.name: server for host, server in _answering(group)}
            for name in goal.run_ids:
                if name not in servers or not goal.is_restarted(name, servers[name]):
                    raise TransientError(f"{name} is not back as a new process")
            context.run.goal_records += released_records(context, servers)
            rows: list[list[Value]] = [[name, s.release.engine, s.release.number] for name, s in servers.items()]
        yield Table("releases", dict.fromkeys(["server", "engine", "version"], "text"), rows)

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table]:
        yield from (table for result in results for table in result.tables)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if not counts["restarted"]:
            return "nothing is left to restart"
        said = f"{'would restart' if check else 'restarted'} {count(counts['restarted'], 'server')}"
        return f"{said}, with {count(counts['failovers'], 'failover')}" if counts["failovers"] else said

    def plan_group(self, group: ServerGroup, context: PlanContext) -> Actions:
        group.look()
        if any(peer.is_catching_up for peer in group.peers.values()) and not context.run.check:
            yield from group.wait(lambda: unsettled(group), context.run.recover_for)
        if down := [peer.name for peer in group.peers.values() if not peer.is_healthy]:
            raise Failure(f"nothing is restarted while {first_few(down)} is down or not in sync")
        yield from self._passed_over(group, context)
        roles, goal = group.roles(), RestartGoal(**context.goal)
        servers = {host.name: server for host, server in _answering(group) if host.name in goal.run_ids}
        done = {name for name, server in servers.items() if goal.is_restarted(name, server)}
        if done and context.job.plans == 1:
            message = f"goes on with a restart that was cut off; {count(len(done), 'server')} done already"
            yield Finding("resumed", "info", context.host.name, message)
        names = [name for name in servers if name in roles and name not in done]
        for name in names:
            yield from check_server(context, group, group.peers[name], roles)
            roles[name] = replace(
                roles[name], durable=not roles[name].primary and is_durable(context, group.peers[name])
            )
        plan = self._transitions(group, roles, names, goal)
        actions = list(_actions(group, roles, plan, goal))
        actions += _sentinel_restarts(group, servers.keys() - done, goal)
        for action in actions:
            yield action.as_step()
        yield picture(group, context, roles, plan)

    def _transitions(
        self, group: ServerGroup, roles: Roles, names: Sequence[str], goal: RestartGoal
    ) -> list[Transition]:
        if any(not roles[name].primary and replicas_of(roles, name) for name in names):
            require_write_pause(group)
        require_quorum(group, roles, names)
        clients_follow = bool(group.is_cluster or group.sentinels)
        plan = plan_restart(roles, names, fail_back=not clients_follow)
        now = roles_after(roles, *plan)
        # A run that was cut off may have left the role with the stand-in.
        if goal.primary and goal.primary in now and now[goal.primary].primary:
            plan.append(Promote(goal.primary))
        return plan

    def _passed_over(self, group: ServerGroup, context: PlanContext) -> Iterator[Finding]:
        for sentinel in group.sentinels.all:
            if sentinel.host.name in context.run.named and not restart_script(sentinel.host):
                message = (
                    "is not restarted: it has no redis_service or redis_restart_command. Select the servers "
                    "themselves to restart those"
                )
                yield Finding("not-restarted", "warning", sentinel.host.name, message)


def _answering(group: ServerGroup) -> list[tuple[Host, ReadOnlyServer]]:
    found = [(peer.host, peer.server) for peer in group.peers.values()]
    found += [(sentinel.host, sentinel.server) for sentinel in group.sentinels.all]
    return [(host, server) for host, server in found if server]


def _selected(group: ServerGroup, context: PlanContext) -> dict[str, ReadOnlyServer]:
    claims, job = context.run.shared(_claims), context.host.name
    return {
        host.name: server
        for host, server in _answering(group)
        if host.name in context.run.named
        and restart_script(host)
        and claims.setdefault(host.endpoint.identity, job) == job
    }


def _sentinel_restarts(group: ServerGroup, names: Collection[str], goal: RestartGoal) -> Iterator[Action]:
    for sentinel in group.sentinels.live:
        if sentinel.host.name in names:
            require_sentinel_quorum(group, sentinel.host.name)
            yield RestartSentinel(group, goal, sentinel.host)


def _actions(group: ServerGroup, roles: Roles, plan: Sequence[Transition], goal: RestartGoal) -> Iterator[Action]:
    for transition in plan:
        if isinstance(transition, Promote):
            yield hand_over(group, roles, transition)
        elif isinstance(transition, Reboot):
            yield RestartServer(group, goal, group.peers[transition.server].host)
        roles = roles_after(roles, transition)
