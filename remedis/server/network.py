"""What all connections of a run share: the timeout, and the SSH connections."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from remedis.server.endpoint import Endpoint

if TYPE_CHECKING:
    from remedis.server.ssh import SshPool
    from remedis.server.wire import Wire


class Network:
    """Opens connections. It imports redis-py and paramiko on first use, since both are slow to load."""

    def __init__(self, timeout: float = 3.0) -> None:
        self.timeout = timeout
        self._lock = threading.Lock()
        self._ssh: SshPool | None = None

    @property
    def ssh(self) -> "SshPool":
        with self._lock:
            if self._ssh is None:
                from remedis.server.ssh import SshPool

                self._ssh = SshPool(self.timeout)
            return self._ssh

    def open(self, endpoint: Endpoint) -> "Wire":
        from remedis.server.wire import NameMismatch, Wire

        tunnel = self.ssh.tunnel(endpoint.tunnel, endpoint) if endpoint.tunnel else None
        try:
            return Wire(endpoint, self.timeout, tunnel)
        except NameMismatch:
            if not endpoint.tls or len(endpoint.tls.server_names) < 2:
                raise
            return self.open(replace(endpoint, tls=replace(endpoint.tls, server_names=endpoint.tls.server_names[1:])))

    def close(self) -> None:
        if self._ssh:
            self._ssh.close()
