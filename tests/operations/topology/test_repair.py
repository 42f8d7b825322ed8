"""`repair` on plain and Sentinel groups."""

from pathlib import Path

import pytest

from remedis.sandbox.broken import await_replicas, watched_group
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import HOST, wait_until
from remedis.server.info import as_dict
from tests.faults.victim import Victim
from tests.support.cli import finish, remedis, start
from tests.support.fleets import Fleet
from tests.support.proxy import Proxy
from tests.support.repair import Patient, go_the_whole_way
from tests.support.servers import client, quick_snapshot


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.any_server
@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_a_healthy_group_is_one_job_and_is_not_changed(sandbox, kind):
    fleet = Fleet(sandbox, kind, replicas=int(kind == "sentinel"))
    patient = Patient(sandbox, [*fleet.servers, *fleet.sentinels])
    assert patient.repair().result["message"] == "nothing to repair"
    patient.assert_cured()


@pytest.mark.any_server
def test_a_state_that_it_does_not_recognise_is_described_and_left_alone(sandbox):
    outcome = Patient(sandbox, [sandbox.server("min-replicas-to-write 1")]).repair("--recover-for", "100ms")
    assert outcome.code == 1
    assert "refuses writes: it has min-replicas-to-write 1" in outcome.result["message"]


def test_the_freshest_replica_replaces_a_dead_primary_but_only_if_the_loss_is_accepted(sandbox):
    patient = Patient(sandbox, INCIDENTS["no-primary"](sandbox))
    refused = patient.repair()
    assert refused.code == 1
    assert "--accept-loss" in refused.result["message"]
    assert patient.primaries() == []
    findings = patient.doctor().findings
    assert "replica-lag" not in findings
    outcome = patient.paste(findings["no-primary"])
    assert outcome.code == 0, outcome.text
    fresh, behind = patient.servers["shop-c"], patient.servers["shop-b"]
    assert f"replicaof {HOST} {fresh.port}" in outcome.findings["old-primary"]["message"]
    assert behind.call("GET", "order:last") == b"paid"
    assert "replicaof" not in fresh.config_file.read_text()
    assert f"replicaof {HOST} {fresh.port}" in behind.config_file.read_text()
    patient.assert_cured()


def test_what_a_stray_primary_holds_can_be_restored(sandbox):
    primary, _, stray = servers = INCIDENTS["split-brain"](sandbox)
    client(stray, db=3).xadd("events", {"n": 1}, id="1-1")
    patient = Patient(sandbox, servers)
    assert "--to" in patient.repair("--archive", "unused.ndjson").result["message"]
    assert "--archive" in patient.repair("--to", "shop").result["message"]
    assert patient.primaries() == [primary, stray]
    outcome = patient.paste(patient.doctor().findings["split-brain"])
    assert outcome.code == 0, outcome.text
    assert outcome.result["counts"]["archived_keys"] == 4
    patient.assert_cured()
    assert list(patient.paste(outcome.findings["stray-data"]).findings) == ["conflict"]
    assert client(primary).mget("order:1", "order:900", "order:901") == [b"shipped", b"paid", b"paid"]
    assert client(primary).lrange("refunds", 0, -1) == [b"order:%d" % number for number in range(2000)]
    assert client(primary, db=3).xlen("events") == 1
    remedis("restore", "-i", patient.inventory, "--archive", "shop-c.ndjson", "--replace", "--yes")
    assert client(primary).get("order:1") == b"cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("code", ["orphan-replica", "replica-diverged", "sentinel-blind"])
def test_the_remedy_cures_it(code, sandbox):
    patient = go_the_whole_way(code, sandbox)
    primary, *replicas = (server for server in patient.running if server not in patient.sentinels)
    await_replicas(primary, replicas)
    assert patient.primaries() == [primary]
    assert all(quick_snapshot(client(replica)) == quick_snapshot(client(primary)) for replica in replicas)


@pytest.mark.slow
@pytest.mark.any_server
def test_replaced_sentinels_are_forgotten_and_never_to_be_started(sandbox):
    patient = Patient(sandbox, INCIDENTS["stale-sentinels"](sandbox))
    diagnosis = patient.doctor()
    assert diagnosis.findings["stale-sentinels"]["severity"] == "critical"
    assert "Start" not in diagnosis.text
    assert patient.paste(diagnosis.findings["stale-sentinels"]).code == 0
    assert len(patient.sentinels[0].call("SENTINEL", "SENTINELS", "shop")) == 2


def be_patient(sentinels):
    """Keep a busy test machine from setting off a failover."""
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 60_000)


def await_sentinels(sentinels, condition):
    def has_noticed(sentinel):
        return condition(as_dict(sentinel.call("SENTINEL", "MASTER", "shop")))

    wait_until(lambda: all(map(has_noticed, sentinels)), "the Sentinels have noticed", 60)


def test_an_old_primary_that_returns_with_a_sentinel_of_its_own_rejoins(sandbox):
    servers, sentinels = watched_group(sandbox)
    stray = sandbox.server(name="returned")
    stray.call("SET", "order:stray", 1)
    lone = sandbox.sentinel(stray, "shop", 0, 2, "sentinel-4")
    lone.variables["redis_sentinel_master"] = "shop"
    be_patient([*sentinels, lone])
    patient = Patient(sandbox, [*servers, stray, *sentinels, lone])
    outcome = patient.repair("--archive", "stray.ndjson")
    assert outcome.code == 0, outcome.text
    assert "order:stray" in Path("stray.ndjson").read_text()
    assert patient.primaries() == servers[:1]
    patient.assert_cured()


@pytest.mark.slow
@pytest.mark.any_server
def test_sentinels_that_take_no_host_names_are_given_an_address(sandbox):
    (former, promoted), sentinels = watched_group(sandbox)
    be_patient(sentinels)
    promoted.call("REPLICAOF", "NO", "ONE")
    former.call("REPLICAOF", "localhost", promoted.port)
    wait_until(lambda: former.client.info("replication")["master_link_status"] == "up", "it follows by name", 60)
    outcome = Patient(sandbox, [former, promoted, *sentinels]).repair("--to", promoted.name, "--archive", "saved")
    assert outcome.code == 0, outcome.text
    assert sentinels[0].call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "shop") == [HOST.encode(), b"%d" % promoted.port]


@pytest.mark.slow
@pytest.mark.any_server
def test_no_pause_leaves_an_unsaved_stray_to_the_sentinels(sandbox):
    servers, sentinels = watched_group(sandbox)
    stray = sandbox.server(name="returned")
    stray.call("SET", "order:stray", 1)
    stray.variables["redis_replica_of"] = servers[0].name
    be_patient(sentinels)
    archive, pause = Path("stray.ndjson").resolve(), Path("pause").resolve()
    with Proxy(stray) as proxy:
        stray.variables["redis_port"] = proxy.port
        proxy.before("REPLICAOF", pause.touch)
        inventory = Patient(sandbox, [*servers, stray, *sentinels]).inventory
        process = start("repair", "-i", inventory, "--yes", "--archive", archive, "--pause-file", pause)
        wait_until(lambda: archive.exists() and "order:stray" in archive.read_text(), "the stray is saved", 120)
        pause.unlink()
        outcome = finish(process)
    assert outcome.code == 0, outcome.text


@pytest.mark.slow
@pytest.mark.any_server
def test_it_waits_for_sentinels_that_can_fail_over(sandbox):
    servers, sentinels = watched_group(sandbox)
    be_patient(sentinels)
    servers[0].stop()
    patient = Patient(sandbox, [*servers, *sentinels])
    await_sentinels(sentinels, lambda primary: int(primary["last-ping-reply"]) > 4000)
    assert "passes by itself" in patient.repair("--check", "--recover-for", "3s").err
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 6000)
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.application().dbsize() == 500


@pytest.mark.slow
def test_it_promotes_for_sentinels_that_cannot_and_teaches_them_the_new_name_of_config(sandbox):
    servers, sentinels = watched_group(sandbox, "rename-command CONFIG hidden-name")
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "quorum", 4)
    servers[0].stop()
    await_sentinels(sentinels, lambda primary: int(primary["last-ping-reply"]) > 4000)
    patient = Patient(sandbox, [*servers, *sentinels])
    outcome = patient.repair("--accept-loss", "--recover-for", "2s")
    assert "too few Sentinels" in outcome.result["message"]
    assert "hidden-name" not in outcome.text
    assert all("CONFIG hidden-name" in sentinel.config_file.read_text() for sentinel in sentinels)
    assert patient.application().dbsize() == 500
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "quorum", 2)
    assert patient.repair().code == 0


@pytest.mark.any_server
def test_a_primary_that_is_hidden_from_remedis_alone_is_not_replaced(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary)
    # The replica has its link through a port that takes no new connection.
    with Proxy(primary) as proxy:
        replica.call("REPLICAOF", HOST, proxy.port)
        wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "it has its link", 60)
        proxy.down, primary.variables["redis_port"] = True, proxy.port
        patient = Patient(sandbox, [primary, replica])
        outcome = patient.repair("--accept-loss", "--to", replica.name, "--recover-for", "200ms")
    assert outcome.code == 1
    assert "still has its link" in outcome.result["message"]
    assert patient.primaries() == [primary]


@pytest.mark.any_server
def test_a_replica_that_follows_another_group_comes_back_and_that_group_is_left_alone(sandbox):
    ours, theirs = start_shop(sandbox), sandbox.server(name="other")
    theirs.call("SET", "theirs", 1)
    replica = sandbox.replica(theirs, name="shop-b")
    replica.variables["redis_replica_of"] = "shop"
    patient = Patient(sandbox, [ours, theirs, replica])
    outcome = patient.repair()
    assert outcome.code == 0, outcome.text
    assert client(replica).dbsize() == 500
    assert patient.primaries() == [ours, theirs]


@pytest.mark.any_server
@pytest.mark.parametrize("kills", [1, 2, 3, 4])
def test_a_run_that_is_killed_after_any_change_of_role_is_finished_by_the_next(sandbox, state_dir, kills):
    primary, replica, stray = servers = INCIDENTS["split-brain"](sandbox)
    stray.call("REPLICAOF", HOST, sandbox.free_port())  # so it is to be promoted as well
    patient = Patient(sandbox, servers)
    flags = ["--to", stray.name, "--archive", Path("stray.ndjson").absolute(), "--accept-loss"]
    words = ["repair", "-i", patient.inventory, "--yes", "--state-dir", state_dir, *flags]
    victim = Victim(words, {kills - 1}, only=rb"\$9\r\nREPLICAOF\r\n\$")
    assert victim.halts()
    victim.send()
    victim.kill()
    victim.outcome()
    assert len(patient.primaries()) <= 1
    outcome = patient.repair(*flags)
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [stray]
    assert "replicaof" not in stray.config_file.read_text()
    assert all(f"replicaof {HOST} {stray.port}" in each.config_file.read_text() for each in (primary, replica))
    remedis("restore", "-i", patient.inventory, "--archive", "stray.ndjson", "--unfinished", "--yes")
    assert client(stray).get("order:900") == b"paid"


def promoted_beside_a_moved_primary(sandbox):
    """Return a promoted replica, one that follows the old address, and a primary with no history in common."""
    old = start_shop(sandbox)
    promoted, orphan = (sandbox.replica(old, name=name) for name in ("shop-b", "shop-c"))
    old.stop()
    promoted.call("REPLICAOF", "NO", "ONE")
    wait_until(lambda: client(orphan).info("replication")["master_link_status"] == "down", "it has no link", 60)
    moved = sandbox.server(name="moved")
    moved.call("SET", "order:moved", 1)
    return promoted, orphan, moved


@pytest.mark.any_server
def test_a_replica_that_has_restarted_is_not_promoted_beside_one_that_was_promoted_by_hand(sandbox):
    old = start_shop(sandbox)
    promoted, restarted = (sandbox.replica(old, "appendonly yes", name=name) for name in ("shop-b", "shop-c"))
    wait_until(lambda: restarted.client.info("persistence")["aof_last_rewrite_time_sec"] != "-1", "it has an AOF", 60)
    old.stop()
    promoted.call("REPLICAOF", "NO", "ONE")
    restarted.restart()
    servers = [old, promoted, restarted]
    patient = Patient(sandbox, servers)
    assert "set redis_replica_of=shop-c" in patient.repair("--accept-loss").text
    assert patient.primaries() == [promoted]
    promoted.variables["redis_replica_of"] = "shop-c"
    outcome = Patient(sandbox, servers).repair("--to", "shop-b", "--archive", "shop-c.ndjson")
    assert outcome.code == 0, outcome.text
    assert client(promoted).info("replication")["connected_slaves"] == 1


@pytest.mark.any_server
def test_a_lone_primary_beside_a_group_that_misses_a_server_has_not_passed(sandbox):
    promoted, _, moved = servers = promoted_beside_a_moved_primary(sandbox)
    patient = Patient(sandbox, servers)
    for name in ("shop-b", "moved"):
        outcome = patient.repair("--limit", name)
        assert outcome.code == 1
        assert "set redis_replica_of=shop-b" in outcome.result["message"]
    assert "take writes as moved" in patient.doctor().findings["split-brain"]["message"]
    assert patient.primaries() == [promoted, moved]
    moved.variables["redis_replica_of"] = "shop-b"
    patient = Patient(sandbox, servers)
    assert patient.repair("--to", "shop-b", "--archive", "moved.ndjson").code == 0
    assert "order:moved" in Path("moved.ndjson").read_text()
    assert patient.primaries() == [promoted]


@pytest.mark.any_server
def test_unrelated_servers_stay_clean_beside_each_other_and_beside_a_whole_group(sandbox):
    primary, alone = start_shop(sandbox), [sandbox.server(), sandbox.server()]
    for server in alone:
        server.call("SET", "own", 1)
    outcome = Patient(sandbox, [primary, sandbox.replica(primary), *alone]).repair()
    assert outcome.code == 0, outcome.text


@pytest.mark.slow
@pytest.mark.any_server
def test_a_killed_run_keeps_a_stray_that_has_no_history_in_its_group(sandbox, state_dir):
    old = start_shop(sandbox)
    replica = sandbox.replica(old, name="shop-b")
    old.stop()
    moved = sandbox.server(name="moved")
    moved.call("SET", "order:moved", 1)
    wait_until(lambda: client(replica).info("replication")["master_link_status"] == "down", "it has no link", 60)
    patient = Patient(sandbox, [moved, replica])
    flags = ["--to", "shop-b", "--archive", Path("moved.ndjson").absolute(), "--accept-loss"]
    words = ["repair", "-i", patient.inventory, "--yes", "--state-dir", state_dir, *flags]
    victim = Victim(words, {0}, only=rb"\$9\r\nREPLICAOF\r\n\$")
    assert victim.halts()
    victim.send()
    victim.kill()
    victim.outcome()
    wait_until(lambda: not patient.primaries(), "the stray is detached", 60)
    outcome = patient.repair(*flags)
    assert outcome.code == 0, outcome.text
    assert client(moved).info("replication")["master_port"] == replica.port


@pytest.mark.any_server
def test_it_says_that_a_silent_primary_may_still_be_serving(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary)
    primary.stop()
    patient = Patient(sandbox, [primary, replica])
    for flags in ([], ["--accept-loss", "--check"], ["--accept-loss"]):
        outcome = patient.repair(*flags)
        assert "may still be serving" in outcome.result["message"]
    assert outcome.findings["may-be-serving"]["subject"] == "shop"


@pytest.mark.any_server
def test_a_sentinel_that_has_dropped_the_service_is_named_as_such(sandbox):
    servers, sentinels = watched_group(sandbox)
    be_patient(sentinels)
    patient = Patient(sandbox, [*servers, *sentinels])
    for dropping in (sentinels[:1], sentinels[1:]):
        for sentinel in dropping:
            sentinel.call("SENTINEL", "REMOVE", "shop")
        outcome = patient.repair("--recover-for", "100ms")
        assert outcome.code != 0
        assert "it does not watch shop" in outcome.text
        assert "No such master" not in outcome.text


@pytest.mark.parametrize("kind", ["plain", "cluster"])
def test_a_primary_whose_writes_are_paused_has_not_passed(sandbox, kind):
    servers = Fleet(sandbox, kind, replicas=0).servers if kind == "cluster" else [start_shop(sandbox)]
    patient = Patient(sandbox, servers)
    servers[-1].call("CLIENT", "PAUSE", 600_000, "WRITE")
    outcome = patient.repair("--timeout", "3s", "--recover-for", "100ms")
    servers[-1].call("CLIENT", "UNPAUSE")
    assert outcome.code == 1
    assert "does not answer a write" in outcome.result["message"]
    changes = client(servers[-1]).info("persistence")["rdb_changes_since_last_save"]
    assert patient.repair().code == 0
    assert client(servers[-1]).info("persistence")["rdb_changes_since_last_save"] == changes


@pytest.mark.any_server
def test_a_choice_between_two_strays_of_a_silent_primary_needs_consent(sandbox):
    old = start_shop(sandbox)
    strays = [sandbox.replica(old, name=name) for name in ("shop-b", "shop-c")]
    for stray in strays:
        stray.call("REPLICAOF", "NO", "ONE")
        stray.call("SET", "order:1", stray.name)
    old.stop()
    patient = Patient(sandbox, [old, *strays])
    flags = ["--to", "shop-b", "--archive", "strays.ndjson"]
    assert "may still be serving" in patient.repair(*flags).text
    assert patient.primaries() == strays
    patient.repair(*flags, "--accept-loss")
    assert patient.primaries() == strays[:1]


def test_each_of_two_strays_can_give_its_own_value_of_a_key_back(sandbox):
    primary, *strays = servers = INCIDENTS["split-brain"](sandbox)
    strays[0].call("REPLICAOF", "NO", "ONE")
    for stray in strays:
        stray.call("SET", "order:1", stray.name)
    patient = Patient(sandbox, servers)
    assert patient.repair("--to", "shop", "--archive", "strays.ndjson").code == 0
    for stray in strays:
        source = ["--archive", "strays.ndjson", "--source", stray.name]
        remedis("restore", "-i", patient.inventory, *source, "--replace", "--yes")
        assert client(primary).get("order:1") == stray.name.encode()


@pytest.mark.any_server
def test_a_server_that_follows_itself_is_named_as_such(sandbox):
    server = start_shop(sandbox)
    server.call("REPLICAOF", HOST, server.port)
    patient = Patient(sandbox, [server])
    assert "shop follows itself" in remedis("bigkeys", "-i", patient.inventory).text
    assert "shop follows itself" in patient.repair().result["message"]
    finding = patient.doctor().findings["no-primary"]
    assert "shop follows itself" in finding["message"]
    assert patient.paste(finding).code == 0


@pytest.mark.any_server
def test_other_tasks_send_a_ring_of_replicas_to_repair(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    primary.call("REPLICAOF", HOST, replica.port)
    outcome = remedis("bigkeys", "-i", Patient(sandbox, [primary, replica]).inventory)
    assert "follow each other in a ring" in outcome.text
    assert "remedis repair --check" in outcome.text
