"""twemproxy and HAProxy."""

import pytest
import redis

from remedis.sandbox.servers import HOST
from tests.support.cleanup import load_list
from tests.support.cli import remedis
from tests.support.servers import client

pytestmark = pytest.mark.platform


def run(task, server, port, *flags):
    return remedis(task, "--url", server.url.replace(f":{server.port}", f":{port}"), "--yes", "--json", *flags)


def test_twemproxy_is_named(sandbox, server, db, launch):
    port = sandbox.free_port()
    pool = f"listen: {HOST}:{port}", "redis: true", f"redis_auth: {server.password}", "servers:"
    lines = ["cache:", *(f"  {line}" for line in pool), f"    - {HOST}:{server.port}:1"]
    (sandbox.folder / "pool.yml").write_text("\n".join(lines) + "\n")
    launch("nutcracker", "-c", "pool.yml", "-o", "pool.log", "-a", HOST, "-s", sandbox.free_port(), port=port)
    assert redis.Redis(HOST, port, password=server.password, protocol=2, driver_info=None).set("a", 1)
    for task, *flags in (["hosts"], ["delete", "--key", "a"]):
        outcome = run(task, server, port, *flags)
        assert outcome.code == 1
        assert "as twemproxy (nutcracker) does" in outcome.result["message"]
    assert db.exists("a")


@pytest.fixture
def haproxy(sandbox, launch):
    def haproxy(*ports):
        port = sandbox.free_port()
        lines = ["global", "maxconn 100", "listen cache", f"bind {HOST}:{port}", "mode tcp", "balance roundrobin"]
        lines += ["retries 0", *(f"timeout {kind} 60s" for kind in ("connect", "client", "server"))]
        lines += [f"server to-{each} {HOST}:{each}" for each in ports]
        (sandbox.folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
        launch("haproxy", "-db", "-f", "haproxy.cfg", port=port)
        return port

    return haproxy


def test_haproxy_in_front_of_the_primary_alone_serves_a_clean_up_and_its_undo(sandbox, server, db, haproxy, tmp_path):
    sandbox.replica(server)
    load_list(server, 1000)
    port = haproxy(server.port)
    trimmed = run("trim", server, port, "--key", "log", "--keep-last", 10, "--archive", tmp_path / "saved")
    assert trimmed.code == 0, trimmed.text
    assert db.llen("log") == 10
    assert run("undo", server, port, trimmed.json["run"]).code == 0
    assert db.llen("log") == 1000


def test_haproxy_that_balances_is_named_and_nothing_changes(sandbox, server, haproxy):
    servers = server, sandbox.replica(server)
    outcome = run("harden", server, haproxy(*(each.port for each in servers)), "--set", "hz=20")
    assert "a load balancer such as HAProxy" in outcome.result["message"]
    assert [client(each).config_get("hz")["hz"] for each in servers] == ["10", "10"]


def test_haproxy_with_no_server_behind_it_is_named(sandbox, server, haproxy):
    assert "behind a proxy such as HAProxy" in run("hosts", server, haproxy(sandbox.free_port())).result["message"]
