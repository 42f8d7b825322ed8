"""Checks of a whole cluster, which one of its nodes makes for all."""

from collections.abc import Callable, Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.units import format_size
from remedis.framework.events import Event
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable, watch
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.redirects import unusable_address
from remedis.toolkit.groups.slots.nodes import read_weight
from remedis.toolkit.groups.slots.stranded import stranded_keys

_SKEWED = 1.15
_ENOUGH = {"keys": 1000, "bytes": 16 * 2**20, "ops": 200}  # below these, a skew is chance and does no harm
_OURS = {
    *("acl", "auth", "client", "cluster", "command", "config", "dbsize", "info", "latency", "memory", "ping", "pttl"),
    *("pubsub", "replconf", "scan", "slowlog", "time", "type"),
}


def nodes(check: CheckContext) -> Iterator[Event]:
    """Yield findings if this node has joined no cluster, slots have no live owner, or other nodes do not answer.

    The slots are judged by this node's view alone, since the others may be gone.
    Only the node that examines the cluster reports silent nodes and unusable addresses.
    Raise NotApplicable outside a cluster.
    """
    if not (view := check.member.nodes):
        raise NotApplicable
    if len(view) == 1 and not view[0].ranges:
        yield Finding("not-joined", "info", "cluster", "this node is in no cluster yet; add-node joins it to one")
    elif (served := sum(len(node.slots) for node in view if "fail" not in node.flags)) < SLOTS:
        message = f"this node knows of a live owner for only {served:,} of the {SLOTS:,} slots"
        yield Finding("cluster-down", "critical", "slots", message)
    elif check.examines_cluster and (problem := unusable_address(check.group)):
        yield Finding("cluster-down", "critical", "slots", problem)
    for peer in check.group.members.values() if check.examines_cluster else []:
        if not (peer.connection or peer.is_loading):
            yield _silent_node_finding(check, peer)


def _silent_node_finding(check: CheckContext, peer: Member) -> Finding:
    """Return the finding for a cluster node that does not answer, with what to do about it.

    It is a "ghost-node" warning for a dead primary or addressless node without slots, and else a critical "node-down".
    """
    if not check.group.is_dead(peer):
        return Finding("node-down", "critical", peer.name, "does not answer us, though the cluster still hears from it")
    if peer.node and peer.node.ranges:
        cure = "Start it with its nodes.conf and its data" + ", at a free address" * (not peer.own.has_address)
        return Finding("node-down", "critical", peer.name, f"is down, and owns slots. {cure}")
    if peer.is_primary or "noaddr" in (peer.node.flags if peer.node else ()):
        message = (
            "is down and owns no slots, but the cluster still counts it"
            + ", and that blocks a rebalance" * peer.own.has_address
            + ". Start it, or remove it if it is gone for good" * peer.host.listed
        )
        return check.finding("ghost-node", "warning", peer.name, message, "remove-node", dead=True)
    message = "is a replica, and is down. Start it, or remove it if it is gone for good"
    return check.finding("node-down", "critical", peer.name, message, "remove-node", dead=True, check=True)


def keys_out_of_place(check: CheckContext) -> Iterator[Event]:
    """Yield a warning for each primary that has keys in slots of other nodes.

    Only the node that examines the cluster makes this check. Any other raises NotApplicable.
    """
    yield from stranded_keys(check.context, _cluster(check))


def skew(check: CheckContext) -> Iterator[Event]:
    """Yield a warning for each of keys, commands and memory of which one primary has much more than its share.

    Commands are counted for --sample-for. Shares follow redis_weight, and the remedy is `rebalance`.
    Only the node that examines the cluster makes this check. Raise Failure if a node does not answer, or all weights
    are 0.
    """
    cluster = _cluster(check)
    stated = {peer: peer.host.get("redis_weight", read_weight) for peer in cluster.primaries}
    weights = {peer: 1.0 if weight is None else weight for peer, weight in stated.items() if weight != 0}
    if not weights or cluster.absent:
        raise Failure("not every node answers" if weights else "no primary has a weight")
    before = {peer: _commands(peer) for peer in weights}
    yield from watch(check.sample_for, "comparing the nodes")
    measures: dict[str, tuple[Callable[[Member], float], Callable[[float], str]]] = {
        "keys": (lambda peer: int(peer.server.call("DBSIZE")), "{:,.0f} keys".format),
        "ops": (lambda peer: (_commands(peer) - before[peer]) / check.sample_for, "{:,.0f} commands a second".format),
        "bytes": (lambda peer: int(peer.server.info("memory")["used_memory_dataset"]), format_size),
    }
    for by, (measure, say) in measures.items():
        loads = {peer: measure(peer) for peer in weights}
        fullest = max(loads, key=lambda peer: loads[peer] / weights[peer])
        fair = sum(loads.values()) * weights[fullest] / sum(weights.values())
        # A count that is only chance exceeds its mean by about its square root.
        chance = 3 * (fair / check.sample_for) ** 0.5 if by == "ops" else 0
        if loads[fullest] >= _ENOUGH[by] and loads[fullest] > fair * _SKEWED + chance:
            message = f"has {say(loads[fullest])}, {loads[fullest] / fair:.2f} times its share"
            yield check.finding(f"skew-{by}", "warning", fullest.name, message, "rebalance", by=by)


def _cluster(check: CheckContext) -> Group:
    """Return the cluster with each member's state, for a check that one node makes for all.

    Raise NotApplicable if it has no slots, or if this node is not the one to check it.
    """
    if not (check.examines_cluster and any(node.ranges for node in check.member.nodes)):
        raise NotApplicable
    return check.group


def _commands(peer: Member) -> int:
    """Return how many commands a node has run, without the kinds that remedis sends too, such as INFO and SCAN."""
    return sum(calls for name, calls in peer.server.command_calls().items() if name.partition("|")[0] not in _OURS)
