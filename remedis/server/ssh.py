"""SSH connections, one for each machine, for commands and for tunnels."""

import logging
import shlex
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import paramiko

from remedis.core.errors import Failure, Unreachable
from remedis.server.endpoint import Endpoint, SshLogin
from remedis.server.known_hosts import known_keys
from remedis.server.ssh_config import SshSettings, look_up

_SESSIONS = 5  # sshd allows ten on a connection, and is slow to notice that one has ended
_MAX_JUMPS = 8
# If a command ends first, paramiko can send the end of its input after the channel has closed, and sshd then drops
# the whole connection. So every command waits for that end.
_UNTIL_INPUT_ENDS = ("sh", "-c", '(eval "$1"); code=$?; cat >/dev/null; exit $code', "sh")

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # else it prints tracebacks


@dataclass
class _SshConnection:
    """The connection to one machine, or the failure that it met."""

    client: paramiko.SSHClient | None = None
    failure: Failure | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)  # a jump host may name itself
    sessions: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_SESSIONS))


class _HostKeyPolicy(paramiko.MissingHostKeyPolicy):
    """Accepts any host key that is on record. paramiko's own check remembers only one key of each type."""

    def __init__(self, known: list[paramiko.PKey]) -> None:
        """Accept the keys in `known`, which are those that known_hosts has for this host."""
        self._known = known

    def transport(self, sock: Any, **arguments: Any) -> paramiko.Transport:
        """Return an SSH transport that prefers the types of host key that known_hosts has for this host."""
        transport = _Transport(sock, **arguments)
        types = {key.get_name() for key in self._known}
        if "ssh-rsa" in types:
            types |= {"rsa-sha2-512", "rsa-sha2-256"}
        security = transport.get_security_options()
        security.key_types = sorted(security.key_types, key=lambda name: name not in types)
        return transport

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        """Accept a host key only if it is on record, and raise for an unknown or a changed one."""
        if not self._known:
            raise Failure(
                f"the SSH host key of {hostname} is unknown ({key.fingerprint}). Check that fingerprint, then "
                "connect once with ssh, or add the key to known_hosts with ssh-keyscan."
            )
        if key not in self._known:
            raise paramiko.BadHostKeyException(hostname, key, self._known[0])


class _Transport(paramiko.Transport):
    """A transport that never prompts."""

    def auth_interactive_dumb(self, *_: Any, **__: Any) -> list[str]:
        """Raise Failure, where paramiko would ask for a password or a second factor on standard input."""
        raise Failure("the SSH server wants a password or a second factor after the key, which remedis cannot give")


class _Agent(paramiko.agent.AgentSSH):
    """The agent at a given socket, for IdentityAgent. Like ssh, it has no keys if nothing answers there."""

    def __init__(self, path: str) -> None:
        """Connect to the agent's socket at `path`, if anything listens there."""
        super().__init__()
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path or "/")
        except OSError:
            connection.close()
        else:
            self._connect(connection)  # type: ignore[attr-defined]

    def close(self) -> None:
        """Close the connection to the SSH agent."""
        self._close()  # type: ignore[attr-defined]


class _Client(paramiko.SSHClient):
    """A client that may use another agent than the one in the environment."""

    def __init__(self, agent: str | None) -> None:
        """Use the SSH agent at the socket path `agent`. None means the environment's agent, and '' means no agent."""
        super().__init__()
        self._agent = None if agent is None else _Agent(agent)


class SshPool:
    """One connection for each machine and login, opened on first use."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._connections: dict[SshLogin, _SshConnection] = {}

    def run(self, login: SshLogin, command: str, stdin: bytes, timeout: float) -> tuple[int, bytes, bytes]:
        """Run a shell command on the machine of `login`, and return its exit code, its output and its error output.

        Raise Failure if SSH fails, or if the command is silent for `timeout` seconds.
        """
        command = shlex.join([*_UNTIL_INPUT_ENDS, command])
        transport = self._transport(login)
        try:
            with self._connections[login].sessions, transport.open_session(timeout=timeout) as channel:
                channel.settimeout(timeout)
                channel.exec_command(command.encode(errors="surrogateescape"))  # a path need not be UTF-8
                with suppress(OSError):  # a login shell that refuses us reads no input
                    channel.sendall(stdin)
                    channel.shutdown_write()
                output, errors = channel.makefile("rb").read(), channel.makefile_stderr("rb").read()
                # After a lost connection, the output ends early and the status is -1.
                if not channel.status_event.wait(timeout) or channel.exit_status < 0:
                    raise EOFError("the command was cut off")
                return channel.exit_status, output, errors
        except (OSError, EOFError, paramiko.SSHException) as error:
            raise Failure(f"SSH to {login.host} failed: {str(error) or 'no answer in time'}") from None

    def tunnel(self, login: SshLogin, endpoint: Endpoint) -> socket.socket:
        """Return a socket to the endpoint through the SSH machine `login`. Raise Failure for a Unix socket."""
        if endpoint.socket:
            raise Failure("redis_tunnel cannot reach a Unix socket; use redis_port")
        return self._forward(login, endpoint.host, endpoint.port)

    def close(self) -> None:
        """Close all SSH connections, the newest first."""
        for connection in reversed(self._connections.values()):
            if connection.client:
                connection.client.close()

    def _forward(self, via: SshLogin, host: str, port: int, jumps: int = 0) -> socket.socket:
        """Return a socket to host:port through the machine `via`. Raise Unreachable if `via` cannot connect there.

        `jumps` counts the ProxyJump hops followed so far.
        """
        transport = self._transport(via, jumps)
        try:
            channel = transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=self._timeout)
        except (OSError, EOFError, paramiko.SSHException) as error:
            cause = getattr(error, "text", error)
            hint = ""
            if not jumps and not host.startswith("127."):
                hint = ". If Redis listens on loopback only, set redis_host=127.0.0.1"
            raise Unreachable(f"cannot connect to {host}:{port} through {via.host}: {cause}{hint}") from None
        return _as_socket(channel)

    def _transport(self, login: SshLogin, jumps: int = 0) -> paramiko.Transport:
        """Return the live SSH connection to a machine, and connect or reconnect if needed.

        If the very first attempt failed, every later call raises that Failure without trying again.
        `jumps` counts the ProxyJump hops followed so far, to detect a loop.
        """
        connection = self._connections.setdefault(login, _SshConnection())
        if jumps > _MAX_JUMPS or not connection.lock.acquire(timeout=self._timeout * 10):
            raise Failure(f"the ProxyJump settings for {login.host} go round in a circle")
        try:
            if connection.failure:  # a dead machine costs one timeout, however many servers it has
                raise connection.failure
            transport = connection.client and connection.client.get_transport()
            if not (transport and transport.is_active()):
                try:
                    connection.client = self._connect(login, jumps)
                except Failure as failure:
                    connection.failure = None if connection.client else failure
                    raise
                transport = connection.client.get_transport()
            assert transport
            return transport
        finally:
            connection.lock.release()

    def _connect(self, login: SshLogin, jumps: int) -> paramiko.SSHClient:
        """Return a client that has checked the host key and logged in by key, with ssh's settings, or raise Failure.

        `jumps` counts the ProxyJump hops followed so far.
        """
        settings = look_up(login)
        host = settings.hostname
        port = settings.port
        files = settings.key_files
        name = host if port == 22 else f"[{host}]:{port}"
        client = _Client(settings.agent)
        host_keys = _HostKeyPolicy(known_keys(settings.host_key_name, settings.known_hosts_files))
        client.set_missing_host_key_policy(host_keys)
        only_these = bool(files) and settings.identities_only
        try:
            client.connect(
                host,
                port,
                settings.user,
                key_filename=files or None,  # type: ignore[arg-type]
                sock=self._route(login, settings, jumps),
                timeout=self._timeout,
                banner_timeout=self._timeout * 2,
                # With IdentitiesOnly, ssh still asks the agent for a key whose file it cannot use itself.
                allow_agent=not only_these or not all(map(_is_unlocked, files)),
                look_for_keys=not files,
                transport_factory=host_keys.transport,
            )
        except (Failure, OSError, EOFError, ValueError, paramiko.SSHException) as error:
            transport = client.get_transport()
            reached = bool(transport and transport.is_active() and transport.initial_kex_done)
            client.close()
            raise _explain(error, name, settings.user, reached) from None
        if transport := client.get_transport():
            transport.set_keepalive(30)
            if isinstance(transport.sock, socket.socket) and transport.sock.family != socket.AF_UNIX:
                transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return client

    def _route(self, login: SshLogin, settings: SshSettings, jumps: int) -> socket.socket | None:
        """Open and return a socket to the machine through its ProxyJump or ProxyCommand, or None if it has neither.

        `jumps` counts the ProxyJump hops followed so far.
        """
        if not settings.proxy_jump:
            return _Proxy(settings.proxy_command) if settings.proxy_command else None
        earlier, _, last = settings.proxy_jump.rpartition(",")
        hop = urlsplit("ssh://" + last.strip().removeprefix("ssh://"))
        options = [(name, value) for name, value in login.options if name == "configfile"]
        options.append(("userknownhostsfile", " ".join(map(str, settings.known_hosts_files))))
        if earlier:
            options.append(("proxyjump", earlier))
        via = SshLogin(hop.hostname or "", hop.port, hop.username, options=tuple(options))
        return self._forward(via, settings.hostname, settings.port, jumps + 1)


class _Proxy(socket.socket):
    """A socket to a ProxyCommand. paramiko's own runs no shell, and spins once the command has ended."""

    def __init__(self, command: str) -> None:
        """Start the command in a shell, with its input and output joined to this socket."""
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        with theirs:
            self._process = subprocess.Popen(
                f"exec {command}", shell=True, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.DEVNULL
            )

    def close(self) -> None:
        """Close the socket, and kill its proxy command."""
        super().close()
        self._process.kill()
        self._process.wait()


def _as_socket(channel: paramiko.Channel) -> socket.socket:
    """Return a real socket that is joined to the SSH channel. Two threads copy the bytes, one in each direction.

    TLS and the reply parser need a real socket. So does a connection through a bastion: paramiko closes
    its socket without catching errors, and closing a channel raises EOFError once the bastion is gone.
    """
    ours, theirs = socket.socketpair()
    endings = (OSError, EOFError, paramiko.SSHException)

    def carry(read: Callable[[int], bytes], write: Callable[[bytes], None]) -> None:
        """Copy bytes from `read` to `write` until either side ends. Then close the socket and the channel."""
        with suppress(*endings):
            while data := read(2**16):
                write(data)
        with suppress(*endings):
            theirs.shutdown(socket.SHUT_RDWR)
            theirs.close()
            channel.close()

    for ends in ((theirs.recv, channel.sendall), (channel.recv, theirs.sendall)):
        threading.Thread(target=carry, args=ends, daemon=True).start()
    return ours


def _is_unlocked(key_file: str) -> bool:
    """Return whether the private key can be loaded without a passphrase."""
    try:
        return bool(paramiko.PKey.from_path(Path(key_file)))
    except (OSError, TypeError, ValueError, paramiko.SSHException, paramiko.pkey.UnknownKeyType):
        return False


def _explain(error: Exception, name: str, user: str | None, reached: bool) -> Failure:
    """Return the Failure for an SSH error: a changed host key, a refused login, or a machine out of reach.

    `name` is the machine's. `reached` says that the key exchange had finished, so it was the login that failed.
    """
    if isinstance(error, Failure):
        return error
    if isinstance(error, paramiko.BadHostKeyException):
        return Failure(
            f"the SSH host key of {name} has changed, to {error.key.fingerprint}. If the machine was rebuilt, "
            f"remove the old key with `ssh-keygen -R '{name}'` and connect once with ssh."
        )
    if reached:
        return Failure(
            f"SSH to {name} accepted no key for {user or 'this user'}. Check ansible_user and "
            "ansible_ssh_private_key_file; a key with a passphrase must be in ssh-agent."
        )
    return Unreachable(f"cannot reach {name} by SSH: {getattr(error, 'strerror', None) or error}")
