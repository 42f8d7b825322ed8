"""The options and the plan of `add-node`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import Failure, UsageError
from remedis.core.options import Count, Metavar, Text
from remedis.core.results import Finding, Severity
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Summary
from remedis.framework.operation import Impact, Operation, Order
from remedis.framework.steps import Action, Actions
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member, identify
from remedis.operations.topology.add_node.announced import require_announced_address
from remedis.operations.topology.add_node.create import (
    plan_creation,
    require_its_place,
    require_other_server,
    verify_creation,
)
from remedis.operations.topology.add_node.former_cluster import check_forgotten
from remedis.operations.topology.add_node.join import Join, MoveBack, check_newcomer, require_empty
from remedis.operations.topology.add_node.layout import NewShard, plan_layout, stated_layout
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.operation import (
    action_for,
    first_roles,
    host_called,
    require_enough_replicas,
    require_known,
    topology_table,
)
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Repoint, Role, replicas_of, roles_after
from remedis.toolkit.groups.sentinels import is_watched
from remedis.toolkit.groups.survey import Survey, look
from remedis.toolkit.groups.writes import reporting_failed_snapshots


class AddNode(Operation[Action]):
    """Join the selected servers that are empty and in no cluster.

    A host with redis_replica_of becomes a replica of that host, also outside a cluster. Any other becomes a primary
    without slots, which `rebalance` then gives its share. With --create, the selected servers make a new cluster.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REMOVES
    order: ClassVar[Order] = Order.ONE_AT_A_TIME
    no_undo: ClassVar[str] = "remove-node takes a node out again"
    example: ClassVar[str] = "remedis add-node --limit wallet --check"

    replica_of: Annotated[Text, Metavar("HOST")] | None = Field(
        None, description="The primary of each new server (default: its redis_replica_of)."
    )
    create: bool = Field(False, description="Make a new cluster of all selected servers, which must be empty.")
    replicas: Count | None = Field(
        None, description="With --create: the replicas of each primary (default: those with redis_replica_of)."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Raise ValueError for --replicas without --create, and for --replica-of with it."""
        if self.replicas is not None and not self.create:
            raise ValueError("--replicas goes with --create")
        if self.create and self.replica_of:
            raise ValueError("--create takes --replicas, or each host's redis_replica_of, and not --replica-of")
        return self

    def rank(self, host: Host) -> int:
        """Return 1 for a replica and 0 for a primary, so that a new primary joins before its replica."""
        return 1 if self._primary_for(host) else 0  # a new primary joins before its new replica

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError for an unknown primary, or for hosts that are to follow each other in a ring.

        With --create, also raise it for hosts that cannot be divided into shards.
        """
        for host in hosts:
            require_known(run, "replica_of", filter(None, [self._primary_for(host)]))
        if self.create:
            self._layout(hosts)
        elif run.fleet and not self.replica_of:
            _require_no_ring(run.fleet, hosts)

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return True if the server stands alone or an earlier run began to join it, and else None.

        So a join that was cut off is finished by the next run. With --create there is no goal.
        """
        if self.create:
            return None
        member = context.members[0]
        is_alone = len(member.nodes) == 1 if member.nodes else member.is_primary and not member.has_replicas
        return earlier or is_alone or None

    def plan(self, context: PlanContext) -> Actions:
        """Yield the steps that make a new cluster, or that join this server to its group."""
        return self._plan_creation(context) if self.create else self._plan_joining(context)

    def _plan_creation(self, context: PlanContext) -> Actions:
        """Yield the steps for the whole new cluster, if this is the first host's job.

        The job of any other host only checks its own server, and yields a summary that points to the first host. Raise
        Failure if that check fails, or in a play with `serial`.
        """
        if {*context.run.selection} - {*context.run.named}:
            raise Failure("--create makes one cluster of all its hosts, so it needs a play without `serial`")
        hosts = [context.selected[name] for name in context.run.named]
        if (first := min(hosts, key=self.rank)).name == context.host.name:
            yield from plan_creation(context, hosts, self._layout(hosts))
            return
        require_other_server(context, first)
        if not context.run.check:
            require_its_place(context, self._layout(hosts), first)
        yield Summary(f"the result of {first.name} is that of the whole cluster")

    def _layout(self, hosts: Sequence[Host]) -> list[NewShard]:
        """Return the new shards, by redis_replica_of or else by --replicas. Raise UsageError if both are given."""
        followed = {host.name: self._primary_for(host) or host.name for host in hosts}
        if not (stated := [name for name, primary in followed.items() if primary != name]):
            return plan_layout({host.name: host.location for host in hosts}, self.replicas or 0)
        if self.replicas is not None:
            raise UsageError(f"{stated[0]} has redis_replica_of, so the inventory has the layout; leave out --replicas")
        names = {host.endpoint.address: host.name for host in hosts}
        return stated_layout({name: names.get(primary, primary) for name, primary in followed.items()})

    def _plan_joining(self, context: PlanContext) -> Actions:
        """Find the server's group, and yield the step that joins it, or that moves it back to its stated primary.

        Yield only a summary if there is no group to join, or the server is in its cluster already.
        """
        member = context.members[0]
        wanted = self._primary_for(context.host)
        if wanted in (context.host.name, context.host.endpoint.address):
            wanted = None
        if not (member.nodes or wanted):
            yield Summary("it is no cluster node and has no redis_replica_of, so there is nothing to join")
            return
        if not (seed := _seed(context, wanted)):
            yield Summary("it is in the cluster already")
            return
        survey = Survey.of(context, seed)
        survey.consider(context.host)
        group = survey.look()
        # Among several hosts, --replica-of is meant only for the new ones.
        is_binding = not self.replica_of or context.goal or len(context.run.named) == 1
        if wanted and is_binding and (primary := _primary_to_return_to(group, context.host.name, wanted)):
            yield from _plan_return(group, context, primary)
        else:
            yield from _plan_join(group, context, wanted)

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run the step. If it fails, also report each primary that a failed snapshot has stopped."""
        return reporting_failed_snapshots(context, work.run(context))

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """With --create, wait until the new cluster serves. Yield the table of roles after that, or after a join."""
        if self.create and Survey.is_begun(context):
            yield from verify_creation(context)
        elif context.goal and Survey.is_begun(context):
            yield topology_table(context, look(context).roles())

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the result's message: the cluster was created, or the server joined, moved, or needed nothing."""
        if self.create:
            nodes = count(counts["nodes"], "node")
            made = f"would create the cluster, with {nodes}" if check else f"created the cluster, with {nodes}"
            return made if counts["nodes"] else "the cluster is there already"
        if counts["moved"]:
            return f"{'would move' if check else 'has moved'} to the primary that it is meant to follow"
        return ("would join" if check else "has joined") if counts["nodes"] else "it is a member already"

    def _primary_for(self, host: Host) -> str | None:
        """Return the primary that a host is to follow: by --replica-of, or else by redis_replica_of."""
        return self.replica_of or host.text("redis_replica_of")


def _require_no_ring(fleet: Fleet, hosts: Sequence[Host]) -> None:
    """Raise UsageError if redis_replica_of leads from one of `hosts`, by way of others, back to that host."""
    names = {host.endpoint.address: host.name for host in fleet.usable}
    stated = {host.name: host.text("redis_replica_of") or host.name for host in fleet.usable}
    followed = {name: names.get(primary, primary) for name, primary in stated.items()}
    for host in hosts:
        chain = [host.name]
        while (above := followed.get(chain[-1], chain[-1])) not in chain:
            chain.append(above)
        if above == host.name and len(chain) > 1:
            raise UsageError(
                f"redis_replica_of makes a ring with no primary: {' > '.join([*chain, above])}. Remove it from the "
                "host that is to be the primary"
            )


def _primary_to_return_to(group: Group, name: str, wanted: str) -> str | None:
    """Return the primary that the member `name` must follow to be in the shard of the server `wanted`.

    Return None if it is in that shard already, or in none.
    """
    role, target = group.roles().get(name), group.find(wanted)
    if not (role and role.serves and target):
        return None
    shard = group.roles()[target.name].shard
    return shard if shard != role.shard else None


def _plan_return(group: Group, context: PlanContext, primary: str) -> Actions:
    """Yield the step that makes this job's server follow `primary` again, and the table of roles.

    Raise Failure if the server is a primary, or the only healthy replica of its present primary.
    The cluster would then just move a spare replica to that primary. Also raise it if its present primary needs it for
    min-replicas-to-write, or if it could not safely sync with the new one.
    """
    name = context.host.name
    roles = group.roles()
    if not (followed := roles[name].primary):
        raise Failure(f"it is a primary with slots, and is meant to follow {primary}. Correct its redis_replica_of")
    if not any(each.healthy for each in replicas_of(roles, followed) if each.name != name):
        raise Failure(
            f"it is meant to follow {primary}, and is the only replica of {followed}. A cluster moves a spare replica "
            f"to a primary that has none. Add a replica for {followed} first, or correct its redis_replica_of"
        )
    first_roles(context, roles)
    after = roles_after(roles, Repoint(name, primary))
    require_enough_replicas(group, roles, after)
    yield from action_for(context, group, roles, Repoint(name, primary))  # for its checks
    yield MoveBack(name, followed, primary, is_part_of_a_failover=False).as_step()
    yield topology_table(context, after)


def _plan_join(group: Group, context: PlanContext, wanted: str | None) -> Actions:
    """Yield the step that joins this job's server to `group`, with any warnings and the planned table of roles.

    It joins as a replica of `wanted`, or of that server's primary. If `wanted` is None, it joins as a primary without
    slots. Raise Failure if it holds keys, or is otherwise unfit to join. A server that is a member already gets no
    step, only a finding if it should be a replica and has no link.
    """
    name = context.host.name
    roles = group.roles()
    known = group.members.get(name)
    is_slotless = bool(known and known.node and known.is_primary and not known.node.ranges)
    if known and not (is_slotless and (wanted or context.goal)) and not (context.goal and not known.is_primary):
        if wanted and not known.is_healthy:
            message = "is set up as a replica, but has no link to its primary, and so lacks its writes"
            severity: Severity = "warning" if known.is_catching_up else "critical"
            yield Finding("replica-lag", severity, name, message, context.command("doctor"))
        return
    newcomer = known if known and known.connection else _as_newcomer(context, group)
    if newcomer.is_primary:
        require_empty(newcomer.server)
    require_announced_address(context, group, newcomer)
    target = group.find(wanted) if wanted else None
    primary = (roles[target.name].primary or target.name) if target else wanted  # it may have failed over since
    yield from check_newcomer(context, group, newcomer, group.members.get(primary or ""), is_replica=bool(primary))
    yield from check_forgotten(group, [newcomer])
    first_roles(context, {other: role for other, role in roles.items() if other != name or is_slotless})
    yield Join(newcomer, primary).as_step()
    yield topology_table(context, {**roles, name: Role(name, context.host.location, primary, serves=bool(primary))})


def _as_newcomer(context: PlanContext, group: Group) -> Member:
    """Return this job's server as a Member, after checking that it is free to join `group`.

    Raise Failure if it is in another group, if Sentinels watch it, or if its cluster-enabled is not the group's.
    """
    member = replace(identify(context.host, context.server), connection=context.server)
    if len(member.nodes) > 1 or any(node.ranges for node in member.nodes):
        if not group.by_id.keys() & {node.id for node in member.nodes}:
            raise Failure("it is in another cluster; remove it there first")
    elif (not member.is_primary and not context.goal) or member.has_replicas:
        raise Failure("it is part of another replication group")
    elif member.is_primary and is_watched(member.server):
        raise Failure("Sentinels watch it as another service's primary. If that is retired, run SENTINEL REMOVE first")
    if bool(member.nodes) != group.is_cluster:
        raise Failure(
            f"it has cluster-enabled {'no' if group.is_cluster else 'yes'}, unlike the servers that it is to join"
        )
    return member


def _seed(context: PlanContext, wanted: str | None) -> Member | None:
    """Return a server from which to survey the group that this host is to join, or None if it needs no joining.

    That is its primary `wanted`, itself if it is in a cluster already, or a node of a cluster found in the inventory.
    Selected hosts of its own inventory groups are tried first. Raise Failure if `wanted` does not answer, or if no
    cluster or several are found.
    """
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
    if own.nodes and len(own.own.slots) == SLOTS:  # it is a whole cluster by itself
        return None
    raise Failure("no cluster was found for it; select it together with a node of that cluster, or give --create")


def _other_cluster(context: PlanContext) -> Member | None:
    """Return a node of a cluster that has more of the selected hosts than this host's own cluster, or None.

    Only hosts in the same inventory groups as this one count.
    """
    own = context.members[0]
    groups = set(context.host.groups)
    alike = [host for host in context.fleet.usable if host.name in context.run.named and set(host.groups) == groups]
    members = [
        member for host in alike if (member := _identified(context, host)) and any(n.ranges for n in member.nodes)
    ]
    sizes = Counter(member.keyspace_id for member in members)
    return next((member for member in members if sizes[member.keyspace_id] > sizes[own.keyspace_id]), None)


def _clusters(context: PlanContext, hosts: Iterable[Host]) -> list[Member]:
    """Return one node of each cluster with slots that these hosts are in. This job's own host is skipped."""
    found: dict[str, Member] = {}
    for host in hosts:
        member = None if host is context.host else _identified(context, host)
        if member and (owners := [node.id for node in member.nodes if node.ranges]):
            found.setdefault(min(owners), member)
    return list(found.values())


def _identified(context: PlanContext, host: Host) -> Member | None:
    """Return what a host says of itself, or None if it does not answer. Each host is asked only once in a run."""
    return context.run.shared(_identify_once, host, context.session.network)


def _identify_once(host: Host, network: Network) -> Member | None:
    """Connect to a host and return it as a Member, or None if it does not answer. `_identified` caches the result."""
    with closing(Session(network)) as session, suppress(Failure):
        return identify(host, session.connect(host.endpoint))
    return None


def _primary_called(context: PlanContext, word: str) -> Host:
    """Return the host with this name or address. Raise Failure if the word is neither."""
    if not (host := host_called(context, word)):
        raise Failure(f"name its primary by its host or its address, not {word}")
    return host
