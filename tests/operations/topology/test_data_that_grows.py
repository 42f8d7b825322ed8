"""The same data takes more memory on a server that loads it without its compact encoding."""

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.fleets import Fleet, Supervisor
from tests.support.servers import await_replicas, client, cluster_client

CACHE = ["maxmemory 10mb", "maxmemory-policy allkeys-lru"]
LIMIT = "hash-max-ziplist-entries"  # all releases know this name
HASHES = 700


def load(db, names=range(HASHES)):
    for name in names:
        db.hset(name, mapping={field: field for field in range(500)})


def test_a_replica_that_is_far_over_its_maxmemory_is_not_promoted(sandbox):
    fleet = Fleet(sandbox, "plain", 1, CACHE)
    fleet.replica.call("CONFIG", "SET", LIMIT, 64)
    load(client(fleet.servers[0]))
    await_replicas(fleet.servers[0])
    assert "it would evict keys" in fleet.run("failover", "--to", "cache-2").result["message"]
    assert client(fleet.replica).dbsize() == HASHES


@pytest.mark.parametrize("setting", [f"{LIMIT}=64", "hll-sparse-max-bytes=100", "list-compress-depth=0"])
def test_harden_warns_of_a_value_under_which_keys_grow(sandbox, setting):
    outcome = Fleet(sandbox, "plain", 0, ["list-compress-depth 1"]).run("harden", "--only", "--set", setting, "--check")
    assert "ten times the memory" in outcome.findings["side-effect"]["message"]


@pytest.mark.parametrize(
    ("live", "saved"),
    [((LIMIT, 1000), "hash-max-listpack-entries=512"), (("list-compress-depth", 1), "list-compress-depth=0")],
)
def test_a_restart_under_which_keys_would_grow_is_refused(sandbox, live, saved):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    fleet.servers[0].call("CONFIG", "SET", *live)
    with Supervisor(fleet.servers) as supervisor:
        assert f"would come back with {saved}" in fleet.run("restart").result["message"]
    assert supervisor.restarts == []


def test_a_lower_limit_that_harden_has_left_needs_room(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", *CACHE])
    load(client(fleet.servers[0]))
    fleet.run("harden", "--only", "--at-restart", "--set", f"{LIMIT}=64")
    with Supervisor(fleet.servers) as supervisor:
        assert "Raise its maxmemory" in fleet.run("restart").result["message"]
    assert supervisor.restarts == []


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_a_server_that_comes_back_over_its_maxmemory_fails_the_run(sandbox, policy):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", *CACHE, f"maxmemory-policy {policy}"])
    load(client(fleet.servers[0]))
    file = fleet.servers[0].config_file
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = lambda: file.write_text(f"{file.read_text()}{LIMIT} 64\n")
        assert "needs more memory" in fleet.run("restart").result["message"]
        assert "needs more memory" in fleet.run("restart").findings["keys-missing"]["message"]


@pytest.mark.parametrize(("before", "after"), [(512, 64), (1000, 499)])
def test_a_limit_that_was_lowered_live_needs_room(sandbox, before, after):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", *CACHE, f"{LIMIT} {before}"])
    load(client(fleet.servers[0], 3))
    assert fleet.run("harden", "--only", "--set", f"{LIMIT}={after}").code == 0
    with Supervisor(fleet.servers) as supervisor:
        assert "Raise that limit or its maxmemory" in fleet.run("restart").result["message"]
    assert supervisor.restarts == []


def test_a_lowered_limit_that_no_key_exceeds_is_no_obstacle(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", *CACHE])
    load(client(fleet.servers[0]))
    assert fleet.run("harden", "--only", "--set", f"{LIMIT}=500").code == 0
    with Supervisor(fleet.servers):
        assert fleet.run("restart").code == 0


def test_evictions_after_a_restart_that_was_cut_off_are_no_loss(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", *CACHE])
    (server,) = fleet.servers
    load(client(server))
    server.variables["redis_restart_command"] = "exit 255"
    assert fleet.run("restart").code == 1
    server.restart()
    db = client(server)
    wait_until(lambda: db.info("persistence")["loading"] == 0, "it has loaded")
    for number in range(600):
        db.set(f"later:{number}", b"x" * 50_000)
    outcome = fleet.run("restart")
    assert outcome.code == 0, outcome.text
    assert "has evicted" in outcome.findings["not-checked"]["message"]


@pytest.mark.slow
def test_a_drain_stops_before_its_targets_evict(sandbox):
    fleet = Fleet(sandbox, "cluster", 0, CACHE)
    keys = cluster_client(fleet.servers)
    names = [name for name in map(str, range(3300)) if keys.keyslot(name) < 5000]
    load(keys, names)
    for node in fleet.servers[1:]:
        node.call("CONFIG", "SET", LIMIT, 64)
    outcome = fleet.run("rebalance", "--drain", "node-1", "--duty", 100)
    assert "of room below its maxmemory" in outcome.result["message"]
    wait_until(lambda: sum(node.call("DBSIZE") for node in fleet.servers) == len(names), "each key is on one node")
    assert [client(node).info("stats")["evicted_keys"] for node in fleet.servers] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.any_server
def test_compressed_lists_do_not_move_to_a_cache_that_would_unpack_them(sandbox):
    fleet = Fleet(sandbox, "cluster", 0, CACHE)
    fleet.servers[0].call("CONFIG", "SET", "list-compress-depth", 1)
    assert "has list-compress-depth 0" in fleet.run("rebalance", "--drain", "node-1").result["message"]


@pytest.mark.slow
@pytest.mark.any_server
def test_a_move_fails_if_its_target_has_evicted(sandbox):
    fleet = Fleet(sandbox, "cluster", 0, CACHE)
    source, keys = fleet.servers[0], cluster_client(fleet.servers)
    # Lists stay compressed when the setting is turned off, so nothing shows how much they will take.
    source.call("CONFIG", "SET", "list-compress-depth", 1)
    for number in range(30):
        keys.rpush(f"{{b}}{number}", *[b"x" * 1000] * 500)
    source.call("CONFIG", "SET", "list-compress-depth", 0)
    outcome = fleet.run("rebalance", "--drain", "node-1", "--duty", 100, "--method", "classic")
    assert outcome.code == 1
    assert "while it took slots" in outcome.result["message"]
