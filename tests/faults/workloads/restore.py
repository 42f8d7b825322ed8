"""Workloads for restore."""

from tests.faults.stages import Standalone
from tests.faults.workloads.base import SIZE, Workload, create, every_type
from tests.support.cleanup import numbers


class Restore(Workload):
    """Deleted keys of every type."""

    faults = (*Workload.faults, "old_dump")
    sends = 60

    def load(self):
        self.put(every_type(numbers(0, SIZE)))
        self.trial.run_calmly("delete", "--match", "old:*", "--archive", self.trial.archive)

    def run(self):
        self.trial.finish("restore", "--archive", self.trial.archive)


class RestoreDump(Workload):
    """Deleted keys of every type, from each shard's dump. No draft is left."""

    faults = (*Workload.faults, "old_dump")
    sends = 30

    def load(self):
        self.put(every_type(numbers(0, SIZE)))
        self.stage.await_replicas()
        self.stage.save_dumps()
        folder = self.stage.sandbox.folder
        # The trial saves the dumps again, without the keys.
        self.dumps = [dump.rename(folder / f"full-{dump.name}") for dump in sorted(folder.glob("shard-*.rdb"))]
        self.trial.run_calmly("delete", "--match", "old:*")

    def run(self):
        self.trial.finish("restore", *(f"--rdb={dump}" for dump in self.dumps))


class RestoreTrimmed(Workload):
    """The data for restores of trimmed keys. One list repeats itself, so its end says nothing about its length."""

    faults = ("kill", "cut")

    def load(self):
        members = numbers(0, SIZE)
        self.put({b"log": members, b"weekdays": numbers(0, 7) * 300, b"members": set(members)})
        self.trim(self.stage, "--archive", self.trial.archive)

    def trim(self, stage, *flags):
        self.trial.run_calmly("trim", "--key", "log", "--key", "weekdays", "--keep-last", 70, *flags, stage=stage)
        self.trial.run_calmly("trim", "--key", "members", "--drop-matching", "*[1-9]", *flags, stage=stage)


class RestoreAfterOldDump(RestoreTrimmed):
    """A restart from an older dump undoes a finished restore. The next restore does it again."""

    def run(self):
        self.trial.finish("restore", "--archive", self.trial.archive)
        for primary in self.stage.primaries:
            primary.stop()
            self.stage.start_from_dump(primary)
        self.trial.finish("restore", "--archive", self.trial.archive)


class RestoreOnTwoFleets(RestoreTrimmed):
    """The archive has been restored before, to a fleet with the same host names and data."""

    stages = (Standalone,)

    def run(self):
        other = self.trial.start(Standalone)
        create(other, self.loaded)
        self.trim(other)
        self.trial.run_calmly("restore", "--archive", self.trial.archive, stage=other)
        self.trial.finish("restore", "--archive", self.trial.archive)
