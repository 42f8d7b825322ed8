"""Work over a link whose round trips and packets take longer than the server does."""

import socket
import time

import pytest

from remedis.server.session import Session
from tests.support.cleanup import archived_items
from tests.support.cli import remedis
from tests.support.proxy import Proxy

pytestmark = pytest.mark.any_server


def test_the_time_between_the_packets_of_a_request_is_not_the_servers(server, monkeypatch):
    """Time is what is tested here, so the margin is wide: a pause of 0.3 s against a command of microseconds."""
    real_sendall = socket.socket.sendall

    def in_two_packets(connection, data):
        real_sendall(connection, data[:1000])
        time.sleep(0.3 if data[1000:] else 0)
        real_sendall(connection, data[1000:])

    connection = (session := Session()).connect(server.client.endpoint)
    monkeypatch.setattr(socket.socket, "sendall", in_two_packets)
    for _ in range(2):
        connection.call("EXISTS", b"x" * 5000)
    session.close()
    assert connection.spent < 0.15


@pytest.mark.parametrize(("flag", "gone"), [("--keep-last", slice(None, -10)), ("--keep-first", slice(10, None))])
def test_what_is_read_ahead_is_removed_only_if_it_is_still_there(server, db, tmp_path, flag, gone):
    db.rpush("log", *(elements := [str(number) for number in range(5000)]))
    archive, popped = tmp_path / "saved.ndjson", []
    with Proxy(server, delay=0.006) as proxy:
        pop = db.lpop if flag == "--keep-last" else db.rpop
        proxy.before("LTRIM", lambda: popped.append(pop("log").decode()), at=(6,))
        words = ["--key", "log", flag, 10, "--archive", archive, "--budget", "50ms", "--yes"]
        assert remedis("trim", "--url", proxy.url, *words).code == 0
    assert len(popped) == 1
    assert sorted(archived_items(archive) + popped, key=int) == elements[gone]
