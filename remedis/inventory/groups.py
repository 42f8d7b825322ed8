"""Hosts, groups and variables, with Ansible's precedence."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from remedis.core.documents import MAX_DEPTH, MAX_VALUES, read_text
from remedis.core.errors import UsageError
from remedis.inventory.templating import Definition, HostVars, Variables
from remedis.inventory.vars_files import read_variables
from remedis.inventory.vault import NO_PASSWORD, Vault, is_vault

MAX_HOSTS = 100_000
MAX_MENTIONS = 500_000  # of hosts, with every range expanded
MAX_MEMBERSHIPS = 5_000_000  # of hosts and groups in groups, counted through every level
_VARS_SUFFIXES = ("", ".yml", ".yaml", ".json")


@dataclass
class Group:
    """A group as the inventory states it, without what its children add."""

    hosts: dict[str, None] = field(default_factory=dict)  # a set that keeps its order
    parents: set[str] = field(default_factory=set)
    children: dict[str, None] = field(default_factory=dict)
    variables: dict[str, Definition] = field(default_factory=dict)


class Inventory:
    """All hosts, groups and variables. The readers in `sources` fill it, and after that it is only read."""

    def __init__(self, folders: Sequence[Path], vault: Vault) -> None:
        """Start empty. `folders` are searched for group_vars and host_vars, and the first is inventory_dir."""
        self.folder = folders[0]
        self.vars_folders = list(dict.fromkeys(folders))
        self.vault = vault
        self.defaults: dict[str, Definition] = {}  # from ansible.cfg
        self.groups = {"all": Group(), "ungrouped": Group()}
        self.hosts: dict[str, dict[str, Definition]] = {}
        self.warnings: list[str] = []
        self._vars_files: dict[Path, dict[str, Definition] | None] = {}
        self._found_files: dict[tuple[str, str], list[Path]] = {}
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._mentions = 0
        self._host_values = 0

    def group(self, name: str) -> Group:
        """Return the group with this name, and create it if it is new."""
        return self.groups.setdefault(name, Group())

    def add_child(self, name: str, parent: str) -> None:
        """Make one group a child of another, and create either if it is new."""
        self.group(name).parents.add(parent)
        self.group(parent).children[name] = None

    def add_host(self, name: str, group: str, variables: Mapping[str, Definition], place: str) -> None:
        """Add a host to a group, and merge its variables. Raise UsageError if the inventory passes a size limit."""
        self.hosts.setdefault(name, {}).update(variables)
        self.group(group).hosts[name] = None
        if len(self.hosts) > MAX_HOSTS:
            raise UsageError(f"{place}: more than the limit of {MAX_HOSTS:,} hosts")
        self._host_values += len(variables)
        if self._host_values > MAX_VALUES:
            raise UsageError(f"{place}: more than the limit of {MAX_VALUES:,} host variables; set them on a group")
        self._mentions += 1
        if self._mentions > MAX_MENTIONS:
            raise UsageError(f"{place}: hosts are listed more often than the limit of {MAX_MENTIONS:,} times")

    @cached_property
    def members(self) -> dict[str, list[str]]:
        """Each group's hosts, with those of its children, in Ansible's order, so that `group[0]` is the same host.

        Raise UsageError if groups are their own children, are nested too deeply, or have too many members.
        """
        hosts = {name: list(group.hosts) for name, group in self.groups.items()}
        hosts["ungrouped"] = [host for host in (*hosts["ungrouped"], *self.hosts) if host not in self._direct_groups]
        children = {name: list(group.children) for name, group in self.groups.items()}
        without_parents = [name for name, group in self.groups.items() if not group.parents]
        children["all"] = list(dict.fromkeys(["ungrouped", *children["all"], *without_parents]))
        _ = self._ranks  # refuses a cycle
        members = {}
        memberships = 0
        for name in self.groups:
            family = [name]
            seen = {name}
            for group in family:
                new = [child for child in children[group] if child not in seen]
                family += new
                seen.update(new)
                memberships += len(children[group]) + len(hosts[group])
            if memberships > MAX_MEMBERSHIPS:
                raise UsageError(f"{self.folder}: the groups have more than the limit of {MAX_MEMBERSHIPS:,} members")
            members[name] = list(dict.fromkeys(host for group in family for host in hosts[group]))
        return members

    def groups_of(self, host: str) -> list[str]:
        """Return the host's groups and their ancestors, from the lowest precedence of variables to the highest."""
        found = set(self._direct_groups.get(host) or ["ungrouped"])
        pending = list(found)
        while pending:
            new = self.groups[pending.pop()].parents - found
            found |= new
            pending += new
        return sorted(found | {"all"}, key=self._ranks.__getitem__)

    def variables(self, host: str) -> Variables:
        """Return the host's variables, merged in Ansible's order, with facts such as `group_names` and `hostvars`.

        Later ones win: ansible.cfg, the groups in the inventory, group_vars, the host in the inventory, host_vars.
        Files are read at their first use, which may add warnings.
        """
        groups = self.groups_of(host)
        encrypted: list[Path] = []
        defined = dict(self.defaults)
        for group in groups:
            defined |= self.groups[group].variables
        for tier in (groups[:1], groups[1:]):
            for folder in self.vars_folders:
                for group in tier:
                    defined |= self._read_vars(folder / "group_vars", group, encrypted)
        defined |= self.hosts[host]
        for folder in self.vars_folders:
            defined |= self._read_vars(folder / "host_vars", host, encrypted)
        facts = {
            "inventory_hostname": host,
            "inventory_hostname_short": host.partition(".")[0],
            "inventory_dir": str(self.folder.absolute()),
            "group_names": sorted(groups[1:]),
            "groups": self.members,
            "hostvars": HostVars(self.hosts, self.variables),
        }
        return Variables(defined, facts, tuple(encrypted), self.vault)

    @cached_property
    def _direct_groups(self) -> dict[str, list[str]]:
        """For each host, the groups that list it directly, without `all` and `ungrouped`."""
        direct: dict[str, list[str]] = {}
        for name, group in self.groups.items():
            if name not in ("all", "ungrouped"):
                for host in group.hosts:
                    direct.setdefault(host, []).append(name)
        return direct

    @cached_property
    def _ranks(self) -> dict[str, tuple[int, int, str]]:
        """Each group's sort key for the precedence of variables: (depth, ansible_group_priority, name).

        Raise UsageError if groups are their own children, or are nested too deeply.
        """
        graph = {name: group.parents | ({"all"} - {name}) for name, group in self.groups.items()}
        ranks: dict[str, tuple[int, int, str]] = {}
        try:
            for name in TopologicalSorter(graph).static_order():
                depth = max((ranks[parent][0] + 1 for parent in graph[name]), default=0)
                if depth > MAX_DEPTH:
                    raise UsageError(f"the group {name} is nested deeper than the limit of {MAX_DEPTH} levels")
                ranks[name] = depth, self._priority(name), name
        except CycleError as error:
            raise UsageError(f"groups are their own children: {' > '.join(error.args[1])}") from None
        return ranks

    def _priority(self, group: str) -> int:
        """Return the group's ansible_group_priority, or 1. Raise UsageError if it cannot be read as a number."""
        value, place = self.groups[group].variables.get("ansible_group_priority", (1, ""))
        try:
            return int(value)
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{place}: ansible_group_priority must be a whole number") from None

    def _read_vars(self, folder: Path, name: str, encrypted: list[Path]) -> dict[str, Definition]:
        """Return the merged variables of the host or group `name` from `folder`, a host_vars or a group_vars.

        A vault for which no password was given is skipped, and its path is appended to `encrypted`.
        """
        if (str(folder), name) not in self._found_files:
            self._found_files[str(folder), name] = self._find_vars(folder, name)
        merged: dict[str, Definition] = {}
        for path in self._found_files[str(folder), name]:
            if path not in self._vars_files:
                self._vars_files[path] = self._parse_vars(path)
            if (variables := self._vars_files[path]) is None:
                encrypted.append(path)
            else:
                merged |= variables
        return merged

    def _find_vars(self, folder: Path, name: str) -> list[Path]:
        """Return the files of variables for the host or group `name` in `folder`, a host_vars or a group_vars.

        The first of name, name.yml, name.yaml and name.json is used, and a folder gives the files under it.
        Add warnings for similar names that Ansible ignores.
        """
        if folder not in self._listings:
            self._listings[folder] = {}
            if folder.is_dir():
                for path in entries(folder):
                    self._listings[folder].setdefault(_loosely(path.name), []).append(path)
        alike = self._listings[folder].get(_loosely(name), [])
        found = [path for suffix in _VARS_SUFFIXES for path in alike if path.name == name + suffix]
        self.warnings += [f"{path} is ignored, as in Ansible, since {found[0]} exists" for path in found[1:]]
        if not found:
            self.warnings += [f"{path} is ignored for {name}, as in Ansible; name it {name}.yml" for path in alike]
        return list(_vars_files(found[0], self.warnings)) if found else []

    def _parse_vars(self, path: Path) -> dict[str, Definition] | None:
        """Return a file's variables, or warn and return None if it is a vault and no password was given."""
        if not self.vault and is_vault(read_text(path)):
            self.warnings.append(f"{path} is encrypted, so remedis does not see the variables in it. {NO_PASSWORD}")
            return None
        return read_variables(path, self.vault, self.warnings)


def _loosely(name: str) -> str:
    """Return a file's name in lower case and without its endings, so that Cache.YML and cache.yml.txt give `cache`."""
    return re.sub(r"(\.ya?ml|\.json)?(\.txt)?$", "", name.lower())


def entries(folder: Path) -> list[Path]:
    """Return the paths in a folder, sorted by name. Raise UsageError if it cannot be read."""
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None


def _vars_files(path: Path, warnings: list[str]) -> Iterator[Path]:
    """Yield the file itself, or the files of variables under a folder. Warn of those with a mistyped ending.

    Hidden files and backups that end in ~ are skipped.
    """
    if not path.is_dir():
        yield path
        return
    for entry in entries(path):
        if entry.name.startswith(".") or entry.name.endswith("~"):
            continue
        if entry.suffix in _VARS_SUFFIXES:
            yield from _vars_files(entry, warnings)
        elif re.search(r"\.(ya?ml|json)(\.txt)?$", entry.name, re.IGNORECASE):
            warnings.append(f"{entry} is ignored, as in Ansible; name it {_loosely(entry.name)}.yml")
