"""The incidents that operators report, each caused on real servers. A cause returns the servers for the inventory."""

import shutil
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from uuid import uuid4

from remedis.core.errors import Failure
from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.broken import BROKEN_GROUPS
from remedis.sandbox.broken_clusters import BROKEN_CLUSTERS
from remedis.sandbox.certificates import cert_expiring
from remedis.sandbox.incidents import fill, fragment, load_small_keys, send_all, start_shop
from remedis.sandbox.paged import CAUSES
from remedis.sandbox.servers import HOST, LocalServer, Sandbox, wait_until
from remedis.sandbox.troubled import TROUBLED_SERVERS
from remedis.sandbox.users import users_differ
from remedis.server.conf import join_words
from remedis.server.protocol import Command, pack

Servers = Sequence[LocalServer]
_JOB = b'{"body":"W1s0Ml0sIHt9LCB7fV0=","headers":{"task":"shop.send_mail","id":"%b"}}'


def writes_refused(sandbox: Sandbox) -> Servers:
    """Start a server whose data folder is gone, so that its snapshot fails and it refuses writes."""
    (folder := sandbox.folder / "data").mkdir()
    server = start_shop(sandbox, "save 1 1", join_words(["dir", str(folder)]))
    shutil.rmtree(folder)
    with suppress(Failure):
        server.call("SET", "order:last", 1)
    wait_until(lambda: server.client.info("persistence")["rdb_last_bgsave_status"] == "err", "its snapshot fails")
    return [server]


def clients_near_limit(sandbox: Sandbox) -> Servers:
    """Start a server with maxclients 100, connect 90 idle clients, and wait two seconds so that they show as idle."""
    server = start_shop(sandbox, "maxclients 100")
    for _ in range(90):
        _silent_client(sandbox, server, [("CLIENT", "SETNAME", "checkout")])
    time.sleep(2.1)  # idle times are in whole seconds
    return [server]


def client_buffer(sandbox: Sandbox) -> Servers:
    """Start a server with a client that never reads, and whose replies have piled up beyond 128 MB."""
    server = start_shop(sandbox, "maxmemory 200mb", "maxmemory-policy allkeys-lru")
    server.call("SET", "catalogue", b"x" * 2**20)
    # Redis 8.8 and Valkey 9 answer a GET without a copy of the value.
    read: Command = ("GETRANGE", "catalogue", 0, -1) if server.client.release.version >= (8,) else ("GET", "catalogue")
    _silent_client(sandbox, server, [("CLIENT", "SETNAME", "exporter"), *[read] * 170])
    wait_until(lambda: int(server.client.info("clients")["client_recent_max_output_buffer"]) > 2**27, "it has piled up")
    return [server]


def script_cache(sandbox: Sandbox) -> Servers:
    """Start a server, and fill its script cache with 20,000 scripts by SCRIPT LOAD.

    Since Redis 7.4, EVAL keeps only its last 500 scripts. SCRIPT LOAD has no such limit.
    """
    server = start_shop(sandbox)
    send_all(server, (("SCRIPT", "LOAD", f"return redis.call('GET', 'order:{n}')") for n in range(20_000)), 200)
    return [server]


def fragmentation(sandbox: Sandbox) -> Servers:
    """Start a server, and fragment its memory: write 300,000 strings, and delete four in five."""
    fragment(server := start_shop(sandbox), 300_000)
    return [server]


def family_without_ttl(sandbox: Sandbox) -> Servers:
    """Start a server with a Celery queue, and 30,000 `celery-task-meta-*` results that have no TTL."""
    server = _celery(sandbox)
    fill(server, ("MSET",), 30_000, lambda _: (f"celery-task-meta-{uuid4()}", '{"status":"SUCCESS","result":null}'))
    return [server]


def dead_group(sandbox: Sandbox) -> Servers:
    """Start a server with a stream of day-old entries, of which one consumer group has read none."""
    server = start_shop(sandbox)
    yesterday = int(time.time() - 86_400) * 1000
    send_all(server, (("XADD", "events", f"{yesterday + n}-0", "n", n) for n in range(5000)))
    server.call("XGROUP", "CREATE", "events", "old-indexer", 0)
    server.call("XGROUP", "CREATE", "events", "mailer", "$")
    return [server]


def orphan_pending(sandbox: Sandbox) -> Servers:
    """Start a server whose stream has been trimmed of entries that are still pending in a group."""
    server = start_shop(sandbox)
    server.call("XGROUP", "CREATE", "events", "mailer", "$", "MKSTREAM")
    for _ in range(30):
        server.client.pipeline([("XADD", "events", "*", "n", n) for n in range(1000)])
        server.call("XREADGROUP", "GROUP", "mailer", "worker-1", "STREAMS", "events", ">")
        server.call("XTRIM", "events", "MAXLEN", 150)
    return [server]


def dangling_members(sandbox: Sandbox) -> Servers:
    """Start a server with a set of key names, nine in ten of which do not exist."""
    server = start_shop(sandbox)
    fill(server, ("SADD", "tag:products"), 20_000, lambda number: (b"page:%d" % number,))
    load_small_keys(server, 2000, b"page:%d")
    return [server]


def eviction_risk(sandbox: Sandbox) -> Servers:
    """Start a server with a Celery queue, a maxmemory and the policy allkeys-lru, so that it may evict the queue."""
    return [_celery(sandbox, "maxmemory 100mb", "maxmemory-policy allkeys-lru")]


def resync_risk(sandbox: Sandbox) -> Servers:
    """Start a pair whose backlog and replica buffer are too small, and force two full resyncs."""
    primary = start_shop(sandbox, "client-output-buffer-limit replica 1mb 0 0", "repl-backlog-size 16kb")
    replica = sandbox.replica(primary, name="shop-replica")
    for _ in range(2):
        primary.call("SET", "report", b"x" * 4 * 2**20)
        primary.call("DEL", "report")
        wait_until(lambda: primary.call("WAIT", 1, 100), "the replica has synchronised again")
    return [primary, replica]


def no_masterauth(sandbox: Sandbox) -> Servers:
    """Start a primary and a replica with a password. The primary has no masterauth.

    If the sandbox has no password, it gets one.
    """
    sandbox.password = sandbox.password or "practice"
    primary = start_shop(sandbox, 'masterauth ""')
    return [primary, sandbox.replica(primary, name="shop-replica")]


def no_quorum(sandbox: Sandbox) -> Servers:
    """Start a pair with three Sentinels, and stop two of them."""
    primary = start_shop(sandbox)
    replica, sentinels = sandbox.replica(primary, name="shop-replica"), sandbox.sentinels(primary, "shop")
    for sentinel in sentinels[1:]:
        sentinel.stop()
    return [primary, replica, *sentinels]


def no_replica(sandbox: Sandbox) -> Servers:
    """Start a primary with three Sentinels, and a spare that has it as redis_replica_of but follows nobody."""
    primary = start_shop(sandbox)
    spare = sandbox.server(name="spare")
    spare.variables["redis_replica_of"] = primary.name
    return [primary, spare, *sandbox.sentinels(primary, "shop", replicas=0)]


def same_machine(sandbox: Sandbox) -> Servers:
    """Start a cluster whose inventory puts all three primaries on one machine."""
    nodes = sandbox.cluster(replicas=1)
    for node, machine in zip(nodes, "aaabcb", strict=True):
        node.put_on_machine(f"rack-{machine}")
    return nodes


def ghost_node(sandbox: Sandbox) -> Servers:
    """Start a cluster that still lists a stopped node without slots."""
    nodes, ghost = sandbox.cluster(), sandbox.cluster_node(name="ghost")
    sandbox.join([*nodes, ghost])
    wait_until(lambda: all(b"handshake" not in node.call("CLUSTER", "NODES") for node in nodes), "they know it")
    ghost.stop()
    wait_until(lambda: all(any(n.failing for n in read_nodes(node.client)) for node in nodes), "they miss it")
    return nodes


def kernel(sandbox: Sandbox) -> Servers:
    """Start a server with snapshots on and `disable-thp no`, so that this machine's kernel settings affect it."""
    return [start_shop(sandbox, "save 3600 1", "disable-thp no")]


INCIDENTS: dict[str, Callable[[Sandbox], Servers]] = {
    cause.__name__.replace("_", "-"): cause
    for cause in (
        *(writes_refused, clients_near_limit, client_buffer, script_cache, fragmentation, family_without_ttl),
        *(dead_group, orphan_pending, dangling_members, eviction_risk, resync_risk, no_masterauth, no_quorum),
        *(no_replica, same_machine, ghost_node, kernel, users_differ),
        *CAUSES,
        cert_expiring,
        *BROKEN_GROUPS,
        *BROKEN_CLUSTERS,
        *TROUBLED_SERVERS,
    )
}


def _celery(sandbox: Sandbox, *lines: str) -> LocalServer:
    """Start a server that looks like a Celery broker, with 3,000 jobs in its queue."""
    server = start_shop(sandbox, *lines)
    fill(server, ("LPUSH", "celery"), 3000, lambda _: (_JOB % str(uuid4()).encode(),))
    server.call("SADD", "_kombu.binding.celery", b"celery\x06\x16\x06\x16celery")
    return server


def _silent_client(sandbox: Sandbox, server: LocalServer, commands: Sequence[Command]) -> None:
    """Connect a client that sends these commands, never reads, and stays until the sandbox closes."""
    connection = sandbox.keep(socket.create_connection((HOST, server.port)))
    login: list[Command] = [("AUTH", server.password)] if server.password else []
    connection.sendall(pack([*login, *commands]))
