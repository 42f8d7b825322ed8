"""Whoever serves the keys afterwards, a new process or another server, has all that their clients rely on."""

import pytest

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.servers import HOST, wait_until
from remedis.toolkit.config.goals import same
from remedis.toolkit.groups.settings import DEFAULTS
from tests.support.fleets import Fleet, Supervisor

LIBRARY = "#!lua name=shop\nredis.register_function('total', function(keys) return 7 end)"


def refusal(fleet, *words):
    outcome = fleet.run(*words)
    assert outcome.code == 1, outcome.text
    return outcome.result["message"]


def test_the_defaults_are_those_of_the_server(sandbox):
    live = sandbox.server().client.config("*")
    named = DEFAULTS.keys() & live.keys() - {"bind", "masterauth"}  # the sandbox sets these
    assert [name for name in named if not same(name, DEFAULTS[name], live[name])] == []


def test_a_restart_takes_back_nothing_that_clients_rely_on(sandbox):
    users = [
        "user app on >app-Pw ~a* allcommands -KEYS",
        "user reader reset on >reader-Pw allkeys +@read -@dangerous +INFO",
    ]
    fleet = Fleet(sandbox, "plain", 0, ["min-replicas-to-write 1", "maxmemory 1GB", *users])
    (server,) = fleet.servers
    server.call("CONFIG", "SET", "min-replicas-to-write", 0)
    with Supervisor(fleet.servers) as supervisor:
        assert "min-replicas-to-write" in refusal(fleet, "restart")
        assert fleet.run("harden", "--only", "--set", "min-replicas-to-write=0").code == 0
        for name, value in {"bind": f"{HOST} 127.0.0.2", "maxmemory-policy": "allkeys-lru"}.items():
            before = server.client.setting(name)
            server.call("CONFIG", "SET", name, value)
            assert f"{name}={value}" in refusal(fleet, "restart")
            server.call("CONFIG", "SET", name, before)
            server.client.close()
        server.call("ACL", "SETUSER", "app", "~b*")
        assert "the right ~b* of the user app" in refusal(fleet, "restart")
        assert supervisor.restarts == []
        server.call("ACL", "SETUSER", "app", "resetkeys", "~a*")
        server.call("CONFIG", "SET", "hz", 20)
        server.config_file.write_text(f"{server.config_file.read_text()}appendfsync always\n")
        assert "appendfsync=always" in refusal(fleet, "restart")
        assert fleet.run("harden", "--only", "--set", "appendfsync=everysec").code == 0
        assert fleet.run("harden", "--only", "--at-restart", "--set", "appendfsync=always").code == 0
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert server.client.setting("appendfsync") == "always"


@pytest.mark.any_server
def test_a_restart_fails_if_the_primary_comes_back_refusing_writes(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    file = fleet.servers[0].config_file
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = lambda: file.write_text(f"{file.read_text()}min-replicas-to-write 1\n")
        assert "refuses writes" in refusal(fleet, "restart", "--recover-for", "2s")


def test_a_node_whose_cluster_file_is_gone_comes_back_as_itself(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    (node,) = fleet.servers = sandbox.cluster(primaries=1)
    identity = node.call("CLUSTER", "MYID")
    (node.folder / "nodes.conf").unlink()
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert node.call("CLUSTER", "MYID") == identity


def test_slots_go_only_to_a_node_that_can_serve_their_clients(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    source, target = fleet.servers = sandbox.cluster("maxmemory 1gb", primaries=2)
    drain = ("remove-node", "--node", "node-1")
    source.call("ACL", "SETUSER", "app", "on", ">app-Pw", "~*", "+@all")
    assert "the user app" in refusal(fleet, *drain)
    target.call("ACL", "SETUSER", "app", "on", ">app-Pw", "~a*", "+@all")
    assert "the right ~*" in refusal(fleet, "rebalance", "--drain", "node-1")
    target.call("ACL", "SETUSER", "app", "allkeys")
    for name, value in {
        "proto-max-bulk-len": "1mb",
        "client-query-buffer-limit": "1mb",
        "maxmemory-policy": "allkeys-lru",
        "min-replicas-to-write": "1",
    }.items():
        before = target.client.setting(name)
        target.call("CONFIG", "SET", name, value)
        assert name in refusal(fleet, *drain)
        target.call("CONFIG", "SET", name, before)
    if source.client.offers("function"):
        source.call("FUNCTION", "LOAD", LIBRARY)
        assert "the library shop" in refusal(fleet, *drain)
        target.call("FUNCTION", "LOAD", LIBRARY)
    assert fleet.run(*drain, "--check").result["counts"]["slots"] == 8192


def test_the_only_copy_of_a_library_is_not_erased(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(new := sandbox.server(name="new"))
    if not new.client.offers("function"):
        pytest.skip("needs functions")
    new.call("FUNCTION", "LOAD", LIBRARY)
    join = ("add-node", "--limit", "new", "--replica-of", "cache-1")
    assert "the library shop" in refusal(fleet, *join)
    with Supervisor(fleet.servers):
        refusal(fleet, "restart", "--limit", "new")
    assert new.call("FCALL", "total", 0) == 7
    fleet.servers[0].call("FUNCTION", "LOAD", LIBRARY)
    assert fleet.run(*join).code == 0


def test_a_replica_that_would_evict_or_lacks_a_used_command_is_not_promoted(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["maxmemory 1gb"])
    (primary,), failover = fleet.servers, ("failover", "--to", "cache-2")
    lines = ["maxmemory 1gb", "maxmemory-policy allkeys-lru", 'rename-command EVAL ""']
    fleet.servers.append(replica := sandbox.replica(primary, *lines, name="cache-2"))
    assert "would evict keys that cache-1 keeps" in refusal(fleet, *failover)
    replica.call("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert fleet.run(*failover, "--check").code == 0
    primary.call("EVAL", "return 1", 0)
    assert "lacks EVAL" in refusal(fleet, *failover)
    assert fleet.primaries() == ["cache-1"]


@pytest.mark.any_server
def test_a_removal_leaves_a_primary_the_replicas_that_it_needs(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers = sandbox.cluster("min-replicas-to-write 1", primaries=1, replicas=1)
    for name in ("node-1", "node-2"):
        assert "min-replicas-to-write 1" in refusal(fleet, "remove-node", "--node", name)
    assert len(read_nodes(fleet.servers[0].client)) == 2


def test_slots_go_to_no_node_without_a_host_name_where_clients_are_sent_to_names(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    if not fleet.servers[0].client.config("cluster-announce-hostname"):
        pytest.skip("needs announced host names")
    fleet.servers = sandbox.cluster("cluster-preferred-endpoint-type hostname", primaries=2, replicas=1)
    fleet.servers[0].call("CONFIG", "SET", "cluster-announce-hostname", "localhost")
    assert "node-3 announces none" in refusal(fleet, "failover", "--limit", "node-1")
    assert "node-2 announces none" in refusal(fleet, "rebalance", "--drain", "node-1")
    fleet.servers.append(sandbox.cluster_node(name="new"))
    assert "new announces none" in refusal(fleet, "add-node", "--limit", "new", "--replica-of", "node-1")
    fleet.servers[2].call("CONFIG", "SET", "cluster-announce-hostname", "localhost")
    assert fleet.run("failover", "--limit", "node-1").code == 0


def test_a_replica_that_announces_a_dead_port_is_not_promoted(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    primary, replica = fleet.servers = sandbox.cluster(primaries=1, replicas=1)
    dead = sandbox.free_port()
    replica.call("CONFIG", "SET", "cluster-announce-bus-port", replica.port + 10_000)
    replica.call("CONFIG", "SET", "cluster-announce-port", dead)
    wait_until(lambda: dead in [node.port for node in read_nodes(primary.client)], "its primary knows")
    assert "does not answer there" in refusal(fleet, "failover", "--limit", "node-1")
    assert fleet.primaries() == ["node-1"]


@pytest.mark.any_server
def test_a_node_that_would_not_save_the_keys_that_it_gets_is_named(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers = sandbox.cluster(primaries=2)
    fleet.servers[0].call("CONFIG", "SET", "save", "900 1")
    outcome = fleet.run("rebalance", "--drain", "node-1", "--check")
    assert outcome.findings["replica-differs"]["message"] == "has save none, unlike node-1"


@pytest.mark.any_server
def test_the_empty_primary_of_another_service_is_not_made_a_replica(sandbox):
    fleet = Fleet(sandbox, "sentinel", 0)
    watched = fleet.servers[0]
    wait_until(lambda: watched.call("PUBSUB", "NUMSUB", "__sentinel__:hello")[1], "Sentinels watch it")
    fleet.servers.append(sandbox.server(name="other"))
    assert "Sentinels watch it" in refusal(fleet, "add-node", "--limit", "cache-1", "--replica-of", "other")
