"""Moves in a cluster where a half-done move was closed by hand, so that a node has keys of another's slot."""

import pytest

from tests.support.fleets import Fleet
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
