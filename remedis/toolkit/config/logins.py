"""Who can log in to a server: now, and after a restart. Users and passwords do not replicate."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from remedis.core.errors import CommandError, Failure
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import guard
from remedis.toolkit.config.risks import password_hash

DEFAULT_USER = "default"
_ANY_PASSWORD = "nopass"
_COVERED_BY = {"+": "+@all", "~": "~*", "%": "~*", "&": "&*"}
_SYNONYMS = {"allkeys": "~*", "allchannels": "&*", "allcommands": "+@all", "nocommands": "-@all"}
# The first characters of the rules that each of these takes away.
_CLEARS = {"reset": "~%&+-", "resetkeys": "~%", "resetchannels": "&", "+@all": "+-", "-@all": "+-"}


@dataclass
class User:
    """One ACL user. `passwords` holds hashes, or else `nopass` alone."""

    enabled: bool = False
    passwords: set[str] = field(default_factory=set)
    rights: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, rules: Iterable[str]) -> "User":
        """Return the user that these ACL rules make."""
        user = cls()
        for rule in rules:
            word = rule.lower()
            if word in ("on", "off"):
                user.enabled = word == "on"
            elif word in ("reset", "resetpass", _ANY_PASSWORD):
                user.passwords = {word} & {_ANY_PASSWORD}
                user.enabled &= word != "reset"
                user.rights += [word] * (word == "reset")
            elif rule[:1] in (">", "#"):
                user.passwords -= {_ANY_PASSWORD}
                user.passwords.add(password_hash(rule[1:]) if rule[0] == ">" else rule[1:])
            elif rule[:1] in ("<", "!"):
                user.passwords.discard(password_hash(rule[1:]) if rule[0] == "<" else rule[1:])
            else:
                user.rights.append(rule)
        return user

    @classmethod
    def with_password(cls, password: str | None) -> "User":
        """Return the default user as `requirepass` makes it."""
        return cls.of(["on", f">{password}" if password else _ANY_PASSWORD, "~*", "&*", "+@all"])

    @property
    def is_open(self) -> bool:
        """Whether it takes any password, and none."""
        return _ANY_PASSWORD in self.passwords

    def rules(self) -> list[str]:
        """Return the ACL rules that make a new user this one. Its passwords are there as hashes."""
        since_reset = self.rights[max((n + 1 for n, rule in enumerate(self.rights) if rule == "reset"), default=0) :]
        passwords = [each if each == _ANY_PASSWORD else f"#{each}" for each in sorted(self.passwords)]
        return ["on" if self.enabled else "off", *passwords, *since_reset]


Users = Mapping[str, User]


def live_users(server: ReadOnlyServer, name: str) -> Users:
    try:
        return {user: User.of(rules) for user, rules in guard.live_rules(server).items()}
    except CommandError as refusal:
        if not refusal.forbidden:
            raise
        raise Failure(
            f"cannot tell who could still log in afterwards, since {name} refuses ACL LIST: {refusal}"
        ) from None


def lost_logins(before: Users, after: Users, *, with_rights: bool) -> Iterator[str]:
    """Yield what a client that works with the first users would miss with the second.

    Releases spell the same rights differently, so compare those only within one release.
    """
    for name, user in before.items():
        if not (user.enabled and user.passwords):
            continue
        other = after.get(name)
        if not (other and other.enabled):
            yield f"the user {name}"
        elif user.passwords - other.passwords:
            is_open = _ANY_PASSWORD in user.passwords
            yield f"the login of {name} without a password" if is_open else f"a password of the user {name}"
        elif with_rights and (rule := next(_lost_rights(user, other), None)):
            yield f"the right {rule} of the user {name}"


def _lost_rights(user: User, other: User) -> Iterator[str]:
    for rule in user.rights:
        if rule[0] in _COVERED_BY and not {rule, _COVERED_BY[rule[0]]} & set(other.rights):
            yield rule
    if "+@all" in user.rights:
        yield from (f"+{rule[1:]}" for rule in other.rights if rule[0] == "-" and rule not in user.rights)


def unsaved_rights(server: ReadOnlyServer, live: Users, saved: Users) -> Iterator[str]:
    """Yield the rights that a server's users have now, and that its files would not give them.

    Before 7.2 a server lists rights to commands in words of its own, so those cannot be compared. Nor can selectors.
    """
    kinds = "~%&+-" if server.release.version >= (7, 2) else "~%&"
    given = ["&*"] if server.setting("acl-pubsub-default") == "allchannels" else []
    for name, user in live.items():
        if user.enabled and user.passwords and name in saved:
            now, then = (
                User(rights=[rule for rule in _as_listed(each.rights, given) if rule[0] in kinds])
                for each in (user, saved[name])
            )
            if rule := next(_lost_rights(now, then), None):
                yield f"the right {rule} of the user {name}"


def _as_listed(rules: Iterable[str], given: list[str]) -> list[str]:
    """Return the rules that are left in force, as ACL LIST spells them. A new user starts with the `given` ones."""
    kept = list(given)
    for written in re.sub(r" \(.*?\)(?= |$)", "", " " + " ".join(rules)).split():
        rule = written if written[0] in "~%&" else _SYNONYMS.get(written.lower(), written.lower())
        if rule[0] == "%":
            access, _, pattern = rule[1:].partition("~")
            other = f"%{'W' if access.upper() == 'R' else 'R'}~{pattern}"
            rule = f"~{pattern}" if len(access) > 1 or other in kept else f"%{access.upper()}~{pattern}"
        kept = [old for old in kept if old[0] not in _CLEARS.get(rule, "")]
        if rule[0] in "+-":
            kept = [old for old in kept if old[0] not in "+-" or rule[1:] not in (old[1:], old[1:].partition("|")[0])]
        kept += given if rule == "reset" else [rule]
    return kept


def refused_login(users: Users, username: str | None, password: str | None) -> str | None:
    """Return what keeps a replica with this masteruser and masterauth from logging in, if anything does."""
    name = (password and username) or DEFAULT_USER
    user = users.get(name)
    is_open = bool(user and user.enabled and _ANY_PASSWORD in user.passwords)
    if not password:
        return None if is_open else "it has no masterauth"
    if is_open:
        return None if username else "it has a masterauth, and the other wants no password"
    if user and user.enabled and password_hash(password) in user.passwords:
        return None
    if not username and not (user and user.enabled):
        return "it has no masteruser, and the other's default user is off"
    return f"its masterauth is no password of the user {name} there"
