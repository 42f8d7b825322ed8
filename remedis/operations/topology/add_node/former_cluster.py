"""Whether the cluster that a new node was in before still counts it as a member.

A plain CLUSTER RESET keeps the node's id. If the old cluster has not forgotten it, that cluster believes whatever the
node says from then on: it gives up the slots that the node claims, and erases their keys. A hard reset alone is not
enough either: Valkey sends MEET to a member that has lost its links, which draws the node back under its new id.
"""

import time
from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.events import Event, Pause
from remedis.keyspace.cluster import read_nodes
from remedis.keyspace.members import Member
from remedis.server.info import parse_info
from remedis.toolkit.groups.picture import Group

_CURE = "Have each node of that cluster forget it with CLUSTER FORGET, and then send it CLUSTER RESET HARD"
_POLL = 0.2  # seconds


def check_forgotten(group: Group, newcomers: Sequence[Member]) -> Iterator[Event]:
    """Raise Failure if a former cluster still contacts one of the newcomers. Warn of each that has kept its old id.

    Only nodes that have no slots and know no other node are checked. One that shows signs of a former cluster is
    watched for half the cluster-node-timeout, in which every node pings every other. Pauses are yielded meanwhile.
    """
    known = {node.id for member in group.live for node in member.nodes if node.id != member.id}
    lone = [each for each in newcomers if len(each.nodes) == 1 and not each.own.ranges and each.id not in known]
    messages = {each: _messages(each) for each in lone}
    with_old_id = [each for each in lone if _has_its_old_id(each)]
    watched = [each for each in lone if messages[each] or each in with_old_id]
    timeouts = [int(each.server.setting("cluster-node-timeout") or 15_000) / 1000 for each in watched]
    deadline = time.monotonic() + max(timeouts, default=0) / 2 + 1
    while watched and time.monotonic() < deadline:
        yield Pause(_POLL, "to see whether a former cluster still counts it as a member")
        for node in watched:
            # A node with a new id is pinged too, until each of the old nodes has seen that id.
            is_pinged = node in with_old_id and _messages(node) > messages[node]
            if is_pinged or len(read_nodes(node.server)) > 1:
                raise Failure(
                    f"{node.name} has been reset, and its former cluster still counts it as a member. That cluster "
                    f"would follow it into this one, and lose its keys. {_CURE}"
                )
    for node in with_old_id:
        message = f"has the id that it had in another cluster. If that one comes back, it may lose keys. {_CURE}"
        yield Finding("former-member", "warning", node.name, message)


def _has_its_old_id(node: Member) -> bool:
    """Return whether a node that knows no others seems to have kept its id from a former cluster.

    The sign is an epoch learnt from other nodes. A new node has none, nor has one after a hard reset.
    """
    state = parse_info(node.server.call("CLUSTER", "INFO"))
    epoch = int(state["cluster_current_epoch"])
    return epoch > int(state["cluster_my_epoch"]) or bool(epoch and _messages(node))


def _messages(node: Member) -> int:
    """Return how many messages a node has received on the cluster bus."""
    return int(parse_info(node.server.call("CLUSTER", "INFO"))["cluster_stats_messages_received"])
