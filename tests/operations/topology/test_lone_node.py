"""A cluster of one node, which has never heard its own address from another."""

import time

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.fleets import Supervisor


@pytest.fixture
def node(sandbox):
    node = sandbox.cluster_node("save 900 1", name="lone")
    node.call("CLUSTER", "ADDSLOTS", *range(16384))
    wait_until(lambda: node.call("SET", "key", 1), "it serves")
    return node


def restart(sandbox, node):
    return remedis("restart", "-i", sandbox.inventory(True, wallet=[node]), "--yes", "--json")


def test_it_is_restarted_with_its_keys(sandbox, node):
    with Supervisor([node]) as supervisor:
        # The command returns while the node is still away, as a supervisor's can.
        supervisor.before_restart = lambda: time.sleep(0.5)
        flag = node.folder / "restart"
        node.variables["redis_restart_command"] = f"kill {node.process.pid}; touch {flag}"
        outcome = restart(sandbox, node)
        assert outcome.code == 0, outcome.text
        assert node.connect().call("EXISTS", "key")


def test_a_rerun_with_nothing_left_to_do_ends_the_restart_that_was_cut_off(sandbox, node):
    with Supervisor([node]) as supervisor:
        usual = node.variables["redis_restart_command"]
        node.variables["redis_restart_command"] = f"{usual}; false"
        assert restart(sandbox, node).code == 1
        node.variables["redis_restart_command"] = usual
        assert restart(sandbox, node).result["message"] == "nothing is left to restart"
        assert restart(sandbox, node).code == 0
    assert supervisor.restarts == ["lone", "lone"]


def test_a_replica_joins_it(sandbox, node):
    replica = sandbox.cluster_node(name="new")
    replica.variables["redis_replica_of"] = "lone"
    words = "add-node", "-i", sandbox.inventory(wallet=[node, replica]), "--yes"
    outcome = remedis(*words)
    assert outcome.code == 0, outcome.text
    assert "changed=1" not in remedis(*words).text


def test_too_few_cluster_databases_stay_out_of_its_file(sandbox):
    if not sandbox.server().client.config("cluster-databases"):
        pytest.skip("needs cluster-databases")
    node = sandbox.cluster_node("cluster-databases 4")
    node.call("CLUSTER", "ADDSLOTS", *range(16384))
    wait_until(lambda: node.connect(2).call("SET", "key", 1), "it serves")
    inventory = sandbox.inventory(True, wallet=[node])
    outcome = remedis("harden", "-i", inventory, "--only", "--at-restart", "--set", "cluster-databases=1")
    assert outcome.code == 1
    assert "database 2 holds keys" in outcome.text
