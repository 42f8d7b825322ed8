"""The hosts that a run may touch."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from remedis.core.documents import Unsafe
from remedis.core.errors import UsageError
from remedis.inventory.ansible_config import AnsibleConfig
from remedis.inventory.host import Host, is_loopback
from remedis.inventory.patterns import select
from remedis.inventory.templating import Definition, Variables
from remedis.inventory.urls import host_from_url, url_without_password
from remedis.inventory.vault import PasswordSource, Vault


class Fleet:
    """The hosts of an inventory, or those that --url names."""

    def __init__(
        self,
        inventory: Path | None,
        urls: Sequence[str],
        playbook_dir: Path | None = None,
        passwords: Sequence[PasswordSource] = (),
    ) -> None:
        """Make hosts of the URLs, or else read the inventory, with the defaults from ansible.cfg.

        This sets `names`, `groups`, `vault`, `warnings`, and `source`: the flags that give these hosts again.
        `playbook_dir` is searched for group_vars and host_vars too. `passwords` open the vaults, as do those that
        ansible.cfg names. Raise UsageError for a bad inventory, or for URLs that name two databases of one server.
        """
        self._hosts: dict[str, Host] = {}
        self.warnings: list[str] = []
        config = AnsibleConfig() if playbook_dir or not urls else None
        self.vault = Vault([*passwords, *(_configured_passwords(config) if config else ())])
        if urls or not config:
            for host in map(host_from_url, urls):
                if self._hosts.setdefault(host.name, host).db != host.db:
                    raise UsageError(f"--url names two databases of {host.name}; run once for each")
            self.names = dict.fromkeys(self._hosts)
            self.groups = {"all": list(self.names)}
            self.source: dict[str, Any] = {"url": [url_without_password(host) for host in self._hosts.values()]}
            return
        from remedis.inventory.sources import load_inventory

        paths = _inventory_paths(inventory, config)
        self._inventory = load_inventory(paths, self.vault)
        names_inventory = paths[0].resolve() in [path.resolve() for path in config.inventories]
        self._inventory.defaults = config.variables(names_inventory=names_inventory)
        self._inventory.warnings += config.warnings
        # The flags that give these hosts again, with no password. Several sources are found through ansible.cfg alone.
        self.source = {"inventory": str(paths[0])} if len(paths) == 1 else {}
        if playbook_dir:
            self._inventory.vars_folders.append(playbook_dir)
        self._selector = {"inventory": str(inventory)} if inventory else {}
        self.names = dict.fromkeys(self._inventory.hosts)
        self.groups = self._inventory.members
        self.warnings = self._inventory.warnings

    def host(self, name: str) -> Host:
        """Return the host of that name. The first call builds it, and adds warnings about its misspelt variables."""
        if name not in self._hosts:
            self._hosts[name] = Host(name, self._variables_of(name), {**self._selector, "limit": name})
            self.warnings += self._hosts[name].variable_warnings()
        return self._hosts[name]

    def _variables_of(self, name: str) -> Variables:
        """Return a host's variables, from all its groups and files."""
        return self._inventory.variables(name)

    def select(self, *patterns: str | None) -> list[Host]:
        """Return the hosts that match every Ansible pattern, in the inventory's order. A pattern of None is ignored.

        Raise UsageError for a malformed pattern, or a term that matches no host or group.
        """
        matches = [set(select(pattern, self.names, self.groups)) for pattern in patterns if pattern is not None]
        return [self.host(name) for name in self.names if all(name in match for match in matches)]

    def locate(self, seed_node: Host, address: str, port: int) -> Host:
        """Return the inventory's host at an address that `seed_node` announced.

        If the inventory has none there, return a new host with the login of `seed_node`.
        """
        return _listed(_announced(seed_node, address, port), self._by_port.get(port, []))

    def locate_sentinel(self, seed_node: Host, address: str, port: int, service: str | None = None) -> Host:
        """Return the inventory's Sentinel at an announced address, or else a new host with the login of `seed_node`.

        `service` is the master name that the Sentinel watches. By default it is the one that `seed_node` watches.
        """
        service = service or seed_node.sentinel_service
        found = _announced(seed_node, address, port)
        watching = found.variables.extended({"redis_sentinel_master": Definition(Unsafe(service), seed_node.name)})
        alike = [host for host in self.sentinels if host.endpoint.port == port and host.sentinel_service == service]
        return _listed(replace(found, variables=watching), alike)

    @cached_property
    def usable(self) -> list[Host]:
        """All the inventory's hosts, selected or not, whose connection variables are valid.

        A mistake in a host that is not selected stops no run.
        """
        hosts = []
        for name in self.names:
            with suppress(UsageError):
                host = self.host(name)
                _ = host.endpoint, host.sentinel_service
                hosts.append(host)
        return hosts

    @cached_property
    def sentinels(self) -> list[Host]:
        """The listed hosts that have redis_sentinel_master."""
        return [host for host in self.usable if host.sentinel_service]

    @cached_property
    def _by_port(self) -> dict[int, list[Host]]:
        """The usable hosts, without the Sentinels, by their Redis port."""
        by_port: dict[int, list[Host]] = {}
        for host in self.usable:
            if not host.sentinel_service:
                by_port.setdefault(host.endpoint.port, []).append(host)
        return by_port


def _inventory_paths(given: Path | None, config: AnsibleConfig) -> list[Path]:
    """Return the given path, else $REMEDIS_INVENTORY, else ./inventory if it exists, else those of ansible.cfg.

    Add a warning to `config` if all of ./inventory is used although ansible.cfg names only a part of it.
    """
    if named := given or os.environ.get("REMEDIS_INVENTORY"):
        return [Path(named).expanduser()]
    default = Path("inventory")
    is_narrowed = any(default.resolve() in path.resolve().parents for path in config.inventories)
    if is_narrowed and default.is_dir():
        config.warnings.append(f"./inventory is read as a whole, though Ansible reads {config.inventories[0]}; see -i")
    return [default] if default.exists() or not config.inventories else config.inventories


def _configured_passwords(config: AnsibleConfig) -> list[PasswordSource]:
    """Return the sources of vault passwords that Ansible's settings name. Skip a missing file, with a warning."""
    sources = []
    if file := config.get("vault_password_file"):
        sources.append(PasswordSource(config.resolve("vault_password_file", file)))
    for identity in config.items("vault_identity_list"):
        label, file = identity.split("@", 1) if "@" in identity else ("", identity)
        path = None if file in ("prompt", "prompt_ask_vault_pass") else config.resolve("vault_identity_list", file)
        sources.append(PasswordSource(path, label or "default"))
    if config.get("ask_vault_pass").lower() in ("true", "yes", "1"):
        sources.append(PasswordSource(None))
    # A team's ansible.cfg may name a file that this user does not have, and does not need.
    missing = [source for source in sources if source.path and not source.path.exists()]
    config.warnings += [f"the vault password file {source.path} does not exist" for source in missing]
    return [source for source in sources if source not in missing]


def _announced(seed_node: Host, address: str, port: int) -> Host:
    """Return a new host for an address that `seed_node` announced, with the login of `seed_node`.

    A loopback address from a remote server means that server's machine, not this one.
    """
    here = seed_node.endpoint
    if is_loopback(address) and not is_loopback(here.host) and not here.tunnel:
        address = here.host  # that server's loopback is not ours
    return seed_node.peer(address, port)


def _listed(found: Host, candidates: Sequence[Host]) -> Host:
    """Return the first of the inventory's `candidates` on the same machine as the discovered host, or else `found`.

    Machines are compared by name first, and then by the IP addresses that the names resolve to.
    """
    wanted = _machine(found)
    by_name = (host for host in candidates if _machine(host) == wanted)
    by_address = (host for host in candidates if _addresses(_machine(host)) & _addresses(wanted))
    return next(by_name, None) or next(by_address, found)


def _machine(host: Host) -> str:
    """Return the address of a server's machine. For a loopback address behind an SSH tunnel, that is the SSH host."""
    endpoint = host.endpoint
    return endpoint.tunnel.host if endpoint.tunnel and is_loopback(endpoint.host) else endpoint.host


@cache
def _addresses(name: str) -> frozenset[str]:
    """Return the IP addresses that a name resolves to, or none if the lookup fails."""
    try:
        return frozenset(str(found[4][0]) for found in socket.getaddrinfo(name, None))
    except (OSError, UnicodeError):
        return frozenset()
