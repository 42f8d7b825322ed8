"""The `failover` task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import Failure
from remedis.core.options import Metavar, Text
from remedis.core.results import Finding
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import Bookkeeping, Event, Tally
from remedis.framework.steps import Actions
from remedis.inventory.host import Host
from remedis.toolkit.groups.operation import (
    CHOSEN_PRIMARY,
    GroupOperation,
    action_for,
    host_called,
    require_known,
    serving_roles,
    topology_table,
    with_outage,
    with_roles,
)
from remedis.toolkit.groups.persistence import SaveRoles
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import (
    Promote,
    Roles,
    Transition,
    choose_successors,
    plan_promotion,
    plan_regrouping,
    plan_spread,
    replicas_of,
    roles_after,
)
from remedis.toolkit.groups.survey import Survey, look, wait_for

_RELEASED_RECORD = "handover"  # on the successor in a plain group, until all followed it and had saved that


@dataclass
class FailoverGoal:
    """Who steps down, for whom, and who is to follow the successor."""

    selected: list[str]  # the group's servers and Sentinels that the operator has named
    settled: list[str] = field(default_factory=list)  # members of the shards that an earlier batch of hosts has done
    successors: dict[str, str] = field(default_factory=dict)  # by the primary that steps down
    regrouped: list[str] = field(default_factory=list)  # those primaries, and their direct replicas

    def is_possible(self, roles: Roles) -> bool:
        """Return whether the goal has hand-overs, and each is made or can still be made.

        That takes both servers in `roles`, and a healthy successor that is a primary or still follows the old one.
        """
        return bool(self.successors) and all(
            old in roles and new in roles and roles[new].healthy and roles[new].primary in (None, old)
            for old, new in self.successors.items()
        )


class Failover(GroupOperation):
    """Hand a primary's role to a replica, with no acknowledged write lost.

    --limit names the primary that is to step down, or its Sentinels. Writers wait for under a second. If the replica
    does not take over by then, the primary goes on serving.
    """

    no_undo: ClassVar[str] = "fail over again, with --to the old primary"
    example: ClassVar[str] = "remedis failover --limit cache-a --check"

    to: Annotated[Text, Metavar("HOST")] | None = Field(
        None, description="The replica to promote. It is needed where there is neither a cluster nor a Sentinel."
    )
    spread: bool = Field(False, description="Even out the primaries of a cluster over its machines.")

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        """Raise ValueError if both --to and --spread are given."""
        if self.to and self.spread:
            raise ValueError("give --to or --spread, not both")
        return self

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if --to names no host."""
        require_known(run, "to", [self.to] if self.to else [])

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return a FailoverGoal as a dict: which primaries step down, for which replicas, and who is to follow those.

        `earlier` is an unfinished run's goal. It is kept if it is for the same hosts, and can still be reached. With
        `serial`, it also tells which shards an earlier batch of hosts has done, and those are left out.
        """
        self._consider_successor(context)
        group = look(context)
        roles = serving_roles(context, group)
        kept = earlier and FailoverGoal(**earlier)
        goal = FailoverGoal(sorted({*roles, *(each.name for each in group.sentinels)} & set(context.run.named)))
        if kept and kept.selected != goal.selected:
            goal.settled = [*kept.settled, *kept.successors.values()]
        elif kept and kept.is_possible(roles):
            return earlier
        goal.successors = self._choose(group, roles, goal)
        stepping_down = [*goal.successors, *self._left_by_an_earlier_release(context, group)]
        goal.regrouped = [name for name, role in roles.items() if {name, role.primary} & {*stepping_down}]
        return asdict(goal)

    def plan(self, context: PlanContext) -> Actions:
        """Yield the failover's steps by way of `plan_group`, after adding the --to host to the servers to survey."""
        self._consider_successor(context)
        return super().plan(context)

    def plan_group(self, group: Group, roles: Roles, context: PlanContext) -> Actions:
        """Yield the steps that hand the primary's role over and repoint the other replicas, and the planned roles.

        A failover that was cut off gets a step that saves the roles. Outside a cluster, record that the operator has
        chosen the primary, so that no later restart gives the role back. If there is no Sentinel either, yield a note
        that nothing tells the clients.
        """
        goal = FailoverGoal(**context.goal)
        plan = self._transitions(roles, goal)
        actions = []
        for before, transition in with_roles(roles, plan):
            actions.append((yield from action_for(context, group, before, transition)))
        if not group.is_cluster:
            yield Bookkeeping(lambda records: records.put(context.keyspace, CHOSEN_PRIMARY, True))
        if goal.regrouped and sum(isinstance(each, Promote) for each in plan) < max(1, len(goal.successors)):
            yield Tally(resumed=1)
            actions.append(SaveRoles(goal.regrouped))
        for old, new in goal.successors.items() if not (group.is_cluster or group.sentinels) else ():
            # A run that fails shows this too, and then the clients must stay where they are.
            message = f"nothing tells its clients of a failover. Point them to {new} only once that has taken over"
            yield Finding("clients-not-told", "info", old, message)
        yield from (action.as_step() for action in actions)
        if actions:
            yield topology_table(context, roles_after(roles, *plan))

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Wait until each old primary is replaced and all members agree, and yield the table of roles.

        Then drop any record of this failover that an older remedis has left. Do nothing if no primary had to step down.
        """
        goal = FailoverGoal(**context.goal)

        def unmet(group: Group) -> str | None:
            """Return a reason to wait while an old primary is not replaced or the members disagree, or else None."""
            for old, new in goal.successors.items():
                primary = group.members.get(new if self.to else group.primary_of(group.member(old)) or "")
                if not (primary and primary.is_primary and primary.is_healthy) or group.member(old).is_primary:
                    return f"{new} is not the primary in place of {old}"
            return group.disagreement()

        if goal.regrouped:
            group = yield from wait_for(context, unmet)
            yield topology_table(context, group.roles())
            yield Bookkeeping(lambda records: records.remove(group.primaries[0].server, _RELEASED_RECORD))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the result's message: the failovers and the time without a primary, a resumed failover, or no need."""
        if counts["failovers"]:
            return with_outage(f"{'would make' if check else 'made'} {count(counts['failovers'], 'failover')}", counts)
        if counts["resumed"]:
            return f"{'would finish' if check else 'finished'} a failover that was cut off"
        return "no failover is needed"

    def _consider_successor(self, context: PlanContext) -> None:
        """Add the host that --to names to the survey's candidates, since its primary may know it by another address."""
        if self.to and (host := host_called(context, self.to)) and host.listed and not host.sentinel_service:
            Survey.of(context).consider(host)

    def _choose(self, group: Group, roles: Roles, goal: FailoverGoal) -> dict[str, str]:
        """Return {primary: successor} for the primaries that step down, by --spread, by --to, or else by the selection.

        Raise Failure if --to is no member, if it is needed and missing, or if a primary has no fit replica.
        Shards that an earlier batch of hosts has done are left out.
        """
        if self.spread:
            return plan_spread(roles) if group.is_cluster and not goal.settled else {}
        if self.to:
            if not (replica := group.find(self.to)):
                raise Failure(f"{self.to} is not among its replicas; choose the right primary with --limit")
            primary = roles[replica.name].primary
            return {primary: replica.name} if primary and not goal.settled else {}
        named = set(goal.selected) & roles.keys()
        is_through_sentinel = len(named) < len(goal.selected)
        done = {roles[name].shard for name in goal.settled if name in roles}
        primaries = [
            name for name, role in roles.items() if role.serves and not role.primary and role.shard not in done
        ]
        stepping_down = [name for name in primaries if is_through_sentinel or name in named]
        if stepping_down and not (group.is_cluster or group.sentinels):
            replicas = first_few([role.name for role in replicas_of(roles, stepping_down[0])]) or "it has none"
            raise Failure(f"without a cluster or a Sentinel, name the replica with --to ({replicas})")
        return choose_successors(roles, stepping_down, () if is_through_sentinel else named)

    def _transitions(self, roles: Roles, goal: FailoverGoal) -> list[Transition]:
        """Return the promotions that the goal still needs, and the moves of replicas to their new primaries.

        Raise Failure if a chosen successor is no longer in the group.
        """
        plan: list[Transition] = []
        for old, new in goal.successors.items():
            now = roles_after(roles, *plan)
            if new not in now:
                raise Failure(f"{new} is no longer among the replicas of {old}")
            # Without --to, it is enough that the primary has stepped down.
            if now[new].primary and (self.to or old not in now or not now[old].primary):
                plan += plan_promotion(now, new)
        return plan + plan_regrouping(roles_after(roles, *plan), goal.regrouped)

    def _left_by_an_earlier_release(self, context: PlanContext, group: Group) -> list[str]:
        """Return the --to server and its replicas, if an older remedis recorded an unfinished failover to it."""
        successor = group.find(self.to) if self.to and not (group.is_cluster or group.sentinels) else None
        if (
            successor
            and successor in group.primaries
            and context.records.get(successor.server, _RELEASED_RECORD, 86_400)
        ):
            return [successor.name, *(replica.name for replica in group.replicas_of(successor))]
        return []
