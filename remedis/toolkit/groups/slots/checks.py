"""What must hold before a slot moves, and what the operator should know."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import first_few
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots import atomic
from remedis.toolkit.groups.slots.loads import Contents
from remedis.toolkit.groups.successor import check_slot_taker
from remedis.toolkit.groups.versions import can_load
from remedis.toolkit.keys.headroom import check_backlog

Moves = Mapping[tuple[str, str], Sequence[int]]

# How long MIGRATE holds the source for a megabyte of memory.
_SECONDS_PER_MB = {"string": 0.004}
_COLLECTION_SECONDS_PER_MB = 0.012


def check_target(context: PlanContext, cluster: Group, source: Member, target: Member) -> Iterator[Finding]:
    """Raise Failure unless the target and its replicas can load the source's keys, and it can serve their clients.

    Yield a warning for settings that clients may notice. A replica skips a key that it cannot load, and stays in sync.
    """
    for node in (target, *cluster.replicas_of(target)):
        require_fit(source, node)
    yield from check_slot_taker(context, source, target)


def require_fit(source: Member, target: Member) -> None:
    """Raise Failure if the target's release cannot load what the source would send."""
    if not can_load(target.server.release, source.server.release):
        raise Failure(
            f"{target.name} ({target.server.release}) cannot load what {source.name} ({source.server.release}) "
            "would send; finish the upgrade first"
        )


def require_memory(cluster: Group, moves: Moves, keys: Sequence[int], contents: Contents) -> Counter[str]:
    """Return the bytes that each target of `moves` gets, by node id. Raise Failure if they exceed its maxmemory.

    `keys` has the number of keys in each slot. Sizes come from `contents` if the source was scanned, and else from
    its mean key size. An atomic import ignores maxmemory, and a classic one evicts or fails half way.
    """
    needs: Counter[str] = Counter()
    for (source, target), slots in moves.items():
        by_mean = _bytes_per_key(cluster.by_id[source]) * sum(keys[slot] for slot in slots)
        by_scan = sum(contents.size[slot] + 32 * keys[slot] for slot in slots)  # with a place in the tables
        needs[target] += by_scan if source in contents.scanned else int(by_mean)
    for target, needed in needs.items():
        Memory.of(cluster.by_id[target].server).require(needed, cluster.by_id[target].name)
    return needs


def stall_of(server: ReadOnlyServer, key: bytes, size: int) -> tuple[str, float]:
    """Return the key's type, and about how many seconds MIGRATE would block the server for its `size` bytes."""
    reply = server.pipeline([("TYPE", key)], allow=("ASK", "MOVED"))[0]
    kind = reply.decode() if isinstance(reply, bytes) else "none"
    return kind, 0.0 if kind == "none" else size / 2**20 * _SECONDS_PER_MB.get(kind, _COLLECTION_SECONDS_PER_MB)


def risks(source: Member, target: Member, *, is_atomic: bool, method: str) -> Iterator[Finding]:
    """Yield findings on the risks of moving slots from source to target, atomically or else by MIGRATE.

    Warn if the target lacks a replica in a cluster that has some, if an atomic move would not wait for its replicas,
    or if MIGRATE may break scripts. Add a note if `method` (--method) is `auto` and chose MIGRATE for the replicas.
    """
    if not target.has_replicas and any(node.primary_id for node in source.nodes):
        yield Finding("no-replica", "warning", target.name, "has no replica, so the keys that move there have one copy")
    elif is_atomic and target.has_replicas:
        message = (
            "an atomic migration does not wait for its replicas. Each task's keys are copied first, but if it fails "
            "over in mid-move, what clients wrote during that task is lost. --method classic avoids this"
        )
        yield Finding("atomic-risk", "warning", target.name, message)
    elif method == "auto" and target.has_replicas and not atomic.obstacle(source, target):
        message = "gets its slots by MIGRATE, since an atomic migration does not wait for its replicas"
        yield Finding("classic-method", "info", target.name, message)
    if not is_atomic:
        yield from _scripts_at_risk(source, target)


def _scripts_at_risk(source: Member, target: Member) -> Iterator[Finding]:
    """Yield a warning if the source of a move by MIGRATE has run scripts.

    While a slot is open, a script fails at the first key that the source lacks, and its earlier writes stay.
    """
    if used := {"eval", "evalsha", "fcall"} & source.server.command_calls().keys():
        # Tasks such as trim and copy send EVAL too, and the server's count does not say who has sent it.
        whose = " by EVAL, which may be only remedis's own" if used == {"eval"} else ""
        cure = "Pause such clients" + ("" if atomic.obstacle(source, target) else ", or use --method atomic")
        message = (
            f"has run scripts{whose}. While a slot moves, a script that uses a key which is not among its KEYS, as job "
            f"queues do, can fail half way and keep its earlier writes. {cure}"
        )
        yield Finding("scripts-at-risk", "warning", source.name, message)


def too_few_primaries(cluster: Group, before: Sequence[str], after: Sequence[str]) -> Iterator[Finding]:
    """Yield a warning if the moves would leave fewer than three primaries with slots, too few for a failover.

    `before` and `after` have each slot's owner. Only primaries with slots vote, and a failover needs a majority
    without the one that has failed.
    """
    if len(set(after)) < min(3, len(set(before))):
        left = first_few(sorted(cluster.by_id[node].name for node in set(after)))
        message = f"only {left} would have slots. With fewer than three such primaries, the cluster cannot fail over"
        yield Finding("too-few-primaries", "warning", "the cluster", message)


def resyncs(cluster: Group, moves: Moves, after: Sequence[str], needs: Mapping[str, int]) -> Iterator[Finding]:
    """Yield a finding for each primary that gives its last slot away, and so will follow that slot's new owner.

    Raise Failure if that owner has no room for a replication backlog. `after` has each slot's planned owner, and
    `needs` the bytes that each target gets.
    A primary with cluster-allow-replica-migration no stays a primary, and is left out.
    """
    name = "cluster-allow-replica-migration"
    last_targets = {source: target for source, target in moves if source not in after}
    for source, target in last_targets.items():
        peer, heir = cluster.by_id[source], cluster.by_id[target]
        if peer.server.config(name).get(name, "yes") != "yes":
            continue
        yield from check_backlog(heir.name, heir.server, needs[target])
        followers = [replica.name for replica in cluster.replicas_of(peer)]
        who = f"it and its replicas ({', '.join(followers)})" if followers else "it"
        message = f"once it has no slots, {who} will resynchronise from the last slot's new owner, which forks for that"
        if is_endless := not can_load(peer.server.release, heir.server.release):
            message += (
                f". It cannot load the dump of {heir.name}, which therefore forks again and again until it is removed. "
                f"To avoid that, first set {name} to no on it and its replicas"
            )
        yield Finding("resync", "warning" if followers or is_endless else "info", peer.name, message)


def largest_gentle(stall_limit: float) -> float:
    """Return the most bytes that a key of any type may have, if MIGRATE is to take at most `stall_limit` seconds."""
    return stall_limit / _COLLECTION_SECONDS_PER_MB * 2**20


def _bytes_per_key(peer: Member) -> float:
    """Return a node's memory for data, divided by its number of keys."""
    memory = peer.server.info("memory")
    keys = sum(int(server.call("DBSIZE")) for server in peer.databases())
    return (int(memory.get("used_memory", 0)) - int(memory.get("used_memory_startup", 0))) / max(1, keys)
