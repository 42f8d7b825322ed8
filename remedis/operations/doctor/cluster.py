"""Checks of a whole cluster, made by whichever of its members gets there first."""

from collections.abc import Callable, Iterator

from remedis.core.errors import Failure, Unreachable
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.events import Event
from remedis.keyspace.cluster import SLOTS
from remedis.operations.doctor.check import CheckContext, NotApplicable, watch
from remedis.server.info import parse_fields
from remedis.toolkit.cluster_view import ClusterView, NodeView, read_weight

_SKEWED = 1.15
_ENOUGH = {"keys": 1000, "bytes": 16 * 2**20, "ops": 200}  # below these, a skew is chance and does no harm
_OURS = {"memory", "pttl", "scan", "time", "info", "type", "cluster", "config", "client", "command", "auth", "replconf"}


def nodes(check: CheckContext) -> Iterator[Event]:
    """Needs no other node, since it is for when they are gone."""
    context = check.context
    if not (view := (member := context.members[0]).nodes):
        raise NotApplicable
    if (served := sum(len(node.slots) for node in view if "fail" not in node.flags)) < SLOTS:
        message = f"this node knows of a live owner for only {served:,} of the {SLOTS:,} slots"
        yield check.finding("cluster-down", "critical", "slots", message, "hosts")
    if not context.run.first_time(("nodes", member.keyspace_id)):
        return
    for peer in member.peers(context.fleet):
        try:
            context.session.connect(peer.endpoint).connect()
        except Unreachable as failure:
            yield check.finding("node-down", "critical", peer.name, str(failure), "hosts")


def open_slots(check: CheckContext) -> Iterator[Event]:
    cluster = _cluster(check, "open slots")
    if slots := sorted(cluster.open_slots):
        message = f"{count(len(slots), 'slot')} open, such as {slots[0]}; unless a move is running, it was cut off"
        yield check.finding("open-slots", "warning", "slots", message, "rebalance", repair=True)


def skew(check: CheckContext) -> Iterator[Event]:
    cluster = _cluster(check, "skew")
    stated = {peer: peer.host.get("redis_weight", read_weight) for peer in cluster.primaries}
    weights = {peer: 1.0 if weight is None else weight for peer, weight in stated.items() if weight != 0}
    if not weights or cluster.unreachable:
        raise Failure("not every node answers" if weights else "no primary has a weight")
    before = {peer: _commands(peer) for peer in weights}
    yield from watch(check.sample_for, "comparing the nodes")
    measures: dict[str, tuple[Callable[[NodeView], float], Callable[[float], str]]] = {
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


def _cluster(check: CheckContext, name: str) -> ClusterView:
    context = check.context
    if not context.members[0].nodes or not context.run.first_time((name, context.members[0].keyspace_id)):
        raise NotApplicable
    return ClusterView(context.keyspace)


def _commands(peer: NodeView) -> int:
    """Without those that remedis itself sends while it looks."""
    stats = peer.server.info("commandstats").items()
    return sum(int(parse_fields(line)["calls"]) for name, line in stats if name[8:].partition("|")[0] not in _OURS)
