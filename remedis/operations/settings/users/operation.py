"""The options and the plan of `users`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, create_model, model_validator

from remedis.core.errors import CommandError, Failure, TransientError, UsageError
from remedis.core.options import Metavar, Options, Text
from remedis.core.results import Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Summary
from remedis.framework.operation import Impact, Operation
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.operations.settings.users.declared import declared_users, objections
from remedis.operations.settings.users.widening import widened
from remedis.toolkit.activity.clients import read_clients
from remedis.toolkit.config import guard
from remedis.toolkit.config.logins import DEFAULT_USER, User
from remedis.toolkit.config.users import Persist, ServerUsers, Wanted
from remedis.toolkit.groups.lockouts import LoginChange, lockouts, own_lockouts
from remedis.toolkit.groups.operation import host_called, require_known
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import look

if TYPE_CHECKING:
    _Source = Options
else:  # `from` is a keyword, so a class body cannot declare it
    _FROM = Field(None, description="Give this host's group its users, in place of redis_users.")
    _Source = create_model("_Source", __base__=Options, **{"from": (Annotated[Text, Metavar("HOST")] | None, _FROM)})


class Users(Operation[Action], _Source):
    """Give each server of a group the ACL users of redis_users, and make them survive a restart.

    It adds passwords and rights on all servers before it removes any. It refuses to lock out remedis,
    a replica or a Sentinel.
    """

    scope: ClassVar[Scope] = Scope.GROUP
    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "remedis keeps no passwords; put the old redis_users back, and run users again"
    example: ClassVar[str] = "remedis users --limit cache --check"

    remove_others: bool = Field(False, description="Remove all other users but the default one.")
    persist: Persist = Field(
        "auto",
        description="auto edits the files where remedis can reach them, and else runs ACL SAVE. "
        "rewrite allows CONFIG REWRITE there too.",
    )

    @model_validator(mode="before")
    @classmethod
    def _as_python_spells_it(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Accept `from_` for the option `from`, which is a keyword in Python."""
        return {"from" if name == "from_" else name: value for name, value in given.items()}

    @property
    def source(self) -> str | None:
        """The host that --from names."""
        return str(name) if (name := getattr(self, "from")) else None

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Refuse an unknown --from host or, without --from, a redis_users that is bad or that no host has."""
        if self.source:
            require_known(run, "from", [self.source])
            return
        for host in hosts:
            declared_users(host)
        if not any("redis_users" in host.variables for host in (run.fleet.usable if run.fleet else hosts)):
            raise UsageError("no host has redis_users. Declare the users in the inventory, or give --from HOST")

    def plan(self, context: PlanContext) -> Actions:
        """Yield the steps that give each server its users. Passwords and rights are added on all before any goes.

        Also yield findings for skipped servers, clients that will be closed and unsavable users, and a summary.
        Raise Failure if the change would lock someone out, or a server would refuse the rules.
        """
        group = look(context)
        if not (goals := self._goals(context, group)):
            yield Summary(f"{self.source} is not in this group" if self.source else "it has no redis_users")
            return
        _require_safe(context, group, goals)
        yield from _left_out(group, goals)
        for users, wanted in goals.items():
            yield from _clients_to_be_closed(users, wanted)
        additions = [
            users.plan_live(_widened(users, wanted), wanted) for users, wanted in goals.items() if len(goals) > 1
        ]
        changes = [users.plan(wanted, self._passwords(users, DEFAULT_USER)) for users, wanted in goals.items()]
        yield from (change.not_persisted(change.obstacle) for change in changes if change.obstacle)
        steps = [step for step in (*additions, *changes) if step.is_needed]
        for step in steps:
            yield step.as_step()
        changed = count(len({name for step in steps for name in step.unmet}), "user")
        done = f"{changed} {'to change' if context.run.check else 'changed'}"
        verdict = "not persisted" if any(change.obstacle for change in changes) else self._verdict(goals)
        if verdict == "persisted" and context.run.check and steps:
            verdict = "to be persisted"
        yield Summary(f"{done if any(step.unmet for step in steps) else 'the live users are right'}, {verdict}")

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run one step, which changes the users of one server, and return its events."""
        return work.run(context)

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Raise Failure unless each user is as wanted, and each known password and remedis's own login work."""
        group = look(context)
        for users, wanted in self._goals(context, group).items():
            member = users.member
            for name, user in wanted.items():
                if not users.same(users.live.get(name), user):
                    raise Failure(f"the user {name} of {member.name} is not as it was just set; run again")
                for password in self._passwords(users, name) if user and user.enabled else ():
                    _log_in(context, member.host, username=name, password=password, old_password=None)
            _log_in(context, member.host)
        return iter(())

    def _goals(self, context: PlanContext, group: Group) -> dict[ServerUsers, Wanted]:
        """Return the wanted users of each server, replicas first. A user that is to be removed maps to None.

        While a member is down or loading, the users only gain passwords and rights, and none is removed.
        Raise Failure if the --from host does not answer, or is seen to be in none of the selected groups.
        Also raise it if a server would refuse the rules.
        The users come from redis_users or the --from host. The result is empty if that is in another selected group.
        """
        source = group.find(self.source) if self.source else None
        if self.source and not source:
            elsewhere = {*context.run.selection} - {*group.members, *(each.name for each in group.sentinels)}
            named = host_called(context, self.source)
            if not elsewhere or (named and named.name not in elsewhere):
                raise Failure(f"{self.source} is not in this group, and --from copies users only within one")
            return {}
        if source and not source.connection:
            raise Failure(f"{source.name} does not answer: {source.problem}")
        model = ServerUsers(context, source).live if source else {}
        goals: dict[ServerUsers, Wanted] = {}
        for member in sorted(group.live, key=lambda member: member.is_primary):
            if (declared := {} if source else declared_users(member.host)) is not None:
                users = ServerUsers(context, member, self.persist)
                others = users.live.keys() - {DEFAULT_USER} if self.remove_others else ()
                wanted = {name: each.user for name, each in declared.items()}
                wanted |= {name: _portable(user, users) for name, user in model.items()}
                _require_good_rules(users, wanted)
                goal = {**dict.fromkeys(sorted(others)), **wanted}
                goals[users] = _widened(users, goal) if _unreached(group) else goal
        return goals

    def _passwords(self, users: ServerUsers, name: str) -> Sequence[str]:
        """Return a user's clear-text passwords from redis_users. With --from none are known."""
        declared = {} if self.source else declared_users(users.member.host) or {}
        return declared[name].passwords if name in declared else ()

    def _verdict(self, goals: Mapping[ServerUsers, Wanted]) -> str:
        """Return the summary's words on saving: "live only", "persisted" or "persistence not verified"."""
        if self.persist == "none":
            return "live only"
        return "persisted" if all(users.edits_files for users in goals) else "persistence not verified"


def _portable(user: User, users: ServerUsers) -> User:
    """Return a copy of another server's user, without rules that do nothing on the server of `users`.

    That server might refuse them: alldbs, sanitize-payload, and the denial of a command or category that it lacks.
    """
    known = {"@all", *users.vocabulary.categories, *users.vocabulary.commands}
    server = users.member.server
    rights = []
    for word in user.rights:
        name = word[1:].rstrip(")")
        is_void = word[0] == "-" and "|" not in word and name not in known and not server.offers(name)
        if word[-1] == ")" or not (is_void or word in ("alldbs", "sanitize-payload")):
            rights.append(word)
    return replace(user, rights=rights)


def _widened(users: ServerUsers, wanted: Wanted) -> Wanted:
    """Return the wanted users, each with the passwords and rights of its live user added, so that no login is lost."""
    return {name: widened(users.live.get(name), user, users) for name, user in wanted.items()}


def _unreached(group: Group) -> list[str]:
    """Return the members that do not answer, or are loading."""
    return [member.name for member in group.members.values() if member in group.absent or member.is_loading]


def _require_good_rules(users: ServerUsers, wanted: Mapping[str, User]) -> None:
    """Raise Failure if the server is older than 6.2, hides ACL CAT, or would refuse a user's rules."""
    release, name = users.member.server.release, users.member.name
    if release.version < (6, 2) or not users.vocabulary.commands:
        raise Failure(f"this task needs Redis 6.2 and the right +acl|cat, and {name} lacks one of them")
    for username, user in wanted.items():
        if objection := next(objections(user.rights, users), None):
            raise Failure(f"{name} ({release}) would refuse the user {username}: {objection}. Nothing was changed")


def _require_safe(context: PlanContext, group: Group, goals: Mapping[ServerUsers, Wanted]) -> None:
    """Raise Failure if the users would lock out remedis, a replica or a Sentinel, or make an AOF load skip writes."""
    changes = {}
    for users, wanted in goals.items():
        server, name = users.member.server, users.member.name
        after = {username: user for username, user in {**users.live, **wanted}.items() if user}
        if guard.skips_writes_in_its_aof(
            server, users.rights(users.live[DEFAULT_USER]), users.rights(after[DEFAULT_USER])
        ):
            raise Failure(
                f"{name} ({server.release}) loads its AOF as the default user, and would skip the transactions that "
                'this user may not run. Give it the rules "off ~* &* +@all" to keep clients out. Nothing was changed'
            )
        changes[name] = LoginChange(users=after)
    if lockout := next(own_lockouts(group, changes), None) or next(lockouts(context, group, changes), None):
        raise Failure(f"{lockout}. Nothing was changed. To change a password that is in use, see `remedis rotate`")


def _left_out(group: Group, goals: Mapping[ServerUsers, Wanted]) -> Iterator[Finding]:
    """Yield a finding for each server of the group that did not answer, or that has no redis_users."""
    for name in _unreached(group):
        message = f"did not answer ({group.members[name].problem}), so nothing is taken away from the others. Run again"
        yield Finding("not-reached", "critical", name, f"{message} once it is back")
    for name in sorted({member.name for member in group.live} - {users.member.name for users in goals}):
        yield Finding("users-differ", "warning", name, "is left as it is: it has no redis_users, and its group has")


def _clients_to_be_closed(users: ServerUsers, wanted: Wanted) -> Iterator[Finding]:
    """Yield a warning for each user whose connections the change can close, or one if they cannot be listed.

    A server closes all connections of a removed user, and the subscribers of a channel that their user loses.
    A user that has no such connection now gets no warning.
    """
    if not (affected := [name for name, user in wanted.items() if not user or _lost_channels(users, name, user)]):
        return
    try:
        clients = read_clients(users.member.server)
    except TransientError:
        raise
    except Failure:
        message = f"its clients could not be listed, so some may be logged in as {first_few(affected)}"
        yield Finding("not-checked", "warning", users.member.name, message)
        return
    for name in affected:
        user = wanted[name]
        theirs = (each for each in clients if each.user == name and (not user or "P" in each.flags))
        who = Counter(f"{each.name} at {each.machine}" if each.name else each.machine for each in theirs)
        if who:
            listed = first_few([client for client, _ in who.most_common()], 5)
            message = f"removing this user closes {count(who.total(), 'connection')}: {listed}"
            if user:
                message = (
                    f"it loses {first_few(_lost_channels(users, name, user))}, and the server closes each subscriber "
                    f"of a channel or pattern that is no longer allowed. Subscribed now: {listed}"
                )
            yield Finding("user-in-use", "warning", f"{name} on {users.member.name}", message)


def _lost_channels(users: ServerUsers, name: str, wanted: User) -> list[str]:
    """Return the channel rules that the live user of this name has, and the wanted one lacks."""
    if not (live := users.live.get(name)):
        return []
    had, gets = (
        {rule for selector in users.rights(user).selectors for rule in selector.channels} for user in (live, wanted)
    )
    return [] if "&*" in gets else sorted(had - gets)


def _log_in(context: PlanContext, host: Host, **login: Any) -> None:
    """Log in on a new connection, and raise Failure if that is refused. `login` overrides the host's own credentials.

    Nothing else is sent, since the user may have no right to any command.
    """
    endpoint = replace(host.endpoint, **login)
    try:
        with closing(context.session.network.open(endpoint)):
            pass
    except CommandError:
        raise Failure(f"{host.name} refuses a login as {endpoint.username or DEFAULT_USER}") from None
