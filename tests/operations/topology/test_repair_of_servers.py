"""`repair` for the causes that lie in one server."""

import random
from contextlib import suppress

import pytest

from remedis.core.errors import Failure
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import HOST, wait_until
from remedis.sandbox.troubled import crash, keep_busy
from remedis.server.protocol import pack
from remedis.toolkit.config.stopped import is_torn_write
from tests.support.fleets import Fleet, program_of
from tests.support.repair import Patient, go_the_whole_way
from tests.support.servers import await_replicas, client


def zeros(content):
    return content + bytes(100)


def refusal_of(outcome):
    assert outcome.code == 1, outcome.text
    return outcome.findings["not-repaired"]["message"]


def test_an_aof_with_a_torn_end_is_backed_up_and_mended(sandbox):
    (server,) = go_the_whole_way("wont-start", sandbox).servers.values()
    assert client(server).dbsize() == 501
    (backup,) = server.folder.rglob("*.bak")
    assert backup.read_bytes().endswith(bytes(4096))


def test_damage_in_the_middle_is_refused_with_the_bytes_at_stake(sandbox):
    server = start_shop(sandbox, "appendonly yes")
    server.call("BGREWRITEAOF")  # so that the file does not start with commands
    wait_until(lambda: server.client.info("persistence")["aof_rewrite_in_progress"] == "0", "it is rewritten", 60)
    for key in "abc":
        server.call("SET", key, 1)
    server.call("PING")
    second = pack([("SET", "b", 1)])
    file = crash(server, lambda content: content.replace(second, bytes(len(second))))
    before = file.read_bytes()
    assert f"would lose {2 * len(second)} bytes" in refusal_of(Patient(sandbox, [server]).repair("--accept-loss"))
    assert file.read_bytes() == before


@pytest.mark.any_server
def test_a_check_mends_nothing_and_without_a_command_it_says_how_to_start(sandbox):
    server = start_shop(sandbox, "appendonly yes")
    file = crash(server, zeros)
    del server.variables["redis_restart_command"]
    patient, before = Patient(sandbox, [server]), file.read_bytes()
    patient.repair("--check")
    assert file.read_bytes() == before
    assert "Start it as usual" in refusal_of(patient.repair())
    assert zeros(file.read_bytes()) == before


@pytest.mark.any_server
def test_a_file_that_a_process_has_open_is_not_cut(sandbox):
    server = start_shop(sandbox, "appendonly yes")
    file = crash(server, zeros)
    with file.open("rb") as held:
        before = held.read()
        assert "a process has" in Patient(sandbox, [server]).repair().result["message"]
    assert file.read_bytes() == before


@pytest.mark.any_server
def test_a_replaced_primary_is_started_only_as_a_replica(sandbox):
    old = start_shop(sandbox, "appendonly yes")
    new = sandbox.replica(old, name="shop-b")
    crash(old, zeros)
    new.call("REPLICAOF", "NO", "ONE")
    patient = Patient(sandbox, [old, new])
    assert "it would come back as a primary" in refusal_of(patient.repair())
    assert patient.running == [new]
    old.config_file.write_text(f"{old.config_file.read_text()}replicaof {HOST} {new.port}\n")
    outcome = patient.repair()
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [new]


@pytest.mark.any_server
def test_a_replica_is_not_started_to_follow_an_empty_primary(sandbox):
    primary, replica = sandbox.server(name="empty"), start_shop(sandbox, "appendonly yes")
    replica.config_file.write_text(f"{replica.config_file.read_text()}replicaof {HOST} {primary.port}\n")
    crash(replica, zeros)
    patient = Patient(sandbox, [primary, replica])
    assert "which is empty" in refusal_of(patient.repair())
    assert patient.running == [primary]


def test_a_rejected_config_line_is_named_without_its_password(sandbox):
    server = start_shop(sandbox)
    server.stop()
    server.config_file.write_text(f"{server.config_file.read_text()}masterauth two words\n")
    with suppress(Failure):
        server.start()
    server.variables["redis_log_file"] = server.folder / "server.log"
    message = Patient(sandbox, [server]).doctor().findings["wont-start"]["message"]
    assert ">>> 'masterauth" in message
    assert "two words" not in message


@pytest.mark.no_server
def test_only_an_unfinished_write_counts_as_a_torn_end():
    chance = random.Random(1)
    for _ in range(500):
        writes = [("SET", f"key:{n}", "x" * chance.randrange(30)) for n in range(chance.randrange(1, 4))]
        write = pack([("MULTI",), *writes, ("EXEC",)] if len(writes) > 1 else writes)
        torn = write[: chance.randrange(len(write))] + bytes(chance.choice([0, 1, 50]))
        assert is_torn_write(torn), torn
        assert not is_torn_write(torn + b"\0" + pack([("DEL", "a"), ("DEL", "b")])), torn


def test_a_busy_script_is_ended(sandbox):
    go_the_whole_way("busy-script", sandbox)


def test_a_busy_function_is_ended_and_its_replica_is_not_promoted(sandbox):
    primary = start_shop(sandbox, "lua-time-limit 100")
    if primary.client.release.version < (7,):
        pytest.skip("it has no functions")
    patient = Patient(sandbox, [primary, sandbox.replica(primary, name="shop-b")])
    primary.call("FUNCTION", "LOAD", "#!lua name=a\nredis.register_function('spin', function() while true do end end)")
    keep_busy(sandbox, primary, ("FCALL", "spin", 0))
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 0, outcome.text
    assert patient.primaries() == [primary]


@pytest.mark.any_server
def test_a_script_that_has_written_is_left_alone(sandbox):
    server = start_shop(sandbox, "lua-time-limit 100")
    keep_busy(sandbox, server, ("EVAL", "redis.call('SET', 'a', 1) while true do end", 0))
    outcome = Patient(sandbox, [server]).repair("--accept-loss")
    assert outcome.code == 1
    assert "has written" in outcome.result["message"]
    assert server.process.poll() is None


def test_a_wrong_masterauth_is_replaced_and_saved(sandbox):
    replica = go_the_whole_way("sync-failing", sandbox).servers["shop-replica"]
    assert replica.config_file.read_text().count("last-year") == 0
    assert client(replica).get("order:0") == b"value-0"


@pytest.mark.any_server
def test_a_replica_that_holds_the_only_copy_is_not_given_a_login(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    await_replicas(primary)
    replica.call("CONFIG", "SET", "masterauth", "wrong")
    primary.restart()
    assert "seems to have restarted empty" in refusal_of(Patient(sandbox, [primary, replica]).repair())
    assert client(replica).dbsize() == 500


@pytest.mark.any_server
def test_a_replica_that_cannot_load_the_dump_is_detached_and_stays_a_replica(sandbox):
    sandbox.program = program_of("redis-7.4")
    primary = start_shop(sandbox)
    sandbox.program = program_of("valkey-9.1")
    replica = sandbox.server(f"replicaof {HOST} {primary.port}", name="shop-b")
    patient = Patient(sandbox, [primary, replica])

    def refused_logins():
        return client(primary).info("stats")["acl_access_denied_auth"]

    outcome = patient.repair()
    assert "Restart it as Redis 7.4" in refusal_of(outcome)
    wait_until(refused_logins, "the replica is refused", 60)
    syncs, refused = client(primary).info("stats")["sync_full"], refused_logins()
    wait_until(lambda: refused_logins() > refused, "the replica has tried again", 60)
    assert client(primary).info("stats")["sync_full"] == syncs
    assert patient.primaries() == [primary]
    replica.command[0] = primary.command[0]
    replica.restart()
    wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "it is in sync", 60)


def test_a_replica_that_cannot_store_the_dump_is_named_from_its_log(sandbox):
    (folder := sandbox.folder / "data").mkdir()
    primary, replica = start_shop(sandbox), sandbox.server(f"dir {folder}", name="shop-b")
    folder.rmdir()
    if replica.client.config("repl-rdb-channel"):  # with which the primary cannot put an attempt off
        replica.call("CONFIG", "SET", "repl-rdb-channel", "no")
    replica.call("REPLICAOF", HOST, primary.port)
    # Each attempt blocks the replica for five seconds, so the next one is put off.
    wait_until(lambda: client(primary).info("stats")["total_forks"], "a sync has begun", 60)
    primary.call("CONFIG", "SET", "repl-diskless-sync", "yes")
    primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 3600)
    wait_until(lambda: "temp file" in (replica.folder / "server.log").read_text(), "a sync has failed", 60)
    assert "cannot make a file" in Patient(sandbox, [primary, replica]).doctor().findings["sync-failing"]["message"]


@pytest.mark.any_server
@pytest.mark.parametrize("line", ["appendonly no", "databases 1", "appendfilename other.aof", "replicaof 127.0.0.1 0"])
def test_a_line_that_would_cost_data_at_a_restart_is_named(sandbox, line):
    server = start_shop(sandbox, "appendonly yes")
    client(server, 3).set("a", 1)
    server.config_file.write_text(f"{server.config_file.read_text()}{line}\n")
    patient = Patient(sandbox, [server])
    finding = patient.doctor().findings["restart-would-lose"]
    if line.startswith("replicaof"):
        assert f"Take `{line}` away" in finding["message"]
    else:
        assert patient.paste(finding).code == 0
        server.restart()
        assert client(server, 3).get("a") == b"1"


@pytest.mark.any_server
def test_a_replica_without_any_masterauth_gets_the_password(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    for server in (primary, replica):
        server.call("CONFIG", "SET", "masterauth", "")
    primary.call("CLIENT", "KILL", "TYPE", "replica")
    wait_until(lambda: b"NOAUTH" in (replica.folder / "server.log").read_bytes(), "its primary has refused it", 60)
    patient = Patient(sandbox, [primary, replica])
    outcome = patient.paste(patient.doctor().findings["sync-failing"])
    assert outcome.code == 0, outcome.text
    patient.assert_cured()


@pytest.mark.any_server
@pytest.mark.parametrize("replicas", [0, 1])
def test_a_healthy_group_needs_no_repair(sandbox, replicas):
    assert Fleet(sandbox, "plain", replicas).run("repair").result["message"] == "nothing to repair"
