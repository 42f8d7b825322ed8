"""A new cluster from empty servers."""

from collections import Counter
from itertools import product

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from remedis.keyspace.cluster import SLOTS, read_nodes
from remedis.operations.topology.add_node.layout import plan_layout
from remedis.sandbox.servers import wait_until
from tests.support.cleanup import wait_for_line
from tests.support.cli import finish, remedis, start


@st.composite
def selections(draw):
    primaries, replicas = draw(st.integers(1, 5)), draw(st.integers(0, 2))
    size = primaries * (1 + replicas)
    machines = draw(st.lists(st.sampled_from("abcde"), min_size=size, max_size=size))
    return {f"host-{number}": machine for number, machine in enumerate(machines)}, replicas


@given(selections())
def test_a_layout_uses_each_host_and_each_slot_once(selection):
    machines, replicas = selection
    shards = plan_layout(machines, replicas)
    assert sorted(name for shard in shards for name in (shard.primary, *shard.replicas)) == sorted(machines)
    assert {len(shard.replicas) for shard in shards} == {replicas}
    assert [slot for shard in shards for slot in range(shard.slots[0], shard.slots[1] + 1)] == list(range(SLOTS))


@given(selections())
def test_a_layout_shares_no_machine_that_it_need_not(selection):
    machines, replicas = selection
    shards = plan_layout(machines, replicas)
    hands = [[machines[name] for name in (shard.primary, *shard.replicas)] for shard in shards]
    for machine, hosts in Counter(machines.values()).items():
        assert max(hand.count(machine) for hand in hands) == -(-hosts // len(shards))
    fewest = min(max(Counter(choice).values()) for choice in product(*hands))
    assert max(Counter(hand[0] for hand in hands).values()) == fewest


def empty_nodes(sandbox, number):
    return [sandbox.cluster_node("cluster-node-timeout 20000", name=f"n{index + 1}") for index in range(number)]


def create(sandbox, nodes, *flags):
    return remedis("add-node", "--create", "-i", sandbox.inventory(new=nodes), "--yes", "--json", *flags)


def own_line(server):
    return next(node for node in read_nodes(server.client) if "myself" in node.flags)


@pytest.mark.slow
def test_a_new_cluster_takes_writes_and_has_its_replicas_on_other_machines(sandbox):
    nodes = empty_nodes(sandbox, 6)
    for node, machine in zip(nodes, "aabbcc", strict=True):
        node.put_on_machine(machine)
    plan = create(sandbox, nodes, "--replicas", 1, "--check")
    assert [own_line(node).ranges for node in nodes] == [[]] * 6
    outcome = create(sandbox, nodes, "--replicas", 1)
    assert outcome.code == 0, outcome.text
    assert outcome.results["n1"]["tables"] == plan.results["n1"]["tables"]
    machines = {own_line(node).id: node.variables["ansible_host"] for node in nodes}
    pairs = [(machines[line.primary_id], machines[line.id]) for line in map(own_line, nodes) if line.primary_id]
    assert sorted(pairs) == [("a", "b"), ("b", "c"), ("c", "a")]
    application = redis.RedisCluster("127.0.0.1", nodes[0].port, password=sandbox.password, protocol=2)
    assert all(application.set(key, 1) for key in "abc")
    assert {result["status"] for result in create(sandbox, nodes, "--replicas", 1).json["results"]} == {"ok"}
    assert "has slots or a primary already" in create(sandbox, nodes).results["n1"]["message"]


@pytest.mark.any_server
@pytest.mark.parametrize("have_met", [False, True])
def test_a_creation_that_was_cut_off_is_finished(sandbox, have_met):
    nodes = empty_nodes(sandbox, 3)
    nodes[0].variables["redis_replica_of"] = "n3"
    nodes[1].call("CLUSTER", "ADDSLOTS", *range(SLOTS // 2))
    if have_met:
        nodes[2].call("CLUSTER", "ADDSLOTS", *range(SLOTS // 2, SLOTS))
        sandbox.join(nodes)
        nodes[1].call("SET", "b", 1)
    outcome = create(sandbox, nodes)
    assert outcome.code == 0, outcome.text
    assert own_line(nodes[0]).primary_id == own_line(nodes[2]).id
    assert nodes[2].call("SET", "a", 1)


@pytest.mark.any_server
def test_nothing_is_created_with_a_host_that_is_not_free(sandbox):
    first, used, joined, stranger = nodes = empty_nodes(sandbox, 4)
    used.call("CLUSTER", "ADDSLOTS", *range(SLOTS))
    wait_until(lambda: used.call("SET", "a", 1), "it takes a key", 60)
    used.call("CLUSTER", "DELSLOTS", *range(SLOTS))
    joined.call("CLUSTER", "MEET", "127.0.0.1", stranger.port)
    wait_until(lambda: len(read_nodes(joined.client)) == 2, "they have met", 60)
    for other, reason in [(used, "holds 1 key"), (joined, "in a cluster already"), (sandbox.server(), "enabled no")]:
        assert reason in create(sandbox, [first, other]).results["n1"]["message"]
    assert create(sandbox, [used, first]).results["n1"]["status"] == "failed"
    assert create(sandbox, nodes, "--replicas", 2).code == 2
    assert [(node.id, node.ranges) for node in read_nodes(first.client)] == [(own_line(first).id, [])]


@pytest.mark.any_server
def test_a_node_that_does_not_answer_at_its_announced_port_is_named(sandbox):
    nodes = empty_nodes(sandbox, 3)
    nodes[1].call("CONFIG", "SET", "cluster-announce-port", sandbox.free_port())
    assert create(sandbox, nodes, "--check").findings["announced-address"]["subject"] == "n2"


@pytest.mark.any_server
def test_nothing_is_created_with_a_primary_that_would_refuse_writes(sandbox):
    nodes = empty_nodes(sandbox, 2)
    nodes[0].call("CONFIG", "SET", "min-replicas-to-write", 1)
    assert "n1 would refuse every write" in create(sandbox, nodes).results["n1"]["message"]
    assert own_line(nodes[1]).ranges == []
    assert create(sandbox, nodes, "--replicas", 1, "--check").code == 0


@pytest.mark.any_server
def test_a_primary_that_could_not_log_in_after_a_failover_is_named(sandbox):
    nodes = empty_nodes(sandbox, 2)
    nodes[0].call("CONFIG", "SET", "masterauth", "")
    assert create(sandbox, nodes, "--replicas", 1, "--check").findings["no-masterauth"]["subject"] == "n1"


def test_a_server_that_is_listed_twice_is_named(sandbox, tmp_path):
    (node,) = empty_nodes(sandbox, 1)
    inventory = tmp_path / "twice.ini"
    login = f"redis_port={node.port} redis_password={sandbox.password}"
    inventory.write_text(f"n1 redis_host=127.0.0.1 {login}\nalias redis_host=localhost {login}\n")
    outcome = remedis("add-node", "--create", "-i", inventory, "--check", "--json")
    assert outcome.code == 1, outcome.text
    assert "one node id" in outcome.text


def test_a_primary_that_lacks_the_functions_of_another_is_named(sandbox):
    nodes = empty_nodes(sandbox, 2)
    if not nodes[0].client.offers("function"):
        pytest.skip("this release has no functions")
    nodes[0].call("FUNCTION", "LOAD", "#!lua name=shop\nredis.register_function('one', function() return 1 end)")
    assert create(sandbox, nodes, "--check").findings["functions-differ"]["subject"] == "n2"


@pytest.mark.any_server
def test_a_replica_that_cannot_sync_has_failed(sandbox):
    primary = sandbox.cluster_node("rename-command PSYNC ''", "rename-command SYNC ''", name="n1")
    replica = sandbox.cluster_node(name="n2")
    replica.variables["redis_replica_of"] = "n1"
    outcome = create(sandbox, [primary, replica], "--recover-for", "8s")
    assert outcome.results["n2"]["status"] == "failed"


@pytest.mark.any_server
def test_a_play_with_serial_makes_no_cluster_of_a_batch(sandbox, tmp_path):
    nodes = empty_nodes(sandbox, 2)
    book = tmp_path / "create.yml"
    book.write_text("- hosts: new\n  serial: 1\n  tasks:\n    - add_node: {create: true}\n")
    outcome = remedis("play", book, "-i", sandbox.inventory(new=nodes), "--yes")
    assert "without `serial`" in outcome.text
    assert [own_line(node).ranges for node in nodes] == [[], []]


@pytest.mark.any_server
def test_a_cluster_whose_primary_holds_writes_has_not_passed(sandbox):
    (node,) = empty_nodes(sandbox, 1)
    node.call("CLIENT", "PAUSE", 600_000, "WRITE")
    outcome = create(sandbox, [node], "--recover-for", "8s")
    node.call("CLIENT", "UNPAUSE")
    assert outcome.code == 1
    assert "n1 does not answer a write" in outcome.text
    assert create(sandbox, [node]).code == 0


@pytest.mark.any_server
def test_nothing_is_created_where_clients_would_be_sent_to_no_host_name(sandbox):
    nodes = empty_nodes(sandbox, 2)
    if not nodes[0].client.config("cluster-announce-hostname"):
        pytest.skip("needs announced host names")
    for node in nodes:
        node.call("CONFIG", "SET", "cluster-preferred-endpoint-type", "hostname")
    assert "n1 announces none" in create(sandbox, nodes).results["n1"]["message"]
    assert not own_line(nodes[0]).ranges
    for node in nodes:
        node.call("CONFIG", "SET", "cluster-announce-hostname", "localhost")
    assert create(sandbox, nodes).code == 0


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--create"], []], ids=["create", "join"])
def test_a_reset_node_that_its_old_cluster_still_counts_is_refused(sandbox, flags):
    old = sandbox.cluster(replicas=1, name="old")
    (reset := old[3]).call("CLUSTER", "RESET")
    new = empty_nodes(sandbox, 2) if flags else sandbox.cluster(name="new")
    words = "add-node", "-i", sandbox.inventory(new=[*new, reset]), "--yes", *flags
    refused = remedis(*words)
    assert refused.code == 1, refused.text
    assert all(len(read_nodes(node.client)) == 6 for node in old[:3])
    old_id = reset.call("CLUSTER", "MYID")
    for node in old[:3] + old[4:]:
        node.client.pipeline([("CLUSTER", "FORGET", old_id)], allow=("ERR",))
    reset.call("CLUSTER", "RESET", "HARD")
    outcome = remedis(*words)
    assert outcome.code == 0, outcome.text


@pytest.mark.any_server
def test_a_node_that_is_drawn_back_after_a_hard_reset_is_refused(sandbox):
    old, reset = empty_nodes(sandbox, 2)
    old.call("CLUSTER", "MEET", "127.0.0.1", reset.port)
    wait_until(lambda: "cluster_stats_messages_pong_received" in str(reset.call("CLUSTER", "INFO")), "the handshake")
    old.call("CLUSTER", "RESET", "HARD")
    reset.call("CLUSTER", "RESET", "HARD")
    reset.call("CONFIG", "SET", "cluster-node-timeout", 600_000)
    process = start("add-node", "-i", sandbox.inventory(new=[reset]), "--yes", "--create")
    wait_for_line(process, "whether a former cluster")
    old.call("CLUSTER", "MEET", "127.0.0.1", reset.port)  # as Valkey does, for a member that has lost its links
    outcome = finish(process)
    assert outcome.code == 1
    assert "its former cluster still counts it" in outcome.text
    assert not own_line(reset).ranges
