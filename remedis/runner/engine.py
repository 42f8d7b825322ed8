"""Takes tasks through a fleet."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from remedis.errors import Failure, UsageError
from remedis.fleet.fleet import Fleet
from remedis.fleet.host import LOCALHOST, Host, localhost
from remedis.operations.base import Operation, Run, Scope, Target
from remedis.results import Report, Result, Table
from remedis.runner.control import Control
from remedis.runner.job import Job
from remedis.runner.observer import Observer
from remedis.runner.rollcall import Order, RollCall
from remedis.runner.settings import Settings
from remedis.server.connection import Session
from remedis.server.network import Network
from remedis.state import State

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
        if operation.reach is Scope.LOCAL:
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
            if first.reach is Scope.LOCAL:
                results = self._in_parallel([Order(op, host, ()) for host, op in assigned.items()], run, {})
            else:
                results = self._roll(RollCall(assigned, self.fleet, self._network), run)
            self.report.results += results
            self._conclude(first, run, results)
        self.report.stopped = self.control.reason
        return results

    def vet(self, assigned: Assignment) -> None:
        """Raise the UsageError that `run` would, without creating anything."""
        run = Run(self._state, True, self.observer.deliver)
        with run.resources:
            self._prepare(assigned, run)

    def _prepare(self, assigned: Assignment, run: Run) -> None:
        """Everything that can be refused before a server is touched."""
        hosts_by_operation: dict[int, tuple[Operation[Any], list[Host]]] = {}
        for host, operation in assigned.items():
            if operation.reach is not Scope.LOCAL:
                _ = host.endpoint, host.sentinel_service
            hosts_by_operation.setdefault(id(operation), (operation, []))[1].append(host)
        if not run.check and any(operation.keeps_state for operation in assigned.values()):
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
        return list(_in_rolling_order(RollCall(assigned, self.fleet, self._network)))

    def close(self) -> None:
        self._network.close()

    def _roll(self, roll_call: RollCall, run: Run) -> list[Result]:
        selected = list(roll_call.selected)
        if self.settings.serial and not roll_call.endless:
            results = self._in_batches(roll_call, run, self.settings.serial)
        else:
            results = self._in_parallel(roll_call, run, roll_call.selected, endless=roll_call.endless)
        self.origins = {name: selected[position[0]] for name, position in roll_call.positions.items()}
        return sorted(results, key=lambda result: roll_call.positions[result.host])

    def _in_batches(self, roll_call: RollCall, run: Run, size: int) -> list[Result]:
        results: list[Result] = []
        ordered = list(_in_rolling_order(roll_call).values())
        for start in range(0, len(ordered), size):
            batch = ordered[start : start + size]
            if failed := next((result.host for result in results if result.failed), None):
                message = f"not started, since {failed} failed"
                batch = [
                    Result(item.operation.task(), item.host.name, "skipped", message)
                    if isinstance(item, Order)
                    else item
                    for item in batch
                ]
            results += self._in_parallel(batch, run, roll_call.selected)
        return results

    def _in_parallel(
        self, items: Iterable[Order | Result], run: Run, selected: Mapping[str, Host], *, endless: bool = False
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

    def _work(self, order: Order, earlier: list[Future[Result]], run: Run, selected: Mapping[str, Host]) -> Result:
        wait(earlier)
        operation = order.operation
        session = Session(self._network, budget=self.settings.budget)
        db, one_shard = operation.database(order.host), operation.reach is Scope.SHARD
        target = Target(
            run,
            self.fleet,
            session,
            order.host,
            order.members,
            selected,
            db,
            one_shard,
            order.operation.repairs_cluster,
        )
        result = Job(operation, target, self.settings, self.control, self.observer).run()
        if operation.reach is Scope.LOCAL and result.failed:
            raise UsageError(result.message)  # with no server involved, the input is at fault
        self.observer.result(result, operation.spans_hosts)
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


def _in_rolling_order(roll_call: RollCall) -> dict[str, Order | Result]:
    """By host: the inventory's order, except that replicas come just before their primary."""
    items = {(item.host if isinstance(item, Result) else item.host.name): item for item in roll_call}
    queue: dict[str, Order | Result] = {}
    for name in sorted(items, key=roll_call.positions.__getitem__):
        item = items[name]
        queue |= {earlier: items[earlier] for earlier in (*(item.after if isinstance(item, Order) else ()), name)}
    return queue
