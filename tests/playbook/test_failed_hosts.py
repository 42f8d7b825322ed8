"""A primary that has failed a step is not changed through another member of its keyspace."""

import json

import pytest

from tests.support.cli import remedis
from tests.support.servers import cluster_client

pytestmark = pytest.mark.any_server

DELETE = {"delete": {"match": "*"}}


@pytest.fixture
def play(sandbox, tmp_path):
    def play(*plays):
        (book := tmp_path / "book.yml").write_text(json.dumps(plays))
        return remedis("play", book, "-i", sandbox.inventory(cache=sandbox.servers), "--yes")

    return play


@pytest.fixture
def run(play):
    return lambda *plays: play(*({"hosts": "all", "tasks": steps} for steps in plays))


@pytest.fixture
def replica(sandbox, server, db):
    db.set("key", 1)
    return sandbox.replica(server)


def fails_on(server):
    return {"assert": {"that": f"inventory_hostname != '{server.name}'"}}


@pytest.mark.parametrize("step", [DELETE, {"redis": {"command": ["DEL", "key"]}}])
def test_a_replica_does_not_write_to_its_failed_primary(run, server, db, replica, step):
    outcome = run([fails_on(server), step])
    assert db.dbsize() == 1
    assert f"its primary {server.name} has failed" in outcome.text


def test_nor_does_it_in_a_later_play(run, server, db, replica):
    run([fails_on(server)], [DELETE])
    assert db.dbsize() == 1


def test_a_cluster_with_a_failed_primary_keeps_its_keys(run, sandbox, cluster):
    connection = cluster_client(sandbox.servers)
    connection.set("key", 1)
    run([fails_on(sandbox.servers[0]), DELETE])
    assert connection.exists("key")


def test_a_failed_replica_does_not_hold_up_its_primary(run, db, replica):
    run([fails_on(replica), DELETE])
    assert db.dbsize() == 0


def test_a_rescued_primary_is_written_to_again(run, server, db, replica):
    only_through_the_replica = {**DELETE, "when": f"inventory_hostname == '{replica.name}'"}
    run([{"block": [fails_on(server)], "rescue": [{"debug": {"msg": "go on"}}]}, only_through_the_replica])
    assert db.dbsize() == 0


def test_always_writes_to_a_failed_primary(run, server, db, replica):
    run([{"block": [fails_on(server)], "always": [DELETE]}])
    assert db.dbsize() == 0


def test_a_copy_that_fails_at_each_attempt_is_not_followed_by_the_delete(play, sandbox, server, db):
    db.set("key", 1)
    sandbox.server(name="target").call("SET", "key", "a conflict")
    copy = {
        "copy": {"match": "*", "to": "target"},
        "register": "r",
        "until": "r is succeeded",
        "retries": 1,
        "delay": 0,
    }
    outcome = play({"hosts": server.name, "tasks": [copy, DELETE]})
    assert outcome.code == 1
    assert db.dbsize() == 1


def test_a_failed_attempt_that_changed_something_is_shown_as_failed(play, sandbox, server, db):
    db.mset({"key": 1, "other": 1})
    sandbox.server(name="target").call("SET", "key", "a conflict")
    copy = {"copy": {"match": "*", "to": "target"}, "retries": 1, "delay": 0}
    first_attempt, _ = play({"hosts": server.name, "tasks": [copy]}).text.split("trying again")
    assert f"failed: [{server.name}]" in first_attempt


def test_a_step_that_fails_through_a_replica_holds_up_a_later_play_on_its_primary(play, sandbox, server, db, replica):
    sandbox.server(name="other")
    sandbox.server(name="target").call("SET", "key", "a conflict")
    copy = {"copy": {"match": "*", "to": "target"}}
    outcome = play({"hosts": f"{replica.name},other", "tasks": [copy]}, {"hosts": server.name, "tasks": [DELETE]})
    assert f"its primary {server.name} has failed" in outcome.text
    assert db.dbsize() == 1
