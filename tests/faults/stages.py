"""The topologies, and what can happen to their servers. Each server keeps an append-only file."""

import os
import signal

from remedis.fleet.cluster import read_nodes
from remedis.sandbox.servers import HOST, wait_until
from remedis.server.connection import as_dict
from tests.support.servers import client, cluster_client, snapshot

_DURABLE = ("appendonly yes", "appendfsync no", "auto-aof-rewrite-percentage 0")


class Standalone:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.replicas = {}  # by primary
        self.dead = []
        self.primaries = self._start()
        self.inventory = self._inventory()
        self.settle()

    @property
    def servers(self):
        return [*self.primaries, *self.replicas.values()]

    def contents(self):
        return {key: held for primary in self.primaries for key, held in snapshot(client(primary)).items()}

    def settle(self):
        """Wait until a crash would lose nothing, and give the application a new connection."""
        for primary in self.primaries:
            if replica := self.replicas.get(primary):
                wait_until(lambda: _caught_up(primary, replica), "the replica has caught up")  # noqa: B023
        for server in self.servers:
            wait_until(lambda: _on_disk(server), "the append-only file is whole")  # noqa: B023
        self.db = self._connect()

    def isolate(self, primary):
        """What the primary is sent from now on never reaches its replica."""
        os.kill(self.replicas[primary].process.pid, signal.SIGSTOP)
        primary.call("CLIENT", "KILL", "TYPE", "replica")

    def promote(self, crashed):
        heir = self.replicas.pop(crashed)
        os.kill(heir.process.pid, signal.SIGCONT)
        self.primaries[self.primaries.index(crashed)] = heir
        return heir

    def _start(self):
        return [self.sandbox.server(*_DURABLE)]

    def _inventory(self):
        return self.sandbox.inventory(file_access=True, all=self.servers)

    def _connect(self):
        return client(self.primaries[0])


class Sentinel(Standalone):
    def promote(self, crashed):
        heir = super().promote(crashed)
        wait_until(lambda: self._named() == heir.port, "Sentinel has promoted the replica", 60)
        self.dead.append(crashed)

    def await_failover(self):
        wait_until(lambda: b"failover" not in self._flags(), "Sentinel has finished", 60)

    def revive(self):
        while self.dead:
            (heir,), server = self.primaries, self.dead.pop()
            server.start()
            server.call("REPLICAOF", HOST, heir.port)
            self.replicas[heir] = server
        self.settle()

    def _start(self):
        (primary,) = super()._start()
        self.replicas[primary] = self.sandbox.replica(primary, *_DURABLE)
        self._sentinel = self.sandbox.sentinel(primary, "cache")
        return [primary]

    def _inventory(self):
        path = self.sandbox.inventory(file_access=True, all=[self._sentinel])
        path.write_text(path.read_text() + "redis_sentinel_master=cache\n")
        return path

    def _flags(self):
        return as_dict(self._sentinel.call("SENTINEL", "MASTER", "cache"))["flags"]

    def _named(self):
        return int(self._sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "cache")[1])


class Cluster(Standalone):
    def settle(self):
        wait_until(lambda: all(map(self._agrees, self.servers)), "the cluster is up")
        super().settle()

    def promote(self, crashed):
        heir = super().promote(crashed)
        heir.call("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: all(map(self._agrees, self.servers)), "the nodes know the new primary")
        crashed.start()
        self.replicas[heir] = crashed

    def _start(self):
        # Failovers are ours to make, so the nodes are patient with each other.
        lines = (*_DURABLE, "cluster-node-timeout 15000", "cluster-replica-no-failover yes")
        nodes = self.sandbox.cluster(*lines, primaries=2, replicas=1)
        self.replicas = dict(zip(nodes[:2], nodes[2:], strict=True))
        return nodes[:2]

    def _connect(self):
        return cluster_client(self.primaries)

    def _agrees(self, node):
        lines, primaries = read_nodes(node.client), {primary.port for primary in self.primaries}
        owners = {line.port for line in lines if line.ranges}
        if any(line.importing for line in lines):  # it takes no news of those slots; that is for remedis to mend
            return owners >= primaries
        return owners == primaries and b"cluster_state:ok" in node.call("CLUSTER", "INFO")


def _caught_up(primary, replica):
    offset = int(primary.client.info("replication")["master_repl_offset"])
    theirs = replica.client.info("replication")
    return theirs.get("master_link_status") == "up" and int(theirs["slave_repl_offset"]) >= offset


def _on_disk(server):
    persistence = server.client.info("persistence")
    return all(persistence[name] == "0" for name in ("loading", "aof_rewrite_in_progress", "aof_rewrite_scheduled"))
