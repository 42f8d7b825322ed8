"""Growing and shrinking a fleet."""

import pytest

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.incidents import load_incident_b
from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.fleets import Fleet, Writer
from tests.support.servers import client


def known(server):
    return sorted(node.port for node in read_nodes(server.client))


@pytest.mark.slow
def test_a_primary_and_its_replica_join_and_leave_again(sandbox):
    fleet = Fleet(sandbox, "cluster")
    old, replica, primary = list(fleet.servers), sandbox.cluster_node(name="new-b"), sandbox.cluster_node(name="new-a")
    replica.variables["redis_replica_of"] = "new-a"
    fleet.servers += [replica, primary]
    plan = fleet.run("add-node", "--check")
    assert [name for name, result in plan.results.items() if result["status"] == "changed"] == ["new-b", "new-a"]
    assert len(known(primary)) == 1
    with Writer(fleet) as writer:
        outcome = fleet.run("add-node", "--limit", "new-*")
        assert outcome.code == 0, outcome.text
        assert [len(known(server)) for server in fleet.servers] == [8] * 8, outcome.text
        assert client(replica).info("replication")["master_port"] == primary.port
        assert {result["status"] for result in fleet.run("add-node").json["results"]} == {"ok"}
        assert fleet.run("rebalance", "--by", "keys").code == 0
        outcome = fleet.run("remove-node", "--node", "new-a", "--node", "new-b", "--node", "node-2")
        assert outcome.code == 0, outcome.text
        assert outcome.result["counts"]["failovers"] == 1, outcome.text
        writer.await_more()
    gone, fleet.servers = [primary, replica, old[1]], [old[0], *old[2:]]
    assert [known(server) for server in fleet.servers] == [sorted(server.port for server in fleet.servers)] * 5
    assert [(known(server), server.call("DBSIZE")) for server in gone] == [([server.port], 0) for server in gone]
    assert writer.lost() == set()
    assert fleet.run("remove-node", "--node", f"127.0.0.1:{old[1].port}").result["status"] == "ok"


def test_a_server_with_keys_or_in_another_cluster_is_refused(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    (used,), foreign = sandbox.cluster(primaries=1, name="used"), sandbox.cluster(primaries=2, name="foreign")
    used.call("SET", "a", 1)
    used.call("CLUSTER", "DELSLOTS", *range(16384))
    fleet.servers += [used, foreign[0]]
    results = (
        fleet.run("add-node", "--limit", "!foreign-1").results | fleet.run("add-node", "--limit", "!used-1").results
    )
    assert "holds 1 key" in results["used-1"]["message"]
    assert "another cluster" in results["foreign-1"]["message"]
    assert len(known(fleet.servers[0])) == 3


def test_a_replica_joins_under_sentinel_and_stays_one(sandbox):
    fleet = Fleet(sandbox, "sentinel", 0)
    fleet.servers.append(new := sandbox.server(name="new"))
    new.variables["redis_replica_of"] = "cache-1"
    fleet.servers[0].call("SET", "a", 1)
    assert fleet.run("add-node", "--limit", "new").code == 0
    assert client(new).get("a") == b"1"
    new.restart()
    assert fleet.primaries() == ["cache-1"]


@pytest.mark.slow
def test_the_replicas_of_a_node_without_slots_move_on(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    fleet.servers += [sandbox.cluster_node(name="empty"), replica := sandbox.cluster_node(name="follower")]
    replica.variables["redis_replica_of"] = "empty"
    assert fleet.run("add-node").code == 0
    assert fleet.run("remove-node", "--node", "empty").code == 0
    assert client(replica).info("replication")["master_port"] == fleet.servers[0].port


@pytest.mark.parametrize("owns_slots", [False, True])
def test_dead_forgets_only_a_node_without_slots(sandbox, owns_slots):
    fleet = Fleet(sandbox, "cluster", 0)
    sandbox.join([*fleet.servers, ghost := sandbox.cluster_node()])
    (fleet.servers.pop() if owns_slots else ghost).stop()
    wait_until(lambda: all(b"disconnected" in s.call("CLUSTER", "NODES") for s in fleet.servers), "they miss it")
    outcome = fleet.run("remove-node", "--dead")
    assert outcome.code == int(owns_slots), outcome.text
    assert len(known(fleet.servers[0])) == 3 + owns_slots, outcome.text


@pytest.mark.slow
def test_a_drain_warns_of_too_few_primaries_and_keeps_to_its_plan(sandbox, tmp_path):
    fleet = Fleet(sandbox, "cluster", 0)
    load_incident_b(fleet.servers, 3000)
    assert "too-few-primaries" in fleet.run("rebalance", "--drain", "node-3", "--check").findings
    planned = fleet.run("rebalance", "--save-plan", tmp_path / "plan").result["counts"]["slots"]
    fleet.servers[2].client.pipeline([("SET", f"{{a}}{number}", 1) for number in range(3000)])
    assert fleet.run("apply", tmp_path / "plan").result["counts"]["slots"] == planned


@pytest.mark.slow
@pytest.mark.any_server
def test_a_replica_in_another_shard_moves_back_unless_it_is_the_last_there(sandbox):
    fleet = Fleet(sandbox, "cluster", lines=["cluster-migration-barrier 9", "cluster-node-timeout 15000"])
    fleet.replica.variables["redis_replica_of"] = "node-2"
    assert "the only replica of node-1" in fleet.run("add-node", "--limit", "node-4").result["message"]
    fleet.servers.append(new := sandbox.cluster_node(name="new"))
    assert fleet.run("add-node", "--limit", "new,node-5", "--replica-of", "node-1").code == 0
    outcome = fleet.run("add-node", "--limit", "node-4")
    assert "has moved" in outcome.result["message"], outcome.text
    followed = [client(server).info("replication")["master_port"] for server in (new, *fleet.servers[3:5])]
    assert followed == [fleet.servers[index].port for index in (0, 1, 1)]


@pytest.mark.any_server
def test_a_new_server_must_answer_where_it_says_and_a_writable_replica_is_named(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    stopped = sandbox.server(start=False)
    fleet.servers.append(new := sandbox.server(f"replica-announce-port {stopped.port}", "replica-read-only no"))
    words = "add-node", "--limit", new.name, "--replica-of", "cache-1"
    assert "does not answer there" in fleet.run(*words).result["message"]
    new.call("CONFIG", "SET", "replica-announce-port", 0)
    assert "replica-read-only no" in fleet.run(*words).findings["replica-differs"]["message"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("databases 2", "has databases 2"),
        ('rename-command DEL ""', "lacks DEL"),
        ("proto-max-bulk-len 1mb", "has proto-max-bulk-len"),
    ],
)
def test_a_new_replica_that_could_not_copy_every_write_is_named(sandbox, line, said):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers[0].call("DEL", "a")
    fleet.servers.append(new := sandbox.server(line))
    outcome = fleet.run("add-node", "--limit", new.name, "--replica-of", "cache-1", "--check")
    assert said in outcome.findings["replica-differs"]["message"]


def test_an_empty_server_that_has_clients_is_named(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(queue := sandbox.server())
    words = "add-node", "--limit", queue.name, "--replica-of", "cache-1", "--check"
    queue.call("CLIENT", "SETNAME", "remedis")  # the sandbox's own connection is no application
    assert "in-use" not in fleet.run(*words).findings
    with client(queue) as worker:
        worker.lpop("jobs")
        assert "has 1 client" in fleet.run(*words).findings["in-use"]["message"]


@pytest.mark.slow
def test_a_sync_whose_failed_save_stops_the_writes_is_reported(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1", "repl-diskless-sync no"])
    (fleet.servers[0].folder / "dump.rdb").mkdir()
    fleet.servers.append(sandbox.server(name="spare"))
    outcome = fleet.run("add-node", "--limit", "spare", "--replica-of", "cache-1", "--recover-for", "4s")
    assert outcome.code == 1
    assert outcome.findings["writes-refused"]["subject"] == "cache-1"


@pytest.mark.any_server
def test_a_replica_that_cannot_log_in_has_not_joined(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers.append(sandbox.server(f"replicaof 127.0.0.1 {fleet.servers[0].port}", "masterauth wrong", name="new"))
    outcome = fleet.run("add-node", "--limit", "new", "--replica-of", "cache-1")
    assert outcome.code == 1, outcome.text
    assert "has no link" in outcome.findings["replica-lag"]["message"]


@pytest.mark.slow
def test_subscribers_are_sent_away_from_a_removed_node(sandbox):
    fleet = Fleet(sandbox, "cluster")
    leaving = client(fleet.replica)
    with leaving.pubsub() as subscriber:
        subscriber.subscribe("orders")
        wait_until(lambda: leaving.pubsub_numsub("orders")[0][1], "it has subscribed")
        outcome = fleet.run("remove-node", "--node", fleet.replica.name)
        assert outcome.code == 0, outcome.text
        assert leaving.pubsub_numsub("orders")[0][1] == 0
        assert outcome.findings["clients-not-told"]["subject"] == fleet.replica.name


@pytest.mark.any_server
@pytest.mark.parametrize("by_address", [False, True])
def test_hosts_that_are_to_follow_each_other_are_refused(sandbox, by_address):
    one, other = sandbox.server(name="one"), sandbox.server(name="other")
    one.variables["redis_replica_of"] = f"127.0.0.1:{other.port}" if by_address else "other"
    other.variables["redis_replica_of"] = "one"
    outcome = remedis("add-node", "-i", sandbox.inventory(True, practice=[one, other]), "--yes")
    assert outcome.code == 2
    assert "one > other > one" in outcome.text
    assert client(one).info("replication")["role"] == "master"
