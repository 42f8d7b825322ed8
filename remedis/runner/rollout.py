"""One step of a playbook on its way through the batches of `serial`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from remedis.core.memo import Memo
from remedis.core.results import Result
from remedis.framework.context import PlanContext, Scope
from remedis.framework.operation import Operation
from remedis.inventory.host import Host
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.runner.report_files import ReportFiles


class EarlierJob(NamedTuple):
    """A job that has written to a keyspace."""

    work: dict[str, Any]
    identity: KeyspaceIdentity
    goal: Any
    result: Result
    database: int


@dataclass
class Rollout:
    """What the step has done in earlier batches, so that it ends as it would on all hosts at once."""

    later: Mapping[Host, Operation[Any]] = field(default_factory=dict)  # what the batches to come will run
    spent: Counter[str] = field(default_factory=Counter)  # of each bound, in the batches so far
    spent_by: dict[str, Counter[str]] = field(default_factory=dict)  # each host's part, in the last attempt
    foreseen: Counter[str] = field(default_factory=Counter)  # of each bound, in all batches
    hosts: set[str] = field(default_factory=set)  # of all batches
    is_last_batch: bool = False
    uses_results: bool = False  # its options come from a keyspace's data, which an earlier batch may have changed
    # By the identity of an operation of this batch: what now() would have made of it in the earlier batches.
    at_earlier_times: Mapping[int, Sequence[Operation[Any]]] = field(default_factory=dict)
    kept: Memo | None = field(default_factory=Memo)  # see `Run.kept_for_step`
    files: ReportFiles = field(default_factory=ReportFiles)
    _missed: dict[str, set[str]] = field(default_factory=dict)
    _earlier: list[EarlierJob] = field(default_factory=list)
    _current: list[EarlierJob] = field(default_factory=list)

    def begin_batch(self) -> None:
        """Begin the next batch of hosts. The jobs of the last one count as earlier from now on."""
        self._earlier += self._current
        self._current = []

    def copy(self) -> "Rollout":
        """Return a copy that has the earlier batches' jobs, and none of this batch's."""
        return replace(self, _current=[])

    @property
    def earlier_results(self) -> list[Result]:
        """The results of the earlier batches' jobs."""
        return [job.result for job in self._earlier]

    def add(self, operation: Operation[Any], context: PlanContext, result: Result) -> None:
        """Remember a job of this batch, so that a later batch does not do its keyspace again."""
        work, database = operation.work_for(context.host), operation.database(context.host)
        self._current.append(EarlierJob(work, context.identity(), context.goal, result, database))

    def forget(self, results: Sequence[Result]) -> None:
        """Drop this batch's jobs that have these results, because the step is about to be tried again.

        Later batches then see only the last attempt. A job that changed nothing no longer counts against the bounds.
        """
        gone = set(map(id, results))
        self._current = [job for job in self._current if id(job.result) not in gone]
        for result in results:
            if not (result.changes or result.same_as):
                self.spent -= self.spent_by.pop(result.host, Counter())

    def missed_in_all_batches(self, subtask: str, missed_now: Collection[str]) -> list[str]:
        """Note the hosts that this batch of a subtask did not find, and return those that no batch has found.

        `subtask` is its title, and `missed_now` has the hosts' names. Before the last batch, return an empty list.
        """
        self._missed[subtask] = self._missed.get(subtask, set(missed_now)) & set(missed_now)
        return sorted(self._missed[subtask]) if self.is_last_batch else []

    def earlier_job(self, operation: Operation[Any], context: PlanContext) -> EarlierJob | None:
        """Return the last job of an earlier batch that did this work on the same keyspace and database, or None.

        If the step's options come from a keyspace's results, a job with other options counts too.
        """
        work = operation.work_for(context.host)
        same = [work, *(each.work_for(context.host) for each in self.at_earlier_times.get(id(operation), ()))]
        alike = [job._replace(work=work) for job in reversed(self._earlier) if job.work in same]
        if self.uses_results and context.scope is not Scope.GROUP:
            alike += reversed(self._earlier)
        if not (alike := [job for job in alike if job.database == operation.database(context.host)]):
            return None
        identity = context.identity()
        return next((job for job in alike if identity.match(job.identity, context.keyspace)), None)
