"""`repair` gives no server a role in which it would lose keys, refuse writes or exit."""

import pytest

from remedis.sandbox.broken import await_replicas
from remedis.sandbox.broken_clusters import lose
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import Sandbox, wait_until
from tests.support.cli import remedis
from tests.support.fleets import program_of
from tests.support.repair import Patient
from tests.support.servers import client

SMALL_CACHE = "maxmemory 2mb", "maxmemory-policy allkeys-lru"
APPLICATION = "user app on >secret ~* +@all"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add_megabytes(primary, replicas):
    for number in range(50):
        primary.call("SET", f"{{b}}:{number}", b"x" * 100_000)
    await_replicas(primary, replicas)


def without_primary(sandbox, *settings):
    """Return a stopped primary, and a replica with all its writes for each set of config lines."""
    primary = start_shop(sandbox, "repl-ping-replica-period 3600")  # a ping could put one replica ahead
    replicas = [
        sandbox.replica(primary, *lines, name=f"shop-{letter}") for letter, lines in zip("bc", settings, strict=False)
    ]
    add_megabytes(primary, replicas)
    primary.stop()
    wait_until(lambda: {each.client.info("replication")["master_link_status"] for each in replicas} == {"down"}, "lost")
    return [primary, *replicas]


def split_pair(sandbox, *lines):
    """Return a primary, and a former replica with these config lines and a key of its own."""
    primary = start_shop(sandbox)
    stray = sandbox.replica(primary, *lines, name="shop-b")
    stray.call("REPLICAOF", "NO", "ONE")
    stray.call("SET", "own", 1)
    return primary, stray


@pytest.mark.parametrize(
    ("worse", "better"),
    [(SMALL_CACHE, ()), (["maxmemory 2mb"], ()), ((), [APPLICATION]), (['save ""'], ["save 3600 1"])],
    ids=["evicts", "refuses-writes", "lacks-a-user", "saves-nothing"],
)
def test_the_fitter_of_two_equal_replicas_is_promoted(sandbox, worse, better):
    patient = Patient(sandbox, servers := without_primary(sandbox, worse, better))
    outcome = patient.repair("--accept-loss", "--recover-for", "20s")
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [servers[2]]
    assert client(servers[2]).dbsize() == 550


def lose_keys(replica):
    """Delete the shop's keys on a replica alone, and keep the others."""
    replica.call("CONFIG", "SET", "replica-read-only", "no")
    replica.call("DEL", *(key for key in replica.call("KEYS", "*") if not key.startswith(b"{b}")))
    replica.call("CONFIG", "SET", "replica-read-only", "yes")


@pytest.mark.slow
def test_a_replica_that_has_lost_keys_is_passed_over_and_gets_them_back(sandbox):
    _, thin, whole = servers = without_primary(sandbox, ["replica-priority 1"], ())
    lose_keys(thin)
    patient = Patient(sandbox, servers)
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [whole]
    assert client(thin).dbsize() == 550


def with_one_replica_ahead(sandbox, *lines):
    """Return a stopped primary, a replica with these config lines and all 550 keys, and one that lacks the last 50."""
    primary = start_shop(sandbox)
    ahead, behind = sandbox.replica(primary, *lines, name="shop-b"), sandbox.replica(primary, name="shop-c")
    behind.call("CONFIG", "SET", "masterauth", "wrong")
    behind.call("CLIENT", "KILL", "TYPE", "master")
    add_megabytes(primary, [ahead])
    primary.stop()
    behind.call("CONFIG", "SET", "masterauth", sandbox.password)
    return [primary, ahead, behind]


@pytest.mark.slow
def test_a_replica_that_is_ahead_and_has_evicted_is_promoted_only_by_choice(sandbox):
    _, evicting, _ = servers = with_one_replica_ahead(sandbox, "maxmemory-policy volatile-random")
    # Only keys with a TTL are evicted, so their number is known.
    evicting.call("CONFIG", "SET", "replica-read-only", "no")
    evicting.client.pipeline([("EXPIRE", key, 3600) for key in evicting.call("KEYS", "*")[:150]])
    for name, value in ("replica-read-only", "yes"), ("replica-ignore-maxmemory", "no"), ("maxmemory", 1):
        evicting.call("CONFIG", "SET", name, value)
    wait_until(lambda: evicting.call("DBSIZE") == 400, "the keys are evicted")
    evicting.call("CONFIG", "SET", "maxmemory", 0)
    outcome = Patient(sandbox, servers).repair("--accept-loss")
    assert "shop-b has only 400 keys, and shop-c has 500" in outcome.result["message"]


@pytest.mark.slow
def test_a_writable_replica_that_is_ahead_is_promoted_only_by_choice(sandbox):
    _, writable, behind = servers = with_one_replica_ahead(sandbox, "replica-read-only no")
    writable.call("SET", "own", 1)
    patient = Patient(sandbox, servers)
    flags = ["--accept-loss", "--archive", "saved.ndjson"]
    assert "shop-c is read-only. Choose with --to" in patient.repair(*flags).result["message"]
    assert "Add --archive" in patient.repair("--accept-loss", "--to", "shop-b").result["message"]
    outcome = patient.repair(*flags, "--to", "shop-b")
    assert outcome.code == 0, outcome.text
    assert client(behind).get("own") == b"1"


@pytest.mark.slow
def test_a_writable_replica_is_passed_over_and_loses_what_clients_have_changed(sandbox):
    _, writable, sound = servers = without_primary(sandbox, ["replica-read-only no", "replica-priority 1"], ())
    writable.call("SET", "{b}:1", "changed")
    patient = Patient(sandbox, servers)
    outcome = patient.repair("--accept-loss", "--archive", "saved.ndjson")
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [sound]
    assert client(writable).strlen("{b}:1") == 100_000


@pytest.mark.slow
def test_a_replica_that_is_ahead_with_few_keys_is_promoted_only_by_choice(sandbox):
    _, thin, _ = servers = with_one_replica_ahead(sandbox)
    lose_keys(thin)
    patient = Patient(sandbox, servers)
    flags = ["--accept-loss", "--archive", sandbox.folder / "saved.ndjson"]
    assert "shop-b has only 50 keys, and shop-c has 500" in patient.repair(*flags).result["message"]
    assert patient.primaries() == []
    assert "Add --archive" in patient.repair("--accept-loss", "--to", "shop-b").result["message"]
    assert "replica-differs" in patient.repair(*flags, "--to", "shop-b", "--check").findings


def test_a_replica_in_sync_that_lacks_keys_gets_a_full_sync(sandbox):
    primary = start_shop(sandbox)
    lose_keys(replica := sandbox.replica(primary, name="shop-b"))
    patient = Patient(sandbox, [primary, replica])
    outcome = patient.paste(patient.doctor().findings["replica-diverged"])
    assert outcome.code == 0, outcome.text
    assert client(replica).dbsize() == 500


@pytest.mark.parametrize(
    ("on_primary", "setting", "said"),
    [(True, ("min-replicas-to-write", 1), "would refuse writes"), (False, ("masterauth", "old"), "could not follow")],
)
def test_no_full_sync_is_begun_that_would_stop_writes_or_fail(sandbox, on_primary, setting, said):
    primary = start_shop(sandbox)
    lose_keys(replica := sandbox.replica(primary, name="shop-b"))
    (primary if on_primary else replica).call("CONFIG", "SET", *setting)
    outcome = Patient(sandbox, [primary, replica]).repair()
    assert outcome.code == 1
    assert said in outcome.text
    assert client(primary).info("stats")["sync_full"] == 1


@pytest.mark.slow
def test_the_only_replica_of_a_shard_is_emptied_for_a_sync_only_with_consent(sandbox):
    nodes = sandbox.cluster(replicas=1)
    primary, replica = nodes[0], nodes[3]
    primary.client.pipeline([("SET", f"{{b}}:{number}", "x" * 1000) for number in range(500)])
    await_replicas(primary, [replica])
    for setting in [("maxmemory-policy", "allkeys-random"), ("replica-ignore-maxmemory", "no"), ("maxmemory", 1)]:
        replica.call("CONFIG", "SET", *setting)
    wait_until(lambda: replica.call("DBSIZE") < 400, "it has evicted keys", 60)
    replica.call("CONFIG", "SET", "maxmemory", 0)
    patient = Patient(sandbox, nodes)
    assert "no copy left" in patient.repair().result["message"]
    outcome = patient.paste(patient.doctor().findings["replica-diverged"])
    assert outcome.code == 0, outcome.text
    assert replica.call("DBSIZE") == 500


def test_replicas_that_serve_no_stale_data_are_compared_too(sandbox):
    mute = "replica-serve-stale-data no"
    outcome = Patient(sandbox, without_primary(sandbox, [mute], [mute, APPLICATION])).repair("--accept-loss")
    assert outcome.code == 0, outcome.text


def test_a_replica_that_would_evict_is_not_promoted(sandbox):
    patient = Patient(sandbox, without_primary(sandbox, SMALL_CACHE))
    outcome = patient.repair("--accept-loss")
    assert "it would evict keys" in outcome.result["message"]
    assert patient.primaries() == []


def test_the_replica_of_a_full_cache_is_promoted(sandbox):
    _, replica = servers = without_primary(sandbox, ["maxmemory-policy allkeys-lru"])
    memory = client(replica).info("memory")
    replica.call("CONFIG", "SET", "maxmemory", memory["used_memory"] - memory["mem_not_counted_for_evict"] - 100_000)
    outcome = Patient(sandbox, servers).repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert outcome.findings["near-maxmemory"]["severity"] == "warning"


@pytest.mark.slow
@pytest.mark.any_server
def test_sentinel_is_not_left_to_promote_a_stale_replica(sandbox):
    primary = start_shop(sandbox)
    fresh = sandbox.replica(primary, "replica-priority 200", name="fresh")
    stale = sandbox.replica(primary, name="stale")
    sentinels = sandbox.sentinels(primary, "shop", replicas=2)
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 30_000)
    stale.call("CONFIG", "SET", "masterauth", "wrong")
    stale.call("CLIENT", "KILL", "TYPE", "master")
    primary.call("SET", "late", 1)
    await_replicas(primary, [fresh])
    primary.stop()
    stale.call("CONFIG", "SET", "masterauth", sandbox.password)
    patient = Patient(sandbox, [primary, fresh, stale, *sentinels])
    assert "Sentinel will promote stale" in patient.repair().text
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().get("late")


def test_a_user_that_the_chosen_replica_lacks_is_named(sandbox):
    outcome = Patient(sandbox, without_primary(sandbox, (), [APPLICATION])).repair("--accept-loss", "--to", "shop-b")
    assert "app" in outcome.findings["replica-differs"]["message"]


def test_a_cluster_replica_that_would_evict_does_not_take_over(sandbox):
    nodes = sandbox.cluster("cluster-replica-no-failover yes", replicas=1)
    for line in SMALL_CACHE:
        nodes[3].call("CONFIG", "SET", *line.split())
    add_megabytes(nodes[0], [nodes[3]])
    lose(nodes[:1], nodes[1:])
    outcome = Patient(sandbox, nodes).repair("--accept-loss")
    assert "it would evict keys" in outcome.text
    assert client(nodes[3]).dbsize() == 50


def test_the_own_keys_of_a_writable_replica_are_saved_before_it_follows_another(sandbox):
    _, writable, fresh = servers = without_primary(sandbox, ["replica-read-only no"], ["replica-priority 1"])
    writable.call("SET", "own", 1)
    patient = Patient(sandbox, servers)
    assert "Add --archive" in patient.repair("--accept-loss").result["message"]
    outcome = patient.paste(patient.doctor().findings["no-primary"])
    assert outcome.code == 0, outcome.text
    patient.paste(outcome.findings["stray-data"])
    assert client(fresh).get("own") == b"1"


def test_the_only_server_that_takes_writes_is_not_stopped(sandbox):
    primary, stray = servers = split_pair(sandbox)
    primary.call("CONFIG", "SET", "maxmemory", 1)
    outcome = Patient(sandbox, servers).repair("--to", "shop", "--archive", "a.ndjson", "--recover-for", "5s")
    assert "shop would refuse them" in outcome.result["message"]
    assert client(stray).set("own", 2)


def test_a_primary_that_only_lacks_a_replica_gets_the_stray(sandbox):
    primary, _ = servers = split_pair(sandbox)
    primary.call("CONFIG", "SET", "min-replicas-to-write", 1)
    outcome = Patient(sandbox, servers).repair("--to", "shop", "--archive", "a.ndjson")
    assert outcome.code == 0, outcome.text


@pytest.mark.parametrize("chosen", ["shop", "shop-b"])
def test_two_primaries_stay_if_one_has_too_few_databases(sandbox, chosen):
    primary, stray = split_pair(sandbox, "databases 2")
    client(primary, db=7).set("far", 1)
    patient = Patient(sandbox, [primary, stray])
    outcome = patient.repair("--to", chosen, "--archive", "a.ndjson")
    assert "the databases of shop-b are too few" in outcome.result["message"]
    assert patient.primaries() == [primary, stray]


def test_a_server_that_exits_when_it_rejoins_is_a_failure(sandbox):
    _, stray = servers = split_pair(sandbox)
    stray.stop()
    stray.config_file.write_text(stray.config_file.read_text() + "rename-command CONFIG ''\ndatabases 2\n")
    stray.start()
    wait_until(lambda: stray.client.info("replication")["master_link_status"] == "up", "it is in sync", 60)
    stray.call("REPLICAOF", "NO", "ONE")
    client(servers[0], db=7).set("far", 1)
    outcome = Patient(sandbox, servers).repair("--to", "shop", "--archive", "a.ndjson", "--recover-for", "10s")
    assert "shop-b has stopped answering" in outcome.result["message"]


@pytest.mark.parametrize("task", [["repair"], ["rebalance", "--repair"]], ids=" ".join)
def test_the_slots_of_a_forgotten_node_with_keys_get_no_other_owner(sandbox, task):
    forgotten, *others = nodes = sandbox.cluster("cluster-node-timeout 60000")
    forgotten.call("SET", "b", 1)
    for other in others:
        other.call("CLUSTER", "FORGET", forgotten.call("CLUSTER", "MYID"))
        forgotten.call("CLUSTER", "FORGET", other.call("CLUSTER", "MYID"))
    outcome = remedis(*task, "-i", sandbox.inventory(practice=nodes), "--limit", others[0].name, "--json", "--check")
    assert "node-1 has keys and claims slots 0-5460" in outcome.result["message"]


@pytest.mark.any_server
def test_a_node_in_no_cluster_is_named(sandbox):
    assert "no-cluster" in Patient(sandbox, [sandbox.cluster_node()]).repair().findings


@pytest.mark.any_server
def test_a_member_that_refuses_our_password_is_named(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    replica.call("CONFIG", "SET", "requirepass", "another")
    assert "shop-b: wrong password" in Patient(sandbox, [primary, replica]).repair().text


@pytest.mark.any_server
def test_a_member_that_has_been_reset_is_named(sandbox):
    nodes = sandbox.cluster("cluster-node-timeout 60000", replicas=1)
    nodes[3].call("CLUSTER", "RESET")
    outcome = Patient(sandbox, nodes).repair("--recover-for", "100ms")
    assert "node-4 knows no other node" in outcome.text


@pytest.mark.slow
@pytest.mark.any_server
def test_the_lost_head_of_a_chain_is_not_shown_as_a_replica(sandbox):
    primary = start_shop(sandbox)
    middle = sandbox.replica(primary, name="shop-b")
    last = sandbox.replica(middle, name="shop-c")
    primary.stop()
    outcome = Patient(sandbox, [primary, middle, last]).repair("--accept-loss", "--check")
    assert "replica of shop-b (down)" not in outcome.text


@pytest.mark.parametrize(("diskless", "is_said"), [("no", True), ("yes", False)])
def test_the_plan_says_where_a_failed_save_for_the_stray_would_stop_writes(sandbox, diskless, is_said):
    primary, _ = servers = split_pair(sandbox)
    primary.call("CONFIG", "SET", "save", "3600 1")
    primary.call("CONFIG", "SET", "repl-diskless-sync", diskless)
    outcome = Patient(sandbox, servers).repair("--to", "shop", "--archive", "a.ndjson", "--check")
    assert ("repl-diskless-sync yes" in outcome.text) is is_said


def test_a_second_service_name_for_the_old_primary_is_named(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, "replica-priority 0", name="shop-b")
    sentinel = sandbox.sentinel(primary, "shop", name="sentinel")
    sentinel.variables["redis_sentinel_master"] = "shop"
    sentinel.call("SENTINEL", "MONITOR", "till", "127.0.0.1", primary.port, 1)
    primary.stop()
    wait_until(lambda: b"s_down" in sentinel.call("SENTINEL", "MASTER", "shop")[9], "Sentinel misses it", 60)
    outcome = Patient(sandbox, [primary, replica, sentinel]).repair("--to", "shop-b", "--accept-loss", "--check")
    assert "as till" in outcome.findings["clients-not-told"]["message"]


@pytest.mark.slow
@pytest.mark.any_server
@pytest.mark.needs_server
def test_the_refusal_for_an_older_replica_names_flags_that_work():
    with Sandbox(program_of("redis-7.4")) as sandbox:
        primary = start_shop(sandbox)
        older = sandbox.replica(primary, name="shop-b")
        sandbox.program = program_of("redis-8.8")
        newer = sandbox.replica(primary, name="shop-c")
        older.call("REPLICAOF", "127.0.0.1", sandbox.free_port())
        primary.call("SET", "last", 1)
        await_replicas(primary, [newer])
        primary.stop()
        older.call("REPLICAOF", "127.0.0.1", primary.port)
        patient = Patient(sandbox, [primary, older, newer])
        assert "--to shop-b --archive FILE" in patient.repair("--accept-loss").result["message"]
        outcome = patient.repair("--accept-loss", "--to", "shop-b", "--archive", "a.ndjson")
        assert outcome.code == 0, outcome.text
        assert outcome.result["counts"]["archived_keys"] == 1
