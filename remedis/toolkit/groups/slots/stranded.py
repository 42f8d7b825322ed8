"""Keys that a node holds in slots of other nodes, as after a move that was closed with SETSLOT STABLE."""

import time
from collections.abc import Mapping, Sequence

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.nodes import count_keys
from remedis.toolkit.groups.slots.repair import hides_keys

_TRIM = 5.0  # seconds, in which a node removes the keys of an atomic migration that has just ended


def keys_in(node: Member, slots: Sequence[int]) -> int:
    """Return how many keys a node shows in these slots."""
    return sum(sum(counts.values()) for counts in count_keys(node, slots))


def require_none_at_stake(context: PlanContext, cluster: Group, moves: Mapping[tuple[str, str], Sequence[int]]) -> None:
    """Raise Failure if the moves would erase stranded keys, or bring a slot to a node that has some of it.

    A node that gives its last slot away becomes a replica, which erases its keys. An atomic migration erases what its
    target has in the slot, or crashes it.
    """
    owners = cluster.owners
    leaving = {slot for slots in moves.values() for slot in slots}
    keepers = {owner for slot, owner in enumerate(owners) if slot not in leaving}
    for node in cluster.primaries:
        slots = [slot for (_, target), some in moves.items() if target == node.id for slot in some]
        if node.own.ranges and node.id not in keepers:
            slots = [slot for slot, owner in enumerate(owners) if owner != node.id]
        if slots and (_has_hidden_keys(node) if hides_keys(node) else keys_in(node, slots)):
            raise Failure(
                f"{node.name} has keys in slots of other nodes, which this move could erase. Bring them to their "
                f"owners with `{context.command('rebalance', repair=True)}`"
            )


def _has_hidden_keys(node: Member) -> bool:
    """Return whether DBSIZE, which counts hidden keys too, stays above the keys in the node's own slots."""
    deadline = time.monotonic() + _TRIM
    while time.monotonic() < deadline:
        # In one pipeline, so that no write comes between the two.
        slots, total = node.server.pipeline([("CLUSTER", "SLOT-STATS", "SLOTSRANGE", 0, SLOTS - 1), ("DBSIZE",)])
        if total <= sum(figures[figures.index(b"key-count") + 1] for _, figures in slots):
            return False
        time.sleep(0.25)
    return True
