"""Moves in a cluster where a half-done move was closed by hand, so that a node has keys of another's slot."""

import pytest

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.servers import wait_until
from tests.support.fleets import Fleet
from tests.support.repair import Patient
from tests.support.servers import cluster_client

pytestmark = pytest.mark.any_server
SLOT = 3300  # of {b}, on the first node


@pytest.fixture
def fleet(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    owner, holder = fleet.servers[:2]
    holder.call("CLUSTER", "SETSLOT", SLOT, "IMPORTING", owner.call("CLUSTER", "MYID"))
    holder.client.pipeline([("ASKING",), ("SET", "{b}", "the only copy")])
    holder.call("CLUSTER", "SETSLOT", SLOT, "STABLE")
    return fleet


def test_a_node_is_removed_only_after_its_stranded_keys_have_gone_home(fleet):
    holder = fleet.servers[1]
    refused = fleet.run("remove-node", "--node", holder.name)
    assert refused.code == 1
    assert "rebalance --repair" in refused.result["message"]
    assert fleet.run("rebalance", "--repair").code == 0
    assert fleet.run("remove-node", "--node", holder.name).code == 0
    assert cluster_client(fleet.servers[:1]).get("{b}") == b"the only copy"


def test_a_slot_is_not_moved_onto_its_stranded_keys(fleet):
    owner, _, third = fleet.servers
    outcome = fleet.run("rebalance", "--drain", owner.name, "--drain", third.name)
    assert outcome.code == 1
    assert "keys in slots of other nodes" in outcome.result["message"]


def test_a_repair_saves_stranded_keys_before_it_takes_the_last_slot_of_their_node(sandbox):
    nodes = [*sandbox.cluster(), sandbox.cluster_node()]
    first, _, _, small = nodes
    first_id, _, third_id, small_id = (node.call("CLUSTER", "MYID").decode() for node in nodes)
    small.call("CLUSTER", "SET-CONFIG-EPOCH", 100)  # so that its claim wins, whatever gossip is on its way
    sandbox.join(nodes)
    small.call("CLUSTER", "SETSLOT", SLOT, "IMPORTING", first_id)
    small.call("CLUSTER", "SETSLOT", SLOT, "NODE", small_id)

    def owners():
        return {each.id for node in nodes for each in read_nodes(node.client) if SLOT in each.slots}

    wait_until(lambda: owners() == {small_id}, "the small node has its one slot", 60)
    later = small.call("CLUSTER", "KEYSLOT", "{a}")
    small.call("CLUSTER", "SETSLOT", later, "IMPORTING", third_id)
    small.client.pipeline([("ASKING",), ("SET", "{a}", "the only copy")])
    small.call("CLUSTER", "SETSLOT", later, "STABLE")
    first.call("CLUSTER", "SETSLOT", SLOT, "IMPORTING", small_id)
    small.call("CLUSTER", "SETSLOT", SLOT, "MIGRATING", first_id)
    outcome = Patient(sandbox, nodes).repair()
    assert outcome.code == 0, outcome.text
    assert cluster_client([first]).get("{a}") == b"the only copy"
