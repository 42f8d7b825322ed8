"""One run at a time on a keyspace, across machines.

The lock is a subscription: it writes nothing and ends with its process. Redis 8.8 takes no subscriber
over maxmemory, and there the name of a connection stands in until there is room.
"""

import os
import random
import re
import select
import time
from collections.abc import Sequence

from remedis.core.errors import CommandError, Failure
from remedis.core.results import Finding
from remedis.server.connection import ReadOnlyServer
from remedis.server.link import Link
from remedis.server.protocol import Argument, ErrorReply, pack
from remedis.server.refusals import explain

_TRIES = 6
_ASK_EVERY = 1.0  # seconds


class LockTaken(Failure):
    """Another run holds the lock."""


class Lock:
    """One task's lock on all primaries of a keyspace."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._channel = f"remedis:lock:{name}"
        self._token = os.urandom(8).hex()
        # A server can go on counting a subscription that we have lost. This channel tells ours from a rival's.
        self._own_channel = f"remedis:run:{self._token}"
        self._by_name: list[Link] = []
        self._subscribers: dict[ReadOnlyServer, Link] = {}  # by the job's own connection to each primary
        self._asked_at = 0.0

    def acquire(self, primaries: Sequence[ReadOnlyServer]) -> Finding | None:
        """Take the lock, or take it again after a fault. Returns a warning where it cannot be had."""
        for _ in range(_TRIES):
            self.release()
            try:
                # Each node counts only its own subscribers, and any node can fail over.
                if all(self._alone_on(primary) for primary in primaries):
                    return None
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                self.release()
                return Finding(
                    "no-lock",
                    "warning",
                    self._channel,
                    "cannot tell whether another run is at work here: "
                    "this user needs SUBSCRIBE, PUBSUB and the channels remedis:*, and CLIENT on a full server",
                )
            self.release()
            time.sleep(random.uniform(0.02, 0.2))  # two runs that start together see each other
        raise LockTaken(
            f"another remedis run ({self._name}) is at work on this keyspace. Wait for it, or stop it; "
            "`CLIENT LIST` shows where it runs."
        )

    def is_held(self) -> bool:
        """False once a connection of the lock has been closed, as by CLIENT KILL, or a server has lost it."""
        # Runs that find room look only for subscribers, so subscribe as soon as a full server lets us.
        for holder in list(self._by_name):
            try:
                if self._subscribe(holder):
                    self._by_name.remove(holder)
            except Failure:
                return False
        # Nothing is ever published on our channels, so a readable socket is a closed one.
        sockets = select.poll()
        for holder in self._subscribers.values():
            sockets.register(holder.wire().socket, select.POLLIN)
        if sockets.poll(0):
            return False
        if time.monotonic() - self._asked_at < _ASK_EVERY:
            return True
        self._asked_at = time.monotonic()
        subscribed = (primary for primary, holder in self._subscribers.items() if holder not in self._by_name)
        return all(primary.call("PUBSUB", "NUMSUB", self._own_channel)[1] for primary in subscribed)

    def release(self) -> None:
        self._by_name.clear()
        while self._subscribers:
            self._subscribers.popitem()[1].close()

    def close(self) -> None:
        self.release()

    def _alone_on(self, primary: ReadOnlyServer) -> bool:
        holder = self._subscribers[primary] = Link(primary.endpoint, primary.session)
        if not self._subscribe(holder):
            self._by_name.append(holder)
            prefix, own = f"{self._channel}:".encode(), self._token.encode()
            _send(holder, "CLIENT", "SETNAME", prefix + own)
            clients = primary.call("CLIENT", "LIST", "TYPE", "normal")
            if set(re.findall(rb" name=%b(\w+) " % re.escape(prefix), clients)) - {own}:
                return False
        _, everyone, _, ours = primary.call("PUBSUB", "NUMSUB", self._channel, self._own_channel)
        return bool(everyone == ours)

    def _subscribe(self, holder: Link) -> bool:
        try:
            _send(holder, "SUBSCRIBE", self._channel, self._own_channel)
            holder.wire().receive(1)  # each channel has a reply of its own
        except CommandError as refusal:
            if refusal.code != "OOM":
                raise
            return False
        return True


def _send(holder: Link, *command: Argument) -> None:
    wire = holder.wire()
    wire.send(pack([command]))
    if isinstance(reply := wire.receive(1)[0], ErrorReply):
        raise explain(reply, holder.endpoint)
