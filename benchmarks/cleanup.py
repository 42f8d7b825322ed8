"""trim and delete at the incident's sizes, beside the plain commands."""

import os
import shlex
from functools import partial

from benchmarks.harness import (
    Figure,
    as_long,
    clocked,
    faster,
    limit,
    medians,
    memory,
    program,
    remedis,
    scaling,
    timed,
)
from remedis.sandbox import incidents
from remedis.sandbox.incidents import COUPON_COUNT, COUPONS, PROFILES, RANKING, RANKING_COUNT
from remedis.sandbox.pinger import pinging
from remedis.sandbox.servers import Sandbox
from tests.support.proxy import Proxy

KEEP = 10_000
KEYS = 3_000_000
_SIZE_AND_UNLINK = """
local page = redis.call('SCAN', ARGV[1], 'MATCH', 'session:*', 'COUNT', 1000)
for _, key in ipairs(page[2]) do redis.call('MEMORY', 'USAGE', key) end
if #page[2] > 0 then redis.call('UNLINK', unpack(page[2])) end
return page[1]
"""
MEMORY_LIMIT = 120


def _trim_ranking(sandbox, url, *flags):
    return remedis(sandbox, "trim", "--url", url, "--yes", "--key", RANKING.decode(), "--keep-highest", KEEP, *flags)


def _holds_the_top(server, count=RANKING_COUNT):
    return server.call("ZRANGE", RANKING, 0, -1) == [b"player:%d" % number for number in range(count - KEEP, count)]


def bench_incident():
    with Sandbox() as sandbox:
        for method in ("auto", "chunks"):
            server = sandbox.server("slowlog-log-slower-than 5000")
            incidents.load_incident_a(server)
            common = ("--url", server.url, "--yes", "--key")
            costs = [
                remedis(sandbox, "trim", *common, COUPONS.decode(), "--keep-last", KEEP),
                _trim_ranking(sandbox, server.url),
                remedis(sandbox, "delete", *common, PROFILES.decode(), "--method", method),
            ]
            slow = server.call("SLOWLOG", "LEN")  # before our own reads can add to it
            newest = [incidents.coupon(number) for number in range(COUPON_COUNT - KEEP, COUPON_COUNT)]
            exact = server.call("LRANGE", COUPONS, 0, -1) == newest and _holds_the_top(server)
            exact = exact and sorted(server.call("KEYS", "*")) == sorted([COUPONS, RANKING, incidents.SNAPSHOT])
            seconds = sum(cost.seconds for cost in costs)
            yield Figure(
                f"Trim the incident's list and zset, and delete its hash with --method {method}",
                f"{seconds:.1f} s; {'the right' if exact else 'the wrong'} elements left; {slow} slowlog entries",
                "the right elements, an empty 5 ms slowlog",
                exact and not slow,
            )
            server.stop()


def bench_trim():
    with Sandbox() as sandbox:
        server = sandbox.server()
        incidents.load_ranking(server)
        with pinging(server) as plain_pause:
            plain = clocked(lambda: server.call("ZREMRANGEBYRANK", RANKING, 0, -KEEP - 1))
        server = _replace(sandbox, server)
        incidents.load_ranking(server)
        with pinging(server) as pause:
            ours = _trim_ranking(sandbox, server.url, "--duty", 100)
        assert _holds_the_top(server)
        shorter = plain_pause.worst / pause.worst
        yield Figure(
            "Trim the incident's zset: the worst pause of a pinging client",
            f"{pause.worst * 1000:.1f} ms; one ZREMRANGEBYRANK "
            f"{plain_pause.worst * 1000:.0f} ms: {shorter:.0f}x shorter",
            "at least 30x",
            shorter >= 30,
        )
        yield Figure(
            "The same: whole time, start-up included",
            f"{ours.seconds:.2f} s; one ZREMRANGEBYRANK {plain:.2f} s: {ours.seconds / plain:.1f}x as long",
            "at most 5x",
            ours.seconds <= plain * 5,
        )
        incidents.load_ranking(server := _replace(sandbox, server), RANKING_COUNT * 10)
        large = _trim_ranking(sandbox, server.url, "--duty", 100)
        assert _holds_the_top(server, RANKING_COUNT * 10)
        yield scaling("Trim a zset ten times the size", ours, large)
        yield memory("The same: peak memory", large, MEMORY_LIMIT)


def bench_trim_from_afar():
    with Sandbox() as sandbox:

        def trim(delay):
            incidents.load_ranking(server := sandbox.server("slowlog-log-slower-than 5000"))
            server.call("SLOWLOG", "RESET")
            with Proxy(server, delay=delay) as proxy:
                cost = _trim_ranking(sandbox, proxy.url if delay else server.url)
            cost.slow = server.call("SLOWLOG", "LEN")
            assert _holds_the_top(server)
            server.stop()
            return cost

        far, near = medians(partial(trim, 0.02), partial(trim, 0))
        yield as_long("Trim the incident's zset over a link with a 20 ms round trip", far, "on loopback", near, 4)
        yield Figure("The same: entries in the 5 ms slowlog", str(far.slow), "0", not far.slow)


def bench_delete():
    with Sandbox() as sandbox:

        def emptied(keys, delete):
            incidents.load_small_keys(server := sandbox.server(), keys)
            cost = delete(server)
            assert server.call("DBSIZE") == 0
            server.stop()
            return cost

        def ours(server):
            return remedis(sandbox, "delete", "--url", server.url, "--yes", "--match", "session:*", "--duty", 100)

        def pipe(server):
            cli = f"{shlex.quote(os.fspath(program('redis-cli')))} -p {server.port}"
            return timed("sh", "-c", f"{cli} --scan --pattern 'session:*' | xargs {cli} unlink")

        large, own_time = medians(
            *(partial(emptied, KEYS, way) for way in (ours, partial(limit, script=_SIZE_AND_UNLINK)))
        )
        yield as_long("Delete three million small keys by pattern, sizes checked", large, "the limit", own_time, 1.3)
        small, piped = medians(*(partial(emptied, KEYS // 10, way) for way in (ours, pipe)))
        yield faster("The same with a tenth of the keys", small, "redis-cli --scan | xargs redis-cli unlink", piped)
        yield scaling("Three million against that tenth", small, large)
        yield memory("The same: peak memory", large, MEMORY_LIMIT)


def _replace(sandbox, server):
    """Each measurement gets a fresh heap."""
    server.stop()
    return sandbox.server()
