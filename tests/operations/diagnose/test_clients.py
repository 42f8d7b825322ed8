"""`clients` shows connections, and closes only those that were chosen."""

import socket
import time

import pytest
import redis

from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.fleets import program_of
from tests.support.servers import client


def named(server, name):
    (connection := client(server)).client_setname(name)
    return connection


def names(db):
    return sorted(each["name"] for each in db.client_list() if each["name"].startswith("app-"))


def test_connections_are_grouped(server):
    held = [named(server, name) for name in ("app-web", "app-web", "app-mail")]
    rows = remedis("clients", "--url", server.url, "--name", "app-*", "--json").result["tables"]["clients"]
    assert sorted((row["name"], row["clients"]) for row in rows) == [("app-mail", 1), ("app-web", 2)]
    assert all(connection.ping() for connection in held)


@pytest.mark.parametrize("flags", [["--yes"], ["--name", "app-*"]])
def test_kill_needs_a_filter_and_a_yes(server, db, flags):
    held = named(server, "app-web")
    assert remedis("clients", "--url", server.url, "--kill", *flags).code == 2
    assert held.client_getname() == "app-web"


def test_kill_spares_replicas_and_sentinels(sandbox, server, db):
    sandbox.replica(server)
    sandbox.sentinel(server, "shop")
    held = named(server, "app-web")
    fleet = {each["id"] for each in held.client_list() if "S" in each["flags"] or "sentinel" in each["name"]}
    outcome = remedis("clients", "--url", server.url, "--addr", "127.0.0.1", "--kill", "--yes", "--json")
    left = client(server).client_list()
    assert outcome.code == 0
    assert len(fleet) == 3
    assert fleet <= {each["id"] for each in left}
    assert "app-web" not in {each["name"] for each in left}


def test_idle_spares_a_worker_that_waits_for_jobs(server, db):
    owner, _leaked = named(server, "app-worker"), named(server, "app-leak")
    owner.connection_pool.get_connection().send_command("BLPOP", "jobs", 0)
    wait_until(lambda: db.info("clients")["blocked_clients"], "it waits")
    time.sleep(2.1)
    assert remedis("clients", "--url", server.url, "--name", "app-*", "--idle", "1s", "--kill", "--yes").code == 0
    assert names(db) == ["app-worker"]


def test_a_saved_plan_closes_its_connections_and_none_that_came_later(server, db, tmp_path):
    _early = named(server, "app-early")
    remedis("clients", "--url", server.url, "--name", "app-*", "--kill", "--save-plan", tmp_path / "kill.plan")
    _late = named(server, "app-late")
    outcome = remedis("apply", tmp_path / "kill.plan", "--url", server.url, "--yes")
    assert outcome.code == 0
    assert names(db) == ["app-late"]
    assert "left 1 that the plan does not have" in outcome.out


def test_an_ipv6_address_is_matched_without_brackets(sandbox):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    server = sandbox.server("bind 127.0.0.1 ::1")
    with redis.Redis("::1", server.port, password=server.password, protocol=2) as held:
        held.client_setname("app-web")
        assert remedis("clients", "--url", server.url, "--addr", "::1", "--kill", "--yes").code == 0
        assert names(client(server)) == []


def test_an_id_alone_closes_nothing_on_several_hosts(sandbox):
    servers = [sandbox.server(), sandbox.server()]
    held = [named(server, "app-web") for server in servers]
    ids = [word for connection in held for word in ("--id", str(connection.client_id()))]
    outcome = remedis("clients", "-i", sandbox.inventory(cache=servers), *ids, "--kill", "--yes")
    assert outcome.code == 2
    assert [names(client(server)) for server in servers] == [["app-web"], ["app-web"]]


@pytest.mark.any_server
@pytest.mark.parametrize("release", ["redis-8.8", "valkey"])
def test_kill_spares_the_links_of_an_atomic_migration(sandbox, release):
    sandbox.program = program_of(release)
    nodes = source, target = sandbox.cluster(primaries=2)
    source.call("SET", "b", 1)  # in slot 3300
    source.call("CONFIG", "SET", "rdb-key-save-delay", 30_000_000)  # µs
    if release == "valkey":
        source.call("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", 3300, 3300, "NODE", target.call("CLUSTER", "MYID"))
    else:
        target.call("CLUSTER", "MIGRATION", "IMPORT", 3300, 3300)
    wait_until(lambda: client(source).info("stats")["total_forks"], "the migration begins")
    inventory = sandbox.inventory(shop=nodes)
    links = [{each["id"] for each in client(node).client_list() if set(each["flags"]) & set("goEi")} for node in nodes]
    assert all(links)
    assert remedis("clients", "-i", inventory, "--addr", "127.0.0.1", "--kill", "--yes").code == 0
    left = [ids & {each["id"] for each in client(node).client_list()} for node, ids in zip(nodes, links, strict=True)]
    assert left == links
