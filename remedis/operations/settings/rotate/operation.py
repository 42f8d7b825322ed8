"""The options and the plan of `rotate`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import ClassVar

from pydantic import Field

from remedis.core.errors import Failure, TransientError, UsageError
from remedis.core.results import ColumnKind, Finding, Table
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Summary
from remedis.framework.operation import Behaviour, Impact, Operation, Order, PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host, is_port
from remedis.operations.settings.rotate.actions import TellSentinel, is_linked
from remedis.operations.settings.rotate.certificates import plan_reload
from remedis.operations.settings.rotate.rotation import Rotation, is_unmet, new_password
from remedis.toolkit.activity.clients import TooManyClients, read_clients
from remedis.toolkit.config.users import Persist
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import GaveUp, look, wait_for
from remedis.toolkit.groups.whole import absentee, command_for, look_at_all

_MOST_SETBACKS = 5
_DROP_BEGUN = "began to drop the old password"
_CLIENT_COLUMNS: dict[str, ColumnKind] = {"address": "text", "name": "text", "connections": "count"}

Stage = Callable[[Rotation], Sequence[Action]]


class Rotate(Operation[Action]):
    """Change a group's password with no failed login, or load renewed certificates.

    In the inventory, make redis_password the new password and redis_old_password the old one. The first run adds the
    new one beside the old, and moves replicas and Sentinels to it. Deploy the applications, and then run --finish.
    A group that has no password gets its first in the same way.
    """

    scope: ClassVar[Scope] = Scope.GROUP
    impact: ClassVar[Impact] = Impact.REMOVES
    order: ClassVar[Order] = Order.UNTIL_A_FAILURE
    no_undo: ClassVar[str] = "remedis keeps no passwords and no certificates; rotate back to the old one"
    example: ClassVar[str] = "remedis rotate --limit cache --check"

    finish: bool = Field(False, description="Drop the old password. Clients that still hold it can no longer log in.")
    certificates: bool = Field(False, description="Load renewed TLS files instead, one server at a time.")
    persist: Persist = Field(
        "auto", description="Without access to the files, rewrite allows CONFIG REWRITE. none saves nothing."
    )

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. With --certificates it works on each server, and otherwise on each group."""
        return Behaviour(Scope.SERVER_AND_PEERS if self.certificates else self.scope, self.impact)

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError for --finish with --certificates, or if a server needs redis_password and has none."""
        if self.certificates and self.finish:
            raise UsageError("--finish is for a password; --certificates needs only one run")
        for host in () if self.certificates else hosts:
            if not host.sentinel_service:
                new_password(host)

    def plan(self, context: PlanContext) -> Actions:
        """Yield the steps that add the new password and move replicas and Sentinels to it, or that reload TLS files.

        With --finish, yield those that remove the old password.
        Raise Failure if a member is down, or if --finish comes while the old password is still needed.
        """
        if self.certificates:
            yield from plan_reload(context)
            return
        with _telling_of_the_drop(context):
            yield from self._plan_password(context)

    def _plan_password(self, context: PlanContext) -> Actions:
        """Yield the steps of this run's two stages, with a check of the first between them, and warnings on clients.

        Before the first step that drops the old password, note in the job that this has begun.
        Raise Failure if a member is down, or if --finish comes while the old password is still needed.
        The stages add the new password, and move replicas and Sentinels to it. --finish moves, and drops the old one.
        """
        if context.job.plans > 1:  # a server may be restarting
            with suppress(GaveUp):
                yield from wait_for(context, absentee)
        group = look_at_all(context)
        if missing := absentee(group):
            raise Failure(f"{missing}. It would be locked out later, so the whole group must be up")
        rotation = Rotation(context, group, self.persist)
        if self.finish:
            if lacking := first_few(rotation.lacking_new):
                raise Failure(f"the new password does not work on {lacking} yet. Run rotate without --finish first")
            first = rotation.moves(repeat=True)
            if unmet := _unmet(first):
                raise Failure(f"the old password is still needed, by {unmet}. Run rotate without --finish first")
            second = rotation.removals()
            yield from _clients(rotation) if rotation.accepts_old else ()
        else:
            first = rotation.additions()
            second = rotation.moves()
        yield from _without_password(rotation)
        yield from _notes([*first, *second])
        yield from (step.as_step() for step in first)
        if second:
            yield Confirm(self.persist, self._stages[:1]).as_step()
        if self.finish and rotation.accepts_old:
            context.job.finished.add(_DROP_BEGUN)
        yield from (step.as_step() for step in second)

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run the action, and raise Failure at its first critical finding."""
        with _telling_of_the_drop(context):
            for event in work.run(context):
                if isinstance(event, Finding) and event.severity == "critical":  # the next stage rests on this one
                    raise Failure(f"{event.subject}: {event.message}")
                yield event

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Wait for the group's links, confirm the stages with fresh logins, and report which passwords still work.

        Raise Failure if a link stays down or a login fails, and PlanAgain if a stage has been undone.
        With --certificates it does nothing.
        """
        if self.certificates:
            return
        with _telling_of_the_drop(context):
            rotation = _confirmed(context, (yield from wait_for(context, _unsound)), self.persist, self._stages)
        servers = count(len(rotation.users), "server")
        user = f"the user {rotation.name}"
        saved = "live only" if self.persist == "none" else "saved"
        if self.persist != "none" and not all(member.host.file_access for member in rotation.group.live):
            saved = "saving not verified"
        if rotation.accepts_old:
            yield Summary(f"{user} takes the new password on {servers}, and no link needs the old one; {saved}")
            message = "the old password still works. Deploy the applications with the new one, and then finish"
            if rotation.is_open:
                message = (
                    f"it still needs no password. Deploy the applications with the user name {rotation.name} and the "
                    "new password (without the name they get an error until the end), and then finish"
                )
            remedy = command_for(context, rotation.group, "rotate", finish=True, persist=self._persist_flag)
            yield Finding("unfinished-rotation", "info", user, message, remedy)
        elif others := [name for name, each in rotation.users.items() if len(each.passwords) > 1]:
            yield Summary(f"{user} takes the new password on {servers}; {saved}")
            message = f"has further passwords on {first_few(others)}. To drop one, make it redis_old_password"
            yield Finding("further-passwords", "warning", user, message)
        else:
            yield Summary(f"{user} takes only the new password on {servers}; {saved}")

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return what the run would do, going by the flags alone. Outside a check, the message is empty."""
        if not check:
            return ""
        if self.certificates:
            return "would load its TLS files"
        return "would leave only the new password" if self.finish else "would have the whole group use the new password"

    @property
    def _stages(self) -> list[Stage]:
        """The stages of this run: adding and moving, or with --finish moving and removing."""
        return [Rotation.moves, Rotation.removals] if self.finish else [Rotation.additions, Rotation.moves]

    @property
    def _persist_flag(self) -> str | None:
        """The value of --persist to repeat in a suggested command, or None if it is the default."""
        return None if self.persist == "auto" else self.persist


@dataclass
class Confirm(Action):
    """Looks again before the next stage, since a restart can have taken back what was not saved yet."""

    persist: Persist
    stages: Sequence[Stage]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Look at the group again, and confirm with fresh logins that the stages so far hold.

        Raise PlanAgain if one has been undone, and TransientError if a member is absent. There are no events.
        """
        _confirmed(context, look(context), self.persist, self.stages)
        return iter(())


@contextmanager
def _telling_of_the_drop(context: PlanContext) -> Iterator[None]:
    """Add to a Failure in the block that clients may be shut out, if the job has begun to drop the old password.

    A TransientError passes as it is, so that the runner recovers from it.
    """
    try:
        yield
    except Failure as failure:
        if isinstance(failure, TransientError) or _DROP_BEGUN not in context.job.finished:
            raise
        raise Failure(
            f"{str(failure).rstrip('.')}. This run {_DROP_BEGUN}, so servers may refuse it already. "
            "Once the cause is cured, run rotate --finish again"
        ) from None


def _confirmed(context: PlanContext, group: Group, persist: Persist, stages: Sequence[Stage]) -> Rotation:
    """Return the group's Rotation, after checking that these stages are done and that the new password logs in.

    Raise TransientError if a member is absent. If a stage is no longer done, raise PlanAgain,
    or Failure once that has happened too often.
    """
    if missing := absentee(group):
        raise TransientError(missing)
    rotation = Rotation(context, group, persist)
    if unmet := _unmet(*(stage(rotation) for stage in stages)):
        (setbacks := context.job.kept(_setbacks)).append(unmet)
        if len(setbacks) > _MOST_SETBACKS:
            raise Failure(f"something keeps changing {unmet} back")
        raise PlanAgain(f"{unmet} has changed back")
    for server in rotation.connections:
        with context.session.connect_briefly(replace(server.endpoint, old_password=None)) as fresh:
            fresh.connect()
    return rotation


def _setbacks() -> list[str]:
    """Return an empty list, in which a job notes each time that a confirmed stage no longer holds."""
    return []


def _unmet(*stages: Sequence[Action]) -> str:
    """Return text that names the first few things which these steps have yet to change, or '' if there are none."""
    effects = (step.effects()[0] for stage in stages for step in stage if is_unmet(step))
    return first_few([getattr(effect, "subject", None) or getattr(effect, "path", "") for effect in effects])


def _unsound(group: Group) -> str | None:
    """Return words for the first absent member, or the first link of a replica or Sentinel that is down. Else None."""
    if missing := absentee(group):
        return missing
    if unlinked := next((member.name for member in group.live if not member.is_healthy), None):
        return f"{unlinked} has no link to its primary"
    for sentinel in group.sentinels:
        for entry in (sentinel.primary, *sentinel.replicas, *sentinel.others):
            if is_port(int(entry["port"])) and not is_linked(entry):
                return f"{sentinel.name} has no link to {group.named_in(sentinel, entry)}"
    return None


def _clients(rotation: Rotation) -> Iterator[Event]:
    """Yield a table of the clients logged in as the rotated user, and a warning that some may fail at their next login.

    No server can tell which password they gave.
    """
    try:
        clients = [client for server in rotation.connections for client in read_clients(server)]
        theirs = (each for each in clients if each.user == rotation.name and not each.is_part_of_the_fleet)
        counted = Counter((each.machine, each.name) for each in theirs).most_common()
        names = [f"{name or 'no name'} at {machine} ({number:,})" for (machine, name), number in counted]
        connected = f"Connected now: {first_few(names, 10) or 'none'}"
        yield Table("clients", _CLIENT_COLUMNS, [[*who, number] for who, number in counted])
    except TooManyClients:
        connected = "Too many are connected to list them; see `remedis clients`"
    which = "give no password" if rotation.is_open else "still hold the old password"
    message = f"remedis cannot know which clients {which}. Those stay connected, and fail at their next login"
    yield Finding("clients-not-known", "warning", f"the user {rotation.name}", f"{message}. {connected}")


def _without_password(rotation: Rotation) -> Iterator[Finding]:
    """Yield warnings of servers that have no password, in a group whose old password is being replaced.

    One that the inventory lacks stays open. Any other gets the new password with --finish, which shuts clients out.
    """
    if rotation.left_open:
        message = "has no password and is not in the inventory, so it gets none. To give it one, list it"
        yield Finding("left-open", "warning", first_few(rotation.left_open), message)
    if rotation.old and (names := [name for name, user in rotation.users.items() if user.is_open]):
        message = "has no password now. --finish gives it the new one, and shuts out its clients that give none"
        yield Finding("first-password", "warning", first_few(names), message)


def _notes(steps: Sequence[Action]) -> Iterator[Finding]:
    """Yield findings for Sentinels whose auth-pass cannot be read, and for those that may log the new password."""
    told = [step for step in steps if isinstance(step, TellSentinel)]
    if blind := [step.sentinel.name for step in told if step.is_blind]:
        message = "auth-pass cannot be read without ansible_connection, so each run of the rotation sets it"
        yield Finding("set-unseen", "info", first_few(blind), message)
    if old := sorted({step.sentinel.name for step in told if step.sentinel.server.release.version < (7,)}):
        message = "a Sentinel before Redis 7.0 may write the new password to its own log; clean that afterwards"
        yield Finding("password-in-log", "warning", first_few(old), message)
