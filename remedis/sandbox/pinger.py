"""A client that pings, to measure the pause that an application would really suffer.

It is a process of its own, so that our interpreter's lock is not taken for a stall of the server.
"""

import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from remedis.sandbox.servers import HOST, LocalServer
from remedis.server.endpoint import Endpoint
from remedis.server.link import Link
from remedis.server.protocol import pack
from remedis.server.session import Session


@dataclass
class WorstPause:
    """The longest that a ping waited for its reply."""

    worst: float = 0.0  # seconds; known once the block has ended


@contextmanager
def pinging(*servers: LocalServer) -> Iterator[WorstPause]:
    """Ping each server from a process of its own during the block, to measure how long clients have to wait.

    Yield a WorstPause. When the block ends, it gets the longest wait on any of the servers, in seconds.
    """
    pause = WorstPause()
    pingers = []
    for server in servers:
        command = [sys.executable, "-m", __name__, str(server.port)]
        pingers.append(pinger := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
        assert pinger.stdin
        assert pinger.stdout
        pinger.stdin.write((server.password or "").encode() + b"\n")
        pinger.stdout.readline()
    try:
        yield pause
    finally:
        pause.worst = max(float(pinger.communicate()[0] or "nan") for pinger in pingers)


def _ping_until_input_ends(port: int) -> None:
    """Ping the local server on `port` about once a millisecond, until standard input closes.

    The first line of input is the password. It prints "ready" once connected, and at the end the longest wait in
    seconds.
    """
    wire = Link(Endpoint(HOST, port, password=sys.stdin.readline().strip() or None), Session()).wire()
    ping = pack([("PING",)])
    worst = 0.0
    sys.stdout.write("ready\n")
    sys.stdout.flush()
    while not select.select([sys.stdin], [], [], 0.001)[0]:
        started = time.perf_counter()
        wire.send(ping)
        wire.receive(1)
        worst = max(worst, time.perf_counter() - started)
    sys.stdout.write(f"{worst}\n")


if __name__ == "__main__":
    _ping_until_input_ends(int(sys.argv[1]))
