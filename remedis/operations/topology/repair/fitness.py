"""Whether a server of a broken group is fit to be its primary. The old primary cannot be compared, as in a failover."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import count, first_few
from remedis.core.units import format_size
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.server.memory import Memory
from remedis.toolkit.groups.addresses import address_for, is_machine_of
from remedis.toolkit.groups.picture import Group, takes_own_writes
from remedis.toolkit.groups.redirects import answers_at
from remedis.toolkit.groups.successor import ALL_KEYS, missing_logins, refusal_of_writes, users_from
from remedis.toolkit.keys.headroom import is_out_of_memory

_FEW_KEYS = 100  # the last writes may well have deleted so many


class Drawbacks(NamedTuple):
    """What speaks against a server as the primary, the worst first. The fittest server sorts first."""

    is_writable: bool
    lacks_keys: bool
    evicts: bool
    refuses_writes: bool
    priority: int
    lacking_logins: int
    saves_nothing: bool


def drawbacks_of(member: Member, shard: Sequence[Member]) -> Drawbacks:
    """Return a sort key of a server's flaws as the primary, compared with the live servers in `shard`. Lower is better.

    It may take writes of its own, lack keys or logins, evict, refuse writes, save nothing, or have a poor priority.
    """
    return Drawbacks(
        is_writable=takes_own_writes(member),
        lacks_keys=bool(_fuller_copy(member, shard)),
        evicts=_is_overfull(Memory.of(member.server)),
        refuses_writes=bool(refusal_of_writes(member, len(shard) - 1)),
        priority=int(member.info.get("slave_priority", 100)),
        lacking_logins=len({login for other in shard for login in _lacking_logins(member, other)}),
        saves_nothing=member.info.get("aof_enabled") != "1" and not member.server.setting("save"),
    )


def check_promotion(replica: Member, shard: Sequence[Member], to: str | None) -> Iterator[Finding]:
    """Raise Failure if a replica is unfit to be promoted, and yield warnings for lesser doubts.

    It is unfit if it would evict many keys as a primary, or if another in `shard` may have sounder data. The second is
    only a warning if `to`, the value of --to, names it. So are a full maxmemory, and logins that it lacks.
    """
    yield from _check_data(replica, shard, is_chosen=replica.name == to)
    memory = Memory.of(replica.server)
    evicts = memory.evicts and not is_out_of_memory(replica.server, memory)
    if evicts and _is_overfull(memory):
        raise Failure(
            f"{replica.name} holds {format_size(memory.used)} and has a maxmemory of {format_size(memory.limit)}, so "
            f"as the primary it would evict keys ({memory.policy}), also from its replicas. Raise that with CONFIG SET "
            "maxmemory first"
        )
    if evicts and not memory.room:
        message = (
            f"holds {format_size(memory.used)} of its maxmemory of {format_size(memory.limit)}, so as the primary it "
            "will evict keys for its buffers and its clients. To keep them, raise its maxmemory first"
        )
        yield Finding("near-maxmemory", "warning", replica.name, message)
    for other in shard:
        if lacking := _lacking_logins(replica, other):
            message = f"lacks {first_few(lacking)}, which {other.name} has, so clients may be locked out"
            yield Finding("replica-differs", "warning", replica.name, message, users_from(other))
            return


def require_own_address(context: PlanContext, group: Group, primary: Member) -> None:
    """Raise Failure if others would be sent to a port on the primary's own machine at which it does not answer.

    That comes of a wrong replica-announce-port. An address on another machine may be right behind NAT, and passes.
    """
    if primary.server.setting("replica-announce-port") in (None, "0"):
        return
    host, port = address_for(primary, primary, group)
    is_proven = any(replica.is_healthy for replica in group.replicas_of(primary))
    own_ports = primary.server.setting("port"), primary.server.setting("tls-port"), primary.info.get("tcp_port")
    if is_proven or port == primary.host.endpoint.port or str(port) in own_ports or not is_machine_of(host, primary):
        return
    if not answers_at(context, primary, (host, port)):
        raise Failure(
            f"the others would be sent to {host}:{port} for {primary.name}, and it does not answer there. Correct its "
            "replica-announce-port"
        )


def _check_data(replica: Member, shard: Sequence[Member], *, is_chosen: bool) -> Iterator[Finding]:
    """Check that a replica to promote is read-only, and does not have clearly fewer keys than another in `shard`.

    If it fails that and a better replica exists, raise Failure. Yield only a warning if there is no better one, or if
    --to names this one (`is_chosen`).
    """
    if fuller := _fuller_copy(replica, shard):
        lack = (
            f"has only {count(replica.server.key_count(), 'key')}, and {fuller.name} has {fuller.server.key_count():,}"
        )
        if not is_chosen:
            raise Failure(f"{replica.name} {lack}. It may have evicted some, or been written to. Choose with --to")
        yield Finding("replica-differs", "warning", replica.name, f"{lack}. Clients will miss the others")
    if takes_own_writes(replica):
        doubt = "has replica-read-only no, so clients may have changed its data, and no offset shows that"
        if not is_chosen and (others := [other.name for other in _read_only_peers(replica, shard) if other.keys]):
            raise Failure(f"{replica.name} {doubt}. {others[0]} is read-only. Choose with --to")
        yield Finding("replica-differs", "warning", replica.name, doubt)


def _read_only_peers(replica: Member, shard: Sequence[Member]) -> Iterator[Member]:
    """Yield the shard's other replicas that are read-only, and have a replication id in common with this one."""
    for other in shard:
        if other is replica or other.is_primary or other.is_detached or takes_own_writes(other):
            continue
        if {*replica.histories} & {*other.histories}:
            yield other


def _fuller_copy(replica: Member, shard: Sequence[Member]) -> Member | None:
    """Return a read-only replica of `shard` that is not ahead of this one and yet has clearly more keys, or None.

    No offset counts what a replica has evicted, or what a client has deleted there.
    """
    if replica.is_primary:
        return None
    keys = replica.server.key_count()
    has_evicted = bool(int(replica.info.get("evicted_keys", 0)))
    for other in (each for each in _read_only_peers(replica, shard) if each.offset <= replica.offset):
        theirs = other.server.key_count()
        writes_may_explain_it = other.offset < replica.offset and not has_evicted
        if keys < (min(theirs / 2, theirs - _FEW_KEYS) if writes_may_explain_it else theirs * ALL_KEYS):
            return other
    return None


def _is_overfull(memory: Memory) -> bool:
    """Return whether a replica is so far over its maxmemory that it would evict keys as a primary."""
    # A replica ignores its maxmemory until it is promoted. That of a full cache is always a little over it.
    return memory.evicts and memory.used > memory.limit + memory.reserve


def _lacking_logins(member: Member, other: Member) -> list[str]:
    """Return the logins that `other` has and `member` lacks. The list is empty if ACL LIST is not allowed."""
    try:
        return missing_logins(other, member) if other is not member else []
    except TransientError:
        raise
    except Failure:
        return []
