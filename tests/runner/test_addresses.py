"""An address counts only once the server behind it has shown who it is."""

import itertools

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cleanup import load_list
from tests.support.cli import remedis
from tests.support.proxy import Proxy
from tests.support.servers import client


class Balancer:
    """Stands for a server whose port is that of the next of several, each time that a proxy asks."""

    def __init__(self, *servers):
        self.url, self._ports = (
            servers[0].url,
            itertools.chain([servers[0].port], itertools.cycle(each.port for each in servers)),
        )

    @property
    def port(self):
        return next(self._ports)


@pytest.mark.parametrize("words", [["harden", "--set", "hz=33"], ["trim", "--key", "log", "--keep-last", 1]])
def test_an_address_that_balances_over_two_servers_stops_the_run(sandbox, server, db, words):
    replica = sandbox.replica(server)
    load_list(server, 10)
    with Proxy(Balancer(server, replica)) as proxy:
        outcome = remedis(*words, "--url", proxy.url, "--yes")
    assert outcome.code == 1
    assert "leads to several servers in turn" in outcome.text
    assert [client(each).config_get("hz")["hz"] for each in (server, replica)] == ["10", "10"]
    assert db.llen("log") == 10


@pytest.mark.parametrize("leads_to", ["the primary", "a stranger"])
def test_discover_fails_where_a_replicas_address_leads_to_another_server(sandbox, leads_to):
    primary, stranger = sandbox.server("bind 127.0.0.1 127.0.0.6"), sandbox.server()
    port = (primary if leads_to == "the primary" else stranger).port
    address = "127.0.0.6" if leads_to == "the primary" else "127.0.0.1"
    sandbox.server(
        f"replicaof 127.0.0.1 {primary.port}", f"replica-announce-ip {address}", f"replica-announce-port {port}"
    )
    wait_until(lambda: "state=online" in str(primary.client.info("replication")), "the replica is in sync")
    outcome = remedis("harden", "--url", primary.url, "--discover", "--only", "--set", "hz=33", "--persist", "none")
    assert outcome.code == 1
    assert "from here it leads to another one" in outcome.text
    assert client(stranger).config_get("hz") == {"hz": "10"}


@pytest.mark.any_server
@pytest.mark.parametrize("limit", ["all", "other-name"])
@pytest.mark.parametrize("through", ["the same address", "a port-forward"])
def test_what_one_name_of_a_server_protects_holds_under_every_name(server, db, tmp_path, limit, through):
    db.mset({"keep:1": 1, "other": 1})
    with Proxy(server) as proxy:
        port = proxy.port if through == "a port-forward" else server.port
        (inventory := tmp_path / "hosts.ini").write_text(
            f"other-name redis_port={server.port}\nguarded redis_port={port} redis_protect=keep:*\n"
            f"[all:vars]\nansible_host=127.0.0.1\nredis_password={server.password}\n"
        )
        assert remedis("delete", "-i", inventory, "--limit", limit, "--match", "*", "--yes").code == 0
    assert db.keys() == [b"keep:1"]
