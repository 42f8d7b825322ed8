"""Splitting the incident's hash."""

import json
import signal
import subprocess
import sys
import time

import redis

from benchmarks.harness import Figure, faster, medians, memory, remedis, scaling, timed
from remedis.sandbox.incidents import PROFILE_COUNT, PROFILES, load_profiles
from remedis.sandbox.servers import Sandbox, wait_until

_SPLIT = ("split", "--key", PROFILES.decode(), "--into", "user:profile:*", "--layout", "json")


def _copy(fields, plain=False):
    with Sandbox() as sandbox:
        server = sandbox.server("slowlog-log-slower-than 5000")
        load_profiles(server, fields)
        server.call("SLOWLOG", "RESET")
        if plain:
            cost = timed(sys.executable, "-m", __name__, server.port)
        else:
            cost = remedis(sandbox, *_SPLIT, "--url", server.url, "--duty", 100)
        assert server.call("DBSIZE") == fields + 1
        cost.slow = server.call("SLOWLOG", "LEN")
        return cost


def bench_copy():
    ours, peer = medians(lambda: _copy(PROFILE_COUNT), lambda: _copy(PROFILE_COUNT, plain=True))
    yield faster(
        "split: copy 512,004 JSON fields, with the journal", ours.seconds, "a redis-py pipeline", peer.seconds, 1
    )
    yield memory("the same: memory", ours, 150)
    yield Figure("the same: entries in the 5 ms slowlog", str(ours.slow), "0", not ours.slow)
    yield scaling("split: ten times the fields", ours, _copy(PROFILE_COUNT * 10))


def bench_follow():
    with Sandbox() as sandbox:
        server = sandbox.server()
        load_profiles(server, 60_000)
        command = [sys.executable, "-m", "remedis", *_SPLIT, "--phase", "follow", "--url", server.url]
        follower = subprocess.Popen(
            [*command, "--state-dir", sandbox.folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: server.call("DBSIZE") > 60_000, "the copy is made")
        worst = 0.0
        for turn in range(5):
            numbers = range(turn, 60_000, 30)
            for number in numbers:
                server.call("HSET", PROFILES, number, '{"level":"new"}')
                time.sleep(0.0005)
            written, reads = time.perf_counter(), [("HGET", b"user:profile:%d" % number, "level") for number in numbers]
            while set(server.client.pipeline(reads)) != {b"new"}:
                time.sleep(0.05)
            worst = max(worst, time.perf_counter() - written)
        follower.send_signal(signal.SIGTERM)
        follower.wait()
    yield Figure(
        "split: follow catches up on 60,000 fields, worst of five bursts", f"{worst:.2f} s", "within 2 s", worst <= 2
    )


def _plain_script(port):
    """What people write by hand: one pass, with no journal and no care for what is there."""
    connection = redis.Redis(port=port, protocol=2)
    pipeline = connection.pipeline(transaction=False)
    for field, value in connection.hscan_iter(PROFILES, count=1000):
        members = {
            name: item if isinstance(item, str) else json.dumps(item) for name, item in json.loads(value).items()
        }
        pipeline.hset(b"user:profile:" + field, mapping=members)
        if len(pipeline) >= 1000:
            pipeline.execute()
    pipeline.execute()


if __name__ == "__main__":
    _plain_script(int(sys.argv[1]))
