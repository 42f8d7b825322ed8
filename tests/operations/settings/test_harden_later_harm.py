"""`harden` with values whose harm comes later: at the next restart, or once the replication backlog has filled."""

import pytest

from tests.support.cli import remedis
from tests.support.fleets import Fleet
from tests.support.servers import client

pytestmark = pytest.mark.any_server
CACHE = ["maxmemory 32mb", "maxmemory-policy allkeys-lru", "repl-backlog-size 1mb"]


def harden(fleet, *settings, flags=()):
    return fleet.run("harden", "--only", *(word for each in settings for word in ("--set", each)), *flags)


def fill(server):
    """Write until the cache evicts."""
    db = client(server)
    for number in range(700):
        db.set(f"k{number}", b"x" * 50_000)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("client-output-buffer-limit=normal 64 32 60", "Give it a unit"),
        ("maxclients=1", "would refuse new ones"),
        ("maxmemory-policy=noeviction", "would soon refuse writes"),
        ("min-replicas-to-write=1", "would refuse all writes"),
    ],
)
def test_a_value_that_is_refused_live_is_not_left_for_the_restart(sandbox, setting, said):
    fleet = Fleet(sandbox, "plain", 0, CACHE)
    (server,) = fleet.servers
    fill(server)
    before = server.config_file.read_text()
    outcome = harden(fleet, setting, flags=["--at-restart"])
    assert outcome.code == 1
    assert said in outcome.result["message"]
    assert server.config_file.read_text() == before


def test_a_value_for_the_restart_gets_its_warning(sandbox):
    outcome = harden(Fleet(sandbox, "plain", 0), "timeout=1", flags=["--at-restart"])
    assert "idle" in outcome.findings["side-effect"]["message"]


@pytest.mark.parametrize("flags", [[], ["--at-restart"]], ids=["live", "at restart"])
def test_a_backlog_that_does_not_fit_below_maxmemory_is_refused(sandbox, flags):
    fleet = Fleet(sandbox, "plain", 0, CACHE)
    outcome = harden(fleet, "repl-backlog-size=64mb", flags=flags)
    assert outcome.code == 1
    assert "backlog" in outcome.result["message"]
    assert "64mb" not in fleet.servers[0].config_file.read_text()


def test_a_maxmemory_below_a_backlog_that_has_yet_to_fill_is_refused(sandbox):
    fleet = Fleet(sandbox, "plain", 1, ["repl-backlog-size 64mb"])
    assert harden(fleet, "maxmemory=32mb").code == 1
    assert client(fleet.servers[0]).info("memory")["maxmemory"] == 0


def test_a_backlog_can_take_the_place_of_keys_on_request(sandbox):
    assert harden(Fleet(sandbox, "plain", 0, CACHE), "repl-backlog-size=64mb", flags=["--allow-eviction"]).code == 0


def test_a_backlog_that_comes_with_its_memory_costs_no_key(sandbox):
    fleet = Fleet(sandbox, "plain", 1, CACHE)
    db = client(fleet.servers[0])
    db.set("cart", 1)
    assert harden(fleet, "repl-backlog-size=64mb", "maxmemory=128mb").code == 0
    assert db.get("cart") is not None


def over_its_limit(sandbox):
    """Return a fleet whose one server refuses writes, as after loading a dump that is larger than its maxmemory."""
    fleet = Fleet(sandbox, "plain", 0, ["maxmemory 16mb", "maxmemory-policy noeviction"])
    (server,) = fleet.servers
    server.call("CONFIG", "SET", "maxmemory", 0)
    fill(server)
    server.call("CONFIG", "SET", "maxmemory", "16mb")
    return fleet


def test_a_policy_that_comes_with_more_memory_costs_no_key(sandbox):
    fleet = over_its_limit(sandbox)
    assert harden(fleet, "maxmemory-policy=allkeys-lru", "maxmemory=128mb").code == 0
    assert client(fleet.servers[0]).dbsize() == 700


def test_a_policy_is_not_set_when_the_memory_for_it_is_refused(sandbox):
    fleet = over_its_limit(sandbox)
    assert harden(fleet, "maxmemory=1.5gb", "maxmemory-policy=allkeys-lru").code == 1
    assert client(fleet.servers[0]).dbsize() == 700


def test_a_lower_limit_evicts_by_the_policy_that_comes_with_it(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["maxmemory-policy allkeys-lru"])
    fill(fleet.servers[0])
    assert harden(fleet, "maxmemory=16mb", "maxmemory-policy=volatile-lru", flags=["--allow-eviction"]).code == 0
    assert client(fleet.servers[0]).dbsize() == 700


def test_an_undo_gives_the_memory_back_before_the_policy(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["maxmemory-policy allkeys-lru"])
    fill(fleet.servers[0])
    assert harden(fleet, "maxmemory-policy=noeviction", "maxmemory=16mb", flags=["--allow-eviction"]).code == 0
    assert fleet.run("harden", "--undo").code == 0
    assert client(fleet.servers[0]).dbsize() == 700


def with_default_user(sandbox, rules):
    """Return a fleet with no AOF, whose default user has these rules. remedis and the application log in as `ops`."""
    fleet = Fleet(sandbox, "plain", 0, [f"user ops on >{sandbox.password} ~* &* +@all"])
    (server,) = fleet.servers
    server.variables["redis_username"] = "ops"
    server.call("ACL", "SETUSER", "default", *rules.split())
    server.call("CONFIG", "REWRITE")
    return fleet


def loads_aof_as_default(server):
    release = server.client.release
    return release.engine == "valkey" or (7,) <= release.version < (8, 8)


def test_no_aof_is_turned_on_whose_transactions_a_restart_would_skip(sandbox):
    fleet = with_default_user(sandbox, "-@write")
    (server,) = fleet.servers
    outcome = harden(fleet, "appendonly=yes")
    client(server, username="ops").pipeline().set("order", 1).set("paid", 1).execute()
    server.call("SAVE")
    server.restart()
    assert client(server).dbsize() == 2
    assert outcome.code == int(loads_aof_as_default(server))


def test_an_aof_on_a_server_whose_default_user_may_not_flush_gets_a_warning(sandbox):
    fleet = with_default_user(sandbox, "-flushdb")
    outcome = harden(fleet, "appendonly=yes")
    assert outcome.code == 0
    assert ("side-effect" in outcome.findings) == loads_aof_as_default(fleet.servers[0])


def test_an_aof_needs_only_the_rights_of_the_default_user_and_not_its_login(sandbox):
    outcome = harden(with_default_user(sandbox, "off"), "appendonly=yes")
    assert outcome.code == 0
    assert "side-effect" not in outcome.findings


def test_an_old_name_of_a_setting_gets_the_same_checks(server, db):
    db.set("key", 1)
    outcome = remedis("harden", "--url", server.url, "--only", "--set", "min-slaves-to-write=2")
    assert outcome.code == 1
    assert db.set("key", 2)


def test_the_last_port_is_not_closed(server):
    outcome = remedis("harden", "--url", server.url, "--only", "--set", "port=0")
    assert outcome.code == 1
    assert "listen nowhere" in outcome.text


@pytest.mark.parametrize("order", [1, -1], ids=["closed first", "opened first"])
def test_a_port_stays_open_if_the_one_that_replaces_it_is_refused(sandbox, order):
    fleet = Fleet(sandbox, "plain", 0)
    (server,) = fleet.servers
    assert harden(fleet, *["port=0", f"tls-port={sandbox.free_port()}"][::order]).code == 1  # it has no certificate
    assert client(server).ping()
    assert "port 0" not in server.config_file.read_text()


def test_requirepass_does_not_drop_the_other_password_of_a_rotation(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    (server,) = fleet.servers
    server.call("ACL", "SETUSER", "default", ">next-Pw")
    assert harden(fleet, "requirepass=next-Pw").code == 1
    assert client(server).ping()


def test_an_undo_does_not_leave_a_replica_with_one_users_name_and_anothers_password(sandbox):
    fleet = Fleet(sandbox, "plain", 1, ["user repl on >repl-Pw +psync +replconf +ping"])
    assert harden(fleet, "masteruser=repl", "masterauth=repl-Pw").code == 0
    assert "could no longer follow" in fleet.run("harden", "--undo").text
    assert fleet.replica.client.setting("masteruser") == "repl"


def test_an_undo_warns_of_the_address_that_it_gives_up(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    assert harden(fleet, "bind=127.0.0.1 127.0.0.2").code == 0
    assert "address-changes" in fleet.run("harden", "--undo", "--check").findings


def test_a_rerun_saves_the_masterauth_that_was_left_live(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ['masterauth ""'])
    (server,) = fleet.servers
    assert harden(fleet, flags=["--masterauth", "--persist", "none"]).code == 0
    assert harden(fleet, flags=["--masterauth"]).code == 0
    server.restart()
    assert server.client.setting("masterauth") == sandbox.password


@pytest.mark.parametrize("flags", [["--guard-user", "default"], ["--masterauth"]], ids=["guard", "masterauth"])
def test_a_flag_that_a_hidden_config_defeats_fails_the_host(sandbox, flags):
    outcome = harden(Fleet(sandbox, "plain", 0, ['rename-command CONFIG ""']), flags=flags)
    assert outcome.code == 1
    assert flags[0] in outcome.findings["config-hidden"]["message"]


@pytest.mark.parametrize(
    ("harmful", "mistyped"),
    [("maxmemory=2mb", "repl-backlog-size=1mbb"), ("min-replicas-to-write=1", "min-replicas-max-lag=10s")],
)
def test_a_mistyped_value_does_not_switch_off_the_check_of_another(sandbox, harmful, mistyped):
    fleet = Fleet(sandbox, "plain", 0, ["maxmemory-policy allkeys-lru"])
    db = client(fleet.servers[0])
    db.mset({f"k{number}": b"x" * 50_000 for number in range(100)})
    assert harden(fleet, harmful, mistyped).code == 1
    assert db.set("order", 1)
    assert db.dbsize() == 101


def test_masterauth_does_not_copy_a_password_that_the_same_run_replaces(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ['masterauth ""'])
    assert harden(fleet, "requirepass=next-Pw", flags=["--masterauth"]).code == 1
    assert fleet.servers[0].client.setting("masterauth") == ""
