"""Every way to reach a server, and what an operator is told when one fails."""

import json
import socket
import subprocess

import pytest

from remedis.inventory.fleet import Fleet
from remedis.sandbox.servers import HOST, wait_until
from remedis.server.ssh_config import look_up
from tests.operations.settings.test_harden import hardened
from tests.support.cli import remedis
from tests.support.servers import client
from tests.support.sshd import Sshd, agent, home, make_key, public, sshd  # noqa: F401
from tests.support.tls import Authority

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def run(sandbox):
    """A task on one host with these variables, or on several `hosts`."""

    def run(task, *flags, hosts=None, **variables):
        shared = {"redis_host": HOST, "redis_password": sandbox.password, **variables}
        (path := sandbox.folder / "hosts.json").write_text(
            json.dumps({"all": {"hosts": hosts or {"a": {}}, "vars": shared}})
        )
        outcome = remedis(task, "-i", path, "--json", *flags, *["--timeout", "30s"] * ("--timeout" not in flags))
        assert sandbox.password not in outcome.text
        return outcome

    return run


@pytest.fixture
def authority(sandbox):
    return Authority(sandbox.folder / "tls")


def failure(outcome):
    assert outcome.code == 1
    return outcome.result["message"]


def persisted(outcome):
    assert outcome.code == 0, outcome.text
    return all(", persisted" in result["message"] for result in outcome.results.values())


def test_hosts_lists_address_groups_engine_version_and_role(sandbox, server):
    replica = sandbox.replica(server)
    rows = remedis("hosts", "-i", sandbox.inventory(cache=[server, replica]), "--json").json["tables"]["hosts"]
    info = client(server).info("server")
    engine = "valkey" if "valkey_version" in info else "redis"
    common = {"groups": "cache", "engine": engine, "version": info[f"{engine}_version"]}
    assert rows == [
        {"host": server.name, "address": f"{HOST}:{server.port}", "role": "primary", **common},
        {"host": replica.name, "address": f"{HOST}:{replica.port}", "role": "replica", **common},
    ]


def test_an_acl_user_logs_in_by_inventory_url_or_environment(sandbox, run, monkeypatch):
    server = sandbox.server("user ops on >p@ss/w#rd ~* +@all")
    assert run("hosts", redis_port=server.port, redis_username="ops", redis_password="p@ss/w#rd").code == 0
    assert remedis("hosts", "--url", f"redis://ops:p%40ss%2Fw%23rd@{HOST}:{server.port}").code == 0
    malformed = remedis("hosts", "--url", f"redis://ops:pass/w#rd@{HOST}:{server.port}")
    assert malformed.code == 2
    assert "w#rd" not in malformed.text
    monkeypatch.setenv("REDISCLI_AUTH", "p@ss/w#rd")
    assert remedis("hosts", "--url", f"redis://ops@{HOST}:{server.port}").code == 0


@pytest.mark.parametrize(("password", "said"), [("not-this", "wrong password"), (None, "wants a password")])
def test_a_wrong_or_missing_password_names_where_to_set_it(run, server, password, said):
    outcome = run("harden", redis_port=server.port, redis_password=password)
    assert said in failure(outcome)
    assert "redis_password" in failure(outcome)
    assert "not-this" not in outcome.text


def test_a_missing_right_comes_with_a_command_that_grants_it(sandbox, run):
    server = sandbox.server("user ops on >pw +info +config|get")
    login = {"redis_port": server.port, "redis_username": "ops", "redis_password": "pw"}
    server.call(*failure(run("harden", "--persist", "none", **login)).partition("Grant it with: ")[2].split())
    assert run("harden", "--persist", "none", **login).code == 0


def test_a_server_that_is_loading_says_to_wait(sandbox, run, db):
    if not db.config_get("loading-process-events-interval-bytes"):
        pytest.skip("this server cannot be made to answer during a small load")
    server = sandbox.server("key-load-delay 20000", "loading-process-events-interval-bytes 1024", "rdbcompression no")
    client(server).mset({f"key{number}": "x" * 1100 for number in range(2000)})
    server.call("SAVE")
    server.stop()
    server.start()
    assert "still loading" in failure(run("harden", redis_port=server.port))


def test_dead_hosts_are_unreachable_and_the_others_are_served(sandbox, run, server):
    with socket.create_server((HOST, 0)) as silent:
        ports = {"silent": silent.getsockname()[1], "closed": sandbox.free_port(), "alive": server.port}
        outcome = run("harden", "--timeout", "500ms", hosts={name: {"redis_port": p} for name, p in ports.items()})
    assert [result["status"] for result in outcome.results.values()] == ["unreachable", "unreachable", "changed"]
    assert outcome.code == 1
    assert hardened(server)


def test_a_unix_socket_serves_by_inventory_and_url(sandbox, run):
    server = sandbox.server(f"unixsocket {sandbox.folder}/r.sock")
    assert run("harden", redis_socket=f"{sandbox.folder}/r.sock").result["status"] == "changed"
    assert remedis("hosts", "--url", f"unix://:{server.password}@{sandbox.folder}/r.sock").code == 0
    assert hardened(server)


def test_tls_works_with_a_client_certificate_and_says_what_is_missing(sandbox, run, authority):
    server = authority.serve(sandbox)
    right = {"redis_port": server.tls_port, **authority.variables}
    stranger = Authority(sandbox.folder / "other")
    assert "redis_tls_cert" in failure(run("hosts", **{**right, "redis_tls_cert": None}))
    assert "not trusted" in failure(run("hosts", **{**right, "redis_tls_ca": stranger.ca}))
    assert "redis_tls" in failure(run("hosts", redis_port=server.tls_port))
    assert "redis_tls" in failure(run("hosts", "--timeout", "300ms", **{**right, "redis_port": server.port}))
    assert "PEM" in failure(run("hosts", **{**right, "redis_tls_key": stranger.client[1]}))
    assert run("hosts", **{**right, "redis_tls_key": "absent.key"}).code == 2
    assert run("harden", **right).code == 0
    assert hardened(server)
    query = "ssl_ca_certs={}&ssl_certfile={}&ssl_keyfile={}".format(authority.ca, *authority.client)
    assert remedis("hosts", "--url", f"rediss://:{server.password}@{HOST}:{server.tls_port}?{query}").code == 0


def test_a_certificate_for_another_name_is_refused(sandbox, run, authority):
    server = authority.serve(sandbox, certificate=authority.issue("elsewhere", "127.0.0.9"))
    assert "not trusted" in failure(run("hosts", redis_port=server.tls_port, **authority.variables))


def test_a_sentinel_stands_for_its_primary_and_replicas(sandbox, run, server):
    replica = sandbox.replica(server)
    sentinel = sandbox.sentinel(server, "sessions")
    assert "it has: sessions" in failure(run("harden", redis_port=sentinel.port))
    assert "Did you mean sessions" in failure(run("harden", redis_port=sentinel.port, redis_sentinel_master="sesions"))
    assert "no Sentinel" in failure(run("harden", redis_port=server.port, redis_sentinel_master="sessions"))
    service = {"redis_port": sentinel.port, "redis_sentinel_master": "sessions", "ansible_connection": "local"}
    outcome = run("harden", **service)
    assert [result["status"] for result in outcome.results.values()] == ["skipped", "changed", "changed"]
    assert all("slowlog-max-len 1024" in each.config_file.read_text() for each in (server, replica))


@pytest.mark.slow
def test_several_servers_share_one_ssh_connection_and_survive_a_restart(sandbox, run, sshd):
    servers = [sandbox.server() for _ in range(7)]
    hosts = {server.name: {"redis_port": server.port} for server in servers}
    assert persisted(run("harden", hosts=hosts, redis_tunnel=True, **sshd.variables))
    assert sshd.logins == 1
    servers[-1].restart()
    assert hardened(servers[-1])


def test_a_key_with_a_passphrase_works_through_the_agent(sandbox, run, sshd, server, monkeypatch):
    variables = {"redis_port": server.port, **sshd.variables}
    with agent(sandbox.folder / "agent.sock", sshd.key) as path:
        subprocess.run(["ssh-keygen", "-q", "-p", "-P", "", "-N", "phrase", "-f", sshd.key], check=True)
        assert "ssh-agent" in failure(run("harden", **variables))
        monkeypatch.setenv("SSH_AUTH_SOCK", path)
        assert persisted(run("harden", **variables))
        assert persisted(run("harden", **{**variables, "ansible_ssh_private_key_file": None}))


def test_identity_agent_names_the_agent(sandbox, run, sshd, server, home):
    variables = {"redis_port": server.port, **sshd.variables, "ansible_ssh_private_key_file": None}
    with agent(sandbox.folder / "agent.sock", sshd.key) as path:
        assert "accepted no key" in failure(run("harden", **variables))
        (home / ".ssh/config").write_text(f"IdentityAgent {path}\n")
        assert persisted(run("harden", **variables))


def test_a_broken_ssh_config_is_named_with_its_line(run, sshd, server, home):
    (home / ".ssh/config").write_text("Host *\n  Prot 22\n")
    assert "config: line 2" in failure(run("harden", redis_port=server.port, **sshd.variables))


@pytest.mark.parametrize("where", ["ssh_config", "inventory"])
def test_ssh_config_with_an_include_and_a_jump_host(sandbox, run, sshd, server, home, where):
    with Sshd(sandbox.folder / "bastion", sandbox.free_port(), home) as bastion:
        (home / ".ssh/config").write_text("Include machines\n")
        (home / ".ssh/machines").write_text(
            "".join(
                f"Host {name}\n HostName {HOST}\n Port {each.port}\n User {each.user}\n IdentityFile {each.key}\n"
                for name, each in (("bastion", bastion), ("db", sshd))
            )
            + " ProxyJump bastion\n" * (where == "ssh_config")
        )
        arguments = {"ansible_ssh_common_args": "-o ProxyJump=bastion"} if where == "inventory" else {}
        assert persisted(
            run("harden", redis_port=server.port, ansible_host="db", ansible_connection="ssh", **arguments)
        )
        assert bastion.logins == 1
        assert sshd.logins == 1


def test_a_jump_host_that_jumps_through_itself_is_named(run, sshd, server, home):
    (home / ".ssh/config").write_text(f"Host *\n ProxyJump {HOST}:{sshd.port}\n")
    assert "loop" in failure(run("harden", redis_port=server.port, **sshd.variables))


def test_become_goes_through_sudo_and_says_when_that_wants_a_password(run, sshd, server):
    variables = {"redis_port": server.port, "ansible_become": True, **sshd.variables}
    assert "sudo without a password" in failure(run("harden", ansible_become_user="forbidden", **variables))
    assert not hardened(server)
    assert persisted(run("harden", **variables))
    assert sshd.sudo_calls[-1] == "-n -u root"


def test_a_tunnel_carries_tls_and_names_a_closed_port(sandbox, run, sshd, authority):
    server, tunnel = authority.serve(sandbox), {"redis_tunnel": True, **sshd.variables}
    assert run("hosts", redis_port=server.tls_port, **authority.variables, **tunnel).code == 0
    assert sshd.logins == 1
    closed = run("hosts", redis_port=sandbox.free_port(), **tunnel).result
    assert closed["status"] == "unreachable"
    assert "through" in closed["message"]


def test_only_the_host_key_on_record_is_accepted(sandbox, run, sshd, server, home):
    known_hosts, other = home / ".ssh/known_hosts", public(make_key(sandbox.folder / "other"))
    for text, cure in [
        (f"@cert-authority * {other}\n", "ssh-keyscan"),
        (f"[{HOST}]:{sshd.port} {other}\n", "ssh-keygen -R"),
        (f"{sshd.known_host}@revoked * {public(sshd.host_key)}\n", "host key"),
    ]:
        known_hosts.write_text(text)
        assert cure in failure(run("harden", redis_port=server.port, **sshd.variables))
    assert sshd.logins == 0
    assert hardened(server) is False
    known_hosts.write_text(f"@cert-authority * {other}\n{sshd.known_host}")
    subprocess.run(["ssh-keygen", "-H", "-f", known_hosts], check=True, capture_output=True)
    assert persisted(run("harden", redis_port=server.port, **sshd.variables))


def test_a_wrong_key_a_missing_key_and_a_dead_sshd_change_nothing(sandbox, run, sshd, server):
    def harden(**changed):
        return run("harden", redis_port=server.port, **{**sshd.variables, **changed})

    assert "accepted no key" in failure(harden(ansible_ssh_private_key_file=str(make_key(sandbox.folder / "other"))))
    assert "there is no file" in failure(harden(ansible_ssh_private_key_file="absent"))
    assert harden(ansible_port=sandbox.free_port()).result["status"] == "unreachable"
    assert not hardened(server)


@pytest.mark.parametrize("environment", [None, "s3cret-Pw", "another"])
def test_a_lone_password_in_a_url_is_never_shown(server, tmp_path, monkeypatch, state_dir, environment):
    if environment:
        monkeypatch.setenv("REDISCLI_AUTH", environment)
    url = f"redis://{server.password}@{HOST}:{server.port}"
    (book := tmp_path / "book.yml").write_text('- {name: x, hosts: all, schedule: "0 3 * * *", tasks: [{harden: {}}]}')
    outcomes = [remedis(*words, "--url", url) for words in (["doctor", "--json"], ["harden"], ["schedule", book])]
    assert [outcome.code for outcome in outcomes] == ([1, 1, 2] if environment == "another" else [0, 0, 2])
    stored = b"".join(path.read_bytes() for path in state_dir.glob("*"))
    assert server.password not in "".join(outcome.text for outcome in outcomes) + stored.decode(errors="replace")


def test_a_user_name_in_a_url_stays_in_remedies_and_jobs(sandbox, tmp_path, monkeypatch):
    server = sandbox.server("user ops on >pw ~* +@all")
    url = f"redis://ops@{HOST}:{server.port}"
    (book := tmp_path / "book.yml").write_text('- {name: x, hosts: all, schedule: "0 3 * * *", tasks: [{harden: {}}]}')
    assert remedis("schedule", book, "--url", url.replace("ops@", "ops:@")).code == 0
    monkeypatch.setenv("REDISCLI_AUTH", "pw")
    assert remedis("schedule", book, "--url", url).code == 0
    remedy = remedis("doctor", "--url", url, "--json").findings["not-hardened"]["remedy"]
    assert remedis(*remedy.split()[1:], "--persist", "none").code == 0
    assert hardened(server)


@pytest.mark.parametrize("peer_certificate", ["localhost", HOST])
def test_a_peer_may_hold_the_name_that_the_user_gave_or_its_own(sandbox, run, authority, peer_certificate):
    primary = authority.serve(sandbox, certificate=authority.issue("primary", peer_certificate))
    lines = [f"replicaof {HOST} {primary.tls_port}", "tls-replication yes", "tls-auth-clients no"]
    replica = authority.serve(sandbox, *lines, certificate=authority.issue("replica", "localhost"))
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up", "it is in sync")
    variables = {"redis_port": replica.tls_port, **authority.variables}
    outcome = run("harden", "--discover", "--check", redis_host="localhost", **variables)
    assert outcome.code == 0, outcome.text
    assert len(outcome.results) == 2, outcome.text
    assert "redis_tls_server_name" in failure(run("hosts", **variables))
    assert run("hosts", redis_tls_server_name="localhost", **variables).code == 0
    assert "not trusted" in failure(run("hosts", redis_host="localhost", redis_tls_server_name="other", **variables))


def test_ssh_common_args_beat_extra_args(tmp_path):
    (inventory := tmp_path / "hosts.ini").write_text(
        "db ansible_connection=ssh ansible_ssh_common_args='-o User=common' ansible_ssh_extra_args='-l extra -p 23'"
    )
    options = look_up(Fleet(inventory, []).host("db").file_access.ssh)
    assert options.user == "common"
    assert options.port == 23
