import pytest

from remedis.sandbox.incidents import fill, load_small_keys
from tests.support.cleanup import either_way, run, without_bytes
from tests.support.cli import remedis
from tests.support.proxy import Proxy
from tests.support.servers import client, cluster_client


def test_only_keys_without_a_ttl_get_one(server, db):
    db.set("k:bare", 1)
    db.set("k:short", 1, ex=1000)
    db.set("k:long", 1, ex=90_000)
    db.set("other", 1)
    flags = ("--match", "k:*", "--ttl", "1h")
    plan = run("expire", server, *flags, "--check").result
    assert db.ttl("k:bare") == -1
    assert (
        without_bytes(plan["counts"])
        == run("expire", server, *flags).result["counts"]
        == {"keys": 1, "keys_with_ttl": 2}
    )
    assert [db.ttl(f"k:{name}") for name in ("bare", "short", "long")] == pytest.approx([3600, 1000, 90_000], abs=240)
    assert db.ttl("other") == -1
    assert run("expire", server, *flags).result["status"] == "ok"


def test_a_server_without_pexpire_gets_expire(sandbox):
    db = client(server := sandbox.server('rename-command PEXPIRE ""'))
    db.set("bare", 1)
    db.set("long", 1, ex=90_000)
    outcome = run("expire", server, "--match", "*", "--ttl", "1h", "--cap")
    assert outcome.code == 0, outcome.text
    assert [db.ttl("bare"), db.ttl("long")] == pytest.approx([3600, 3600], abs=240)
    assert remedis("undo", outcome.json["run"], "--url", server.url, "--yes").code == 0
    assert db.ttl("bare") == -1


def test_jitter_only_adds(server, db):
    load_small_keys(server, 500)
    assert run("expire", server, "--match", "*", "--ttl", "1d", "--jitter", "1d").code == 0
    days = [left / 86_400_000 for left in server.client.each(("PTTL",), db.keys())]
    assert 0.997 < min(days) < 1.1
    assert 1.9 < max(days) <= 2


def test_a_pattern_covers_a_whole_cluster(cluster):
    cluster_client(cluster).mset_nonatomic({f"k:{number}": 1 for number in range(600)})
    assert run("expire", cluster[2], "--match", "k:*", "--ttl", "1h").result["counts"]["keys"] == 600
    assert sum(client(node).info("keyspace")["db0"]["expires"] for node in cluster) == 600


@either_way
@pytest.mark.parametrize("maxmemory", [0, 1], ids=["with room", "over maxmemory"])
def test_a_ttl_that_the_application_sets_meanwhile_stays(sandbox, lines, maxmemory):
    db = client(server := sandbox.server(*lines))
    db.mset({"raced": 1, "quiet": 1})
    db.config_set("maxmemory", maxmemory)
    with Proxy(server) as proxy:
        proxy.before("PEXPIRE", lambda: db.expire("raced", 90_000))
        assert run("expire", proxy, "--match", "*", "--ttl", "1h").result["counts"]["keys"] == 1
    assert [db.ttl("raced"), db.ttl("quiet")] == pytest.approx([90_000, 3600], abs=240)


@pytest.mark.parametrize(("lazy", "warned"), [("no", ["big"]), ("yes", [])])
def test_it_warns_where_a_big_key_would_expire_on_the_command_thread(sandbox, lazy, warned):
    server = sandbox.server(f"lazyfree-lazy-expire {lazy}")
    fill(server, ("HSET", b"big"), 50_000, lambda number: (number, number))
    server.call("HSET", "small", 1, 1)
    findings = run("expire", server, "--match", "*", "--ttl", "1h", "--check").result["findings"]
    assert [finding["subject"] for finding in findings] == warned
    assert all(finding["remedy"].startswith("remedis harden") for finding in findings)


@pytest.mark.parametrize(
    "flags", [(), ("--ttl", "0s"), ("--ttl", "300"), ("--ttl", "5m", "--jitter", "-1m"), ("--ttl", "9999999999999999d")]
)
def test_a_ttl_that_makes_no_sense_is_refused(server, db, flags):
    db.set("key", 1)
    assert run("expire", server, "--key", "key", *flags).code == 2
    assert db.ttl("key") == -1


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_ttls_take_no_server_past_its_maxmemory(server, db, policy):
    load_small_keys(server, 60_000)
    db.config_set("maxmemory-policy", policy)
    db.config_set("maxmemory", db.info("memory")["used_memory"] + 1_200_000)
    flags = ["--match", "session:*", "--ttl", "1d"]
    for more in (["--check"], [], []):
        outcome = run("expire", server, *flags, *more)
        assert outcome.code == 1
        assert "too little room below its maxmemory" in outcome.text
    assert db.set("application", 1)
    assert db.info("stats")["evicted_keys"] == 0
    assert run("expire", server, *flags, "--allow-eviction").code == 0


def test_cap_shortens_long_ttls_once_and_undo_puts_them_back(server, db):
    for name, ttl in (("bare", None), ("short", 1000), ("within", 5000), ("long", 90_000)):
        db.set(f"k:{name}", 1, ex=ttl)
    flags = ("--match", "k:*", "--ttl", "1h", "--jitter", "1h", "--cap")

    def ttls():
        return [db.ttl(f"k:{name}") for name in ("bare", "short", "within", "long")]

    assert run("expire", server, *flags, "--check").result["counts"]["shortened_keys"] == 1
    done = run("expire", server, *flags)
    assert done.result["message"].startswith("shortened the TTL of 1 key; gave 1 key a TTL")
    assert 3500 < ttls()[3] <= 7200
    assert run("expire", server, *flags).result["status"] == "ok"
    assert run("undo", server, done.json["run"]).code == 0
    assert ttls()[0] == -1
    assert ttls()[1:] == pytest.approx([1000, 5000, 90_000], abs=240)
    again = run("undo", server, done.json["run"])
    assert again.code == 0
    assert again.result["status"] == "ok"


@either_way
def test_cap_never_lengthens_a_ttl_that_the_application_shortens_meanwhile(sandbox, lines):
    db = client(server := sandbox.server(*lines))
    db.set("raced", 1, ex=90_000)
    with Proxy(server) as proxy:
        proxy.before("PEXPIRE", lambda: db.expire("raced", 600))
        run("expire", proxy, "--key", "raced", "--ttl", "1h", "--cap")
    assert db.ttl("raced") <= 600


@pytest.mark.any_server
def test_undo_of_a_cap_leaves_a_ttl_that_has_changed_since(server, db):
    db.set("key", 1, ex=90_000)
    done = run("expire", server, "--key", "key", "--ttl", "1h", "--cap")
    db.expire("key", 600)
    assert run("undo", server, done.json["run"]).code == 1
    assert db.ttl("key") <= 600


def test_keys_that_are_swapped_in_during_the_scan_get_their_ttl(server, db):
    db.mset({f"old:{number}": 1 for number in range(3000)})
    client(server, 1).mset({f"new:{number}": 1 for number in range(3000)})
    with Proxy(server) as proxy:
        swap = proxy.before("SCAN", lambda: db.swapdb(0, 1), at=(4,))
        outcome = remedis("expire", "--url", proxy.url, "--match", "*", "--ttl", "1h", "--yes")
    assert swap.fired
    assert outcome.code == 0, outcome.text
    assert db.info("keyspace")["db0"]["expires"] == 3000
