"""The links between a cluster's nodes: which are missing, and how a node is given one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from remedis.framework.context import ApplyContext
from remedis.framework.events import Event
from remedis.keyspace.members import Member
from remedis.toolkit.groups.addresses import announced_address
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import GaveUp, wait_for

_USUAL_MEETING = 3.0  # seconds


def out_of_touch(member: Member, others: Sequence[Member]) -> list[Member]:
    """Return those of `others` that the node `member` does not know, has no link to, or sees as failing."""
    heard = {node.id for node in member.nodes if node.linked and not node.failing}
    return [other for other in others if other is not member and other.id not in heard]


def bus_address(member: Member) -> tuple[str, int, int]:
    """Return the IP address, port and cluster bus port at which other nodes reach this one, as CLUSTER MEET needs."""
    return *announced_address(member.host, member.server), member.own.bus_port


def missing_link(members: Sequence[Member]) -> str | None:
    """Return a message about the first of these nodes that does not know another or has no link to it, or None."""
    for member in members:
        if others := out_of_touch(member, members):
            if all(node.id != others[0].id for node in member.nodes):
                address = " ".join(map(str, bus_address(others[0])))
                return (
                    f"{member.name} does not know {others[0].name}. Send it CLUSTER MEET {address}, but no sooner than "
                    "a minute after a CLUSTER FORGET"
                )
            return f"{member.name} has no link to {others[0].name}, whose cluster bus has port {others[0].own.bus_port}"
    return None


def introduce(context: ApplyContext, members: Sequence[Member]) -> Iterator[Event]:
    """Send CLUSTER MEET from each of these nodes to those that it has no link to, and wait until all are linked.

    A node that knows the other's id already takes only the new address from that.
    """
    addresses = {member: bus_address(member) for member in members}
    for member in members:
        if others := out_of_touch(member, members):
            context.writable(member.server).pipeline([("CLUSTER", "MEET", *addresses[other]) for other in others])

    def unlinked(now: Group) -> str | None:
        """Return a message if two of these nodes have no link in the survey `now`, or else None."""
        return missing_link([now.member(member.name) for member in members])

    with suppress(GaveUp):  # the advice in that message is for when the greetings have failed
        yield from wait_for(context, lambda now: unlinked(now) and "the nodes are meeting", _USUAL_MEETING)
        return
    yield from wait_for(context, unlinked)


def says_down(cluster: Group) -> str | None:
    """Return a message that names the first live node whose cluster_state is not ok, or None."""
    down = (member for member in cluster.live if b"cluster_state:ok" not in member.server.call("CLUSTER", "INFO"))
    return next((f"{member.name} says that the cluster is down" for member in down), None)
