"""Keys that a node holds in slots of other nodes, as after a move that was closed with SETSLOT STABLE."""

import time
from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.keyspace.cluster import SLOTS
from remedis.keyspace.members import Member
from remedis.server.memory import Memory
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.checks import Moves
from remedis.toolkit.groups.slots.nodes import count_keys
from remedis.toolkit.groups.slots.repair import hides_keys

_TRIM = 5.0  # seconds, in which a node removes the keys of an atomic migration that has just ended
_TOO_FULL = "is at its maxmemory, and could evict keys for the big reply that shows stranded keys"


def keys_in(node: Member, slots: Sequence[int]) -> int:
    """Return how many keys a node shows in these slots."""
    return sum(sum(counts.values()) for counts in count_keys(node, slots))


def stranded_keys(context: PlanContext, cluster: Group) -> Iterator[Finding]:
    """Yield a warning for each primary that has keys in slots of other nodes, or a note if it is too full to check.

    A cluster with an open or unowned slot is skipped, since keys may be on their way there.
    """
    if not cluster.is_cluster or cluster.open_slots:
        return
    owners, remedy = cluster.owners, context.command("rebalance", repair=True)
    for primary in cluster.primaries if all(owners) else ():
        if _is_too_full_to_check(primary):
            yield Finding("not-checked", "info", primary.name, _TOO_FULL, remedy)
        elif _has_keys_in(primary, [slot for slot, owner in enumerate(owners) if owner != primary.id]):
            message = "has keys in slots of other nodes, where no client reaches them"
            yield Finding("keys-stranded", "warning", primary.name, message, remedy)


def check_none_at_stake(context: PlanContext, cluster: Group, moves: Moves) -> Iterator[Finding]:
    """Raise Failure if the moves could erase keys that a node holds in slots of other nodes.

    A node that gives its last slot away becomes a replica, which erases its keys. An atomic migration erases what its
    target has in the slot, or crashes it. Under --check, a node that is too full to be asked yields a warning instead.
    """
    owners = cluster.owners
    leaving = {slot for slots in moves.values() for slot in slots}
    keepers = {owner for slot, owner in enumerate(owners) if slot not in leaving}
    for node in cluster.primaries:
        slots = [slot for (_, target), some in moves.items() if target == node.id for slot in some]
        if node.own.ranges and node.id not in keepers:
            slots = [slot for slot, owner in enumerate(owners) if owner != node.id]
        if slots and context.run.check and _is_too_full_to_check(node):
            yield Finding("not-checked", "warning", node.name, f"{_TOO_FULL}. Only the real run asks for it")
        elif _has_keys_in(node, slots):
            raise Failure(
                f"{node.name} has keys in slots of other nodes, which this move could erase. Bring them to their "
                f"owners with `{context.command('rebalance', repair=True)}`"
            )


def _is_too_full_to_check(node: Member) -> bool:
    """Return whether a node's release hides stranded keys, and the big reply that shows them could evict keys."""
    return hides_keys(node) and (memory := Memory.from_info(node.info)).evicts and not memory.room


def _has_keys_in(node: Member, slots: Sequence[int]) -> bool:
    """Return whether a node has keys in these slots, which it does not own.

    A node that hides such keys cannot be asked by slot, so a hidden key in any slot counts.
    That check can wait for five seconds.
    """
    return bool(slots and (_has_hidden_keys(node) if hides_keys(node) else keys_in(node, slots)))


def _has_hidden_keys(node: Member) -> bool:
    """Return whether a node holds keys outside its own slots: DBSIZE stays above their key count for five seconds.

    The wait lets the node remove the keys of an atomic migration that has just ended.
    """
    deadline = time.monotonic() + _TRIM
    while time.monotonic() < deadline:
        # In one pipeline, so that no write comes between the two. DBSIZE goes first: after the big reply, a full node
        # would evict keys before it counts, and that would make up for the hidden ones.
        total, slots = node.server.pipeline([("DBSIZE",), ("CLUSTER", "SLOT-STATS", "SLOTSRANGE", 0, SLOTS - 1)])
        if total <= sum(figures[figures.index(b"key-count") + 1] for _, figures in slots):
            return False
        time.sleep(0.25)
    return True
