"""A primary's first sync makes a replication backlog, which counts against its maxmemory."""

import pytest

from tests.support.fleets import Fleet
from tests.support.servers import client

pytestmark = pytest.mark.any_server


def fleet_with_a_newcomer(sandbox, *settings):
    fleet = Fleet(sandbox, "plain", 0, ["maxmemory 20mb", "repl-diskless-sync yes", *settings])
    fleet.servers.append(new := sandbox.server("maxmemory 20mb", name="new"))
    new.variables["redis_replica_of"] = "cache-1"
    return fleet


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
@pytest.mark.parametrize("task", ["add-node", "repair", "backup", "bigkeys"])
def test_a_backlog_that_does_not_fit_is_not_made(sandbox, tmp_path, task, policy):
    fleet = fleet_with_a_newcomer(sandbox, "repl-backlog-size 30mb", f"maxmemory-policy {policy}")
    if task == "repair":
        (retired := sandbox.server(name="retired")).stop()
        fleet.servers[1].call("REPLICAOF", "127.0.0.1", retired.port)
    flags = {
        "backup": ["--limit", "cache-1", "--allow-fork", "--into", tmp_path],
        "bigkeys": ["--limit", "cache-1", "--allow-fork", "--snapshot"],
    }
    outcome = fleet.run(task, *flags.get(task, []))
    assert outcome.code == 1
    assert "replication backlog" in outcome.text
    assert client(fleet.servers[0]).info("replication")["repl_backlog_active"] == 0


def test_a_full_cache_gets_its_replica_with_a_warning(sandbox):
    fleet = fleet_with_a_newcomer(sandbox, "repl-backlog-size 1mb", "maxmemory-policy allkeys-lru")
    db = client(fleet.servers[0])
    for number in range(500):
        db.set(f"k{number}", b"x" * 50_000)
    outcome = fleet.run("add-node", "--check")
    assert outcome.code == 0, outcome.text
    assert "replication backlog" in outcome.text
