"""The tasks that change the topology keep to one goal, whatever the route and whatever happens meanwhile."""

import json
import os
from pathlib import Path

import pytest

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.incidents import load_incident_b
from remedis.sandbox.servers import HOST, wait_until
from tests.operations.topology.test_rebalance import own
from tests.support.cli import ROOT, finish, remedis, start
from tests.support.fleets import Fleet, Supervisor, forwarded
from tests.support.proxy import Proxy
from tests.support.servers import client


def play(fleet, playbook, *flags):
    if not isinstance(playbook, Path):
        (path := fleet.sandbox.folder / "play.yml").write_text(json.dumps(playbook))
        playbook = path
    return fleet.run("play", playbook, *flags)


def total(outcome, name):
    return sum(result["counts"].get(name, 0) for result in outcome.json["results"])


@pytest.mark.slow
@pytest.mark.any_server
def test_a_failover_step_over_three_sentinels_one_at_a_time_makes_one_failover(sandbox):
    fleet, playbook = Fleet(sandbox, "sentinel"), [{"hosts": "sentinels", "serial": 1, "tasks": [{"failover": {}}]}]
    assert total(play(fleet, playbook, "--check"), "failovers") == 1
    outcome = play(fleet, playbook)
    assert outcome.code == 0, outcome.text
    assert total(outcome, "failovers") == 1
    assert fleet.primaries() == ["cache-2"]


@pytest.mark.slow
def test_a_link_that_is_cut_just_after_the_switch_makes_no_second_failover(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    with forwarded(fleet.sentinels) as proxies:
        for proxy in proxies:
            proxy.cut_after("FAILOVER")
        outcome = fleet.run("failover", "--limit", "sentinels")
    assert outcome.code == 0, outcome.text
    assert outcome.result["counts"]["failovers"] == 1
    assert fleet.primaries() == ["cache-2"]


@pytest.mark.slow
@pytest.mark.any_server
def test_a_failover_overrules_a_restart_that_failed(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers):
        variables = fleet.servers[0].variables
        command = variables["redis_restart_command"]
        variables["redis_restart_command"] = "false"
        assert fleet.run("restart", "--limit", "cache-1").code == 1
        assert fleet.run("failover", "--to", "cache-2").code == 0
        variables["redis_restart_command"] = command
        assert fleet.run("restart", "--limit", "cache-1").code == 0
        assert fleet.primaries() == ["cache-2"]


@pytest.mark.any_server
def test_a_machine_is_not_replaced_at_the_cost_of_a_primarys_last_replica(sandbox):
    fleet = Fleet(sandbox, "cluster")
    fleet.replica.put_on_machine("old-box")
    words = ROOT / "playbooks/replace-machine.yml", "-e", "old=old-box"
    assert "node-1 has no replica" in play(fleet, *words).text
    assert len(read_nodes(fleet.replica.client)) == 6
    assert play(fleet, *words, "-e", "allow_no_replica=true").code == 0
    assert len(read_nodes(fleet.replica.client)) == 1


@pytest.mark.any_server
def test_a_machine_is_not_replaced_by_a_server_that_does_not_answer(sandbox):
    fleet = Fleet(sandbox, "cluster")
    fleet.replica.put_on_machine("old-box")
    fleet.servers.append(new := sandbox.server(name="new", start=False))
    new.variables["redis_replica_of"] = "node-1"
    assert play(fleet, ROOT / "playbooks/replace-machine.yml", "-e", "old=old-box").code == 1
    assert len(read_nodes(fleet.replica.client)) == 6


@pytest.mark.slow
@pytest.mark.any_server
def test_an_upgrade_that_leaves_a_sentinel_on_another_version_fails(sandbox):
    if not (others := set(os.environ.get("REMEDIS_MATRIX", "").split(":")) - {"", sandbox.program}):
        pytest.skip("needs a second server in REMEDIS_MATRIX")
    fleet = Fleet(sandbox, "sentinel")
    straggler = fleet.sentinels[2]
    straggler.stop()
    lines = straggler.config_file.read_text().splitlines()
    kept = [line for line in lines if line.startswith(("port", "bind", "dir", "sentinel"))]
    straggler.config_file.write_text("\n".join(line for line in kept if "reboot" not in line) + "\n")
    straggler.command[0] = min(others)
    straggler.start()
    version = fleet.replica.client.release.number
    with Supervisor(fleet.servers):
        outcome = play(fleet, ROOT / "playbooks/rolling-upgrade.yml", "-e", f"version={version}")
    assert [result["host"] for result in outcome.json["results"] if result["status"] == "failed"] == ["sentinel-3"]


@pytest.mark.parametrize("flags", [[], ["--repair"]])
def test_a_node_that_has_not_joined_gets_no_slots(sandbox, flags):
    node = sandbox.cluster_node()
    outcome = remedis("rebalance", "--url", node.url, "--yes", "--json", *flags)
    assert "add-node" in outcome.result["message"]
    assert own(node).ranges == []


@pytest.mark.slow
def test_a_shard_is_drained_though_its_primary_fails_over_meanwhile(sandbox):
    fleet = Fleet(sandbox, "cluster")
    source, successor = fleet.servers[0], fleet.replica

    def fail_over():
        successor.call("CLUSTER", "FAILOVER")
        wait_until(lambda: not own(source).is_primary, "the replica has taken over")

    with Proxy(source) as proxy:
        source.variables["redis_port"] = proxy.port
        proxy.before("COUNTKEYSINSLOT", fail_over)
        outcome = fleet.run("rebalance", "--drain", "node-1", "--duty", 100)
    assert outcome.code == 0, outcome.text
    assert own(source).ranges + own(successor).ranges == []


@pytest.mark.slow
@pytest.mark.any_server
def test_a_drain_that_has_failed_goes_on_after_a_planned_failover(sandbox):
    fleet = Fleet(sandbox, "cluster")
    source, successor = fleet.servers[0], fleet.replica
    source.call("ACL", "SETUSER", "default", "-cluster|setslot")
    assert fleet.run("rebalance", "--drain", "node-1", "--duty", 100).code == 1
    source.call("ACL", "SETUSER", "default", "+@all")
    assert fleet.run("rebalance", "--repair").code == 0
    assert fleet.run("failover", "--limit", "node-1").code == 0
    outcome = fleet.run("rebalance", "--drain", "node-1", "--duty", 100)
    assert outcome.code == 0, outcome.text
    assert own(successor).ranges == []


@pytest.mark.slow
@pytest.mark.any_server
def test_an_approved_rebalance_that_falls_short_says_why(sandbox, tmp_path):
    fleet = Fleet(sandbox, "cluster", 0)
    load_incident_b(fleet.servers, 3000)
    newcomer = sandbox.cluster_node()  # `apply` refuses a cluster with a node that has started since the plan
    fleet.run("rebalance", "--save-plan", tmp_path / "plan")
    sandbox.join([*fleet.servers, newcomer])
    outcome = fleet.run("apply", tmp_path / "plan")
    assert "unbalanced" in outcome.findings, outcome.text
    assert "only the approved moves" in outcome.findings["unbalanced"]["message"]


def test_the_statistics_that_a_killed_rebalance_has_left_on_are_turned_off(cluster):
    name = "cluster-slot-stats-enabled"
    if cluster[0].client.setting(name) != "no":
        pytest.skip("needs slot statistics")
    process = start("rebalance", "--url", cluster[0].url, "--yes", "--by", "ops", "--sample-for", "1m")
    wait_until(lambda: all(node.client.setting(name) != "no" for node in cluster), "the statistics are on")
    process.kill()
    finish(process)
    assert remedis("rebalance", "--url", cluster[0].url, "--yes").code == 0
    assert [client(node).config_get(name) for node in cluster] == [{name: "no"}] * 3


@pytest.mark.parametrize("word", [f"{HOST}:{{port}}", "f" * 40])
@pytest.mark.any_server
def test_an_unknown_node_to_remove_is_a_usage_error(sandbox, word):
    fleet = Fleet(sandbox, "cluster", 0)
    assert fleet.run("remove-node", "--node", word.format(port=sandbox.free_port())).code == 2


@pytest.mark.slow
@pytest.mark.any_server
def test_only_the_named_node_is_drained(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    _, weightless, leaving = fleet.servers
    weightless.variables["redis_weight"] = 0
    before = own(weightless).ranges
    outcome = fleet.run("remove-node", "--node", leaving.name)
    assert outcome.code == 0, outcome.text
    assert own(weightless).ranges == before
