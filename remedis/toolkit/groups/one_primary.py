"""Plans the way from any roles to one primary that all follow. Like the planner, it touches no server."""

from collections.abc import Callable

from remedis.toolkit.groups.planner import (
    Detach,
    Mending,
    Rejoin,
    Role,
    Roles,
    SaveCopy,
    TakeOver,
    cannot_follow,
    chain_of,
    is_kept,
    roles_after,
)


def astray(roles: Roles, primary: str) -> list[Role]:
    """Return the other servers that answer, and that do not follow `primary`, not even through a chain.

    If `primary` is still a replica itself, return all others that answer.
    """
    others = [role for role in roles.values() if role.holding and role.name != primary]
    if roles[primary].primary:
        return others
    return [role for role in others if _root_of(roles, role.name) != primary]


def evident_primary(
    roles: Roles, named: str | None, drawbacks: Callable[[str], tuple[int, ...]] = lambda _: ()
) -> str | None:
    """Return the name of the server that should be the primary, or None if the operator must choose.

    `named` is the choice of most Sentinels. `drawbacks(name)` gives a sort key of what speaks against a server.
    If the group has no primary, the replica with the lowest key wins among those that have every write.
    Otherwise the best primary wins if the Sentinels name it and it has not restarted empty, or if the only servers with
    keys that do not follow it are replicas with its history.
    """
    holders = _holders(roles)
    if not (primaries := [role for role in holders if not role.primary]):
        if any(role.holding and not role.holding.stands_at for role in holders):
            return None  # a repair has detached it, and may have promoted another server since
        freshest = [role for role in holders if all(role is other or role.has_all_of(other) for other in holders)]
        fit = [role for role in freshest if role.priority and not role.diverged]
        return min(fit, key=lambda role: _rank(roles, role, named, drawbacks(role.name))).name if fit else None
    best = min(primaries, key=lambda role: _rank(roles, role, named))
    rivals = [role for role in astray(roles, best.name) if role.keys]
    is_alone = all(role.primary and role.shares_history_with(best) for role in rivals)
    is_named = best.name == named and not has_started_afresh(roles, best)
    return best.name if is_named or is_alone else None


def likeliest_primary(roles: Roles, named: str | None) -> str:
    """Return the name of the server to suggest as the primary, where the operator has to choose.

    One that seems to have restarted empty is left out. Primaries come first, and then `named`, the Sentinels' choice.
    """
    full = [role for role in _holders(roles) if not has_started_afresh(roles, role)]
    return min(full, key=lambda role: (bool(role.primary), _rank(roles, role, named))).name


def plan_one_primary(roles: Roles, primary: str) -> list[Mending]:
    """Return the transitions that make `primary` the only primary, with all other live servers following it.

    First the other primaries' writes are stopped, and the data that `primary` lacks is saved.
    Raise UnsafeChange if a transition would lose data, or a server could not follow `primary`.
    """
    plan: list[Mending] = []
    now = dict(roles)

    def add(*transitions: Mending) -> None:
        """Append the transitions to the plan, and apply them to the roles in `now`. Raise UnsafeChange if unsafe."""
        now.update(roles_after(now, *transitions))
        plan.extend(transitions)

    others = sorted(astray(roles, primary), key=lambda role: (bool(role.primary), -role.offset, role.name))
    for role in others:
        if not role.primary or not is_kept(now, role.name, primary):
            add(Detach(role.name), SaveCopy(role.name, primary))
    plan.sort(key=lambda transition: isinstance(transition, SaveCopy))  # no stray takes writes while another is read
    if roles[primary].primary:
        add(TakeOver(primary))
    # The last of a chain first, while the server above it still has its data.
    for role in sorted(others, key=lambda role: -len(chain_of(now, role.name))):
        if now[role.name].primary != primary:
            add(Rejoin(role.name, primary))
    return plan


def _holders(roles: Roles) -> list[Role]:
    """Return the servers that have keys or, if none has any, all that answer."""
    answering = [role for role in roles.values() if role.holding]
    return [role for role in answering if role.keys] or answering


def has_started_afresh(roles: Roles, role: Role) -> bool:
    """Return whether a server seems to have restarted empty: another, with no shared history, has over twice its keys.

    Sentinels know a primary by its address, so they go on naming it.
    """
    return any(other.keys > 2 * role.keys and not other.shares_history_with(role) for other in roles.values())


def _root_of(roles: Roles, name: str) -> str:
    """Return the server at the top of this one's replication chain, or the first on the way that does not answer.

    A link that is down is followed like any other.
    """
    chain = chain_of(roles, name)
    return next((each for each in chain if not roles[each].holding), chain[-1])


def _rank(roles: Roles, role: Role, named: str | None, drawbacks: tuple[int, ...] = ()) -> tuple[object, ...]:
    """Return a sort key by which the best candidate for primary comes first.

    The order is: it is `named` (the Sentinels' choice), has the most followers, writes a dump that all can load,
    has the lowest `drawbacks` (what speaks against it), the highest offset, the lowest replica-priority.
    """
    outdates = any(cannot_follow(other, role) for other in roles.values())
    followers = sum(_root_of(roles, name) == role.name for name in roles) if not role.primary else 0
    offset = role.offset if role.primary else 0
    return role.name != named, -followers, outdates, drawbacks, -offset, role.priority, role.name
