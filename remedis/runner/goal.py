"""Resolves a job's goal once, and keeps it for a later run until the task has succeeded."""

import json
import time
from typing import Any

from remedis.core.secrets import without_secrets
from remedis.framework.context import PlanContext, Scope
from remedis.framework.operation import Operation
from remedis.keyspace.records import Records

_KEPT_FOR = 86_400  # seconds; after that, the same command means a new job


class GoalKeeper:
    """One job's goal. Tasks that share a lock share the record, so the goal of the last one that wrote stands."""

    def __init__(self, operation: Operation[Any], context: PlanContext) -> None:
        """Choose the name of the goal's record, and note whether the task has goals, by overriding `resolve_goal`.

        The record is named after the task's lock, or after the task if it has none or sets `keeps_its_goal`.
        """
        self._operation = operation
        self._context = context
        shared_name = f"goal:{operation.lock_name() or operation.task()}"
        self._name = f"own-goal:{operation.task()}" if operation.keeps_its_goal else shared_name
        self._has_goal = type(operation).resolve_goal is not Operation.resolve_goal

    def resolve(self, of_earlier_batch: Any) -> None:
        """Set the job's goal to that of the approved plan, or else to what the task's `resolve_goal` returns.

        The task is offered `of_earlier_batch`, its goal in an earlier batch of hosts, or else an unfinished run's goal.
        The goal also goes into any plan that is being made.
        """
        context = self._context
        if context.approved and context.approved.section.goal is not None:
            context.job.goal = context.approved.section.goal
            self._unfinished()  # whose record must go, even if no step is left
        elif self._has_goal:
            earlier = self._unfinished() if of_earlier_batch is None else of_earlier_batch
            # As a saved plan would give it back, so that every route has the very same value.
            context.job.goal = json.loads(json.dumps(self._operation.resolve_goal(context, earlier)))
        if context.planned:
            context.planned.section.goal = context.goal

    def store(self) -> None:
        """Record the goal in the state folder, before the job's first write.

        A job without a goal that shares another task's lock removes the goal stored under that lock.
        A stored record's id is added to `run.goal_records`, so that it is removed once the task has succeeded.
        """
        context = self._context
        records = Records(self._context.run.state)
        if context.goal is not None:
            record = {"command": self._command(), "goal": context.goal}
            context.run.goal_records.append(records.put(context.owner, self._name, record))
        elif self._operation.lock_name() not in (None, self._operation.task()) and context.scope is not Scope.ANY_GROUP:
            records.remove(context.owner, self._name)

    def _unfinished(self) -> Any:
        """Return the goal that an unfinished run of the same command has stored in the last 24 hours, or None.

        If there is one, set `run.has_work`. Outside a check, also list its record for removal when this run succeeds.
        """
        context = self._context
        for record in context.records.starting_with(context.owner, self._name):
            is_recent = time.time() - record.written < _KEPT_FOR
            if record.name == self._name and is_recent and record.value["command"] == self._command():
                context.run.has_work = True  # only a real run verifies the goal, and removes its record
                if not context.run.check:
                    context.run.goal_records.append(record.id)
                return record.value["goal"]
        return None

    def _command(self) -> str:
        """Return the task, its options and the selected members as JSON, by which a later run knows the same job."""
        context = self._context
        members = {host.name for member in context.members for host in (member.host, *member.sentinels)}
        options = without_secrets(self._operation.options_for(context.host))
        return json.dumps([self._operation.task(), options, sorted(members & set(context.run.named))], sort_keys=True)
