import pytest

from remedis.sandbox.incidents import fill, load_small_keys
from tests.support.cleanup import without_bytes
from tests.support.cli import remedis
from tests.support.servers import calls, client, cluster_client


@pytest.fixture
def delete(server):
    return lambda *flags: remedis("delete", "--url", server.url, "--yes", "--json", *flags)


def load_every_type(server, size=3000):
    fill(server, ("RPUSH", b"big:list"), size, lambda number: (number,))
    fill(server, ("SADD", b"big:set"), size, lambda number: (b"m%d" % number,))
    fill(server, ("HSET", b"big:hash"), size, lambda number: (number, number))
    fill(server, ("ZADD", b"big:zset"), size, lambda number: (number, number))
    server.client.pipeline([("XADD", b"big:stream", "*", "n", number) for number in range(size)])
    server.call("SET", b"big:string", b"x" * size)


def test_unlink_is_the_default_and_never_del_or_keys(delete, server, db):
    load_every_type(server)
    load_small_keys(server, 5000)
    db.set("other", 1)
    assert delete("--match", "big:*").result["counts"]["keys"] == 6
    assert delete("--match", "session:*").result["counts"]["keys"] == 5000
    assert not {"del", "keys"} & calls(server).keys()
    assert db.keys() == [b"other"]


def test_chunks_empties_every_collection_in_batches(delete, server, db):
    load_every_type(server)
    result = delete("--match", "big:*", "--method", "chunks").result
    assert db.dbsize() == 0
    assert result["counts"]["keys"] == 6
    assert all(calls(server)[command] > 3 for command in ("ltrim", "srem", "hdel", "zremrangebyrank", "xtrim"))


def test_a_server_without_unlink_gets_chunks(sandbox):
    server = sandbox.server('rename-command UNLINK ""')
    load_every_type(server)
    assert remedis("delete", "--url", server.url, "--yes", "--match", "*", "--method", "unlink").code == 1
    assert remedis("delete", "--url", server.url, "--yes", "--match", "*").code == 0
    assert client(server).dbsize() == 0
    assert calls(server)["hdel"] > 3


def test_min_size_is_not_fooled_by_the_first_elements(delete, server, db):
    fill(server, ("ZADD", b"heavy-at-the-end"), 2000, lambda n: (n, b"%d" % n + b"x" * (3000 if n > 1000 else 0)))
    fill(server, ("ZADD", b"heavy-at-the-start"), 2000, lambda n: (n, b"%d" % n + b"x" * (3000 if n < 40 else 0)))
    result = delete("--match", "*", "--min-size", "1MB").result
    assert db.keys() == [b"heavy-at-the-start"]
    assert without_bytes(result["counts"]) == {"smaller_keys": 1, "keys": 1}


def test_a_huge_string_needs_an_explicit_flag(delete, db):
    db.setrange("blob", 40 * 2**20, "x")
    db.set("blip", 1)
    refused = delete("--match", "bl*")
    assert refused.code == 1
    assert db.keys() == [b"blob"]
    assert "--allow-stall" in refused.findings["would-stall"]["remedy"]
    assert delete("--key", "blob", "--allow-stall").code == 0
    assert db.keys() == []


@pytest.mark.parametrize("method", ["auto", "chunks"])
def test_big_strings_do_not_share_a_batch(delete, server, db, method):
    for number in range(6):
        db.setrange(f"blob:{number}", 17 * 2**20, "x")
    assert delete("--match", "blob:*", "--method", method).result["counts"]["keys"] == 6
    assert db.info("commandstats")["cmdstat_unlink"]["calls"] == 6


@pytest.mark.parametrize("archived", [False, True], ids=["plain", "archived"])
def test_a_few_huge_elements_go_one_at_a_time(delete, db, tmp_path, archived):
    db.rpush("jobs", *[bytes(2**21)] * 8)
    assert delete("--key", "jobs", *["--archive", tmp_path / "a.ndjson"] * archived).code == 0
    assert db.dbsize() == 0
    assert db.info("commandstats")["cmdstat_ltrim"]["calls"] == 8


def test_allow_stall_saves_the_look_at_each_key(delete, server, db):
    load_small_keys(server, 3000)
    assert delete("--match", "session:*", "--allow-stall").result["counts"]["keys"] == 3000
    assert db.dbsize() == 0
    assert [name for name in calls(server) if name.startswith("memory")] == []


def test_a_missing_key_is_ok_and_mentioned(delete, db):
    db.set("ab", 1)
    outcome = delete("--key", "a*")
    assert outcome.code == 0
    assert outcome.result["status"] == "ok"
    assert db.dbsize() == 1
    assert "--match" in outcome.findings["no-such-key"]["message"]


def test_a_pattern_covers_a_whole_cluster(cluster):
    everything = cluster_client(cluster)
    everything.mset_nonatomic({f"{family}:{number}": 1 for family in "ab" for number in range(500)})
    assert (
        remedis("delete", "--url", cluster[0].url, "--yes", "--json", "--match", "a:*").result["counts"]["keys"] == 500
    )
    assert sorted(everything.scan_iter(count=1000)) == sorted(b"b:%d" % number for number in range(500))
