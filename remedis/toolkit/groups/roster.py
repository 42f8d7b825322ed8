"""Sorts hosts into groups, also where the links that would show a group are broken."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import combinations

from remedis.core.errors import Failure
from remedis.core.text import first_few
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host, is_port
from remedis.keyspace.members import Member, address_in, connect_to_sentinel, identify, mode_of, watched_host
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.sentinels import Sentinel, is_lost

_ASKED_AT_ONCE = 64

# Two things that belong together: hosts by their names, or a host and an id that it reports.
_Tie = tuple[str, str]
_Groups = Mapping[str, Sequence[Member]]  # by their roots


@dataclass(frozen=True)
class Roster:
    """The servers and Sentinels of one group. The servers that answer come first."""

    servers: Sequence[Member]
    sentinels: Sequence[Host]
    problem: str = ""  # why it has no server, or why it may not be the whole group
    untied: Sequence[str] = ()  # see `_untied_groups`

    @property
    def names(self) -> list[str]:
        """The names of its servers and its Sentinels."""
        return [each.name for each in self.servers] + [each.name for each in self.sentinels]

    @property
    def seeds(self) -> tuple[Member, ...]:
        """The servers that a job on this group starts from.

        The first also carries the group's `sentinels`, `problem` and `untied`.
        """
        first = self.servers[0]
        problem = self.problem or first.problem
        return replace(first, sentinels=self.sentinels, problem=problem, untied=self.untied), *self.servers[1:]


@dataclass(frozen=True)
class _Answer:
    """What one host has said, and the hosts that it has named."""

    member: Member
    named: Sequence[Host] = ()
    sentinel: Sentinel | None = None
    has_keys: bool = False
    missed: Sequence[Host] = ()  # those of the named hosts that it has lost

    @property
    def is_replica(self) -> bool:
        """Whether the host is a replica outside a cluster."""
        return "master_link_status" in self.member.info and not self.member.nodes


def doubt_about(seeds: Sequence[Member]) -> str:
    """Return why a job's servers may not be their whole group, or '' if there is no such doubt.

    `seeds` are those of `Roster.seeds`, whose first one carries the doubt as its `problem`.
    """
    return seeds[0].problem if seeds[0].info else ""


def untied_warning(seeds: Sequence[Member], primary: str) -> str:
    """Return a warning if other replication groups in the same inventory groups may be parts of this one, or ''.

    `seeds` are those of `Roster.seeds`, and `primary` is the server that is to lead this group.
    The warning says how to keep either side, since nothing shows which one has the clients.
    """
    if not (untied := seeds[0].untied):
        return ""
    return (
        f"Nothing ties {first_few(untied)} to {primary}, though they are in the same inventory groups. If they are one "
        f"service, it must have one primary. To keep {primary}, set redis_replica_of={primary} for {untied[0]}. To "
        f"keep {untied[0]}, set redis_replica_of={untied[0]} for {primary}. Then run `remedis repair --to` with the "
        "one that you keep"
    )


def parking_addresses(primary: str) -> tuple[str, str, str]:
    """Return three spellings of the loopback address at which a repair parks a server that is to rejoin `primary`.

    The parked server is a replica of port 0 there, and so takes no writes. The address is a hash of the primary's
    name, so the server itself shows its group after a run that was killed.
    The spellings are 127.a.b.c, 127.a.N and 127.N. Changing between them keeps Sentinel from repointing the server.
    """
    number = zlib.crc32(primary.encode()) & 0xFFFFFF
    high, low = divmod(number, 0x10000)
    return f"127.{high}.{low >> 8}.{low & 0xFF}", f"127.{high}.{low}", f"127.{number}"


def sentinel_problem(host: Host, refusal: str) -> str:
    """Return a Sentinel's error message, reworded as advice if it says "No such master"."""
    if "No such master" not in refusal:
        return refusal
    return (
        f"it does not watch {host.sentinel_service}. Add that with SENTINEL MONITOR and its settings, "
        "or correct redis_sentinel_master"
    )


def neighbours_of(hosts: Collection[Host], fleet: Fleet) -> list[Host]:
    """Return the listed hosts that may be of one group with these, even if no server names them any more.

    Those are all Sentinels, the hosts that share an inventory group with one, and those tied by redis_replica_of.
    """
    groups, names = {group for host in hosts for group in host.groups}, {host.name for host in hosts}
    names |= {name for host in hosts if (name := host.text("redis_replica_of"))}
    return [
        host
        for host in fleet.usable
        if host.sentinel_service or groups & {*host.groups} or names & {host.name, host.text("redis_replica_of")}
    ]


def rosters_of(hosts: Sequence[Host], fleet: Fleet, network: Network, silent: Mapping[str, str]) -> list[Roster]:
    """Ask these hosts and all that they name, and return one Roster for each replication group or cluster found.

    `silent` has the problem of each host that has just failed to answer. Those are not asked again.
    Hosts are grouped by their links, their ids, their Sentinels and the inventory. A Roster's `problem` says if it has
    no server, or may not be the whole group.
    """
    answers = {host.name: _Answer(Member(host, problem=silent[host.name])) for host in hosts if host.name in silent}
    waiting = {host.name: host for host in hosts if host.name not in answers}
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        while waiting:
            answers |= zip(waiting, pool.map(lambda host: _ask(host, fleet, network), waiting.values()), strict=True)
            waiting = {host.name: host for each in answers.values() for host in each.named if host.name not in answers}
    groups = Partition()
    for tie in _firm_ties(answers, fleet):
        groups.join(*tie)
    with_a_primary = {groups.find(name) for name, each in answers.items() if each.member.is_primary}
    for tie in _loose_ties(answers):
        first, second = sorted(map(groups.find, tie), key=lambda root: root not in with_a_primary)
        if second not in with_a_primary:
            groups.join(first, second)
    for tie in list(_left_over(answers, groups)):
        groups.join(*tie)
    order = {name: place for place, name in enumerate(fleet.names)}
    found: dict[str, list[Member]] = {}
    for name in sorted(answers, key=lambda name: (not answers[name].member.info, order.get(name, len(order)))):
        if (member := answers[name].member).info or member.host.listed or answers[name].sentinel:
            found.setdefault(groups.find(name), []).append(member)
    doubts: dict[str, str] = {}
    for doubts_of in (_doubts_of_successors, _doubts_of_promotions, _doubts_of_moves):
        doubts.update(doubts_of(found, answers))
    untied = dict(_untied_groups(found))
    rosters = []
    for root, members in found.items():
        servers = [each for each in members if not each.host.sentinel_service]
        sentinels = [each.host for each in members if each.host.sentinel_service]
        problem = doubts.get(root, "") if servers else members[0].problem or "it leads to no server that answers"
        rosters.append(Roster(servers, sentinels, problem, untied.get(root, ())))
    return rosters


def _untied_groups(groups: _Groups) -> Iterator[tuple[str, list[str]]]:
    """Yield each group's key in `groups`, with one server's name from each other group that may be a part of it.

    A restart and a full sync erase every trace of a common history, so the servers cannot tell two halves of one
    service from two. Only the inventory can: by its groups, or where each has Sentinels or redis_replica_of.
    """
    listings: dict[tuple[str, ...], list[tuple[str, str, bool]]] = {}
    for root, members in groups.items():
        listed = [each for each in members if each.info and each.host.listed and not each.nodes]
        is_stated = any(each.host.sentinel_service or each.host.text("redis_replica_of") for each in members)
        is_spare = is_stated and len(members) == 1
        if listed and not is_spare:
            head = min(listed, key=lambda each: not each.is_primary)
            listings.setdefault(tuple(head.host.groups), []).append((root, head.name, is_stated))
    for alike in listings.values():
        for root, _, is_stated in alike:
            yield root, [name for other, name, is_too in alike if other != root and not (is_stated and is_too)]


def _doubts_of_moves(groups: _Groups, answers: Mapping[str, _Answer]) -> Iterator[tuple[str, str]]:
    """Yield a group's key and a warning, where a server that a group misses may now be a lone primary elsewhere.

    Both groups get it. They must share their inventory groups. A primary of Redis 6.2 has a new replication id after
    a restart, so at a new address nothing ties it to its group.
    """
    lone = {
        root: first
        for root, (first, *others) in groups.items()
        if first.is_primary and answers[first.name].has_keys and not (first.nodes or first.has_replicas)
        if first.host.listed and not any(each.run_id for each in others)
    }
    for root, members in groups.items():
        missed = {host.name for each in members for host in answers[each.name].missed if not host.listed}
        missed = {name for name in missed if not answers[name].member.info}
        listed = [each for each in members if each.info and each.host.listed]
        is_watched = any(answers[each.name].sentinel for each in members)
        has_first_primary = any(each.is_primary and not each.histories[1:] for each in members)
        if not missed or (has_first_primary and not is_watched):
            continue
        listings = {tuple(each.host.groups) for each in listed}
        if beside := {other: each.name for other, each in lone.items() if tuple(each.host.groups) in listings}:
            fellow = min(listed, key=lambda each: not each.is_primary).name
            guess = f"the group of {fellow} misses a server at {min(missed)}. It may have moved"
            yield from ((each, _doubt(guess, list(beside.values()), fellow)) for each in (root, *beside))


def _doubts_of_promotions(groups: _Groups, answers: Mapping[str, _Answer]) -> Iterator[tuple[str, str]]:
    """Yield a group's key and a warning, where a group of restarted replicas may belong to a promoted primary.

    They must share their inventory groups. An AOF holds no replication id, so nothing ties a restarted replica to
    another that has taken over.
    """
    unwatched = {root: each for root, each in groups.items() if not any(answers[one.name].sentinel for one in each)}
    promoted = [
        member
        for members in unwatched.values()
        for member in members
        if member.is_primary and member.histories[1:] and answers[member.name].has_keys and not member.nodes
    ]
    for root, members in unwatched.items():
        live = [each for each in members if each.info and not each.nodes]
        if live and all(each.info.get("master_link_down_since_seconds") == "-1" for each in live):
            fellow = live[0]
            if beside := [each.name for each in promoted if each.host.groups == fellow.host.groups]:
                guess = f"{fellow.name} has had no primary since its start. Another replica may have been promoted"
                yield root, _doubt(guess, beside, fellow.name)


def _doubts_of_successors(groups: _Groups, answers: Mapping[str, _Answer]) -> Iterator[tuple[str, str]]:
    """Yield a group's key and a warning, where another group's primary may have taken over from this group's.

    Both groups get it. A promoted server forgets at a restart whose replica it was. Only the replication ids of its
    own replicas still show that.
    """
    primaries = {each.name: (root, each) for root, members in groups.items() for each in members if each.is_primary}
    for root, members in groups.items():
        own = [each for each in members if each.is_primary]
        histories = {history: each.name for each in own for history in each.histories}
        for replica in (each for each in members if answers[each.name].is_replica and each.histories[1:]):
            if replica.replication_id in histories or not (former := histories.get(replica.histories[1])):
                continue
            for host in (each for each in answers[replica.name].missed if each.name in primaries):
                other, followed = primaries[host.name]
                if other != root and answers[host.name].has_keys and followed.host.groups == replica.host.groups:
                    guess = f"{replica.name} has followed a successor of {former}. That may have restarted"
                    yield from ((each, _doubt(guess, [followed.name], former)) for each in (root, other))


def _doubt(guess: str, primaries: Sequence[str], fellow: str) -> str:
    """Return a warning that `primaries` may belong to the group of the server `fellow`, with advice for both cases.

    `guess` opens the warning, and says what may have happened.
    """
    return (
        f"{guess}, and now take writes as {first_few(primaries)}: a primary with data that nothing ties to this group. "
        f"If so, set redis_replica_of={fellow} for that host, and run `remedis repair`. If not, list it in an "
        "inventory group of its own"
    )


def _ask(host: Host, fleet: Fleet, network: Network) -> _Answer:
    """Return what a server or Sentinel says of itself and of others. A Failure becomes the answer's `problem`."""
    try:
        with closing(Session(network)) as session:
            if not host.sentinel_service:
                member = identify(host, server := session.connect(host.endpoint))
                peers, is_cut_off = member.peers(fleet), member.info.get("master_link_status") == "down"
                missed = peers if is_cut_off and not member.nodes else ()
                return _Answer(member, peers, has_keys=bool(server.info("keyspace")), missed=missed)
            if mode_of(server := connect_to_sentinel(host, session)) != "sentinel":
                raise Failure("redis_sentinel_master is set, but this server is no Sentinel; check redis_port")
            sentinel = Sentinel.read(host, server)
            entries = [entry for entry in (sentinel.primary, *sentinel.replicas) if is_port(int(entry["port"]))]
            member = Member(host, server.about.get("run_id", host.name))
        named = [watched_host(entry, host, fleet) for entry in entries]
        missed = [each for each, entry in zip(named, entries, strict=True) if is_lost(entry)]
        return _Answer(member, named, sentinel, missed=missed)
    except Failure as failure:
        return _Answer(Member(host, problem=sentinel_problem(host, str(failure))))


def _firm_ties(answers: Mapping[str, _Answer], fleet: Fleet) -> Iterator[_Tie]:
    """Yield the pairs of names or ids that are surely of one group.

    They come from Sentinels, primaries, cluster nodes, and the servers that an unfinished repair has detached.
    """
    for name, answer in answers.items():
        member = answer.member
        if sentinel := answer.sentinel:
            yield from ((name, host.name) for host in answer.named if not answers[host.name].is_replica)
            others = (address_in(entry) for entry in sentinel.others if is_port(int(entry["port"])))
            yield from ((name, fleet.locate_sentinel(member.host, *address).name) for address in others)
        elif answer.is_replica:
            yield name, f"id {member.run_id}"
            if member.is_detached:
                yield from ((name, each) for each in answers if member.info["master_host"] in parking_addresses(each))
        elif member.info:
            yield from _own_ties(answer, answers)
            # An empty server that is listed so is a spare, which `add-node` joins.
            if answer.has_keys and not member.nodes and (wanted := member.host.text("redis_replica_of")):
                yield name, wanted
    yield from _branches(answer.member for answer in answers.values() if answer.member.is_primary)
    yield from _lone_sentinels([answer.sentinel for answer in answers.values() if answer.sentinel])


def _loose_ties(answers: Mapping[str, _Answer]) -> Iterator[_Tie]:
    """Yield the pairs of names or ids that probably put a replica in a group, the best evidence first.

    A replica may follow a wrong server, so the caller must not join two primaries by these.
    """
    replicas = {name: answer for name, answer in answers.items() if answer.is_replica}
    for name, answer in answers.items():
        yield from ((name, host.name) for host in answer.named if answer.sentinel)
    for name, answer in replicas.items():
        if wanted := answer.member.host.text("redis_replica_of"):
            yield name, wanted
    for answer in replicas.values():
        yield from _own_ties(answer, answers)
    yield from _branches(answer.member for answer in answers.values())
    for name, answer in replicas.items():
        yield from ((name, host.name) for host in answer.named if answer.member.info["master_link_status"] == "down")


def _left_over(answers: Mapping[str, _Answer], groups: "Partition") -> Iterator[_Tie]:
    """Yield pairs of a group's server and a leftover server that is to be counted as a part of that group.

    Leftovers are dead servers that none names any more, and replicas that follow no listed server. One is paired
    only if exactly one group is in its inventory groups. `groups` has the groups that are found so far.
    """
    parts: dict[str, list[_Answer]] = {}
    heads: dict[
        tuple[str, ...], dict[str, Member]
    ] = {}  # by the inventory's groups: a server that answers of each part
    for name, answer in sorted(answers.items(), key=lambda item: item[1].member.is_primary):
        if (member := answer.member).host.listed or member.run_id:
            parts.setdefault(groups.find(name), []).append(answer)
        if member.info:
            heads.setdefault(tuple(member.host.groups), {})[groups.find(name)] = member
    for part in parts.values():
        first = part[0].member
        alike = list(heads.get(tuple(first.host.groups), {}).values())
        if all(answer.is_replica for answer in part):
            alike = [head for head in alike if head.is_primary]
        elif any(answer.member.run_id for answer in part) or first.host.sentinel_service:
            continue
        elif not all(not head.is_primary or head.has_replicas or head.histories[1:] for head in alike):
            continue  # the other has never been part of a group either
        if len(alike) == 1 and not alike[0].nodes:
            yield alike[0].name, first.name


def _own_ties(answer: _Answer, answers: Mapping[str, _Answer]) -> Iterator[_Tie]:
    """Yield pairs that tie a server's name to each id that it reports, and to each host it names that does not answer.

    The ids are those of its cluster's nodes, or else its run id and replication id. Each is given as 'id ID'.
    """
    member = answer.member
    ids = [node.id for node in member.nodes] or [member.run_id, member.replication_id]
    yield from ((member.name, f"id {each}") for each in ids if each.strip("0"))
    yield from ((member.name, host.name) for host in answer.named if not answers[host.name].member.info)


def _branches(members: Iterable[Member]) -> Iterator[_Tie]:
    """Yield pairs of names of servers that share a replication id, and are in the same inventory groups."""
    by_history: dict[tuple[str, ...], list[Member]] = {}
    for member in (each for each in members if each.info and not each.nodes):
        for history in member.histories:
            by_history.setdefault((history, *member.host.groups), []).append(member)
    for alike in by_history.values():
        yield from ((alike[0].name, other.name) for other in alike[1:])


def _lone_sentinels(sentinels: Sequence[Sentinel]) -> Iterator[_Tie]:
    """Yield pairs of Sentinel names that tie a lone Sentinel to the others of its service name and inventory groups.

    A lone one knows too few others for its quorum. No pair is yielded if those that are not lone name different
    primaries, since many groups can share a service name.
    """
    by_listing: dict[tuple[str, ...], list[Sentinel]] = {}
    for sentinel in sentinels:
        by_listing.setdefault((sentinel.service, *sentinel.host.groups), []).append(sentinel)
    for alike in by_listing.values():
        lone = [each for each in alike if len(each.others) + 1 < int(each.primary["quorum"])]
        if len({address_in(each.primary) for each in alike if each not in lone}) <= 1:
            yield from ((one.name, other.name) for one, other in combinations(alike, 2) if {one, other} & {*lone})


class Partition:
    """Disjoint sets of names. A joined set keeps the root of the first."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def find(self, name: str) -> str:
        """Return the root of the name's set. A name that was never joined is its own root."""
        root = name
        while root in self._parents:
            root = self._parents[root]
        if root != name:
            self._parents[name] = root
        return root

    def join(self, one: str, other: str) -> None:
        """Merge the sets of two names. The merged set keeps the root of `one`."""
        if (first := self.find(one)) != (second := self.find(other)):
            self._parents[second] = first
