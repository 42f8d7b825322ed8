import random

import pytest

from tests.support.cli import remedis
from tests.support.dumps import load_variety, mutate
from tests.support.exact import dump_of, exact_snapshot, restore
from tests.support.servers import client

pytestmark = pytest.mark.any_server


def load_carts(db, mark):
    db.hset("cart:1", mapping={"item": mark})
    db.rpush("cart:2", *(f"{mark}{number}" for number in range(3000)))
    db.set("other", mark)


def test_chosen_keys_come_back_and_newer_ones_stay(server, db, tmp_path):
    load_carts(db, "old")
    dump = dump_of(server, tmp_path / "dump.rdb")
    db.flushall()
    db.hset("cart:1", "item", "new")
    outcome = restore(server, "--rdb", dump, "--match", "cart:*")
    assert outcome.code == 1
    assert outcome.findings["conflict"]["subject"] == "cart:1"
    assert sorted(db.keys()) == [b"cart:1", b"cart:2"]
    assert db.hget("cart:1", "item") == b"new"
    assert restore(server, "--rdb", dump, "--key", "misspelt").code == 1


def test_replace_saves_what_it_overwrites_and_undo_puts_that_back(server, db, tmp_path, monkeypatch):
    load_carts(db, "old")
    dumped, dump = exact_snapshot(db), dump_of(server, tmp_path / "dump.rdb")
    db.flushall()
    load_carts(db, "new")
    before = exact_snapshot(db)
    done = restore(server, "--rdb", dump, "--replace", "--archive", tmp_path / "replaced.ndjson", "--yes")
    assert exact_snapshot(db) == dumped
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    assert remedis("undo", done.json["run"], "--yes").code == 0
    assert exact_snapshot(db) == before
    assert remedis("undo", done.json["run"], "--yes", "--json").result["status"] == "ok"


def test_replace_takes_a_deleted_key_from_an_archive_too(server, db, tmp_path):
    load_carts(db, "old")
    before, archive = exact_snapshot(db), tmp_path / "saved.ndjson"
    assert remedis("delete", "--url", server.url, "--match", "*", "--archive", archive, "--yes").code == 0
    load_carts(db, "new")
    assert restore(server, "--archive", archive, "--replace", "--yes").result["counts"]["replaced_keys"] == 3
    assert exact_snapshot(db) == before


def test_expired_keys_stay_out_unless_ttls_are_ignored(sandbox, tmp_path):
    server = sandbox.server("rdbchecksum no")
    db = client(server)
    db.set("a", 1, pxat=2**42)
    dump = dump_of(server, tmp_path / "dump.rdb")
    dump.write_bytes(dump.read_bytes().replace((2**42).to_bytes(8, "little"), (2**30).to_bytes(8, "little")))
    db.flushall()
    assert "expired" in restore(server, "--rdb", dump).findings
    assert db.dbsize() == 0
    assert restore(server, "--rdb", dump, "--ignore-ttl").code == 0
    assert db.ttl("a") == -1


def test_databases_that_have_no_place_are_refused_before_any_write(server, db, cluster, tmp_path):
    db.set("zero", 0)
    client(server, 2).set("two", 2)
    dump = dump_of(server, tmp_path / "dump.rdb")
    assert "--from-db" in restore(cluster[0], "--rdb", dump).result["message"]
    assert sum(client(node).dbsize() for node in cluster) == 0
    assert restore(cluster[0], "--rdb", dump, "--from-db", 2, "--db", 0).result["counts"] == {"keys": 1}


@pytest.mark.parametrize("checksum", ["yes", "no"])
def test_a_damaged_dump_is_refused_before_any_write(sandbox, server, tmp_path, checksum):
    load_variety(source := sandbox.server(f"rdbchecksum {checksum}"), 40)
    sound, chance = dump_of(source, path := tmp_path / "dump.rdb").read_bytes(), random.Random(1)
    codes = set()
    for content in (sound[:-20], *(mutate(sound, chance) for _ in range(12))):
        server.call("FLUSHALL")
        path.write_bytes(content)
        outcome = restore(server, "--rdb", path)
        codes.add(outcome.code)
        assert "report this as a bug" not in outcome.text
        assert outcome.code != 2 or server.client.key_count() == 0
    assert codes == {2} if checksum == "yes" else 2 in codes


def test_a_saved_plan_holds_for_the_dump_that_it_was_made_from(server, db, tmp_path, monkeypatch):
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    db.set("price", "planned")
    dump = dump_of(server, tmp_path / "dump.rdb")
    db.set("price", "unseen")
    later = dump_of(server, tmp_path / "later.rdb")
    db.set("price", "live")
    assert restore(server, "--rdb", dump, "--replace", "--save-plan", tmp_path / "plan").code == 0
    later.replace(dump)
    outcome = remedis("apply", tmp_path / "plan", "--yes")
    assert outcome.code == 1
    assert "the dump has changed" in outcome.text
    assert db.get("price") == b"live"


def test_undo_leaves_keys_whose_ttl_or_groups_have_changed_since(server, db, tmp_path, monkeypatch):
    def load(mark):
        db.flushall()
        load_carts(db, mark)
        db.set("untouched", mark, ex=9999)
        for key in ("read", "joined"):
            db.xadd(key, {"by": mark})
            db.xgroup_create(key, "group", 0)

    load("old")
    dump = dump_of(server, tmp_path / "dump.rdb")
    load("new")
    done = restore(server, "--rdb", dump, "--replace", "--archive", tmp_path / "replaced.ndjson", "--yes")
    db.expire("cart:1", 9999)
    db.expire("cart:2", 9999)
    db.xreadgroup("group", "worker", {"read": ">"})
    db.xgroup_create("joined", "newteam", 0)
    changed = ("cart:1", "cart:2", "read", "joined")
    before = list(map(db.dump, changed))
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    assert remedis("undo", done.json["run"], "--yes").code == 1
    assert list(map(db.dump, changed)) == before
    assert db.get("untouched") == b"new"


@pytest.mark.parametrize(
    ("dumped", "now", "counted"),
    [(None, 600, "conflicts"), (9999, 600, "conflicts"), (600, 9999, "present_keys"), (600, None, "present_keys")],
)
def test_a_key_that_would_expire_sooner_than_in_the_dump_is_a_conflict(server, db, tmp_path, dumped, now, counted):
    def set_ttls(seconds):
        for key in db.scan_iter():
            db.expire(key, seconds) if seconds else db.persist(key)

    load_carts(db, "same")
    set_ttls(dumped)
    dump = dump_of(server, tmp_path / "dump.rdb")
    set_ttls(now)
    assert restore(server, "--rdb", dump).result["counts"] == {counted: 3}


def test_a_saved_plan_overwrites_only_what_it_showed_so(server, db, tmp_path, monkeypatch):
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    load_carts(db, "old")
    dump = dump_of(server, tmp_path / "dump.rdb")
    db.flushall()
    db.set("other", "seen")
    assert restore(server, "--rdb", dump, "--replace", "--save-plan", tmp_path / "plan").code == 0
    db.mset({"cart:1": "unseen", "cart:2": "unseen"})
    assert remedis("apply", tmp_path / "plan", "--yes").code == 1
    assert db.mget("cart:1", "cart:2", "other") == [b"unseen", b"unseen", b"old"]


def test_several_exclusions_in_one_value_are_refused(server, db, tmp_path):
    db.set("order:1", "old")
    dump = dump_of(server, tmp_path / "dump.rdb")
    db.set("order:1", "new")
    assert restore(server, "--rdb", dump, "--replace", "--exclude", "order:*,pay:*", "--yes").code == 2
    assert db.get("order:1") == b"new"
