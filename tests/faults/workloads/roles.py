"""Workloads for the tasks that change roles. No write that was acknowledged may be lost, so no server crashes here."""

from remedis.sandbox.servers import wait_until
from tests.faults.stages import Stage
from tests.faults.workloads.base import Workload
from tests.support.fleets import Fleet, Supervisor, Writer
from tests.support.servers import client


class _FleetStage(Stage):
    """One of the fleets whose roles can change."""

    kind = "plain"

    def await_healthy(self):
        pass

    def save_dumps(self):
        pass

    def _start(self):
        self.fleet = Fleet(self.sandbox, self.kind, lines=["cluster-node-timeout 15000"] * (self.kind == "cluster"))
        self.supervisor = Supervisor(self.fleet.servers)
        return []

    def _inventory(self):
        return self.sandbox.inventory(True, servers=self.fleet.servers, sentinels=self.fleet.sentinels)


class Pair(_FleetStage):
    pass


class WatchedPair(_FleetStage):
    kind = "sentinel"


class ReplicatedCluster(_FleetStage):
    kind = "cluster"


class _RoleWorkload(Workload):
    stages = (Pair, WatchedPair, ReplicatedCluster)
    faults = ("kill", "cut", "partition", "disk")
    survives = ()
    sends = 30

    def __init__(self, trial):
        super().__init__(trial)
        self.fleet = self.stage.fleet
        self.application = self.writer = Writer(self.fleet)

    def run(self):
        self.trial.keep(self.stage.supervisor)  # the servers that it starts end with its thread
        self.change_roles()
        self.writer.await_more()

    def follow_advice(self, outcome):
        """Whatever became of the run, writes must go on without it."""
        self.writer.await_more(60)
        return True

    def check(self):
        assert self.writer.lost() == set()
        wanted = 3 if self.fleet.kind == "cluster" else 1
        wait_until(lambda: len(self.fleet.primaries()) == wanted, f"there are {wanted} primaries")


class Failover(_RoleWorkload):
    """There and back again."""

    sends = 12

    def change_roles(self):
        for target in (self.fleet.replica, self.fleet.servers[0]):
            self.trial.finish("failover", "--to", target.name)
            assert target.name in self.fleet.primaries()


class Restart(_RoleWorkload):
    """One shard. No server is restarted twice."""

    def change_roles(self):
        names = [self.fleet.servers[0].name, self.fleet.replica.name]
        self.trial.finish("restart", "--limit", ",".join(names))
        assert sorted(self.stage.supervisor.restarts) == sorted(names)


class AddAndRemoveNode(_RoleWorkload):
    """A new replica joins, and the primary of its shard leaves."""

    stages = (ReplicatedCluster,)

    def change_roles(self):
        fleet = self.fleet
        fleet.servers.append(new := self.stage.sandbox.cluster_node("cluster-node-timeout 15000", name="new"))
        self.stage.inventory = self.stage.sandbox.inventory(True, servers=fleet.servers)
        self.trial.finish("add-node", "--limit", "new", "--replica-of", "node-1")
        self.trial.finish("remove-node", "--node", "node-1", "--limit", "node-2")
        gone = fleet.servers.pop(0)
        assert len(gone.call("CLUSTER", "NODES").splitlines()) == 1
        assert client(gone).dbsize() == 0
        assert all(len(node.call("CLUSTER", "NODES").splitlines()) == 6 for node in (new, *fleet.servers))
