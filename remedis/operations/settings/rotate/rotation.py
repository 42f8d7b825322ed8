"""What a group still needs on its way from the old password to the new, in three stages.

1. Every server and Sentinel accepts the new password.
2. Replicas and Sentinels log in with it.
3. None accepts the old one.

A stage begins only when the last one is live and saved on all of them, so any of them may restart at any time.
A user without a password takes any password that comes with its name. It needs no first stage, and the third closes it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from remedis.core.errors import Failure, TransientError, UsageError
from remedis.core.results import Change
from remedis.framework.context import PlanContext
from remedis.framework.steps import Action
from remedis.inventory.host import Host
from remedis.keyspace.members import Member
from remedis.operations.settings.rotate.actions import MoveReplica, TellSentinel, change_of, goals_of
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict
from remedis.toolkit.activity.clients import read_clients
from remedis.toolkit.config import risks
from remedis.toolkit.config.edits import diff
from remedis.toolkit.config.files import NO_FILE
from remedis.toolkit.config.live import read_live
from remedis.toolkit.config.logins import DEFAULT_USER, User, live_users
from remedis.toolkit.config.risks import password_hash
from remedis.toolkit.config.users import ChangeUsers, Persist, ServerUsers, describe
from remedis.toolkit.groups.persistence import config_files, saved_sentinel_lines
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import Sentinel


class Rotation:
    """One look at a group's logins. Making the steps of a stage raises Failure if one could not be saved."""

    def __init__(self, context: PlanContext, group: Group, persist: Persist) -> None:
        """Read the group's logins. Raise Failure if the inventory gives its servers different ones.

        In a group with Sentinels, also refuse a new password that has a space or a quote.
        An unlisted server without a password goes into `left_open` and gets none, if the others' password is replaced.
        """
        self.group = group
        self._context = context
        self._persist: Persist = persist
        login = context.host.endpoint
        self.name = login.username or DEFAULT_USER
        self.new = new_password(context.host)
        self.old = login.old_password
        for host in (member.host for member in group.live):
            other = host.endpoint
            if (other.username or DEFAULT_USER, other.password, other.old_password) != (self.name, self.new, self.old):
                raise Failure(
                    f"the inventory gives {host.name} another user or password than {context.host.name}, "
                    "and a group has one. Set redis_password and redis_old_password for the group"
                )
        if group.sentinels and re.search(r"""[\s"']""", self.new):
            raise Failure("Sentinel saves a password without quotes, and would not start with a space or a quote in it")
        servers = [ServerUsers(context, member, persist) for member in group.live]
        open_ones = [each.member for each in servers if each.live[self.name].is_open]
        is_a_change = self.old and len(open_ones) < len(servers)
        # Nobody has asked for a first password on a server that the inventory lacks, and its clients give none.
        self.left_open = [member.name for member in open_ones if is_a_change and not member.host.listed]
        self._servers = [each for each in servers if each.member.name not in self.left_open]
        # The Sentinels whose own password is this one.
        self._sharing = [each for each in group.live_sentinels if each.server.endpoint.password == self.new]

    @cached_property
    def users(self) -> dict[str, User]:
        """The user whose password changes, as each server and each Sentinel that shares it has it now, by host name."""
        users = {each.member.name: each.live[self.name] for each in self._servers}
        return users | {each.name: live_users(each.server, each.name)[_user_on(each)] for each in self._sharing}

    @property
    def connections(self) -> list[ReadOnlyServer]:
        """The connections to the servers whose password changes, and to the Sentinels that share it."""
        return [each.member.server for each in self._servers] + [each.server for each in self._sharing]

    @property
    def is_open(self) -> bool:
        """Whether the user needs no password on some server."""
        return any(user.is_open for user in self.users.values())

    @property
    def accepts_old(self) -> bool:
        """Whether some server or Sentinel still lets the old password in. A user without a password counts too."""
        old = self.old and password_hash(self.old)
        return self.is_open or any(old in user.passwords for user in self.users.values())

    @property
    def lacking_new(self) -> list[str]:
        """The servers that would refuse the new password."""
        new = password_hash(self.new)
        return [name for name, user in self.users.items() if not (user.is_open or new in user.passwords)]

    def additions(self) -> list[Action]:
        """Return the first stage: the steps that add the new password beside the old one."""
        new = {password_hash(self.new)}
        return list(
            self._set({name: user.passwords | (set() if user.is_open else new) for name, user in self.users.items()})
        )

    def moves(self, *, repeat: bool = False) -> list[Action]:
        """Return the second stage: the steps that make replicas and Sentinels log in with the new password.

        With `repeat`, Sentinels are told even if their files have it, as long as the old password still works.
        """
        steps: list[Action | None] = [self._move_replica(member) for member in self.group.live]
        steps += [self._move_sentinel(sentinel, repeat) for sentinel in self.group.live_sentinels]
        return [step for step in steps if step]

    def removals(self) -> list[Action]:
        """Return the third stage: the steps that remove the old password, or nopass, from servers and Sentinels."""
        return list(self._set({name: self._without_old(user) for name, user in self.users.items()}, self.new))

    def _without_old(self, user: User) -> set[str]:
        """Return the hashes of the passwords that a user keeps at the end: the new one, and any others but the old."""
        kept = set() if user.is_open else user.passwords - {password_hash(self.old or self.new)}
        return kept | {password_hash(self.new)}

    def _set(self, passwords: dict[str, set[str]], *clear_text: str) -> Iterator[Action]:
        """Yield the steps that give the user these password hashes, by host. Raise Failure if one cannot be saved.

        If `clear_text` has the default user's only password, a `requirepass` is updated too.
        """
        for server in self._servers:
            name = server.member.name
            change = server.plan({self.name: replace(self.users[name], passwords=passwords[name])}, clear_text)
            if change.obstacle:
                raise _unsaved("the password", name, change.obstacle)
            if change.is_needed:
                yield change
        for sentinel in self._sharing:
            user = self.users[sentinel.name]
            wanted = passwords[sentinel.name]
            if wanted != user.passwords:
                rules = [f"#{each}" for each in wanted - user.passwords]
                rules += [] if user.is_open else [f"!{each}" for each in user.passwords - wanted]
                after = describe(replace(user, passwords=wanted), since=user)
                shown = Change(f"{_user_on(sentinel)} on {sentinel.name}", describe(user), after)
                yield TellSentinel(sentinel, [["ACL", "SETUSER", _user_on(sentinel), *rules]], [shown])

    def _is_a_third(self, password: str | None, names: Sequence[str]) -> bool:
        """Return whether a password is neither the old nor the new one, and the user has it on all these hosts.

        A rotation leaves such a password alone.
        """
        if not password or password in (self.old, self.new):
            return False
        return all(password_hash(password) in self.users[name].passwords for name in names)

    @cached_property
    def _server_names(self) -> list[str]:
        """The names of the servers whose password changes, without the Sentinels."""
        return [each.member.name for each in self._servers]

    def _move_replica(self, member: Member) -> MoveReplica | None:
        """Return the step that sets and saves the new masterauth, or None if the server needs no such step.

        A primary needs it too, for the day when it is a replica. Raise Failure if it could not be saved.
        A lone server needs none, nor does one that logs in as another user or with a third valid password.
        """
        live = read_live(member.server, ["masteruser", "masterauth"])
        is_alone = len(self.group.live) == 1 and not (live["masterauth"] or member.node)
        if is_alone or (live["masteruser"] or DEFAULT_USER) != self.name:
            return None
        if self._is_a_third(live["masterauth"], self._server_names):
            return None
        # An open server answers a password without a name with an error, at which a replica gives up.
        settings = ({"masteruser": self.name} if self.is_open else {}) | {"masterauth": self.new}
        step = MoveReplica(member, settings, live)
        if self._persist == "none":
            return step if step.effects() else None
        if member.host.file_access:
            edit = config_files(self._context, member).plan(goals_of(settings))
            obstacle = next(iter(edit.obstacles.values()), None)
            step.edits = [diff(path, edit.old[path], text) for path, text in edit.new.items()]
        else:
            obstacle = self._rewrite_obstacle(member.server)
            step.rewrites = True
        if obstacle:
            raise _unsaved("masterauth", member.name, obstacle)
        return step if step.effects() or (step.rewrites and self.accepts_old) else None

    def _rewrite_obstacle(self, server: ReadOnlyServer) -> str | None:
        """Return why CONFIG REWRITE cannot or should not run on this server, or None if it may."""
        if not server.about.get("config_file"):
            return NO_FILE
        if self._persist != "rewrite" and (risk := next(risks.foreseen(server), None)):
            return f"{risk}. Set ansible_connection, or check the files and use --persist rewrite"
        return None

    def _move_sentinel(self, sentinel: Sentinel, repeat: bool) -> TellSentinel | None:
        """Return the step that makes a Sentinel log in with the new password, or None if it needs none.

        With `repeat`, it is told even if its file has the new password, as long as the old one still works.
        The step sets auth-pass for its services, and sentinel-pass if the Sentinels share the password.
        """
        commands: list[list[str]] = []
        changes: list[Change] = []
        saved = self._saved_logins(sentinel)
        user = {"auth-user": self.name} if self.is_open else {}
        for service in sorted(sentinel.services):
            login = {name: value for (name, of), value in (saved or {}).items() if of == service}
            name = self._seen_user(sentinel) if saved is None else login.get("auth-user", DEFAULT_USER)
            if name != self.name or self._is_a_third(login.get("auth-pass"), self._server_names):
                continue
            wanted = user | {"auth-pass": self.new}
            commands.append(["SENTINEL", "SET", service, *(word for pair in wanted.items() for word in pair)])
            unmet = {} if saved is None else {name: value for name, value in wanted.items() if login.get(name) != value}
            changes += [change_of(name, sentinel.name, login.get(name), value) for name, value in unmet.items()]
        for name, (before, value) in self._login_to_sentinels(sentinel).items():
            commands.append(["SENTINEL", "CONFIG", "SET", name, value])
            changes.append(change_of(name, sentinel.name, before, value))
        is_due = changes or (self.accepts_old and (repeat or saved is None))
        return TellSentinel(sentinel, commands, changes, is_blind=saved is None) if commands and is_due else None

    def _login_to_sentinels(self, sentinel: Sentinel) -> dict[str, tuple[str, str]]:
        """Return (present value, wanted value) for each of sentinel-user and sentinel-pass that must change, by name.

        A Sentinel logs in to the other Sentinels with these. Without sentinel-pass, it uses its requirepass.
        """
        if not self._sharing:
            return {}
        replied = as_dict(sentinel.server.call("SENTINEL", "CONFIG", "GET", "sentinel-*"))
        live = {name: (value or b"").decode(errors="surrogateescape") for name, value in replied.items()}
        name = _user_on(self._sharing[0])
        names = [each.name for each in self._sharing]
        if (live["sentinel-user"] or DEFAULT_USER) != name or self._is_a_third(live["sentinel-pass"], names):
            return {}
        wanted = ({"sentinel-user": name} if self.is_open else {}) | {"sentinel-pass": self.new}
        return {setting: (live[setting], value) for setting, value in wanted.items() if live[setting] != value}

    def _saved_logins(self, sentinel: Sentinel) -> dict[tuple[str, str], str] | None:
        """Return the values in a Sentinel's file by (option, service), such as ("auth-pass", "mymaster").

        Return None if the file cannot be read.
        """
        if (lines := saved_sentinel_lines(self._context, sentinel)) is None:
            return None
        return {(words[0].lower(), words[1]): words[2] for words in lines if len(words) == 3}

    def _seen_user(self, sentinel: Sentinel) -> str:
        """Return the user as which a Sentinel is logged in to the servers. Raise TransientError if it is on none.

        It looks for the Sentinel in the servers' CLIENT LIST, and remembers the answer for the job.
        """
        seen: dict[str, str] = self._context.job.kept(_sentinel_users)
        if sentinel.name not in seen:
            prefix = f"sentinel-{(sentinel.server.attempt('SENTINEL', 'MYID') or b'')[:8].decode()}"
            clients = (client for member in self.group.live for client in read_clients(member.server))
            if not (user := next((client.user for client in clients if client.name.startswith(prefix)), None)):
                raise TransientError(f"{sentinel.name} is logged in to no server, so its user is not known")
            seen[sentinel.name] = user
        return seen[sentinel.name]


def new_password(host: Host) -> str:
    """Return the host's redis_password, or raise UsageError if it has none."""
    if not host.endpoint.password:
        raise UsageError(f"{host.name} needs the new password as redis_password in the inventory")
    return host.endpoint.password


def is_unmet(step: Action) -> bool:
    """Return whether a step has a known difference to fix. Saving users to files that we cannot read does not count."""
    if isinstance(step, ChangeUsers) and not step.users.edits_files:
        return len(step.effects()) > len(step.saving)
    return bool(step.effects())


def _user_on(sentinel: Sentinel) -> str:
    """Return the name of the user as which we log in to a Sentinel."""
    return sentinel.server.endpoint.username or DEFAULT_USER


def _sentinel_users() -> dict[str, str]:
    """Return an empty map, in which a job keeps the user as which each Sentinel was seen to log in."""
    return {}


def _unsaved(what: str, host: str, obstacle: str) -> Failure:
    """Return the Failure that `what`, such as "masterauth", would not survive a restart of `host`, for `obstacle`."""
    return Failure(f"{what} of {host} would not survive a restart: {obstacle}. --persist none accepts that")
