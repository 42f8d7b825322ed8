"""Workloads for split."""

import json

from tests.faults import model
from tests.faults.stages import Standalone
from tests.faults.workloads.base import SIZE, Workload, create
from tests.support.servers import client

_HOUR = 3600


class SplitBase(Workload):
    """A hash `source`, which is split into `u:*`."""

    faults_per_command = 2
    sends = 20

    def load(self):
        self.layout = self.chance.choice(["json", "prefix"])
        self.put({b"source": {_field(number): b'{"v":"old"}' for number in range(SIZE)}})

    def phase(self, name):
        into = ["--into", "u:*", "--layout", self.layout]
        return ["split", "--key", "source", *into, "--quiet-for", "1ms", "--phase", name]

    def targets_as_source(self, found):
        """Take the targets out of `found`, and return the fields that they stand for."""
        fields = {}
        for key in [key for key in found if key.startswith(b"u:")]:
            name, target = key.removeprefix(b"u:"), found.pop(key)
            if self.layout == "json":
                members = {member.decode(): value.decode() for member, value in target.items()}
                fields[name] = json.dumps(members, separators=(",", ":")).encode()
            else:
                fields |= {b"%b:%b" % (name, inner): value for inner, value in target.items()}
        return fields

    def check(self):
        """The source has gone, and the targets hold all that it held."""
        found = self.found()
        assert b"source" not in found, "the source is still there"
        found[b"source"] = self.targets_as_source(found)
        model.assert_same(found, self.expected(found))


class Split(SplitBase):
    """The whole life cycle, with or without a rollback, while the application changes the source."""

    def run(self):
        self.rolls_back = self.chance.random() < 0.3
        for name in ("copy", "copy"):
            self.trial.finish(*self.phase(name))
        self.application.stop()
        for name in ("cutover", "verify"):
            self.trial.finish(*self.phase(name))
        if self.rolls_back:
            self.trial.finish(*self.phase("rollback"))
        self.trial.finish(*self.phase("cleanup"))

    def next_write(self, number):
        field = _field(self.application_chance.randrange(2 * SIZE))
        if self.application_chance.random() < 0.3:
            return "HDEL", b"source", field
        return "HSET", b"source", field, b'{"v":"%d"}' % number

    def follow_advice(self, outcome):
        # remedis cannot tell a target that a failover lost from one that the application deleted, so it may ask.
        if self.trial.struck["cut_link"] and "--prefer source" in outcome.text:
            self.trial.run_calmly(*self.phase("copy"), "--prefer", "source")
            return True
        return super().follow_advice(outcome)

    def check(self):
        if self.rolls_back:
            Workload.check(self)
        else:
            super().check()


class SplitOnTwoFleets(SplitBase):
    """A split of the same hash is under way on a fleet with the same host names."""

    stages = (Standalone,)
    faults = ("kill", "restart")

    def run(self):
        other = self.trial.start(Standalone)
        create(other, self.loaded)
        self.trial.run_calmly(*self.phase("copy"), stage=other)
        for name in ("copy", "cutover", "cleanup"):
            self.trial.finish(*self.phase(name))


class SplitSourceMadeAgain(SplitBase):
    """After the copy the source is deleted, and one HSET makes it again. The next pass leaves the targets."""

    faults = ()

    def run(self):
        self.trial.run_calmly(*self.phase("copy"))
        self.client.write("DEL", b"source")
        self.client.write("HSET", b"source", _field(0), b'{"v":"old"}')
        self.trial.run_calmly(*self.phase("copy"), exits=(1,))

    def check(self):
        missing = self.loaded[b"source"].keys() - self.targets_as_source(self.found()).keys()
        assert not missing, f"the targets of {len(missing)} fields were deleted"


class SplitSourceVanishes(SplitSourceMadeAgain):
    """The source is deleted in the middle of a pass, which leaves the targets."""

    def run(self):
        def delete_the_source():
            self.client.write("DEL", b"source")

        self.trial.run_calmly(*self.phase("copy"))
        self.put({b"source": dict.fromkeys(self.loaded[b"source"], b'{"v":"new"}')})
        self.trial.run_interrupted(*self.phase("copy"), action=delete_the_source)


class SplitTtlRenewed(SplitBase):
    """The application renews the source's TTL after the copy. The targets then live as long as the source would."""

    faults = ("kill", "cut")

    def run(self):
        self.copy_and_renew()
        for name in ("cutover", "cleanup"):
            self.trial.finish(*self.phase(name))
        self.let_an_hour_pass()

    def copy_and_renew(self):
        self.client.write("EXPIRE", b"source", _HOUR)
        self.trial.finish(*self.phase("copy"))
        self.client.write("EXPIRE", b"source", 10 * _HOUR)

    def let_an_hour_pass(self):
        for connection in map(client, self.stage.primaries):
            for key in list(connection.scan_iter(count=1000)):
                if 0 <= connection.ttl(key) <= _HOUR:
                    connection.delete(key)

    def found(self):
        self.keys_with_ttl = {key for key in self.stage.contents() if not key.startswith(b"kept:")}
        return super().found()


class SplitTtlRenewedTooLate(SplitTtlRenewed):
    """The targets expire before a pass sees the new TTL. The source stays, unless they are all made again."""

    faults = ()

    def run(self):
        self.copy_and_renew()
        self.let_an_hour_pass()
        for name in ("cutover", "cleanup"):
            self.trial.run_calmly(*self.phase(name), exits=(0, 1))

    def check(self):
        if self.found().get(b"source") != self.loaded[b"source"]:
            super().check()


def _field(number):
    return b"%d:%d" % divmod(number, 3)
