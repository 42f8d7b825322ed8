"""The options and the plan of `restart`."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import ClassVar

from remedis.core.errors import Failure, UsageError
from remedis.core.results import Finding, Result, Table
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import Pause, Summary
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.keyspace.identity import KeyspaceIdentity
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
class _Turns:
    """The groups of one run take turns, and the first failure stops them all."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    holder: str | None = None
    done: list[KeyspaceIdentity] = field(default_factory=list)  # the servers of the groups that have come to their end
    failed: str | None = None
    sentinels: dict[object, str] = field(default_factory=dict)  # the job that restarts each; groups may share them

    def end(self, result: Result) -> None:
        if result.failed:
            self.failed = self.failed or result.host
        self.holder = None
        self.lock.release()


def _turns() -> AbstractContextManager[_Turns]:
    return nullcontext(_Turns())


class Restart(GroupOperation):
    """Restart the selected servers one at a time, with no acknowledged write lost. It is also how to upgrade.

    Replicas go first, and each primary hands over before its turn. The next server waits until the last has loaded
    and caught up. The inventory's redis_service or redis_restart_command says how to restart a server.
    """

    no_undo: ClassVar[str] = "a restart cannot be taken back"
    example: ClassVar[str] = "remedis restart --limit cache --check"

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        for host in hosts:
            if not restart_script(host) and not host.sentinel_service:
                raise UsageError(f"{host.name} needs redis_service or redis_restart_command in the inventory")
            if restart_script(host) and not host.file_access:
                raise UsageError(f"{host.name} needs ansible_connection (local or ssh), so that remedis can restart it")

    def plan_group(self, group: ServerGroup, context: PlanContext) -> Actions:
        if context.run.check:
            yield from self._plan_round(group, context)
            return
        turns = context.run.shared(_turns)
        if turns.holder != context.host.name:  # a job that plans again still has its turn
            while not turns.lock.acquire(timeout=0.2):
                yield Pause(0, "for the restart of another group")
            turns.holder = context.host.name
            context.when_done.append(turns.end)
        if turns.failed:
            yield Summary(f"not started, since {turns.failed} failed")
        else:
            yield from self._plan_round(group, context)

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table]:
        """After a failure the operator runs it again, and then the groups that are done must stay so."""
        yield from (table for result in results for table in result.tables)
        if not (run.check or any(result.failed or result.unfinished for result in results)):
            end_rounds(run.state, run.shared(_turns).done)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if not counts["restarted"]:
            return "nothing is left to restart"
        said = f"{'would restart' if check else 'restarted'} {count(counts['restarted'], 'server')}"
        return f"{said}, with {count(counts['failovers'], 'failover')}" if counts["failovers"] else said

    def _plan_round(self, group: ServerGroup, context: PlanContext) -> Actions:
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
            context.run.shared(_turns).done += map(KeyspaceIdentity.of_server, _selected(group, context).values())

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
    claims = context.run.shared(_turns).sentinels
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
