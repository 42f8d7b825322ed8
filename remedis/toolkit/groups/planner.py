"""Plans for changing roles. Nothing here touches a server, and each transition is checked as it is made."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from remedis.core.errors import Failure


@dataclass(frozen=True)
class Role:
    """One server, as far as a plan cares."""

    name: str
    machine: str
    primary: str | None = None  # None if it is one
    healthy: bool = True  # it answers, and as a replica it has its link
    serves: bool = True  # as a primary: it has slots, or is in no cluster
    promotable: bool = True
    durable: bool = False  # its data would survive a restart without a replica


Roles = Mapping[str, Role]


class Promote(NamedTuple):
    """A replica takes over from its primary, which becomes its replica."""

    replica: str


class Reboot(NamedTuple):
    """A server is restarted."""

    server: str


class Drain(NamedTuple):
    """Primaries give all their slots to the others."""

    primaries: tuple[str, ...]


class Repoint(NamedTuple):
    """A replica gets another primary."""

    replica: str
    primary: str


class Forget(NamedTuple):
    """A node leaves the cluster."""

    node: str


Transition = Promote | Reboot | Drain | Repoint | Forget


class UnsafeChange(Failure):
    """A transition that could lose data, or leave a shard without a primary."""


def replicas_of(roles: Roles, primary: str) -> list[Role]:
    return [role for role in roles.values() if role.primary == primary]


def roles_after(roles: Roles, *transitions: Transition) -> dict[str, Role]:
    """The roles after these transitions. Raises UnsafeChange at the first that must not be made."""
    now = dict(roles)
    for transition in transitions:
        if problem := _obstacle(now, transition):
            raise UnsafeChange(problem)
        now = _apply(now, transition)
        assert all(role.primary in now for role in now.values() if role.primary and role.healthy), transition
        assert primaries_by_machine(now) or not primaries_by_machine(roles), transition
    return now


def require_safe(roles: Roles, *transitions: Transition) -> None:
    roles_after(roles, *transitions)


def _obstacle(roles: Roles, transition: Transition) -> str | None:
    match transition:
        case Promote(replica):
            return _promotion_obstacle(roles, roles[replica])
        case Reboot(server):
            return _restart_obstacle(roles, roles[server])
        case Drain(primaries):
            others = [r for r in roles.values() if not r.primary and r.healthy and r.name not in primaries]
            return None if others else "no primary would be left to take the slots"
        case Repoint(_, primary):
            return None if roles[primary].healthy and not roles[primary].primary else f"{primary} is no live primary"
        case Forget(node):
            return _removal_obstacle(roles, roles[node])


def _promotion_obstacle(roles: Roles, role: Role) -> str | None:
    primary = roles.get(role.primary or "")
    if not primary or primary.primary:
        return f"{role.name} is no direct replica of a primary"
    if not primary.healthy:
        return f"{primary.name} is down, so it cannot hand over what it has acknowledged"
    if not role.healthy:
        return f"{role.name} is down or has no link to {primary.name}"
    return None if role.promotable else f"{role.name} is set never to be promoted"


def _restart_obstacle(roles: Roles, role: Role) -> str | None:
    primary = role.primary or role.name
    shard = [other for other in roles.values() if primary in (other.name, other.primary)]
    if sick := next((other for other in shard if not other.healthy), None):
        return f"{sick.name} is down or not in sync, and only one server of a shard may be away"
    if role.primary or not role.serves:
        return None
    if replicas_of(roles, role.name):
        return f"{role.name} cannot hand over to a replica, and its replicas would copy whatever it comes back with"
    return (
        None if role.durable else f"{role.name} has no replica and saves nothing to disk, so it would come back empty"
    )


def _removal_obstacle(roles: Roles, role: Role) -> str | None:
    if role.serves and not role.primary:
        return f"{role.name} owns slots, and is down. Bring it back, or let a replica take over"
    if role.healthy and role.primary and role.primary in roles and not roles[role.primary].healthy:
        return f"{role.name} may have the last copy of the data of {role.primary}, which is down"
    followers = [replica.name for replica in replicas_of(roles, role.name) if replica.healthy]
    return f"{followers[0]} still follows {role.name}" if followers else None


def _apply(roles: dict[str, Role], transition: Transition) -> dict[str, Role]:
    match transition:
        case Promote(replica):
            old = roles[replica].primary
            shard = [role for role in roles.values() if old in (role.name, role.primary)]
            promoted = replace(roles[replica], primary=None, serves=roles[old or replica].serves)
            return roles | {role.name: replace(role, primary=replica) for role in shard} | {replica: promoted}
        case Drain(primaries):
            return {
                name: replace(role, serves=name not in primaries) if not role.primary and role.healthy else role
                for name, role in roles.items()
            }
        case Repoint(replica, primary):
            return roles | {replica: replace(roles[replica], primary=primary)}
        case Forget(node):
            return {name: role for name, role in roles.items() if name != node}
    return roles


def primaries_by_machine(roles: Roles) -> Counter[str]:
    return Counter(role.machine for role in roles.values() if role.serves and not role.primary)


def successor(roles: Roles, primary: str, avoid: Collection[str] = ()) -> str | None:
    """The replica to promote: on another machine if possible, and there on the one with the fewest primaries."""
    load, here = primaries_by_machine(roles), roles[primary].machine
    fit = [role for role in replicas_of(roles, primary) if role.healthy and role.promotable and role.name not in avoid]
    best = min(fit, key=lambda role: (role.machine == here, load[role.machine], role.name), default=None)
    return best.name if best else None


def plan_step_down(roles: Roles, primaries: Sequence[str], avoid: Collection[str]) -> list[Transition]:
    plan: list[Transition] = []
    for primary in primaries:
        if not (replica := successor(roles_after(roles, *plan), primary, avoid)):
            if successor(roles, primary):
                raise UnsafeChange(
                    f"{primary} and its replicas are all selected. Name the primary alone with --limit, or give --to"
                )
            raise UnsafeChange(f"{primary} has no healthy replica to hand over to")
        plan.append(Promote(replica))
    require_safe(roles, *plan)
    return plan


def plan_spread(roles: Roles) -> list[Transition]:
    """As even as the places of the replicas allow. A primary may have to move on, to make room for another."""
    now = dict(roles)
    while failovers := _evening_chain(now):
        now = roles_after(now, *failovers)
    # One failover for each shard is enough, however often the search has moved it.
    plan: list[Transition] = [Promote(name) for name in sorted(now) if roles[name].primary and not now[name].primary]
    require_safe(roles, *plan)
    return plan


def _evening_chain(roles: Roles) -> list[Promote]:
    """Failovers that together take one primary from a machine to one that has at least two fewer."""
    load = primaries_by_machine(roles)
    moves: dict[str, list[Role]] = defaultdict(list)  # by machine: the replicas that its primaries could hand over to
    for role in sorted(roles.values(), key=lambda role: role.name):
        if role.primary and not _promotion_obstacle(roles, role) and roles[role.primary].serves:
            moves[roles[role.primary].machine].append(role)
    for start in sorted(load, key=lambda machine: (-load[machine], machine)):
        chains: dict[str, list[Promote]] = {start: []}
        for machine in (queue := [start]):
            if load[machine] <= load[start] - 2:
                return chains[machine]
            for replica in moves[machine]:
                if replica.machine not in chains:
                    chains[replica.machine] = [*chains[machine], Promote(replica.name)]
                    queue.append(replica.machine)
    return []


def plan_restart(roles: Roles, names: Collection[str], *, fail_back: bool) -> list[Transition]:
    """Replicas first. With `fail_back`, for clients that know one address, each primary gets its role back."""
    plan: list[Transition] = [Reboot(name) for name in sorted(names) if roles[name].primary]
    for name in sorted(name for name in names if not roles[name].primary):
        if roles[name].serves and (replica := successor(roles_after(roles, *plan), name)):
            plan += [Promote(replica), Reboot(name), *([Promote(name)] if fail_back else [])]
        else:
            plan.append(Reboot(name))
    require_safe(roles, *plan)
    return plan


def plan_removal(roles: Roles, names: Collection[str]) -> list[Transition]:
    """A shard lives on in a replica that stays. One that has none gives its slots away."""
    owners = [name for name in sorted(names) if roles[name].serves and not roles[name].primary and roles[name].healthy]
    drained = tuple(name for name in owners if not successor(roles, name, names))
    plan: list[Transition] = [Drain(drained)] if drained else []
    plan += plan_step_down(roles_after(roles, *plan), [name for name in owners if name not in drained], names)
    for role in list(roles_after(roles, *plan).values()):
        if role.primary in names and role.name not in names and role.healthy:
            plan.append(Repoint(role.name, _neediest_primary(roles_after(roles, *plan), role, names)))
    now = roles_after(roles, *plan)
    plan += [Forget(name) for name in sorted(names, key=lambda name: (not now[name].primary, name))]
    require_safe(roles, *plan)
    return plan


def _neediest_primary(roles: Roles, replica: Role, leaving: Collection[str]) -> str:
    def need(primary: Role) -> tuple[int, bool, str]:
        staying = [role for role in replicas_of(roles, primary.name) if role.name not in leaving]
        return len(staying), primary.machine == replica.machine, primary.name

    owners = [r for r in roles.values() if r.serves and r.healthy and not r.primary and r.name not in leaving]
    if not owners:
        raise UnsafeChange(f"no live primary would be left for {replica.name}")
    return min(owners, key=need).name
