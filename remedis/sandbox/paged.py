"""The incidents that page an operator at night, each caused on real servers. Some go on until the sandbox closes."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from remedis.sandbox.incidents import fill, send_all, start_shop
from remedis.sandbox.servers import HOST, LocalServer, Sandbox, wait_until
from remedis.server.info import as_dict
from remedis.server.protocol import Command, pack

Servers = Sequence[LocalServer]
_LOAD_WITH_TTL = """
for n = ARGV[2], ARGV[3] do
  redis.call('SET', ARGV[1] .. n, ARGV[4])
  redis.call('PEXPIREAT', ARGV[1] .. n, string.format('%.0f', ARGV[5] + n * ARGV[6]))
end
"""


def keep_sending(
    sandbox: Sandbox, server: LocalServer, name: str, commands: Sequence[Command], pause: float = 0
) -> None:
    """Start a client called `name` that repeats these commands, until the server or the sandbox ends.

    It runs in a thread, and waits `pause` seconds between rounds.
    """
    connection = sandbox.keep(socket.create_connection((HOST, server.port)))
    connection.sendall(pack([*_login(server, name), ("CLIENT", "REPLY", "OFF")]))
    # It asks for no replies, so that a slow machine spends its time in the server and not in this client.
    requests = pack([("CLIENT", "REPLY", "OFF"), *commands, ("CLIENT", "REPLY", "ON")])

    def send() -> None:
        """Send the commands again after each reply and a pause, until the connection ends."""
        with suppress(OSError):
            connection.sendall(requests)
            while connection.recv(2**16):
                time.sleep(pause)
                connection.sendall(requests)

    threading.Thread(target=send, daemon=True).start()


def load_with_ttl(server: LocalServer, prefix: str, count: int, size: int, ttl: float, apart: float = 0) -> None:
    """Write `count` strings of `size` bytes, each named `prefix` and its number.

    The first expires in `ttl` seconds, and each next one `apart` seconds later.
    """
    first = server.client.now_ms() + int(ttl * 1000)
    batches = ((start, min(count, start + 250) - 1) for start in range(0, count, 250))
    send_all(
        server,
        (("EVAL", _LOAD_WITH_TTL, 0, prefix, *span, b"x" * size, first, int(apart * 1000)) for span in batches),
        20,
    )


def saturated(sandbox: Sandbox) -> Servers:
    """Start a server that two clients keep busy with SMEMBERS, while a third sends GETs."""
    server = start_shop(sandbox)
    for number in range(20):
        fill(server, ("SADD", f"followers:{number}"), 5000, lambda member: (b"user:%d" % member,))
    for _ in range(2):  # so that the server has work while one of them waits for its turn
        keep_sending(sandbox, server, "feed-builder", [("SMEMBERS", f"followers:{number}") for number in range(20)])
    keep_sending(sandbox, server, "checkout", [("GET", f"order:{number}") for number in range(50)], 0.01)
    return [server]


def connection_storm(sandbox: Sandbox) -> Servers:
    """Start a server, and a client that opens up to 600 short connections a second while it runs."""
    server = start_shop(sandbox)
    request = pack([*_login(server, "price-widget"), ("GET", "order:1"), ("QUIT",)])

    def connect() -> None:
        """Open 20 connections at a time, each for one GET, at up to 600 a second, until the server ends."""
        with suppress(OSError):
            while server.process and server.process.poll() is None:
                started = time.monotonic()
                connections = [socket.create_connection((HOST, server.port)) for _ in range(20)]
                for connection in connections:
                    connection.sendall(request)
                for connection in connections:
                    with connection:
                        while connection.recv(2**16):
                            pass
                time.sleep(max(0, started + 20 / 600 - time.monotonic()))

    threading.Thread(target=connect, daemon=True).start()
    return [server]


def expiry_wave(sandbox: Sandbox, keys: int = 200_000) -> Servers:
    """Start a server with `keys` small strings that all expire at the same moment, in an hour."""
    load_with_ttl(server := start_shop(sandbox), "price:", keys, 10, 3600)
    return [server]


def long_ttl(sandbox: Sandbox) -> Servers:
    """Start a server whose memory is mostly keys with a TTL of a month."""
    load_with_ttl(server := start_shop(sandbox, "maxmemory 32mb"), "stat:", 10_000, 2000, 29 * 86_400, 8)
    return [server]


def evicting(sandbox: Sandbox) -> Servers:
    """Start a small cache, and write more to it than it can hold."""
    server = start_shop(sandbox, "maxmemory 8mb", "maxmemory-policy allkeys-lru")
    send_all(server, (("SET", f"page:{number}", b"x" * 2000) for number in range(15_000)), 50)
    return [server]


def errors(sandbox: Sandbox) -> Servers:
    """Start a server that has refused 1,000 writes with OOM, and takes writes again."""
    server = start_shop(sandbox)
    server.call("CONFIG", "SET", "maxmemory", 1)
    server.client.pipeline([("SET", f"order:{number}", 1) for number in range(500, 1500)], allow=("OOM",))
    server.call("CONFIG", "SET", "maxmemory", 0)
    return [server]


def restarted(sandbox: Sandbox) -> Servers:
    """Start a server with keys, kill it without a save, and start it again."""
    (server := start_shop(sandbox)).restart()
    return [server]


def failed_over(sandbox: Sandbox) -> Servers:
    """Start a pair whose Sentinel has promoted the replica, with the old primary back as a replica."""
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-replica")
    sentinel = sandbox.sentinel(primary, "shop", name="sentinel")
    sentinel.variables["redis_sentinel_master"] = "shop"
    primary.stop()
    wait_until(lambda: _has_switched(sentinel, replica), "Sentinel has promoted the replica")
    primary.start()
    primary.call("REPLICAOF", HOST, replica.port)  # as Sentinel would, some seconds later
    wait_until(lambda: primary.client.info("replication")["master_link_status"] == "up", "the old primary follows")
    return [primary, replica, sentinel]


def no_password(sandbox: Sandbox) -> Servers:
    """Start a server with no password and protected-mode off. The sandbox's own password is cleared.

    A sandbox never listens beyond the loopback, so doctor gives this one a note and no warning.
    """
    sandbox.password = None
    return [start_shop(sandbox, "protected-mode no")]


def no_maxmemory(sandbox: Sandbox) -> Servers:
    """Start a server that holds 160 strings of 500 KB, and has no maxmemory."""
    server = start_shop(sandbox)
    send_all(server, (("SETRANGE", f"image:{number}", 500_000, "x") for number in range(160)), 10)
    return [server]


def no_persistence(sandbox: Sandbox) -> Servers:
    """Start a primary that saves nothing, with a replica."""
    primary = start_shop(sandbox)
    return [primary, sandbox.replica(primary, name="shop-replica")]


CAUSES: tuple[Callable[[Sandbox], Servers], ...] = (
    *(saturated, connection_storm, expiry_wave, long_ttl, evicting, errors, restarted, failed_over),
    *(no_password, no_maxmemory, no_persistence),
)


def _has_switched(sentinel: LocalServer, replica: LocalServer) -> bool:
    """Return whether a Sentinel names this replica as the primary, and has ended its failover."""
    state = as_dict(sentinel.call("SENTINEL", "MASTER", "shop"))
    return int(state["port"]) == replica.port and b"failover" not in state["flags"]


def _login(server: LocalServer, name: str) -> list[Command]:
    """Return the commands that log a client in and give it a name."""
    login: list[Command] = [("AUTH", server.password)] if server.password else []
    return [*login, ("CLIENT", "SETNAME", name)]
