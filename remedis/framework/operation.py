"""A task: its options, a plan that only reads, and steps that apply it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Generic, NamedTuple

from remedis.core.options import Options
from remedis.core.results import Result, Table
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Delivery, Event, Step, Work
from remedis.framework.views import Layout, View
from remedis.inventory.host import Host


class Impact(Enum):
    """What a task does to the servers."""

    REPORTS = auto()  # nothing; a critical finding is news (exit 3), and no failure of the task (exit 1)
    CHANGES = auto()  # it adds data or changes settings, without asking
    REMOVES = auto()  # it removes or moves data, or interrupts clients, and so needs confirming


class Order(Enum):
    """How the jobs of one task share the time."""

    TOGETHER = auto()
    ONE_AT_A_TIME = auto()
    UNTIL_A_FAILURE = auto()  # one at a time, and none is started after one has failed


class Bound(NamedTuple):
    """The most items that one rule may change. The jobs of all hosts that give the same name count together."""

    name: str
    most: int


@dataclass(frozen=True)
class Behaviour:
    """All that the runner needs to know about how to run a task."""

    scope: Scope
    impact: Impact
    endless: bool = False  # it runs until it is stopped
    all_at_once: bool = False  # its jobs must overlap, as endless ones do, so --forks does not bound them
    names_its_keys: bool = False  # it never scans, so a slot that moves hides no key from it


class PlanAgain(Exception):
    """Raised by `plan` or `apply` when the servers have changed since they were read. The runner plans again."""


class Operation(Options, Generic[Work]):
    """A task. Its fields are its flags, and its docstring is its help."""

    scope: ClassVar[Scope]
    impact: ClassVar[Impact]  # the most that any options can make it do
    example: ClassVar[str] = ""
    positional: ClassVar[str | None] = None  # the field that is given without a flag
    forks: ClassVar[int | None] = None  # in place of the default of --forks, for a task that mostly waits
    order: ClassVar[Order] = Order.TOGETHER
    # Under an approved plan it looks only at the keys that are listed, so the runner adds what the plan said of others.
    takes_keys_from_plan: ClassVar[bool] = False
    # Under `serial`, a keyspace gets this report from its first member alone, as it gets any change.
    once_per_keyspace: ClassVar[bool] = False
    keeps_its_goal: ClassVar[bool] = False  # whether an unfinished goal outlasts other tasks that share its lock
    recorded: ClassVar[bool] = True  # whether its runs go into the history
    no_undo: ClassVar[str] = "it keeps no record to undo it by"  # what `undo` says of a step without `undo_by`

    @classmethod
    def task(cls) -> str:
        """Return the task's name on the command line: add-node for the class AddNode."""
        return re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()

    @classmethod
    def check_definition(cls) -> None:
        """Raise TypeError if the class declares no scope or impact, or has no `plan`. A bad field raises too."""
        if missing := [name for name in ("scope", "impact") if not hasattr(cls, name)]:
            raise TypeError(f"it declares no {' and no '.join(missing)}")
        if cls.plan is Operation.plan:
            raise TypeError("it has no plan method")
        cls.model_json_schema()  # which also builds the model, and so finds a field of an unknown type

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. Override this where options change the scope, or lessen the impact."""
        return Behaviour(self.scope, self.impact)

    @property
    def needs_confirmation(self) -> bool:
        """Whether the task removes something, and so needs --yes or an answer at the prompt."""
        return self.behaviour.impact is Impact.REMOVES

    @property
    def depends_on_selection(self) -> bool:
        """Whether its work on one keyspace depends on which other hosts are selected. By default it does not.

        If it does, the Ansible module, which runs each host on its own, works out the other hosts and passes them on.
        """
        return False

    def output_layout(self, check: bool) -> Layout:
        """Return how the screen arranges the hosts' results: by default, each as it comes. `check` is --check."""
        return Layout.EACH_HOST

    def lock_name(self) -> str | None:
        """Return the name of the task's lock, or None. By default, only a task that writes to a keyspace has one.

        A run is refused while another has that lock on its server or keyspace.
        """
        writes = self.behaviour.impact is not Impact.REPORTS
        return self.task() if writes and self.behaviour.scope.has_keyspace else None

    def options_for(self, host: Host) -> dict[str, Any]:
        """Return all options that decide what the task does on this host.

        A saved plan or a stored cursor is valid only while they stay the same.
        """
        return self.as_given()

    def work_for(self, host: Host) -> dict[str, Any]:
        """Return the options that decide what happens to the data on this host.

        Under a play's `serial`, a keyspace is skipped if an earlier batch of hosts ran on it with the same ones.
        """
        return dict(self)

    def released_options_for(self, host: Host) -> dict[str, Any] | None:
        """Return what `options_for` gave in an earlier release, so that plans saved by that release still apply.

        The default is None, which means that the options have not changed.
        """
        return None

    def turn_name(self, host: Host) -> str | None:
        """Return the name of a lock that the job waits for before it plans, or None for no such lock.

        Tasks that cannot safely overlap on a server give the same name.
        """
        return None

    def rank(self, host: Host) -> int:
        """Return a host's sort key among jobs that run one at a time: lowest first, then in the inventory's order."""
        return 0

    def bounds(self, host: Host) -> Mapping[int, Bound]:
        """Return the most items that each rule may change, by the rule's number. By default there is no bound.

        If there is one, the runner plans all hosts before the first change.
        """
        return {}

    def database(self, host: Host) -> int:
        """Return the number of the database in which the task starts on this host: 0 by default."""
        return 0

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Check the task's inputs for these hosts before any server is touched, and raise UsageError for a mistake.

        By default it does nothing.
        """

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return the job's goal as JSON data where the options leave it open, such as which replica to promote.

        The runner asks once for a job, and every plan finds the answer in `context.goal`. A saved plan holds it.
        `earlier` is None, or the goal of the same step in an earlier batch of hosts, or that of the same command
        in a run that did not succeed. Keep it, unless the servers contradict it.
        """
        return None

    def plan(self, context: PlanContext) -> Iterator[Step[Work] | Event]:
        """Yield the steps that bring the servers to the goal, and write nothing. It is called again after a fault."""
        raise NotImplementedError

    def apply(self, work: Work, context: ApplyContext) -> Iterator[Event]:
        """Do the `work` of one step that `plan` has yielded. Yield what has changed, and a Progress after each batch.

        After a lost reply it is called again with the same work, if the step is idempotent.
        """
        raise NotImplementedError

    def verify(self, context: PlanContext) -> Iterator[Event]:
        """Check the outcome after the last step: yield any findings, and raise Failure if the goal does not hold.

        By default it yields nothing. A run with --check skips it.
        """
        return iter(())

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the result's message: what the counts say was done or, with `check`, would be. The default is ''.

        A missing count reads as 0.
        """
        return ""

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Delivery | View]:
        """Yield the tables, files and views that span the hosts, once all are done."""
        return iter(())


def spans_hosts(operation: Operation[Any]) -> bool:
    """Return whether the task overrides `conclude`, and so can end with one report on all its hosts."""
    return type(operation).conclude is not Operation.conclude
