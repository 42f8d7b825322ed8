"""top and timeline: what they cost the servers, and what the stored counters cost on disk."""

import random
import sqlite3
import subprocess
import time
from contextlib import closing
from statistics import median

from benchmarks.harness import Figure, memory, program, remedis
from remedis.operations.diagnose.bigkeys import history
from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.paged import keep_sending
from remedis.sandbox.servers import HOST, Sandbox
from remedis.state.counters import open_counters, readings_since
from remedis.state.folder import State
from remedis.state.thinning import DAY

_RUNS_A_YEAR = 365 * 288


def bench_throughput():
    """Count the server's commands, in turns with and without top, so that a slow minute hits both alike."""
    with Sandbox() as sandbox:
        server = sandbox.server()
        load_small_keys(server, 10_000, b"key:%012d")
        words = [program("redis-benchmark"), "-p", server.port, "-t", "get", "-r", 10_000, "-n", 10**9, "-l", "-q"]
        with subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL) as client:
            try:
                pairs = [(_rate_alone(server), _rate_under_top(sandbox, server)) for _ in range(5)]
            finally:
                client.kill()
    kept = median(watched / alone for alone, watched in pairs)
    alone, watched = (median(rates) for rates in zip(*pairs, strict=True))
    measured = f"{kept:.0%}, the median of five pairs; {watched:,.0f} GETs a second against {alone:,.0f}"
    yield Figure("top: the throughput that redis-benchmark keeps meanwhile", measured, "at least 90%", kept >= 0.9)


def _rate_alone(server):
    before, started = int(server.client.info("stats")["total_commands_processed"]), time.monotonic()
    time.sleep(5)
    return (int(server.client.info("stats")["total_commands_processed"]) - before) / (time.monotonic() - started)


def _rate_under_top(sandbox, server):
    return remedis(sandbox, "top", "--url", server.url).report["tables"]["servers"][0]["commands_per_second"]


def bench_fleet():
    with Sandbox() as sandbox:
        primaries = [sandbox.server() for _ in range(50)]
        servers = primaries + [sandbox.replica(primary) for primary in primaries]
        inventory = sandbox.inventory(fleet=servers)
        yield from _stored(sandbox, servers, inventory)
        for primary in primaries:
            keep_sending(sandbox, primary, "shop", [("SET", f"user:{number}", number) for number in range(50)], 0.2)
        cost = remedis(sandbox, "top", "-i", inventory)
        peer = remedis(sandbox, "hosts", "-i", inventory)
    beyond = cost.seconds - 5
    measured = f"{beyond:.1f} s; hosts takes {peer.seconds:.1f} s: {beyond / peer.seconds:.1f}x as long"
    yield Figure("top on 100 servers at 250 writes a second: beyond --for", measured, "under 3 s", beyond < 3)
    yield memory("The same: peak memory", cost, 100)


def _stored(sandbox, servers, inventory):
    """One server's year is written, without the readings that thinning drops, and then copied to the others."""
    peer = remedis(sandbox, "hosts", "-i", inventory)
    state, addresses = State(sandbox.folder / "state"), [f"{HOST}:{server.port}" for server in servers]
    (reading,) = readings_since(state, addresses[0], 0)
    with open_counters(state) as counters:
        for run in [
            *range(1, _RUNS_A_YEAR - 60 * 288, 288),
            *range(_RUNS_A_YEAR - 60 * 288, _RUNS_A_YEAR - 7 * 288, 12),
            *range(_RUNS_A_YEAR - 7 * 288, _RUNS_A_YEAR),
        ]:
            busy = dict.fromkeys(["commands", "hits", "misses", "bytes_in", "bytes_out"], 10**12 + run * 10**7)
            at, errors = reading.at - 365 * DAY + 300 * run, {"ERR": 10**6, "NOSCRIPT": 10**5, "WRONGTYPE": 10**4}
            counters.add("year", reading._replace(at=at, run_id="old", uptime=300 * run, errors=errors, **busy))
    with closing(sqlite3.connect(path := state.folder / "counters.sqlite")) as database, database:
        copy = "INSERT INTO readings SELECT ?, at, fields FROM readings WHERE server = 'year'"
        database.executemany(copy, [(address,) for address in addresses])
    sizes = {
        "counters": path.stat().st_size,
        "bigkeys": 100 * _reports_of_a_year(),
        "history": _history_of_a_year(sandbox, inventory),
    }
    measured = ", ".join(f"{name} {size / 2**20:.0f} MB" for name, size in sizes.items())
    work = "The state folder after a year of five-minute runs on 100 servers"
    yield Figure(work, measured, "under 500 MB", sum(sizes.values()) < 500 * 2**20)
    cost = remedis(sandbox, "timeline", "-i", inventory, "--since", "1d")
    measured = f"{cost.seconds:.1f} s; hosts {peer.seconds:.1f} s: {cost.seconds / peer.seconds:.1f}x as long"
    yield Figure("timeline of a day from those counters, on 100 servers", measured, "under 2 s", cost.seconds < 2)


def _reports_of_a_year():
    """Return the bytes of one server's reports. Hourly ones thin out to the same as five-minute ones."""
    chance = random.Random(1)
    sizes = {
        (kind, b"cache:%x:%x" % (kind + 1, chance.getrandbits(64))): chance.getrandbits(24)
        for kind in (0, -1)
        for _ in range(400)
    }
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(history._SERIES)
        for hour in [*range(0, 364 * 24, 24), *range(364 * 24, 365 * 24)]:
            history.add_report(database, "server", history.EarlierReport(hour * 3600, 1, sizes))
        largest = {(0, b"cache:%x" % chance.getrandbits(64)): chance.getrandbits(24) for _ in range(15_000)}
        history.add_report(database, "server", history.EarlierReport(365 * DAY, 1, largest))
        return len(database.serialize())


def _history_of_a_year(sandbox, inventory):
    """Copy one doctor run into every five minutes that keep results, and the rest without; then let a run prune."""
    run = remedis(sandbox, "doctor", "-i", inventory, ok=(0, 3)).report["run"]
    with closing(sqlite3.connect(path := sandbox.folder / "state" / "history.sqlite")) as database, database:
        for number in range(1, 90 * 288):
            copy = f"{run[:-6]}{number:06x}", 300 * number, run
            database.execute(
                "INSERT INTO runs SELECT ?, started - ?, who, command, fleet, ended, 0, error FROM runs WHERE id = ?",
                copy,
            )
            if number <= 3 * 288:
                database.execute(
                    "INSERT INTO results SELECT ?, task, host, status, message, counts FROM results WHERE run = ?",
                    copy[::2],
                )
    return path.stat().st_size
