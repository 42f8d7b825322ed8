"""What a plan found to be already there may have changed by the time that it is applied."""

import pytest

from tests.support.cleanup import run
from tests.support.cli import remedis
from tests.support.servers import client

pytestmark = pytest.mark.any_server


@pytest.fixture(params=["copy", "archive", "dump"])
def planned(request, sandbox, server, db, tmp_path):
    """Return the target and a saved plan that writes `new` there, and has found `old` there already."""
    target = sandbox.server()
    db.mset({"old": 1, "new": 1})
    client(target).set("old", 1)
    db.save()
    if request.param == "archive":
        run("delete", server, "--match", "*", "--archive", tmp_path / "saved")
    words = {
        "copy": ["copy", "--url", server.url, "--to", target.url, "--match", "*"],
        "archive": ["restore", "--url", target.url, "--archive", tmp_path / "saved"],
        "dump": ["restore", "--url", target.url, "--rdb", server.folder / "dump.rdb"],
    }[request.param]
    remedis(*words, "--allow-touch", "--save-plan", tmp_path / "plan")
    return client(target), tmp_path / "plan"


@pytest.fixture(autouse=True)
def password(sandbox, monkeypatch):
    monkeypatch.setenv("REDISCLI_AUTH", sandbox.password)


def test_a_plan_that_still_holds_is_applied(planned):
    target, plan = planned
    outcome = remedis("apply", plan, "--yes", "--json")
    assert outcome.code == 0, outcome.text
    assert outcome.result["counts"]["present_keys"] == 1
    assert target.dbsize() == 2


def test_a_key_that_has_left_the_target_fails_the_run(planned):
    target, plan = planned
    target.delete("old")
    outcome = remedis("apply", plan, "--yes", "--json")
    assert outcome.code == 1
    assert outcome.findings["plan-outdated"]["subject"] == "old"
    assert target.keys() == [b"new"]


def test_a_key_that_has_changed_fails_the_run(planned):
    target, plan = planned
    target.set("old", 2)
    assert remedis("apply", plan, "--yes", "--json").findings["conflict"]["subject"] == "old"


def test_a_key_that_has_become_too_big_to_replace_fails_the_run(sandbox, server, db, tmp_path):
    target = sandbox.server()
    db.mset({"old": 1, "new": 2})
    target.call("SET", "old", 1)
    plan = tmp_path / "plan"
    words = ["copy", "--url", server.url, "--to", target.url, "--match", "*", "--replace"]
    remedis(*words, "--allow-touch", "--save-plan", plan)
    target.call("SETRANGE", "old", 33 * 2**20, "x")
    outcome = remedis("apply", plan, "--yes", "--json")
    assert outcome.code == 1
    assert outcome.findings["would-stall"]["subject"] == "old"
