"""The rights that docs/acl.md gives the servers' masteruser are enough for Valkey's atomic migration."""

import pytest

from remedis.sandbox.incidents import fill
from remedis.sandbox.servers import wait_until
from tests.support.cleanup import launch
from tests.support.cli import finish
from tests.support.fleets import program_of
from tests.support.servers import client, cluster_client
from tests.test_contract import documented_rights

LATE = "{b}hash", "{b}list"


@pytest.mark.slow
@pytest.mark.any_server
def test_valkey_migrates_slots_with_the_documented_rights_while_a_client_writes(sandbox):
    sandbox.program = program_of("valkey")
    rights = " ".join(documented_rights("replication", "atomic migration on Valkey"))
    lines = f"user sync on >pw {rights}", "masteruser sync", "masterauth pw", "cluster-node-timeout 60000"
    source, target = sandbox.cluster(*lines, "cluster-allow-replica-migration no", primaries=2)
    db = client(source)
    fill(source, ("RPUSH", b"{b}list"), 10, lambda number: (number,))
    db.set("{b}string", 1, ex=9999)
    db.xadd("{b}stream", {"n": 1})
    db.xgroup_create("{b}stream", "group", 0)
    db.xreadgroup("group", "worker", {"{b}stream": ">"})

    db.config_set("rdb-key-save-delay", 1_000_000)  # µs; what a client writes meanwhile follows the snapshot
    process = launch("rebalance", source, "--drain", f"127.0.0.1:{source.port}", "--method", "atomic")
    wait_until(lambda: db.info("stats")["total_forks"] or process.poll() is not None, "the migration begins", 60)
    with cluster_client([source]) as application:
        application.eval("redis.call('HSET', KEYS[1], 'a', 1) redis.call('RPUSH', KEYS[2], 'late')", 2, *LATE)
    outcome = finish(process)
    assert client(target).acl_log() == []
    assert outcome.code == 0, outcome.text
    assert client(target).dbsize() == 4
    assert client(target).lindex("{b}list", -1) == b"late"
