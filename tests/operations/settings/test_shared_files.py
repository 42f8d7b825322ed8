"""Two listed servers on one machine that share a folder or a config file."""

import pytest

from tests.support.fleets import Fleet
from tests.support.servers import client


def test_an_aof_is_not_started_over_a_neighbours(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["appendonly yes"])
    fleet.servers.append(other := sandbox.server(f"dir {fleet.servers[0].folder}", "dbfilename b.rdb", name="b"))
    outcome = fleet.run("harden", "--limit", "b", "--only", "--set", "appendonly=yes")
    assert "with cache-1, and overwrite or load its data" in outcome.result["message"]
    assert client(other).info("persistence")["aof_enabled"] == 0


def in_one_folder(sandbox, *lines):
    """Return a fleet of two unrelated servers with the same `dir`: cache-1, which has a key, and b."""
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    fleet.servers.append(sandbox.server(f"dir {fleet.servers[0].folder}", *lines, name="b"))
    fleet.servers[0].call("SET", "order", 1)
    return fleet


def test_two_servers_are_not_given_the_same_aof_in_one_run(sandbox):
    fleet = in_one_folder(sandbox, "dbfilename b.rdb")
    assert fleet.run("harden", "--only", "--set", "appendonly=yes").code == 1
    assert {server.client.setting("appendonly") for server in fleet.servers} == {"no"}


def test_a_neighbours_dump_is_not_named_for_the_next_restart(sandbox):
    fleet = in_one_folder(sandbox, "dbfilename b.rdb")
    outcome = fleet.run("harden", "--limit", "b", "--only", "--at-restart", "--set", "dbfilename=dump.rdb")
    assert "with cache-1" in outcome.result["message"]
    assert "dbfilename dump.rdb" not in fleet.servers[1].config_file.read_text()


def test_snapshots_are_not_started_over_a_neighbours_dump(sandbox):
    fleet = in_one_folder(sandbox)
    outcome = fleet.run("harden", "--limit", "b", "--only", "--set", "save=60 1")
    assert "with cache-1" in outcome.result["message"]
    assert not fleet.servers[1].client.setting("save")


def test_doctor_names_a_dump_that_two_servers_write(sandbox):
    finding = in_one_folder(sandbox).run("doctor", "--limit", "cache-1").findings["restart-would-lose"]
    assert "b saves to" in finding["message"]


def test_a_new_replica_does_not_sync_over_a_neighbours_dump(sandbox):
    fleet = in_one_folder(sandbox)
    fleet.servers.append(sandbox.server(name="other"))
    outcome = fleet.run("add-node", "--limit", "b", "--replica-of", "other")
    assert "with cache-1" in outcome.result["message"]
    assert client(fleet.servers[1]).info("replication")["role"] == "master"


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
    assert "tenant starts from" in outcome.findings["not-persisted"]["message"]
    assert "64mb" not in fleet.servers[0].config_file.read_text()


def test_a_role_is_not_saved_in_a_shared_config_file(sandbox):
    fleet = with_a_tenant(sandbox, Fleet(sandbox, "plain"))
    outcome = fleet.run("failover", "--limit", "cache-1", "--to", "cache-2")
    assert "tenant starts from" in outcome.text
    assert "replicaof" not in fleet.servers[0].config_file.read_text()


def test_a_shared_config_file_is_hardened_for_all_of_its_servers(sandbox):
    fleet = with_a_tenant(sandbox, Fleet(sandbox, "plain", 0))
    assert fleet.run("harden", "--only", "--set", "maxmemory=64mb").code == 0
    assert "maxmemory" in fleet.servers[0].config_file.read_text()


def test_a_live_value_is_not_saved_in_a_shared_config_file(sandbox):
    fleet = with_a_tenant(sandbox, Fleet(sandbox, "plain", 0))
    fleet.servers[0].call("CONFIG", "SET", "maxmemory", "64mb")
    assert fleet.run("harden", "--limit", "cache-1", "--only", "--set", "maxmemory=64mb").code == 1
    assert "maxmemory" not in fleet.servers[0].config_file.read_text()


@pytest.mark.parametrize("place", ["dir=/no/such/folder", "dbfilename=own/dump.rdb"])
def test_snapshots_do_not_start_over_a_neighbours_dump_if_their_own_place_is_refused(sandbox, place):
    is_protected = sandbox.server().client.setting("enable-protected-configs")
    fleet = in_one_folder(sandbox, *["enable-protected-configs yes"] * bool(is_protected))
    assert fleet.run("harden", "--limit", "b", "--only", "--set", "save=60 1", "--set", place).code == 1
    assert not fleet.servers[1].client.setting("save")
