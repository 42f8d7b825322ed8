"""A playbook does not go on, or exit 0, where a guard has failed or a step was left undone."""

import json

import pytest

from tests.support.cli import remedis
from tests.support.fleets import Supervisor
from tests.support.servers import client

pytestmark = pytest.mark.any_server

DELETE = {"delete": {"match": "*"}}


@pytest.fixture
def play(sandbox, tmp_path):
    def play(steps, *flags, **keywords):
        (book := tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", **keywords, "tasks": steps}]))
        return remedis("play", book, "-i", sandbox.inventory(True, cache=sandbox.servers), "--yes", *flags)

    return play


class TestFailedWhen:
    @pytest.fixture(autouse=True)
    def group(self, sandbox, server, db):
        db.set("key", 1)
        sandbox.replica(server)

    @pytest.mark.parametrize("condition", ["plan.changed", "inventory_hostname == groups.cache[0]"])
    def test_one_member_does_not_clear_the_failure_of_another(self, play, db, condition):
        outcome = play([{**DELETE, "check_mode": True, "register": "plan", "failed_when": condition}, DELETE])
        assert outcome.code == 1
        assert db.dbsize() == 1

    def test_nor_does_it_in_a_later_batch(self, play, db):
        guard = {**DELETE, "check_mode": True, "register": "plan", "failed_when": "plan.changed", "ignore_errors": True}
        play([guard, {**DELETE, "when": "not plan.failed"}], serial=1)
        assert db.dbsize() == 1


class TestRestartOfTwoGroups:
    @pytest.fixture
    def supervisor(self, sandbox):
        with Supervisor([sandbox.server("appendonly yes", name=name) for name in "ab"]) as supervisor:
            yield supervisor

    @staticmethod
    def fail_once(server):
        flag, usual = server.folder / "tried", server.variables["redis_restart_command"]
        server.variables["redis_restart_command"] = f"if [ -e {flag} ]; then {usual}; else touch {flag}; false; fi"

    def test_a_retry_takes_the_group_that_was_not_started(self, play, sandbox, supervisor):
        self.fail_once(sandbox.servers[0])
        assert play([{"restart": {}, "retries": 1, "delay": 0}]).code == 0
        assert supervisor.restarts == ["a", "b"]

    def test_a_group_that_was_not_started_takes_no_later_step(self, play, sandbox, supervisor):
        self.fail_once(sandbox.servers[0])
        (other := client(sandbox.servers[1])).set("key", 1)
        play([{"restart": {}}, DELETE])
        assert other.dbsize() == 1

    @pytest.mark.parametrize("more", [{}, {"register": "r", "failed_when": "r.failed"}])
    def test_a_retry_that_succeeds_leaves_nothing_to_resume(self, play, sandbox, supervisor, more):
        self.fail_once(sandbox.servers[1])
        assert play([{"restart": {}, "retries": 1, "delay": 0, **more}]).code == 0
        assert play([{"restart": {}}]).code == 0
        assert supervisor.restarts == ["a", "b", "a", "b"]


def test_an_ignored_failure_does_not_hide_work_that_is_left(play, db):
    db.zadd("top", {number: number for number in range(50_000)})
    trim = {"trim": {"key": "top", "keep_highest": 1}, "register": "r", "failed_when": "r.unfinished"}
    slowly = "--duty", 1, "--budget", "0.01ms", "--max-runtime", "1s"
    assert play([{**trim, "ignore_errors": True}, DELETE], *slowly).code == 4


@pytest.mark.parametrize("name", ["name", "addr", "id"])
def test_an_empty_list_does_not_widen_a_kill(play, server, name):
    assert (
        play([{"clients": {name: "{{ none_found }}", "idle": "1s", "kill": True}}], vars={"none_found": []}).code == 2
    )


def test_a_plays_retention_is_not_passed_over_for_the_inventorys(play, server, db):
    db.rpush("log", *range(100))
    server.variables["redis_retention"] = [{"trim": {"key": "log", "keep_last": 10}}]
    play([{"prune": {}}], vars={"redis_retention": [{"trim": {"key": "log", "keep_last": 50}}]})
    assert db.llen("log") == 100


@pytest.mark.parametrize(("patterns", "code"), [(["a", "key"], 2), (["a"], 0)])
def test_a_vars_file_protects_no_more_than_the_inventory(play, server, tmp_path, patterns, code):
    server.variables["redis_protect"] = ["a", "b"]
    (tmp_path / "vars.yml").write_text(json.dumps({"redis_protect": patterns}))
    assert play([DELETE], vars_files=["vars.yml"]).code == code
