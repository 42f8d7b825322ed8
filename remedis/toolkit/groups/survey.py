"""Takes pictures of a group, and waits until one shows what a step needs."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from remedis.core.errors import Failure, Loading, TransientError, TurnedAway, Unreachable
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext, Scope
from remedis.framework.events import Pause
from remedis.inventory.host import Host, is_port
from remedis.keyspace.cluster import read_nodes
from remedis.keyspace.members import (
    Address,
    Member,
    address_in,
    connect_to_sentinel,
    mode_of,
    node_host,
    ports_of,
    replica_addresses,
    require_no_sentinel,
    watched_host,
)
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import parse_info
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import Entry, Sentinel, greeting_sentinel, is_watched

T = TypeVar("T")
_LONGEST_POLL = 0.5  # seconds
# Figures of INFO that grow while a server loads or saves, or takes or gives a full sync.
_PROGRESS = ("loading_loaded_bytes", "master_sync_read_bytes", "current_save_keys_processed")

# Says what stands in the way, or returns None.
Obstacle = Callable[[Group], str | None]


class Survey:
    """One job's looks at its group. It remembers the members while they are away, and keeps the connections.

    A server is a member by what it reports: a node id, a run id or a replication id. An address only says where to ask.
    """

    def __init__(self, context: PlanContext, seeds: Sequence[Member]) -> None:
        """Start from `seeds`, the members that are known so far. Nothing is asked until the first look."""
        self._own_name = context.host.name
        self._fleet = context.fleet
        self._session = context.session
        self._is_cluster = bool(seeds[0].nodes)
        # The seeds of such a job are the whole group. A replica that names another server may be mistaken.
        self._has_roster = context.scope is Scope.ANY_GROUP
        self._node_ids = {node.id for seed in seeds for node in seed.nodes}
        self._known = {seed.name: seed.host for seed in seeds}
        self._candidates: dict[str, Host] = {}
        self._selected_sentinels = [sentinel for seed in seeds for sentinel in seed.sentinels]
        self._sentinels: list[Host] | None = [] if self._is_cluster else None
        self._connections: dict[str, ReadOnlyServer] = {}
        self._ports: dict[str, frozenset[int]] = {}  # by run id
        self._names: dict[Address, str] = {}  # as Sentinels have shown them by a run id

    @classmethod
    def of(cls, context: PlanContext, seed: Member | None = None) -> "Survey":
        """Return the job's survey, which the first call creates: from `seed`, or else from the job's own servers."""
        started: list[Survey] = context.job.kept(_no_survey)
        if not started:
            started.append(cls(context, [seed] if seed else context.members))
        return started[0]

    @staticmethod
    def is_begun(context: PlanContext) -> bool:
        """Return whether the job has a survey already."""
        return bool(context.job.kept(_no_survey))

    def consider(self, host: Host) -> None:
        """Have each later look ask this host too. It is a member only if its answers show that it is of this group."""
        self._candidates[host.name] = host

    def include(self, host: Host) -> None:
        """Count this host as a member from now on."""
        self._known[host.name] = host

    def look(self) -> Group:
        """Ask the group's servers and Sentinels now, and return what they say as a new Group.

        The members that answer are remembered, so that later looks ask them too. Raise TransientError if no server
        answers, unless the job's scope is ANY_GROUP.
        """
        clones: list[Member] = []
        if self._is_cluster:
            members, clones = self._read_cluster()
            sentinels = []
        else:
            members = self._read_replication([*self._known.values(), *self._candidates.values()], {})
            sentinels = self._read_sentinels(members)
            members = self._read_replication(list(self._only_known_to(sentinels, members)), members)
        if not (self._has_roster or any(member.connection or member.is_loading for member in members.values())):
            # A cluster's nodes are known only by what one of them says, so there may be no member at all.
            problem = next((member.problem for member in members.values()), "all its nodes are down or loading")
            raise TransientError(f"none of its servers answers: {problem}")
        self._known |= {name: member.host for name, member in members.items() if member.connection}
        names = {} if self._is_cluster else self._resolve_addresses(members, sentinels)
        return Group(dict(sorted(members.items())), self._is_cluster, sentinels, names, clones)

    def _read_cluster(self) -> tuple[dict[str, Member], list[Member]]:
        """Ask the known nodes and all that they list, and return the cluster's members by name, and their clones.

        A clone is a further server with the node id of a member. Members that do not answer are as the other nodes
        describe them. A server that knows none of this cluster's node ids is left out.
        """
        by_id: dict[str, Member] = {}
        clones: list[Member] = []
        hearsay: dict[str, Member] = {}
        answers: dict[str, Member] = {}
        for host in (waiting := [*self._known.values(), *self._candidates.values()]):
            if host.name in answers:
                continue
            member = answers[host.name] = self._read(host)
            if not {node.id for node in member.nodes} & self._node_ids:  # it is down, or has been reset
                continue
            if by_id.setdefault(member.id, member).info.get("run_id") != member.info.get("run_id"):
                clones.append(member)
            for node in (node for node in member.nodes if node.id not in hearsay):
                if node.has_address:
                    waiting.append(found := node_host(node, host, self._fleet))
                else:
                    found = host.peer(f"{node.id}.invalid", host.endpoint.port, node.id)
                hearsay[node.id] = Member(found, hearsay=replace(node, flags=node.flags - {"myself"}))
        members = {member.name: member for member in by_id.values()}
        for heard_of in (each for node_id, each in hearsay.items() if node_id not in by_id):
            answer = answers.get(heard_of.name, heard_of)
            if heard_of.name in members or answer.connection:
                absent = replace(heard_of, host=replace(heard_of.host, name=heard_of.id))
                members[absent.name] = replace(absent, problem="another server answers at its address")
            else:
                members[heard_of.name] = replace(answer, hearsay=heard_of.hearsay)
        return members, clones

    def _read_replication(self, hosts: list[Host], found: dict[str, Member]) -> dict[str, Member]:
        """Ask `hosts` and their primaries and replicas in turn, and return the group's members by name.

        `found` has the members that are read already, which are returned too. Servers of other groups are left out.
        The peers that are found are appended to `hosts`. A server with two names is kept once, by its inventory name.
        """
        members, asked = dict(found), set(found)
        for host in hosts:
            if host.name in asked:
                continue
            asked.add(host.name)
            member = self._read(host)
            if not member.connection:
                if host.name in self._known or host.name not in self._candidates:
                    members[host.name] = member
            elif twin := next((other for other in members.values() if other.run_id == member.run_id), None):
                if host.listed and not twin.host.listed:
                    self._known.pop(members.pop(twin.name).name, None)
                    members[host.name] = member
            elif host.name in self._known or self._belongs(member, members):
                members[host.name] = member
                hosts += member.peers(self._fleet)
        return members

    def _belongs(self, member: Member, members: dict[str, Member]) -> bool:
        """Return whether a server has a live member's replication id, or replicates with one and has not yet synced.

        If the job has a roster of the whole group, only the replication id of a primary counts.
        """
        live = [other for other in members.values() if other.connection]
        if self._has_roster:
            return any(other.is_primary and other.replication_id == member.replication_id for other in live)
        if any(other.replication_id == member.replication_id for other in live):
            return True
        unsynced = [each for each in (member, *live) if not (each.is_primary or each.is_healthy or each.is_detached)]
        followed = {each.name: each.primary(self._fleet).name for each in unsynced}
        return followed.get(member.name) in members or member.name in followed.values()

    def _read(self, host: Host) -> Member:
        """Ask a host for its state, and return it as a Member. One that is down or loading has no connection.

        A failure that is not transient, such as a refused login, is raised only if the host is a known member.
        """
        try:
            return self._ask(host, lambda: self._session.connect(host.endpoint), self._as_member)
        except Loading:
            return Member(host, info={"loading": "1"}, problem="it is loading its data")
        except Failure as failure:
            if host.name in self._known and not isinstance(failure, TransientError):
                if host.name != self._own_name:  # the result has the name of the job's host
                    failure.args = (f"{host.name}: {failure}",)
                raise
            has_spoken = isinstance(failure, TurnedAway) or not isinstance(failure, TransientError)
            return Member(host, problem=str(failure), refuses_us=has_spoken)

    def _as_member(self, host: Host, server: ReadOnlyServer) -> Member:
        """Read a server's INFO, and its CLUSTER NODES or else its ports, and return it as a Member with a connection.

        The ports are cached by run id. Raise Failure if the server is a Sentinel.
        """
        info, run_id = parse_info(server.call("INFO")), server.about.get("run_id", host.name)
        require_no_sentinel(server)
        if mode_of(server) == "cluster":
            return Member(host, run_id, info, read_nodes(server), connection=server)
        if run_id not in self._ports:
            self._ports[run_id] = ports_of(server)
        return Member(host, run_id, info, connection=server, ports=self._ports[run_id])

    def _ask(self, host: Host, connect: Callable[[], ReadOnlyServer], read: Callable[[Host, ReadOnlyServer], T]) -> T:
        """Return `read(host, server)` on the connection kept for this host, or else on a new one from `connect`.

        A kept connection that fails, as after a restart, is replaced. It is kept because it can make sure that a
        request which it has lost does not arrive later.
        """
        if server := self._connections.get(host.name):
            try:
                with answering_within(server, self._session.network.timeout):
                    return read(host, server)
            except (Loading, Unreachable):
                raise
            except TransientError:
                self._connections.pop(host.name).close()
        server = connect()
        server.connect()
        self._connections[host.name] = server
        return read(host, server)

    def _read_sentinels(self, members: dict[str, Member]) -> list[Sentinel]:
        """Ask the group's Sentinels, and the others that they know of, and return the state of each, sorted by name.

        The first call finds the Sentinels that watch `members`. Those found are remembered for later calls.
        """
        if self._sentinels is None:
            self._sentinels = self._find_sentinels(members)
        found: dict[str, Sentinel] = {}  # by run id, or by name if it does not answer
        for host in self._sentinels:
            self._add_sentinel(host, found)
        for sentinel in (waiting := [each for each in found.values() if each.connection]):
            for entry in (each for each in sentinel.others if is_port(int(each["port"]))):  # else its address was taken
                host = self._fleet.locate_sentinel(sentinel.host, *address_in(entry))
                is_new = entry["runid"].decode() not in found and all(each.name != host.name for each in found.values())
                # One that is down says no run id, so count it as one of those that the others know.
                if is_new and (len(found) <= len(sentinel.others)) and (added := self._add_sentinel(host, found)):
                    waiting.append(added)
        # One that is down and not listed counts only while another knows it.
        kept = [
            each for each in found.values() if each.connection or each.host.listed or not (waiting and self._has_roster)
        ]
        self._sentinels = [sentinel.host for sentinel in kept]
        return sorted(found.values(), key=lambda sentinel: sentinel.name)

    def _add_sentinel(self, host: Host, found: dict[str, Sentinel]) -> Sentinel | None:
        """Read a Sentinel and add it to `found`, by run id or else name. Return it, or None if it was there already."""
        sentinel = self._read_sentinel(host)
        key = sentinel.server.about.get("run_id", host.name) if sentinel.connection else host.name
        if key in found and found[key].service != sentinel.service:
            key += sentinel.service
        return sentinel if found.setdefault(key, sentinel) is sentinel else None

    def _read_sentinel(self, host: Host) -> Sentinel:
        """Ask a Sentinel for its state, and return it. One that is down is returned without a connection.

        If it refuses, as for a wrong login, raise that Failure. In scope ANY_GROUP, return it with `refusal` set.
        """
        try:
            return self._ask(host, lambda: connect_to_sentinel(host, self._session), Sentinel.read)
        except TransientError:
            return Sentinel(host)
        except Failure as refusal:
            if not self._has_roster:
                raise
            return Sentinel(host, refusal=str(refusal))

    def _find_sentinels(self, members: dict[str, Member]) -> list[Host]:
        """Return the group's Sentinels: the selected ones, and the listed ones whose primary is one of `members`.

        Listed ones of the same service that do not answer are added if the others count enough Sentinels.
        If none is found, return the first that is heard on a member's hello channel, if any.
        """
        live = [member for member in members.values() if member.connection]
        watched = next((member for member in live if is_watched(member.server)), None)
        found = {host.name: host for host in self._selected_sentinels}
        if not (watched or found or any(_hides_subscribers(member) for member in live[:1])):
            return []
        silent = []
        for host in self._fleet.sentinels:
            with suppress(Failure):
                sentinel = self._read_sentinel(host)
                if sentinel.refusal:
                    continue
                if not sentinel.connection:
                    silent.append(host)
                elif self._name_in(sentinel, sentinel.primary, members):
                    found[host.name] = host
        if not found and watched and (greeting := greeting_sentinel(watched.host, watched.server, self._fleet)):
            return [greeting]
        services = {(host.sentinel_service, *host.groups) for host in found.values()}
        alike = [
            host for host in silent if (host.sentinel_service, *host.groups) in services and host.name not in found
        ]
        return [*found.values(), *self._unaccounted(alike, list(found.values()))]

    def _unaccounted(self, silent: list[Host], found: list[Host]) -> list[Host]:
        """Return `silent`, the listed Sentinels that do not answer, if they may be of this group. Else return [].

        They may if a Sentinel in `found` counts at least as many Sentinels as both lists have together.
        """
        known = max((len(self._read_sentinel(host).others) + 1 for host in found), default=0)
        return silent if len(found) + len(silent) <= known else []

    def _only_known_to(self, sentinels: Sequence[Sentinel], members: dict[str, Member]) -> Iterator[Host]:
        """Yield the hosts that a Sentinel sees as up, and that are not among `members`.

        One that answers with the run id that the Sentinel has for it is counted as a member from now on.
        """
        for sentinel in (each for each in sentinels if each.connection):
            for entry in (sentinel.primary, *sentinel.replicas):
                is_up = is_port(int(entry["port"])) and not {b"s_down", b"disconnected"} & {*entry["flags"].split(b",")}
                if is_up and not self._name_in(sentinel, entry, members):
                    host = watched_host(entry, sentinel.host, self._fleet)
                    if self._read(host).run_id == entry["runid"].decode() != "":
                        self._known[host.name] = host
                    yield host

    def _name_in(self, sentinel: Sentinel, entry: Entry, members: dict[str, Member]) -> str | None:
        """Return the name of the member that a Sentinel's entry is about, or None.

        It goes by run id, and else by address: the run id is empty after a failover, and old after a restart.
        A match by run id is remembered for that address.
        """
        address, run_id = address_in(entry), entry["runid"].decode()
        if name := next((member.name for member in members.values() if run_id and member.run_id == run_id), None):
            self._names[address] = name
            return name
        name = self._names.get(address) or self._fleet.locate(sentinel.host, *address).name
        return name if name in members else None

    def _resolve_addresses(
        self, members: dict[str, Member], sentinels: Sequence[Sentinel]
    ) -> dict[tuple[str, Address], str]:
        """Return which member each server and Sentinel means by each address that it reports.

        The key is the reporter's name and the address, and the value is the member's name. Unclear ones are left out.
        """
        names: dict[tuple[str, Address], str | None] = {}
        for sentinel in (each for each in sentinels if each.connection):
            for entry in (sentinel.primary, *sentinel.replicas):
                if is_port(int(entry["port"])):
                    names[sentinel.name, address_in(entry)] = self._name_in(sentinel, entry, members)
        live = [member for member in members.values() if member.connection]
        followers = [member for member in live if not member.is_primary]
        for member in followers:
            # A replica with a link follows a server that has its data, and that counts a replica.
            sources = [each for each in live if each.replication_id == member.replication_id and each.has_replicas]
            likely = sources if member.is_healthy and {*sources} - {member} else list(members.values())
            if self._has_roster and member.is_healthy and not {*sources} - {member}:  # it may follow another group
                likely = [each for each in likely if not each.connection or {*each.histories} & {*member.histories}]
            names[member.name, member.followed_address] = self._name_at(member, member.followed_address, likely)
        for member in live:
            own = [each for each in followers if names[each.name, each.followed_address] == member.name]
            absent = [each for each in members.values() if not each.connection]
            for address in replica_addresses(member.info):
                names[member.name, address] = self._name_at(member, address, own + absent)
        return {key: name for key, name in names.items() if name}

    def _name_at(self, namer: Member, address: Address, likely: Sequence[Member]) -> str | None:
        """Return the name of the member that the server `namer` means by this address, or None if that is unclear.

        `likely` are the members to choose from. The first test that fits exactly one decides: what a Sentinel has
        shown, the inventory, the port, being healthy, and the member's own IP addresses.
        """
        others = [member for member in likely if member is not namer]
        if not is_port(address[1]):
            return None
        located = self._fleet.locate(namer.host, *address).name
        tests: list[Callable[[Member], bool]] = [
            lambda member: member.name == self._names.get(address),
            lambda member: member.name == located,
            lambda member: address[1] in member.ports,
            lambda member: member.is_healthy and namer.is_healthy,
            lambda member: address[0] in _own_addresses(member),
        ]
        return next((fit[0].name for test in tests if len(fit := list(filter(test, others))) == 1), None)


def look(context: PlanContext) -> Group:
    """Ask the servers and Sentinels of the job's group now, and return what they say as a new Group."""
    return Survey.of(context).look()


def wait_for(context: PlanContext, obstacle: Obstacle, patience: float | None = None) -> Generator[Pause, None, Group]:
    """Survey the group until `obstacle(group)` returns no reason to wait, and return that Group. Yield Pauses between.

    Raise GaveUp after `patience` seconds, by default --recover-for, in which no load or sync has got further.
    A TransientError, from the survey or from `obstacle`, counts as a reason to wait.
    """
    patience = context.run.recover_for if patience is None else patience
    started = progressed_at = time.monotonic()
    progress = _Progress()
    while True:
        try:
            group = look(context)
            if progress.is_made_in(group):
                progressed_at = time.monotonic()
            if not (reason := obstacle(group)):
                return group
        except TransientError as fault:
            reason = str(fault)
        if time.monotonic() - progressed_at > patience:
            raise GaveUp(f"gave up after {format_duration(patience)}: {reason}")
        yield Pause(min(_LONGEST_POLL, 0.025 + (time.monotonic() - started) / 10), reason)


class GaveUp(Failure):
    """A wait has run out."""


@contextmanager
def answering_within(server: ReadOnlyServer, seconds: float) -> Iterator[None]:
    """Set the connection's read timeout to `seconds`, plus four round trips, for the block.

    A reply that takes longer counts as a lost connection.
    """
    link = server.link.wire().socket
    usual = link.gettimeout()
    link.settimeout(seconds + 4 * server.link.round_trip)
    try:
        yield
    finally:
        with suppress(OSError):
            link.settimeout(usual)


class _Progress:
    """Tells a load or a sync that gets on from one that fails and starts again."""

    def __init__(self) -> None:
        self._furthest: dict[tuple[str, str], int] = {}
        self._syncs_before: dict[str, int] = {}

    def is_made_in(self, group: Group) -> bool:
        """Return whether a load, save or sync has got further than at any earlier call, and remember how far it is.

        Return False once a primary has begun more full syncs than its replicas explain, since those keep failing.
        """
        if not any(
            each.is_catching_up or each.info.get("rdb_bgsave_in_progress") == "1" for each in group.members.values()
        ):
            return False
        is_made = False
        for member in group.live:
            syncs = int(member.info.get("sync_full", 0))
            if syncs - self._syncs_before.setdefault(member.run_id, syncs) > len(group.replicas_of(member)) + 1:
                return False
            for figure in _PROGRESS:
                if (now := int(member.info.get(figure, 0))) > self._furthest.get((member.name, figure), 0):
                    self._furthest[member.name, figure] = now
                    is_made = True
        return is_made


def _no_survey() -> list[Survey]:
    """Return an empty list, in which a job keeps its survey."""
    return []


def _hides_subscribers(member: Member) -> bool:
    """Return whether we may not ask a server who is subscribed, and so cannot see its Sentinels."""
    return member.server.attempt("PUBSUB", "NUMSUB") is None


def _own_addresses(member: Member) -> set[str]:
    """Return a server's own IP addresses on its replication links, and its replica-announce-ip. Empty if it is down."""
    if not member.connection:
        return set()
    links = b"".join(member.server.attempt("CLIENT", "LIST", "TYPE", kind) or b"" for kind in ("master", "replica"))
    local = {address.decode().strip("[]") for address in re.findall(rb" laddr=(\S+):\d+ ", links)}
    return {*local, member.server.setting("replica-announce-ip") or ""}
