"""A carry-back takes neither old code's writes nor other programs' keys."""

import pytest

from tests.support.servers import client
from tests.support.split import SOURCE, begin, both, load, protecting, splitter

pytestmark = pytest.mark.any_server


@pytest.fixture
def split(server):
    load(server, 30)
    return splitter("--url", server.url)


class TestAfterTheHandOver:
    @pytest.fixture(autouse=True)
    def handed_over(self, split, db):
        split("copy", "--deploy", "dual-write", *begin("string"))
        both(db, "1:a", "dual")
        assert "handed over:" in split("verify").result["message"]

    def test_what_old_code_writes_after_the_rollback_stays(self, split, db):
        both(db, "2:a", "dual")
        both(db, "3:a", "dual")
        db.set("u:3:a", "new code")
        split("rollback")
        db.hset(SOURCE, mapping={"2:a": "old code", "new": "old code"})
        db.hdel(SOURCE, "4:a")
        wanted = db.hgetall(SOURCE) | {b"3:a": b"new code"}
        assert split("rollback", "--carry-back").code == 0
        assert db.hgetall(SOURCE) == wanted

    def test_a_change_to_the_field_alone_is_a_conflict(self, split, db):
        copied = db.get("u:2:a")
        db.hset(SOURCE, "2:a", "old code")
        assert split("rollback", "--carry-back").code == 1
        assert db.hget(SOURCE, "2:a") == b"old code"
        assert split("rollback", "--carry-back", "--prefer", "target").code == 0
        assert db.hget(SOURCE, "2:a") == copied

    def test_a_dual_write_is_not_listed_as_lacking(self, split, db):
        both(db, "2:a", "dual")
        assert "written-since" not in split("rollback").findings


@pytest.mark.parametrize("layout", ["json", "prefix"])
class TestKeysOfOthers:
    def test_one_that_was_there_before_is_not_carried_back(self, split, db, layout):
        db.hset("u:settings", "theme", "dark")
        before = db.hgetall(SOURCE)
        split("copy", *begin(layout))
        split("cutover")
        assert split("rollback", "--carry-back").code == 0
        assert db.hgetall(SOURCE) == before

    def test_a_newer_one_survives_the_cleanup(self, split, db, layout):
        split("copy", *begin(layout))
        split("cutover")
        db.hset("u:settings", "theme", "dark")
        split("rollback", "--carry-back")
        assert split("cleanup").code == 0
        assert db.keys("u:*") == [b"u:settings"]


def test_a_carry_back_fails_if_protected_targets_were_not_compared(split, server, db, tmp_path):
    split("copy", *begin("string"))
    split("cutover")
    db.set("u:1:a", "new code")
    protected = protecting(server, tmp_path, "u:*")
    assert protected("rollback", "--carry-back").code == 1
    assert "not-checked" in protected("rollback").findings
    assert split("rollback", "--carry-back").code == 0
    assert db.hget(SOURCE, "1:a") == b"new code"


def test_a_target_that_a_restart_took_back_does_not_overwrite_its_field(split, server, db):
    split("copy", *begin("string"))
    db.hset(SOURCE, "1:a", "newer")
    db.save()
    split("copy")
    server.restart()
    outcome = split("rollback", "--carry-back")
    assert client(server).hget(SOURCE, "1:a") == b"newer"
    assert outcome.code == 1


def test_a_target_that_has_grown_huge_is_not_carried_back_unasked(split, db):
    split("copy", *begin("json"))
    db.hset("u:1:a", mapping={f"part{number}": "x" * 100_000 for number in range(100)})
    assert "--allow-stall" in split("rollback", "--carry-back").result["message"]
    assert db.hstrlen(SOURCE, "1:a") < 100


def test_a_field_that_a_carry_back_deletes_is_shown_as_deleted(split, db):
    split("copy", *begin("string"))
    split("cutover")
    db.delete("u:1:a")
    changes = split("rollback", "--carry-back").result["changes"]
    assert [change["after"] for change in changes if change["subject"] == "1:a"] == [None]
