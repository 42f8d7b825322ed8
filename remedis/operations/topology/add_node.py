"""The `add-node` task."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from pydantic import Field

from remedis.core.errors import Failure
from remedis.core.options import Metavar, Text
from remedis.core.results import Change
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Effect, Event, Summary, Tally
from remedis.framework.operation import Impact, Operation, Order
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.keyspace.lock import Lock
from remedis.keyspace.members import Member, identify, replicas_in
from remedis.server.connection import ReadOnlyServer
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.group import Peer, ServerGroup, announced_address
from remedis.toolkit.groups.operation import TOPOLOGY_LOCK, host_called, require_known
from remedis.toolkit.groups.persistence import save_roles
from remedis.toolkit.groups.picture import topology_table
from remedis.toolkit.groups.planner import Role
from remedis.toolkit.groups.replicas import lacks_masterauth


@dataclass
class Join(Action):
    """Make an empty server a member of a group: a primary without slots, or a replica."""

    group: ServerGroup
    host: Host
    primary: str | None

    def effects(self) -> Sequence[Effect]:
        role = f"replica of {self.primary}" if self.primary else "primary without slots"
        return [Change(self.host.name, "not a member", role), Tally(nodes=1)]

    def plan_items(self) -> Sequence[bytes]:
        return [f"{self.host.name} joins as {f'a replica of {self.primary}' if self.primary else 'a primary'}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        group, server, patience = self.group, context.server, context.run.recover_for
        with closing(Lock(TOPOLOGY_LOCK)) as lock:
            lock.acquire(
                [
                    context.session.connect(peer.host.endpoint)
                    for peer in group.live
                    if peer.is_primary and peer.name != self.host.name
                ]
            )
            group.expect(self.host)
            if group.is_cluster:
                yield from self._meet(context)
            if self.primary:
                yield from group.wait(self._primary_missing, patience)
                _require_empty(server)
                primary = group.peers[self.primary]
                server.call(
                    *(
                        ("CLUSTER", "REPLICATE", primary.node.id)
                        if primary.node
                        else ("REPLICAOF", *group.address_of(primary))
                    )
                )
                yield from group.wait(lambda: group.not_following(self.host.name, self.primary), patience)
        yield from self.effects()
        if not group.is_cluster:
            yield from save_roles(context, [group.peers[self.host.name]])

    def _meet(self, context: ApplyContext) -> Iterator[Event]:
        """The new node greets every member, which is quicker than gossip."""
        members = [peer for peer in self.group.live if peer.name != self.host.name]
        for member in members:
            seen = (
                node
                for peer in members
                for node in peer.view
                if member.node and node.id == member.node.id and node.host
            )
            node = next(seen, None)
            address = (node.host, node.port, node.bus_port) if node else announced_address(member.host, member.live)
            context.server.call("CLUSTER", "MEET", *address)
        yield from self.group.wait(self._not_known, context.run.recover_for)

    def _not_known(self) -> str | None:
        peer = self.group.peers.get(self.host.name)
        return self.group.disagreement() if peer and peer.server else f"{self.host.name} has not reached the cluster"

    def _primary_missing(self) -> str | None:
        primary = self.group.peers.get(self.primary or "")
        return None if primary and primary.is_healthy and primary.is_primary else f"{self.primary} is no live primary"


class AddNode(Operation[Action]):
    """Join the selected servers that are empty and in no cluster.

    A host with redis_replica_of becomes a replica of that host, also outside a cluster. Any other becomes a primary
    without slots, which `rebalance` then gives its share.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REMOVES
    order: ClassVar[Order] = Order.ONE_AT_A_TIME
    no_undo: ClassVar[str] = "remove-node takes a node out again"
    example: ClassVar[str] = "remedis add-node --limit wallet --check"

    replica_of: Annotated[Text, Metavar("HOST")] | None = Field(
        None, description="The primary of each new server (default: its redis_replica_of)."
    )

    def rank(self, host: Host) -> int:
        return 1 if self._primary_for(host) else 0  # a new primary joins before its new replica

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        for host in hosts:
            require_known(run, "replica_of", filter(None, [self._primary_for(host)]))

    def plan(self, context: PlanContext) -> Actions:
        member, wanted = context.members[0], self._primary_for(context.host)
        if wanted in (context.host.name, context.host.endpoint.address):
            wanted = None
        if not (member.nodes or wanted):
            yield Summary("it is no cluster node and has no redis_replica_of, so there is nothing to join")
            return
        if not (seed := _seed(context, wanted)):
            yield Summary("it is in the cluster already")
            return
        with closing(ServerGroup(replace(context, host=seed.host, members=[seed]))) as group:
            yield from _plan_join(group, context, wanted)

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        return work.run(context)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        return ("would join" if check else "has joined") if counts["nodes"] else "it is a member already"

    def _primary_for(self, host: Host) -> str | None:
        return self.replica_of or host.text("redis_replica_of")


def _plan_join(group: ServerGroup, context: PlanContext, wanted: str | None) -> Actions:
    server, name, before = context.server, context.host.name, group.roles()
    known = group.find(name)
    # A run that was cut off may have left it as a primary without slots.
    if known and not (wanted and known.node and known.is_primary and not known.node.ranges):
        if not known.server or (group.is_cluster and group.disagreement() and not context.run.check):
            yield from group.wait(group.disagreement, context.run.recover_for)
        return
    if not known:
        _require_alone(context)
    _require_empty(server)
    if bool(context.members[0].nodes) != group.is_cluster:
        raise Failure(
            f"it has cluster-enabled {'no' if group.is_cluster else 'yes'}, unlike the servers that it is to join"
        )
    peer = group.find(wanted) if wanted else None
    primary = (before[peer.name].primary or peer.name) if peer else wanted  # it may have failed over since
    if wanted and not peer and not context.run.check:
        raise Failure(f"{wanted} is not in the cluster; select it too, so that it joins first")
    if primary and lacks_masterauth(server, [(group.find(primary) or group.live[0]).live]):
        raise Failure(
            f"it has no masterauth, so it could not follow {primary}. Run "
            f"`{context.command('harden', masterauth=True)}` first"
        )
    yield Join(group, context.host, primary).as_step()
    planned = {**before, name: Role(name, Peer(context.host).machine, primary, serves=bool(primary))}
    yield topology_table(before, planned if context.run.check else group.roles())


def _seed(context: PlanContext, wanted: str | None) -> Member | None:
    """A server of the group to join. None if the host is in the only cluster that there is to join."""
    own = context.members[0]
    if wanted and (primary := _identified(context, _primary_called(context, wanted))):
        if not own.nodes or any(node.ranges for node in primary.nodes):
            return primary
    elif wanted:
        raise Failure(f"its primary, {wanted}, does not answer")
    if len(own.nodes) > 1 and any(node.ranges for node in own.nodes):
        return own if wanted else _other_cluster(context)
    groups = set(context.host.groups) - {"ungrouped"}
    selected = [host for host in context.fleet.usable if host.name in context.run.named]
    related = [host for host in context.fleet.usable if groups & set(host.groups) or not groups]
    for candidates in ([host for host in selected if host in related], related, selected):
        if len(clusters := _clusters(context, candidates)) > 1:
            names = first_few([member.host.name for member in clusters])
            raise Failure(f"it could join several clusters, those of {names}; select it with the nodes of one")
        if clusters:
            return clusters[0]
    raise Failure("no cluster was found for it; select it together with a node of that cluster")


def _other_cluster(context: PlanContext) -> Member | None:
    """Where most selected nodes of its inventory groups are in another cluster, it was meant to join that one."""
    own, groups = context.members[0], set(context.host.groups)
    alike = [host for host in context.fleet.usable if host.name in context.run.named and set(host.groups) == groups]
    members = [
        member for host in alike if (member := _identified(context, host)) and any(n.ranges for n in member.nodes)
    ]
    sizes = Counter(member.keyspace_id for member in members)
    return next((member for member in members if sizes[member.keyspace_id] > sizes[own.keyspace_id]), None)


def _clusters(context: PlanContext, hosts: Iterable[Host]) -> list[Member]:
    """One node of each cluster that has slots."""
    found: dict[str, Member] = {}
    for host in hosts:
        member = None if host is context.host else _identified(context, host)
        if member and (owners := [node.id for node in member.nodes if node.ranges]):
            found.setdefault(min(owners), member)
    return list(found.values())


def _identified(context: PlanContext, host: Host) -> Member | None:
    """Asked once in a run."""
    return context.run.shared(_identify_once, host, context.session.network)


def _identify_once(host: Host, network: Network) -> Member | None:
    with closing(Session(network)) as session, suppress(Failure):
        return identify(host, session.connect(host.endpoint))
    return None


def _primary_called(context: PlanContext, word: str) -> Host:
    if not (host := host_called(context, word)):
        raise Failure(f"name its primary by its host or its address, not {word}")
    return host


def _require_alone(context: PlanContext) -> None:
    member = context.members[0]
    if len(member.nodes) > 1 or any(node.ranges for node in member.nodes):
        raise Failure("it is in another cluster; remove it there first")
    if not member.is_primary or replicas_in(member.replication):
        raise Failure("it is part of another replication group")


def _require_empty(server: ReadOnlyServer) -> None:
    if keys := server.key_count():
        raise Failure(f"it holds {count(keys, 'key')}, which joining would strand or erase")
