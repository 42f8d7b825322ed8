"""What a task is given to work with. Its plan gets connections that can only read."""

import re
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar, cast

from remedis.core.errors import Failure, TransientError
from remedis.core.globs import compile_globs
from remedis.core.memo import Memo
from remedis.core.results import Finding, Table
from remedis.core.text import command_line
from remedis.framework.events import Deliver
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.keyspace.lock import Lock, LockTaken
from remedis.keyspace.members import Member, connect_to_sentinel
from remedis.keyspace.protection import Protection
from remedis.keyspace.records import Owner, ReadOnlyRecords, Records
from remedis.keyspace.routing import Router
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.endpoint import Endpoint
from remedis.server.machine import Machine, ReadOnlyMachine
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.server.shell import Shell
from remedis.state.folder import State
from remedis.state.history import RunHistory
from remedis.state.plan import JobPlan

T = TypeVar("T")
_TURN_POLL = 0.2  # seconds


class Scope(Enum):
    """What one job of a task covers."""

    SERVER = auto()  # each server, replicas before their primary
    SERVER_AND_PEERS = auto()  # the same, with the replicas and cluster nodes that the inventory lacks
    HOST = auto()  # each selected host as it is: a Sentinel itself, and not the servers that it watches
    KEYSPACE = auto()  # a primary or a whole cluster, once however many members are listed
    SHARD = auto()  # each primary of each keyspace, in parallel
    TOPOLOGY = auto()  # as KEYSPACE, for a task that moves slots itself, and may meet slots without an owner
    GROUP = auto()  # a primary with its replicas, or a cluster, whose roles the task changes as part of its work
    ANY_GROUP = auto()  # the same in any state, even with no primary or with two. So it has no keyspace
    LOCAL = auto()  # no server at all

    @property
    def is_per_server(self) -> bool:
        """Whether each server gets a job of its own."""
        return self in (Scope.SERVER, Scope.SERVER_AND_PEERS, Scope.HOST)

    @property
    def has_keyspace(self) -> bool:
        """Whether a job works on a keyspace, and so has `context.keyspace`."""
        return self in (Scope.KEYSPACE, Scope.SHARD, Scope.TOPOLOGY, Scope.GROUP)


@dataclass
class Run:
    """What the hosts of one task share."""

    state: State
    history: RunHistory
    check: bool
    deliver: Deliver
    allow_touch: bool = False
    duty: int = 100
    recover_for: float = 60.0  # seconds
    network: Network = field(default_factory=Network)
    fleet: Fleet | None = None  # once the hosts are selected
    named: Collection[str] = ()  # the hosts that the operator has selected, without those found through them
    selection: Collection[str] = ()  # the same, with those of the other batches of a play's `serial`
    bound: bool = False  # an approved plan names the keys
    is_undo: bool = False  # it takes an earlier run back, so that run says where data goes
    in_loop: bool = False  # it is one item of a playbook's loop
    has_work: bool = False  # whether a plan has found a step to take, or could not tell
    resources: ExitStack = field(default_factory=ExitStack)
    goal_records: list[int] = field(default_factory=list)  # to remove once the task has succeeded on all hosts
    primaries_used: dict[str, set[str]] = field(default_factory=dict)  # by the host that did their keyspace's work
    overlapping_jobs: set[str] = field(default_factory=set)  # the hosts still at work, if all must run at once
    shared: Memo = field(default_factory=Memo)  # by all hosts of the task
    # The same, also over the batches of a play's `serial`. None where each host has its own process, as in Ansible.
    kept_for_step: Memo | None = field(default_factory=Memo)

    def opened(self, opener: Callable[..., AbstractContextManager[T]], *arguments: object) -> T:
        """Enter the context manager `opener(*arguments)` once for all hosts, and return its value.

        It is left when the task ends.
        """
        return cast(T, self.shared(self._enter, opener, *arguments))

    def _enter(self, opener: Callable[..., AbstractContextManager[T]], *arguments: object) -> T:
        """Enter the context manager `opener(*arguments)`, and return its value. It is left when the task ends."""
        return self.resources.enter_context(opener(*arguments))


@dataclass
class JobState:
    """What the runner keeps of one job from each of its plans to the next."""

    goal: Any = None  # see `Operation.resolve_goal`
    started_at: float = field(default_factory=time.time)
    plans: int = 0  # how many have been begun
    finished: set[Hashable] = field(default_factory=set)  # the `once` of each step that is done
    over_limit: Mapping[int, int] = field(default_factory=dict)  # rules that exceed their bound, with their totals
    turns: set[tuple[str, Endpoint]] = field(default_factory=set)  # those that it holds now
    # An outage that the job has begun. Until it is over, the job neither stops nor pauses, and a failure reports it.
    outage: Finding | None = None
    left_by_stop: Callable[[], Finding | None] = lambda: None  # what to report if the run is stopped now
    # Sleeps, with the reason on the screen. It raises if the run is stopped meanwhile.
    wait: Callable[[float, str], None] = lambda seconds, _: time.sleep(seconds)
    # Raises TransientError while Sentinel is replacing the primary of a keyspace that the job has opened.
    require_primary: Callable[["PlanContext"], None] = lambda _: None
    kept: Memo = field(default_factory=Memo)  # for this job, however often it plans


@dataclass
class PlanContext:
    """What `plan` works with: its host, its keyspace and the run. Nothing in it can write, to a server or to a file."""

    run: Run
    fleet: Fleet
    session: Session
    host: Host
    members: Sequence[Member]  # the selected servers of this keyspace; for a task on each server, that one
    selected: Mapping[str, Host]  # all hosts of the run
    scope: Scope
    db: int = 0
    planned: JobPlan | None = None  # where a check lists what it would change
    approved: JobPlan | None = None  # the most that this run may change
    job: JobState = field(default_factory=JobState)
    # Takes an event where none can be yielded, as when a plan is cut short.
    report: Callable[[Finding | Table], None] = lambda _: None

    @cached_property
    def server(self) -> ReadOnlyServer:
        """A connection to the job's host. For a Sentinel in the scope HOST, it is to the Sentinel itself."""
        if self.scope is Scope.HOST and self.host.sentinel_service:
            return connect_to_sentinel(self.host, self.session)
        return self.session.connect(self.host.endpoint)

    @cached_property
    def keyspace(self) -> ReadOnlyKeyspace:
        """The job's keyspace, or its one shard in the scope SHARD."""
        only = self.host if self.scope is Scope.SHARD else None
        served_only = self.scope in (Scope.TOPOLOGY, Scope.GROUP)
        return ReadOnlyKeyspace(Router(self.members, self.fleet, self.session, self.db, only, served_only))

    @property
    def servers(self) -> Sequence[ReadOnlyServer]:
        """The servers that a lock or a plan is bound to: the keyspace's primaries, or the job's one server.

        In the scope ANY_GROUP, each use sends INFO to the members, and gives those that answer.
        """
        if self.scope is not Scope.ANY_GROUP:
            return self.keyspace.primaries if self.scope.has_keyspace else [self.server]
        answering = []
        for server in self._member_connections:
            with suppress(TransientError):
                server.info("server")
                answering.append(server)
        return answering

    @cached_property
    def _member_connections(self) -> list[ReadOnlyServer]:
        """One connection to each member that answered when the job was made."""
        distinct = {member.run_id: member for member in self.members if member.info}
        return [self.session.connect(member.host.endpoint) for member in distinct.values()]

    @property
    def goal(self) -> Any:
        """What `Operation.resolve_goal` has returned for this job."""
        return self.job.goal

    @property
    def records(self) -> ReadOnlyRecords:
        """The records in the state folder, for reading."""
        return ReadOnlyRecords(self.run.state)

    @property
    def owner(self) -> Owner:
        """What this job's records belong to: its keyspace, or its one server."""
        return self.keyspace if self.scope.has_keyspace else self.server

    def clock_ms(self) -> int:
        """Return a fixed reading of the server's clock, in milliseconds since 1970, for options such as --older-than.

        It is the time at which the plan was made, or without a plan that of the job's first call.
        """
        if plan := self.approved or self.planned:
            return plan.section.clock_ms
        return self.job.kept(_first_reading, self.keyspace)

    @contextmanager
    def turn(self, name: str, servers: Sequence[ReadOnlyServer]) -> Iterator[None]:
        """Wait until no other run holds the lock `name` on these servers, and hold it for the `with` block.

        A check takes no lock. Nor is it taken again where this job holds it already.
        If the server forbids locking, report a warning and go on without the lock.
        """
        wanted = {
            (name, server.endpoint): server for server in servers if (name, server.endpoint) not in self.job.turns
        }
        with closing(Lock(name)) as lock:
            while wanted and not self.run.check:
                try:
                    if warning := lock.acquire(list(wanted.values())):
                        self.report(warning)
                    break
                except LockTaken:
                    self.job.wait(_TURN_POLL, f"for another run that uses the {name}")
            self.job.turns |= wanted.keys()
            try:
                yield
            finally:
                self.job.turns -= wanted.keys()

    def take_over(self, earlier: "PlanContext") -> None:
        """Reuse the connections and the topology of `earlier`, a loop's previous item. Close all other connections."""
        kept: dict[str, Any] = {
            name: vars(earlier)[name]
            for name in ("server", "keyspace", "member_hosts", "protected")
            if name in vars(earlier)
        }
        vars(self).update(kept)
        servers = [self.server] if "server" in kept else []
        if "keyspace" in kept:
            if self.keyspace.db != self.db:
                self.keyspace.use(self.db)
            servers += self.keyspace.router.servers
        self.session.start_over(keep=[server.link for server in servers])

    def identity(self) -> KeyspaceIdentity:
        """Return the identity of what this job covers: the keyspace, or the one server."""
        if self.scope.has_keyspace:
            return KeyspaceIdentity.of(self.keyspace)
        if self.scope is Scope.ANY_GROUP:
            return KeyspaceIdentity.of_members(self.members)
        return KeyspaceIdentity.of_server(self.server)

    def on(self, host: Host) -> "PlanContext":
        """Return a context whose `host` and `server` are another host, with this job's session and state."""
        return PlanContext(
            self.run, self.fleet, self.session, host, self.members, self.selected, self.scope, job=self.job
        )

    @property
    def database(self) -> int:
        """The number of the database that is in use now. A task may work through several."""
        return self.keyspace.db if self.scope.has_keyspace else self.db

    @cached_property
    def member_hosts(self) -> list[Host]:
        """The known servers and Sentinels of the keyspace, selected or not."""
        selected = [host for member in self.members for host in (member.host, *member.sentinels)]
        found = [host for shard in self.keyspace.topology.shards for host in (shard.primary, *shard.replicas)]
        return list({host.name: host for host in found + selected}.values())

    @cached_property
    def protected(self) -> re.Pattern[bytes] | None:
        """A regular expression for the keys that redis_protect covers, or None if it has no patterns.

        What is set for one member holds for the whole keyspace.
        The first use reports a note for each host that is down or unlinked, and whose patterns are applied to be safe.
        """
        protection = self.run.shared(Protection, self.fleet, self.session.network)
        patterns, silent = protection.patterns_for(self.member_hosts, self.members)
        for name in silent:
            message = "is down or has no link, and may be of this keyspace, so its redis_protect holds here too"
            self.report(Finding("protected", "info", name, message))
        return compile_globs(patterns) if patterns else None

    def protects(self, key: bytes) -> bool:
        """Return whether redis_protect covers this key."""
        return bool(self.protected and self.protected.fullmatch(key))

    @property
    def machine(self) -> ReadOnlyMachine:
        """The machine of the job's host, for reading its files."""
        return self.machine_of(self.host)

    def machine_of(self, host: Host) -> ReadOnlyMachine:
        """Return a host's machine, for reading its files. Raise Failure if the inventory gives no way to it."""
        return ReadOnlyMachine(self._shell(host))

    @property
    def may_read_keys(self) -> bool:
        """Whether the plan may read inside keys.

        It is False only in a check without --allow-touch, on servers where a read resets a key's idle time.
        """
        if not self.run.check or self.run.allow_touch:
            return True
        return all(primary.keeps_idle_times for primary in self.keyspace.primaries)

    def keys_not_read(self) -> Finding:
        """Return a finding that says the plan has not read inside keys, and suggests --allow-touch.

        Such a plan cannot rule out work, so also mark the run as having work, and the saved plan's section as unread.
        """
        self.run.has_work = True
        if self.planned:
            self.planned.section.unread = True
        message = (
            "this plan goes by types and sizes alone: without CLIENT NO-TOUCH (Redis 7.2), reading a key resets "
            "its idle time. Add --allow-touch for an exact plan"
        )
        return Finding("keys-not-read", "info", self.host.name, message)

    def command(self, task: str, **flags: object) -> str:
        """Return the remedis command line that runs `task` with these flags on this host, for a finding's remedy."""
        return command_line(task, **flags, **self.host.selector)

    def _shell(self, host: Host) -> Shell:
        """Return a shell on the host's machine, or raise Failure if the inventory gives no way to reach it."""
        if not host.file_access:
            raise Failure(f"{host.name} needs ansible_connection (local or ssh), so that remedis can reach its machine")
        return host.file_access.shell(self.session.network)


def _first_reading(keyspace: ReadOnlyKeyspace) -> int:
    """Return the first primary's clock, in milliseconds since 1970."""
    return keyspace.primaries[0].now_ms()


class ApplyContext(PlanContext):
    """What `apply` works with: the plan's host and connections, which can now write."""

    def __init__(self, plan: PlanContext) -> None:
        """Share all fields of the plan's context, and keep that context to reuse its connections."""
        super().__init__(*(getattr(plan, each.name) for each in fields(plan)))
        self._plan = plan

    @cached_property
    def server(self) -> Server:
        """The plan's connection to the job's host, which can now write."""
        return self.writable(self._plan.server)

    @cached_property
    def keyspace(self) -> Keyspace:
        """The plan's keyspace, which can now write."""
        return Keyspace(self._plan.keyspace.router)

    @property
    def records(self) -> Records:
        """The records in the state folder, for reading and writing."""
        return Records(self.run.state)

    @property
    def machine(self) -> Machine:
        """The machine of the job's host, for changing its files."""
        return self.machine_of(self.host)

    def machine_of(self, host: Host) -> Machine:
        """Return a host's machine, for changing its files. Raise Failure if the inventory gives no way to it."""
        return Machine(self._shell(host))

    def writable(self, server: ReadOnlyServer) -> Server:
        """Return a writable connection on the link of `server`, a read-only connection that the plan has opened."""
        return Server(server.link)
