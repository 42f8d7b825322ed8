"""Copying, archiving and restoring many small keys, against plain redis-py pipelines of DUMP and RESTORE."""

import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import redis

from benchmarks.harness import Figure, faster, medians, memory, remedis, scaling, timed
from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import Sandbox, wait_until

STRINGS, HASHES = 400_000, 100_000
_ALL = ("--match", "*")
_FULL_SPEED = ("--duty", 100, "--yes")


def load(server, scale=1):
    load_small_keys(server, int(STRINGS * scale))
    for start in range(0, int(HASHES * scale), 5000):
        server.client.pipeline(
            [
                ("HSET", b"cart:%d" % n, "user", n, "item", b"sku-%d" % (n % 977), "count", n % 9, "state", "open")
                for n in range(start, min(start + 5000, int(HASHES * scale)))
            ]
        )


def cpu_of(servers):
    infos = [server.client.info("cpu") for server in servers]
    return sum(float(info["used_cpu_sys"]) + float(info["used_cpu_user"]) for info in infos)


def observed(servers, run):
    """Return a run's cost, with the servers' CPU time and the entries in their slowlogs."""
    for server in servers:
        server.call("SLOWLOG", "RESET")
    before, cost = cpu_of(servers), run()
    cost.cpu += cpu_of(servers) - before
    cost.slow = sum(server.call("SLOWLOG", "LEN") for server in servers)
    return cost


def cpu_figure(ours, peer):
    measured = f"{ours.cpu:.2f} s against {peer.cpu:.2f} s: {peer.cpu / ours.cpu:.1f}x less"
    return Figure("the same: CPU time of the client and the servers", measured)


class _Bench:
    """A source that keeps its keys, and a target that each measure leaves as the next one needs it."""

    def __init__(self, sandbox, scale):
        self._sandbox = sandbox
        self.source, self.target = (sandbox.server("slowlog-log-slower-than 5000") for _ in range(2))
        load(self.source, scale)
        self.source.call("SAVE")
        self._keys = self.source.call("DBSIZE")
        self._archive, self._dumps = sandbox.folder / "saved.ndjson", sandbox.folder / "saved.pickle"

    def copy(self):
        return self._filling(self._remedis("copy", "--url", self.source.url, "--to", self.target.url, *_ALL))

    def compare(self):
        return self._run(self._remedis("compare", "--url", self.source.url, "--to", self.target.url), self._keys)

    def delete(self):
        self._archive.unlink(missing_ok=True)
        return self._run(self._remedis("delete", "--url", self.target.url, *_ALL, "--archive", self._archive), 0)

    def restore(self):
        return self._filling(self._remedis("restore", "--url", self.target.url, "--archive", self._archive))

    def restore_dump(self):
        return self._filling(
            self._remedis("restore", "--url", self.target.url, "--rdb", self.source.folder / "dump.rdb")
        )

    def plain_copy(self):
        return self._filling(self._script("copy", self.source.port, self.target.port))

    def plain_delete(self):
        return self._run(self._script("delete", self.target.port, self._dumps), 0)

    def plain_restore(self):
        return self._filling(self._script("restore", self.target.port, self._dumps))

    def _remedis(self, *words):
        return partial(remedis, self._sandbox, *words, *_FULL_SPEED)

    def _script(self, *words):
        return partial(timed, sys.executable, "-m", __name__, *words)

    def _filling(self, run):
        self.target.call("FLUSHALL")
        return self._run(run, self._keys)

    def _run(self, run, keys_after):
        cost = observed([self.source, self.target], run)
        assert self.target.call("DBSIZE") == keys_after
        return cost


_TASKS = {
    "copy": "copy",
    "compare": "compare",
    "delete": "delete --archive",
    "restore": "restore",
    "restore_dump": "restore --rdb",
}


def bench_small_keys():
    with Sandbox() as sandbox:
        bench = _Bench(sandbox, 1)
        names = [*_TASKS, "plain_copy", "plain_delete", "plain_restore"]
        costs = dict(zip(names, medians(*(getattr(bench, name) for name in names)), strict=True))
    for name, peer, least in (
        ("copy", "copy", 1),
        ("delete", "delete", 1),
        ("restore", "restore", 0.7),
        ("restore_dump", "restore", 0.7),
    ):
        work = f"{_TASKS[name]}: 400,000 small strings and 100,000 small hashes"
        yield faster(work, costs[name], "redis-py pipelines", costs[f"plain_{peer}"], least)
        yield cpu_figure(costs[name], costs[f"plain_{peer}"])
    yield Figure("compare: the same keys", f"{costs['compare'].seconds:.2f} s")
    slow = sum(costs[name].slow for name in _TASKS)
    yield Figure("all five: entries in the 5 ms slowlog of either side", str(slow), "0", not slow)


def bench_ten_times_the_keys():
    costs = []
    for scale in (1, 10):
        with Sandbox() as sandbox:
            bench = _Bench(sandbox, scale)
            costs.append({name: getattr(bench, name)() for name in _TASKS})
    for name, task in _TASKS.items():
        yield scaling(f"{task}: ten times the keys", costs[0][name], costs[1][name])
        yield memory("the same: memory", costs[1][name], 120)
    slow = sum(cost.slow for cost in costs[1].values())
    yield Figure("all five: entries in the 5 ms slowlog of either side", str(slow), "0", not slow)


def bench_follow():
    with Sandbox() as sandbox:
        load(source := sandbox.server())
        sandbox.replica(source)
        target = sandbox.server()
        with _following(sandbox, source, target):
            lags = sorted(_lags(source, target))
    p99 = lags[len(lags) * 99 // 100]
    measured = f"median {lags[len(lags) // 2] * 1000:.0f} ms, 99% within {p99 * 1000:.0f} ms"
    yield Figure("copy --follow at 2,000 writes a second, 500,000 keys", measured, "99% within 100 ms", p99 <= 0.1)


@contextmanager
def _following(sandbox, source, target):
    words = ["copy", "--url", source.url, "--to", target.url, *_ALL, "--follow", *map(str, _FULL_SPEED)]
    command = [sys.executable, "-m", "remedis", *words, "--state-dir", sandbox.folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as follower:
        try:
            wait_until(lambda: time.sleep(0.5) or target.call("DBSIZE") == STRINGS + HASHES, "the copy is made", 600)
            time.sleep(5)
            yield
        finally:
            follower.send_signal(signal.SIGTERM)


def _lags(source, target, seconds=10):
    """Ten writes every 5 ms. Each time, one of each earlier ten is looked for."""
    waiting, started = {}, time.perf_counter()
    keys = (b"session:%d" % number for number in random.Random(1).sample(range(STRINGS), 2000 * seconds))
    for tick in itertools.count():
        time.sleep(max(0, started + tick * 0.005 - time.perf_counter()))
        if written := list(itertools.islice(keys, 10)):
            source.client.pipeline([("SET", key, "new") for key in written])
            waiting[written[-1]] = time.perf_counter()
        elif not waiting:
            return
        for key, value in zip(list(waiting), target.client.each(("GET",), list(waiting)), strict=True):
            if value == b"new":
                yield time.perf_counter() - waiting.pop(key)


# What people write by hand: no look at sizes, no check of what is there, and no care for a key that changes.


def _dumped_pages(connection):
    cursor = None
    while cursor != 0:
        cursor, keys = connection.scan(cursor or 0, count=1000)
        pipeline = connection.pipeline(transaction=False)
        for key in keys:
            pipeline.pttl(key).dump(key)
        replies = pipeline.execute()
        yield list(zip(keys, replies[::2], replies[1::2], strict=True))


def _restore_page(connection, page):
    pipeline = connection.pipeline(transaction=False)
    for key, ttl, payload in page:
        pipeline.restore(key, max(0, ttl), payload)
    pipeline.execute()


def _plain_script(task, port, other):
    connection = redis.Redis(port=int(port), protocol=2)
    if task == "copy":
        target = redis.Redis(port=int(other), protocol=2)
        for page in _dumped_pages(connection):
            _restore_page(target, page)
    elif task == "delete":
        with open(other, "wb") as file:  # noqa: PTH123
            for page in filter(None, _dumped_pages(connection)):
                pickle.dump(page, file)
                file.flush()
                os.fsync(file.fileno())
                connection.unlink(*(key for key, _, _ in page))
    else:
        with open(other, "rb") as file:  # noqa: PTH123
            while file.peek(1):
                _restore_page(connection, pickle.load(file))


if __name__ == "__main__":
    _plain_script(*sys.argv[1:])
