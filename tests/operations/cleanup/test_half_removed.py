"""A stopped removal whose own work has made the key fail --min-size or --idle."""

import signal

import pytest

from tests.support.cleanup import archived_items, launch, make_idle, run
from tests.support.cli import finish, remedis
from tests.support.proxy import Proxy

SIZE = 3000
KINDS = {
    "hash": ("HSET", "HDEL", lambda number: (b"m%d" % number, b"x" * 80)),
    "list": ("RPUSH", "LTRIM", lambda number: (b"%080d" % number,)),
    "stream": ("XADD", "XRANGE", lambda number: ("*", "n", b"%080d" % number)),
    "zset": ("ZADD", "ZREMRANGEBYRANK", lambda number: (number, b"m%d" % number)),
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(server, db, kind):
    """Make the key, and return a size that it is below once a few batches have gone."""
    command, _, element = KINDS[kind]
    server.client.pipeline([(command, b"big", *element(number)) for number in range(SIZE)])
    return db.memory_usage("big", samples=0) * 95 // 100


def stop_midway(server, kind, task, *flags, how=signal.SIGTERM):
    with Proxy(server) as proxy:
        proxy.before(KINDS[kind][1], lambda: process.send_signal(how), at=[5])
        process = launch(task, proxy, *flags)
        return finish(process)


def deleting(least):
    return "--match", "big*", "--min-size", least, "--archive", "saved.ndjson"


def policy(least):
    return (
        "--rules",
        f"[{{delete: {{match: big, min_size: {least}, archive: saved.ndjson}}}}, {{delete: {{match: big}}}}]",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "how"), [("hash", signal.SIGKILL), ("list", signal.SIGTERM), ("stream", signal.SIGTERM)]
)
def test_a_second_delete_finishes_a_key_that_the_first_has_shrunk(server, db, kind, how):
    flags = deleting(load(server, db, kind))
    stop_midway(server, kind, "delete", *flags, how=how)
    assert db.exists("big")
    assert run("delete", server, *flags).code == 0
    assert not db.exists("big")


@pytest.mark.slow
def test_a_saved_plan_finishes_a_trim(server, db):
    flags = "--match", "big*", "--min-size", load(server, db, "zset"), "--keep-highest", 100
    stop_midway(server, "zset", "trim", *flags, "--archive", "saved.ndjson")
    assert db.zcard("big") > 100
    remedis("trim", "--url", server.url, *flags, "--save-plan", "rest.plan")
    assert remedis("apply", "rest.plan", "--url", server.url, "--yes").code == 0
    assert db.zcard("big") == 100


@pytest.mark.any_server
def test_the_rule_that_began_on_a_key_archives_all_of_it(server, db, tmp_path):
    flags = policy(load(server, db, "zset"))
    stop_midway(server, "zset", "prune", *flags)
    assert run("prune", server, *flags).code == 0
    assert len(archived_items(tmp_path / "saved.ndjson")) == SIZE


@pytest.mark.any_server
def test_a_key_made_anew_with_the_same_length_stays_and_falls_to_no_later_rule(server, db):
    flags = policy(load(server, db, "zset"))
    stop_midway(server, "zset", "prune", *flags)
    length = db.zcard("big")
    db.delete("big")
    db.zadd("big", {f"n{number}": number for number in range(length)})
    outcome = run("prune", server, *flags)
    assert outcome.code == 1
    assert outcome.findings["half-removed"]["subject"] == "big"
    assert db.zcard("big") == length


def test_a_key_that_was_used_since_stays_and_is_reported_until_the_run_is_undone(server, db):
    load(server, db, "list")
    make_idle(server, "big")
    flags = "--match", "big*", "--idle", "14d", "--archive", "saved.ndjson"
    stopped = stop_midway(server, "list", "delete", *flags)
    length = db.llen("big")
    assert "half-removed" in run("delete", server, *flags).findings
    assert db.llen("big") == length
    assert run("undo", server, stopped.json["run"]).code == 0
    assert run("delete", server, *flags).code == 0
    assert db.llen("big") == SIZE


@pytest.mark.any_server
def test_a_finished_key_is_forgotten(server, db):
    flags = deleting(load(server, db, "list"))
    run("delete", server, *flags)
    db.rpush("big", "new")
    assert run("delete", server, *flags).code == 0
    assert db.llen("big") == 1


def test_an_idle_key_is_finished_where_the_server_can_tell_and_reported_elsewhere(server, db):
    load(server, db, "hash")
    make_idle(server, "big")
    flags = "--match", "big*", "--idle", "14d", "--archive", "saved.ndjson"
    stop_midway(server, "hash", "delete", *flags)
    can_tell = db.object("idletime", "big") > 86_400
    outcome = run("delete", server, *flags)
    assert (outcome.code, db.exists("big")) == ((0, 0) if can_tell else (1, 1))
