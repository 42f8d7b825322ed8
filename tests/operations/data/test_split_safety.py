"""A split loses no data when its source, its targets or its servers misbehave."""

import signal

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, start
from tests.support.proxy import Proxy
from tests.support.servers import client
from tests.support.split import RETIRED, SOURCE, begin, expected, field, load, splitter, targets


@pytest.fixture
def split(server):
    return splitter("--url", server.url)


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.mark.parametrize(("ttl_of_the_application", "least"), [(None, 4900), (90_000, 89_000)])
def test_a_longer_ttl_replaces_only_the_one_that_the_split_gave(
    split, server, db, proxy, ttl_of_the_application, least
):
    target = f"u:{field(0)}"
    load(server, 1)
    db.expire(SOURCE, 100)
    split("copy", *begin("string"))
    db.pipeline().hset(SOURCE, field(0), "new").set(target, "new", keepttl=True).expire(SOURCE, 5000).execute()
    if ttl_of_the_application:
        proxy.before("PEXPIREAT", lambda: db.expire(target, ttl_of_the_application))
    assert splitter("--url", proxy.url)("copy").code == 0
    assert db.ttl(target) > least


def make_again(db):
    db.pipeline().delete(SOURCE).hset(SOURCE, "new:a", '{"n":1}').execute()


def delete_targets(db, numbers):
    db.delete(*(f"u:{field(number)}" for number in numbers))


class TestMassDeletion:
    @pytest.mark.parametrize("size", [30, 600])
    @pytest.mark.parametrize("layout", ["json", "buckets"])
    def test_a_source_that_is_made_again_deletes_nothing_unasked(self, split, server, db, layout, size):
        load(server, size)
        split("copy", *begin(layout))
        original = db.hgetall(SOURCE)
        make_again(db)
        for phase in ("copy", "cutover"):
            outcome = split(phase)
            assert outcome.code == 1
            assert "--prefer source" in outcome.result["message"]
        assert targets(db) in (expected(layout, original), expected(layout, original | db.hgetall(SOURCE)))
        assert split("copy", "--prefer", "source").result["counts"]["deleted"] == size
        assert targets(db) == expected(layout, db.hgetall(SOURCE))
        db.hset(SOURCE, "other:a", '{"n":1}')
        db.hdel(SOURCE, "new:a")
        assert split("copy").result["counts"]["deleted"] == 1

    def test_check_foresees_the_stop(self, split, server, db):
        load(server, 300)
        split("copy", *begin("string"))
        make_again(db)
        assert "--prefer source" in split("copy", "--check", "--allow-touch").result["message"]
        assert split("copy", "--check", "--allow-touch", "--prefer", "source").result["counts"]["deleted"] == 300

    def test_a_source_of_other_fields_deletes_nothing_unasked(self, split, server, db):
        load(server, 300)
        split("copy", *begin("string"))
        db.delete(SOURCE)
        db.hset(SOURCE, mapping={f"other {number}": "x" for number in range(300)})
        assert [split("copy").code, split("copy").code, len(db.keys("u:*:*"))] == [1, 1, 300]

    @pytest.mark.slow
    @pytest.mark.parametrize("flags", [(), ("--prefer", "source")])
    def test_a_source_that_is_deleted_in_mid_pass_deletes_nothing(self, split, server, db, proxy, flags):
        load(server, 3000)
        split("copy", *begin("string"))
        db.hset(SOURCE, mapping={field(number): "changed" for number in range(0, 3000, 100)})
        rule = proxy.before(SOURCE, lambda: db.delete(SOURCE), at=[14])
        outcome = splitter("--url", proxy.url)("copy", *flags)
        assert rule.fired == 1
        assert outcome.code == 1
        assert len(targets(db)) == 3000

    def test_a_source_that_drains_over_many_passes_stops_at_half(self, split, server, db):
        load(server, 1000)
        split("copy", *begin("string"))
        codes = []
        for first in range(0, 800, 200):
            db.hdel(SOURCE, *map(field, range(first, first + 200)))
            codes.append(split("copy").code)
        assert codes == [0, 0, 1, 1]
        assert len(targets(db)) == 600

    @pytest.mark.slow
    @pytest.mark.parametrize("flags", [(), ("--prefer", "source", "--yes")])
    @pytest.mark.parametrize("mishap", [make_again, lambda db: db.pexpire(SOURCE, 0)], ids=["made again", "expires"])
    def test_follow_stops_when_its_source_goes(self, server, db, mishap, flags):
        load(server, 300)
        process = start("split", "--url", server.url, "--key", SOURCE, "--phase", "follow", *begin("string"), *flags)
        wait_until(lambda: db.dbsize() == 301, "the copy is made")
        mishap(db)
        wait_until(lambda: process.poll() is not None or db.dbsize() < 300, "follow has noticed")
        process.send_signal(signal.SIGTERM)
        assert finish(process).code == 1
        assert db.exists(*(f"u:{field(number)}" for number in range(300))) == 300

    def test_cleanup_after_a_rollback_keeps_targets_that_are_the_last_copy(self, split, server, db):
        load(server, 300)
        split("copy", *begin("string"))
        split("rollback")
        make_again(db)
        assert split("cleanup").code == 1
        assert len(targets(db)) == 300
        assert split("cleanup", "--prefer", "target").code == 0
        assert len(targets(db)) == 300

    def test_rollback_does_not_claim_a_source_that_is_gone(self, split, server, db):
        load(server, 30)
        split("copy", *begin("string"))
        db.delete(SOURCE)
        for flags in (["--check"], []):
            outcome = split("rollback", *flags)
            assert "source-gone" in outcome.findings
            assert outcome.code == 1
        assert split("cleanup").code == 1
        assert len(targets(db)) == 30
        assert split("cleanup", "--prefer", "source").code == 0
        assert targets(db) == {}


class TestTtls:
    @pytest.mark.parametrize("layout", ["json", "string", "buckets"])
    def test_targets_that_expired_by_the_old_ttl_are_copied_again(self, split, server, db, layout):
        load(server, 200)
        db.pexpire(SOURCE, 1500)
        split("copy", *begin(layout))
        assert db.expire(SOURCE, 5000)
        wait_until(lambda: not db.keys("u:*"), "the targets have expired")
        assert "200 fields verified" in split("cutover").result["message"]
        original = db.hgetall(RETIRED)
        assert split("cleanup").code == 0
        assert targets(db) == expected(layout, original)
        assert min(map(db.ttl, db.keys())) > 4900

    @pytest.mark.parametrize("layout", ["json", "prefix"])
    def test_a_renewal_reaches_targets_that_the_application_has_changed(self, split, db, layout):
        db.hset(SOURCE, mapping={"1:a": '{"a":1}', "2:a": '{"a":1}'})
        db.expire(SOURCE, 100)
        split("copy", *begin(layout))
        changed, with_own_ttl = ("u:1:a", "u:2:a") if layout == "json" else ("u:1", "u:2")
        db.hset(changed, "a", "new code")
        db.hset(with_own_ttl, "a", "new code")
        db.expire(with_own_ttl, 50)
        db.expire(SOURCE, 5000)
        split("copy")
        assert db.hget(changed, "a") == b"new code"
        assert db.ttl(changed) > 4900
        assert db.ttl(with_own_ttl) <= 50

    def test_a_renewal_whose_write_was_lost_is_made_again(self, split, server, db, proxy):
        load(server, 5)
        db.expire(SOURCE, 100)
        split("copy", *begin("string"))
        db.expire(SOURCE, 5000)
        rule = proxy.cut_before("PEXPIREAT")
        assert splitter("--url", proxy.url)("copy").code == 0
        assert rule.fired == 1
        assert min(map(db.ttl, db.keys())) > 4900


class TestTheLastCopy:
    def test_only_targets_that_were_seen_count_as_verified(self, split, server, db):
        load(server, 300)
        split("copy", *begin("string"))
        delete_targets(db, range(5))
        db.set(f"u:{field(9)}", "new code")
        outcome = split("cutover")
        assert outcome.code == 0
        assert outcome.result["counts"]["verified"] == 294
        assert outcome.result["message"].startswith("294 fields verified")
        delete_targets(db, range(10, 15))
        assert split("cutover").result["message"].startswith("289 fields verified")
        assert split("cleanup").result["counts"]["verified"] == 289
        assert db.exists(RETIRED) == 0
        assert db.dbsize() == 290

    def test_cutover_refuses_when_many_targets_are_gone(self, split, server, db):
        load(server, 300)
        split("copy", *begin("json"))
        delete_targets(db, range(100))
        codes = [split("verify").code, split("cutover", "--check", "--allow-touch").code, split("cutover").code]
        assert codes == [3, 1, 1]
        assert db.exists(SOURCE) == 1
        assert split("cutover", "--prefer", "source").result["counts"]["created"] == 100
        assert targets(db) == expected("json", db.hgetall(RETIRED))

    @pytest.mark.parametrize(("prefer", "left"), [("source", 300), ("target", 200)])
    def test_cleanup_refuses_when_many_targets_are_gone(self, split, server, db, prefer, left):
        load(server, 300)
        split("copy", *begin("string"))
        split("cutover")
        delete_targets(db, range(100))
        assert split("cleanup", "--check", "--allow-touch").code == 1
        outcome = split("cleanup")
        assert outcome.code == 1
        assert db.hlen(RETIRED) == 300
        assert "--prefer target" in outcome.result["message"]
        assert split("cleanup", "--prefer", prefer).code == 0
        assert db.exists(RETIRED) == 0
        assert db.dbsize() == left

    def test_cleanup_accepts_an_application_that_has_changed_every_target(self, split, server, db):
        load(server, 300)
        split("copy", *begin("string"))
        split("cutover")
        db.mset({f"u:{field(number)}": "new code" for number in range(300)})
        assert split("cleanup").code == 0
        assert db.exists(RETIRED) == 0

    def test_cleanup_keeps_a_field_that_no_target_has(self, split, server, db):
        load(server, 30)
        split("copy", *begin("string"))
        split("cutover")
        db.hset(RETIRED, "late", "write")
        assert split("cleanup").code == 1
        assert db.hlen(RETIRED) == 31
        assert split("cutover").code == 0
        assert split("cleanup").code == 0
        assert db.get("u:late") == b"write"

    @pytest.mark.slow
    def test_cleanup_waits_until_the_replicas_have_the_targets(self, sandbox, split, server, db):
        replica = sandbox.replica(server)
        load(server, 30)
        split("copy", *begin("string"))
        split("cutover")
        db.config_set("repl-timeout", 6)
        replica.process.send_signal(signal.SIGSTOP)
        db.set(f"u:{field(0)}", "only on the primary")
        outcome = split("cleanup")
        replica.process.send_signal(signal.SIGCONT)
        assert outcome.code == 1
        assert db.exists(RETIRED) == 1
        assert split("cleanup").code == 0
        assert db.exists(RETIRED) == 0

    def test_a_source_that_is_made_again_during_the_cutover_is_reported(self, split, server, db, proxy):
        load(server, 30)
        split("copy", *begin("string"))
        proxy.before("HLEN", lambda: db.exists(RETIRED) and db.hset(SOURCE, "late", "write"), at=range(100))
        outcome = splitter("--url", proxy.url)("cutover")
        assert "source-recreated" in outcome.findings
        assert outcome.code == 1

    def test_a_rename_that_answers_0_is_no_cutover(self, split, server, db, proxy):
        load(server, 30)
        split("copy", *begin("string"))
        before = targets(db)
        proxy.before("RENAMENX", lambda: db.hset(RETIRED, field(0), "a stranger's"))
        assert splitter("--url", proxy.url)("cutover").code == 1
        assert split("cleanup").code == 1
        assert split("cutover").code == 1
        assert db.hlen(SOURCE) == 30
        assert db.hlen(RETIRED) == 1
        assert targets(db) == before

    def test_a_rename_whose_answer_of_0_is_lost_is_no_cutover(self, split, server, db, proxy):
        load(server, 30)
        split("copy", *begin("string"))
        before = targets(db)
        proxy.cut_after("RENAMENX", then=lambda: db.hset(RETIRED, field(0), "a stranger's"))
        assert splitter("--url", proxy.url)("cutover").code == 1
        assert db.hlen(SOURCE) == 30
        assert db.hlen(RETIRED) == 1
        assert targets(db) == before


class TestRestarts:
    def test_a_copy_that_leaves_many_lost_targets_fails(self, split, server, db):
        load(server, 30)
        db.save()
        split("copy", *begin("string"))
        server.restart()
        assert split("copy").code == 1

    def test_targets_that_went_back_to_an_older_value_are_differences(self, split, server, db):
        load(server, 300)
        split("copy", *begin("string"))
        db.hset(SOURCE, field(0), "newer")
        db.save()
        split("copy")
        server.restart()
        assert "lost" in split("copy").findings
        assert split("verify").code == 3
        assert split("cutover").code == 1
        assert split("cutover", "--prefer", "source").code == 0
        assert client(server).get(f"u:{field(0)}") == b"newer"

    def test_targets_that_went_back_to_an_older_ttl_get_the_new_one(self, split, server, db):
        load(server, 30)
        db.expire(SOURCE, 100)
        split("copy", *begin("string"))
        db.expire(SOURCE, 5000)
        db.save()
        split("copy")
        server.restart()
        assert split("verify").code == 3
        assert split("cutover", "--prefer", "source").code == 0
        db = client(server)
        assert min(map(db.ttl, db.keys())) > 4900

    def test_targets_that_went_back_with_their_fields_are_still_followed(self, split, server, db):
        load(server, 30)
        split("copy", *begin("string"))
        db.save()
        db.hset(SOURCE, field(0), "lost by the restart")
        split("copy")
        server.restart()
        split("copy")
        db = client(server)
        db.hset(SOURCE, field(0), "newest")
        assert split("cutover").code == 0
        assert db.get(f"u:{field(0)}") == b"newest"

    def test_a_restart_that_undoes_the_cutover_is_noticed(self, split, server, db):
        load(server, 300)
        db.save()
        split("copy", *begin("string"))
        split("cutover")
        server.restart()
        db = client(server)
        assert split("cleanup").code == 1
        assert split("cutover").code == 1
        assert db.hlen(SOURCE) == 300
        assert split("cutover", "--prefer", "source").code == 0
        assert split("cleanup").code == 0
        assert db.dbsize() == 300


class TestTwoFleets:
    @pytest.fixture
    def shops(self, sandbox, tmp_path):
        """Two servers with the same hash, which their inventories both call `shop`."""
        shops = []
        for name in ("first", "second"):
            load(server := sandbox.server(), 300)
            line = f"shop ansible_host=127.0.0.1 redis_port={server.port} redis_password={server.password}\n"
            (inventory := tmp_path / f"{name}.ini").write_text(line)
            shops.append((splitter("-i", inventory), client(server)))
        return shops

    def test_each_has_a_split_of_its_own(self, shops):
        (first, first_db), (second, second_db) = shops
        wanted = expected("json", first_db.hgetall(SOURCE))
        first("copy", *begin("json"))
        assert "no journal" in second("cutover").result["message"]
        assert second("copy", *begin("json")).result["counts"]["created"] == 300
        for split, db in ((second, second_db), (first, first_db)):
            assert split("cutover").code == 0
            assert split("cleanup").code == 0
            assert targets(db) == wanted
