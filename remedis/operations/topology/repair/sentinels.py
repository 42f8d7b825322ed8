"""The cures for Sentinels that cannot act, or that believe what is no longer true."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, Finding
from remedis.core.secrets import remember_password
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import is_port
from remedis.keyspace.members import address_in
from remedis.operations.topology.repair.case import UNSAVED_ROLE, Case
from remedis.operations.topology.repair.fitness import require_own_address
from remedis.server.protocol import Command
from remedis.toolkit.config.logins import DEFAULT_USER, live_users, refused_login
from remedis.toolkit.groups.addresses import address_for_sentinels
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.roles import doubtful_successor
from remedis.toolkit.groups.causes.sentinels import Blindness, is_refused, renamed_commands, retired_in
from remedis.toolkit.groups.handover import send_clients_away
from remedis.toolkit.groups.persistence import may_restart_as_replica, saved_sentinel_lines
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import HELLO_CHANNEL, Sentinel, is_down
from remedis.toolkit.groups.survey import GaveUp, look, wait_for

_OWN_USER = "the Sentinels log in as a user of their own. Give them its password: SENTINEL SET NAME auth-pass"
_LOGS_IN_AGAIN = 2.5  # seconds
_NOBODY = "127.0.0.1", 0, "0" * 40  # the address and the run id of a Sentinel that does not exist


def restore_sight(cause: Cause, case: Case) -> Actions:
    """Yield the steps that give the Sentinels the password, or the names of renamed commands, that they lack.

    Raise Failure if they are blind for another reason, or if remedis cannot find what they need.
    """
    blindness: Blindness = cause.details
    if not (blindness.refused or blindness.renamed):
        raise Failure(cause.evidence)
    if blindness.refused:
        yield from _require_default_user(case)
    password = _password_for_sentinels(case.group) if blindness.refused else ""
    names = {command: _name_for(command, new) for command, new in renamed_commands(case.group, case.context).items()}
    for sentinel in case.group.live_sentinels if blindness.refused else ():  # the others fail when they next connect
        yield _GivePassword(sentinel.name, password).as_step()
    for name, commands in blindness.renamed.items():
        yield _Rename(name, {command: names[command] for command in commands}).as_step()


def refresh(cause: Cause, case: Case) -> Actions:
    """Yield the steps that have the Sentinels name the real primary, and forget the Sentinels that were replaced.

    Raise Failure if the cause has no cure, or if it is in doubt whether that primary is the right one.
    """
    if not cause.task:
        raise Failure(cause.evidence)
    group = case.group
    primary = next(name for name, role in case.roles.items() if role.holding and not role.primary)
    yield from (action.as_step() for action in name_primary(case, primary))
    for sentinel in group.live_sentinels:
        if retired := retired_in(sentinel, group, case.context):
            yield _Reset(sentinel.name, len(sentinel.others), len(sentinel.others) - len(retired)).as_step()


def name_primary(case: Case, primary: str) -> list[Action]:
    """Return a list with the step that tells every Sentinel of this primary, and note that in `case`.

    The list is empty if they all name it already, or an earlier cure has planned that step.
    Without --to, raise Failure if no Sentinel knows the server, or if it may lack the data of the one that they name.
    """
    group = case.group
    believed = {group.believed_primary(sentinel) for sentinel in group.live_sentinels} - {primary}
    if not believed or case.named_primary == primary:
        return []
    if primary != case.to and (doubt := doubtful_successor(group, group.member(primary))):
        raise Failure(doubt)
    if not (case.to or group.is_watched(primary)):
        raise Failure(f"no Sentinel knows {primary}. If it is their group's primary, confirm that with --to {primary}")
    require_own_address(case.context, group, group.member(primary))
    address_for_sentinels(group.member(primary), group)  # so that it fails before any role changes
    case.named_primary = primary
    return [_NamePrimary(first_few(sorted(believed)), primary)]


def _require_default_user(case: Case) -> Iterator[Finding]:
    """Raise Failure if a Sentinel's file has an auth-user other than the default one. Warn if it cannot be read."""
    for sentinel in case.group.live_sentinels:
        if (lines := saved_sentinel_lines(case.context, sentinel)) is None:
            message = "its file is out of reach. If that has an auth-user, this replaces its password with a wrong one"
            yield Finding("not-checked", "warning", sentinel.name, message)
        elif any(words[:2] == ["auth-user", sentinel.service] and words[2:] != [DEFAULT_USER] for words in lines):
            raise Failure(f"{_OWN_USER}. If the servers have lost that user, create it again")


def _password_for_sentinels(group: Group) -> str:
    """Return a password of the default user that all servers accept, for the Sentinels to log in with.

    It tries that of remedis, requirepass, and none. The result is registered as a secret to hide in output. Raise
    Failure if none fits, or if CLIENT LIST shows a Sentinel under another user. No Sentinel shows its user.
    """
    for member in group.live:
        clients = (member.server.attempt("CLIENT", "LIST", "TYPE", "normal") or b"").decode(errors="replace")
        if any(
            " name=sentinel-" in line and f" user={DEFAULT_USER} " not in f"{line} " for line in clients.splitlines()
        ):
            raise Failure(_OWN_USER)
    users = [live_users(member.server, member.name) for member in group.live]
    for password in (group.live[0].host.endpoint.password, group.live[0].server.setting("requirepass"), ""):
        if password is not None and not any(refused_login(each, None, password) for each in users):
            remember_password(password)
            return password
    raise Failure(
        "remedis knows no password of the default user that all servers take. Give the Sentinels a login that they all "
        "take: SENTINEL SET NAME auth-user USER auth-pass PASSWORD"
    )


def _name_for(command: str, names: set[str]) -> str:
    """Return the name that Sentinel is to use for a command, given the `names` that it has on the servers.

    Raise Failure if they differ, or if it is switched off. Only CONFIG may be off, and then gets the name ECHO.
    """
    if len(names) > 1:
        raise Failure(f"the servers have different names for {command}, and Sentinel can use only one")
    (name,) = names
    if not name and command != "CONFIG":
        raise Failure(f"{command} is switched off on the servers, and Sentinel needs it. Give it a name there")
    return name or "ECHO"  # Sentinel sends CONFIG REWRITE, and does not mind the reply


def _without_strays(context: ApplyContext) -> Group:
    """Look at the group again and return it. Raise PlanAgain if it has several primaries.

    A failover attempt that comes to nothing can hide a second primary from the plan.
    """
    if len((group := look(context)).primaries) > 1:
        raise PlanAgain(f"{first_few([each.name for each in group.primaries])} are all primaries")
    return group


def _sentinel(group: Group, name: str) -> Sentinel:
    """Return the Sentinel with this name. Raise TransientError if it does not answer."""
    if not (found := [each for each in group.live_sentinels if each.name == name]):
        raise TransientError(f"{name} does not answer")
    return found[0]


@dataclass
class _GivePassword(Action):
    """Gives a Sentinel the password that the servers take."""

    sentinel: str
    password: str

    def effects(self) -> Sequence[Effect]:
        """Return the change of the Sentinel's login, without either password."""
        return [Change(f"login of {self.sentinel}", "an old one", "the servers' own")]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, which names the Sentinel whose login changes."""
        return [f"{self.sentinel}: login".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Set the Sentinel's auth-pass, after a wait for any needless failover that it has begun.

        If a server still refuses it then, and the group has a primary, reset the Sentinel. Raise PlanAgain instead if
        the group has several primaries.
        """
        with suppress(GaveUp):  # a failover that it has begun would go through as soon as it sees a replica
            yield from wait_for(context, self._at_work)
        sentinel = _sentinel(_without_strays(context), self.sentinel)
        context.writable(sentinel.server).call("SENTINEL", "SET", sentinel.service, "auth-pass", self.password)
        yield from self.effects()
        with suppress(GaveUp):
            yield from wait_for(context, self._still_refused, _LOGS_IN_AGAIN)
            return
        if look(context).primaries:  # Redis 6.2 keeps its connections, and logs in only on new ones
            yield from _reset(context, self.sentinel)

    def _at_work(self, group: Group) -> str | None:
        """Return a reason to wait while the Sentinel tries to fail over a group that has a primary."""
        is_needless = group.primaries and _sentinel(group, self.sentinel).is_failing_over
        return f"{self.sentinel} is trying to fail over" if is_needless else None

    def _still_refused(self, group: Group) -> str | None:
        """Return a reason to wait while a server refuses the Sentinel's login."""
        known = group.known_to(_sentinel(group, self.sentinel))
        refusing = (each.name for each in group.live if each.name in known and is_refused(known[each.name]))
        return next((f"{name} refuses {self.sentinel}" for name in refusing), None)


@dataclass
class _Rename(Action):
    """Gives a Sentinel the names of the commands that are renamed on the servers."""

    sentinel: str
    names: dict[str, str]  # by command. They are secrets

    def effects(self) -> Sequence[Effect]:
        """Return a change for each renamed command. The new names are secrets, and are not shown."""
        return [Change(f"{command} of {self.sentinel}", "its old name", "the servers' name") for command in self.names]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item for each renamed command, with the Sentinel's name and the command's usual name."""
        return [f"{self.sentinel}: {command}".encode() for command in self.names]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Tell the Sentinel the names that the commands have on the servers, and yield the changes.

        Raise PlanAgain instead if the group has several primaries.
        """
        sentinel = _sentinel(_without_strays(context), self.sentinel)
        for command, name in self.names.items():
            context.writable(sentinel.server).call("SENTINEL", "SET", sentinel.service, "rename-command", command, name)
        yield from self.effects()


@dataclass
class _NamePrimary(Action):
    """Tells each Sentinel of the primary as they tell each other: by a hello message with a newer epoch.

    SENTINEL REMOVE and MONITOR would drop its passwords and scripts, and lose to the epoch of one that is down.
    """

    before: str
    primary: str

    def effects(self) -> Sequence[Effect]:
        """Return the change from the primary that the Sentinels name now to the one that they are to name."""
        return [Change("the primary that Sentinel names", self.before, self.primary)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, with the primary that the Sentinels are to name."""
        return [f"Sentinel names {self.primary}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Publish a hello message that names the primary to each live Sentinel. Raise PlanAgain if it has a rival now.

        Unlike a Sentinel failover, that saves no role and drops no client. So record the roles that need saving, and
        disconnect the former primary's clients.
        """
        group = look(context)
        primary, sentinels = group.member(self.primary), group.live_sentinels
        if rival := next((each for each in group.primaries if each is not primary), None):
            raise PlanAgain(f"{rival.name} has become a primary")
        if primary.is_primary and may_restart_as_replica(context, primary):
            context.records.put(primary.server, UNSAVED_ROLE, True)
        former = next((each for each in group.replicas_of(primary) if each.name == group.named_primary), None)
        if former:
            context.records.put(former.server, UNSAVED_ROLE, True)
        host, port = address_for_sentinels(primary, group)
        epoch = max(int(each.primary["config-epoch"]) for each in sentinels) + 1
        peers = [(*address_in(entry), entry["runid"].decode()) for each in sentinels for entry in each.others]
        for sentinel in sentinels:
            known = [(*address_in(entry), entry["runid"].decode()) for entry in sentinel.others]
            senders = known + [peer for peer in peers if sentinel.id not in (None, peer[2])]
            sender = next((peer for peer in senders if is_port(peer[1])), _NOBODY)
            greeting = ",".join(map(str, (*sender, epoch, sentinel.service, host, port, epoch)))
            commands: list[Command] = [("PUBLISH", HELLO_CHANNEL, greeting)]
            commands += [("SENTINEL", "RESET", sentinel.service)] * (sender is _NOBODY)
            context.writable(sentinel.server).pipeline(commands)
        yield from self.effects()
        if former:
            yield from send_clients_away(context, former)


@dataclass
class _Reset(Action):
    """Has a Sentinel forget the Sentinels that were replaced."""

    sentinel: str
    before: int
    after: int

    def effects(self) -> Sequence[Effect]:
        """Return the change in the number of other Sentinels that this one knows."""
        return [Change(self.sentinel, f"knows {count(self.before, 'other Sentinel')}", f"knows {self.after:,}")]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, which names the Sentinel to reset."""
        return [f"{self.sentinel}: reset".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until all Sentinels agree and know each other, and then reset this one."""
        yield from wait_for(context, lambda group: group.disagreement() or _unmet(group))
        yield from _reset(context, self.sentinel)
        yield from self.effects()


def _reset(context: ApplyContext, name: str) -> Iterator[Event]:
    """Send SENTINEL RESET to the Sentinel `name`, and wait until it knows the live replicas and Sentinels again."""
    sentinel = _sentinel(look(context), name)
    context.writable(sentinel.server).call("SENTINEL", "RESET", sentinel.service)
    yield from wait_for(context, lambda group: _unmet(group, name))


def _unmet(group: Group, name: str | None = None) -> str | None:
    """Return a reason to wait while a Sentinel has yet to find a healthy replica or another live Sentinel, or None.

    Only the Sentinel called `name` is checked, or all live ones if that is None.
    """
    replicas = [each for primary in group.primaries for each in group.replicas_of(primary) if each.is_healthy]
    announced = {each.name for each in replicas if each.info.get("replica_announced") != "0"}
    for sentinel in (each for each in group.live_sentinels if name in (None, each.name)):
        if missing := announced - group.known_to(sentinel).keys():
            return f"{sentinel.name} has not found {min(missing)} yet"
        if sum(not is_down(entry) for entry in sentinel.others) + 1 < len(group.live_sentinels):
            return f"{sentinel.name} has not found all other Sentinels yet"
    return None
