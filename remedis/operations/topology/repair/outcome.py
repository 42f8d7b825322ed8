"""Whether a group serves."""

from collections.abc import Collection, Iterator

from remedis.core.text import first_few
from remedis.keyspace.members import Member
from remedis.toolkit.groups.causes.roles import hidden_server
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Roles, replicas_of
from remedis.toolkit.groups.redirects import unusable_address
from remedis.toolkit.groups.roster import sentinel_problem
from remedis.toolkit.groups.slots.bus import says_down
from remedis.toolkit.groups.successor import refusal_of_writes


def ailment(group: Group, but: Collection[str] = ()) -> str | None:
    """Return why the group does not serve, or what its members disagree on, or None if it is healthy.

    A replica that is down does not count. Nor do the problems in `but`, which come from `lasting_ailments`.
    """
    if loading := [member.name for member in group.members.values() if member.is_loading]:
        return f"{loading[0]} is loading its data"
    if not group.live:
        return first_few([f"{member.name}: {member.problem}" for member in group.members.values()])
    if problem := _cluster_ailment(group) if group.is_cluster else _primary_ailment(group):
        return problem
    if problem := next((each for each in _sentinel_ailments(group) if each not in but), None):
        return problem
    for member in group.live:
        if not member.is_healthy:
            return f"{member.name} has no link to its primary, {':'.join(map(str, member.followed_address))}"
        if member.is_handing_over:
            return f"{member.name} is in the middle of a FAILOVER"
        refusal = member.is_primary and _refusal(member, int(member.info["connected_slaves"]))
        if refusal and refusal not in but:
            return refusal
    return group.disagreement()


def lasting_ailments(group: Group, roles: Roles) -> list[str]:
    """Return the problems that will remain with these roles: primaries that refuse writes, and missing Sentinels."""
    refusals = (
        _refusal(member, sum(bool(replica.holding) for replica in replicas_of(roles, member.name)))
        for member in group.live
        if not roles[member.name].primary
    )
    return [problem for problem in (*refusals, *_sentinel_ailments(group)) if problem]


def _refusal(primary: Member, replicas: int) -> str | None:
    """Return a sentence on why a primary would refuse writes if it had this number of `replicas`, or None."""
    refusal = refusal_of_writes(primary, replicas)
    return refusal and f"{primary.name} refuses writes: {refusal}"


def is_spare(group: Group) -> bool:
    """Return whether the group is just one cluster node without slots, which waits for `add-node`."""
    return group.is_cluster and len(group.members) == 1 and not any(group.owners)


def unproven_login(group: Group) -> str | None:
    """Return a reason to wait while a Sentinel's last PING to the primary has had no valid reply.

    A Sentinel whose login is refused looks healthy at first.
    """
    waiting = (sentinel for sentinel in group.live_sentinels if int(sentinel.primary["last-ping-sent"]))
    return next((f"{sentinel.name} has had no reply from the primary yet" for sentinel in waiting), None)


def _primary_ailment(group: Group) -> str | None:
    """Return why a group that is no cluster is broken, or None.

    It has no primary or several, or a server that does not answer us may serve others.
    """
    if hidden := hidden_server(group):
        return f"{hidden}. It may be serving others, so check the way from here to it"
    if len(group.primaries) > 1:
        return f"{first_few([primary.name for primary in group.primaries])} are all primaries"
    return None if group.primaries else "it has no primary"


def _sentinel_ailments(group: Group) -> Iterator[str]:
    """Yield a complaint for each Sentinel that refuses us or lacks the service, and one if too few can fail over."""
    for sentinel in (each for each in group.sentinels if each.refusal):
        yield f"{sentinel.name}: {sentinel_problem(sentinel.host, sentinel.refusal)}"
    if group.sentinels and len(group.live_sentinels) < group.sentinels_needed:
        down = first_few([sentinel.name for sentinel in group.sentinels if not sentinel.connection])
        detail = f" ({down} missing)" if down else f", and there are {len(group.sentinels)}. Lower their quorum"
        yield f"too few Sentinels answer for a failover, which needs {group.sentinels_needed}{detail}"


def _cluster_ailment(group: Group) -> str | None:
    """Return why a cluster does not serve, or None if it does.

    Slots may lack a live owner. Or a node has forgotten others, says that the cluster is down, or has a bad address.
    """
    if is_spare(group):
        return None
    if unserved := group.owners.count(""):
        return (
            f"{unserved:,} slots have no owner that answers. Start their owner with its data and its nodes.conf. If "
            "that file is lost, see 'A cluster' in the manual's page on repair"
        )
    if alone := [member.name for member in group.live if len(member.nodes) == 1 < len(group.live)]:
        return f"{alone[0]} knows no other node, as after CLUSTER RESET. CLUSTER MEET, sent there, brings it back"
    for member in group.live:
        known = {node.id for node in member.nodes}
        if forgotten := next((each for each in group.live if each.id not in known and _is_in_use(each)), None):
            return f"{member.name} has forgotten {forgotten.name}. CLUSTER MEET, sent to {member.name}, brings it back"
    return says_down(group) or unusable_address(group)


def _is_in_use(node: Member) -> bool:
    """Return whether a cluster node has slots, or is a replica."""
    return bool(node.own.ranges) or not node.is_primary
