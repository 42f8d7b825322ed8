"""The cure for a cluster that has lost primaries."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from remedis.core.errors import CommandError, Failure
from remedis.core.results import Change, Finding
from remedis.core.text import count
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.keyspace.cluster import read_nodes
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.cluster import NO_FAILOVER, forget_nodes
from remedis.operations.topology.repair.fitness import check_promotion
from remedis.operations.topology.repair.shards import erased_replicas, freshest, swap_roles, with_other_writes
from remedis.toolkit.config.borrowed import CannotBorrow, borrow
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.cluster import (
    bar_to_election,
    has_lost_its_address,
    has_votes,
    is_given_up,
    is_retired,
    lost_primaries,
    lost_shards,
    silence_of,
    slot_owners,
)
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.bus import missing_link
from remedis.toolkit.groups.slots.nodes import count_keys, set_slots
from remedis.toolkit.groups.slots.repair import RevealHiddenKeys, hides_keys
from remedis.toolkit.groups.slots.stranded import keys_in
from remedis.toolkit.groups.survey import look, wait_for


def replace_primaries(cause: Cause, case: Case) -> Actions:
    """Yield the steps that give each shard which has lost its primary a new one, or that wait for its election.

    Other steps keep rival replicas from being elected, reopen slot moves between the lost primaries and, if all silent
    nodes are gone for good, have the cluster forget them. `case.roles` gets the resulting roles. Raise Failure for a
    shard that needs a flag or has no replica, but only after the steps for the others.
    """
    if not cause.details:
        raise Failure("a takeover would not bring a majority of the primaries back")
    cluster, steps, refusals = case.group, [], []
    lost = lost_primaries(cluster)
    for primary in lost:
        try:
            steps.append((yield from _replacement(primary, cause, case)))
        except Failure as refusal:
            refusals.append(refusal)
    if rivals := _rivals(cluster, steps):
        yield BarFromElection(rivals).as_step()
    for step in steps:
        yield step.as_step()
        swap_roles(case, step.primary, step.successor)
    if len(lost) > 1:
        yield ReopenMoves([slot for primary in lost for slot in primary.own.slots]).as_step()
    if refusals:
        raise refusals[0]
    absent = [member for member in cluster.members.values() if not member.connection]
    if all(is_retired(cluster, member, case.context) for member in absent):
        yield from forget_nodes([member.name for member in absent], case)


@dataclass
class BarFromElection(Action):
    """Keep replicas from standing for election, until a repair has given every shard its primary."""

    names: Sequence[str]

    def effects(self) -> Sequence[Effect]:
        """Return a change for each replica, which says that it is not elected until the repair is finished."""
        return [Change(name, "may be elected", "is not elected until the repair is finished") for name in self.names]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Turn cluster-replica-no-failover on for each replica until the repair ends. Warn of any that refuses."""
        cluster = look(context)
        for name, effect in zip(self.names, self.effects(), strict=True):
            try:
                borrow(context, cluster.member(name).server, {NO_FAILOVER: "yes"})
                yield effect
            except (CannotBorrow, CommandError) as refusal:
                yield Finding("not-checked", "warning", name, f"may be elected in the place of another: {refusal}")


@dataclass
class Replace(Action):
    """Have a replica take the place of a primary that is gone."""

    primary: str
    successor: str
    is_elected: bool  # by the cluster itself, so that there is only the wait

    def effects(self) -> Sequence[Effect]:
        """Return the successor's change from replica to primary. It says so if the cluster's own election does that."""
        role = "primary, by the cluster's own election" if self.is_elected else "primary"
        return [Change(self.successor, f"replica of {self.primary}", role)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item that names the successor and the old primary, or none if the cluster elects by itself."""
        return () if self.is_elected else [f"{self.successor} replaces {self.primary}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Promote the successor unless the cluster does that itself, and wait until all nodes have heard of it.

        Do nothing if the primary is back or replaced already. Raise PlanAgain if a node may be hearing from it again.
        """
        cluster = yield from wait_for(context, _doubt)
        if not any(self.primary in (cause.details or ()) for cause in lost_shards(cluster, context)):
            if any(owner.name == self.primary and not owner.connection for owner in slot_owners(cluster)):
                # A node shows its link as connected while it tries to connect, so this may be only a flicker.
                raise PlanAgain(f"a node may be hearing from {self.primary} again")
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
        """Return a reason to wait until one of the replicas `heirs` has taken over, and all live nodes know that."""
        if any(owner.name == self.primary for owner in lost_primaries(cluster)):
            return f"no replica has taken over from {self.primary}"
        for heir in (primary for primary in cluster.primaries if primary.name in heirs):
            for member in cluster.live:
                if not any(node.id == heir.id and node.ranges for node in member.nodes):
                    return f"{member.name} has not heard the news of {heir.name}"
        return None


@dataclass
class ReopenMoves(Action):
    """Reopen each of these slots that has keys on a node other than its owner, so that the next plan ends its move."""

    slots: Sequence[int]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Mark each slot as importing on any primary that holds keys of it and does not own it.

        A node that hides such keys has each slot opened for a moment, so that they show.
        """
        cluster = look(context)
        yield from RevealHiddenKeys(cluster, self.slots).run(context)
        owners, open_slots = cluster.owners, cluster.open_slots
        for peer in (each for each in cluster.primaries if not hides_keys(each)):
            foreign = [slot for slot in self.slots if owners[slot] not in ("", peer.id) and slot not in open_slots]
            for counts in count_keys(peer, foreign):
                for slot in filter(counts.__getitem__, counts):
                    set_slots(context.writable(peer.server), [slot], "IMPORTING", owners[slot])


def _doubt(cluster: Group) -> str | None:
    """Return a reason to wait until all live nodes hear each other, and see each lost primary as failing.

    Otherwise each side of a partition could end up with a primary for the same slots.
    """
    if missed := [primary.name for primary in lost_primaries(cluster) if not is_given_up(cluster, primary)]:
        return f"not every node has given up {missed[0]}"
    return missing_link(cluster.live)


def _replacement(primary: Member, cause: Cause, case: Case) -> Generator[Finding, None, Replace]:
    """Return the step that replaces a lost primary, and yield warnings of what that may lose.

    The step only waits if the cluster can elect a replica that has every write of the others. Otherwise it promotes the
    freshest one, or the one that --to names, and that needs --accept-loss. Raise Failure if no replica is fit to take
    over, or if a needed flag is not given.
    """
    cluster = case.group
    followers = [each for each in cluster.members.values() if each.own.primary_id == primary.id]
    if hidden := [each.name for each in followers if each.is_loading or not (each.info or cluster.is_dead(each))]:
        raise Failure(f"{hidden[0]} may have the newest data of {primary.name}, but is loading or hidden from us")
    if primary.name not in cause.details:
        raise Failure(f"no replica can stand in for {primary.name}. Bring it back, or list its new address")
    replicas = cluster.replicas_of(primary)
    is_up_to_the_cluster = has_votes(cluster, primary) and all(replica.name != case.to for replica in replicas)
    standing = [replica for replica in replicas if is_up_to_the_cluster and not bar_to_election(replica)]
    likeliest = max(standing, key=lambda replica: replica.offset, default=None)
    if likeliest and not with_other_writes(likeliest, replicas, case):
        yield from _stranded_keys(likeliest, primary, case)
        return Replace(primary.name, likeliest.name, is_elected=True)
    successor = freshest(replicas, case)
    may_lack_all = silence_of(successor) == float("inf") or has_lost_its_address(cluster, primary)
    # A replica that has come from another shard has that shard's history and keys until its sync.
    may_lack_all |= any(successor.replication_id in each.histories for each in cluster.live if each not in replicas)
    if may_lack_all and case.to != successor.name and not keys_in(successor, primary.own.slots):
        raise Failure(
            f"{successor.name} has no key in the slots of {primary.name}, which may have had some. Bring that back "
            f"with its files, or give up its keys with --accept-loss --to {successor.name}"
        )
    if not case.accept_loss:
        raise Failure(
            f"{successor.name} can take over from {primary.name}, but lacks any writes that were not passed on. If "
            f"{primary.name} is only cut off, it may be serving others. Make sure that it is down, and give "
            "--accept-loss"
        )
    yield from check_promotion(successor, replicas, case.to)
    message = (
        f"the writes that it had not passed on to {successor.name} are lost. If it still runs, cut off from the rest, "
        "stop it now. Before you start it again, copy its dump and AOF: it will become a replica of "
        f"{successor.name}, which erases its data"
    )
    yield Finding("writes-at-risk", "warning", primary.name, message)
    yield from erased_replicas(successor, replicas, case)
    yield from _stranded_keys(successor, primary, case)
    return Replace(primary.name, successor.name, is_elected=False)


def _rivals(cluster: Group, steps: Sequence[Replace]) -> list[str]:
    """Return the replicas that the cluster might elect in the place of our choice, or before the operator has chosen.

    A takeover can bring the majority back, and with it the elections in every other lost shard.
    """
    if all(step.is_elected for step in steps):
        return []
    left_to_the_cluster = {step.primary for step in steps if step.is_elected}
    successors = {step.successor for step in steps}
    return [
        replica.name
        for primary in lost_primaries(cluster)
        for replica in cluster.replicas_of(primary)
        if primary.name not in left_to_the_cluster and replica.name not in successors and not bar_to_election(replica)
    ]


def _stranded_keys(successor: Member, primary: Member, case: Case) -> Iterator[Finding]:
    """Yield a warning if a slot move between two lost primaries has left keys on `successor` that no client reaches.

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
    elif keys := keys_in(successor, slots):
        message = f"has {count(keys, 'key')} of a move that was cut off, which no client reaches until it is finished"
        yield Finding("keys-stranded", "warning", successor.name, message, remedy)
