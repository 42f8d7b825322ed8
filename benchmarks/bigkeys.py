"""Finding big keys, live and in a dump."""

import random
import resource
import subprocess
import sys
import time

from benchmarks.harness import Figure, as_long, faster, limit, medians, memory, program, remedis, scaling, timed
from remedis.core.errors import UsageError
from remedis.rdb.dump import Dump
from remedis.sandbox.incidents import COUPONS, PROFILES, RANKING, load_incident_a, load_small_keys
from remedis.sandbox.servers import Sandbox
from tests.support.dumps import load_variety, mutate

MILLION = 10**6
_FUZZ_CASES = 20_000


_SCAN_AND_SIZE = """
local page = redis.call('SCAN', ARGV[1], 'COUNT', 1000)
for _, key in ipairs(page[2]) do redis.call('MEMORY', 'USAGE', key) end
return page[1]
"""


def bench_live_and_offline():
    with Sandbox() as sandbox:
        server = sandbox.server("slowlog-log-slower-than 5000")
        load_small_keys(server, 3 * MILLION // 10)
        load_incident_a(server)
        dump = server.folder / "dump.rdb"

        def live():
            server.call("SLOWLOG", "RESET")
            cost = remedis(sandbox, "bigkeys", "--url", server.url, "--duty", 100, ok=(3,))
            cost.slow = server.call("SLOWLOG", "LEN")
            return cost

        def offline():
            return remedis(sandbox, "bigkeys", "--rdb", dump, ok=(3,))

        tenth, peer = medians(live, lambda: timed(program("redis-cli"), "-p", server.port, "--memkeys"))
        yield faster("bigkeys, live: 300,000 keys and the incident's", tenth, "redis-cli --memkeys", peer)
        load_small_keys(server, 3 * MILLION)
        whole, own_time = medians(live, lambda: limit(server, _SCAN_AND_SIZE))
        yield as_long("bigkeys, live: three million keys and the incident's", whole, "the limit", own_time, 1.3)
        yield scaling("the same, against that tenth", tenth, whole)
        yield Figure("the same: entries in the 5 ms slowlog", str(whole.slow), "0", not whole.slow)

        load_small_keys(server, 5 * MILLION)
        _save(server)
        from_dump, check = medians(offline, lambda: timed(program("redis-check-rdb"), dump))
        yield as_long("bigkeys --rdb: five million keys and the incident's", from_dump, "redis-check-rdb", check, 1.5)
        yield memory("the same: memory", from_dump, 120)
        for name, cost in (("live", whole), ("--rdb", from_dump)):
            sizes = {row["key"].encode(): row["size"] for row in cost.report["tables"]["keys"]}
            exact = {key: server.call("MEMORY", "USAGE", key, "SAMPLES", 0) for key in (COUPONS, RANKING, PROFILES)}
            error = max(abs(sizes[key] / size - 1) for key, size in exact.items())
            work = f"bigkeys {name}: worst error against MEMORY USAGE SAMPLES 0"
            yield Figure(work, f"{error:.1%}", "within 15%", error < 0.15)


def bench_fuzz():
    with Sandbox() as sandbox:
        server = sandbox.server()
        load_variety(server, 8)
        _save(server)
        fuzzer = subprocess.run(
            [sys.executable, "-m", __name__, server.folder], capture_output=True, text=True, timeout=900
        )
    measured = fuzzer.stdout.strip() or fuzzer.stderr.strip().splitlines()[-1]
    yield Figure(
        f"{_FUZZ_CASES:,} mutated dumps, under 512 MB of address space", measured, "no crash", not fuzzer.returncode
    )


def _save(server):
    server.call("BGSAVE")
    while server.client.info("persistence")["rdb_bgsave_in_progress"] == "1":
        time.sleep(0.1)


def _fuzz(folder):
    resource.setrlimit(resource.RLIMIT_AS, (512 * 2**20,) * 2)
    dump, chance, refused, slowest = (folder / "dump.rdb").read_bytes(), random.Random(1), 0, 0.0
    for case in range(_FUZZ_CASES):
        (folder / "fuzz.rdb").write_bytes(mutate(dump, chance))
        started = time.process_time()
        try:
            with (folder / "fuzz.rdb").open("rb") as file:
                list(Dump(file, "fuzz.rdb").pages(0 if case % 2 else 2**20))
        except UsageError:
            refused += 1
        slowest = max(slowest, time.process_time() - started)
    print(f"no crash; {refused:,} refused; the slowest took {slowest * 1000:.0f} ms")


if __name__ == "__main__":
    from pathlib import Path

    _fuzz(Path(sys.argv[1]))
