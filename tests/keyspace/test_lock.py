"""A lock whose run has gone silent lapses, and no other does."""

import signal
import socket
from contextlib import contextmanager

import pytest

from remedis.keyspace import lock
from remedis.sandbox.servers import HOST, wait_until
from tests.support.cleanup import load_list, run, wait_for_line
from tests.support.cli import finish, start
from tests.support.servers import client
from tests.support.sshd import home, sshd  # noqa: F401

# ruff: noqa: F811
SIZE = 20_000
LAPSES_AFTER = 10


def trim(keep):
    return "--key", "log", "--keep-first", keep


def locks(db):
    return [each for each in db.client_list() if each["name"].startswith("remedis:lock:")]


def await_silence(db, seconds):
    wait_until(lambda: all(int(each["idle"]) >= seconds for each in locks(db)), "the locks are idle", 60)


@contextmanager
def paused_run(server, pause_file, *words):
    """A run that has made its first write, and waits for the pause file to go."""
    program = f"import remedis.keyspace.lock as lock; lock.LAPSES_AFTER = {LAPSES_AFTER}; import remedis.__main__"
    flags = "--yes", "--json", "--pause-file", pause_file, "--duty", 100, "--timeout", "60s"
    (db := client(server)).client_pause(60_000, all=False)
    with start(*words, *flags, program=("-c", program)) as process:
        try:
            wait_until(lambda: any("b" in each["flags"] for each in db.client_list()), "it writes", 60)
            pause_file.touch()
            waiting_since = db.time()[0]  # it looks for the file ten times a second
            wait_until(lambda: db.time()[0] > waiting_since + 1, "it is due to look")
            db.client_unpause()
            wait_for_line(process, "exists")
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_tunnelled_run_that_goes_silent_is_named_then_loses_its_lock_and_writes_no_more(
    sandbox, server, db, sshd, tmp_path
):
    load_list(server, SIZE)
    server.variables |= {**sshd.variables, "redis_tunnel": True, "redis_host": HOST}
    with paused_run(server, tmp_path / "pause", "trim", "-i", sandbox.inventory(cache=[server]), *trim(10)) as silent:
        silent.send_signal(signal.SIGSTOP)  # sshd keeps its connections, as after a lost link
        refused = run("trim", server, *trim(100), "--state-dir", tmp_path / "elsewhere")
        assert f"process {silent.pid} of " in refused.result["message"]
        assert f"@{socket.gethostname()}, connected from {HOST}:" in refused.result["message"]

        await_silence(db, LAPSES_AFTER)
        second = ("trim", "--url", server.url, *trim(100), "--state-dir", tmp_path / "elsewhere")
        with paused_run(server, tmp_path / "pause too", *second) as successor:
            length = db.llen("log")
            (tmp_path / "pause").unlink()
            silent.send_signal(signal.SIGCONT)
            woken = finish(silent)
            assert woken.code == 1
            assert f"process {successor.pid} of " in woken.result["message"]
            assert db.llen("log") == length
            (tmp_path / "pause too").unlink()
            assert finish(successor).code == 0
    assert db.llen("log") == 100


@pytest.mark.slow
@pytest.mark.any_server
def test_a_run_whose_turn_has_lapsed_stops_and_the_next_one_finishes(server, db, tmp_path):
    load_list(server, SIZE)
    flags = *trim(10), "--archive", tmp_path / "saved"
    with paused_run(server, tmp_path / "pause", "trim", "--url", server.url, *flags) as silent:
        silent.send_signal(signal.SIGSTOP)
        await_silence(db, LAPSES_AFTER)
        length = db.llen("log")
        (tmp_path / "pause").unlink()
        silent.send_signal(signal.SIGCONT)
        woken = finish(silent)
    assert "has lost remedis:lock:archives" in woken.result["message"]
    assert db.llen("log") == length
    assert run("trim", server, *flags).code == 0
    assert db.llen("log") == 10


@pytest.mark.slow
@pytest.mark.any_server
def test_a_run_that_only_waits_renews_its_lock(server, db, tmp_path):
    load_list(server, SIZE)
    with paused_run(server, tmp_path / "pause", "trim", "--url", server.url, *trim(10)):
        (before,) = locks(db)
        age = int(before["age"])
        wait_until(lambda: any(int(each["age"]) - int(each["idle"]) > age + 1 for each in locks(db)), "it renews", 60)
        assert [each["id"] for each in locks(db)] == [before["id"]]


@pytest.fixture
def impatient(monkeypatch):
    """Runs in this process take a second's silence of a rival for a lapse, and never doubt their own lock."""
    monkeypatch.setattr(lock, "LAPSES_AFTER", 1)
    monkeypatch.setattr(lock, "_GIVE_UP_AFTER", 240)


@contextmanager
def subscriber(server, name):
    with client(server, client_name=name).pubsub() as subscription:
        subscription.subscribe("remedis:lock:trim")
        subscription.get_message(timeout=60)
        yield


@pytest.mark.any_server
@pytest.mark.parametrize("name", ["remedis", f"remedis:lock:trim:{'0' * 16}"], ids=["plain", "named"])
def test_the_lock_of_a_release_that_does_not_renew_never_lapses(server, db, impatient, name):
    load_list(server, 100)
    with subscriber(server, name):
        wait_until(lambda: int(db.client_list("pubsub")[0]["idle"]) >= 1, "it is idle", 60)
        assert "another remedis run" in run("trim", server, *trim(10)).result["message"]


def test_a_user_who_may_not_close_a_lapsed_lock_is_told_the_command(server, db, impatient):
    load_list(server, 100)
    rights = ["-client", "+client|list"] if server.client.release.version < (7,) else ["-client|kill"]
    with subscriber(server, f"remedis:lock:trim:{'0' * 16}_20ops_40laptop"):
        (dead,) = locks(db)
        await_silence(db, 1)
        server.call("ACL", "SETUSER", "default", *rights)
        message = run("trim", server, *trim(10)).result["message"]
    assert "ops@laptop" in message
    assert f"CLIENT KILL ID {dead['id']}" in message
