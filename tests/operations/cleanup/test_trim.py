import time

import pytest

from remedis.sandbox.incidents import fill
from tests.support.cleanup import without_bytes
from tests.support.cli import remedis
from tests.support.servers import calls, client, cluster_client, snapshot

SIZE = 5000
DAY_MS = 86_400_000


@pytest.fixture
def trim(server):
    return lambda *flags: remedis("trim", "--url", server.url, "--yes", "--json", *flags)


def numbers(start, stop):
    return [b"%d" % number for number in range(start, stop)]


@pytest.mark.parametrize(
    ("flag", "keep", "left"),
    [
        ("--keep-first", 900, numbers(0, 900)),
        ("--keep-last", 900, numbers(SIZE - 900, SIZE)),
        ("--keep-first", 0, []),
        ("--keep-last", 0, []),
        ("--keep-last", 1, numbers(SIZE - 1, SIZE)),
    ],
)
def test_a_list_keeps_exactly_its_end(trim, server, db, flag, keep, left):
    db.rpush("log", *range(SIZE))
    result = trim("--key", "log", flag, keep).result
    assert db.lrange("log", 0, -1) == left
    assert result["changes"] == [{"subject": "log", "before": SIZE, "after": keep, "unit": "elements"}]
    assert calls(server)["ltrim"] > 3


@pytest.mark.parametrize(
    ("flag", "value", "left"),
    [
        ("--keep-highest", 10, numbers(SIZE - 10, SIZE)),
        ("--keep-lowest", 10, numbers(0, 10)),
        ("--keep-highest", 0, []),
        ("--keep-lowest", 0, []),
        ("--drop-below", 4000, numbers(4100, SIZE)),
        ("--drop-below", -50.5, numbers(50, SIZE)),
    ],
)
def test_a_sorted_set_keeps_exactly_its_goal(trim, db, flag, value, left):
    db.zadd("rank", {number: number - 100 for number in range(SIZE)})
    assert trim("--key", "rank", flag, value).result["counts"]["elements"] == SIZE - len(left)
    assert db.zrange("rank", 0, -1) == left


@pytest.mark.parametrize("lines", [[], ['rename-command EVAL ""']], ids=["scripts", "no scripts"])
def test_members_that_share_one_score_go_in_batches(sandbox, lines):
    server = sandbox.server(*lines)
    fill(server, ("ZADD", b"rank"), 20_000, lambda number: (0 if number < 19_990 else 5, number))
    assert remedis("trim", "--url", server.url, "--yes", "--key", "rank", "--drop-below", 5).code == 0
    assert client(server).zrange("rank", 0, -1) == numbers(19_990, 20_000)
    assert calls(server)["zremrangebyrank"] >= 5


def test_drop_matching_serves_hashes_sets_and_sorted_sets(trim, db):
    names = [f"{kind}:{number}" for number in range(2000) for kind in ("tmp", "keep")]
    db.hset("c:hash", mapping=dict.fromkeys(names, 1))
    db.sadd("c:set", *names)
    db.zadd("c:zset", dict.fromkeys(names, 1))
    db.rpush("c:list", *names)
    plan = trim("--match", "c:*", "--drop-matching", "tmp:*", "--check", "--allow-touch").result
    done = trim("--match", "c:*", "--drop-matching", "tmp:*").result
    kept = {name.encode() for name in names if name.startswith("keep")}
    assert set(db.hkeys("c:hash")) == db.smembers("c:set") == set(db.zrange("c:zset", 0, -1)) == kept
    assert db.llen("c:list") == 4000
    assert (
        without_bytes(plan["counts"])
        == without_bytes(done["counts"])
        == {"matched_keys": 3, "skipped_keys": 1, "keys": 3, "elements": 6000}
    )


def test_a_named_key_of_the_wrong_type_stops_the_run_and_names_the_right_flag(trim, db):
    db.rpush("log", *range(10))
    db.zadd("rank", {"a": 1, "b": 2})
    before = snapshot(db)
    outcome = trim("--key", "log", "--key", "rank", "--keep-first", 1)
    assert outcome.code == 1
    assert "rank is a sorted set" in outcome.result["message"]
    assert "--keep-highest" in outcome.result["message"]
    assert snapshot(db) == before


def test_a_key_is_literal_and_may_be_binary(trim, db):
    for key in (b"a*", b"ab", b"a\xff\n"):
        db.rpush(key, 1, 2, 3)
    changes = trim("--key", "a*", "--key", r'"a\xff\n"', "--keep-first", 1).result["changes"]
    assert [change["subject"] for change in changes] == ["a*", r'"a\xff\n"']
    assert [db.llen(key) for key in (b"a*", b"ab", b"a\xff\n")] == [1, 3, 1]


def test_many_small_keys_share_their_round_trips(trim, server, db):
    server.client.pipeline([("RPUSH", b"l:%d" % number, *range(5)) for number in range(3000)])
    db.config_resetstat()
    result = trim("--match", "l:*", "--keep-last", 2, "--budget", "20ms").result
    assert result["counts"]["keys"] == 3000
    assert len(result["changes"]) == 1000
    assert result["changes_omitted"] == 2000
    assert db.lrange("l:2999", 0, -1) == [b"3", b"4"]
    assert calls(server)["time"] < 2000  # two for each batch


def test_the_database_comes_from_the_flag_or_the_url(server):
    for number in (0, 3, 4):
        client(server, number).rpush("log", 1, 2, 3)
    goal = ("--yes", "--key", "log", "--keep-first", 1)
    assert remedis("trim", "--url", server.url, "--db", 3, *goal).code == 0
    assert remedis("trim", "--url", f"{server.url}/4", *goal).code == 0
    assert remedis("trim", "--url", f"{server.url}/4", "--db", 0, *goal).code == 2
    assert "no database 99" in remedis("trim", "--url", server.url, "--db", 99, *goal).text
    assert [client(server, number).llen("log") for number in (0, 3, 4)] == [3, 1, 1]


def test_a_cluster_is_trimmed_once_through_any_member(sandbox, cluster):
    everything = cluster_client(cluster)
    for number in range(30):
        everything.rpush(f"l:{number}", *range(50))
    assert remedis("trim", "--url", cluster[1].url, "--yes", "--match", "l:*", "--keep-first", 20).code == 0
    assert {everything.llen(f"l:{number}") for number in range(30)} == {20}
    outcome = remedis(
        "trim", "-i", sandbox.inventory(all=cluster), "--yes", "--json", "--match", "l:*", "--keep-first", 5
    )
    assert [result["status"] for result in outcome.json["results"]] == ["changed", "skipped", "skipped"]
    assert outcome.result["counts"]["elements"] == 30 * 15


def test_a_replica_leads_to_its_primary(sandbox, server, db):
    replica = sandbox.replica(server)
    db.rpush("log", *range(100))
    assert remedis("trim", "--url", replica.url, "--yes", "--key", "log", "--keep-first", 5).code == 0
    assert db.llen("log") == 5


@pytest.fixture
def events(server):
    """One entry a day for the last 1,000 days, oldest first."""
    now = int(time.time() * 1000)
    ids = [b"%d-0" % (now - age * DAY_MS + DAY_MS // 2) for age in range(1000, 0, -1)]
    server.client.pipeline([("XADD", b"events", entry_id, "n", 1) for entry_id in ids])
    return ids


@pytest.mark.parametrize("goal", [("--keep-last", 30), ("--older-than", "30d")])
def test_a_stream_keeps_its_newest_entries(trim, db, events, goal):
    assert trim("--key", "events", *goal, "--check", "--allow-touch").result["counts"]["elements"] == 970
    assert trim("--key", "events", *goal).result["counts"]["elements"] == 970
    assert [entry_id for entry_id, _ in db.xrange("events")] == events[-30:]


def test_a_stream_keeps_what_a_group_still_needs_and_names_the_group(trim, db, events):
    db.xgroup_create("events", "audit", events[599])
    db.xgroup_create("events", "billing", 0)
    db.xreadgroup("billing", "worker", {"events": ">"}, count=800)
    db.xack("events", "billing", *events[:400], *events[401:800])
    held = trim("--key", "events", "--keep-last", 1).findings["held-by-group"]
    assert db.xrange("events", count=1)[0][0] == events[400]
    assert "billing has not acknowledged" in held["message"]
    db.xack("events", "billing", events[400])
    held = trim("--key", "events", "--keep-last", 1).findings["held-by-group"]
    assert db.xrange("events", count=1)[0][0] == events[600]
    assert "audit has not read" in held["message"]


@pytest.mark.parametrize(("unit", "other", "factor"), [("s", "ms", 1), ("ms", "s", 1000)])
def test_scores_are_times_only_in_their_own_unit(trim, db, unit, other, factor):
    db.zadd("seen", {age: (time.time() - age * 86_400 - 60) * factor for age in range(100)})
    assert "--score-unit" in trim("--key", "seen", "--older-than", "30d").result["message"]
    refused = trim("--key", "seen", "--older-than", "30d", "--score-unit", other)
    assert refused.code == 1
    assert db.zcard("seen") == 100
    assert f"--score-unit {unit}" in refused.result["message"]
    assert trim("--key", "seen", "--older-than", "30d", "--score-unit", unit).code == 0
    assert sorted(map(int, db.zrange("seen", 0, -1))) == list(range(30))


def test_sorted_sets_that_lack_a_score_unit_are_named_as_skipped(trim, db):
    db.zadd("seen", {"a": 1})
    assert trim("--match", "*", "--older-than", "1d").findings["score-unit"]["severity"] == "warning"
    assert db.zcard("seen") == 1


def test_a_leaderboard_is_not_taken_for_times(trim, db):
    db.zadd("rank", {"a": 10, "b": 2000})
    assert trim("--match", "*", "--older-than", "1d", "--score-unit", "s").code == 1
    assert db.zcard("rank") == 2


@pytest.mark.parametrize("entry_id", ["1-0", "0-1", "1790000000-0"])
def test_a_stream_whose_ids_are_no_times_is_not_trimmed_by_age(trim, db, entry_id):
    db.xadd("events", {"a": 1}, id=entry_id)
    assert trim("--key", "events", "--older-than", "30d").code == 1
    assert db.xlen("events") == 1


def test_a_date_in_digits_does_not_pass_for_milliseconds(trim, db):
    db.zadd("seen", {"a": 202612310828})
    assert trim("--key", "seen", "--older-than", "30d", "--score-unit", "ms").code == 1
    assert db.zcard("seen") == 1
