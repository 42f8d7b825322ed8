"""A task that stands for other tasks, as `undo` stands for a restore."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from remedis.core.results import Result
from remedis.framework.context import Run, Scope
from remedis.framework.operation import Impact, Operation
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.state.plan import Plan


class Origin(NamedTuple):
    """A server or keyspace that an earlier run changed."""

    host: str
    selected: Sequence[str]  # the inventory's hosts that led to it
    identity: KeyspaceIdentity


@dataclass(frozen=True)
class Subtask:
    """One of the tasks of a Composite, and what limits it."""

    operation: Operation[Any]
    title: str
    plan: Plan | None = None  # it does no more than this
    origins: Sequence[Origin] | None = None  # it works on these alone, and must find them all
    once: str | None = None  # a name under which its success is recorded, so that a later run does not repeat it


class Composite(Operation[None]):
    """A task that is made of other tasks. They run in order, on the hosts of the run that it is about."""

    scope: ClassVar[Scope] = Scope.KEYSPACE
    impact: ClassVar[Impact] = Impact.REMOVES

    def fleet(self, run: Run) -> Mapping[str, Any]:
        """Return the flags that select the earlier run's hosts, such as `inventory`. The operator's own flags win."""
        raise NotImplementedError

    def subtasks(self, run: Run) -> Iterator[Subtask | Result]:
        """Yield the tasks to run, in order. Yield a result instead for a part that no task can do."""
        raise NotImplementedError
