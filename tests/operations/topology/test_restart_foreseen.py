"""The server starts with what `harden --at-restart` leaves in a file, and what `restart` refuses is foretold."""

import pytest

from tests.support.fleets import Fleet, Supervisor
from tests.support.servers import client

LONG_SOCKET = "/tmp/" + "s" * 120


def at_restart(fleet, setting):
    return fleet.run("harden", "--only", "--at-restart", "--set", setting)


def refusal(fleet, setting):
    """Return what `harden --at-restart` says, once it is seen to have left the file alone."""
    before = fleet.servers[0].config_file.read_text()
    outcome = at_restart(fleet, setting)
    assert outcome.code == 1, outcome.text
    assert fleet.servers[0].config_file.read_text() == before
    return outcome.result["message"]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("requirepass=another", "would lose a password of the user default"),
        ("tls-port=1999", "without --at-restart"),
        ("logfile=no-such-folder/server.log", "absolute path"),
        pytest.param(f"unixsocket={LONG_SOCKET}", "at most 107 bytes", id="long unixsocket"),
        ("locale-collate=xx_XX.none", "without --at-restart"),
    ],
)
def test_a_value_that_would_stop_the_restart_stays_out_of_the_file(sandbox, setting, said):
    fleet = Fleet(sandbox, "plain", 0)
    if not client(fleet.servers[0]).config_get(name := setting.partition("=")[0]):
        pytest.skip(f"needs {name}")
    assert said in refusal(fleet, setting)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("port=1999", "would come back with `port 1999`"),
        ("cluster-enabled=yes", "would come back with `cluster-enabled yes`"),
        ("bind=127.0.0.2", "is reached at"),
    ],
)
def test_a_new_place_is_written_with_a_warning(sandbox, setting, said):
    outcome = at_restart(Fleet(sandbox, "plain", 0), setting)
    assert outcome.code == 0, outcome.text
    assert said in outcome.findings["moves-at-restart"]["message"]


def test_a_refused_value_is_not_said_to_await_the_restart(sandbox):
    assert "awaits-restart" not in at_restart(Fleet(sandbox, "plain", 0), "requirepass=another").findings


def test_an_empty_acl_file_is_not_left_for_the_restart(sandbox, tmp_path):
    (tmp_path / "users.acl").touch()
    assert "would lose a password" in refusal(Fleet(sandbox, "plain", 0), f"aclfile={tmp_path}/users.acl")


def test_an_acl_file_that_has_the_users_can_be_added_and_not_taken_away(sandbox, tmp_path):
    fleet = Fleet(sandbox, "plain", 0)
    users = f"user default on >{sandbox.password} ~* &* +@all\nuser app on >app-Pw ~* +get\n"
    (tmp_path / "users.acl").write_text(users)
    assert at_restart(fleet, f"aclfile={tmp_path}/users.acl").code == 0
    with Supervisor(fleet.servers):
        assert fleet.run("restart").code == 0
        assert "would lose the user app" in refusal(fleet, "aclfile=")


def test_an_acl_file_is_not_put_beside_user_lines(sandbox, tmp_path):
    fleet = Fleet(sandbox, "plain", 0, ["user app off"])
    (tmp_path / "users.acl").write_text(f"user default on >{sandbox.password} ~* &* +@all\n")
    assert "beside an aclfile" in refusal(fleet, f"aclfile={tmp_path}/users.acl")


@pytest.mark.any_server
def test_an_obstacle_that_was_there_before_does_not_refuse_another_setting(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    fleet.servers[0].call("ACL", "SETUSER", "unsaved", "on", ">pw")
    assert at_restart(fleet, "databases=32").code == 0


def test_the_name_of_an_aof_is_not_advised_to_be_changed_live(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["appendonly yes"])
    if not client(fleet.servers[0]).config_get("appendfilename"):
        pytest.skip("needs appendfilename")
    client(fleet.servers[0]).set("a", 1)
    assert "Change that while the server is a replica" in refusal(fleet, "appendfilename=other.aof")


@pytest.mark.parametrize(("name", "setting"), [("appendfilename", "appendonly=yes"), ("dbfilename", "save=900 1")])
def test_saving_is_not_turned_on_while_another_file_name_awaits_the_restart(sandbox, name, setting):
    fleet = Fleet(sandbox, "plain", 0)
    if not (live := client(fleet.servers[0]).config_get(name)):
        pytest.skip(f"needs {name}")
    assert at_restart(fleet, f"{name}=other").code == 0
    outcome = fleet.run("harden", "--only", "--set", setting)
    assert outcome.code == 1
    assert f"look for it with `{name} other`" in outcome.text
    assert fleet.run("harden", "--only", "--set", setting, "--set", f"{name}={live[name]}").code == 0


def test_a_successor_that_would_start_from_another_dump_gets_a_warning(sandbox):
    fleet = Fleet(sandbox, "plain", 1, ["save 900 1"])
    assert fleet.run("harden", "--only", "--at-restart", "--set", "dbfilename=other", "--limit", "cache-2").code == 0
    outcome = fleet.run("failover", "--to", "cache-2", "--check")
    assert "`dbfilename other`" in outcome.findings["restart-would-lose"]["message"]


def test_a_shard_without_a_replica_is_said_to_stop_the_whole_cluster(sandbox):
    fleet = Fleet(sandbox, "cluster", 0, ["save 900 1"])
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart", "--limit", fleet.servers[0].name, "--check")
    assert "ALL shards stop" in outcome.findings["downtime"]["message"]


def test_an_undo_does_not_put_back_a_value_with_which_the_data_would_not_load(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["databases 2"])
    (server,) = fleet.servers
    assert at_restart(fleet, "databases=16").code == 0
    server.restart()
    server.connect(5).call("SET", "key", 1)
    outcome = fleet.run("harden", "--undo")
    assert outcome.code == 1
    assert "database 5 holds keys" in outcome.text
    assert "databases 16" in server.config_file.read_text()
