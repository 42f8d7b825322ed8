import json
import random
import signal
import time
from concurrent.futures import Future

import pytest

from remedis import PlanAgain, api
from remedis.framework.events import Pause
from remedis.keyspace.cluster import slot_of
from remedis.operations.diagnose.hosts import Hosts
from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import HOST, wait_until
from tests.support.cleanup import (
    archived_items,
    either_way,
    groups_of,
    hold_midway,
    launch,
    load_awkward_keys,
    load_collections,
    load_list,
    numbers,
    run,
)
from tests.support.cli import finish, remedis
from tests.support.proxy import Proxy
from tests.support.servers import client, cluster_client, snapshot, value_of

SIZE = 20_000
KEEP_TEN = ("--key", "log", "--keep-last", 10)
LAST_TEN = numbers(SIZE - 10, SIZE)


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "saved.ndjson"


@pytest.fixture
def pause_file(tmp_path):
    return tmp_path / "pause"


def stream_write(server):
    return "XTRIM" if server.client.offers("xgroup|create") else "XDEL"


def assert_nothing_lost_or_repeated(db, archive):
    assert db.lrange("log", 0, -1) == LAST_TEN
    assert [item.encode() for item in archived_items(archive)] == numbers(0, SIZE - 10)


@pytest.mark.parametrize("archiving", [False, True], ids=["plain", "archived"])
def test_trims_are_exact_after_lost_replies(server, db, archive, archiving):
    load_collections(server, 1000)
    for key, goal, write, removed in [
        ("list", ("--keep-last", 100), "LTRIM", 900),
        ("zset", ("--drop-below", 90), "ZREMRANGEBYRANK", 630),
        ("zset", ("--keep-lowest", 100), "ZREMRANGEBYRANK", 270),
        ("hash", ("--drop-matching", "m?[0-4]*"), "HDEL", 495),
        ("set", ("--drop-matching", "m?[0-4]*"), "SREM", 495),
        ("stream", ("--keep-last", 100), stream_write(server) if archiving else "XTRIM", 900),
    ]:
        length, flags = len(value_of(db, key)), ("--archive", archive) * archiving
        archive.unlink(missing_ok=True)
        with Proxy(server) as proxy:
            rules = proxy.cut_after(write, at=[1, 3, 4]), proxy.cut_before(write, at=[2])
            outcome = run("trim", proxy, "--key", key, *goal, *flags)
        assert outcome.code == 0, goal
        assert outcome.result["counts"]["elements"] == removed, goal
        assert len(value_of(db, key)) == length - removed
        assert [rule.word for rule in rules if not rule.seen] == []
        assert any(rule.fired for rule in rules)  # a script can hold the writes of several rules, and is cut once
        assert "recovered" in outcome.findings
        assert not archiving or len(archived_items(archive)) == removed


@pytest.mark.parametrize(("task", "write"), [(("delete",), "UNLINK"), (("expire", "--ttl", "1h"), "PEXPIRE")])
def test_keys_are_counted_once_after_lost_replies(server, db, task, write):
    load_small_keys(server, 1000)
    with Proxy(server) as proxy:
        rule = proxy.cut_after(write, at=[1, 3, 300])
        outcome = run(task[0], proxy, "--match", "*", *task[1:])
    assert outcome.code == 0
    assert outcome.result["counts"]["keys"] == 1000
    assert rule.fired > 1
    left = db.info("keyspace").get("db0", {"keys": 0, "expires": 0})
    assert left["keys"] == left["expires"] == (0 if write == "UNLINK" else 1000)


@either_way
def test_every_type_survives_lost_replies_out_and_back(sandbox, archive, lines):
    load_awkward_keys(server := sandbox.server(*lines))
    before = snapshot(db := client(server)), groups_of(db, "stream")
    for task, flags, writes in [
        ("delete", ("--match", "*"), ["EXEC"] if lines else ["LTRIM", "HDEL", "SREM", stream_write(server), "UNLINK"]),
        ("restore", (), ["LPUSH", "RPUSH", "HSETNX", "SADD", "ZADD", "XADD", "XCLAIM", "SET"]),
    ]:
        with Proxy(server) as proxy:
            rules = [proxy.cut_after(write, at=[1, 2, 4, 9]) for write in writes]
            outcome = run(task, proxy, *flags, "--archive", archive)
        assert outcome.code == 0, outcome.result["message"]
        assert outcome.result["counts"]["keys"] == len(before[0]), outcome.result["message"]
        # On a quick machine a collection can leave in one batch, by UNLINK, and come back whole.
        assert {rule.word for rule in rules if not rule.seen} <= {b"LTRIM", b"HDEL", b"SREM", b"LPUSH", b"HSETNX"}
        assert any(rule.fired for rule in rules)  # a script can hold the writes of several rules, and is cut once
    assert (snapshot(db), groups_of(db, "stream")) == before


def test_its_own_stranded_lock_does_not_keep_it_out(server, db):
    load_list(server, SIZE)
    with Proxy(server) as proxy:
        proxy.cut_after("LTRIM", at=[2], then=proxy.strand)
        assert run("trim", proxy, *KEEP_TEN).code == 0
    assert db.lrange("log", 0, -1) == LAST_TEN


@pytest.mark.parametrize("server_stays", [False, True], ids=["the server is gone", "every write is cut"])
def test_it_gives_up_after_a_while(server, server_stays):
    load_list(server, SIZE)
    with Proxy(server) as proxy:
        proxy.cut_before("LTRIM", at=range(3, 10**6), then=lambda: setattr(proxy, "down", not server_stays))
        outcome = run("trim", proxy, *KEEP_TEN, "--recover-for", "300ms")
    assert outcome.code == 1
    assert outcome.result["status"] == "failed"
    assert "gave up after 300ms" in outcome.result["message"]
    assert outcome.result["counts"]["elements"] == SIZE - server.call("LLEN", "log") > 0


def test_faults_far_apart_in_one_scan_are_each_waited_out(server):
    load_small_keys(server, 5000)
    with Proxy(server) as proxy:
        rule = proxy.cut_before("SCAN", at=[1, 2, 5, 6])  # a read is tried twice before it counts as a fault
        proxy.before("SCAN", lambda: time.sleep(0.6), at=[3])
        outcome = run("delete", proxy, "--match", "nothing*", "--recover-for", "500ms")
    assert outcome.code == 0
    assert rule.fired == 4


@pytest.mark.slow
def test_runs_that_are_killed_at_random_points_end_exact(server, db, archive):
    load_collections(server, 4000)
    before, chance = snapshot(db), random.Random(4)
    for task, flags, words in [
        ("delete", ("--match", "*"), ["EVAL"] * 3),
        ("restore", (), ["HSETNX", "LPUSH", "LPUSH"]),
    ]:
        with Proxy(server) as proxy:
            for word in words:
                started = Future()
                cut = chance.choice([proxy.cut_before, proxy.cut_after])
                cut(word, at=[chance.randint(1, 3)], then=lambda started=started: started.result().kill())
                started.set_result(launch(task, proxy, *flags, "--archive", archive))
                assert finish(started.result()).code == -9
            assert run(task, proxy, *flags, "--archive", archive).code == 0
        assert len(archived_items(archive)) == 5 * 4000
    assert snapshot(db) == before


def test_a_restart_that_brings_data_back_is_trimmed_again(server, db, pause_file):
    load_list(server, SIZE)
    db.save()
    process = hold_midway(server, pause_file, "trim", "--url", server.url, *KEEP_TEN)
    server.restart()
    pause_file.unlink()
    outcome = finish(process)
    assert outcome.code == 0
    assert client(server).lrange("log", 0, -1) == LAST_TEN
    assert outcome.result["changes"][-1]["after"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("crash", [True, False], ids=["crash", "planned"])
def test_it_follows_a_sentinel_failover(sandbox, server, archive, pause_file, crash):
    replica = sandbox.replica(server)
    sentinel = sandbox.sentinel(server, "cache")
    load_list(server, SIZE)
    (inventory := sandbox.inventory(all=[sentinel])).write_text(inventory.read_text() + "redis_sentinel_master=cache\n")
    flags = (*KEEP_TEN, "--archive", archive)
    # Sentinel's greetings wait in the pause of writes too, and it must not take that for a death.
    sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 60_000)
    process = hold_midway(server, pause_file, "trim", "-i", inventory, *flags)
    if crash:
        server.stop()
        sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 1500)
    else:
        wait_until(lambda: sentinel.call("SENTINEL", "FAILOVER", "cache"), "Sentinel agrees")
    pause_file.unlink()
    outcome = finish(process)
    assert outcome.code == 0, outcome.text
    wait_until(lambda: replica.client.info("replication")["role"] == "master", "the replica is promoted")
    assert_nothing_lost_or_repeated(client(replica), archive)


@pytest.mark.parametrize("dies", [True, False], ids=["the primary dies", "the replica goes its own way"])
def test_an_archive_belongs_to_the_heir_of_a_dead_primary_only(sandbox, server, archive, dies):
    replica = sandbox.replica(server)
    load_list(server, 100)
    words = ["-i", sandbox.inventory(all=[server, replica]), "--archive", archive, "--yes"]
    assert remedis("trim", *words, "--key", "log", "--keep-last", 60).code == 0
    replica.call("REPLICAOF", "NO", "ONE")
    if dies:
        server.stop()
    remedis("trim", *words, *KEEP_TEN)
    remedis("restore", *words)
    assert client(replica).lrange("log", 0, -1) == numbers(0 if dies else 40, 100)
    assert dies or client(server).lrange("log", 0, -1) == numbers(0, 100)


@pytest.mark.slow
def test_it_follows_a_cluster_failover(sandbox, archive, pause_file):
    nodes = sandbox.cluster(primaries=1, replicas=1)
    load_list(nodes[0], SIZE)
    flags = (*KEEP_TEN, "--archive", archive)
    process = hold_midway(nodes[0], pause_file, "trim", "--url", nodes[0].url, *flags)
    nodes[0].stop()
    pause_file.unlink()
    nodes[1].call("CLUSTER", "FAILOVER", "TAKEOVER")
    outcome = finish(process)
    assert outcome.code == 0, outcome.text
    assert_nothing_lost_or_repeated(client(nodes[1]), archive)


def move_slot(source, target, slot, keys, *, finish):
    source_id, target_id = (node.call("CLUSTER", "MYID") for node in (source, target))
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source.call("MIGRATE", HOST, target.port, "", 0, 10_000, "AUTH", target.password, "KEYS", *keys)
    for node in (target, source) if finish else ():
        node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)


@either_way
def test_it_follows_ask_and_moved(sandbox, archive, lines):
    source, target = sandbox.cluster(*lines, primaries=2)
    for tag, finishes in [("b", True), ("f", False)]:  # both in the source's slots
        archive.unlink(missing_ok=True)
        load_list(source, 3000, key := b"{%b}" % tag.encode())
        with Proxy(source) as proxy:
            proxy.before(
                "LTRIM", lambda k=key, f=finishes: move_slot(source, target, slot_of(k), [k], finish=f), at=[3]
            )
            outcome = run("trim", proxy, "--key", key.decode(), "--keep-last", 10, "--archive", archive)
        assert outcome.code == 0
        assert outcome.result["counts"]["elements"] == 2990
        assert target.client.pipeline([("ASKING",), ("LRANGE", key, 0, -1)])[1] == numbers(2990, 3000)
        assert [item.encode() for item in archived_items(archive)] == numbers(0, 2990)


def test_keys_that_move_behind_the_scan_are_still_deleted(sandbox):
    first, second = sandbox.cluster(primaries=2)
    load_small_keys(second, 300, b"{a}%d")
    keys = [b"{a}%d" % number for number in range(300)]
    with Proxy(second) as proxy:
        proxy.before("SCAN", lambda: move_slot(second, first, slot_of(b"a"), keys, finish=True))
        outcome = run("delete", proxy, "--match", "*")
    assert outcome.code == 0
    assert outcome.result["counts"]["keys"] == 300
    assert first.call("DBSIZE") == second.call("DBSIZE") == 0


def test_it_waits_for_one_node_while_its_work_on_another_goes_well(sandbox):
    first, second = sandbox.cluster(primaries=2)
    first.call("HSET", "{b}", "kept", 1)
    second.call("HSET", "{a}", "kept", 1, "old", 1)
    second.call("SAVE")
    second.restart()  # and says CLUSTERDOWN for two seconds
    outcome = run("trim", first, "--match", "*", "--drop-matching", "old", "--duty", 100)
    assert outcome.code == 0, outcome.text
    assert second.call("HKEYS", "{a}") == [b"kept"], outcome.text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["WAIT is forbidden", "WAIT is cut off"])
def test_a_batch_is_not_settled_before_the_replica_has_it(sandbox, archive, fault):
    server = sandbox.server(*['rename-command WAIT ""'] * (fault == "WAIT is forbidden"))
    replica = sandbox.replica(server)
    load_list(server, 2000)
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: replica.process.send_signal(signal.SIGSTOP), at=[2])
        proxy.before("LTRIM", lambda: proxy.cut_before("WAIT"), at=[2] * (fault == "WAIT is cut off"))
        outcome = run("trim", proxy, *KEEP_TEN, "--archive", archive, "--max-runtime", "3s")
    records = [json.loads(line) for line in archive.read_bytes().splitlines()]
    assert outcome.code == 4
    assert sum(len(record.get("removed", ())) for record in records) == 1


def test_an_unexpected_exception_fails_its_host_alone(sandbox):
    class Brittle(Hosts):
        def plan(self, target):
            if target.host.endpoint.port == broken.port:
                raise KeyError(sandbox.password)
            return super().plan(target)

    broken, sound = sandbox.server(), sandbox.server()
    report = api.run(Brittle(), url=[broken.url, sound.url])
    assert report.exit_code == 1
    assert [result.status for result in report.results] == ["failed", "ok"]
    assert "unexpected KeyError" in report.results[0].message
    assert sandbox.password not in report.results[0].message


@pytest.mark.any_server
@pytest.mark.parametrize(("task", "already"), [("expire", "keys_with_ttl"), ("copy", "present_keys")])
def test_the_second_scan_for_an_open_slot_counts_no_key_again(sandbox, task, already):
    nodes = sandbox.cluster()
    cluster_client(nodes).mset_nonatomic({f"key:{number}": 1 for number in range(50)})
    nodes[1].call("CLUSTER", "SETSLOT", 0, "IMPORTING", nodes[0].call("CLUSTER", "MYID"))
    flags = ("--ttl", "1h") if task == "expire" else ("--to", sandbox.server().url)
    counts = remedis(task, "--url", nodes[0].url, "--match", "key:*", "--yes", "--json", *flags).result["counts"]
    assert counts["keys"] == 50
    assert not counts.get(already)


def test_slow_plans_that_keep_failing_and_change_nothing_are_given_up(server):
    plans = []

    class Unsettled(Hosts):
        def plan(self, context):
            plans.append(context.host)
            yield Pause(0.1, "for a server that stalls")
            raise PlanAgain("it stalls")

    (result,) = api.run(Unsettled(), url=[server.url], recover_for="200ms").results
    assert result.message == "it stalls; run again when it has settled"
    assert len(plans) == 5


@pytest.mark.any_server
@pytest.mark.slow
def test_a_long_step_that_always_fails_at_its_end_is_given_up(sandbox):
    source, target = sandbox.server(), sandbox.server()
    load_list(source, 5000)
    with Proxy(target, delay=0.03) as proxy:
        proxy.cut_before("RENAME", at=range(1, 10**6))
        outcome = run("copy", source, "--to", proxy.url, "--key", "log", "--recover-for", "300ms")
    assert outcome.code == 1
