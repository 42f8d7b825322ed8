"""A change of role loses no write and leaves a primary, on a bad link and on an unusual set-up."""

import itertools
import re
import signal
import time

import pytest

from remedis.sandbox.servers import HOST, Sandbox, wait_until
from remedis.toolkit.groups.settings import is_accounted_for
from tests.support.cli import finish, start
from tests.support.fleets import Fleet, Supervisor, Writer, forwarded, program_of
from tests.support.servers import client
from tests.support.tls import Authority


def followed_port(server):
    return client(server).info("replication").get("master_port")


def named_ports(fleet):
    return {client(each).sentinel_get_master_addr_by_name("cache", True)[1] for each in fleet.sentinels}


def first_only(action):
    """Return a function that acts at its first call alone, whichever proxy makes it."""
    calls = itertools.count()
    return lambda *arguments: next(calls) or action(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "sentinel"])
def test_a_link_to_the_primary_that_goes_dark_at_the_hand_over_loses_no_write(sandbox, kind):
    fleet = Fleet(sandbox, kind)
    with forwarded(fleet.servers[:1]) as (proxy,), Writer(fleet) as writer:
        dark = proxy.darken("FAILOVER", 4)
        outcome = fleet.run("failover", "--to", "cache-2")
        writer.await_more()
    assert dark.fired
    assert outcome.code == 0, outcome.text
    assert outcome.result["counts"]["failovers"] == 1
    assert fleet.primaries() == ["cache-2"]
    assert writer.lost() == set()


@pytest.mark.slow
def test_another_sentinel_is_asked_if_one_hangs_and_its_late_request_does_no_harm(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    with forwarded(fleet.sentinels) as proxies, Writer(fleet) as writer:
        hang, asked = first_only(lambda proxy: proxy.go_dark(6)), []
        for proxy in proxies:
            proxy.before("FAILOVER", lambda proxy=proxy: (asked.append(proxy), hang(proxy)))
        outcome = fleet.run("failover", "--to", "cache-2")
        asked[0].await_light()
        writer.await_more()
    assert outcome.code == 0, outcome.text
    assert len(asked) == 2
    assert outcome.result["counts"]["no_primary_ms"] > 0
    assert fleet.primaries() == ["cache-2"]
    assert named_ports(fleet) == {fleet.replica.port}
    assert writer.lost() == set()
    assert [server.client.setting("replica-priority") for server in fleet.servers] == ["100", "100"]


@pytest.mark.slow
def test_a_sentinel_in_tilt_is_not_asked(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    for tilted in fleet.sentinels[:2]:
        tilted.process.send_signal(signal.SIGSTOP)
    time.sleep(2.2)  # the stall that puts a Sentinel in TILT
    for tilted in fleet.sentinels[:2]:
        tilted.process.send_signal(signal.SIGCONT)
        wait_until(lambda: tilted.client.info("sentinel")["sentinel_tilt"] == "1", "it is in TILT")  # noqa: B023
    with forwarded(fleet.sentinels) as proxies:
        rules = [proxy.before("FAILOVER", lambda: None) for proxy in proxies]
        outcome = fleet.run("failover", "--to", "cache-2")
    assert outcome.code == 0, outcome.text
    assert [rule.fired for rule in rules] == [0, 0, 1]


@pytest.mark.slow
def test_a_run_that_is_killed_before_it_tells_sentinel_is_finished_by_the_next(sandbox):
    fleet = Fleet(sandbox, "sentinel", 2)
    with forwarded(fleet.sentinels) as proxies, Writer(fleet) as writer:
        process = start(*fleet.words("failover", "--limit", "sentinels"))
        for proxy in proxies:
            proxy.cut_before("FAILOVER", at=_While(lambda: process.poll() is None), then=process.kill)
        finish(process)
        (successor,) = fleet.primaries()
        outcome = fleet.run("failover", "--limit", "sentinels")
        writer.await_more()
    assert outcome.code == 0, outcome.text
    assert fleet.primaries() == [successor] != ["cache-1"]
    assert writer.lost() == set()
    assert [server.client.setting("replica-priority") for server in fleet.servers] == ["100"] * 3
    assert not any(re.search("replica-priority (?!100)", server.config_file.read_text()) for server in fleet.servers)


@pytest.mark.slow
def test_repair_returns_the_priority_that_a_killed_run_has_borrowed(sandbox):
    fleet = Fleet(sandbox, "sentinel", 2)
    with forwarded(fleet.sentinels) as proxies:
        process = start(*fleet.words("failover", "--limit", "sentinels"))
        for proxy in proxies:
            proxy.cut_before("FAILOVER", at=_While(lambda: process.poll() is None), then=process.kill)
        finish(process)
        assert "1" in [server.client.setting("replica-priority") for server in fleet.servers]
        outcome = fleet.run("repair", "--limit", "sentinels")
    assert outcome.code == 0, outcome.text
    assert [server.client.setting("replica-priority") for server in fleet.servers] == ["100"] * 3


class _While:
    def __init__(self, condition):
        self._condition = condition

    def __contains__(self, _):
        return self._condition()


@pytest.mark.slow
@pytest.mark.parametrize("is_linked", [True, False])
def test_a_replica_that_sentinel_hides_is_refused_beforehand(sandbox, is_linked):
    fleet = Fleet(sandbox, "sentinel", 2)
    hidden = fleet.servers.pop()
    hidden.call("CONFIG", "SET", "replica-announced", "no")
    if not is_linked:
        hidden.call("CONFIG", "SET", "masterauth", "wrong")
        hidden.call("CLIENT", "KILL", "TYPE", "master")
    wait_until(lambda: all(len(each.call("SENTINEL", "SLAVES", "cache")) == 1 for each in fleet.sentinels), "it hides")
    assert "replica-announced no" in fleet.run("failover", "--to", "cache-2").result["message"]
    assert fleet.primaries() == ["cache-1"]


@pytest.mark.parametrize(
    ("kind", "task", "line", "said"),
    [
        ("sentinel", "failover", "rename-command CONFIG hidden", "CONFIG is renamed"),
        ("sentinel", "failover", "replica-read-only no", "replica-read-only no"),
        ("plain", "restart", "replica-read-only no", "replica-read-only no"),
    ],
)
def test_a_setting_that_would_lose_writes_is_refused_by_name(sandbox, kind, task, line, said):
    fleet = Fleet(sandbox, kind, lines=[line])
    with Supervisor(fleet.servers) as supervisor:
        outcome = fleet.run(task, "--limit", "cache-1")
    assert said in outcome.result["message"]
    assert fleet.primaries() == ["cache-1"]
    assert supervisor.restarts == []


def test_doctor_names_two_servers_that_follow_each_other(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers[0].call("REPLICAOF", HOST, fleet.replica.port)
    assert fleet.run("doctor").findings["no-primary"]["severity"] == "critical"


def test_every_setting_of_the_server_and_of_sentinel_is_accounted_for(sandbox, server):
    assert [name for name in server.client.config("*") if not is_accounted_for(name)] == []
    names = [name.decode() for name in sandbox.sentinel(server, "cache", 0).call("SENTINEL", "CONFIG", "GET", "*")[::2]]
    assert [name for name in names if not is_accounted_for(name, of_sentinel=True)] == []


@pytest.fixture
def without_masteruser(sandbox):
    """A pair whose replica logs in as a user of its own, with a password that only that user has."""
    lines = ["user replication on >other-Pw +@all ~*", "masterauth other-Pw"]
    fleet = Fleet(sandbox, "plain", 0, lines)
    fleet.servers.append(sandbox.replica(fleet.servers[0], *lines, "masteruser replication", name="cache-2"))
    return fleet


def test_a_primary_that_could_not_log_in_to_its_successor_is_refused(without_masteruser):
    fleet = without_masteruser
    assert "Set its masteruser" in fleet.run("failover", "--to", "cache-2").result["message"]
    assert fleet.primaries() == ["cache-1"]


def test_a_hand_over_that_is_stuck_is_ended(without_masteruser):
    fleet = without_masteruser
    primary, replica = fleet.servers
    primary.call("CONFIG", "SET", "masterauth", "wrong")
    primary.call("FAILOVER", "TO", HOST, replica.port)
    wait_until(lambda: fleet.primaries() == [], "each follows the other")
    assert fleet.run("failover", "--to", "cache-2").code == 1
    assert fleet.primaries() == ["cache-1"]
    assert client(primary).set("a", 1)


def test_a_hand_over_that_cannot_connect_is_taken_back(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(sandbox.server(f"replica-announce-port {sandbox.free_port()}", name="cache-2"))
    fleet.servers[1].call("REPLICAOF", HOST, fleet.servers[0].port)
    wait_until(lambda: "state=online" in str(fleet.servers[0].client.info("replication")), "it has the dump")
    wait_until(lambda: fleet.servers[1].client.info("replication")["master_link_status"] == "up", "it is in sync")
    with Writer(fleet) as writer:
        outcome = fleet.run("failover", "--to", "cache-2")
        writer.await_more()
    assert "goes on serving" in outcome.result["message"]
    assert "to cache-2 only once that has taken over" in outcome.findings["clients-not-told"]["message"]
    assert "outage" in outcome.findings
    assert fleet.primaries() == ["cache-1"]
    assert writer.lost() == set()


@pytest.mark.any_server
def test_a_chain_changes_as_planned(sandbox):
    fleet = Fleet(sandbox, "plain", 2)
    _, successor, middle = fleet.servers
    fleet.servers.append(last := sandbox.replica(middle, name="cache-4"))
    text, flags = last.config_file.read_text(), ["--limit", "cache-1", "--to", "cache-2"]
    planned, done = fleet.run("failover", *flags, "--check").result, fleet.run("failover", *flags).result
    assert done["changes"] == planned["changes"]
    assert list(map(followed_port, fleet.servers)) == [successor.port, None, successor.port, middle.port]
    assert last.config_file.read_text() == text


@pytest.mark.parametrize(
    ("rules", "said"), [(["app", "on", ">app-Pw", "+@all"], "the user app"), (["default", ">second-Pw"], "a password")]
)
def test_a_replica_without_its_primarys_logins_is_not_promoted(sandbox, rules, said):
    fleet = Fleet(sandbox, "plain")
    fleet.servers[0].call("ACL", "SETUSER", *rules)
    assert said in fleet.run("failover", "--to", "cache-2").result["message"]
    fleet.replica.call("ACL", "SETUSER", *rules)
    assert fleet.run("failover", "--to", "cache-2").code == 0


@pytest.mark.any_server
@pytest.mark.needs_server
def test_a_replica_that_its_primary_could_not_follow_or_that_has_gaps_is_not_promoted():
    with Sandbox(program_of("redis-7.4")) as sandbox:
        fleet = Fleet(sandbox, "plain", 0)
        sandbox.program = program_of("redis-8.8")
        fleet.servers.append(newer := sandbox.replica(older := fleet.servers[0], name="cache-2"))
        assert "cannot load the dump" in fleet.run("failover", "--to", "cache-2").result["message"]
        older.call("FAILOVER")
        wait_until(lambda: fleet.primaries() == ["cache-2"], "it has failed over")
        newer.call("HINCRBYFLOAT", "sums", "a", 0.5)
        wait_until(lambda: older.client.info("stats")["unexpected_error_replies"] != "0", "it has skipped that")
        assert "skipped commands" in fleet.run("failover", "--to", "cache-1").result["message"]


@pytest.mark.slow
def test_a_shard_is_restarted_once_the_voters_have_their_links_and_would_vote(sandbox):
    fleet = Fleet(sandbox, "cluster", lines=["cluster-node-timeout 8000"])
    with Supervisor(fleet.servers):
        for _ in range(3):  # the third is a second failover of the same primary
            outcome = fleet.run("restart", "--limit", "node-1,node-4")
            assert outcome.code == 0, outcome.text


@pytest.mark.slow
def test_a_node_that_is_promoted_a_second_time_holds_a_new_election(sandbox):
    fleet = Fleet(sandbox, "cluster")
    with Writer(fleet) as writer:
        for successor in ("node-4", "node-1", "node-4"):
            outcome = fleet.run("failover", "--to", successor)
            assert outcome.code == 0, outcome.text
        writer.await_more()
    assert "node-4" in fleet.primaries()
    assert writer.lost() == set()


@pytest.mark.parametrize("replicates_by_tls", [True, False])
def test_servers_with_two_ports_join_and_fail_over(sandbox, tmp_path, replicates_by_tls):
    authority, fleet = Authority(tmp_path / "tls"), Fleet(sandbox, "plain", 0)
    line = f"tls-replication {'yes' if replicates_by_tls else 'no'}"
    first, second = fleet.servers = [authority.serve(sandbox, line) for _ in range(2)]
    for server in fleet.servers:
        server.variables |= {**authority.variables, "redis_port": server.tls_port}
    outcome = fleet.run("add-node", "--limit", second.name, "--replica-of", first.name)
    assert outcome.code == 0, outcome.text
    assert followed_port(second) == (first.tls_port if replicates_by_tls else first.port)
    outcome = fleet.run("failover", "--to", second.name)
    assert outcome.code == 0, outcome.text
    assert fleet.primaries() == [second.name]
