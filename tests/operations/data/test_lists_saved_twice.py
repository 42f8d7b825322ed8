"""A list whose server went back to an older dump, so that an archive holds some of its elements twice."""

from threading import Event

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cleanup import launch, run
from tests.support.cli import finish
from tests.support.proxy import Proxy
from tests.support.servers import client

pytestmark = pytest.mark.any_server
NUMBERS = [b"%d" % number for number in range(3000)]


@pytest.fixture
def trim(server, tmp_path):
    return lambda keep: run("trim", server, "--key", "log", "--keep-last", keep, "--archive", tmp_path / "a")


@pytest.fixture
def restore(server, tmp_path):
    return lambda *flags: run("restore", server, "--archive", tmp_path / "a", *flags)


@pytest.mark.parametrize("values", [NUMBERS, [b"x"] * 3000], ids=["distinct", "equal"])
@pytest.mark.parametrize("task", ["trim --keep-last 10", "trim --keep-first 10", "delete"])
def test_undo_after_a_crash_in_the_run_gives_each_element_once(server, db, tmp_path, task, values):
    db.rpush("log", *values)
    db.save()
    name, *goal = task.split()
    has_crashed = Event()

    def crash():
        server.stop()
        has_crashed.set()

    with Proxy(server) as proxy:
        proxy.cut_before("LTRIM", at=[4], then=crash)
        process = launch(name, proxy, *goal, "--key", "log", "--archive", tmp_path / "a")
        wait_until(has_crashed.is_set, "the server has crashed")
        server.start()
        assert run("undo", proxy, finish(process).json["run"]).code == 0
    assert client(server).lrange("log", 0, -1) == values


@pytest.fixture
def trimmed_twice(server, db, trim):
    db.rpush("log", *NUMBERS)
    db.save()
    trim(100)
    server.restart()
    trim(10)


def test_a_trim_that_was_repeated_after_a_crash_is_restored_once(server, trimmed_twice, restore):
    assert "list-uncertain" in restore().findings
    assert client(server).lrange("log", 0, -1) == NUMBERS


def test_merge_restores_both_copies(server, trimmed_twice, restore):
    restore("--merge")
    assert client(server).llen("log") == 3000 + 2900


def test_elements_that_only_the_first_trim_saved_are_restored(server, db, trim, restore):
    db.rpush("log", *NUMBERS[:1000])
    db.save()
    db.rpush("log", *NUMBERS[1000:])
    trim(10)
    server.restart()
    trim(10)
    assert "list-uncertain" in restore().findings
    assert set(client(server).lrange("log", 0, -1)) == set(NUMBERS[:-10])


def test_values_that_recur_after_a_clean_restart_are_all_restored(server, db, trim, restore):
    days = NUMBERS[:20] * 50
    db.rpush("log", *days)
    trim(100)
    db.rpush("log", *days[:900])
    db.save()
    server.restart()
    trim(100)
    restore()
    assert client(server).lrange("log", 0, -1) == days + days[:900]
