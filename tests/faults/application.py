"""The application: a client that writes all through a trial, crashes included, and remembers every write."""

import itertools
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import redis
from redis.exceptions import AskError, ClusterDownError, MovedError, ReadOnlyError, TryAgainError

from tests.support.servers import client

_REDIRECTS = 4


@dataclass
class Write:
    """A command that the application sent, and its place in the primary's replication stream."""

    command: tuple
    shard: int  # the index in `stage.primaries`
    sent_at: float
    replication_id: str | None = None  # None if no reply came
    offset: int = 0


class Refused(Exception):
    """No primary would take the command, so it certainly has not run."""


class Client:
    """Sends each command once, to the primary that has its key.

    redis-py's cluster client would send a write again after a lost reply, and does not say which node took it.
    """

    def __init__(self, stage):
        self._stage = stage
        self._connections = {}

    def write(self, *command):
        server, asking = random.choice(self._stage.primaries), False
        for _ in range(_REDIRECTS):
            try:
                return self._send(server, command, asking)
            except AskError as redirect:  # MovedError is one too
                server, asking = self._primary_at(redirect.port), not isinstance(redirect, MovedError)
            except (ClusterDownError, TryAgainError, ReadOnlyError) as error:
                raise Refused(str(error)) from None
        raise Refused("the nodes redirect in a circle")

    def _send(self, server, command, asking):
        primaries = list(self._stage.primaries)
        if server not in primaries:
            raise Refused("it is a primary no longer")
        write = Write(command, primaries.index(server), time.monotonic())
        if server not in self._connections:
            self._connections[server] = client(server)
        pipeline = self._connections[server].pipeline(transaction=False)
        if asking:
            pipeline.execute_command("ASKING")
        pipeline.execute_command(*command).info("replication")
        try:
            *_, reply, replication = pipeline.execute(raise_on_error=False)
        except redis.ConnectionError:
            return write
        if isinstance(reply, redis.ConnectionError):  # LOADING
            raise Refused(str(reply))
        if isinstance(reply, Exception):
            raise reply
        write.replication_id, write.offset = str(replication["master_replid"]), replication["master_repl_offset"]
        return write

    def _primary_at(self, port):
        for server in self._stage.primaries:
            if server.port == port:
                return server
        raise Refused("it is redirected to a node that has died")


class Application(threading.Thread):
    """Sends `next_write(0)`, `next_write(1)` and so on until it is stopped."""

    def __init__(self, stage, next_write):
        super().__init__(daemon=True)
        self.writes = []
        self._client, self._next_write = Client(stage), next_write
        self._stopped, self._error = threading.Event(), None

    def run(self):
        try:
            for number in itertools.count():
                with suppress(Refused):
                    self.writes.append(self._client.write(*self._next_write(number)))
                if self._stopped.wait(0.004):
                    return
        except Exception as error:
            self._error = error

    def stop(self):
        self._stopped.set()
        self.join()
        if self._error:
            raise self._error
