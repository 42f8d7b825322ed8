"""Holds a job to the plan that was approved, and to the servers of the run that it takes back."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from remedis.core.errors import Failure
from remedis.core.text import first_few, show
from remedis.framework.composite import Origin, Subtask
from remedis.framework.context import PlanContext, Scope
from remedis.framework.events import Step
from remedis.framework.operation import Bound, Impact, Operation
from remedis.keyspace.identity import KeyspaceIdentity, Match
from remedis.keyspace.records import Records
from remedis.keyspace.routing import is_same_term
from remedis.state.plan import JobPlan, Plan, PlanSection


@dataclass
class Approval:
    """What the jobs of one task may do, and where they list what they would do."""

    planned: Plan | None = None
    approved: Plan | None = None
    origins: Sequence[Origin] | None = None
    once: str | None = None  # see `Subtask.once`
    saved: Plan | None = None  # that `apply` carries out; after a prompt, `approved` is the plan that was shown
    totals: Mapping[str, int] | None = None  # of each bound, where the run has counted them itself
    bounds: dict[PlanSection, Mapping[int, Bound]] = field(default_factory=dict)  # of each planned section
    found: set[str] = field(default_factory=set)  # the hosts of the origins that a job has met

    def covers(self, context: PlanContext) -> bool:
        """Return whether the job may run here: in an undo, only on a server or keyspace that the undone run changed.

        Outside an undo, it is always True. The undone run's hosts that match are added to `found`, for `missed`.
        """
        if self.origins is None or context.scope is Scope.LOCAL:
            return True
        identity = context.identity()
        found = {origin.host for origin in self.origins if _match(identity, origin.identity, context)}
        self.found |= found
        return bool(found)

    def done_by(self, context: PlanContext) -> str | None:
        """Return the id of the run that has done this subtask on these same server processes, or None.

        After a restart or a failover it is None, since the work may be lost.
        """
        record = context.records.get(context.owner, f"done:{self.once}") if self.once else None
        if not record or record["run_ids"] != sorted(context.identity().run_ids):
            return None
        return record["run"] if all(map(is_same_term, record.get("terms", ()), _terms(context))) else None

    def note_done(self, context: PlanContext) -> None:
        """Record in the state folder that this run has done the subtask on these server processes, for `done_by`.

        Only a subtask that must not run twice, and so has a `once` name, is recorded.
        """
        if self.once and (run_ids := sorted(context.identity().run_ids)):
            record = {"run": context.run.state.run_id, "run_ids": run_ids, "terms": _terms(context)}
            Records(context.run.state).put(context.owner, f"done:{self.once}", record)

    def pass_over(self, operation: Operation[Any], context: PlanContext) -> None:
        """Mark this job's sections of the approved and saved plans as used, since an earlier run did that work."""
        for plan in filter(None, (self.approved, self.saved)):
            for section in plan.sections_for(operation.task(), operation.options_for(context.host)):
                if _match(context.identity(), KeyspaceIdentity.from_json(section.identity), context):
                    section.used = True

    def missed(self, subtask: Subtask) -> list[str]:
        """Return the names of the hosts that the subtask was to work on, but for which no job has run.

        They come from its saved plan, or else from the run that it undoes.
        """
        if subtask.plan:
            return sorted({section.host for section in subtask.plan.sections if section.counts and not section.used})
        return sorted({origin.host for origin in subtask.origins or ()} - self.found)

    def attach(self, operation: Operation[Any], context: PlanContext) -> None:
        """Set `context.approved` to the job's section of the approved plan, and `context.planned` to a new section.

        Each is set only if the run has such a plan, and neither for a report. Rules with more items than their bound
        go into `context.job.over_limit`. Raise Failure if the approved or saved plan has no valid section for it.
        """
        if not (self.planned or self.approved) or operation.behaviour.impact is Impact.REPORTS:
            return
        identity = context.identity()
        bounds = operation.bounds(context.host)
        if self.saved and self.saved is not self.approved:
            _approved_section(self.saved, operation, identity, context)  # which marks it as used, for `missed`
        if self.approved:
            context.approved = approved = _approved_section(self.approved, operation, identity, context)
            totals = {
                rule: approved.total(rule) if self.totals is None else self.totals.get(bound.name, 0)
                for rule, bound in bounds.items()
            }
            context.job.over_limit = {rule: total for rule, total in totals.items() if total > bounds[rule].most}
        if self.planned:
            clocks = (server.now_ms() for server in context.servers)
            clock_ms = context.approved.section.clock_ms if context.approved else next(clocks, 0)
            options = operation.options_for(context.host)
            section = PlanSection(operation.task(), options, context.host.name, identity.to_json(), clock_ms)
            context.planned = JobPlan(self.planned, self.planned.add_section(section))
            self.bounds[section] = bounds
            self.planned.has_outcome_to_verify |= type(operation).verify is not Operation.verify

    def planned_totals(self, hosts: Collection[str] | None = None) -> Counter[str]:
        """Return how many items have been planned under each bound, by the bound's name, on these hosts or on all."""
        totals: Counter[str] = Counter()
        for section, bounds in self.bounds.items():
            if hosts is None or section.host in hosts:
                totals.update({bound.name: section.counts[rule] for rule, bound in bounds.items()})
        return totals


def _approved_section(
    plan: Plan, operation: Operation[Any], identity: KeyspaceIdentity, context: PlanContext
) -> JobPlan:
    """Return the approved plan's section for this task, options and identity, and mark it as used.

    Raise Failure if there is none, if its planning failed, or if a server was restarted after the plan was made.
    """
    task, released = operation.task(), operation.released_options_for(context.host)
    sections = plan.sections_for(task, operation.options_for(context.host))
    if not sections and released:
        sections = plan.sections_for(task, released)
    if not sections:
        raise Failure(f"not run: the plan has no {task} with these options. Make a new plan.")
    matches = {each: _match(identity, KeyspaceIdentity.from_json(each.identity), context) for each in sections}
    section = max(sections, key=lambda each: (matches[each], not each.used, each.host == context.host.name))
    if not matches[section]:
        hosts = first_few(sorted({each.host for each in sections}))
        raise Failure(f"not run: the plan was made for {hosts} as it was then, and this is another server or keyspace")
    if plan.applied_at and _restarted_before(plan.applied_at, KeyspaceIdentity.from_json(section.identity), context):
        raise Failure("not run: the server was restarted or replaced after the plan was made. Make a new plan.")
    if section.problem:
        raise Failure(f"not run, since its plan failed: {section.problem}")
    section.used = True
    if section.counts:
        plan.tasks_begun.add(task)
    return JobPlan(plan, section)


def _restarted_before(applied_at: float, planned: KeyspaceIdentity, context: PlanContext) -> bool:
    """Return whether a server was restarted or replaced between the plan and the start of its run, `applied_at`.

    `planned` is the identity in the plan. A later restart does not count, since it is one of the run's own steps.
    """
    for server in context.servers:
        now = KeyspaceIdentity.of_server(server)
        is_new_process = bool(now.run_ids and planned.run_ids) and not now.run_ids & planned.run_ids
        # A replica that was promoted since is no new process, and has been up since before the plan.
        has_started = now.primaries.keys() & planned.primaries.keys() or now.running_since > planned.seen_at + 2
        if is_new_process and has_started and 0 < now.running_since < applied_at + 2:
            return True
    return False


def _match(identity: KeyspaceIdentity, recorded: KeyspaceIdentity, context: PlanContext) -> Match:
    """Return how well a job's identity matches one that was recorded."""
    return identity.match(recorded, context.keyspace if context.scope.has_keyspace else None)


def require_approved(step: Step[Any], context: PlanContext) -> None:
    """Raise Failure if there is an approved plan, and it allows no step, or lacks one of the step's items."""
    if context.approved and not context.approved.plan.allows_steps:
        raise Failure("stopped, since it has found work that the plan does not have. Run it again.")
    items = step.plan_items() if context.approved else ()
    if context.approved and (unlisted := set(items) - context.approved.listed(items, context.database)):
        listed = first_few([show(item) for item in sorted(unlisted)])
        raise Failure(f"stopped, since the approved plan does not have {listed}. Make a new plan.")


def _terms(context: PlanContext) -> list[str]:
    """Return the sorted terms of the primaries whose keys the job works on, or [] if it works on no keys."""
    return sorted(context.keyspace.router.terms) if context.scope is Scope.KEYSPACE else []
