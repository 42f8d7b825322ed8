"""Builds the group that a case of the Set-ups generator describes, and looks at it through redis-py."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from remedis.sandbox.servers import find_server, wait_until
from tests.support.sshd import Sshd
from tests.support.tls import Authority

SERVICE = "cache"
_PASSWORD = "s3cret-Pw"
_ALL_RIGHTS = "~* &* +@all"
# Lines for every server of the group.
_LINES = {
    "aof": ["appendonly yes"],
    "snapshots": ["save 3600 1"],
    "small backlog": ["repl-backlog-size 16kb"],
    "sync from disk": ["repl-diskless-sync no"],
    "writable replicas": ["replica-read-only no"],
    "min-replicas": ["min-replicas-to-write 1"],
    "config renamed": ["rename-command CONFIG hidden"],
    "no stale data": ["replica-serve-stale-data no"],
    "lru cache": ["maxmemory 200mb", "maxmemory-policy allkeys-lru"],
}
# Lines for the last replica alone.
_LAST_REPLICA = {
    "priorities": ["replica-priority 50"],
    "never promoted": ["replica-priority 0"],
    "unannounced replica": ["replica-announced no", "replica-priority 10"],
    "small replica": ["maxmemory 1", "maxmemory-policy allkeys-random"],
}


def program_of(release):
    """Return the server of this name in REMEDIS_MATRIX, or else the one that the tests use."""
    return next(
        (path for path in os.environ.get("REMEDIS_MATRIX", "").split(os.pathsep) if release in path), find_server()
    )


class Node:
    """One server or Sentinel."""

    def __init__(self, name, folder, place, program, login):
        folder.mkdir()
        self.name, self.folder, self.place, self.program = name, folder, place, program
        self.login = login
        self.arguments = []
        self.variables = {}
        self.process = None

    def client(self, **options):
        address, port = self.place[:2]
        options = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": 30, **self.login, **options}
        options["driver_info"] = None  # looking up its own version costs redis-py more than connecting
        if options.get("ssl") and not options.get("password"):
            # Without a first request, redis-py takes the session tickets of TLS 1.3 for a stray reply.
            options["client_name"] = "test"
        return redis.Redis(address, port, **options)

    @cached_property
    def observer(self):
        """The test's own client. It connects again after a restart."""
        return self.client()

    def call(self, *command):
        return self.observer.execute_command(*command)

    def info(self, section):
        return self.observer.info(section)

    def start(self):
        command = [*self.place.launcher, self.program, self.folder / "redis.conf", *self.arguments]
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], stdout=log, stderr=log)

    def await_start(self):
        until(lambda: self.process.poll() is not None or self.info("server"), f"{self.name} answers")
        assert self.process.poll() is None, (self.folder / "server.log").read_text()[-500:]

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait()


def until(condition, what, seconds=60):
    def holds():
        with suppress(redis.RedisError, KeyError):
            if condition():
                return True
        time.sleep(0.08)  # many set-ups share the machine
        return False

    wait_until(holds, what, seconds)


class Group(ExitStack):
    """The servers, their Sentinels, an inventory of them, and a supervisor that restarts them on demand."""

    def __init__(self, setup, quirks, folder, network):
        super().__init__()
        self.kind, self.quirks = setup["kind"], quirks
        self.servers, self.sentinels, self.spare = [], [], None
        self._setup, self._folder, self._network = setup, folder, network
        self._tls = Authority(folder / "tls") if "tls" in quirks or network.has_machines else None
        self._by_name = "host names" in quirks and not network.has_machines
        self._has_password = "password" in quirks or "acl file" in quirks
        self._stopping = threading.Event()

    def build(self):
        shards = 3 if self.kind == "cluster" else 1
        for _ in range(shards):
            self.servers.append(self._server(self._setup["release"]))
        for number in range(self._setup["replicas"] * shards):
            self.servers.append(self._replica(number, is_last=number == self._setup["replicas"] * shards - 1))
        if self._setup["task"] == "add-node":
            self.spare = self._server(self._setup.get("newer", self._setup["release"]), name="spare")
        for node in self.nodes:
            node.await_start()
        if self.kind == "cluster":
            self._form_cluster()
        until(self.is_in_sync, "the replicas are in sync")
        if self.kind == "sentinel":
            self._start_sentinels()
        self._change_live_servers()
        supervisor = threading.Thread(target=self._supervise)
        supervisor.start()
        self.callback(supervisor.join)
        self.callback(self._stopping.set)

    @property
    def nodes(self):
        return [*self.servers, *filter(None, [self.spare]), *self.sentinels]

    def at(self, address, port):
        return next(
            node for node in self.nodes if node.place.port == int(port) and address in (node.place.address, "localhost")
        )

    def is_in_sync(self):
        views = [node.info("replication") for node in self.servers]
        return all(view["role"] == "master" or view["master_link_status"] == "up" for view in views)

    def roles(self):
        """Return what a refusal must leave as it was: each process, its primary, and its config file."""
        found = {}
        for node in self.nodes:
            view = {} if node in self.sentinels else node.info("replication")
            text = "" if node in self.sentinels else (node.folder / "redis.conf").read_text()
            found[node.name] = node.info("server")["run_id"], view.get("master_host"), view.get("master_port"), text
        return found

    def inventory(self):
        hosts = {node.name: self._host_variables(node) for node in self.nodes}
        (path := self._folder / "inventory.json").write_text(json.dumps({"all": {"hosts": hosts}}))
        return path

    def _host_variables(self, node):
        address, port = "localhost" if self._by_name else node.place.address, node.place.port
        if "port-forwards" in self.quirks and not self._network.has_machines:
            port = self._network.forwarded_port(port)
        flag = node.folder / "restart"
        variables = {"ansible_host": address, "ansible_connection": "local", "redis_port": port}
        variables["redis_restart_command"] = f"touch {flag}; while [ -e {flag} ]; do sleep 0.1; done"
        variables |= {f"redis_{name}": node.login[name] for name in ("username", "password") if name in node.login}
        if node in self.sentinels:
            variables |= {f"redis_{name}": value for name, value in self._login().items()}
            variables["redis_sentinel_master"] = SERVICE
        return variables | (self._tls.variables if self._tls else {}) | node.variables

    def _login(self):
        user = {"username": "ops"} if "acl file" in self.quirks else {}
        return {**user, "password": _PASSWORD} if self._has_password else {}

    def _node(self, name, release, login, lines, arguments=()):
        place = self._network.new_place()
        node = Node(name, self._folder / name, place, program_of(release), login)
        head = [f"bind {place.address}", f"port {place.port}", f"dir {node.folder}", "protected-mode no"]
        if self._tls:
            cert, key = self._tls.issue(name, "localhost" if self._by_name else place.address)
            plain = place.second_port if "two ports" in self.quirks else 0
            head[1:2] = [f"port {plain}", f"tls-port {place.port}", f"tls-cert-file {cert}", f"tls-key-file {key}"]
            head += [f"tls-ca-cert-file {self._tls.ca}", "tls-replication yes"]
            node.login = login | {"ssl": True, "ssl_cert_reqs": "none", "ssl_check_hostname": False}
            node.login |= dict(zip(("ssl_certfile", "ssl_keyfile"), self._tls.client, strict=True))
        if self._network.has_machines:
            sshd = self.enter_context(Sshd(node.folder / "sshd", 2222, Path.home(), place.address, place.launcher))
            node.variables |= {**sshd.variables, "ansible_connection": "ssh"}
        (node.folder / "redis.conf").write_text("\n".join([*head, *lines(node)]) + "\n")
        node.arguments = list(arguments)
        node.start()
        self.callback(node.stop)
        return node

    def _server(self, release, *own, name=None):
        def lines(node):
            yield from ('save ""', "repl-diskless-sync-delay 0", *own)
            yield from (line for quirk in self.quirks for line in _LINES.get(quirk, ()))
            if self.kind == "cluster":
                yield from ("cluster-enabled yes", *["tls-cluster yes"] * bool(self._tls))
            elif self._by_name:
                yield "replica-announce-ip localhost"
            if "acl file" in self.quirks:
                users = [f"user {user} on >{_PASSWORD} {_ALL_RIGHTS}" for user in ("ops", "replication")]
                (node.folder / "users.acl").write_text("\n".join(["user default off", *users]) + "\n")
                yield from (f"aclfile {node.folder}/users.acl", f"masterauth {_PASSWORD}")
                if self.servers or "primary lacks its login" not in self.quirks:
                    yield "masteruser replication"
            elif self._has_password:
                yield f"requirepass {_PASSWORD}"
                if self.servers or "primary lacks its login" not in self.quirks:
                    yield f"masterauth {_PASSWORD}"

        return self._node(name or f"server-{len(self.servers) + 1}", release, self._login(), lines)

    def _replica(self, number, *, is_last):
        own = [line for quirk in self.quirks if is_last for line in _LAST_REPLICA.get(quirk, ())]
        if self.kind != "cluster":
            followed = self.servers[number if "chain" in self.quirks and self.kind == "plain" else 0]
            own.append(f"replicaof {'localhost' if self._by_name else followed.place.address} {followed.place.port}")
        is_newer = "newer replica" in self.quirks and number == 0
        return self._server(self._setup["newer" if is_newer else "release"], *own)

    def _form_cluster(self):
        for index, node in enumerate(self.servers):
            node.call("CLUSTER SET-CONFIG-EPOCH", index + 1)
            if index < 3:
                node.call("CLUSTER ADDSLOTS", *range(16384 * index // 3, 16384 * (index + 1) // 3))
            for other in self.servers[:index]:
                node.call("CLUSTER MEET", other.place.address, other.place.port)
        until(
            lambda: all(len(node.call("CLUSTER NODES")) == len(self.servers) for node in self.servers), "they have met"
        )
        for index, node in enumerate(self.servers[3:]):
            primary_id = self.servers[index % 3].call("CLUSTER MYID")
            until(lambda: node.call("CLUSTER REPLICATE", primary_id), "it knows its primary")  # noqa: B023

        def is_settled(node):
            primaries = sum("master" in seen["flags"] for seen in node.call("CLUSTER NODES").values())
            return primaries == 3 and node.call("CLUSTER INFO")["cluster_state"] == "ok"

        until(lambda: all(map(is_settled, self.servers)), "the cluster is up")

    def _start_sentinels(self):
        first = self.servers[0].place

        def lines(_node):
            if self._by_name:
                yield from ("sentinel resolve-hostnames yes", "sentinel announce-hostnames yes")
                yield "sentinel announce-ip localhost"
            yield f"sentinel monitor {SERVICE} {'localhost' if self._by_name else first.address} {first.port} 2"
            # A busy test machine must not set off a failover.
            yield from (
                f"sentinel down-after-milliseconds {SERVICE} 8000",
                f"sentinel failover-timeout {SERVICE} 10000",
            )
            yield from [f"sentinel auth-pass {SERVICE} {_PASSWORD}"] * self._has_password
            yield from [f"sentinel auth-user {SERVICE} replication"] * ("acl file" in self.quirks)

        for number in (1, 2, 3):
            self.sentinels.append(self._node(f"sentinel-{number}", self._setup["release"], {}, lines, ["--sentinel"]))

        def knows_all(sentinel):
            view = sentinel.observer.sentinel_master(SERVICE)
            return view["num-other-sentinels"] == 2 and view["num-slaves"] == self._setup["replicas"]

        until(lambda: all(map(knows_all, self.sentinels)), "the Sentinels know the group")

    def _change_live_servers(self):
        first = self.servers[0]
        if "user in memory" in self.quirks:
            for primary in self.servers[: 3 if self.kind == "cluster" else 1]:
                primary.call("ACL SETUSER", "app", "on", ">app-Pw", *_ALL_RIGHTS.split())
        if "aof off live" in self.quirks and "aof" in self.quirks and "config renamed" not in self.quirks:
            first.call("CONFIG SET", "appendonly", "no")
        if "aof in the file only" in self.quirks:
            with (first.folder / "redis.conf").open("a") as file:
                file.write("appendonly yes\n")
        if "tilt" in self.quirks and self.sentinels:
            self.sentinels[0].process.send_signal(signal.SIGSTOP)
            self._stopping.wait(2.2)
            self.sentinels[0].process.send_signal(signal.SIGCONT)

    def _supervise(self):
        while not self._stopping.wait(0.05):
            for node in self.nodes:
                if (flag := node.folder / "restart").exists():
                    node.stop(signal.SIGKILL if "killed at restart" in self.quirks else signal.SIGTERM)
                    if "upgrade" in self.quirks:
                        node.program = program_of(self._setup["newer"])
                    node.start()
                    flag.unlink()
