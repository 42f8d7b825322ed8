"""Handing a primary's role to a replica, so that no acknowledged write is lost, whichever request is the last."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, Finding
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Pause, Tally
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action
from remedis.keyspace.members import Member, replica_addresses
from remedis.keyspace.replication import catches_up, has_reached, within
from remedis.server.replication_stream import StreamPosition
from remedis.toolkit.activity.clients import read_clients
from remedis.toolkit.config.logins import require_rights
from remedis.toolkit.groups.addresses import listed_address
from remedis.toolkit.groups.announcement import (
    Announcement,
    SentinelsRefuse,
    no_able_sentinel,
    require_fit_sentinels,
    return_priorities,
    rivals_of,
)
from remedis.toolkit.groups.persistence import save_roles
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Promote, Roles, replicas_of, require_safe, shard_of
from remedis.toolkit.groups.redirects import require_reachable
from remedis.toolkit.groups.settings import require_defaults
from remedis.toolkit.groups.successor import check_successor, require_same_keys, roles_of
from remedis.toolkit.groups.survey import look, wait_for
from remedis.toolkit.groups.switch import (
    CATCH_UP,
    address_of_old_primary,
    ask,
    end_pause,
    settle,
    switch,
    switch_in_cluster,
    time_until_election,
)
from remedis.toolkit.groups.whole import command_for
from remedis.toolkit.groups.writes import is_paused

_CLOSE_ENOUGH = 0.1  # seconds behind
_RIVALS_CATCH_UP = 2.0  # seconds
_OUTAGE = 2.0  # seconds without a primary that get a warning


def check_hand_over(context: PlanContext, group: Group, roles: Roles, promotion: Promote) -> Iterator[Finding]:
    """Raise Failure if a hand-over to this replica would lose writes, lock clients out, or stop half way.

    Yield warnings for settings that differ. Nothing is changed. `roles` are those just before the promotion.
    """
    successor = group.member(promotion.replica)
    primary = group.member(roles[successor.name].primary or "")
    shard = [group.members[role.name] for role in shard_of(roles, primary.name) if group.members[role.name].connection]
    require_defaults(shard)
    followers = [
        primary,
        *(each for each in shard if roles[each.name].primary == primary.name and each is not successor),
    ]
    yield from check_successor(primary, successor, followers)
    if _follows_already(group, successor, primary):
        require_same_keys(primary, successor)
    if group.is_cluster:
        owners = [role for role in roles.values() if role.serves and not role.primary]
        if sum(role.healthy for role in owners) <= len(owners) // 2:
            raise Failure("most primaries are down, so no replica would get its votes")
        require_reachable(context, primary, successor)
        return
    _require_commands(followers, successor, is_watched=bool(group.sentinels))
    if _follows_already(group, successor, primary):
        listed_address(group, primary, successor)
    if group.sentinels:
        require_fit_sentinels(group)
        _check_rivals(group, roles, primary, successor)


def _follows_already(group: Group, replica: Member, primary: Member) -> bool:
    """Return whether `replica` is a linked replica of the primary `primary` now, and not only later in a plan."""
    return group.primary_of(replica) == primary.name and replica.is_healthy and primary.is_primary


def require_no_open_slot(context: PlanContext, group: Group, primary: Member) -> None:
    """Raise Failure if a slot is on its way to or from a primary.

    On Redis a replica knows nothing of that, so as the primary it would hide the keys that have moved already.
    """
    if not primary.node:
        return
    slots = {*primary.own.migrating, *primary.own.importing, *group.open_on_replicas_alone(primary)}
    for other in group.primaries:
        moves = (*other.own.migrating.items(), *other.own.importing.items())
        slots |= {slot for slot, partner in moves if partner == primary.id}
    if slots:
        raise Failure(
            f"slot {min(slots)} is on its way to or from {primary.name}, and a failover would hide its keys. If no "
            f"move is running, close it with `{command_for(context, group, 'rebalance', repair=True)}`"
        )


def _require_commands(followers: Sequence[Member], successor: Member, *, is_watched: bool) -> None:
    """Raise Failure if a server lacks a command or a right that the hand-over needs.

    The primary is `followers[0]`. `is_watched` says that the group has Sentinels, which use other commands.
    """
    primary = followers[0]
    if old := next((member for member in (primary, successor) if not member.server.offers("failover")), None):
        raise Failure(
            f"{old.name} ({old.server.release}) cannot pause writes alone, so a failover could lose some. That needs "
            "the FAILOVER of Redis 6.2, or a cluster. Stop the writers, and use REPLICAOF or SENTINEL FAILOVER by hand"
        )
    for member in (successor, *followers):
        for command in ("slaveof", "multi") if is_watched else ("replicaof",):
            if not member.server.offers(command):
                raise Failure(f"{command.upper()} is renamed on {member.name}, so it could not be given a new primary")
    require_rights(primary.server, primary.name, ["failover"])
    for member in () if is_watched else (successor, *followers[1:]):
        require_rights(member.server, member.name, ["replicaof"])


def _check_rivals(group: Group, roles: Roles, primary: Member, successor: Member) -> None:
    """Raise Failure if Sentinel could promote a replica other than `successor` that is not fit to be the primary.

    Fit means in sync with `primary`, having its keys, and passing `check_successor`.
    """
    fit = {role.name for role in replicas_of(roles, primary.name) if role.healthy and not role.diverged}
    for name in rivals_of(group, successor.name):
        if name == primary.name:  # it has yet to hand over to this one
            continue
        try:
            if name not in fit:
                raise Failure("it is not in sync, or remedis cannot reach it")
            list(check_successor(primary, group.member(name), [primary, successor]))
            if _follows_already(group, group.member(name), primary):
                require_same_keys(primary, group.member(name))
        except TransientError:
            raise
        except Failure as flaw:
            cure = "Mend that, or give it replica-priority 0"
            raise Failure(f"Sentinel could pick {name} instead of {successor.name}, and {flaw}. {cure}") from None


@dataclass
class HandOver(Action):
    """Promote one replica. The old primary becomes its replica, and both save their roles."""

    primary: str
    promotion: Promote

    @property
    def replica(self) -> str:
        """The name of the replica that takes over."""
        return self.promotion.replica

    def effects(self) -> Sequence[Effect]:
        """Return the role changes of the old primary and of the replica, and a count of one failover."""
        return [
            Change(self.primary, "primary", f"replica of {self.replica}"),
            Change(self.replica, f"replica of {self.primary}", "primary"),
            Tally(failovers=1),
        ]

    def plan_items(self) -> Sequence[bytes]:
        """Return the one line that a saved plan must have for this step: 'PRIMARY hands over to REPLICA'."""
        return [f"{self.primary} hands over to {self.replica}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until the replica is ready, repeat the plan's checks, hand over, and save the roles once all agree.

        Raise Failure if a check fails now. Warn if a cluster's old primary keeps its clients paused.
        """

        def obstacle(now: Group) -> str | None:
            """Return why the hand-over must wait, such as a replica that lags or is paused, or None."""
            return self._not_ready(now) or self._paused(context, now)

        group = yield from wait_for(context, obstacle)
        if group.is_cluster and (
            seconds := time_until_election(context, *map(group.member, (self.primary, self.replica)))
        ):
            yield Pause(seconds, f"for {format_duration(seconds)}, until the cluster can hold another election")
            group = yield from wait_for(context, obstacle)
        # The servers may have changed since the plan, if only by our own restarts.
        roles = roles_of(context, group)
        require_safe(roles, self.promotion)
        require_no_open_slot(context, group, group.member(self.primary))
        yield from check_hand_over(context, group, roles, self.promotion)
        if group.sentinels:
            yield from self._under_sentinel(context, group)
        else:
            yield from self._timed(lambda: self._switch(context, group))
        if group.is_cluster and not end_pause(context, group.member(self.primary)):
            message = "keeps its clients waiting for 10 s after the failover, since CLIENT UNPAUSE has failed"
            yield Finding("outage", "warning", self.primary, message)
        group = yield from wait_for(context, self._not_settled)
        pair = [group.member(self.primary), group.member(self.replica)]
        # Sentinel has the successor rewrite its file. Only file access can tell whether that has worked.
        to_save = pair if pair[1].host.file_access or not group.sentinels else pair[:1]
        yield from save_roles(context, to_save, under_sentinel=bool(group.sentinels))

    def _timed(self, hand_over: Callable[[], None]) -> Iterator[Event]:
        """Call `hand_over`, and yield how long it took as the time without a primary, also if it raises Failure.

        If it succeeds, yield the step's effects too.
        """
        began = time.monotonic()
        try:
            hand_over()
        except Failure:
            yield from report_outage(self.primary, time.monotonic() - began)
            raise
        yield from report_outage(self.primary, time.monotonic() - began)
        yield from self.effects()

    def _switch(self, context: ApplyContext, group: Group) -> None:
        """Have the replica take over, by CLUSTER FAILOVER in a cluster and else by FAILOVER, and wait until it has.

        Raise Failure if it does not in time.
        """
        primary, replica = group.member(self.primary), group.member(self.replica)
        if group.is_cluster:
            switch_in_cluster(context, primary, replica)
            return
        # A paused primary holds Sentinel's own requests too.
        missed_after = [int(each.primary["down-after-milliseconds"]) / 1000 for each in group.live_sentinels]
        catch_up = min([CATCH_UP, *(seconds / 3 for seconds in missed_after)])
        switch(context, primary, replica, listed_address(group, primary, replica), catch_up)

    def _under_sentinel(self, context: ApplyContext, group: Group) -> Iterator[Event]:
        """Hand over in a group with Sentinels, and wait until they and the servers agree on the new roles.

        First make the replica the Sentinels' choice. After the switch, disconnect the old primary's clients.
        Yield the time without a primary, the step's effects and any warnings. Borrowed priorities go back at the end.
        """
        with Announcement(context, group, self.replica) as announcement:
            group = yield from announcement.steer()
            yield from announcement.await_quickest_moment()
            yield from self._timed(lambda: self._switch_and_announce(context, group, announcement))
            yield from send_clients_away(context, group.member(self.primary))
            yield from announcement.fence()
            yield from wait_for(context, self._not_settled)

    def _switch_and_announce(self, context: ApplyContext, group: Group, announcement: Announcement) -> None:
        """Have the replica take over by FAILOVER, and then have the Sentinels name it as the primary.

        If they refuse, or another replica that they could pick lags, give the old primary its role back.
        Then raise Failure, or TransientError if a retry could succeed.
        """
        primary, replica = group.member(self.primary), group.member(self.replica)
        rivals = [group.member(name) for name in rivals_of(group, self.replica)]
        self._switch(context, group)
        try:
            _await_rivals(primary, rivals)
            announcement.make()
        except SentinelsRefuse as refusal:
            address = address_of_old_primary(context, replica)
            switch(context, _as_it_is_now(replica), _as_it_is_now(primary), address, CATCH_UP)
            kind = TransientError if refusal.may_pass else Failure
            raise kind(f"{refusal}. {self.primary} has its role back, and goes on serving") from None

    def _not_ready(self, group: Group) -> str | None:
        """Return why the hand-over cannot start yet, such as a lagging replica or nodes that disagree, or None.

        Raise PlanAgain if the primary or the replica has changed its role since the plan.
        """
        primary, replica = group.member(self.primary), group.member(self.replica)
        if primary.connection and replica.connection and (replica.is_primary or not primary.is_primary):
            raise PlanAgain(f"{self.replica} is no replica of {self.primary} any more")
        if not (primary.is_healthy and replica.is_healthy and group.primary_of(replica) == self.primary):
            return f"{self.replica} is not in sync with {self.primary}"
        if self.replica in _replicas_not_online(group, primary):
            return f"{self.primary} does not list {self.replica} as online yet"
        if not catches_up(primary.server, replica.server, _CLOSE_ENOUGH):
            return f"{self.replica} is behind {self.primary}"
        if group.sentinels:
            lagging = (name for name in rivals_of(group, self.replica) if not group.member(name).is_healthy)
            if rival := next(lagging, None):
                return f"{rival}, which Sentinel could pick, is not in sync"
            return group.disagreement() or no_able_sentinel(group, self.replica)
        return group.disagreement() or _missing_link(group, replica)

    def _paused(self, context: ApplyContext, group: Group) -> str | None:
        """Probe the successor, and return a reason to wait if CLIENT PAUSE seems to hold its writes. Else None."""
        if is_paused(context, group.member(self.replica), group.member(self.primary)):
            return f"{self.replica} seems paused, and would take no writes. CLIENT UNPAUSE ends a pause"
        return None

    def _not_settled(self, group: Group) -> str | None:
        """Return what a hand-over still waits for, or None once the roles have changed and all agree.

        Raise Failure if the hand-over was undone, and PlanAgain if Sentinel has promoted another replica.
        """
        old = group.member(self.primary)
        if group.sentinels and not group.disagreement() and not group.member(self.replica).is_primary:
            raise PlanAgain(f"Sentinel has promoted another replica than {self.replica}")
        is_deposed = old.is_primary and group.primary_of(group.member(self.replica)) == self.primary
        if is_deposed and old.connection and group.member(self.replica).connection:
            raise Failure(f"{self.replica} took over, and was deposed again. Writes that it took meanwhile are lost")
        if not (group.member(self.replica).is_primary and group.primary_of(old) == self.replica):
            return f"{self.primary} does not follow {self.replica} yet"
        # One that is about to go may be too old for a full sync.
        if not (old.is_healthy or self.primary in self.promotion.leaving):
            return f"{self.primary} has not synchronised with {self.replica} yet"
        return group.disagreement()


@dataclass
class EndHandOver(Action):
    """End a FAILOVER that is stuck, since no server takes writes until it has ended."""

    primary: str
    replica: str

    def effects(self) -> Sequence[Effect]:
        """Return the change of the primary from 'stuck in a FAILOVER' back to 'primary'."""
        return [Change(self.primary, "stuck in a FAILOVER", "primary")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """End the FAILOVER so that one of the two serves, and then always raise PlanAgain.

        Yield the step's effects only if the old primary has kept its role.
        """
        group = look(context)
        if not settle(context, group.member(self.primary), group.member(self.replica)):
            yield from self.effects()
        raise PlanAgain("a hand-over was stuck")


@dataclass
class TellSentinels(Action):
    """Have the Sentinels name the server to which their primary has handed over."""

    primary: str
    successor: str

    def effects(self) -> Sequence[Effect]:
        """Return the change of the primary that Sentinel names, from the old primary to its successor."""
        return [Change("the primary that Sentinel names", self.primary, self.successor)]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Have the Sentinels name the successor, unless they do by now, and then always raise PlanAgain.

        That takes SENTINEL FAILOVER, with replica-priority 0 on all other servers meanwhile.
        The old primary's clients are then disconnected, so that they ask Sentinel again.
        """
        group = yield from wait_for(context, lambda now: now.disagreement() and no_able_sentinel(now, self.successor))
        if group.disagreement():
            with Announcement(context, group, self.successor) as announcement:
                _await_rivals(
                    group.member(self.primary), [group.member(name) for name in rivals_of(group, self.successor)]
                )
                announcement.bar_others()  # Sentinel may be about to fail over by itself
                yield from announcement.await_choice()
                announcement.make()
                yield from self.effects()
                yield from send_clients_away(context, group.member(self.primary))
                yield from announcement.fence()
                yield from wait_for(context, Group.disagreement)
        raise PlanAgain("Sentinel did not know of a hand-over")


@dataclass
class ReturnPriorities(Action):
    """Put back the priorities that a killed run has borrowed."""

    changes: dict[str, Change]  # by member

    def effects(self) -> Sequence[Effect]:
        """Return, for each server, the change of its replica-priority from the borrowed value back to its own."""
        return [Change(f"{each.subject} of {name}", each.before, each.after) for name, each in self.changes.items()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait until the Sentinels agree on the primary, then put each replica-priority back and save it."""
        group = yield from wait_for(context, Group.disagreement)
        return_priorities(context, [group.member(name) for name in self.changes])
        yield from self.effects()


def report_outage(subject: str, seconds: float) -> Iterator[Event]:
    """Yield `seconds` without a primary as the count `no_primary_ms` and, above two seconds, a warning on `subject`."""
    yield Tally(no_primary_ms=round(seconds * 1000))
    if seconds > _OUTAGE:
        yield Finding("outage", "warning", subject, f"its clients had no primary for up to {format_duration(seconds)}")


def _missing_link(group: Group, replica: Member) -> str | None:
    """Return a message if a cluster bus link between the replica and a primary with slots is missing, or None.

    A primary sends its vote over its own link to the replica, and does not send it again.
    """
    for voter in (each for each in group.primaries if group.is_cluster and each.own.ranges):
        for one, other in ((voter, replica), (replica, voter)):
            if not any(node.id == other.id and node.linked and not node.awaits_pong for node in one.nodes):
                return f"{one.name} has no link to {other.name} yet"
    return None


def _await_rivals(old_primary: Member, rivals: Sequence[Member]) -> None:
    """Wait until each of `rivals`, the other replicas that Sentinel could pick, has every write of the old primary.

    Raise SentinelsRefuse if that takes over two seconds.
    """

    def have_all() -> bool:
        """Return whether each rival has every write that the old primary took before it handed over."""
        info = old_primary.server.info("replication")
        end = StreamPosition(info["master_replid2"], int(info["second_repl_offset"]) - 1)
        return all(
            has_reached(rival.server, end) or catches_up(old_primary.server, rival.server, 0) for rival in rivals
        )

    if rivals and not within(_RIVALS_CATCH_UP, have_all):
        raise SentinelsRefuse("a replica that Sentinel could pick is not seen to have caught up", may_pass=True)


def _as_it_is_now(member: Member) -> Member:
    """Return the member with its replication state read again."""
    return replace(member, info=member.server.info("replication"))


def send_clients_away(context: ApplyContext, old_primary: Member) -> list[Finding]:
    """Disconnect the old primary's clients, as Sentinel would, so that they ask Sentinel for the new primary.

    Return a warning if that fails. A subscriber that stays gets no error, and a replica sends it no `expired` event.
    """
    try:
        ask(context, old_primary, "CLIENT", "KILL", "TYPE", "normal")
        disconnect_subscribers(context, old_primary)
    except Failure as cause:
        message = f"may keep clients that take it for the primary: {cause}. CLIENT KILL TYPE normal and pubsub end that"
        return [Finding("clients-not-told", "warning", old_primary.name, message)]
    return []


def disconnect_subscribers(context: ApplyContext, member: Member) -> int:
    """Disconnect a server's pub/sub clients, and return how many there were.

    Sentinels, replication links and remedis's own connections are spared.
    """
    server = context.writable(member.server)
    # By id, since our lock is a subscription too.
    clients = read_clients(server, allow_stall=True)
    subscribers = [each.id for each in clients if "P" in each.flags and not each.is_part_of_the_fleet]
    for batch in server.session.batches().split(subscribers):
        server.pipeline([("CLIENT", "KILL", "ID", each) for each in batch])
    return len(subscribers)


def _replicas_not_online(group: Group, primary: Member) -> set[str | None]:
    """Return the names of the replicas that the primary lists, but not yet as online. None stands for an unknown one.

    A replica may show its link as up before its primary has finished the sync.
    """
    syncing = set(replica_addresses(primary.info)) - set(replica_addresses(primary.info, online_only=True))
    return {group.names.get((primary.name, address)) for address in syncing}
