"""A failover or a restart brings no limit, unannounced, that closes clients or overfills the server."""

import pytest

from tests.support.fleets import Fleet, Supervisor
from tests.support.servers import client

# Each setting with a value that closes clients, and one that closes none.
LIMITS = [
    ("client-output-buffer-limit", "normal 2mb 0 0", "normal 0 0 0"),
    ("maxmemory-clients", "10%", "0"),
    ("timeout", "600", "0"),
]


def require_setting(sandbox, name):
    if not client(sandbox.server()).config_get(name):
        pytest.skip(f"needs {name}")


def changed_live(sandbox, name, saved, live):
    """Return a fleet of one server, which runs with another value of a setting than its file has."""
    require_setting(sandbox, name)
    fleet = Fleet(sandbox, "plain", 0, [f"{name} {saved}"])
    fleet.servers[0].call("CONFIG", "SET", name, live)
    return fleet


@pytest.mark.parametrize(("name", "strict", "lifted"), LIMITS)
def test_a_restart_does_not_bring_back_a_limit_that_was_lifted(sandbox, name, strict, lifted):
    fleet = changed_live(sandbox, name, saved=strict, live=lifted)
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart")
    assert outcome.code == 1
    assert f"{name}={strict.split()[0]}" in outcome.result["message"]


@pytest.mark.parametrize(("name", "strict", "lifted"), LIMITS)
def test_a_restart_may_lift_a_limit(sandbox, name, strict, lifted):
    fleet = changed_live(sandbox, name, saved=lifted, live=strict)
    with Supervisor(fleet.servers):
        assert fleet.run("restart", "--check").code == 0


@pytest.mark.parametrize(("name", "strict"), [limit[:2] for limit in LIMITS])
def test_a_successor_with_a_lower_limit_gets_a_warning(sandbox, name, strict):
    require_setting(sandbox, name)
    fleet = Fleet(sandbox, "plain", 1)
    fleet.servers[1].call("CONFIG", "SET", name, strict)
    outcome = fleet.run("failover", "--to", fleet.servers[1].name, "--check")
    assert f"has {name} " in outcome.text


def test_a_successor_whose_backlog_does_not_fit_is_refused(sandbox):
    fleet = Fleet(sandbox, "plain", 1, ["maxmemory 32mb", "repl-backlog-size 1mb"])
    fleet.servers[1].call("CONFIG", "SET", "repl-backlog-size", "64mb")
    outcome = fleet.run("failover", "--to", fleet.servers[1].name)
    assert outcome.code == 1
    assert "maxmemory" in outcome.text


def test_a_restart_does_not_bring_back_a_backlog_that_does_not_fit(sandbox):
    fleet = Fleet(sandbox, "plain", 1, ["repl-backlog-size 1mb", "maxmemory 32mb"])
    for server in fleet.servers:
        server.config_file.write_text(server.config_file.read_text() + "\nrepl-backlog-size 64mb\n")
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart")
    assert outcome.code == 1
    assert "does not fit" in outcome.text
