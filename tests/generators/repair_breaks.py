"""The ways in which the Repairs generator breaks a group, and the writes that clients make meanwhile."""

import itertools
import re
import signal
import time
from contextlib import suppress

import redis

from remedis.core.errors import Failure
from tests.generators.setup_group import SERVICE, until

TAGS = ("{a}", "{b}", "{c}")  # one in each third of the slots
_FAILS_AFTER = 1500  # milliseconds, for Sentinels and cluster nodes, once a member is to be missed


class Wreck:
    """A group that is being broken. A break names its servers by their place in the group at its start."""

    def __init__(self, group, network):
        self.group, self._network = group, network
        self.cut_off, self.hidden, self._frozen = set(), set(), set()
        self._moved = set()
        self._deserted = set()  # primaries that no replica follows any more, and no Sentinel watches
        self._numbers = itertools.count()

    @property
    def dead(self):
        return {node for node in self.group.nodes if node.process.poll() is not None} | self._frozen

    @property
    def running(self):
        return [node for node in self.group.servers if node not in self.dead]

    @property
    def reachable(self):
        """The servers that answer remedis."""
        return [node for node in self.running if node not in self.hidden]

    @property
    def beyond_evidence(self):
        """The servers that remedis cannot reach, and that their group has lost too: cut off, moved or deserted."""
        moved = set() if self.group.kind == "cluster" else self._moved
        return self.hidden & (self.cut_off | moved | self._deserted)

    @property
    def sentinels(self):
        return [node for node in self.group.sentinels if node not in self.dead]

    def suffer(self, name, *places):
        """Break the group, and let each server that still takes writes have some."""
        with suppress(redis.ResponseError):  # an operator's command that a server refuses breaks nothing
            getattr(self, name.replace(" ", "_"))(*places)
        if self.group.kind == "plain":
            followed = {node.info("replication").get("master_port") for node in self.running}
            self._deserted = {node for node in self.group.servers[:1] if node.place.port not in followed}
        self.write()

    def write(self):
        """Write a new key and a new member of a set, wherever that is taken. Return the writes, by server and tag."""
        taken = {}
        for node in self.running:
            with suppress(redis.TimeoutError):  # its writes are paused
                for tag in TAGS:
                    with suppress(redis.ResponseError, redis.ConnectionError):
                        node.observer.set(key := f"{tag}key:{next(self._numbers)}", 1)
                        node.observer.sadd(f"{tag}set", key)
                        taken[node, tag] = key
        return taken

    def settle(self, seconds=3):
        """Give the replicas of a running primary the time to follow it. One that never does is part of the case."""

        def is_on_its_way(node):
            view = node.info("replication")
            followed = view["role"] != "master" and self._running_at(view["master_port"])
            if not followed or (followed in self.cut_off) != (node in self.cut_off):
                return False
            theirs = followed.info("replication")
            is_behind = view["master_link_status"] != "up" or view["slave_repl_offset"] < theirs["master_repl_offset"]
            return is_behind and theirs.get("master_link_status") != "down"

        with suppress(Failure):
            until(lambda: not any(map(is_on_its_way, self.running)), "the replicas follow", seconds)

    def let_time_pass(self):
        """Wait as long as Sentinels and cluster nodes take to miss a member, and to elect another."""
        time.sleep(2.5 * _FAILS_AFTER / 1000)

    def kill(self, *places):
        self._miss_members_soon()
        for node in self._servers(places):
            node.stop()

    def fall_behind_and_kill(self, replica, primary):
        """Kill a primary whose last writes have not reached one of its replicas."""
        for behind in self._servers([replica]):
            behind.process.send_signal(signal.SIGSTOP)
            self._frozen.add(behind)
            for node in self._servers([primary]):
                node.call("CLIENT KILL", "ID", _link_to(node, behind))
            self.write()
            self.settle(1)
            self.kill(primary)
            behind.process.send_signal(signal.SIGCONT)
            self._frozen.remove(behind)

    def kill_and_restart(self, primary, replica):
        """Kill a primary, and restart a replica. That comes back empty, unless it saves its data."""
        self.kill(primary)
        self.restart(replica)

    def tear_aof(self, place):
        """Kill a server, fill the end of its AOF with zero bytes, and have it fail to start."""
        for node in self._servers([place]):
            self.kill(place)
            for path in sorted(node.folder.rglob("append*.aof"))[-1:]:
                path.write_bytes(path.read_bytes() + bytes(100))
                node.variables["redis_config_file"] = str(node.folder / "redis.conf")
                node.variables["redis_log_file"] = str(node.folder / "server.log")
                node.variables["redis_check_aof"] = node.program.removesuffix("server") + "check-aof"
                node.start()
                node.process.wait(60)

    def restart(self, *places):
        for node in self._servers(places):
            node.stop()
            node.start()
            node.await_start()

    def move(self, *places):
        """Stop these servers in order, and start them at new addresses. The inventory has the new ones."""
        self._miss_members_soon()
        nodes = [node for node in self._servers(places) if node not in self.cut_off | self.hidden]
        for node in nodes:
            node.call("SAVE")
        for node in nodes:
            node.stop(signal.SIGTERM)
        for node in nodes:
            self._start_elsewhere(node)

    def hide(self, place, how):
        """Keep remedis alone from reaching a server."""
        for node in self._servers([place]):
            self._network.hide(node.place, is_silent=how == "silent")
            self.hidden.add(node)

    def cut_off_from_members(self, *places):
        """Part these servers from the other members. Clients and remedis reach both sides."""
        if not self._network.can_part:
            self.kill(*places)
            return
        self._miss_members_soon()
        nodes = self._servers(places)
        self.cut_off.update(nodes)
        self._network.part(
            [node.place for node in nodes], [node.place for node in self.group.nodes if node not in nodes]
        )
        for node, kind in itertools.product(nodes, ("replica", "master", "pubsub")):
            node.call("CLIENT KILL", "TYPE", kind)

    def cut_off_from_all(self, place):
        """Part a server from the other members and from remedis. Clients still reach it."""
        self.cut_off_from_members(place)
        self.hide(place, "silent")

    def replicaof_no_one(self, *places):
        for node in self._servers(places):
            node.call("REPLICAOF", "NO", "ONE")

    def replicaof(self, place, followed):
        for node in self._servers([place]):
            node.call("REPLICAOF", *self.group.servers[followed].place[:2])

    def replicaof_nowhere(self, *places):
        nowhere = self._network.new_place()
        for node in self._servers(places):
            node.call("REPLICAOF", *nowhere[:2])

    def wrong_masterauth(self, place):
        for node in self._servers([place]):
            node.call("CONFIG SET", "masterauth", "wrong")
            node.call("CLIENT KILL", "TYPE", "master")

    def kill_sentinels(self, *places):
        for node in self._sentinels(places):
            node.stop()

    def replace_sentinels(self, *places):
        """Put a new Sentinel, at a new address, in the place of each. The others remember the old ones."""
        for node in self._sentinels(places):
            node.stop()
            file = node.folder / "redis.conf"
            file.write_text(re.sub(r"(?m)^sentinel myid .*\n", "", file.read_text()))
            self._start_elsewhere(node)
        self._miss_members_soon()
        self.let_time_pass()  # until the others have missed it, it is no fault yet

    def sentinel_remove(self, *places):
        for node in self._sentinels(places):
            node.call("SENTINEL", "REMOVE", SERVICE)

    def sentinel_reset(self, *places):
        for node in self._sentinels(places):
            node.call("SENTINEL", "RESET", SERVICE)

    def sentinel_monitor(self, place, server):
        """Make a Sentinel take another server for the primary."""
        self.sentinel_remove(place)
        for node in self._sentinels([place]):
            node.call("SENTINEL", "MONITOR", SERVICE, *self.group.servers[server].place[:2], 2)

    def wrong_auth_pass(self):
        self._miss_members_soon()
        for node in self.sentinels:
            node.call("SENTINEL", "SET", SERVICE, "auth-pass", "wrong")
        for node, kind in itertools.product(self.running, ("normal", "pubsub")):
            node.call("CLIENT KILL", "TYPE", kind)

    def cluster_forget(self, forgotten, *places):
        for node_id in [node.call("CLUSTER MYID") for node in self._servers([forgotten])]:
            for node in self._servers(places):
                with suppress(redis.ResponseError):  # no node forgets itself, or its primary
                    node.call("CLUSTER FORGET", node_id)

    def cluster_reset(self, place):
        for node in self._servers([place]):
            node.call("CLUSTER RESET")

    def cluster_takeover(self, place):
        for node in self._servers([place]):
            node.call("CLUSTER FAILOVER", "TAKEOVER")

    def open_slot(self, source, target):
        if len(nodes := self._servers([source, target])) == 2:
            slot = 16384 * source // 3
            nodes[1].call("CLUSTER SETSLOT", slot, "IMPORTING", nodes[0].call("CLUSTER MYID"))
            nodes[0].call("CLUSTER SETSLOT", slot, "MIGRATING", nodes[1].call("CLUSTER MYID"))

    def _servers(self, places):
        return [node for place in places if (node := self.group.servers[place]) not in self.dead]

    def _sentinels(self, places):
        return [node for place in places if (node := self.group.sentinels[place]) not in self.dead]

    def _running_at(self, port):
        return next((node for node in self.running if node.place.port == port), None)

    def _miss_members_soon(self):
        for node in self.sentinels:
            with suppress(redis.ResponseError):  # it has been told to forget the service
                node.call("SENTINEL", "SET", SERVICE, "down-after-milliseconds", _FAILS_AFTER)
        for node in self.running if self.group.kind == "cluster" else ():
            node.call("CONFIG SET", "cluster-node-timeout", _FAILS_AFTER)

    def _start_elsewhere(self, node):
        self._moved.add(node)
        old, node.place = node.place, self._network.new_place()
        file = node.folder / "redis.conf"
        file.write_text(re.sub(rf"(?m)^((?:tls-)?port) {old.port}$", rf"\1 {node.place.port}", file.read_text()))
        del node.observer
        node.start()
        node.await_start()


def writes_on(node):
    """Return the writes that a server holds: its keys, and each member of its sets."""
    keys = set(map(bytes.decode, node.observer.keys()))
    # A cluster that is down lets nobody read inside a key.
    sets = () if node.info("cluster")["cluster_enabled"] else [key for key in keys if key.endswith("set")]
    return keys | {f"{key} has {member.decode()}" for key in sets for member in node.observer.smembers(key)}


def _link_to(primary, replica):
    """Return the id of the connection on which a primary feeds a replica, or one that no connection has."""
    ports = [each["port"] for name, each in primary.info("replication").items() if re.fullmatch(r"slave\d+", name)]
    ids = sorted(int(each["id"]) for each in primary.observer.client_list("replica"))
    return dict(zip(ports, ids, strict=False)).get(replica.place.port, 2**40)
