"""Inventories as teams really have them. No test here connects to a host."""

import pytest

from remedis.errors import UsageError
from remedis.fleet.fleet import Fleet
from tests.support.cli import ROOT, remedis

pytestmark = pytest.mark.serverless

INI = "[cache]\na redis_port=7001\nb\n\n[staging]\nb\n\n[cache:vars]\nredis_password=café\n"
YAML = "cache:\n  hosts:\n    a:\n      redis_port: 7001\n    b:\n  vars:\n    redis_password: café\n"
VAULT = "$ANSIBLE_VAULT;1.1;AES256\n6162\n"
VAULTED = "!vault |\n  $ANSIBLE_VAULT;1.1;AES256\n  6162\n"


@pytest.fixture
def fleet(tmp_path):
    def load(hosts=INI, name="hosts", encoding="utf-8", newline="\n", **files):
        (folder := tmp_path / "inventory").mkdir(exist_ok=True)
        named = {key.replace("__", "/") + ".yml": text for key, text in files.items()}
        for path, text in {name: hosts, **named}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding, newline=newline)
        return Fleet(folder, [])

    return load


def endpoints(fleet):
    return {host.name: (host.endpoint.port, host.endpoint.password) for host in fleet.select()}


@pytest.mark.parametrize(("name", "text"), [("hosts.ini", INI), ("hosts.yml", YAML), ("hosts", YAML)])
def test_files_from_notepad_read_the_same(fleet, name, text):
    loaded = fleet(text, name, "utf-8-sig", "\r\n", host_vars__b="redis_port: 7002\n")
    assert endpoints(loaded) == {"a": (7001, "café"), "b": (7002, "café")}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_cure(fleet, encoding):
    with pytest.raises(UsageError, match="save it again with the encoding UTF-8"):
        fleet(encoding=encoding)


@pytest.mark.parametrize("written", ["0123", "1_000", "1.10", "12:30", "0x1F", "1e5"])
def test_a_password_that_looks_like_a_number_keeps_its_spelling(fleet, written):
    loaded = fleet(f"a redis_password={written}\nb\n", host_vars__b=f"redis_password: {written}\n")
    assert endpoints(loaded) == dict.fromkeys("ab", (6379, written))


def test_lookups_read_the_environment_and_files(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHE_PORT", "7005")
    (tmp_path / "password").write_text("{{ not a template }}\r\n")
    text = (
        "redis_port: \"{{ lookup('env', 'CACHE_PORT') }}\"\nredis_password: \"{{ lookup('file', '../password') }}\"\n"
    )
    assert endpoints(fleet("a", group_vars__all=text)) == {"a": (7005, "{{ not a template }}")}
    monkeypatch.delenv("CACHE_PORT")
    with pytest.raises(UsageError, match=r"all\.yml:1: .*CACHE_PORT is not set"):
        endpoints(fleet("a", group_vars__all=text))


def test_variables_that_remedis_does_not_use_are_never_evaluated(fleet):
    unused = f"token: {VAULTED}broken: '{{{{ nothing | odd_filter }}}}'\nrun: \"{{{{ lookup('pipe', 'false') }}}}\"\n"
    loaded = fleet(group_vars__all__main=unused, group_vars__all__vault=VAULT)
    assert endpoints(loaded) == {"a": (7001, "café"), "b": (6379, "café")}
    assert "vault.yml is encrypted" in loaded.warnings[0]


@pytest.mark.parametrize(
    "files",
    [
        {"host_vars__a": f"redis_password: {VAULTED}"},
        {"host_vars__a": "redis_password: '{{ vault_redis_password }}'", "group_vars__all": VAULT},
        {"host_vars__a": f"redis_password: '{{{{ hidden }}}}'\nhidden: {VAULTED}"},
    ],
)
def test_a_vaulted_value_that_is_needed_gets_the_way_round(fleet, files):
    with pytest.raises(UsageError, match=r"encrypted.*lookup\('env'"):
        endpoints(fleet(**files))


def aliases(count, width):
    lines = [f"v{n}: &v{n} [{', '.join([f'*v{n - 1}'] * width)}]" for n in range(1, count)]
    return "\n".join(["v0: &v0 [x]", *lines])


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"group_vars__all": aliases(12, 9)}, "limit of 2,000,000 values"),
        ({"group_vars__all": aliases(900, 1)}, "limit of 64 levels"),
        ({"group_vars__all": "a: " + "[" * 200}, "limit of 64 levels"),
        ({"hosts": "db[1:999999999]"}, "limit of 100,000 hosts"),
        ({"hosts": "db[1:999]-[1:999]-[1:999]"}, "limit of 100,000 hosts"),
        ({"hosts": "db[1:99999]\n" * 1000}, "limit of 500,000 times"),
        ({"hosts": '{"a": ' * 100_000}, "too deeply nested"),
        ({"hosts": "[a:children]\nb\n[b:children]\na\n[a]\nx"}, "their own children"),
        ({"hosts": "db[9:1]"}, "hosts:1: the range"),
        ({"hosts": "[cache]\na\n[cahce:vars]\nx=1"}, "hosts:3: there is no group cahce. Did you mean cache"),
        ({"hosts": "a redis_password=my Secret"}, "hosts:1: expected name=value"),
        ({"hosts": "[a:children]\nredis_password=Secret"}, "variables go under"),
        ({"host_vars__a": "redis_password: 'x{% Secret'"}, "mark literal text with !unsafe"),
        ({"hosts": "a redis_port=70000"}, "hosts:1: redis_port of a"),
        ({"hosts": "a redis_tls=maybe"}, "expected yes or no"),
        ({"hosts": "a ansible_connection=shh"}, "Did you mean ssh"),
        ({"hosts": "#!/bin/sh\necho {}"}, "ansible-inventory --list"),
        ({"hosts": "plugin: aws_ec2"}, "ansible-inventory --list"),
        ({"hosts": "cache:\n  host:\n    a:"}, "Did you mean hosts"),
        ({"group_vars__all": "redis_password=Secret"}, "expected variables as YAML"),
        ({"group_vars__all": "redis_password: 'Secret\nx: y"}, "not valid YAML"),
        ({"group_vars__all": "redis_host: '{{ redis_host }}'"}, "in terms of itself"),
        ({"group_vars__all": "redis_host: \"{{ ''.__class__ }}\""}, "unsafe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_inventory_is_refused_with_its_place_and_no_secret(fleet, files, said):
    with pytest.raises(UsageError, match=said) as caught:
        _ = [(host.endpoint, host.file_access) for host in fleet(**files).select()]
    assert "Secret" not in str(caught.value)


def test_a_misspelt_variable_is_a_warning_and_a_role_s_own_is_not(fleet):
    loaded = fleet("a redis_prot=7001 redis_version=7 redis_bind=x\nb Redis_Password=x\n")
    loaded.select()
    assert [warning.rpartition(" ")[2] for warning in loaded.warnings] == ["redis_port?", "redis_password?"]


@pytest.mark.parametrize(
    "pattern", ["cahce", "cache:!stagign", "cache:&stagign", "cache,zz*", "a:!a", "cache[5]", "!", "~("]
)
def test_a_pattern_that_is_misspelt_or_matches_nothing_is_exit_2(tmp_path, pattern):
    (tmp_path / "hosts").write_text(f"{INI}redis_socket={tmp_path}/none.sock\n")
    outcome = remedis("harden", "-i", tmp_path / "hosts", "--limit", pattern)
    assert (outcome.code, outcome.out) == (2, "")
    assert "stagign" not in pattern or "Did you mean staging?" in outcome.err


def test_what_ansible_reads_differently_than_it_looks_is_a_warning(fleet, tmp_path):
    (tmp_path / "inventory/group_vars").mkdir(parents=True)
    for name in ("all.yml.txt", "Cache.YML"):
        (tmp_path / "inventory/group_vars" / name).write_text("redis_port: 7009")
    loaded = fleet('[cache]\na\n[cache:vars]\nansible_user="ops"  # ours\nredis_password=x  # old\n')
    assert endpoints(loaded) == {"a": (6379, "x  # old")}
    said = ["hosts:5: as in Ansible, what looks like a comment", "name it all.yml", "name it cache.yml"]
    assert all(words in warning for words, warning in zip(said, loaded.warnings, strict=True))


def test_excluding_a_name_that_is_a_host_and_a_group_excludes_the_group(fleet):
    assert [host.name for host in fleet("other\n[cache]\ncache\nb\n").select("all:!cache")] == ["other"]


def test_a_peer_on_another_machine_never_gets_the_files_of_this_one(fleet):
    for host in fleet("a ansible_connection=local\nb ansible_user=ops redis_tunnel=yes\n").select():
        assert host.peer("127.0.0.1", 7002).file_access == host.file_access
        assert host.peer("elsewhere.invalid", 7002).file_access is None


def test_the_example_inventory_selects_nothing_until_its_lines_are_switched_on(fleet):
    text = (ROOT / "inventory/hosts.ini").read_text()
    with pytest.raises(UsageError, match="lists no hosts"):
        fleet(text)
    for start in ("cache-", "wallet[", "sentinel-"):
        text = text.replace(f"# {start}", start)
    assert len(endpoints(fleet(text))) == 9
