"""Readers for Ansible's inventory formats: INI, YAML and the JSON of `ansible-inventory --list`."""

import ast
import io
import itertools
import json
import math
import re
import shlex
import string
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from remedis.core.documents import Float, Integer, Map, Unsafe, Vaulted, parse_yaml, read_text, sequence
from remedis.core.errors import UsageError
from remedis.core.text import did_you_mean
from remedis.inventory.dynamic import is_dynamic, list_with_ansible
from remedis.inventory.groups import MAX_HOSTS, Inventory, entries
from remedis.inventory.templating import Definition, definitions
from remedis.inventory.vars_files import as_secrets, without_quotations
from remedis.inventory.vault import Vault, is_vault

MAX_LINE = 100_000  # of an INI file; the time to split a word grows with the square of its length
MAX_NAME = 255
_IGNORED_NAMES = ("group_vars", "host_vars", "vars_plugins")
_IGNORED_ENDINGS = (*".pyc .pyo .swp .bak .rpm .md .txt .rst .orig .cfg .retry".split(), "~")  # noqa: SIM905
_YAML_START = re.compile(r"---|%YAML|\S+:(\s|$)")
_SECTION = re.compile(r"\[([^:\]\s]+)(?::(\w+))?\]\s*(?:[#;].*)?")
_RANGE = re.compile(r"\[([0-9]{0,9}|[a-zA-Z]):([0-9]{1,9}|[a-zA-Z])(?::([1-9][0-9]{0,8}))?\]")
_WITH_PORT = re.compile(r"(?:\[([0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)\]|((?:[^:\[\]]|\[[^\]]*\])+)):([0-9]+)")
_SET_TWICE = re.compile(r": .* is(?= already set | set twice)", re.DOTALL)
_HOST_NAME = re.compile(r"[\w.@/+%-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*")


def load_inventory(paths: Sequence[Path], vault: Vault) -> Inventory:
    """Read files, folders and dynamic sources into one inventory. Raise UsageError for a missing path or no hosts.

    Encrypted files are opened with `vault`, and their values are marked as secrets.
    A path that holds a script or a plug-in is read by running `ansible-inventory`.
    """
    inventory = Inventory([path if path.is_dir() else path.parent for path in paths], vault)
    for path in paths:
        if not path.exists():
            raise UsageError(
                f"there is no inventory at {path}. Give one with --inventory, name a server with --url, "
                "or start one with `remedis init DIR`."
            )
        texts = {file: read_text(file) for file in _files(path, inventory.warnings)}
        decrypted = {file: vault.open(text, str(file)) for file, text in texts.items() if is_vault(text)}
        texts |= decrypted
        if any(is_dynamic(file, text) for file, text in texts.items()):  # a plug-in may build on the files beside it
            _read_json(list_with_ansible(path, texts.values(), vault, has_secrets=bool(decrypted)), path, inventory)
            _mark_secrets(decrypted, inventory)
            continue
        for file, text in texts.items():
            read = _read_encrypted if file in decrypted else _read
            read(text, file, inventory)
    if not inventory.hosts:
        raise UsageError("; ".join([f"the inventory {paths[0]} lists no hosts", *inventory.warnings[:1]]))
    return inventory


def _files(path: Path, warnings: list[str]) -> Iterator[Path]:
    """Yield the file itself, or the inventory files under a folder, without those that Ansible ignores.

    Add a warning for an ignored file that looks like an inventory, such as hosts.txt.
    """
    if not path.is_dir():
        yield path
        return
    for entry in entries(path):
        name = entry.name
        if re.fullmatch(r"(hosts|inventory|.+\.(ini|ya?ml|json))\.txt", name, re.IGNORECASE):  # as Notepad saves it
            warnings.append(f"{entry} is ignored, as in Ansible; name it {entry.stem}")
        if not (name.startswith(".") or name in _IGNORED_NAMES or name.endswith(_IGNORED_ENDINGS)):
            yield from _files(entry, warnings)


def _read_encrypted(text: str, path: Path, inventory: Inventory) -> None:
    """Add the decrypted `text` of an inventory file to the inventory, and mark its variables' values as secrets.

    Errors and warnings quote no value. The names of hosts and groups may be shown.
    """
    earlier = len(inventory.warnings)
    with without_quotations(path, "as an inventory"):
        _read(text, path, inventory)
    # A password with a comma can read as the same name twice.
    inventory.warnings[earlier:] = [_SET_TWICE.sub(": a name is", each) for each in inventory.warnings[earlier:]]
    for variables in (*inventory.hosts.values(), *(group.variables for group in inventory.groups.values())):
        variables |= as_secrets(
            {name: found for name, found in variables.items() if found.place.startswith(f"{path}:")}
        )


def _mark_secrets(decrypted: Mapping[Path, str], inventory: Inventory) -> None:
    """Mark the variables that encrypted files set as secrets, since `ansible-inventory` lists them as plain values.

    `decrypted` has the plain text of each such file.
    """
    own = Inventory([inventory.folder], inventory.vault)
    for path, text in decrypted.items():
        with suppress(UsageError):  # it may configure a plug-in, or name a group of another file
            _read(text, path, own)
    pairs = [(inventory.hosts.get(name, {}), variables) for name, variables in own.hosts.items()]
    pairs += [
        (inventory.group(name).variables, group.variables) for name, group in own.groups.items() if group.variables
    ]
    for listed, secret in pairs:
        listed |= as_secrets({name: found for name, found in listed.items() if name in secret})


def _read(text: str, path: Path, inventory: Inventory) -> None:
    """Add one file's text to the inventory, as JSON, YAML or INI, by what its name or its first line shows."""
    lines = (line[0].strip() for line in re.finditer(r".+", text))
    first = next((line for line in lines if line and line[0] not in "#;"), "")
    braced = first.startswith("{") and path.suffix.lower() not in (".yml", ".yaml")
    if braced or (first and path.suffix.lower() == ".json" and not _YAML_START.match(first)):
        _read_json(text, path, inventory)
    elif path.suffix.lower() in (".yml", ".yaml") or _YAML_START.match(first):
        _read_groups(parse_yaml(text, path, inventory.warnings), str(path), inventory)
    else:
        _IniReader(inventory).read(text, path)


class _IniReader:
    """A reader that adds one INI file to an inventory, a line at a time."""

    def __init__(self, inventory: Inventory) -> None:
        """Start in the section [ungrouped]. The groups that the inventory has already count as declared."""
        self._inventory = inventory
        self._group = "ungrouped"
        self._kind = "hosts"
        self._declared = set(inventory.groups)
        self._mentioned: dict[str, str] = {}  # groups that must be declared somewhere, and where they were named
        # A child joins its parents when it is declared, which sets the order of their hosts.
        self._waiting_parents: dict[str, list[str]] = {}

    def read(self, text: str, path: Path) -> None:
        """Add the file's hosts, groups and variables. Raise UsageError for a bad line or an undeclared group."""
        readers = {"hosts": self._host, "vars": self._variable, "children": self._child}
        for number, raw in enumerate(io.StringIO(text), 1):
            line = raw.strip()
            place = f"{path}:{number}"
            if not line or line[0] in "#;":
                continue
            if len(line) > MAX_LINE:
                raise UsageError(f"{place}: the line is longer than the limit of {MAX_LINE:,} characters")
            if section := _SECTION.fullmatch(line):
                self._section(section[1], (section[2] or "hosts").lower(), place)
            elif line.startswith("[") and line.endswith("]"):
                raise UsageError(f"{place}: a section is [group], [group:vars] or [group:children], without spaces")
            else:
                readers[self._kind](line, place)
        for name, place in self._mentioned.items():
            if name not in self._declared:
                raise UsageError(f"{place}: there is no group {name}.{did_you_mean(name, self._declared)}")

    def _section(self, group: str, kind: str, place: str) -> None:
        """Make a [group], [group:vars] or [group:children] section the current one, and create the group if it is new.

        All but :vars declare the group, and link it to the parents that have named it so far.
        Raise UsageError for any other kind of section.
        """
        if kind not in ("hosts", "vars", "children"):
            raise UsageError(f"{place}: a section is [group], [group:vars] or [group:children]")
        self._group = group
        self._kind = kind
        self._inventory.group(group)
        if kind == "vars":
            self._mentioned.setdefault(group, place)
            return
        self._declared.add(group)
        for parent in self._waiting_parents.pop(group, ()):
            self._inventory.add_child(group, parent)

    def _child(self, line: str, place: str) -> None:
        """Add the group on a line of [group:children] as a child. One that is not declared yet is added when it is.

        Raise UsageError if the line sets a variable.
        """
        child = line.partition("#")[0].strip()
        if "=" in child:
            raise UsageError(f"{place}: expected a group's name; variables go under [{self._group}:vars]")
        if child in self._declared:
            self._inventory.add_child(child, self._group)
        else:
            self._waiting_parents.setdefault(child, []).append(self._group)
        self._mentioned.setdefault(child, place)

    def _variable(self, line: str, place: str) -> None:
        """Set the variable on a line of [group:vars]. Warn of curly quotes or a comment that end up in the value."""
        assigned = _assignments([line], place)
        self._inventory.group(self._group).variables.update(assigned)
        ((name, (value, _)),) = assigned.items()
        _note_curly_quotes(assigned, self._inventory)
        has_comment = isinstance(value, str) and line.endswith(value) and re.search(r"\s[#;]", value)
        if has_comment and name.startswith(("redis_", "ansible_")):
            self._inventory.warnings.append(
                f"{place}: as in Ansible, what looks like a comment is part of {name}; put the value in quotes"
            )

    def _host(self, line: str, place: str) -> None:
        """Add the host or the range of hosts on a line to the current group, with their variables.

        Warn of curly quotes, and of a value that an unquoted # cuts short.
        """
        try:
            pattern, *words = shlex.split(line, comments=True)
        except ValueError as error:
            raise UsageError(f"{place}: {str(error).lower()}") from None
        assigned = _assignments(words, place)
        _note_curly_quotes(assigned, self._inventory)
        name = next(reversed(assigned), "")
        if name.startswith(("redis_", "ansible_")) and f"{words[-1]}#" in line:
            self._inventory.warnings.append(f"{place}: as in Ansible, {name} ends at the #; put the value in quotes")
        _add_hosts(pattern, self._group, assigned, place, self._inventory)


def _note_curly_quotes(assigned: Mapping[str, Definition], inventory: Inventory) -> None:
    """Add a warning to the inventory for each assigned value that begins with a curly quote."""
    for name, (value, place) in assigned.items():
        if isinstance(value, str) and value.startswith(("\u2018", "\u201c", "\u201e")):
            inventory.warnings.append(f"{place}: the curly quotes are part of {name}; use straight ones")


def _assignments(words: list[str], place: str) -> dict[str, Definition]:
    """Return the variables that name=value words set. Raise UsageError for any other word."""
    assigned = {}
    for word in words:
        name, equals, value = (part.strip() for part in word.partition("="))
        if not equals or not re.fullmatch(r"[\w.-]+", name):
            raise UsageError(f"{place}: expected name=value; on a host's line, quote a value with spaces")
        assigned[name] = Definition(_literal(value), place)
    return assigned


def _literal(text: str) -> Any:
    """Return an INI value as a Python literal where it is one, as Ansible does, and otherwise as the text itself.

    A number remembers how it was written, and a tuple becomes a list.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    written = text.partition(" #")[0].strip()
    if type(value) is int:
        return Integer.spelt(value, written)
    if type(value) is float:
        return Float.spelt(value, written)
    if isinstance(value, tuple | list):
        return sequence(list(value))
    return value if value is None or isinstance(value, str | bool | dict) else text


def _read_json(text: str, path: Path, inventory: Inventory) -> None:
    """Add the groups and hosts of a JSON inventory, such as the output of `ansible-inventory --list`.

    The variables under `_meta.hostvars` are added too. Raise UsageError for invalid JSON.
    """

    def restore(pairs: list[tuple[str, Any]]) -> Any:
        """Return a JSON object as a Map, or as the vaulted or unsafe value that it encodes. Warn of repeated keys."""
        mapping = Map(path, 1)
        for key, value in pairs:
            if key in mapping:
                inventory.warnings.append(f"{path}: {key} is set twice; the later one wins")
            mapping[key] = sequence(value) if isinstance(value, list) else value
        if "__ansible_vault" in mapping:
            return Vaulted(str(mapping["__ansible_vault"]))
        return Unsafe(mapping["__ansible_unsafe"]) if "__ansible_unsafe" in mapping else mapping

    try:
        document = json.loads(
            text,
            object_pairs_hook=restore,
            parse_int=lambda n: Integer.spelt(int(n), n),
            parse_float=lambda n: Float.spelt(float(n), n),
        )
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path}: holds a value that is too deeply nested or too long") from None
    meta = _mapping(_mapping(document, str(path), "groups").pop("_meta", None), str(path), "_meta")
    _read_groups(document, str(path), inventory)
    for host, variables in _mapping(meta.get("hostvars"), str(path), "hostvars").items():
        inventory.add_host(host, "ungrouped", definitions(_mapping(variables, str(path), host)), str(path))


def _read_groups(groups: Any, place: str, inventory: Inventory, parent: str | None = None) -> None:
    """Add the groups of a YAML or JSON mapping to the inventory, with their hosts, variables and children.

    With `parent`, they become children of that group. Raise UsageError for a group with any other key.
    """
    groups = _mapping(groups, place, "groups", names=parent is not None)
    for name, body in groups.items():
        here = groups.place(name)
        group = inventory.group(name)
        if parent:
            inventory.add_child(name, parent)
        body = _mapping(body, here, f"group {name}")
        if unknown := body.keys() - {"hosts", "vars", "children"}:
            key = min(unknown)
            hint = did_you_mean(key, ["hosts", "vars", "children"])
            raise UsageError(f"{body.place(key)}: a group has hosts, vars and children, not {key}.{hint}")
        group.variables.update(definitions(_mapping(body.get("vars"), here, "vars")))
        hosts = _mapping(body.get("hosts"), here, "hosts", names=True)
        for pattern, variables in hosts.items():
            line = hosts.place(pattern)
            _add_hosts(pattern, name, definitions(_mapping(variables, line, pattern)), line, inventory)
        _read_groups(body.get("children"), here, inventory, name)


def _mapping(value: Any, place: str, what: str, *, names: bool = False) -> Map:
    """Return the value as a mapping, empty for None. Otherwise raise UsageError, which calls the value `what`.

    With `names`, a name or a list of names is accepted too. The names become the keys.
    """
    if isinstance(value, Map):
        return value
    listed = [value] if isinstance(value, str) else value
    if value is not None and not (names and isinstance(listed, list) and all(isinstance(n, str) for n in listed)):
        raise UsageError(f"{place}: expected a mapping for {what}")
    path, _, line = place.rpartition(":")
    mapping = Map(Path(path), int(line)) if line.isdigit() else Map(Path(place), 1)
    mapping.update(dict.fromkeys(listed or ()))
    return mapping


def _add_hosts(pattern: str, group: str, variables: Mapping[str, Definition], place: str, inventory: Inventory) -> None:
    """Add each host that a pattern such as db[01:09]:2222 stands for to `group`, with these variables.

    A port at its end becomes ansible_port, unless `variables` has that. Raise UsageError for a bad name.
    """
    if len(pattern) > MAX_NAME:
        raise UsageError(f"{place}: a host's name is longer than the limit of {MAX_NAME} characters")
    if with_port := _WITH_PORT.fullmatch(pattern):
        pattern = with_port[1] or with_port[2]
        # As in Ansible, this is the port for SSH.
        variables = {"ansible_port": Definition(int(with_port[3][:9]), place), **variables}
    for name in _expand(pattern, place):
        if not _HOST_NAME.fullmatch(name):
            raise UsageError(f"{place}: this line does not start with a host name or a range such as db[01:09]")
        inventory.add_host(name, group, variables, place)


def _expand(pattern: str, place: str) -> Iterator[str]:
    """Yield the host names that a pattern with ranges stands for, such as db[01:09].

    Raise UsageError for an invalid range, or for more than MAX_HOSTS names.
    """
    pieces = _RANGE.split(pattern)
    choices = [[pieces[0]]]
    for index in range(1, len(pieces), 4):
        first, last, step, literal = pieces[index : index + 4]
        choices += [_range(first or "0", last, int(step or 1), place), [literal]]
        if math.prod(map(len, choices)) > MAX_HOSTS:
            raise UsageError(f"{place}: the ranges give more than the limit of {MAX_HOSTS:,} hosts")
    return map("".join, itertools.product(*choices))


def _range(first: str, last: str, step: int, place: str) -> list[str]:
    """Return the numbers or letters of a host range such as [01:09], inclusive, with leading zeros kept.

    Raise UsageError at `place` (file:line) if the range is empty, or its zero-padded ends differ in length.
    """
    if first.isalpha() and last.isalpha():
        letters = string.ascii_letters
        values = list(letters[letters.index(first) : letters.index(last) + 1 : step])
    elif first.isdigit() and last.isdigit():
        width = len(first) if first.startswith("0") and len(first) > 1 else 0
        if width and width != len(last):
            raise UsageError(f"{place}: both ends of [{first}:{last}] need the same number of digits")
        values = [str(n).zfill(width) for n in range(int(first), int(last) + 1, step)[: MAX_HOSTS + 1]]
    else:
        values = []
    if not values:
        raise UsageError(f"{place}: the range [{first}:{last}] is empty")
    return values
