"""`repair` where a group looks like a common incident, and the common cure would do harm."""

import pytest

from remedis.sandbox.broken import await_replicas, watched_group
from remedis.sandbox.broken_clusters import lose, start_wallet
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import wait_until
from remedis.server.info import as_dict
from tests.support.repair import Patient

pytestmark = pytest.mark.slow


def await_silence(sentinel, kind):
    """Wait until the Sentinel has had no valid PONG from a server for longer than its down-after-milliseconds."""

    def is_missed():
        reply = sentinel.call("SENTINEL", kind, "shop")
        return b"s_down" in as_dict(reply if kind == "MASTER" else reply[0])["flags"]

    wait_until(is_missed, "the Sentinel misses the server", 60)


def named_port(sentinel):
    return int(sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "shop")[1])


def test_sentinels_are_told_of_a_replica_that_has_restarted_empty_only_by_choice(sandbox):
    (primary, replica), (sentinel, *others) = watched_group(sandbox)
    for server in (*others, primary, replica):
        server.stop()
    (replica.folder / "dump.rdb").unlink(missing_ok=True)
    replica.config_file.write_text(replica.config_file.read_text().replace("replicaof", "# replicaof"))
    replica.start()
    await_silence(sentinel, "MASTER")
    patient = Patient(sandbox, [primary, replica, sentinel, *others])
    outcome = patient.repair()
    assert named_port(sentinel) == primary.port
    assert "--to shop-b" in outcome.findings["not-repaired"]["message"]
    patient.paste(patient.doctor().findings["stale-sentinels"])
    assert named_port(sentinel) == replica.port


def lose_the_primary(sandbox, replicas):
    """Return a group that has lost its primary and its quorum. The first replica's dump lacks the last write."""
    primary = start_shop(sandbox)
    # With priority 0, not even a busy machine sets off a failover.
    followers = [sandbox.replica(primary, "replica-priority 0", name=f"shop-{letter}") for letter in "bc"[:replicas]]
    sentinel, *others = sandbox.sentinels(primary, "shop", replicas)
    for other in others:
        other.stop()
    followers[0].call("SAVE")
    primary.call("SET", "newer", 1)
    await_replicas(primary, followers)
    primary.stop()
    await_silence(sentinel, "MASTER")
    return Patient(sandbox, [primary, *followers, sentinel, *others])


@pytest.mark.any_server
@pytest.mark.parametrize(("replicas", "cause"), [(1, "stale-sentinels"), (2, "orphan-replica")])
def test_a_restart_from_an_old_dump_does_not_pass_for_a_promotion(sandbox, tmp_path, monkeypatch, replicas, cause):
    monkeypatch.chdir(tmp_path)
    patient = lose_the_primary(sandbox, replicas)
    restarted, (sentinel,) = patient.servers["shop-b"], patient.sentinels
    restarted.config_file.write_text(restarted.config_file.read_text().replace("replicaof", "# replicaof"))
    restarted.restart()
    outcome = patient.repair("--archive", "saved.ndjson")
    assert named_port(sentinel) == patient.servers["shop"].port
    assert "--to shop-b" in outcome.findings["not-repaired"]["message"]
    patient.paste(patient.doctor().findings[cause])
    assert named_port(sentinel) == restarted.port


@pytest.mark.any_server
def test_a_promotion_by_hand_is_told_to_the_sentinels_and_saved(sandbox):
    patient = lose_the_primary(sandbox, 1)
    promoted = patient.servers["shop-b"]
    promoted.call("REPLICAOF", "NO", "ONE")
    patient.repair()
    assert named_port(patient.sentinels[0]) == promoted.port
    assert "replicaof" not in promoted.config_file.read_text()


def test_a_replica_that_cannot_save_is_not_taken_for_a_wrong_password(sandbox):
    (primary, replica), sentinels = watched_group(sandbox)
    if replica.client.release.version < (7,):
        pytest.skip("its replicas answer PING all the same")
    replica.call("CONFIG", "SET", "save", "3600 1")
    (replica.folder / "dump.rdb").unlink(missing_ok=True)
    (replica.folder / "dump.rdb").mkdir()
    replica.call("BGSAVE")
    await_silence(sentinels[0], "SLAVES")
    findings = Patient(sandbox, [primary, replica, *sentinels]).doctor().findings
    assert "sentinel-blind" not in findings
    assert "writes-refused" in findings


def test_a_sentinel_whose_own_user_is_gone_keeps_its_password(sandbox):
    servers, sentinels = watched_group(sandbox)
    for server in servers:
        server.call("ACL", "SETUSER", "watcher", "on", ">its-own", "+@all", "allchannels")
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "auth-user", "watcher", "auth-pass", "its-own")
    for server in reversed(servers):  # the replica first, so that no Sentinel can promote it
        server.client.pipeline([("ACL", "DELUSER", "watcher"), ("CLIENT", "KILL", "TYPE", "normal")])
        server.call("CLIENT", "KILL", "TYPE", "pubsub")
    await_silence(sentinels[0], "MASTER")
    outcome = Patient(sandbox, [*servers, *sentinels]).repair("--recover-for", "20s")
    assert "its-own" in sentinels[0].config_file.read_text()
    assert "a user of their own" in outcome.findings["not-repaired"]["message"]


def test_a_replica_that_still_holds_another_shard_is_not_promoted_unasked(sandbox):
    nodes = start_wallet(sandbox, "cluster-replica-no-failover yes")
    primary, moved = nodes[0], nodes[4]
    nodes[3].stop()
    primary.call("CONFIG", "SET", "repl-diskless-sync", "yes")
    primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 3600)
    moved.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
    lose([primary, nodes[3]], [nodes[1], nodes[2], moved, nodes[5]])
    outcome = Patient(sandbox, nodes).repair("--accept-loss")
    assert moved.client.info("replication")["role"] == "slave"
    assert "has no key in the slots" in outcome.findings["not-repaired"]["message"]


@pytest.mark.any_server
def test_the_readers_of_a_replica_that_a_cluster_empties_are_warned(sandbox):
    nodes = sandbox.cluster(replicas=1)
    primary, replica = nodes[0], nodes[3]
    primary.client.pipeline([("SET", f"{{b}}{number}", 1) for number in range(500)])
    await_replicas(primary, [replica])
    replica.client.pipeline([("READONLY",), ("GET", "{b}0")])
    replica.call("CONFIG", "SET", "replica-ignore-maxmemory", "no")
    replica.call("CONFIG", "SET", "maxmemory-policy", "allkeys-random")
    replica.call("CONFIG", "SET", "maxmemory", 1)
    wait_until(lambda: not replica.call("DBSIZE"), "the replica has evicted its keys", 60)
    replica.call("CONFIG", "SET", "maxmemory", 0)
    outcome = Patient(sandbox, nodes).repair("--accept-loss", "--check")
    assert outcome.findings["stale-reads"]["subject"] == replica.name
