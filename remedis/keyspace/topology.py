"""Who holds a keyspace's data right now, by one server's word. That is enough to route keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from remedis.core.errors import Failure, TransientError
from remedis.core.text import first_few
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.cluster import SLOTS, Node
from remedis.keyspace.members import Member, identify, node_host, service_hosts
from remedis.server.session import Session

_MAX_CHAIN = 8


@dataclass
class Shard:
    """A primary and its replicas. In a cluster, `node` has its slots."""

    primary: Host
    replicas: list[Host]
    node: Node | None = None


@dataclass
class Topology:
    """A keyspace's shards, as one server saw them."""

    shards: list[Shard]
    seed_node: Member  # the server that this picture comes from
    hosts_by_id: dict[str, Host] = field(default_factory=dict)

    def shard_of(self, member: Host) -> Shard:
        """Return the shard that has this host as its primary or a replica. Raise Failure if none does."""
        for shard in self.shards:
            if member.name in (host.name for host in (shard.primary, *shard.replicas)):
                return shard
        raise Failure(f"{member.name} has left the cluster since the run began; run again")


class TopologyResolver:
    """Finds a keyspace again after a fault, through any server that it has seen in it."""

    def __init__(self, members: Sequence[Member], fleet: Fleet, session: Session, served_only: bool = False) -> None:
        """Note the hosts and ids of these members, and their cluster's other nodes, to find the keyspace again.

        With `served_only`, accept slots with no live owner, and omit failed primaries.
        """
        self._served_only = served_only
        self._fleet = fleet
        self._session = session
        self._members = members
        self._known = {member.host.name: member.host for member in members}
        if members[0].nodes:
            self._known |= {peer.name: self._known.get(peer.name, peer) for peer in members[0].peers(fleet)}
        self._node_ids = {node.id for member in members for node in member.nodes}
        self._listed = {n.id: m.host for m in members for n in m.nodes if "myself" in n.flags}
        self._by_run_id = {member.run_id: member.host for member in members}
        self._replication_ids = {member.replication_id for member in members}
        self._primaries = {member.host.name for member in members if member.is_primary}

    def resolve(self) -> Topology:
        """Ask the Sentinels or known servers in turn, and return the first topology that has no failing primary.

        If each has one, return the first all the same. If none gives a topology, raise the first Failure.
        The servers of a sound topology are remembered, and the one that gave it is asked first next time.
        """
        problem: Failure | None = None
        doubtful: Topology | None = None
        sentinels = [sentinel for member in self._members for sentinel in member.sentinels]
        # A task that changes roles must find the servers also while the Sentinels lag behind.
        known = list(self._known.values()) if self._served_only or not sentinels else []
        for start in [*sentinels, *known]:
            try:
                topology = self._from(start)
            except Failure as failure:
                problem = problem or failure
                continue
            # A node that was importing a slot when its source died never hears who has taken that slot over.
            if any(shard.node and shard.node.failing for shard in topology.shards):
                doubtful = doubtful or topology
                continue
            hosts = [host for shard in topology.shards for host in (shard.primary, *shard.replicas)]
            # Ask first, next time, the server that answered this time.
            self._known = (
                {topology.seed_node.host.name: topology.seed_node.host} | {h.name: h for h in hosts} | self._known
            )
            return topology
        if doubtful:
            return doubtful
        assert problem
        raise problem

    def _from(self, start: Host) -> Topology:
        """Return the topology that is found by starting at one server or Sentinel.

        Raise TransientError if the primary that Sentinel names is a replica.
        Outside a cluster, it is one shard: the primary above `start`, or the one that Sentinel names, with its online
        replicas.
        """
        if start.sentinel_service:
            member = self._identify(service_hosts(start, self._session, self._fleet)[0])
            if not member.is_primary:
                raise TransientError(f"Sentinel names {member.host.name} as the primary, but it is a replica")
        else:
            member = self._identify(start)
            if self._node_ids:
                return self._cluster(member)
            member = self._primary_above(member)
        return Topology([Shard(member.host, member.replicas(self._fleet, online_only=True))], member)

    def _primary_above(self, member: Member) -> Member:
        """Follow the chain of replication up from `member`, and return the primary at its top.

        Raise TransientError unless that is a known primary of this keyspace, or has one of its replication ids.
        An accepted primary is remembered, with its replication id.
        With `served_only`, a server whose FAILOVER is stuck is returned although it is a replica.
        """
        passed: list[Member] = []
        for _ in range(_MAX_CHAIN):
            if member.is_primary:
                break
            passed.append(member)
            above = self._identify(member.primary(self._fleet))
            if self._served_only and member.is_handing_over and not above.is_primary:
                return member  # its FAILOVER is stuck, and each of the two follows the other
            if self._is_first_sync(member, above):
                self._replication_ids.add(above.replication_id)
            member = above
        if not member.is_primary and (ring := _ring_in(passed)):
            raise TransientError(f"{ring}, so no primary was found. Run `remedis repair --check`")
        history = {member.replication_id, member.replication.get("master_replid2", "")}
        # An address can mean another server from here than it does from the replica.
        if not member.is_primary or not (history & self._replication_ids or member.host.name in self._primaries):
            raise TransientError(
                f"cannot confirm that {member.host.name} is the primary of this data; "
                "list the primary itself, or wait until the replica has synchronised"
            )
        self._replication_ids.add(member.replication_id)
        self._primaries = {member.host.name}
        return member

    def _is_first_sync(self, replica: Member, above: Member) -> bool:
        """Return whether `replica` awaits its first sync from `above`, so that their replication ids may differ.

        It must be the job's first member, have begun with its link down and no primary known, and be listed by `above`.
        It is False without `served_only`, since only a task that changes roles waits for the sync and looks again.
        """
        first = self._members[0]
        if not self._served_only or self._primaries or first.run_id != replica.run_id:
            return False
        is_listed = any(host.name == replica.host.name for host in above.replicas(self._fleet))
        return is_listed and first.replication.get("master_link_status") != "up"

    def _cluster(self, member: Member) -> Topology:
        """Return the topology as this cluster node sees it. Raise TransientError if the node has left the cluster.

        Each primary is a shard, with its replicas that are not failing. They are in slot order, and live primaries
        without slots come last.
        With `served_only`, failing primaries are left out. Without it, a slot with no owner raises TransientError,
        and a lone node with no slots raises Failure.
        """
        nodes = member.nodes
        if not self._node_ids & {node.id for node in nodes}:
            raise TransientError(f"{member.host.name} has left the cluster")
        nodes = [node for node in nodes if node.has_address]
        hosts = {node.id: self._listed.get(node.id) or node_host(node, member.host, self._fleet) for node in nodes}
        owners = sorted((node for node in nodes if node.is_primary and node.ranges), key=lambda node: node.ranges)
        if self._served_only:
            owners = [node for node in owners if not node.failing]
        elif (served := sum(last - first + 1 for node in owners for first, last in node.ranges)) < SLOTS:
            if len(nodes) == 1 and not served:
                raise Failure("this node is in no cluster, and has no slots; join it, or leave it out with --limit")
            raise TransientError(f"the cluster serves only {served:,} of its {SLOTS:,} slots")
        empty = [node for node in nodes if node.is_primary and not node.ranges and not node.failing]
        if self._served_only:  # the cluster takes a while to call a dead node failed
            empty = [node for node in empty if node.linked]
        shards = [
            Shard(
                hosts[node.id],
                [hosts[n.id] for n in nodes if n.primary_id == node.id and not n.failing],
                node,
            )
            for node in owners + empty
        ]
        return Topology(shards, member, hosts)

    def _identify(self, host: Host) -> Member:
        """Ask a server for its INFO and CLUSTER NODES on a short connection, and return it as a Member.

        If its run id is that of a member that we started from, the result has that member's host.
        """
        with self._session.connect_briefly(host.endpoint) as server:
            return identify(self._by_run_id.get(server.about.get("run_id", ""), host), server)


def _ring_in(chain: Sequence[Member]) -> str | None:
    """Return a phrase that names the ring, if a walk up these replicas has come back to one of them, or else None."""
    run_ids = [member.run_id for member in chain]
    end = next((at for at, run_id in enumerate(run_ids) if run_id in run_ids[:at]), None)
    if end is None:
        return None
    first, *others = chain[run_ids.index(run_ids[end]) : end]
    if others:
        return f"{first_few([member.name for member in (first, *others)])} follow each other in a ring"
    # No server syncs from itself. With a link, the address means another server there than it does here.
    return f"{first.name} follows itself" if first.info.get("master_link_status") == "down" else None
