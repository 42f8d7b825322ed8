"""A saved plan of a split removes no more than it showed."""

import pytest

from tests.support.cli import remedis
from tests.support.split import RETIRED, SOURCE, begin, field, load, protecting, splitter, targets


@pytest.fixture
def split(server):
    """A function that runs one phase of a split whose 100 fields are copied."""
    load(server, 100)
    run = splitter("--url", server.url)
    assert run("copy", *begin("string")).code == 0
    return run


@pytest.fixture
def plan(server, tmp_path):
    """A function that saves the plan of one phase, and returns a function that applies it."""

    def save(phase, *flags):
        path = tmp_path / "split.plan"
        words = ["--url", server.url, "--key", SOURCE, "--phase", phase, "--allow-touch", *flags]
        assert remedis("split", *words, "--save-plan", path).code == 0
        return lambda: remedis("apply", path, "--url", server.url, "--yes", "--json")

    return save


def test_a_plan_to_remove_the_retired_source_removes_no_target(split, plan, db):
    split("cutover")
    apply = plan("cleanup")
    split("rollback")
    assert "Make a new plan" in apply().result["message"]
    assert len(targets(db)) == 100


def test_a_plan_to_remove_the_targets_does_not_remove_the_retired_source(split, plan, db):
    split("rollback")
    apply = plan("cleanup")
    split("copy")
    split("cutover")
    assert "Make a new plan" in apply().result["message"]
    assert db.hlen(RETIRED) == 100


def test_a_plan_does_not_approve_fields_that_were_lost_after_it(split, plan, db):
    apply = plan("copy", "--prefer", "source")
    db.hdel(SOURCE, *map(field, range(95)))
    assert "Make a new plan" in apply().result["message"]
    assert len(targets(db)) == 100


def test_a_planned_cleanup_keeps_the_targets_of_a_source_that_was_lost_after_it(split, plan, db):
    split("rollback")
    apply = plan("cleanup", "--prefer", "source")
    db.delete(SOURCE)
    assert "Make a new plan" in apply().result["message"]
    assert len(targets(db)) == 100


@pytest.mark.parametrize("words", [["cleanup"], ["rollback", "--carry-back"]], ids=["cleanup", "carry-back"])
def test_a_plan_does_not_approve_targets_that_were_lost_after_it(split, plan, db, words):
    split("cutover")
    apply = plan(*words, "--prefer", "target")
    db.delete(*targets(db))
    assert "Make a new plan" in apply().result["message"]
    assert db.hlen(RETIRED) == 100


def test_a_plan_approves_the_lost_fields_that_it_saw(split, plan, db):
    db.hdel(SOURCE, *map(field, range(95)))
    assert plan("copy", "--prefer", "source")().code == 0
    assert len(targets(db)) == 5


def test_a_plan_approves_the_lost_targets_that_it_saw(split, plan, db):
    split("cutover")
    db.delete(*targets(db))
    assert plan("cleanup", "--prefer", "target")().code == 0
    assert db.exists(RETIRED) == 0


def test_a_cleanup_after_a_rollback_names_the_protected_targets(split, server, db, tmp_path):
    split("rollback")
    outcome = protecting(server, tmp_path, "u:1:*")("cleanup")
    assert outcome.result["message"].endswith("the journal is closed; left 3 targets that redis_protect covers")
    assert "protected" in outcome.findings
    assert len(targets(db)) == 3
