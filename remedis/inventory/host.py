"""One Redis process, as an inventory or a URL describes it."""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from remedis.core.documents import Unsafe
from remedis.core.errors import UsageError
from remedis.core.globs import unambiguous_glob
from remedis.core.options import as_written, to_bool
from remedis.core.secrets import remember_password
from remedis.core.text import did_you_mean, parse_name
from remedis.inventory.ansible_config import REMOTE_USER
from remedis.inventory.templating import Definition, Variables
from remedis.server.endpoint import Endpoint, SshLogin, Tls
from remedis.server.network import Network
from remedis.server.shell import Shell

T = TypeVar("T")
LOCALHOST = "localhost"

_VARIABLES = """
    redis_host redis_port redis_socket redis_username redis_password redis_tls redis_tls_ca redis_tls_cert redis_tls_key
    redis_sentinel_master redis_sentinel_username redis_sentinel_password redis_tunnel redis_config redis_weight
    redis_requirepass redis_log_file redis_config_file redis_check_aof redis_old_password redis_users
    redis_tls_server_name redis_protect redis_retention redis_restart_command redis_service redis_replica_of
    ansible_host ansible_connection ansible_user ansible_port ansible_become
""".split()  # noqa: SIM905
_SSH_FLAGS = {"-J": "proxyjump", "-F": "configfile", "-i": "identityfile", "-l": "user", "-p": "port"}


@dataclass(frozen=True)
class FileAccess:
    """How to reach a server's files: over SSH, or on this machine where `ssh` is None."""

    ssh: SshLogin | None
    become: str | None

    def shell(self, network: Network) -> Shell:
        """Return a shell on the machine, local or over SSH."""
        return Shell(network, self.ssh, self.become)


@dataclass(eq=False)
class Host:
    """A name and its variables, which say how to reach the server and its machine."""

    name: str
    variables: Variables
    # The flags that select this host again, for the commands that findings suggest.
    selector: dict[str, str] = field(default_factory=dict)
    db: int | None = None  # from a URL's path
    listed: bool = True  # False for a peer that a server told us about
    given_address: str | None = None  # for such a peer: the address that the user gave, of the host that led to it
    username_is_guess: bool = False  # see Endpoint

    def get(self, name: str, convert: Callable[[Any], T]) -> T | None:
        """Return a variable's value, passed through `convert`, or None if it is unset, false or ''.

        Ansible roles write false or '' to mean unset.
        Raise UsageError, with the variable's file and line, if `convert` raises ValueError.
        """
        value = self.variables.resolve(name)
        if value is None or value is False or value == "":
            return None
        try:
            return convert(value)
        except ValueError as error:
            raise UsageError(f"{self.variables.place(name)}: {name} of {self.name}: {error}") from None

    def text(self, *names: str) -> str | None:
        """Return the rendered value of the first of these variables that is set, as text, or None if none is."""
        return next(filter(None, (self.get(name, as_written) for name in names)), None)

    def variable_warnings(self) -> Iterator[str]:
        """Yield a warning for each variable that remedis ignores but seems meant to read, such as a misspelt one.

        redis_instances and a redis_db other than 0 get a warning too.
        """
        if "redis_instances" in self.variables and not self.variables.defined.keys() & {"redis_port", "redis_socket"}:
            yield (
                f"{self.variables.place('redis_instances')}: remedis does not read redis_instances, and so sees only "
                "port 6379. List each server as a host of its own, with ansible_host and redis_port"
            )
        for name, (value, place) in self.variables.defined.items():
            if name in ("redis_db", "redis_database") and str(value) != "0":
                yield f"{place}: remedis does not read {name}. A task works on database 0, unless you give it --db"
            if (meant := _nearly(name)) and meant not in self.variables:
                yield f"{place}: remedis does not read {name}. Did you mean {meant}?"

    @property
    def groups(self) -> list[str]:
        """The names of its groups in the inventory."""
        return list(self.variables.facts.get("group_names", []))

    @cached_property
    def machine(self) -> str:
        """The name by which SSH reaches the host's machine: ansible_host, or else the host's own name."""
        return self.text("ansible_host", "ansible_ssh_host") or self.name

    @cached_property
    def location(self) -> str:
        """The name or address of the server's machine, for telling whether two servers would fail together.

        It is ansible_host if the inventory sets that, and otherwise the address that remedis connects to.
        For a loopback address or a Unix socket behind a tunnel, it is the SSH host.
        """
        named = self.text("ansible_host", "ansible_ssh_host") if self.listed else None
        is_behind_a_tunnel = self.endpoint.tunnel and (self.endpoint.socket or is_loopback(self.endpoint.host))
        return named or (self.machine if is_behind_a_tunnel else self.endpoint.host)

    @cached_property
    def sentinel_service(self) -> str | None:
        """The master name that this host watches (redis_sentinel_master), or None if it is no Sentinel."""
        return self.text("redis_sentinel_master")

    @cached_property
    def protected(self) -> tuple[bytes, ...]:
        """The globs in redis_protect, for the keys that no task may change. An invalid value raises UsageError."""
        return self.get("redis_protect", _patterns) or ()

    @cached_property
    def endpoint(self) -> Endpoint:
        """The server's address, login, TLS files and SSH tunnel, from its variables. Bad ones raise UsageError.

        The password defaults to $REDISCLI_AUTH. Passwords go to `remember_password`, to be hidden from output.
        """
        tunnel = self.get("redis_tunnel", to_bool)
        address = self.text("redis_host") or self.machine
        tls = None
        if self.get("redis_tls", to_bool):
            ca, cert, key = (self.get(f"redis_tls_{part}", self._file) for part in ("ca", "cert", "key"))
            tls = Tls(ca, cert, key, self._server_names(address))
        password = self.text("redis_password", "redis_requirepass") or os.environ.get("REDISCLI_AUTH") or None
        remember_password(password or "")
        remember_password((old_password := self.text("redis_old_password")) or "")
        return Endpoint(
            host=address,
            port=self.get("redis_port", _port) or 6379,
            socket=self.text("redis_socket"),
            username=self.text("redis_username"),
            password=password,
            tls=tls,
            tunnel=self._ssh if tunnel else None,
            username_is_guess=self.username_is_guess,
            old_password=old_password if old_password != password else None,
        )

    def _server_names(self, address: str) -> tuple[str, ...]:
        """Return the names that the server's TLS certificate may hold: redis_tls_server_name, if that is set.

        Otherwise they are `address` and, for a discovered node, the address that the user gave.
        Nodes often announce IP addresses and share one certificate, for the name of the whole service.
        """
        if stated := self.text("redis_tls_server_name"):
            return (stated,)
        names = dict.fromkeys([address, self.given_address or address])
        return tuple(sorted(names, key=is_ip_address))

    @cached_property
    def file_access(self) -> FileAccess | None:
        """How to reach the server's files, or None if the inventory gives neither SSH nor a local connection.

        Raise UsageError if ansible_connection looks like a misspelling of local or ssh.
        """
        implied = "ssh" if self.text("ansible_user", "ansible_ssh_user") else ""
        connection = (self.text("ansible_connection") or implied).lower().removeprefix("ansible.builtin.")
        if connection not in ("local", "ssh", "smart", "paramiko", "paramiko_ssh", "libssh"):
            # Ansible has many other plugins, but a slip here would silently turn an edit into CONFIG REWRITE.
            if hint := did_you_mean(connection, ["local", "ssh"]):
                place = self.variables.place("ansible_connection")
                raise UsageError(f"{place}: there is no ansible_connection {connection}.{hint}")
            return None
        become = (self.text("ansible_become_user") or "root") if self.get("ansible_become", to_bool) else None
        return FileAccess(None if connection == "local" else self._ssh, become)

    def peer(self, address: str, port: int, name: str | None = None) -> "Host":
        """Return an unlisted host for the server at this address, with this host's credentials and TLS settings.

        Its name is `name`, or else address:port. Settings of this one server, such as its config file, are not copied.
        Its SSH host becomes `address` if that is another machine. But where this host uses a tunnel or a local
        connection, a peer on another machine gets no file access.
        """
        changed: dict[str, Any] = {"redis_host": Unsafe(address), "redis_port": port}
        changed |= dict.fromkeys(["redis_socket", "redis_sentinel_master", "redis_weight"])
        changed |= dict.fromkeys(["redis_restart_command", "redis_service", "redis_replica_of"])
        changed |= dict.fromkeys(["redis_config_file", "redis_log_file"])
        changed["ansible_host"] = self.machine
        if not (address in (self.endpoint.host, self.machine) or is_loopback(address)):
            if not self.endpoint.tunnel:
                changed["ansible_host"] = Unsafe(address)
            if self.endpoint.tunnel or (self.file_access and not self.file_access.ssh):
                changed["ansible_connection"] = "none"  # the files within reach are another machine's
        variables = self.variables.extended({key: Definition(value, self.name) for key, value in changed.items()})
        name = name or Endpoint(address, port).address
        given = self.given_address or self.endpoint.host
        return replace(self, name=name, variables=variables, listed=False, given_address=given)

    @cached_property
    def _ssh(self) -> SshLogin:
        """Its SSH login, from the ansible_* variables."""
        key_file = self.text("ansible_ssh_private_key_file", "ansible_private_key_file")
        # In the order of Ansible's ssh command, where the first mention of an option wins.
        common, extra = (self.get(f"ansible_ssh_{kind}_args", _ssh_options) or () for kind in ("common", "extra"))
        return SshLogin(
            host=self.machine,
            port=self.get("ansible_port", _port) or self.get("ansible_ssh_port", _port),
            user=self.text("ansible_user", "ansible_ssh_user", REMOTE_USER),
            key_file=key_file and str(Path(key_file).expanduser()),
            options=(*common, *extra),
        )

    def _file(self, value: object) -> str:
        """Return the path of a file in the working folder or the inventory's. Raise ValueError if it is missing."""
        path = Path(as_written(value)).expanduser()
        for candidate in (path, self.variables.facts.get("inventory_dir", ".") / path):
            if candidate.is_file():
                return str(candidate)
        raise ValueError(f"there is no file {path}")


@cache
def _nearly(name: str) -> str | None:
    """Return the variable that remedis reads whose name is this one or very like it, or None."""
    return next(iter(difflib.get_close_matches(name.lower(), _VARIABLES, n=1, cutoff=0.9)), None)


def localhost() -> Host:
    """Return a new Host named localhost, with no variables, for work that needs no server."""
    return Host(LOCALHOST, Variables({}, {"inventory_hostname": LOCALHOST, "group_names": []}))


def is_ip_address(address: str) -> bool:
    """Return whether an address looks like an IPv4 or IPv6 one, and not like a host name."""
    return ":" in address or address.replace(".", "").isdigit()


def is_port(number: int) -> bool:
    """Return whether a number is a TCP port, from 1 to 65535."""
    return 0 < number < 65536


def is_loopback(address: str) -> bool:
    """Return whether an address means this machine itself. An empty one does."""
    return address in ("localhost", "::1", "") or address.startswith("127.")


def _port(value: object) -> int:
    """Return a variable's value as a port, or raise ValueError."""
    text = as_written(value).strip()
    if not re.fullmatch(r"[0-9]{1,5}", text) or not is_port(int(text)):
        raise ValueError(f"expected a port from 1 to 65535, not {text!r}")
    return int(text)


def _patterns(value: object) -> tuple[bytes, ...]:
    """Return the globs of redis_protect. Raise ValueError for a mapping, or for text that may be several globs."""
    if isinstance(value, str) and re.search(r"^\[.*\]$|[,\s]|\*;.*\*", value):
        raise ValueError(f"""{value!r} may be one pattern or several; write a list, such as ["a:*", "b:*"]""")
    if isinstance(value, dict):
        raise ValueError("expected a list of patterns")
    listed = value if isinstance(value, list) else [value]
    return tuple(unambiguous_glob(parse_name(as_written(pattern))) for pattern in listed)


def _ssh_options(value: object) -> tuple[tuple[str, str], ...]:
    """Return the options in a line of ssh's arguments as (ssh_config name, value) pairs, such as ("port", "22").

    Only -o, -J, -F, -i, -l and -p are read.
    """
    options = []
    words = iter(shlex.split(as_written(value)))
    for word in words:
        if word[:2] == "-o":
            name, *rest = re.split(r"\s*[=\s]\s*", word[2:] or next(words, ""), maxsplit=1)
            options.append((name.lower(), "".join(rest)))
        elif word[:2] in _SSH_FLAGS:
            options.append((_SSH_FLAGS[word[:2]], word[2:] or next(words, "")))
    return tuple(options)
