"""`undo` puts things back in the right order, and exits 1 if it leaves anything undone, by every route."""

import fcntl
import json

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cleanup import hold_midway, load_list, numbers, run
from tests.support.cli import Dialogue, finish, remedis
from tests.support.exact import dump_of, exact_snapshot
from tests.support.proxy import Proxy
from tests.support.servers import await_replicas, client, cluster_client


@pytest.fixture(params=["yes", "prompt", "saved plan"])
def undo(request, server, tmp_path, monkeypatch):
    """A function that undoes a run by one route, and returns the exit code."""
    monkeypatch.setenv("REDISCLI_AUTH", server.password)

    def undo(run_id):
        if request.param == "yes":
            return remedis("undo", run_id, "--yes").code
        if request.param == "prompt":
            return Dialogue("undo", run_id).answer("y").code
        remedis("undo", run_id, "--save-plan", tmp_path / "undo.plan")
        return remedis("apply", tmp_path / "undo.plan", "--yes").code

    return undo


def trim(server, keep, archive):
    return run("trim", server, "--key", "log", "--keep-last", keep, "--archive", archive).json["run"]


def play(server, tmp_path, *steps):
    (tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", "tasks": steps}]))
    return run("play", server, tmp_path / "book.yml").json["run"]


@pytest.mark.any_server
class TestLeftUndone:
    def test_a_key_that_has_changed(self, server, db, tmp_path, undo):
        db.mset({"a": 1, "b": 2})
        run_id = run("delete", server, "--match", "*", "--archive", tmp_path / "f").json["run"]
        db.set("a", "new")
        assert undo(run_id) == 1
        assert db.mget("a", "b") == [b"new", b"2"]

    def test_a_ttl_that_has_changed(self, server, db, undo):
        db.mset({"a": 1, "b": 2})
        run_id = run("expire", server, "--match", "*", "--ttl", "1h").json["run"]
        db.expire("a", 9000)
        assert undo(run_id) == 1
        assert db.ttl("a") > 0
        assert db.ttl("b") == -1

    def test_a_key_that_goes_just_before_the_write(self, server, db):
        db.set("a", 1)
        with Proxy(server) as proxy:
            run_id = run("expire", proxy, "--key", "a", "--ttl", "1h").json["run"]
            proxy.before("PERSIST", lambda: db.delete("a"))
            assert "expired" in run("undo", proxy, run_id).findings

    def test_a_setting_that_has_changed(self, server, db, undo):
        run_id = run("harden", server, "--set", "hz=20", "--set", "timeout=50").json["run"]
        db.config_set("timeout", 60)
        assert undo(run_id) == 1
        assert db.config_get("hz", "timeout") == {"hz": "10", "timeout": "60"}

    @pytest.mark.parametrize("task", ["delete", "expire"])
    def test_a_key_that_has_expired(self, server, db, tmp_path, task):
        db.set("a", 1, px=1500 if task == "delete" else None)
        db.set("clock", 1, px=1500)
        flags = ["--archive", tmp_path / "f"] if task == "delete" else ["--ttl", "1ms"]
        run_id = run(task, server, "--key", "a", *flags).json["run"]
        wait_until(lambda: not db.exists("a", "clock"), "its time has passed")
        outcome = run("undo", server, run_id)
        assert outcome.code == 1
        assert "expired" in outcome.findings

    @pytest.mark.parametrize("task", ["delete", "expire"])
    def test_a_key_that_is_protected(self, server, db, tmp_path, task):
        db.set("a", 1)
        flags = ["--archive", tmp_path / "f"] if task == "delete" else ["--ttl", "1h"]
        run_id = run(task, server, "--key", "a", *flags).json["run"]
        login = f"ansible_host=127.0.0.1 redis_port={server.port} redis_password={server.password}"
        (tmp_path / "fleet.ini").write_text(f"shop {login} redis_protect=a")
        outcome = remedis("undo", run_id, "-i", tmp_path / "fleet.ini", "--yes", "--json")
        assert outcome.code == 1
        assert "protected" in outcome.findings

    def test_the_trim_of_a_stream(self, server, db, tmp_path):
        for number in range(1, 301):
            db.xadd("log", {"n": number}, f"{number}-1")
        outcome = run("undo", server, trim(server, 10, tmp_path / "f"))
        assert outcome.code == 1
        assert "a stream takes no entries before" in outcome.findings["conflict"]["message"]

    def test_nothing_is_left_by_a_second_undo(self, server, db, tmp_path):
        load_list(server, 100)
        db.mset({"a": 1, "b": 2})
        run_id = play(
            server,
            tmp_path,
            {"expire": {"key": "a", "ttl": "1h"}},
            {"delete": {"key": "b", "archive": str(tmp_path / "f")}},
            {"trim": {"key": "log", "keep_last": 5, "archive": str(tmp_path / "f")}},
            {"harden": {"set": {"hz": 20}}},
        )
        assert run("undo", server, run_id).code == 0
        assert run("undo", server, run_id).code == 0

    def test_a_key_that_is_deleted_after_its_undo_stays_deleted(self, server, db, tmp_path):
        load_list(server, 100)
        run("undo", server, run_id := trim(server, 10, tmp_path / "f"))
        db.delete("log")
        assert run("undo", server, run_id).code == 0
        assert not db.exists("log")

    @pytest.mark.parametrize("keep", [0, 10])
    @pytest.mark.parametrize("taken", [5, 20])
    def test_jobs_that_were_done_after_a_partial_undo_do_not_come_back(self, server, db, tmp_path, keep, taken):
        load_list(server, 20)
        for number in range(20):
            db.xadd("log:stream", {"n": number})
        flags = ["--match", "log*", "--keep-last", keep, "--archive", tmp_path / "f"]
        run_id = run("trim", server, *flags).json["run"]
        assert remedis("undo", run_id, "--url", server.url, "--yes").code == 1
        db.ltrim("log", taken, -1)
        assert remedis("undo", run_id, "--url", server.url, "--yes").code == 1
        assert db.llen("log") == 20 - taken


@pytest.mark.any_server
class TestOrderOfAList:
    @pytest.fixture(autouse=True)
    def log(self, server):
        load_list(server, 12)

    def test_two_archives_go_back_from_the_last(self, server, db, tmp_path):
        first = trim(server, 8, tmp_path / "a")
        second = trim(server, 4, tmp_path / "b")
        for refused in (run("undo", server, first), run("restore", server, "--archive", tmp_path / "a")):
            assert refused.code == 1
            assert second in refused.findings["changed-since"]["message"]
        assert run("restore", server, "--archive", tmp_path / "b").code == 0
        assert run("undo", server, first).code == 0
        assert db.lrange("log", 0, -1) == numbers(0, 12)

    @pytest.mark.parametrize("undone_first", [True, False])
    def test_a_whole_archive_gives_an_absent_list_each_element_once(self, server, db, tmp_path, undone_first):
        trimmed = trim(server, 8, archive := tmp_path / "f")
        if undone_first:
            run("undo", server, trimmed)
        run("undo", server, run("delete", server, "--key", "log", "--archive", archive).json["run"])
        run("undo", server, trimmed)
        db.delete("log")
        assert run("restore", server, "--archive", archive).code == 0
        assert db.lrange("log", 0, -1) == numbers(0, 12)

    def test_a_later_archive_counts_while_its_run_still_has_it_open(self, server, db, tmp_path):
        trim(server, 8, tmp_path / "a")
        trim(server, 4, tmp_path / "b")
        with (tmp_path / "b").open("rb") as in_use:
            fcntl.flock(in_use, fcntl.LOCK_EX)
            assert "changed-since" in run("restore", server, "--archive", tmp_path / "a").findings
        assert db.lrange("log", 0, -1) == numbers(8, 12)

    def test_merge_goes_without_the_later_archive(self, server, db, tmp_path):
        trim(server, 8, tmp_path / "a")
        trim(server, 4, tmp_path / "b")
        assert run("restore", server, "--archive", tmp_path / "a", "--merge").code == 0
        assert db.lrange("log", 0, -1) == numbers(0, 4) + numbers(8, 12)

    @pytest.mark.parametrize("last", [{"trim": {"keep_last": 3}}, {"delete": {}}], ids=["trim", "delete"])
    def test_a_playbook_that_goes_back_to_an_archive(self, server, db, tmp_path, undo, last):
        a, b = ({"key": "log", "archive": str(tmp_path / name)} for name in "ab")
        steps = [{"trim": {**a, "keep_last": 9}}, {"trim": {**b, "keep_last": 6}}]
        run_id = play(server, tmp_path, *steps, {task: a | options for task, options in last.items()})
        assert [run("restore", server, "--archive", tmp_path / name).code for name in "ab"] == [1, 1]
        assert undo(run_id) == 0
        assert db.lrange("log", 0, -1) == numbers(0, 12)
        assert run("undo", server, run_id).code == 0
        assert [run("restore", server, "--archive", tmp_path / name).code for name in "ab"] == [0, 0]
        assert db.lrange("log", 0, -1) == numbers(0, 12)

    def test_what_was_undone_and_trimmed_again_comes_back_once(self, server, db, tmp_path):
        run("undo", server, trim(server, 8, tmp_path / "a"))
        trim(server, 2, tmp_path / "a")
        assert run("restore", server, "--archive", tmp_path / "a").code == 0
        assert db.lrange("log", 0, -1) == numbers(0, 12)

    def test_an_undo_that_a_restart_has_lost_does_not_count(self, server, db, tmp_path):
        first = trim(server, 8, tmp_path / "a")
        second = trim(server, 4, tmp_path / "b")
        db.save()
        run("undo", server, second)
        server.restart()
        assert [run("undo", server, each).code for each in (first, second, first)] == [1, 0, 0]
        assert client(server).lrange("log", 0, -1) == numbers(0, 12)


@pytest.mark.slow
def test_ttls_that_have_moved_to_another_node_go(cluster):
    db = cluster_client(cluster)
    keys = [f"{{a}}:{number}" for number in range(500)]
    db.mset(dict.fromkeys(keys, 1))
    run_id = run("expire", cluster[0], "--match", "*", "--ttl", "1h").json["run"]
    old = next(node for node in cluster if node.call("DBSIZE"))
    new = next(node for node in cluster if node is not old)
    slot, old_id, new_id = db.keyslot(keys[0]), old.call("CLUSTER", "MYID"), new.call("CLUSTER", "MYID")
    new.call("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
    old.call("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)
    old.call("MIGRATE", "127.0.0.1", new.port, "", 0, 5000, "AUTH", new.password, "KEYS", *keys)
    for node in (new, *cluster):
        node.call("CLUSTER", "SETSLOT", slot, "NODE", new_id)
    assert run("undo", cluster[0], run_id).code == 0
    assert {client(new).ttl(key) for key in keys} == {-1}


@pytest.mark.slow
def test_ttls_go_after_a_replica_has_replayed_them(sandbox, server, db):
    replica = sandbox.replica(server)
    db.mset(dict.fromkeys(numbers(0, 300), 1))
    await_replicas(server)
    replica.call("SAVE")
    run_id = run("expire", server, "--match", "*", "--ttl", "1h").json["run"]
    wait_until(lambda: db.ttl("0") < 3594, "more time has passed than a TTL may drift")
    replica.restart()
    wait_until(lambda: client(replica).ttl("0") > 0, "the replica has replayed the run")
    await_replicas(server)
    server.stop()
    replica.call("REPLICAOF", "NO", "ONE")
    assert run("undo", replica, run_id).code == 0
    assert {client(replica).ttl(key) for key in numbers(0, 300)} == {-1}


@pytest.mark.any_server
def test_a_database_in_the_url_does_not_move_what_is_undone(server, db, tmp_path):
    client(server, 3).set("a", "old")
    run_id = run("delete", server, "--db", 3, "--key", "a", "--archive", tmp_path / "f").json["run"]
    assert remedis("undo", run_id, "--url", f"{server.url}/0", "--yes").code == 0
    assert client(server, 3).get("a") == b"old"
    assert db.dbsize() == 0


class TestStepsThatChangeOneTtl:
    def test_all_are_taken_back(self, server, db, tmp_path, undo):
        db.set("lasting", 1)
        db.set("long", 1, ex=90_000)
        run_id = play(
            server, tmp_path, *({"expire": {"match": "*", "ttl": ttl, "cap": True}} for ttl in ("3h", "2h", "1h"))
        )
        assert undo(run_id) == 0
        assert db.ttl("lasting") == -1
        assert db.ttl("long") > 80_000

    def test_a_ttl_that_was_set_between_them_comes_back(self, server, db, tmp_path):
        db.set("key", 1)
        run_id = play(
            server,
            tmp_path,
            {"expire": {"key": "key", "ttl": "2h"}},
            {"redis": {"command": ["EXPIRE", "key", 90_000]}},
            {"expire": {"key": "key", "ttl": "1h", "cap": True}},
        )
        run("undo", server, run_id)
        assert db.ttl("key") > 80_000


def test_a_list_that_was_trimmed_again_after_a_stopped_undo_comes_back(server, db, tmp_path):
    load_list(server, 5000)
    first = trim(server, 10, tmp_path / "f")
    stopped = hold_midway(server, tmp_path / "pause", "undo", first, "--url", server.url)
    stopped.terminate()
    assert finish(stopped).code == 143
    second = trim(server, 10, tmp_path / "f")
    assert run("undo", server, second).code == 0
    assert run("undo", server, first).code == 0
    assert db.lrange("log", 0, -1) == numbers(0, 5000)


def test_ttls_that_a_run_gave_again_after_a_restart_are_its_own(server, db, tmp_path):
    db.mset({f"k{number}": 1 for number in range(2000)})
    db.save()
    flags = ("--url", server.url, "--match", "*", "--ttl", "1h", "--jitter", "1d")
    process = hold_midway(server, tmp_path / "pause", "expire", *flags)
    server.restart()
    (tmp_path / "pause").unlink()
    assert run("undo", server, finish(process).json["run"]).code == 0
    assert client(server).info("keyspace")["db0"]["expires"] == 0


def test_the_plan_of_an_undo_can_be_applied_twice(server, db, tmp_path, monkeypatch):
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    db.set("a", 1)
    run_id = run("delete", server, "--key", "a", "--archive", tmp_path / "f").json["run"]
    remedis("undo", run_id, "--save-plan", tmp_path / "undo.plan")
    assert remedis("apply", tmp_path / "undo.plan", "--yes").code == 0
    assert remedis("apply", tmp_path / "undo.plan", "--yes").code == 0


class TestAKeyThatWasArchivedBeforeItWasReplaced:
    @pytest.fixture
    def replace(self, server, db, tmp_path):
        """A function that returns a playbook's step, which overwrites `small` and `log` from a new dump."""

        def replace(mark):
            db.hset("small", "by", mark)
            db.rpush("log", *[mark] * 3000)
            dump = dump_of(server, tmp_path / f"{mark}.rdb")
            db.flushall()
            return {"restore": {"rdb": str(dump), "replace": True, "archive": str(tmp_path / "f")}}

        return replace

    def load(self, server, db):
        db.hset("small", mapping={"tmp:1": 1, "stays": 2})
        db.expire("small", 9999)
        load_list(server, 3000)
        return exact_snapshot(db)

    def test_the_first_contents_come_back_after_two_dumps(self, server, db, tmp_path, replace, undo):
        dumps = [word for mark in "ab" for word in ("--rdb", replace(mark)["restore"]["rdb"])]
        before = self.load(server, db)
        run_id = run("restore", server, *dumps, "--replace", "--archive", tmp_path / "f").json["run"]
        assert undo(run_id) == 0
        assert exact_snapshot(db) == before

    def test_what_was_trimmed_comes_back_too(self, server, db, tmp_path, replace, undo):
        last = replace("a")
        before = self.load(server, db)
        goals = {"key": "small", "drop_matching": "tmp:*"}, {"key": "log", "keep_last": 2000}
        goals += ({"key": "log", "keep_first": 500},)
        trims = [{"trim": goal | {"archive": str(tmp_path / "f")}} for goal in goals]
        run_id = play(server, tmp_path, *trims, last)
        assert undo(run_id) == 0
        assert exact_snapshot(db) == before
        assert run("restore", server, "--archive", tmp_path / "f", "--run", run_id).code == 0
        assert exact_snapshot(db) == before

    def test_a_write_between_two_steps_stays_and_fails_the_undo(self, server, db, tmp_path, replace):
        steps = replace("a"), {"redis": {"command": ["HSET", "small", "by", "application"]}}, replace("b")
        self.load(server, db)
        outcome = run("restore", server, "--archive", tmp_path / "f", "--run", play(server, tmp_path, *steps))
        assert outcome.code == 1
        assert outcome.findings["older-version"]["subject"] == "small"
        assert db.hget("small", "by") == b"application"

    def test_a_write_that_was_tried_again_leaves_nothing_undone(self, server, db, tmp_path, replace):
        dump = replace("a")["restore"]["rdb"]
        before = self.load(server, db)
        with Proxy(server) as proxy:
            proxy.cut_before("RENAME", at=[1])
            run_id = run("restore", proxy, "--rdb", dump, "--replace", "--archive", tmp_path / "f").json["run"]
        assert run("undo", server, run_id).code == 0
        assert exact_snapshot(db) == before
