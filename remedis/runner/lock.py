"""One run at a time on a keyspace, across machines.

The lock is a subscription: it writes nothing, works on a full server, and ends with its process.
"""

import random
import time

from remedis.errors import Failure, Refused
from remedis.fleet.keyspace import Keyspace
from remedis.results import Finding
from remedis.server.connection import Server
from remedis.server.refusals import explain
from remedis.server.wire import ErrorReply, pack

_TRIES = 6


class Lock:
    def __init__(self, name: str) -> None:
        self._name = name
        self._channel = f"remedis:lock:{name}"
        self._subscribers: list[Server] = []

    def acquire(self, keyspace: Keyspace) -> Finding | None:
        """Take the lock, or take it again after a fault. Returns a warning where it cannot be had."""
        for _ in range(_TRIES):
            self.release()
            try:
                # Each node counts only its own subscribers, and any node can fail over.
                if all(self._alone_on(primary) for primary in keyspace.primaries):
                    return None
            except Refused as refusal:
                if not refusal.forbidden:
                    raise
                self.release()
                return Finding(
                    "no-lock",
                    "warning",
                    self._channel,
                    "cannot tell whether another run is at work here: "
                    "this user needs SUBSCRIBE, PUBSUB and the channels remedis:*",
                )
            self.release()
            time.sleep(random.uniform(0.02, 0.2))  # two runs that start together see each other
        raise Failure(
            f"another remedis run ({self._name}) is at work on this keyspace. Wait for it, or stop it; "
            "`CLIENT LIST TYPE pubsub` shows where it runs."
        )

    def release(self) -> None:
        while self._subscribers:
            self._subscribers.pop().close()

    def _alone_on(self, primary: Server) -> bool:
        self._subscribers.append(subscriber := Server(primary.endpoint, primary.session))
        wire = subscriber.wire()
        wire.send(pack([("SUBSCRIBE", self._channel)]))
        if isinstance(reply := wire.receive(1)[0], ErrorReply):
            raise explain(reply, primary.endpoint)
        return bool(primary.call("PUBSUB", "NUMSUB", self._channel)[1] == 1)
