"""Plans for changing roles. Nothing here touches a server, and each transition is checked as it is made.

Two things hold after every transition. At most one server takes a shard's writes. And a server becomes a primary only
if it has all that the last one has acknowledged. Where a group is broken, no server gets a second primary beside it,
and none is overwritten unless its data is on the primary or in an archive.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from remedis.core.errors import Failure
from remedis.core.text import first_few
from remedis.server.info import Release
from remedis.toolkit.groups.versions import can_load, may_skip_commands

UNKNOWN = "?"  # the primary of a replica that follows no member


@dataclass(frozen=True)
class Holding:
    """The data of a server that answers. A position is a replication id and an offset."""

    keys: int
    reached: tuple[tuple[str, int], ...]  # it has all writes up to these positions: its own, and its last history's end
    # Its data is just that of each of these. A primary has none, since it may have writes that no offset counts.
    stands_at: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Role:
    """One member, as far as a plan cares."""

    name: str
    machine: str
    primary: str | None = None  # the server that it follows; None if it is a primary
    healthy: bool = True  # it answers, and as a replica it has its link
    serves: bool = True  # as a primary: it has slots, or is in no cluster
    shard: str = ""  # the same for all that hold the same keys
    priority: int = 100  # a lower one is promoted first, and 0 never
    diverged: bool = False  # it may lack writes that its offset says it has
    durable: bool = False  # its data would survive a restart without a replica
    release: Release | None = None
    next_release: Release | None = None  # after a restart, where that is another one
    holding: Holding | None = None
    saved: bool = False  # what the primary lacks of its data is in an archive

    @property
    def keys(self) -> int:
        """Its number of keys, or 0 if it does not answer."""
        return self.holding.keys if self.holding else 0

    @property
    def offset(self) -> int:
        """Its replication offset, or 0 if it does not answer."""
        return self.holding.reached[0][1] if self.holding else 0

    def has_all_of(self, other: "Role") -> bool:
        """Return whether replication ids and offsets show that this server has every write of `other`.

        It is always True if `other` has no keys, or does not answer.
        """
        if not (other.keys and self.keys and self.holding and other.holding):
            return not other.keys
        reached = dict(self.holding.reached)
        return not self.diverged and any(
            offset <= reached.get(history, -1) for history, offset in other.holding.stands_at
        )

    def shares_history_with(self, other: "Role") -> bool:
        """Return whether both answer, and have a replication id in common."""
        return bool(self.holding and other.holding and dict(self.holding.reached).keys() & dict(other.holding.reached))


Roles = Mapping[str, Role]


@dataclass(frozen=True)
class Promote:
    """A replica takes over from its primary, which becomes its replica."""

    replica: str
    leaving: Collection[str] = ()  # those that are restarted or removed next, and so need not be able to follow it


@dataclass(frozen=True)
class Repoint:
    """A replica gets another primary."""

    replica: str
    primary: str


@dataclass(frozen=True)
class Reboot:
    """A server is restarted."""

    server: str


@dataclass(frozen=True)
class Resync:
    """A replica gets all its data anew."""

    replica: str


@dataclass(frozen=True)
class Reinstate:
    """A primary whose hand-over is stuck goes on as it was."""

    primary: str


@dataclass(frozen=True)
class Drain:
    """Primaries give all their slots to the others."""

    primaries: tuple[str, ...]


@dataclass(frozen=True)
class Forget:
    """A node leaves the cluster."""

    node: str


@dataclass(frozen=True)
class Detach:
    """A server keeps its data, and takes no more writes from clients or from a primary."""

    server: str


@dataclass(frozen=True)
class SaveCopy:
    """What a detached server alone holds, or holds otherwise than the primary, goes to an archive."""

    server: str
    primary: str


@dataclass(frozen=True)
class TakeOver:
    """A replica becomes the primary of a group that has none."""

    server: str


@dataclass(frozen=True)
class Rejoin:
    """A server of a broken group follows the primary, whose data replaces its own."""

    server: str
    primary: str


Mending = Detach | SaveCopy | TakeOver | Rejoin
Transition = Promote | Repoint | Reboot | Resync | Reinstate | Drain | Forget | Mending


class UnsafeChange(Failure):
    """A transition that could lose data, or leave a shard without a primary."""


def replicas_of(roles: Roles, primary: str) -> list[Role]:
    """Return the servers that follow this one directly."""
    return [role for role in roles.values() if role.primary == primary]


def shard_of(roles: Roles, name: str) -> list[Role]:
    """Return all servers of this one's shard, itself included."""
    return [role for role in roles.values() if role.shard == roles[name].shard]


def roles_after(roles: Roles, *transitions: Transition) -> dict[str, Role]:
    """Return the roles after these transitions. Raise UnsafeChange at the first that must not be made."""
    now = dict(roles)
    for transition in transitions:
        if problem := obstacle_to(now, transition):
            raise UnsafeChange(problem)
        before = now
        now = _apply(now, transition)
        _check_invariants(before, now, transition)
    return now


def require_safe(roles: Roles, *transitions: Transition) -> None:
    """Raise UnsafeChange unless these transitions can be made one after another."""
    roles_after(roles, *transitions)


def _check_invariants(before: Roles, after: Roles, transition: Transition) -> None:
    """Assert that a transition adds no second primary.

    Unless it is a Mending, also assert that it loses no writes and leaves a primary.
    """
    if isinstance(transition, Mending):
        serving = [sum(bool(role.holding and not role.primary) for role in roles.values()) for roles in (before, after)]
        assert serving[1] <= max(1, serving[0]), f"{transition} gives the group another primary"
        return
    earlier = Counter(role.shard for role in before.values() if not role.primary)
    for shard, primaries in Counter(role.shard for role in after.values() if not role.primary).items():
        assert primaries <= max(1, earlier[shard]), f"{transition} gives a shard a second primary"
    for role in after.values():
        was = before[role.name]
        if was.primary and not role.primary and not isinstance(transition, Reinstate):
            last = before[was.primary]
            has_all_writes = was.healthy and not was.diverged and last.healthy and not last.primary
            assert has_all_writes, f"{transition} loses writes"
    assert primaries_by_machine(after) or not primaries_by_machine(before), f"{transition} leaves no primary"


def obstacle_to(roles: Roles, transition: Transition) -> str | None:
    """Return why a transition is unsafe with these roles, such as lost writes or a second primary, or None."""
    if isinstance(transition, Mending):
        return _mending_obstacle(roles, transition)
    match transition:
        case Promote(replica, leaving):
            return _promotion_obstacle(roles, roles[replica], leaving)
        case Repoint(replica, primary):
            is_live_primary = roles[primary].healthy and not roles[primary].primary
            return cannot_follow(roles[replica], roles[primary]) if is_live_primary else f"{primary} is no live primary"
        case Reboot(server):
            return _restart_obstacle(roles, roles[server])
        case Resync(replica):
            source = roles.get(roles[replica].primary or "")
            return cannot_follow(roles[replica], source) if source and source.healthy else f"{replica} has no primary"
        case Reinstate(primary):
            others = [role.name for role in shard_of(roles, primary) if not role.primary and role.name != primary]
            return f"{others[0]} has taken over from {primary}" if others else None
        case Drain(primaries):
            left = [role for role in roles.values() if not role.primary and role.healthy and role.name not in primaries]
            return None if left else "no primary would be left to take the slots"
        case Forget(node):
            return _removal_obstacle(roles, roles[node])


def _mending_obstacle(roles: Roles, transition: Mending) -> str | None:
    """Return why a Detach, SaveCopy, TakeOver or Rejoin is unsafe now, or None.

    Detach needs a server that answers, and SaveCopy one that takes no writes. TakeOver needs a group without a
    primary, and Rejoin a live primary. Neither of these two may overwrite data that is kept nowhere else.
    """
    match transition:
        case Detach(server):
            return None if roles[server].holding else f"{server} does not answer"
        case SaveCopy(server, _):
            return None if roles[server].primary else f"{server} still takes writes"
        case TakeOver(server):
            if rival := next((role.name for role in roles.values() if role.holding and not role.primary), None):
                return f"{rival} is a primary already"
            others = (role for role in roles.values() if role.holding and role.name != server)
            return next(filter(None, (_overwriting_obstacle(roles, role, roles[server]) for role in others)), None)
        case Rejoin(server, primary):
            if roles[primary].primary or not roles[primary].holding:
                return f"{primary} is no live primary"
            return _overwriting_obstacle(roles, roles[server], roles[primary])


def _overwriting_obstacle(roles: Roles, role: Role, primary: Role) -> str | None:
    """Return why a server must not sync from this primary: it would lose data, or could not load the dump."""
    if role.keys and not primary.keys:
        return f"{primary.name} is empty, and {role.name} has data. Name a server that has data with --to"
    if not is_kept(roles, role.name, primary.name):
        return f"{role.name} may hold writes that {primary.name} lacks"
    if not cannot_follow(role, primary):
        return None
    ways = [f"give --to {role.name} --archive FILE, which saves what only {primary.name} holds"] if role.keys else []
    if not (role.saved and role.keys):
        ways.append(f"stop {role.name} until it has a release that can, and give --accept-loss")
    return (
        f"{role.name} ({role.release}) cannot load the dump of {primary.name} ({primary.release}), so it could not "
        f"follow it. To go on, {'; or '.join(ways)}"
    )


def is_kept(roles: Roles, name: str, primary: str) -> bool:
    """Return whether all data of the server `name` is on `primary`, or on a server whose differences are archived.

    A linked replica is judged by the server that it mirrors.
    """
    source = roles[source_of(roles, name)]
    keepers = [role for role in roles.values() if role.saved or role.name == primary]
    return source in keepers or any(keeper.has_all_of(source) for keeper in keepers)


def source_of(roles: Roles, name: str) -> str:
    """Return the name of the server that this one mirrors: the first primary or archived server up its chain.

    Return `name` itself if it is such a server, or if a link on the way is down.
    """
    for role in (roles[each] for each in chain_of(roles, name)):
        if role.saved or (role.holding and not role.primary):
            return role.name
        if not role.healthy:
            break
    return name


def _promotion_obstacle(roles: Roles, role: Role, leaving: Collection[str]) -> str | None:
    """Return why a replica cannot take over from its primary without a loss, or None.

    The servers in `leaving` are restarted or removed next, and so need not be able to follow it.
    """
    primary = roles.get(role.primary or "")
    if not primary or primary.primary:
        return f"{role.name} is no direct replica of a primary"
    if len(primaries := [each.name for each in shard_of(roles, role.name) if not each.primary]) > 1:
        return f"{first_few(primaries)} are all primaries of this data, and each may have writes that the others lack"
    if not primary.healthy:
        return f"{primary.name} is down, so it cannot hand over what it has acknowledged"
    if not role.healthy:
        return f"{role.name} is down or has no link to {primary.name}"
    if not role.priority:
        return f"{role.name} is set never to be promoted"
    if role.diverged:
        return (
            f"{role.name} may have skipped commands of its primary, and so lack writes. `remedis restart --limit "
            f"{role.name}` gives it a full sync"
        )
    staying = [each for each in (primary, *replicas_of(roles, primary.name)) if each.name not in leaving]
    return next(filter(None, (cannot_follow(each, role) for each in staying)), None)


def cannot_follow(replica: Role, primary: Role) -> str | None:
    """Return why the replica's release cannot load the primary's dump. None if it can, or if a release is unknown."""
    if not (replica.release and primary.release) or can_load(replica.release, primary.release):
        return None
    return (
        f"{replica.name} ({replica.release}) cannot load the dump of {primary.name} ({primary.release}), so it could "
        f"not follow it. Install a release on {replica.name} that can, and use `remedis restart`"
    )


def _restart_obstacle(roles: Roles, role: Role) -> str | None:
    """Return why a restart of this server would cost data or service, or None.

    The causes are: a server of its shard is unhealthy, the installed release breaks loading or replication, or it is
    a serving primary that has replicas or saves nothing to disk.
    """
    if sick := next((other for other in shard_of(roles, role.name) if not other.healthy), None):
        return f"{sick.name} is down or not in sync, and only one server of a shard may be away"
    restarted = _restarted(role)
    if role.release and restarted.release and not can_load(restarted.release, role.release):
        return f"{role.name} would come back as {restarted.release}, which cannot load the data of {role.release}"
    if role.primary:
        if role.primary not in roles:
            return f"{role.name} follows a server that remedis cannot find; list that one in the inventory"
        pairs = [(restarted, roles[role.primary]), *((each, restarted) for each in replicas_of(roles, role.name))]
        return next(filter(None, (cannot_follow(*pair) for pair in pairs)), None)
    if not role.serves:
        return None
    if replicas_of(roles, role.name):
        return f"{role.name} cannot hand over to a replica, and its replicas would copy whatever it comes back with"
    if not role.durable:
        return f"{role.name} has no replica and saves nothing to disk, so it would come back empty"
    return None


def _removal_obstacle(roles: Roles, role: Role) -> str | None:
    """Return why a node cannot leave its cluster, or None.

    It cannot while it owns slots, has a healthy replica, or may hold the last copy of a dead primary's data.
    """
    if role.serves and not role.primary:
        return f"{role.name} owns slots, and is down. Bring it back, or let a replica take over"
    if role.healthy and role.primary and role.primary in roles and not roles[role.primary].healthy:
        return f"{role.name} may have the last copy of the data of {role.primary}, which is down"
    followers = [replica.name for replica in replicas_of(roles, role.name) if replica.healthy]
    return f"{followers[0]} still follows {role.name}" if followers else None


def _apply(roles: dict[str, Role], transition: Transition) -> dict[str, Role]:
    """Return the roles after one transition, without checking that it is safe."""
    changed: list[Role]
    match transition:
        case Promote(replica, _):
            old = roles[roles[replica].primary or ""]
            changed = [replace(old, primary=replica), replace(roles[replica], primary=None, serves=old.serves)]
        case Repoint(replica, primary):
            changed = [replace(roles[replica], primary=primary, shard=roles[primary].shard)]
        case Reboot(server):
            changed = [replace(_restarted(roles[server]), diverged=needs_full_sync(roles, server))]
        case Resync(replica):
            changed = [replace(roles[replica], diverged=False)]
        case Reinstate(primary):
            changed = [replace(role, healthy=role.release is not None) for role in shard_of(roles, primary)]
            changed.append(replace(roles[primary], primary=None, healthy=True))
        case Drain(primaries):
            live = [role for role in roles.values() if not role.primary and role.healthy]
            changed = [replace(role, serves=role.name not in primaries) for role in live]
        case Forget(node):
            return {name: role for name, role in roles.items() if name != node}
        case _:
            changed = _mended(roles, transition)
    return roles | {role.name: role for role in changed}


def _mended(roles: Roles, transition: Mending) -> list[Role]:
    """Return only the roles that this transition changes, as they are afterwards."""
    match transition:
        case Detach(server):
            changed = [replace(roles[server], primary=UNKNOWN, healthy=False)]
        case SaveCopy(server, _):
            changed = [replace(roles[server], saved=True)]
        case TakeOver(server):
            changed = [replace(role, healthy=bool(role.holding)) for role in replicas_of(roles, server)]
            changed.append(replace(roles[server], primary=None, healthy=True))
        case Rejoin(server, primary):
            changed = [replace(roles[server], primary=primary, healthy=True, diverged=False)]
    return changed


def _restarted(role: Role) -> Role:
    """Return the role as it is after a restart, with the release that is installed."""
    return replace(role, release=role.next_release or role.release, next_release=None)


def needs_full_sync(roles: Roles, name: str) -> bool:
    """Return whether a replica may have skipped commands, and so needs a full sync after a restart.

    It may if it is marked `diverged`, or if its primary's release has commands that its own lacks.
    A restart from its own dump would keep those gaps.
    """
    role = roles[name]
    newer = (
        role.release and other.release and may_skip_commands(role.release, other.release)
        for other in shard_of(roles, name)
        if not other.primary
    )
    return bool(role.primary) and (role.diverged or any(newer))


def primaries_by_machine(roles: Roles) -> Counter[str]:
    """Return how many primaries that serve keys are on each machine."""
    return Counter(role.machine for role in roles.values() if role.serves and not role.primary)


def successor(roles: Roles, primary: str, avoid: Collection[str] = (), leaving: Collection[str] = ()) -> str | None:
    """Return the best healthy replica to promote, or None. It is never one in `avoid`, or one with priority 0.

    The order is: can take over safely, priority, on another machine, fewest primaries on its machine.
    The servers in `leaving` are restarted or removed next, and so need not be able to follow it.
    """
    load = primaries_by_machine(roles)
    here = roles[primary].machine

    def rank(role: Role) -> tuple[bool, int, bool, int, str]:
        """Return a sort key by which the best replica to promote comes first."""
        is_unfit = bool(_promotion_obstacle(roles, role, leaving))
        return is_unfit, role.priority, role.machine == here, load[role.machine], role.name

    able = [role for role in replicas_of(roles, primary) if role.healthy and role.priority and role.name not in avoid]
    return min(able, key=rank).name if able else None


def plan_promotion(roles: Roles, replica: str, leaving: Collection[str] = ()) -> list[Transition]:
    """Return the transitions that promote a replica, and repoint the old primary's other direct replicas to it.

    The servers in `leaving` are restarted or removed next, and so are not repointed.
    Raise UnsafeChange if the promotion is unsafe, or if one of the others cannot follow the new primary.
    """
    siblings = [role.name for role in replicas_of(roles, roles[replica].primary or UNKNOWN) if role.name != replica]
    promotion = Promote(replica, tuple(leaving))
    return [promotion, *plan_regrouping(roles_after(roles, promotion), set(siblings) - set(leaving))]


def plan_regrouping(roles: Roles, names: Collection[str]) -> list[Transition]:
    """Return a Repoint for each replica in `names` that answers, and does not follow its shard's primary directly.

    Raise UnsafeChange if one cannot follow that primary.
    """
    plan: list[Transition] = []
    for role in (roles[name] for name in sorted(names) if name in roles):
        primaries = [other.name for other in shard_of(roles, role.name) if not other.primary]
        if role.release is not None or role.healthy:  # it answers
            plan += [Repoint(role.name, name) for name in primaries[:1] if role.primary not in (None, name)]
    require_safe(roles, *plan)
    return plan


def choose_successors(roles: Roles, primaries: Sequence[str], avoid: Collection[str]) -> dict[str, str]:
    """Return the replica to promote for each primary, never one in `avoid`. Raise UnsafeChange if one has none fit."""
    chosen: dict[str, str] = {}
    for primary in primaries:
        if not (replica := successor(roles, primary, avoid)):
            if successor(roles, primary):
                raise UnsafeChange(
                    f"{primary} and its replicas are all selected. Name the primary alone with --limit, or give --to"
                )
            raise UnsafeChange(f"{primary} has no healthy replica to hand over to")
        chosen[primary] = replica
        roles = roles_after(roles, *plan_promotion(roles, replica))
    return chosen


def plan_spread(roles: Roles) -> dict[str, str]:
    """Return the failovers that even out the primaries over the machines, as a map of each primary to its successor.

    The result is only as even as the places of the replicas allow.
    """
    now = dict(roles)
    while replicas := _evening_chain(now):
        for replica in replicas:
            now = roles_after(now, *plan_promotion(now, replica))
    # One failover for each shard is enough, however often the search has moved it.
    return {role.primary: name for name, role in sorted(roles.items()) if role.primary and not now[name].primary}


def _evening_chain(roles: Roles) -> list[str]:
    """Return replicas whose promotions together take one primary from a machine to one with at least two fewer.

    The list is empty if there are no such replicas.
    """
    load = primaries_by_machine(roles)
    moves: dict[str, list[Role]] = defaultdict(list)  # by machine: the replicas that its primaries could hand over to
    for role in sorted(roles.values(), key=lambda role: role.name):
        if role.primary and not _promotion_obstacle(roles, role, ()) and roles[role.primary].serves:
            moves[roles[role.primary].machine].append(role)
    for start in sorted(load, key=lambda machine: (-load[machine], machine)):
        chains: dict[str, list[str]] = {start: []}
        for machine in (queue := [start]):
            if load[machine] <= load[start] - 2:
                return chains[machine]
            for replica in moves[machine]:
                if replica.machine not in chains:
                    chains[replica.machine] = [*chains[machine], replica.name]
                    queue.append(replica.machine)
    return []


def plan_restart(roles: Roles, names: Collection[str]) -> list[Transition]:
    """Return the transitions that restart these servers: replicas first, from the bottom of a chain up.

    A primary first hands over to a replica, if it has one. A replica that may lack writes then gets a full sync.
    Raise UnsafeChange if a restart would cost data or service.
    """
    plan: list[Transition] = []
    now = dict(roles)

    def add(*transitions: Transition) -> None:
        """Append the transitions to the plan, and apply them to the roles in `now`. Raise UnsafeChange if unsafe."""
        now.update(roles_after(now, *transitions))
        plan.extend(transitions)

    for name in sorted(names, key=lambda name: (-_depth(roles, name), name)):
        is_serving = now[name].serves and not now[name].primary
        stand_in = successor(now, name, leaving=[name]) if is_serving else None
        if stand_in:
            add(*plan_promotion(now, stand_in, [name]))
        add(Reboot(name))
        if now[name].diverged:
            add(Resync(name))
    return plan


def _depth(roles: Roles, name: str) -> int:
    """Return how many replication links lie between a server and the top of its chain: 0 for a primary."""
    return len(chain_of(roles, name)) - 1


def chain_of(roles: Roles, name: str) -> list[str]:
    """Return the server `name`, the one that it follows, and so on up to the top of its replication chain.

    If the servers follow each other in a ring, each is listed once.
    """
    chain = [name]
    while (above := roles[chain[-1]].primary) and above in roles and above not in chain:
        chain.append(above)
    return chain


def plan_removal(roles: Roles, names: Collection[str]) -> list[Transition]:
    """Return the transitions that take these nodes out of a cluster. Raise UnsafeChange if that is not safe.

    A primary hands over to a replica that stays, or else is drained. Replicas that stay get a primary that stays.
    """
    owners = [name for name in sorted(names) if roles[name].serves and not roles[name].primary and roles[name].healthy]
    drained = tuple(name for name in owners if not successor(roles, name, names))
    plan: list[Transition] = [Drain(drained)] if drained else []
    for name in (name for name in owners if name not in drained):
        now = roles_after(roles, *plan)
        plan += plan_promotion(now, successor(now, name, names, names) or "", names)
    for role in list(roles_after(roles, *plan).values()):
        if role.primary in names and role.name not in names and role.healthy:
            plan.append(Repoint(role.name, _neediest_primary(roles_after(roles, *plan), role, names)))
    now = roles_after(roles, *plan)
    plan += [Forget(name) for name in sorted(names, key=lambda name: (-_depth(now, name), name))]
    require_safe(roles, *plan)
    return plan


def _neediest_primary(roles: Roles, replica: Role, leaving: Collection[str]) -> str:
    """Return the primary, not in `leaving`, that has the fewest replicas. Raise UnsafeChange if there is none.

    A primary whose dump `replica` can load comes first.
    """

    def need(primary: Role) -> tuple[bool, int, bool, str]:
        """Return a sort key that prefers a primary the replica can follow, with few replicas, on another machine."""
        staying = [role for role in replicas_of(roles, primary.name) if role.name not in leaving]
        return bool(cannot_follow(replica, primary)), len(staying), primary.machine == replica.machine, primary.name

    owners = [r for r in roles.values() if r.serves and r.healthy and not r.primary and r.name not in leaving]
    if not owners:
        raise UnsafeChange(f"no live primary would be left for {replica.name}")
    return min(owners, key=need).name
