import json
import signal
import sqlite3
import threading
import time

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, remedis, start
from tests.support.servers import client
from tests.support.webhook import webhook

# Nothing is slow by chance, however busy the machine.
NEVER = 10**9
# The program, killed once its events are in the file and before it has noted that.
KILLED_AT_SYNC = """
import os, runpy
os.fsync = lambda _: os.kill(os.getpid(), 9)
runpy.run_module("remedis", run_name="__main__")
"""


@pytest.fixture
def server(sandbox):
    return sandbox.server(f"slowlog-log-slower-than {NEVER}")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "slow.ndjson"


@pytest.fixture
def slowlog(server):
    return lambda *flags: remedis("slowlog", "--url", server.url, "--json", *flags)


def slow(server, *commands):
    """Have the server log these commands, after one CONFIG SET."""
    connection = client(server, client_name="shop")
    connection.config_set("slowlog-log-slower-than", 0)
    for command in commands:
        connection.execute_command(*command.split())
    connection.config_set("slowlog-log-slower-than", NEVER)


def events(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def keys(log):
    return [event["redis"]["slowlog"]["key"] for event in events(log) if "key" in event["redis"]["slowlog"]]


def test_the_digest_sums_the_fleet_by_command_and_family(sandbox, server):
    other = sandbox.server(f"slowlog-log-slower-than {NEVER}")
    slow(server, "HGETALL user:1", "HGETALL user:2", "KEYS user:*")
    slow(other, "HGETALL user:3")
    outcome = remedis("slowlog", "-i", sandbox.inventory(cache=[server, other]), "--json")
    rows = {(row["command"], row["family"]): row for row in outcome.json["tables"]["digest"]}
    row = rows["HGETALL", "user:*"]
    assert row["count"] == 3
    assert row["clients"] == "shop"
    assert row["hosts"] == f"{server.name},{other.name}"
    assert row["remedy"].startswith("remedis split")
    assert rows["KEYS", "user:*"]["count"] == 1


def test_each_entry_is_shipped_once_across_runs_a_reset_and_a_restart(server, db, slowlog, log):
    for key, upset in zip("abcd", [db.ping, db.slowlog_reset, server.restart, db.close], strict=True):
        slow(server, f"GET {key}")
        assert [slowlog("--ndjson", log).code for _ in range(2)] == [0, 0]
        upset()
    assert keys(log) == list("abcd")
    assert client(server).slowlog_len() == 2


@pytest.mark.slow
@pytest.mark.parametrize("torn", [0, 40])
def test_a_run_killed_while_it_ships_is_finished_by_the_next(server, slowlog, log, torn):
    slow(server, "GET a", "GET b")
    killed = finish(start("slowlog", "--url", server.url, "--ndjson", log, program=("-c", KILLED_AT_SYNC)))
    assert killed.code == -signal.SIGKILL
    assert keys(log) == ["a", "b"]
    log.write_bytes(log.read_bytes()[: -torn or None])
    slow(server, "GET c")
    slowlog("--ndjson", log)
    assert keys(log) == ["a", "b", "c"]


def test_entries_lost_to_the_ring_are_counted_once(server, db, slowlog, log):
    db.config_set("slowlog-max-len", 4)
    slowlog("--ndjson", log)
    slow(server, *(f"GET k{n}" for n in range(9)))
    assert slowlog("--ndjson", log).findings["entries-lost"]["message"].startswith("6 entries")
    assert keys(log) == ["k5", "k6", "k7", "k8"]
    assert slowlog("--ndjson", log).findings == {}


def test_a_long_slowlog_is_read_whole(server, db, slowlog, log):
    db.config_set("slowlog-max-len", 1024)
    slow(server, *(f"GET k{n}" for n in range(300)))
    slowlog("--ndjson", log)
    assert keys(log) == [f"k{n}" for n in range(300)]


@pytest.mark.parametrize("flags", [[], ["--with-values"]])
def test_values_are_shipped_only_when_asked_for_and_passwords_never(server, slowlog, log, flags):
    slow(server, "CONFIG SET masterauth hunter2", "SET card:1 4111-1111")
    text = slowlog("--ndjson", log, *flags).text + log.read_text()
    assert ("4111-1111" in text) == bool(flags)
    assert "hunter2" not in text
    event = events(log)[-1]
    assert event["message"] == "SET card:1"
    assert event["event"]["dataset"] == "redis.slowlog"
    assert event["event"]["duration"] == event["redis"]["slowlog"]["duration"]["us"] * 1000


@pytest.mark.parametrize("command", ["DEL k", "KEYS *", "HGETALL k", "FLUSHALL", "SMEMBERS k"])
def test_a_dangerous_command_is_critical_once_and_check_does_not_use_that_up(server, slowlog, command):
    slow(server, command)
    assert [slowlog("--check").code, slowlog().code, slowlog().code] == [3, 3, 0]


def test_our_own_slow_batches_are_one_row_and_no_alarm(server, db, slowlog):
    db.rpush("log", 1, 2, 3)
    db.config_set("slowlog-log-slower-than", 0)
    remedis("trim", "--url", server.url, "--key", "log", "--keep-last", 1, "--yes")
    db.config_set("slowlog-log-slower-than", NEVER)
    outcome = slowlog()
    assert outcome.code == 0
    assert {row["command"] for row in outcome.json["tables"]["digest"]} - {"AUTH"} == {"(batches)", "CONFIG SET"}


def test_a_notice_is_posted_once_even_after_a_look_by_hand_or_a_failed_post(server, slowlog):
    slow(server, "DEL big:1")
    slowlog()
    with webhook(500) as (url, _):
        refused = slowlog("--notify", url)
    assert refused.code == 1
    assert "t0ken" not in refused.text
    with webhook() as (url, posts):
        assert [slowlog("--notify", url).code for _ in range(2)] == [3, 0]
    assert ["big:1" in post["message"] for post in posts] == [True]


@pytest.mark.slow
def test_follow_ships_through_a_rotation_and_a_restart_until_it_is_stopped(server, log, tmp_path):
    slow(server, "GET a")
    process = start("slowlog", "--url", server.url, "--ndjson", log, "--follow", "--interval", "50ms")
    try:
        wait_until(lambda: keys(log) == ["a"], "the first entry is shipped")
        log.rename(tmp_path / "rotated")
        server.restart()
        slow(server, "GET b")
        wait_until(lambda: keys(log), "the second entry is shipped")
    finally:
        process.terminate()
    assert finish(process).code == 143
    assert keys(log) == ["b"]


@pytest.mark.parametrize("setting", [("slowlog-log-slower-than", -1), ("slowlog-max-len", 0)])
def test_a_slowlog_that_is_off_is_not_taken_for_a_quiet_one(db, slowlog, setting):
    db.config_set(*setting)
    assert list(slowlog().findings) == ["slowlog-off"]


def test_a_state_file_that_another_run_is_creating_is_waited_for(slowlog, log, state_dir):
    state_dir.mkdir()
    other = sqlite3.connect(state_dir / "slowlog.sqlite", check_same_thread=False)
    other.execute("BEGIN IMMEDIATE")
    threading.Timer(2, other.close).start()
    assert slowlog("--ndjson", log).code == 0


@pytest.mark.any_server
def test_since_leaves_out_older_entries(server, slowlog):
    slow(server, "GET old:1")
    time.sleep(3.1)
    slow(server, "GET new:1")
    families = {row["family"] for row in slowlog("--since", "3s").json["tables"]["digest"]}
    assert families - {None} == {"new:*"}
