"""Clean-up of elements that jump in size, on a nearly full allkeys-lru cache: the longest command, and evictions."""

from benchmarks.harness import Figure, remedis
from remedis.core.units import format_size
from remedis.sandbox import incidents
from remedis.sandbox.servers import Sandbox

MB = 2**20
TINY = 20_000
BYSTANDERS = 200_000
ADD = {
    "list": lambda number, value: ("RPUSH", b"uneven", value),
    "stream": lambda number, value: ("XADD", b"uneven", "*", "v", value),
    "hash": lambda number, value: ("HSET", b"uneven", number, value),
}
# The work; the key's type, its tiny and big elements and their size; how full the cache is; the flags; the limit in ms.
CASES = [
    ("trim --archive", "list", TINY, 300, MB, 0.8, ("--keep-last", 100), 100),
    ("trim --archive", "list", TINY, 2000, 50_000, 0.9, ("--keep-last", 100), 30),
    ("trim", "list", TINY, 300, MB, 0.8, ("--keep-last", 1), 100),
    ("trim --check", "stream", TINY, 2000, 50_000, 0.9, ("--older-than", "1ms"), 30),
    ("delete --archive", "hash", 0, 60, 2 * MB, 0.8, (), 30),
]


def bench_jump_in_size():
    for work, kind, tiny, big, size, share, flags, limit_ms in CASES:
        with Sandbox() as sandbox:
            server = sandbox.server("slowlog-log-slower-than 1000", "slowlog-max-len 100000")
            incidents.load_small_keys(server, BYSTANDERS)
            incidents.send_all(server, (ADD[kind](number, b"%d" % number) for number in range(tiny)))
            values = ((b"%d:" % number).ljust(size, b"x") for number in range(big))
            incidents.send_all(server, (ADD[kind](tiny + number, value) for number, value in enumerate(values)), 1)
            incidents.fill_cache(server, share)
            server.call("SLOWLOG", "RESET")
            words = work.replace("--archive", f"--archive {sandbox.folder}/saved.ndjson").split()
            cost = remedis(sandbox, *words, "--url", server.url, "--yes", "--key", "uneven", *flags)
            longest = max((entry[2] for entry in server.call("SLOWLOG", "GET", 100_000)), default=1000) / 1000
            evicted = int(server.client.info("stats")["evicted_keys"])
            yield Figure(
                f"{work}: a {kind} of {tiny:,} tiny elements and {big:,} of {format_size(size)}, {share:.0%} full",
                f"longest command {longest:.0f} ms; {evicted} keys evicted; {cost.seconds:.1f} s",
                f"under {limit_ms} ms, none evicted",
                longest < limit_ms and not evicted,
            )
