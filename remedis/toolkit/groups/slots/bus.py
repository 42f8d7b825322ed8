"""The links between a cluster's nodes: which are missing, and how a node is given one."""

from collections.abc import Iterator

from remedis.framework.context import ApplyContext
from remedis.framework.events import Event
from remedis.keyspace.members import Member
from remedis.toolkit.groups.addresses import announced_address
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import wait_for


def out_of_touch(cluster: Group, member: Member) -> list[Member]:
    """Return the nodes that answer us, and that this one does not know or has no link to."""
    heard = {node.id for node in member.nodes if node.linked and not node.failing}
    return [other for other in cluster.live if other is not member and other.id not in heard]


def introduce(context: ApplyContext, cluster: Group) -> Iterator[Event]:
    """Have each node greet those that it is out of touch with, and wait until all agree.

    A node that knows the other's id already takes only the new address from that.
    """
    addresses = {each: (*announced_address(each.host, each.server), each.own.bus_port) for each in cluster.live}
    for member in cluster.live:
        if others := out_of_touch(cluster, member):
            context.writable(member.server).pipeline([("CLUSTER", "MEET", *addresses[other]) for other in others])

    def missing_link(now: Group) -> str | None:
        for member in now.live:
            for other in out_of_touch(now, member):
                host, _, port = next((at for each, at in addresses.items() if each.id == other.id), ("", 0, 0))
                return f"{member.name} does not reach the cluster bus of {other.name}" + f", {host}:{port}" * bool(port)
        return None

    yield from wait_for(context, missing_link)


def says_down(cluster: Group) -> str | None:
    """Return which node refuses all keys, if one does."""
    down = (member for member in cluster.live if b"cluster_state:ok" not in member.server.call("CLUSTER", "INFO"))
    return next((f"{member.name} says that the cluster is down" for member in down), None)
