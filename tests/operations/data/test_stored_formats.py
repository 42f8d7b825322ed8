"""The samples of the data tasks' formats open. They are never changed, only added to."""

import json

import pytest

from tests.support.samples import load_archived, load_split
from tests.support.servers import client, snapshot
from tests.test_compatibility import SAMPLES, run, stored  # noqa: F401

pytestmark = pytest.mark.any_server


@pytest.fixture
def store(request):
    return request.getfixturevalue("stored")


@pytest.mark.parametrize(
    "source", [("--archive", "archive-2.ndjson"), ("--backup", "backup-1")], ids=lambda each: each[1]
)
def test_the_keys_come_back(server, db, source):
    load_archived(original := client(server, 1))
    assert run(server, "restore", source[0], SAMPLES / source[1]).code == 0
    assert snapshot(db) == snapshot(original)
    assert db.xpending("stream", "billing") == original.xpending("stream", "billing")


def test_replaced_keys_are_known_by_the_digests_of_what_took_their_place(server, db):
    archive = SAMPLES / "archive-2-replaced.ndjson"
    db.set("small", "new")
    db.xadd("stream", {"by": "new"}, "1-1")
    run_id = json.loads(archive.read_text().splitlines()[1])["id"]
    assert (
        run(
            server,
            "restore",
            "--archive",
            archive,
            "--run",
            run_id,
            "--source",
            json.loads(archive.read_text().splitlines()[2])["source"],
        ).code
        == 0
    )
    assert db.get("small") == b"old"
    assert db.xrange("stream") == [(b"1-1", {b"by": b"old"})]


def test_an_archive_of_version_1_gets_no_pages(server, db, tmp_path):
    (archive := tmp_path / "old.ndjson").write_bytes((SAMPLES / "archive-1-trim.ndjson").read_bytes())
    db.set("a", 1)
    assert run(server, "delete", "--match", "*", "--archive", archive).result["counts"]["keys"] == 1
    assert b'"record":"page"' not in archive.read_bytes()


@pytest.mark.parametrize("version", [4, 5])
def test_a_split_goes_on_from_its_journal(store, server, db, version):
    load_split(db)
    db.hset("user:1", mapping={"name": "Ann", "tags": "[1]"})
    db.hset("user:2", "name", "Bob")
    db.hset("users", "1", '{"name":"Anna"}')
    store(f"split-{version}.sql", server)
    assert run(server, "split", "--key", "users").result["counts"]["updated"] == 1
    assert db.hgetall("user:1") == {b"name": b"Anna"}


def test_a_follower_knows_its_own_copies_from_its_journal(store, server, db):
    db.set("a", "changed")
    (target := client(server, 1)).mset({"a": 1, "b": 2})
    store("copy-1.sql", server)
    store("copy-1-records.sql", server)
    assert (
        run(server, "copy", "--match", "*", "--to", server.url, "--to-db", 1, "--follow", "--until-quiet", "1ms").code
        == 0
    )
    assert snapshot(target) == snapshot(db)
