"""The `remove-node` task."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import Failure, TransientError, UsageError
from remedis.core.options import Metavar, Repeated, Text
from remedis.core.results import Change, Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Effect, Event, Summary, Tally
from remedis.framework.steps import Action, Actions
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.members import Member, identify
from remedis.keyspace.records import ReadOnlyRecords
from remedis.keyspace.routing import Router
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.handover import disconnect_subscribers
from remedis.toolkit.groups.membership import forget
from remedis.toolkit.groups.operation import (
    GroupOperation,
    action_for,
    first_roles,
    host_called,
    require_enough_replicas,
    require_known,
    topology_table,
    with_outage,
    with_roles,
)
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import (
    Drain,
    Forget,
    Roles,
    plan_removal,
    replicas_of,
    require_safe,
    roles_after,
)
from remedis.toolkit.groups.slots import journal
from remedis.toolkit.groups.slots.balancer import Balancer
from remedis.toolkit.groups.slots.drain import resolve_drains
from remedis.toolkit.groups.slots.options import RebalanceOptions
from remedis.toolkit.groups.survey import Survey, look, wait_for

_REMOVED = "removed-nodes"


@dataclass
class ForgetNode(Action):
    """Have every node forget one, and then reset it."""

    name: str
    node_id: str

    def effects(self) -> Sequence[Effect]:
        """Return the node's change from "a member" to "removed", and a count of one removed node."""
        return [Change(self.name, "a member", "removed"), Tally(removed=1)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, with the name and the id of the node to remove."""
        return [f"remove {self.name} ({self.node_id})".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Have the cluster forget the node, and then reset it and disconnect its subscribers. Skip a node that is gone.

        Raise Failure if it has been given slots or replicas since the plan, or is a primary that still holds keys. Its
        id and address are recorded first, so that a second run still accepts them for --node.
        """
        group = yield from wait_for(context, self._not_ready)
        if not (leaving := group.find(self.node_id)):
            return
        require_safe(group.roles(), Forget(leaving.name))  # it may have been given slots or replicas since the plan
        if leaving.connection and leaving.is_primary and leaving.server.databases():
            raise Failure(
                f"{self.name} still holds keys, though it has no slots; run "
                f"`{context.command('rebalance', repair=True)}`"
            )
        # Afterwards nothing else tells a second run that this address was no slip of the pen.
        removed = context.records.get(context.keyspace, _REMOVED) or []
        context.records.put(context.keyspace, _REMOVED, [*removed, self.node_id, leaving.host.endpoint.address])
        yield from forget(context, group, leaving)
        if leaving.connection:
            yield from _send_subscribers_away(context, leaving)
        yield from self.effects()

    def _not_ready(self, group: Group) -> str | None:
        """Return a reason to wait while any node is loading.

        A drained node turns into a replica, and cannot be reset while it loads.
        """
        busy = [member.name for member in group.members.values() if member.is_loading]
        return f"{busy[0]} is loading" if busy else None


class RemoveNode(GroupOperation):
    """Take nodes out of a cluster.

    A primary hands over to a replica that stays, or else gives its slots to the others. Its replicas move to other
    primaries. Then every node forgets it, and it is reset, so that it cannot rejoin.
    """

    no_undo: ClassVar[str] = "add-node joins a node again, and rebalance gives it slots"
    example: ClassVar[str] = "remedis remove-node --limit wallet --node wallet-4 --check"

    node: Annotated[Repeated[Text], Metavar("HOST")] = Field(
        (), description="A node's name, address or id. Repeatable."
    )
    dead: bool = Field(False, description="Forget the failed nodes that own no slots.")

    @model_validator(mode="after")
    def _names_nodes(self) -> Self:
        """Raise ValueError unless --node or --dead is given."""
        if not (self.node or self.dead):
            raise ValueError("name the nodes with --node HOST, or give --dead")
        return self

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError for a --node that is neither in the inventory nor a node of the selected clusters."""
        require_known(run, "node", self.node)
        if not (fleet := run.fleet):
            return
        unlisted = set(self.node) - fleet.names.keys() - {host.endpoint.address for host in fleet.usable}
        if unknown := _unknown_nodes(run, fleet, hosts, unlisted):
            raise UsageError(f"--node: {min(unknown)} is no node of the selected clusters. `remedis hosts` lists them")

    def plan(self, context: PlanContext) -> Actions:
        """Yield the removal's steps by way of `plan_group`, after adding the --node hosts to the servers to survey."""
        # A run that was cut off may have had the others forget a node, and not yet have reset it.
        for host in filter(None, (host_called(context, word) for word in self.node)):
            Survey.of(context).consider(host)
        return super().plan(context)

    def plan_group(self, group: Group, roles: Roles, context: PlanContext) -> Actions:
        """Yield the steps that take the nodes' slots and roles away and have them forgotten, and the table of roles.

        Warn of each primary that is left without a replica. Outside a cluster, yield only a summary. Raise Failure if a
        node that stays does not answer, or if min-replicas-to-write would then stop a primary's writes. Also
        warn or refuse if --node names a host outside the selected clusters.
        """
        yield from self._check_outsiders(group, context)
        if not group.is_cluster or len(group.members) == 1:
            yield Summary("it is in no cluster")
            return
        names = yield from self._leaving(group)
        if absent := [member.name for member in group.absent if names and member.name not in names]:
            raise Failure(
                f"{first_few(absent)} does not answer, and would tell the others of the node again. Bring it "
                "back, or remove it too"
            )
        plan = plan_removal(roles, names)
        require_enough_replicas(group, roles, after := roles_after(roles, *plan))
        yield from _weakened(roles, after)
        drains = [transition for transition in plan if isinstance(transition, Drain)]
        is_drain_unfinished = not drains and _has_unfinished_drain(context, group, names)
        follows_a_drain = bool(drains) or is_drain_unfinished
        actions: list[Action] = []
        for before, transition in with_roles(roles, plan):
            if isinstance(transition, Forget):
                actions.append(ForgetNode(transition.node, group.members[transition.node].id))
            elif not isinstance(transition, Drain):
                actions.append(
                    (yield from action_for(context, group, before, transition, follows_a_drain=follows_a_drain))
                )
        for drain in drains:
            yield from _drain(context, drain.primaries)
        if is_drain_unfinished:
            yield from _drain(context, ())
        yield from (action.as_step() for action in actions)
        for name in sorted(names & context.fleet.names.keys()):
            yield Finding("still-listed", "info", name, "take it out of the inventory afterwards")
        if plan:
            yield topology_table(context, after)

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Raise TransientError if a named node is still in the cluster. Yield the roles if the members have changed."""
        group = look(context)
        if (
            group.is_cluster
            and len(group.members) > 1
            and (left := next(filter(None, map(group.find, self.node)), None))
        ):
            raise TransientError(f"{left.name} is still in the cluster")
        if first_roles(context, group.roles()).keys() != group.members.keys():
            yield topology_table(context, group.roles())

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many nodes were removed, the slots and keys moved first, and any time without a primary."""
        if not counts["removed"]:
            return f"moved {count(counts['slots'], 'slot')}" if counts["slots"] else "no node to remove here"
        said = f"{'would remove' if check else 'removed'} {count(counts['removed'], 'node')}"
        if counts["slots"]:
            said += f", after moving {count(counts['slots'], 'slot')} with {count(counts['keys'], 'key')}"
        return with_outage(said, counts)

    def _check_outsiders(self, group: Group, context: PlanContext) -> Iterator[Finding]:
        """Warn of each --node that no selected cluster has or had, and that is in another cluster or does not answer.

        Raise Failure instead for one in another cluster, if the selected clusters know none of the named nodes. A list
        that they know in part is no mistake: it may be all the servers of a machine.
        """
        run, fleet = context.run, context.fleet
        selected = [host for host in fleet.usable if host.name in run.selection]
        unknown = _unknown_nodes(run, fleet, selected, {word for word in self.node if not group.find(word)})
        sees_all_hosts = run.kept_for_step is not None  # under Ansible, another process may have that cluster
        for host in filter(None, (host_called(context, word) for word in sorted(unknown))):
            try:
                with context.session.connect_briefly(host.endpoint) as server:
                    member = identify(host, server)
            except Failure:
                message = "does not answer, and no selected cluster has its address. If it is a node, give its id"
                yield Finding("not-removed", "warning", host.name, message)
                continue
            is_in_a_cluster = len(member.nodes) > 1 or any(node.ranges for node in member.nodes)
            # By its id too, since its cluster may know it by another address.
            if is_in_a_cluster and _unknown_nodes(run, fleet, selected, {member.id}):
                message = "is in a cluster that is not selected, so it stays. Select that cluster with --limit"
                if sees_all_hosts and unknown == set(self.node):
                    raise Failure(f"{host.name} {message}")
                yield Finding("not-removed", "warning", host.name, message)

    def _leaving(self, group: Group) -> Generator[Finding, None, set[str]]:
        """Return the names of the members to remove: those that --node names, and with --dead the dead ones.

        With --dead, a node that is down and owns slots is not added. A critical finding is yielded for it.
        """
        names = {member.name for word in self.node if (member := group.find(word))}
        for member in group.members.values() if self.dead else []:
            if member.connection or member.is_loading:
                continue
            if member.own.ranges:
                yield Finding("node-down", "critical", member.name, "is down and owns slots, so it stays")
            elif group.is_dead(member):
                names.add(member.name)
        return names


def _send_subscribers_away(context: ApplyContext, removed: Member) -> Iterator[Finding]:
    """Disconnect a removed node's subscribers, and yield a warning if it had any, or if that fails.

    Other clients get CLUSTERDOWN there. A subscriber gets no error, and no message of the cluster either.
    """
    try:
        if not (subscribers := disconnect_subscribers(context, removed)):
            return
        message = f"had {count(subscribers, 'subscriber')}, now disconnected. One that comes back here gets no messages"
    except Failure as cause:
        message = f"may keep subscribers, which get no more messages: {cause}"
    yield Finding("clients-not-told", "warning", removed.name, f"{message}. Stop this server")


def _unknown_nodes(run: Run, fleet: Fleet, hosts: Sequence[Host], words: set[str]) -> set[str]:
    """Return the names, addresses and ids in `words` that mean no known node. If no host answers, return none.

    A node is known if it is in the cluster of one of `hosts`, or was removed from that cluster.
    """
    asked: set[str] = set()
    with closing(Network()) as network, closing(Session(network)) as session:
        for host in hosts:
            if not words or host.name in asked:
                continue
            with suppress(Failure):
                member = identify(host, session.connect(host.endpoint))
                keyspace = ReadOnlyKeyspace(Router([member], fleet, session, served_only=True))
                nodes = keyspace.topology.hosts_by_id
                known = {*nodes, *(word for node in nodes.values() for word in (node.name, node.endpoint.address))}
                known.update(ReadOnlyRecords(run.state).get(keyspace, _REMOVED) or ())
                words = words - known - {each.name for each in fleet.usable if each.endpoint.address in known}
                asked |= {host.name, *(node.name for node in nodes.values())}
    return words if asked else set()


def _has_unfinished_drain(context: PlanContext, group: Group, names: Collection[str]) -> bool:
    """Return whether one of the leaving nodes `names` has no slot left, and is still a source in the move's journal.

    Its keys are then not yet known to have arrived.
    """
    sources = journal.load(context).sources
    return any(member.name in names and member.id in sources and not member.own.ranges for member in group.live)


def _drain(context: PlanContext, primaries: Sequence[str]) -> Actions:
    """Yield the steps that drain these primaries as `rebalance --drain` does, except that no other slot moves.

    If `primaries` is empty, only finish a drain that was cut off: restore and count the keys that it was moving.
    Raise Failure after a critical finding.
    """
    drains = resolve_drains(look(context), primaries)
    balancer = Balancer(RebalanceOptions.of({}), context, drains, even_out=False)
    critical = None
    # The balancer runs to its end and closes its journal, or every later run would stop at the same lost keys.
    for event in balancer.plan() if primaries else chain(balancer.recover(), balancer.finish()):
        if isinstance(event, Finding) and event.severity == "critical":
            critical = critical or event
        yield event
    if critical and critical.code == "keys-missing":
        raise Failure("no node is removed, since keys were lost in the drain. The next run goes on without them")
    if critical:
        raise Failure(f"{critical.subject} stays in the cluster: {critical.message}")


def _weakened(before: Roles, after: Roles) -> Iterator[Finding]:
    """Yield a warning for each primary that the removal leaves without a replica."""
    for role in after.values():
        earlier = before[role.name]
        had_a_copy = earlier.primary or replicas_of(before, role.name)
        if role.serves and not role.primary and had_a_copy and not replicas_of(after, role.name):
            yield Finding("no-replica", "warning", role.name, "is left without a replica")
