"""The user in between: one that lets in the clients of both the old user and the new."""

from remedis.toolkit.config.logins import User
from remedis.toolkit.config.rights import whole_rules
from remedis.toolkit.config.users import ServerUsers


def widened(old: User | None, new: User | None, users: ServerUsers) -> User | None:
    """Return an interim user with the passwords and rights of both the old user and the new one.

    If the new one is missing or off, return the old one, if any. If nobody can log in as the old one, return the new.
    """
    if not (new and new.enabled):
        return old or new
    if not (old and old.enabled and old.passwords):
        return new
    is_open = [user.passwords for user in (old, new) if user.is_open]
    return User(True, is_open[0] if is_open else old.passwords | new.passwords, _both(old, new, users))


def _both(old: User, new: User, users: ServerUsers) -> list[str]:
    """Return ACL rules that allow all that either user may do. Before Redis 7.0 they can allow more."""
    had, gets = users.rights(old), users.rights(new)
    if not gets.lacks(had):
        return new.rights
    if not had.lacks(gets):
        return old.rights
    if users.member.server.release.version < (7,):  # no selectors, so the commands of both get the keys of both
        return [*new.rights, *gets.lacks(had)] if gets.selectors[0].all_commands else [*old.rights, *had.lacks(gets)]
    rules = [rule for rule in whole_rules(new.rights) if not rule.endswith("sanitize-payload")]
    first = f"({' '.join(rule for rule in rules if rule[0] != '(')})"
    return [*old.rights, *" ".join([first, *(rule for rule in rules if rule[0] == "(")]).split()]
