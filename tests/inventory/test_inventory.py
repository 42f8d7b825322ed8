"""Inventories as teams really have them. Only the tests of SSH connect, to an sshd of their own."""

import os
import pwd
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from remedis.core.errors import Failure, Unreachable, UsageError
from remedis.inventory.fleet import Fleet
from remedis.operations.diagnose.bigkeys.owners import open_owners
from remedis.sandbox.servers import HOST
from remedis.server.endpoint import SshLogin
from remedis.server.ssh import SshPool
from remedis.server.ssh_config import look_up
from tests.support.cli import ROOT, remedis
from tests.support.sshd import agent, home, make_key, public, sshd  # noqa: F401

# ruff: noqa: F811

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
    with pytest.raises(UsageError, match=r"encrypted.*--vault-password-file"):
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
        ({"hosts": "// ours\n{}", "name": "hosts.json"}, "hosts.json:1: not valid JSON"),
        ({"name": "hosts.txt"}, "lists no hosts.*name it hosts"),
        ({"group_vars__all": "a: 1\nredis_password:\u00a0Secret\nb: 2"}, "line 2 has a no-break"),
        ({"group_vars__all": "redis_password: !!binary Secret"}, "unknown YAML tag"),
        ({"group_vars__all": 'redis_password: "Secret\\U99999999"'}, "not valid YAML"),
        ({"group_vars__all": "redis_host: '{{ 5 | split }}'"}, "all.yml:1: cannot evaluate redis_host"),
        ({"group_vars__all": "redis_host: '{{ x | mandatory | default(1) }}'"}, "'x' is undefined"),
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
    assert outcome.code == 2
    assert outcome.out == ""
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


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"group_vars__all": "redis_config:\n\u00a0\u00a0maxmemory: 2gb"}, "all.yml:2: YAML reads a no-break"),
        ({"group_vars__all": "redis_password: \u201cx\u201d"}, "all.yml:1: YAML reads curly quotes"),
        ({"hosts": "a redis_password=\u201cx\u201d"}, "hosts:1: the curly quotes are part of redis_password"),
        ({"hosts": "a redis_password=ab#cd"}, "hosts:1: as in Ansible, redis_password ends at the #"),
        ({"hosts": '{"all": {"hosts": {"a": {}, "a": {}}}}'}, "a is set twice"),
        ({"hosts": "a redis_password='ab#cd' # ours", "group_vars__all": 'x: "\u00a0"'}, None),
    ],
)
def test_text_that_reads_otherwise_than_it_looks_is_a_warning(fleet, files, said):
    (loaded := fleet(**files)).select()
    assert [said in warning for warning in loaded.warnings] == [True] * bool(said)


def test_a_misnamed_file_in_a_folder_of_variables_is_a_warning(fleet, tmp_path):
    (folder := tmp_path / "inventory/group_vars/all").mkdir(parents=True)
    (folder / "main.yml.txt").write_text("redis_port: 7009")
    (loaded := fleet()).select()
    assert "name it main.yml" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("files", "password"),
    [
        ({"hosts": '{"all": {"hosts": {"a": {"redis_password": 1.10}}}}'}, "1.10"),
        ({"hosts": "a", "host_vars__a": r'{"redis_password": "\ud83d\ude00"}'}, "\U0001f600"),
        ({"hosts": "a", "host_vars__a": "pin: 0123\nredis_password: \"{{ 'x' ~ pin }}\""}, "x0123"),
        ({"hosts": "a", "host_vars__a": "all: !unsafe ['{{ x }}']\nredis_password: '{{ all[0] }}'"}, "{{ x }}"),
    ],
)
def test_a_password_arrives_as_it_was_written(fleet, files, password):
    assert endpoints(fleet(**files)) == {"a": (6379, password)}


# Each value is what ansible-core 2.19 gives.
@pytest.mark.parametrize(
    ("template", "value"),
    [
        (r"{{ 'db-7' | regex_replace('db-(\d)', '\1') }}", "7"),
        (r"{% set tab = '\t' %}{{ tab }}", "\t"),
        ("{{ names }}\n", ["a", "b"]),
        ("{{ names[0] }}\n", "a\n"),
        ("{% if names %}\n{{ names }}{% endif %}\n", ["a", "b"]),
        ("{% for name in names %}\n{{ name }}\n{% endfor %}\n", "a\nb\n"),
        ("{% macro m() %}<{{ caller() }}>{% endmacro %}{% call m() %}x{% endcall %}", "<x>"),
        ("{% filter upper %}x{% endfilter %}", "X"),
        ("{{ {'a': {'b': 1}} }}", {"a": {"b": 1}}),
        ("{{ not (names | select('eq', 'z')) }}", True),
        ("{{ names | map('upper') == ['A', 'B'] }}", True),
        ("x{{ names | map('upper') }} {{ sizes }}", "x['A', 'B'] {'k': {'a': 1}}"),
        ("{{ sizes.keys() }}", ["k"]),
        ("{{ sizes | tojson }}", '{"k": {"a": 1}}'),
        ("{{ sizes | combine([{'k': {'b': 2}}], recursive=true) }}", {"k": {"a": 1, "b": 2}}),
        ("{{ absent.a.b | default(1) }}", 1),
        ("{{ none | ternary(1, 2, 3) }}", 3),
        ("{{ 7001 is match('7') }}", True),
    ],
)
def test_a_template_gives_what_ansible_s_does(fleet, template, value):
    (host,) = fleet("a", host_vars__a="names: [a, b]\nsizes: {k: {a: 1}}").select()
    assert host.variables.render(template, "here") == value


@pytest.mark.parametrize(
    ("pattern", "names"), [("~a|b:!staging", "a"), ("~(?:a|z):staging", "ab"), ("~a[:]?,b", "ab"), ("@FILE", "b")]
)
def test_a_regular_expression_ends_at_a_colon_and_a_file_may_have_comments(fleet, tmp_path, pattern, names):
    (file := tmp_path / "retry").write_text("\ufeff# not a\r\n\r\nb\r\n")
    assert [host.name for host in fleet().select(pattern.replace("FILE", str(file)))] == list(names)


def test_an_empty_file_of_names_does_not_select_every_host(fleet, tmp_path):
    (tmp_path / "retry").write_text("\n")
    with pytest.raises(UsageError, match="names no hosts"):
        fleet().select(f"@{tmp_path}/retry,!staging")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("owners.csv", "Team,Pattern\nsales,promo:*\n"),
        ("owners.csv", "pattern,note,owner\npromo:*,since May,sales\n"),
        ("owners.txt", "promo:[a,1]*  sales\n"),
        ("owners.txt", "promo:* -> sales\n"),
        ("owners.txt", "promo:* => sales\n"),
    ],
)
def test_an_owners_file_may_name_its_columns_or_use_arrows(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with open_owners(tmp_path / name) as owners:
        assert owners.of(b"promo:1") == "sales"


@pytest.mark.parametrize("line", ["promo:*  # whose?", "promo:*, user:*  sales", "\u200bpromo:*  sales"])
def test_an_owner_s_line_that_would_be_misread_is_refused(tmp_path, line):
    (tmp_path / "owners").write_text(f"* platform\n{line}\n")
    with pytest.raises(UsageError, match="owners:2: "), open_owners(tmp_path / "owners"):
        pass


@pytest.mark.skipif(not shutil.which("ssh"), reason="there is no ssh")
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("Host other # and db\n Port 1\nHost db\n Port 2 # ours\n User ops\n", {"port": 2, "user": "ops"}),
        ("Host db\n Include MORE\n HostName %h.invalid\n", {"user": "included", "hostname": "db.invalid"}),
        (
            "Host db\n ProxyCommand relay %h %p\nHost *\n ProxyJump b\n",
            {"proxy_command": "relay db 22", "proxy_jump": None},
        ),
        ("Host db\n ProxyJump b\nHost *\n ProxyCommand relay\n", {"proxy_command": None, "proxy_jump": "b"}),
        ("HostKeyAlias shared\nPort 2\n", {"host_key_name": "shared", "key_files": []}),
    ],
)
def test_ssh_config_reads_as_ssh_reads_it(home, config, expected):
    (home / "more").write_text("Host db\n User included\nHost other\n Port 3\n")
    (path := home / "config").write_text(config.replace("MORE", str(home / "more")))
    settings = look_up(SshLogin("db", options=(("configfile", str(path)),)))
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.fixture
def over_ssh(sshd):
    def run(*options, command="echo hello", host=HOST):
        with closing(SshPool(30)) as pool:
            return pool.run(SshLogin(host, sshd.port, sshd.user, str(sshd.key), options), command, b"", 30)[1]

    return run


RELAY = """
import os, select, socket, sys
far = socket.create_connection((sys.argv[1], int(sys.argv[2]))).detach()
while data := os.read(ready := select.select([0, far], [], [])[0][0], 4096):
    os.write(1 if ready == far else far, data)
"""


def test_a_proxy_command_runs_in_a_shell_with_the_inventory_s_port(over_ssh, home):
    (home / "relay.py").write_text(RELAY)
    assert over_ssh(("proxycommand", f'"{sys.executable}" "$HOME/relay.py" %h "%p"')) == b"hello\n"
    with pytest.raises(Unreachable):
        over_ssh(("proxycommand", "false"))
    with pytest.raises(Failure, match="not a host name"):
        over_ssh(("proxycommand", "false %h"), host="two words")


def test_any_host_key_on_record_is_accepted_also_by_a_wildcard(over_ssh, sshd, home):
    old = public(make_key(home / "old"))
    known = f"[127.*]:{sshd.port} {public(sshd.host_key)}\n[{HOST}]:{sshd.port} {old}\n"
    (home / ".ssh/known_hosts").write_text(known)
    assert over_ssh() == b"hello\n"
    (home / ".ssh/known_hosts").write_text(f"![{HOST}]:*,{known}")
    with pytest.raises(Failure, match="has changed"):
        over_ssh()


def test_identities_only_still_gets_a_locked_key_from_the_agent(over_ssh, sshd, sandbox, monkeypatch):
    with agent(sandbox.folder / "agent.sock", sshd.key) as path:
        subprocess.run(["ssh-keygen", "-q", "-p", "-P", "", "-N", "phrase", "-f", sshd.key], check=True)
        monkeypatch.setenv("SSH_AUTH_SOCK", path)
        assert over_ssh(("identitiesonly", "yes")) == b"hello\n"


def test_a_command_that_is_cut_off_or_a_missing_config_is_a_failure_of_ssh(over_ssh, home):
    assert over_ssh(command="printf %s 'caf\udce9'") == b"caf\xe9"
    if pwd.getpwuid(os.getuid()).pw_shell.endswith("bash"):  # dash outlives its command, and reports an exit code
        with pytest.raises(Failure, match="cut off"):
            over_ssh(command="kill -9 $$")
    with pytest.raises(Failure, match="no SSH config file"):
        over_ssh(("configfile", str(home / "absent")))
