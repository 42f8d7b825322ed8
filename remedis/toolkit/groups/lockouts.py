"""Whom a change of users or passwords would lock out. Open connections outlive it, so the harm shows only later."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.toolkit.activity.clients import read_clients
from remedis.toolkit.config.logins import DEFAULT_USER, User, Users, live_users, lost_logins, refused_login
from remedis.toolkit.config.rights import Rights, Vocabulary
from remedis.toolkit.config.risks import password_hash
from remedis.toolkit.groups.persistence import saved_sentinel_lines
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import Sentinel

LOGIN_SETTINGS = ("requirepass", "masteruser", "masterauth")
_OWN_NEEDS = "info config|get acl|list acl|cat acl|setuser acl|deluser acl|save"
_REPLICA_NEEDS = "psync replconf ping"
_SENTINEL_NEEDS = """
    ping info role multi exec slaveof replicaof failover config|rewrite client|setname client|kill script|kill
    subscribe publish
"""
_HELLO_CHANNEL = "__sentinel__:hello"


@dataclass(frozen=True)
class LoginChange:
    """What is to change on one server: all its users, or some of the LOGIN_SETTINGS."""

    users: Users | None = field(default=None, repr=False)
    settings: Mapping[str, str] = field(default_factory=dict, repr=False)


class _Target:
    """A server that others log in to, with its users before and after a change."""

    def __init__(self, member: Member, change: LoginChange) -> None:
        """Read the server's live users, and work out those after the change, with any new requirepass."""
        self.member = member
        self.name = member.name
        self.before = live_users(member.server, member.name)
        self.after = dict(change.users or self.before)
        if (password := change.settings.get("requirepass")) is not None:
            old = self.after[DEFAULT_USER]
            self.after[DEFAULT_USER] = User(old.enabled, User.with_password(password).passwords, old.rights)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        """The server's ACL categories and their commands."""
        return Vocabulary.of(self.member.server)

    def users_with(self, command: str) -> list[str]:
        """Return the users that may run a command before the change."""
        return [name for name, user in self.before.items() if Rights.of(user.rights, self._vocabulary).allows(command)]

    def loss(self, name: str, passwords: Sequence[str | None] | None, needs: str) -> str | None:
        """Return a phrase for what the user `name` would lose: its account, its login, or a command in `needs`.

        Return None if it loses nothing, or cannot log in now. `passwords` are those that its client tries, or None
        if they are unknown. `needs` has command names, separated by spaces.
        """
        old, new = self.before.get(name), self.after.get(name)
        if passwords is None:
            lost = next(lost_logins({name: old} if old else {}, self.after, with_rights=False), None)
            return self.describe_lost_right(name, needs) if not lost or (new and new.enabled and new.is_open) else lost
        if not _lets_in(old, passwords):
            return None
        if not (new and new.enabled):
            return f"the user {name}"
        return self.describe_lost_right(name, needs) if _lets_in(new, passwords) else f"its login as {name}"

    def describe_lost_right(self, name: str, needs: str, *, was: str | None = None) -> str | None:
        """Return a phrase for the first command in `needs` that the user `name` could no longer run, or None.

        `needs` has command names, separated by spaces. `was` is the user that the client logged in as before the
        change, if that is another. A user that is missing before or after gives None.
        """
        old, new = self.before.get(was or name), self.after.get(name)
        if not (old and new) or old.rights == new.rights:
            return None
        had, gets = (Rights.of(user.rights, self._vocabulary) for user in (old, new))
        for command in needs.split():
            channel = _HELLO_CHANNEL if command in ("subscribe", "publish") else None
            if had.allows(command, channel) and not gets.allows(command, channel):
                return f"the right {f'&{channel}' if gets.allows(command) else f'+{command}'} of the user {name}"
        return None


def own_lockouts(group: Group, changes: Mapping[str, LoginChange]) -> Iterator[str]:
    """Yield a message for each server on which remedis would lose its login, or a right that it needs.

    `changes` has the new users or login settings, by server name.
    """
    for name, change in changes.items():
        login = (member := group.members[name]).host.endpoint
        passwords = [login.password, login.old_password]
        if lost := _Target(member, change).loss(login.username or DEFAULT_USER, passwords, _OWN_NEEDS):
            yield f"remedis would be locked out of {name}, since it needs {lost}"


def lockouts(context: PlanContext, group: Group, changes: Mapping[str, LoginChange]) -> Iterator[str]:
    """Yield a message for each replica or Sentinel that can log in to a server now, and could not after the changes.

    `changes` has the new users or login settings, by server name. Losing a needed command counts too.
    """
    if len(group.members) == 1 and not group.sentinels:
        return
    for member in group.live:
        target = _Target(member, changes.get(member.name, LoginChange()))
        for follower in _followers(group, member):
            if problem := _replica_problem(follower, changes.get(follower.name, LoginChange()).settings, target):
                yield f"{follower.name} could no longer follow {member.name}: {problem}"
        if group.sentinels and target.after != target.before:
            yield from _sentinel_lockouts(context, group, target)


def _followers(group: Group, primary: Member) -> list[Member]:
    """Return the members that follow `primary`, or that could come to follow it by an automatic failover.

    In a cluster or under Sentinel those are all others of its shard. Elsewhere they are its direct replicas.
    """
    roles = group.roles()
    others = [member for member in group.members.values() if member is not primary]
    if group.is_cluster or group.sentinels:
        return [member for member in others if roles[member.name].shard == roles[primary.name].shard]
    return [member for member in others if roles[member.name].primary == primary.name]


def _replica_problem(follower: Member, new: Mapping[str, str], target: _Target) -> str | None:
    """Return why a follower could not log in to `target` and replicate after the change, or None.

    `new` has the follower's changed login settings. A follower that is refused already gives None.
    """
    old = {name: follower.server.setting(name) if follower.connection else None for name in LOGIN_SETTINGS[1:]}
    username, password = (new.get(name, old[name]) for name in LOGIN_SETTINGS[1:])
    needs = _replica_needs(follower, target.member)
    if password is None:
        losses = (target.loss(name, None, needs) for name in target.users_with("psync"))
        lost = next(filter(None, losses), None)
        return lost and f"it does not show its masterauth, and may need {lost}"
    if old["masterauth"] is not None and refused_login(target.before, old["masteruser"], old["masterauth"]):
        return None
    if problem := refused_login(target.after, username, password):
        return problem
    was = (old["masterauth"] and old["masteruser"]) or DEFAULT_USER
    lost = target.describe_lost_right((password and username) or DEFAULT_USER, needs, was=was)
    return lost and f"it needs {lost}"


def _replica_needs(follower: Member, primary: Member) -> str:
    """Return the commands that a follower sends to replicate. SYNC is one if both have Valkey's dual channel on."""
    reachable = (member.server for member in (primary, follower) if member.connection)
    is_dual = all(server.setting("dual-channel-replication-enabled") == "yes" for server in reachable)
    return f"{_REPLICA_NEEDS} sync" if is_dual else _REPLICA_NEEDS


def _sentinel_lockouts(context: PlanContext, group: Group, target: _Target) -> Iterator[str]:
    """Yield how each Sentinel would lose its access to the target, or may lose it where its login cannot be read."""
    logins = {sentinel.name: _saved_login(context, sentinel) for sentinel in group.sentinels}
    for name, login in logins.items():
        if login and (lost := target.loss(login[0], login[1:], _SENTINEL_NEEDS)):
            yield f"{name} could no longer watch {target.name}, since it needs {lost}"
    losses = {name: lost for name in target.before if (lost := target.loss(name, None, _SENTINEL_NEEDS))}
    if losses and (unseen := [name for name, login in logins.items() if not login]):
        subscribers = [client for client in read_clients(target.member.server) if "P" in client.flags]
        named = [client for client in subscribers if client.name.startswith("sentinel-")]
        in_use = {client.user for client in named or subscribers if not client.is_remedis} or losses.keys()
        for name in sorted(in_use & losses.keys()):
            yield (
                f"{unseen[0]} may need {losses[name]} to watch {target.name}; only its config file shows its "
                "auth-pass, and remedis cannot read that"
            )


def _saved_login(context: PlanContext, sentinel: Sentinel) -> tuple[str, str] | None:
    """Return the auth-user and auth-pass in a Sentinel's config file, or None if that cannot be read."""
    if (lines := saved_sentinel_lines(context, sentinel)) is None:
        return None
    saved = {words[0].lower(): words[-1] for words in lines if words[1:2] == [sentinel.service]}
    password = saved.get("auth-pass", "")
    return (password and saved.get("auth-user")) or DEFAULT_USER, password


def _lets_in(user: User | None, passwords: Sequence[str | None]) -> bool:
    """Return whether a user is on, and takes one of these passwords or needs none."""
    hashes = {password_hash(password) for password in passwords if password}
    return bool(user and user.enabled and (user.is_open or hashes & user.passwords))
