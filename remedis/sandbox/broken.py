"""Plain and Sentinel groups that are broken. A cause returns the servers for the inventory."""

from collections.abc import Callable, Sequence

from remedis.sandbox.incidents import fill, start_shop
from remedis.sandbox.servers import HOST, LocalServer, Sandbox, wait_until
from remedis.server.info import as_dict

Servers = Sequence[LocalServer]


def no_primary(sandbox: Sandbox) -> Servers:
    """Start a primary with two replicas, and stop it after a write that only the second replica has received."""
    primary, behind, _ = servers = _group(sandbox)
    behind.call("REPLICAOF", HOST, sandbox.free_port())
    primary.call("SET", "order:last", "paid")
    await_replicas(primary, servers[2:])
    primary.stop()
    behind.call("REPLICAOF", HOST, primary.port)
    _await_no_link(servers[1:])
    return servers


def split_brain(sandbox: Sandbox) -> Servers:
    """Start a primary with two replicas, make one replica a second primary, and write conflicting data to both."""
    primary, _, stray = servers = _group(sandbox)
    stray.call("REPLICAOF", "NO", "ONE")
    primary.call("MSET", "order:1", "shipped", "order:900", "paid")
    stray.call("MSET", "order:1", "cancelled", "order:901", "paid")
    fill(stray, ("RPUSH", "refunds"), 2000, lambda number: (b"order:%d" % number,))
    return servers


def orphan_replica(sandbox: Sandbox) -> Servers:
    """Start a primary with two replicas, and point one at an address where nothing listens."""
    servers = _group(sandbox)
    servers[2].call("REPLICAOF", HOST, sandbox.free_port())
    return servers


def replica_diverged(sandbox: Sandbox) -> Servers:
    """Start a group in which one replica has rejected a command of its primary, after a stray write to that key."""
    primary, replica, _ = servers = _group(sandbox)
    replica.call("CONFIG", "SET", "replica-read-only", "no")
    replica.call("SET", "refunds", "none")
    replica.call("CONFIG", "SET", "replica-read-only", "yes")
    primary.call("RPUSH", "refunds", "order:1")
    await_replicas(primary, servers[1:])
    return servers


def stale_sentinels(sandbox: Sandbox) -> Servers:
    """Start a pair with three Sentinels, and replace one three times, so that the others remember three dead ones."""
    servers, sentinels = watched_group(sandbox)
    for known in (3, 4, 5):
        sentinels.pop().stop()
        sandbox.servers.pop()
        sentinels.append(sandbox.sentinel(servers[0], "shop", 1, 2, "sentinel-3"))
        wait_until(lambda: {_entries(each, "SENTINELS") for each in sentinels[:2]} == {known}, "they have met")  # noqa: B023
    sentinels[2].variables["redis_sentinel_master"] = "shop"
    wait_until(lambda: {_entries(each, "SENTINELS", b"s_down") for each in sentinels[:2]} == {3}, "three are missed")
    wait_until(lambda: _entries(sentinels[2], "SENTINELS") == 2, "the new one knows the others")
    return [*servers, *sentinels]


def sentinel_blind(sandbox: Sandbox) -> Servers:
    """Start a pair with Sentinels, and change the servers' password, so that the Sentinels cannot log in.

    The sandbox's password changes too. Return the servers and the Sentinels, once those have had no valid reply for six
    seconds.
    """
    servers, sentinels = watched_group(sandbox)
    sandbox.password = f"new-{sandbox.password or 'practice'}"
    for server in reversed(servers):  # the replica first, so that no Sentinel can promote it
        server.client.pipeline([("CONFIG", "SET", name, sandbox.password) for name in ("masterauth", "requirepass")])
        server.client.pipeline([("CLIENT", "KILL", "TYPE", kind) for kind in ("normal", "pubsub")])
        server.password = sandbox.password

    def is_blind(sentinel: LocalServer) -> bool:
        """Return whether a Sentinel has had no valid reply to PING from the primary for six seconds."""
        return int(as_dict(sentinel.call("SENTINEL", "MASTER", "shop"))["last-ok-ping-reply"]) > 6000

    wait_until(lambda: all(map(is_blind, sentinels)), "the Sentinels miss the primary")
    return [*servers, *sentinels]


BROKEN_GROUPS: list[Callable[[Sandbox], Servers]] = [
    *(no_primary, split_brain, orphan_replica, replica_diverged, stale_sentinels, sentinel_blind)
]


def watched_group(sandbox: Sandbox, *lines: str) -> tuple[list[LocalServer], list[LocalServer]]:
    """Start a primary and a replica with these config lines, and three Sentinels. Return the pair and the Sentinels."""
    primary = start_shop(sandbox, *lines)
    servers = [primary, sandbox.replica(primary, *lines, name="shop-b")]
    for sentinel in (sentinels := sandbox.sentinels(primary, "shop")):  # a busy machine must not set off a failover
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 6000)
    return servers, sentinels


def await_replicas(primary: LocalServer, replicas: Servers) -> None:
    """Wait until the replicas have reached the offset that the primary has now."""

    def offset(server: LocalServer) -> int:
        """Return a server's replication offset, from its INFO."""
        return int(server.client.info("replication")["master_repl_offset"])

    head = offset(primary)
    wait_until(lambda: all(offset(replica) >= head for replica in replicas), "the replicas have caught up")


def _group(sandbox: Sandbox) -> list[LocalServer]:
    """Start the shop server with its keys and two replicas, and return all three, the primary first."""
    primary = start_shop(sandbox)
    return [primary, *(sandbox.replica(primary, name=f"shop-{letter}") for letter in "bc")]


def _await_no_link(replicas: Servers) -> None:
    """Wait until each of these replicas has noticed that its link is down."""

    def is_cut_off(replica: LocalServer) -> bool:
        """Return whether a replica's INFO shows its link to the primary as down."""
        return replica.client.info("replication")["master_link_status"] == "down"

    wait_until(lambda: all(map(is_cut_off, replicas)), "the replicas miss their primary")


def _entries(sentinel: LocalServer, kind: str, flag: bytes = b"") -> int:
    """Return how many entries in the reply to `SENTINEL kind shop` have this flag. An empty flag counts all."""
    return sum(flag in as_dict(entry)["flags"] for entry in sentinel.call("SENTINEL", kind, "shop"))
