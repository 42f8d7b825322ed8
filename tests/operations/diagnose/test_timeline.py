"""timeline, hosts, and the counters that lie between them."""

import os
import random
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest

from remedis.sandbox.incidents import load_small_keys, send_all
from remedis.sandbox.servers import HOST, wait_until
from remedis.state.counters import open_counters, readings_since
from remedis.state.folder import State
from remedis.state.thinning import DAY, HOUR, surplus
from tests.operations.diagnose.test_doctor import hold
from tests.support.cli import remedis

QUIET = "slowlog-log-slower-than 10000000"


@pytest.fixture
def use(sandbox, monkeypatch):
    def choose(*servers, file_access=True):
        monkeypatch.setenv("REMEDIS_INVENTORY", str(sandbox.inventory(file_access, fleet=servers)))

    return choose


def events(*flags):
    return remedis("timeline", "--json", *flags).json["tables"]["events"]


def story(*kinds):
    return [(row["host"], row["what"]) for row in events() if row["kind"] in kinds]


def blind_spots():
    return " ".join(row["what"] for row in remedis("timeline", "--json").json["tables"]["blind_spots"])


def age(event):
    return time.time() - datetime.fromisoformat(event["when"]).timestamp()


def test_the_log_gives_the_moments_of_a_failover_in_order(sandbox, use):
    a = sandbox.server(QUIET, "logfile a.log", name="a")
    use(a, b := sandbox.replica(a, QUIET, name="b"))
    a.stop()
    b.call("REPLICAOF", "NO", "ONE")
    a.start()
    a.call("REPLICAOF", HOST, b.port)
    assert story("restart", "failover")[2:] == [
        ("b", "was promoted to primary"),
        ("a", "restarted, with no clean shutdown before: it was killed, or crashed"),
        ("a", f"became a replica of {HOST}:{b.port}"),
    ]
    assert ("a", "forked for a full sync") in story("sync")


def test_counters_give_a_span_for_what_is_over(sandbox, use):
    use(server := sandbox.server(QUIET, "maxmemory 4mb", "maxmemory-policy allkeys-lru"), file_access=False)
    assert "no earlier doctor, hosts or top" in blind_spots()
    remedis("hosts")
    time.sleep(1)  # a span is in whole seconds
    send_all(server, (("SET", f"page:{number}", b"x" * 2000) for number in range(3000)), 50)
    server.call("BGSAVE")
    server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    server.client.pipeline([("SET", "key", 1)] * 7, allow=("NOREPLICAS",))
    found = {row["kind"]: row for row in events()}
    assert found.keys() == {"restart", "fork", "evictions", "errors"}
    assert found["errors"]["what"] == "answered with errors: 7 NOREPLICAS"
    assert found["errors"]["until"] > found["errors"]["when"]
    assert "no earlier doctor" not in blind_spots()
    assert "no file access" in blind_spots()


@pytest.mark.slow
@pytest.mark.any_server
def test_stalls_of_one_cause_are_one_event_and_a_run_is_another(sandbox, use):
    use(server := sandbox.server("slowlog-log-slower-than 60000"))
    for _ in range(3):
        hold(server, 70)
    server.call("SET", "old", 1)
    remedis("delete", "--key", "old", "--yes")
    remedis("doctor", "--sample-for", "10ms")
    assert sum(what.startswith("EVAL held from application held the server 3 times") for _, what in story("stall")) == 1
    ((_, run),) = story("run")
    assert "remedis delete --key old" in run


@pytest.mark.any_server
def test_a_server_that_is_down_keeps_its_past(sandbox, use):
    use(server := sandbox.server(QUIET))
    remedis("top", "--for", "10ms")
    server.stop()
    assert [what for _, what in story("restart", "errors")] == ["started", "stopped answering remedis"]


@pytest.mark.any_server
def test_a_reset_counter_gives_no_false_event(sandbox, use):
    use(server := sandbox.server(QUIET, "min-replicas-to-write 1"), file_access=False)
    server.client.pipeline([("SET", "key", 1)] * 7, allow=("NOREPLICAS",))
    remedis("hosts")
    server.call("CONFIG", "RESETSTAT")
    remedis("hosts")
    assert [what for _, what in story("errors", "restart")] == ["started", "answered with errors: 7 NOREPLICAS"]


@pytest.mark.any_server
@pytest.mark.parametrize("skew", [-7200, 7200])
def test_a_skewed_clock_gives_no_false_event(sandbox, use, monkeypatch, skew):
    use(server := sandbox.server("slowlog-log-slower-than 60000"))
    hold(server, 70)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)
    remedis("hosts")
    found = events()
    assert {row["kind"] for row in found} == {"restart", "stall"}
    assert len(story("restart")) == 1
    assert all(-2 < age(row) < 600 for row in found)


@pytest.mark.any_server
def test_a_log_in_another_time_zone(sandbox, use, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX-5:30")
        use(server := sandbox.server(QUIET))
    server.call("BGSAVE")
    assert [row["kind"] for row in events() if -2 < age(row) < 600] == ["restart", "fork"]


@pytest.mark.any_server
@pytest.mark.parametrize("state", ["huge", "rotated", "missing", "garbled"])
def test_an_awkward_log_gives_no_false_event(sandbox, use, state):
    use(server := sandbox.server(QUIET, "logfile my.log"))
    log, stamp = server.folder / "my.log", time.strftime("%d %b %Y %H:%M:%S.000")
    if state == "huge":
        os.truncate(log, 2**32)  # sparse
        with log.open("a") as file:
            file.write(f"\n{server.process.pid}:M {stamp} * Accepted a client\n" * 1000)
    elif state == "rotated":
        log.rename(server.folder / "my.log.1")
        log.touch()
    elif state == "missing":
        log.unlink()
    else:
        with log.open("ab") as file:
            file.write(b"1:M 99 Foo 0000 99:99:99.0 * Server initialized\n\xff\x1b[2J password=hunter2\n")
            file.write(f"1:M {stamp} # a value says: MASTER MODE enabled hunter2\n".encode())
    outcome = remedis("timeline", "--json")
    assert [row["what"] for row in outcome.json["tables"]["events"]] == ["started"]
    assert "hunter2" not in outcome.text
    assert ("the log was not read" in blind_spots()) == (state == "missing")


@pytest.mark.any_server
def test_the_page_plots_the_readings_and_keeps_names_as_text(sandbox, use, tmp_path):
    use(server := sandbox.server("slowlog-log-slower-than 60000"))
    remedis("hosts")
    server.call("CLIENT", "SETNAME", "<script>")
    hold(server, 70)
    assert remedis("timeline", "--html", tmp_path / "page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert page.count(' d="M') == 4


@pytest.mark.any_server
def test_a_check_leaves_no_counters(server, state_dir):
    for words in (["hosts"], ["top", "--for", "10ms"], ["doctor", "--sample-for", "10ms"], ["timeline"]):
        remedis(*words, "--url", server.url, "--check")
    assert not state_dir.exists()


@pytest.mark.slow
@pytest.mark.any_server
def test_a_year_of_readings_is_thinned_out(server, state_dir):
    remedis("hosts", "--url", server.url)
    (reading,) = readings_since(state := State(state_dir), address := f"{HOST}:{server.port}", 0)
    with closing(sqlite3.connect(state_dir / "counters.sqlite")) as database, database:
        copy = "INSERT INTO readings SELECT server, at - ?, fields FROM readings WHERE server = ? AND at = ?"
        database.executemany(
            copy, ((300 * number, address, reading.at) for number in [*range(1, 3000), *range(3000, 105_120, 6)])
        )
    with open_counters(state) as counters:
        counters.add(address, reading._replace(at=reading.at + HOUR + 1))
    kept = readings_since(state, address, 0)
    assert len(kept) < 4000
    assert sum(each.at > reading.at - 6 * DAY for each in kept) > 6 * 288


@pytest.mark.parametrize("seed", range(20))
def test_thinning_is_bounded_keeps_the_newest_and_converges(seed):
    chance, spacings = random.Random(seed), ((100, 1), (1000, 50))
    times = {chance.uniform(0, 2000) for _ in range(chance.randrange(1, 3000))}
    kept = times - set(surplus(times, 2000, spacings))
    assert max(times) in kept
    assert len(kept) <= 101 + 19 + 1
    assert surplus(kept, 2000, spacings) == []


def test_hosts_is_an_overview_in_100_columns(sandbox, use):
    primary = sandbox.server("maxmemory 100mb", name="session-cache-eu-1")
    load_small_keys(primary, 1500)
    replica = sandbox.replica(primary, name="session-cache-eu-2")
    (sentinel := sandbox.sentinel(primary, "cache", name="watcher")).variables["redis_sentinel_master"] = "cache"
    primary.client.each(("GET",), [b"session:1", b"session:2", b"session:3", b"gone"])
    wait_until(lambda: primary.call("SAVE"), "the fork for the sync has ended")
    wait_until(lambda: primary.call("WAIT", 1, 100), "the replica has it all")
    use(primary, replica, sentinel)
    tables = remedis("hosts", "--json").json["tables"]
    vitals = {row["host"]: row for row in tables["vitals"]}
    assert vitals[primary.name]["keys"] == 1500
    assert vitals[primary.name]["hit_rate"] == 75
    assert vitals[primary.name]["memory_limit"] == 100 * 2**20
    assert vitals[replica.name]["lag_bytes"] < 1000
    assert tables["sentinels"][0]["address"] == f"{HOST}:{sentinel.port}"
    assert tables["sentinels"][0]["version"] == primary.client.release.number
    said = remedis("hosts").out
    assert "/100M" in said
    assert max(map(len, said.splitlines())) <= 100
