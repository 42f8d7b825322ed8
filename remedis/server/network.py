"""What all connections of a run share: the timeout, the SSH connections, and which server each address leads to."""

import threading
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from remedis.core.errors import CommandError, Failure, Unreachable
from remedis.server.endpoint import Endpoint
from remedis.server.info import parse_info
from remedis.server.protocol import ErrorReply, pack

if TYPE_CHECKING:
    from remedis.server.ssh import SshPool
    from remedis.server.wire import Wire

_PROBES = 8  # connections; two servers that are chosen at random pass for one once in 256 times


class Network:
    """Opens connections. It imports redis-py and paramiko on first use, since both are slow to load."""

    def __init__(self, timeout: float = 3.0) -> None:
        """Begin with no connection open. `timeout` is the seconds that a server or an SSH host has to answer."""
        self.timeout = timeout
        self._lock = threading.Lock()
        self._ssh: SshPool | None = None
        self._run_ids: dict[Endpoint, str] = {}  # of the server that each address last led to
        self._balanced: set[Endpoint] = set()
        self._last_passwords: dict[str, str] = {}  # with which each server last let us in

    @property
    def ssh(self) -> "SshPool":
        """The pool of SSH connections, which is made at the first use."""
        with self._lock:
            if self._ssh is None:
                from remedis.server.ssh import SshPool

                self._ssh = SshPool(self.timeout)
            return self._ssh

    def open(self, endpoint: Endpoint) -> "Wire":
        """Return a new connection that has logged in. During a password rotation, try the old and the new password.

        The password that worked is remembered, and is tried first at the next connection to that server.
        """
        # The old one holds until a rotation ends, so trying it first leaves no failed login in the servers' ACL LOG.
        first = endpoint.old_password or endpoint.password
        second = endpoint.password
        if second and self._last_passwords.get(endpoint.identity) == second:
            first, second = second, first
        try:
            wire = self._open(replace(endpoint, password=first))
        except CommandError as refusal:
            if refusal.code != "WRONGPASS" or first == second:
                raise
            wire = self._open(replace(endpoint, password=second))
        if wire.password:
            self._last_passwords[endpoint.identity] = wire.password
        return wire

    def _open(self, endpoint: Endpoint) -> "Wire":
        """Connect and log in, through a tunnel if there is one. Try each name that the certificate may hold."""
        from remedis.server.wire import NameMismatch, Wire

        tunnel = self.ssh.tunnel(endpoint.tunnel, endpoint) if endpoint.tunnel else None
        try:
            return Wire(endpoint, self.timeout, tunnel)
        except NameMismatch:
            if not endpoint.tls or len(endpoint.tls.server_names) < 2:
                raise
            return self._open(replace(endpoint, tls=replace(endpoint.tls, server_names=endpoint.tls.server_names[1:])))

    def require_one_server(self, endpoint: Endpoint, run_id: str) -> None:
        """Raise Failure if new connections to this address reach different servers, as behind a load balancer.

        `run_id` is from the newest connection, and is remembered. If it has changed, eight more connections are opened,
        and must all report it. An address that has failed this test is refused from then on.
        """
        if self._run_ids.setdefault(endpoint, run_id) != run_id and endpoint not in self._balanced:
            seen = [self._run_id_at(endpoint) for _ in range(_PROBES)]
            if len(set(filter(None, seen)) | {run_id}) > 1:
                self._balanced.add(endpoint)
            self._run_ids[endpoint] = run_id
        if endpoint in self._balanced:
            raise Failure(
                f"{endpoint.address} leads to several servers in turn, as a load balancer such as HAProxy does, so "
                "remedis cannot tell which one it talks to. List each server by its own address, or use one that leads "
                "only to the primary"
            )

    def require_no_key_proxy(self, endpoint: Endpoint) -> None:
        """Raise Unreachable if the address answers PING and hangs up on a command without a key, as twemproxy does.

        It finds that out on a new connection, with PING and ECHO.
        """
        answered = 0
        try:
            with closing(self.open(endpoint)) as wire:
                for command in (("PING",), ("ECHO", "remedis")):
                    wire.send(pack([command]))
                    if isinstance(wire.receive(1)[0], ErrorReply):
                        return
                    answered += 1
        except Failure:
            if answered and wire.was_hung_up_on:
                raise Unreachable(
                    f"{endpoint.address} answers PING and hangs up on INFO, as twemproxy (nutcracker) does. No task "
                    "works through it. List the servers behind it in the inventory, each by its own address."
                ) from None

    def _run_id_at(self, endpoint: Endpoint) -> str | None:
        """Open a new connection, and return the run id of the server that answers, if it tells."""
        with closing(self.open(endpoint)) as wire:
            wire.send(pack([("INFO", "server")]))
            (reply,) = wire.receive(1)
        return parse_info(reply).get("run_id") if isinstance(reply, bytes) else None

    def close(self) -> None:
        """Close the SSH connections, if there are any."""
        if self._ssh:
            self._ssh.close()
