"""The dual-write protocol step by step, following a stream, carrying back, and more shapes."""

import json
import time
from zlib import crc32

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.operations.data.split.json_objects import bare_members, members_of, object_of
from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, remedis, start
from tests.support.servers import await_replicas, calls, client
from tests.support.split import LAYOUTS, RETIRED, SOURCE, begin, both, expected, load, splitter, targets

DUAL = ["--deploy", "dual-write"]


@pytest.fixture
def split(server):
    load(server, 300)
    return splitter("--url", server.url)


@pytest.mark.slow
def test_the_source_wins_until_verify_hands_over_and_never_after(split, db):
    db.set("u:0:a", "was there before")
    assert split("copy", *DUAL, *begin("string")).findings["conflict"]["subject"] == "u:0:a"
    assert split("copy").code == 0
    assert db.get("u:0:a") == b"was there before"
    assert "must have passed" in split("cutover").result["message"]
    both(db, "1:a", "dual")
    both(db, "2:a", "dual")
    db.hset(SOURCE, "2:a", "old code")
    db.set("u:3:a", "stray")
    assert split("verify").code == 3
    split("copy", "--prefer", "source")
    assert targets(db) == expected("string", db.hgetall(SOURCE))
    assert "handed over:" in split("verify").result["message"]
    both(db, "1:a", "older")
    db.set("u:1:a", "newer")
    both(db, "new", "x")
    db.delete("u:new")
    after = targets(db)
    assert [split(phase).code for phase in ("copy", "follow", "verify", "cutover", "cleanup")] == [1, 1, 0, 0, 0]
    assert targets(db) == after


@pytest.mark.parametrize("of", ["key", "field", None])
def test_the_hand_over_says_that_ttls_are_renewed_no_more(split, server, db, of):
    if of == "key":
        db.expire(SOURCE, 10**6)
    elif of == "field":
        if server.call("COMMAND", "INFO", "HEXPIRE") == [None]:
            pytest.skip("this server has no TTLs on fields")
        server.call("HEXPIRE", SOURCE, 10**6, "FIELDS", 1, "2:a")
    split("copy", *DUAL, *begin("string"))
    both(db, "1:a", "dual")
    outcome = split("verify")
    assert "handed over:" in outcome.result["message"]
    assert ("targets-expire" in outcome.findings) == bool(of)


def test_a_verify_before_any_dual_write_hands_nothing_over(split, db):
    split("copy", *DUAL, *begin("string"))
    assert "no-dual-write" in split("verify").findings
    both(db, "1:a", "older")
    db.set("u:1:a", "newer, or is it")
    assert "conflict" in split("copy").findings
    assert db.get("u:1:a") == b"newer, or is it"
    db.hset(SOURCE, "2:a", "old code is at work")
    split("copy")
    split("copy")
    assert targets(db) == expected("string", db.hgetall(SOURCE))


def test_a_write_of_old_code_after_the_handover_blocks_the_cutover(split, db):
    split("copy", *DUAL, *begin("string"))
    both(db, "1:a", "dual")
    split("verify")
    db.hset(SOURCE, "2:a", "old code")
    assert split("cutover").code == 1
    assert split("cutover", "--prefer", "source").code == 0
    assert db.get("u:2:a") == b"old code"


def test_without_a_hand_over_a_new_field_of_old_code_blocks_the_cutover(split, db):
    split("copy", *DUAL, *begin("string"))
    split("verify")
    db.hset(SOURCE, "new", "old code")
    assert split("cutover").code == 1
    assert split("cutover", "--prefer", "source").code == 0
    assert db.get("u:new") == b"old code"


def test_the_cleanup_saves_the_fields_that_have_no_target(split, server, db, state_dir):
    split("copy", *DUAL, *begin("string"))
    both(db, "1:a", "dual")
    split("verify")
    db.hset(SOURCE, "new", "old code")
    split("cutover")
    finding = split("cleanup").findings["last-copies-saved"]
    (archive,) = state_dir.glob("split/*.ndjson")
    assert str(archive) in finding["message"]
    assert remedis("restore", "--url", server.url, "--archive", archive, "--yes").code == 0
    assert db.hgetall(RETIRED) == {b"new": b"old code"}


def test_the_plan_of_a_switch_says_that_all_writers_must_change_at_once(split):
    assert "at once" in split("copy", *begin("json"), "--check").findings["switch-at-once"]["message"]


class TestStream:
    @pytest.fixture
    def replica(self, sandbox, server):
        return sandbox.replica(server)

    @pytest.fixture
    def follow(self, server, replica, split, db):
        processes = []

        def follow():
            words = ["--url", server.url, "--key", SOURCE, "--phase", "follow", "--follow-by", "stream", "--json"]
            processes.append(start("split", *words, *begin("string")))
            return processes[-1]

        yield follow
        for process in processes:
            process.kill()
            process.communicate()

    def caught_up(self, db):
        wait_until(lambda: targets(db) == expected("string", db.hgetall(SOURCE)), "follow has caught up")

    @pytest.mark.slow
    def test_it_goes_on_from_its_offset_with_no_scan_and_no_fork(self, server, replica, db, follow, split):
        process = follow()
        self.caught_up(db)
        db.hincrbyfloat(SOURCE, "float", 1.5)
        db.hdel(SOURCE, "0:a")
        client(server, 1).hset(SOURCE, "other db", 1)
        db.eval("redis.call('HSET', KEYS[1], 'script', 1)", 1, SOURCE)
        self.caught_up(db)
        assert db.info("replication")["connected_slaves"] == 1
        assert split("status").result["tables"]["status"][0]["follow"] == "stream"
        process.kill()
        process.communicate()
        server.call("CONFIG", "RESETSTAT")
        db.hset(SOURCE, "while away", 1)
        follow()
        self.caught_up(db)
        assert "hscan" not in calls(server)
        assert client(replica).info("stats")["sync_full"] == 0

    @pytest.mark.slow
    def test_after_a_gap_it_makes_one_pass(self, server, replica, db, follow):
        process = follow()
        self.caught_up(db)
        process.terminate()
        assert finish(process).code == 143
        db.hset(SOURCE, "while away", 1)
        for _ in range(40):
            db.set("filler", "x" * 2**19)
        await_replicas(server)
        follow()
        self.caught_up(db)
        assert client(replica).info("stats")["sync_full"] == 0

    @pytest.mark.slow
    def test_a_ttl_on_the_source_reaches_every_target(self, db, follow):
        follow()
        self.caught_up(db)
        db.expire(SOURCE, 5000)
        wait_until(lambda: all(db.ttl(key) > 0 for key in db.scan_iter("u:*", 1000)), "each has the TTL")

    @pytest.mark.slow
    def test_it_scans_when_the_replica_dies(self, replica, db, follow):
        process = follow()
        self.caught_up(db)
        replica.stop()
        db.hset(SOURCE, "afterwards", 1)
        self.caught_up(db)
        process.terminate()
        assert "following-by-scan" in finish(process).findings


def test_without_a_replica_it_scans_and_says_so(split, db):
    assert "no healthy replica" in split("follow", *begin("string"), "--follow-by", "stream").result["message"]
    assert "following-by-scan" in split("follow", *begin("string"), "--max-runtime", "1s").findings
    assert db.info("stats")["sync_full"] == 0


@pytest.mark.slow
def test_status_says_who_uses_the_source_and_what_is_next(split, server, db):
    assert "--layout json --deploy dual-write" in split("status").findings["next-step"]["remedy"]
    split("copy", *DUAL, *begin("string"))
    process = start("split", "--url", server.url, "--key", SOURCE, "--phase", "status", "--json")
    while process.poll() is None:
        db.hget(SOURCE, "1:a")
        time.sleep(0.01)
    outcome = finish(process)
    (status,) = outcome.result["tables"]["status"]
    assert status["stage"] == "copied"
    assert status["source_reads"] > 0
    assert status["source_writes"] == 0
    assert "--phase follow" in outcome.findings["next-step"]["remedy"]


def test_a_reader_by_hgetex_holds_up_the_cutover(split, server, db):
    if server.call("COMMAND", "INFO", "HGETEX") == [None]:
        pytest.skip("this server has no HGETEX")
    split("copy", *DUAL, *begin("string"))
    both(db, "1:a", "dual")
    split("verify")
    process = start("split", "--url", server.url, "--key", SOURCE, "--phase", "cutover", "--yes", "--json")
    while process.poll() is None:
        server.call("HGETEX", SOURCE, "FIELDS", 1, "1:a")
        time.sleep(0.01)
    assert "moves the reads" in finish(process).result["message"]
    assert db.exists(SOURCE)


def test_a_cutover_that_prefers_the_targets_still_names_the_readers(split, server, db):
    split("copy", *DUAL, *begin("string"))
    both(db, "1:a", "dual")
    split("verify")
    words = ["--url", server.url, "--key", SOURCE, "--phase", "cutover", "--quiet-for", "100ms", "--prefer", "target"]
    process = start("split", *words, "--yes", "--json")
    while process.poll() is None:
        db.hget(SOURCE, "1:a")
        time.sleep(0.01)
    assert "source-in-use" in finish(process).findings


@pytest.mark.parametrize(
    "read",
    [("GEOPOS", SOURCE, "a"), ("ZINTERSTORE", "out", 2, "other", SOURCE), ("ZUNION", 1, SOURCE)],
    ids=lambda read: read[0],
)
def test_a_cutover_sees_the_readers_of_a_sorted_set(split, server, db, read):
    db.delete(SOURCE)
    db.zadd(SOURCE, {"a": 1})
    split("copy", *DUAL, *begin("buckets"))
    split("verify")
    process = start("split", "--url", server.url, "--key", SOURCE, "--phase", "cutover", "--quiet-for", "50ms", "--yes")
    while process.poll() is None:
        db.execute_command(*read)
        time.sleep(0.01)
    assert "Finish the deploy that moves the reads" in " ".join(finish(process).text.split())


def test_a_carry_back_says_which_fields_it_deletes(split, db):
    split("copy", *begin("string"))
    split("cutover")
    db.delete("u:1:a")
    assert (
        "loses 1 field"
        in split("rollback", "--carry-back", "--check", "--allow-touch").findings["targets-gone"]["message"]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rollback_carries_later_changes_back(split, server, db, layout):
    split("copy", *begin(layout))
    split("cutover")
    wanted = db.hgetall("{user:cache}:remedis-retired") | {b"1:a": b'{"n":7,"v":"8"}', b"999:z": b'{"n":1,"v":"new"}'}
    del wanted[b"2:b"]
    db.delete(*targets(db))
    for key, value in expected(layout, wanted).items():
        db.hset(key, mapping=value) if isinstance(value, dict) else db.set(key, value)
    assert split("rollback", "--carry-back", "--check", "--allow-touch").result["counts"]["carried_back"] == 3
    assert split("rollback", "--carry-back").result["counts"]["carried_back"] == 3
    assert db.hgetall(SOURCE) == wanted
    assert split("rollback", "--carry-back").result["status"] == "ok"


def test_a_conflict_on_the_way_back_shows_both_values(split, db):
    split("copy", *begin("string"))
    split("cutover")
    split("rollback")
    db.hset(SOURCE, "1:a", "from old code")
    db.set("u:1:a", "from new code")
    outcome = split("rollback", "--carry-back")
    assert outcome.code == 1
    assert db.hget(SOURCE, "1:a") == b"from old code"
    assert "has from old code, and its target has from new code" in outcome.findings["conflict"]["message"]
    db.delete(*list(targets(db))[:200])
    assert "are gone" in split("rollback", "--carry-back").result["message"]
    assert db.hlen(SOURCE) == 300


def test_after_the_handover_the_targets_win_on_the_way_back(split, db):
    split("copy", *DUAL, *begin("string"))
    both(db, "1:a", "dual")
    split("verify")
    both(db, "1:a", "older")
    db.set("u:1:a", "newer")
    both(db, "new", "x")
    db.delete("u:new")
    assert split("rollback", "--carry-back").code == 0
    assert db.hmget(SOURCE, "1:a", "new") == [b"newer", None]


@pytest.mark.parametrize("kind", ["set", "zset"])
def test_sets_and_sorted_sets_split_by_buckets(server, db, kind):
    def add(key, members):
        db.sadd(key, *members) if kind == "set" else db.zadd(key, members)

    def read(key):
        return dict.fromkeys(db.smembers(key)) if kind == "set" else dict(db.zrange(key, 0, -1, withscores=True))

    split = splitter("--url", server.url)
    add(SOURCE, {b"m%d" % number: number / 3 for number in range(1000)} | {b"\xff": float("inf")})
    assert "only --layout buckets" in split("copy", *begin("string")).result["message"]
    assert split("copy", *begin("buckets")).result["counts"]["created"] == 1001
    add(SOURCE, {b"m1": 5.5, b"new": 1})
    db.srem(SOURCE, "m2") if kind == "set" else db.zrem(SOURCE, "m2")
    source = read(SOURCE)
    assert [split(phase).code for phase in ("cutover", "cleanup")] == [0, 0]
    assert [read(f"u:{n}") for n in range(7)] == [
        {m: s for m, s in source.items() if crc32(m) % 7 == n} for n in range(7)
    ]


@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [
        ("{n}", '{{"a":{n}}}', "--layout json"),
        ("{third}.{name}", "x" * 100, "--layout prefix --separator ."),
        ("{n}", "{n}", "--layout buckets --buckets 30"),
        ("{n}", "x" * 100, "--layout string"),
    ],
)
def test_the_advice_fits_the_fields(server, db, field, value, advice):
    words = [{"n": n, "third": n // 3, "name": "abc"[n % 3]} for n in range(3000)]
    db.hset(SOURCE, mapping={field.format(**each): value.format(**each) for each in words})
    outcome = remedis("split", "--url", server.url, "--key", SOURCE, "--check", "--allow-touch", "--json")
    assert advice in outcome.findings["next-step"]["remedy"]


values = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3))


@given(st.dictionaries(st.text(), values, min_size=1, max_size=5))
def test_an_object_comes_back_from_its_hash_as_it_was(members):
    value = json.dumps(members).encode()
    assert json.loads(object_of(members_of(value), bare_members(value))) == members


@pytest.mark.parametrize("flags", [[], ["--carry-back"]])
def test_a_target_whose_ttl_was_renewed_survives_the_way_back(split, db, flags):
    db.expire(SOURCE, 3600)
    split("copy", *begin("string"))
    split("cutover")
    db.expire("u:1:a", 86_400)
    db.persist("u:2:a")
    assert "2 targets" in split("rollback", *flags).findings["ttl-not-carried"]["message"]
    assert "targets-renewed" in split("cleanup").findings
    assert sorted(db.keys("u:*")) == [b"u:1:a", b"u:2:a"]


def test_targets_go_once_old_code_has_renewed_the_source(split, db):
    db.expire(SOURCE, 3600)
    split("copy", *begin("string"))
    split("cutover")
    db.expire("u:1:a", 86_400)
    split("rollback")
    db.persist(SOURCE)
    assert split("cleanup").code == 0
    assert db.keys("u:*") == []


@pytest.mark.parametrize("layout", ["string", "prefix"])
def test_a_value_that_is_carried_back_keeps_its_ttl(server, split, db, layout):
    if not server.client.offers("hpexpireat"):
        pytest.skip("needs TTLs for fields")
    split("copy", *begin(layout))
    split("cutover")
    if layout == "string":
        db.set("u:1:a", "token", ex=9000)
    else:
        db.hset("u:1", "a", "token")
        db.hexpire("u:1", 9000, "a")
    assert "ttl-not-carried" not in split("rollback", "--carry-back").findings
    assert 8000 < db.httl(SOURCE, "1:a")[0] <= 9000
