"""Listed nodes that a cluster has forgotten, and that still hold the keys of its slots."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member, identify
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.nodes import spans


def require_no_owner_outside(context: PlanContext, cluster: Group, slots: Collection[int]) -> None:
    """Raise Failure if a listed node that the cluster has forgotten has keys, and claims an unowned one of `slots`.

    The new owner would serve the slot empty. And the old one would drop its keys once the two meet again.
    """
    owners = cluster.owners
    if not (unowned := {slot for slot in slots if not owners[slot]}):
        return
    for node in _outsiders_with_keys(context, cluster):
        is_of_a_whole_cluster = len({slot for each in node.nodes for slot in each.slots}) == SLOTS
        knows_members = any(each.id in cluster.by_id for each in node.nodes)
        if (claimed := sorted(unowned.intersection(node.own.slots))) and (knows_members or not is_of_a_whole_cluster):
            raise Failure(
                f"{node.name} has keys and claims slots {spans(claimed)}, but the cluster has forgotten it. Have them "
                "meet again with CLUSTER MEET. If it is of another cluster, list it in an inventory group of its own"
            )


def _outsiders_with_keys(context: PlanContext, cluster: Group) -> Iterator[Member]:
    """Yield the cluster nodes with keys that are no members, and are in the same inventory groups as one."""
    groups = {frozenset(member.host.groups) for member in cluster.live if member.host.listed}
    for host in context.fleet.usable:
        if frozenset(host.groups) in groups and host.name not in cluster.members and not host.sentinel_service:
            with suppress(Failure), context.session.connect_briefly(host.endpoint) as server:
                if (node := identify(host, server)).nodes and node.id not in cluster.by_id and server.key_count():
                    yield node
