"""Workloads for rebalance and harden."""

import time

from remedis.sandbox.incidents import load_incident_b
from tests.faults.stages import Cluster
from tests.faults.workloads.base import SIZE, Workload
from tests.support.servers import client


class Rebalance(Workload):
    """Slots move from the first primary to the second. No key may be lost, whichever of them dies."""

    stages = (Cluster,)
    survives = ("cut", "late", "partition")
    sends = 60

    def load(self):
        load_incident_b(self.stage.primaries, SIZE, skew=3)
        self.keys = sorted(self.stage.contents())
        self.loaded, self.keys_with_ttl = dict.fromkeys(self.keys, b"1"), set(self.keys)
        self.preferred_source_at = 0

    def run(self):
        self.trial.finish("rebalance", "--method", self.chance.choice(["auto", "classic"]))

    def next_write(self, number):
        return "SET", self.application_chance.choice(self.keys), b"new %d" % number, "EX", 100_000

    def primary_to_crash(self):
        """The target first, since it has the only copy of what has moved."""
        if self.trial.struck.total() == 1:
            return self.stage.primaries[1]
        return super().primary_to_crash()

    def follow_advice(self, outcome):
        # A promoted source did not know of the move, and took a write to a key that had left.
        if "--prefer source" not in outcome.text:
            return False
        self.trial.run_calmly("rebalance", "--repair", "--prefer", "source")
        self.preferred_source_at = time.monotonic()
        return True

    def may_have_lost(self, write):
        """With --prefer source, the operator gives up writes that the target took."""
        return super().may_have_lost(write) or (write.shard == 1 and write.sent_at < self.preferred_source_at)

    def check(self):
        for primary in self.stage.primaries:
            assert b"cluster_slots_ok:16384" in primary.call("CLUSTER", "INFO"), "slots have no owner"
            assert b"[" not in primary.call("CLUSTER", "NODES"), "slots are open"
        super().check()
        sizes = [primary.call("DBSIZE") for primary in self.stage.primaries]
        assert sum(sizes) == SIZE, sizes
        assert max(sizes) <= 1.05 * SIZE / 2, sizes


class Harden(Workload):
    """Every server has the settings, before a restart and after it."""

    faults = ("kill", "cut", "late", "partition", "disk", "restart", "failover")
    survives = ()
    sends = 10

    def run(self):
        self.trial.finish("harden", "--set", "maxmemory-policy=volatile-lru")

    def follow_advice(self, outcome):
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
        self.stage.await_healthy()
        super().check()
