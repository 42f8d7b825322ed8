"""Holds a job to the plan that was approved, and to the servers of the run that it takes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from remedis.core.errors import Failure
from remedis.core.text import first_few, show
from remedis.framework.composite import Origin, Subtask
from remedis.framework.context import PlanContext, Scope
from remedis.framework.events import Step
from remedis.framework.operation import Impact, Operation
from remedis.keyspace.identity import KeyspaceIdentity, Match
from remedis.state.plan import JobPlan, Plan, PlanSection


@dataclass
class JobConstraints:
    """What the jobs of one task may do, and where they list what they would do."""

    planned: Plan | None = None
    approved: Plan | None = None
    origins: Sequence[Origin] | None = None
    found: set[str] = field(default_factory=set)  # the hosts of the origins that a job has met

    def covers(self, context: PlanContext) -> bool:
        if self.origins is None or context.scope is Scope.LOCAL:
            return True
        identity = context.identity()
        found = {origin.host for origin in self.origins if _match(identity, origin.identity, context)}
        self.found |= found
        return bool(found)

    def missed(self, subtask: Subtask) -> list[str]:
        """The hosts that the subtask was to work on, and that no job has met."""
        if subtask.plan and subtask.plan is self.approved:
            return sorted({section.host for section in subtask.plan.sections if section.counts and not section.used})
        return sorted({origin.host for origin in subtask.origins or ()} - self.found)

    def attach(self, operation: Operation[Any], context: PlanContext) -> None:
        """Give the job its sections of the plans. Raises Failure if the approved one has none for it."""
        if not (self.planned or self.approved) or operation.behaviour.impact is Impact.REPORTS:
            return
        task, options, identity = operation.task(), operation.options_for(context.host), context.identity()
        if self.approved:
            context.approved = _approved_section(self.approved, task, options, identity, context)
        if self.planned:
            server = context.keyspace.primaries[0] if context.scope.has_keyspace else context.server
            clock_ms = context.approved.section.clock_ms if context.approved else server.now_ms()
            section = PlanSection(task, options, context.host.name, identity.to_json(), clock_ms)
            context.planned = JobPlan(self.planned, self.planned.add_section(section))


def _approved_section(
    plan: Plan, task: str, options: Mapping[str, Any], identity: KeyspaceIdentity, context: PlanContext
) -> JobPlan:
    if not (sections := plan.sections_for(task, options)):
        raise Failure(f"not run: the plan has no {task} with these options. Make a new plan.")
    matches = {each: _match(identity, KeyspaceIdentity.from_json(each.identity), context) for each in sections}
    section = max(sections, key=lambda each: (matches[each], not each.used))
    if not matches[section]:
        hosts = first_few(sorted({each.host for each in sections}))
        raise Failure(f"not run: the plan was made for {hosts} as it was then, and this is another server or keyspace")
    # A restart during this very run is a step of the plan.
    if matches[section] is Match.ADDRESS and plan.applied_at and 0 < identity.running_since < plan.applied_at + 2:
        raise Failure("not run: the server was restarted or replaced after the plan was made. Make a new plan.")
    if section.problem:
        raise Failure(f"not run, since its plan failed: {section.problem}")
    section.used = True
    return JobPlan(plan, section)


def _match(identity: KeyspaceIdentity, recorded: KeyspaceIdentity, context: PlanContext) -> Match:
    return identity.match(recorded, context.keyspace if context.scope.has_keyspace else None)


def require_approved(step: Step[Any], context: PlanContext) -> None:
    items = step.plan_items() if context.approved else ()
    if context.approved and (unlisted := set(items) - context.approved.listed(items, context.database)):
        listed = first_few([show(item) for item in sorted(unlisted)])
        raise Failure(f"stopped, since the approved plan does not have {listed}. Make a new plan.")
