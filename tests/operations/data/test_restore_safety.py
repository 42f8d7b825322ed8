"""Restore decides by the data on the server, whatever its journal says."""

import pytest

from remedis.core.errors import UsageError
from remedis.operations.data.restore import Restore
from remedis.sandbox.incidents import fill
from tests.support.cleanup import EXPIRES_AT, load_list, numbers, run
from tests.support.cli import remedis
from tests.support.proxy import Proxy
from tests.support.servers import client


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "saved.ndjson"


def test_two_fleets_with_one_host_name_each_get_all_elements(sandbox, archive, tmp_path):
    servers = [sandbox.server(), sandbox.server()]
    for number, server in enumerate(servers):
        inventory = tmp_path / f"fleet-{number}.ini"
        inventory.write_text(f"shop ansible_host=127.0.0.1 redis_port={server.port} redis_password={server.password}")
        load_list(server, 100)
        saving = [] if number else ["--archive", archive]
        assert remedis("trim", "-i", inventory, "--key", "log", "--keep-last", 10, "--yes", *saving).code == 0
        assert remedis("restore", "-i", inventory, "--archive", archive, "--yes").code == 0
    assert [client(server).lrange("log", 0, -1) for server in servers] == [numbers(0, 100)] * 2


def test_a_restart_from_an_older_dump_is_restored_again(server, db, archive):
    fill(server, ("ZADD", b"rank"), 5000, lambda number: (number, b"m%d" % number))
    load_list(server, 5000)
    run("trim", server, "--key", "rank", "--keep-highest", 100, "--archive", archive)
    run("trim", server, "--key", "log", "--keep-last", 100, "--archive", archive)
    db.save()
    assert run("restore", server, "--archive", archive).code == 0
    server.restart()
    db = client(server)
    assert db.zcard("rank") == 100
    assert run("restore", server, "--archive", archive).result["counts"]["keys"] == 2
    assert db.zcard("rank") == 5000
    assert db.lrange("log", 0, -1) == numbers(0, 5000)


def test_a_list_that_repeats_itself_comes_back_whole_and_once(server, db, archive):
    week = [b"%d" % (number % 7) for number in range(7100)]
    db.rpush("days", *week)
    run("trim", server, "--key", "days", "--keep-last", 100, "--archive", archive)
    statuses = [run("restore", server, "--archive", archive).result["status"] for _ in range(2)]
    assert statuses == ["changed", "ok"]
    assert db.lrange("days", 0, -1) == week


@pytest.mark.parametrize("write", [1, 2, 4])
def test_fields_keep_their_ttls_when_a_restore_is_cut_off(server, db, archive, write):
    if not server.client.offers("hpexpireat"):
        pytest.skip("this server has no TTLs on fields")
    names = numbers(0, 2000)
    db.hset("hash", mapping=dict.fromkeys(names, "v"))
    db.hpexpireat("hash", EXPIRES_AT, *names)
    run("delete", server, "--key", "hash", "--archive", archive)
    with Proxy(server) as proxy:
        proxy.cut_after("HSETNX", at=[write], then=lambda: setattr(proxy, "down", True))
        assert run("restore", proxy, "--archive", archive, "--recover-for", "0s").code == 1
    assert run("restore", server, "--archive", archive).code == 0
    assert db.hpexpiretime("hash", *names) == [EXPIRES_AT] * len(names)


def test_a_push_that_arrives_late_is_not_made_twice(server, db, archive):
    load_list(server, 3000)
    run("trim", server, "--key", "log", "--keep-last", 10, "--archive", archive)
    with Proxy(server) as proxy:
        late = proxy.hold("LPUSH", at=[2])
        proxy.before("LPUSH", late.release, at=[4])
        assert run("restore", proxy, "--archive", archive).code == 0
    assert late.fired == 1
    assert db.lrange("log", 0, -1) == numbers(0, 3000)


@pytest.mark.slow
def test_an_element_that_would_stall_needs_a_flag(server, db, archive):
    db.rpush("log", "small", b"x" * 20 * 2**20)
    run("delete", server, "--key", "log", "--archive", archive, "--allow-stall")
    refused = run("restore", server, "--archive", archive)
    assert refused.code == 1
    assert list(refused.findings) == ["would-stall"]
    assert db.dbsize() == 0
    assert run("restore", server, "--archive", archive, "--allow-stall").code == 0
    assert db.llen("log") == 2


def test_a_stream_keeps_its_counters_and_its_largest_possible_id(server, db, archive):
    largest = f"{2**64 - 1}-{2**64 - 1}"
    for entry in ("1-1", "2-1", "3-1", largest):
        db.xadd("events", {"n": entry}, entry)
    db.xdel("events", "2-1")
    fields = ("length", "last-generated-id", "max-deleted-entry-id", "entries-added")
    before = [db.xinfo_stream("events").get(name) for name in fields]
    assert run("delete", server, "--key", "events", "--archive", archive).code == 0
    restored = run("restore", server, "--archive", archive)
    assert restored.code == 0
    assert restored.findings == {}
    assert [db.xinfo_stream("events").get(name) for name in fields] == before


def test_released_entries_stay_so_and_lost_producer_state_is_named(server, db, archive):
    if not server.client.offers("xnack"):
        pytest.skip("this server has no XNACK")
    entry = server.call("XADD", b"events", "IDMP", "producer", "first", "*", "n", 1)
    db.xgroup_create("events", "group", 0)
    db.xreadgroup("group", "ann", {"events": ">"})
    server.call("XNACK", b"events", "group", "FAIL", "IDS", 1, entry)
    before = server.call("XPENDING", b"events", "group", "-", "+", 10)
    run("delete", server, "--key", "events", "--archive", archive)
    restored = run("restore", server, "--archive", archive)
    assert "idempotent producers" in restored.findings["stream-state-lost"]["message"]
    assert server.call("XPENDING", b"events", "group", "-", "+", 10) == before


def test_an_empty_list_of_keys_is_not_taken_for_all():
    with pytest.raises(UsageError, match="empty list"):
        Restore(archive="saved.ndjson", key=[])


@pytest.mark.parametrize("kind", ["string", "list", "field", "stream"])
def test_a_key_that_is_there_again_with_less_is_a_conflict(server, db, archive, kind):
    if kind == "field" and not server.client.offers("hpexpireat"):
        pytest.skip("needs TTLs for fields")
    write = {
        "string": lambda: db.set("k", "v"),
        "list": lambda: db.rpush("k", "v"),
        "field": lambda: db.hset("k", "f", "v"),
        "stream": lambda: db.xadd("k", {"job": 1}, id="1-1") and db.xgroup_create("k", "workers", 0),
    }[kind]
    write()
    run("delete", server, "--key", "k", "--archive", archive)
    write()
    assert run("restore", server, "--archive", archive).result["counts"]["present_keys"] == 1
    if kind == "stream":
        db.xgroup_setid("k", "workers", "$")
    else:
        db.hexpire("k", 600, "f") if kind == "field" else db.expire("k", 600)
    assert run("restore", server, "--archive", archive).findings["conflict"]["subject"] == "k"
    assert run("restore", server, "--archive", archive, "--replace").code == 0
    assert run("restore", server, "--archive", archive).code == 0


@pytest.mark.parametrize("removal", [("trim", "--drop-group", "dead"), ("delete",)], ids=["group", "stream"])
def test_pending_entries_do_not_make_a_full_cache_evict(server, db, archive, removal):
    server.client.pipeline([("XADD", "events", "*", "n", 1)] * 2000)
    groups = ["dead"] if removal[0] == "trim" else numbers(0, 10)
    for group in groups:
        db.xgroup_create("events", group, 0)
        db.xreadgroup(group, "worker", {"events": ">"})
    run(removal[0], server, "--key", "events", "--archive", archive, *removal[1:])
    db.config_set("maxmemory-policy", "allkeys-lru")
    room = 2**20 + 40_000 * len(groups)  # the reserve, and less than the pending entries take
    db.config_set("maxmemory", db.info("memory")["used_memory"] + room)
    assert "it would evict" in run("restore", server, "--archive", archive).result["message"]
    assert db.info("stats")["evicted_keys"] == 0
    db.config_set("maxmemory", 0)
    assert run("restore", server, "--archive", archive).code == 0
    assert [group["pending"] for group in db.xinfo_groups("events")] == [2000] * len(groups)
