"""One set of keys: a primary with its replicas, or a whole cluster."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from remedis.errors import Disrupted, Failure, Refused
from remedis.fleet.cluster import SLOTS, read_nodes, slot_of
from remedis.fleet.fleet import Fleet
from remedis.fleet.host import Host
from remedis.fleet.members import Member
from remedis.fleet.replication import ReplicaConfirmation
from remedis.fleet.topology import Surveyor
from remedis.server.commands import key_of
from remedis.server.connection import Server, Session
from remedis.server.protocol import Argument, Command, ErrorReply
from remedis.server.scripts import ReadOnlyScript

_REDIRECTS = ("MOVED", "ASK")
_MAX_REDIRECTS = 5


@dataclass(frozen=True, slots=True)
class Page:
    """Keys from one SCAN, and an estimate of how far the scan has come."""

    keys: list[bytes]
    scanned: int
    total: int


class Keyspace:
    """Sends each command to the primary of its key, and follows the cluster's redirections."""

    def __init__(
        self,
        members: Sequence[Member],
        fleet: Fleet,
        session: Session,
        db: int = 0,
        only: Host | None = None,
        served_only: bool = False,
    ) -> None:
        """With `only`, it is that host's shard alone, whatever becomes of the others."""
        self._only = only
        self.fleet = fleet
        self.session = session
        self.db = db
        self.is_cluster = bool(members[0].nodes)
        self.sentinels = [sentinel for member in members for sentinel in member.sentinels]
        self._scripts_tried = False
        self._surveyor = Surveyor(members, fleet, session, served_only)
        self._servers: dict[str, Server] = {}
        self._replication: dict[Server, ReplicaConfirmation] = {}
        self.fingerprint: object = None
        self.use(db)

    def use(self, db: int) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        self.db = db
        try:
            self.refresh()
        except Refused as refusal:
            if "DB index" in refusal.reply or "cluster mode" in refusal.reply:
                raise Failure(f"there is no database {db} here; choose another with --db") from None
            raise

    def refresh(self) -> None:
        """Look again. `fingerprint` changes when keys may have moved, or writes may have been lost."""
        layout = self._surveyor.survey()
        if self._only and len(layout.shards) > 1:
            layout.shards = [layout.shard_of(self._only)]
        for name, server in list(self._servers.items()):
            try:
                server.call("INFO", "server")
            except Failure:
                server.close()
                del self._servers[name]
        primaries = [self.server(shard.primary) for shard in layout.shards]
        self._owners = primaries[:1] * SLOTS
        self.has_open_slots = False
        for shard, primary in zip(layout.shards, primaries, strict=True):
            if shard.node:
                (own,) = (node for node in read_nodes(primary) if "myself" in node.flags)
                if shard.node.ranges and not own.is_primary:
                    raise Disrupted(f"{shard.primary.name} has become a replica")
                self.has_open_slots |= bool(own.migrating or own.importing)
                for first, last in shard.node.ranges:
                    self._owners[first : last + 1] = [primary] * (last - first + 1)
        self.layout, self.primaries = layout, primaries
        self._replication.clear()
        self.fingerprint = [
            (primary.about.get("run_id"), shard.node and shard.node.ranges)
            for shard, primary in zip(layout.shards, primaries, strict=True)
        ]

    def server(self, host: Host) -> Server:
        if host.name not in self._servers:
            self._servers[host.name] = self.session.connect(host.endpoint, self.db)
        return self._servers[host.name]

    def primary_of(self, key: bytes) -> Server:
        return self._owners[slot_of(key) if self.is_cluster else 0]

    def offers(self, command: str) -> bool:
        return all(primary.offers(command) for primary in self.primaries)

    def allows_scripts(self) -> bool:
        if not self._scripts_tried:
            self.session.scripting &= self.primaries[0].attempt("EVAL", ReadOnlyScript(b"return 1"), 0) is not None
            self._scripts_tried = True
        return self.session.scripting

    def call(self, *command: Argument) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command], allow: Collection[str] = ()) -> list[Any]:
        if not self.is_cluster:
            return self.primaries[0].pipeline(commands, allow)
        replies: list[Any] = [None] * len(commands)
        pending = [(index, self.primary_of(key_of(command)), False) for index, command in enumerate(commands)]
        for _ in range(_MAX_REDIRECTS):
            by_route: dict[tuple[Server, bool], list[int]] = {}
            for index, server, asking in pending:
                by_route.setdefault((server, asking), []).append(index)
            pending = []
            for (server, asking), indexes in by_route.items():
                batch = [commands[index] for index in indexes]
                if asking:
                    batch = [part for command in batch for part in (("ASKING",), command)]
                answers = server.pipeline(batch, (*allow, *_REDIRECTS))
                for index, answer in zip(indexes, answers[1::2] if asking else answers, strict=True):
                    replies[index] = answer
                    # A redirected command has not run, so sending it on repeats nothing.
                    if isinstance(answer, ErrorReply) and answer.code in _REDIRECTS:
                        pending.append((index, *self.follow(answer)))
            if not pending:
                return replies
        raise Disrupted("the cluster's nodes keep redirecting to each other")

    def each(
        self, prefix: Command, keys: Sequence[bytes], suffix: Command = (), allow: Collection[str] = ()
    ) -> list[Any]:
        if self.is_cluster:
            return self.pipeline([(*prefix, key, *suffix) for key in keys], allow)
        return self.primaries[0].each(prefix, keys, suffix, allow)

    def unlink(self, *keys: bytes) -> Command:
        """DEL stands in only where UNLINK is renamed away, and callers then empty big keys first."""
        return ("UNLINK" if self.offers("unlink") else "DEL", *keys)

    def expiries(self, keys: Sequence[bytes]) -> list[int | None]:
        """When each key expires, in milliseconds since 1970."""
        if self.offers("pexpiretime"):
            return [at if at > 0 else None for at in self.each(("PEXPIRETIME",), keys)]
        now = self.primaries[0].now_ms()
        return [now + left if left >= 0 else None for left in self.each(("PTTL",), keys)]

    def follow(self, redirect: ErrorReply) -> tuple[Server, bool]:
        """The server that a MOVED or an ASK names, and whether it needs ASKING."""
        _, slot, address = str(redirect).split()
        host, _, port = address.rpartition(":")
        witness = self.layout.witness
        known = (node.id for node in witness.nodes if host in (node.host, node.hostname) and node.port == int(port))
        node_id = next(known, None)
        found = self.layout.hosts_by_id[node_id] if node_id else self.fleet.locate(witness.host, host, int(port))
        server = self.server(found)
        if redirect.code == "MOVED":
            self._owners[int(slot)] = server
        return server, redirect.code == "ASK"

    def scan(self, match: bytes, limit: int = 4096) -> Iterator[Page]:
        """Every key that matches, a page at a time; a key may come twice."""
        sizes = [int(primary.call("DBSIZE")) for primary in self.primaries]
        done = 0
        for primary, keys_here in zip(self.primaries, sizes, strict=True):
            for keys, visited in scan_server(primary, match, limit):
                yield Page(keys, done + min(visited, keys_here), sum(sizes))
            done += keys_here

    def await_replicas(self) -> None:
        """Return once a failover can no longer undo what this session has written, or an earlier run."""
        for shard, primary in zip(self.layout.shards, self.primaries, strict=True):
            if primary not in self._replication:
                self._replication[primary] = ReplicaConfirmation(primary, [self.server(h) for h in shard.replicas])
            self._replication[primary].wait()


def scan_server(server: Server, match: bytes, limit: int) -> Iterator[tuple[list[bytes], int]]:
    """Pages of one server's keys, each with about how many keys have been visited so far."""
    batches = server.session.batches(limit=limit)
    count, visited = batches.size, 0
    reply = server.ask_ahead("SCAN", 0, "MATCH", match, "COUNT", count)
    while True:
        with batches.step() as step:
            cursor, keys = reply()
            step.seconds = server.spent  # it was sent ahead, and may have been read during other work
        visited += count
        if cursor != b"0":
            count = batches.size
            reply = server.ask_ahead("SCAN", cursor, "MATCH", match, "COUNT", count)
        yield keys, visited
        if cursor == b"0":
            return
