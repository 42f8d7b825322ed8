"""A split writes only keys that it can account for, and says how far behind it is."""

import signal
from zlib import crc32

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis, start
from tests.support.proxy import Proxy
from tests.support.servers import client
from tests.support.split import SOURCE, begin, expected, load, splitter, targets

DUAL = ["--deploy", "dual-write"]


@pytest.fixture
def split(server):
    load(server, 300)
    return splitter("--url", server.url)


def write_both(db, layout, name, value=b'{"n":1,"v":"new"}'):
    db.hset(SOURCE, name, value)
    for key, content in expected(layout, {name: value}).items():
        db.hset(key, mapping=content) if isinstance(content, dict) else db.set(key, content)


@pytest.mark.any_server
class TestKeysOfOthers:
    @pytest.mark.parametrize("layout", ["buckets", "prefix"])
    def test_a_hash_that_was_there_gets_no_field_and_no_ttl(self, split, db, layout):
        db.expire(SOURCE, 5000)
        db.hset("u:0", "name", "Ann")
        assert split("copy", *DUAL, *begin(layout), "--check", "--allow-touch").findings["conflict"]["subject"] == "u:0"
        assert split("copy", *DUAL, *begin(layout)).findings["conflict"]["subject"] == "u:0"
        split("copy", "--prefer", "source")
        assert db.hgetall("u:0") == {b"name": b"Ann"}
        assert db.ttl("u:0") == -1
        assert split("verify").code == 3
        db.delete("u:0")
        split("copy")
        assert targets(db) == expected(layout, db.hgetall(SOURCE))

    @pytest.mark.parametrize("layout", ["buckets", "prefix"])
    def test_a_dual_write_from_before_the_copy_is_no_conflict(self, split, db, layout):
        write_both(db, layout, b"1:a")
        assert "conflict" not in split("copy", *DUAL, *begin(layout)).findings
        assert targets(db) == expected(layout, db.hgetall(SOURCE))

    def test_a_key_that_was_there_stays_when_its_field_comes_later(self, split, db):
        db.set("u:settings", "of another program")
        split("copy", *DUAL, *begin("string"))
        db.hset(SOURCE, "settings", "a user")
        assert split("copy").findings["conflict"]["subject"] == "u:settings"
        assert db.get("u:settings") == b"of another program"


@pytest.mark.any_server
class TestTargetsWithoutAField:
    @pytest.mark.parametrize("layout", ["json", "string", "prefix", "buckets"])
    def test_they_hold_up_the_handover(self, split, db, layout):
        db.set("u:settings", "of another program")
        split("copy", *DUAL, *begin(layout))
        write_both(db, layout, b"1:a")
        write_both(db, layout, b"999:a")
        db.hdel(SOURCE, "999:a")
        outcome = split("verify")
        assert outcome.code == 3
        assert "999:a outlives" in outcome.findings["difference"]["message"]
        assert split("copy", "--prefer", "source", "--check", "--allow-touch").result["counts"]["deleted"] == 1
        assert split("copy", "--prefer", "source").result["counts"]["deleted"] == 1
        assert "handed over:" in split("verify").result["message"]
        assert targets(db) == expected(layout, db.hgetall(SOURCE)) | {b"u:settings": b"of another program"}

    def test_a_copy_removes_them_unasked_only_from_its_own_keys(self, split, db):
        split("copy", *DUAL, *begin("prefix"))
        db.hset("u:1", "z", "deleted from the source")
        db.hset("u:sessions", "z", "of another program")
        split("copy")
        assert not db.hexists("u:1", "z")
        assert db.exists("u:sessions")


@pytest.mark.any_server
def test_verify_needs_no_confirmation_and_its_check_hands_nothing_over(split, server, db):
    split("copy", *DUAL, *begin("buckets"))
    db.pipeline().hset(SOURCE, "1:a", "dual").hset(f"u:{crc32(b'1:a') % 7}", "1:a", "dual").execute()
    assert "would try" in split("verify", "--check", "--allow-touch").result["message"]
    assert "must have passed" in split("cutover").result["message"]
    outcome = remedis("split", "--url", server.url, "--key", SOURCE, "--phase", "verify", "--quiet-for", "50ms")
    assert "handed over:" in outcome.text


@pytest.mark.any_server
def test_a_journal_is_dropped_once_nothing_of_its_split_is_left(split, server, db):
    split("copy", *begin("string"))
    assert "was begun with" in split("copy", *begin("json")).result["message"]
    db.flushall()
    load(server, 30)
    assert split("copy", *begin("json"), "--check", "--allow-touch").result["counts"]["created"] == 30
    assert "stale-journal" in split("copy", *begin("json")).findings
    assert targets(db) == expected("json", db.hgetall(SOURCE))


class TestFollowedReplica:
    @pytest.fixture
    def replica(self, sandbox, server, split, db):
        replica = sandbox.replica(server)
        process = start("split", "--url", server.url, "--key", SOURCE, "--phase", "follow", *begin("string"))
        wait_until(lambda: len(db.keys("u:*")) == 300, "follow has copied")
        yield replica
        process.kill()
        process.communicate()

    def status(self, split):
        return split("status", "--timeout", "1s").result["tables"]["status"][0]

    def test_its_shutdown_does_not_wait_for_an_offset_that_we_never_confirm(self, replica):
        assert client(replica).info("replication")["slave0"]["offset"] == 0
        if replica.client.setting("shutdown-timeout"):
            replica.call("CONFIG", "SET", "shutdown-timeout", 3600)
        replica.process.terminate()
        assert replica.process.wait(60) == 0

    def test_the_lag_grows_while_it_is_cut_off(self, replica, split, db):
        replica.process.send_signal(signal.SIGSTOP)
        db.hset(SOURCE, "afterwards", 1)
        try:
            wait_until(lambda: (self.status(split)["lag"] or 0) > 2, "status shows the lag")
        finally:
            replica.process.send_signal(signal.SIGCONT)
        wait_until(lambda: db.exists("u:afterwards"), "follow has caught up")


def test_follow_is_not_in_sync_while_the_link_of_its_replica_is_dark(sandbox, server, split, db):
    with Proxy(server) as proxy:
        replica = sandbox.replica(server)
        replica.call("REPLICAOF", "127.0.0.1", proxy.port)
        wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "it is behind the proxy")
        process = start("split", "--url", server.url, "--key", SOURCE, "--phase", "follow", *begin("string"))
        try:
            wait_until(lambda: len(db.keys("u:*")) == 300, "follow has copied")
            proxy.delay = 3600
            db.hset(SOURCE, "afterwards", 1)
            wait_until(lambda: (split("status").result["tables"]["status"][0]["lag"] or 0) > 4, "status shows the lag")
        finally:
            process.kill()
            process.communicate()


@pytest.mark.any_server
def test_a_split_that_is_abandoned_leaves_the_targets_that_another_relies_on(server, db):
    def split(key, *flags):
        return remedis("split", "--url", server.url, "--yes", "--key", key, "--quiet-for", "1ms", *flags)

    for key in ("first", "second"):
        db.hset(key, mapping={"1": "a", "2": "b"})
        assert split(key, "--into", "u:*", "--layout", "string").code == 0
    for key, phase in (("second", "cutover"), ("second", "cleanup"), ("first", "rollback")):
        assert split(key, "--phase", phase).code == 0
    assert split("first", "--phase", "cleanup").code == 1
    assert db.mget("u:1", "u:2") == [b"a", b"b"]


@pytest.mark.any_server
class TestConflicts:
    @pytest.mark.parametrize("flags", [[], ["--check", "--allow-touch"]], ids=["run", "check"])
    def test_a_copy_that_leaves_many_fields_behind_fails(self, split, db, flags):
        db.mset({f"u:{bucket}": "of another program" for bucket in range(7)})
        outcome = split("copy", *begin("buckets"), *flags)
        assert outcome.code == 1
        assert "300 of its 300 fields" in outcome.findings["not-copied"]["message"]

    def test_prefer_source_is_not_offered_for_a_key_of_others(self, split, db):
        db.set("u:1:a", "of another program")
        assert "rename that key" in split("copy", *begin("string")).findings["conflict"]["message"]

    def test_a_check_foretells_that_prefer_source_does_not_settle_it(self, split, db):
        db.set("u:1:a", "of another program")
        split("copy", *begin("string"))
        assert split("cutover", "--prefer", "source", "--check", "--allow-touch").code == 1
