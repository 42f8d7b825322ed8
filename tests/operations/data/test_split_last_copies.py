"""A split's cleanup does not silently remove the only lasting copy of a field."""

from pathlib import Path

import pytest

from tests.support.cli import remedis
from tests.support.split import RETIRED, SOURCE, begin, both, protecting, splitter, targets

HOUR = 3600


@pytest.fixture
def split(server):
    return splitter("--url", server.url)


def restore(server, cleanup):
    archive = Path(cleanup.findings["last-copies-saved"]["message"].rpartition(" in ")[2])
    assert remedis("restore", "--url", server.url, "--archive", archive, "--yes").code == 0


def finish_other_split(server, db):
    db.hset("eu", "1", "same")
    for flags in (["--into", "u:eu:*", "--layout", "string"], ["--phase", "cutover"], ["--phase", "cleanup"]):
        assert remedis("split", "--url", server.url, "--key", "eu", "--quiet-for", "50ms", "--yes", *flags).code == 0


@pytest.mark.parametrize("deploy", ["switch", "dual-write"])
def test_a_field_is_archived_if_an_equal_key_with_a_ttl_was_there(server, db, split, deploy):
    db.hset(SOURCE, mapping={"cached": "1", "lasting": "2"})
    db.set("u:cached", "1", ex=HOUR)
    split("copy", *begin("string"), "--deploy", deploy)
    assert split("verify").code == 0
    cutover = split("cutover")
    assert cutover.code == 0
    assert "targets-expire-early" in cutover.findings
    cleanup = split("cleanup")
    assert cleanup.code == 0
    assert db.ttl("u:cached") > 0
    restore(server, cleanup)
    assert db.hgetall(RETIRED) == {b"cached": b"1"}


def test_all_fields_are_archived_if_their_buckets_got_a_ttl_after_the_copy(server, db, split):
    fields = {b"%d" % number: b"v" for number in range(1200)}
    db.hset(SOURCE, mapping=fields)
    split("copy", *begin("buckets"))
    for key in targets(db):
        db.expire(key, HOUR)
    split("cutover")
    restore(server, split("cleanup"))
    assert db.hgetall(RETIRED) == fields


def test_targets_that_expire_with_their_source_need_no_archive(db, split):
    db.hset(SOURCE, "a", "1")
    db.expire(SOURCE, HOUR)
    split("copy", *begin("string"))
    split("cutover")
    cleanup = split("cleanup")
    assert cleanup.code == 0
    assert not {"targets-expire-early", "last-copies-saved"} & set(cleanup.findings)


def test_a_cleanup_after_a_rollback_keeps_the_targets_of_a_split_with_a_narrower_pattern(server, db, split):
    db.hset(SOURCE, mapping={"eu:1": "same", "us:1": "other"})
    split("copy", *begin("string"))
    finish_other_split(server, db)
    split("rollback")
    assert split("cleanup").code == 1
    assert db.get("u:eu:1") == b"same"


def test_a_narrower_pattern_that_matches_no_target_does_not_stop_that_cleanup(server, db, split):
    db.hset(SOURCE, "us:1", "other")
    split("copy", *begin("string"))
    finish_other_split(server, db)
    split("rollback")
    assert split("cleanup").code == 0
    assert targets(db) == {b"u:eu:1": b"same"}


def test_a_cutover_does_not_shorten_the_ttls_that_new_code_has_renewed(db, split):
    db.hset(SOURCE, "a", "1")
    db.expire(SOURCE, 100)
    split("copy", *begin("string"), "--deploy", "dual-write")
    both(db, "b", "dual")
    assert "handed over:" in split("verify").result["message"]
    db.expire(SOURCE, 200)
    db.expire("u:a", HOUR)
    assert split("cutover").code == 0
    assert db.ttl("u:a") > 200


@pytest.mark.parametrize("words", [["cutover"], ["cleanup", "--prefer", "source"]], ids=["cutover", "cleanup"])
def test_a_ttl_on_the_retired_source_does_not_reach_the_targets(db, split, words):
    db.hset(SOURCE, "a", "1")
    split("copy", *begin("string"))
    split("cutover")
    db.expire(RETIRED, HOUR)
    assert split(*words).code == 0
    assert db.ttl("u:a") == -1


def test_a_second_cutover_keeps_the_target_of_a_field_that_has_expired(server, db, split):
    if server.call("COMMAND", "INFO", "HEXPIRE") == [None]:
        pytest.skip("this server has no TTLs on fields")
    db.hset(SOURCE, mapping={"a": "1", "b": "2"})
    server.call("HEXPIRE", SOURCE, HOUR, "FIELDS", 1, "a")
    split("copy", *begin("string"))
    split("cutover")
    db.persist("u:a")
    server.call("HPEXPIREAT", RETIRED, 1, "FIELDS", 1, "a")
    assert not split("cutover", "--check", "--allow-touch").result["counts"].get("deleted")
    assert split("cutover").code == 0
    assert db.get("u:a") == b"1"


def test_a_cleanup_keeps_a_retired_source_that_is_protected(server, db, split, tmp_path):
    db.hset(SOURCE, "a", "1")
    split("copy", *begin("string"))
    split("cutover")
    assert protecting(server, tmp_path, "*:remedis-retired")("cleanup").code == 1
    assert db.exists(RETIRED) == 1


@pytest.mark.parametrize("layout", ["string", "prefix"])
def test_a_target_that_is_copied_again_does_not_get_the_retired_sources_ttl(db, split, layout):
    db.hset(SOURCE, mapping={"a:1": "1", "a:2": "2"})
    split("copy", *begin(layout))
    split("cutover")
    db.expire(RETIRED, HOUR)
    db.delete(*targets(db))
    assert split("cleanup", "--prefer", "source").code == 0
    assert {db.ttl(key) for key in targets(db)} == {-1}


def test_a_rollback_warns_of_a_ttl_that_the_retired_source_got(db, split):
    db.hset(SOURCE, "a", "1")
    split("copy", *begin("string"))
    split("cutover")
    db.expire(RETIRED, HOUR)
    assert "ttl-not-carried" in split("rollback").findings


@pytest.mark.parametrize("flags", [[], ["--check", "--allow-touch"]], ids=["run", "check"])
def test_a_copy_fails_if_many_targets_are_gone(db, split, flags):
    db.hset(SOURCE, mapping={"a": "1", "b": "2"})
    split("copy", *begin("string"))
    db.delete(*targets(db))
    assert split("copy", *flags).code == 1
    assert split("copy", *flags, "--prefer", "target").code == 0
    assert split("copy", *flags, "--prefer", "source").code == 0
