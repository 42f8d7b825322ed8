"""Workloads for copy. The trial's fleet, whose servers crash, is the source in one and the target in the others."""

from tests.faults import model
from tests.faults.stages import Standalone
from tests.faults.workloads.base import SIZE, Workload, create, every_type
from tests.support.cleanup import numbers


class _CopyWorkload(Workload):
    """Keys of every type, and a second keyspace with the host name `other`."""

    sends = 30

    def load(self):
        self.keys = every_type(numbers(0, SIZE))
        self.other = self.trial.start(Standalone)
        inventory = self.stage.inventory
        self.host = inventory.read_text().splitlines()[1].split()[0]
        # An empty name keeps it from the Sentinel service that the inventory gives to all hosts.
        other = f"other redis_port={self.other.primaries[0].port} redis_sentinel_master=''"
        inventory.write_text(f"{inventory.read_text()}[others]\n{other}\n")

    def assert_other_holds_the_keys(self):
        contents = self.other.contents()
        model.assert_same({key: value for key, (value, _) in contents.items()}, self.keys)
        assert not [key for key, (_, has_ttl) in contents.items() if has_ttl]


class CopyOut(_CopyWorkload):
    """The source crashes. The target gets each chosen key whole, and nothing else."""

    def load(self):
        super().load()
        self.put(self.keys)

    def run(self):
        self.trial.finish("copy", "--limit", "!other", "--to", "other", "--match", "old:*")

    def check(self):
        self.assert_other_holds_the_keys()
        super().check()


class CopyIn(_CopyWorkload):
    """The target crashes. It keeps its own keys, and no draft is left."""

    faults = (*Workload.faults, "old_dump")

    def load(self):
        super().load()
        create(self.other, self.keys)

    def run(self):
        self.copy()
        self.loaded |= self.keys

    def copy(self, *flags):
        self.trial.finish("copy", "--limit", "other", "--to", self.host, "--match", "old:*", *flags)

    def check(self):
        self.assert_other_holds_the_keys()
        super().check()


class CopyReplacing(CopyIn):
    """The target has every key with other contents. The archive then brings all of those back."""

    faults = Workload.faults

    def load(self):
        super().load()
        self.put(every_type(numbers(7, SIZE)) | {key: b"older" for key in self.keys if b":small:" in key})

    def run(self):
        self.copy("--replace", "--archive", self.trial.archive)

    def check(self):
        found = self.found()
        model.assert_same(found, self.expected(found) | self.keys)
        self.trial.run_calmly("restore", "--archive", self.trial.archive, "--replace", "--limit", "!other")
        super().check()
