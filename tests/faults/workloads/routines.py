"""Workloads for the tasks that build on trim, delete and expire, and for those that free memory."""

import json

from remedis.sandbox.incidents import fragment
from tests.faults import model
from tests.faults.stages import Standalone
from tests.faults.workloads.base import SIZE, Workload, every_type
from tests.support.cleanup import numbers
from tests.support.servers import client


class Prune(Workload):
    """Three rules in one scan. The first that selects a key takes it."""

    def load(self):
        self.put(every_type(numbers(0, SIZE)))

    def run(self):
        rules = [
            {"trim": {"match": "old:list", "keep_last": 50}},
            {"expire": {"match": "old:small:1*", "ttl": "1h"}},
            {"delete": {"match": "old:*", "exclude": "old:set"}},
        ]
        self.keys_with_ttl = {key for key in self.loaded if key.startswith(b"old:small:1")}
        self.trial.finish("prune", "--rules", json.dumps(rules))

    def check(self):
        found = self.found()
        data, staying = self.expected(found), {b"old:list", b"old:set", *self.keys_with_ttl}
        data[b"old:list"] = data[b"old:list"][-50:]
        model.assert_same(found, {key: value for key, value in data.items() if key in staying or b"old:" not in key})


class ApplySavedPlan(Workload):
    """Keys that come to match after the plan was saved stay."""

    faults = ("kill", "cut", "late", "partition", "disk", "failover")

    def load(self):
        self.put(every_type(numbers(0, SIZE)))

    def run(self):
        self.plan = self.stage.sandbox.folder / "saved.plan"
        self._save_plan()
        self.loaded = {}
        self.put({b"old:later:%d" % number: b"new" for number in range(20)})
        self.trial.finish("apply", self.plan)

    def follow_advice(self, outcome):
        # A node that died rejoins as a new process, which a second failover makes a primary. `apply` refuses that.
        has_restarted = not _run_ids(self.stage.primaries) <= self._planned_run_ids
        if has_restarted and "restarted or replaced after the plan was made" in outcome.text:
            self._save_plan("--exclude", "old:later:*")
            return True
        return super().follow_advice(outcome)

    def _save_plan(self, *flags):
        self._planned_run_ids = _run_ids(self.stage.servers)
        delete = ["delete", "--match", "old:*", *flags, "--method", "chunks", "--allow-touch"]
        self.trial.run_calmly(*delete, "--save-plan", self.plan)


class Undo(Workload):
    """A run of delete is taken back."""

    faults = ("kill", "cut", "late", "partition", "disk", "restart", "failover")
    sends = 30

    def load(self):
        self.put(every_type(numbers(0, SIZE)))

    def run(self):
        run = self.trial.run_calmly("delete", "--match", "old:*", "--archive", self.trial.archive).json["run"]
        self.trial.finish("undo", run)


class DropDangling(Workload):
    """Only the members whose key is gone go."""

    def load(self):
        self.put({b"index": set(numbers(0, SIZE)), **{b"item:%b" % number: b"1" for number in numbers(0, 200)}})

    def run(self):
        self.trial.finish("trim", "--key", "index", "--drop-missing", "item:*")
        self.loaded[b"index"] = set(numbers(0, 200))


class Reclaim(Workload):
    """Every setting that it has borrowed is put back."""

    stages = (Standalone,)
    faults = ("kill", "cut", "partition", "disk")
    survives = ()
    faults_per_command = 3
    sends = 8

    def load(self):
        (server,) = self.stage.primaries
        fragment(server, 80_000)
        self.loaded = {b"cached:%d" % number: b"x" * 200 for number in range(0, 80_000, 5)}
        self.settings = client(server).config_get("*")

    def run(self):
        self.trial.finish("reclaim")

    def check(self):
        assert client(self.stage.primaries[0]).config_get("*") == self.settings
        super().check()


def _run_ids(servers):
    return {client(server).info("server")["run_id"] for server in servers}
