"""Where a server listens, and how to get in."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tls:
    ca: str | None = None
    cert: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class SshTarget:
    host: str
    port: int | None = None
    user: str | None = None
    key_file: str | None = None
    # ssh_config keywords, in lower case, from the inventory's ansible_ssh_common_args.
    options: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int = 6379
    socket: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    tunnel: SshTarget | None = None

    @property
    def address(self) -> str:
        if self.socket:
            return self.socket
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def identity(self) -> str:
        """For the state folder: the same whether the server is named by an inventory or by a URL."""
        return f"{self.tunnel.host}/{self.address}" if self.tunnel else self.address
