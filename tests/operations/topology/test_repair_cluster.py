"""A cluster that is broken, from `doctor` to its cure."""

import re
import shutil

import pytest

from remedis.keyspace.cluster import read_nodes, slot_of
from remedis.sandbox.broken import await_replicas
from remedis.sandbox.broken_clusters import LIBRARY, lose, move, start_wallet
from remedis.sandbox.servers import HOST, wait_until
from tests.support.fleets import Fleet
from tests.support.repair import Patient, go_the_whole_way


def keys_in(patient):
    return sum(len(primary.call("KEYS", "walletMember*")) for primary in patient.primaries())


def primaries_of(patient):
    return [primary.name for primary in patient.primaries()]


def node_id(server):
    return server.call("CLUSTER", "MYID").decode()


def require_functions(server):
    if not server.client.offers("function"):
        pytest.skip("needs functions")


@pytest.mark.slow
def test_nodes_at_new_addresses_find_each_other(sandbox):
    assert keys_in(go_the_whole_way("moved-nodes", sandbox)) == 900


@pytest.mark.slow
def test_a_primary_that_has_moved_without_its_data_does_not_erase_its_replica(sandbox):
    nodes = start_wallet(sandbox)
    nodes[0].command += ["--dbfilename", "none.rdb"]
    move(sandbox, nodes)
    patient = Patient(sandbox, nodes)
    diagnosis = patient.doctor()
    assert [code for code, each in diagnosis.findings.items() if each["severity"] == "critical"] == ["moved-nodes"]
    assert {result["status"] for result in diagnosis.json["results"]} == {"ok"}
    outcome = patient.repair()
    assert outcome.code == 0, outcome.text
    assert outcome.findings["replica-ahead"]["subject"] == "wallet-1"
    assert keys_in(patient) == 900


@pytest.mark.slow
@pytest.mark.any_server
def test_a_moved_primary_erases_the_keys_of_a_slot_that_another_has_taken_only_with_consent(sandbox):
    owner, taker, _ = nodes = sandbox.cluster()
    owner.call("SET", "{b}only", 1)
    owner.call("SAVE")
    lose([owner], nodes[1:])
    taker.call("CLUSTER", "SETSLOT", slot_of(b"b"), "NODE", node_id(taker))
    taker.call("CLUSTER", "BUMPEPOCH")
    move(sandbox, nodes)
    patient = Patient(sandbox, nodes)
    assert "--accept-loss" in patient.doctor().findings["moved-nodes"]["remedy"]
    assert "will erase its 1 key in slots 3300" in patient.repair().result["message"]
    assert owner.call("DBSIZE") == 1
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert outcome.findings["writes-may-be-lost"]["subject"] == owner.name


@pytest.mark.any_server
def test_an_epoch_that_a_trade_of_addresses_has_mixed_up_is_put_right(sandbox):
    first, second, _ = nodes = sandbox.cluster("cluster-node-timeout 20000")
    second.stop()
    file = second.folder / "nodes.conf"
    file.write_text(re.sub(r" \d+( \w+ 0-5460)", r" 3\1", file.read_text()))
    second.start()
    patient = Patient(sandbox, nodes)
    outcome = patient.paste(patient.doctor().findings["moved-nodes"])
    assert outcome.code == 0, outcome.text
    assert b"cluster_my_epoch:4" in first.call("CLUSTER", "INFO")


@pytest.mark.slow
def test_replicas_take_over_where_most_primaries_are_gone(sandbox):
    patient = go_the_whole_way("majority-lost", sandbox)
    assert primaries_of(patient) == ["wallet-3", "wallet-4", "wallet-5"]
    assert keys_in(patient) == 900
    (old := patient.servers["wallet-1"]).start()
    wait_until(lambda: old.client.info("replication")["role"] == "slave", "it has rejoined as a replica", 60)


@pytest.mark.slow
@pytest.mark.any_server
def test_the_replica_with_the_data_replaces_a_primary_and_only_with_consent(sandbox):
    nodes = sandbox.cluster("cluster-replica-no-failover yes", replicas=1)
    sandbox.join([*nodes, second := sandbox.cluster_node("cluster-replica-no-failover yes", name="second")])
    second.call("CLUSTER", "REPLICATE", node_id(nodes[0]))
    wait_until(lambda: nodes[0].call("SET", "b", 1) and nodes[0].call("WAIT", 2, 100) == 2, "both have it", 60)
    nodes[3].call("CONFIG", "SET", "masterauth", "wrong")
    nodes[3].call("CLIENT", "KILL", "TYPE", "master")
    nodes[0].call("SET", "b", 2)
    wait_until(lambda: nodes[0].call("WAIT", 1, 100), "the second has the new value", 60)
    lose(nodes[:1], [*nodes[1:], second])
    nodes[3].call("CONFIG", "SET", "masterauth", sandbox.password)
    patient = Patient(sandbox, [*nodes, second])
    finding = patient.doctor().findings["no-primary"]
    assert "cluster-replica-no-failover" in finding["message"]
    assert "--accept-loss" in patient.repair().findings["not-repaired"]["message"]
    assert primaries_of(patient) == ["node-2", "node-3"]
    outcome = patient.paste(finding)
    assert outcome.code == 0, outcome.text
    assert patient.application().get("b") == b"2"
    patient.assert_cured()


@pytest.mark.slow
@pytest.mark.any_server
def test_primaries_that_are_hidden_from_us_alone_stay(sandbox):
    nodes = sandbox.cluster("cluster-node-timeout 60000", replicas=1)
    patient = Patient(sandbox, nodes)
    for hidden in nodes[:2]:
        hidden.call("CONFIG", "SET", "bind", "127.0.0.2")  # the connections that it has stay open
    assert patient.doctor().findings.keys() & {"majority-lost", "no-primary"} == set()
    assert patient.repair("--accept-loss", "--recover-for", "1s").code == 1
    assert [node.client.info("replication")["role"] for node in nodes] == ["master"] * 3 + ["slave"] * 3


@pytest.mark.slow
def test_a_library_is_loaded_where_it_is_missing_and_never_replaced(sandbox):
    require_functions(sandbox.server())
    patient = go_the_whole_way("functions-differ", sandbox)
    assert [patient.application().fcall("pay", 1, key) for key in "abc"] == [1, 1, 1]
    (changed := patient.servers["wallet-2"]).call("FUNCTION", "LOAD", "REPLACE", LIBRARY.replace("INCR", "DECR"))
    assert patient.repair("--accept-loss", "--to", "wallet-1").code == 1
    assert changed.call("FCALL", "pay", 1, "c") == 0


@pytest.mark.slow
@pytest.mark.any_server
def test_an_open_slot_is_closed_and_a_retired_node_forgotten(sandbox):
    nodes = sandbox.cluster()
    sandbox.join([*nodes, retired := sandbox.cluster_node()])
    lose([retired], nodes)
    source, target = nodes[:2]
    source.call("SET", "b", 1)
    target.call("CLUSTER", "SETSLOT", slot_of(b"b"), "IMPORTING", node_id(source))
    source.call("CLUSTER", "SETSLOT", slot_of(b"b"), "MIGRATING", node_id(target))
    assert Patient(sandbox, [*nodes, retired]).repair().code == 0
    assert target.call("GET", "b") == b"1"
    assert len(read_nodes(source.client)) == 4
    assert Patient(sandbox, nodes).repair().code == 0
    assert [len(read_nodes(node.client)) for node in nodes] == [3, 3, 3]


@pytest.mark.slow
def test_a_slot_that_two_nodes_import_keeps_the_keys_of_both(sandbox):
    source, first, second = nodes = sandbox.cluster()
    source.call("SET", "{b}0", 0)
    for number, target in enumerate((first, second), 1):
        target.call("CLUSTER", "SETSLOT", slot_of(b"b"), "IMPORTING", node_id(source))
        target.client.pipeline([("ASKING",), ("SET", f"{{b}}{number}", number)])
    source.call("CLUSTER", "SETSLOT", slot_of(b"b"), "MIGRATING", node_id(second))
    patient = Patient(sandbox, nodes)
    outcome = patient.repair()
    assert outcome.code == 0, outcome.text
    assert patient.application().mget("{b}0", "{b}1", "{b}2") == [b"0", b"1", b"2"]


@pytest.mark.slow
def test_the_keys_of_a_move_between_two_lost_primaries_are_not_forgotten(sandbox):
    source, target, *others = nodes = sandbox.cluster(replicas=1)
    target.call("CLUSTER", "SETSLOT", slot_of(b"b"), "IMPORTING", node_id(source))
    source.call("CLUSTER", "SETSLOT", slot_of(b"b"), "MIGRATING", node_id(target))
    target.client.pipeline([("ASKING",), ("SET", "b", 1)])
    await_replicas(target, [nodes[4]])
    lose([source, target], others)
    patient = Patient(sandbox, nodes)
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().get("b") == b"1"


@pytest.mark.slow
@pytest.mark.any_server
def test_an_election_is_waited_for(sandbox):
    nodes = sandbox.cluster("cluster-node-timeout 8000", replicas=1)
    nodes[0].stop()
    patient = Patient(sandbox, nodes)
    outcome = patient.repair()
    assert outcome.code == 0, outcome.text
    assert nodes[3].call("SET", "b", 1)


def forget_everywhere(node, others):
    forgotten = node_id(node)
    for other in others:
        other.client.pipeline([("CLUSTER", "FORGET", forgotten)], allow=("ERR",))  # it may have heard from another


@pytest.mark.slow
@pytest.mark.any_server
def test_a_lost_primary_that_the_voters_have_forgotten_is_replaced(sandbox):
    nodes = start_wallet(sandbox)
    forget_everywhere(nodes[0], [*nodes[1:3], *nodes[4:]])
    lose(nodes[:1], [nodes[3]])
    patient = Patient(sandbox, nodes)
    outcome = patient.repair("--accept-loss", "--recover-for", "30s")
    assert outcome.code == 0, outcome.text
    assert keys_in(patient) == 900


@pytest.mark.slow
@pytest.mark.any_server
def test_a_voter_that_has_forgotten_the_replica_is_to_meet_it(sandbox):
    nodes = start_wallet(sandbox, "cluster-replica-no-failover yes")
    forget_everywhere(nodes[3], [nodes[2]])
    lose(nodes[:1], nodes[1:])
    outcome = Patient(sandbox, nodes).repair("--accept-loss", "--recover-for", "2s")
    assert f"CLUSTER MEET 127.0.0.1 {nodes[3].port}" in outcome.text


def assert_fails_naming(patient, setting):
    outcome = patient.repair("--recover-for", "100ms")
    assert outcome.code == 1
    assert setting in outcome.result["message"]
    assert setting in patient.doctor().findings["cluster-down"]["message"]


@pytest.mark.any_server
def test_primaries_that_announce_one_address_have_not_passed(sandbox):
    first, second, third = servers = Fleet(sandbox, "cluster", replicas=0).servers
    second.call("CONFIG", "SET", "cluster-announce-bus-port", second.port + 10_000)
    second.call("CONFIG", "SET", "cluster-announce-port", first.port)

    def is_known():
        return {node.port for node in read_nodes(third.client)} == {first.port, third.port}

    wait_until(is_known, "another node has heard of the port", 60)
    assert_fails_naming(Patient(sandbox, servers), "cluster-announce-")


@pytest.mark.any_server
def test_a_primary_without_the_host_name_that_clients_need_has_not_passed(sandbox):
    servers = Fleet(sandbox, "cluster", replicas=0).servers
    if not servers[0].client.config("cluster-announce-hostname"):
        pytest.skip("needs announced host names")
    servers[1].call("CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname")
    assert_fails_naming(Patient(sandbox, servers), "cluster-announce-hostname")


@pytest.mark.any_server
def test_two_servers_with_one_node_id_are_named_and_left_alone(sandbox):
    original, *_ = nodes = sandbox.cluster()
    clone = sandbox.server("cluster-enabled yes", name="clone", start=False)
    original.call("CLUSTER", "SAVECONFIG")
    shutil.copy(original.folder / "nodes.conf", clone.folder)
    clone.start()
    patient = Patient(sandbox, [*nodes, clone])
    finding = patient.doctor().findings["split-brain"]
    assert finding["severity"] == "critical"
    outcome = patient.repair()
    assert outcome.code == 1, outcome.text
    assert "clone and node-1 are two servers with one node id" in outcome.text
    assert "changed" not in [result["status"] for result in outcome.json["results"]]


@pytest.mark.slow
def test_a_primary_that_has_lost_its_nodes_conf_comes_back_with_its_keys_by_the_manual(sandbox):
    lost, *others = nodes = sandbox.cluster("cluster-node-timeout 1000")
    old_id = node_id(lost)
    lost.call("SET", "b", "kept")
    lost.call("SAVE")
    lost.stop()
    (lost.folder / "nodes.conf").unlink()
    lost.start()
    patient = Patient(sandbox, nodes)
    assert "nodes.conf" in patient.repair().text
    for node in others:
        node.call("CLUSTER", "FORGET", old_id)
    others[0].call("CLUSTER", "MEET", HOST, lost.port)
    wait_until(lambda: all(len(read_nodes(node.client)) == 3 for node in nodes), "they have met", 60)
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().get("b") == b"kept"


@pytest.mark.slow
def test_a_primary_that_the_others_have_forgotten_is_named(sandbox):
    forgotten, *others = nodes = sandbox.cluster()
    for node in others:
        node.call("CLUSTER", "FORGET", node_id(forgotten))
    outcome = Patient(sandbox, nodes).repair()
    assert outcome.code == 1
    assert f"has forgotten {forgotten.name}. CLUSTER MEET" in outcome.text


def half_moved_to_a_new_node(sandbox):
    """Return a cluster's nodes. The last has no slots, and has one of the two keys of a slot that is moving to it."""
    nodes = [*sandbox.cluster(), sandbox.cluster_node(name="new")]
    sandbox.join(nodes)
    source, target = nodes[0], nodes[-1]
    wait_until(lambda: b"cluster_state:ok" in target.call("CLUSTER", "INFO"), "the new node serves", 60)
    source.call("MSET", "{b}moved", 1, "{b}left", 1)
    target.call("CLUSTER", "SETSLOT", slot_of(b"b"), "IMPORTING", node_id(source))
    source.call("CLUSTER", "SETSLOT", slot_of(b"b"), "MIGRATING", node_id(target))
    source.call("MIGRATE", HOST, target.port, "", 0, 60_000, "AUTH", target.password, "KEYS", "{b}moved")
    return nodes


@pytest.mark.slow
@pytest.mark.any_server
@pytest.mark.parametrize("listed", [4, 3], ids=["listed", "not-listed"])
def test_a_slot_that_was_moving_to_a_dead_node_is_closed_only_with_consent(sandbox, listed):
    nodes = half_moved_to_a_new_node(sandbox)
    lose(nodes[3:], nodes[:3])
    patient = Patient(sandbox, nodes[:listed])
    assert "give up those keys with --accept-loss" in patient.repair().result["message"]
    assert b"->-" in nodes[0].call("CLUSTER", "NODES")
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert "keys-out-of-reach" in outcome.findings


@pytest.mark.slow
@pytest.mark.any_server
def test_no_slot_goes_to_a_node_that_the_cluster_has_forgotten(sandbox):
    nodes = half_moved_to_a_new_node(sandbox)
    forget_everywhere(nodes[3], nodes[:3])
    assert "has keys of an open slot" in Patient(sandbox, nodes).repair().result["message"]
    assert nodes[0].call("DBSIZE") == 1
