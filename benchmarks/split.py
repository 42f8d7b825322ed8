"""Splitting the incident's hash."""

import itertools
import json
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import redis

from benchmarks.data_path import cpu_figure, observed
from benchmarks.harness import Figure, faster, medians, memory, remedis, scaling, timed
from remedis.sandbox.incidents import PROFILE_COUNT, PROFILES, load_profiles
from remedis.sandbox.servers import Sandbox, wait_until

_SPLIT = ("split", "--key", PROFILES.decode(), "--into", "user:profile:*", "--layout", "json")


def _copy(fields, plain=False):
    with Sandbox() as sandbox:
        server = sandbox.server("slowlog-log-slower-than 5000")
        load_profiles(server, fields)
        if plain:
            cost = observed([server], lambda: timed(sys.executable, "-m", __name__, server.port))
        else:
            cost = observed([server], lambda: remedis(sandbox, *_SPLIT, "--url", server.url, "--duty", 100))
        assert server.call("DBSIZE") == fields + 1
        return cost


def bench_copy():
    ours, peer = medians(lambda: _copy(PROFILE_COUNT), lambda: _copy(PROFILE_COUNT, plain=True))
    yield faster("split: copy 512,004 JSON fields, with the journal", ours, "a redis-py pipeline", peer, 1.5)
    yield cpu_figure(ours, peer)
    yield memory("the same: memory", ours, 120)
    yield Figure("the same: entries in the 5 ms slowlog", str(ours.slow), "0", not ours.slow)
    yield scaling("split: ten times the fields", ours, _copy(PROFILE_COUNT * 10))


def bench_follow():
    for fields in (PROFILE_COUNT, PROFILE_COUNT * 10):
        with Sandbox() as sandbox:
            load_profiles(server := sandbox.server(), fields)
            replica = sandbox.replica(server)
            with _following(sandbox, server, fields):
                lags = sorted(_lags(server, fields))
                time.sleep(2)
                before = _commands(server, replica)
                time.sleep(5)
                idle = (_commands(server, replica) - before) / 5
        p99 = lags[len(lags) * 99 // 100]
        measured = f"median {lags[len(lags) // 2] * 1000:.0f} ms, 99% within {p99 * 1000:.0f} ms"
        yield Figure(
            f"split: follow at 2,000 writes a second, {fields:,} fields", measured, "99% within 100 ms", p99 <= 0.1
        )
        yield Figure("the same, idle: commands a second", f"{idle:.1f}", "under 10", idle < 10)


@contextmanager
def _following(sandbox, server, fields):
    words = [*_SPLIT, "--deploy", "dual-write", "--phase", "follow", "--url", server.url, "--duty", "100"]
    command = [sys.executable, "-m", "remedis", *words, "--state-dir", sandbox.folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as follower:
        try:
            wait_until(lambda: time.sleep(0.5) or server.call("DBSIZE") > fields, "the copy is made", 1200)
            server.call("HSET", PROFILES, 0, '{"level":"first"}')
            wait_until(lambda: server.call("HGET", "user:profile:0", "level") == b"first", "it follows", 600)
            time.sleep(2)
            yield
        finally:
            follower.send_signal(signal.SIGTERM)


def _lags(server, fields, seconds=10):
    """Ten writes every 5 ms. Each time, one of each earlier ten is looked for."""
    chance, waiting, started = random.Random(1), {}, time.perf_counter()
    numbers = iter(chance.sample(range(1, fields), 2000 * seconds))
    for tick in itertools.count():
        time.sleep(max(0, started + tick * 0.005 - time.perf_counter()))
        if written := list(itertools.islice(numbers, 10)):
            server.client.pipeline([("HSET", PROFILES, number, '{"level":"new"}') for number in written])
            waiting[written[-1]] = time.perf_counter()
        elif not waiting:
            return
        levels = server.client.pipeline([("HGET", b"user:profile:%d" % number, "level") for number in waiting])
        for number, level in zip(list(waiting), levels, strict=True):
            if level == b"new":
                yield time.perf_counter() - waiting.pop(number)


def _commands(*servers):
    return sum(int(server.client.info("stats")["total_commands_processed"]) for server in servers)


def _plain_script(port):
    """Split as people do by hand: one pass, with no journal and no care for what is there."""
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
