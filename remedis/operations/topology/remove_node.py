"""The `remove-node` task."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import Failure, UsageError
from remedis.core.options import Metavar, Repeated, Text
from remedis.core.results import Change, Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Effect, Event, Summary, Tally
from remedis.framework.steps import Action, Actions
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.members import identify
from remedis.keyspace.records import ReadOnlyRecords
from remedis.keyspace.routing import Router
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.cluster_view import ClusterView
from remedis.toolkit.groups.group import ServerGroup, is_dead
from remedis.toolkit.groups.handover import hand_over
from remedis.toolkit.groups.operation import GroupOperation, host_called, picture, require_known
from remedis.toolkit.groups.planner import (
    Drain,
    Forget,
    Promote,
    Repoint,
    Roles,
    Transition,
    plan_removal,
    replicas_of,
    require_safe,
    roles_after,
)
from remedis.toolkit.groups.slots.balancer import Balancer
from remedis.toolkit.groups.slots.drain import resolve_drains
from remedis.toolkit.groups.slots.options import RebalanceOptions

_REMOVED = "removed-nodes"


@dataclass
class MoveReplica(Action):
    """Give a replica another primary."""

    group: ServerGroup
    replica: str
    primary: str

    def effects(self) -> Sequence[Effect]:
        return [Change(self.replica, "replica of a node that leaves", f"replica of {self.primary}")]

    def plan_items(self) -> Sequence[bytes]:
        return [f"{self.replica} follows {self.primary}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        group = self.group
        yield from group.wait(self._not_ready, context.run.recover_for)
        primary = group.peers[self.primary]
        assert primary.node
        if group.primary_of(group.peers[self.replica]) != self.primary:
            context.writable(group.peers[self.replica].live).call("CLUSTER", "REPLICATE", primary.node.id)
        yield from group.wait(lambda: group.not_following(self.replica, self.primary), context.run.recover_for)
        yield from self.effects()

    def _not_ready(self) -> str | None:
        return f"{self.replica} is synchronising" if self.group.peers[self.replica].is_catching_up else None


@dataclass
class ForgetNode(Action):
    """Have every node forget one, and then reset it. In the other order a kill would leave a ghost."""

    group: ServerGroup
    name: str
    node_id: str

    def effects(self) -> Sequence[Effect]:
        return [Change(self.name, "a member", "removed"), Tally(removed=1)]

    def plan_items(self) -> Sequence[bytes]:
        return [f"remove {self.name} ({self.node_id})".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        group, patience = self.group, context.run.recover_for
        yield from group.wait(self._not_ready, patience)
        if not (leaving := group.find(self.node_id)):
            return
        require_safe(group.roles(), Forget(leaving.name))  # it may have been given slots or replicas since the plan
        if leaving.server and leaving.is_primary and leaving.server.databases():
            raise Failure(
                f"{self.name} still holds keys, though it has no slots; run "
                f"`{context.command('rebalance', repair=True)}`"
            )
        # Afterwards nothing else tells a second run that this address was no slip of the pen.
        removed = context.records.get(context.keyspace, _REMOVED) or []
        context.records.put(context.keyspace, _REMOVED, [*removed, self.node_id, leaving.host.endpoint.address])
        for peer in group.live:
            if peer is not leaving:
                context.writable(peer.live).pipeline([("CLUSTER", "FORGET", self.node_id)], allow=("ERR",))
        if leaving.server:
            context.writable(leaving.server).call("CLUSTER", "RESET", "HARD")
        yield from group.wait(self._still_known, patience)
        yield from self.effects()

    def _not_ready(self) -> str | None:
        """A drained node turns into a replica by itself, and cannot be reset while it loads."""
        busy = [peer.name for peer in self.group.peers.values() if peer.loading]
        return f"{busy[0]} is loading" if busy else None

    def _still_known(self) -> str | None:
        knowing = [peer.name for peer in self.group.live if any(node.id == self.node_id for node in peer.view)]
        return f"{knowing[0]} still knows {self.name}" if knowing else None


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
        if not (self.node or self.dead):
            raise ValueError("name the nodes with --node HOST, or give --dead")
        return self

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        require_known(run, "node", self.node)
        if run.fleet and (unknown := _unknown_nodes(run, run.fleet, hosts, set(self.node) - run.fleet.names.keys())):
            raise UsageError(f"--node: {min(unknown)} is no node of the selected clusters. `remedis hosts` lists them")

    def plan_group(self, group: ServerGroup, context: PlanContext) -> Actions:
        if not group.is_cluster or len(group.peers) == 1:
            yield Summary("it is in no cluster")
            return
        self._look_for_forgotten(group, context)
        roles = before = group.roles()
        names = yield from self._leaving(group)
        if absent := [name for name, peer in group.peers.items() if names and not peer.server and name not in names]:
            raise Failure(
                f"{first_few(absent)} does not answer, and would tell the others of the node again. Bring it "
                "back, or remove it too"
            )
        plan = plan_removal(roles, names)
        yield from _weakened(before, roles_after(before, *plan))
        for transition in plan:
            yield from self._steps(group, context, roles, transition)
            roles = roles_after(roles, transition)
        for name in sorted(names & context.fleet.names.keys()):
            yield Finding("still-listed", "info", name, "take it out of the inventory afterwards")
        if plan:
            yield picture(group, context, before, plan)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if not counts["removed"]:
            return "no node to remove here"
        said = f"{'would remove' if check else 'removed'} {count(counts['removed'], 'node')}"
        if counts["slots"]:
            said += f", after moving {count(counts['slots'], 'slot')} with {count(counts['keys'], 'key')}"
        return said

    def _look_for_forgotten(self, group: ServerGroup, context: PlanContext) -> None:
        """A run that was cut off may have had the others forget a node, and not yet have reset it."""
        if unknown := [word for word in self.node if not group.find(word)]:
            for host in filter(None, (host_called(context, word) for word in unknown)):
                group.expect(host)
            group.look()

    def _leaving(self, group: ServerGroup) -> Generator[Finding, None, set[str]]:
        names = {peer.name for word in self.node if (peer := group.find(word))}
        for peer in group.peers.values() if self.dead else []:
            if peer.server or peer.loading or not peer.node:
                continue
            if peer.node.ranges:
                yield Finding("node-down", "critical", peer.name, "is down and owns slots, so it stays")
            elif is_dead(group, peer):
                names.add(peer.name)
        return names

    def _steps(self, group: ServerGroup, context: PlanContext, roles: Roles, transition: Transition) -> Actions:
        match transition:
            case Drain(primaries):
                yield from _drain(context, primaries)
            case Promote():
                yield hand_over(group, roles, transition).as_step()
            case Repoint(replica, primary):
                yield MoveReplica(group, replica, primary).as_step()
            case Forget(name):
                node = group.peers[name].node if name in group.peers else None
                if node:
                    yield ForgetNode(group, name, node.id).as_step()


def _unknown_nodes(run: Run, fleet: Fleet, hosts: Sequence[Host], words: set[str]) -> set[str]:
    """Return those of these addresses and ids that no selected cluster has, or has had."""
    asked: set[str] = set()
    with closing(Network()) as network, closing(Session(network)) as session:
        for host in hosts:
            if not words or host.name in asked:
                continue
            with suppress(Failure):
                member = identify(host, session.connect(host.endpoint))
                keyspace = ReadOnlyKeyspace(Router([member], fleet, session, served_only=True))
                nodes = keyspace.topology.hosts_by_id
                words = words - {*nodes, *(node.endpoint.address for node in nodes.values())}
                words -= set(ReadOnlyRecords(run.state).get(keyspace, _REMOVED) or ())
                asked |= {host.name, *(node.name for node in nodes.values())}
    return words - {host.endpoint.address for host in fleet.usable} if asked else set()


def _drain(context: PlanContext, primaries: Sequence[str]) -> Actions:
    """As `rebalance --drain` does it, except that no other slot moves."""
    drains = resolve_drains(ClusterView(context.keyspace), primaries)
    for event in Balancer(RebalanceOptions.of({}), context, drains, even_out=False).plan():
        if isinstance(event, Finding) and event.severity == "critical":
            yield event
            raise Failure(f"{event.subject} stays in the cluster: {event.message}")
        yield event


def _weakened(before: Roles, after: Roles) -> Iterator[Finding]:
    for role in after.values():
        earlier = before[role.name]
        had_a_copy = earlier.primary or replicas_of(before, role.name)
        if role.serves and not role.primary and had_a_copy and not replicas_of(after, role.name):
            yield Finding("no-replica", "warning", role.name, "is left without a replica")
