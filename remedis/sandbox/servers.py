"""Starting and stopping local servers."""

import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from remedis.core.errors import Failure, UsageError
from remedis.keyspace.cluster import SLOTS, read_nodes
from remedis.server.conf import join_words
from remedis.server.connection import Server
from remedis.server.endpoint import Endpoint
from remedis.server.link import Link
from remedis.server.protocol import Argument
from remedis.server.session import Session

HOST = "127.0.0.1"
_BUS_OFFSET = 10_000
# The ports and their cluster bus ports stay below the range that the kernel gives to outgoing connections.
_PORTS = range(12_000, 22_000)


def find_server() -> str:
    """Return the path of $REMEDIS_SERVER, or else of redis-server or valkey-server. Raise UsageError for none."""
    if named := os.environ.get("REMEDIS_SERVER"):
        if not (found := shutil.which(named)):
            raise UsageError(f"REMEDIS_SERVER is {named}, which is not a program")
        return found
    if not (found := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise UsageError(
            "there is no redis-server or valkey-server on PATH. Install one, or name it in REMEDIS_SERVER."
        )
    return found


def wait_until(condition: Callable[[], object], what: str, seconds: float = 30.0) -> None:
    """Poll until the condition is true. A Failure that it raises counts as false.

    After `seconds`, raise Failure with the message "gave up waiting until `what`".
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(Failure):
            if condition():
                return
        time.sleep(0.02)
    raise Failure(f"gave up waiting until {what}")


class LocalServer:
    """One server process of a sandbox, and a client for it."""

    def __init__(self, name: str, folder: Path, port: int, command: list[str], password: str | None) -> None:
        """Describe a server that `command` starts, and make its `client`. Nothing runs or connects until `start`."""
        self.name = name
        self.folder = folder
        self.port = port
        self.command = command
        self.password = password
        self.config_file = folder / "redis.conf"
        self.process: subprocess.Popen[bytes] | None = None
        self.variables: dict[str, object] = {}  # its own, for an inventory
        self.client = self.connect()

    @property
    def url(self) -> str:
        """Its URL, with the password."""
        return f"redis://{f':{self.password}@' if self.password else ''}{HOST}:{self.port}"

    def connect(self, db: int = 0) -> Server:
        """Return a new connection that can write, named as an application's."""
        return Server(Link(Endpoint(HOST, self.port, password=self.password), Session(name="application"), db))

    def call(self, *command: Argument) -> Any:
        """Send one command on its standing connection, and return the reply."""
        return self.client.call(*command)

    def start(self) -> None:
        """Start the process, and wait until it answers. Raise Failure, with the end of its log, if it exits."""
        log = self.folder / "server.log"
        # Ctrl-C is for us, who stop the servers in order. Where it can, the kernel ends them if we are killed.
        orphan_guard = ["setpriv", "--pdeathsig", "KILL"] if sys.platform == "linux" and shutil.which("setpriv") else []
        with log.open("ab") as output:
            self.process = process = subprocess.Popen(
                orphan_guard + self.command,
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def answers() -> bool:
            """Replace `client` by a new connection, and return whether the new process answers or has exited."""
            self.client.close()
            self.client = self.connect()
            return process.poll() is not None or self.client.about["process_id"] == str(process.pid)

        wait_until(answers, f"{self.name} answers")
        if process.poll() is not None:
            raise Failure(f"{self.name} did not start: {' '.join(log.read_text(errors='replace').splitlines()[-4:])}")

    def stop(self) -> None:
        """Kill the process, so that it saves nothing, and wait until it has ended."""
        self.client.close()
        if self.process:
            self.process.kill()  # its data is practice, and a clean shutdown would save it
            self.process.wait()

    def restart(self) -> None:
        """Kill the process without a save, start it again, and wait until it has loaded its data."""
        self.stop()
        self.start()
        wait_until(lambda: self.call("DBSIZE") is not None, f"{self.name} has loaded its data")

    def put_on_machine(self, name: str) -> None:
        """Give it a machine's name in the inventory. It is still reached on the loopback."""
        self.variables |= {"ansible_host": name, "redis_host": HOST}


class Sandbox:
    """Servers in a temporary folder, which all go when it closes."""

    def __init__(self, program: str | None = None, password: str | None = None) -> None:
        """Make the temporary folder. Without `program`, find a server program, or raise UsageError."""
        self.program = program or find_server()
        self.password = password
        self.folder = Path(tempfile.mkdtemp(prefix="remedis-"))
        self.servers: list[LocalServer] = []
        self._reserved: list[socket.socket] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop all servers, release their ports, and delete the folder."""
        for server in self.servers:
            server.stop()
        for claim in self._reserved:
            claim.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def keep(self, connection: socket.socket) -> socket.socket:
        """Hold on to this socket until the sandbox closes, which then closes it. Return the socket."""
        self._reserved.append(connection)
        return connection

    def free_port(self) -> int:
        """Reserve and return a free TCP port, whose cluster bus port is free too.

        It stays ours through restarts, since other sandboxes see the UDP port of the same number taken.
        """
        while True:
            port = random.SystemRandom().choice(_PORTS)
            claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                claim.bind((HOST, port))
                for candidate in (port, port + _BUS_OFFSET):
                    socket.create_server((HOST, candidate)).close()
            except OSError:
                claim.close()
                continue
            self._reserved.append(claim)
            return port

    def server(
        self, *lines: str, name: str | None = None, arguments: Sequence[str] = (), start: bool = True
    ) -> LocalServer:
        """Return a new server whose config file ends with these lines, started unless `start` is false.

        It gets a free port, a folder, the sandbox's password and no snapshots. `arguments` go on its command line.
        """
        stock = ['save ""', "repl-diskless-sync-delay 0"]
        if self.password:
            stock += [join_words([setting, self.password]) for setting in ("requirepass", "masterauth")]
        server = self._define(name, [*stock, *lines], arguments, self.password)
        if start:
            server.start()
        return server

    def replica(self, primary: LocalServer, *lines: str, name: str | None = None) -> LocalServer:
        """Start a replica of this primary, and wait until it is in sync."""
        replica = self.server(f"replicaof {HOST} {primary.port}", *lines, name=name)
        wait_until(lambda: _in_sync(primary, replica), f"{replica.name} is in sync")
        return replica

    def sentinel(
        self, primary: LocalServer, service: str, replicas: int = 1, quorum: int = 1, name: str | None = None
    ) -> LocalServer:
        """Start and return a Sentinel that watches the primary under the name `service`.

        Wait until it sees `replicas` replicas in sync.
        """
        lines = [f"sentinel monitor {service} {HOST} {primary.port} {quorum}"]
        lines += [
            f"sentinel down-after-milliseconds {service} 1500",
            f"sentinel failover-timeout {service} 5000",
        ]
        lines += [join_words(["sentinel", "auth-pass", service, self.password])] if self.password else []
        sentinel = self._define(name, lines, ["--sentinel"], None)
        sentinel.start()

        def sees_replicas() -> bool:
            """Return whether the Sentinel lists at least `replicas` replicas whose link is ok."""
            return sum(b"ok" in replica for replica in sentinel.call("SENTINEL", "SLAVES", service)) >= replicas

        wait_until(sees_replicas, "Sentinel knows the replicas")
        return sentinel

    def sentinels(self, primary: LocalServer, service: str, replicas: int = 1) -> list[LocalServer]:
        """Start and return three Sentinels, with a quorum of two, that watch the primary under the name `service`.

        Wait until each sees `replicas` replicas in sync, and knows the other two.
        """
        started = [self.sentinel(primary, service, replicas, 2, f"sentinel-{number}") for number in (1, 2, 3)]
        for each in started:
            each.variables["redis_sentinel_master"] = service
        wait_until(
            lambda: all(len(each.call("SENTINEL", "SENTINELS", service)) == 2 for each in started), "they have met"
        )
        return started

    def cluster(self, *lines: str, primaries: int = 3, replicas: int = 0, name: str = "node") -> list[LocalServer]:
        """Start a cluster whose nodes have these config lines, and wait until it is up and in sync.

        Return the primaries, which have equal shares of the slots, and then the replicas: `replicas` for each primary.
        """
        nodes = [self.cluster_node(*lines, name=f"{name}-{index + 1}") for index in range(primaries * (1 + replicas))]
        for index, node in enumerate(nodes):
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            if index < primaries:
                node.call(
                    "CLUSTER",
                    "ADDSLOTS",
                    *range(SLOTS * index // primaries, SLOTS * (index + 1) // primaries),
                )
        self.join(nodes)
        for index, node in enumerate(nodes[primaries:]):
            node.call("CLUSTER", "REPLICATE", nodes[index % primaries].call("CLUSTER", "MYID"))
        for index, node in enumerate(nodes[primaries:]):
            wait_until(lambda: _in_sync(nodes[index % primaries], node), f"{node.name} is in sync")  # noqa: B023

        def roles_known() -> bool:
            """Return whether every node counts exactly `primaries` primaries, and so knows the rest as replicas."""
            return all(sum(n.is_primary for n in read_nodes(node.client)) == primaries for node in nodes)

        wait_until(roles_known, "the nodes know the replicas")
        return nodes

    def cluster_node(self, *lines: str, name: str | None = None) -> LocalServer:
        """Start a server in cluster mode, which has joined no cluster yet."""
        return self.server("cluster-enabled yes", "cluster-node-timeout 3000", *lines, name=name)

    def join(self, nodes: Sequence[LocalServer]) -> None:
        """Have the nodes meet each other, and wait until each knows all and says that the cluster is up."""
        for index, node in enumerate(nodes):
            for other in nodes[:index]:
                node.call("CLUSTER", "MEET", HOST, other.port)

        def settled(node: LocalServer) -> bool:
            """Return whether this node knows all the nodes, and reports cluster_state:ok."""
            return len(read_nodes(node.client)) == len(nodes) and b"cluster_state:ok" in node.call("CLUSTER", "INFO")

        wait_until(lambda: all(map(settled, nodes)), "the cluster is up")

    def inventory(self, file_access: bool = False, **groups: Sequence[LocalServer]) -> Path:
        """Write an inventory of these groups, in place of the last one, and return its path.

        With `file_access` it sets ansible_connection=local, so that remedis may use the servers' files.
        """
        lines = []
        for group, servers in groups.items():
            lines.append(f"[{group}]")
            for server in servers:
                variables = {"redis_port": server.port, **server.variables}
                lines.append(
                    " ".join([server.name, *(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())])
                )
            lines.append("")
        lines += ["[all:vars]", f"ansible_host={HOST}"]
        lines += ["ansible_connection=local"] if file_access else []
        lines += [f"redis_password={self.password!r}"] if self.password else []
        (path := self.folder / "inventory.ini").write_text("\n".join(lines) + "\n")
        return path

    def _define(
        self, name: str | None, lines: list[str], arguments: Sequence[str], password: str | None
    ) -> LocalServer:
        """Add and return a server with a free port and a folder, without starting it.

        Its config file ends with `lines`, and its command line with `arguments`. Its client logs in with `password`.
        """
        port = self.free_port()
        (folder := self.folder / str(port)).mkdir()
        command = [self.program, str(folder / "redis.conf"), *arguments]
        server = LocalServer(name or f"server-{len(self.servers) + 1}", folder, port, command, password)
        head = [f"bind {HOST}", f"port {port}", join_words(["dir", str(folder)])]
        server.config_file.write_text("\n".join(head + lines) + "\n")
        self.servers.append(server)
        return server


def _in_sync(primary: LocalServer, replica: LocalServer) -> bool:
    """Return whether both sides report the replica's link as up."""
    online = f"port={replica.port},state=online" in str(primary.client.info("replication"))
    return online and replica.client.info("replication").get("master_link_status") == "up"
