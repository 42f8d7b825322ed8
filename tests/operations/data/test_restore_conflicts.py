"""A restore reports its conflicts by every route, and can list them all."""

import csv

import pytest

from tests.support.cleanup import numbers, run
from tests.support.cli import Dialogue, remedis
from tests.support.exact import dump_of
from tests.support.servers import client

pytestmark = pytest.mark.any_server


def test_a_conflict_fails_the_run_at_the_prompt(server, db, tmp_path):
    db.mset({"a": 1, "b": 2})
    run("delete", server, "--match", "*", "--archive", tmp_path / "f")
    db.set("a", "wrong")
    assert Dialogue("restore", "--url", server.url, "--archive", tmp_path / "f").answer("y").code == 1
    assert db.mget("a", "b") == [b"wrong", b"2"]


@pytest.mark.parametrize("route", ["yes", "prompt"])
def test_the_csv_has_every_conflict(server, db, tmp_path, route):
    keys = numbers(0, 1100)
    db.mset(dict.fromkeys([*keys, b"free"], "old"))
    run("delete", server, "--match", "*", "--archive", tmp_path / "f")
    db.mset(dict.fromkeys(keys, "new"))
    flags = ["--archive", tmp_path / "f", "--csv", tmp_path / "found.csv"]
    if route == "yes":
        assert run("restore", server, *flags).code == 1
    else:
        assert Dialogue("restore", "--url", server.url, *flags).answer("y").code == 1
    rows = csv.DictReader((tmp_path / "found.csv").read_text().splitlines())
    assert sorted(row["key"].encode() for row in rows if row["code"] == "conflict") == sorted(keys)


def test_the_csv_cannot_replace_the_archive(server, db, tmp_path):
    db.set("a", 1)
    run("delete", server, "--key", "a", "--archive", tmp_path / "f")
    assert run("restore", server, "--archive", tmp_path / "f", "--csv", tmp_path / "f").code == 2


def test_a_check_makes_no_journal(server, db, tmp_path, state_dir):
    db.set("a", 1)
    run("delete", server, "--key", "a", "--archive", tmp_path / "f")
    run("restore", server, "--archive", tmp_path / "f", "--check")
    assert not list(state_dir.glob("restore*"))


class TestWhatTheArchiveLacks:
    @pytest.fixture
    def archive(self, server, db, tmp_path):
        db.set("a", 1)
        run("delete", server, "--key", "a", "--archive", tmp_path / "f")
        return tmp_path / "f"

    def test_a_named_key_fails_the_run(self, server, db, archive):
        outcome = run("restore", server, "--archive", archive, "--key", "a", "--key", "typo")
        assert outcome.code == 1
        assert "no-such-key" in outcome.findings
        assert db.get("a") == b"1"

    def test_a_named_key_fails_the_run_at_the_prompt(self, server, archive):
        flags = ["--archive", archive, "--key", "a", "--key", "typo"]
        assert Dialogue("restore", "--url", server.url, *flags).answer("y").code == 1

    @pytest.mark.parametrize("flags", [("--match", "typo*"), ("--from-db", 9)])
    def test_a_choice_of_nothing_is_a_warning(self, server, archive, flags):
        assert "nothing-chosen" in run("restore", server, "--archive", archive, *flags).findings

    def test_a_run_is_refused(self, server, archive):
        outcome = run("restore", server, "--archive", archive, "--run", "typo")
        assert outcome.code == 2
        assert "holds nothing of run typo" in outcome.text

    def test_a_part_of_a_run_is_refused(self, server, db, archive):
        db.set("b", 1)
        run_id = run("delete", server, "--key", "b", "--archive", archive).json["run"]
        assert run("restore", server, "--archive", archive, "--run", f"{run_id}@3-4").code == 2

    def test_a_key_of_another_selected_keyspace_is_not_missing(self, sandbox, server, db, tmp_path):
        db.set("a", 1)
        both = ["--url", sandbox.server().url, "--key", "a", "--archive", tmp_path / "f"]
        run("delete", server, *both)
        assert run("restore", server, *both).code == 0
        assert db.get("a") == b"1"


class TestARunOfAnotherKeyspace:
    @pytest.fixture
    def other(self, sandbox):
        return sandbox.server()

    @pytest.fixture
    def deleted(self, server, db, tmp_path):
        db.set("a", 1)
        return run("delete", server, "--key", "a", "--archive", tmp_path / "f")

    @pytest.fixture
    def flags(self, deleted, tmp_path):
        return ["--archive", tmp_path / "f", "--run", deleted.json["run"]]

    @pytest.mark.parametrize("shares_the_archive", [False, True])
    def test_it_is_restored_only_with_source(self, other, deleted, flags, tmp_path, shares_the_archive):
        if shares_the_archive:
            client(other).set("b", 1)
            run("delete", other, "--key", "b", "--archive", tmp_path / "f")
        refused = run("restore", other, *flags)
        assert refused.code == 1
        assert "--source" in refused.result["message"]
        assert run("restore", other, *flags, "--source", deleted.result["host"]).code == 0
        assert client(other).keys() == [b"a"]

    def test_a_source_without_that_run_is_refused(self, other, flags, tmp_path):
        client(other).set("b", 1)
        source = run("delete", other, "--key", "b", "--archive", tmp_path / "f").result["host"]
        assert run("restore", other, *flags, "--source", source).code == 2

    def test_it_goes_home_if_both_are_selected(self, server, db, other, flags):
        assert run("restore", other, "--url", server.url, *flags).code == 0
        assert db.keys() == [b"a"]
        assert client(other).keys() == []


class TestProtectedKeys:
    @pytest.fixture(params=["--rdb", "--archive"])
    def flags(self, request, sandbox, server, db, tmp_path):
        """The flags that restore `free`, and two protected keys. The server has the protected ones, as saved."""

        def load():
            db.set("kept:small", "old")
            db.rpush("kept:big", *numbers(0, 3000))

        load()
        db.set("free", "old")
        dump = dump_of(server, tmp_path / "dump.rdb")
        run("delete", server, "--match", "*", "--archive", tmp_path / "f")
        load()
        server.variables["redis_protect"] = "kept:*"
        file = dump if request.param == "--rdb" else tmp_path / "f"
        return [request.param, file, "-i", sandbox.inventory(cache=[server])]

    @pytest.mark.parametrize("more", [(), ("--replace",)])
    @pytest.mark.parametrize("change", [("DEL", "kept:small"), ("LPOP", "kept:big")], ids=["missing", "different"])
    def test_one_that_is_not_as_saved_fails_the_run(self, server, db, flags, change, more):
        server.call(*change)
        before = db.dump(change[1])
        outcome = remedis("restore", *flags, *more, "--yes", "--json")
        assert outcome.code == 1
        assert outcome.findings["protected"]["subject"] == change[1]
        assert db.dump(change[1]) == before
        assert db.get("free") == b"old"

    def test_one_that_differs_fails_the_run_of_a_plan(self, db, flags, tmp_path):
        db.set("kept:small", "new")
        remedis("restore", *flags, "--replace", "--save-plan", tmp_path / "plan")
        outcome = remedis("apply", tmp_path / "plan", "--yes", "--json")
        assert outcome.code == 1
        assert [finding["code"] for finding in outcome.result["findings"]].count("protected") == 1
        assert outcome.result["counts"] == {"keys": 1, "protected_keys": 2}
        assert db.get("kept:small") == b"new"

    def test_those_that_are_as_saved_are_only_counted(self, flags):
        outcome = remedis("restore", *flags, "--yes", "--json")
        assert outcome.code == 0
        assert outcome.result["counts"] == {"keys": 1, "protected_keys": 2}
