"""One set of keys, a primary with its replicas or a whole cluster, as a task sees it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import Any

from remedis.core.errors import CommandError, Failure
from remedis.inventory.host import Host
from remedis.keyspace.cluster import slot_of
from remedis.keyspace.routing import Router
from remedis.keyspace.scan import Page, scan_server
from remedis.keyspace.topology import Topology
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.protocol import Argument, Command
from remedis.server.scripts import ReadOnlyScript

_MOST_SCANS = 3  # of one primary, where SWAPDB spoils each


class ReadOnlyKeyspace:
    """Reads keys, each from its primary."""

    def __init__(self, router: Router) -> None:
        self.router = router
        self.fleet = router.fleet
        self.session = router.session
        self.is_cluster = router.is_cluster
        self.sentinels = router.sentinels

    @property
    def db(self) -> int:
        """The database that is in use."""
        return self.router.db

    @property
    def topology(self) -> Topology:
        """Its shards, each a primary with its replicas, as they were last read."""
        return self.router.topology

    @property
    def has_open_slots(self) -> bool:
        """Whether a slot was migrating or importing when the topology was last read."""
        return self.router.has_open_slots

    @property
    def primaries(self) -> Sequence[ReadOnlyServer]:
        """A connection to each shard's primary, in the order of `topology.shards`."""
        return self.router.primaries

    def server(self, host: Host) -> ReadOnlyServer:
        """Return the connection to one of its servers, and open it at the first call."""
        return self.router.server(host)

    def primary_of(self, key: bytes) -> ReadOnlyServer:
        """Return the connection to the primary that serves this key."""
        return self.router.primary_of(key)

    def use(self, db: int) -> None:
        """Reconnect to the database `db`, for all later commands. Raise NoSuchDatabase if it does not exist."""
        self.router.use(db)

    def offers(self, command: str) -> bool:
        """Return whether every primary knows a command, such as 'unlink'. Each is asked once, by COMMAND INFO."""
        return all(primary.offers(command) for primary in self.primaries)

    def allows_scripts(self) -> bool:
        """Return whether EVAL is allowed. The first call tries a script, and notes a refusal in the session."""
        if not self.router.scripts_tried:
            self.session.scripting &= self.primaries[0].attempt("EVAL", ReadOnlyScript(b"return 1"), 0) is not None
            self.router.scripts_tried = True
        return self.session.scripting

    def keeps_slots_apart(self, keys: Sequence[bytes]) -> bool:
        """Return whether all keys of a script or a transaction must be in one slot here, as in a cluster.

        A sharded endpoint poses as one server. So it is tested once, by a harmless command on two of `keys` that are in
        different slots, and the answer is kept in `session.sharded`. Without two such keys, the test is put off.
        """
        if self.is_cluster or self.session.sharded:
            return True
        pair = list({slot_of(key): key for key in keys}.values())[:2] if not self.router.slots_tried else []
        if len(pair) == 2:
            probe: Command = ("EVAL", ReadOnlyScript(b"return 1"), 2) if self.allows_scripts() else ("WATCH",)
            with closing(self.primaries[0].another_connection(self.db)) as server:
                (reply,) = Server(server.link).pipeline([(*probe, *pair)], allow=("CROSSSLOT", "ERR", "NOPERM"))
            self.session.sharded = "CROSSSLOT" in str(reply)
            self.router.slots_tried = True
        return self.session.sharded

    def call(self, *command: Argument) -> Any:
        """Send a command to its key's primary, and return the reply. An EXISTS across slots is sent key by key."""
        try:
            return self.pipeline([command])[0]
        except CommandError as refusal:
            if refusal.code != "CROSSSLOT" or command[0] != "EXISTS":
                raise
            return sum(self.pipeline([("EXISTS", key) for key in command[1:]]))

    def pipeline(self, commands: Sequence[Command], allow: Collection[str] = ()) -> list[Any]:
        """Send each command to its key's primary, and return the replies in the order of the commands.

        An error reply raises, unless its code is in `allow`: then it is returned as an ErrorReply.
        """
        return self.router.route(
            commands, allow, lambda server, batch, codes: self._view(server).pipeline(batch, codes)
        )

    def each(
        self, prefix: Command, keys: Sequence[bytes], suffix: Command = (), allow: Collection[str] = ()
    ) -> list[Any]:
        """Send `*prefix, key, *suffix` for each key to its primary, and return the replies in the order of the keys.

        An error reply raises, unless its code is in `allow`: then it is returned as an ErrorReply.
        """
        if self.is_cluster:
            return self.pipeline([(*prefix, key, *suffix) for key in keys], allow)
        return self._view(self.primaries[0]).each(prefix, keys, suffix, allow)

    def unlink(self, *keys: bytes) -> Command:
        """Return an UNLINK command for the keys, without sending it, or DEL where UNLINK is renamed away.

        DEL blocks the server, so empty big keys first.
        """
        return ("UNLINK" if self.offers("unlink") else "DEL", *keys)

    def expiries(self, keys: Sequence[bytes]) -> list[int | None]:
        """Return when each key expires, in milliseconds since 1970, or None if it has no TTL or does not exist."""
        if self.offers("pexpiretime"):
            return [at if at > 0 else None for at in self.each(("PEXPIRETIME",), keys)]
        now = self.primaries[0].now_ms()
        return [now + left if left >= 0 else None for left in self.each(("PTTL",), keys)]

    def scan(self, match: bytes, limit: int = 4096, position: Sequence[int] = ()) -> Iterator[Page]:
        """Yield the keys that match a glob, a page for each SCAN, on one primary after another. A key may come twice.

        `limit` is the highest COUNT to use. To resume a scan, pass the `position` of an earlier page.
        Each page also has the progress so far. After a SWAPDB, a primary's scan starts again.
        """
        self.router.scans += 1
        sizes = [int(primary.call("DBSIZE")) for primary in self.primaries]
        first, start, visited_before = position or (0, 0, 0)
        for index, primary in enumerate(self.primaries[first:], first):
            pages = scan_server if self.is_cluster else _scan_through_swaps  # a cluster has no SWAPDB
            for keys, visited, cursor in pages(primary, match, limit, start):
                here = min(visited_before + visited, sizes[index])
                after = (index, cursor, here) if cursor else (index + 1, 0, 0)
                yield Page(keys, sum(sizes[:index]) + here, sum(sizes), after)
            start = visited_before = 0

    def databases(self) -> dict[int, int]:
        """Return {database number: number of keys}, summed over the primaries, for each database that holds keys."""
        keys: Counter[int] = Counter()
        for primary in self.primaries:
            keys.update({db: int(fields["keys"]) for db, fields in primary.databases().items()})
        return dict(sorted(keys.items()))

    def await_replicas(self) -> None:
        """Wait until the replicas have this session's writes and an earlier run's, so no failover can undo them.

        Raise TransientError if a replica does not confirm them in time.
        """
        self.router.await_replicas()

    def _view(self, server: ReadOnlyServer) -> ReadOnlyServer:
        """Return `server` unchanged, so that commands go through a read-only connection. `Keyspace` overrides this."""
        return server


class Keyspace(ReadOnlyKeyspace):
    """Reads and writes keys, each on its primary."""

    def writable(self, server: ReadOnlyServer) -> Server:
        """Return a connection that can write, on the same link."""
        return Server(server.link)

    def _view(self, server: ReadOnlyServer) -> Server:
        """Return a writable connection on the link of `server`, so that this keyspace's commands may write."""
        return self.writable(server)


# Where keys can be read: a whole keyspace, or one of its servers.
Readable = ReadOnlyKeyspace | ReadOnlyServer


def _scan_through_swaps(
    server: ReadOnlyServer, match: bytes, limit: int, start: int
) -> Iterator[tuple[list[bytes], int, int]]:
    """Scan a server from the cursor `start`, and yield (keys, about how many were visited, cursor) for each SCAN.

    If a SWAPDB ran meanwhile, the cursor was meaningless, so scan again from 0. Raise Failure after three scans.
    `match` is the glob, and `limit` the highest COUNT to use.
    """
    swaps = server.command_calls().get("swapdb", 0)
    for _ in range(_MOST_SCANS):
        yield from scan_server(server, match, limit, start)
        before, swaps = swaps, server.command_calls().get("swapdb", 0)
        if swaps <= before:
            return
        start = 0
    raise Failure(f"{server.endpoint.address} keeps getting SWAPDB, so no scan is sure to have seen all keys")
