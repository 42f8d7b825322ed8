"""A change of roles guards every copy of the data and every primary that it reaches, not only the one that it names."""

import signal

import pytest

from remedis.sandbox.broken import await_replicas
from remedis.sandbox.servers import wait_until
from tests.operations.settings.test_harden_persistence import module  # noqa: F401
from tests.support.fleets import Fleet, Supervisor
from tests.support.repair import Patient
from tests.support.servers import client

pytestmark = pytest.mark.slow

KEYS = 500


def small_cluster(sandbox, *lines, primaries=1, replicas=1):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers = sandbox.cluster(*lines, primaries=primaries, replicas=replicas)
    return fleet


def fill(primary, replicas):
    primary.client.pipeline([("SET", f"{{b}}:{number}", "x" * 1000) for number in range(KEYS)])
    await_replicas(primary, replicas)


def evict_keys(replica):
    for setting in [("maxmemory-policy", "allkeys-random"), ("replica-ignore-maxmemory", "no"), ("maxmemory", 1)]:
        replica.call("CONFIG", "SET", *setting)
    wait_until(lambda: replica.call("DBSIZE") < KEYS * 0.8, "it has evicted keys")
    for setting in [("maxmemory", 0), ("replica-ignore-maxmemory", "yes"), ("maxmemory-policy", "noeviction")]:
        replica.call("CONFIG", "SET", *setting)


def chain_with_own_keys(sandbox, *lines):
    """Return a chain of three, whose last server is writable and has a key of its own."""
    fleet = Fleet(sandbox, "plain", 1, lines)
    fleet.servers.append(last := sandbox.replica(fleet.replica, "replica-read-only no", name="cache-3"))
    fill(fleet.servers[0], fleet.servers[1:])
    last.call("SET", "own", 1)
    return fleet


@pytest.mark.parametrize("words", [("failover", "--limit", "node-1"), ("remove-node", "--node", "node-1")])
def test_a_cluster_replica_that_lacks_keys_is_not_promoted(sandbox, words):
    fleet = small_cluster(sandbox)
    primary, replica = fleet.servers
    fill(primary, [replica])
    evict_keys(replica)
    outcome = fleet.run(*words)
    assert "has caught up, and yet has only" in outcome.result["message"]
    assert fleet.primaries() == ["node-1"]


def test_no_failover_begins_while_sentinel_could_pick_a_replica_that_lacks_keys(sandbox):
    fleet = Fleet(sandbox, "sentinel", 2)
    fill(fleet.servers[0], fleet.servers[1:])
    evict_keys(fleet.servers[2])
    outcome = fleet.run("failover", "--limit", "cache-1", "--to", "cache-2", "--check")
    assert "Sentinel could pick cache-3" in outcome.result["message"]


def test_a_replica_does_not_move_back_if_its_primary_needs_it_for_writes(sandbox):
    fleet = small_cluster(sandbox, "cluster-migration-barrier 9", primaries=2, replicas=2)
    primary = fleet.servers[0]
    primary.call("CONFIG", "SET", "min-replicas-to-write", 2)
    replica = next(each for each in fleet.servers[2:] if client(each).info()["master_port"] == primary.port)
    replica.variables["redis_replica_of"] = "node-2"
    assert "min-replicas-to-write 2" in fleet.run("add-node", "--limit", replica.name).result["message"]


@pytest.mark.parametrize("task", ["add-node", "remove-node"])
def test_a_replica_does_not_move_to_a_primary_without_room_for_a_backlog(sandbox, task):
    fleet = small_cluster(sandbox, primaries=1, replicas=0)
    fleet.servers += [sandbox.cluster_node(name=name) for name in ("empty", "one", "two")]
    for replica in fleet.servers[2:]:
        replica.variables["redis_replica_of"] = "empty"
    assert fleet.run("add-node").code == 0
    for setting in [("maxmemory", "20mb"), ("repl-backlog-size", "30mb")]:
        fleet.servers[0].call("CONFIG", "SET", *setting)
    flags = ["--limit", "one", "--replica-of", "node-1"] if task == "add-node" else ["--node", "empty"]
    assert "replication backlog" in fleet.run(task, *flags).result["message"]


def test_own_keys_further_down_a_chain_are_saved_before_a_full_sync(sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fleet = chain_with_own_keys(sandbox)
    evict_keys(fleet.replica)
    patient = Patient(sandbox, fleet.servers)
    assert "Add --archive" in patient.repair().result["message"]
    outcome = patient.paste(patient.doctor().findings["replica-diverged"])
    assert outcome.code == 0, outcome.text
    patient.paste(outcome.findings["stray-data"])
    assert fleet.servers[0].call("EXISTS", "own")


def test_a_restart_does_not_erase_the_own_keys_of_a_replica_further_down(sandbox):
    fleet = chain_with_own_keys(sandbox, "appendonly yes")  # a start from an AOF ends in a full sync
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = lambda: client(fleet.servers[0]).set("meanwhile", 1)
        outcome = fleet.run("restart", "--limit", "cache-2")
    assert fleet.servers[2].call("EXISTS", "own"), outcome.text


def test_a_replica_that_lacks_a_module_gets_no_full_sync(sandbox, module):  # noqa: F811
    primary = sandbox.server(f"loadmodule {module}")
    fill(primary, [replica := sandbox.replica(primary)])
    evict_keys(replica)
    assert "lacks the module tiny" in Patient(sandbox, [primary, replica]).repair().result["message"]


def test_a_rerun_restarts_no_other_shard_while_one_lacks_its_keys(sandbox):
    fleet = small_cluster(sandbox, "save 3600 1", replicas=0, primaries=3)
    fill(fleet.servers[0], [])
    with Supervisor(fleet.servers) as supervisor:
        supervisor.signal = signal.SIGKILL
        supervisor.before_restart = lambda: (fleet.servers[0].folder / "dump.rdb").unlink(missing_ok=True)
        assert "came back with 0 keys" in fleet.run("restart").text
        assert fleet.run("restart").code == 1
    assert supervisor.restarts == ["node-1"]


def test_a_rerun_of_a_restart_keeps_a_primary_that_was_promoted_by_hand(sandbox):
    fleet = Fleet(sandbox, "plain")
    old, new = fleet.servers
    with Supervisor(fleet.servers):
        command = new.variables["redis_restart_command"]
        new.variables["redis_restart_command"] = "false"
        assert fleet.run("restart").code == 1
        old.call("FAILOVER")
        wait_until(lambda: client(old).info().get("master_link_status") == "up", "it follows")
        new.variables["redis_restart_command"] = command
        outcome = fleet.run("restart")
        assert fleet.primaries() == ["cache-2"], outcome.text


def two_clusters(sandbox):
    fleet = small_cluster(sandbox)
    fleet.servers += sandbox.cluster(primaries=1, replicas=1, name="other")
    return fleet


@pytest.mark.parametrize("by_address", [False, True])
def test_a_node_of_a_cluster_that_is_not_selected_does_not_pass_for_removed(sandbox, by_address):
    fleet = two_clusters(sandbox)
    word = f"127.0.0.1:{fleet.servers[3].port}" if by_address else "other-2"
    outcome = fleet.run("remove-node", "--limit", "node-1", "--node", word)
    assert outcome.code == 1
    assert "not selected" in outcome.result["message"]


def test_a_removal_warns_of_the_named_nodes_that_it_leaves_in_other_clusters(sandbox):
    fleet = two_clusters(sandbox)
    for _ in ("the removal", "its rerun"):
        outcome = fleet.run("remove-node", "--limit", "node-1", "--node", "node-2", "--node", "other-2")
        assert outcome.code == 0, outcome.text
        assert outcome.findings["not-removed"]["subject"] == "other-2"


def test_a_node_is_removed_from_one_of_two_selected_clusters_and_stays_removed(sandbox):
    fleet = two_clusters(sandbox)
    words = "remove-node", "--limit", "node-1,other-1", "--node", "other-2"
    assert fleet.run(*words).code == 0
    fleet.servers[3].stop()
    rerun = fleet.run(*words)
    assert rerun.code == 0, rerun.text
    assert "not-removed" not in rerun.text


def test_a_silent_host_that_matches_no_node_gets_a_warning(sandbox):
    fleet = small_cluster(sandbox)
    fleet.servers.append(sandbox.server(name="silent", start=False))
    outcome = fleet.run("remove-node", "--limit", "node-1", "--node", "silent")
    assert outcome.findings["not-removed"]["subject"] == "silent"


def test_a_replica_with_too_few_databases_gets_no_login(sandbox):
    primary = sandbox.server()
    replica = sandbox.replica(primary, "databases 2")
    replica.call("CONFIG", "SET", "masterauth", "wrong")
    primary.call("CLIENT", "KILL", "TYPE", "replica")
    primary.client.pipeline([("SELECT", 9), ("SET", "high", 1), ("SELECT", 0)])
    outcome = Patient(sandbox, [primary, replica]).repair("--recover-for", "3s")
    assert "are too few" in outcome.text
    assert replica.call("KEYS", "*") == []  # it would have put that key into another database
