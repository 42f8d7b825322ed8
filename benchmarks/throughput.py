"""What each task costs a client that keeps a server busy, at the default --duty."""

import subprocess
import time

from benchmarks.harness import Figure, program, remedis
from remedis.sandbox.incidents import PROFILES, RANKING, load_profiles, load_ranking, load_small_keys
from remedis.sandbox.servers import Sandbox

_TASKS = {
    "doctor": [],
    "bigkeys": [],
    "expire": ["--match", "session:*", "--ttl", "1h"],
    "trim": ["--key", RANKING.decode(), "--keep-highest", 10_000],
    "split": ["--key", PROFILES.decode(), "--into", "user:*", "--layout", "json"],
    "delete": ["--match", "session:*"],
    "reclaim": [],
}


def _rate(server, during):
    def pings():
        return int(server.client.info("commandstats")["cmdstat_ping"].split(",")[0].partition("=")[2])

    before, started = pings(), time.perf_counter()
    during()
    return (pings() - before) / (time.perf_counter() - started)


def bench_cost_to_a_client():
    with Sandbox() as sandbox:
        load_small_keys(server := sandbox.server(), 300_000)
        load_ranking(server)
        load_profiles(server, 100_000)
        load = [program("redis-benchmark"), "-p", str(server.port), "-c", "4", "-n", "2000000000", "-q", "PING"]
        with subprocess.Popen(load, stdout=subprocess.DEVNULL) as client:
            try:
                time.sleep(1)
                shares = {}
                for task, flags in _TASKS.items():
                    alone = _rate(server, lambda: time.sleep(1.5))
                    words = (task, *flags, "--url", server.url, "--yes")
                    shares[task] = _rate(server, lambda: remedis(sandbox, *words, ok=(0, 3))) / alone  # noqa: B023
            finally:
                client.terminate()
    measured = ", ".join(f"{task} {share:.0%}" for task, share in shares.items())
    yield Figure("The throughput that a busy client keeps while a task runs", measured)
