"""An SSH connection through a bastion ends quietly, however the link to the bastion ends."""

import socket
import threading

import pytest

from remedis.sandbox.servers import HOST
from remedis.server.endpoint import SshLogin
from remedis.server.ssh import SshPool
from tests.support.sshd import home, sshd  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.any_server


def test_closing_after_the_link_to_the_bastion_has_broken_raises_nothing(sshd, home, monkeypatch):
    machine = f" HostName {HOST}\n Port {sshd.port}\n User {sshd.user}\n IdentityFile {sshd.key}\n"
    (home / ".ssh/config").write_text(f"Host bastion\n{machine}Host db\n{machine} ProxyJump bastion\n")
    crashes, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    pool = SshPool(60)
    assert pool.run(SshLogin("db"), "echo here", b"", 60)[1] == b"here\n"

    # The moment at which writing fails, and the thread that reads has not noticed yet.
    clients = {login.host: each.client for login, each in pool._connections.items()}
    monkeypatch.setattr(socket.socket, "send", _broken_for(clients["bastion"].get_transport().sock))
    clients["db"].close()
    pool.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    assert crashes == []


def _broken_for(link):
    def send(self, data):
        if self is link:
            raise BrokenPipeError
        return super(socket.socket, self).send(data)

    return send
