"""The cause in a group that has lost its primary to a server of another service.

The servers' links make the two look like one sound group. Only the inventory's redis_replica_of tells them apart.
"""

from collections.abc import Iterator, Sequence

from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.toolkit.groups.causes.cause import Cause
from remedis.toolkit.groups.causes.servers import has_writes_of_its_own
from remedis.toolkit.groups.picture import Group

# The cures of these would put the other service's data in the place of this group's.
_SYMPTOMS = ("no-primary", "split-brain", "orphan-replica", "sync-failing", "replica-lag")


def foreign_primary(group: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield a cause for each stated group that has no primary, and follows a server to which nothing ties it."""
    if group.is_cluster or group.live_sentinels:
        return
    for head, fellows in _stated_groups(group).items():
        if len(fellows) > 1 and not any(each.is_primary for each in fellows):
            yield from list(_foreign_links(group, group.members[head], fellows))[:1]


def _stated_groups(group: Group) -> dict[str, list[Member]]:
    """Return the members by the primary that redis_replica_of leads to."""
    stated: dict[str, list[Member]] = {}
    for member in group.members.values():
        chain = [member.name]
        while (above := group.members[chain[-1]].host.text("redis_replica_of")) in group.members.keys() - {*chain}:
            chain.append(str(above))
        stated.setdefault(chain[-1], []).append(member)
    return stated


def _foreign_links(group: Group, head: Member, fellows: Sequence[Member]) -> Iterator[Cause]:
    for followed in (each for each in group.live if _is_stranger(each, fellows)):
        for replica in (each for each in fellows if each.connection and group.primary_of(each) == followed.name):
            is_unsynced = not (replica.is_healthy or replica.is_catching_up)
            if head in group.absent:
                state = f"is meant to follow {head.name}, which does not answer"
                cure = f"start {head.name} with its data"
                if is_unsynced:
                    cure = f"point {replica.name} at {head.name} with REPLICAOF"
            elif replica is head and is_unsynced and has_writes_of_its_own(head, followed):
                state, cure = "is meant to be a primary", f"send {head.name} REPLICAOF NO ONE"
            else:
                continue  # a whole group may mirror another on purpose
            evidence = (
                f"{replica.name} {state}. It follows {followed.name}, which may be another service. If so, {cure}, and "
                f"run `remedis repair`. If not, set redis_replica_of={followed.name} for {replica.name}"
            )
            yield Cause("orphan-replica", replica.name, evidence, _SYMPTOMS, task=None)


def _is_stranger(server: Member, fellows: Sequence[Member]) -> bool:
    """Return whether nothing suggests that this server has taken over in that group."""
    if server.host.listed:
        return all(server.host.groups != each.host.groups for each in fellows)
    return not server.histories[1:]  # it has never been promoted
