"""Asks the selected hosts what they are, all at once, and sorts them into jobs as they answer."""

from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from remedis.core.errors import Failure, Unreachable, UsageError
from remedis.core.results import Result, Status
from remedis.framework.context import Scope
from remedis.framework.operation import Impact, Operation
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.members import Member, connect_to_sentinel, identify, mode_of, replicas_in, service_hosts
from remedis.keyspace.topology import TopologyResolver
from remedis.runner.unexpected import describe_unexpected
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.roster import neighbours_of, rosters_of

# This first look costs a server next to nothing, and a wide pool keeps dead hosts from queueing behind each other.
_PARALLEL_CONNECTIONS = 64


@dataclass(frozen=True)
class JobSpec:
    """A job to run."""

    operation: Operation[Any]
    host: Host
    members: tuple[Member, ...]
    after: tuple[str, ...] = ()  # hosts whose jobs must end first


class JobPlanner:
    """Yields a job for each server or keyspace, and a result for each host that needs none or is down."""

    def __init__(self, assigned: Mapping[Host, Operation[Any]], fleet: Fleet, network: Network) -> None:
        """Note the selected hosts, their order, and whether their jobs are endless or must overlap.

        No host is asked anything until the planner is iterated.
        """
        self._assigned = dict(assigned)
        self.endless = any(operation.behaviour.endless for operation in assigned.values())
        self.all_at_once = self.endless or any(operation.behaviour.all_at_once for operation in assigned.values())
        # Any host may turn out to be another name for a server, and its job must see what that host asks for.
        self._waits_for_all = _differ_by_inventory(assigned)
        self._fleet = fleet
        self._network = network
        self.selected = {host.name: host for host in assigned}
        # Hosts that were found through another come right after it.
        self.positions: dict[str, tuple[int, ...]] = {name: (i,) for i, name in enumerate(self.selected)}
        self._groups: dict[str, list[Member]] = {}
        self._sentinels: dict[str, list[Host]] = {}  # by the primary that they name
        self._served: dict[tuple[str, str], str] = {}
        self._absent: set[str] = set()
        self._named_by: dict[str, Member] = {}  # for each peer that the inventory lacks, the server that named it
        self._run_ids: dict[str, set[str]] = {}  # of the servers that have answered, by their keyspace
        self._misleading: list[Host] = []  # peers whose address leads to another server

    def __iter__(self) -> Iterator[JobSpec | Result]:
        """Ask the hosts who they are, group them as the task's scope requires, and yield the jobs and results."""
        is_by_roster = any(operation.behaviour.scope is Scope.ANY_GROUP for operation in self._assigned.values())
        return self._jobs_by_roster() if is_by_roster else self._jobs_by_answers()

    def _jobs_by_roster(self) -> Iterator[JobSpec | Result]:
        """Yield one job for each group in the scope ANY_GROUP, and a skipped result for its other selected hosts.

        A member that is down is work for that job, and no failure. If no server is found, the hosts are unreachable.
        """
        hosts = [*self._assigned, *neighbours_of(self._assigned.keys(), self._fleet)]
        for roster in rosters_of(hosts, self._fleet, self._network, {}):
            selected = [self.selected[name] for name in roster.names if name in self.selected]
            for host in selected:
                operation = self._assigned[host]
                first = selected[0].name
                if not roster.servers:
                    yield Result(operation.task(), host.name, "unreachable", roster.problem)
                elif host.name == first:
                    yield JobSpec(operation, host, roster.seeds)
                else:
                    yield Result(operation.task(), host.name, "skipped", f"same group as {first}", same_as=first)

    def _jobs_by_answers(self) -> Iterator[JobSpec | Result]:
        """Ask all hosts for their roles in parallel, and yield each group's jobs once its members have answered.

        Hosts that an answer names, such as a Sentinel's servers, are asked too.
        A host that gets no job, as when it is down or a Sentinel, yields a result instead.
        """
        with ThreadPoolExecutor(_PARALLEL_CONNECTIONS) as pool:
            pending = {pool.submit(self._identify, host): host for host in self._assigned}
            while pending:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    host = pending.pop(future)
                    try:
                        answer = future.result()
                        if isinstance(answer, Member) and not self._is_who_it_should_be(answer):
                            self._misleading.append(host)
                            continue
                        new_hosts = list(self._new_hosts(host, answer))
                    except Exception as error:
                        self._absent.add(host.name)
                        yield _failed(self._assigned[host], host, error)
                        continue
                    for peer in new_hosts:
                        pending[pool.submit(self._identify, peer)] = peer
                    if isinstance(answer, Member):
                        yield from self._add_to_group(answer)
                    else:
                        self._sentinels.setdefault(answer[0].name, []).append(host)
                        names = ", ".join(peer.name for peer in answer)
                        message = f"a Sentinel; {host.sentinel_service} is on {names}"
                        yield Result(self._assigned[host].task(), host.name, "skipped", message, same_as=answer[0].name)
        self._merge_unsynced_replicas()
        while self._groups:
            yield from self._jobs_of_group(next(iter(self._groups)))
        yield from map(self._not_found, self._misleading)

    def _is_who_it_should_be(self, member: Member) -> bool:
        """Return False if `member` is an unlisted peer whose address has led to the wrong server, as it can behind NAT.

        The right one is another process with the data of the server that named it, or is in its first sync.
        The run id of each member that passes is noted, for `_not_found`.
        """
        if namer := self._named_by.get(member.host.name):
            # A replica takes its primary's replication id only with its first sync.
            is_its_replica = member.replication.get("master_sync_in_progress") == "1"
            if member.run_id == namer.run_id or not (member.keyspace_id == namer.keyspace_id or is_its_replica):
                return False
        self._run_ids.setdefault((namer or member).keyspace_id, set()).add(member.run_id)
        return True

    def _not_found(self, peer: Host) -> Result:
        """Return the result of a peer whose address leads to another server.

        It is skipped if its whole group was reached by other addresses, and otherwise failed.
        """
        task = self._assigned[peer].task()
        namer = self._named_by[peer.name]
        if len(self._run_ids[namer.keyspace_id]) > len(namer.peers(self._fleet)):
            return Result(task, peer.name, "skipped", "that server was reached by another address")
        message = (
            f"{namer.host.name} names this address for a server that shares its data, but from here it leads to "
            "another one. List that server in the inventory, by an address that reaches it"
        )
        return Result(task, peer.name, "failed", message)

    def _identify(self, host: Host) -> Member | list[Host]:
        """Ask a host for its role, and return it as a Member. For a Sentinel, return the hosts of its service instead.

        That is the primary, plus its replicas for a task on each server. In the scope HOST, a Sentinel is a Member.
        """
        session = Session(self._network)
        try:
            if self._assigned[host].behaviour.scope is Scope.HOST:
                return _identify_server_or_sentinel(host, session)
            if not host.sentinel_service:
                return identify(host, session.connect(host.endpoint))
            scope = self._assigned[host].behaviour.scope
            # A group's job looks at its Sentinels itself, and its outcome is theirs too.
            found = service_hosts(host, session, self._fleet, at_work=self.selected if scope is Scope.GROUP else ())
            return found if scope.is_per_server else found[:1]
        finally:
            session.close()

    def _new_hosts(self, host: Host, answer: Member | list[Host]) -> Iterator[Host]:
        """Yield the hosts that `host`'s answer names and that are not selected yet, and add them to the selection.

        They are a Sentinel's servers or, in the scope SERVER_AND_PEERS, a server's peers that the inventory lacks.
        """
        operation = self._assigned[host]
        if isinstance(answer, Member):
            if operation.behaviour.scope is not Scope.SERVER_AND_PEERS:
                return
            peers = [peer for peer in answer.peers(self._fleet) if not peer.listed]
            self._named_by |= {peer.name: answer for peer in peers if peer.name not in self.selected}
            answer = peers
        for peer in answer:
            if peer.name not in self.selected:
                self.selected[peer.name] = peer
                self._assigned[peer] = operation
                self.positions[peer.name] = (*self.positions[host.name], len(self.positions))
                yield peer

    def _add_to_group(self, member: Member) -> Iterator[JobSpec | Result]:
        """Add a server to its group, and yield the group's jobs if all its members have now answered.

        A dead host in another group then causes no delay. If the inventory varies the work by host, all groups wait.
        So does a task that changes a whole keyspace or group, outside a cluster.
        """
        behaviour = self._assigned[member.host].behaviour
        by_server = behaviour.scope.is_per_server
        identity = member.replication_id if by_server else member.keyspace_id
        group = self._groups.setdefault(identity, [])
        group.append(member)
        size = len(member.nodes) if member.nodes and not by_server else _expected_size(group)
        # No primary counts a replica whose link is down, so any host that has not answered yet may be one.
        is_countable = by_server or member.nodes or behaviour.impact is Impact.REPORTS
        if is_countable and size and len({other.run_id for other in group}) >= size and not self._waits_for_all:
            yield from self._jobs_of_group(identity)

    def _merge_unsynced_replicas(self) -> None:
        """In the scope GROUP, move each lone replica whose link is down into the group of its primary.

        A replica takes its primary's replication id only with its first sync, and so looks like another group.
        """
        homes = {member.name: group for group in self._groups.values() for member in group if member.is_primary}
        for identity, (member, *others) in list(self._groups.items()):
            is_alone = not (others or member.nodes or member.is_primary or member.is_detached)
            is_unsynced = is_alone and member.replication.get("master_link_status") != "up"
            is_by_group = self._assigned[member.host].behaviour.scope is Scope.GROUP
            if is_unsynced and is_by_group and (home := homes.get(member.primary(self._fleet).name)):
                home += self._groups.pop(identity)

    def _jobs_of_group(self, identity: str) -> Iterator[JobSpec | Result]:
        """Yield the jobs of the group with the replication or keyspace id `identity`, and take it off the waiting list.

        There is a job for each server (replicas first), for each shard or for the keyspace, as the task's scope says.
        A member that needs no job of its own yields a result instead.
        """
        group = sorted(self._groups.pop(identity), key=lambda member: self.positions[member.host.name])
        if self._assigned[group[0].host].behaviour.scope.is_per_server:
            replicas: list[str] = []
            for member in sorted(group, key=_depth_rank):
                if skipped := self._duplicate(member.run_id, member.host, "server"):
                    yield skipped
                    continue
                has_followers = member.is_primary or bool(replicas_in(member.replication))
                yield JobSpec(
                    self._assigned[member.host], member.host, (member,), tuple(replicas) if has_followers else ()
                )
                replicas.append(member.host.name)
            return
        group = [replace(member, sentinels=self._sentinels.setdefault(member.host.name, [])) for member in group]
        earlier: tuple[str, ...] = ()
        for member in sorted(group, key=lambda member: not member.is_primary):
            operation = self._assigned[member.host]
            members = (member, *(other for other in group if other is not member))
            if operation.behaviour.scope is Scope.SHARD:
                yield from self._shards(operation, members)
                return
            if skipped := self._duplicate(identity, member.host, "keyspace"):
                yield skipped
            else:
                yield JobSpec(operation, member.host, members, earlier)
                earlier = (member.host.name,)

    def _shards(self, operation: Operation[Any], members: tuple[Member, ...]) -> Iterator[JobSpec | Result]:
        """Read the topology, and yield a job for each shard's primary, and a skipped result for each other member.

        If the topology cannot be read, yield one failed result instead.
        """
        first = members[0].host
        session = Session(self._network)
        try:
            shards = TopologyResolver(members, self._fleet, session).resolve().shards
        except Exception as error:
            yield replace(_failed(operation, first, error), status="failed")
            return
        covered: dict[str, str] = {}
        for shard in shards:
            host = shard.primary
            self.positions.setdefault(host.name, (*self.positions[first.name], len(self.positions)))
            covered |= dict.fromkeys([replica.name for replica in shard.replicas], host.name)
            if host.name not in self._absent and self._served.setdefault((host.name, ""), first.name) == first.name:
                yield JobSpec(operation, host, members)
        for name in dict.fromkeys(member.host.name for member in members):
            if all(shard.primary.name != name for shard in shards):
                other = covered.get(name, shards[0].primary.name)
                yield Result(operation.task(), name, "skipped", f"same keyspace as {other}", same_as=other)

    def _duplicate(self, identity: str, host: Host, what: str) -> Result | None:
        """Return a skipped result if another host has the same job already. Otherwise claim the job, and return None.

        `identity` is the id of a 'server' or a 'keyspace', as `what` says. Other options or databases are another job.
        The result is failed if the inventory lists one server twice, and asks for different values.
        """
        operation = self._assigned[host]
        work = repr([dict(operation), operation.database(host)])
        if (first := self._served.setdefault((identity, work), host.name)) == host.name:
            return None
        other = self.selected[first]
        if what == "server" and host.listed and other.listed and operation.work_for(host) != operation.work_for(other):
            message = f"not done: it is the same server as {first}, and the inventory asks for other values there"
            return Result(operation.task(), host.name, "failed", message)
        return Result(operation.task(), host.name, "skipped", f"same {what} as {first}", same_as=first)


def _differ_by_inventory(assigned: Mapping[Host, Operation[Any]]) -> bool:
    """Return whether the same options mean other work on one host than on another, as with `redis_retention`."""
    seen: dict[str, dict[str, Any]] = {}
    for host, operation in assigned.items():
        options = operation.options_for(host)
        if seen.setdefault(repr(dict(operation)), options) != options:
            return True
    return False


def _identify_server_or_sentinel(host: Host, session: Session) -> Member:
    """Ask a host for its role, and return it as a Member, even if it is a Sentinel.

    A Sentinel follows nobody, so it counts as a primary without replicas.
    """
    server = connect_to_sentinel(host, session) if host.sentinel_service else session.connect(host.endpoint)
    if mode_of(server) != "sentinel":
        return identify(host, server)
    return Member(host, server.about.get("run_id", host.name), {"role": "master"}, [])


def _failed(operation: Operation[Any], host: Host, error: Exception) -> Result:
    """Return the result of a host that could not be identified: unreachable, or else failed."""
    status: Status = "unreachable" if isinstance(error, Unreachable) else "failed"
    message = str(error) if isinstance(error, Failure | UsageError) else describe_unexpected(error, operation)
    return Result(operation.task(), host.name, status, message)


def _expected_size(group: list[Member]) -> int | None:
    """Return how many servers a replication group has, or None while the members so far cannot tell.

    Replicas of replicas count too, or a job's members would depend on which servers answer first.
    """
    if not any(member.is_primary for member in group):
        return None
    ports = {str(member.host.endpoint.port) for member in group}  # a replica may have replicas of its own
    if not all(member.is_primary or member.replication["master_port"] in ports for member in group):
        return None
    return 1 + sum(len(replicas_in(member.replication)) for member in group)


def _depth_rank(member: Member) -> tuple[bool, bool]:
    """Return a key that sorts the ends of a chain of replicas first, and primaries last."""
    return member.is_primary, bool(replicas_in(member.replication))
