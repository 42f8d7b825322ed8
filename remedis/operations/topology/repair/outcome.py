"""Whether a group serves."""

from remedis.core.text import first_few
from remedis.keyspace.members import Member
from remedis.toolkit.groups.causes.roles import hidden_server
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.successor import write_refusal
from remedis.toolkit.keys.headroom import Memory


def ailment(group: Group) -> str | None:
    """Return why the group does not serve, or where its members differ. A replica may be down."""
    if loading := [member.name for member in group.members.values() if member.is_loading]:
        return f"{loading[0]} is loading its data"
    if not group.live:
        return first_few([f"{member.name}: {member.problem}" for member in group.members.values()])
    if problem := _cluster_ailment(group) if group.is_cluster else _primary_ailment(group):
        return problem
    for member in group.live:
        if not member.is_healthy:
            return f"{member.name} has no link to its primary, {':'.join(map(str, member.followed_address))}"
        if member.is_handing_over:
            return f"{member.name} is in the middle of a FAILOVER"
        if member.is_primary and (refusal := _write_refusal(member)):
            return f"{member.name} refuses writes: {refusal}"
    return group.disagreement()


def _write_refusal(primary: Member) -> str | None:
    if 0 < (memory := Memory.of(primary.server)).limit < memory.used and not memory.evicts:
        return "it is over its maxmemory"
    if primary.server.config("port"):
        return write_refusal(primary, int(primary.info["connected_slaves"]))
    # CONFIG is hidden. INFO has this figure only where min-replicas-to-write is set.
    return "it has no replica, and min-replicas-to-write" if primary.info.get("min_slaves_good_slaves") == "0" else None


def _primary_ailment(group: Group) -> str | None:
    if hidden := hidden_server(group):
        return f"{hidden}. It may be serving others, so check the way from here to it"
    if len(group.primaries) > 1:
        return f"{first_few([primary.name for primary in group.primaries])} are all primaries"
    if not group.primaries:
        return "it has no primary"
    if refusing := next((sentinel for sentinel in group.sentinels if sentinel.refusal), None):
        return f"{refusing.name} does not watch {refusing.service}, or refuses us: {refusing.refusal}"
    if group.sentinels and len(group.live_sentinels) < group.sentinels_needed:
        down = first_few([sentinel.name for sentinel in group.sentinels if not sentinel.connection])
        return f"too few Sentinels answer for a failover, which needs {group.sentinels_needed} ({down or 'none'} down)"
    return None


def _cluster_ailment(group: Group) -> str | None:
    if len(group.members) == 1 and not any(group.owners):
        return None  # a spare, which `add-node` joins
    if unserved := group.owners.count(""):
        return f"{unserved:,} slots have no owner that answers"
    down = (member.name for member in group.live if b"cluster_state:ok" not in member.server.call("CLUSTER", "INFO"))
    return next((f"{name} says that the cluster is down" for name in down), None)
