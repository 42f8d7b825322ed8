"""The options and the plan of `restart`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from remedis.core.errors import Failure, UsageError
from remedis.core.results import Finding, Result, Table
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Run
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
from remedis.operations.topology.restart.progress import Round, end_rounds
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.groups.group import ServerGroup
from remedis.toolkit.groups.handover import hand_over, require_write_pause
from remedis.toolkit.groups.operation import GroupOperation, picture
from remedis.toolkit.groups.planner import Promote, Reboot, Roles, Transition, plan_restart, replicas_of, roles_after


@dataclass
class _Groups:
    """What the groups of one run share."""

    done: list[int] = field(default_factory=list)  # the records of the servers whose group has come to its end
    sentinels: dict[object, str] = field(default_factory=dict)  # the job that restarts each; groups may share them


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

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table]:
        """After a failure the operator runs it again, and then the groups that are done must stay so."""
        yield from (table for result in results for table in result.tables)
        if not (run.check or any(result.failed or result.unfinished for result in results)):
            end_rounds(run.state, run.shared(_Groups).done)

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
        roles, servers = group.roles(), _selected(group, context)
        restarts = Round(context.run.state, servers, [name for name, role in roles.items() if not role.primary])
        if restarts.resumed:
            message = f"goes on with a round that was cut off; {count(len(restarts.done), 'server')} done already"
            yield Finding("resumed", "info", context.host.name, message)
        names = [name for name in servers if name in roles and name not in restarts.done]
        for name in names:
            yield from check_server(context, group, group.peers[name], roles)
            roles[name] = replace(
                roles[name], durable=not roles[name].primary and is_durable(context, group.peers[name])
            )
        plan = self._transitions(group, roles, names, restarts)
        actions = list(_actions(group, roles, plan, restarts))
        actions += _sentinel_restarts(group, context, servers.keys() - restarts.done, restarts)
        if not context.run.check:
            restarts.save(servers)
        for action in actions:
            yield action.as_step()
        yield picture(group, context, roles, plan)
        if not context.run.check:
            context.run.shared(_Groups).done += restarts.record_ids.values()

    def _transitions(self, group: ServerGroup, roles: Roles, names: Sequence[str], restarts: Round) -> list[Transition]:
        if any(not roles[name].primary and replicas_of(roles, name) for name in names):
            require_write_pause(group)
        require_quorum(group, roles, names)
        clients_follow = bool(group.is_cluster or group.sentinels)
        plan = plan_restart(roles, names, fail_back=not clients_follow)
        now = roles_after(roles, *plan)
        if not clients_follow:  # a run that was cut off may have left the role with the stand-in
            plan += [Promote(name) for name, note in restarts.notes.items() if note.was_primary and now[name].primary]
        return plan

    def _passed_over(self, group: ServerGroup, context: PlanContext) -> Iterator[Finding]:
        for sentinel in group.sentinels.all:
            if sentinel.host.name in context.run.named and not restart_script(sentinel.host):
                message = (
                    "is not restarted: it has no redis_service or redis_restart_command. Select the servers "
                    "themselves to restart those"
                )
                yield Finding("not-restarted", "warning", sentinel.host.name, message)


def _selected(group: ServerGroup, context: PlanContext) -> dict[str, ReadOnlyServer]:
    found = [(peer.host, peer.server) for peer in group.peers.values()]
    found += [(sentinel.host, sentinel.server) for sentinel in group.sentinels.all]
    return {
        host.name: server
        for host, server in found
        if server and host.name in context.run.named and restart_script(host)
    }


def _sentinel_restarts(
    group: ServerGroup, context: PlanContext, names: Collection[str], restarts: Round
) -> Iterator[Action]:
    claims = context.run.shared(_Groups).sentinels
    for sentinel in group.sentinels.live:
        host = sentinel.host
        if host.name in names and claims.setdefault(host.endpoint.identity, context.host.name) == context.host.name:
            require_sentinel_quorum(group, host.name)
            yield RestartSentinel(group, restarts, host)


def _actions(group: ServerGroup, roles: Roles, plan: Sequence[Transition], restarts: Round) -> Iterator[Action]:
    for transition in plan:
        if isinstance(transition, Promote):
            yield hand_over(group, roles, transition)
        elif isinstance(transition, Reboot):
            yield RestartServer(group, restarts, group.peers[transition.server].host)
        roles = roles_after(roles, transition)
