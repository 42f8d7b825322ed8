import itertools
import random
import re
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from redis import ResponseError

from remedis.sandbox.incidents import fill, load_small_keys
from remedis.sandbox.servers import wait_until
from tests.faults.victim import Victim
from tests.support.cli import finish, remedis, start
from tests.support.exact import copy, exact_snapshot
from tests.support.proxy import Proxy
from tests.support.servers import await_replicas, calls, client, cluster_client

FOLLOW = ("--match", "*", "--follow", "--yes")
UNTIL_QUIET = (*FOLLOW, "--until-quiet", "100ms")


@pytest.fixture
def target(sandbox):
    return sandbox.server()


@contextmanager
def following(source, target, *flags):
    process = start("copy", "--url", source.url, "--to", target.url, "--duty", 100, "--json", *FOLLOW, *flags)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def await_sync(source, target, process):
    """Write a key, and wait until it has arrived."""
    source.set("{marker}", mark := str(random.random()))
    wait_until(lambda: process.poll() is not None or target.get("{marker}") == mark.encode(), "the marker arrives")
    assert process.poll() is None, finish(process).text


def are_equal(source, target):
    try:
        return exact_snapshot(target) == exact_snapshot(source)
    except ResponseError as error:
        if "no such key" not in str(error).lower():
            raise
        return False  # a stream's draft was renamed while it was read


def await_equal(source, target, process):
    await_sync(source, target, process)
    wait_until(lambda: process.poll() is not None or are_equal(source, target), "they are equal")
    assert process.poll() is None, finish(process).text


def load_big_keys(server):
    fill(server, ("HSET", b"hash:0"), 1200, lambda number: (number, number))
    fill(server, ("ZADD", b"zset:0"), 1200, lambda number: (number, number))
    fill(server, ("SADD", b"set:0"), 1200, lambda number: (number,))
    fill(server, ("RPUSH", b"list:0"), 1200, lambda number: (number,))
    server.call("XGROUP", "CREATE", "stream:0", "group", 0, "MKSTREAM")


def write_at_random(server, seed, count):
    chance = random.Random(seed)
    for number in range(count):
        one, other, name = chance.randrange(3), chance.randrange(3), chance.randrange(1300)
        commands = [
            ("SET", f"string:{one}", number),
            ("MSET", f"string:{one}", number, f"string:{other}", name),
            ("DEL", f"string:{one}", f"hash:{other + 1}"),
            ("RENAME", f"string:{one}", f"string:{other}"),
            ("PEXPIREAT", f"{chance.choice(['string', 'hash', 'list'])}:{one}", 4 * 10**12 + 10_000 * number),
            ("PERSIST", f"hash:{one}"),
            ("HSET", f"hash:{one}", name, number),
            ("HINCRBYFLOAT", f"hash:{one}", name, 0.5),
            ("HDEL", f"hash:{one}", name),
            ("ZINCRBY", f"zset:{one}", 0.1, name),
            ("ZREM", f"zset:{one}", name),
            ("ZUNIONSTORE", "zset:3", 2, "zset:1", "zset:2"),
            ("SMOVE", "set:0", f"set:{one}", name),
            ("RPOPLPUSH", "list:0", f"list:{one}"),
            ("XADD", "stream:0", "MAXLEN", 5, "*", "n", number),
            ("XREADGROUP", "GROUP", "group", f"worker{one}", "COUNT", 1, "STREAMS", "stream:0", ">"),
            ("EVAL", "redis.call('SET', 'by:script', ARGV[1])", 0, number),
        ]
        server.client.pipeline([chance.choice(commands)], allow=("ERR",))


@pytest.mark.parametrize("by", ["stream", pytest.param("scan", marks=pytest.mark.any_server)])
def test_it_keeps_up_with_every_kind_of_write_and_goes_on_after_a_kill(sandbox, server, db, target, by):
    if by == "stream":
        sandbox.replica(server)
    load_big_keys(server)
    client(target).set("theirs", 1)
    flags = ("--exclude", "theirs")
    with following(server, target, *flags) as process:
        for seed in range(4):
            write_at_random(server, seed, 150)
            await_sync(db, client(target), process)
    write_at_random(server, 9, 150)
    outcome = copy(server, target, *UNTIL_QUIET, *flags)
    assert outcome.code == 0, outcome.text
    assert ("following-by-scan" in outcome.findings) == (by == "scan")
    assert exact_snapshot(client(target)) == exact_snapshot(db) | {b"theirs": [b"1", False]}


@pytest.mark.any_server
class TestByStream:
    @pytest.fixture(autouse=True)
    def replica(self, sandbox, server):
        return sandbox.replica(server)

    def test_a_change_to_a_big_key_carries_only_its_elements(self, server, db, target):
        load_big_keys(server)
        with following(server, target) as process:
            await_equal(db, client(target), process)
            target.call("CONFIG", "RESETSTAT")
            db.hset("hash:0", 1, "new")
            db.zrem("zset:0", 5)
            db.expire("list:0", 10**6)
            db.xadd("stream:0", {"n": 1})
            db.xreadgroup("group", "worker", {"stream:0": ">"})
            await_equal(db, client(target), process)
            assert "rename" not in calls(target)
            db.hset("hash:0", "other", 1)
            db.rename("hash:0", "renamed")
            await_equal(db, client(target), process)
            process.send_signal(signal.SIGTERM)
            assert finish(process).result["status"] == "changed"

    @pytest.mark.parametrize("command", [("XTRIM",), ("XADD", "*", "n", 0)], ids=["XTRIM", "XADD"])
    def test_a_trim_of_acknowledged_entries_reaches_those_behind_a_pending_one(self, server, db, target, command):
        if server.call("COMMAND", "INFO", "XACKDEL") == [None]:
            pytest.skip("this server cannot trim by ACKED")
        entries = [db.xadd("jobs", {"n": number}) for number in range(5)]
        db.xgroup_create("jobs", "group", 0)
        db.xreadgroup("group", "worker", {"jobs": ">"})
        db.xack("jobs", "group", *entries[1:])
        with following(server, target) as process:
            await_equal(db, client(target), process)
            server.call(command[0], "jobs", "ACKED", "MAXLEN", 2, *command[1:])
            assert db.xlen("jobs") == 2
            await_equal(db, client(target), process)

    @pytest.mark.parametrize("when", ["following", "stopped"])
    @pytest.mark.parametrize("how", ["FLUSHALL", "FLUSHDB", "restart"])
    def test_a_source_that_loses_its_data_stops_it_and_empties_nothing(self, server, db, target, when, how):
        db.mset({f"key:{number}": number for number in range(20)})
        with following(server, target) as process:
            await_equal(db, client(target), process)
            before = exact_snapshot(client(target))
            if when == "stopped":
                process.kill()
            server.restart() if how == "restart" else server.call(how)
            client(server).set("key:1", "begun anew")
            outcome = finish(process) if when == "following" else copy(server, target, *UNTIL_QUIET)
        assert outcome.code == 1
        assert "lost its data" in outcome.result["message"]
        copy(server, target, *UNTIL_QUIET)
        assert exact_snapshot(client(target)) == before

    def test_a_stop_in_the_middle_of_a_big_key_names_it(self, server, target, state_dir):
        fill(server, ("RPUSH", b"list:0"), 5000, lambda number: (number,))
        words = ["copy", "--url", server.url, "--to", target.url, *FOLLOW, "--json", "--state-dir", state_dir]
        victim = Victim(words, {0}, writes=False, only=b"RPUSH")
        assert victim.halts()
        victim.interrupt()
        victim.halts()
        assert "list:0" in victim.outcome().findings["behind"]["message"]

    def test_a_flush_of_another_database_does_not(self, server, db, target):
        with following(server, target) as process:
            await_sync(db, client(target), process)
            client(server, 1).set("a", 1)
            client(server, 1).flushdb()
            await_sync(db, client(target), process)

    def test_what_the_application_has_written_in_the_target_stays(self, server, db, target):
        load_big_keys(server)
        db.mset({"changed": 1, "deleted": 1})
        assert copy(server, target, *UNTIL_QUIET).code == 0
        moved = client(target)
        moved.mset({"changed": "theirs", "deleted": "theirs", "new": "theirs"})
        moved.rpush("list:0", "theirs")
        before = exact_snapshot(moved)
        db.set("changed", 2)
        db.delete("deleted")
        db.lpop("list:0")
        outcome = copy(server, target, *UNTIL_QUIET)
        assert outcome.code == 1
        assert exact_snapshot(moved) == before


@pytest.mark.any_server
@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
def test_it_goes_on_after_a_failover(sandbox, side):
    primaries = [sandbox.server(), sandbox.server()]
    replicas = [sandbox.replica(primary) for primary in primaries]
    load_small_keys(primaries[0], 100)
    with following(*primaries) as process:
        await_equal(*map(client, primaries), process)
        await_replicas(primaries[side])
        primaries[side].stop()
        replicas[side].call("REPLICAOF", "NO", "ONE")
        primaries[side] = replicas[side]
        client(primaries[0]).delete(client(primaries[0]).randomkey())
        await_equal(*map(client, primaries), process)


@pytest.mark.any_server
def test_it_follows_each_shard_of_a_cluster(sandbox, target):
    nodes = sandbox.cluster(replicas=1)
    application = cluster_client(nodes)
    with following(nodes[0], target) as process:
        await_sync(application, client(target), process)
        for number in range(30):
            application.set(f"key:{number}", number)
        wait_until(lambda: client(target).dbsize() == 31, "all have arrived")
        process.send_signal(signal.SIGTERM)
        assert "following-by-scan" not in finish(process).findings


def load_carts_and_users(db):
    db.mset({f"{family}:{number}": number for family in ("cart", "user") for number in range(30)})


@pytest.mark.any_server
@pytest.mark.parametrize("how", ["restart", "flush", "resync"])
def test_a_source_that_was_emptied_unseen_empties_nothing(sandbox, server, db, target, how):
    load_carts_and_users(db)
    carts, users = (("--match", pattern, *UNTIL_QUIET[2:]) for pattern in ("cart:*", "user:*"))
    assert copy(server, target, *carts).code == 0
    if how == "restart":
        server.restart()
    elif how == "flush":
        server.call("FLUSHALL")
        server.call("CONFIG", "RESETSTAT")
    else:
        empty = sandbox.server()
        server.call("REPLICAOF", "127.0.0.1", empty.port)
        wait_until(lambda: server.client.info("replication")["master_link_status"] == "up", "it has synchronised", 60)
        server.call("REPLICAOF", "NO", "ONE")
    assert copy(server, target, *users).code == 0
    assert copy(server, target, *carts, "--check").findings["many-missing"]["severity"] == "critical"
    outcome = copy(server, target, *carts)
    assert outcome.code == 1
    assert "lacks 30 of the 30 keys" in outcome.result["message"]
    assert client(target).dbsize() == 30


@pytest.mark.any_server
def test_many_deletions_that_are_meant_go_on_as_the_message_says(server, db, target):
    load_carts_and_users(db)
    db.set(b'odd, "name"\n\xff', 1)
    assert copy(server, target, *UNTIL_QUIET).code == 0
    db.delete(*db.keys("cart:*"), *db.keys("odd*"))
    listed = re.search(r"--keys-from (.*)`", copy(server, target, *UNTIL_QUIET).result["message"])[1]
    assert remedis("delete", "--url", target.url, "--keys-from", listed, "--yes").code == 0
    assert copy(server, target, *UNTIL_QUIET).code == 0
    assert exact_snapshot(client(target)) == exact_snapshot(db)


@pytest.mark.any_server
def test_a_few_removals_are_shown_by_a_check_and_made_by_the_run(server, db, target):
    load_carts_and_users(db)
    assert copy(server, target, *UNTIL_QUIET).code == 0
    db.delete("cart:1", "cart:2")
    assert copy(server, target, *UNTIL_QUIET, "--check").result["counts"]["removed_keys"] == 2
    assert client(target).dbsize() == 60
    assert copy(server, target, *UNTIL_QUIET).result["counts"]["removed_keys"] == 2


@pytest.mark.any_server
def test_a_key_that_has_expired_is_not_missing_and_stays_where_it_was_made_persistent(server, db, target, state_dir):
    db.set("session", 1, ex=9999)
    assert copy(server, target, *UNTIL_QUIET).code == 0
    client(target).persist("session")
    db.delete("session")
    (journal,) = state_dir.glob("copy/*.sqlite")
    with closing(sqlite3.connect(journal)) as database, database:
        database.execute("UPDATE copied SET expires_at = 1")  # as if its time had passed
    assert copy(server, target, *UNTIL_QUIET).findings["conflict"]["message"].startswith("not removed")
    assert client(target).ttl("session") == -1


@pytest.mark.parametrize("by", ["stream", pytest.param("scan", marks=pytest.mark.any_server)])
def test_a_ttl_or_a_group_that_was_changed_in_the_target_stays(sandbox, server, db, target, by):
    if by == "stream":
        sandbox.replica(server)
    load_big_keys(server)
    db.mset({"changed": 1, "deleted": 1})
    for key in ("changed", "deleted", "hash:0"):
        db.expire(key, 9999)
    for key in ("read", "joined"):
        db.xadd(key, {"n": 1})
        db.xgroup_create(key, "group", 0)
    moved = client(target)
    with following(server, target) as process:
        await_sync(db, moved, process)
        wait_until(lambda: moved.exists(*db.keys()) == db.dbsize(), "all have arrived", 60)
        for key in ("changed", "deleted", "hash:0"):
            moved.persist(key)
        moved.xreadgroup("group", "worker", {"read": ">"})
        moved.xgroup_create("joined", "newteam", 0)
        before = exact_snapshot(moved)
        db.set("changed", 2, keepttl=True)
        db.delete("deleted")
        db.hset("hash:0", 1, "new")
        db.xadd("read", {"n": 2})
        db.xadd("joined", {"n": 2})
        await_sync(db, moved, process)
    assert copy(server, target, *UNTIL_QUIET).code == 1
    after = exact_snapshot(moved)
    for key in (b"changed", b"deleted", b"hash:0", b"read", b"joined"):
        assert after[key] == before[key], key


def test_more_sources_than_forks_are_followed_at_once(sandbox, server, db, target):
    other = sandbox.server()
    with following(server, target, "--url", other.url, "--until-quiet", "1h", "--forks", 1) as process:
        for name, source in (("first", db), ("second", client(other))):
            source.set(name, 1)
        wait_until(lambda: process.poll() is not None or client(target).dbsize() == 2, "both keys arrive")
        assert process.poll() is None, finish(process).text


@pytest.mark.slow
@pytest.mark.any_server
def test_a_quiet_source_is_followed_until_the_others_have_ended_too(sandbox, server, db, target):
    slow, may_go_on = sandbox.server(), threading.Event()
    client(slow).set("slow", 1)
    with Proxy(slow) as proxy:
        proxy.before("SCAN", lambda: may_go_on.wait(120), at=range(1, 1000))
        with following(server, target, "--url", proxy.url, "--until-quiet", "100ms") as process:
            wait_until(lambda: "scan" in calls(target), "the quiet source is compared")
            # A follower looks at its source in each round. One that had ended would send no more commands.
            enough, own_looks = calls(server)["info"] + 40, itertools.count(1)
            wait_until(lambda: calls(server)["info"] - next(own_looks) > enough, "it is still followed", 60)
            await_sync(db, client(target), process)
            may_go_on.set()
            outcome = finish(process)
    assert outcome.code == 0, outcome.text


def test_a_target_that_is_flushed_is_filled_again(sandbox, target):
    sandbox.replica(primary := sandbox.server())
    source, copied = client(primary), client(target)
    source.set("old", 1)
    with following(primary, target) as process:
        await_equal(source, copied, process)
        copied.flushall()
        wait_until(lambda: copied.exists("old"), "the key is back")


def test_a_target_that_is_flushed_between_two_runs_is_filled_again(sandbox, target):
    sandbox.replica(primary := sandbox.server())
    source, copied = client(primary), client(target)
    source.set("old", 1)
    assert copy(primary, target, *UNTIL_QUIET).code == 0
    copied.flushall()
    with following(primary, target):
        wait_until(lambda: copied.exists("old"), "the key is back")


def test_a_removed_copy_that_a_restart_of_the_target_brings_back_fails_the_run(sandbox, target):
    sandbox.replica(primary := sandbox.server())
    source, copied = client(primary), client(target)
    source.mset({"gone": 1, "kept": 1})
    with following(primary, target, "--until-quiet", "3s") as process:
        with kept_busy(source):
            wait_until(lambda: copied.exists("gone"), "the key is copied")
            copied.save()
            source.delete("gone")
            wait_until(lambda: not copied.exists("gone"), "the copy is removed")
            source.set("later", 1)
            wait_until(lambda: copied.exists("later"), "the follower has seen its removal confirmed")
            target.restart()
        outcome = finish(process)
    assert outcome.code == 1
    assert "extra-keys" in outcome.text


@contextmanager
def kept_busy(source):
    """Keep writing to the source during the block, so that --until-quiet cannot end the run."""
    done = threading.Event()

    def write():
        while not done.wait(0.05):
            source.incr("busy")

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writing.result()


def test_a_key_that_the_target_protects_fails_a_first_run_and_one_that_resumes(sandbox, server, db, target):
    sandbox.replica(server)
    db.mset({"billing": 1, "cart": 2})
    await_replicas(server)
    client(target).set("billing:theirs", 3)
    target.variables["redis_protect"] = "billing*"
    inventory = sandbox.inventory(cache=[server, target])
    words = ["copy", "-i", inventory, "--limit", server.name, "--to", target.name, "--json", *UNTIL_QUIET]
    for _ in range(2):
        outcome = remedis(*words)
        assert outcome.code == 1
        assert [each["subject"] for each in outcome.result["findings"] if each["code"] == "protected"] == ["billing"]
    assert remedis(*words, "--exclude", "billing").code == 0


def test_a_follow_without_end_names_a_key_that_the_target_protects(sandbox, server, db, target):
    target.variables["redis_protect"] = "billing"
    inventory = sandbox.inventory(cache=[server, target])
    process = start("copy", "-i", inventory, "--limit", server.name, "--to", target.name, "--json", *FOLLOW)
    try:
        db.set("billing", 1)
        for _ in range(3):  # so that a whole scan has ended since
            await_sync(db, client(target), process)
    finally:
        process.terminate()
    assert finish(process).findings["protected"]["subject"] == "billing"


@pytest.mark.parametrize(
    ("write", "flushed_before", "has_replica"),
    [
        (("XADD", "stream:0", "*", "f", "v"), "XSETID", True),
        (("HSET", "hash:0", 0, "new"), "hash:0", True),
        (("ZPOPMIN", "zset:0"), "ZADD", True),
        (("ZPOPMIN", "zset:0"), "ZADD", False),
    ],
    ids=["stream in place", "hash in place", "whole key", "whole key by scan"],
)
def test_a_flush_in_the_middle_of_a_big_key_takes_nothing_from_its_copy(
    sandbox, server, db, target, write, flushed_before, has_replica
):
    def flush():
        if replica:
            replica.process.send_signal(signal.SIGSTOP)  # so that its stream shows the flush late
            threading.Timer(0.7, replica.process.send_signal, [signal.SIGCONT]).start()
        db.flushall()
        if replica:
            db.zadd("zset:0", {"anew": 1})  # as a busy application would

    replica = sandbox.replica(server) if has_replica else None
    name, key = write[:2]
    db.mset({"a": 1, "b": 2})
    if name == "XADD":
        db.eval("for i = 1, 1200 do redis.call('XADD', KEYS[1], '*', 'f', 'v') end", 1, key)
    else:
        fill(server, ("HSET" if name == "HSET" else "ZADD", key), 1200, lambda number: (number, number))
    if replica:
        await_replicas(server)
    with Proxy(target) as proxy, following(server, proxy) as process:
        await_equal(db, client(target), process)
        proxy.before(flushed_before, flush)
        db.execute_command(*write)
        assert finish(process).code == 1
    assert target.call({"XADD": "XLEN", "HSET": "HLEN", "ZPOPMIN": "ZCARD"}[name], key) >= 1200


def test_a_copy_that_is_too_big_to_remove_goes_in_a_later_run_with_the_flag(server, db, target):
    db.mset({"a": 1, "b": 2})
    db.setrange("big", 33 * 2**20, "x")
    assert copy(server, target, *UNTIL_QUIET).code == 0
    db.delete("big")
    assert "would-stall" in copy(server, target, *UNTIL_QUIET).findings
    assert copy(server, target, *UNTIL_QUIET, "--allow-stall").code == 0
    assert not client(target).exists("big")
