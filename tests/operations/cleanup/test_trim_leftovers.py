"""The goals of trim for stale tag sets, dead consumer groups and orphaned pending entries."""

import time

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cleanup import either_way, groups_of, run
from tests.support.cli import Dialogue, remedis
from tests.support.proxy import Proxy
from tests.support.servers import await_replicas, client, cluster_client, snapshot


@pytest.fixture(params=["standalone", "cluster"])
def place(request, sandbox):
    if request.param == "cluster":
        nodes = sandbox.cluster()
        return nodes[0], cluster_client(nodes)
    return (server := sandbox.server()), client(server)


@pytest.mark.slow
def test_members_whose_key_is_gone_go_and_come_back(place, tmp_path):
    server, db = place
    db.sadd("tag:set", *range(700))
    db.zadd("tag:zset", {number: number / 3 for number in range(700)})
    db.hset("tag:hash", mapping=dict.fromkeys(range(700), "v"))
    for number in range(0, 700, 7):
        db.set(f"item:{number}", 1)
    before, flags = snapshot(db), ["--match", "tag:*", "--drop-missing", "item:*"]
    plan = run("trim", server, *flags, "--check", "--allow-touch").result
    done = run("trim", server, *flags, "--archive", tmp_path / "f")
    assert plan["counts"]["elements"] == done.result["counts"]["elements"] == 1800
    assert db.smembers("tag:set") == set(db.zrange("tag:zset", 0, -1)) == {b"%d" % n for n in range(0, 700, 7)}
    assert run("undo", server, done.json["run"]).code == 0
    assert snapshot(db) == before


def test_a_template_that_fits_no_member_is_refused(server, db):
    db.sadd("tag", 1, 2)
    db.set("item:1", 1)
    outcome = run("trim", server, "--key", "tag", "--drop-missing", "items:*")
    assert outcome.code == 1
    assert "no-member-has-key" in outcome.findings
    assert db.scard("tag") == 2


@pytest.mark.parametrize("route", ["yes", "prompt", "saved plan"])
def test_each_key_must_have_a_member_whose_key_exists(server, db, tmp_path, route):
    db.sadd("idx:items", 1, 2)
    db.sadd("idx:users", "ann", "bob")
    db.set("item:1", 1)
    words = ["trim", "--url", server.url, "--match", "idx:*", "--drop-missing", "item:*"]
    if route == "saved plan":
        remedis(*words, "--save-plan", tmp_path / "plan")
        words = ["apply", tmp_path / "plan", "--url", server.url]
    outcome = Dialogue(*words).answer("y") if route == "prompt" else remedis(*words, "--yes")
    assert db.smembers("idx:users") == {b"ann", b"bob"}
    assert db.smembers("idx:items") == {b"1"}
    assert outcome.code == 1


def test_a_key_whose_last_item_went_after_the_plan_stays(server, db, tmp_path):
    db.sadd("idx", 1, 2)
    db.set("item:1", 1)
    run(
        "trim",
        server,
        "--key",
        "idx",
        "--drop-missing",
        "item:*",
        "--allow-touch",
        "--check",
        "--save-plan",
        tmp_path / "plan",
    )
    db.delete("item:1")
    assert remedis("apply", tmp_path / "plan", "--url", server.url, "--yes").code == 1
    assert db.scard("idx") == 2


@either_way
def test_a_member_whose_key_appears_just_before_the_write_stays(sandbox, lines):
    db = client(server := sandbox.server(*lines))
    db.zadd("tag", {1: 1, 2: 2.5, 3: 3})
    db.set("item:1", 1)
    with Proxy(server) as proxy:
        proxy.before("ZREM", lambda: db.set("item:2", 1))
        assert run("trim", proxy, "--key", "tag", "--drop-missing", "item:*").result["counts"]["elements"] == 1
    assert db.zrange("tag", 0, -1, withscores=True) == [(b"1", 1), (b"2", 2.5)]


def load_stream(db, entries=900):
    for number in range(1, entries + 1):
        db.xadd("events", {"n": number}, f"{number}-0")
    for group in ("dead", "live"):
        db.xgroup_create("events", group, 0)
        db.xreadgroup(group, "worker", {"events": ">"}, count=entries - 100)


def test_a_group_goes_and_comes_back_with_its_pending_entries(place, tmp_path):
    server, db = place
    load_stream(db)
    before, flags = groups_of(db, "events"), ["--key", "events", "--drop-group", "dead"]
    plan = run("trim", server, *flags, "--check", "--allow-touch").result["counts"]
    done = run("trim", server, *flags, "--archive", tmp_path / "f")
    assert [(c["groups"], c["elements"]) for c in (plan, done.result["counts"])] == [(1, 800)] * 2
    assert groups_of(db, "events") == {b"live": before[b"live"]}
    assert db.xlen("events") == 900
    assert run("undo", server, done.json["run"]).code == 0
    assert groups_of(db, "events") == before
    assert run("undo", server, done.json["run"]).result["status"] == "ok"


def test_only_a_group_that_nobody_reads_is_idle(server, db):
    load_stream(db)
    db.xgroup_create("events", "caught-up", "$")
    db.xreadgroup("caught-up", "poller", {"events": ">"})
    time.sleep(3.1)
    db.xreadgroup("caught-up", "poller", {"events": ">"})
    db.xreadgroup("live", "worker", {"events": ">"}, count=1)
    assert run("trim", server, "--key", "events", "--drop-groups-idle", "3s").result["counts"]["groups"] == 1
    assert groups_of(db, "events").keys() == {b"live", b"caught-up"}


def test_a_group_whose_worker_is_blocked_stays(server, db):
    load_stream(db, 101)
    db.xreadgroup("live", "worker", {"events": ">"})
    worker = db.connection_pool.get_connection()
    worker.send_command("XREADGROUP", "GROUP", "live", "worker", "BLOCK", 0, "STREAMS", "events", ">")
    wait_until(lambda: db.info("clients")["blocked_clients"], "the worker waits")
    time.sleep(1.1)
    before = groups_of(db, "events")
    assert "dead-group" not in [
        finding["code"]
        for finding in remedis("doctor", "--url", server.url, "--json", "--since", "1s", "--sample-for", "50ms").result[
            "findings"
        ]
        if "live" in finding["message"]
    ]
    outcome = run("trim", server, "--key", "events", "--drop-groups-idle", "1s")
    assert groups_of(db, "events") == {b"live": before[b"live"]}
    assert "idle-unknown" in outcome.findings


def test_a_group_whose_reads_only_the_former_primary_saw_stays(sandbox, server, db):
    replica = sandbox.replica(server)
    promoted = client(replica)
    db.xadd("events", {"n": 1})
    db.xgroup_create("events", "nightly", "0")
    db.xreadgroup("nightly", "worker", {"events": ">"})
    await_replicas(server)
    wait_until(lambda: promoted.xinfo_consumers("events", "nightly")[0]["idle"] > 1000, "the group looks idle")
    db.xreadgroup("nightly", "worker", {"events": ">"})  # it finds nothing, so no replica hears of it
    server.stop()
    replica.call("REPLICAOF", "NO", "ONE")
    outcome = run("trim", replica, "--key", "events", "--drop-groups-idle", "1s")
    assert groups_of(promoted, "events").keys() == {b"nightly"}
    assert "idle-unknown" in outcome.findings


def test_only_pending_entries_without_a_message_go(place, tmp_path):
    server, db = place
    load_stream(db)
    db.xtrim("events", 400, approximate=False)
    db.xdel("events", "700-0")
    flags = ["--match", "*", "--drop-orphans"]
    plan = run("trim", server, *flags, "--check", "--allow-touch").result
    done = run("trim", server, *flags, "--archive", tmp_path / "f")
    assert plan["counts"]["elements"] == done.result["counts"]["elements"] == 2 * 501
    assert [db.xpending("events", group)["pending"] for group in ("dead", "live")] == [299, 299]
    assert run("trim", server, *flags).result["status"] == "ok"
    assert "messages are gone" in run("undo", server, done.json["run"]).findings["stream-state-lost"]["message"]


@pytest.mark.parametrize("word", ["XACK", "DESTROY"])
@pytest.mark.parametrize("cut", ["cut_before", "cut_after"])
def test_a_lost_reply_loses_no_pending_entry(server, db, tmp_path, word, cut):
    load_stream(db)
    before = groups_of(db, "events")
    with Proxy(server) as proxy:
        getattr(proxy, cut)(word)
        done = run("trim", proxy, "--key", "events", "--drop-group", "dead", "--archive", tmp_path / "f")
    assert done.result["counts"]["groups"] == 1
    assert done.result["counts"]["elements"] == 800
    assert run("undo", server, done.json["run"]).code == 0
    assert groups_of(db, "events") == before
