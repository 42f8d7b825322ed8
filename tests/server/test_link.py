"""What one connection counts as the server's time."""

import time
from contextlib import closing
from dataclasses import replace

from remedis.server.session import Session
from tests.support.proxy import Proxy
from tests.support.servers import calls

GAP = 1.0  # seconds


def test_a_request_that_arrives_in_pieces_costs_only_the_time_of_its_commands(server):
    with Proxy(server, delay=0.01) as proxy, closing(Session()) as session:
        far = session.connect(replace(server.client.endpoint, port=proxy.port))
        proxy.before("EXISTS", lambda: time.sleep(GAP))
        far.call("EXISTS", b"k" * 2**21)  # more than the proxy passes on at once
        assert far.spent < GAP / 2


def test_a_slow_link_seldom_asks_for_the_memory_of_a_server_with_plenty(server):
    server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    server.call("CONFIG", "SET", "maxmemory", "1gb")
    server.call("SET", "k", b"v" * 20_000)
    with Proxy(server, delay=0.12) as proxy, closing(Session()) as session:
        far = session.connect(replace(server.client.endpoint, port=proxy.port))
        far.connect()
        before = calls(server)["info"]
        for _ in session.batches(start=3, limit=3).split(range(15)):
            far.call("GET", "k")
    assert calls(server)["info"] - before <= 2  # one is this test's own
