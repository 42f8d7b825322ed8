"""Where a server listens, and how to get in."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tls:
    """The files for a TLS connection, and the names that the server's certificate may hold."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    server_names: tuple[str, ...] = ()  # tried in turn; if there is none, the endpoint's host


@dataclass(frozen=True)
class SshLogin:
    """A machine, and how to log in to it by SSH."""

    host: str
    port: int | None = None
    user: str | None = None
    key_file: str | None = None
    # ssh_config keywords, in lower case, from the inventory's ansible_ssh_common_args.
    options: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Endpoint:
    """A server's address and login."""

    host: str
    port: int = 6379
    socket: str | None = None
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    tunnel: SshLogin | None = None
    # From redis://WORD@host, where the word may be a password. It is not shown until a login has proved it a name.
    username_is_guess: bool = False
    old_password: str | None = field(default=None, repr=False)  # during a rotation, when either may be the right one

    @property
    def address(self) -> str:
        """Its address as `host:port`, or the path of its socket."""
        if self.socket:
            return self.socket
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def identity(self) -> str:
        """Its address, with the SSH host in front if it is behind a tunnel.

        It names the server in the state folder, and is the same whether an inventory or a URL has named the server.
        """
        return f"{self.tunnel.host}/{self.address}" if self.tunnel else self.address
