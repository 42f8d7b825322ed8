"""A key is idle only if every server that can serve it is found, and vouches for the whole period."""

import time

import pytest

from remedis.sandbox.servers import wait_until
from remedis.toolkit.keys.allocator import has_forked
from tests.support.cleanup import idle_strings, left, run
from tests.support.cli import remedis
from tests.support.fleets import forwarded
from tests.support.servers import await_replicas, client

IDLE = ["--match", "*", "--idle", "14d"]
LRU = "maxmemory-policy allkeys-lru"


def settle(primary):
    await_replicas(primary)
    wait_until(lambda: not has_forked(primary.client), "the full sync has ended")


@pytest.mark.parametrize("flags", [[], ["--trust-idle"]])
def test_a_replica_that_restarted_does_not_vouch_for_the_time_before(sandbox, flags):
    primary = sandbox.server(LRU)
    idle_strings(primary, "a")
    replica = sandbox.replica(primary, LRU)
    client(replica).get("a")
    replica.restart()
    settle(primary)
    outcome = run("delete", primary, *IDLE, *flags)
    assert left(client(primary)) == ["a"]
    assert outcome.code == 1
    assert "from a dump" in outcome.findings["idle-unknown"]["message"]


def test_a_replica_vouches_from_its_last_full_sync_on(sandbox):
    primary = sandbox.server(LRU, "repl-backlog-size 16384")
    idle_strings(primary, "a")
    replica = sandbox.replica(primary, LRU)
    time.sleep(3.2)
    assert run("delete", primary, "--key", "a", "--idle", "2s", "--check").result["counts"]["keys"] == 1
    client(replica).get("a")
    replica.call("REPLICAOF", "NO", "ONE")
    replica.call("REPLICAOF", "127.0.0.1", primary.port)
    settle(primary)
    run("delete", primary, "--key", "a", "--idle", "3s")
    assert left(client(primary)) == ["a"]


def test_a_primary_does_not_vouch_for_the_idle_times_in_its_dump(sandbox):
    server = sandbox.server(LRU)
    idle_strings(server, "a")
    server.call("SAVE")
    client(server).get("a")
    server.restart()
    assert run("delete", server, *IDLE).code == 1
    assert left(client(server)) == ["a"]


@pytest.mark.parametrize("leads_to", ["the primary", "a stranger", "nothing"])
def test_a_replica_behind_a_wrong_address_must_be_found(sandbox, server, db, leads_to):
    port = {
        "the primary": lambda: server.port,
        "a stranger": lambda: sandbox.server().port,
        "nothing": sandbox.free_port,
    }
    replica = sandbox.server(f"replicaof 127.0.0.1 {server.port}", f"replica-announce-port {port[leads_to]()}")
    settle(server)
    idle_strings(server, "read", "unread")
    settle(server)
    client(replica).get("read")
    assert "0 of 1 were found" in run("delete", server, *IDLE).findings["idle-unknown"]["message"]
    assert left(db) == ["read", "unread"]
    assert remedis("delete", "-i", sandbox.inventory(shop=[server, replica]), *IDLE, "--yes").code == 0
    assert left(db) == ["read"]


def test_a_stream_that_a_worker_waits_for_is_not_idle(server, db):
    db.xgroup_create("jobs", "workers", mkstream=True)
    db.set("old", "value")
    worker = db.connection_pool.get_connection()
    worker.send_command("XREADGROUP", "GROUP", "workers", "one", "BLOCK", 0, "STREAMS", "jobs", ">")
    wait_until(lambda: db.info("clients")["blocked_clients"], "the worker waits")
    wait_until(lambda: db.object("idletime", "jobs") >= 2, "the stream looks idle")
    outcome = run("delete", server, "--match", "*", "--idle", "1s")
    assert left(db) == ["jobs"]
    assert "a client is blocked" in outcome.findings["idle-unknown"]["message"]


def test_the_reads_that_no_server_notes_are_named(server):
    idle_strings(server, "ban")
    assert "EXISTS" in run("delete", server, *IDLE, "--check").findings["idle-blind-spot"]["message"]


def test_a_change_of_policy_is_named_as_no_cure_for_lfu(sandbox):
    server = sandbox.server("maxmemory-policy allkeys-lfu")
    client(server).set("a", "value")
    assert "Changing the policy" in run("delete", server, *IDLE).findings["idle-unknown"]["message"]


@pytest.mark.parametrize("on_replica", [False, True])
def test_a_policy_that_notes_only_writes_cannot_vouch_for_a_key(sandbox, server, on_replica):
    reader = sandbox.replica(server) if on_replica else server
    if reader.client.pipeline([("CONFIG", "SET", "maxmemory-policy", "allkeys-lrm")], allow=("ERR",)) != [b"OK"]:
        pytest.skip("this server has no LRM policy")
    idle_strings(server, "a")
    assert "allkeys-lrm" in run("delete", server, *IDLE, "--trust-idle").findings["idle-unknown"]["message"]
    assert left(client(server)) == ["a"]


def test_a_former_lfu_policy_is_named_as_a_blind_spot(server):
    idle_strings(server, "a")
    assert "LFU" in run("delete", server, *IDLE, "--check").findings["idle-blind-spot"]["message"]


def test_old_lfu_counters_are_not_taken_for_idle_times(sandbox):
    server = sandbox.server("maxmemory-policy allkeys-lfu")
    if "rdb_last_load_keys_loaded" not in server.client.info("persistence"):
        pytest.skip("this server does not say whether it has loaded a dump")
    client(server).set("a", "value")
    server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    run("delete", server, "--match", "*", "--idle", "10m")
    assert left(client(server)) == ["a"]


def test_a_dead_replica_that_the_inventory_states_holds_the_keys_back(sandbox):
    primary = sandbox.server(name="main")
    replica = sandbox.replica(primary)
    replica.variables["redis_replica_of"] = "main"
    settle(primary)
    idle_strings(primary, "a")
    replica.stop()
    wait_until(lambda: client(primary).info("replication")["connected_slaves"] == 0, "the primary has lost it")
    outcome = remedis("delete", "-i", sandbox.inventory(shop=[primary, replica]), *IDLE, "--yes")
    assert "a replica cannot be asked" in outcome.text
    assert left(client(primary)) == ["a"]


def test_a_replica_without_a_link_is_asked_though_it_answers_last(sandbox):
    primary = sandbox.server()
    replica = sandbox.replica(primary)
    settle(primary)
    idle_strings(primary, "a")
    settle(primary)
    replica.call("CONFIG", "SET", "masterauth", "wrong")
    replica.call("CLIENT", "KILL", "TYPE", "master")
    wait_until(lambda: client(primary).info("replication")["connected_slaves"] == 0, "the primary has lost it")
    client(replica).get("a")
    with forwarded([replica]) as (proxy,):
        proxy.before("INFO", lambda: time.sleep(0.5))
        remedis("delete", "-i", sandbox.inventory(shop=[primary, replica]), *IDLE, "--yes")
    assert left(client(primary)) == ["a"]
