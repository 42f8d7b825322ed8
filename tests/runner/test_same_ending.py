"""A run ends at the prompt and in Python as it does with --yes."""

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
