"""A job's connections, lock and topology. The items of a loop hand them on, so that each need not start anew."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from remedis.core.results import Result
from remedis.framework.context import PlanContext, Scope
from remedis.framework.operation import Operation, Order
from remedis.inventory.host import Host
from remedis.keyspace.lock import Lock
from remedis.runner.deposed import DeposedCheck
from remedis.runner.job_planner import JobPlanner, JobSpec
from remedis.state.history import UndoBy

_FRESH_FOR = 5.0  # seconds; then the hosts are asked again what they are
_KEPT_SCOPES = (Scope.SERVER, Scope.KEYSPACE)  # the tasks of the others change the topology, or are no loop's work


@dataclass
class JobResources:
    """What a job holds."""

    lock: Lock | None
    undo_records: set[UndoBy] = field(default_factory=set)
    deposed: dict[str, DeposedCheck] = field(default_factory=dict)  # by host; finding a Sentinel can take 2 s
    is_reused: bool = False
    context: PlanContext | None = None  # of the last job that used them

    def close(self) -> None:
        """Release the job's lock, and close its connections."""
        if self.lock:
            self.lock.release()
        if self.context:
            self.context.session.close()


class KeptConnections:
    """The connections of a loop's last item, kept while the next has the same jobs and nothing has gone wrong."""

    def __init__(self) -> None:
        """Start with no jobs and no connections kept."""
        self._shape: object = None
        self._jobs: list[JobSpec | Result] = []
        self._since = 0.0
        self.planner: JobPlanner | None = None  # that made the jobs
        self.resources: dict[str, JobResources] = {}

    def jobs_for(self, assigned: Mapping[Host, Operation[Any]]) -> list[JobSpec | Result] | None:
        """Return the jobs kept from the loop's previous item, each with its host's new operation from `assigned`.

        If the jobs are too old, or were made for other hosts or work, close their connections and return None.
        """
        if self._shape is None or self._shape != _shape(assigned) or time.monotonic() - self._since > _FRESH_FOR:
            self.close()
            return None
        first = next(iter(assigned.values()))  # for a host that was found through another
        return [
            replace(job, operation=assigned.get(job.host, first)) if isinstance(job, JobSpec) else replace(job)
            for job in self._jobs
        ]

    def keep(
        self, assigned: Mapping[Host, Operation[Any]], jobs: Iterable[JobSpec | Result], planner: JobPlanner
    ) -> None:
        """Remember a loop item's jobs and their planner, so that later items can reuse them for up to five seconds."""
        self.planner = planner
        self._shape, self._since = _shape(assigned), time.monotonic()
        self._jobs = [job if isinstance(job, JobSpec) else replace(job) for job in jobs]

    def close(self) -> None:
        """Forget the kept jobs, and close their connections."""
        self._shape = None
        while self.resources:
            self.resources.popitem()[1].close()


def can_keep(assigned: Mapping[Host, Operation[Any]]) -> bool:
    """Return whether a loop's next item may reuse the jobs and connections of these hosts.

    All hosts must have the same operation, in the scope SERVER or KEYSPACE. Its jobs must be free to run in parallel,
    and must not need to overlap.
    """
    first, *others = assigned.values()
    is_plain = first.behaviour.scope in _KEPT_SCOPES and first.order is Order.TOGETHER
    must_overlap = first.behaviour.endless or first.behaviour.all_at_once
    return is_plain and not must_overlap and all(other == first for other in others)


def _shape(assigned: Mapping[Host, Operation[Any]]) -> object:
    """Return each host with its behaviour, database and lock name. Loop items share jobs only if these are equal."""
    return [(host, each.behaviour, each.database(host), each.lock_name()) for host, each in assigned.items()]
