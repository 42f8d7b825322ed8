"""The jobs of one task: in parallel, or a few at a time."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.results import Result
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.operation import Operation, Order, spans_hosts
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.lock import Lock
from remedis.runner.approval import Approval
from remedis.runner.connections import JobResources, KeptConnections, can_keep
from remedis.runner.job import Job
from remedis.runner.job_planner import JobPlanner, JobSpec
from remedis.runner.request import Request
from remedis.runner.serial import in_batches
from remedis.server.network import Network
from remedis.server.session import Session

_UNLIMITED = 10**6  # a pool starts threads only as it needs them

Assignment = Mapping[Host, Operation[Any]]


class Dispatcher:
    """Runs a job for each server or keyspace."""

    def __init__(
        self,
        request: Request,
        fleet: Fleet,
        network: Network,
        run: Run,
        approval: Approval,
        kept: KeptConnections | None = None,
    ) -> None:
        """Set up one task's jobs. `kept` holds the connections that the items of a loop share."""
        self._request = request
        self._fleet = fleet
        self._network = network
        self._run = run
        self._approval = approval
        self._kept = kept
        self._forks = request.settings.forks
        self.origins: dict[str, str] = {}  # the selected host through which each host with a result was found

    def run(self, assigned: Assignment) -> list[Result]:
        """Run the jobs in the order that the task and --serial ask for. Return the results in the inventory's order.

        Also set `origins`, which says through which selected host each host with a result was found.
        """
        first = next(iter(assigned.values()))
        if first.forks and "forks" not in self._request.settings.model_fields_set:
            self._forks = first.forks
        if first.behaviour.scope is Scope.LOCAL:
            return self._in_parallel([JobSpec(operation, host, ()) for host, operation in assigned.items()], {})
        if self._kept and not can_keep(assigned):
            self._kept.close()
            self._kept = None
        planner = JobPlanner(assigned, self._fleet, self._network)
        selected = list(planner.selected)
        if self._kept:
            planner, results = self._with_kept(self._kept, assigned, planner)
        elif first.order is not Order.TOGETHER and not self._run.check:
            results = self._one_at_a_time(planner, first.order)
        elif self._request.settings.serial and not planner.endless:
            items = list(in_rolling_order(planner).values())
            results = self._in_batches(items, self._request.settings.serial, planner, stop_at_failure=True)
        elif planner.all_at_once and not planner.endless:
            items = list(planner)  # so that no job ends before it knows of the others
            self._run.overlapping_jobs = {item.host.name for item in items if isinstance(item, JobSpec)}
            results = self._in_parallel(items, planner.selected, all_at_once=True)
        else:
            results = self._in_parallel(planner, planner.selected, all_at_once=planner.all_at_once)
        self.origins = {name: selected[position[0]] for name, position in planner.positions.items()}
        return sorted(results, key=lambda result: planner.positions[result.host])

    def _with_kept(
        self, kept: KeptConnections, assigned: Assignment, planner: JobPlanner
    ) -> tuple[JobPlanner, list[Result]]:
        """Run the jobs kept from a loop's previous item. If they do not fit, run and keep new ones from `planner`.

        Return the planner that made the jobs, and their results.
        Close the kept connections if a job fails or is unfinished.
        """
        if (jobs := kept.jobs_for(assigned)) is None:
            kept.keep(assigned, jobs := list(planner), planner)
        assert kept.planner
        results = self._in_parallel(jobs, kept.planner.selected)
        if any(result.failed or result.unfinished for result in results):
            kept.close()
        return kept.planner, results

    def _one_at_a_time(self, planner: JobPlanner, order: Order) -> list[Result]:
        """Run the jobs one at a time, sorted by the task's `rank`, and return the results of all hosts.

        With UNTIL_A_FAILURE or --serial, skip the remaining jobs once one has failed.
        """
        items = in_rolling_order(planner).values()
        results = self._in_parallel([item for item in items if isinstance(item, Result)], planner.selected)
        jobs = sorted(
            (item for item in items if isinstance(item, JobSpec)), key=lambda job: job.operation.rank(job.host)
        )
        stops = order is Order.UNTIL_A_FAILURE or bool(self._request.settings.serial)
        return results + self._in_batches(jobs, 1, planner, stop_at_failure=stops)

    def _in_batches(
        self, items: Sequence[JobSpec | Result], size: int, planner: JobPlanner, *, stop_at_failure: bool
    ) -> list[Result]:
        """Run the jobs `size` at a time, and return their results. With `stop_at_failure`, a failure skips the rest."""
        results: list[Result] = []
        for batch in in_batches(items, [size]):
            if stop_at_failure and (failed := next((result.host for result in results if result.failed), None)):
                batch = [_not_started(item, failed) if isinstance(item, JobSpec) else item for item in batch]
            results += self._in_parallel(batch, planner.selected)
        return results

    def _in_parallel(
        self, items: Iterable[JobSpec | Result], selected: Mapping[str, Host], *, all_at_once: bool = False
    ) -> list[Result]:
        """Run the jobs in --forks threads, and return their results. An item that is a result already is only shown.

        `all_at_once` lifts that limit, for jobs that must overlap. `selected` has all hosts of the run, by name.
        A job waits for those that its `after` names. After an exception here, the whole run is asked to stop.
        """
        results: list[Result] = []
        jobs: dict[str, Future[Result]] = {}
        if self._kept and isinstance(items, list) and len(items) == 1 and isinstance(items[0], JobSpec):
            return [
                self._work(items[0], [], selected)
            ]  # a thread for each item of a loop would cost more than its work
        # The pool starts jobs in the order given, so one that waits for an earlier one cannot deadlock it.
        with ThreadPoolExecutor(_UNLIMITED if all_at_once else self._forks) as pool:
            try:
                for item in items:
                    if isinstance(item, Result):
                        results.append(item)
                        self._request.observer.result(item, False)
                    else:
                        earlier = [jobs[name] for name in item.after if name in jobs and not all_at_once]
                        jobs[item.host.name] = pool.submit(self._work, item, earlier, selected)
                return results + [job.result() for job in jobs.values()]
            except BaseException:
                self._request.control.stop("SIGINT")  # leaving the pool waits for the jobs, so have them end
                raise

    def _work(self, spec: JobSpec, earlier: list[Future[Result]], selected: Mapping[str, Host]) -> Result:
        """Wait for the `earlier` jobs, then run this job with a context of its own, and show and return its result.

        Its lock and connections are then released, unless a loop keeps them. Raise UsageError if a local task fails.
        `selected` has all hosts of the run, by name.
        """
        wait(earlier)
        operation = spec.operation
        lock_name = None if self._run.check else operation.lock_name()
        resources = JobResources(Lock(lock_name) if lock_name else None)
        if self._kept:
            resources = self._kept.resources.setdefault(spec.host.name, resources)
        session = (
            resources.context.session
            if resources.context
            else Session(self._network, budget=self._request.settings.budget)
        )
        scope = operation.behaviour.scope
        db = operation.database(spec.host)
        context = PlanContext(self._run, self._fleet, session, spec.host, spec.members, selected, scope, db)
        if resources.context:
            context.take_over(resources.context)
            resources.is_reused = True
        resources.context = context
        try:
            result = Job(operation, context, self._request, self._approval, resources).run()
        finally:
            self._run.overlapping_jobs.discard(spec.host.name)
            if not self._kept:
                resources.close()
        if operation.behaviour.scope is Scope.LOCAL and result.failed:
            raise UsageError(result.message)  # with no server involved, the input is at fault
        self._request.observer.result(result, spans_hosts(operation))
        return result


def _not_started(job: JobSpec, failed: str) -> Result:
    """Return the result of a job that is skipped because the host named `failed` has failed.

    It refers to that failure, so that a playbook does not go on with this host as if its job were done.
    """
    return Result(job.operation.task(), job.host.name, "skipped", f"not started, since {failed} failed", same_as=failed)


def in_rolling_order(planner: JobPlanner) -> dict[str, JobSpec | Result]:
    """Return each host's job, or its result if it has no job, by name and in the order for a rolling change.

    That is the inventory's order, except that replicas come just before their primary.
    """
    items = {(item.host if isinstance(item, Result) else item.host.name): item for item in planner}
    queue: dict[str, JobSpec | Result] = {}
    for name in sorted(items, key=planner.positions.__getitem__):
        item = items[name]
        queue |= {earlier: items[earlier] for earlier in (*(item.after if isinstance(item, JobSpec) else ()), name)}
    return queue
