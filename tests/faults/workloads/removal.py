"""Workloads for trim, delete and expire."""

from tests.faults import model
from tests.faults.stages import Standalone
from tests.faults.workloads.base import SIZE, Workload, every_type
from tests.support.cleanup import archived_items, numbers
from tests.support.scenarios import evicted_keys, fill_cache, uneven
from tests.support.servers import client

_KEEP = 50


class Trim(Workload):
    """Three goals, on every type, while the list and the set grow."""

    faults_per_command = 2
    sends = 8

    def load(self):
        self.put(every_type(numbers(0, SIZE)))

    def run(self):
        self._trim_to_each_goal()
        self.application.stop()
        self._trim_to_each_goal()

    def next_write(self, number):
        member = b"%d" % (SIZE + number // 2)
        return ("RPUSH", b"old:list", member) if number % 2 else ("SADD", b"old:set", member)

    def check(self):
        found = self.found()
        data = self.expected(found)
        for key in (b"old:list", b"old:stream", b"old:zset"):
            data[key] = data[key][-_KEEP:]
        data[b"old:zset"] = [pair for pair in data[b"old:zset"] if pair[0].endswith(b"0")]
        data[b"old:set"] = {member for member in data[b"old:set"] if member.endswith(b"0")}
        data[b"old:hash"] = {name: value for name, value in data[b"old:hash"].items() if name.endswith(b"0")}
        model.assert_same(found, data)

    def _trim_to_each_goal(self):
        for goal in (("--keep-last", _KEEP), ("--keep-highest", _KEEP), ("--drop-matching", "*[1-9]")):
            self.trial.finish("trim", "--match", "old:*", *goal)


class TrimWithArchive(Workload):
    """A list that grows. The archive and the list together hold each element once, in order."""

    def load(self):
        self.put({b"log": numbers(0, 4 * SIZE)})

    def run(self):
        trim = ["trim", "--key", "log", "--keep-last", _KEEP, "--archive", self.trial.archive]
        self.trial.finish(*trim)
        self.application.stop()
        self.trial.finish(*trim)

    def next_write(self, number):
        return "RPUSH", b"log", b"new %d" % number

    def check(self):
        found = self.found()
        left = found.get(b"log", [])
        found[b"log"] = [item.encode() for item in archived_items(self.trial.archive)] + left
        model.assert_same(found, self.expected(found))
        assert len(left) == _KEEP


class Delete(Workload):
    """Every type, by UNLINK or in chunks."""

    faults = (*Workload.faults, "old_dump")

    def load(self):
        self.put(every_type(numbers(0, SIZE)))

    def run(self):
        self.trial.finish("delete", "--match", "old:*", "--method", self.chance.choice(["unlink", "chunks"]))

    def check(self):
        found = self.found()
        model.assert_same(found, {key: value for key, value in self.expected(found).items() if b"old:" not in key})


class DeleteWithArchive(Workload):
    """Every type, while more keys come to match. A restore then brings all of them back."""

    sends = 80

    def load(self):
        self.put(every_type(numbers(0, SIZE)))

    def run(self):
        delete = ["delete", "--match", "old:*", "--archive", self.trial.archive]
        self.trial.finish(*delete)
        self.application.stop()
        self.trial.finish(*delete)

    def next_write(self, number):
        if number % 4:
            return super().next_write(number)
        return "SET", b"old:late:%d" % number, b"new"

    def check(self):
        assert not [key for key in self.found() if key.startswith(b"old:")]
        self.trial.run_calmly("restore", "--archive", self.trial.archive)
        super().check()


class FullCache(Workload):
    """Makes a workload's server a nearly full allkeys-lru cache, which must evict nothing."""

    stages = (Standalone,)
    faults = ("kill", "cut", "late")  # a restart would reset evicted_keys
    budget = "2ms"  # lets the batches grow, before the elements do

    def fill_cache(self):
        self.put({b"cached:%d" % number: b"x" * 500 for number in range(500)})
        fill_cache(self.stage.primaries[0])

    def check(self):
        (server,) = self.stage.primaries
        assert not (evicted := evicted_keys(server)), f"{evicted} keys were evicted"
        client(server).config_set("maxmemory", 0)  # the check itself reads whole keys
        super().check()


class TrimFullCache(FullCache, TrimWithArchive):
    """A list whose elements jump in size."""

    def load(self):
        self.put({b"log": uneven(4 * SIZE, large=200)})
        self.fill_cache()


class DeleteFullCache(FullCache, DeleteWithArchive):
    """Keys of every type whose elements jump in size."""

    def load(self):
        self.put(every_type(uneven(SIZE, large=60)))
        self.fill_cache()


class TrimVanishingKey(Workload):
    """The application deletes the list in mid-run. The report counts only what remedis removed."""

    faults = ()

    def load(self):
        self.put({b"log": numbers(0, 20 * SIZE)})

    def run(self):
        def delete_the_list():
            self.client.write("DEL", b"log")
            del self.loaded[b"log"]

        trim = ["trim", "--key", "log", "--keep-last", _KEEP, "--archive", self.trial.archive]
        counted = self.trial.run_interrupted(*trim, action=delete_the_list).result["counts"].get("elements", 0)
        saved = len(archived_items(self.trial.archive))
        assert counted == saved, f"it reports {counted} elements, and the archive has {saved}"


class DeleteKeyMadeAgain(Workload):
    """The application writes a new value over a key that is half removed. The new value stays."""

    faults = ()

    def load(self):
        self.put({b"old": set(numbers(0, 20 * SIZE))})

    def run(self):
        def set_the_key():
            self.put({b"old": b"new"})

        self.trial.run_interrupted("delete", "--key", "old", "--method", "chunks", action=set_the_key)


class Expire(Workload):
    """The application gives some of the keys a longer TTL meanwhile, which they keep."""

    faults = (*Workload.faults, "old_dump")

    def load(self):
        self.put({b"wallet:%d" % number: b"no TTL" for number in range(SIZE)})
        self.keys_with_ttl = set(self.loaded)

    def run(self):
        self.trial.finish("expire", "--match", "wallet:*", "--ttl", "1h")

    def next_write(self, number):
        return "SET", b"wallet:%d" % self.application_chance.randrange(SIZE), b"%d" % number, "EX", 100_000

    def check(self):
        super().check()
        for connection in map(client, self.stage.primaries):
            for key in connection.scan_iter(count=1000):
                assert (connection.ttl(key) <= 3600) == (connection.get(key) == b"no TTL"), key
