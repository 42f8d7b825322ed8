"""Clean-up on elements that jump in size, on a cache that is nearly full, and on servers that lack commands."""

import json

import pytest

from remedis.keyspace.conditional_script import IfTimeAllows, as_script, script_arguments
from remedis.sandbox.incidents import COUPONS, RANKING, fill, fill_cache, load_incident_a, load_small_keys, send_all
from remedis.server.pacing import MAX_BATCH_BYTES
from tests.support.cleanup import NO_SCRIPTS, archived_items, either_way, load_collections, load_list, numbers, run
from tests.support.cli import invoke
from tests.support.proxy import Proxy
from tests.support.servers import calls, client, snapshot, value_of

MB = 2**20
TINY = 3000
ADD = {
    "list": lambda n, value: ("RPUSH", b"uneven", value),
    "zset": lambda n, value: ("ZADD", b"uneven", n, value),
    "set": lambda n, value: ("SADD", b"uneven", value),
    "hash": lambda n, value: ("HSET", b"uneven", n, value),
    "stream": lambda n, value: ("XADD", b"uneven", f"{n + 1}-0", "v", value),
}


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "saved.ndjson"


def load_uneven(server, kind, big_count, big_size):
    """Tiny elements, and then big ones."""
    send_all(server, (ADD[kind](n, b"%d" % n) for n in range(TINY)))
    big = range(TINY, TINY + big_count)
    send_all(server, (ADD[kind](n, (b"%d:" % n).ljust(big_size, b"x")) for n in big), per_batch=1)


def make_nearly_full(server, share, policy="allkeys-lru"):
    load_small_keys(server, 5000)
    fill_cache(server, share, policy)
    return client(server)


def evicted(db):
    return db.info("stats")["evicted_keys"]


@either_way
@pytest.mark.parametrize(("count", "size", "share"), [(30, MB, 0.8), (500, 50_000, 0.9)], ids=["1 MB", "50 KB"])
@pytest.mark.parametrize("kind", ADD)
def test_archiving_a_jump_in_size_evicts_nothing(sandbox, archive, kind, count, size, share, lines):
    load_uneven(server := sandbox.server(*lines), kind, count, size)
    db = make_nearly_full(server, share)
    outcome = run("delete", server, "--key", "uneven", "--archive", archive, "--duty", 100)
    assert outcome.code == 0, outcome.text
    assert evicted(db) == 0, outcome.text
    assert db.dbsize() == 5000, outcome.text
    assert len(archived_items(archive)) == TINY + count
    if kind != "set":  # a scan cannot part the members of one bucket
        batches = [record for record in map(json.loads, archive.read_bytes().splitlines()) if "items" in record]
        assert all(b["count"] == 1 or len(json.dumps(b["items"])) < 2 * MAX_BATCH_BYTES for b in batches)
    assert ("small-steps" in outcome.findings) == bool(lines) or kind == "hash"


@pytest.mark.parametrize("kind", ["stream", "hash", "set"])
def test_a_check_of_a_jump_in_size_evicts_nothing(server, kind):
    load_uneven(server, kind, 500, 50_000)
    db = make_nearly_full(server, 0.9)
    goal = ("--keep-last", 10) if kind == "stream" else ("--drop-matching", "*")
    planned = run("trim", server, "--key", "uneven", *goal, "--check", "--allow-touch").result["counts"]["elements"]
    assert planned == TINY + (490 if kind == "stream" else 500)
    assert evicted(db) == 0


def test_an_element_that_does_not_fit_in_free_memory_stays(server, archive):
    load_uneven(server, "list", 8, 3 * MB)
    db = make_nearly_full(server, 0.95)
    outcome = run("trim", server, "--key", "uneven", "--keep-last", 1, "--archive", archive)
    assert outcome.code == 1
    assert list(outcome.findings) == ["would-evict"]
    assert evicted(db) == 0
    assert outcome.result["counts"]["elements"] == len(archived_items(archive)) == TINY + 8 - db.llen("uneven")


def test_a_set_whose_members_fit_in_free_memory_only_one_by_one_is_not_scanned(server):
    for number in range(60):
        server.call("SADD", "large", b"%02d" % number * 100_000)
    db = make_nearly_full(server, 0.9)
    outcome = run("trim", server, "--key", "large", "--drop-matching", "*", "--check", "--allow-touch")
    assert "would-evict" in outcome.findings
    assert evicted(db) == 0


@pytest.mark.parametrize("lines", [(), ('rename-command TIME ""',)], ids=["with TIME", "without"])
def test_freeing_stops_when_its_time_is_up(sandbox, lines):
    load_list(server := sandbox.server(*lines), 10_000)
    steps = [IfTimeAllows(("LTRIM", b"log", -length, -1)) for length in range(9990, 0, -10)]
    *replies, length = server.call(*as_script([b"log"], [script_arguments([], [*steps, ("LLEN", b"log")])], 1e-6))[0]
    done = replies.count(b"OK")
    assert 1 <= done < len(steps)
    assert replies[done:] == [None] * (len(steps) - done)
    assert length == 10_000 - 10 * done


def test_big_values_are_compared_outside_lua(server, db, archive):
    db.hset("uneven", mapping={number: bytes(2 * MB) for number in range(6)})
    assert run("delete", server, "--key", "uneven", "--archive", archive).code == 0
    assert calls(server)["hdel"] == 6
    assert calls(server)["exec"] == 6
    assert "eval" not in calls(server)


def test_big_elements_of_a_busy_key_still_go(server, db, archive):
    db.rpush("uneven", *[bytes(MB)] * 3)
    with Proxy(server) as proxy:
        proxy.before("MULTI", lambda: db.lset("uneven", -1, b"busy"), range(1, 1000))
        assert run("trim", proxy, "--key", "uneven", "--keep-last", 1, "--archive", archive).code == 0
    assert db.lrange("uneven", 0, -1) == [b"busy"]
    assert len(archived_items(archive)) == 2


def test_an_element_too_big_to_archive_gently_is_named_beforehand(server, db, archive):
    db.hset("uneven", mapping={**dict.fromkeys(range(59), 1), "huge": bytes(12 * MB)})
    flags = ("--key", "uneven", "--archive", archive)
    for check in (["--check", "--allow-touch"], []):
        refused = run("delete", server, *flags, *check)
        assert refused.code == 1
        assert db.hlen("uneven") == 60
        assert "--allow-stall" in refused.findings["would-stall"]["remedy"]
    assert run("delete", server, *flags, "--allow-stall").code == 0
    assert db.dbsize() == 0
    assert len(archived_items(archive)) == 60


def test_a_few_huge_fields_count_as_a_big_string(server, db):
    for number in range(3):
        db.hset("uneven", number, bytes(15 * MB))
    refused = run("delete", server, "--match", "*")
    assert refused.code == 1
    assert list(refused.findings) == ["would-stall"]
    assert db.hlen("uneven") == 3
    assert run("delete", server, "--match", "*", "--allow-stall").code == 0
    assert db.dbsize() == 0


def test_a_list_of_few_nodes_is_not_freed_at_once(server, db):
    load_uneven(server, "list", 12, 2 * MB)
    assert run("delete", server, "--match", "*").result["counts"]["keys"] == 1
    assert db.dbsize() == 0
    assert "unlink" not in calls(server)


@pytest.mark.parametrize(
    "words",
    [
        ("trim", "--match", "*", "--keep-last", 1),
        ("trim", "--key", "hash", "--drop-matching", "*"),
        ("trim", "--key", "zset", "--drop-below", 9),
        ("delete", "--key", "list", "--key", "set", "--key", "stream"),
        ("delete", "--match", "*", "--method", "chunks", "--min-size", 1),
        ("expire", "--match", "*", "--ttl", "1h"),
    ],
    ids=lambda words: " ".join(map(str, words)),
)
def test_a_check_leaves_idle_times_alone(server, db, words):
    load_collections(server, 1000)
    for key in (keys := db.keys()):
        db.restore(key, 0, db.dump(key), replace=True, idletime=5000)
    outcome = run(words[0], server, *words[1:], "--check")
    assert outcome.result["status"] == "changed"
    assert min(db.object("idletime", key) for key in keys) >= 5000
    if words[0] != "expire":
        assert ("keys-not-read" in outcome.findings) != server.client.keeps_idle_times


@pytest.mark.parametrize("task", [("trim", "--keep-last", 10), ("delete",)], ids=["trim", "delete"])
def test_a_key_that_vanishes_is_counted_as_far_as_it_was_archived(server, db, archive, task):
    load_list(server, 20_000)
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: db.unlink("log"), at=[3])
        outcome = run(task[0], proxy, "--key", "log", *task[1:], "--archive", archive)
    counts = outcome.result["counts"]
    assert 0 < len(archived_items(archive)) == counts.get("elements", counts.get("removed_elements")) < 20_000
    assert outcome.findings["key-vanished"]["severity"] == "warning"
    assert task[0] == "trim" or "keys" not in counts


def test_keys_that_expire_before_the_unlink_are_not_counted(server, db):
    db.mset({"a": 1, "b": 1, "c": 1})
    with Proxy(server) as proxy:
        proxy.before("UNLINK", lambda: db.delete("b"))
        assert run("delete", proxy, "--match", "*").result["counts"]["keys"] == 2


@pytest.mark.parametrize(("key", "write"), [("list", "LTRIM"), ("hash", "HDEL"), ("stream", "XTRIM")])
def test_a_value_that_is_set_during_a_chunked_delete_stays(server, db, key, write):
    load_collections(server, 2000)
    with Proxy(server) as proxy:
        proxy.before(write, lambda: db.set(key, "new"), at=[2])
        outcome = run("delete", proxy, "--key", key, "--method", "chunks")
    assert list(outcome.findings) == ["key-replaced"]
    assert db.get(key) == b"new"
    assert "keys" not in outcome.result["counts"]


@either_way
def test_a_write_that_arrives_late_loses_nothing(sandbox, archive, lines):
    load_list(server := sandbox.server(*lines), 2000)
    with Proxy(server) as proxy:
        late = proxy.hold("LTRIM", at=[2])
        proxy.before("LTRIM", late.release, at=[3])
        assert run("trim", proxy, "--key", "log", "--keep-last", 10, "--archive", archive).code == 0
    assert late.fired
    saved = [item.encode() for item in archived_items(archive)]
    assert saved + client(server).lrange("log", 0, -1) == numbers(0, 2000)


def test_a_write_that_cannot_be_fenced_stops_an_archiving_run(sandbox, archive):
    load_list(server := sandbox.server('rename-command CLIENT ""'), 2000)
    flags = ("--key", "log", "--keep-last", 10, "--archive", archive)
    with Proxy(server) as proxy:
        late = proxy.hold("LTRIM", at=[2])
        stopped = run("trim", proxy, *flags)
        late.release()
    assert stopped.code == 1
    assert "may still arrive" in stopped.result["message"]
    assert run("trim", server, *flags).code == 0
    assert [item.encode() for item in archived_items(archive)] == numbers(0, 1990)


def test_a_stream_with_the_maximal_id_is_trimmed_and_archived(server, db, archive):
    for key in ("a", "b"):
        db.xadd(key, {"n": 1}, "1-1")
        db.xadd(key, {"n": 2}, f"{2**64 - 1}-{2**64 - 1}")
    assert run("trim", server, "--key", "a", "--keep-last", 0).code == 0
    assert db.xlen("a") == 0
    assert run("delete", server, "--key", "b", "--archive", archive).code == 0
    assert db.exists("b") == 0
    assert len(archived_items(archive)) == 2


def test_clean_up_works_on_a_managed_service(sandbox, archive):
    hidden = [f'rename-command {name} ""' for name in ("CONFIG", "MEMORY", "COMMAND", "SLOWLOG")]
    load_collections(server := sandbox.server(*hidden), 2000)
    fill(server, ("RPUSH", b"small"), 5, lambda number: (number,))
    db = client(server)
    before = snapshot(db)
    expired = run("expire", server, "--key", "list", "--ttl", "1h")
    assert expired.code == 0
    assert db.ttl("list") > 0
    assert "sizes-estimated" in expired.findings
    deleted = run("delete", server, "--match", "*", "--min-size", "4kb", "--archive", archive)
    assert deleted.code == 0
    assert db.keys() == [b"small"]
    assert "sizes-estimated" in deleted.findings
    assert run("restore", server, "--archive", archive).code == 0
    assert {key: value_of(db, key) for key in before} == {key: value for key, (value, _) in before.items()}
    assert run("delete", server, "--match", "*").result["counts"]["keys"] == 6
    assert db.dbsize() == 0


@pytest.mark.parametrize(("policy", "warned"), [("volatile-lru", True), ("allkeys-lru", False)])
def test_expire_warns_where_a_ttl_means_eviction(server, policy, warned):
    make_nearly_full(server, 0.92, policy)
    plan = run("expire", server, "--match", "session:*", "--ttl", "1d", "--check")
    assert ("evicted-early" in plan.findings) == warned


def test_without_scripts_an_unarchived_trim_says_that_it_takes_small_steps(sandbox):
    load_list(server := sandbox.server(NO_SCRIPTS), 5000)
    outcome = run("trim", server, "--key", "log", "--keep-last", 10, "--budget", "50ms")
    assert list(outcome.findings) == ["small-steps"]
    assert client(server).lrange("log", 0, -1) == numbers(4990, 5000)


@pytest.mark.slow
def test_incident_a_is_cured_on_a_full_cache_of_uneven_data(sandbox, server, archive):
    load_incident_a(server, scale=0.02)
    db = client(server)
    for number in range(20):
        db.rpush(COUPONS, (b"%d" % number).ljust(MB, b"x"))
        db.zadd(RANKING, {(b"%d" % number).ljust(100_000, b"x"): 5000 + number / 100})
    coupons, top = db.lrange(COUPONS, 0, -1), db.zrange(RANKING, -10_000, -1)
    make_nearly_full(server, 0.97)
    keys, where = db.dbsize(), ("-i", sandbox.inventory(file_access=True, all=[server]), "--yes")
    for words in [
        ("harden",),
        ("trim", "--key", RANKING.decode(), "--keep-highest", 10_000),
        ("delete", "--key", COUPONS.decode(), "--archive", archive),
    ]:
        outcome = invoke(*words, *where)
        assert outcome.code == 0, outcome.text
        assert evicted(db) == 0, outcome.text
    assert db.dbsize() == keys - 1
    assert db.zrange(RANKING, 0, -1) == top
    assert [item.encode() for item in archived_items(archive)] == coupons
    assert db.config_get("lazyfree-lazy-user-del") == {"lazyfree-lazy-user-del": "yes"}
