"""Restoring a queue whose workers are running."""

from tests.support.cleanup import groups_of, load_list, run
from tests.support.proxy import Proxy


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
