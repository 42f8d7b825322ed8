"""`repair` erases no copy that it has not saved, and takes no live server for dead."""

import re
import shlex

import pytest

from remedis.sandbox.broken import await_replicas, watched_group
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import HOST, wait_until
from remedis.sandbox.troubled import crash
from remedis.server.info import as_dict
from remedis.server.protocol import pack
from tests.faults.victim import Victim
from tests.support.proxy import Proxy
from tests.support.repair import Patient
from tests.support.servers import client


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def zeros(content):
    return content + bytes(100)


def has_link(replica):
    return replica.client.info("replication")["master_link_status"] == "up"


def pair_with_aofs(sandbox):
    """Return a primary and a replica whose last write is the key `last`."""
    lines = "appendonly yes", "appendfsync always"
    primary = start_shop(sandbox, *lines)
    replica = sandbox.replica(primary, *lines, name="shop-b")

    def has_its_aof():
        info = replica.client.info("persistence")
        return has_link(replica) and info["aof_rewrite_in_progress"] == info["aof_rewrite_scheduled"] == "0"

    wait_until(has_its_aof, "the replica has written its AOF", 60)
    primary.call("SET", "last", 1)
    await_replicas(primary, [replica])
    return primary, replica


def keys_in_backup(sandbox, outcome, name):
    """Start a spare server as the result says, and count its keys."""
    findings = (each for result in outcome.json["results"] for each in result["findings"])
    message = next(each["message"] for each in findings if (each["code"], each["subject"]) == ("data-backup", name))
    spare = sandbox.server(name="spare")
    spare.stop()
    spare.command += shlex.split(re.search("`(--dir .*?)`", message)[1])
    spare.start()
    wait_until(lambda: client(spare).info("persistence")["loading"] == 0, "the backup is loaded", 60)
    return client(spare).dbsize()


def test_a_replica_is_started_only_with_a_backup_that_loads(sandbox):
    primary, replica = pair_with_aofs(sandbox)
    crash(replica, zeros)
    primary.stop()
    primary.command += ["--appendonly", "no", "--dbfilename", "none.rdb"]
    primary.start()
    wait_until(lambda: client(primary).info("persistence")["loading"] == 0, "it serves", 60)
    client(primary).set("new", 1)
    outcome = Patient(sandbox, [primary, replica]).repair()
    assert outcome.code == 0, outcome.text
    assert client(replica).keys() == [b"new"]
    assert keys_in_backup(sandbox, outcome, "shop-b") == 501


@pytest.mark.any_server
@pytest.mark.parametrize("is_torn", [False, True])
def test_a_primary_is_not_started_unasked_while_its_replica_is_down(sandbox, is_torn):
    primary, replica = pair_with_aofs(sandbox)
    if is_torn:
        crash(replica, zeros)
    else:
        replica.stop()
        replica.variables["redis_config_file"] = replica.config_file
    crash(primary, lambda content: zeros(content.removesuffix(pack([("SET", "last", 1)]))))
    patient = Patient(sandbox, [primary, replica])
    assert "shop-b may hold writes that its AOF lacks, and does not answer" in patient.repair().text
    assert patient.running == []
    outcome = patient.repair("--to", "shop", "--limit", "shop")
    assert outcome.code == 0, outcome.text
    assert client(primary).dbsize() == 500
    assert keys_in_backup(sandbox, outcome, "shop-b") == 501


@pytest.mark.slow
@pytest.mark.any_server
def test_the_advice_for_a_torn_primary_names_only_a_primary_that_there_is(sandbox):
    primary, replica = pair_with_aofs(sandbox)
    crash(primary, zeros)
    patient = Patient(sandbox, [primary, replica])
    assert "Run again once a replica has taken over" in patient.repair().text
    patient.repair("--accept-loss")
    assert "add a replicaof line for shop-b" in patient.repair().text


@pytest.mark.slow
@pytest.mark.any_server
def test_sentinels_stay_blind_until_a_stray_is_saved(sandbox):
    (primary, stray), sentinels = watched_group(sandbox)
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 600_000, "auth-pass", "last-year")
    for server in (primary, stray):
        server.client.pipeline([("CLIENT", "KILL", "TYPE", kind) for kind in ("normal", "pubsub")])

    def is_blind(sentinel):
        entry = as_dict(sentinel.call("SENTINEL", "MASTER", "shop"))
        return int(entry["last-ok-ping-reply"]) - int(entry["last-ping-reply"]) > 3000

    wait_until(lambda: all(map(is_blind, sentinels)), "the Sentinels are refused", 60)
    stray.call("REPLICAOF", "NO", "ONE")
    stray.call("SET", "only", 1)
    patient = Patient(sandbox, [primary, stray, *sentinels])
    assert "it waits until split-brain is repaired" in patient.repair().text
    assert all("last-year" in sentinel.config_file.read_text() for sentinel in sentinels)
    outcome = patient.repair("--archive", "stray.ndjson")
    assert outcome.code == 0, outcome.text
    patient.paste(outcome.findings["stray-data"])
    assert client(primary).get("only") == b"1"


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_primary_at_maxclients_is_not_replaced(sandbox, is_listed):
    sandbox.password = None  # so that the server's refusal is no reply to a login
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    primary.client.pipeline([("CONFIG", "SET", "maxclients", 1), ("CLIENT", "KILL", "TYPE", "replica")])
    wait_until(lambda: not has_link(replica), "the replica has no link", 60)
    patient = Patient(sandbox, [primary, replica] if is_listed else [replica])
    diagnosis = patient.doctor()
    assert ("clients-near-limit" if is_listed else "replica-lag") in diagnosis.findings
    assert "no-primary" not in diagnosis.findings
    assert "twemproxy" not in diagnosis.text
    outcome = patient.repair("--accept-loss", "--recover-for", "200ms")
    assert "max number of clients" in outcome.result["message"]
    assert replica.client.info("replication")["role"] == "slave"


def locked_out_of_an_empty_primary(sandbox, new_keys=0):
    primary = start_shop(sandbox)
    replicas = [sandbox.replica(primary, name=name) for name in ("shop-b", "shop-c")]
    for replica in replicas:
        replica.call("CONFIG", "SET", "masterauth", "wrong")
    primary.command += ["--dbfilename", "none.rdb"]  # a full sync may have left a dump
    primary.restart()
    for number in range(new_keys):
        primary.call("SET", number, 1)
    return Patient(sandbox, [primary, *replicas])


@pytest.mark.any_server
@pytest.mark.parametrize("new_keys", [0, 3])
def test_the_remedy_promotes_a_locked_out_replica_over_a_primary_that_is_back_empty(sandbox, new_keys):
    patient = locked_out_of_an_empty_primary(sandbox, new_keys)
    assert "Choose with --to" in patient.repair("--archive", "a.ndjson").result["message"]
    outcome = patient.paste(patient.doctor().findings["sync-failing"])
    assert outcome.code == 0, outcome.text
    assert [client(server).dbsize() for server in patient.running] == [500, 500, 500]


@pytest.mark.any_server
def test_locked_out_replicas_are_saved_before_they_follow_an_empty_primary_by_choice(sandbox):
    patient = locked_out_of_an_empty_primary(sandbox)
    outcome = patient.repair("--to", "shop", "--archive", "a.ndjson")
    assert outcome.code == 0, outcome.text
    patient.paste(outcome.findings["stray-data"])
    assert client(patient.servers["shop"]).dbsize() == 500


@pytest.mark.any_server
def test_the_own_keys_of_a_writable_replica_are_saved_before_its_full_sync(sandbox):
    primary, replica, _ = servers = INCIDENTS["replica-diverged"](sandbox)
    replica.call("CONFIG", "SET", "replica-read-only", "no")
    replica.call("SET", "own", 1)
    patient = Patient(sandbox, servers)
    assert "Add --archive" in patient.repair().findings["not-repaired"]["message"]
    outcome = patient.paste(patient.doctor().findings["replica-diverged"])
    assert outcome.code == 0, outcome.text
    patient.paste(outcome.findings["stray-data"])
    assert client(primary).get("own") == b"1"


def test_a_slot_that_its_owner_has_dropped_gets_an_owner(sandbox):
    nodes = sandbox.cluster("cluster-node-timeout 60000")
    nodes[0].call("SET", "b", 1)
    nodes[0].call("CLUSTER", "DELSLOTS", nodes[0].call("CLUSTER", "KEYSLOT", "b"))
    patient = Patient(sandbox, nodes)
    outcome = patient.repair()
    assert outcome.code == 0, outcome.text
    assert patient.application().get("b") == b"1"


def test_sentinels_do_not_decide_for_a_primary_that_has_restarted_empty(sandbox):
    (primary, copy), sentinels = watched_group(sandbox)
    for sentinel in sentinels:
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 600_000, "failover-timeout", 600_000)
    copy.call("REPLICAOF", "127.0.0.1", sandbox.free_port())
    primary.command += ["--dbfilename", "none.rdb"]  # a full sync may have left a dump
    primary.restart()
    primary.call("SET", "new", 1)
    patient = Patient(sandbox, [primary, copy, *sentinels])
    assert "Name it with --to" in patient.repair("--archive", "a.ndjson").text
    outcome = patient.paste(patient.doctor().findings["orphan-replica"])
    assert outcome.code == 0, outcome.text
    assert patient.application().dbsize() == 500


def test_the_slots_of_a_forgotten_node_that_is_down_are_given_up_only_with_consent(sandbox):
    forgotten, *others = sandbox.cluster("cluster-node-timeout 60000")
    node_id = forgotten.call("CLUSTER", "MYID")
    forgotten.stop()
    for other in others:
        other.client.pipeline([("CLUSTER", "FORGET", node_id)], allow=("ERR",))  # it may have heard from the other
    patient = Patient(sandbox, others)
    assert "--accept-loss" in patient.repair().findings["not-repaired"]["message"]
    outcome = patient.paste(patient.doctor().findings["open-slots"])
    assert outcome.code == 0, outcome.text
    assert outcome.findings["slots-start-empty"]["subject"] == "slots 0-5460"
    assert [change["subject"] for change in outcome.result["changes"]] == ["slots 0-5460"]
    assert patient.application().set("b", 1)


@pytest.mark.slow
@pytest.mark.parametrize(("refill", "flags"), [(1, ["--accept-loss"]), (600, [])])
def test_the_last_copy_is_saved_before_it_follows_a_primary_that_was_flushed(sandbox, refill, flags):
    primary = start_shop(sandbox)
    promoted, copy = (sandbox.replica(primary, name=name) for name in ("shop-b", "shop-c"))
    primary.call("CONFIG", "SET", "repl-ping-replica-period", 3600)
    primary.call("SET", "last", 1)
    await_replicas(primary, [promoted, copy])
    keys = copy.call("DBSIZE")
    primary.stop()
    promoted.client.pipeline([("REPLICAOF", "NO", "ONE"), ("FLUSHALL",), *(("SET", n, 1) for n in range(refill))])
    patient = Patient(sandbox, [primary, promoted, copy])
    assert "Add --archive" in patient.repair(*flags).text
    assert copy.call("DBSIZE") == keys
    outcome = patient.paste(patient.doctor().findings["orphan-replica"])
    assert outcome.code == 0, outcome.text
    assert f"saved {keys} keys" in outcome.text


def locked_out_and_flushed(sandbox, refill):
    """Return a primary that was flushed and got `refill` new keys, and a replica with the old 500 and a wrong login."""
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    replica.call("CONFIG", "SET", "masterauth", "wrong")
    primary.call("CLIENT", "KILL", "TYPE", "replica")
    primary.client.pipeline([("FLUSHALL",), *(("SET", number, 1) for number in range(refill))])
    return primary, replica


@pytest.mark.any_server
def test_a_locked_out_replica_is_saved_before_it_follows_a_primary_that_was_flushed(sandbox):
    patient = Patient(sandbox, locked_out_and_flushed(sandbox, 600))
    assert "Add --archive" in patient.repair().text
    outcome = patient.paste(patient.doctor().findings["sync-failing"])
    assert outcome.code == 0, outcome.text
    assert outcome.result["counts"]["archived_keys"] == 500


@pytest.mark.slow
@pytest.mark.any_server
def test_a_sentinel_that_has_only_just_lost_its_login_does_not_pass_for_well(sandbox, state_dir):
    (primary, replica), sentinels = watched_group(sandbox)
    for sentinel in sentinels:  # after that time a Sentinel would point the replica back by itself
        sentinel.call("SENTINEL", "SET", "shop", "failover-timeout", 180_000)
    replica.call("REPLICAOF", HOST, 1)
    patient = Patient(sandbox, [primary, replica, *sentinels])
    words = ["repair", "-i", patient.inventory, "--state-dir", state_dir, "--archive", sandbox.folder / "saved"]
    run = Victim([*words, "--yes", "--json"], {0}, writes=False, only=b"\nREPLICAOF\r")
    assert run.halts()
    sentinels[0].call("SENTINEL", "REMOVE", "shop")
    sentinels[0].call("SENTINEL", "MONITOR", "shop", HOST, primary.port, 2)
    run.resume()
    run.halts()
    assert "sentinel-blind" in run.outcome().findings


@pytest.mark.any_server
def test_a_stray_keeps_its_data_if_the_primary_is_flushed_while_they_are_compared(sandbox):
    primary, _, stray = servers = INCIDENTS["split-brain"](sandbox)
    stray.client.pipeline([("SELECT", 9), ("SET", "last", 1), ("SELECT", 0)])
    flags = "--to", primary.name, "--archive", "saved"
    with Proxy(stray) as proxy:
        stray.variables["redis_port"] = proxy.port
        # By then the keys of database 0 have been seen on the primary, and so are not saved.
        proxy.before("SELECT", lambda: client(primary).flushall())
        patient = Patient(sandbox, servers)
        outcome = patient.repair(*flags)
        assert client(stray).dbsize() == 502
        assert outcome.code == 1
        assert "was flushed" in outcome.text
        primary.call("SET", "new", 1)
        again = patient.repair(*flags)
    assert again.code == 0, again.text
    assert again.result["counts"]["archived_keys"] == 503


@pytest.mark.slow
@pytest.mark.any_server
@pytest.mark.parametrize(
    ("commands", "said"),
    [
        ([("FLUSHALL",), ("CONFIG", "RESETSTAT")], "had its statistics reset"),
        ([("REPLICAOF", "127.0.0.1", 0), ("REPLICAOF", "NO", "ONE")], "was given another role"),
    ],
    ids=["statistics-reset", "role-changed"],
)
def test_a_stray_keeps_its_data_if_the_primary_may_have_lost_its_own_unseen(sandbox, commands, said):
    primary, _, stray = servers = INCIDENTS["split-brain"](sandbox)
    stray.client.pipeline([("SELECT", 9), ("SET", "last", 1), ("SELECT", 0)])
    with Proxy(stray) as proxy:
        stray.variables["redis_port"] = proxy.port
        proxy.before("SELECT", lambda: [client(primary).execute_command(*command) for command in commands])
        outcome = Patient(sandbox, servers).repair("--to", primary.name, "--archive", "saved")
    assert said in outcome.text
    assert client(stray).dbsize() == 502


@pytest.mark.slow
@pytest.mark.any_server
def test_a_login_for_an_empty_replica_does_not_erase_the_only_copy_behind_it(sandbox):
    primary = sandbox.server()
    middle = sandbox.replica(primary)
    last = sandbox.replica(middle)
    primary.call("SET", "only", 1)
    wait_until(lambda: last.call("EXISTS", "only"), "the key has arrived")
    middle.stop()
    primary.restart()
    middle.config_file.write_text(middle.config_file.read_text() + "\nmasterauth wrong\n")
    for dump in middle.folder.glob("*.rdb"):
        dump.unlink()
    middle.start()
    primary.call("SET", "later", 1)
    outcome = Patient(sandbox, [primary, middle, last]).repair("--recover-for", "5s")
    assert outcome.code == 1, outcome.text
    assert f"its sync would reach {last.name} too" in outcome.text
    assert last.call("EXISTS", "only")


@pytest.mark.any_server
def test_keys_that_only_a_strays_replica_has_are_saved(sandbox, tmp_path):
    primary = sandbox.server()
    stray = sandbox.replica(primary)
    last = sandbox.replica(stray)
    primary.call("SET", "shared", 1)
    wait_until(lambda: last.call("EXISTS", "shared"), "the key has arrived")
    stray.call("REPLICAOF", "NO", "ONE")
    stray.call("SET", "parted", 1)
    wait_until(lambda: last.call("EXISTS", "parted"), "it follows the stray")
    last.call("CONFIG", "SET", "replica-read-only", "no")
    client(last).mset({f"own:{number}": 1 for number in range(100)})
    last.call("CONFIG", "SET", "replica-read-only", "yes")
    outcome = Patient(sandbox, [primary, stray, last]).repair("--to", primary.name, "--archive", "saved.nd")
    assert outcome.code == 0, outcome.text
    assert "own:99" in (tmp_path / "saved.nd").read_text()


@pytest.mark.slow
@pytest.mark.any_server
def test_a_stray_that_is_repointed_while_remedis_reconnects_is_reported_once(sandbox):
    primary, _, stray = servers = INCIDENTS["split-brain"](sandbox)
    stray.client.pipeline([("SELECT", 9), ("SET", "last", 1), ("SELECT", 0)])
    with Proxy(stray) as proxy:
        stray.variables["redis_port"] = proxy.port
        proxy.cut_before("SELECT", then=lambda: rejoin(stray, primary))
        patient = Patient(sandbox, servers)
        outcome = patient.repair("--to", primary.name, "--archive", "saved")
        again = patient.repair()
    assert outcome.code == 1
    assert outcome.findings["stray-erased"]["subject"] == stray.name
    assert again.code == 0, again.text


def rejoin(stray, primary):
    """Have a server follow the primary, and wait until that has replaced its data."""
    client(stray).execute_command("REPLICAOF", HOST, primary.port)
    wait_until(lambda: client(stray).info("replication")["master_link_status"] == "up", "it has synchronised", 60)


@pytest.mark.slow
@pytest.mark.any_server
def test_a_locked_out_replica_that_is_chosen_keeps_its_data(sandbox):
    _, replica = servers = locked_out_and_flushed(sandbox, 400)
    patient = Patient(sandbox, servers)
    outcome = patient.repair("--to", "shop-b", "--accept-loss", "--archive", "saved")
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [replica]
    assert client(replica).dbsize() == 500
    assert "writes-stop" in outcome.findings


@pytest.mark.any_server
def test_a_server_that_needs_two_cures_is_archived_once(sandbox):
    primary = start_shop(sandbox)
    stray = sandbox.replica(primary, name="stray")
    last = sandbox.replica(stray, name="last")
    stray.call("REPLICAOF", "NO", "ONE")
    stray.call("SET", "parted", 1)
    wait_until(lambda: last.call("EXISTS", "parted"), "the write has reached the stray's replica")
    last.call("CONFIG", "SET", "masterauth", "wrong")
    stray.call("CLIENT", "KILL", "TYPE", "replica")
    outcome = Patient(sandbox, [primary, stray, last]).repair("--to", "shop", "--archive", "strays.ndjson")
    assert outcome.code == 0, outcome.text
    assert outcome.result["counts"]["causes"] == 2
    assert outcome.result["counts"]["archived_keys"] == 2  # the stray's copy, and its replica's
