"""Causes in who follows whom, outside a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.server.refusals import is_busy
from remedis.toolkit.groups.addresses import follows_itself
from remedis.toolkit.groups.causes.cause import Cause, unused_archive
from remedis.toolkit.groups.one_primary import astray, evident_primary, likeliest_primary, plan_one_primary
from remedis.toolkit.groups.picture import Group, is_only_behind, may_lose_keys, takes_own_writes
from remedis.toolkit.groups.planner import (
    UNKNOWN,
    Detach,
    Mending,
    Rejoin,
    Roles,
    SaveCopy,
    TakeOver,
    UnsafeChange,
    source_of,
)
from remedis.toolkit.groups.roster import doubt_about, untied_warning
from remedis.toolkit.groups.sentinels import is_lost
from remedis.toolkit.groups.successor import ALL_KEYS, lack_of_keys, roles_of
from remedis.toolkit.groups.versions import may_skip_commands

CHOOSE = ". Nothing shows which one is to be the primary: choose it with --to"
_RECONNECT = 3.0  # seconds; a replica tries once a second
_SENTINEL_FAILOVER = 15.0  # seconds from missing a primary to naming its successor
_SYMPTOMS = ("replica-lag", "no-replica", "writes-refused", "sync-failing", "failed-over", "restart-would-lose")


def unplaced_primary(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield a `split-brain` cause if a primary outside this group may belong to it, as after a move or a restart.

    The doubt comes from sorting the hosts into groups. No role may change until the inventory says where that
    primary belongs, so no task cures it.
    """
    if doubt := doubt_about(context.members):
        explains = ("no-primary", "split-brain", "orphan-replica", "stale-sentinels")
        yield Cause("split-brain", context.members[0].name, doubt, explains, task=None)


def no_primary(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield a `no-primary` cause if no server takes writes, since a FAILOVER is stuck or the group has no primary.

    It says how long the group may yet take to heal itself, and warns if Sentinel would promote a lagging replica.
    """
    if stuck := [each for each in group.live if each.is_handing_over and group.primaries in ([], [each])]:
        evidence = "is stuck in a FAILOVER, and no server takes writes"
        yield Cause("no-primary", stuck[0].name, evidence, _SYMPTOMS, may_pass=_RECONNECT)
    elif not group.primaries and _is_in_full_view(group):
        followed = {group.primary_of(member) for member in group.live}
        dead = [member.name for member in group.absent if member.name in followed]
        evidence = "does not answer, so no server takes writes" if dead else "no server takes writes"
        evidence += f". {_beliefs(group, group.live)}"
        may_pass = _time_to_fail_over(group)
        if may_pass and not group.is_failing_over and (loss := _loss_by_sentinel(group)):
            evidence += f". Be quick: {loss}"
            may_pass = 0.0
        else:
            may_pass = max(may_pass, _time_to_reconnect(group.live))
        yield _cause("no-primary", [*dead, group.live[0].name][0], evidence, group, context, may_pass)


def split_brain(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield a cause if there is a second primary, or a detached server, beside a primary.

    Yield none while a server that matters is hidden or loading, or Sentinel is changing the roles.
    """
    sides = [member for member in group.live if member.is_primary or member.is_detached]
    if not (group.primaries and len(sides) > 1 and _is_in_full_view(group)):
        return
    stays = _choice(group, roles_of(context, group))
    stray = next(member for member in sides if member.name != stays)
    evidence = f"its data has parted from that of {stays}. {_beliefs(group, sides)}"
    if any(
        stray.name in group.known_to(each)
        for each in group.live_sentinels
        if group.believed_primary(each) != stray.name
    ):
        evidence += f". Be quick: Sentinel will soon make {stray.name} a replica, which erases what only it holds"
    yield _cause("split-brain", stray.name, evidence, group, context)


def orphan_replica(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield one `orphan-replica` cause if the group has one primary, and live replicas do not follow it.

    They follow an old address, each other in a ring, or a server of another group.
    """
    if len(group.primaries) != 1 or not _is_in_full_view(group) or any(each.is_detached for each in group.live):
        return
    (primary,) = group.primaries
    if orphans := [group.members[role.name] for role in astray(group.roles(), primary.name)]:
        evidence = f"does not follow the primary. {_beliefs(group, [*orphans, primary])}"
        yield _cause("orphan-replica", orphans[0].name, evidence, group, context, _time_to_reconnect(orphans))


def replica_diverged(group: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield a cause for each linked replica that may have skipped commands, or that has lost keys by itself."""
    for name, role in roles_of(context, group).items():
        primary = group.members.get(role.primary or "")
        if not (role.healthy and primary and primary.is_healthy):
            continue
        replica = group.members[name]
        if evidence := _skipped_commands(primary, replica) if role.diverged else _lost_keys(primary, replica):
            needs_archive = any(has_own_keys(each, primary) for each in (replica, *group.chain_below(replica)))
            flags = {"archive": unused_archive(name), "check": True} if needs_archive else {}
            if is_only_replica_in_a_cluster(group, replica):
                flags = {"accept_loss": True, "check": True}
            yield Cause("replica-diverged", name, evidence, flags=flags, severity="warning")


def is_only_replica_in_a_cluster(group: Group, replica: Member) -> bool:
    """Return whether a cluster's replica is the only one of its shard that is in sync. A full sync empties it first."""
    shard = [each for each in group.live if each.is_healthy and group.primary_of(each) == group.primary_of(replica)]
    return group.is_cluster and shard == [replica]


def has_own_keys(replica: Member, primary: Member) -> bool:
    """Return whether a replica outside a cluster may hold keys that never came from its primary.

    It may if it is writable, or has over 1% more keys than the primary.
    """
    return takes_own_writes(replica) or (not replica.node and replica.keys * ALL_KEYS > primary.keys)


def _skipped_commands(primary: Member, replica: Member) -> str:
    """Return the evidence that a replica may lack writes: it has rejected commands, or awaits a full sync."""
    rejected = int(replica.info.get("unexpected_error_replies", 0))
    evidence = f"has rejected {count(rejected, 'command')} of {primary.name}" if rejected else "awaits a full sync"
    evidence += ", so it may lack writes, though its offset is right"
    if rejected and may_skip_commands(ours := replica.server.release, theirs := primary.server.release):
        evidence += f". It runs {ours}, and {primary.name} {theirs}: upgrade it, or this will happen again"
    return evidence


def _lost_keys(primary: Member, replica: Member) -> str | None:
    """Return a message if a replica has caught up and yet has fewer keys than its primary, or else None.

    The servers are asked only if the picture's key counts hint at that.
    """
    if not (primary.is_primary and replica.keys < primary.keys * ALL_KEYS and (lack := lack_of_keys(primary, replica))):
        return None
    if replica.server.setting("replica-ignore-maxmemory") == "no":
        return f"{lack}. It has replica-ignore-maxmemory no: set that to yes, or it may evict keys again"
    return f"{lack}. It has evicted some, or was written to"


def hidden_server(group: Group) -> str | None:
    """Return a message about a server that does not answer us and may yet serve others as a primary, or None."""
    for member in group.absent:
        if is_busy(member.problem):
            return f"{member.name} is busy with a script"
        if member.refuses_us and (member.host.listed or not group.primaries):
            return f"{member.name} is alive: {member.problem.rstrip('.')}"
        silent = f"{member.name} does not answer us"
        for replica in group.replicas_of(member):
            if replica.is_healthy or replica.is_catching_up:
                return f"{silent}, but {replica.name} still has its link to it"
        for sentinel in group.live_sentinels:
            entry = group.known_to(sentinel).get(member.name)
            if entry and not is_lost(entry) and (entry["role-reported"] == b"master" or not group.primaries):
                return f"{silent}, but {sentinel.name} still hears from it"
    return None


def doubtful_successor(group: Group, primary: Member) -> str | None:
    """Return a message that asks for --to, if the Sentinels name a server that is down and `primary` may lack its data.

    A replica that restarts without its replicaof line is such a primary.
    Return None if `primary` has keys and was promoted from a replica that had synced.
    """
    named = group.members.get(group.named_primary or "")
    if not (named and named in group.absent and primary.is_primary):
        return None
    # From Redis 7.0 a dump brings its replication id back, as if the server had been promoted. But it has then
    # received nothing from a primary since its start.
    if primary.keys and primary.histories[1:] and primary.info.get("total_net_repl_input_bytes") != "0":
        return None
    return (
        f"{primary.name} has {count(primary.keys, 'key')}, and may have restarted without the data of {named.name}. "
        f"Once the Sentinels name it, they erase that data when {named.name} returns. Bring {named.name} back, or "
        f"copy its files and give --to {primary.name}"
    )


def may_lose_writes(group: Group, plan: Sequence[Mending]) -> bool:
    """Return whether the plan puts a replica, or a former one, in the place of a server whose data cannot be read.

    That server is down or is no member, so any writes that it had not passed on are lost.
    """
    if plan and group.absent and _have_left_one_primary(group):
        return True
    strangers = [each for each in group.live if group.primary_of(each) == UNKNOWN and not each.is_detached]
    return bool(group.absent or strangers) and any(isinstance(transition, TakeOver) for transition in plan)


def _have_left_one_primary(group: Group) -> bool:
    """Return whether several servers claim to be the primary, and all were replicas of one that is not among them."""
    sides = [member for member in group.live if member.is_primary or member.is_detached]
    former = {member.info.get("master_replid2", "").strip("0") for member in sides}
    return len(sides) > 1 and len(former) == 1 and all(former)


def copies_to_save(group: Group, roles: Roles, plan: Sequence[Mending], *, accept_loss: bool) -> list[str]:
    """Return the names of the servers whose keys must go to an archive before the plan overwrites them.

    With `accept_loss`, a replica is left out if its data looks like just an earlier state of the primary's.
    """
    strays = [each.server for each in plan if isinstance(each, SaveCopy) and roles[each.server].keys]
    followers = followers_to_save(group, roles, plan)
    moves = (each for each in plan if isinstance(each, Rejoin) and each.server in followers and accept_loss)
    given_up = {move.server for move in moves if is_only_behind(group.member(move.server), group.member(move.primary))}
    return [*strays, *(name for name in followers if name not in given_up)]


def followers_to_save(group: Group, roles: Roles, plan: Sequence[Mending]) -> list[str]:
    """Return the names of the replicas that the plan repoints without saving a copy, and that may lose keys by it.

    A read-only replica that is in sync with a primary is left out, unless it has clearly more keys than that.
    """

    def is_at_stake(move: Rejoin) -> bool:
        """Return whether the replica that this transition repoints may hold keys that it would lose by that."""
        replica = group.member(move.server)
        if (source := source_of(roles, move.server)) != move.server:
            # The two counts are of different moments, so a small lead shows nothing.
            return takes_own_writes(replica) or replica.keys > 1.01 * group.member(source).keys + 10
        return may_lose_keys(replica, group.member(move.primary))

    moves = [each for each in plan if isinstance(each, Rejoin) and Detach(each.server) not in plan]
    return [move.server for move in moves if roles[move.server].keys and is_at_stake(move)]


def _is_in_full_view(group: Group) -> bool:
    """Return whether the roles can be judged now. It is always False for a cluster, and if no server answers.

    They cannot while a server is loading or in a FAILOVER, Sentinel is replacing a live primary, or a server that
    does not answer us may still serve others.
    """
    if (
        group.is_cluster
        or not group.live
        or any(each.is_loading or each.is_handing_over for each in group.members.values())
    ):
        return False
    is_changing = group.primaries and group.is_failing_over
    return not (is_changing or hidden_server(group))


def _choice(group: Group, roles: Roles) -> str:
    """Return the name of the server that evidently should be the primary or, if that is unclear, the likeliest one."""
    return evident_primary(roles, group.named_primary) or likeliest_primary(roles, group.named_primary)


def _cause(code: str, host: str, evidence: str, group: Group, context: PlanContext, may_pass: float = 0.0) -> Cause:
    """Return a Cause with this code, host and evidence, and the `repair` flags that bring the group to one primary.

    Those are --to, --archive and --accept-loss as needed, and --check with any of them. The evidence may get a sentence
    on why --to is needed. `may_pass` is the seconds for which `repair` first waits, since the group may heal itself.
    """
    roles, flags = roles_of(context, group), dict[str, object]()
    primary = _choice(group, roles)
    if not evident_primary(roles, group.named_primary):
        flags["to"] = primary
        evidence += CHOOSE
    elif doubt := doubtful_successor(group, group.member(primary)):
        flags["to"] = primary
        evidence += f". {doubt}"
    elif not group.is_watched(primary):
        flags["to"] = primary
    with suppress(UnsafeChange):  # `repair` says why
        plan = plan_one_primary(roles, primary)
        is_lossy = may_lose_writes(group, plan)
        if saved := copies_to_save(group, roles, plan, accept_loss=is_lossy):
            flags["archive"] = unused_archive(saved[0])
        flags["accept_loss"] = is_lossy
        if TakeOver(primary) in plan and (warning := untied_warning(context.members, primary)):
            flags["to"] = primary
            evidence = f"{evidence.removesuffix(CHOOSE)}. {warning}"
    flags["check"] = any(flags.values())
    return Cause(code, host, evidence, _SYMPTOMS, flags=flags, may_pass=may_pass)


def _beliefs(group: Group, members: Sequence[Member]) -> str:
    """Return a text that says what each of these servers is, and whom the Sentinels name as the primary."""
    said = [_belief(group, member) for member in members]
    named: dict[str, list[str]] = {}
    for sentinel in group.live_sentinels:
        named.setdefault(group.believed_primary(sentinel), []).append(sentinel.name)
    said += [f"{first_few(names)} name{'s' * (len(names) == 1)} {primary}" for primary, names in named.items()]
    return "; ".join(said)


def _belief(group: Group, member: Member) -> str:
    """Return a phrase with the server's role and its number of keys."""
    keys = count(member.keys, "key")
    if member.is_primary:
        return f"{member.name} is a primary with {keys} and {count(len(group.replicas_of(member)), 'replica')}"
    if member.is_detached:
        return f"{member.name} has {keys}, and an unfinished repair has stopped its writes"
    followed = group.primary_of(member)
    if followed == UNKNOWN:
        followed = "itself" if follows_itself(member) else ":".join(map(str, member.followed_address))
    return f"{member.name} follows {followed}, with {keys} at offset {member.offset:,}"


def _time_to_reconnect(replicas: Sequence[Member]) -> float:
    """Return the seconds to wait for these replicas to reconnect: three, less the shortest time that a link is down."""
    down_for = (int(each.info.get("master_link_down_since_seconds", 0)) for each in replicas)
    return max(0.0, _RECONNECT - min((seconds if seconds >= 0 else 0) for seconds in down_for))


def _loss_by_sentinel(group: Group) -> str | None:
    """Return a message if Sentinel would promote a replica that may lack another server's writes, or else None.

    Sentinel goes by priority before offset.
    """
    roles = group.roles()
    names = {group.named_in(each, entry) for each in group.live_sentinels for entry in each.candidates}
    candidates = [role for name, role in roles.items() if name in names and role.holding]
    if not (choice := min(candidates, key=lambda role: (role.priority, -role.offset), default=None)):
        return None
    fresher = (role.name for role in roles.values() if role is not choice and not choice.has_all_of(role))
    return next((f"Sentinel will promote {choice.name}, which may lack writes of {name}" for name in fresher), None)


def _time_to_fail_over(group: Group) -> float:
    """Return the seconds that the Sentinels may yet need to promote a replica, or 0 if they cannot, or are overdue."""
    able = [sentinel for sentinel in group.live_sentinels if sentinel.candidates]
    if len(group.live_sentinels) < group.sentinels_needed or not able:
        return 0.0
    entry = able[0].primary
    missed_in = (int(entry["down-after-milliseconds"]) - int(entry["last-ok-ping-reply"])) / 1000
    if group.believed_primary(able[0]) in (member.name for member in group.live):
        missed_in = -_SENTINEL_FAILOVER  # it is a replica, which Sentinel is slow to notice
    is_at_work = any(sentinel.is_failing_over for sentinel in able)
    return _SENTINEL_FAILOVER if is_at_work else max(0.0, missed_in + _SENTINEL_FAILOVER)
