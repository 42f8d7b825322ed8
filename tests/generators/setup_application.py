"""An application that finds its primary as real clients do, and remembers which writes were acknowledged."""

import itertools
import threading
from contextlib import suppress

import redis
from redis.crc import key_slot

from tests.generators.setup_group import SERVICE, until

_TAGS = ("{a}", "{b}", "{c}")  # one in each third of the slots


class Application:
    """Keeps each connection until it fails. HINCRBYFLOAT is there since Redis 8 replicates it in a newer form."""

    def __init__(self, group):
        self._group = group
        self._login = {"username": "app", "password": "app-Pw"} if "user in memory" in group.quirks else {}
        self._acknowledged = {tag: set() for tag in _TAGS}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._write)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def await_writes(self, seconds):
        goals = {tag: len(numbers) + 5 for tag, numbers in self._acknowledged.items()}
        until(
            lambda: all(len(self._acknowledged[tag]) >= goal for tag, goal in goals.items()), "writes succeed", seconds
        )

    def missing_on_primaries(self):
        return sum(self._missing(self._primary_of(tag), tag) for tag in _TAGS)

    def missing_on(self, replica):
        """Return how many of its shard's writes a replica lacks."""
        view = replica.info("replication")
        is_cluster = self._group.kind == "cluster"
        tags = [tag for tag in _TAGS if not is_cluster or self._primary_of(tag) is self._followed(view)]
        return sum(self._missing(replica, tag) for tag in tags)

    def _followed(self, view):
        return self._group.at(view["master_host"], view["master_port"])

    def _missing(self, node, tag):
        with node.client(single_connection_client=True) as connection:
            if self._group.kind == "cluster":
                connection.readonly()
            held = set(connection.smembers(f"{tag}set")) & set(connection.hkeys(f"{tag}sums"))
        return len(self._acknowledged[tag] - set(map(int, held)))

    def _write(self):
        connections = {}
        for number, tag in enumerate(itertools.cycle(_TAGS)):
            if self._stopping.wait(0.01):
                return
            try:
                if tag not in connections:
                    connections[tag] = self._primary_of(tag).client(**self._login)
                connections[tag].sadd(f"{tag}set", number)
                connections[tag].hincrbyfloat(f"{tag}sums", number, 0.5)
                self._acknowledged[tag].add(number)
            except (redis.RedisError, LookupError, StopIteration):
                connections.pop(tag, None)
                self._stopping.wait(0.05)

    def _primary_of(self, tag):
        group = self._group
        for node in group.sentinels or [*group.servers, *filter(None, [group.spare] * (group.kind == "cluster"))]:
            connection = node.observer
            with suppress(redis.RedisError):
                if group.sentinels:
                    address, port = connection.sentinel_get_master_addr_by_name(SERVICE, return_responses=True)
                    return group.at(address.decode(), port)
                if group.kind == "plain" and connection.info("replication")["role"] == "master":
                    return node
                if group.kind == "cluster" and _serves(connection, key_slot(tag.encode())):
                    return node
        raise LookupError(f"no server takes the writes of {tag}")


def _serves(connection, slot):
    (own,) = (node for node in connection.execute_command("CLUSTER NODES").values() if "myself" in node["flags"])
    return "master" in own["flags"] and any(int(span[0]) <= slot <= int(span[-1]) for span in own["slots"])
