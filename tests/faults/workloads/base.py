"""What a workload is, and the data that several of them share."""

import copy
import random

from tests.faults import model
from tests.faults.application import Application, Client
from tests.faults.stages import Cluster, Sentinel, Standalone
from tests.support.cleanup import numbers

SIZE = 1500


class Workload:
    """A subclass gives `load` and `run`. It gives `check` if the data is to end other than it began."""

    stages = (Standalone, Sentinel, Cluster)
    faults = ("kill", "cut", "late", "partition", "disk", "restart", "failover", "cut_link")
    # The same run must still succeed.
    survives = ("cut", "late", "partition", "restart", "old_dump", "failover", "cut_link")
    faults_per_command = 4
    sends = 12  # about how many a run makes after its first write, at least
    # This makes many batches of little data. With less, the cost of a request alone is over the budget: batches fall
    # to one element, and the application writes faster than they remove.
    budget = "0.5ms"

    def __init__(self, trial):
        self.trial, self.stage, self.chance = trial, trial.stage, trial.chance
        self.client = Client(self.stage)
        self.application = Application(self.stage, self.next_write)
        self.application_chance = random.Random(self.chance.random())  # its thread must not disturb the trial's
        self.loaded = {}
        self.keys_with_ttl = set()

    def load(self):
        """Make the data, with `put`."""

    def run(self):
        """Run remedis, through `self.trial`. The application is writing."""
        raise NotImplementedError

    def next_write(self, number):
        """The application's next command. It must be one that model.py knows."""
        return "SET", b"kept:%d" % (number % 300), b"%d" % number

    def primary_to_crash(self):
        return self.chance.choice(self.stage.primaries)

    def follow_advice(self, outcome):
        """Do what a failed run tells the operator to do, beside running it again. True if it told of something."""
        if "run again when Sentinel has finished" in outcome.text:
            self.stage.await_failover()
            return True
        return False

    def check(self):
        found = self.found()
        model.assert_same(found, self.expected(found))

    def found(self):
        """What the servers hold."""
        contents = self.stage.contents()
        wrong = [key for key, (_, has_ttl) in contents.items() if has_ttl != (key in self.keys_with_ttl)]
        assert not wrong, f"{len(wrong)} keys have gained or lost a TTL: {wrong[:3]}"
        return {key: value for key, (value, _) in contents.items()}

    def expected(self, found):
        """What the servers would hold if remedis had not run."""
        data = copy.deepcopy(self.loaded)
        for write in self.application.writes:
            if not self.may_have_lost(write) or model.shows_in(found, write.command):
                model.apply(data, write.command)
        return data

    def may_have_lost(self, write):
        return self.stage.may_have_lost(write)

    def put(self, data):
        self.loaded |= data
        create(self.stage, data)


def create(stage, data):
    connection = Client(stage)
    for key, value in data.items():
        for command in model.commands_to_create(key, value):
            connection.write(*command)


def every_type(members):
    """A key of each type with these members, and many small strings. All names start with `old:`."""
    return {
        b"old:list": list(members),
        b"old:set": set(members),
        b"old:hash": {b"%d" % number: member for number, member in enumerate(members)},
        b"old:zset": [(member, number / 8) for number, member in enumerate(members)],
        b"old:stream": [(b"%d-1" % number, {b"n": member}) for number, member in enumerate(members[-400:])],
        **{b"old:small:%b" % member: member for member in numbers(0, 200)},
    }
