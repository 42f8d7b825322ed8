"""One task on one server or keyspace, from its plan to its result."""

import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any, cast

from remedis.core.errors import Failure, ReadOnlyError, TransientError, Unreachable, UsageError
from remedis.core.results import Finding, Result
from remedis.core.text import count
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Bookkeeping, Effect, Event, Pause, Progress, Step
from remedis.framework.operation import Impact, Operation, PlanAgain
from remedis.keyspace.records import Records
from remedis.runner.approval import Approval, require_approved
from remedis.runner.connections import JobResources
from remedis.runner.control import Stopped
from remedis.runner.deposed import DeposedCheck
from remedis.runner.goal import GoalKeeper
from remedis.runner.recorder import Recorder
from remedis.runner.request import Request
from remedis.runner.rollout import EarlierJob
from remedis.runner.throttle import Throttle
from remedis.runner.unexpected import describe_unexpected
from remedis.state.history import UndoBy, UndoRecord

_MAX_PASSES = 100
_MAX_FRUITLESS_PASSES = 5  # in a row
_SKIP_RECHECK_BELOW = 0.1  # seconds
_TOPOLOGY_WAIT = 3.0  # seconds
_KEEPS_MOVING = "the keyspace keeps moving between servers"


class Job:
    """Applies the steps of a plan, with pacing, the lock and recovery from faults."""

    def __init__(
        self,
        operation: Operation[Any],
        context: PlanContext,
        request: Request,
        approval: Approval,
        resources: JobResources,
    ) -> None:
        """Set up the job, and hook its recorder, its waiting and its throttle into `context`."""
        self._operation = operation
        self._context = context
        self._approval = approval
        self._settings = request.settings
        self._control = request.control
        self._observer = request.observer
        self._rollout = request.rollout
        self._failed_hosts = request.failed_hosts
        self._goal = GoalKeeper(operation, context)
        self._check = context.run.check
        self._name = context.host.name
        self._result = Result(operation.task(), self._name)
        self._recorder = Recorder(self._result, None if self._check else context)
        context.report = self._recorder.record
        context.job.wait = self._wait
        self._throttle = Throttle(self._settings, self._control, context.session, self._say_waiting)
        context.session.rest = self._throttle.rest
        self._behaviour = operation.behaviour
        self._on_keyspace = self._behaviour.scope.has_keyspace
        self._writes = self._behaviour.impact is not Impact.REPORTS
        self._writes_to_keyspace = self._on_keyspace and self._writes
        self._is_done_once = self._writes_to_keyspace or operation.once_per_keyspace
        # A report on one server is more useful if it fails at once.
        self._recovers = self._on_keyspace or (self._writes and self._behaviour.scope is not Scope.LOCAL)
        self._lock = resources.lock
        self._undo_records = resources.undo_records
        self._is_in_loop = resources.is_reused
        self._deposed = resources.deposed
        context.job.require_primary = self._require_primary_of
        self._started = False
        self._faults = self._steps_taken = 0
        self._failing_since: float | None = None
        self._recovered_at = 0.0
        self._so_far: Sequence[Effect] = ()

    def run(self) -> Result:
        """Plan and apply the task, and return its result. Errors and stops go into the result, and are not raised."""
        result = self._result
        problem = ""
        try:
            self._control.sleep()
            if self._on_keyspace:
                self._find_keyspace()
                self._context.run.primaries_used[self._name] = self._primaries()
            earlier = self._earlier_job()
            if needless := self._why_needless(earlier):
                return needless
            self._approval.attach(self._operation, self._context)
            self._begin(earlier.goal if earlier else None)
            self._converge()
            if not (self._check or self._recorder.has_critical_finding):
                self._approval.note_done(self._context)
        except Stopped:
            result.unfinished = True
            if left := self._context.job.left_by_stop():
                self._recorder.record(left)
        except (Failure, UsageError) as failure:
            lost = isinstance(failure, Unreachable) and not self._started
            result.status, problem = "unreachable" if lost else "failed", str(failure)
        except ReadOnlyError as error:
            result.status, problem = "failed", str(error)
        except sqlite3.Error as error:  # in `apply`, which is outside the plan's own handling of its journal
            result.status = "failed"
            problem = f"cannot keep the journal in {self._context.run.state.folder}: {error}"
        except Exception as error:  # a fault of ours must not cost the other hosts their reports
            result.status, problem = "failed", describe_unexpected(error, self._operation)
        return self._conclude(problem)

    def _find_keyspace(self) -> None:
        """Read the keyspace's topology, and retry for up to 3 s after a TransientError other than Unreachable.

        A run may begin in the middle of a failover, while the servers contradict each other.
        """
        deadline = time.monotonic() + min(_TOPOLOGY_WAIT, self._settings.recover_for)
        while True:
            try:
                _ = self._context.keyspace
                return
            except TransientError as fault:
                if isinstance(fault, Unreachable) or time.monotonic() > deadline:
                    raise
            self._control.sleep(0.1)

    def _why_needless(self, earlier: EarlierJob | None) -> Result | None:
        """Return a finished result if the job need not run, or None if it must.

        It need not if an undo does not cover it, its primary has failed, or an earlier batch or run did the work.
        Add a warning if it is skipped although its options differ from those of the earlier batch.
        If an earlier run did the work, also mark the job's sections of the approved and saved plans as used.
        """
        if not self._approval.covers(self._context):
            return replace(self._result, status="skipped", message="that run changed nothing here")
        if earlier and self._behaviour.scope is not Scope.GROUP:
            first = earlier.result.host
            if earlier.work != self._operation.work_for(self._context.host):
                message = f"a result has changed since {first} ran this step. It is not run again with the new options"
                self._result.findings.append(Finding("options-changed", "warning", self._name, message))
            return replace(self._result, status="skipped", message=f"same keyspace as {first}", same_as=first)
        if failed := self._failed_primary():
            return replace(
                self._result, status="skipped", message=f"not run, since its primary {failed} has failed a step"
            )
        if run := self._approval.done_by(self._context):
            self._approval.pass_over(self._operation, self._context)
            return replace(self._result, message=f"run {run} has done this already, so it is not done again")
        return None

    def _failed_primary(self) -> str | None:
        """Return the name of a primary that this job would write to, although it has failed an earlier playbook step.

        It is None in the scope GROUP, since a failover is the way to leave such a primary.
        """
        if not (self._failed_hosts and self._writes_to_keyspace) or self._behaviour.scope is Scope.GROUP:
            return None
        return min(self._primaries() & self._failed_hosts, default=None)

    def _primaries(self) -> set[str]:
        """Return the names of the keyspace's primaries."""
        return {shard.primary.name for shard in self._context.keyspace.topology.shards}

    def _earlier_job(self) -> EarlierJob | None:
        """Return the job that this step ran on the same keyspace in an earlier batch of hosts, or None.

        It is always None for a task that need not be done just once for each keyspace.
        """
        if self._rollout and self._is_done_once:
            return self._rollout.earlier_job(self._operation, self._context)
        return None

    def _begin(self, earlier_goal: Any) -> None:
        """Take the lock and resolve the goal before the first plan. `earlier_goal` is an earlier batch's, or None.

        Also note the job for later batches of hosts. A task that takes its keys from an approved plan
        inherits that plan's findings and counts.
        """
        context = self._context
        if not (self._is_in_loop and self._lock and self._lock.is_held()):
            self._take_lock()
        while True:
            try:
                self._goal.resolve(earlier_goal)
                break
            except TransientError as fault:
                self._recover(fault)
        if self._rollout and self._is_done_once:
            self._rollout.add(self._operation, context, self._result)
        if context.approved and self._operation.takes_keys_from_plan:
            self._recorder.inherit(context.approved.section)

    def _converge(self) -> None:
        """Plan and apply in passes, until one ends with no fault and no change of topology.

        Raise Failure once --recover-for has passed, if there have been 100 passes, or 5 in a row without a change.
        """
        unsettled_since = None
        fruitless = 0
        for passes in itertools.count(1):
            changes = self._recorder.changes
            if not (why := self._attempt()):
                return
            fruitless = 0 if self._recorder.changes > changes else fruitless + 1
            self._recorder.start_over(keep_effects=not self._check)
            if planned := self._context.planned:
                planned.plan.clear(planned.section)
            # While one node is down, each pass can get something done on the others, and so looks like progress.
            unsettled_since = unsettled_since or time.monotonic()
            overdue = time.monotonic() - unsettled_since > self._settings.recover_for
            is_in_vain = passes >= _MAX_PASSES or fruitless >= _MAX_FRUITLESS_PASSES
            if overdue and is_in_vain and not self._behaviour.endless:
                raise Failure(f"{why}; run again when it has settled")
            self._sleep(min(0.5, (passes - 1) / 100))

    def _attempt(self) -> str | None:
        """Plan, apply and verify once. Return None on success, or else the reason why another pass is needed.

        After a transient fault, recover before returning. A check only plans.
        Another pass is also needed if the task raises PlanAgain, or if keys may have moved between servers meanwhile.
        """
        rechecks = self._behaviour.scope is Scope.KEYSPACE and not self._check
        fingerprint = self._context.keyspace.router.fingerprint if rechecks else None
        terms = set(self._context.keyspace.router.terms if rechecks else ())
        changes = self._recorder.changes
        began = time.monotonic()
        scans = self._context.keyspace.router.scans if rechecks else 0
        try:
            if not self._is_in_loop:  # the previous item has just looked
                self._require_primary()
            with self._turn():
                self._pass()
            # A named key is found wherever it has moved. After a failover, the old primary lacks a replica or refuses.
            if rechecks and self._is_in_loop and self._context.keyspace.router.scans == scans:
                was_slow = time.monotonic() - began > _SKIP_RECHECK_BELOW
                rechecks = was_slow or self._context.keyspace.router.has_lost_a_replica()
            if rechecks and self._has_moved(fingerprint, terms, changed=self._recorder.changes > changes):
                self._take_lock()
                return _KEEPS_MOVING
            if rechecks:
                self._require_primary()
            if not self._check:
                for event in self._operation.verify(self._context):
                    self._handle(event, planning=True)
        except PlanAgain as cause:
            return str(cause) or _KEEPS_MOVING
        except TransientError as fault:
            self._recover(fault)
            return str(fault).rstrip(".")
        return None

    def _has_moved(self, fingerprint: object, terms: set[str], *, changed: bool) -> bool:
        """Read the topology again, and return whether keys may have moved during the pass, and so been missed.

        They may if `fingerprint`, from before the pass, differs now, or if the pass `changed` keys and a slot is open.
        For a task that names its keys, it counts only that one of the primaries' `terms` from before has ended.
        """
        router = self._context.keyspace.router
        router.refresh()
        if self._behaviour.names_its_keys:
            return not terms <= set(router.terms)
        return router.fingerprint != fingerprint or (router.has_open_slots and changed)

    def _require_primary(self) -> None:
        """Raise TransientError if a task on a whole keyspace would use a primary that Sentinel has replaced."""
        if self._behaviour.scope is Scope.KEYSPACE:
            self._require_primary_of(self._context)

    def _require_primary_of(self, side: PlanContext) -> None:
        """Raise TransientError if Sentinel has replaced the primary of this side's keyspace. A check asks nobody."""
        if not self._check:
            self._deposed.setdefault(side.host.name, DeposedCheck()).require_primary(side)

    def _turn(self) -> AbstractContextManager[None]:
        """Return a context manager that waits for the lock named by the task's `turn_name`, if any, and holds it."""
        name = self._operation.turn_name(self._context.host)
        return self._context.turn(name, self._context.servers) if name else nullcontext()

    def _pass(self) -> None:
        """Plan once, and apply each step as it comes. A check only records the steps.

        Raise Failure at a step that the approved plan does not list.
        """
        job = self._context.job
        job.plans += 1
        with _closing(self._operation.plan(self._context), "plan") as plan:
            for event in plan:
                if not isinstance(event, Step):
                    self._handle(event, planning=True)
                    continue
                if event.once in job.finished:
                    continue
                require_approved(event, self._context)
                if self._check:
                    self._show(event)
                else:
                    self._step(event)
                    if event.once is not None:
                        job.finished.add(event.once)

    def _show(self, step: Step[Any]) -> None:
        """Record a step's effects without applying it, and list its items in the plan that is being made."""
        self._context.run.has_work = True
        self._recorder.record_all(step.effects)
        if self._context.planned:
            self._context.planned.add(step.plan_items(), self._context.database)

    def _write_ahead(self, step: Step[Any]) -> None:
        """Write a step's undo record to the history before the step runs, so that even a killed run can be undone.

        Equal records are written once. Before the first step, also store the goal and note the start in the audit log.
        """
        if not self._started:
            self._recorder.log({"started": True})
            self._goal.store()
            self._started = True
        undo_by = step.undo_by or UndoBy("nothing", self._operation.no_undo)
        if undo_by not in self._undo_records:
            context = self._context
            hosts = [host for member in context.members for host in (member.host, *member.sentinels)]
            selected = [host.name for host in hosts if host.name in context.selected]
            record = UndoRecord(self._result.task, self._name, selected, context.identity().to_json(), undo_by)
            context.run.history.add_undo_record(record)
            self._undo_records.add(undo_by)

    def _step(self, step: Step[Any]) -> None:
        """Write a step's undo record, apply the step, and record what it has done, even if it fails.

        After a TransientError, reconnect. Then retry the step if it is idempotent, was short, and the servers are
        the same. Otherwise raise PlanAgain.
        """
        if self._writes:
            self._write_ahead(step)
        try:
            while True:
                began = time.monotonic()
                try:
                    if self._behaviour.scope is Scope.GROUP and self._steps_taken:
                        self._follow_roles()
                    self._steps_taken += 1
                    self._pace()
                    self._apply(step.work)
                    self._failing_since = None
                    return
                except TransientError as fault:
                    # A long step's faults each count as new, so only the limit on passes can end them.
                    was_long = time.monotonic() - began > self._settings.recover_for
                    # On other servers, cursors are void and writes may be lost.
                    if self._recover(fault) or not step.idempotent or was_long:
                        raise PlanAgain(str(fault).rstrip(".")) from None
        finally:
            so_far = self._so_far
            self._so_far = ()
            self._recorder.record_all(so_far)

    def _apply(self, work: object) -> None:
        """Run the task's `apply` on one step's work. Record the events that it yields, and pace at each Progress."""
        with _closing(self._operation.apply(work, ApplyContext(self._context)), "apply") as events:
            for event in events:
                self._handle(event, planning=False)

    def _handle(self, event: Event, *, planning: bool) -> None:
        """Act on one event that the task has yielded. `planning` says that it is from `plan` or `verify`.

        Progress is shown and throttled, a Pause sleeps, and Bookkeeping writes to the state folder, except in a check.
        Any other event is recorded in the result, and a task that never ends also shows its findings at once.
        New work done, or a Pause, restarts the --recover-for clock.
        """
        if isinstance(event, Progress):
            if not planning and event.so_far and event.so_far != self._so_far:
                self._so_far = event.so_far
                self._failing_since = None
            self._observer.progress(self._name, event)
            self._throttle.rest()
            if event.safe:
                self._pace()
        elif isinstance(event, Pause):
            self._failing_since = None
            self._wait(event.seconds, event.reason)
        elif isinstance(event, Bookkeeping):
            if not self._check:
                event.write(Records(self._context.run.state))
        else:
            self._recorder.record(event, planning=planning)
            if isinstance(event, Finding) and self._behaviour.endless:
                self._observer.news(self._name, event)

    def _pace(self) -> None:
        """Wait for the pause file and lagging replicas, raise Stopped if the run is to end, and retake a lost lock.

        While the job itself keeps clients from writing (`job.outage`), it neither waits nor stops.
        If the last recovery is longer ago than --recover-for, the next fault gets that whole time again.
        """
        writing = self._writes_to_keyspace and self._started and not self._context.session.done_writing
        writing &= self._behaviour.scope is not Scope.GROUP  # such a task waits for its replicas itself
        if not self._context.job.outage:
            self._throttle.wait(self._context.keyspace.primaries if writing else ())
        if self._lock and not self._lock.is_held():
            self._take_lock()
        if time.monotonic() - self._recovered_at > self._settings.recover_for:
            self._failing_since = None  # a long scan or wait has gone well, so the next fault is a new one

    def _recover(self, fault: TransientError) -> bool:
        """Reconnect after a fault and lock again. Return whether the server processes or the slots have changed.

        Raise Failure after --recover-for. Raise `fault` at once if the job is not retried, like a report on one server.
        """
        is_out_of_reach = isinstance(fault, Unreachable) and not (self._on_keyspace or self._started)
        if is_out_of_reach or not self._recovers:
            raise fault
        before = self._fingerprint()
        self._faults += 1
        self._failing_since = self._failing_since or time.monotonic()
        while (failing_for := time.monotonic() - self._failing_since) <= self._settings.recover_for:
            self._wait(min(0.5, 0.01 + failing_for / 4), f"recovering: {fault}")
            try:
                self._look_again()
                self._take_lock()
                self._recovered_at = time.monotonic()
                return self._fingerprint() != before
            except TransientError as again:
                fault = again
        waited = format_duration(self._settings.recover_for)
        raise Failure(f"gave up after {waited}: {str(fault).rstrip('.')}. Running again finishes the work.")

    def _fingerprint(self) -> object:
        """Return a value that changes when the job's servers become other processes, or slots move."""
        if self._on_keyspace:
            return self._context.keyspace.router.fingerprint
        return self._context.server.link.run_id if self._behaviour.scope.is_per_server else None

    def _look_again(self) -> None:
        """Read the keyspace's topology again and check its primary, or reconnect to the job's one server."""
        if self._on_keyspace:
            self._context.keyspace.router.refresh()
            self._require_primary()
        elif self._behaviour.scope.is_per_server:
            self._context.server.link.reconnect()

    def _follow_roles(self) -> None:
        """Find the current primaries and lock them, since a step may have changed a role or restarted a server."""
        try:
            self._context.keyspace.router.refresh()
            self._take_lock()
        except TransientError as fault:
            self._recover(fault)
            self._faults -= 1

    def _take_lock(self) -> None:
        """Take the task's lock, if it has one, on the job's servers. Raise LockTaken if another run holds it.

        If a server forbids locking, record a warning and go on without the lock.
        """
        if self._lock and (warning := self._lock.acquire(self._context.servers)):
            self._recorder.record(warning)

    def _wait(self, seconds: float, reason: str) -> None:
        """Show `reason` on the screen and sleep. Raise Stopped if the run is to end, except during the job's outage."""
        is_stop_put_off = self._context.job.outage and self._control.stopping
        self._say_waiting(f"{reason}; the run stops once clients can write again" if is_stop_put_off else reason)
        self._sleep(seconds)

    def _sleep(self, seconds: float) -> None:
        """Sleep, and raise Stopped if the run is to end. During an outage that the job has begun, ignore a stop."""
        if self._context.job.outage:
            time.sleep(seconds)
        else:
            self._control.sleep(seconds)

    def _say_waiting(self, reason: str) -> None:
        """Show on the screen why this host's job waits."""
        self._observer.waiting(self._name, reason)

    def _conclude(self, problem: str) -> Result:
        """Fill in the result's status, message, counts and findings, and return it. A plan being made gets it too.

        `problem` is the message of the error that ended the job, or ''.
        A critical finding makes a task that writes fail. A stopped job is unfinished, unless its task is endless.
        """
        result, recorder = self._result, self._recorder
        if self._faults and not problem:
            message = f"went on after {count(self._faults, 'lost connection')} or change of servers"
            recorder.record(Finding("recovered", "info", self._name, message))
        if problem and (outage := self._context.job.outage):
            recorder.record(outage)
        recorder.finish()
        if planned := self._context.planned:
            planned.section.result = result
            planned.section.problem = problem
            if self._operation.takes_keys_from_plan:
                recorder.hand_down(planned.section)
        result.longest_batch_ms = round(self._context.session.longest * 1000, 3)
        done = recorder.summary or self._operation.summarise(Counter(result.counts), self._check)
        critical = [finding for finding in result.findings if finding.severity == "critical"]
        if problem:
            result.message = f"{problem} (Until then: {done}.)" if recorder.changes and done else problem
        elif critical and self._writes:
            result.status = "failed"
            first = f"{critical[0].subject}: {critical[0].message}"
            result.message = f"{done}; {first}" if done and recorder.changes else first
        else:
            result.status = "changed" if recorder.changes else "ok"
            result.message = done
            if result.unfinished and self._behaviour.endless:
                result.unfinished = False
            elif result.unfinished:
                cause = "--max-runtime" if self._control.reason == "max-runtime" else self._control.reason
                result.status = "changed" if recorder.changes else "skipped"
                stopped = f"stopped by {cause} with work left, run it again"
                result.message = f"{done}; {stopped}" if recorder.changes else stopped
        return result


def _closing(events: Iterator[Any], method: str) -> closing[Generator[Any, None, None]]:
    """Return a context manager that closes a task's generator, while its connections are still open.

    Raise Failure if `events` is no generator. `method` names the task's method that returned it.
    """
    if not hasattr(events, "close"):
        raise Failure(f"the task's {method} must yield, and has only returned. What it has done is not reported")
    return closing(cast(Generator[Any, None, None], events))
