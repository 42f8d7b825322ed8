"""Whether the cluster that a new node was in before still counts it as a member.

A plain CLUSTER RESET keeps the node's id. If the old cluster has not forgotten it, that cluster believes whatever the
node says from then on: it gives up the slots that the node claims, and erases their keys.
"""

import time
from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.events import Event, Pause
from remedis.keyspace.members import Member
from remedis.server.info import parse_info
from remedis.toolkit.groups.picture import Group

_CURE = "Send it CLUSTER RESET HARD, which gives it a new id"
_POLL = 0.2  # seconds


def check_forgotten(group: Group, newcomers: Sequence[Member]) -> Iterator[Event]:
    """Raise Failure if another cluster still pings one of these lone nodes. Warn of each that has been in one.

    That takes a wait of half the cluster-node-timeout, in which every node pings every other.
    """
    known = {node.id for member in group.live for node in member.nodes if node.id != member.id}
    lone = [each for each in newcomers if len(each.nodes) == 1 and not each.own.ranges and each.id not in known]
    messages = {each: _messages(each) for each in lone if _has_been_in_a_cluster(each)}
    timeouts = [int(each.server.setting("cluster-node-timeout") or 15_000) / 1000 for each in messages]
    deadline = time.monotonic() + max(timeouts, default=0) / 2 + 1
    while messages and time.monotonic() < deadline:
        yield Pause(_POLL, "to see whether a former cluster still counts it as a member")
        if pinged := next((each for each, before in messages.items() if _messages(each) > before), None):
            raise Failure(
                f"{pinged.name} has been reset, and its former cluster still counts it as a member. That cluster "
                f"would follow it into this one, and lose its keys. {_CURE}"
            )
    for node in messages:
        message = f"has the id that it had in another cluster. If that one comes back, it may lose keys. {_CURE}"
        yield Finding("former-member", "warning", node.name, message)


def _has_been_in_a_cluster(node: Member) -> bool:
    """Return whether a lone node has an epoch from other nodes. A new one has none, nor has one after a hard reset."""
    state = parse_info(node.server.call("CLUSTER", "INFO"))
    epoch = int(state["cluster_current_epoch"])
    return epoch > int(state["cluster_my_epoch"]) or bool(epoch and _messages(node))


def _messages(node: Member) -> int:
    """Return how many messages a node has received on the cluster bus."""
    return int(parse_info(node.server.call("CLUSTER", "INFO"))["cluster_stats_messages_received"])
