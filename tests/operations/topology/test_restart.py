"""Rolling restarts, and settings that await one."""

import re

import pytest

from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import wait_until
from remedis.toolkit.config.at_start import needs_restart
from tests.support.cli import start
from tests.support.fleets import Fleet, Supervisor, Writer
from tests.support.servers import client


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "sentinel", "cluster"])
def test_every_server_is_restarted_once_and_no_write_is_lost(sandbox, kind):
    fleet = Fleet(sandbox, kind)
    everyone = fleet.servers + fleet.sentinels
    with Supervisor(everyone) as supervisor, Writer(fleet) as writer:
        assert fleet.run("restart", "--check").result["counts"]["restarted"] == len(everyone)
        assert supervisor.restarts == []
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        writer.await_more()
        assert sorted(supervisor.restarts) == sorted(s.name for s in everyone)
        assert supervisor.restarts[0] == fleet.replica.name
        assert writer.lost() == set()
        assert kind != "plain" or fleet.primaries() == ["cache-1"]


@pytest.mark.slow
@pytest.mark.parametrize("after", [1, 2])
def test_a_killed_run_goes_on_and_restarts_no_server_twice(sandbox, after):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor, Writer(fleet) as writer:
        process = start(*fleet.words("restart"))
        supervisor.before_restart = lambda: len(supervisor.restarts) == after and process.kill()
        process.communicate()
        wait_until(lambda: not any((each.folder / "restart").exists() for each in fleet.servers), "it is back")
        restarted = client(fleet.servers[-after])
        wait_until(lambda: restarted.info("replication").get("master_link_status") == "up", "it has its data")
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert supervisor.restarts == ["cache-2", "cache-1"]
        assert fleet.primaries() == ["cache-1"]
        assert writer.lost() == set()


@pytest.mark.parametrize(
    ("replicas", "lines", "said"),
    [
        (0, (), "would come back empty"),
        (1, ("replica-priority 0",), "would copy whatever it comes back with"),
        (1, ("min-replicas-to-write 1",), "would refuse writes"),
    ],
)
def test_it_refuses_what_would_lose_data(sandbox, replicas, lines, said):
    fleet = Fleet(sandbox, "plain", replicas, lines)
    wait_until(lambda: fleet.servers[0].call("SET", "a", 1), "it takes writes")
    with Supervisor(fleet.servers) as supervisor:
        assert said in fleet.run("restart").result["message"]
        assert supervisor.restarts == []


def test_an_aof_that_the_file_does_not_name_is_no_persistence(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    (server,) = fleet.servers
    server.call("SET", "a", 1)
    server.call("CONFIG", "SET", "appendonly", "yes")
    wait_until(lambda: client(server).info("persistence")["aof_rewrite_in_progress"] == 0, "it has its AOF")
    with Supervisor(fleet.servers) as supervisor:
        assert fleet.run("restart").code == 1
        fleet.run("harden", "--set", "appendonly=yes")
        assert fleet.run("restart").code == 0
        assert len(supervisor.restarts) == 1
        assert client(server).get("a") == b"1"


def test_it_keeps_the_sentinels_quorum(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    fleet.sentinels[2].stop()
    with Supervisor(fleet.sentinels) as supervisor:
        assert "a failover needs 2" in fleet.run("restart", "--limit", "sentinel-1").result["message"]
        assert supervisor.restarts == []


def test_it_stops_at_the_first_failure(sandbox):
    fleet = Fleet(sandbox, "plain", 2)
    assert fleet.run("restart").code == 2
    with Supervisor(fleet.servers) as supervisor:
        fleet.replica.variables["redis_restart_command"] = "echo no such unit; exit 5"
        assert "no such unit" in fleet.run("restart").result["message"]
        assert supervisor.restarts == []


def test_a_setting_that_needs_a_restart(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    (server,) = fleet.servers
    for more in (["--check"], []):
        outcome = fleet.run("harden", "--set", "databases=32", *more)
        assert outcome.code == 1
        assert "--at-restart" in outcome.findings["refused"]["remedy"]
    assert fleet.run("harden", "--set", "databases=none", "--at-restart").code == 1
    outcome = fleet.run("harden", "--set", "databases=32", "--set", "hz=20", "--at-restart")
    assert outcome.code == 0, outcome.text
    assert client(server).config_get("hz") == {"hz": "10"}, outcome.text
    assert fleet.run("harden", "--set", "databases=32", "--at-restart").result["status"] == "ok"
    assert "databases" in [
        f["subject"]
        for r in fleet.run("doctor").json["results"]
        for f in r["findings"]
        if f["code"] == "awaits-restart"
    ]
    with Supervisor(fleet.servers):
        assert fleet.run("restart").code == 0
        assert client(server).config_get("databases") == {"databases": "32"}
        assert "awaits-restart" not in fleet.run("doctor").findings


def test_the_list_of_settings_that_need_a_restart_is_the_servers_own(server):
    settings = server.client.config("*")
    settings = {name: value for name, value in settings.items() if name not in ("replicaof", "slaveof")}
    replies = server.client.pipeline([("CONFIG", "SET", *setting) for setting in settings.items()], allow=("ERR",))
    fixed = {
        name
        for name, reply in zip(settings, replies, strict=True)
        if re.search("immutable|protected config|Unsupported CONFIG", str(reply))
    }
    assert fixed == {name for name in settings if needs_restart(name, server.client)}


def test_the_plan_names_what_the_restart_will_cost(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers.append(sandbox.cluster_node(name="spare"))
    with Supervisor(fleet.servers):
        assert "not-persisted" not in fleet.run("restart", "--check").findings
        fleet.replica.call("CONFIG", "SET", "maxmemory", "100mb")
        outcome = fleet.run("restart", "--check")
    assert outcome.code == 0
    assert outcome.findings["downtime"]["subject"] == "cache-1"
    assert "maxmemory 104857600" in outcome.findings["not-persisted"]["message"]


@pytest.mark.parametrize("line", ["maxmemory 2mb", "databases 4", "dbfilename other.rdb", "dir /"])
def test_files_that_would_cost_data_are_refused(sandbox, line):
    fleet = Fleet(sandbox, "plain", 0, lines=["save 900 1"])
    (server,) = fleet.servers
    load_small_keys(server, 60_000)
    client(server, 9).set("far", 1)
    with Supervisor(fleet.servers) as supervisor:
        assert fleet.run("restart", "--check").code == 0
        if line.startswith(("maxmemory", "databases")):
            assert fleet.run("harden", "--at-restart", "--set", line.replace(" ", "=")).code == 1
        server.config_file.write_text(f"{server.config_file.read_text()}{line}\n")
        assert fleet.run("restart").code == 1
        assert supervisor.restarts == []


@pytest.mark.slow
def test_a_replica_that_is_selected_alone_is_restarted_after_its_first_sync(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    primary = fleet.servers[0]
    primary.call("CONFIG", "SET", "repl-diskless-sync", "yes")
    primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 8)
    fleet.servers.append(replica := sandbox.server(f"replicaof 127.0.0.1 {primary.port}"))
    wait_until(lambda: b"wait_bgsave" in primary.call("INFO", "replication"), "it waits for its dump")
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = lambda: primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
        outcome = fleet.run("restart", "--limit", replica.name)
    assert outcome.code == 0, outcome.text
    assert supervisor.restarts == [replica.name]


@pytest.mark.parametrize(
    ("lines", "reads_replica", "named"),
    [((), False, {"cache-1"}), ((), True, {"cache-1", "cache-2"}), (("save 3600 1",), True, set())],
)
def test_the_plan_names_each_server_that_would_answer_reads_without_its_data(sandbox, lines, reads_replica, named):
    fleet = Fleet(sandbox, "plain", lines=lines)
    fleet.servers[0].call("SET", "session", 1)
    wait_until(lambda: fleet.replica.call("DBSIZE"), "the replica has the key")
    if reads_replica:
        fleet.replica.call("GET", "session")
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart", "--check")
    assert outcome.code == 0, outcome.text
    assert {each["subject"] for each in outcome.result["findings"] if each["code"] == "stale-reads"} == named


@pytest.mark.parametrize(("keys", "named"), [(10, set()), (8000, {"cache-1"})])
def test_the_plan_says_that_a_full_cache_will_evict(sandbox, keys, named):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", "maxmemory 8mb", "maxmemory-policy allkeys-lru"])
    for first in range(0, keys, 10):
        fleet.servers[0].client.pipeline([("SET", number, "x" * 1000) for number in range(first, first + 10)])
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart", "--check")
    assert outcome.code == 0, outcome.text
    assert {each["subject"] for each in outcome.result["findings"] if each["code"] == "near-maxmemory"} == named


def test_a_node_that_has_left_its_cluster_is_restarted_too(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    assert fleet.run("remove-node", "--node", "node-3", "--limit", "node-1").code == 0
    with Supervisor(fleet.servers) as supervisor:
        outcome = fleet.run("restart", "--limit", "node-3")
    assert outcome.code == 0, outcome.text
    assert supervisor.restarts == ["node-3"]
