"""For each writing operation: its data, what the application does meanwhile, and what must be true at the end."""

import json
from contextlib import suppress

import redis

from remedis.sandbox.incidents import load_incident_b
from tests.faults.stages import Cluster, Sentinel, Standalone
from tests.support.cleanup import archived_items, numbers
from tests.support.cli import remedis
from tests.support.servers import client

SIZE = 1500


class Workload:
    """`model` is what the keyspace should hold. The application keeps it up to date as it writes."""

    stages = (Standalone, Sentinel, Cluster)
    sends = 12  # about how many a run makes after its first write, at least
    survives = ("cut", "restart", "failover")  # the faults after which the same run must still succeed
    may_lose_writes = True  # whether a failover may take the run's last write with it

    def __init__(self, stage, chance):
        self.stage, self.chance = stage, chance
        self.archive = stage.sandbox.folder / "saved.ndjson"
        self.model, self.timed = {}, set()
        self.load()

    @property
    def db(self):
        return self.stage.db

    def load(self):
        pass

    def runs(self):
        """The commands, in order. The application stops writing at None."""
        raise NotImplementedError

    def write(self, number):
        self.put(b"kept:%d" % (number % 300), b"%d" % number)

    def mend(self, outcome):
        """What the manual tells an operator to do about a failure, beside running again. True if there is something."""
        if too_soon := "run again when Sentinel has finished" in outcome.text:
            self.stage.await_failover()
        return too_soon

    def check(self):
        found = self.stage.contents()
        wanted = {key: (value, key in self.timed) for key, value in self.model.items()}
        wrong = [key for key in found.keys() | wanted.keys() if found.get(key) != wanted.get(key)]
        assert not wrong, [(key, str(found.get(key))[:150], str(wanted.get(key))[:150]) for key in wrong[:3]]

    def calmly(self, *words):
        outcome = remedis(*words, *shared_flags(self.stage))
        assert outcome.code == 0, outcome.text

    def put(self, key, value):
        if isinstance(value, bytes):
            self.db.set(key, value)
        elif isinstance(value, set):
            self.db.sadd(key, *value)
        elif isinstance(value, dict):
            self.db.hset(key, mapping=value)
        elif isinstance(value[0], bytes):
            self.db.rpush(key, *value)
        elif isinstance(value[0][1], float):
            self.db.zadd(key, dict(value))
        else:
            for entry, fields in value:
                self.db.xadd(key, fields, entry)
        self.model[key] = value

    def put_every_type(self):
        members = numbers(0, SIZE)
        for name, value in {
            b"list": members,
            b"set": set(members),
            b"hash": dict(zip(members, members, strict=True)),
            b"zset": [(member, int(member) / 8) for member in members],
            b"stream": [(b"%b-1" % member, {b"n": member}) for member in members[:300]],
            **{b"small:%b" % member: member for member in members[:200]},
        }.items():
            self.put(b"old:" + name, value)

    def forget_old(self):
        self.model = {key: value for key, value in self.model.items() if not key.startswith(b"old:")}


def shared_flags(stage):
    state = stage.sandbox.folder / "state"
    return ["-i", stage.inventory, "--state-dir", state, "--yes", "--json", "--budget", "0.2ms", "--duty", 100]


class TrimWithArchive(Workload):
    def load(self):
        self.put(b"log", numbers(0, 4 * SIZE))

    def runs(self):
        trim = ["trim", "--key", "log", "--keep-last", 50, "--archive", self.archive]
        return [trim, None, trim]

    def write(self, number):
        log = self.model[b"log"]
        self.db.rpush("log", len(log))
        log.append(b"%d" % len(log))

    def check(self):
        log = self.model[b"log"]
        assert [item.encode() for item in archived_items(self.archive)] == log[:-50]
        self.model[b"log"] = log[-50:]
        super().check()


class Trim(Workload):
    sends = 8

    def load(self):
        self.put_every_type()

    def runs(self):
        goals = [("--keep-last", 50), ("--keep-highest", 50), ("--drop-matching", "*[1-9]")]
        trims = [["trim", "--match", "old:*", *goal] for goal in goals]
        return [*trims, None, *trims]

    def write(self, number):
        member = b"%d" % (SIZE + number)
        self.db.rpush("old:list", member)
        self.db.sadd("old:set", member)
        self.model[b"old:list"].append(member)
        self.model[b"old:set"].add(member)

    def check(self):
        model = self.model
        for key in (b"old:list", b"old:stream", b"old:zset"):
            model[key] = model[key][-50:]
        model[b"old:zset"] = [pair for pair in model[b"old:zset"] if pair[0].endswith(b"0")]
        model[b"old:set"] = {member for member in model[b"old:set"] if member.endswith(b"0")}
        model[b"old:hash"] = {name: value for name, value in model[b"old:hash"].items() if name.endswith(b"0")}
        super().check()


class Delete(Workload):
    def load(self):
        self.put_every_type()

    def runs(self):
        return [["delete", "--match", "old:*", "--method", self.chance.choice(["unlink", "chunks"])], None]

    def check(self):
        self.forget_old()
        super().check()


class DeleteWithArchive(Delete):
    sends = 80

    def runs(self):
        delete = ["delete", "--match", "old:*", "--archive", self.archive]
        return [delete, None, delete]

    def write(self, number):
        super().write(number)
        self.put(b"old:late:%d" % number, b"new")

    def check(self):
        assert not [key for key in self.stage.contents() if key.startswith(b"old:")]
        self.calmly("restore", "--archive", self.archive)
        Workload.check(self)


class Restore(Workload):
    sends = 60

    def load(self):
        self.put_every_type()
        self.calmly("delete", "--match", "old:*", "--archive", self.archive)

    def runs(self):
        return [["restore", "--archive", self.archive], None]


class Expire(Workload):
    def load(self):
        for number in range(SIZE):
            self.put(b"wallet:%d" % number, b"1")
        self.timed, self.own = set(self.model), set()

    def runs(self):
        return [["expire", "--match", "wallet:*", "--ttl", "1h"], None]

    def write(self, number):
        super().write(number)
        self.db.set(key := b"wallet:%d" % self.chance.randrange(SIZE), 1, ex=100_000)
        self.own.add(key)

    def check(self):
        super().check()
        assert {key for key in self.timed if self.db.ttl(key) > 3600} == self.own


class Split(Workload):
    sends = 20

    def load(self):
        self.layout, self.ending = self.chance.choice(["json", "prefix"]), self.chance.choice([[], ["rollback"]])
        self.put(b"source", {b"%d:%d" % divmod(number, 3): b'{"v":"old"}' for number in range(SIZE)})

    def runs(self):
        split = ["split", "--key", "source", "--into", "u:*", "--layout", self.layout, "--quiet-for", "1ms", "--phase"]
        later = ["cutover", "verify", *self.ending, "cleanup"]
        return [[*split, "copy"], [*split, "copy"], None, *([*split, phase] for phase in later)]

    def write(self, number):
        name = b"%d:%d" % divmod(self.chance.randrange(2 * SIZE), 3)
        if self.chance.random() < 0.3:
            self.db.hdel("source", name)
            self.model[b"source"].pop(name, None)
        else:
            self.db.hset("source", name, value := b'{"v":"%d"}' % number)
            self.model[b"source"][name] = value

    def check(self):
        for name, value in () if self.ending else self.model.pop(b"source").items():
            if self.layout == "json":
                self.model[b"u:" + name] = {b"v": json.loads(value)["v"].encode()}
            else:
                prefix, inner = name.split(b":")
                self.model.setdefault(b"u:" + prefix, {})[inner] = value
        super().check()


class Rebalance(Workload):
    stages = (Cluster,)
    sends = 60
    survives = ("cut",)
    may_lose_writes = False  # a target that loses what MIGRATE gave it has the only copy

    def load(self):
        load_incident_b(self.stage.primaries, SIZE, skew=3)
        self.keys = sorted(self.stage.contents())
        self.model, self.timed = dict.fromkeys(self.keys, b"1"), set(self.keys)

    def runs(self):
        return [["rebalance", "--method", self.chance.choice(["auto", "classic"])], None]

    def write(self, number):
        key = self.chance.choice(self.keys)
        # After a failover in mid-move the nodes can send a client round in circles, and then nothing is written.
        with suppress(redis.exceptions.ClusterError):
            self.db.set(key, number, ex=100_000)
            self.model[key] = b"%d" % number

    def mend(self, outcome):
        # A promoted source did not know of the move, and took a write to a key that had left.
        if disputed := "--prefer source" in outcome.text:
            self.calmly("rebalance", "--repair", "--prefer", "source")
        return disputed

    def check(self):
        super().check()
        sizes = [primary.call("DBSIZE") for primary in self.stage.primaries]
        assert (sum(sizes), max(sizes) <= 1.05 * SIZE / 2) == (SIZE, True), sizes
        assert not any(b"[" in primary.call("CLUSTER", "NODES") for primary in self.stage.primaries)


class Harden(Workload):
    sends = 10
    survives = ()

    def runs(self):
        return [["harden", "--set", "maxmemory-policy=volatile-lru"], None]

    def mend(self, outcome):
        """A dead server is not hardened, so no run succeeds until it is back."""
        if not self.stage.dead:
            return False
        self.stage.await_failover()
        self.stage.revive()
        return True

    def check(self):
        wanted = {"maxmemory-policy": "volatile-lru", "slowlog-max-len": "1024", "lazyfree-lazy-expire": "yes"}
        for server in self.stage.servers:
            live = client(server).config_get("*")
            server.restart()
            assert wanted.items() <= live.items() & client(server).config_get("*").items()
        self.stage.settle()
        super().check()


WORKLOADS = [TrimWithArchive, Trim, Delete, DeleteWithArchive, Restore, Expire, Split, Rebalance, Harden]
