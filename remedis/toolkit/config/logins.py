"""Who can log in to a server: now, and after a restart. Users and passwords do not replicate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from remedis.core.errors import CommandError, Failure
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import Release
from remedis.toolkit.config import guard
from remedis.toolkit.config.rights import Rights, Vocabulary, spelt, whole_rules
from remedis.toolkit.config.risks import password_hash

DEFAULT_USER = "default"
_ANY_PASSWORD = "nopass"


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
        """Whether it is `nopass`, so that it needs no password and accepts any."""
        return _ANY_PASSWORD in self.passwords

    @property
    def rights_since_reset(self) -> list[str]:
        """Its rules for rights, from after the last `reset`."""
        return self.rights[max((n + 1 for n, rule in enumerate(self.rights) if rule == "reset"), default=0) :]

    def rules(self) -> list[str]:
        """Return the ACL rules that make a new user this one. Its passwords are there as hashes."""
        passwords = [each if each == _ANY_PASSWORD else f"#{each}" for each in sorted(self.passwords)]
        return ["on" if self.enabled else "off", *passwords, *self.rights_since_reset]


Users = Mapping[str, User]


def live_users(server: ReadOnlyServer, name: str) -> Users:
    """Return the server's users, by ACL LIST. Raise Failure if that is forbidden; `name` is the server's."""
    try:
        return {user: User.of(rules) for user, rules in guard.live_rules(server).items()}
    except CommandError as refusal:
        if not refusal.forbidden:
            raise
        raise Failure(
            f"cannot tell who could still log in afterwards, since {name} refuses ACL LIST: {refusal}"
        ) from None


def require_rights(server: ReadOnlyServer, name: str, commands: Sequence[str]) -> None:
    """Raise Failure if our own user may not run one of these commands on the server, which is called `name`.

    The check needs neither ACL DRYRUN nor ACL CAT.
    It goes by ACL LIST and COMMAND INFO, and passes if the latter is hidden. A refused ACL LIST raises Failure too.
    """
    username = server.endpoint.username or DEFAULT_USER
    user = live_users(server, name).get(username)
    vocabulary = Vocabulary.of_commands(server, commands)
    if not (user and vocabulary.commands):
        return
    rights = Rights.of(user.rights, vocabulary)
    if lacking := [f"+{each}" for each in commands if each in vocabulary.commands and not rights.allows(each)]:
        raise Failure(
            f"user {username} lacks an ACL right on {name}, so the run would stop half way. "
            f"Grant it on every server with: ACL SETUSER {username} {' '.join(lacking)}"
        )


def lost_logins(
    before: Users, after: Users, *, with_rights: bool, server: ReadOnlyServer | None = None
) -> Iterator[str]:
    """Yield a phrase, such as "the user app", for each user of `before` who loses a login or a right in `after`.

    Rights count only `with_rights`. `server` is then asked which commands each ACL category holds.
    Releases have different commands, so compare rights only within one.
    """
    vocabulary = cache(lambda: Vocabulary.of(server) if server else Vocabulary())
    for name, user in before.items():
        if not (user.enabled and user.passwords):
            continue
        other = after.get(name)
        if not (other and other.enabled):
            yield f"the user {name}"
        elif user.passwords - other.passwords:
            yield f"the login of {name} without a password" if user.is_open else f"a password of the user {name}"
        elif with_rights and user.rights != other.rights and (rule := _lost_right(user, other, vocabulary())):
            yield f"the right {rule} of the user {name}"


def lost_access(before: Users, release: Release, after: Users, server: ReadOnlyServer) -> Iterator[str]:
    """Yield in words each login or right that works in `before` and not in `after`.

    `before` has the users under `release`, and `after` those of `server` now.
    If the two releases differ, only the rights to keys and channels are compared.
    """
    if (release.engine, release.version[:2]) == (server.release.engine, server.release.version[:2]):
        return lost_logins(before, after, with_rights=True, server=server)
    return lost_logins(_patterns_of(before, release), _patterns_of(after, server.release), with_rights=True)


def _patterns_of(users: Users, release: Release) -> Users:
    """Return the users without their rules for commands and their selectors, so that keys and channels remain.

    If their `release` is older than 6.2, which has no rules for channels, each is given `&*`.
    """
    given = ["&*"] if release.version < (6, 2) else []  # it has no rules for channels
    return {name: replace(user, rights=[*given, *_without_commands(user)]) for name, user in users.items()}


def _lost_right(user: User, other: User, vocabulary: Vocabulary) -> str | None:
    """Return a right that `user` has and `other` lacks, or None. It is named by the user's own rule if possible."""
    lost = Rights.of(other.rights, vocabulary).lacks(Rights.of(user.rights, vocabulary))
    for rule in user.rights:
        commands = vocabulary.categories.get(rule.removeprefix("+"), ())
        if rule in lost or any(f"+{command}" in lost for command in commands):
            return rule
    return lost[0] if lost else None


def unsaved_logins(server: ReadOnlyServer, name: str, saved: Users, *, gives_channels: bool | None = None) -> list[str]:
    """Return in words the users, passwords and rights that the server `name` has now, and that `saved` lacks.

    `saved` has the users that its files would give it.
    `gives_channels` says whether a user whose rules name no channel will have all, in case that changes at the start.
    """
    live = live_users(server, name)
    if gives_channels is not None:
        given = "&*" if gives_channels else "resetchannels"
        saved = {name: replace(user, rights=[given, *user.rights_since_reset]) for name, user in saved.items()}
    if server.release.version < (7, 2) and not server.attempt("ACL", "CAT"):  # it lists commands in words of its own
        live, saved = (
            {name: replace(user, rights=_without_commands(user)) for name, user in users.items()}
            for users in (live, saved)
        )
    return list(lost_logins(live, saved, with_rights=True, server=server))


def _without_commands(user: User) -> list[str]:
    """Return a user's rules without those for commands, and without selectors."""
    return [rule for rule in whole_rules(user.rights) if spelt(rule)[0] not in "+-("]


def refused_login(users: Users, username: str | None, password: str | None) -> str | None:
    """Return why a primary with these `users` would refuse a replica's masteruser and masterauth, or None."""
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
