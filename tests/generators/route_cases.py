"""For each task: the options that the Routes generator draws from, and the fleet that the task meets."""

import shutil

from remedis.framework import registry
from remedis.sandbox.servers import Sandbox, wait_until
from tests.generators.words import as_words
from tests.support.cli import remedis
from tests.support.fleets import Fleet, Supervisor
from tests.support.rotation import NEW, OLD, Rotating
from tests.support.servers import await_replicas, client, quick_snapshot

QUIRKS = ("protected keys", "keys with a TTL", "conflict", "an empty server", "sentinel")
_SECOND_DATABASE = {"to": "a-replica", "to_db": 1}
_PASSWORD = "s3cret-Pw"


def _keys(chance, *families):
    family = chance.choice(families)
    options = chance.choice([{"match": f"{family}:*"}, {"match": "*:1*"}, {"key": [f"{family}:1", "missing"]}])
    for name, values in (("max_keys", [0, 5, 30, 1000]), ("exclude", ["*:2"]), ("no_ttl", [True])):
        if chance.random() < 0.3:
            options[name] = chance.choice(values)
    return options


def _archive(chance):
    return chance.choice([{}, {"archive": "new.ndjson"}])


def _trim(chance):
    goals = [
        ("log", {"keep_last": chance.randrange(30)}),
        ("log", {"keep_first": 3}),
        ("rank", {"keep_highest": 4}),
        ("rank", {"drop_below": 7}),
        ("tags", {"drop_matching": "m1*"}),
    ]
    family, goal = chance.choice(goals)
    return {**_keys(chance, family), **goal, **_archive(chance)}


def _delete(chance):
    return {**_keys(chance, "log", "session", "tags"), **_archive(chance)}


def _expire(chance):
    return {**_keys(chance, "log", "session"), "ttl": "1h"}


def _prune(chance):
    draw = {"trim": _trim, "delete": _delete, "expire": _expire}
    return {"rules": [{task: draw[task](chance)} for task in chance.choices(sorted(draw), k=3)]}


def _split(chance):
    layout = chance.choice(["json", "string"])
    return {"key": "users", "phase": "copy", "into": "user:*", "layout": layout}


def _copy(chance):
    replace = chance.choice([{}, {"replace": True}, {"replace": True, "archive": "new.ndjson"}])
    return {**_keys(chance, "log", "session", "tags"), **_SECOND_DATABASE, **replace}


def _restore(chance):
    if chance.random() < 0.5:
        return {"rdb": ["kept.rdb"], **chance.choice([{}, {"match": "log:*"}, {"replace": True}])}
    return {"archive": "kept.ndjson", **chance.choice([{}, {"match": "log:*"}, {"merge": True}])}


# A task that only reports needs no entry.
OPTIONS = {
    "trim": _trim,
    "delete": _delete,
    "expire": _expire,
    "prune": _prune,
    "split": _split,
    "top": lambda chance: {"for": "20ms"},
    "redis": lambda chance: {"command": ["INCRBY", "counter", "5"]},
    "reclaim": lambda chance: {},
    "clients": lambda chance: {"name": "app-*", "kill": True},
    "harden": lambda chance: {"set": {"hz": chance.choice([10, 20])}, "only": True, "persist": "none"},
    "rotate": lambda chance: chance.choice([{}, {"finish": True}]),
    "users": lambda chance: {"persist": "none", **chance.choice([{}, {"from": "a"}, {"remove_others": True}])},
    "restore": _restore,
    "copy": _copy,
    "compare": lambda chance: {**_SECOND_DATABASE, **chance.choice([{}, {"match": "none:*"}])},
    "backup": lambda chance: {"into": "backups", "keep": 1},
    "undo": lambda chance: {"run": chance.choice(["delete", "expire", "trim"])},
    "apply": lambda chance: {"file": "saved.plan"},
    "failover": lambda chance: {},
    "restart": lambda chance: {},
    "repair": lambda chance: {},
    "rebalance": lambda chance: chance.choice([{"drain": ["node-3"]}, {"by": "keys"}]),
    "add-node": lambda chance: {},
    "remove-node": lambda chance: {"node": ["node-3"]},
}


def draw_options(task, chance):
    if task not in OPTIONS and registry.load(task).impact.name == "REPORTS":
        return {}
    return OPTIONS[task](chance)


def start_world(bench, resources, task, quirks):
    if task == "rotate":
        return PasswordWorld(resources, quirks)
    if task in ("failover", "restart", "rebalance", "add-node", "remove-node", "repair"):
        return RoleWorld(resources, task, quirks)
    if "keys" not in bench.kept:
        bench.kept["keys"] = KeyWorld(bench.enter_context(Sandbox(password=_PASSWORD)))
    return bench.kept["keys"].reset(task, quirks)


class KeyWorld:
    """A primary with a replica, and two servers on their own. It is filled anew for each route."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        quiet = "slowlog-log-slower-than 10000000"
        self._primaries = [sandbox.server(quiet, name=name) for name in ("a", "b", "c")]
        self._replica = sandbox.replica(self._primaries[0], quiet, name="a-replica")
        self._servers = [*self._primaries, self._replica]
        self._connections = []

    def reset(self, task, quirks):
        self._task, self._quirks = task, quirks
        for server in self._servers:
            server.variables = {"redis_protect": "*:1"} if "protected keys" in quirks else {}
            server.call("CONFIG", "SET", "hz", 10)
            server.call("ACL", "DELUSER", "app", "stray")
            if task == "users":
                server.variables["redis_users"] = {"app": {"passwords": ["new-Pw"], "rules": "~log:* +@read"}}
                server.call("ACL", "SETUSER", "stray", "on", ">old-Pw", f"~{server.name}:*", "+get")
                server.call("ACL", "SETUSER", "app", "on", ">old-Pw", "~session:*", "+set")
        for server in self._primaries:
            server.call("FLUSHALL")
            if not (server.name == "b" and "an empty server" in quirks):
                self._load(server)
        for connection in self._connections:
            connection.close()
        self._connections = [client(server, client_name="app-web") for server in self._servers]
        for connection in self._connections:
            connection.ping()
        self.inventory = self._sandbox.inventory(cache=self._servers)
        return self

    def prepare(self, options, shared):
        """Run what the task is about, for those that follow another. Return the options to use."""

        def run(task, **given):
            return remedis(*as_words(task, given), *as_words("", shared)[1:], "--yes", "--json").json

        earlier = {
            "delete": {"match": "[ls]*:*", "archive": "kept.ndjson"},
            "trim": {"match": "log:*", "keep_last": 2, "archive": "kept.ndjson"},
            "expire": {"match": "session:*", "ttl": "1h"},
        }
        if options.keys() & {"rdb", "to_db", "into"} and self._task != "split":
            self._prepare_one_keyspace()
        if self._task == "restore":
            run("delete", **earlier["delete"])
        elif self._task == "undo":
            options = {"run": run(options["run"], **earlier[options["run"]])["run"]}
        elif self._task == "apply":
            run("delete", match="session:*", save_plan=options["file"])
        if "conflict" in self._quirks:
            self._primaries[2].client.pipeline([("SET", key, "another's") for key in ("session:3", "log:3", "user:3")])
        return options

    def _prepare_one_keyspace(self):
        """Leave the first keyspace alone in the inventory, with a dump of it, for the tasks that take one source."""
        primary = self._primaries[0]
        self._sandbox.inventory(cache=[primary, self._replica])
        wait_until(lambda: primary.call("SAVE"), "the fork for the sync has ended")
        shutil.move(primary.folder / "dump.rdb", "kept.rdb")
        if "conflict" in self._quirks:
            client(primary).set("rank:3", "another's")
            client(primary, 1).mset(dict.fromkeys(("session:1", "log:1", "tags:1"), "another's"))
        await_replicas(primary)

    def look(self):
        await_replicas(self._primaries[0])
        return {
            server.name: (
                quick_snapshot(db := client(server)),
                quick_snapshot(client(server, 1)),
                db.config_get("hz"),
                db.acl_list(),
                sum(each["name"] == "app-web" for each in db.client_list()),
            )
            for server in self._servers
        }

    def _load(self, server):
        commands = [("SET", f"session:{number}", number) for number in range(20)]
        for number in range(1, 4):
            commands.append(("RPUSH", f"log:{number}", *range(10 * number)))
            commands.append(("ZADD", f"rank:{number}", *(word for n in range(12) for word in (n, f"m{n}"))))
            commands.append(("SADD", f"tags:{number}", *(f"m{n}" for n in range(12))))
            commands.append(("HSET", "users", number, f'{{"n":{number}}}'))
        if "keys with a TTL" in self._quirks:
            commands += [("EXPIRE", key, 99_999) for key in ("session:1", "session:12", "log:2")]
        server.client.pipeline(commands)


class RoleWorld:
    """A new fleet for one route of a task that changes roles."""

    def __init__(self, resources, task, quirks):
        sandbox = resources.enter_context(Sandbox(password=_PASSWORD))
        kinds = {"failover": "sentinel" if "sentinel" in quirks else "plain", "restart": "plain", "add-node": "plain"}
        kinds["repair"] = "plain"
        self._task = task
        self._fleet = fleet = Fleet(sandbox, kinds.get(task, "cluster"), replicas=int(task in kinds))
        self._options = {"to": "cache-2"} if task == "failover" and not fleet.sentinels else {}
        self._supervisor = resources.enter_context(Supervisor(fleet.servers))
        application = fleet.connect()
        for number in range(60):
            application.set(f"{{b}}{number}" if number % 3 else f"key:{number}", number)
        if task == "repair":
            fleet.replica.call("REPLICAOF", "NO", "ONE")
            fleet.replica.call("FLUSHALL")
        if task == "add-node":
            fleet.servers.append(spare := sandbox.server(name="spare"))
            spare.variables["redis_replica_of"] = "cache-1"
        self.inventory = sandbox.inventory(True, cache=fleet.sentinels or fleet.servers)

    def prepare(self, options, shared):
        return options | self._options

    def look(self):
        fleet = self._fleet
        primaries = [server for server in fleet.servers if server.name in fleet.primaries()]
        keys = sorted(key for server in primaries for key in client(server).scan_iter())
        in_use = [server.name for server in primaries if client(server).dbsize()]
        # A drained node stays a primary or becomes a replica, by which message reaches it first.
        return in_use, keys, sorted(self._supervisor.restarts), self._task == "rebalance" or len(primaries)


class PasswordWorld:
    """A new group for one route of `rotate`."""

    def __init__(self, resources, quirks):
        self._group = resources.enter_context(Rotating("plain", "acl file" if "conflict" in quirks else "requirepass"))
        self.inventory = self._group.inventory

    def prepare(self, options, shared):
        if options:
            self._group.run("--state-dir", shared["state_dir"])
        return options

    def look(self):
        group = self._group
        return group.accepting(OLD), group.accepting(NEW), [each.client.setting("masterauth") for each in group.servers]
