"""Checks of a whole cluster, made by whichever of its members gets there first."""

from collections.abc import Callable, Iterator

from remedis.errors import Failure, Unreachable
from remedis.fleet.cluster import SLOTS
from remedis.operations.doctor.patient import NotApplicable, Patient, watch
from remedis.operations.events import Event
from remedis.operations.rebalance.nodes import Cluster, Peer
from remedis.operations.rebalance.operation import read_weight
from remedis.server.connection import parse_fields
from remedis.text import count
from remedis.units import format_size

_SKEWED = 1.15
_ENOUGH = {"keys": 1000, "bytes": 16 * 2**20, "ops": 200}  # below these, a skew is chance and does no harm
_OURS = {"memory", "pttl", "scan", "time", "info", "type", "cluster", "config", "client", "command", "auth", "replconf"}


def nodes(patient: Patient) -> Iterator[Event]:
    """Needs no other node, since it is for when they are gone."""
    target = patient.target
    if not (view := (member := target.members[0]).nodes):
        raise NotApplicable
    if (served := sum(len(node.slots) for node in view if "fail" not in node.flags)) < SLOTS:
        message = f"this node knows of a live owner for only {served:,} of the {SLOTS:,} slots"
        yield patient.finding("cluster-down", "critical", "slots", message, "hosts")
    for peer in member.peers(target.fleet) if target.run.first_time(("nodes", member.keyspace_id)) else ():
        try:
            target.session.connect(peer.endpoint).wire()
        except Unreachable as failure:
            yield patient.finding("node-down", "critical", peer.name, str(failure), "hosts")


def open_slots(patient: Patient) -> Iterator[Event]:
    cluster = _cluster(patient, "open slots")
    if slots := sorted(cluster.open_slots):
        message = f"{count(len(slots), 'slot')} open, such as {slots[0]}; unless a move is running, it was cut off"
        yield patient.finding("open-slots", "warning", "slots", message, "rebalance", repair=True)


def skew(patient: Patient) -> Iterator[Event]:
    cluster = _cluster(patient, "skew")
    stated = {peer: peer.host.get("redis_weight", read_weight) for peer in cluster.primaries}
    weights = {peer: 1.0 if weight is None else weight for peer, weight in stated.items() if weight != 0}
    if not weights or cluster.unreachable:
        raise Failure("not every node answers" if weights else "no primary has a weight")
    before = {peer: _commands(peer) for peer in weights}
    yield from watch(patient.sample_for, "comparing the nodes")
    measures: dict[str, tuple[Callable[[Peer], float], Callable[[float], str]]] = {
        "keys": (lambda peer: int(peer.server.call("DBSIZE")), "{:,.0f} keys".format),
        "ops": (lambda peer: (_commands(peer) - before[peer]) / patient.sample_for, "{:,.0f} commands a second".format),
        "bytes": (lambda peer: int(peer.server.info("memory")["used_memory_dataset"]), format_size),
    }
    for by, (measure, say) in measures.items():
        loads = {peer: measure(peer) for peer in weights}
        fullest = max(loads, key=lambda peer: loads[peer] / weights[peer])
        fair = sum(loads.values()) * weights[fullest] / sum(weights.values())
        # A count that is only chance exceeds its mean by about its square root.
        chance = 3 * (fair / patient.sample_for) ** 0.5 if by == "ops" else 0
        if loads[fullest] >= _ENOUGH[by] and loads[fullest] > fair * _SKEWED + chance:
            message = f"has {say(loads[fullest])}, {loads[fullest] / fair:.2f} times its share"
            yield patient.finding(f"skew-{by}", "warning", fullest.name, message, "rebalance", by=by)


def _cluster(patient: Patient, check: str) -> Cluster:
    target = patient.target
    if not target.members[0].nodes or not target.run.first_time((check, target.members[0].keyspace_id)):
        raise NotApplicable
    return Cluster(target.keyspace)


def _commands(peer: Peer) -> int:
    """Without those that remedis itself sends while it looks."""
    stats = peer.server.info("commandstats").items()
    return sum(int(parse_fields(line)["calls"]) for name, line in stats if name[8:].partition("|")[0] not in _OURS)
