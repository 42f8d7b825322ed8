"""Members are known by their ids, whatever addresses the inventory and the servers have for them."""

import pytest

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.servers import HOST, wait_until
from tests.support.fleets import Fleet, forwarded
from tests.support.sshd import Sshd
from tests.support.tls import Authority


def servers_in(outcome):
    return sorted(row["server"] for row in outcome.result["tables"]["topology"])


@pytest.mark.slow
def test_a_sentinel_group_behind_port_forwards_is_one_healthy_group(sandbox):
    fleet = Fleet(sandbox, "sentinel", 2)
    with forwarded([*fleet.servers, *fleet.sentinels]):
        assert {"no-quorum", "sentinel-down", "no-replica"} & fleet.run("doctor").findings.keys() == set()
        outcome = fleet.run("failover", "--limit", "sentinels", "--to", "cache-3")
    assert outcome.code == 0, outcome.text
    assert servers_in(outcome) == ["cache-1", "cache-2", "cache-3"]
    assert fleet.primaries() == ["cache-3"]


@pytest.mark.any_server
def test_servers_whose_announced_addresses_lead_nowhere_are_found_in_the_inventory(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(sandbox.server(f"replica-announce-port {sandbox.free_port()}", name="cache-2"))
    fleet.servers[1].call("REPLICAOF", HOST, fleet.servers[0].port)
    wait_until(lambda: "state=online" in str(fleet.servers[0].client.info("replication")), "it has the dump")
    wait_until(lambda: fleet.servers[1].client.info("replication")["master_link_status"] == "up", "it is in sync")
    fleet.servers[1].variables["redis_restart_command"] = "true"
    outcome = fleet.run("restart", "--limit", "cache-2", "--check")
    assert servers_in(outcome) == ["cache-1", "cache-2"]


@pytest.mark.any_server
def test_the_machine_behind_a_tunnel_is_the_one_that_ssh_goes_to(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    fleet = Fleet(sandbox, "plain")
    machines = ["127.0.0.2", "127.0.0.3"]
    with (
        Sshd(tmp_path / "a", sandbox.free_port(), tmp_path, machines[0]) as first,
        Sshd(tmp_path / "b", sandbox.free_port(), tmp_path, machines[1]) as second,
    ):
        for server, sshd, machine in zip(fleet.servers, (first, second), machines, strict=True):
            server.variables |= {**sshd.variables, "ansible_host": machine, "redis_host": HOST, "redis_tunnel": True}
        outcome = fleet.run("failover", "--limit", "cache-1", "--to", "cache-2", "--check")
    assert outcome.code == 0, outcome.text
    assert [(row["server"], row["machine"]) for row in outcome.result["tables"]["topology"]] == [
        ("cache-1", machines[0]),
        ("cache-2", machines[1]),
    ]


def test_doctor_reaches_a_replica_by_the_name_in_its_certificate(sandbox, tmp_path):
    authority = Authority(tmp_path / "tls")
    if "cluster-announce-hostname" not in sandbox.server().client.config("cluster-announce-*"):
        pytest.skip("needs announced host names")
    lines = ["cluster-enabled yes", "tls-cluster yes", "tls-replication yes", "cluster-announce-hostname localhost"]
    # Only the replica's certificate lacks the address, so that no name of the listed node can stand in for it.
    primary = authority.serve(sandbox, *lines)
    replica = authority.serve(sandbox, *lines, "maxmemory 1gb", certificate=authority.issue("named", "localhost"))
    primary.call("CLUSTER", "ADDSLOTS", *range(16384))
    replica.call("CLUSTER", "MEET", HOST, primary.tls_port)
    wait_until(lambda: replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID")), "it follows")
    wait_until(lambda: any(node.primary_id and node.hostname for node in read_nodes(primary.client)), "it is known")
    wait_until(lambda: "state=online" in str(primary.client.info("replication")), "it is in sync")
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers = [primary]
    primary.variables |= {**authority.variables, "redis_port": primary.tls_port}
    assert fleet.run("doctor").findings["replica-differs"]["subject"] == f"localhost:{replica.tls_port}"
