"""The options and the plan of `repair`."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Annotated, ClassVar

from pydantic import Field

from remedis.core.errors import Failure, TransientError
from remedis.core.options import File, Metavar, Text
from remedis.core.results import Finding, Severity
from remedis.core.text import command_line, count
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Tally
from remedis.framework.operation import Impact, Operation, PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.cluster import NO_FAILOVER
from remedis.operations.topology.repair.cures import BRINGS_OR_DROPS_MEMBERS, CURES, FREES_ROLES, SAFE_TO_LEAVE
from remedis.operations.topology.repair.outcome import ailment, is_spare, lasting_ailments, unproven_login
from remedis.operations.topology.repair.roles import unsaved_roles
from remedis.operations.topology.repair.stray_data import interrupted_saves
from remedis.server.memory import Memory
from remedis.toolkit.config.borrowed import giving_back
from remedis.toolkit.groups.causes import Cause, causes_of
from remedis.toolkit.groups.causes.roles import CHOOSE
from remedis.toolkit.groups.operation import (
    TOPOLOGY_LOCK,
    first_roles,
    require_known,
    returned_priorities,
    topology_table,
)
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.roster import untied_warning
from remedis.toolkit.groups.slots.stranded import stranded_keys
from remedis.toolkit.groups.successor import roles_of
from remedis.toolkit.groups.survey import GaveUp, look, wait_for
from remedis.toolkit.groups.writes import failed_write, reporting_failed_snapshots
from remedis.toolkit.keys.removal.archiving import prepare_archive

_MAY_PASS = 5.0  # seconds; a replica reconnects in one, and Sentinels tell each other their news in two
_MAY_BE_SERVING = "does not answer us, and may still be serving other clients as a second primary"
_START_WITH_CARE = "See its log. If it is a primary, start it only with its data, since its replicas copy it"
_STOP_IT = "Nothing that remedis can reach shows that it is down. Stop it before clients write to the new primary"


class _Treated:
    """What a job keeps from one plan to the next: the causes met and cured, by code and host, and what came of them."""

    def __init__(self) -> None:
        """Start with no cause seen or cured, no member's run id noted, and no cure refused."""
        self.seen: set[tuple[str, str]] = set()
        self.cured: dict[tuple[str, str], Cause] = {}
        self.passed_over: set[str] = set()
        self.run_ids: dict[str, str] = {}  # of the members that were up when a cause was met
        self.is_refused = False  # in the last plan
        self.lasting: list[str] = []  # what the last plan leaves wrong

    def fallen_member(self, group: Group) -> str | None:
        """Return a message if a member has stopped answering since a cause was met. Raise Failure if it has restarted.

        The operator's flags were meant for the first fault, and no plan has shown the second.
        """
        for member in (each for each in group.members.values() if each.name in self.run_ids):
            if member.info.get("run_id") not in (None, self.run_ids[member.name]):
                raise Failure(
                    f"{member.name} has restarted during the repair, and may have lost data, which its replicas then "
                    "lose too. Check its keys and its log, and run `remedis repair --check`"
                )
        fallen = (member.name for member in group.absent if member.name in self.run_ids)
        return next((f"{name} has stopped answering during the repair. {_START_WITH_CARE}" for name in fallen), None)


class Repair(Operation[Action]):
    """Make a broken group serve again, and destroy no copy of data unasked.

    It cures the causes that `doctor` names, such as a missing primary, two primaries, or Sentinels that cannot fail
    over. It changes nothing in a healthy group. A state that it does not recognise is described, and left alone.
    """

    scope: ClassVar[Scope] = Scope.ANY_GROUP
    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "`restore` puts back what it has archived"
    example: ClassVar[str] = "remedis repair --limit cache --check"

    to: Annotated[Text, Metavar("HOST")] | None = Field(None, description="The primary that stays or is promoted.")
    archive: File | None = Field(None, description="Save here what only a stray primary holds, before it rejoins.")
    accept_loss: bool = Field(
        False, description="Allow a step that may lose acknowledged writes which cannot be saved."
    )

    def lock_name(self) -> str | None:
        """Return TOPOLOGY_LOCK, so that no other task changes the group's roles during a repair."""
        return TOPOLOGY_LOCK

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if --to names no host, or the archive cannot be written."""
        require_known(run, "to", [self.to] if self.to else [])
        prepare_archive(run, self.archive, for_replaced=True)

    def plan(self, context: PlanContext) -> Actions:
        """Diagnose the group, and yield a warning for each cause of a fault, followed by the steps that cure it.

        A cure that is refused gives a critical finding instead. So does a stray that was erased before it was saved.
        Steps that save roles and restore settings come last. The job keeps the causes and their outcome for `verify`.
        Raise Failure if the group is broken and no cause is found, or if --to does not fit the group.
        """
        treated = context.job.kept(_Treated)
        group, causes = yield from _diagnose(context, treated)
        chosen = group.find(self.to) if self.to else None
        case = Case(
            context, group, roles_of(context, group), chosen.name if chosen else None, self.archive, self.accept_loss
        )
        first_roles(context, dict(case.roles))
        treated.is_refused = False
        treated.seen |= {(cause.code, cause.host) for cause in causes}
        treated.run_ids |= {member.name: member.run_id for member in group.live if causes}
        yield Tally(causes_found=len(treated.seen))
        yield from interrupted_saves(case)
        if is_spare(group):
            message = "is in no cluster and has no slots, so it serves nothing. `add-node` joins it to one"
            yield Finding("no-cluster", "warning", context.host.name, message)
        if not causes and (problem := ailment(group)):
            yield topology_table(context, case.roles)
            raise Failure(f"left alone, since remedis knows no safe cure for this state: {problem}")
        self._require_apt_choice(chosen, causes, context)
        yield from _limits_of_the_picture(case, is_broken=bool(treated.seen))
        refusals = _foreseen_refusals(causes, case)
        for cause in causes:
            yield Finding(cause.code, "warning", cause.host, cause.evidence.removesuffix(CHOOSE))
            treated.cured[cause.code, cause.host] = cause  # beforehand, since a cure may end by asking for a new plan
            try:
                if refusals and cause.code in FREES_ROLES:
                    raise Failure(refusals.get(cause.code) or _held_back(refusals))
                yield from _cure(cause, case)
            except TransientError:
                raise
            except Failure as refusal:
                del treated.cured[cause.code, cause.host]
                treated.is_refused = True
                yield Finding("not-repaired", "critical", f"{cause.code} on {cause.host}", str(refusal))
        yield from _foresee(case, causes, treated)
        yield from _finish(case, treated)

    def _require_apt_choice(self, chosen: Member | None, causes: Sequence[Cause], context: PlanContext) -> None:
        """Raise Failure if --to does not fit this group. `chosen` is the member that it names, if any.

        In a broken group it must name a member. In a healthy group it must not name a replica.
        Nor may it name a server that only the inventory's groups connect with this group.
        """
        if self.to in context.members[0].untied:
            raise Failure(
                f"left alone, since nothing ties it to {self.to}. If they are one service, set "
                f"redis_replica_of={self.to} for its servers. If they are not, choose the group with --limit"
            )
        if self.to and causes and not chosen:
            raise Failure(f"left alone, since {self.to} is not in this group. Choose the group with --limit")
        if not causes:
            _require_chosen_primary(chosen)

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run the step. If it fails, also report each primary that a failed snapshot has stopped."""
        return reporting_failed_snapshots(context, work.run(context))

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Wait until the group serves. Yield its roles, the faults that are gone, and a warning for each silent member.

        After a refused cure, only report the roles and the faults that are gone, with no wait. Raise PlanAgain if a new
        cause shows. Raise Failure if the wait runs out, a foreseen problem remains, or --to names a replica.
        """
        treated = context.job.kept(_Treated)
        unmet = partial(_unmet, context, treated)
        try:
            group = look(context) if treated.is_refused else (yield from wait_for(context, unmet))
        except GaveUp:
            with suppress(TransientError):
                yield from _report(look(context), context, treated)
            raise
        yield from _report(group, context, treated)
        if treated.is_refused:
            return
        if treated.lasting and (problem := ailment(group)):
            raise Failure(f"it has done what it can, and yet {problem}")
        _require_chosen_primary(group.find(self.to) if self.to else None)
        for member in group.absent:
            yield Finding("node-down", "warning", member.name, "does not answer, and the group serves without it")

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the result's message: how many faults were repaired and keys archived, or "nothing to repair".

        It warns if an old primary may still be serving. It is empty if faults were found and none was repaired.
        """
        if counts["causes"]:
            saved = f"; saved {count(counts['archived_keys'], 'key')}" if counts["archived_keys"] else ""
            unseen = f"; make sure that the old primary is stopped: it {_MAY_BE_SERVING}" * bool(
                counts["unseen_servers"]
            )
            return f"{'would repair' if check else 'repaired'} {count(counts['causes'], 'fault')}{saved}{unseen}"
        if (counts["unsaved_roles"] or counts["lifted_bars"]) and not counts["causes_found"]:
            return "finishes an earlier run"
        return "" if counts["causes_found"] else "nothing to repair"


def _finish(case: Case, treated: _Treated) -> Actions:
    """Yield the steps that follow the cures: saving changed roles and, unless a cure was refused, restoring settings.

    Also warn of each silent server that may still be a primary, and keep its name in `treated` for later plans. Then
    yield the planned table of roles or, if there was no fault, findings on stranded keys.
    """
    treated.passed_over.update(case.passed_over)
    for name in sorted(treated.passed_over):
        yield Tally(unseen_servers=1)
        yield Finding("may-be-serving", "warning", name, f"{_MAY_BE_SERVING}. {_STOP_IT}")
    yield from unsaved_roles(case)
    if not treated.is_refused:
        yield from _given_back(case)
    if treated.seen:
        if case.context.run.check:  # a real run counts what `verify` finds repaired
            yield Tally(causes=len(treated.cured))
        yield topology_table(case.context, case.roles)
    else:
        yield from stranded_keys(case.context, case.group)


def _given_back(case: Case) -> Actions:
    """Yield the steps that restore cluster-replica-no-failover and replica-priority to their old values.

    This run, or a killed one, has changed them to steer an election.
    """
    context, group = case.context, case.group
    nodes = [member.server for member in group.live if member.node]
    for step in chain(giving_back(context, nodes, NO_FAILOVER), returned_priorities(context, group)):
        yield Tally(lifted_bars=1)
        yield step


def _require_chosen_primary(chosen: Member | None) -> None:
    """Raise Failure if `chosen`, the member that --to names, is a replica. Call it only for a group that serves."""
    if chosen and not chosen.is_primary:
        raise Failure(f"the group serves, and {chosen.name} is not its primary. `remedis failover --to` changes that")


def _limits_of_the_picture(case: Case, *, is_broken: bool) -> Iterator[Finding]:
    """Yield a warning if another primary may belong to this group, and a note for each primary at its maxmemory.

    A full primary may evict keys to make room for our own commands.
    Unless this group `is_broken`, only the first of the selected groups concerned gives the warning.
    Also warn that --archive saves nothing in a cluster.
    """
    context, group = case.context, case.group
    own = (group.primaries or group.live or context.members)[0].name
    # Of several sound groups, one says it for all.
    is_first = not any(name < own and name in context.selected for name in context.members[0].untied)
    if (warning := untied_warning(context.members, own)) and (is_broken or is_first):
        yield Finding("other-primary", "warning", own, warning)
    if case.archive and group.is_cluster and is_broken:
        yield Finding("cannot-archive", "warning", own, "--archive saves nothing in a cluster. Copy the nodes' dumps")
    for primary in group.primaries:
        if (memory := Memory.from_info(primary.info)).evicts and not memory.room:
            message = "is at its maxmemory, so it may evict some keys to make room for remedis's commands"
            yield Finding("near-maxmemory", "info", primary.name, message)


def _unmet(context: PlanContext, treated: _Treated, group: Group) -> str | None:
    """Diagnose the group again after the cures, and return a message on what is still wrong, or None.

    The problems in `treated.lasting` do not count. If nothing else is wrong, each primary is sent a test write. Raise
    PlanAgain for a cause that no plan has seen, and Failure if a member has restarted during the repair.
    """
    if fallen := treated.fallen_member(group):
        return fallen
    causes = causes_of(group, context)
    if new := [cause for cause in causes if (cause.code, cause.host) not in treated.seen]:
        raise PlanAgain(f"{new[0].code} on {new[0].host}")
    if causes:
        return f"{causes[0].code} on {causes[0].host}: {causes[0].evidence}"
    if problem := ailment(group, but=treated.lasting):
        return problem
    if treated.cured and (problem := unproven_login(group)):
        return problem
    return None if treated.lasting and ailment(group) else failed_write(group, context)


def _foresee(case: Case, causes: Sequence[Cause], treated: _Treated) -> Iterator[Finding]:
    """Store in `treated.lasting` the problems that the cures will leave, and yield a finding for each.

    `verify` then does not wait for them to pass. None is stored if there is no cause, or a cure was refused. No finding
    is yielded if a cure changes which members the group has, since that may mend them.
    """
    treated.lasting = lasting_ailments(case.group, case.roles) if causes and not treated.is_refused else []
    if not any(cause.code in BRINGS_OR_DROPS_MEMBERS for cause in causes):
        severity: Severity = "critical" if case.context.run.check else "warning"  # a real run is judged by `verify`
        for problem in treated.lasting:
            yield Finding("not-repaired", severity, case.context.host.name, f"after the repair, {problem}")


def _report(group: Group, context: PlanContext, treated: _Treated) -> Iterator[Event]:
    """Yield the table of roles as they are now, and a count and a note for each cause that is gone.

    That note takes the place of the plan's warning.
    """
    left = {cause.code for cause in causes_of(group, context)} if treated.cured else set()
    if any(member.is_detached for member in group.live):
        left |= {"split-brain", "orphan-replica"}
    for cause in (each for each in treated.cured.values() if each.code not in left):
        before = cause.evidence.removesuffix(CHOOSE)
        yield Tally(causes=1)
        yield Finding(cause.code, "info", cause.host, f"{cause.code} is repaired. Before: {before}")
    if treated.seen:
        yield topology_table(context, group.roles())


def _diagnose(context: PlanContext, treated: _Treated) -> Generator[Event, None, tuple[Group, list[Cause]]]:
    """Return the group's state and the causes of its faults, after waiting for faults that may pass by themselves.

    Yield a warning if it has got a primary meanwhile, since such a failover can lose writes.
    Raise Failure if a member has restarted since an earlier plan of this job, or has gone down and stays so.
    """
    deadlines: dict[str, float] = {}
    seen: list[tuple[Group, list[Cause]]] = []

    def may_pass(what: str, seconds: float) -> bool:
        """Return whether it is still worth waiting for `what`. The first call for it sets a deadline `seconds` away."""
        now = time.monotonic()
        return now < deadlines.setdefault(what, now + seconds)

    def unrest(group: Group) -> str | None:
        """Store the group and its causes in `seen`, and return a reason to wait longer, or None.

        It waits for a fault that may yet pass by itself, and for a member that has gone down. `seen` is emptied then.
        """
        if fallen := treated.fallen_member(group):
            seen.clear()
            return fallen
        seen[:] = [(group, causes := causes_of(group, context))]
        if causes:
            passing = (cause for cause in causes if may_pass(cause.code, cause.may_pass))
            return next((f"in case {cause.code} on {cause.host} passes by itself" for cause in passing), None)
        if group.is_failing_over or any(member.is_catching_up for member in group.members.values()):
            deadlines.pop("", None)
        elif not group.live:
            return None
        return problem if (problem := ailment(group) or unproven_login(group)) and may_pass("", _MAY_PASS) else None

    try:
        yield from wait_for(context, unrest)
    except GaveUp:
        if not seen:
            raise
    group, causes = seen[0]
    if "no-primary" in deadlines and group.sentinels and any(each.histories[1:] for each in group.primaries):
        message = "has become the primary while remedis waited. Any writes that had not reached it are lost"
        yield Finding("failed-over", "warning", group.primaries[0].name, message)
    return group, causes


def _foreseen_refusals(causes: Sequence[Cause], case: Case) -> dict[str, str]:
    """Plan the cures as a dry run, and return the message of each that would be refused, by the code of its cause.

    That is done only if there are several causes and one is in FREES_ROLES, since its cure must wait after a refusal.
    Otherwise the result is empty.
    """
    refusals, rehearsal = {}, replace(case, roles=dict(case.roles), passed_over=[])
    if len(causes) > 1 and any(cause.code in FREES_ROLES for cause in causes):
        for cause in (each for each in causes if each.code not in SAFE_TO_LEAVE):
            try:
                list(_cure(cause, rehearsal))
            except TransientError:
                raise
            except Failure as refusal:
                refusals[cause.code] = str(refusal)
    return refusals


def _held_back(refusals: Mapping[str, str]) -> str:
    """Return the message that a cure must wait, since the first cure in `refusals` was refused."""
    code, why = next(iter(refusals.items()))
    return f"its cure would let roles change, so it waits until {code} is repaired: {why}"


def _cure(cause: Cause, case: Case) -> Actions:
    """Yield the steps of a cause's cure. Raise Failure if `repair` has none for it."""
    if cure := CURES.get(cause.code):
        yield from cure(cause, case)
    elif cause.task and cause.task != "repair":
        raise Failure(f"another task cures this: {command_line(cause.task, **cause.flags)}")
    else:
        raise Failure(f"remedis has no safe cure: {cause.evidence}")
