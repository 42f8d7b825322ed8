"""Causes in a group that is entangled with another service, by a replica's link or by a Sentinel.

The two then look like one group, and a cure of its roles would erase one of them.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

from remedis.core.text import first_few
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.toolkit.groups.causes.cause import Cause
from remedis.toolkit.groups.causes.sentinels import is_refused
from remedis.toolkit.groups.causes.servers import has_writes_of_its_own
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.roster import Partition

# The cures of these would put the other service's data in the place of this group's.
_SYMPTOMS = ("no-primary", "split-brain", "orphan-replica", "sync-failing", "replica-lag")


def foreign_primary(group: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield an `orphan-replica` cause where servers listed together have no primary, and one follows another service.

    Listed together means by redis_replica_of, where no Sentinel answers, or else by their inventory groups.
    A cluster yields nothing.
    """
    if group.is_cluster:
        return
    stated: list[Cause] = []
    for head, fellows in () if group.live_sentinels else _stated_groups(group).items():
        if len(fellows) > 1 and not any(each.is_primary for each in fellows):
            stated += list(_foreign_links(group, group.members[head], fellows))[:1]
    yield from stated or list(_links_out_of_their_listing(group))[:1]


def foreign_watch(group: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield a `stale-sentinels` cause if the group's Sentinels watch two sets of servers that may be two services.

    Nothing else ties those sets together, so no task cures it. The evidence says what to do by hand.
    """
    sources = [each for each in group.live if each.is_primary or not each.is_healthy]  # the others only mirror these
    parts = Partition()
    for tie in _ties(group, sources):
        parts.join(*tie)
    watched = {parts.find(name) for sentinel in group.live_sentinels for name in group.known_to(sentinel)}
    heads = {parts.find(each.name): each.name for each in sorted(sources, key=lambda each: each.is_primary)}
    watchers = {
        head: [each.name for each in group.live_sentinels if parts.find(group.believed_primary(each)) == part]
        for part, head in heads.items()
        if part in watched
    }
    if len(watchers) < 2:
        return
    ours, other = sorted(watchers, key=lambda head: len(watchers[head]), reverse=True)[:2]
    if watchers[other]:
        seen = f"{ours} is watched by {first_few(watchers[ours])}, and {other} by {first_few(watchers[other])}"
        cure = "give each mistaken Sentinel its own primary, with SENTINEL REMOVE and SENTINEL MONITOR"
    else:
        seen = f"the Sentinels of {ours} remember {other}, which refuses their login"
        cure = "send SENTINEL RESET to one Sentinel at a time"
    evidence = (
        f"{seen}. Nothing else ties the two, so {other} may be another service. If so, {cure}. If not, list both, set "
        f"redis_replica_of={ours} for {other}, and run `remedis repair`"
    )
    explains = (*_SYMPTOMS, "sentinel-blind", "stale-sentinels")
    yield Cause("stale-sentinels", [*watchers[other], other][0], evidence, explains, task=None)


def _ties(group: Group, sources: Sequence[Member]) -> Iterator[tuple[str, str]]:
    """Yield pairs of names of servers that belong to one service.

    The evidence is redis_replica_of, or a Sentinel that watches both. `sources` are the servers that mirror no other.
    Two of those also belong together if they share a history, or are both listed and one has no replicas, as after a
    restart. That does not hold for servers in different inventory groups.
    """
    for head, fellows in _stated_groups(group).items():
        yield from ((head, each.name) for each in fellows)
    for one, other in combinations(sources, 2):
        # A primary that has restarted may have lost its history. It has then lost its replicas too.
        may_have_returned = one.host.listed and other.host.listed and not (one.has_replicas and other.has_replicas)
        if ({*one.histories} & {*other.histories} or may_have_returned) and not _are_listed_apart(one, other):
            yield one.name, other.name
    for sentinel in group.live_sentinels:
        primary = group.believed_primary(sentinel)
        for name, entry in group.known_to(sentinel).items():
            # Sentinel never forgets a replica, not even one that has been given to another service.
            has_left = is_refused(entry) and not is_refused(sentinel.primary) and {name, primary} <= {*group.members}
            if not (has_left and _are_listed_apart(group.members[name], group.members[primary])):
                yield primary, name


def _are_listed_apart(one: Member, other: Member) -> bool:
    """Return whether both are in the inventory, and in different groups of it."""
    return one.host.listed and other.host.listed and one.host.groups != other.host.groups


def _stated_groups(group: Group) -> dict[str, list[Member]]:
    """Return the members, grouped by the name of the server at the top of their redis_replica_of chain."""
    stated: dict[str, list[Member]] = {}
    for member in group.members.values():
        chain = [member.name]
        while (above := group.members[chain[-1]].host.text("redis_replica_of")) in group.members.keys() - {*chain}:
            chain.append(str(above))
        stated.setdefault(chain[-1], []).append(member)
    return stated


def _foreign_links(group: Group, head: Member, fellows: Sequence[Member]) -> Iterator[Cause]:
    """Yield a cause for each of `fellows` that seems to follow another service's server by mistake.

    `head` is the primary that the inventory's redis_replica_of gives to `fellows`. A link counts if `head` does not
    answer, or if it is that of `head` itself, which is unsynced and has its own writes.
    """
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
            yield _foreign_link(replica, followed, state, cure)


def _links_out_of_their_listing(group: Group) -> Iterator[Cause]:
    """Yield a cause for each replica that seems to follow another service, while a server listed with it is down.

    The followed server is in other inventory groups. The replica's own groups have no primary, and hold data that
    never came from that server. One that the Sentinels name, or that redis_replica_of ties to it, does not count.
    """
    stated = {each.name: head for head, fellows in _stated_groups(group).items() for each in fellows}
    for gone in (each for each in group.absent if each.host.listed):
        fellows = [each for each in group.live if each.host.listed and each.host.groups == gone.host.groups]
        if any(each.is_primary for each in fellows):
            continue
        for replica in fellows:
            followed = group.members.get(group.primary_of(replica) or "")
            if not (followed and followed.connection and _are_listed_apart(replica, followed)):
                continue
            is_tied = followed.name == group.named_primary or stated[followed.name] == stated[replica.name]
            if not is_tied and any(each.keys and not {*each.histories} & {*followed.histories} for each in fellows):
                state = f"is listed with {gone.name}, which does not answer"
                yield _foreign_link(replica, followed, state, f"point {replica.name} at {gone.name} with REPLICAOF")


def _foreign_link(replica: Member, followed: Member, state: str, cure: str) -> Cause:
    """Return an `orphan-replica` cause that says that `replica` follows `followed`, which may be another service.

    `state` is a phrase on the replica, such as 'is meant to be a primary'. `cure` tells the operator what to do.
    """
    evidence = (
        f"{replica.name} {state}. It follows {followed.name}, which may be another service. If so, {cure}, and "
        f"run `remedis repair`. If not, set redis_replica_of={followed.name} for {replica.name}"
    )
    return Cause("orphan-replica", replica.name, evidence, (*_SYMPTOMS, "stale-sentinels"), task=None)


def _is_stranger(server: Member, fellows: Sequence[Member]) -> bool:
    """Return whether a server seems to be of another service than `fellows`.

    A listed one does if its inventory groups differ from theirs. An unlisted one does if it was never promoted.
    """
    if server.host.listed:
        return all(server.host.groups != each.host.groups for each in fellows)
    return not server.histories[1:]  # it has never been promoted
