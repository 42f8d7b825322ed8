"""The operation model: options, a plan that only reads, and steps that apply it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast

from remedis.fleet.fleet import Fleet
from remedis.fleet.host import Host
from remedis.fleet.keyspace import Keyspace
from remedis.fleet.members import Member
from remedis.operations.events import Deliver, Delivery, Event, Step, Work
from remedis.options import Options
from remedis.results import Finding, Result, Table
from remedis.server.connection import Server, Session
from remedis.state import State
from remedis.text import command_line

T = TypeVar("T")


class Scope(Enum):
    SERVER = auto()  # each server, replicas before their primary
    KEYSPACE = auto()  # a primary or a whole cluster, once however many members are listed
    SHARD = auto()  # each primary of each keyspace, in parallel
    LOCAL = auto()  # no server at all


@dataclass
class Run:
    """What the hosts of one task share."""

    state: State
    check: bool
    deliver: Deliver
    allow_touch: bool = False
    resources: ExitStack = field(default_factory=ExitStack)
    _shared: dict[object, Any] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def shared(self, opener: Callable[..., AbstractContextManager[T]], *arguments: object) -> T:
        """`opener(*arguments)`, entered once for all hosts and left when the task ends."""
        with self._lock:
            if (opener, arguments) not in self._shared:
                self._shared[opener, arguments] = self.resources.enter_context(opener(*arguments))
            return cast(T, self._shared[opener, arguments])

    def first_time(self, what: object) -> bool:
        """True for one caller only, so that hosts do not repeat each other."""
        token = object()
        return self._shared.setdefault(what, token) is token


@dataclass
class Target:
    """What an operation works on. Its connections refuse to write unless `apply` is running."""

    run: Run
    fleet: Fleet
    session: Session
    host: Host
    members: Sequence[Member]  # the selected servers of this keyspace; in SERVER scope, the one server
    selected: Mapping[str, Host]  # all hosts of the run
    db: int = 0
    one_shard: bool = False
    served_only: bool = False  # whether the keyspace may be a cluster with slots that no node serves
    done_writing: bool = False  # an operation sets this after its last write, so that replicas no longer hold it up

    @cached_property
    def server(self) -> Server:
        return self.session.connect(self.host.endpoint)

    @cached_property
    def keyspace(self) -> Keyspace:
        return Keyspace(
            self.members, self.fleet, self.session, self.db, self.host if self.one_shard else None, self.served_only
        )

    @property
    def may_read_keys(self) -> bool:
        """False for a plan on a server where a look inside a key, even for its length, resets its idle time."""
        if not self.run.check or self.run.allow_touch:
            return True
        return all(primary.keeps_idle_times for primary in self.keyspace.primaries)

    def keys_not_read(self) -> Finding:
        """What to tell the operator where `may_read_keys` is false."""
        message = (
            "this plan goes by types and sizes alone: without CLIENT NO-TOUCH (Redis 7.2), reading a key resets "
            "its idle time. Add --allow-touch for an exact plan"
        )
        return Finding("keys-not-read", "info", self.host.name, message)

    def command(self, task: str, **flags: object) -> str:
        """A command that runs `task` on this target, for a finding's remedy."""
        return command_line(task, **flags, **self.host.selector)


class Operation(Options, Generic[Work]):
    """A task. Its fields are its flags, and its docstring is its help."""

    scope: ClassVar[Scope]
    example: ClassVar[str]
    keeps_state: ClassVar[bool] = True  # whether it needs the state folder
    # Whether to plan again if the keyspace turns out to have moved during the run.
    rechecks: ClassVar[bool] = True
    repairs_cluster: ClassVar[bool] = False  # whether it works on a cluster with slots that no node serves

    @classmethod
    def task(cls) -> str:
        return cls.__name__.lower()

    @property
    def reach(self) -> Scope:
        """The scope, for an operation whose options can change it."""
        return self.scope

    @property
    def needs_confirmation(self) -> bool:
        return False

    @property
    def plan_shows_all(self) -> bool:
        """Whether a plan without changes proves that there is nothing to do."""
        return True

    @property
    def reports(self) -> bool:
        """Whether a critical finding is news (exit 3), and not a sign that the task failed (exit 1)."""
        return False

    @property
    def discovers(self) -> bool:
        """Whether to include the replicas and cluster peers that the inventory lacks."""
        return False

    @property
    def endless(self) -> bool:
        """Whether it runs until it is stopped."""
        return False

    @property
    def lock_name(self) -> str | None:
        """Runs that share this name take turns on a keyspace."""
        return self.task() if self.needs_confirmation else None

    @property
    def spans_hosts(self) -> bool:
        """Whether it ends with one report on all its hosts."""
        return type(self).conclude is not Operation.conclude

    def database(self, host: Host) -> int:
        return 0

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Check inputs before any server is touched, raising UsageError."""

    def plan(self, target: Target) -> Iterator[Step[Work] | Event]:
        """Look, and yield what there is to do. After a failover it starts again."""
        raise NotImplementedError

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        """Do one step, yielding after each batch. After a lost reply it gets the same work again."""
        raise NotImplementedError

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        return ""

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Delivery]:
        """What spans the hosts, once all are done."""
        return iter(())
