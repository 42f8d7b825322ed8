"""Which shards are to give all their slots away. A shard stays the same one through a failover."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from remedis.core.errors import Failure
from remedis.core.text import did_you_mean
from remedis.keyspace.members import Member
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.nodes import read_weight


class DrainedShard(TypedDict):
    """The node ids of a shard, and its slots when the drain began."""

    nodes: list[str]
    ranges: list[list[int]]


# By the word that names a node: its shard, or None if it was a replica.
Drains = Mapping[str, DrainedShard | None]


def resolve_drains(cluster: Group, words: Sequence[str], earlier: Any = None) -> Drains:
    """Return, for each name, address or node id in `words`, the shard that it leads, or None if it is a replica.

    `earlier` is the result of an earlier call, whose shards are kept. Raise Failure for a word that is no live node.
    """
    names = {name: peer for peer in cluster.by_id.values() for name in (peer.name, peer.host.endpoint.address, peer.id)}
    drains = {word: shard for word, shard in (earlier or {}).items() if shard and word in words}
    for word in (word for word in words if word not in drains):
        if not (peer := names.get(word)):
            raise Failure(f"--drain: {word} is no node of this cluster.{did_you_mean(word, names)}")
        nodes = [node.id for node in peer.nodes if peer.id in (node.id, node.primary_id)]
        shard = DrainedShard(nodes=nodes, ranges=[list(span) for span in peer.own.ranges])
        drains[word] = shard if peer.own.is_primary else None
    return drains


def drained_primaries(cluster: Group, drains: Drains) -> list[Member]:
    """Return the current primaries of the shards that are to be drained, also after a failover."""
    return [peer for peer in cluster.primaries if any(shard and _leads(peer, shard) for shard in drains.values())]


def weight_of(peer: Member) -> float:
    """Return a node's redis_weight, or 1."""
    stated = peer.host.get("redis_weight", read_weight)
    return 1.0 if stated is None else stated


def _leads(peer: Member, shard: DrainedShard) -> bool:
    """Return whether a primary leads this shard: it is one of its nodes, and has not taken over another shard.

    A drained node joins another shard, and may come to lead that. It then has further slots, and that shard's former
    primary follows it or is down. Further slots alone prove nothing: a move that was cut off may have brought them.
    """
    slots = {slot for first, last in shard["ranges"] for slot in range(first, last + 1)}
    outsiders = (node for node in peer.nodes if node.id not in shard["nodes"])
    has_replaced_one = any(node.primary_id == peer.id or (node.is_primary and node.failing) for node in outsiders)
    return peer.id in shard["nodes"] and (slots.issuperset(peer.own.slots) or not has_replaced_one)
