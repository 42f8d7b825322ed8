"""Whether two runs mean the same data, judged by what the servers report. A name in an inventory proves nothing."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Self, TypeVar

from remedis.core.errors import Failure, TransientError
from remedis.keyspace.cluster import read_nodes
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.endpoint import Endpoint

if TYPE_CHECKING:
    from remedis.keyspace.keyspace import ReadOnlyKeyspace

T = TypeVar("T")

_VIA = " via "
_NOT_STORED = ("running_since", "own_replication_id")
_ADDRESS = re.compile(r"(?:(?P<tunnel>[^/]+)/)?(?:(?P<socket>/.+)|\[?(?P<host>[^/\]]+)\]?:(?P<port>\d+))")


class Match(IntEnum):
    """How sure it is that a record was made on the keyspace at hand. NONE is false, and the others are true."""

    NONE = 0
    # Only an address agrees. The server has restarted, or a new one has taken its place: nothing tells these apart.
    ADDRESS = 1
    # A run id, a replication id or a node id agrees. The data can still be older, as after a restart from a dump.
    SAME = 2


@dataclass(frozen=True)
class KeyspaceIdentity:
    """What a keyspace's servers said of themselves at one time.

    Ids change with every restart and failover, so store the current identity again whenever a record is used.
    """

    primaries: Mapping[str, str] = field(default_factory=dict)  # address: run id, which is empty if not reported
    addresses: frozenset[str] = frozenset()  # of all members
    replication_ids: frozenset[str] = frozenset()  # the primary's current one, and the one that it inherited
    node_ids: frozenset[str] = frozenset()
    sentinels: frozenset[str] = frozenset()  # each is an address and a service
    # By our own clock, in seconds since 1970. Both are 0 where they are not known.
    seen_at: float = field(default=0.0, compare=False)
    running_since: float = field(default=0.0, compare=False)
    # The replication id that the primary made itself. Only a live identity knows it.
    own_replication_id: str = field(default="", compare=False)

    @classmethod
    def of(cls, keyspace: "ReadOnlyKeyspace") -> Self:
        """Ask a keyspace's primaries for their ids, and return its identity as of now."""
        topology = keyspace.topology
        members = [host for shard in topology.shards for host in (shard.primary, *shard.replicas)]
        addresses = frozenset(_address(host.endpoint) for host in members)
        if keyspace.is_cluster:
            primaries = {_address(server.endpoint): _run_id(server.about) for server in keyspace.primaries}
            return cls(primaries, addresses, node_ids=frozenset(topology.hosts_by_id), seen_at=time.time())
        (primary,) = keyspace.primaries
        replication = primary.info("replication")
        ids = (replication.get(name, "") for name in ("master_replid", "master_replid2"))
        return replace(
            cls.of_server(primary),
            addresses=addresses,
            replication_ids=frozenset(filter(_is_id, ids)),
            own_replication_id=replication.get("master_replid", "") if replication.get("role") == "master" else "",
            sentinels=frozenset(f"{_address(host.endpoint)} {host.sentinel_service}" for host in keyspace.sentinels),
        )

    @classmethod
    def of_server(cls, server: ReadOnlyServer) -> Self:
        """Return the identity of one server, for what it does not share with its replicas, such as settings."""
        about = server.about
        address = _address(server.endpoint)
        now = time.time()
        uptime = about.get("uptime_in_seconds", "")
        # The server counts whole seconds, so it may have started up to one later.
        running_since = server.link.connected_at - int(uptime) + 1 if uptime.isdigit() else 0.0
        return cls({address: _run_id(about)}, frozenset([address]), seen_at=now, running_since=running_since)

    @classmethod
    def of_members(cls, members: Sequence[Member]) -> Self:
        """Return the identity of a group that may have no primary. Each member with a run id counts as a primary."""
        run_ids = {_address(each.host.endpoint): each.run_id for each in members if _is_id(each.run_id)}
        addresses = frozenset(_address(each.host.endpoint) for each in members)
        node_ids = frozenset(node.id for each in members for node in each.nodes)
        return cls(run_ids, addresses, node_ids=node_ids, seen_at=time.time())

    @classmethod
    def from_version_1(
        cls, names: Iterable[str] = (), primaries: Mapping[str, str] | None = None, node_ids: Iterable[str] = ()
    ) -> Self:
        """Return an identity from what the first release of remedis stored.

        Names that are not addresses are ignored. `primaries` maps addresses to run ids.
        """
        addresses = frozenset(filter(_ADDRESS.fullmatch, names))
        known = {}
        for address, run_id in (primaries or {}).items():
            # A primary's address was at times stored without its tunnel.
            tunnelled = (full for full in sorted(addresses) if full.endswith(f"/{address}"))
            if _ADDRESS.fullmatch(address):
                known[next(tunnelled, address)] = run_id if _is_id(run_id) else ""
        return cls(known, addresses.union(known), node_ids=frozenset(node_ids))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Return the identity that `to_json` has stored."""
        sets = (frozenset(stored[name]) for name in ("addresses", "replication_ids", "node_ids", "sentinels"))
        addresses, replication_ids, node_ids, sentinels = sets
        return cls(stored["primaries"], addresses, replication_ids, node_ids, sentinels, stored["seen_at"])

    def to_json(self) -> dict[str, Any]:
        """Return the identity as a dict of JSON values, without `running_since` and `own_replication_id`."""
        fields = {name: value for name, value in asdict(self).items() if name not in _NOT_STORED}
        return {name: sorted(value) if isinstance(value, frozenset) else value for name, value in fields.items()}

    @property
    def run_ids(self) -> frozenset[str]:
        """The run ids of its primaries."""
        return frozenset(filter(None, self.primaries.values()))

    def search_terms(self) -> list[str]:
        """Return its addresses and ids, to narrow a search: any stored identity that matches contains one of them."""
        addresses = [address.partition(_VIA)[0] for address in self.addresses]
        return [*addresses, *self.run_ids, *self.replication_ids, *self.node_ids, *self.sentinels]

    def match(self, recorded: "KeyspaceIdentity", keyspace: "ReadOnlyKeyspace | None" = None) -> Match:
        """Return how well a recorded identity matches this one: SAME, ADDRESS or NONE.

        A promoted replica and a detached one report the same ids. So with `keyspace`, this may connect to the recorded
        servers, and gives NONE if they live on apart from it. Leave `keyspace` out only for a single server's identity.
        """
        match = self._compare(recorded)
        if not match or keyspace is None:
            return match
        if self.node_ids and recorded.node_ids:
            return Match.NONE if self._cluster_lives_apart(recorded, keyspace) else match
        if self.run_ids & recorded.run_ids or self.sentinels & recorded.sentinels:
            return match
        return Match.NONE if self._primary_lives_apart(recorded, keyspace) else match

    def find(
        self, records: Mapping[T, "KeyspaceIdentity"], keyspace: "ReadOnlyKeyspace | None" = None
    ) -> tuple[T | None, Match]:
        """Return the key in `records` of the best match, and how well it matches, or (None, Match.NONE).

        Of equal matches, the newest wins. `keyspace` is as in `match`.
        """
        matches = {key: self.match(recorded, keyspace) for key, recorded in records.items()}
        best = max(filter(matches.get, records), key=lambda key: (matches[key], records[key].seen_at), default=None)
        return best, Match.NONE if best is None else matches[best]

    def continues(self, earlier: "KeyspaceIdentity") -> bool:
        """Return whether this stored identity and an earlier one are surely of one keyspace. No server is asked.

        They must match, and share a cluster node, a Sentinel, or a primary's run id or address.
        A shared replication id is not enough, since a detached replica has it too.
        """
        same_primary = self.run_ids & earlier.run_ids or self.primaries.keys() & earlier.primaries.keys()
        return bool(self._compare(earlier) and (self.node_ids or same_primary or self.sentinels & earlier.sentinels))

    def _compare(self, recorded: "KeyspaceIdentity") -> Match:
        """Return how well a recorded identity matches this one by ids and addresses, without asking any server.

        SAME needs a shared node id, run id or replication id. ADDRESS needs a shared Sentinel or primary's address.
        A detached copy, or another server that had this address, gives NONE.
        """
        if self.node_ids and recorded.node_ids:
            return Match.SAME if self.node_ids & recorded.node_ids else Match.NONE
        if recorded.node_ids or (self.node_ids and recorded.seen_at):
            return Match.NONE  # only one of the two is a cluster
        if self.run_ids & recorded.run_ids:
            return Match.SAME
        if self._has_branched_off(recorded):
            return Match.NONE
        if self.replication_ids & recorded.replication_ids and not self._was_apart(recorded):
            return Match.SAME
        if self.sentinels & recorded.sentinels:
            return Match.ADDRESS
        if self._was_another_server(recorded):
            return Match.NONE
        # Two fleets may well have replicas at one private address, so a primary must be part of the match.
        ours, our_primaries = (recorded._spelled(addresses) for addresses in (self.addresses, self.primaries))
        shared = our_primaries & recorded.addresses or ours & set(recorded.primaries or recorded.addresses)
        return Match.ADDRESS if shared else Match.NONE

    def _has_branched_off(self, recorded: "KeyspaceIdentity") -> bool:
        """Return whether the record is of a copy that was detached from this primary: it has our own replication id.

        The caller has ruled out a shared run id, so the recorded primary can only have inherited the id from this one.
        """
        return bool(self.run_ids and recorded.run_ids) and self.own_replication_id in recorded.replication_ids

    def _was_apart(self, recorded: "KeyspaceIdentity") -> bool:
        """Return whether this primary was running when the record was made, and was no member of that keyspace.

        A member shares an address or a Sentinel with the record.
        A copy that was seeded by replication keeps the replication id of its origin for good.
        """
        shares_a_member = recorded._spelled(self.addresses) & recorded.addresses or self.sentinels & recorded.sentinels
        return not shares_a_member and self.running_since < recorded.seen_at

    def _was_another_server(self, recorded: "KeyspaceIdentity") -> bool:
        """Return whether the record has our primaries' addresses, but was made after our primary had started.

        The caller has ruled out a shared run id. So the record is of another server, and ours is no restart of it.
        """
        if not (self.run_ids and recorded.run_ids and self.primaries.keys() == recorded.primaries.keys()):
            return False
        return 0 < self.running_since < recorded.seen_at

    def _spelled(self, addresses: Iterable[str]) -> set[str]:
        """Return the addresses as a set, without their ` via …` part if this identity is from the first release.

        That part describes an SSH route. The first release did not store it, so a comparison must leave it out.
        """
        return {address if self.seen_at else address.partition(_VIA)[0] for address in addresses}

    def _primary_lives_apart(self, recorded: "KeyspaceIdentity", keyspace: "ReadOnlyKeyspace") -> bool:
        """Connect to recorded primaries outside this keyspace, and return whether one is still a primary.

        A server that is unreachable, or has restarted empty, does not count. A server that refuses our login counts.
        """
        for address in recorded.primaries.keys() - recorded._spelled(self.addresses):
            try:
                with closing(_connect(address, keyspace)) as server:
                    run_id = _run_id(server.about)
                    if run_id in self.run_ids or server.info("replication").get("role") != "master":
                        continue
                    # One that came back empty after a failover has no claim to the data.
                    if run_id == recorded.primaries[address] or server.info("keyspace"):
                        return True
            except TransientError:
                continue
            except Failure:
                return True  # it is up, and does not take our login
        return False

    def _cluster_lives_apart(self, recorded: "KeyspaceIdentity", keyspace: "ReadOnlyKeyspace") -> bool:
        """Return whether a former member reports a separate cluster that has more of the recorded nodes than this one.

        A node keeps its id through CLUSTER RESET, so it can carry it into another cluster.
        It connects to the recorded addresses that this cluster lacks, unless most recorded nodes are still in it.
        """
        kept = len(self.node_ids & recorded.node_ids)
        if kept * 2 > len(recorded.node_ids):
            return False
        for address in recorded.addresses - self.addresses:
            try:
                with closing(_connect(address, keyspace)) as server:
                    theirs = {node.id for node in read_nodes(server) if not node.failing} - self.node_ids
            except Failure:
                continue
            if len(theirs & recorded.node_ids) > kept:
                return True
        return False


def _is_id(text: str) -> bool:
    """Return whether this is a real run id or replication id.

    Managed services leave ids out, or fill them with zeros.
    """
    return re.fullmatch(r"[0-9a-f]{40}", text) is not None and text != "0" * 40


def _run_id(about: Mapping[str, str]) -> str:
    """Return the run id in a server's INFO, or '' if it has no valid one."""
    run_id = about.get("run_id", "")
    return run_id if _is_id(run_id) else ""


def _address(endpoint: Endpoint) -> str:
    """Return the address that stands for an endpoint in an identity.

    Behind a tunnel the address is often 127.0.0.1, so the SSH host, port and jump host are part of it.
    The result is `host:port`, or behind a tunnel something like `ssh-host/127.0.0.1:6379 via 2222 bastion`.
    """
    if not endpoint.tunnel:
        return endpoint.address
    options = dict(reversed(endpoint.tunnel.options))  # as in ssh, the first value counts
    way = [options.get("hostname"), endpoint.tunnel.port or options.get("port"), options.get("proxyjump")]
    details = " ".join(str(part) for part in way if part and str(part) != "22")
    return endpoint.identity + _VIA + details if details else endpoint.identity


def _connect(address: str, keyspace: "ReadOnlyKeyspace") -> ReadOnlyServer:
    """Return a connection to a server that an old identity lists at `address`. It opens on first use.

    It has the server's own login if the inventory lists it, and otherwise that of the keyspace's primary.
    """
    parts = _ADDRESS.fullmatch(address.partition(_VIA)[0])
    primary = keyspace.topology.shards[0].primary
    if not parts:
        raise TransientError(f"{address} is no address")
    if parts["socket"]:
        endpoint = replace(primary.endpoint, socket=parts["socket"])
    else:
        endpoint = keyspace.fleet.locate(primary, parts["host"], int(parts["port"])).endpoint
    if parts["tunnel"] and endpoint.tunnel:
        endpoint = replace(endpoint, tunnel=replace(endpoint.tunnel, host=parts["tunnel"]))
    return keyspace.session.connect(endpoint)
