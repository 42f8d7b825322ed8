"""Making a new cluster from empty servers.

The layout follows from the selected hosts alone, so a second run needs no record to finish the first.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, ColumnKind, Finding, Table, Value
from remedis.core.text import count
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Tally
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host, is_loopback
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.lock import Lock
from remedis.keyspace.members import Member, identify
from remedis.operations.topology.add_node.announced import doubtful_addresses
from remedis.operations.topology.add_node.former_cluster import check_forgotten
from remedis.operations.topology.add_node.join import check_newcomer, require_empty
from remedis.operations.topology.add_node.layout import NewShard
from remedis.toolkit.groups.membership import follow, not_following
from remedis.toolkit.groups.operation import TOPOLOGY_LOCK
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.redirects import missing_hostname, unusable_address
from remedis.toolkit.groups.replicas import lacks_masterauth
from remedis.toolkit.groups.slots.bus import introduce, says_down
from remedis.toolkit.groups.slots.nodes import spans
from remedis.toolkit.groups.successor import libraries_lacking, refusal_of_writes
from remedis.toolkit.groups.survey import Survey, look, wait_for
from remedis.toolkit.groups.writes import failed_write

_COLUMNS: dict[str, ColumnKind] = dict.fromkeys(["server", "machine", "role", "slots"], "text")


def plan_creation(context: PlanContext, hosts: Sequence[Host], shards: Sequence[NewShard]) -> Actions:
    """Yield warnings and the step that creates or completes the cluster. Yield nothing if it exists already.

    Raise Failure if a host is not fit for its role. With --check, also yield the table of the layout.
    """
    members = {host.name: _identified(context, host) for host in hosts}
    _require_on_their_own(list(members.values()))
    cluster = Survey.of(replace(context, members=list(members.values()))).look()
    if _is_made(cluster, shards):
        return
    places = {name: shard for shard in shards for name in (shard.primary, *shard.replicas)}
    lacking = {name: shard for name, shard in places.items() if _lacks_its_place(cluster, cluster.member(name), shard)}
    for name, shard in lacking.items():
        with _about(name):
            is_replica = name != shard.primary
            model = cluster.member(shard.primary if is_replica else shards[0].primary)
            yield from check_newcomer(context, cluster, cluster.member(name), model, is_replica=is_replica)
    _require_fit_primaries(cluster, shards)
    yield from check_forgotten(cluster, cluster.live)
    yield from _weaknesses(cluster, shards)
    yield from doubtful_addresses(context, cluster)
    yield Create(shards, lacking).as_step()
    if context.run.check:
        yield _table(cluster, {name: _role(name, shard) for name, shard in places.items()})


def require_other_server(context: PlanContext, first: Host) -> None:
    """Raise Failure if this job's server and the host `first` are one server under two names.

    `first` is the host whose job creates the cluster. A run gives a server only one job, so `first` would get none.
    """
    try:
        other = _identified(context, first)
    except Failure:
        return  # its own job says why
    if context.members[0].nodes:
        _require_distinct([other, context.members[0]])


def require_its_place(context: PlanContext, shards: Sequence[NewShard], first: Host) -> None:
    """Raise Failure unless this job's server knows all nodes, and is a primary with slots or a replica with a link.

    The job of the host `first` makes the whole cluster, so the failure points to that host.
    """
    member = identify(context.host, context.server)
    is_known = len(member.nodes) == sum(1 + len(shard.replicas) for shard in shards)
    if not is_known or (member.is_primary and not member.own.ranges):
        raise Failure(f"the cluster was not created; see {first.name}")
    if member.info.get("master_link_status") == "down":
        raise Failure(f"it has not synchronised with its primary. Its log says why; see also {first.name}")


def verify_creation(context: PlanContext) -> Iterator[Event]:
    """Wait until all nodes are in sync and agree and each primary takes a test write. Yield the table of roles."""
    cluster = yield from wait_for(context, lambda now: _not_serving(now) or failed_write(now, context))
    roles: dict[str, tuple[str, str]] = {}
    for primary in sorted(cluster.primaries, key=lambda primary: primary.own.ranges):
        roles[primary.name] = "primary", spans(primary.own.slots)
        roles |= {replica.name: (f"replica of {primary.name}", "") for replica in cluster.replicas_of(primary)}
    yield _table(cluster, roles)


@dataclass
class Create(Action):
    """Give the primaries their slots, have all nodes meet, and have the replicas follow."""

    shards: Sequence[NewShard]
    lacking: Mapping[str, NewShard]  # the nodes that are not in their places yet

    def effects(self) -> Sequence[Effect]:
        """Return the change to its new role, and a count of one node, for each server that is not in its place yet."""
        return [effect for name in self.lacking for effect in self._effects_on(name)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item for each server that is not in its place yet: its name, its planned role and any slots."""
        return [" ".join([name, *_role(name, shard)]).encode() for name, shard in self.lacking.items()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Give the primaries their slots, have the nodes meet and the replicas follow, and wait until each is in sync.

        It holds the topology lock meanwhile, and yields each server's change. Raise Failure if one of the servers has
        joined another cluster since the plan.
        """
        cluster = look(context)
        primaries = [cluster.member(shard.primary) for shard in self.shards]
        with closing(Lock(TOPOLOGY_LOCK)) as lock:
            lock.acquire([primary.server for primary in primaries])
            cluster = look(context)  # another run may have been quicker
            _require_on_their_own(cluster.live)
            for epoch, shard in enumerate(self.shards, 1):
                primary = cluster.member(shard.primary)
                if _lacks_its_place(cluster, primary, shard) and not primary.own.ranges:
                    _take_slots(context, primary, shard, epoch)
            yield from introduce(context, cluster.live)
            cluster = yield from wait_for(context, lambda now: now.disagreement() or says_down(now))
            yield from (effect for each in primaries for effect in self._effects_on(each.name))
            replicas = {name: shard.primary for name, shard in self.lacking.items() if name != shard.primary}
            for name, wanted in replicas.items():
                follow(context, cluster, cluster.member(name), cluster.member(wanted))
            for name, wanted in replicas.items():
                yield from wait_for(context, lambda now: not_following(now, name, wanted))  # noqa: B023
                yield from self._effects_on(name)

    def _effects_on(self, name: str) -> list[Effect]:
        """Return a server's change from "not a member" to its role, and a count of one node. [] if it has its place."""
        if name not in self.lacking:
            return []
        role, slots = _role(name, self.lacking[name])
        return [Change(name, "not a member", f"{role} of slots {slots}" if slots else role), Tally(nodes=1)]


def _take_slots(context: ApplyContext, primary: Member, shard: NewShard, epoch: int) -> None:
    """Give a new primary its config epoch, unless it has one, and the slots of its shard."""
    server = context.writable(primary.server)
    (first, last) = shard.slots
    # A node that has an epoch refuses this. The nodes then settle their epochs themselves, only more slowly.
    server.pipeline([("CLUSTER", "SET-CONFIG-EPOCH", epoch)], allow=("ERR",))
    server.call("CLUSTER", "ADDSLOTS", *range(first, last + 1))


def _identified(context: PlanContext, host: Host) -> Member:
    """Return what a host says of itself. Raise Failure, with its name, unless it answers as a cluster node."""
    with _about(host.name), context.session.connect_briefly(host.endpoint) as server:
        if not (member := identify(host, server)).nodes:
            raise Failure("it has cluster-enabled no")
        return member


@contextmanager
def _about(name: str) -> Iterator[None]:
    """Put this host's name into any Failure that the block raises, since one job checks all hosts."""
    try:
        yield
    except Failure as failure:
        kind = TransientError if isinstance(failure, TransientError) else Failure
        raise kind(f"{name} cannot be part of a new cluster: {failure}") from None


def _require_distinct(members: Sequence[Member]) -> None:
    """Raise Failure if two of the servers have the same node id."""
    names: dict[str, str] = {}
    for member in members:
        if (twin := names.setdefault(member.id, member.name)) != member.name:
            raise Failure(f"{twin} and {member.name} have one node id: they are one server, or share a nodes.conf")


def _require_on_their_own(members: Sequence[Member]) -> None:
    """Raise Failure if one of the servers knows a node that is not among them, or if two have the same node id."""
    _require_distinct(members)
    ids = {member.id for member in members}
    for member in members:
        if stranger := next((node for node in member.nodes if node.id not in ids), None):
            whom = f"{stranger.host}:{stranger.port}" if stranger.has_address else f"the node {stranger.id}"
            raise Failure(
                f"{member.name} is in a cluster already, with {whom}. To join servers to that cluster, "
                "leave out --create"
            )


def _is_made(cluster: Group, shards: Sequence[NewShard]) -> bool:
    """Return whether all nodes know each other, and all slots are spread over one primary for each shard.

    The layout is not compared, since roles and slots may have moved after the cluster was made.
    """
    is_whole = all(len(member.nodes) == len(cluster.members) for member in cluster.live)
    slots = [len(primary.own.slots) for primary in cluster.primaries]
    return is_whole and all(slots) and sum(slots) == SLOTS and len(slots) == len(shards)


def _lacks_its_place(cluster: Group, member: Member, shard: NewShard) -> bool:
    """Return whether a server still lacks its planned role, or does not know all nodes yet.

    Raise Failure if it has another role already, or if it has yet to join and is a primary with keys.
    """
    is_to_own = member.name == shard.primary
    has_its_role = member.own.ranges == [shard.slots] if is_to_own else cluster.primary_of(member) == shard.primary
    if has_its_role and len(member.nodes) == len(cluster.members):
        return False
    with _about(member.name):
        if not has_its_role and (member.own.ranges or not member.is_primary):
            raise Failure("it has slots or a primary already. To join servers to its cluster, leave out --create")
        if member.is_primary:
            require_empty(member.server)
    return True


def _require_fit_primaries(cluster: Group, shards: Sequence[NewShard]) -> None:
    """Raise Failure if a new primary lacks a host name that clients need, or would refuse writes with its replicas."""
    if problem := missing_hostname([cluster.member(shard.primary) for shard in shards]):
        raise Failure(problem)
    for shard in shards:
        if refusal := refusal_of_writes(cluster.member(shard.primary), len(shard.replicas)):
            raise Failure(f"{shard.primary} would refuse every write as a primary: {refusal}. Mend that first")


def _not_serving(cluster: Group) -> str | None:
    """Return why a new cluster does not serve yet, or None if it does.

    A node may be out of sync, disagree with the others, say that the cluster is down, or have an unusable address.
    """
    if behind := next((member for member in cluster.members.values() if not member.is_healthy), None):
        return f"{behind.name} is not in sync"
    return cluster.disagreement() or says_down(cluster) or unusable_address(cluster)


def _weaknesses(cluster: Group, shards: Sequence[NewShard]) -> Iterator[Finding]:
    """Yield warnings of too few primaries, missing functions, a shard on one machine, and a missing masterauth."""
    if len(shards) < 3:
        message = f"has {count(len(shards), 'primary')}. With fewer than three, it cannot fail over"
        yield Finding("too-few-primaries", "warning", "the cluster", message)
    primaries = [cluster.member(shard.primary) for shard in shards]
    for holder, other in pairwise([*primaries, primaries[0]]):
        if library := libraries_lacking(holder, other):
            message = f"lacks {library}, which {holder.name} has. Run `remedis repair` once the cluster is made"
            yield Finding("functions-differ", "warning", other.name, message)
    for shard in shards:
        machine = cluster.member(shard.primary).host.location
        if {cluster.member(name).host.location for name in shard.replicas} == {machine} and not is_loopback(machine):
            yield Finding("same-machine", "warning", shard.primary, f"shares {machine} with every replica that it has")
        if lacks_masterauth(cluster.member(shard.primary).server, (cluster.member(n).server for n in shard.replicas)):
            message = "has no masterauth, and cannot follow after a failover. Run `remedis harden --only --masterauth`"
            yield Finding("no-masterauth", "warning", shard.primary, message)


def _role(name: str, shard: NewShard) -> tuple[str, str]:
    """Return a host's role and slots as text, such as ("primary", "0-5460") or ("replica of a", "")."""
    return ("primary", "{}-{}".format(*shard.slots)) if name == shard.primary else (f"replica of {shard.primary}", "")


def _table(cluster: Group, roles: Mapping[str, tuple[str, str]]) -> Table:
    """Return the table of the cluster's servers and their machines. `roles` has each one's (role, slots), by name."""
    rows: list[list[Value]] = [[name, cluster.member(name).host.location, *role] for name, role in roles.items()]
    return Table("cluster", _COLUMNS, rows)
