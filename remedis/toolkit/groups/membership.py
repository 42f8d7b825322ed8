"""The steps that give a server a primary, or give it all its data anew."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from remedis.core.errors import Failure
from remedis.core.results import Change
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event
from remedis.framework.steps import Action
from remedis.keyspace.members import Address, Member
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.groups.addresses import address_for
from remedis.toolkit.groups.persistence import save_roles
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.bus import bus_address
from remedis.toolkit.groups.successor import AWAITS_FULL_SYNC
from remedis.toolkit.groups.survey import wait_for


@dataclass
class Follow(Action):
    """Give a replica another primary. After a failover, Sentinel or the cluster has done so already."""

    replica: str
    before: str
    primary: str
    is_part_of_a_failover: bool

    def effects(self) -> Sequence[Effect]:
        """Return the change of the replica from its old primary to its new one."""
        return [Change(self.replica, f"replica of {self.before}", f"replica of {self.primary}")]

    def plan_items(self) -> Sequence[bytes]:
        """Return the plan's line 'REPLICA follows PRIMARY', or nothing if this step is part of a failover."""
        return () if self.is_part_of_a_failover else [f"{self.replica} follows {self.primary}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Repoint the replica unless it follows that primary already, save its role, and wait until it is in sync."""
        group = yield from wait_for(context, self._not_ready)
        replica = group.member(self.replica)
        is_ours_to_do = group.primary_of(replica) != self.primary
        if is_ours_to_do:
            follow(context, group, replica, group.member(self.primary))
        yield from self.effects()
        if is_ours_to_do or replica.host.file_access or not group.sentinels:
            yield from save_roles(context, [replica], under_sentinel=bool(group.sentinels))
        yield from wait_for(context, lambda now: not_following(now, self.replica, self.primary))

    def _not_ready(self, group: Group) -> str | None:
        """Return a reason to wait until the primary is live, and the replica answers and has loaded its data."""
        replica, primary = group.member(self.replica), group.member(self.primary)
        if not (primary.is_healthy and primary.is_primary):
            return f"{self.primary} is no live primary"
        return f"{self.replica} is loading or does not answer" if replica.is_loading or not replica.connection else None


@dataclass
class FullSync(Action):
    """Have a replica take all its data anew. A partial sync would keep the gaps where it has skipped commands."""

    replica: str

    def effects(self) -> Sequence[Effect]:
        """Return the change of the replica from 'may have skipped commands' to 'fully synchronised'."""
        return [Change(self.replica, "may have skipped commands", "fully synchronised")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Force a full sync, unless the replica has had one since its gaps were noted, and wait for its end.

        Then remove the record of those gaps. A cluster's replica gets CLUSTER RESET SOFT, and joins again. Outside a
        cluster, raise Failure if it has become a primary meanwhile.
        """
        group = yield from wait_for(
            context, lambda now: None if now.member(self.replica).is_healthy else f"{self.replica} is not in sync"
        )
        replica = group.member(self.replica)
        noted = context.records.get(replica.server, AWAITS_FULL_SYNC) or {}
        if replica.is_primary and not group.is_cluster:
            raise Failure(f"{self.replica} has become a primary before its full sync, and may lack some writes")
        primary = group.member(group.primary_of(replica) or noted["primary"])
        if replica.is_primary or not _has_had_a_full_sync(primary, noted):
            if group.is_cluster:
                # It keeps its node id, and as a primary without slots it takes no write.
                group = yield from meet(context, group, replica, first=[("CLUSTER", "RESET", "SOFT")])
                follow(context, group, group.member(self.replica), primary)
            else:
                follow_by_full_sync(context, replica, replica.followed_address)
        group = yield from wait_for(context, lambda now: not_following(now, self.replica, primary.name))
        context.records.remove(group.member(self.replica).server, AWAITS_FULL_SYNC)
        yield from self.effects()


def note_gaps(context: ApplyContext, replica: Member, primary: Member) -> None:
    """Store a record that this replica may lack writes, and so needs a full sync from `primary`.

    Call it before a restart, which clears the replica's count of rejected commands. The record has the primary's
    counts of syncs, which later show whether the full sync has happened.
    """
    context.records.put(replica.server, AWAITS_FULL_SYNC, {"primary": primary.name, "syncs": _syncs(primary)})


def follow(context: ApplyContext, group: Group, replica: Member, primary: Member) -> None:
    """Send the replica CLUSTER REPLICATE or REPLICAOF for this primary, without waiting for the sync."""
    server = context.writable(replica.server)
    if group.is_cluster:
        server.call("CLUSTER", "REPLICATE", primary.id)
    else:
        server.call("REPLICAOF", *address_for(replica, primary, group))


def follow_by_full_sync(context: ApplyContext, replica: Member, address: Address) -> None:
    """Point a replica at a primary's address, with a new replication id so that its sync is a full one.

    Raise Failure if the server refuses.
    """
    server = context.writable(replica.server)
    # In one transaction, so that it is never a primary that a client could write to.
    server.pipeline([("MULTI",), ("EXEC",)])  # without the right to these, the two commands would run apart
    commands: list[Command] = [("REPLICAOF", "NO", "ONE"), ("REPLICAOF", *address)]
    replies = server.pipeline([("MULTI",), *commands, ("EXEC",)])[-1]
    if refusal := next((reply for reply in replies if isinstance(reply, ErrorReply)), None):
        raise Failure(f"{replica.name} cannot be given a full sync: {refusal}")


def meet(
    context: ApplyContext, group: Group, newcomer: Member, first: Sequence[Command] = ()
) -> Generator[Event, None, Group]:
    """Send CLUSTER MEET from the newcomer to every live member, wait until all agree, and return the group then.

    Meeting each one is quicker than gossip. The commands in `first` go to the newcomer before, in the same request.
    """
    members = [member for member in group.live if member.name != newcomer.name]
    commands = list(first)  # in the same request, so that a kill does not leave the node alone
    for member in members:
        seen = (node for other in members for node in other.nodes if node.id == member.id and node.host)
        node = next(seen, None)
        address = (node.host, node.port, node.bus_port) if node else bus_address(member)
        commands.append(("CLUSTER", "MEET", *address))
    context.writable(newcomer.server).pipeline(commands)

    def is_unknown(now: Group) -> str | None:
        """Return a reason to wait until the newcomer is a live member and all nodes agree, and then None."""
        has_arrived = newcomer.name in now.members and now.members[newcomer.name].connection
        return now.disagreement() if has_arrived else f"{newcomer.name} has not reached the cluster"

    return (yield from wait_for(context, is_unknown))


def forget(context: ApplyContext, group: Group, leaving: Member) -> Iterator[Event]:
    """Remove `leaving` from the cluster by CLUSTER FORGET on all other live nodes, and wait until none knows it.

    If it answers, it gets CLUSTER RESET HARD after they have forgotten it. In the other order, a killed run would
    leave the node's old entry in the cluster.
    """
    for member in group.live:
        if member is not leaving:
            context.writable(member.server).pipeline([("CLUSTER", "FORGET", leaving.id)], allow=("ERR",))
    if leaving.connection:
        context.writable(leaving.server).call("CLUSTER", "RESET", "HARD")

    def still_known(now: Group) -> str | None:
        """Return a message that names a live node which still lists the leaving one, or None."""
        knowing = [member.name for member in now.live if any(node.id == leaving.id for node in member.nodes)]
        return f"{knowing[0]} still knows {leaving.name}" if knowing else None

    yield from wait_for(context, still_known)


def not_following(group: Group, replica: str, primary: str) -> str | None:
    """Return why `replica` is not yet in sync with `primary`, or who still has a wrong view of the roles. Else None."""
    member = group.members.get(replica)
    if not (member and member.is_healthy and group.primary_of(member) == primary):
        return f"{replica} has not synchronised with {primary}"
    return group.disagreement()


def _syncs(primary: Member) -> list[object]:
    """Return a primary's run id, and its counts of partial and of full syncs."""
    return [primary.run_id, int(primary.info["sync_partial_ok"]), int(primary.info["sync_full"])]


def _has_had_a_full_sync(primary: Member, noted: Mapping[str, Any]) -> bool:
    """Return whether the primary has given a full sync, and no partial one, since `note_gaps` made this record.

    The replica's sync must then have been a full one. After a restart of the primary, return False.
    """
    now = _syncs(primary)
    return bool(noted) and noted["syncs"][:2] == now[:2] and noted["syncs"][2] != now[2]
