"""Clients that ask for the replication stream, and are no replicas."""

import subprocess
from contextlib import contextmanager

import pytest

from remedis.keyspace.members import replica_addresses, replicas_in
from remedis.sandbox.servers import HOST, wait_until
from tests.support.cli import remedis


@contextmanager
def cli_replica(sandbox, server):
    """`redis-cli --replica`, attached to the server."""
    program = sandbox.program.removesuffix("-server") + "-cli"
    words = [program, "-h", HOST, "-p", str(server.port), "-a", server.password, "--replica"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: "port=0,state=online" in str(server.client.info("replication")), "it is attached")
            yield
        finally:
            process.kill()


def test_paced_work_does_not_wait_for_redis_cli(sandbox, server, db):
    db.rpush("log", *range(100_000))
    with cli_replica(sandbox, server):
        flags = ["--key", "log", "--keep-last", 5, "--yes", "--max-lag", "1ms", "--duty", 1]
        outcome = remedis("trim", "--url", server.url, *flags, "--max-runtime", "20s")
        assert outcome.code == 0, outcome.text
        assert db.llen("log") == 5, outcome.text
        assert "replica-lag" not in remedis("doctor", "--url", server.url, "--json", "--sample-for", "1ms").findings


def test_a_replica_without_a_port_counts_and_has_no_address(sandbox, server, db):
    replica = sandbox.server(f"replicaof {HOST} {server.port}")
    wait_until(lambda: db.set("key", 1) and db.wait(1, 100), "the replica confirms a write")
    info = {**server.client.info("replication")}
    assert replica_addresses(info) == [(HOST, replica.port)]
    info["slave0"] = info["slave0"].replace(f"port={replica.port}", "port=0")
    assert len(replicas_in(info)) == 1
    assert replica_addresses(info) == []


@pytest.mark.parametrize("task", ["hosts", "bigkeys"])
def test_port_zero_in_a_sentinel_is_no_server(sandbox, server, task):
    with cli_replica(sandbox, server):
        sentinel = sandbox.sentinel(server, "shop", replicas=0)
        wait_until(lambda: sentinel.call("SENTINEL", "SLAVES", "shop"), "Sentinel has noted it")
    inventory = sandbox.inventory(all=[sentinel])
    inventory.write_text(inventory.read_text() + "redis_sentinel_master=shop\n")
    outcome = remedis(task, "-i", inventory, "--json")
    assert outcome.code == 0
    assert outcome.result["host"] == f"{HOST}:{server.port}"
