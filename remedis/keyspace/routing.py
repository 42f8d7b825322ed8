"""Which server has a key right now."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from remedis.core.errors import CommandError, Failure, NoSuchDatabase, TransientError
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.cluster import SLOTS, read_nodes, slot_of
from remedis.keyspace.members import Member, replicas_in
from remedis.keyspace.replication import ReplicaConfirmation
from remedis.keyspace.topology import Shard, Topology, TopologyResolver
from remedis.server.commands import key_of
from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Command, ErrorReply
from remedis.server.session import Session

_REDIRECTS = ("MOVED", "ASK")
_MAX_REDIRECTS = 5
# Sends a batch to one server, and returns errors with the given codes as replies.
Send = Callable[[ReadOnlyServer, Sequence[Command], Collection[str]], list[Any]]


class Router:
    """The connections to a keyspace's servers, and the owner of each slot."""

    def __init__(
        self,
        members: Sequence[Member],
        fleet: Fleet,
        session: Session,
        db: int = 0,
        only: Host | None = None,
        served_only: bool = False,
        *,
        pinned: bool = False,
    ) -> None:
        """Read the topology of these members' keyspace, and connect. With `only`, route to that host's shard alone.

        With `served_only`, accept a cluster in which some slots have no live owner.
        With `pinned`, route everything to the first member, even if it is a replica.
        """
        self._only = only
        self._pinned = members[0] if pinned else None
        self.fleet = fleet
        self.session = session
        self.db = db
        self.is_cluster = bool(members[0].nodes)
        self.sentinels = [sentinel for member in members for sentinel in member.sentinels]
        self.scripts_tried = False
        self.slots_tried = False
        self.scans = 0  # how many have been begun
        self._resolver = TopologyResolver(members, fleet, session, served_only)
        self._servers: dict[str, ReadOnlyServer] = {}
        self._replication: dict[ReadOnlyServer, ReplicaConfirmation] = {}
        self.fingerprint: object = None
        self.terms: list[str] = []  # of the primaries; see `_term_of`
        self.most_replicas = 0  # that the first primary has been seen with
        self.use(db)

    def use(self, db: int) -> None:
        """Close all connections, and connect again to this database. Raise NoSuchDatabase if it does not exist."""
        while self._servers:
            self._servers.popitem()[1].close()
        self.db = db
        try:
            self.refresh()
        except CommandError as refusal:
            if "DB index" in refusal.reply or "cluster mode" in refusal.reply:
                raise NoSuchDatabase(f"there is no database {db} here; choose another with --db") from None
            raise

    def refresh(self) -> None:
        """Read the topology again, drop dead connections, and update the primaries and the owner of each slot.

        `fingerprint` changes when keys may have moved, or writes may have been lost.
        Raise TransientError if a cluster's primary turns out to be a replica.
        It also sets `terms`, `most_replicas` and `has_open_slots`, and forgets which writes were confirmed.
        """
        pinned = self._pinned
        topology = Topology([Shard(pinned.host, [])], pinned) if pinned else self._resolver.resolve()
        if self._only and len(topology.shards) > 1:
            topology.shards = [topology.shard_of(self._only)]
        for name, server in list(self._servers.items()):
            try:
                server.call("INFO", "server")
            except Failure:
                server.close()
                del self._servers[name]
        primaries = [self.server(shard.primary) for shard in topology.shards]
        terms = list(map(_term_of, primaries))
        self._owners = primaries[:1] * SLOTS
        self.has_open_slots = False
        for shard, primary in zip(topology.shards, primaries, strict=True):
            if shard.node:
                (own,) = (node for node in read_nodes(primary) if "myself" in node.flags)
                if shard.node.ranges and not own.is_primary:
                    raise TransientError(f"{shard.primary.name} has become a replica")
                self.has_open_slots |= bool(own.migrating or own.importing)
                for first, last in shard.node.ranges:
                    self._owners[first : last + 1] = [primary] * (last - first + 1)
        self.topology = topology
        self.primaries = primaries
        self._replication.clear()
        self.terms = terms
        self.most_replicas = max([self.most_replicas, *(len(shard.replicas) for shard in topology.shards[:1])])
        self.fingerprint = [
            (term, shard.node and shard.node.ranges) for shard, term in zip(topology.shards, terms, strict=True)
        ]

    @property
    def servers(self) -> list[ReadOnlyServer]:
        """The connections that it has opened so far."""
        return list(self._servers.values())

    def server(self, host: Host) -> ReadOnlyServer:
        """Return the connection to a host's database `db`. The first call makes it, and later calls reuse it."""
        if host.name not in self._servers:
            self._servers[host.name] = self.session.connect(host.endpoint, self.db)
        return self._servers[host.name]

    def primary_of(self, key: bytes) -> ReadOnlyServer:
        """Return the last known primary of the key's slot, or the first primary if the slot has no owner."""
        return self._owners[slot_of(key) if self.is_cluster else 0]

    def term_of(self, primary: ReadOnlyServer) -> str:
        """Return a primary's term as of the last refresh. A server that a redirect has named since is asked now."""
        return self.terms[self.primaries.index(primary)] if primary in self.primaries else _term_of(primary)

    def require_same_term(self, primary: ReadOnlyServer) -> None:
        """Ask a primary for its term, and raise TransientError if it has been a replica since the last refresh."""
        if not is_same_term(self.term_of(primary), _term_of(primary)):
            raise TransientError(f"{primary.endpoint.address} has been a replica meanwhile, and may have lost writes")

    def has_lost_a_replica(self) -> bool:
        """Ask the primary whether it has fewer replicas than at the last refresh. In a cluster, return False."""
        known = () if self.is_cluster else self.topology.shards[0].replicas
        return bool(known) and len(replicas_in(self.primaries[0].info("replication"))) < len(known)

    def route(self, commands: Sequence[Command], allow: Collection[str], send: Send) -> list[Any]:
        """Send each command to the primary of its key, follow MOVED and ASK, and return the replies in order.

        `send(server, commands, codes)` sends one server's share. Errors whose code is in `allow` count as replies.
        Raise TransientError if the nodes keep redirecting.
        """
        if not self.is_cluster:
            return send(self.primaries[0], commands, allow)
        replies: list[Any] = [None] * len(commands)
        pending = [(index, self.primary_of(key_of(command)), False) for index, command in enumerate(commands)]
        for _ in range(_MAX_REDIRECTS):
            by_route: dict[tuple[ReadOnlyServer, bool], list[int]] = {}
            for index, server, asking in pending:
                by_route.setdefault((server, asking), []).append(index)
            pending = []
            for (server, asking), indexes in by_route.items():
                batch = [commands[index] for index in indexes]
                if asking:
                    batch = [part for command in batch for part in (("ASKING",), command)]
                answers = send(server, batch, (*allow, *_REDIRECTS))
                for index, answer in zip(indexes, answers[1::2] if asking else answers, strict=True):
                    replies[index] = answer
                    # A redirected command has not run, so sending it on repeats nothing.
                    if isinstance(answer, ErrorReply) and answer.code in _REDIRECTS:
                        pending.append((index, *self.follow(answer)))
            if not pending:
                return replies
        raise TransientError("the cluster's nodes keep redirecting to each other")

    def follow(self, redirect: ErrorReply) -> tuple[ReadOnlyServer, bool]:
        """Return the server that a MOVED or an ASK names, and whether it needs ASKING. MOVED updates the slot map."""
        _, slot, address = str(redirect).split()
        host, _, port = address.rpartition(":")
        seed_node = self.topology.seed_node
        known = (node.id for node in seed_node.nodes if host in (node.host, node.hostname) and node.port == int(port))
        node_id = next(known, None)
        found = self.topology.hosts_by_id.get(node_id or "") or self.fleet.locate(seed_node.host, host, int(port))
        server = self.server(found)
        if redirect.code == "MOVED":
            self._owners[int(slot)] = server
        return server, redirect.code == "ASK"

    def await_replicas(self) -> None:
        """Wait until the replicas have this session's writes and an earlier run's, so no failover can undo them.

        Raise TransientError if a replica does not confirm them in time.
        """
        for shard, primary in zip(self.topology.shards, self.primaries, strict=True):
            if primary not in self._replication:
                self._replication[primary] = ReplicaConfirmation(primary, [self.server(h) for h in shard.replicas])
            self._replication[primary].wait()


def is_same_term(earlier: str, now: str) -> bool:
    """Return whether a primary has neither restarted nor been promoted between two readings of its term.

    A primary forgets whom it followed when it frees its backlog, after an hour without replicas. That loses no write.
    """
    return now in (earlier, run_id_in(earlier))


def run_id_in(term: str) -> str:
    """Return the run id of the process that a primary's term belongs to."""
    return term.partition(" ")[0]


def _term_of(primary: ReadOnlyServer) -> str:
    """Return a text that stays the same while this process stays a primary, and so can have lost no write.

    It is the run id and, once the server has been promoted, the replication id that it followed until then.
    """
    run_id = primary.about.get("run_id", "")
    followed = primary.info("replication").get("master_replid2", "").strip("0")
    return f"{run_id} after {followed}" if followed else run_id
