"""A move whose target, or whose target's replica, is not fit for it."""

import signal
import time

import pytest

from remedis.keyspace.cluster import read_nodes, slot_of
from remedis.sandbox.servers import wait_until
from tests.operations.topology.test_rebalance import address, key_on, own, rebalance
from tests.operations.topology.test_rebalance_safety import inventory
from tests.support.cli import start
from tests.support.fleets import program_of
from tests.support.proxy import Proxy


def pair_that_refuses_migrate(sandbox):
    """Return two primaries that take no key by MIGRATE. The first holds one."""
    first, second = sandbox.cluster(primaries=2)
    first.call("SET", key_on(first), 1)
    for node in (first, second):
        node.call("ACL", "SETUSER", "default", "-restore-asking")
    return first, second


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--allow-stall"]])
def test_a_target_that_hangs_holds_the_source_for_one_timeout(sandbox, tmp_path, flags):
    source, target = sandbox.cluster("cluster-node-timeout 60000", primaries=2)
    names = (b"%d" % number for number in range(4000))
    source.client.pipeline([("SET", name, 1) for name in names if slot_of(name) < 64])
    with Proxy(source) as giver:
        rule = giver.before("MIGRATE", lambda: target.process.send_signal(signal.SIGSTOP))
        hosts = inventory(tmp_path, source.password, [giver.port])
        process = start(
            "rebalance", "-i", hosts, "--yes", "--method", "classic", "--by", "slots", *flags, "--drain", "n0"
        )
        try:
            wait_until(lambda: rule.fired, "the target hangs")
            time.sleep(0.2)
            started = time.monotonic()
            source.call("PING")
            assert time.monotonic() - started < 3.5
        finally:
            process.kill()
            process.communicate()
            target.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_node_is_drained_though_it_first_gets_the_open_slots_of_a_failed_run(sandbox):
    source, target = pair_that_refuses_migrate(sandbox)
    assert rebalance(source, "--drain", address(source), "--method", "classic").code == 1
    for node in (source, target):
        node.call("ACL", "SETUSER", "default", "+@all")
    outcome = rebalance(source, "--drain", address(target))
    assert outcome.code == 0, outcome.text
    assert own(target).ranges == []


@pytest.mark.slow
def test_keys_do_not_move_to_a_primary_whose_replica_cannot_load_them(sandbox):
    sandbox.program = program_of("redis-7.0")
    old = sandbox.cluster_node()
    sandbox.program = program_of("redis-7.4")
    source, target = (sandbox.cluster_node("repl-diskless-sync-delay 0") for _ in range(2))
    source.call("CLUSTER", "ADDSLOTS", *range(8192))
    old.call("CLUSTER", "ADDSLOTS", *range(8192, 16384))
    sandbox.join([source, target, old])
    target.call("CLUSTER", "REPLICATE", own(old).id)
    wait_until(lambda: target.client.info("replication").get("master_link_status") == "up", "it is in sync")
    target.call("CLUSTER", "FAILOVER", "TAKEOVER")
    wait_until(lambda: "state=online" in str(target.client.info("replication")), "the old primary follows")
    source.call("SET", key_on(source), 1)
    outcome = rebalance(source, "--drain", address(source))
    assert "finish the upgrade" in outcome.result["message"]
    assert target.call("DBSIZE") == 0


def test_a_drain_needs_room_for_the_backlog_of_the_node_that_is_then_followed(sandbox):
    lines = ["maxmemory 16mb", "maxmemory-policy allkeys-lru", "repl-backlog-size 64mb"]
    source, target = sandbox.cluster(*lines, primaries=2)
    outcome = rebalance(target, "--drain", address(source))
    assert "repl-backlog-size" in outcome.result["message"]
    assert len(own(source).slots) == 8192


def test_a_repair_gives_no_slot_to_a_holder_of_stranded_keys_that_would_lock_clients_out(sandbox):
    owner, holder = sandbox.cluster(primaries=2)
    owner.call("ACL", "SETUSER", "app", "on", ">app-Pw", "~*", "+@all")
    slot = slot_of(key := key_on(owner))
    holder.call("CLUSTER", "SETSLOT", slot, "IMPORTING", own(owner).id)
    holder.client.pipeline([("ASKING",), ("SET", key, "stranded")])
    holder.call("CLUSTER", "SETSLOT", slot, "STABLE")
    outcome = rebalance(owner, "--repair")
    assert "clients would be locked out" in outcome.result["message"]
    assert slot in own(owner).slots


def test_a_drain_warns_of_a_node_that_could_never_finish_its_sync(sandbox):
    sandbox.program = program_of("redis-7.0")
    (old,) = sandbox.cluster(primaries=1)
    sandbox.program = program_of("redis-7.4")
    sandbox.join([old, sandbox.cluster_node()])
    assert "forks again and again" in rebalance(old, "--drain", address(old), "--check").findings["resync"]["message"]


def full_cache(sandbox, *, stranded):
    """Return a full node that hides keys of other nodes' slots, and has one if `stranded`, and a node with room."""
    sandbox.program = program_of("redis-8.8")
    source, target = sandbox.cluster("maxmemory-policy volatile-lru", primaries=2)
    names = (b"%d" % number for number in range(20_000))
    source.client.pipeline([("SET", name, "x" * 100, "EX", 1000) for name in names if slot_of(name) < 8192])
    if stranded:
        slot = slot_of(key := key_on(target))
        source.call("CLUSTER", "SETSLOT", slot, "IMPORTING", own(target).id)
        source.client.pipeline([("ASKING",), ("SET", key, "the only copy")])
        source.call("CLUSTER", "SETSLOT", slot, "STABLE")
    source.call("CONFIG", "SET", "maxmemory", int(source.client.info("memory")["used_memory"]) + 150_000)
    return source, target


def test_the_check_of_a_drain_asks_a_full_cache_for_no_big_reply(sandbox):
    source, target = full_cache(sandbox, stranded=False)
    outcome = rebalance(target, "--drain", address(source), "--check")
    assert "cmdstat_cluster|slot-stats" not in source.client.info("commandstats")
    assert "not-checked" in outcome.findings
    assert rebalance(target, "--drain", address(source)).code == 0


@pytest.mark.slow
def test_a_full_cache_is_not_drained_while_it_has_stranded_keys(sandbox):
    source, target = full_cache(sandbox, stranded=True)
    assert "keys in slots of other nodes" in rebalance(target, "--drain", address(source)).result["message"]


@pytest.mark.slow
def test_a_node_that_first_gets_open_slots_is_drained_though_another_node_is_down(sandbox):
    source, target = sandbox.cluster("cluster-node-timeout 2000", primaries=2)
    sandbox.join([source, target, spare := sandbox.cluster_node()])
    source.call("SET", key_on(source), 1)
    for node in (source, target, spare):
        node.call("ACL", "SETUSER", "default", "-restore-asking")
    assert rebalance(source, "--drain", address(source), "--drain", address(spare), "--method", "classic").code == 1
    for node in (source, target):
        node.call("ACL", "SETUSER", "default", "+@all")
    spare.process.kill()
    wait_until(lambda: any(node.failing for node in read_nodes(target.client)), "the spare node is seen as down")
    outcome = rebalance(source, "--drain", address(target))
    assert own(target).ranges == [], outcome.text


@pytest.mark.slow
def test_a_drain_fails_if_its_node_seems_to_lead_another_shard(sandbox):
    node, other = pair_that_refuses_migrate(sandbox)
    drain = ["--drain", address(node), "--method", "classic"]
    assert rebalance(other, *drain).code == 1
    for each in (node, other):
        each.call("ACL", "SETUSER", "default", "+@all")
    node.call("CLUSTER", "SETSLOT", 16383, "NODE", own(node).id)
    node.call("CLUSTER", "BUMPEPOCH")
    sandbox.join([node, other, replica := sandbox.cluster_node()])
    replica.call("CLUSTER", "REPLICATE", own(node).id)
    wait_until(lambda: any(each.primary_id for each in read_nodes(node.client)), "a new node follows it")
    outcome = rebalance(other, *drain)
    assert outcome.code == 1
    assert own(node).id in outcome.findings["not-drained"]["message"]
    assert rebalance(other, "--drain", own(node).id).code == 0
    assert own(node).ranges == []
