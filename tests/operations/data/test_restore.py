import pytest

from remedis.sandbox.incidents import fill, load_small_keys
from tests.support.cleanup import groups_of, load_awkward_keys, load_collections, load_list, numbers, run
from tests.support.cli import remedis
from tests.support.proxy import Proxy
from tests.support.servers import calls, client, cluster_client, snapshot, value_of


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "saved.ndjson"


@pytest.fixture
def save(server, archive):
    def save(task="delete", *flags):
        assert run(task, server, *(flags or ("--match", "*")), "--archive", archive).code == 0

    return save


@pytest.fixture
def restore(server, archive):
    return lambda *flags, into=server: run("restore", into, "--archive", archive, *flags)


def test_a_server_restores_into_a_cluster_and_back(server, db, cluster, archive, save, restore):
    load_awkward_keys(server)
    before, groups = snapshot(db), groups_of(db, "stream")
    save()
    assert restore(into=cluster[1]).code == 0
    assert {key: value for node in cluster for key, value in snapshot(client(node)).items()} == before
    archive.unlink()
    assert run("delete", cluster[2], "--match", "*", "--archive", archive).code == 0
    assert list(cluster_client(cluster).scan_iter()) == []
    assert restore().code == 0
    assert snapshot(db) == before
    assert groups_of(db, "stream") == groups


def test_the_plan_is_what_happens(server, db, save, restore):
    load_collections(server, 500)
    save()
    plan = restore("--check").result
    assert db.dbsize() == 0
    assert sorted(plan["changes"], key=str) == sorted(restore().result["changes"], key=str)


def test_a_key_that_exists_again_is_never_overwritten(server, db, save, restore):
    db.set("string", "old")
    db.hset("hash", mapping={"a": "old", "b": "old"})
    db.rpush("retyped", "old")
    save()
    db.set("string", "new")
    db.hset("hash", "a", "new")
    db.sadd("retyped", "new")
    newer = snapshot(db)
    refused = restore()
    assert refused.code == 1
    assert snapshot(db) == newer
    assert [finding["subject"] for finding in refused.result["findings"]] == ["hash", "retyped", "string"]
    merged = restore("--merge", "--match", "h*")
    assert merged.code == 0
    assert db.hgetall("hash") == {b"a": b"new", b"b": b"old"}
    assert "newer-data" in merged.findings


def test_a_key_that_appears_during_the_restore_is_not_overwritten(server, db, save, restore):
    db.hset("hash", "a", "old")
    save()
    with Proxy(server) as proxy:
        proxy.before("HSET", lambda: db.hset("hash", "b", "new"))
        outcome = restore(into=proxy)
    assert outcome.code == 1
    assert list(outcome.findings) == ["conflict"]
    assert db.hgetall("hash") == {b"b": b"new"}


def test_a_trimmed_member_keeps_its_newer_score(db, save, restore):
    db.zadd("rank", {"a": 1, "b": 2, "c": 3})
    save("trim", "--key", "rank", "--keep-highest", 1)
    db.zadd("rank", {"a": 50})
    assert "newer-data" in restore().findings
    assert value_of(db, "rank") == [(b"b", 2), (b"c", 3), (b"a", 50)]


def test_nightly_trims_into_one_file_come_back_in_order_and_once(server, db, save, restore):
    for night in range(3):
        db.rpush("log", *range(night * 400, night * 400 + 400))
        save("trim", "--key", "log", "--keep-last", 10)
    assert restore().result["status"] == "changed"
    assert restore().result["status"] == "ok"
    assert db.lrange("log", 0, -1) == numbers(0, 1200)
    save("trim", "--key", "log", "--keep-last", 700)
    assert restore().code == 0
    assert db.lrange("log", 0, -1) == numbers(0, 1200)


@pytest.mark.parametrize("size", [5, 900])
def test_another_machine_sees_that_the_restore_is_done(server, db, archive, save, restore, size):
    load_collections(server, size)
    save()
    restore()
    before = snapshot(db)
    assert restore("--state-dir", archive.parent / "elsewhere").result["status"] == "ok"
    assert snapshot(db) == before


def test_a_stream_that_was_trimmed_restores_beside_itself(server, db, save, restore):
    load_collections(server, 100)
    entries = db.xrange("stream")
    save("trim", "--key", "stream", "--keep-last", 10)
    refused = restore()
    assert refused.code == 1
    assert db.xlen("stream") == 10
    assert "--db" in refused.result["message"]
    assert restore("--db", 1).code == 0
    assert client(server, 1).xrange("stream") == entries[:90]


def test_a_key_whose_time_has_passed_needs_a_flag(server, db, save, restore):
    db.set("brief", 1)
    with Proxy(server) as proxy:
        proxy.before("GETRANGE", lambda: db.pexpire("brief", 1000))
        assert run("delete", proxy, "--key", "brief", "--archive", server.folder / "brief").code == 0
    db.blpop(["nothing"], 1.1)
    flags = ("--archive", server.folder / "brief")
    assert list(run("restore", server, *flags).findings) == ["expired"]
    assert db.dbsize() == 0
    assert run("restore", server, *flags, "--ignore-ttl").code == 0
    assert db.ttl("brief") == -1


def test_keys_return_to_their_own_server_and_database(sandbox, archive):
    servers = [sandbox.server(name=name) for name in "ab"]
    shared = ("-i", sandbox.inventory(all=servers), "--yes", "--archive", archive)
    for number in (0, 2):
        for server in servers:
            client(server, number).set("key", f"{server.name}{number}")
        assert remedis("delete", *shared, "--key", "key", "--db", number).code == 0
    assert remedis("restore", *shared).code == 0
    assert [client(server, number).get("key") for server in servers for number in (0, 2)] == [
        b"a0",
        b"a2",
        b"b0",
        b"b2",
    ]
    unclear = run("restore", other := sandbox.server(), "--archive", archive)
    assert unclear.code == 1
    assert "--source" in unclear.result["message"]
    assert run("restore", other, "--archive", archive, "--source", "b").code == 0
    assert client(other, 2).get("key") == b"b2"


def test_an_archive_without_an_end_needs_a_flag(server, db, archive, save, restore):
    load_list(server, 100)
    save()
    archive.write_bytes(archive.read_bytes()[:-5])
    refused = restore()
    assert refused.code == 2
    assert "--unfinished" in refused.err
    assert db.dbsize() == 0
    assert restore("--unfinished").code == 0
    assert db.lrange("log", 0, -1) == numbers(0, 100)


def test_a_restore_stops_before_it_would_evict_and_goes_on_later(server, db, save, restore):
    fill(server, ("RPUSH", b"log"), 6000, lambda number: (b"%01000d" % number,))
    before = value_of(db, "log")
    save()
    load_small_keys(server, 100)
    db.config_set("maxmemory-policy", "allkeys-random")
    db.config_set("maxmemory", db.info("memory")["used_memory"] + 4 * 2**20)
    stopped = restore()
    assert stopped.code == 1
    assert "evict" in stopped.result["message"]
    assert db.info("stats")["evicted_keys"] == 0
    db.config_set("maxmemory", 0)
    assert restore().code == 0
    assert value_of(db, "log") == before


def test_small_keys_share_their_round_trips(server, db, save, restore):
    load_small_keys(server, 3000)
    before = snapshot(db)
    save("delete", "--match", "*", "--budget", "50ms")
    assert restore("--budget", "50ms").result["counts"]["keys"] == 3000
    assert calls(server)["time"] < 3000  # two for each batch
    assert snapshot(db) == before


@pytest.mark.parametrize("flag", ["--db", "--from-db"])
def test_all_databases_need_no_flag(restore, flag):
    assert "leave it out to restore all" in restore(flag, "all").text
