"""Generated inventories and patterns, read by remedis and by ansible-core."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from remedis.core.errors import UsageError
from remedis.inventory.fleet import Fleet

GROUPS = ["web", "cache", "eu", "db_1", "zone"]
HOSTS = ["a", "b.example.com", "n[1:3]", "n2", "m[08:10]", "x-[a:c]", "s[0:4:2]", "10.0.0.1", "p:2222"]
NAMES = ["one", "two", "ansible_port"]

values = st.sampled_from([1, 22, 1.5, True, None, "word", "two words", "no", "1", [1, "a"], {"k": 1}])
variables = st.dictionaries(st.sampled_from(NAMES[:2]), values, max_size=2)
host_lines = st.dictionaries(st.sampled_from(HOSTS), variables, max_size=3)
terms = st.sampled_from(
    [*GROUPS, "all", "ungrouped", "a", "n2", "n*", "*e*", "x-?", "~[nm]\\d", "~.*a", "10.0.0.1", "*.com"]
) | st.builds("{}{}".format, st.sampled_from([*GROUPS, "all"]), st.sampled_from(["[0]", "[-1]", "[1:2]", "[1:]"]))
patterns = st.lists(st.builds("{}{}".format, st.sampled_from(["", "", "!", "&"]), terms), min_size=1, max_size=3)


@st.composite
def inventories(draw):
    order = draw(st.permutations(GROUPS))
    groups = {"all": {"hosts": {"a": {}} | draw(host_lines), "vars": draw(variables), "children": []}}
    for name in GROUPS:
        below = order[order.index(name) + 1 :]
        groups[name] = {
            "hosts": draw(host_lines),
            "vars": draw(variables) | draw(st.sampled_from([{}, {}, {"ansible_group_priority": 5}])),
            "children": draw(st.lists(st.sampled_from(below), unique=True, max_size=2)) if below else [],
        }
    places = [f"group_vars/{name}" for name in groups] + ["host_vars/a", "host_vars/n2"]
    endings = st.sampled_from(["", ".yml", ".json", "/main.yml"])
    extra = draw(st.dictionaries(st.sampled_from(places), st.tuples(endings, variables), max_size=4))
    files = {place + ending: json.dumps(content) for place, (ending, content) in extra.items()}
    if draw(st.booleans()):
        files["90-more.yml"] = json.dumps({"eu": {"hosts": draw(host_lines), "vars": draw(variables)}})
    return files | ({"10-hosts": as_ini(groups)} if draw(st.booleans()) else {"10-hosts.yml": as_yaml(groups)})


def as_ini(groups):
    lines = []
    for name, group in groups.items():
        lines += [f"[{name}]"] * (name != "all")
        for host, assigned in group["hosts"].items():
            lines.append(" ".join([host, *(f'{key}="{value!r}"' for key, value in assigned.items())]))
        lines += [f"[{name}:vars]", *(f"{key} = {value}" for key, value in group["vars"].items())]
        lines += [f"[{name}:children]", *group["children"]]
    return "\n".join(lines)


def as_yaml(groups):
    return json.dumps({name: {**group, "children": dict.fromkeys(group["children"])} for name, group in groups.items()})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def ours(fleet):
    return {host.name: (host.groups, [host.variables.resolve(name) for name in NAMES]) for host in fleet.select()}


@pytest.fixture(scope="module")
def ansible(ansible_core):
    from ansible.inventory.manager import InventoryManager
    from ansible.parsing.dataloader import DataLoader
    from ansible.vars.manager import VariableManager

    def read(folder):
        inventory = InventoryManager(loader := DataLoader(), [str(folder)])
        manager = VariableManager(loader, inventory)
        found = {host.name: manager.get_vars(host=host) for host in inventory.get_hosts()}
        return inventory, {host: (v["group_names"], [v.get(name) for name in NAMES]) for host, v in found.items()}

    return read


@pytest.mark.slow
@settings(max_examples=50, phases=[Phase.generate])
@given(inventories(), st.lists(patterns, min_size=12, max_size=12))
def test_hosts_groups_variables_and_patterns_are_ansible_s(ansible, files, asked):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), files)
        fleet, (inventory, theirs) = Fleet(Path(folder), []), ansible(folder)
        assert ours(fleet) == theirs

        def matches(pattern):
            try:
                return {host.name for host in inventory.get_hosts(pattern)}
            except Exception as error:
                assert "subscript" in str(error) or isinstance(error, IndexError)
                return set()

        # Below a group's children, Ansible's order is that of a set, so a subscript there means nothing.
        deep = [name for name, group in inventory.groups.items() if any(c.child_groups for c in group.child_groups)]
        for words in asked:
            if any(word.lstrip("!&").startswith(f"{name}[") for word in words for name in deep):
                continue
            plain = not any("~" in word for word in words)
            pattern = (":" if plain and len(words) == 2 else ",").join(words)
            try:
                selected = {host.name for host in fleet.select(pattern)}
            except UsageError:  # stricter than Ansible, where a term may match nothing
                assert not all(matches(word.lstrip("!&")) for word in words), pattern
            else:
                assert selected == matches(pattern), pattern


@pytest.mark.slow
def test_the_json_of_ansible_inventory_reads_like_its_source(tmp_path):
    hosts = "lone\n[web]\nn[1:2]:2222 one=1\n[eu:children]\nweb\n[eu:vars]\ntwo='{{ one }}x'\n[empty]\n"
    secret = "token: !vault |\n  $ANSIBLE_VAULT;1.1;AES256\n  6162\n"
    write(tmp_path / "source", {"hosts": hosts, "host_vars/lone.yml": secret + "one: !unsafe '{{ raw }}'"})
    command = [sys.executable, "-m", "ansible.cli.inventory", "-i", tmp_path / "source", "--list"]
    environment = {**os.environ, "HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    (tmp_path / "list.json").write_bytes(done.stdout)
    listed = ours(Fleet(tmp_path / "list.json", []))
    assert listed == ours(Fleet(tmp_path / "source", []))
    assert listed["n2"] == (["eu", "web"], [1, "1x", 2222])
