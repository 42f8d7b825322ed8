"""The `failover` task."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import CommandError, Failure
from remedis.core.options import Metavar, Text
from remedis.core.results import Change, Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Bookkeeping, Effect, Event
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.toolkit.config.borrowed import give_back, rewrite_config, still_borrowed
from remedis.toolkit.groups.group import ServerGroup
from remedis.toolkit.groups.handover import (
    hand_over,
    repoint_and_save_roles,
    require_write_pause,
    unfinished_handover,
)
from remedis.toolkit.groups.operation import CHOSEN_PRIMARY, GroupOperation, picture, require_known
from remedis.toolkit.groups.planner import (
    Promote,
    Roles,
    Transition,
    plan_spread,
    plan_step_down,
    replicas_of,
    require_safe,
    roles_after,
)


@dataclass
class FinishHandOver(Action):
    """Do what a killed run has left: put a replica's priority back, or have all replicas follow the new primary."""

    group: ServerGroup
    priorities: list[str]  # the servers that have a borrowed one

    def effects(self) -> Sequence[Effect]:
        return [Change("the last failover", "cut off", "finished")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        for name in self.priorities:
            server = context.writable(self.group.peers[name].live)
            yield from give_back(context, server)
            if self.group.peers[name].is_primary:  # Sentinel has saved our priority in its file
                with suppress(CommandError):
                    rewrite_config(context, server)
        if not self.group.sentinels:
            yield from repoint_and_save_roles(context, self.group)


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
        if self.to and self.spread:
            raise ValueError("give --to or --spread, not both")
        return self

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        require_known(run, "to", [self.to] if self.to else [])

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return each primary that is to step down, with its successor."""
        with closing(ServerGroup(context)) as group:
            roles = group.roles()
            selected = sorted({*roles, *(each.host.name for each in group.sentinels.all)} & set(context.run.named))
            goal: dict[str, Any] = {"selected": selected, "successors": {}, "settled": []}
            if earlier and earlier["selected"] != selected:  # of an earlier batch of hosts, which has done its part
                goal["settled"] = [*earlier["settled"], *earlier["successors"], *earlier["successors"].values()]
            elif earlier and _still_fits(roles, earlier["successors"]):
                return earlier
            settled = {roles[name].primary or name for name in goal["settled"] if name in roles}
            for promotion in self._transitions(group, context, roles, settled):
                assert isinstance(promotion, Promote)
                goal["successors"][roles[promotion.replica].primary] = promotion.replica
            return goal

    def plan_group(self, group: ServerGroup, context: PlanContext) -> Actions:
        yield from self._finish_earlier_run(group, context)
        roles = before = group.roles()
        successors = context.goal["successors"]
        plan = [Promote(new) for old, new in successors.items() if old in roles and not roles[old].primary]
        if self.to:
            plan = self._to_named_replica(group, roles) if successors else []
        require_safe(roles, *plan)
        if not group.is_cluster:
            yield Bookkeeping(lambda records: records.put(context.keyspace, CHOSEN_PRIMARY, True))
        actions = []
        for promotion in plan:
            assert isinstance(promotion, Promote)
            actions.append(hand_over(group, roles, promotion))
            roles = roles_after(roles, promotion)
        if plan and not (group.is_cluster or group.sentinels):
            message = "nothing tells its clients of the new primary, and it will refuse their writes. Point them there"
            yield Finding("clients-not-told", "info", actions[0].primary, message)
        for action in actions:
            yield action.as_step()
        if plan:
            yield picture(group, context, before, plan)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if not counts["failovers"]:
            return "no failover is needed"
        return f"{'would make' if check else 'made'} {count(counts['failovers'], 'failover')}"

    def _transitions(
        self, group: ServerGroup, context: PlanContext, roles: Roles, settled: set[str]
    ) -> Sequence[Transition]:
        if self.spread:
            return plan_spread(roles) if group.is_cluster and not settled else []
        if self.to:
            return [] if settled else self._to_named_replica(group, roles)
        named = {name for name in context.run.named if name in roles}
        through_sentinel = any(sentinel.host.name in context.run.named for sentinel in group.sentinels.all)
        primaries = [name for name, role in roles.items() if role.serves and not role.primary and name not in settled]
        if not (stepping_down := [name for name in primaries if through_sentinel or name in named]):
            return []
        require_write_pause(group)
        if not (group.is_cluster or group.sentinels):
            replicas = first_few([role.name for role in replicas_of(roles, stepping_down[0])]) or "it has none"
            raise Failure(f"without a cluster or a Sentinel, name the replica with --to ({replicas})")
        return plan_step_down(roles, stepping_down, () if through_sentinel else named)

    def _to_named_replica(self, group: ServerGroup, roles: Roles) -> list[Promote]:
        if not (peer := group.find(self.to or "")):
            raise Failure(f"{self.to} is not among its replicas; choose the right primary with --limit")
        if not roles[peer.name].primary:
            return []
        require_write_pause(group)
        require_safe(roles, promotion := Promote(peer.name))
        return [promotion]

    def _finish_earlier_run(self, group: ServerGroup, context: PlanContext) -> Actions:
        if group.is_cluster:
            return
        priorities = [peer.name for peer in group.live if still_borrowed(context, peer.live)]
        promoted = group.find(self.to) if self.to and not group.sentinels else None
        if priorities or (promoted and promoted.is_primary and unfinished_handover(context, promoted)):
            yield FinishHandOver(group, priorities).as_step()
            group.look()


def _still_fits(roles: Roles, successors: Mapping[str, str]) -> bool:
    """Return whether each of these hand-overs is made, or can still be made."""
    return bool(successors) and all(
        old in roles and new in roles and roles[new].healthy and roles[new].primary in (None, old)
        for old, new in successors.items()
    )
