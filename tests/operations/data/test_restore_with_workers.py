"""Restoring a queue whose workers are running."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from remedis.keyspace.cluster import slot_of
from tests.support.cleanup import groups_of, load_list, numbers, run
from tests.support.proxy import Proxy
from tests.support.servers import client

QUEUE = b"{b}jobs"  # on the first of two primaries


def move_empty_slot(source, target, *, finish, slot=1):
    source_id, target_id = (node.call("CLUSTER", "MYID") for node in (source, target))
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    for node in (target, source) if finish else ():
        node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)


def take_jobs(server):
    worker = redis.Redis.from_url(server.url, protocol=2, socket_timeout=None)
    return list(iter(lambda: worker.blpop(QUEUE, 120)[1], b"stop"))


def test_a_group_that_a_worker_makes_meanwhile_gets_its_archived_place(server, db, tmp_path):
    for number in range(1, 10):
        db.xadd("events", {"n": number}, id=f"{number}-0")
    db.xgroup_create("events", "workers", "5-0")
    run("delete", server, "--key", "events", "--archive", tmp_path / "f")
    with Proxy(server) as proxy:
        rule = proxy.before("XSETID", lambda: db.xgroup_create("events", "workers", "$"))
        outcome = run("restore", proxy, "--archive", tmp_path / "f")
    assert rule.fired
    assert outcome.code == 0
    assert groups_of(db, "events") == {b"workers": (b"5-0", [])}


def test_no_second_restore_is_advised_for_jobs_that_a_worker_has_taken(server, db, tmp_path):
    load_list(server, 400, b"jobs")
    run("delete", server, "--key", "jobs", "--archive", tmp_path / "f")
    with Proxy(server) as proxy:
        proxy.before("LPUSH", lambda: db.lpop("jobs"), at=[2])
        outcome = run("restore", proxy, "--archive", tmp_path / "f")
    message = outcome.findings["changed-meanwhile"]["message"]
    assert "run again" not in message
    assert "out of order" in message


@pytest.mark.parametrize("route", ["archive", "dump"])
def test_an_open_slot_gives_a_worker_no_job_twice(sandbox, tmp_path, route):
    first, second = sandbox.cluster(primaries=2)
    load_list(first, 3, QUEUE)
    first.call("SAVE")
    run("delete", first, "--key", QUEUE.decode(), "--archive", tmp_path / "f")
    move_empty_slot(first, second, finish=False)
    flags = ("--archive", tmp_path / "f") if route == "archive" else ("--rdb", first.folder / "dump.rdb")
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(take_jobs, first)
        outcome = run("restore", first, *flags)
        first.call("RPUSH", QUEUE, "stop")
    assert taken.result() == numbers(0, 3)
    assert outcome.code == 0
    assert outcome.result["message"] == "restored 1 key"


def test_an_undo_into_an_open_slot_counts_each_key_once(sandbox, tmp_path):
    first, second = sandbox.cluster(primaries=2)
    client(first).mset({f"{{b}}{number}": 1 for number in range(99)})
    load_list(first, 3000, QUEUE)
    run_id = run("delete", first, "--match", "*", "--archive", tmp_path / "f").json["run"]
    move_empty_slot(first, second, finish=False, slot=slot_of(QUEUE))
    outcome = run("undo", first, run_id)
    assert outcome.code == 0
    assert outcome.result["message"] == "restored 100 keys"
    assert second.call("DBSIZE") == 100


def test_a_slot_that_moves_meanwhile_gives_a_worker_no_job_twice(sandbox, tmp_path):
    first, second = sandbox.cluster(primaries=2)
    load_list(first, 3, QUEUE)
    run("delete", first, "--key", QUEUE.decode(), "--archive", tmp_path / "f")
    with ThreadPoolExecutor() as pool, Proxy(first) as proxy:
        taken = pool.submit(take_jobs, first)
        rule = proxy.before("RPUSH", lambda: move_empty_slot(first, second, finish=True))
        outcome = run("restore", proxy, "--archive", tmp_path / "f")
        first.call("RPUSH", QUEUE, "stop")
    assert rule.fired
    assert taken.result() == numbers(0, 3)
    assert outcome.result["message"] == "restored 1 key"


def test_a_restore_that_starts_over_warns_that_keys_can_come_back_twice(server, db, tmp_path):
    db.rpush("jobs", 1)
    client(server, db=1).set("other", 1)
    run("delete", server, "--match", "*", "--db", "all", "--archive", tmp_path / "f")
    with Proxy(server) as proxy:
        proxy.before("RPUSH", lambda: proxy.cut_before("SELECT", then=lambda: db.lpop("jobs")))
        outcome = run("restore", proxy, "--archive", tmp_path / "f")
    assert outcome.findings["started-over"]["severity"] == "warning"
