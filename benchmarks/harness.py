"""What benchmarks share. A benchmark is a function named bench_* that yields figures."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from remedis.sandbox.servers import find_server

# A process that we start inherits our peak memory, so a small one stands between and reports on its child.
_WATCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - started} {usage.ru_maxrss} {os.waitstatus_to_exitcode(status)}")
open(sys.argv[1], "a").write(f" {usage.ru_utime + usage.ru_stime}")
"""


@dataclass
class Figure:
    """One row of the table of results."""

    work: str
    measured: str  # ours, the peer's and their ratio
    target: str = ""
    met: bool | None = None


@dataclass
class Cost:
    """The time and the peak memory of one run of a program."""

    seconds: float
    megabytes: float
    output: str
    slow: int = 0  # entries in the server's slowlog, where they were counted
    pause: float = 0.0  # a pinging client's worst, where one pinged
    runs: tuple = ()  # the seconds of each run, where this is their median
    cpu: float = 0.0  # seconds of CPU time: its own, and its servers' where a benchmark adds that

    @property
    def report(self):
        return json.loads(self.output)


def timed(*command, ok=(0,), **options):
    """Run a program, and measure its time and its peak memory, start-up included."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.NamedTemporaryFile("r") as usage:
        words = [sys.executable, "-S", "-c", _WATCHER, usage.name, *map(str, command)]
        done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, **{"env": environment, **options})
        seconds, peak, code, cpu = usage.read().split()
    output = done.stdout.decode(errors="replace")
    if int(code) not in ok:
        raise RuntimeError(f"{command[:4]} exited with {code}: {output[-1500:]}{done.stderr[-1500:]}")
    return Cost(float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10), output, cpu=float(cpu))


def remedis(sandbox, *words, ok=(0,)):
    return timed(sys.executable, "-m", "remedis", *words, "--json", "--state-dir", sandbox.folder / "state", ok=ok)


def medians(*measures):
    """Return each one's median cost, of three runs taken in turn, so that a slow minute hits all alike.

    Harm is not averaged away: the slowlog entries are those of all three, and the pause is the worst.
    """
    rounds = [[measure() for measure in measures] for _ in range(3)]
    return [
        replace(
            sorted(costs, key=lambda cost: cost.seconds)[1],
            slow=sum(cost.slow for cost in costs),
            pause=max(cost.pause for cost in costs),
            runs=tuple(cost.seconds for cost in costs),
        )
        for costs in zip(*rounds, strict=True)
    ]


def clocked(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def limit(server, script, *arguments):
    """Return the server's own time for some work: a script that takes a SCAN cursor, and answers with the next."""
    cursor, started = b"0", time.perf_counter()
    while (cursor := server.call("EVAL", script, 0, cursor, *arguments)) != b"0":
        pass
    return Cost(time.perf_counter() - started, 0, "")


def program(name, beside=None):
    """redis-cli or another tool from the same package as the server."""
    beside_server = Path(beside or find_server()).with_name(name)
    return beside_server if beside_server.exists() else name


def matrix_server(name):
    """One of the servers that `./run bench` installs, such as redis-8.8."""
    return next(path for path in os.environ["REMEDIS_MATRIX"].split(os.pathsep) if name in path)


def faster(work, ours, peer_name, peer, least=None):
    """Compare two results of `medians`. The target must hold in each of their runs."""
    ratios = [theirs / own for own, theirs in _runs(ours, peer)]
    measured = f"{ours.seconds:.2f} s; {peer_name} {peer.seconds:.2f} s: {_span(ratios)} times as fast"
    return Figure(work, measured, f"at least {least:g}", min(ratios) >= least) if least else Figure(work, measured)


def as_long(work, ours, peer_name, peer, most):
    """Compare as `faster` does, for work that takes longer than its peer's."""
    ratios = [own / theirs for own, theirs in _runs(ours, peer)]
    measured = f"{ours.seconds:.2f} s; {peer_name} {peer.seconds:.2f} s: {_span(ratios)} times as long"
    return Figure(work, measured, f"at most {most:g}", max(ratios) <= most)


def _runs(ours, peer):
    return zip(ours.runs or [ours.seconds], peer.runs or [peer.seconds], strict=True)


def _span(ratios):
    digits = 2 if min(ratios) < 2 else 1
    return " to ".join(dict.fromkeys(f"{ratio:.{digits}f}" for ratio in (min(ratios), max(ratios))))


def memory(work, cost, most):
    return Figure(work, f"{cost.megabytes:.0f} MB", f"under {most} MB", cost.megabytes < most)


def scaling(work, small, large, factor=10):
    """Linear time with a third to spare for noise, and the same memory within 15 MB."""
    ratio = large.seconds / small.seconds
    measured = f"{ratio:.1f}x the time; {large.megabytes:.0f} MB against {small.megabytes:.0f} MB"
    met = ratio <= factor * 4 / 3 and large.megabytes <= small.megabytes + 15
    return Figure(work, measured, "linear time, the same memory", met)
