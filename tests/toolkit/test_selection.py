"""The filters that trim, delete and expire share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.core.globs import compile_glob, compile_globs, covering_glob
from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import wait_until
from remedis.toolkit.keys.allocator import has_forked
from tests.faults.victim import Victim
from tests.support.cleanup import either_way, idle_strings, left, load_list, make_idle, run
from tests.support.cli import finish, remedis, start
from tests.support.proxy import Proxy
from tests.support.servers import await_replicas, client, cluster_client

IDLE = ["--match", "*", "--idle", "14d"]


def test_a_key_must_pass_every_filter(server, db):
    idle_strings(server, "login:1", "login:admin:1", "visit:1", "login:timed", "other")
    db.rpush("login:list", "a")
    db.expire("login:timed", 1000)
    make_idle(server, "login:list", "login:timed")
    db.set("login:used", "some text")
    flags = ["--match", "login:*", "--match", "visit:*", "--exclude", "*admin*", "--type", "STRING", "--no-ttl"]
    assert run("delete", server, *flags, "--idle", "14d").result["counts"]["keys"] == 2
    assert left(db) == ["login:admin:1", "login:list", "login:timed", "login:used", "other"]


def test_every_database_and_a_hint_where_a_pattern_finds_nothing(server):
    for number in (1, 5):
        client(server, number).set("a", 1)
    assert "1 (1 key), 5 (1 key)" in run("delete", server, "--match", "a").findings["other-databases"]["message"]
    plan = run("delete", server, "--match", "a", "--db", "all", "--check").result
    assert [row["db"] for row in plan["tables"]["plan"]] == [1, 5]
    assert run("delete", server, "--match", "a", "--db", "all").result["counts"]["keys"] == 2
    assert client(server).info("keyspace") == {}


@pytest.mark.parametrize("task", [["delete"], ["expire", "--ttl", "1h"], ["trim", "--keep-last", 1]])
def test_max_keys_counts_all_hosts_and_then_changes_none(sandbox, task):
    servers = [sandbox.server(), sandbox.server()]
    for server in servers:
        for key in "abc":
            client(server).rpush(key, 1, 2)
    words = [*task, "-i", sandbox.inventory(cache=servers), "--match", "*", "--json", "--yes"]
    for more in (["--check"], []):
        outcome = remedis(*words, "--max-keys", 5, *more)
        assert outcome.code == 1
        assert "6 keys would change" in outcome.findings["too-many-keys"]["message"]
        assert [(client(s).llen(key), client(s).ttl(key)) for s in servers for key in "abc"] == [(2, -1)] * 6
    assert [result["counts"]["keys"] for result in remedis(*words, "--max-keys", 6).json["results"]] == [3, 3]


@either_way
@pytest.mark.parametrize("task", [["delete"], ["delete", "--archive", "a"], ["trim", "--keep-last", 1]])
def test_a_key_that_gets_a_ttl_just_before_the_write_stays(sandbox, lines, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db = client(server := sandbox.server(*lines))
    for key in "ab":
        db.rpush(key, 1, 2, 3)
    with Proxy(server) as proxy:
        proxy.before("LTRIM" if task[0] == "trim" else "UNLINK", lambda: db.expire("a", 500), at=(1,))
        counts = run(task[0], proxy, *task[1:], "--match", "*", "--no-ttl").result["counts"]
    assert db.llen("a") == 3
    assert db.llen("b") <= 1
    assert counts["keys"] == 1
    assert counts["spared_keys"] == 1


@pytest.mark.parametrize(("task", "write"), [(["delete"], "UNLINK"), (["expire", "--ttl", "1h"], "PEXPIRE")])
def test_a_key_that_is_read_just_before_the_write_stays(server, db, task, write):
    idle_strings(server, "a", "b")
    with Proxy(server) as proxy:
        proxy.before(write, lambda: db.get("a"))
        counts = run(task[0], proxy, *task[1:], *IDLE).result["counts"]
    assert db.ttl("a") == -1
    assert db.ttl("b") != -1
    assert counts["keys"] == 1
    assert counts["spared_keys"] == 1


@pytest.mark.parametrize("task", [["delete", "--archive", "a"], ["trim", "--keep-last", 0]])
def test_our_own_reads_do_not_make_a_key_look_used(server, db, task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_list(server, 5000)
    make_idle(server, "log")
    for more in (["--check", "--allow-touch"], ["--max-keys", 1]):
        assert run(task[0], server, *task[1:], *IDLE, *more).result["status"] == "changed"
    assert left(db) == []


def await_no_fork(*servers):
    """The child of a full sync lingers for a moment, and until it is gone a server notes no read."""
    wait_until(lambda: not any(has_forked(server.client) for server in servers), "the full syncs have ended")


def test_a_read_on_any_replica_is_a_use(sandbox, server, db):
    replica = sandbox.replica(server)
    further = sandbox.replica(replica)
    idle_strings(server, "a", "b", "c")
    wait_until(lambda: client(further).exists("c") and client(further).object("idletime", "c") > 100, "they are copied")
    await_no_fork(server, replica)
    client(replica).get("a")
    client(further).get("b")
    assert run("delete", server, *IDLE).code == 0
    assert left(db) == ["a", "b"]


def test_a_read_on_a_clusters_replica_is_a_use(sandbox):
    nodes = sandbox.cluster(primaries=1, replicas=1)
    idle_strings(nodes[0], "{t}a", "{t}b")
    await_replicas(nodes[0])
    await_no_fork(nodes[0])
    reader = client(nodes[1], single_connection_client=True)
    reader.readonly()
    reader.get("{t}a")
    assert run("delete", nodes[0], *IDLE).code == 0
    assert left(cluster_client(nodes)) == ["{t}a"]


def test_a_small_integer_in_use_stays(server, db):
    db.set("old", 7)
    make_idle(server, "old")  # where integers are shared, this makes every 7 look idle
    db.set("counter", 7)
    run("delete", server, *IDLE)
    assert db.exists("counter")


def test_keys_stay_under_an_lfu_policy(server, db):
    idle_strings(server, "a")
    db.config_set("maxmemory-policy", "allkeys-lfu")
    outcome = run("delete", server, *IDLE)
    assert outcome.code == 1
    assert left(db) == ["a"]
    assert "allkeys-lfu" in outcome.findings["idle-unknown"]["message"]


def test_keys_stay_while_the_server_saves(server, db):
    idle_strings(server, "a")
    db.config_set("rdb-key-save-delay", 30_000_000)
    db.bgsave()
    db.get("a")
    assert "saved a dump" in run("delete", server, *IDLE).findings["idle-unknown"]["message"]
    assert left(db) == ["a"]
    db.execute_command("FLUSHALL")  # which ends the child


def test_keys_stay_after_a_failover_unless_the_operator_vouches(sandbox, server, db):
    replica = sandbox.replica(server)
    idle_strings(server, "a")
    await_replicas(server)
    db.get("a")
    server.stop()
    replica.call("REPLICAOF", "NO", "ONE")
    assert "--trust-idle" in run("delete", replica, *IDLE).findings["idle-unknown"]["message"]
    assert left(client(replica)) == ["a"]
    assert run("delete", replica, *IDLE, "--trust-idle").result["counts"]["keys"] == 1


@pytest.mark.parametrize("task", [["delete"], ["expire", "--ttl", "1h"], ["trim", "--keep-last", 1]])
def test_what_one_member_protects_is_counted_and_left(sandbox, server, db, tmp_path, task):
    replica = sandbox.replica(server)
    (tmp_path / "hosts").write_text(
        f"[all]\nmain redis_port={server.port} redis_protect=\"['celery*']\"\nother redis_port={replica.port}\n"
        f"[all:vars]\nredis_host=127.0.0.1\nredis_password={server.password}\n"
    )
    for key in ("celery", "log"):
        db.rpush(key, 1, 2)
    words = [*task, "-i", tmp_path / "hosts", "--limit", "other", "--yes", "--json"]
    counts = remedis(*words, "--match", "*").result["counts"]
    assert counts["keys"] == 1
    assert counts["protected_keys"] == 1
    assert "protected" in remedis(*words, "--key", "celery").findings
    assert db.llen("celery") == 2
    assert db.ttl("celery") == -1


@pytest.mark.parametrize(("group", "kept"), [("cache", ["keep:1"]), ("elsewhere", [])])
def test_what_a_dead_host_protects_stays_where_it_may_belong(sandbox, server, db, group, kept):
    dead = sandbox.replica(server, name="dead")
    dead.variables["redis_protect"] = "keep:*"
    dead.stop()
    wait_until(lambda: not db.info("replication")["connected_slaves"], "the primary has lost it", 60)
    db.mset({"keep:1": 1, "other": 1})
    groups = {"cache": [server, dead]} if group == "cache" else {"cache": [server], group: [dead]}
    remedis("delete", "-i", sandbox.inventory(**groups), "--limit", server.name, "--match", "*", "--yes")
    assert left(db) == kept


NAMES = 'a\n"b c "\n"\\xff"\né\n'
CSV = "database,type,key,size_in_bytes,host\n0,string,a,1,\n"
CSV += '0,string,"""b c """,1,\n,string,"""\\xff""",1,\n0,string,é,1,\n'


@pytest.mark.parametrize(
    "text",
    [
        NAMES,
        "\ufeff\r\n" + NAMES.replace("\n", "\r\n\r\n") + "a\r\nnot-there",
        NAMES.replace("\n", "\r"),
        NAMES.replace("\n", "\r\r\n"),
        CSV + "1,string,stays,1,\n0,string,stays,1,another-host\n",
        "\ufeff"
        + CSV.replace("database,type,key", '"Database",Type,KEY').replace(",", ";").replace("\n", "\r\n")
        + ";;;;",
    ],
)
def test_a_file_of_keys_as_people_save_it(server, db, tmp_path, text):
    db.mset(dict.fromkeys(["a", "b c ", b"\xff", "é", "stays"], 1))
    (tmp_path / "keys").write_bytes(text.encode())
    assert run("delete", server, "--keys-from", tmp_path / "keys").result["counts"]["keys"] == 4
    assert left(db) == ["stays"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"a\nb \n", "keys:2: the name starts or ends with a space"),
        (b'a\n"b\n', "keys:2: a name that starts with"),
        (b"a\rb\n", "keys:2: it ends with LF, and line 1 with CR"),
        (b"b\na\r\n", "keys:2: it ends with CR LF, and line 1 with LF"),
        (b'1) "a"\n', "keys:1: this is redis-cli's numbered list"),
        ("a\n".encode("utf-16"), "keys:1: it holds NUL bytes"),
        (b"database,key\n0,a\nx,b\n", "keys:3: the database is 'x'"),
        (b"database,key\n0,a\n0\n", "keys:3: it has 1 columns"),
        (b"Key name,Size (bytes)\na,1\n", "keys:1: this is a table, and no column has the header `key`"),
        (b"a\n" + b"x" * 200_000, "keys:2: the line is longer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_of_keys_changes_nothing(server, db, tmp_path, data, said):
    db.set("a", 1)
    (tmp_path / "keys").write_bytes(data)
    outcome = run("delete", server, "--keys-from", tmp_path / "keys")
    assert outcome.code == 2, outcome.text
    assert said in outcome.err, outcome.text
    assert left(db) == ["a"], outcome.text


@pytest.mark.any_server
@pytest.mark.parametrize(
    ("text", "code", "stay"),
    [("id;owner\na;sales\n", 2, ["a"]), ("a,1\n", 2, ["a"]), ("Key,owner\na,sales\n", 0, []), ('a\n"b,c"\n', 0, [])],
)
def test_a_csv_file_needs_a_column_of_keys_unless_it_has_only_one(server, db, tmp_path, text, code, stay):
    db.set("a", 1)
    (tmp_path / "keys.csv").write_text(text)
    assert run("delete", server, "--keys-from", tmp_path / "keys.csv").code == code
    assert left(db) == stay


def test_the_csv_of_bigkeys_goes_through_a_pipe_to_its_own_hosts(sandbox, tmp_path):
    first, second = sandbox.server(), sandbox.server()
    client(first, 2).set("=big", "x" * 5000)
    client(first).set("=big", "small")
    client(second, 2).set("=big", "small")
    shared = ["-i", sandbox.inventory(cache=[first, second])]
    remedis("bigkeys", *shared, "--min-size", "4kb", "--match", "=*", "--type", "string", "--csv", tmp_path / "big.csv")
    with (tmp_path / "big.csv").open() as file:
        assert finish(start("delete", *shared, "--keys-from", "-", "--max-keys", 1, "--yes", stdin=file)).code == 0
    assert [client(first, 2).dbsize(), client(first).dbsize(), client(second, 2).dbsize()] == [0, 1, 1]


def stopped_early(server, state_dir, *words):
    """Run a task, and press Ctrl-C as it sends its sixth SCAN, which is at most 1,008 keys into the scan."""
    victim = Victim(
        [*words, "--url", server.url, "--state-dir", state_dir, "--yes", "--json"], {5}, writes=False, only=b"SCAN"
    )
    if victim.halts():
        victim.interrupt()
        victim.halts()
    return victim.outcome()


def test_a_scan_that_is_stopped_goes_on_from_its_cursor(server, db, state_dir):
    load_small_keys(server, 5000)
    db.mset({f"rare:{number}": 1 for number in range(20)})
    outcomes = []
    while db.dbsize() > 5000 and len(outcomes) < 300:
        outcomes.append(stopped_early(server, state_dir, "delete", "--match", "rare:*"))
    assert db.dbsize() == 5000
    assert 0 not in {outcome.code for outcome in outcomes}, "none of them has seen all keys"
    assert "resumed" in outcomes[-1].findings
    assert run("delete", server, "--match", "rare:*").code == 0
    assert "resumed" not in run("delete", server, "--match", "rare:*").findings


def test_a_cursor_is_void_after_a_restart(server, db, state_dir):
    load_small_keys(server, 5000)
    flags = ["--match", "session:*", "--ttl", "1h"]
    assert stopped_early(server, state_dir, "expire", *flags).code != 0
    server.restart()
    load_small_keys(server, 5000)
    outcome = run("expire", server, *flags)
    assert "resumed" not in outcome.findings
    assert outcome.result["counts"]["keys"] == 5000


globs = st.text("ab*?[]\\", min_size=1, max_size=5).map(str.encode)


@given(st.lists(globs, min_size=1, max_size=3), st.text("ab*[]\\", max_size=5).map(str.encode))
def test_one_scan_covers_all_its_patterns(patterns, name):
    matches = any(compile_glob(pattern).fullmatch(name) for pattern in patterns)
    assert bool(compile_globs(patterns).fullmatch(name)) == matches
    assert compile_glob(covering_glob(patterns)).fullmatch(name) or not matches


def test_a_csv_of_keys_with_a_title_above_its_header(server, db, tmp_path):
    db.mset({"a": 1, "Old keys": 1})
    (path := tmp_path / "keys.csv").write_text("sep=,\nOld keys\n\ndatabase,type,key\n0,string,a\n")
    assert remedis("delete", "--url", server.url, "--keys-from", path, "--yes").code == 0
    assert db.keys() == [b"Old keys"]


def test_one_large_field_among_small_ones_does_not_pass_for_many(server, db):
    for number in range(20):
        db.hset(f"h:{number}", mapping={**dict.fromkeys(range(12_000), 1), f"blob:{number}": bytes(1_200_000)})
    outcome = remedis("delete", "--url", server.url, "--match", "h:*", "--min-size", "3mb", "--yes")
    assert outcome.code == 0, outcome.text
    assert db.dbsize() == 20
