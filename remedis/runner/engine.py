"""Takes tasks through a fleet."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Self, TypeVar

from remedis.core.errors import Failure, UsageError, exit_code_of
from remedis.core.results import Report, Result, Table
from remedis.core.text import first_few
from remedis.framework.composite import Composite
from remedis.framework.context import Run, Scope
from remedis.framework.operation import Impact, Operation
from remedis.framework.views import View
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import LOCALHOST, Host, localhost
from remedis.inventory.unrelated import limit_hint
from remedis.keyspace.records import Records
from remedis.runner.approval import Approval
from remedis.runner.connections import KeptConnections
from remedis.runner.dispatcher import Assignment, Dispatcher, in_rolling_order
from remedis.runner.job_planner import JobPlanner
from remedis.runner.observer import Observer, ProgressOnly
from remedis.runner.report_files import ReportFile, ReportFiles
from remedis.runner.request import Request
from remedis.runner.rollout import Rollout
from remedis.runner.settings import Settings
from remedis.server.network import Network
from remedis.state.folder import State
from remedis.state.history import RunHistory
from remedis.state.plan import Plan

SomeObserver = TypeVar("SomeObserver", bound=Observer)


class Engine:
    """One run: any number of tasks, and one report."""

    def __init__(self, request: Request, fleet: Fleet | None = None) -> None:
        """Start a run, and the clock of --max-runtime. Without `fleet`, the inventory is read at its first use."""
        self.request = request
        self.observer = request.observer
        self.control = request.control
        self.report = Report(self.settings.check)
        self.state = State(self.settings.state_dir, check=self.settings.check)
        self._history = RunHistory(self.state)
        self._network = Network(self.settings.timeout)
        self._fleet = fleet
        self._kept: KeptConnections | None = None
        self._is_prepared = False
        self._recorded = 0  # how many of the report's results the history has
        # For the last task: the selected host through which each host with a result was found.
        self.origins: dict[str, str] = {}
        self.primaries_used: dict[str, set[str]] = {}  # by the host that did their keyspace's work
        self.goals_left: set[int] = set()  # the records of the goals that tasks have kept, for want of success
        self.control.limit(self.settings.max_runtime)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Close the SSH connections, and record the run's results and its exit code in the history.

        With --yes, a run that ends in an error is entered in the history even if no task had begun.
        """
        self._network.close()
        with closing(self._history):
            if error and self.settings.yes:  # nobody may be watching
                self.begin(writes=False)
            if self.report.run:
                self.record_results()
                with self._warning_of_failure():
                    self._history.end(exit_code_of(error) if error else self.report.exit_code, str(error or ""))

    @property
    def settings(self) -> Settings:
        """The run's shared options."""
        return self.request.settings

    @property
    def fleet(self) -> Fleet:
        """The inventory, which is read at the first use."""
        self._fleet = self._fleet or self.settings.fleet()
        return self._fleet

    @fleet.setter
    def fleet(self, fleet: Fleet) -> None:
        """Use this fleet from now on."""
        self._fleet = fleet

    @property
    def fleet_flags(self) -> dict[str, Any]:
        """The inventory or URLs, and the limit, as flags by name, with which a later run selects the same hosts."""
        limit = {"limit": self.settings.limit} if self.settings.limit else {}
        return {**self._fleet.source, **limit} if self._fleet else {}

    def assign(self, operation: Operation[Any]) -> Assignment:
        """Return a mapping from each selected host to the operation. Raise UsageError if no host is selected.

        A local task gets localhost alone. A composite task takes the hosts of its earlier run by default.
        In both cases the engine's own fleet or settings are changed to match.
        """
        if operation.behaviour.scope is Scope.LOCAL:
            self._fleet = Fleet(None, [f"redis://{LOCALHOST}"])  # so that no inventory is needed
            return {localhost(): operation}
        if isinstance(operation, Composite):
            with self._new_run(check=True) as run:
                self.request = replace(self.request, settings=self.settings.on_fleet(operation.fleet(run)))
        if not (hosts := self.fleet.select(self.settings.limit)):
            raise UsageError(f"--limit {self.settings.limit} matches no host")
        return dict.fromkeys(hosts, operation)

    def run(
        self,
        assigned: Assignment,
        title: str | None = None,
        rollout: Rollout | None = None,
        files: ReportFiles | None = None,
    ) -> list[Result]:
        """Run one task on its hosts, under the heading `title`, and return the results that it adds to the report.

        For a playbook step that takes its hosts in batches, `rollout` has what the earlier batches have done.
        Without a rollout, `files` has the report files of the step's other hosts, so that they are not overwritten.
        """
        start = len(self.report.results)
        request = self.request
        self.request = replace(request, rollout=rollout, files=rollout.files if rollout else files)
        try:
            self._run(assigned, title, Approval(request.planned, request.approved, saved=request.saved))
        finally:
            self.request = request
        return self.report.results[start:]

    def validate(self, assigned: Assignment) -> None:
        """Check the hosts' variables and the task's inputs, and raise UsageError for a mistake. Change nothing."""
        with self._new_run(check=True) as run:
            self._prepare(assigned, run)

    def add_result(self, result: Result) -> Result:
        """Add a result that no job has made to the report, show it, and return it."""
        self.report.results.append(result)
        self.observer.result(result, False)
        return result

    def withdraw(self, results: Sequence[Result]) -> None:
        """Remove these results from the report, for an attempt that changed nothing and will be repeated.

        Results that the history already has stay.
        """
        gone = set(map(id, results))
        self.report.results[self._recorded :] = [r for r in self.report.results[self._recorded :] if id(r) not in gone]

    def drop_goals(self, record_ids: Collection[int], results: Sequence[Result]) -> None:
        """Delete these goal records from the state folder, if none of `results` is failed or unfinished.

        Otherwise keep them, and add their ids to `goals_left`.
        """
        if any(result.failed or result.unfinished for result in results):
            self.goals_left.update(record_ids)
            return
        for record_id in record_ids:
            Records(self.state).remove_by_id(record_id)

    @contextmanager
    def observed_by(self, observer: SomeObserver) -> Iterator[SomeObserver]:
        """Send what happens in the block to another observer."""
        request = self.request
        self.request = replace(request, observer=observer)
        self.observer = observer
        try:
            yield observer
        finally:
            self.request = request
            self.observer = request.observer

    @contextmanager
    def keeping_connections(self, *, when: bool) -> Iterator[None]:
        """Keep connections open between jobs in the block if `when` is true, so that a loop's items share them."""
        with closing(KeptConnections()) as kept:
            self._kept = kept if when else None
            try:
                yield
            finally:
                self._kept = None

    def warn(self, warning: str) -> None:
        """Add a warning to the report and show it, unless it is there already."""
        if warning not in self.report.warnings:
            self.report.warnings.append(warning)
            self.observer.warning(warning)

    def begin(self, *, writes: bool) -> None:
        """Enter the run in the history, once, and set `report.run` to its id. Skip a check, or a run with no command.

        If that fails, raise UsageError for a run that `writes`, and otherwise go on without a record.
        """
        if self.report.run or self.report.check or not self.request.command:
            return
        fleet = self.fleet_flags
        if "inventory" in fleet:
            fleet["inventory"] = str(Path(fleet["inventory"]).absolute())
        try:
            self._history.begin(self.request.command, fleet)
            self.report.run = self.state.run_id
        except (UsageError, Failure) as problem:
            if writes:
                raise UsageError(str(problem)) from None

    def _run(self, assigned: Assignment, title: str | None, approval: Approval) -> None:
        """Validate and run one task on its hosts, or a composite's subtasks, and add the results to the report.

        A task with bounds is first planned on all hosts. After the jobs, its tables and files are delivered.
        `title` is its heading on the screen, and `approval` has the plans that its jobs make or must keep to.
        Raise UsageError if it is unconfirmed. Enter the run in the history, and on success drop its stored goals.
        """
        first = next(iter(assigned.values()))
        self.origins = {}
        with self._new_run(check=self.settings.check) as run:
            if isinstance(first, Composite):
                self._run_subtasks(first, list(assigned), run, approval)
                return
            run.bound = approval.approved is not None
            run.is_undo = approval.origins is not None
            run.in_loop = self._kept is not None
            self._require_confirmation(assigned)
            self._prepare(assigned, run)
            if first.recorded:
                self.begin(writes=_writes(assigned))
            self.observer.task(title or first.task(), run.check, first.output_layout(run.check))
            self._warn_of_unbound_work(first, approval.approved)
            if not approval.approved and any(each.bounds(host) for host, each in assigned.items()):
                self._plan_within_bounds(assigned, approval)
            results = self._run_jobs(assigned, self.request, run, approval)
            self.report.results += results
            self.report.has_work |= run.has_work
            self.primaries_used |= run.primaries_used
            self.drop_goals(run.goal_records, results)
            self.observer.hosts_done(results)
            self._conclude(first, run, results)
            self._close_files(first, run)
            silent = {result.host for result in results if result.status == "unreachable"}
            if silent and not self.settings.limit and (hint := limit_hint(list(assigned), silent)):
                self.warn(hint)
        self.report.stopped = self.control.reason

    def _warn_of_unbound_work(self, operation: Operation[Any], approved: Plan | None) -> None:
        """Warn if another task changes the servers before this one, in the plan that is being saved or applied.

        This task was planned without those changes, so the plan may miss some of its work.
        """
        task = operation.task()
        if planned := self.request.planned:
            with_work = planned.tasks_with_work
        else:
            with_work = approved.tasks_begun if approved else set()
        if operation.behaviour.impact is not Impact.REPORTS and (earlier := sorted(with_work - {task})):
            self.warn(
                f"the plan cannot bind all of {task}: it was planned before {first_few(earlier)} has run, and does no "
                "more than the plan lists. To include the work that comes of that, plan it again afterwards"
            )

    def _require_confirmation(self, assigned: Assignment) -> None:
        """Raise UsageError if a task needs confirming, and the run has no --yes, --check or approved plan.

        This is checked at each step, since a playbook's validation can only predict which steps will run.
        """
        is_confirmed = self.settings.check or self.settings.yes or self.request.approved is not None
        if not is_confirmed and any(operation.needs_confirmation for operation in assigned.values()):
            raise UsageError("not run: this step changes data, and the run was not confirmed. Add --yes")

    def _run_subtasks(self, composite: Composite, hosts: list[Host], run: Run, outer: Approval) -> None:
        """Run a composite's subtasks in order, until the run is stopped. `outer` has the composite's own plans.

        Add a failed result for each host that a subtask had to work on and did not find.
        """
        subtasks = list(composite.subtasks(run))
        self.begin(writes=True)
        for subtask in subtasks:
            if isinstance(subtask, Result):
                self.observer.task(composite.task(), run.check)
                self.add_result(subtask)
                continue
            start = len(self.report.results)
            approval = Approval(outer.planned, outer.approved or subtask.plan, subtask.origins, subtask.once)
            approval.saved = subtask.plan or outer.saved
            named = {name for origin in subtask.origins or () for name in origin.selected}
            chosen = [host for host in hosts if host.name in named] or hosts
            self._run(dict.fromkeys(chosen, subtask.operation), subtask.title, approval)
            if self.control.reason:
                return
            if not any(result.failed for result in self.report.results[start:]) and not self.settings.narrowed:
                rollout = self.request.rollout or Rollout(is_last_batch=True)
                for host in rollout.missed_in_all_batches(subtask.title, approval.missed(subtask)):
                    message = "not done: it is not among the selected hosts, or its address leads to other data now"
                    self.add_result(Result(composite.task(), host, "failed", message))

    def _plan_within_bounds(self, assigned: Assignment, approval: Approval) -> None:
        """Plan all hosts quietly before any change, to count how many items each bounded rule would change.

        The hosts of later `serial` batches count too. The plan and its totals go into `approval`,
        so that the jobs which follow are held to them.
        This batch's counts are also added to the step's rollout, for the later batches.
        """
        rollout = self.request.rollout or Rollout()
        later = {} if rollout.foreseen else rollout.later
        counting = Approval(planned=Plan())
        # A copy, since a job that is only planned has not had its turn.
        quiet = replace(self.request, observer=ProgressOnly(self.observer), rollout=rollout.copy())
        with self._new_run(check=True) as run:
            run.allow_touch |= not self.settings.check  # the run that follows reads these keys anyway
            results = self._run_jobs({**assigned, **later}, quiet, run, counting)
        names = {host.name for host in assigned}
        names |= {result.same_as for result in results if result.host in names and result.same_as}
        rollout.foreseen |= rollout.spent + counting.planned_totals()
        rollout.spent += counting.planned_totals(names if later else None)
        rollout.spent_by = {
            result.host: counting.planned_totals([result.same_as or result.host])
            for result in results
            if result.host in names
        }
        approval.approved = counting.planned
        approval.totals = rollout.foreseen

    @contextmanager
    def _new_run(self, *, check: bool) -> Iterator[Run]:
        """Yield a new Run, the state that one task's hosts share. Afterwards, close what the task has opened in it.

        With `check`, the Run only plans.
        """
        settings = self.settings
        run = Run(
            self.state,
            self._history,
            check,
            self.observer.deliver,
            settings.allow_touch,
            settings.duty,
            settings.recover_for,
            self._network,
        )
        with run.resources:
            yield run

    def _run_jobs(self, assigned: Assignment, request: Request, run: Run, approval: Approval) -> list[Result]:
        """Run the jobs of one task on these hosts, and return their results.

        First note the selected hosts in `run`. Afterwards, `origins` says through which of them each host was found.
        """
        run.named = [host.name for host in assigned]
        run.selection = _selection(assigned, request)
        if request.rollout and request.rollout.hosts:
            run.kept_for_step = request.rollout.kept
        dispatcher = Dispatcher(
            request, self.fleet, self._network, run, approval, self._kept if request is self.request else None
        )
        results = dispatcher.run(assigned)
        self.origins = dispatcher.origins
        return results

    def record_results(self) -> None:
        """Write the report's results that the history does not have yet to it, if the run was entered there.

        A failure to write is only a warning.
        """
        if self.report.run:
            with self._warning_of_failure():
                self._history.add_results(self.report.results[self._recorded :])
            self._recorded = len(self.report.results)

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """Turn a failure inside the block into a warning.

        The work is done by now, and its report matters more than its record.
        """
        try:
            yield
        except Failure as failure:
            self.warn(str(failure))

    def _prepare(self, assigned: Assignment, run: Run) -> None:
        """Check the hosts' variables and the task's inputs before any server is touched. A mistake raises UsageError.

        Also prepare the state folder for a run that writes, and show the inventory's warnings.
        """
        run.fleet = self.fleet
        run.selection = _selection(assigned, self.request)
        hosts_by_operation: dict[int, tuple[Operation[Any], list[Host]]] = {}
        for host, operation in assigned.items():
            if operation.behaviour.scope is not Scope.LOCAL:
                _ = host.endpoint, host.sentinel_service, host.protected
            hosts_by_operation.setdefault(id(operation), (operation, []))[1].append(host)
        if not (run.check or self._is_prepared) and _writes(assigned):
            self.state.prepare()
            self._is_prepared = True
        for operation, hosts in hosts_by_operation.values():
            try:
                operation.prepare(run, hosts)
            except Failure as failure:
                raise UsageError(str(failure)) from None
        for warning in dict.fromkeys(self.fleet.warnings):
            self.warn(warning)

    def rolling_order(self, assigned: Assignment) -> list[str]:
        """Ask the hosts for their roles, and return their names with replicas just before their primary."""
        return list(in_rolling_order(JobPlanner(assigned, self.fleet, self._network)))

    def _conclude(self, operation: Operation[Any], run: Run, results: list[Result]) -> None:
        """Call the task's `conclude`, and show or deliver what it yields. A failed delivery adds a failed result.

        If a step goes through its hosts in parts, a report file is first joined with that of the earlier parts.
        """
        for item in operation.conclude(run, results):
            if isinstance(item, Table):
                self.report.tables.append(item)
                self.observer.table(item)
                continue
            if isinstance(item, View):
                self.observer.view(item)
                continue
            if self.request.files and isinstance(item, ReportFile):
                path = item.path
                # A digest, since the options can hold a password, and Ansible's hosts share the files on disk.
                options = sha256(ascii(dict(operation)).encode()).hexdigest()
                item = self.request.files.add(item, run.named, options, run.primaries_used)
                if item.path != path:
                    self.warn(f"{path} has only the step's first hosts. The others are in files such as {item.path}")
            try:
                self.observer.deliver(item)
            except Failure as failure:
                self.add_result(Result(operation.task(), LOCALHOST, "failed", str(failure)))

    def _close_files(self, operation: Operation[Any], run: Run) -> None:
        """Close what the task has opened. Add a failed result if that fails, as with an archive on a full disk."""
        try:
            run.resources.close()
        except Failure as failure:
            self.add_result(Result(operation.task(), LOCALHOST, "failed", str(failure)))


def _selection(assigned: Assignment, request: Request) -> set[str]:
    """Return the names of a task's hosts, and of those in the other batches of its play's `serial`."""
    return {host.name for host in assigned} | (request.rollout.hosts if request.rollout else set())


def _writes(assigned: Assignment) -> bool:
    """Return whether any of these tasks changes something."""
    return any(operation.behaviour.impact is not Impact.REPORTS for operation in assigned.values())
