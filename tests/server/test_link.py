"""What one connection counts as the server's time."""

import time
from contextlib import closing
from dataclasses import replace

from remedis.server.session import Session
from tests.support.proxy import Proxy

GAP = 1.0  # seconds


def test_a_request_that_arrives_in_pieces_costs_only_the_time_of_its_commands(server):
    with Proxy(server, delay=0.01) as proxy, closing(Session()) as session:
        far = session.connect(replace(server.client.endpoint, port=proxy.port))
        proxy.before("EXISTS", lambda: time.sleep(GAP))
        far.call("EXISTS", b"k" * 2**21)  # more than the proxy passes on at once
        assert far.spent < GAP / 2
