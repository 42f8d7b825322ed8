"""Which replica takes over a cluster's shard, where the replicas differ."""

import pytest

from remedis.keyspace.cluster import read_nodes, slot_of
from remedis.sandbox.broken_clusters import lose, move
from remedis.sandbox.servers import wait_until
from tests.support.repair import Patient

pytestmark = [pytest.mark.slow, pytest.mark.any_server]


@pytest.fixture
def nodes(sandbox):
    return sandbox.cluster("cluster-node-timeout 1000", "cluster-replica-validity-factor 0", replicas=1)


def role(server):
    return server.client.info("replication")["role"]


def history_of(server):
    return server.client.info("replication")["master_replid"]


def is_barred(server):
    return server.client.setting("cluster-replica-no-failover") == "yes"


def add_a_fresher_replica(sandbox, nodes, *lines):
    """Give the second shard another replica, which alone gets the last write."""
    primary, stale = nodes[1], nodes[4]
    sandbox.join([*nodes, fresh := sandbox.cluster_node("cluster-node-timeout 1000", *lines, name="fresh")])
    fresh.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
    wait_until(lambda: primary.call("SET", "c", 1) and primary.call("WAIT", 2, 100) == 2, "both have it", 60)
    stale.call("CONFIG", "SET", "masterauth", "wrong")
    stale.call("CLIENT", "KILL", "TYPE", "master")
    primary.call("SET", "c", 2)
    wait_until(lambda: primary.call("WAIT", 1, 100), "one has the new value", 60)
    return fresh


def with_a_fresher_replica(sandbox, nodes, *lines):
    """Add that replica, and then lose two of three primaries."""
    fresh = add_a_fresher_replica(sandbox, nodes, *lines)
    lose(nodes[:2], [*nodes[2:], fresh])
    nodes[4].call("CONFIG", "SET", "masterauth", sandbox.password)
    return fresh


def write_an_aof(server):
    """Have a server start from its present data next time, with a new replication id."""

    def is_written():
        state = server.client.info("persistence")
        return state["aof_rewrite_in_progress"] == state["aof_rewrite_scheduled"] == "0"

    server.call("CONFIG", "SET", "aof-use-rdb-preamble", "no")
    server.call("CONFIG", "SET", "appendonly", "yes")
    wait_until(is_written, "it has its AOF", 60)
    server.call("CONFIG", "SET", "appendonly", "no")
    server.command += ["--appendonly", "yes"]


def test_a_takeover_does_not_let_the_cluster_elect_a_stale_replica_elsewhere(sandbox, nodes):
    fresh = with_a_fresher_replica(sandbox, nodes, "cluster-replica-no-failover yes")
    patient = Patient(sandbox, [*nodes, fresh])
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().get("c") == b"2"
    assert not is_barred(nodes[4])
    assert is_barred(fresh)


def test_a_replica_that_has_restarted_from_its_dump_is_still_the_freshest(sandbox, nodes):
    fresh = with_a_fresher_replica(sandbox, nodes)
    fresh.call("SAVE")
    fresh.restart()
    patient = Patient(sandbox, [*nodes, fresh])
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().get("c") == b"2"


def test_a_shard_whose_replicas_cannot_be_compared_waits_for_a_choice(sandbox, nodes):
    fresh = with_a_fresher_replica(sandbox, nodes)
    write_an_aof(fresh)
    fresh.restart()
    patient = Patient(sandbox, [*nodes, fresh])
    refused = patient.repair("--accept-loss")
    assert refused.code == 1
    assert "Choose with --to" in refused.text
    assert role(nodes[3]) == "master"
    assert is_barred(nodes[4])
    chosen = patient.repair("--accept-loss", "--to", "fresh")
    assert chosen.code == 0, chosen.text
    assert chosen.findings["replica-replaced"]["subject"] == nodes[4].name
    assert patient.application().get("c") == b"2"
    assert not is_barred(nodes[4])


def test_a_replica_that_has_copied_another_shard_is_not_promoted(sandbox, nodes):
    lost, neighbour, replica = nodes[0], nodes[1], nodes[3]
    neighbour.call("SET", "c", 1)
    neighbour.call("SAVE")
    for node in (replica, nodes[4]):
        node.call("CONFIG", "SET", "cluster-replica-no-failover", "yes")
    neighbour.stop()
    lost.stop()
    config = neighbour.config_file
    config.write_text(config.read_text().replace(f"port {neighbour.port}\n", f"port {lost.port}\n"))
    neighbour.port = lost.port
    neighbour.start()
    wait_until(
        lambda: history_of(replica) == history_of(neighbour), "it has copied the node at its primary's address", 60
    )
    outcome = Patient(sandbox, nodes[1:]).repair("--accept-loss")
    assert outcome.code == 1, outcome.text
    assert role(replica) == "slave"


def test_a_moved_primary_with_an_older_aof_does_not_erase_its_replica_unasked(sandbox, nodes):
    primary, replica = nodes[0], nodes[3]
    primary.call("SET", "{b}:old", 1)
    write_an_aof(primary)
    primary.call("SET", "{b}:new", 1)
    wait_until(lambda: primary.call("WAIT", 1, 100), "the replica has both", 60)
    move(sandbox, nodes)
    patient = Patient(sandbox, nodes)
    assert patient.repair().code == 1
    assert replica.call("DBSIZE") == 2
    outcome = patient.repair("--accept-loss", "--to", replica.name)
    assert outcome.code == 0, outcome.text
    assert patient.application().get("{b}:new")
    assert [role(node) for node in nodes[1:4]] == ["master"] * 3
    assert not any(map(is_barred, nodes))


def test_keys_in_the_slots_of_another_node_are_named(sandbox):
    owner, holder, _ = nodes = sandbox.cluster()
    holder.call("CLUSTER", "SETSLOT", slot_of(b"b"), "IMPORTING", owner.call("CLUSTER", "MYID"))
    holder.client.pipeline([("ASKING",), ("SET", "b", 1)])
    holder.call("CLUSTER", "SETSLOT", slot_of(b"b"), "STABLE")
    patient = Patient(sandbox, nodes)
    assert patient.repair().findings["keys-stranded"]["subject"] == holder.name
    assert patient.paste(patient.doctor().findings["keys-stranded"]).code == 0
    assert patient.application().get("b") == b"1"


def test_the_cluster_is_not_left_to_elect_a_stale_replica(sandbox):
    nodes = sandbox.cluster("cluster-node-timeout 10000", replicas=1)
    fresh = add_a_fresher_replica(sandbox, nodes, "cluster-replica-no-failover yes", "cluster-node-timeout 10000")
    nodes[1].stop()
    nodes[4].call("CONFIG", "SET", "masterauth", sandbox.password)
    patient = Patient(sandbox, [*nodes, fresh])
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().get("c") == b"2"


def test_primaries_that_announce_each_others_address_are_named(sandbox):
    first, second, third = nodes = sandbox.cluster()
    first.call("CONFIG", "SET", "cluster-announce-port", second.port)
    second.call("CONFIG", "SET", "cluster-announce-port", first.port)
    first_id = first.call("CLUSTER", "MYID").decode()
    wait_until(lambda: (first_id, second.port) in ((n.id, n.port) for n in read_nodes(third.client)), "it is told", 60)
    outcome = Patient(sandbox, nodes).repair()
    assert outcome.code == 1
    assert "cluster-announce-*" in outcome.text
