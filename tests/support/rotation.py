"""A group whose password is to change, and clients that log in to each of its servers all the time."""

import re
import threading
from contextlib import suppress

import redis

from remedis.sandbox.servers import Sandbox, wait_until
from tests.support.cli import remedis
from tests.support.fleets import Fleet
from tests.support.servers import client

OLD, NEW = "0ld-Password", "n3w-Pass\\wörd#"
LOGINS = ("requirepass", "user line", "acl file", "no password")
_REFUSED_BY_PRIMARY = re.compile("Unable to AUTH|NOAUTH|WRONGPASS")


class _Sandbox(Sandbox):
    """Its servers keep the password in one of the LOGINS."""

    def __init__(self, login):
        super().__init__(password=None if login == "no password" else OLD)
        self._login = login

    def server(self, *lines, **options):
        server = super().server(*lines, **options, start=False)
        user, acl_file = f"user default on >{OLD} ~* &* +@all\n", server.folder / "users.acl"
        if self._login == "acl file":
            acl_file.write_text(user)
        if line := {"user line": user, "acl file": f"aclfile {acl_file}\n"}.get(self._login):
            server.config_file.write_text(re.sub("requirepass .*\n", line, server.config_file.read_text()))
        server.start()
        return server


class Rotating:
    """With `sharing`, the Sentinels want the servers' password too. Its inventory already names the new one."""

    def __init__(self, kind, login="requirepass", *, sharing=False, file_access=True, lines=()):
        self.sandbox = _Sandbox(login)
        self._arguments = kind, sharing, file_access, lines
        self.password = self.sandbox.password  # the applications'
        self.refusals, self._logins = [], 0
        self._stopping, self._deploying = threading.Event(), threading.Lock()
        self._clients = threading.Thread(target=self._log_in, daemon=True)

    def __enter__(self):
        try:
            self._start(*self._arguments)
        except BaseException:
            self.sandbox.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stopping.set()
        if self._clients.is_alive():
            self._clients.join()
        self.sandbox.__exit__()

    def _start(self, kind, sharing, file_access, lines):
        if kind == "cluster":
            self.servers = self.sandbox.cluster(*lines, "cluster-node-timeout 30000", primaries=2, replicas=1)
            self.sentinels = []
        else:
            fleet = Fleet(self.sandbox, kind, lines=lines)
            self.servers, self.sentinels = fleet.servers, fleet.sentinels
        self.guarded = [*self.servers, *(self.sentinels if sharing else ())]
        for sentinel in self.sentinels if sharing and self.password else ():
            sentinel.stop()
            text = re.sub("user default .*\n", "", sentinel.config_file.read_text())
            sentinel.config_file.write_text(f"{text}requirepass {OLD}\n")
            sentinel.password = OLD
        for sentinel in self.sentinels if sharing else ():
            if self.password:
                sentinel.start()
            else:
                sentinel.variables["redis_sentinel_password"] = "{{ redis_password }}"
        self.inventory = self.sandbox.inventory(file_access, cache=self.servers, sentinels=self.sentinels)
        text = re.sub("redis_password=.*\n", "", self.inventory.read_text())
        self.inventory.write_text(
            text + f"redis_password={NEW!r}\n" + f"redis_old_password={OLD}\n" * bool(self.password)
        )
        self.await_links()

    def words(self, *flags):
        return ["rotate", "-i", self.inventory, "--yes", "--json", *flags]

    def run(self, *flags):
        outcome = remedis(*self.words(*flags))
        assert outcome.code == 0, outcome.text
        return outcome

    def start_clients(self):
        self._clients.start()
        self.await_logins()

    def deploy(self):
        """Give the applications the new password."""
        with self._deploying:
            self.password = NEW
            for server in self.guarded:
                server.password = NEW
                server.client.close()
                server.client = server.connect()

    def await_logins(self):
        goal = self._logins + 2 * len(self.guarded)
        wait_until(lambda: self._logins >= goal or self.refusals, "the clients have logged in", 60)

    def connect(self, server):
        return client(server, username="default" if server.password else None)

    def replicas(self):
        return [server for server in self.servers if server.client.info("replication")["role"] == "slave"]

    def await_links(self):
        """Wait until each replica follows, and each Sentinel is logged in to every server."""

        def are_up():
            infos = [server.client.info("replication") for server in self.servers]
            primaries = sum(info["role"] == "master" for info in infos)
            linked = sum(info.get("master_link_status") == "up" for info in infos)
            watchers = [
                len(re.findall(rb"name=sentinel-\w+-cmd", each.call("CLIENT", "LIST"))) for each in self.servers
            ]
            return primaries == linked == len(infos) / 2 and min(watchers) >= len(self.sentinels)

        wait_until(are_up, "all links are up", 90)

    def links(self):
        """The ids of the replicas' connections to their primaries."""
        return [re.findall(rb"\bid=(\d+)", each.call("CLIENT", "LIST", "TYPE", "master")) for each in self.servers]

    def failed_logins(self):
        """What the servers and Sentinels have refused since they started."""
        entries = ((each.name, entry) for each in self.guarded for entry in self.connect(each).acl_log())
        return [f"{name}: {entry}" for name, entry in entries]

    def refused_replicas(self):
        return [
            each.name for each in self.servers if _REFUSED_BY_PRIMARY.search((each.folder / "server.log").read_text())
        ]

    def restart(self, server):
        server.stop()
        server.start()

    def restart_all(self):
        for server in (*self.servers, *self.sentinels):
            self.restart(server)
        self.await_links()

    def accepting(self, password):
        """The names of those that let a client in with this password."""
        return [server.name for server in self.guarded if _accepts(server, password)]

    def _log_in(self):
        while not self._stopping.wait(0.05):
            for server in self.guarded:
                with self._deploying, suppress(redis.ConnectionError, redis.TimeoutError):  # it may be restarting
                    if _accepts(server, self.password):
                        self._logins += 1
                    else:
                        self.refusals.append(server.name)


def _accepts(server, password):
    connection = redis.Connection(
        port=server.port,
        host="127.0.0.1",
        username=password and "default",
        password=password,
        protocol=2,
        socket_timeout=30,
        driver_info=None,
    )
    try:
        connection.send_command("PING")
        return connection.read_response() == b"PONG"
    except redis.AuthenticationError:
        return False
    finally:
        connection.disconnect()
