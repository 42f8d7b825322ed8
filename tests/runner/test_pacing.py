import signal
import time
from itertools import count, pairwise

import pytest

from remedis.sandbox.incidents import fill, load_small_keys
from remedis.server.pacing import BatchSize
from tests.support.cleanup import (
    NO_SCRIPTS,
    hold_midway,
    launch,
    load_collections,
    load_list,
    numbers,
    run,
    wait_for_line,
)
from tests.support.cli import finish, remedis
from tests.support.proxy import EVERY, Proxy
from tests.support.servers import calls, client, snapshot

SIZE = 50_000
KEEP_TEN = ("--key", "log", "--keep-first", 10)


@pytest.fixture
def pause_file(tmp_path):
    return tmp_path / "pause"


@pytest.fixture
def held(server, pause_file):
    """A trim that is part of the way through, and waits."""
    load_list(server, SIZE)
    process = hold_midway(server, pause_file, "trim", "--url", server.url, *KEEP_TEN)
    yield process
    process.kill()
    process.communicate()


def test_batches_start_small_grow_and_shrink_at_once():
    size, sizes = BatchSize(0.002), []
    for cost in [1e-6] * 10 + [1e-4] * 2:
        sizes.append(size.value)
        size.observe(size.value * cost, size.value)
    assert sizes[0] <= 32
    assert all(later <= earlier * 2 for earlier, later in pairwise(sizes))
    assert 1000 <= sizes[9] <= 2000
    assert sizes[11] <= 20


@pytest.mark.parametrize("lines", [(), ('rename-command TIME ""',)], ids=["by the server's clock", "without TIME"])
def test_a_slow_link_does_not_shrink_the_batches(sandbox, lines):
    load_list(server := sandbox.server(*lines), 20_000)
    with Proxy(server, delay=0.02) as proxy:
        assert run("trim", proxy, *KEEP_TEN, "--budget", "10ms").code == 0
    assert client(server).lrange("log", 0, -1) == numbers(0, 10)
    assert calls(server)["eval"] < 60


def test_many_sorted_sets_share_their_round_trips(server, db):
    now = int(time.time())
    server.client.pipeline([("ZADD", b"seen:%d" % n, now - 10**6, "old", now, "new") for n in range(1000)])
    db.config_resetstat()
    outcome = run("trim", server, "--match", "*", "--older-than", "1d", "--score-unit", "s", "--budget", "50ms")
    assert outcome.result["counts"]["elements"] == 1000
    assert db.zrange("seen:7", 0, -1) == [b"new"]
    assert calls(server)["time"] < 500  # two for each batch


def test_a_low_duty_rests_for_the_time_that_the_server_spent(server, db):
    fill(server, ("ZADD", b"rank"), 20_000, lambda number: (number, number))
    db.config_resetstat()
    started = time.monotonic()
    assert run("trim", server, "--key", "rank", "--keep-highest", 1, "--duty", 1).code == 0
    # A busy machine only lowers the share.
    share = db.info("commandstats")["cmdstat_zremrangebyrank"]["usec"] / 1e6 / (time.monotonic() - started)
    assert share <= 0.01


@pytest.mark.slow
def test_it_waits_while_a_replica_lags(sandbox, server, db):
    replica = sandbox.replica(server)
    load_list(server, SIZE)
    replica.process.send_signal(signal.SIGSTOP)
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: time.sleep(0.15), at=[1, 2, 3])  # lag takes time to build up
        process = launch("trim", proxy, *KEEP_TEN, "--max-lag", "50ms")
        assert f"replica 127.0.0.1:{replica.port} is" in wait_for_line(process, "behind")
        assert db.llen("log") > 10
        replica.process.send_signal(signal.SIGCONT)
        assert finish(process).code == 0
        assert db.llen("log") == 10


@pytest.mark.slow
def test_it_waits_while_the_pause_file_exists(held, db, pause_file):
    length = db.llen("log")
    db.blpop(["nothing"], 0.3)
    assert 10 < db.llen("log") == length
    pause_file.unlink()
    assert finish(held).code == 0
    assert db.lrange("log", 0, -1) == numbers(0, 10)


@pytest.mark.slow
def test_it_waits_while_the_lazy_free_backlog_grows(server, db):
    load_list(server, 3000)
    rounds = range(1, 8)  # the server may free a database before we look, so there are several chances
    for number in rounds:
        other = client(server, number)
        for start in range(0, 20_000 * number, 20_000):
            other.mset(dict.fromkeys(range(start, start + 20_000), 1))
    flushes = (client(server, number) for number in count(1))
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: time.sleep(0.15), rounds)  # time for a look at the backlog
        proxy.before("memory", lambda: next(flushes).flushdb(asynchronous=True), rounds)
        outcome = run("trim", proxy, *KEEP_TEN)
    assert "waiting: the lazy-free backlog" in outcome.err
    assert outcome.code == 0
    assert db.llen("log") == 10


def test_max_runtime_stops_with_exit_4_and_the_next_run_finishes(server, db):
    load_list(server, SIZE)
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: time.sleep(1.5), at=[2])
        stopped = run("trim", proxy, *KEEP_TEN, "--max-runtime", "1500ms")
    assert stopped.code == 4
    assert stopped.result["counts"]["elements"] == SIZE - db.llen("log")
    assert "run it again" in stopped.result["message"]
    assert run("trim", server, *KEEP_TEN, "--max-runtime", "1h").code == 0
    assert db.llen("log") == 10


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_it_with_a_true_report(held, db, number, code):
    held.send_signal(number)
    outcome = finish(held)
    assert outcome.code == code
    assert outcome.json["stopped"] == number.name
    assert outcome.result["changes"] == [
        {"subject": "log", "before": SIZE, "after": db.llen("log"), "unit": "elements"}
    ]


@pytest.mark.slow
def test_one_run_at_a_time_for_each_task_until_its_process_ends(held, server, db, tmp_path):
    length, elsewhere = db.llen("log"), ("--state-dir", tmp_path / "another machine")
    refused = run("trim", server, *KEEP_TEN, *elsewhere)
    assert refused.code == 1
    assert "another remedis run" in refused.result["message"]
    assert db.keys() == [b"log"]
    assert db.llen("log") == length
    assert run("trim", server, *KEEP_TEN, "--check").code == run("delete", server, "--key", "other").code == 0
    held.kill()
    held.wait()
    assert run("trim", server, *KEEP_TEN, *elsewhere).code == 0


@pytest.mark.slow
def test_the_lock_holds_on_a_full_server_and_after_it_has_room_again(server, db):
    load_list(server, SIZE)
    db.config_set("maxmemory", 1)
    refusals = []
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: refusals.append(finish(launch("trim", server, *KEEP_TEN))), at=[1, 3])
        proxy.before("LTRIM", lambda: db.config_set("maxmemory", 0), at=[2])
        assert run("trim", proxy, *KEEP_TEN, "--timeout", "60s").code == 0
    assert ["another remedis run" in refused.result["message"] for refused in refusals] == [True, True]


def test_a_user_who_cannot_lock_is_warned_and_served(sandbox):
    load_list(server := sandbox.server('rename-command SUBSCRIBE ""'), 100)
    outcome = run("trim", server, *KEEP_TEN)
    assert outcome.code == 0
    assert list(outcome.findings) == ["no-lock"]
    assert outcome.findings["no-lock"]["subject"].endswith(f":{server.port}")
    assert client(server).llen("log") == 10


@pytest.mark.parametrize(
    ("goal", "write", "grow"),
    [
        (("--key", "list", "--keep-last", 10), "LLEN", lambda n: ("RPUSH", "list", *range(5000))),
        (
            ("--key", "zset", "--drop-below", 1e9),
            "ZCARD",
            lambda n: ("ZADD", "zset", *(part for m in range(n * 5000, n * 5000 + 5000) for part in (m, m))),
        ),
        (
            ("--key", "set", "--drop-matching", "*"),
            "SREM",
            lambda n: ("SADD", "set", *range(n * 1000, n * 1000 + 1000)),
        ),
    ],
    ids=["list", "zset", "set"],
)
def test_a_key_that_grows_faster_than_it_shrinks_lets_the_run_end(server, goal, write, grow):
    load_collections(server, 1000)
    rounds = count()
    with Proxy(server) as proxy:
        proxy.before(write, lambda: server.call(*grow(next(rounds))), EVERY)
        outcome = run("trim", proxy, *goal)
    assert outcome.code == 0
    assert list(outcome.findings) == ["outpaced"]


@pytest.mark.parametrize(("goal", "push"), [("--keep-first", "LPUSH"), ("--keep-last", "RPUSH")])
def test_a_list_that_is_pushed_to_loses_nothing_that_the_goal_keeps(server, db, goal, push):
    load_list(server, 5000)
    db.rpush("untrimmed", *range(5000))
    names = (f"new {number}" for number in count())
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: server.client.each((push,), [b"log", b"untrimmed"], (next(names),)), EVERY)
        assert run("trim", proxy, "--key", "log", goal, 100).code == 0
    assert db.lrange("log", 0, -1) == db.lrange("untrimmed", *((0, 99) if push == "LPUSH" else (-100, -1)))


def test_a_key_that_is_replaced_by_another_type_is_left_as_it_is(server, db):
    load_list(server, 5000)
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: db.set("log", "new"), at=[2])
        outcome = run("trim", proxy, *KEEP_TEN)
    assert outcome.code == 0
    assert list(outcome.findings) == ["key-replaced"]
    assert db.get("log") == b"new"


def _transactions_run_when_full(server):
    with client(server).pipeline() as transaction:
        try:
            return bool(transaction.ltrim("nothing", 0, 0).execute())
        except Exception:
            return False


@pytest.mark.parametrize("archiving", [False, True], ids=["plain", "archived"])
@pytest.mark.parametrize(
    ("lines", "maxmemory"), [((), 1), ((NO_SCRIPTS,), 0), ((NO_SCRIPTS,), 1)], ids=["full", "no scripts", "both"]
)
def test_clean_up_works_on_a_full_server_and_without_scripts(sandbox, tmp_path, lines, maxmemory, archiving):
    load_collections(server := sandbox.server(*lines), 600)
    load_small_keys(server, 100)
    (db := client(server)).config_set("maxmemory", maxmemory)
    before, archive = snapshot(db), ("--archive", tmp_path / "saved") * archiving
    if archiving and lines and not _transactions_run_when_full(server):
        refused = run("trim", server, "--key", "list", "--keep-last", 10, *archive)
        assert refused.code == 1
        assert "Allow EVAL" in refused.result["message"]
        assert snapshot(db) == before
        return
    for goal in [("--keep-last", 10), ("--drop-below", 10), ("--keep-highest", 500), ("--drop-matching", "m1*")]:
        assert run("trim", server, "--match", "*", *goal, *archive).result["status"] == "changed"
    assert [db.llen("list"), db.xlen("stream"), db.zcard("zset"), db.hlen("hash"), db.scard("set")] == [
        10,
        10,
        400,
        489,
        489,
    ]
    assert run("delete", server, "--match", "*", *archive).code == 0
    assert db.dbsize() == 0
    if archiving:
        db.config_set("maxmemory", 0)
        assert run("restore", server, *archive).code == 0
        assert snapshot(db) == before


def test_a_big_tie_is_trimmed_on_a_full_server_without_scripts(sandbox):
    server = sandbox.server(NO_SCRIPTS)
    fill(server, ("ZADD", b"rank"), 5000, lambda number: (0 if number < 4990 else 5, number))
    (db := client(server)).config_set("maxmemory", 1)
    outcome = run("trim", server, "--key", "rank", "--drop-below", 5)
    if _transactions_run_when_full(server):
        assert outcome.code == 0
        assert db.zrange("rank", 0, -1) == numbers(4990, 5000)
    else:
        assert outcome.code == 1
        assert "Allow EVAL" in outcome.result["message"]
        assert db.zcard("rank") == 5000


@pytest.mark.slow
@pytest.mark.parametrize("rival", [False, True], ids=["alone", "a rival has taken it"])
def test_a_lock_that_is_killed_is_taken_again_or_ends_the_run(held, server, db, pause_file, rival):
    length = db.llen("log")
    db.client_kill_filter(_type="pubsub")
    with client(server).pubsub() as other:
        if rival:
            other.subscribe("remedis:lock:trim")
            other.get_message(timeout=5)
        db.config_resetstat()
        pause_file.unlink()
        outcome = finish(held)
    assert calls(server)["subscribe"] >= 1
    assert (outcome.code, db.llen("log")) == ((1, length) if rival else (0, 10))


@pytest.mark.parametrize("cut", [False, True])
def test_over_a_slow_link_batches_go_ahead_and_the_count_is_exact(server, db, cut):
    fill(server, ("RPUSH", b"log"), 150_000, lambda number: (number,))
    with Proxy(server, delay=0.01) as proxy:
        if cut:
            proxy.cut_after("between", at=(5,))
        outcome = remedis("trim", "--url", proxy.url, "--key", "log", "--keep-last", 10, "--yes", "--json")
    assert outcome.code == 0
    assert outcome.result["counts"]["elements"] == 149_990
    assert db.lrange("log", 0, -1) == [b"%d" % number for number in range(149_990, 150_000)]
    assert ("recovered" in outcome.findings) == cut


def test_a_batch_that_was_sent_ahead_frees_no_more_than_its_own_share(server, db):
    fill(server, ("ZADD", b"rank"), 60_000, lambda number: (number, number))
    grown = []

    def grow():
        fill(server, ("ZADD", b"rank"), 50_000, lambda number: (-1 - number, b"new %d" % number))
        grown.append(db.zcard("rank"))

    with Proxy(server, delay=0.01) as proxy:
        proxy.before("between", grow)
        proxy.before("between", lambda: grown.append(db.zcard("rank")), at=(20,))
        outcome = remedis("trim", "--url", proxy.url, "--key", "rank", "--keep-highest", 10, "--yes", "--json")
    assert outcome.result["counts"]["elements"] == 109_990
    assert db.zcard("rank") == 10
    assert grown[0] - grown[1] <= 20 * 2048
