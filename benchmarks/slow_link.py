"""Archiving over a link that delays each packet, as no TCP proxy does. It needs root, for a network namespace."""

import fcntl
import os
import queue
import struct
import subprocess
import sys
import threading
import time

from benchmarks.harness import Figure, remedis
from remedis.sandbox.incidents import fill
from remedis.sandbox.servers import Sandbox

_ROUND_TRIP = 0.08  # seconds
_ELEMENTS = 150_000
_NEAR, _FAR = "10.9.0.1", "10.9.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def bench_trim_with_an_archive():
    work = "trim --archive of a list over a link of 80 ms"
    done = subprocess.run(["unshare", "--net", sys.executable, "-m", __name__], capture_output=True, text=True)
    if done.returncode:
        yield Figure(work, f"not measured: {done.stderr.strip().splitlines()[-1]}")
        return
    rate = _ELEMENTS / float(done.stdout)
    yield Figure(work, f"{rate:,.0f} elements a second", "at least 5,000", rate >= 5000)


def _open_link():
    """Send each packet back late, with its addresses swapped. So the far address leads to this namespace's servers."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"slow", _TUN_WITHOUT_HEADER))
    for words in ("link set lo up", f"address add {_NEAR}/24 dev slow", "link set slow up"):
        subprocess.run(["ip", *words.split()], check=True)
    on_the_way = queue.SimpleQueue()

    def take():
        while packet := os.read(device, 2**16):
            if packet[0] >> 4 == 4:
                swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
                on_the_way.put((time.monotonic() + _ROUND_TRIP / 2, swapped))

    def deliver():
        for due, packet in iter(on_the_way.get, None):
            time.sleep(max(0, due - time.monotonic()))
            os.write(device, packet)

    for work in (take, deliver):
        threading.Thread(target=work, daemon=True).start()


def _seconds():
    _open_link()
    with Sandbox() as sandbox:
        server = sandbox.server(f"bind 127.0.0.1 {_NEAR}", "protected-mode no")
        fill(server, ("RPUSH", b"log"), _ELEMENTS + 10, lambda number: (b"event-%d" % number,))
        words = ["--key", "log", "--keep-last", 10, "--archive", sandbox.folder / "saved.ndjson", "--yes"]
        cost = remedis(sandbox, "trim", "--url", f"redis://{_FAR}:{server.port}", *words)
        assert server.call("LLEN", "log") == 10
        return cost.seconds


if __name__ == "__main__":
    print(_seconds())
