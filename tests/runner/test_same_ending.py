"""A run ends at the prompt and in Python as it does with --yes."""

import json

import pytest

import remedis as library
from tests.support.cli import Dialogue, remedis
from tests.support.fleets import Supervisor
from tests.support.servers import client

pytestmark = pytest.mark.any_server


def test_a_rerun_with_no_step_left_finishes_the_restart(sandbox, server):
    replica, bad = sandbox.replica(server, name="replica"), sandbox.server("appendonly yes", name="bad")
    with Supervisor([replica]) as supervisor:
        bad.variables["redis_restart_command"] = "false"
        words = "restart", "-i", sandbox.inventory(True, cache=sandbox.servers)
        assert remedis(*words, "--limit", "replica,bad", "--yes").code == 1
        assert Dialogue(*words, "--limit", "replica").answer("y").code == 0
        assert remedis(*words, "--limit", "replica", "--yes").code == 0
    assert supervisor.restarts == ["replica", "replica"]


def test_a_saved_plan_fails_at_the_prompt_if_a_host_of_it_is_not_found(sandbox, tmp_path):
    servers = [sandbox.server() for _ in range(2)]
    for server in servers:
        client(server).set("key", 1)
    remedis("delete", "--key", "key", "-i", sandbox.inventory(cache=servers), "--save-plan", tmp_path / "plan")
    sandbox.inventory(cache=servers[:1])
    assert Dialogue("apply", tmp_path / "plan").answer("y").code == 1


def test_a_saved_plan_is_applied_at_the_prompt(sandbox, server, db, tmp_path):
    db.set("key", 1)
    remedis("delete", "--key", "key", "-i", sandbox.inventory(cache=[server]), "--save-plan", tmp_path / "plan")
    assert Dialogue("apply", tmp_path / "plan").answer("y").code == 0
    assert db.dbsize() == 0


def test_two_urls_of_a_keyspace_each_get_their_database(sandbox, server, db):
    replica = sandbox.replica(server)
    for number in (1, 2):
        server.connect(number).call("SET", "key", 1)
    assert remedis("delete", "--key", "key", "--url", f"{server.url}/1", "--url", f"{replica.url}/2", "--yes").code == 0
    assert db.info("keyspace") == {}


def test_an_empty_list_of_urls_does_not_mean_the_inventory(sandbox, server, db, monkeypatch):
    db.set("key", 1)
    monkeypatch.setenv("REMEDIS_INVENTORY", str(sandbox.inventory(cache=[server])))
    with pytest.raises(library.UsageError, match="empty list"):
        library.run(library.Delete(key="key"), url=[], yes=True)


def test_an_empty_list_does_not_drop_a_filter(server):
    with pytest.raises(library.UsageError, match="empty list"):
        library.run(library.Delete(match="*", type=[]), url=server.url, yes=True)


@pytest.fixture
def book(tmp_path):
    def write(step, **keywords):
        (path := tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", **keywords, "tasks": [step]}]))
        return path

    return write


@pytest.fixture(params=["yes", "prompt"])
def apply(request):
    if request.param == "yes":
        return lambda plan: remedis("apply", plan, "--yes")
    return lambda plan: Dialogue("apply", plan).answer("y")


def test_a_later_batch_gets_its_own_database(sandbox, server, db, book):
    replica = sandbox.replica(server)
    for number in (1, 2):
        server.connect(number).call("SET", "key", 1)
    urls = "--url", f"{server.url}/1", "--url", f"{replica.url}/2"
    assert remedis("play", book({"delete": {"key": "key"}}, serial=1), *urls, "--yes").code == 0
    assert db.info("keyspace") == {}


def test_the_saved_plan_of_an_undo_is_applied(sandbox, server, db, tmp_path, apply):
    db.set("key", 1)
    words = "--key", "key", "--archive", tmp_path / "archive", "-i", sandbox.inventory(cache=[server])
    run = remedis("delete", *words, "--yes", "--json").json["run"]
    remedis("undo", run, "--save-plan", tmp_path / "plan")
    assert apply(tmp_path / "plan").code == 0
    assert db.dbsize() == 1


class TestSavedPlaybook:
    @pytest.fixture
    def save(self, sandbox, book, tmp_path):
        def save(step):
            for server in (sandbox.server(), sandbox.server()):
                client(server).set("key", 1)
            remedis(
                "play", book(step), "-i", sandbox.inventory(cache=sandbox.servers), "--save-plan", tmp_path / "plan"
            )
            return tmp_path / "plan"

        return save

    def test_it_fails_if_a_host_has_left_the_inventory(self, sandbox, save, apply):
        plan = save({"delete": {"key": "key"}})
        sandbox.inventory(cache=sandbox.servers[:1])
        assert apply(plan).code == 1

    def test_a_host_may_have_a_new_name(self, sandbox, save, apply):
        plan = save({"delete": {"key": "key"}})
        inventory = sandbox.inventory(cache=sandbox.servers)
        inventory.write_text(inventory.read_text().replace(f"{sandbox.servers[1].name} ", "renamed "))
        assert apply(plan).code == 0

    def test_a_condition_may_leave_a_host_out(self, save, tmp_path):
        (flag := tmp_path / "flag").write_text("on")
        plan = save({"delete": {"key": "key"}, "when": "lookup('file', 'flag') == 'on'"})
        flag.write_text("off")
        assert remedis("apply", plan, "--yes").code == 0

    def test_now_is_the_time_of_the_plan(self, save, apply):
        assert apply(save({"delete": {"key": ["key", "{{ now().timestamp() }}"]}})).code == 0


class TestNoStepAtThePrompt:
    @pytest.fixture
    def group(self, sandbox):
        sandbox.password = "secret"
        primary = sandbox.server()
        return primary, sandbox.replica(primary)

    def test_a_goal_that_holds_needs_no_question(self, sandbox, group):
        assert Dialogue("repair", "-i", sandbox.inventory(cache=group), asks=False).end().code == 0

    def test_the_goal_is_verified(self, sandbox, group):
        words = "rotate", "-i", sandbox.inventory(cache=group), "--persist", "none", "--recover-for", "0s"
        assert remedis(*words, "--yes").code == 0
        client(group[0]).execute_command("ACL SETUSER default -psync -sync")
        client(group[0]).client_kill_filter(_type="replica")
        outcome = Dialogue(*words, asks=False)
        assert "has no link to its primary" in outcome.plan
        assert outcome.end().code == 1
