"""A change of password: no failed login, no broken link, and it lasts."""

import shlex
import subprocess
from hashlib import sha256

import pytest
import redis

from remedis.sandbox.paged import no_password
from remedis.sandbox.servers import wait_until
from tests.generators import rotations
from tests.support.cli import remedis
from tests.support.rotation import NEW, OLD, Rotating
from tests.support.servers import calls, client
from tests.test_contract import documented_rights, may_change_something

any_server = pytest.mark.any_server
pytestmark = pytest.mark.needs_server


def statuses(outcome):
    return {result["status"] for result in outcome.json["results"]} - {"skipped"}


def changes(outcome):
    return [change for result in outcome.json["results"] for change in result["changes"]]


def files(group):
    return [server.config_file.read_text() for server in group.servers]


def refusal(group, *flags):
    """Return what a run says as it fails, with nothing changed."""
    before = files(group)
    outcome = remedis(*group.words(*flags))
    assert outcome.code == 1, outcome.text
    assert changes(outcome) == []
    assert files(group) == before
    return " ".join(result["message"] for result in outcome.json["results"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "login", "options"),
    [
        ("sentinel", "requirepass", {"sharing": True}),
        ("cluster", "acl file", {}),
        ("plain", "no password", {}),
        pytest.param("sentinel", "acl file", {"file_access": False}, marks=any_server),
        pytest.param("cluster", "requirepass", {}, marks=any_server),
    ],
)
def test_no_login_fails_and_no_link_breaks(kind, login, options):
    with Rotating(kind, login, **options) as group:
        old, everyone = group.password, [server.name for server in group.guarded]
        group.start_clients()
        links = group.links()
        with group.connect(group.servers[0]).pubsub() as subscriber:
            subscriber.subscribe("news")
            assert subscriber.get_message(timeout=60)
            assert "unfinished-rotation" in group.run().findings
            assert group.servers[0].call("PUBSUB", "NUMSUB", "news") == [b"news", 1]
        assert statuses(group.run()) == {"ok"}
        assert group.links() == links
        assert group.failed_logins() == []

        group.restart_all()
        assert group.accepting(old) == everyone
        group.deploy()
        group.await_logins()
        links = group.links()
        assert statuses(group.run("--finish")) == {"changed"}
        group.await_logins()
        assert group.links() == links
        assert group.failed_logins() == []
        assert group.accepting(old) == []
        assert statuses(group.run("--finish")) == {"ok"}

        group.restart_all()
        group.await_logins()
        assert group.failed_logins() == []
        assert group.accepting(old) == []
        assert group.refusals == []
        assert group.refused_replicas() == []


@pytest.mark.slow
@any_server
def test_a_kill_or_a_restart_in_each_run_is_safe():
    faults = [("kill", "first", "change", 0, 0), ("restart", "first", "change", 1, 0)]
    with rotations.Bench() as bench:
        bench.check([{"kind": "plain", "login": "user line"}, *faults, ("kill", "finish", "change", 0, 0)])
        assert bench.counts["kills"] == 2
        assert bench.counts["restarts"] == 1


def test_check_leaves_no_trace_and_the_run_needs_only_its_documented_acl():
    """The user `ops` is remedis's and the replicas', and the default user is to stay as it is."""
    rights = " ".join(documented_rights("all", "rotate"))
    with Rotating("plain", lines=[f"user ops on >{OLD} {rights} +psync +replconf +ping"]) as group:
        group.inventory.write_text(group.inventory.read_text() + "redis_username=ops\n")
        group.servers[1].call("CONFIG", "SET", "masteruser", "ops")
        before = files(group)
        for server in group.servers:
            server.call("CONFIG", "RESETSTAT")
        planned = changes(group.run("--check"))
        for server in group.servers:
            assert [name for name in calls(server) if may_change_something(server, name) and name != "replconf"] == []
        assert files(group) == before
        assert changes(group.run()) == planned
        group.run("--finish")
        assert [server.client.setting("masterauth") for server in group.servers] == [OLD, NEW]
        assert group.accepting(OLD) == ["cache-1", "cache-2"]
        assert client(group.servers[0], username="ops", password=NEW).ping()


@any_server
def test_it_refuses_what_would_lock_someone_out():
    with Rotating("plain") as group:
        primary, replica = group.servers
        assert "add cache-2 to --limit" in refusal(group, "--limit", "cache-1")
        assert "Run rotate without --finish first" in refusal(group, "--finish")
        replica.stop()
        assert "cache-2 does not answer" in refusal(group)
        usual = replica.command
        replica.command = [*usual, "--masterauth", OLD]
        replica.start()
        group.await_links()
        assert "masterauth of cache-2 would not survive a restart" in refusal(group)
        replica.command = usual
        group.restart(replica)
        group.run()
        replica.call("CONFIG", "SET", "masterauth", OLD)
        assert "still needed, by masterauth on cache-2" in refusal(group, "--finish")
        group.run()
        replica.call("ACL", "SETUSER", "default", f"<{OLD}")  # as a --finish that is killed before it saves leaves it
        with client(primary, client_name="checkout", single_connection_client=True):
            assert "checkout at 127.0.0.1 (1)" in group.run("--finish").findings["clients-not-known"]["message"]
        assert primary.client.setting("requirepass") == NEW
        group.deploy()
        group.restart(replica)
        assert group.accepting(OLD) == []


@any_server
def test_finish_refuses_while_a_sentinel_has_the_old_password():
    with Rotating("sentinel") as group:
        group.run()
        group.sentinels[1].call("SENTINEL", "SET", "cache", "auth-pass", OLD)
        assert "still needed, by auth-pass on sentinel-2" in refusal(group, "--finish")
        group.inventory.write_text(group.inventory.read_text() + "redis_password='two words'\n")
        assert "would not start with a space" in refusal(group)
        group.sentinels[2].stop()
        assert "sentinel-3 does not answer" in refusal(group)


def test_no_password_and_no_hash_is_left_anywhere(tmp_path, state_dir, monkeypatch):
    arguments, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **more: arguments.append(words) or run(words, **more))
    monkeypatch.setattr("remedis.inventory.host.remember_password", lambda _: None)  # which would hide a slip
    monkeypatch.setattr("remedis.inventory.templating.remember_password", lambda _: None)
    with Rotating("plain", lines=["slowlog-log-slower-than 0", "slowlog-max-len 100000"]) as group:
        said = []
        for server in group.servers:
            server.call("SLOWLOG", "RESET")
        for number, flags in enumerate([[], ["--finish"]]):
            plan = tmp_path / f"{number}.plan"
            said.append(remedis("rotate", "-i", group.inventory, *flags, "--save-plan", plan).text)
            said.append((applied := remedis("apply", plan, "--yes", "--json")).text)
            assert statuses(applied) == {"changed"}, applied.text
            said.append(remedis("history", "--json", applied.json["run"]).text)
        for server in group.servers:
            entries = server.call("SLOWLOG", "GET", 100_000)
            said += [word.decode() for entry in entries for word in entry[3]]
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    everything = " ".join([*said, str(arguments)]).encode() + kept
    assert state_dir.exists()
    assert b"SETUSER" in everything
    assert b"redis.conf" in str(arguments).encode()
    secrets = [OLD, NEW[:8], *(sha256(each.encode()).hexdigest()[:8] for each in (OLD, NEW))]
    assert [secret for secret in secrets if secret.encode() in everything] == []


@any_server
def test_doctors_remedy_gives_a_group_its_first_password(sandbox, monkeypatch):
    def findings():
        return remedis("doctor", "--json", "--sample-for", "10ms").findings

    def paste(finding):
        outcome = remedis(*shlex.split(finding["remedy"])[1:], "--yes", "--json")
        assert outcome.code == 0, outcome.text
        return outcome.findings

    (primary,) = no_password(sandbox)
    inventory = sandbox.inventory(True, shop=[primary, sandbox.replica(primary)])
    monkeypatch.setenv("REMEDIS_INVENTORY", str(inventory))
    finding = findings()["no-password"]
    assert "Put a password in the inventory" in finding["message"]
    inventory.write_text(inventory.read_text() + f"redis_password={OLD}\n")
    unfinished = paste(finding)["unfinished-rotation"]
    assert "no-password" in findings()
    paste(unfinished)
    assert "no-password" not in findings()
    assert client(primary, password=OLD).dbsize() == 500


def with_an_open_replica(sandbox, *, listed):
    """Return a replica that has no password, and the words that rotate its primary's."""
    primary = sandbox.server()
    replica = sandbox.replica(primary)
    replica.call("CONFIG", "SET", "requirepass", "")
    replica.call("CONFIG", "REWRITE")
    inventory = sandbox.inventory(cache=[primary, replica] if listed else [primary])
    inventory.write_text(inventory.read_text() + f"redis_password={OLD}\nredis_old_password={sandbox.password!r}\n")
    return replica, ["rotate", "-i", inventory, "--persist", "rewrite", "--yes", "--json"]


@any_server
def test_an_unlisted_replica_without_a_password_gets_none(sandbox):
    replica, words = with_an_open_replica(sandbox, listed=False)
    assert remedis(*words).code == 0
    outcome = remedis(*words, "--finish")
    assert outcome.code == 0
    with redis.Redis(port=replica.port) as reader:
        assert reader.get("page") is None
    assert str(replica.port) in outcome.findings["left-open"]["subject"]
    assert replica.client.setting("masterauth") == OLD


@any_server
def test_a_listed_replica_is_named_before_it_gets_its_first_password(sandbox):
    replica, words = with_an_open_replica(sandbox, listed=True)
    assert remedis(*words).code == 0
    assert remedis(*words, "--finish", "--check").findings["first-password"]["subject"] == replica.name


def test_a_sentinel_in_a_failover_does_not_fail_a_rotation_that_is_finished():
    with Rotating("sentinel") as group:
        group.run()
        group.deploy()
        sentinel = group.sentinels[0]
        # The replica refuses the order to take over, so the roles stay, and the failover outlasts the test.
        for command in ("SLAVEOF", "REPLICAOF"):
            sentinel.call("SENTINEL", "SET", "cache", "rename-command", command, "no-such-command")
        sentinel.call("SENTINEL", "SET", "cache", "failover-timeout", 3_600_000)

        def awaits_the_promotion():
            sentinel.client.pipeline([("SENTINEL", "FAILOVER", "cache")], allow=("NOGOODSLAVE", "INPROG"))
            return b"wait_promotion" in sentinel.call("SENTINEL", "MASTER", "cache")

        wait_until(awaits_the_promotion, "Sentinel has chosen the replica", 120)
        group.run("--finish")
        assert group.accepting(OLD) == []


def test_a_finish_that_fails_after_the_drop_says_so_and_a_rerun_succeeds():
    with Rotating("plain") as group:
        group.run()
        group.deploy()
        primary, replica = group.servers
        primary.call("ACL", "SETUSER", "default", "-psync", "-sync")
        primary.call("CLIENT", "KILL", "TYPE", "replica")
        outcome = remedis(*group.words("--finish", "--persist", "none", "--recover-for", "0s"))
        assert outcome.code == 1
        assert group.accepting(OLD) == []
        assert "began to drop the old password" in outcome.text
        primary.call("ACL", "SETUSER", "default", "+@all")
        replica.call("REPLICAOF", "NO", "ONE")  # a new REPLICAOF connects at once
        replica.call("REPLICAOF", "127.0.0.1", primary.port)
        group.run("--finish")
