"""A primary that loses its role and gets it back is the same process with other data. The work is done again."""

import pytest

from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import HOST, wait_until
from tests.support.cleanup import hold_midway, load_list, numbers, run
from tests.support.cli import finish
from tests.support.servers import client

KEYS = 20_000


def go_back(primary, earlier):
    """Have the primary sync from `earlier`, and promote it again."""
    primary.call("REPLICAOF", HOST, earlier.port)
    wait_until(lambda: client(primary).info("replication")["master_link_status"] == "up", "it has synced")
    primary.call("REPLICAOF", "NO", "ONE")


def run_across_a_loss(sandbox, primary, pause_file, *words):
    """Run a task. After its first write, the primary syncs from a copy of its earlier self, and is promoted again."""
    earlier = sandbox.replica(primary)
    earlier.call("REPLICAOF", "NO", "ONE")
    process = hold_midway(primary, pause_file, *words)
    go_back(primary, earlier)
    pause_file.unlink()
    return finish(process)


def test_keys_that_came_back_are_deleted(sandbox, server, db, tmp_path):
    load_small_keys(server, KEYS)
    outcome = run_across_a_loss(sandbox, server, tmp_path / "pause", "delete", "--url", server.url, "--match", "sess*")
    assert outcome.code == 0, outcome.text
    assert db.dbsize() == 0


def test_a_named_key_that_came_back_is_deleted(sandbox, server, db, tmp_path):
    db.set("a", 1)
    load_list(server, KEYS)
    words = ("delete", "--url", server.url, "--key", "a", "--key", "log", "--method", "chunks")
    outcome = run_across_a_loss(sandbox, server, tmp_path / "pause", *words)
    assert outcome.code == 0, outcome.text
    assert db.dbsize() == 0


@pytest.mark.parametrize("flags", [(), ("--follow", "--until-quiet", "200ms")], ids=["once", "follow"])
def test_copies_that_were_lost_are_made_again(sandbox, server, tmp_path, flags):
    load_small_keys(server, KEYS // 4)
    target = sandbox.server()
    words = ("copy", "--url", server.url, "--to", target.url, "--match", "*", *flags)
    outcome = run_across_a_loss(sandbox, target, tmp_path / "pause", *words)
    assert outcome.code == 0, outcome.text
    assert target.call("DBSIZE") == KEYS // 4


def test_restored_elements_that_were_lost_are_pushed_again(sandbox, server, db, tmp_path):
    load_list(server, KEYS)
    run("trim", server, "--key", "log", "--keep-last", 10, "--archive", tmp_path / "archive")
    words = ("restore", "--url", server.url, "--archive", tmp_path / "archive")
    outcome = run_across_a_loss(sandbox, server, tmp_path / "pause", *words)
    assert outcome.code == 0, outcome.text
    assert db.lrange("log", 0, -1) == numbers(0, KEYS)


def test_an_undo_that_was_lost_is_done_again(sandbox, server, db, tmp_path):
    load_list(server, 1000)
    deletion = run("delete", server, "--key", "log", "--archive", tmp_path / "archive").json["run"]
    earlier = sandbox.replica(server)
    earlier.call("REPLICAOF", "NO", "ONE")
    assert run("undo", server, deletion).code == 0
    go_back(server, earlier)
    assert run("undo", server, deletion).code == 0
    assert db.llen("log") == 1000
