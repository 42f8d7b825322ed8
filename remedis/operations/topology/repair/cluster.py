"""The cures for a cluster whose nodes have moved, or that has open slots, retired nodes or unequal functions."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from remedis.core.errors import CommandError, Failure
from remedis.core.results import Change, Finding
from remedis.core.text import first_few
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Effect, Event, Step
from remedis.framework.steps import Action, Actions
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.fitness import check_promotion
from remedis.operations.topology.repair.shards import freshest, swap_roles
from remedis.toolkit.config.borrowed import CannotBorrow, borrowing
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.cluster import (
    bar_to_election,
    is_retired,
    overrated_epochs,
    slot_owners,
)
from remedis.toolkit.groups.causes.servers import has_writes_of_its_own
from remedis.toolkit.groups.membership import forget
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.balancer import Balancer
from remedis.toolkit.groups.slots.bus import introduce, missing_link
from remedis.toolkit.groups.slots.claims import lost_claims
from remedis.toolkit.groups.slots.nodes import spans
from remedis.toolkit.groups.slots.options import RebalanceOptions
from remedis.toolkit.groups.slots.outsiders import require_no_owner_outside
from remedis.toolkit.groups.slots.repair import hides_keys, moves_to_silent_nodes
from remedis.toolkit.groups.successor import libraries_of
from remedis.toolkit.groups.survey import look, wait_for

NO_FAILOVER = "cluster-replica-no-failover"


def reunite(_: Cause, case: Case) -> Actions:
    """Yield the steps that have the nodes meet at their new addresses, and put the resulting roles in `case.roles`.

    A replica that would lose data by syncing with its primary takes over first, with a warning. Raise Failure if the
    operator must choose whose data stays, or accept that an outdated primary erases keys.
    """
    cluster, rescues = case.group, []
    yield from _give_up_claims(case)
    for shard in _shards(cluster):
        primary, *rivals = (member for member in shard if member.is_primary)
        if not rivals and (replica := (yield from _replica_to_keep(primary, shard, case))):  # a rival has taken over
            yield from check_promotion(replica, shard, case.to)
            rescues.append(Rescue(replica.name, primary.name))
    for rescue in rescues:
        message = f"has restarted with less data than its replica, so {rescue.replica} takes over before they meet"
        yield Finding("replica-ahead", "warning", rescue.primary, message)
        yield rescue.as_step()
        swap_roles(case, rescue.primary, rescue.replica)
    yield Meet().as_step()
    case.roles |= {member.name: replace(case.roles[member.name], healthy=True) for member in cluster.live}


def _give_up_claims(case: Case) -> Iterator[Finding]:
    """Check the primaries whose claim to some slots will lose to another node's once the nodes meet.

    If one would then erase keys, raise Failure, or with --accept-loss yield a warning.
    One that loses all its slots becomes a replica in `case.roles`.
    """
    for claim in lost_claims(case.group):
        loser = claim.loser
        if claim.keys_at_stake and not case.accept_loss:
            raise Failure(
                f"once the nodes meet, {claim.harm}. Send {loser.name} SAVE, and keep its dump for "
                "`remedis restore --rdb`. Then add --accept-loss"
            )
        if claim.keys_at_stake:
            yield Finding("writes-may-be-lost", "warning", loser.name, claim.harm.removeprefix(f"{loser.name} "))
        if claim.slots == loser.own.slots and claim.winner.connection and claim.winner.own.epoch > loser.own.epoch:
            swap_roles(case, loser.name, claim.winner.name)


def forget_retired(cause: Cause, case: Case) -> Actions:
    """Yield the steps that have the cluster forget the dead nodes which the cause names."""
    return forget_nodes(cause.details, case)


def close_slots(cause: Cause, case: Case) -> Actions:
    """Yield the steps of `rebalance --repair`. The cause's `details` has the slots that no node knows anything of.

    Raise Failure if an owner does not answer, or if there are such slots and --accept-loss is not given.
    """
    if away := [owner.name for owner in slot_owners(case.group) if not owner.connection]:
        raise Failure(f"{first_few(away)} owns slots and does not answer")
    if not case.accept_loss and (abandoned := cause.details):
        require_no_owner_outside(case.context, case.group, abandoned)
        message = (
            f"slots {spans(abandoned)} may be those of a node that the cluster has forgotten, and a new owner would "
            "serve them empty. Start that node and CLUSTER MEET it, or give up its keys with --accept-loss"
        )
        if any(map(hides_keys, case.group.primaries)):
            message += ". The nodes that answer may hide keys of these slots, which that run looks for and keeps"
        raise Failure(message)
    if not case.accept_loss and (warning := moves_to_silent_nodes(case.group)):
        raise Failure(f"{warning}. Start that node with its data, or give up those keys with --accept-loss")
    members = [member for member in case.context.members if member.nodes]
    context = replace(case.context, members=members, scope=Scope.TOPOLOGY)
    for event in Balancer(RebalanceOptions.of({"repair": True}), context, {}).plan():
        yield replace(event, work=OnKeyspace(event.work, context)) if isinstance(event, Step) else event


def load_library(cause: Cause, case: Case) -> Actions:
    """Yield a step that loads the cause's function library, for each primary that lacks it.

    Raise Failure if the primaries have different versions of it, or if one runs a release without functions.
    """
    if not cause.details:
        raise Failure("remedis does not choose between two versions of a library")
    library, code, lacking = cause.details
    if old := [name for name in lacking if not case.group.member(name).server.offers("function")]:
        raise Failure(f"{first_few(old)} runs a release that has no functions. Upgrade it")
    for name in lacking:
        yield LoadLibrary(name, library, code).as_step()


class Meet(Action):
    """Tell each node where the others are now."""

    def effects(self) -> Sequence[Effect]:
        """Return one change: what the nodes know of each other goes from "out of date" to "up to date"."""
        return [Change("what the nodes know of each other", "out of date", "up to date")]

    def plan_items(self) -> Sequence[bytes]:
        """Return the one fixed item "the nodes meet"."""
        return [b"the nodes meet"]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Have the nodes meet, shard by shard and then all together, with elections turned off for the second part.

        Then send CLUSTER BUMPEPOCH to each primary for which another node has too high an epoch.
        Yield a note for each replica whose elections cannot be turned off.
        """
        # While they meet, nodes pass on that the others are down, which starts elections. So the replicas are barred
        # from those, and none is stale in case that fails.
        for shard in _shards(look(context)):
            replicas = [member for member in shard if not member.is_primary]
            if len(shard) - len(replicas) > 1 or not all(map(bar_to_election, replicas)):
                yield from introduce(context, shard)
                yield from wait_for(context, partial(_not_in_sync, [member.name for member in shard]))
        cluster = look(context)
        with ExitStack() as bars:
            for replica in _candidates(cluster) if missing_link(cluster.live) else ():
                try:
                    bars.enter_context(borrowing(context, replica.server, {NO_FAILOVER: "yes"}))
                except (CannotBorrow, CommandError) as refusal:
                    message = f"may be elected while the nodes meet, and `failover` gives the role back: {refusal}"
                    yield Finding("roles-may-change", "info", replica.name, message)
            yield from introduce(context, cluster.live)
        for primary, _ in overrated_epochs(look(context)):
            context.writable(primary.server).call("CLUSTER", "BUMPEPOCH")
        yield from self.effects()


@dataclass
class Rescue(Action):
    """Have a replica take over from a primary that it cannot reach, and that has less data."""

    replica: str
    primary: str

    def effects(self) -> Sequence[Effect]:
        """Return the replica's change of role, to primary."""
        return [Change(self.replica, f"replica of {self.primary}", "primary")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Send the replica CLUSTER FAILOVER TAKEOVER. Raise Failure if it has found its primary meanwhile."""
        if (replica := look(context).member(self.replica)).is_healthy:
            raise Failure(f"{self.replica} has found {self.primary} meanwhile, and has taken its data")
        context.writable(replica.server).call("CLUSTER", "FAILOVER", "TAKEOVER")
        yield from self.effects()


@dataclass
class ForgetRetired(Action):
    """Have every node forget a dead one, as `remove-node --dead` does."""

    name: str
    node_id: str

    def effects(self) -> Sequence[Effect]:
        """Return the dead node's change from "a member" to "removed"."""
        return [Change(self.name, "a member", "removed")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until the node has no replicas, and have all forget it. Raise Failure if it has come back."""

        def is_needed(now: Group) -> str | None:
            """Return a reason to wait while the dead node still has live replicas, or else None."""
            node = now.find(self.node_id)
            return f"{self.name} still has replicas" if node and now.replicas_of(node) else None

        cluster = yield from wait_for(context, is_needed)
        if node := cluster.find(self.node_id):
            if node in slot_owners(cluster) or not is_retired(cluster, node, context) or node.connection:
                raise Failure(f"{self.name} has come back, so it stays")
            yield from forget(context, cluster, node)
            yield from self.effects()


@dataclass
class LoadLibrary(Action):
    """Load a library of functions on a primary that has none of that name."""

    primary: str
    library: bytes
    code: bytes

    def effects(self) -> Sequence[Effect]:
        """Return the library's change from "missing" to "loaded" on this primary."""
        return [Change(f"library {self.library.decode(errors='replace')} on {self.primary}", "missing", "loaded")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Load the library, unless the primary has one of that name by now."""
        if self.library not in libraries_of(primary := look(context).member(self.primary)):
            context.writable(primary.server).call("FUNCTION", "LOAD", self.code)
            yield from self.effects()


@dataclass
class OnKeyspace(Action):
    """A step of `rebalance`. It needs the cluster as a keyspace, which the job of `repair` does not have."""

    action: Action
    context: PlanContext

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Run the wrapped step with the context that has a keyspace."""
        return self.action.run(ApplyContext(self.context))


def _shards(cluster: Group) -> list[list[Member]]:
    """Return one list for each shard, with its primaries and replicas that answer.

    Primaries that claim the same slots are in one shard.
    """
    shards: dict[tuple[tuple[int, int], ...], list[Member]] = {}
    for primary in (each for each in cluster.primaries if each.own.ranges):
        shards.setdefault(tuple(primary.own.ranges), []).extend([primary, *cluster.replicas_of(primary)])
    return list(shards.values())


def _candidates(cluster: Group) -> list[Member]:
    """Return the replicas that may stand for election against a primary that answers."""
    replicas = (member for shard in _shards(cluster) for member in shard if not member.is_primary)
    return [replica for replica in replicas if "nofailover" not in replica.own.flags]


def _not_in_sync(names: Sequence[str], cluster: Group) -> str | None:
    """Return a reason to wait until the nodes `names` form one healthy shard, or None once they do.

    They do not while several are primaries, or one is unhealthy or follows a node that is not their primary.
    """
    shard = [cluster.member(name) for name in names]
    primaries = [member.name for member in shard if member.is_primary]
    behind = [each for each in shard if not each.is_healthy or cluster.primary_of(each) not in (None, *primaries)]
    return f"{first_few(names)} have not synchronised" if behind or len(primaries) > 1 else None


def forget_nodes(names: Sequence[str], case: Case) -> Actions:
    """Yield a step that has the cluster forget each of these nodes, and drop them from the planned roles."""
    for name in names:
        yield ForgetRetired(name, case.group.member(name).id).as_step()
        case.roles.pop(name, None)


def _replica_to_keep(primary: Member, shard: Sequence[Member], case: Case) -> Generator[Finding, None, Member | None]:
    """Return the replica that must take over because it has writes which the primary has lost, or None.

    With --accept-loss, --to can name it. Raise Failure if a replica may have more data, and the operator must choose.
    Where None is returned, yield a warning for each replica that may lose writes in its sync.
    """
    at_stake = [each for each in shard if not each.is_healthy and has_writes_of_its_own(each, primary)]
    ahead = [each for each in at_stake if _holds_more(each, primary)]
    if chosen := next((each for each in at_stake if each.name == case.to and case.accept_loss), None):
        return chosen
    if ahead and _is_as_it_started(primary):
        return freshest(ahead, case)
    # A primary drops expired keys when it loads them, and a replica does not. So only the others count.
    fuller = ahead or [each for each in at_stake if each.lasting_keys > primary.lasting_keys]
    if fuller and not case.accept_loss:
        raise Failure(
            f"{primary.name} may have restarted without the last writes that {fuller[0].name} has: they have "
            f"{primary.keys:,} and {fuller[0].keys:,} keys. Give --accept-loss to keep the data of {primary.name}, or "
            f"--accept-loss --to {fuller[0].name} to keep the replica's"
        )
    for replica in at_stake:
        message = f"takes the data of {primary.name} in a full sync, and loses any write that only it has"
        yield Finding("replica-replaced", "warning", replica.name, message)
    return None


def _holds_more(replica: Member, primary: Member) -> bool:
    """Return whether a replica is known to have writes that its primary has lost in a restart.

    The caller must have checked that the replica has keys.
    """
    if replica.replication_id == primary.info.get("master_replid2"):
        return replica.offset >= int(primary.info["second_repl_offset"])
    return replica.replication_id != primary.replication_id and not primary.server.key_count()


def _is_as_it_started(primary: Member) -> bool:
    """Return whether a primary is empty, or its replication offset shows no write since it loaded its files."""
    return primary.offset < int(primary.info["second_repl_offset"]) or not primary.server.key_count()
