"""For each task: servers with uneven data and work to do, and the flags that do it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from remedis.sandbox.incidents import fill, load_incident_b, load_small_keys
from tests.support.cli import remedis
from tests.support.servers import client

SIZE = 3000
LARGE = 50_000  # bytes in a large element
ROOM = 3 * 2**20  # bytes left in a nearly full cache
LARGE_KEY = b"large-key:"  # in the name of each large key of the cluster
BYSTANDER = b"{bystander}"
ARCHIVE = "new.ndjson"
SCRIPT = b"return 'of the application'"
LEAKED = "leaked"  # the name of connections that are to be closed


class LastArchivingRun:
    """Stands for a run's id in a scenario's flags, since that is known only once it has been prepared."""

    def __str__(self):
        runs = remedis("history", "--json").result["tables"]["runs"]
        return [run["run"] for run in runs if run["archive"]][-1]


LAST_RUN = LastArchivingRun()
OWN_URL = "the URL of the server"  # in a scenario's flags


@dataclass
class Scenario:
    """How to try one task. Its name in SCENARIOS starts with the task's."""

    flags: list
    prepare: Callable = lambda servers, folder: None
    changes: bool = True
    cluster: bool = False
    then: list = field(default_factory=list)  # flags of further runs, which a full life cycle takes
    exits: tuple = (0,)
    counts: tuple = ()  # the counts in its result that the contract compares with the servers
    adds_data: bool = False  # so it may refuse a full cache
    uses_server: bool = True
    sent_each_time: bool = False  # a raw command, of which remedis cannot know what it does

    def start(self, sandbox, folder, *lines):
        servers = sandbox.cluster(*lines) if self.cluster else [sandbox.server(*lines)]
        if self.cluster:
            load_incident_b(servers, 2000)
            _load_heavy_slot(servers[0])
        else:
            _load(servers[0])
            _load_large_elements(servers[0])
        self.prepare(servers, folder)
        return servers


def uneven(tiny, large):
    """Distinct elements: tiny ones, and then large ones, for which no batch before them gives warning."""
    return [b"%d" % number for number in range(tiny)] + [(b"%d" % number).ljust(LARGE, b"x") for number in range(large)]


def fill_cache(server):
    """Make the server an allkeys-lru cache with little room left."""
    server.client.close()
    db = client(server)
    db.client_kill_filter(_type="normal", skipme=True)  # their buffers would count as data, and then be freed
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


def _load_large_elements(server):
    db = client(server)
    db.rpush("big:list", *uneven(0, large=100))
    server.client.pipeline(
        [("XADD", b"big:events", f"{n + 1}-0", "n", v) for n, v in enumerate(uneven(1000, large=60))]
    )
    for number, element in enumerate(uneven(0, large=30)):
        db.zadd("big:zset", {element: SIZE - 200 + number})
        db.hset("big:hash", f"large{number}", b'{"n":"%b"}' % element)
        db.sadd("big:set", element)
        db.set(f"big:string:{number}", element)


def _load_heavy_slot(server):
    """Many large keys in a slot of the first node. A plan by keys is likely to move it."""
    for number, element in enumerate(uneven(0, large=40)):
        server.call("SET", b"{b}%b%d" % (LARGE_KEY, number), element)


def _archive(servers, folder):
    words = ["--url", servers[0].url, "--match", "big:*", "--archive", folder / "kept.ndjson", "--yes"]
    assert remedis("delete", *words).code == 0


def _dump(servers, folder):
    servers[0].call("SAVE")
    (servers[0].folder / "dump.rdb").replace(folder / "kept.rdb")
    servers[0].call("UNLINK", *servers[0].call("KEYS", "big:*"))


def _move_to_another_database(servers, folder):
    servers[0].client.pipeline([("MOVE", key, 1) for key in servers[0].call("KEYS", "[bs][ie]*")])


def _copy_to_another_database(servers, folder):
    url = servers[0].url
    servers[0].call("PERSIST", "big:string")  # making a key idle shifts its TTL
    assert remedis("copy", "--url", url, "--match", "*", "--to", url, "--to-db", 1, "--duty", 100).code == 0


def _dump_without_a_disk(servers, folder):
    servers[0].call("CONFIG", "SET", "repl-diskless-sync", "yes")


def _save_plan(servers, folder):
    assert (
        remedis("delete", "--url", servers[0].url, "--match", "[bs][ie]*", "--save-plan", folder / "saved.plan").code
        == 0
    )


def _load_script(servers, folder):
    servers[0].call("SCRIPT", "LOAD", SCRIPT)


def _leak_connections(servers, folder):
    servers[0].leaked = [client(servers[0], client_name=LEAKED, single_connection_client=True) for _ in range(3)]


def _stall(servers, folder):
    servers[0].call("CONFIG", "SET", "slowlog-log-slower-than", 0)
    servers[0].call("HGETALL", b"big:hash")
    servers[0].call("CONFIG", "SET", "slowlog-log-slower-than", 10**7)


_SPLIT = ["--key", "big:hash", "--quiet-for", "1ms", "--phase"]
_TRIMS = [["--keep-highest", 100], ["--drop-below", SIZE - 50], ["--drop-matching", "[fm]1*"]]
_POLICY = "[{trim: {match: 'big:*', keep_last: 20}}, {expire: {match: 'session:*', ttl: 1h, type: string}}]"
_KEEP_LAST = ["--match", "big:*", "--keep-last", 20]
SCENARIOS = {
    "hosts": Scenario([], changes=False),
    "top": Scenario(["--for", "20ms"], changes=False),
    "timeline": Scenario([], _stall, changes=False),
    "redis": Scenario(["UNLINK", "session:1"], sent_each_time=True),
    "harden": Scenario([]),
    "trim": Scenario(_KEEP_LAST, then=[["--match", "big:*", *goal] for goal in _TRIMS], counts=("keys", "elements")),
    "trim --archive": Scenario([*_KEEP_LAST, "--archive", ARCHIVE], counts=("keys", "elements")),
    "delete": Scenario(["--match", "[bs][ie]*"], counts=("keys",)),
    "delete --archive": Scenario(["--match", "[bs][ie]*", "--archive", ARCHIVE], counts=("keys",)),
    "expire": Scenario(["--match", "session:*", "--ttl", "1h"], counts=("keys",)),
    "prune": Scenario(["--rules", _POLICY], counts=("keys",)),
    "reclaim": Scenario(["--scripts"], _load_script),
    "apply": Scenario(["saved.plan"], _save_plan, counts=("keys",)),
    "history": Scenario([], changes=False, uses_server=False),
    "undo": Scenario([LAST_RUN], _archive, counts=("keys",), adds_data=True),
    "restore": Scenario(["--archive", "kept.ndjson"], _archive, counts=("keys",), adds_data=True),
    "restore --rdb": Scenario(["--rdb", "kept.rdb"], _dump, counts=("keys",), adds_data=True),
    "copy": Scenario(
        ["--match", "*", "--db", 1, "--to", OWN_URL, "--to-db", 0],
        _move_to_another_database,
        counts=("keys",),
        adds_data=True,
    ),
    "compare": Scenario(["--to", OWN_URL, "--to-db", 1], _copy_to_another_database, changes=False),
    "backup": Scenario(["--into", "backups", "--allow-fork"], _dump_without_a_disk, changes=False),
    "bigkeys": Scenario(["--min-size", "1kb"], changes=False),
    "split": Scenario(
        [*_SPLIT, "copy", "--into", "user:*", "--layout", "json"],
        then=[[*_SPLIT, phase] for phase in ("verify", "cutover", "rollback", "cleanup")],
        counts=("created",),
        adds_data=True,
    ),
    "rebalance": Scenario(["--method", "classic"], cluster=True, counts=("keys", "slots"), adds_data=True),
    "slowlog": Scenario([], _stall, changes=False, exits=(0, 3)),
    "clients": Scenario(["--name", LEAKED, "--kill"], _leak_connections),
    "doctor": Scenario(["--client-timeout", "1m"], changes=False),
}
