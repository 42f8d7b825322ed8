"""Two listed servers on one machine that share a folder or a config file."""

from tests.support.fleets import Fleet
from tests.support.servers import client


def test_an_aof_is_not_started_over_a_neighbours(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["appendonly yes"])
    fleet.servers.append(other := sandbox.server(f"dir {fleet.servers[0].folder}", "dbfilename b.rdb", name="b"))
    outcome = fleet.run("harden", "--limit", "b", "--only", "--set", "appendonly=yes")
    assert "from which cache-1 starts" in outcome.result["message"]
    assert client(other).info("persistence")["aof_enabled"] == 0


def with_a_tenant(sandbox, fleet):
    """Add a server of another service, which has started from the config file of the fleet's primary."""
    fleet.servers.append(other := sandbox.server(name="tenant"))
    other.stop()
    shared = str(fleet.servers[0].config_file)
    other.command = [other.command[0], shared, "--port", str(other.port), "--dir", str(other.folder)]
    other.start()
    return fleet


def test_a_shared_config_file_is_not_hardened_for_one_of_its_servers(sandbox):
    fleet = with_a_tenant(sandbox, Fleet(sandbox, "plain", 0))
    outcome = fleet.run("harden", "--limit", "cache-1", "--only", "--set", "maxmemory=64mb")
    assert "tenant has the same config file" in outcome.result["message"]
    assert "64mb" not in fleet.servers[0].config_file.read_text()


def test_a_role_is_not_saved_in_a_shared_config_file(sandbox):
    fleet = with_a_tenant(sandbox, Fleet(sandbox, "plain"))
    outcome = fleet.run("failover", "--limit", "cache-1", "--to", "cache-2")
    assert "tenant has the same config file" in outcome.text
    assert "replicaof" not in fleet.servers[0].config_file.read_text()
