"""A restore reports its conflicts by every route, and can list them all."""

import csv

import pytest

from tests.support.cleanup import numbers, run
from tests.support.cli import Dialogue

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

    def test_a_key_of_another_selected_keyspace_is_not_missing(self, sandbox, server, db, tmp_path):
        db.set("a", 1)
        both = ["--url", sandbox.server().url, "--key", "a", "--archive", tmp_path / "f"]
        run("delete", server, *both)
        assert run("restore", server, *both).code == 0
        assert db.get("a") == b"1"
