"""Fleets whose roles can change, and a client that counts the writes which they acknowledge."""

import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
import redis

from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.proxy import Proxy
from tests.support.servers import client

# RedisCluster raises AttributeError when it is sent to a node that it has not heard of.
_LOOK_AGAIN = (redis.RedisError, redis.exceptions.RedisClusterException, StopIteration, AttributeError)


class Supervisor:
    """Restarts a server when its restart command leaves a file, as systemd would: SIGTERM, and a new start."""

    def __init__(self, servers):
        self.restarts = []
        self.before_restart = lambda: None
        self.signal = signal.SIGTERM
        self._servers, self._stopping = servers, threading.Event()
        for server in servers:
            flag = server.folder / "restart"
            server.variables["redis_restart_command"] = f"touch {flag}; while [ -e {flag} ]; do sleep 0.02; done"
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _watch(self):
        while not self._stopping.wait(0.02):
            for server in self._servers:
                if (flag := server.folder / "restart").exists():
                    self.restarts.append(server.name)
                    self.before_restart()
                    os.kill(server.process.pid, self.signal)
                    server.process.wait()
                    server.start()
                    flag.unlink()


class Fleet:
    """A plain group, one under Sentinel, or a cluster. Its first server starts as a primary."""

    def __init__(self, sandbox, kind, replicas=1, lines=()):
        self.sandbox, self.kind, self.sentinels = sandbox, kind, []
        if kind == "cluster":
            self.servers = sandbox.cluster(*lines, replicas=replicas)
        else:
            primary = sandbox.server(*lines, name="cache-1")
            self.servers = [
                primary,
                *(sandbox.replica(primary, *lines, name=f"cache-{n + 2}") for n in range(replicas)),
            ]
        if kind == "sentinel":
            self.sentinels = sandbox.sentinels(self.servers[0], "cache", replicas)
            for sentinel in self.sentinels:  # a busy test machine must not set off a failover
                sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 20_000)
        self.replica = self.servers[3 if kind == "cluster" else 1] if replicas else None

    def words(self, task, *flags):
        inventory = self.sandbox.inventory(True, servers=self.servers, sentinels=self.sentinels)
        return [task, "-i", inventory, "--yes", "--json", *flags]

    def run(self, task, *flags):
        return remedis(*self.words(task, *flags))

    def primaries(self):
        return [server.name for server in self.servers if client(server).info("replication")["role"] == "master"]

    def connect(self):
        """As an application would."""
        first = self.servers[0]
        if self.kind == "cluster":
            nodes = [redis.cluster.ClusterNode("127.0.0.1", server.port) for server in self.servers]
            return redis.RedisCluster(startup_nodes=nodes, password=first.password, protocol=2)
        if self.kind == "sentinel":
            ports = (self._named_primary(sentinel) for sentinel in self.sentinels)
            port = next(filter(None, ports))
            return client(next(server for server in self.servers if server.port == port))
        return next(filter(_is_primary, map(client, self.servers)))

    def _named_primary(self, sentinel):
        with suppress(redis.RedisError):
            return client(sentinel).sentinel_get_master_addr_by_name("cache", True)[1]


def program_of(release):
    """Return the server in REMEDIS_MATRIX that has this word in its path, or skip the test."""
    programs = os.environ.get("REMEDIS_MATRIX", "").split(os.pathsep)
    return next((path for path in programs if release in path), None) or pytest.skip(f"needs {release}")


@contextmanager
def forwarded(servers):
    """List each server by the port of a proxy in front of it, and yield those."""
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(server)) for server in servers]
        for server, proxy in zip(servers, proxies, strict=True):
            server.variables["redis_port"] = proxy.port
        yield proxies


def _is_primary(connection):
    with suppress(redis.RedisError):
        return connection.info("replication")["role"] == "master"


class Writer:
    """Adds numbers to a few sets, and remembers those that were acknowledged."""

    KEYS = ("{a}written", "{b}written", "{c}written")

    def __init__(self, fleet):
        self.acknowledged, self.longest_wait = set(), 0.0
        self._fleet, self._stopping = fleet, threading.Event()
        self._thread = threading.Thread(target=self._write)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._thread.start()
        self.await_more()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def await_more(self, seconds=30):
        goal = len(self.acknowledged) + 30
        wait_until(lambda: len(self.acknowledged) >= goal, "writes are acknowledged", seconds)

    def lost(self):
        acknowledged, connection = self.acknowledged.copy(), self._fleet.connect()  # the writer may go on meanwhile
        return acknowledged - {int(number) for key in self.KEYS for number in connection.smembers(key)}

    def _write(self):
        connection, number, last = None, 0, time.monotonic()
        while not self._stopping.wait(0.001):
            number += 1
            try:
                connection = connection or self._fleet.connect()
                connection.sadd(self.KEYS[number % 3], number)
            except _LOOK_AGAIN:
                connection = None
                continue
            self.acknowledged.add(number)
            self.longest_wait, last = max(self.longest_wait, time.monotonic() - last), time.monotonic()


def _for_failover(sandbox):
    fleet = Fleet(sandbox, "plain")
    return fleet, ["--to", fleet.replica.name]


def _for_add_node(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(sandbox.server(name="spare"))
    return fleet, ["--replica-of", "cache-1"]


def _for_users(sandbox):
    fleet = Fleet(sandbox, "plain", lines=["user app on >old-Pw ~* +get", "user stray on >old-Pw"])
    for server in fleet.servers:
        server.variables["redis_users"] = {"app": {"passwords": ["new-Pw"], "rules": "~app:* +@read"}}
    return fleet, []


def _for_rotate(sandbox):
    fleet = Fleet(sandbox, "plain")
    for server in fleet.servers:
        server.variables |= {"redis_password": "new-Pw", "redis_old_password": server.password}
    return fleet, []


def _for_remove_node(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    return fleet, ["--node", "node-3", "--limit", "node-1"]


def _for_repair(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(sandbox.server(f"replicaof 127.0.0.1 {sandbox.free_port()}", name="orphan"))
    return fleet, []


# For each task that changes roles: a fleet with work to do, and the flags that do it.
ROLE_SCENARIOS = {
    "failover": _for_failover,
    "restart": lambda sandbox: (Fleet(sandbox, "plain"), []),
    "add-node": _for_add_node,
    "users": _for_users,
    "rotate": _for_rotate,
    "remove-node": _for_remove_node,
    "repair": _for_repair,
}
