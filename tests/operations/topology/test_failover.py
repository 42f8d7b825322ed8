"""Handing a primary's role over, under a client that counts its acknowledged writes."""

import os
import signal
from contextlib import closing

import pytest

from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import wait_until
from remedis.server.protocol import pack
from tests.support.cli import remedis
from tests.support.fleets import Fleet, Supervisor, Writer
from tests.support.servers import client


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "replicas"), [("plain", 2), ("sentinel", 1), ("sentinel", 2), ("cluster", 1)])
def test_no_acknowledged_write_is_lost_and_the_roles_last(sandbox, kind, replicas):
    fleet = Fleet(sandbox, kind, replicas)
    old, new = fleet.servers[0], fleet.servers[3 if kind == "cluster" else -1]
    flags = ["--limit", old.name, *(["--to", new.name] if replicas > 1 else [])]
    picture = fleet.run("failover", *flags, "--check").result["tables"]["topology"]
    assert old.name in fleet.primaries()
    with Writer(fleet) as writer:
        outcome = fleet.run("failover", *flags)
        assert outcome.code == 0, outcome.text
        assert outcome.result["tables"]["topology"] == picture, outcome.text
        writer.await_more()
    assert writer.lost() == set()
    assert new.name in fleet.primaries()
    assert old.name not in fleet.primaries()
    assert fleet.run("failover", *flags).result["status"] == "ok"
    assert "replica-priority 1\n" not in new.config_file.read_text()
    assert client(new).config_get("replica-priority") == {"replica-priority": "100"}
    for server in (old, new) if kind != "cluster" else ():
        assert (f"replicaof 127.0.0.1 {new.port}" in server.config_file.read_text()) == (server is old)


@pytest.mark.slow
def test_sentinels_are_found_from_a_url_and_can_be_named(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    assert remedis("failover", "--url", fleet.servers[0].url, "--yes").code == 0
    assert fleet.primaries() == ["cache-2"]
    outcome = fleet.run("failover", "--limit", "sentinels")
    assert outcome.code == 0, outcome.text
    assert fleet.primaries() == ["cache-1"], outcome.text


@pytest.mark.parametrize("kind", ["plain", "sentinel", "cluster"])
def test_the_primary_goes_on_serving_if_its_replica_hangs(sandbox, kind):
    fleet = Fleet(sandbox, kind)
    with Writer(fleet) as writer:
        os.kill(fleet.replica.process.pid, signal.SIGSTOP)
        flags = ["--limit", fleet.servers[0].name, "--to", fleet.replica.name, "--timeout", "300ms"]
        assert fleet.run("failover", *flags).code == 1
        writer.await_more()
        os.kill(fleet.replica.process.pid, signal.SIGCONT)
    assert writer.lost() == set()
    assert fleet.replica.name not in fleet.primaries()


@pytest.mark.slow
def test_the_primary_goes_on_serving_if_sentinel_refuses(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    for sentinel in fleet.sentinels:
        if sentinel.client.pipeline([("ACL", "SETUSER", "default", "-sentinel|failover")], ("ERR",)) != [b"OK"]:
            pytest.skip("this server cannot forbid a subcommand")
    with Writer(fleet) as writer:
        assert "goes on serving" in fleet.run("failover", "--limit", "cache-1").result["message"]
        writer.await_more()
    assert writer.lost() == set()
    assert fleet.primaries() == ["cache-1"]


@pytest.mark.parametrize(
    ("lines", "flags", "said"),
    [
        ((), [], "name the replica with --to"),
        (('rename-command FAILOVER ""',), ["--to", "cache-2"], "cannot pause writes alone"),
        (("replica-priority 0",), ["--to", "cache-2"], "never to be promoted"),
    ],
)
def test_what_could_lose_writes_is_refused(sandbox, lines, flags, said):
    fleet = Fleet(sandbox, "plain", lines=lines)
    assert said in fleet.run("failover", *flags).result["message"]
    assert fleet.primaries() == ["cache-1"]


@pytest.mark.parametrize("rules", [["+@all", "-replicaof"], ["+@all", "-@admin", "+failover", "+config", "+acl"]])
def test_a_user_that_could_not_move_the_other_replicas_is_refused_before_the_hand_over(sandbox, rules):
    fleet = Fleet(sandbox, "plain", 2)
    for server in fleet.servers:
        server.call("ACL", "SETUSER", "operator", "on", ">operator-Pw", "~*", "&*", *rules)
    url = f"redis://operator:operator-Pw@127.0.0.1:{fleet.servers[0].port}"
    outcome = remedis("failover", "--url", url, "--to", f"127.0.0.1:{fleet.servers[1].port}", "--yes")
    assert fleet.primaries() == ["cache-1"], outcome.text
    assert "ACL SETUSER operator +replicaof" in outcome.text


def test_a_primary_that_could_not_rejoin_stays_until_it_has_masterauth(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers[0].call("CONFIG", "SET", "masterauth", "")
    assert "no masterauth" in fleet.run("failover", "--to", "cache-2").result["message"]
    assert sandbox.password not in fleet.run("harden", "--masterauth").text
    assert fleet.run("failover", "--to", "cache-2").code == 0
    assert fleet.run("failover", "--to", "cahce-2").code == 2


@pytest.mark.slow
def test_spread_evens_out_the_primaries(sandbox):
    fleet = Fleet(sandbox, "cluster")
    for server, machine in zip(fleet.servers, "aaabcb", strict=True):
        server.put_on_machine(machine)
    assert "all selected" in fleet.run("failover").result["message"]
    with Writer(fleet) as writer:
        assert fleet.run("failover", "--spread").result["counts"]["failovers"] == 2
    wait_until(lambda: len(fleet.primaries()) == 3, "the roles have settled")
    machines = [server.variables["ansible_host"] for server in fleet.servers if server.name in fleet.primaries()]
    assert sorted(machines) == ["a", "b", "c"]
    assert writer.lost() == set()
    assert fleet.run("failover", "--spread").result["status"] == "ok"


@pytest.mark.parametrize("task", ["failover", "restart"])
@pytest.mark.parametrize("flaw", ["small maxmemory", "written to"])
def test_a_replica_that_would_lose_the_data_is_not_promoted(sandbox, task, flaw):
    fleet = Fleet(sandbox, "plain")
    load_small_keys(fleet.servers[0], 60_000)
    wait_until(lambda: fleet.replica.call("DBSIZE") == 60_000, "it has the keys")
    replica = client(fleet.replica)
    if flaw == "written to":
        replica.config_set("replica-read-only", "no")
        replica.flushall()
    else:
        replica.config_set("maxmemory-policy", "allkeys-lru")
        replica.config_set("maxmemory", "3mb")
    with Supervisor(fleet.servers):
        outcome = fleet.run(task, "--limit", "cache-1", *["--to", "cache-2"] * (task == "failover"))
    assert outcome.code == 1
    assert fleet.primaries() == ["cache-1"]
    assert client(fleet.servers[0]).dbsize() == 60_000


@pytest.mark.slow
@pytest.mark.parametrize("end", ["source", "target"])
def test_no_primary_hands_over_while_its_slot_is_on_the_move(sandbox, end):
    fleet = Fleet(sandbox, "cluster")
    source, target = fleet.servers[:2]
    slot = source.call("CLUSTER", "KEYSLOT", "b")
    source.call("SET", "b", 1)
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.call("CLUSTER", "MYID"))
    source.call("MIGRATE", "127.0.0.1", target.port, "b", 0, 10_000, "AUTH", sandbox.password)
    name = source.name if end == "source" else target.name
    with Supervisor(fleet.servers) as supervisor:
        for words in (["failover", "--limit", name], ["restart"], ["remove-node", "--node", name]):
            assert "rebalance --repair" in fleet.run(*words).result["message"]
    assert supervisor.restarts == []
    assert fleet.run("rebalance", "--repair").code == 0
    assert fleet.run("failover", "--limit", name).code == 0
    assert fleet.connect().get("b") == b"1"


@pytest.mark.slow
def test_the_old_primary_of_a_cluster_keeps_no_writer_waiting(sandbox):
    fleet = Fleet(sandbox, "cluster")
    old = fleet.servers[0]
    assert fleet.run("failover", "--limit", old.name).code == 0
    with closing(old.connect()) as writer:
        writer.wire().send(pack([("PUBLISH", "news", 1)]))  # a pause holds this too, and no slot redirects it
        wait_until(lambda: b"cmd=publish" in old.call("CLIENT", "LIST"), "the server has read it")
        assert client(old).info("clients")["blocked_clients"] == 0


@pytest.mark.parametrize("kind", ["plain", pytest.param("cluster", marks=pytest.mark.slow)])
def test_a_paused_replica_is_not_promoted(sandbox, kind):
    fleet = Fleet(sandbox, kind, lines=["repl-ping-replica-period 50"])  # a ping would leave it behind
    fleet.replica.call("CLIENT", "PAUSE", 600_000, "WRITE")
    flags = ["--limit", fleet.servers[0].name, "--to", fleet.replica.name, "--recover-for", "1s", "--timeout", "1s"]
    outcome = fleet.run("failover", *flags)
    assert outcome.code == 1, outcome.text
    assert fleet.replica.name not in fleet.primaries()
    fleet.replica.call("CLIENT", "UNPAUSE")
    assert fleet.run("failover", *flags[:4]).code == 0


@pytest.mark.slow
def test_subscribers_are_sent_away_from_the_old_primary_under_sentinel(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    old, channel = client(fleet.servers[0]), "__keyevent@0__:expired"
    with old.pubsub() as subscriber:
        subscriber.subscribe(channel)
        wait_until(lambda: old.pubsub_numsub(channel)[0][1], "it has subscribed")
        outcome = fleet.run("failover", "--limit", "cache-1")
        assert outcome.code == 0, outcome.text
        assert client(fleet.servers[0]).pubsub_numsub(channel)[0][1] == 0


@pytest.mark.parametrize("flag", ["--check", "--yes"])
def test_a_rewrite_of_files_that_cannot_be_read_is_announced(sandbox, server, flag):
    replica = sandbox.replica(server)
    inventory = sandbox.inventory(cache=[server, replica])
    outcome = remedis("failover", "-i", inventory, "--to", replica.name, "--json", flag)
    assert outcome.code == 0, outcome.text
    assert "on its command line stays" in outcome.findings["config-rewritten"]["message"]


def test_persistence_that_is_off_live_only_is_not_saved_with_the_role(sandbox):
    primary = sandbox.server("appendonly yes")
    replica = sandbox.replica(primary)
    flags = "-i", sandbox.inventory(cache=[primary, replica]), "--yes", "--json"
    assert remedis("harden", *flags, "--only", "--set", "appendonly=no", "--persist", "none").code == 0
    outcome = remedis("failover", *flags, "--to", replica.name)
    assert "set live only" in outcome.findings["role-not-persisted"]["message"]
    assert "appendonly yes" in primary.config_file.read_text()
