"""A repository laid out as Ansible recommends, with vaults that ansible-vault has made."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

from remedis.core.secrets import HIDDEN, hide_secrets
from remedis.inventory.fleet import Fleet
from remedis.inventory.vault import PasswordSource
from remedis.sandbox.incidents import load_incident_b
from remedis.sandbox.servers import wait_until
from tests.support.ansible import ansible
from tests.support.cli import remedis
from tests.support.servers import client

pytestmark = [pytest.mark.any_server]

PASSWORD, PREFIX = "s3cret-Pw", "tenant-8f3a"


@pytest.fixture(scope="module")
def vaults(tmp_path_factory):
    """A whole file in format 1.1, and a value in format 1.2."""
    folder = tmp_path_factory.mktemp("vaults")
    (folder / "password").write_text("open sésame\n")
    (folder / "vault.yml").write_text(f"vault_redis_password: {PASSWORD}\nvault_prefix: {PREFIX}\n")
    assert not ansible("vault", "encrypt", "--vault-password-file=password", "vault.yml", cwd=folder).returncode
    value = ansible("vault", "encrypt_string", "--vault-id=prod@password", "-n", "redis_password", PASSWORD, cwd=folder)
    assert ";1.2;AES256;prod" in value.stdout
    return (folder / "vault.yml").read_text(), value.stdout


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text).lstrip("\n"))
    return Path(path)


@pytest.fixture
def repository(tmp_path, monkeypatch, server, vaults):
    (folder := tmp_path / "repository").mkdir(mode=0o755)
    monkeypatch.chdir(folder)
    save("ansible.cfg", "[defaults]\ninventory = inventories/production ; the default\n")
    save("inventories/production/hosts", f"[cache]\ncache-1 ansible_host=127.0.0.1 redis_port={server.port}\n")
    save(
        "inventories/production/group_vars/cache/vars.yml",
        "redis_password: false\nredis_requirepass: '{{ vault_redis_password }}'",
    )
    save("inventories/production/group_vars/cache/vault.yml", vaults[0])
    save(".vault_pass", "open sésame\n")
    return folder


@pytest.mark.parametrize("way", ["flag", "script", "environment", "identity list", "ansible.cfg", "windows"])
def test_each_way_to_give_the_password(repository, monkeypatch, way):
    flags = ["--vault-password-file", ".vault_pass"] if way in ("flag", "script", "windows") else []
    if way == "script":
        save(".vault_pass", "#!/bin/sh\necho 'open sésame'\n").chmod(0o700)
    elif way == "environment":
        monkeypatch.setenv("ANSIBLE_VAULT_PASSWORD_FILE", ".vault_pass")
    elif way == "identity list":
        monkeypatch.setenv("ANSIBLE_VAULT_IDENTITY_LIST", f"dev@{save('other', 'wrong')}, prod@.vault_pass")
    elif way == "ansible.cfg":
        save("ansible.cfg", Path("ansible.cfg").read_text() + "vault_password_file = .vault_pass\n")
    elif way == "windows":
        for path in (path for path in repository.rglob("*") if path.is_file()):
            path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
        Path(".vault_pass").chmod(0o755)
    outcome = remedis("hosts", *flags)
    assert outcome.code == 0, outcome.text
    assert "cache-1" in outcome.out, outcome.text


def test_a_vaulted_value_and_a_vaulted_inventory(repository, vaults):
    shutil.rmtree("inventories/production/group_vars")
    save("inventories/production/host_vars/cache-1.yml", vaults[1])
    ansible("vault", "encrypt", "--vault-password-file=.vault_pass", "inventories/production/hosts", cwd=repository)
    assert remedis("hosts", "--vault-password-file", ".vault_pass").code == 0


@pytest.mark.parametrize(
    ("password", "said"), [("wrong", "password is wrong"), ("", "is empty"), (None, "--vault-pass")]
)
def test_a_wrong_or_missing_password_is_exit_2(repository, password, said):
    flags = [] if password is None else ["--vault-password-file", save(".vault_pass", password)]
    outcome = remedis("hosts", *flags)
    assert outcome.code == 2, outcome.text
    assert said in outcome.err, outcome.text


def test_a_decrypted_value_reaches_no_output_and_no_file(repository, db, state_dir, monkeypatch):
    monkeypatch.setenv("ANSIBLE_VAULT_PASSWORD_FILE", ".vault_pass")
    db.set(f"{PREFIX}:1", 1)
    save(
        "site.yml",
        """
        - name: Nightly
          hosts: cache
          schedule: "0 3 * * *"
          tasks:
            - set_fact: {derived: "{{ vault_prefix | upper }}"}
            - debug: {msg: "{{ vault_redis_password | upper }} {{ derived | reverse }} {{ redis_requirepass[:6] }}"}
            - debug: {var: "hostvars[inventory_hostname]['vault_prefix'] | b64encode"}
            - redis: {command: [CONFIG, GET, requirepass]}
            - delete: {match: "{{ vault_prefix }}:*"}
              name: Drop {{ vault_prefix }}
        """,
    )
    refused = remedis("play", "site.yml", "--save-plan", "plan")
    assert refused.code == 2
    assert not Path("plan").exists()
    said = refused.text + remedis("play", "site.yml", "-C", "--json").text + remedis("schedule", "site.yml").text
    done = remedis("play", "site.yml", "--yes")
    assert done.code == 0, done.text
    assert db.dbsize() == 0, done.text
    assert f"--vault-password-file={repository}/.vault_pass" in said
    stored = b"".join(path.read_bytes() for path in state_dir.rglob("*") if path.is_file()).decode(errors="replace")
    everything = (said + done.text + stored).lower()
    assert [part for part in ("s3cret", PREFIX, PREFIX[::-1], "dgvuyw50", "sésame") if part in everything] == []


def test_what_was_found_before_comes_before_ansible_cfg(repository, server):
    save("inventory", f"nearer ansible_host=127.0.0.1 redis_port={server.port} redis_password={PASSWORD}")
    assert list(remedis("hosts", "--json").results) == ["nearer"]


def test_the_login_comes_from_ansible_cfg_unless_the_inventory_has_one(repository):
    save(
        "ansible.cfg",
        "[defaults]\ninventory=hosts\nremote_user=deploy\nprivate_key_file=keys/ops\n[privilege_escalation]\nbecome=True",
    )
    save("hosts", "a\nb ansible_user=admin ansible_become=false")
    a, b = (host.file_access for host in Fleet(None, []).select())
    assert a.ssh.user == "deploy"
    assert Path(a.ssh.key_file) == Path("keys/ops")
    assert a.become == "root"
    assert b.ssh.user == "admin"
    assert b.become is None


@pytest.mark.parametrize("unset", ["false", "null", "''"])
def test_false_null_and_empty_mean_not_set(repository, sandbox, unset):
    sandbox.password = None
    names = (
        "password username tls tls_ca socket sentinel_master tunnel config weight protect retention service replica_of"
    )
    save("inventory/hosts", f"open ansible_host=127.0.0.1 redis_port={sandbox.server().port}")
    save("inventory/group_vars/all.yml", "".join(f"redis_{name}: {unset}\n" for name in names.split()))
    for words in (["harden"], ["delete", "--key", "k"], ["doctor"], ["prune", "--rules", "[{delete: {match: 'k*'}}]"]):
        assert (outcome := remedis(*words, "-C")).code == 0, outcome.text


def test_an_inventory_script_is_run_by_ansible(repository, server):
    listed = {
        "cache": ["found"],
        "_meta": {"hostvars": {"found": {"ansible_host": "127.0.0.1", "redis_port": server.port}}},
    }
    save("inventories/production/hosts", f"#!/bin/sh\necho '{json.dumps(listed)}'\n").chmod(0o700)
    outcome = remedis("hosts", "--json", "--vault-password-file", ".vault_pass")
    assert outcome.code == 0, outcome.text
    assert list(outcome.results) == ["found"], outcome.text
    save("inventories/production/hosts", "#!/bin/sh\necho no credentials >&2; exit 1\n")
    outcome = remedis("hosts")
    assert outcome.code == 2
    assert "no credentials" in outcome.err


def test_a_plug_in_sees_group_vars_and_a_vaulted_file_beside_it(repository):
    folder = Path("inventories/production")
    save(folder / "group_vars/cache/tier.yml", "tier: production")
    save(folder / "more.ini", f"[cache]\ncache-2 prefix={PREFIX}\n")
    assert not ansible(
        "vault", "encrypt", "--vault-password-file=.vault_pass", folder / "more.ini", cwd=repository
    ).returncode
    groups = {"scratch": "tier | default('dev') == 'dev'", "live": "tier | default('dev') == 'production'"}
    save(folder / "z.yml", f"plugin: constructed\nuse_vars_plugins: true\ngroups: {json.dumps(groups)}")
    fleet = Fleet(None, [], passwords=[PasswordSource(Path(".vault_pass"))])
    assert fleet.groups["live"] == ["cache-1", "cache-2"]
    assert "scratch" not in fleet.groups
    assert fleet.host("cache-1").endpoint.password == PASSWORD
    assert fleet.host("cache-2").text("prefix") == PREFIX
    assert hide_secrets(PREFIX) == HIDDEN


def test_a_vault_id_ends_at_its_first_at_sign_and_a_missing_file_is_named(repository, monkeypatch):
    save("me@corp/pw", "open sésame\n")
    monkeypatch.setenv("ANSIBLE_VAULT_IDENTITY_LIST", "dev@me@corp/pw, old@gone")
    fleet = Fleet(None, [])
    assert fleet.host("cache-1").endpoint.password == PASSWORD
    assert fleet.warnings == ["the vault password file gone does not exist"]


@pytest.mark.parametrize(("port", "warnings"), [("", 1), ("redis_port: 6380", 0)])
def test_several_servers_in_redis_instances_get_a_warning(tmp_path, port, warnings):
    save(tmp_path / "host_vars/a.yml", f"redis_instances: {{6379: {{}}, 6380: {{}}}}\n{port}")
    fleet = Fleet(save(tmp_path / "hosts", "a"), [])
    fleet.select()
    assert sum("sees only port 6379" in warning for warning in fleet.warnings) == warnings


def test_a_missing_ansible_inventory_is_named(repository, monkeypatch):
    save("inventories/production/cloud.yml", "plugin: amazon.aws.aws_ec2\n")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sys.executable", str(repository / "python"))
    outcome = remedis("hosts")
    assert outcome.code == 2
    assert "not installed" in outcome.err


def test_hosts_without_redis_get_a_hint(repository, sandbox):
    hosts = Path("inventories/production/hosts")
    save(
        hosts,
        hosts.read_text() + f"[web]\nweb-1 ansible_host=127.0.0.1\n[all:vars]\nredis_port={sandbox.free_port()}\n",
    )
    assert "add --limit cache" in remedis("hosts", "--vault-password-file", ".vault_pass").out
    assert remedis("hosts", "--vault-password-file", ".vault_pass", "-l", "cache").code == 0


def test_a_cluster_that_announces_addresses_which_we_cannot_reach(sandbox, cluster):
    load_incident_b(cluster, 300)
    closed = {node: sandbox.free_port() for node in cluster}
    for node, port in closed.items():
        node.call("CONFIG", "SET", "cluster-announce-port", port)
        node.call("CONFIG", "SET", "cluster-announce-bus-port", node.port + 10_000)
    wait_until(
        lambda: all(b":%d@" % port in n.call("CLUSTER", "NODES") for n in cluster for port in closed.values()),
        "they know",
    )
    inventory = sandbox.inventory(wallet=cluster)
    assert "node-down" not in remedis("doctor", "-i", inventory, "--json", "--sample-for", "10ms").findings
    outcome = remedis("delete", "-i", inventory, "-l", "node-1", "--match", "wallet*", "--yes")
    assert outcome.code == 0, outcome.text
    assert [client(node).dbsize() for node in cluster] == [0, 0, 0], outcome.text


@pytest.mark.parametrize(
    ("text", "line"),
    [("all:\n  hosts:\n    a: {redis_password: x}\n  hunter22: 1\n", 4), ("[all:children]\nhunter22\n", 2)],
)
def test_an_error_in_an_encrypted_inventory_quotes_nothing(tmp_path, text, line):
    (tmp_path / "password").write_text("open")
    (tmp_path / "hosts").write_text(text)
    ansible("vault", "encrypt", "--vault-password-file=password", "hosts", cwd=tmp_path)
    outcome = remedis("hosts", "-i", tmp_path / "hosts", "--vault-password-file", tmp_path / "password")
    assert outcome.code == 2
    assert f"hosts:{line}: not valid" in outcome.text
    assert "hunter22" not in outcome.text
