"""Which patterns of redis_protect hold for a keyspace: those of every host in the inventory that leads to it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from remedis.core.errors import Failure, UsageError
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.members import Member, identify, service_hosts
from remedis.server.network import Network
from remedis.server.session import Session

_ASKED_AT_ONCE = 64


class Protection:
    """Finds the redis_protect patterns of a keyspace. A host is asked who it is only if it would add one, and once."""

    def __init__(self, fleet: Fleet, network: Network) -> None:
        """Read each host's redis_protect from the inventory, and pass over a host whose value is invalid."""
        self._fleet = fleet
        self._network = network
        self._patterns: dict[Host, set[bytes]] = {}
        for host in fleet.usable:
            with suppress(UsageError):  # a run that selects this host says what is wrong with it
                self._patterns[host] = set(host.protected)
        self._answers: dict[Host, Member | None] = {}

    def patterns_for(self, known: Sequence[Host], members: Sequence[Member]) -> tuple[set[bytes], list[str]]:
        """Return a keyspace's redis_protect patterns, and the names of the hosts that were only guessed to be in it.

        The patterns are those of the hosts `known`, and of each other listed host that is in the keyspace of `members`.
        A host with further patterns is asked once which keyspace it is in. If it is down, or is a replica without a
        link, `_may_belong` guesses from the inventory and CLUSTER NODES.
        """
        patterns = {pattern for host in known for pattern in host.protected}
        others = [host for host, its_own in self._patterns.items() if not its_own <= patterns]
        if unasked := [host for host in others if host not in self._answers]:
            with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
                answers = list(pool.map(partial(_ask, self._fleet, self._network), unasked))
            self._answers |= zip(unasked, answers, strict=True)
        addresses = {host.endpoint.identity for host in known}
        ids = {member.keyspace_id for member in members} | {member.run_id for member in members}
        silent = []
        for host in others:
            answer = self._answers[host]
            if host.endpoint.identity in addresses or (answer and ids & {answer.keyspace_id, answer.run_id}):
                patterns |= self._patterns[host]
            elif (not answer or answer.info.get("master_link_status") == "down") and _may_belong(host, known, members):
                patterns |= self._patterns[host]
                silent.append(host.name)
        return patterns, silent


def _may_belong(host: Host, known: Sequence[Host], members: Sequence[Member]) -> bool:
    """Return whether an inventory group, redis_replica_of or CLUSTER NODES ties a host to the keyspace of `known`."""
    names = {name for each in known for name in (each.name, each.text("redis_replica_of")) if name}
    nodes = {(node.host, node.port) for member in members for node in member.nodes}
    return (
        bool({*host.groups} & {group for each in known for group in each.groups})
        or bool(names & {host.name, host.text("redis_replica_of")})
        or (host.endpoint.host, host.endpoint.port) in nodes
    )


def _ask(fleet: Fleet, network: Network, host: Host) -> Member | None:
    """Return what a host says of itself, or None if that fails. For a Sentinel, ask its service's primary."""
    with closing(Session(network)) as session, suppress(Failure):
        server = service_hosts(host, session, fleet)[0] if host.sentinel_service else host
        return identify(server, session.connect(server.endpoint))
    return None
