"""doctor on a large fleet, and on a server with many clients."""

import resource
import socket

from benchmarks.harness import Figure, medians, memory, remedis
from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import HOST, Sandbox


def bench_fleet():
    with Sandbox() as sandbox:
        primaries = [sandbox.server("slowlog-log-slower-than 5000") for _ in range(50)]
        servers = primaries + [sandbox.replica(primary, "slowlog-log-slower-than 5000") for primary in primaries]
        for primary in primaries:
            load_small_keys(primary, 20_000, b"user:%d")
        inventory = sandbox.inventory(fleet=servers)

        def examine():
            for server in servers:
                server.call("SLOWLOG", "RESET")
            cost = remedis(sandbox, "doctor", "-i", inventory)
            cost.slow = sum(server.call("SLOWLOG", "LEN") for server in servers)
            return cost

        (cost,) = medians(examine)
    work = "doctor: 50 primaries of 20,000 keys, each with a replica"
    yield Figure(work, f"{cost.seconds:.1f} s (worst run {max(cost.runs):.1f} s)", "under 5 s", max(cost.runs) < 5)
    yield memory("The same: peak memory", cost, 150)
    yield Figure("The same: entries in the 5 ms slowlogs", str(cost.slow), "0", not cost.slow)


def bench_many_clients():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Sandbox() as sandbox:
        server = sandbox.server("maxclients 11000", "slowlog-log-slower-than 5000")
        for _ in range(10_000):
            sandbox.keep(socket.create_connection((HOST, server.port)))
        server.call("SLOWLOG", "RESET")
        (result,) = remedis(sandbox, "clients", "--url", server.url).report["results"]
        slow = server.call("SLOWLOG", "LEN")
        server.call("CLIENT", "LIST")
        whole = server.call("SLOWLOG", "GET", 1)[0][2] / 1000
    assert result["counts"]["clients"] > 10_000
    measured = f"{result['longest_batch_ms']:.1f} ms; one CLIENT LIST {whole:.0f} ms"
    yield Figure("clients, with 10,000 of them: the longest batch", measured, "an empty 5 ms slowlog", not slow)
