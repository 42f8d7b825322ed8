"""For each operation: servers with work to do, and the flags that do it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from remedis.sandbox.incidents import fill, load_incident_b, load_small_keys
from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.servers import client

SIZE = 3000
LARGE = 50_000  # bytes in a large element
ROOM = 3 * 2**20  # bytes left in a nearly full cache
BYSTANDER = b"{bystander}"


@dataclass
class Scenario:
    flags: list
    prepare: Callable = lambda servers, folder: None
    changes: bool = True
    cluster: bool = False
    then: list = field(default_factory=list)  # flags of further runs, which a full life cycle takes
    exits: tuple = (0,)

    def start(self, sandbox, folder, *lines):
        servers = sandbox.cluster(*lines) if self.cluster else [sandbox.server(*lines)]
        if self.cluster:
            load_incident_b(servers, 2000)
        else:
            _load(servers[0])
        self.prepare(servers, folder)
        return servers


def uneven(tiny, large):
    """Distinct elements: tiny ones, and then large ones, for which no batch before them gives warning."""
    return [b"%d" % number for number in range(tiny)] + [(b"%d" % number).ljust(LARGE, b"x") for number in range(large)]


def fill_cache(server):
    """Make the server an allkeys-lru cache with little room left."""
    db = client(server)
    wait_until(lambda: all(int(c["tot-mem"]) < LARGE * 4 for c in db.client_list()), "the buffers of the load are freed")
    db.config_set("maxmemory-policy", "allkeys-lru")
    db.config_set("maxmemory", db.info("memory")["used_memory"] + ROOM)


def evicted_keys(server):
    return client(server).info("stats")["evicted_keys"]


def _load(server):
    fill(server, ("RPUSH", b"big:list"), SIZE, lambda number: (number,))
    fill(server, ("ZADD", b"big:zset"), SIZE, lambda number: (number, b"m%d" % number))
    fill(server, ("HSET", b"big:hash"), SIZE, lambda number: (b"f%d" % number, b'{"n":%d}' % number))
    fill(server, ("SADD", b"big:set"), SIZE, lambda number: (b"m%d" % number,))
    server.client.pipeline([("XADD", b"big:stream", f"{number + 1}-0", "n", number) for number in range(500)])
    server.call("XGROUP", "CREATE", b"big:stream", "group", 0)
    server.call("XREADGROUP", "GROUP", "group", "worker", "STREAMS", b"big:stream", ">")
    server.call("XACK", b"big:stream", "group", *(f"{number + 1}-0" for number in range(490)))
    server.call("SET", b"big:string", b"x" * 1000, "EX", 9999)
    load_small_keys(server, 600)
    server.call("RPUSH", BYSTANDER, 1, 2, 3)


def _archive(servers, folder):
    words = ["--url", servers[0].url, "--match", "big:*", "--archive", folder / "kept.ndjson", "--yes"]
    assert remedis("delete", *words).code == 0


def _stall(servers, folder):
    servers[0].call("CONFIG", "SET", "slowlog-log-slower-than", 0)
    servers[0].call("HGETALL", b"big:hash")
    servers[0].call("CONFIG", "SET", "slowlog-log-slower-than", 10**7)


_SPLIT = ["--key", "big:hash", "--quiet-for", "1ms", "--phase"]
_TRIMS = [["--keep-highest", 100], ["--drop-below", SIZE - 50], ["--drop-matching", "[fm]1*"]]
SCENARIOS = {
    "hosts": Scenario([], changes=False),
    "harden": Scenario([]),
    "trim": Scenario(["--match", "big:*", "--keep-last", 20], then=[["--match", "big:*", *goal] for goal in _TRIMS]),
    "delete": Scenario(["--match", "[bs][ie]*"]),
    "expire": Scenario(["--match", "session:*", "--ttl", "1h"]),
    "restore": Scenario(["--archive", "kept.ndjson"], _archive),
    "bigkeys": Scenario(["--min-size", "1kb"], changes=False),
    "split": Scenario(
        [*_SPLIT, "copy", "--into", "user:*", "--layout", "json"],
        then=[[*_SPLIT, phase] for phase in ("verify", "cutover", "rollback", "cleanup")],
    ),
    "rebalance": Scenario(["--method", "classic"], cluster=True),
    "slowlog": Scenario([], _stall, changes=False, exits=(0, 3)),
    "doctor": Scenario(["--client-timeout", "1m"], changes=False),
}
