"""A restart that is stopped, fails or is killed, and the run after it."""

import shutil
import signal
import time

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, start
from tests.support.fleets import Fleet, Supervisor, forwarded, program_of
from tests.support.servers import client


def fail_at_the_primary(fleet, command, *flags):
    variables = fleet.servers[0].variables
    usual = variables["redis_restart_command"]
    variables["redis_restart_command"] = command
    outcome = fleet.run("restart", *flags)
    variables["redis_restart_command"] = usual
    assert outcome.code == 1, outcome.text
    return outcome


def kill_while_the_role_is_lent(fleet, supervisor):
    process = start(*fleet.words("restart"))
    supervisor.before_restart = lambda: supervisor.restarts[-1] == "cache-1" and process.kill()
    finish(process)
    supervisor.before_restart = lambda: None
    wait_until(lambda: not (fleet.servers[0].folder / "restart").exists(), "it is back")
    restarted = client(fleet.servers[0])
    wait_until(lambda: restarted.info("replication").get("master_link_status") == "up", "it has its data")


def test_ctrl_c_waits_until_the_primary_has_its_role_back(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor:
        process = start(*fleet.words("restart", "--limit", "cache-1"))
        supervisor.before_restart = lambda: process.send_signal(signal.SIGINT)
        finish(process)
        assert fleet.primaries() == ["cache-1"]


@pytest.mark.any_server
def test_a_pause_file_does_not_keep_the_primary_from_its_role(sandbox, tmp_path):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = (tmp_path / "pause").touch
        fleet.run("restart", "--limit", "cache-1", "--pause-file", tmp_path / "pause", "--max-runtime", "60s")
        assert fleet.primaries() == ["cache-1"]


@pytest.mark.any_server
def test_a_failure_says_who_has_the_role(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers):
        assert "role-not-returned" not in fail_at_the_primary(fleet, "false").findings
        outcome = fail_at_the_primary(fleet, "true", "--recover-for", "5s")
    assert "cache-2 still has its role" in outcome.findings["role-not-returned"]["message"]


def test_a_restart_of_other_hosts_gives_a_lent_role_back(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor:
        kill_while_the_role_is_lent(fleet, supervisor)
        outcome = fleet.run("restart", "--limit", "cache-1")
        assert outcome.code == 0, outcome.text
        assert fleet.primaries() == ["cache-1"]


@pytest.mark.any_server
def test_a_failover_lets_the_stand_in_keep_the_role(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor:
        kill_while_the_role_is_lent(fleet, supervisor)
        assert fleet.run("failover", "--to", "cache-2").code == 0
        assert fleet.run("restart", "--limit", "cache-1").code == 0
        assert fleet.primaries() == ["cache-2"]


def test_a_server_is_restarted_again_for_a_setting_that_came_after_its_turn(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers):
        fail_at_the_primary(fleet, "false")
        assert fleet.run("harden", "--only", "--at-restart", "--set", "databases=32").code == 0
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert fleet.replica.client.setting("databases") == "32"


@pytest.mark.any_server
def test_a_server_is_restarted_again_for_a_program_that_came_after_its_turn(sandbox, tmp_path):
    old, new = program_of("redis-7.0"), program_of("redis-7.4")
    installed = tmp_path / "redis-server"
    shutil.copy(old, installed)
    sandbox.program = str(installed)
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers):
        fail_at_the_primary(fleet, "false")
        installed.unlink()
        shutil.copy(new, installed)
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert fleet.replica.client.info("server")["redis_version"].startswith("7.4")


def test_a_killed_restart_of_a_chain_goes_on_where_it_was(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers.append(last := sandbox.replica(fleet.replica, name="cache-3"))
    with Supervisor(fleet.servers) as supervisor, forwarded([last]) as (proxy,):
        proxy.before("INFO", lambda: time.sleep(1), at=[1])  # the end of the chain answers last
        kill_while_the_role_is_lent(fleet, supervisor)
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert supervisor.restarts == ["cache-3", "cache-2", "cache-1"]
        assert client(last).info("replication")["master_port"] == fleet.replica.port


def test_a_rerun_fails_if_the_primary_that_lent_its_role_is_a_primary_again(sandbox):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor:
        fail_at_the_primary(fleet, "true", "--recover-for", "5s")
        fleet.servers[0].call("REPLICAOF", "NO", "ONE")
        restarts = list(supervisor.restarts)
        outcome = fleet.run("restart")
        assert outcome.code == 1
        assert "there are two primaries" in outcome.text
        assert supervisor.restarts == restarts
        for server in fleet.servers:
            assert fleet.run("failover", "--to", server.name, "--limit", server.name).code == 0
        assert "there are two primaries" not in fleet.run("restart", "--check").text
