"""The topologies, and what can happen to their servers. Each server keeps an append-only file."""

import shutil
import time
from contextlib import suppress

import redis

from remedis.keyspace.replication import catches_up
from remedis.sandbox.servers import HOST, wait_until
from tests.support.servers import client, quick_snapshot

_DURABLE = ("appendonly yes", "appendfsync no", "auto-aof-rewrite-percentage 0")


class Stage:
    """Servers with an inventory. It records what each crash may have lost of the application's writes."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.replicas = {}  # by primary
        self.dead = []
        self._replicated_up_to = {}  # by the replication id of a primary that died: its replica's offset
        self._rolled_back_at = {}  # by shard: when it last went back to its dump
        self.primaries = self._start()
        self.inventory = self._inventory()
        self.await_healthy()

    @property
    def servers(self):
        return [*self.primaries, *self.replicas.values()]

    def contents(self):
        """Every key's value, and whether it has a TTL."""
        return {key: held for primary in self.primaries for key, held in quick_snapshot(client(primary)).items()}

    def may_have_lost(self, write):
        """It had no reply, or had not reached the replica that took over, or came after the dump that was loaded."""
        return (
            write.replication_id is None
            or write.offset > self._replicated_up_to.get(write.replication_id, write.offset)
            or write.sent_at < self._rolled_back_at.get(write.shard, 0)
        )

    def await_healthy(self):
        """Wait until the last crash is over. Replicas are connected then, but need not have caught up."""
        for primary, replica in self.replicas.items():
            _await(f"{replica.name} follows {primary.name}", _follows, replica, primary)
        for server in self.servers:
            _await(f"{server.name} has a whole append-only file", _has_whole_aof, server)

    def cut_link(self, primary):
        """Its replica stays up, but cannot connect again. It keeps what earlier runs of remedis wrote."""
        replica, offset = self.replicas[primary], _replication(primary)["master_repl_offset"]
        _await("the replica has caught up", lambda: _replication(replica)["slave_repl_offset"] >= offset)
        replica.call("CONFIG", "SET", "masterauth", "wrong")
        replica.call("CLIENT", "KILL", "TYPE", "master")

    def fail_over(self, crashed):
        replica = self.replicas.pop(crashed)
        replica.call("CONFIG", "SET", "masterauth", replica.password)
        self._promote(replica)
        replication = _replication(replica)
        self._replicated_up_to[str(replication["master_replid2"])] = replication["second_repl_offset"] - 1
        self.primaries[self.primaries.index(crashed)] = replica
        self._retire(crashed, replica)

    def await_replicas(self):
        """After a diskless sync, a replica gets no write until its first acknowledgement, up to a second later."""
        for primary, replica in self.replicas.items():
            assert catches_up(primary.client, replica.client, 20)

    def save_dumps(self):
        for shard, primary in enumerate(self.primaries):
            _await("the fork for the sync has ended", primary.call, "SAVE")
            shutil.copy(primary.folder / "dump.rdb", self.sandbox.folder / f"shard-{shard}.rdb")

    def start_from_dump(self, crashed):
        """The server comes back with what it held at `save_dumps`, before the application's first write."""
        shard = self.primaries.index(crashed)
        self._rolled_back_at[shard] = time.monotonic()
        shutil.copy(self.sandbox.folder / f"shard-{shard}.rdb", crashed.folder / "dump.rdb")
        usual = crashed.command
        crashed.command = [*usual, "--appendonly", "no"]
        crashed.restart()
        crashed.command = usual
        crashed.call("CONFIG", "SET", "appendonly", "yes")

    def _start(self):
        """Start the servers, and return the primaries."""
        raise NotImplementedError

    def _promote(self, replica):
        raise NotImplementedError

    def _retire(self, crashed, successor):
        self.dead.append(crashed)

    def _inventory(self):
        return self.sandbox.inventory(file_access=True, all=self.servers)


class Standalone(Stage):
    """One server."""

    def _start(self):
        return [self.sandbox.server(*_DURABLE)]


class Sentinel(Stage):
    """A primary and a replica, which remedis finds through a Sentinel."""

    def await_failover(self):
        _await("Sentinel has finished", lambda: "failover" not in self._service()["flags"])

    def revive(self):
        while self.dead:
            (primary,), server = self.primaries, self.dead.pop()
            server.start()
            server.call("REPLICAOF", HOST, primary.port)
            self.replicas[primary] = server
        self.await_healthy()

    def _start(self):
        primary = self.sandbox.server(*_DURABLE)
        self.replicas[primary] = self.sandbox.replica(primary, *_DURABLE)
        self._sentinel = self.sandbox.sentinel(primary, "cache")
        self._set_patience(60_000)  # a restart on a busy machine must not turn into a failover
        return [primary]

    def _promote(self, replica):
        def promoted():
            return client(self._sentinel).sentinel_get_master_addr_by_name("cache", True)[1] == replica.port

        self._set_patience(1100)
        _await("Sentinel has promoted the replica", promoted)
        self._set_patience(60_000)

    def _inventory(self):
        path = self.sandbox.inventory(file_access=True, all=[self._sentinel])
        path.write_text(path.read_text() + "redis_sentinel_master=cache\n")
        return path

    def _set_patience(self, milliseconds):
        self._sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", milliseconds)

    def _service(self):
        flat = [word.decode() for word in self._sentinel.call("SENTINEL", "MASTER", "cache")]
        return dict(zip(flat[::2], flat[1::2], strict=True))


class Cluster(Stage):
    """Two primaries with a replica each. A primary that is failed over loses its disk, and rejoins empty."""

    def await_healthy(self):
        super().await_healthy()
        for node in self.servers:
            _await(f"{node.name} knows every role", self._knows_roles, node)
            _await(f"{node.name} serves", _serves_or_lacks_slots, node)

    def _start(self):
        # Failovers are ours to make, so the nodes are patient with each other.
        lines = (*_DURABLE, "cluster-node-timeout 15000", "cluster-replica-no-failover yes")
        nodes = self.sandbox.cluster(*lines, primaries=2, replicas=1)
        self.replicas = dict(zip(nodes[:2], nodes[2:], strict=True))
        return nodes[:2]

    def _promote(self, replica):
        replica.call("CLUSTER", "FAILOVER", "TAKEOVER")

    def _retire(self, crashed, successor):
        survivors = self.servers
        for node in survivors:
            _await(f"{node.name} knows the new primary", _sees_as_primary, node, successor)
        dead_id = _view(successor)[crashed.port][0]
        for node in survivors:
            with suppress(redis.ResponseError):  # from 7.2 on, the nodes tell each other
                client(node).execute_command("CLUSTER", "FORGET", dead_id)
        _erase_data(crashed)
        crashed.start()
        for node in survivors:
            crashed.call("CLUSTER", "MEET", HOST, node.port)
        _await("the empty node has joined", _sees_as_primary, crashed, successor)
        crashed.call("CLUSTER", "REPLICATE", successor.call("CLUSTER", "MYID"))
        self.replicas[successor] = crashed

    def _knows_roles(self, node):
        primaries = {port for port, line in _view(node).items() if "master" in line[2]}
        return primaries == {primary.port for primary in self.primaries} and len(_view(node)) == len(self.servers)


def _await(what, condition, *arguments):
    def holds():
        with suppress(redis.ConnectionError):
            return condition(*arguments)

    wait_until(holds, what, 60)


def _replication(server):
    return client(server).info("replication")


def _follows(replica, primary):
    theirs = _replication(replica)
    same_history = theirs["master_replid"] == _replication(primary)["master_replid"]
    return theirs.get("master_link_status") == "up" and same_history


def _has_whole_aof(server):
    persistence = client(server).info("persistence")
    return not any(persistence[name] for name in ("loading", "aof_rewrite_in_progress", "aof_rewrite_scheduled"))


def _view(node):
    """The words of each line of CLUSTER NODES, by port."""
    lines = [line.split() for line in node.call("CLUSTER", "NODES").decode().splitlines()]
    return {int(line[1].partition("@")[0].rpartition(":")[2]): line for line in lines}


def _sees_as_primary(node, primary):
    line = _view(node).get(primary.port)
    return line and "master" in line[2] and len(line) > 8  # slots follow the eighth word


def _serves_or_lacks_slots(node):
    """Slots that a failover left without an owner are for remedis to mend."""
    info = node.call("CLUSTER", "INFO")
    return b"cluster_state:ok" in info or b"cluster_slots_assigned:16384" not in info


def _erase_data(server):
    shutil.rmtree(server.folder / "appendonlydir", ignore_errors=True)
    for name in ("appendonly.aof", "dump.rdb", "nodes.conf"):
        (server.folder / name).unlink(missing_ok=True)
