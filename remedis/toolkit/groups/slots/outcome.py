"""How even the cluster is, and why not more so."""

from collections import Counter
from collections.abc import Iterator

from remedis.core.results import ColumnKind, Finding, Table, Value
from remedis.core.text import count, show
from remedis.framework.events import Event, Tally
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member
from remedis.toolkit.groups.slots import planner
from remedis.toolkit.groups.slots.options import RebalanceOptions

SHIFTED = "the load has shifted during the move; run it again"
NOT_APPROVED = "the cluster has changed since the plan, and only the approved moves were made; make a new plan"
_COLUMNS: dict[str, ColumnKind] = {
    "node": "text",
    "weight": "text",
    "slots": "count",
    "before": "bar",
    "slots_after": "count",
    "after": "bar",
}


def share_table(peers: dict[str, Member], weights: dict[str, float], *states: tuple[list[str], list[int]]) -> Table:
    """Return a table of each node's number of slots and its share of the load, before and after the moves.

    `peers` and `weights` are by node id. Each of the two `states` is the owners and the loads, both by slot.
    """
    rows: dict[str, list[Value]] = {node: [peers[node].name, f"{weight:g}"] for node, weight in weights.items()}
    for owners, load in states:
        slots = Counter(owners)
        for node, share in planner.shares(owners, load, weights).items():
            rows[node] += [slots[node], share]
    return Table("nodes", _COLUMNS, list(rows.values()))


def report_drain(
    peers: dict[str, Member], owners: list[str], drained: list[str], cause: str | None
) -> Iterator[Finding]:
    """Yield a critical finding for each node id in `drained` that still has slots.

    `owners` has each slot's owner, and `peers` the nodes by id. `cause` is the reason to give. Without one, the
    finding blames big keys.
    """
    for node in drained:
        if left := owners.count(node):
            slots = count(left, "slot")
            message = f"still has {slots}: {cause}" if cause else f"big keys pin {slots} here"
            yield Finding("not-drained", "critical", peers[node].name, message)


def report_balance(
    options: RebalanceOptions,
    peers: dict[str, Member],
    owners: list[str],
    load: list[int],
    weights: dict[str, float],
    cause: str | None,
) -> Iterator[Event]:
    """Yield the count `fullest_permille`, and a warning if a node's load is beyond --threshold from its fair share.

    The count is the fullest node's load in thousandths of its share. `owners` and `load` are by slot, `peers` and
    `weights` by node id. `cause` is the reason to give. Without one, the warning blames a heavy slot or big keys.
    """
    shares = planner.shares(owners, load, weights)
    by = options.by
    worst = max((node for node in weights if weights[node]), key=lambda node: abs(shares[node] - 1))
    fullest = max(shares[node] for node in weights if weights[node])
    yield Tally(fullest_permille=round(fullest * 1000))
    if abs(shares[worst] - 1) * 100 <= options.threshold + 1e-6:
        return
    heaviest = max(range(SLOTS), key=load.__getitem__)
    part = load[heaviest] / sum(load)
    if not cause and part * sum(weights.values()) * 100 > options.threshold:
        keys = peers[owners[heaviest]].server.call("CLUSTER", "GETKEYSINSLOT", heaviest, 1)
        example = f", such as {show(keys[0])}," if keys else ""
        cause = f"the keys of slot {heaviest}{example} make {part:.0%} of all {by}, and a slot cannot be divided"
    cause = cause or "big keys pin the slots that would have to move"
    yield Finding(
        "unbalanced", "warning", peers[worst].name, f"has {shares[worst]:.2f} times its share of {by}: {cause}"
    )
