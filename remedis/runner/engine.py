"""Takes tasks through a fleet."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from remedis.core.errors import Failure, UsageError
from remedis.core.results import Report, Result, Table
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.operation import Impact, Operation, spans_hosts
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import LOCALHOST, Host, localhost
from remedis.runner.control import Control
from remedis.runner.job import Job
from remedis.runner.job_planner import JobPlanner, JobSpec
from remedis.runner.observer import Observer
from remedis.runner.serial import in_batches
from remedis.runner.settings import Settings
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.state.folder import State

_UNLIMITED = 10**6  # a pool starts threads only as it needs them
Assignment = Mapping[Host, Operation[Any]]


class Engine:
    """One run: any number of tasks, and one report."""

    def __init__(self, settings: Settings, observer: Observer, control: Control, fleet: Fleet | None = None) -> None:
        self.settings = settings
        self.observer = observer
        self.control = control
        self.report = Report(settings.check)
        self._state = State(settings.state_dir, check=settings.check)
        self._network = Network(settings.timeout)
        self._fleet = fleet
        # For the last task: the selected host through which each host with a result was found.
        self.origins: dict[str, str] = {}
        control.limit(settings.max_runtime)

    @property
    def fleet(self) -> Fleet:
        self._fleet = self._fleet or Fleet(self.settings.inventory, self.settings.url)
        return self._fleet

    def assign(self, operation: Operation[Any]) -> Assignment:
        """The operation for each selected host."""
        if operation.behaviour.scope is Scope.LOCAL:
            self._fleet = Fleet(None, [f"redis://{LOCALHOST}"])  # so that no inventory is needed
            return {localhost(): operation}
        if not (hosts := self.fleet.select(self.settings.limit)):
            raise UsageError(f"--limit {self.settings.limit} matches no host")
        return dict.fromkeys(hosts, operation)

    def run(self, assigned: Assignment, title: str | None = None) -> list[Result]:
        first = next(iter(assigned.values()))
        run = Run(self._state, self.settings.check, self.observer.deliver, self.settings.allow_touch)
        self.origins = {}
        with run.resources:
            self._prepare(assigned, run)
            self.observer.task(title or first.task(), run.check)
            if first.behaviour.scope is Scope.LOCAL:
                results = self._in_parallel([JobSpec(op, host, ()) for host, op in assigned.items()], run, {})
            else:
                results = self._run_jobs(JobPlanner(assigned, self.fleet, self._network), run)
            self.report.results += results
            self.report.has_work |= run.has_work
            self._conclude(first, run, results)
        self.report.stopped = self.control.reason
        return results

    def validate(self, assigned: Assignment) -> None:
        """Raise the UsageError that `run` would, without creating anything."""
        run = Run(self._state, True, self.observer.deliver)
        with run.resources:
            self._prepare(assigned, run)

    def _prepare(self, assigned: Assignment, run: Run) -> None:
        """Everything that can be refused before a server is touched."""
        hosts_by_operation: dict[int, tuple[Operation[Any], list[Host]]] = {}
        for host, operation in assigned.items():
            if operation.behaviour.scope is not Scope.LOCAL:
                _ = host.endpoint, host.sentinel_service
            hosts_by_operation.setdefault(id(operation), (operation, []))[1].append(host)
        if not run.check and any(each.behaviour.impact is not Impact.REPORTS for each in assigned.values()):
            self._state.prepare()
        for operation, hosts in hosts_by_operation.values():
            try:
                operation.prepare(run, hosts)
            except Failure as failure:
                raise UsageError(str(failure)) from None
        for warning in dict.fromkeys(self.fleet.warnings):
            if warning not in self.report.warnings:
                self.report.warnings.append(warning)
                self.observer.warning(warning)

    def rolling_order(self, assigned: Assignment) -> list[str]:
        return list(_in_rolling_order(JobPlanner(assigned, self.fleet, self._network)))

    def close(self) -> None:
        self._network.close()

    def _run_jobs(self, planner: JobPlanner, run: Run) -> list[Result]:
        selected = list(planner.selected)
        if self.settings.serial and not planner.endless:
            results = self._in_batches(planner, run, self.settings.serial)
        else:
            results = self._in_parallel(planner, run, planner.selected, endless=planner.endless)
        self.origins = {name: selected[position[0]] for name, position in planner.positions.items()}
        return sorted(results, key=lambda result: planner.positions[result.host])

    def _in_batches(self, planner: JobPlanner, run: Run, size: int) -> list[Result]:
        results: list[Result] = []
        for batch in in_batches(list(_in_rolling_order(planner).values()), [size]):
            if failed := next((result.host for result in results if result.failed), None):
                message = f"not started, since {failed} failed"
                batch = [
                    Result(item.operation.task(), item.host.name, "skipped", message)
                    if isinstance(item, JobSpec)
                    else item
                    for item in batch
                ]
            results += self._in_parallel(batch, run, planner.selected)
        return results

    def _in_parallel(
        self, items: Iterable[JobSpec | Result], run: Run, selected: Mapping[str, Host], *, endless: bool = False
    ) -> list[Result]:
        """Jobs that never end cannot take turns, so they all run at once."""
        results: list[Result] = []
        jobs: dict[str, Future[Result]] = {}
        # The pool starts jobs in the order given, so one that waits for an earlier one cannot deadlock it.
        with ThreadPoolExecutor(_UNLIMITED if endless else self.settings.forks) as pool:
            try:
                for item in items:
                    if isinstance(item, Result):
                        results.append(item)
                        self.observer.result(item, False)
                    else:
                        earlier = [jobs[name] for name in item.after if name in jobs and not endless]
                        jobs[item.host.name] = pool.submit(self._work, item, earlier, run, selected)
                return results + [job.result() for job in jobs.values()]
            except BaseException:
                self.control.stop("SIGINT")  # leaving the pool waits for the jobs, so have them end
                raise

    def _work(self, spec: JobSpec, earlier: list[Future[Result]], run: Run, selected: Mapping[str, Host]) -> Result:
        wait(earlier)
        operation = spec.operation
        session = Session(self._network, budget=self.settings.budget)
        scope, db = operation.behaviour.scope, operation.database(spec.host)
        context = PlanContext(run, self.fleet, session, spec.host, spec.members, selected, scope, db)
        result = Job(operation, context, self.settings, self.control, self.observer).run()
        if operation.behaviour.scope is Scope.LOCAL and result.failed:
            raise UsageError(result.message)  # with no server involved, the input is at fault
        self.observer.result(result, spans_hosts(operation))
        return result

    def _conclude(self, operation: Operation[Any], run: Run, results: list[Result]) -> None:
        for item in operation.conclude(run, results):
            if isinstance(item, Table):
                self.report.tables.append(item)
                self.observer.table(item)
                continue
            try:
                self.observer.deliver(item)
            except Failure as failure:
                self.report.results.append(failed := Result(operation.task(), LOCALHOST, "failed", str(failure)))
                self.observer.result(failed, False)


def _in_rolling_order(planner: JobPlanner) -> dict[str, JobSpec | Result]:
    """By host: the inventory's order, except that replicas come just before their primary."""
    items = {(item.host if isinstance(item, Result) else item.host.name): item for item in planner}
    queue: dict[str, JobSpec | Result] = {}
    for name in sorted(items, key=planner.positions.__getitem__):
        item = items[name]
        queue |= {earlier: items[earlier] for earlier in (*(item.after if isinstance(item, JobSpec) else ()), name)}
    return queue
