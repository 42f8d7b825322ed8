"""The cures for a cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Effect, Event, Step
from remedis.framework.steps import Action, Actions
from remedis.keyspace.cluster import read_nodes
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.fitness import check_promotion, drawbacks_of
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.cluster import (
    bar_to_election,
    has_lost_its_address,
    has_votes,
    is_given_up,
    is_retired,
    lost_primaries,
    lost_shards,
    overrated_epochs,
    silence_of,
    slot_owners,
)
from remedis.toolkit.groups.membership import forget
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.balancer import Balancer
from remedis.toolkit.groups.slots.bus import introduce, missing_link
from remedis.toolkit.groups.slots.nodes import count_keys, set_slots, spans
from remedis.toolkit.groups.slots.options import RebalanceOptions
from remedis.toolkit.groups.slots.outsiders import require_no_owner_outside
from remedis.toolkit.groups.slots.repair import RevealHiddenKeys, hides_keys
from remedis.toolkit.groups.successor import libraries_of
from remedis.toolkit.groups.survey import look, wait_for


def reunite(_: Cause, case: Case) -> Actions:
    """Have the nodes meet at their new addresses. A replica that this would rob of data takes over first."""
    cluster, rescues = case.group, []
    for shard in _shards(cluster):
        primary, *rivals = (member for member in shard if member.is_primary)
        ahead = [each for each in shard if not each.is_healthy and _holds_more(each, primary)]
        if rivals or not ahead:  # with a rival, a replica has taken over already
            continue
        replica = _freshest(ahead, case)
        if not _is_as_it_started(primary) and not case.accept_loss:
            raise Failure(
                f"{primary.name} has restarted without the last writes that {replica.name} has, and has changed since. "
                f"Give --accept-loss to keep the data of {primary.name}, or --accept-loss --to {replica.name} to keep "
                "the replica's"
            )
        if _is_as_it_started(primary) or case.to == replica.name:
            yield from check_promotion(replica, shard, case.to)
            rescues.append(Rescue(replica.name, primary.name))
    for rescue in rescues:
        message = f"has restarted with less data than its replica, so {rescue.replica} takes over before they meet"
        yield Finding("replica-ahead", "warning", rescue.primary, message)
        yield rescue.as_step()
        _swap_roles(case, rescue.primary, rescue.replica)
    if missing_link(cluster.live) and len(cluster.primaries) < len(cluster.live):
        message = "may elect replicas while its nodes meet, once those are in sync. `failover` gives the roles back"
        yield Finding("roles-may-change", "info", "the cluster", message)
    yield Meet().as_step()
    case.roles |= {member.name: replace(case.roles[member.name], healthy=True) for member in cluster.live}


def replace_primaries(cause: Cause, case: Case) -> Actions:
    """Give each shard that has lost its primary a new one, by the cluster's own election where that will come."""
    if not cause.details:
        raise Failure("a takeover would not bring a majority of the primaries back")
    cluster, refusals = case.group, []
    for primary in lost_primaries(cluster):
        try:
            step = _replacement(primary, cause, case)
            if not step.is_elected:
                yield from check_promotion(cluster.member(step.successor), cluster.replicas_of(primary), case.to)
        except Failure as refusal:
            refusals.append(refusal)
            continue
        if not step.is_elected:
            message = (
                f"the writes that it had not passed on to {step.successor} are lost. If it still runs, cut off from "
                "the rest, stop it now. Before you start it again, copy its dump and AOF: it will become a replica of "
                f"{step.successor}, which erases its data"
            )
            yield Finding("writes-at-risk", "warning", step.primary, message)
        yield from _stranded_keys(cluster.member(step.successor), primary, case)
        yield step.as_step()
        _swap_roles(case, step.primary, step.successor)
    if len(lost := lost_primaries(cluster)) > 1:
        yield ReopenMoves([slot for primary in lost for slot in primary.own.slots]).as_step()
    if refusals:
        raise refusals[0]
    absent = [member for member in cluster.members.values() if not member.connection]
    if all(is_retired(cluster, member, case.context) for member in absent):
        yield from _forget([member.name for member in absent], case)


def forget_retired(cause: Cause, case: Case) -> Actions:
    """Yield the steps that have the cluster forget the dead nodes which the cause names."""
    return _forget(cause.details, case)


def close_slots(cause: Cause, case: Case) -> Actions:
    """Do what `rebalance --repair` does. The cause's `details` has the slots that are abandoned."""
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
    members = [member for member in case.context.members if member.nodes]
    context = replace(case.context, members=members, scope=Scope.TOPOLOGY)
    for event in Balancer(RebalanceOptions.of({"repair": True}), context, {}).plan():
        yield replace(event, work=OnKeyspace(event.work, context)) if isinstance(event, Step) else event


def load_library(cause: Cause, case: Case) -> Actions:
    """Yield a step for each primary that lacks a library. Raise Failure if versions differ, or one has no functions."""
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
        return [Change("what the nodes know of each other", "out of date", "up to date")]

    def plan_items(self) -> Sequence[bytes]:
        return [b"the nodes meet"]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Introduce the nodes of each shard and wait for its sync, then introduce all, and mend overrated epochs."""
        # While they meet, nodes pass on that the others are down, and so replicas get elected. None may be stale then.
        for shard in _shards(look(context)):
            replicas = [member for member in shard if not member.is_primary]
            if len(shard) - len(replicas) > 1 or not all(map(bar_to_election, replicas)):
                yield from introduce(context, shard)
                yield from wait_for(context, partial(_not_in_sync, [member.name for member in shard]))
        yield from introduce(context, look(context).live)
        for primary, _ in overrated_epochs(look(context)):
            context.writable(primary.server).call("CLUSTER", "BUMPEPOCH")
        yield from self.effects()


@dataclass
class Rescue(Action):
    """Have a replica take over from a primary that it cannot reach, and that has less data."""

    replica: str
    primary: str

    def effects(self) -> Sequence[Effect]:
        return [Change(self.replica, f"replica of {self.primary}", "primary")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Send the replica CLUSTER FAILOVER TAKEOVER. Raise Failure if it has found its primary meanwhile."""
        if (replica := look(context).member(self.replica)).is_healthy:
            raise Failure(f"{self.replica} has found {self.primary} meanwhile, and has taken its data")
        context.writable(replica.server).call("CLUSTER", "FAILOVER", "TAKEOVER")
        yield from self.effects()


@dataclass
class Replace(Action):
    """Have a replica take the place of a primary that is gone."""

    primary: str
    successor: str
    is_elected: bool  # by the cluster itself, so that there is only the wait

    def effects(self) -> Sequence[Effect]:
        role = "primary, by the cluster's own election" if self.is_elected else "primary"
        return [Change(self.successor, f"replica of {self.primary}", role)]

    def plan_items(self) -> Sequence[bytes]:
        return () if self.is_elected else [f"{self.successor} replaces {self.primary}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Promote the successor unless the cluster does that itself, and wait until all nodes have heard of it."""
        cluster = yield from wait_for(context, _doubt)
        if not any(self.primary in (cause.details or ()) for cause in lost_shards(cluster, context)):
            return  # it is back, or the cluster has replaced it
        if not self.is_elected:
            # With votes, no other replica can win the same shard. A takeover is only for when there are too few.
            how = "FORCE" if has_votes(cluster, cluster.member(self.primary)) else "TAKEOVER"
            server = context.writable(cluster.member(self.successor).server)
            # A picture takes seconds where nodes are silent, and an election may have ended meanwhile.
            if any(node.id == cluster.member(self.primary).id and node.ranges for node in read_nodes(server)):
                server.call("CLUSTER", "FAILOVER", how)
        heirs = [replica.name for replica in cluster.replicas_of(cluster.member(self.primary))]
        cluster = yield from wait_for(context, lambda now: self._not_replaced(now, heirs))
        for heir in (primary for primary in cluster.primaries if primary.name in heirs):
            yield from replace(self, successor=heir.name).effects()

    def _not_replaced(self, cluster: Group, heirs: Sequence[str]) -> str | None:
        """Return a reason to wait until a replica has taken over, and every live node has heard of that."""
        if any(owner.name == self.primary for owner in lost_primaries(cluster)):
            return f"no replica has taken over from {self.primary}"
        for heir in (primary for primary in cluster.primaries if primary.name in heirs):
            for member in cluster.live:
                if not any(node.id == heir.id and node.ranges for node in member.nodes):
                    return f"{member.name} has not heard the news of {heir.name}"
        return None


@dataclass
class ReopenMoves(Action):
    """Open each of these slots that has keys beside its owner, so that the move shows and the next plan ends it."""

    slots: Sequence[int]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Mark each slot as importing on any primary that holds keys of it and does not own it."""
        cluster = look(context)
        yield from RevealHiddenKeys(cluster, self.slots).run(context)
        owners, open_slots = cluster.owners, cluster.open_slots
        for peer in (each for each in cluster.primaries if not hides_keys(each)):
            foreign = [slot for slot in self.slots if owners[slot] not in ("", peer.id) and slot not in open_slots]
            for counts in count_keys(peer, foreign):
                for slot in filter(counts.__getitem__, counts):
                    set_slots(context.writable(peer.server), [slot], "IMPORTING", owners[slot])


@dataclass
class ForgetRetired(Action):
    """Have every node forget a dead one, as `remove-node --dead` does."""

    name: str
    node_id: str

    def effects(self) -> Sequence[Effect]:
        return [Change(self.name, "a member", "removed")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until the node has no replicas, and have all forget it. Raise Failure if it has come back."""

        def is_needed(now: Group) -> str | None:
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
    """Return the nodes that answer, by the slots that they or their primaries claim."""
    shards: dict[tuple[tuple[int, int], ...], list[Member]] = {}
    for primary in (each for each in cluster.primaries if each.own.ranges):
        shards.setdefault(tuple(primary.own.ranges), []).extend([primary, *cluster.replicas_of(primary)])
    return list(shards.values())


def _not_in_sync(names: Sequence[str], cluster: Group) -> str | None:
    """Return a reason to wait while these nodes have several primaries, or one is unhealthy or follows an outsider."""
    shard = [cluster.member(name) for name in names]
    primaries = [member.name for member in shard if member.is_primary]
    behind = [each for each in shard if not each.is_healthy or cluster.primary_of(each) not in (None, *primaries)]
    return f"{first_few(names)} have not synchronised" if behind or len(primaries) > 1 else None


def _doubt(cluster: Group) -> str | None:
    """Return why it is too early to replace a primary. Two sides of a partition could each end with one."""
    if missed := [primary.name for primary in lost_primaries(cluster) if not is_given_up(cluster, primary)]:
        return f"not every node has given up {missed[0]}"
    return missing_link(cluster.live)


def _forget(names: Sequence[str], case: Case) -> Actions:
    """Yield a step that has the cluster forget each of these nodes, and drop them from the planned roles."""
    for name in names:
        yield ForgetRetired(name, case.group.member(name).id).as_step()
        case.roles.pop(name, None)


def _replacement(primary: Member, cause: Cause, case: Case) -> Replace:
    """Return the step that replaces a lost primary. Raise Failure if it needs a consent that was not given."""
    cluster = case.group
    followers = [each for each in cluster.members.values() if each.own.primary_id == primary.id]
    if hidden := [each.name for each in followers if each.is_loading or not (each.info or cluster.is_dead(each))]:
        raise Failure(f"{hidden[0]} may have the newest data of {primary.name}, but is loading or hidden from us")
    if primary.name not in cause.details:
        raise Failure(f"no replica can stand in for {primary.name}. Bring it back, or list its new address")
    replicas = cluster.replicas_of(primary)
    is_up_to_the_cluster = has_votes(cluster, primary) and all(replica.name != case.to for replica in replicas)
    if standing := [replica for replica in replicas if is_up_to_the_cluster and not bar_to_election(replica)]:
        return Replace(primary.name, max(standing, key=_offset).name, is_elected=True)
    successor = _freshest(replicas, case)
    may_lack_all = silence_of(successor) == float("inf") or has_lost_its_address(cluster, primary)
    if may_lack_all and not successor.server.key_count() and case.to != successor.name:
        raise Failure(
            f"{successor.name} is empty, which {primary.name} may not have been. Bring that back with its files, or "
            f"give up its keys with --accept-loss --to {successor.name}"
        )
    if not case.accept_loss:
        raise Failure(
            f"{successor.name} can take over from {primary.name}, but lacks any writes that were not passed on. If "
            f"{primary.name} is only cut off, it may be serving others. Make sure that it is down, and give "
            "--accept-loss"
        )
    return Replace(primary.name, successor.name, is_elected=False)


def _stranded_keys(successor: Member, primary: Member, case: Case) -> Iterator[Finding]:
    """Yield a warning if a move between two lost primaries has left keys that no client reaches.

    Redis does not tell replicas of an open slot, so no node that is left shows the move.
    """
    others = [each for each in lost_primaries(case.group) if each.id != primary.id]
    slots = sorted({slot for each in others for slot in each.own.slots}.difference(successor.own.importing))
    if not slots:
        return
    remedy = case.context.command("rebalance", repair=True)
    if hides_keys(successor) and case.context.run.check:
        message = "hides any keys that a move between the lost primaries has left there. Only the real run can look"
        yield Finding("not-checked", "info", successor.name, message, remedy)
    elif keys := sum(sum(counts.values()) for counts in count_keys(successor, slots)):
        message = f"has {count(keys, 'key')} of a move that was cut off, which no client reaches until it is finished"
        yield Finding("keys-stranded", "warning", successor.name, message, remedy)


def _freshest(replicas: Sequence[Member], case: Case) -> Member:
    """Return the fittest replica with the most of its primary's data, or the one that --to names."""
    holding = [replica for replica in replicas if replica.server.key_count()] or replicas
    if chosen := next((replica for replica in holding if replica.name == case.to), None):
        return chosen
    # One that has heard from the primary since it started has that primary's last history.
    current = [replica for replica in holding if silence_of(replica) < float("inf")] or holding
    best = min(current, key=lambda replica: (-_offset(replica), drawbacks_of(replica, replicas)))
    if rivals := [replica.name for replica in current if not {*replica.histories} & {*best.histories}]:
        raise Failure(f"it cannot be told whether {best.name} or {rivals[0]} has the newer data. Choose with --to")
    return best


def _offset(member: Member) -> int:
    """Return a server's replication offset."""
    return int(member.info.get("master_repl_offset", 0))


def _holds_more(replica: Member, primary: Member) -> bool:
    """Return whether a replica has writes that its primary has lost in a restart."""
    if not replica.server.key_count():
        return False
    if replica.replication_id == primary.info.get("master_replid2"):
        return _offset(replica) >= int(primary.info["second_repl_offset"])
    return replica.replication_id != primary.replication_id and not primary.server.key_count()


def _is_as_it_started(primary: Member) -> bool:
    """Return whether a primary holds nothing but what it has loaded from its files."""
    return _offset(primary) < int(primary.info["second_repl_offset"]) or not primary.server.key_count()


def _swap_roles(case: Case, primary: str, successor: str) -> None:
    """Update `case.roles` to show the successor in the primary's place. No server is changed."""
    for name, role in case.roles.items():
        if name == successor:
            case.roles[name] = replace(role, primary=None, healthy=True)
        elif name == primary and not case.group.member(name).connection:
            case.roles[name] = replace(role, serves=False)
        elif primary in (name, role.primary):
            case.roles[name] = replace(role, primary=successor, healthy=bool(case.group.member(name).connection))
