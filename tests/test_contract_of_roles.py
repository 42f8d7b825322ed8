"""The five promises, for the tasks whose work is who is what, and not what the keys hold."""

import hashlib

import pytest

from remedis.sandbox.servers import wait_until
from tests.faults.victim import Victim
from tests.support.cli import remedis
from tests.support.fleets import ROLE_SCENARIOS, Supervisor, Writer
from tests.support.meter import metered
from tests.support.scenarios import uneven
from tests.support.servers import calls, client
from tests.test_contract import MOST_BYTES, documented_rights, may_change_something

pytestmark = pytest.mark.parametrize("task", ROLE_SCENARIOS)
KEYS = ("{a}list", "{b}list", "{c}list")
ELEMENTS = uneven(2000, large=5)
READS = ("replconf", "acl|dryrun")  # the first is the replicas' own


@pytest.fixture
def scene(task, sandbox):
    fleet, flags = ROLE_SCENARIOS[task](sandbox)
    for key in KEYS:
        fleet.connect().rpush(key, *ELEMENTS)
    if fleet.replica:
        wait_until(lambda: fleet.replica.call("DBSIZE") == len(KEYS), "the replica has them")
    with Supervisor(fleet.servers):
        yield fleet, fleet.words(task, *flags)


def roles(fleet):
    """Each server's role and the number of nodes that it knows."""
    about = [client(server).info("all") for server in fleet.servers]
    known = [len(s.call("CLUSTER", "NODES").splitlines()) if fleet.kind == "cluster" else 0 for s in fleet.servers]
    return [(each["role"], each.get("master_port"), nodes) for each, nodes in zip(about, known, strict=True)]


def processes(fleet):
    return [server.process.pid for server in fleet.servers]


def assert_done(task, fleet):
    """As the servers tell it."""
    first = fleet.servers[0].port
    expected = {
        "failover": [("slave", fleet.servers[-1].port, 0), ("master", None, 0)],
        "remove-node": [("master", None, 2), ("master", None, 2), ("master", None, 1)],
    }
    assert roles(fleet) == expected.get(task, [("master", None, 0), ("slave", first, 0)])
    if task == "users":
        assert [client(s, username="app", password="new-Pw").exists("app:1") for s in fleet.servers] == [0, 0]
        assert ["old-Pw ~*" in server.config_file.read_text() for server in fleet.servers] == [False, False]
    if task == "rotate":
        new_hash = hashlib.sha256(b"new-Pw").hexdigest()
        assert [new_hash in " ".join(client(server).acl_list()) for server in fleet.servers] == [True, True]
    if task == "remove-node":
        fleet.servers.pop()
    assert [fleet.connect().lrange(key, 0, -1) for key in KEYS] == [ELEMENTS] * 3


def test_check_leaves_no_trace(task, scene):
    fleet, words = scene
    before = roles(fleet), processes(fleet), [server.config_file.read_text() for server in fleet.servers]
    for server in fleet.servers:
        server.call("CONFIG", "RESETSTAT")
    outcome = remedis(*words, "--check")
    assert outcome.code == 0
    assert ("topology" in str(outcome.json)) == (task not in ("users", "rotate"))
    for server in fleet.servers:
        assert [name for name in calls(server) if may_change_something(server, name) and name not in READS] == []
    assert (roles(fleet), processes(fleet), [server.config_file.read_text() for server in fleet.servers]) == before


@pytest.mark.slow
def test_it_does_its_plan_gently_with_its_documented_acl_and_converges(task, scene, sandbox):
    fleet, words = scene
    rights = documented_rights("all", "a cluster", "the four above", task, *["rebalance"] * (task == "remove-node"))
    for server in fleet.servers:
        server.call("ACL", "SETUSER", "ops", "on", ">pw", *rights)
        server.call("CONFIG", "REWRITE")
        server.variables["redis_username"] = "ops"
        server.variables["redis_old_password" if task == "rotate" else "redis_password"] = "pw"
    words = fleet.words(task, *words[5:])
    planned = [result["changes"] for result in remedis(*words, "--check").json["results"]]
    with metered() as meter:
        done = remedis(*words)
    assert done.code == 0, done.text
    assert max(meter.largest_reply.size, meter.largest_request.size) <= MOST_BYTES
    assert task == "remove-node" or [result["changes"] for result in done.json["results"]] == planned
    assert_done(task, fleet)
    if task != "restart":  # which is asked for anew each time
        assert {result["status"] for result in remedis(*words).json["results"]} <= {"ok", "skipped"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_a_run_that_is_cut_off_is_finished_by_the_next_with_no_write_lost(task, fault, scene, state_dir):
    fleet, words = scene
    with Writer(fleet) as writer:
        victim, struck = Victim([*words, "--state-dir", state_dir], {0}, writes=True), 0
        while victim.halts():
            victim.send()
            victim.kill() if fault == "kill" else victim.resume("cut")
            struck += 1
        if victim.outcome().code:
            writer.await_more()
            assert (again := remedis(*words)).code == 0, again.text
    assert struck
    assert_done(task, fleet)
    assert writer.lost() == set()
