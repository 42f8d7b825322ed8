"""The settings that hold logins, and the refusal of one that a replica or a Sentinel would not survive."""

from collections.abc import Mapping

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.server.conf import canonical
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import guard
from remedis.toolkit.config.goals import Goal, goals_for
from remedis.toolkit.config.logins import DEFAULT_USER, live_users
from remedis.toolkit.config.risks import password_hash
from remedis.toolkit.groups.lockouts import LOGIN_SETTINGS, LoginChange, lockouts
from remedis.toolkit.groups.survey import look


def require_no_lockout(context: PlanContext, unmet: list[Goal], asked: Mapping[str, str], *, only: bool) -> None:
    """Raise Failure if the login settings among the `unmet` goals would lock out a replica or a Sentinel.

    Also raise it for a requirepass where the default user has several passwords, since it would drop them all.
    The group is judged as the whole run would leave it, so that all its servers refuse or none does.
    `asked` and `only` are --set and --only, from which the goals of the other servers follow.
    """
    if not (own := _login_settings(unmet)):
        return
    can_list = "requirepass" in own and context.server.attempt("ACL", "LIST")
    if can_list and len(live_users(context.server, context.host.name)[DEFAULT_USER].passwords) > 1:
        raise Failure(
            "the default user has several passwords, as during a rotation, and requirepass would leave only one. "
            "Nothing was changed. Drop a password with `remedis rotate --finish` or `remedis users`"
        )

    def change_of(host: Host) -> LoginChange:
        """Return the login settings, such as requirepass and masterauth, that this run is to give a host."""
        return LoginChange(settings=_login_settings([g for g in goals_for(host, asked) if not only or g.name in asked]))

    group = look(context)
    changes = {name: change_of(context.selected[name]) for name in group.members.keys() & context.selected.keys()}
    changes[context.host.name] = LoginChange(settings=own)
    if lockout := next(lockouts(context, group, changes), None):
        raise Failure(
            f"{lockout}. Nothing was changed. `remedis rotate` changes the password of a whole group, with no "
            "failed login"
        )


def current_requirepass(server: ReadOnlyServer) -> str | None:
    """Return requirepass, or None if an ACL rule has taken that password from the default user.

    CONFIG GET still shows such a password.
    """
    password, listed = server.setting("requirepass"), server.attempt("ACL", "LIST")
    if password and listed:
        return password if f"#{password_hash(password)}" in guard.live_rules(server)["default"] else None
    return password


def _login_settings(goals: list[Goal]) -> dict[str, str]:
    """Return the goals' values for login settings, such as requirepass and masterauth, by canonical name."""
    return {canonical(goal.name): goal.value for goal in goals if canonical(goal.name) in LOGIN_SETTINGS}
