"""The cures that give a plain or a Sentinel group one primary, which all the other servers follow."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, Finding
from remedis.core.text import first_few
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Tally
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import UNSAVED_COPY, UNSAVED_ROLE, Case
from remedis.operations.topology.repair.fitness import check_promotion, drawbacks_of, require_own_address
from remedis.operations.topology.repair.full_sync import check_sync_from
from remedis.operations.topology.repair.sentinels import name_primary
from remedis.operations.topology.repair.stray_data import SaveReplica, archived_keys, save_copy, unsaved_copy
from remedis.toolkit.groups import planner
from remedis.toolkit.groups.addresses import address_for, follows_itself
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.roles import copies_to_save, followers_to_save, may_lose_writes
from remedis.toolkit.groups.handover import send_clients_away
from remedis.toolkit.groups.membership import follow, follow_by_full_sync
from remedis.toolkit.groups.one_primary import evident_primary, plan_one_primary
from remedis.toolkit.groups.operation import CHOSEN_PRIMARY, describe_role, finish_hand_overs, serving_roles
from remedis.toolkit.groups.persistence import may_restart_as_replica, save_roles
from remedis.toolkit.groups.picture import Group, either_takes_own_writes, takes_own_writes
from remedis.toolkit.groups.planner import Mending, Role
from remedis.toolkit.groups.roster import parking_addresses, untied_warning
from remedis.toolkit.groups.successor import libraries_lacking, refusal_of_writes, require_databases
from remedis.toolkit.groups.survey import look

_DETACHED = "takes no writes"
# A detached server follows port 0 of its own loopback. Sentinel repoints a replica whose wrong primary has stood still
# for a while, which would erase its data. So the spelling changes while it is read.
_RESPELL_EVERY = 0.7  # seconds


def one_primary(cause: Cause, case: Case) -> Actions:
    """Yield the steps that leave a group outside a cluster with one primary, which all other servers follow.

    They detach stray servers, archive their keys, promote a server if needed, and repoint Sentinels and replicas. If a
    FAILOVER is stuck, they only end that. Warn of what may be lost, and put the resulting roles, and any silent servers
    that are passed over, in `case`. Raise Failure if it is unsafe, or needs --to, --archive or --accept-loss.
    """
    group, roles = case.group, case.roles
    if not cause.task:
        raise Failure(cause.evidence)
    if any(member.is_handing_over for member in group.live):
        yield from finish_hand_overs(case.context, group)
        case.roles = serving_roles(case.context, group)
        return
    primary = _chosen_primary(case)
    plan = plan_one_primary(roles, primary)
    _require_allowed(case, primary, plan)
    _require_fit(group, group.member(primary), plan)
    if any(isinstance(each, planner.Rejoin) for each in plan):
        require_own_address(case.context, group, group.member(primary))
    if planner.TakeOver(primary) in plan:
        yield from check_promotion(group.member(primary), group.live, case.to)
    actions = [_action_for(transition, plan, case, primary) for transition in plan]
    if case.archive:  # before the first rejoins, which may give a full sync to those behind it
        first = next((at for at, each in enumerate(plan) if isinstance(each, planner.Rejoin)), len(plan))
        followers = followers_to_save(group, roles, plan)
        actions[first:first] = [SaveReplica(name, primary, case.archive, case.accept_loss) for name in followers]
    # Before a promotion, so that no Sentinel promotes another. Before a long read of a stray, for its clients' sake.
    place = next((at for at, each in enumerate(plan) if isinstance(each, planner.TakeOver)), None)
    place = sum(isinstance(each, planner.Detach) for each in plan) if place is None else place
    actions[place:place] = name_primary(case, primary)
    yield from _consequences(case, primary, plan)
    if planner.TakeOver(primary) in plan and group.primaries:
        message = (
            f"stops taking writes, and {primary} takes them only once the comparison has ended. If the run stops "
            "before that, the group has no primary until you run it again"
        )
        yield Finding("writes-stop", "warning", group.primaries[0].name, message)
    if may_lose_writes(group, plan):
        case.passed_over += [member.name for member in group.absent if member.host.listed]
    yield from (action.as_step() for action in actions)
    case.roles = planner.roles_after(roles, *plan)


def unsaved_roles(case: Case) -> Actions:
    """Yield the step that writes to the config files the roles which this run or an unfinished one has changed."""
    if names := [each.name for each in case.group.live if case.context.records.get(each.server, UNSAVED_ROLE)]:
        yield Tally(unsaved_roles=len(names))
        yield _SaveRoles(names).as_step()


def _chosen_primary(case: Case) -> str:
    """Return the server that --to names, or else the evident primary. Raise Failure if that gives no usable one."""
    group, roles = case.group, case.roles
    if not case.to:
        if primary := evident_primary(
            roles, group.named_primary, lambda name: drawbacks_of(group.member(name), group.live)
        ):
            return primary
        raise Failure("nothing shows which server is to be the primary. Name it with --to")
    if not roles[case.to].holding:
        raise Failure(f"{case.to}, which --to names, does not answer")
    if (source := planner.source_of(roles, case.to)) != case.to:
        raise Failure(f"{case.to} is a healthy replica of {source}. Give --to {source}, and use `failover` afterwards")
    return case.to


def _require_allowed(case: Case, primary: str, plan: Sequence[Mending]) -> None:
    """Raise Failure if the plan needs --to, --archive or --accept-loss, and that is not given.

    Also raise it if REPLICAOF is renamed on a server that gets a new role, or if a stray has replica-read-only no.
    """
    group, lacking = case.group, []
    if not case.to and planner.TakeOver(primary) in plan and (warning := untied_warning(case.context.members, primary)):
        lacking.append(f"{warning}. If they are two services, add --to {primary}")
    # Where --accept-loss is due anyway, it is asked for below, and covers the replicas that are only behind.
    accept_loss = case.accept_loss or may_lose_writes(group, plan)
    if not case.archive and (saved := copies_to_save(group, case.roles, plan, accept_loss=accept_loss)):
        lacking.append(f"{first_few(saved)} may hold writes that {primary} lacks. Add --archive FILE to save them")
    if may_lose_writes(group, plan) and not case.accept_loss:
        lacking.append(
            f"{_loss(group, primary)}. It may still be serving clients that reach it, so make sure that it is "
            "stopped. If it will not be back soon, add --accept-loss"
        )
    if lacking:
        raise Failure("; ".join(lacking))
    for member in (group.member(each.server) for each in plan):
        if not member.server.offers("replicaof"):
            raise Failure(f"REPLICAOF is renamed on {member.name}, so it cannot be given a new role")
    for member in (group.member(each.server) for each in plan if isinstance(each, planner.Detach)):
        if member.server.setting("replica-read-only") == "no":
            raise Failure(
                f"{member.name} has replica-read-only no, so nothing would stop its writes. Run `remedis harden --only "
                f"--set replica-read-only=yes --limit {member.name}` first"
            )
        if not case.accept_loss and (library := libraries_lacking(member, group.member(primary))):
            raise Failure(
                f"{primary} lacks {library}, which {member.name} has, and an archive holds no functions. "
                "FUNCTION LOAD REPLACE it there, or add --accept-loss"
            )


def _require_fit(group: Group, primary: Member, plan: Sequence[Mending]) -> None:
    """Raise Failure if a server has too few databases for the data that the plan gives it.

    Also raise it if the plan detaches a primary that takes writes, while `primary` would refuse them.
    """
    for transition in plan:
        if isinstance(transition, planner.Rejoin):
            require_databases(primary, group.member(transition.server))
        elif isinstance(transition, planner.SaveCopy):
            require_databases(group.member(transition.server), primary)
    # Where Sentinels name it, the clients are there already, and the stray must be saved before Sentinel erases it.
    if primary.name == group.named_primary or not (refusal := refusal_of_writes(primary, len(group.live) - 1)):
        return
    for stray in (each for each in group.primaries if planner.Detach(each.name) in plan):
        if not refusal_of_writes(stray, int(stray.info["connected_slaves"])):
            raise Failure(
                f"{stray.name} takes writes, and {primary.name} would refuse them: {refusal}. Mend that first, or give "
                f"--to {stray.name}"
            )


def _loss(group: Group, primary: str) -> str:
    """Return a sentence on which writes a promotion of this server gives up."""
    followed = [member.name for member in group.absent if group.replicas_of(member)]
    gone = first_few(followed or [member.name for member in group.absent]) or "the old primary"
    if not group.absent and not (member := group.member(primary)).is_primary and follows_itself(member):
        return f"{primary} follows itself. If it had another primary before, the last writes are lost with that server"
    return f"writes that {gone} acknowledged, and that never reached {primary}, are lost with it"


def _consequences(case: Case, primary: str, plan: Sequence[Mending]) -> Iterator[Finding]:
    """Yield findings on what it may cost to make `primary` the only primary by this plan.

    They cover lost writes, functions and replicas' keys, an old primary's return, and clients that are not told.
    Raise Failure if `primary` lacks the memory for a sync.
    """
    group = case.group
    if may_lose_writes(group, plan):
        yield Finding("writes-may-be-lost", "warning", primary, _loss(group, primary))
        for member in (each for each in group.absent if each.host.listed):
            host, port = address_for(group.member(primary), group.member(primary), group)
            message = (
                f"before you start it again, put `replicaof {host} {port}` in its config file, or it may be a second "
                "primary. Copy its data files first, if you want the writes that only they have"
            )
            yield Finding("old-primary", "warning", member.name, message)
    for stray in (group.member(each.server) for each in plan if isinstance(each, planner.Detach)):
        if library := libraries_lacking(stray, group.member(primary)):
            yield Finding("cannot-archive", "warning", stray.name, f"loses {library}, which {primary} lacks")
    if not case.archive:
        yield from (unsaved_copy(name, primary) for name in followers_to_save(group, case.roles, plan))
    if any(isinstance(each, planner.Rejoin) for each in plan):
        yield from check_sync_from(group.member(primary))
    for sentinel in (each for each in group.live_sentinels if group.believed_primary(each) != primary):
        if names := sorted(sentinel.services - {sentinel.service}):
            message = (
                f"also watches {group.believed_primary(sentinel)} as {first_few(names)}, and is not told of {primary} "
                "under that name. Point it there with SENTINEL REMOVE and SENTINEL MONITOR"
            )
            yield Finding("clients-not-told", "warning", sentinel.name, message)
    is_moved = any(isinstance(each, planner.TakeOver) or not case.roles[each.server].primary for each in plan)
    if is_moved and not group.sentinels:
        message = "only it takes writes once the repair is done. Point all clients there"
        yield Finding("clients-not-told", "info", primary, message)


def _action_for(transition: Mending, plan: Sequence[Mending], case: Case, primary: str) -> Action:
    """Return the step that carries out one of the planner's transitions."""
    roles = case.roles
    found = describe_role(replace(roles[transition.server], healthy=True))
    match transition:
        case planner.Detach(server):
            return _Detach(roles[server], found, _DETACHED, primary)
        case planner.SaveCopy(server):
            return _SaveCopy(server, primary, case.archive, case.accept_loss)
        case planner.TakeOver(server):
            return _TakeOver(roles[server], found, "primary", roles)
        case planner.Rejoin(server):
            is_mirror = planner.source_of(roles, server) != server
            before = _DETACHED if planner.Detach(server) in plan else found
            needs_full_sync = either_takes_own_writes(case.group.member(server), case.group.member(primary))
            return _Rejoin(roles[server], before, f"replica of {primary}", primary, is_mirror, needs_full_sync)


@dataclass
class _ChangeRole(Action):
    """Gives one server a new role, if the group is still as the plan saw it."""

    planned: Role
    before: str
    after: str

    def effects(self) -> Sequence[Effect]:
        """Return the server's change from its old role to its new one."""
        return [Change(self.planned.name, self.before, self.after)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, with the server's name and its new role."""
        return [f"{self.planned.name}: {self.after}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Change the server's role by `_change` and `_after_change`, and yield any warnings and the change.

        First record that the role is not in its config file yet, so that a later step or run saves it.
        """
        group = look(context)
        member = group.member(self.planned.name)
        context.records.put(member.server, UNSAVED_ROLE, True)
        self._change(context, group, member)
        yield from self._after_change(context, group, member)
        yield from self.effects()

    def _after_change(self, context: ApplyContext, group: Group, member: Member) -> list[Finding]:
        """Do what must follow the change of role, and return any warnings. By default there is nothing to do.

        `group` and `member` are as they were before the change.
        """
        return []

    def _change(self, context: ApplyContext, group: Group, member: Member) -> None:
        """Send the commands that give the server its new role. Each subclass has its own."""
        raise NotImplementedError


@dataclass
class _Detach(_ChangeRole):
    """Makes a server a replica of nobody. It keeps its data and refuses writes, also if remedis goes away."""

    primary: str  # the one that it is to rejoin

    def _change(self, context: ApplyContext, group: Group, member: Member) -> None:
        """Send REPLICAOF with an address where nothing listens, so the server keeps its data and refuses writes.

        If it has keys, record that they are not saved yet. Under Sentinel, the job then neither pauses nor stops until
        they are.
        """
        context.writable(member.server).call("REPLICAOF", parking_addresses(self.primary)[0], 0)
        if member.keys:
            context.records.put(member.server, UNSAVED_COPY, True)
        _hurry_under_sentinel(context, group, member)


def _hurry_under_sentinel(context: ApplyContext, group: Group, stray: Member) -> None:
    """Set `job.outage` to a warning that Sentinel may erase the detached `stray`, if the group has Sentinels.

    While that is set, the job neither pauses nor stops, and it reports the warning if it fails.
    """
    if group.sentinels:
        message = "is detached, and not yet saved. Sentinel erases it after its failover-timeout, so run again soon"
        context.job.outage = Finding("stray-at-risk", "warning", stray.name, message)


@dataclass
class _TakeOver(_ChangeRole):
    """Promotes a server of a group that has no primary."""

    roles: planner.Roles

    def _change(self, context: ApplyContext, group: Group, member: Member) -> None:
        """Send the server REPLICAOF NO ONE, after recording that it is the chosen primary and needs no saving.

        Raise PlanAgain instead if the group has a primary, a server or a link has come back, or a replica has got more
        writes since the plan.
        """
        if group.primaries or {each.name for each in group.live} - {
            name for name, role in self.roles.items() if role.holding
        }:
            raise PlanAgain("a server has come back, or has become a primary")
        if any(replica.is_healthy for member in group.absent for replica in group.replicas_of(member)):
            raise PlanAgain("a replica has its link again")
        if alive := next((each for each in group.absent if each.refuses_us), None):
            raise PlanAgain(f"{alive.name} is alive")
        for each in group.live:
            if not each.is_detached:
                _require_unchanged(group, self.roles[each.name])
        context.records.put(member.server, CHOSEN_PRIMARY, True)
        context.records.remove(member.server, UNSAVED_COPY)
        context.writable(member.server).call("REPLICAOF", "NO", "ONE")


@dataclass
class _Rejoin(_ChangeRole):
    """Makes a server a replica of the group's one primary."""

    primary: str
    is_mirror: bool  # it had all its data from a stray, which is saved
    needs_full_sync: bool  # a partial one would keep what clients have changed on a writable replica

    def _change(self, context: ApplyContext, group: Group, member: Member) -> None:
        """Have the server follow the primary, by a full sync if `needs_full_sync` is set.

        First record that this is the chosen primary and, if it could restart as a replica, that its role needs saving.
        Raise PlanAgain if it is not the only primary now, or if the server has got more writes since the plan.
        """
        if group.primaries != [group.member(self.primary)]:
            raise PlanAgain(f"{self.primary} is not the one primary")
        if not (member.is_detached or self.is_mirror or group.primary_of(member) == self.primary):
            _require_unchanged(group, self.planned)
        (primary,) = group.primaries
        context.records.put(primary.server, CHOSEN_PRIMARY, True)
        if may_restart_as_replica(context, primary):  # someone may have promoted it by hand
            context.records.put(primary.server, UNSAVED_ROLE, True)
        if self.needs_full_sync:
            follow_by_full_sync(context, member, address_for(member, primary, group))
        else:
            follow(context, group, member, primary)

    def _after_change(self, context: ApplyContext, group: Group, member: Member) -> list[Finding]:
        """Disconnect a former stray's clients, so that they ask Sentinel. Return a warning if that fails."""
        return send_clients_away(context, member) if member.is_detached and group.sentinels else []


def _require_unchanged(group: Group, planned: Role) -> None:
    """Raise PlanAgain if the server has keys, and its replication offset has moved since the plan."""
    now = group.roles()[planned.name]
    if now.keys and now.offset != planned.offset:
        raise PlanAgain(f"{planned.name} has got more writes")


@dataclass
class _SaveCopy(Action):
    """Saves the keys that a detached server alone holds, or holds otherwise than the primary."""

    server: str
    primary: str
    archive: Path | None
    accept_loss: bool

    def effects(self) -> Sequence[Effect]:
        """Return one change, which says that the server's differing keys go to the archive. [] without --archive."""
        return [archived_keys(self.server, self.primary, self.archive)] if self.archive else []

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Archive the keys that the primary lacks or holds otherwise, and yield the progress and the counts.

        Under Sentinel, the job neither pauses nor stops meanwhile. At the end, the record that the keys are unsaved is
        removed. Before a Failure that leaves the server detached is raised again, yield a warning that it refuses
        writes.
        """
        group = look(context)
        stray = group.member(self.server)
        _hurry_under_sentinel(context, group, stray)
        try:
            yield from self._save(context, group)
        except _NotDetached:
            context.job.outage = None
            raise
        except Failure as failure:
            if not isinstance(failure, TransientError):
                message = "has not rejoined, and takes no writes while it is detached. Mend the cause, and run again"
                yield Finding("stray-stopped", "warning", self.server, message)
            raise
        context.records.remove(stray.server, UNSAVED_COPY)
        context.job.outage = None

    def _save(self, context: ApplyContext, group: Group) -> Iterator[Event]:
        """Compare the detached server with the primary, archive what differs, and yield the progress and the change.

        Under Sentinel, send it REPLICAOF with another spelling of its dead address now and then, so that Sentinel does
        not repoint it. Raise Failure if it has keys and there is no --archive, or if it is no longer detached.
        """
        stray, primary = group.member(self.server), group.member(self.primary)
        _require_detached(stray)
        if not stray.keys:
            return
        if not self.archive:
            raise Failure(f"{stray.name} has taken writes meanwhile. Add --archive FILE to save them")
        spellings, respelt_at = cycle(parking_addresses(self.primary)), time.monotonic()
        with closing(save_copy(context, stray, primary, self.archive, accept_loss=self.accept_loss)) as events:
            for event in events:
                yield event
                if group.sentinels and time.monotonic() - respelt_at > _RESPELL_EVERY:
                    _require_detached(stray)
                    context.writable(stray.server).call("REPLICAOF", next(spellings), 0)
                    respelt_at = time.monotonic()
        _require_detached(stray)
        yield from self.effects()


class _NotDetached(Failure):
    """Someone else has given a detached server a role, or has let it take writes."""


def _require_detached(stray: Member) -> None:
    """Raise _NotDetached unless the server is still detached and read-only."""
    now = replace(stray, info=stray.server.info("replication"))
    if not now.is_detached:
        raise _NotDetached(f"something else has given {stray.name} a new role before all its data was saved")
    if takes_own_writes(now):
        raise _NotDetached(f"{stray.name} has replica-read-only no, and so still takes writes")


@dataclass
class _SaveRoles(Action):
    """Writes the new roles to the servers' config files."""

    names: Sequence[str]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Save the roles of the servers that answer and are not detached, and remove their unsaved-role records."""
        members = [each for each in look(context).live if each.name in self.names and not each.is_detached]
        yield from save_roles(context, members)
        for member in members:
            context.records.remove(member.server, UNSAVED_ROLE)
