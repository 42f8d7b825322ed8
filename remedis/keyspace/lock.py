"""One run at a time on a keyspace, across machines.

The lock is a subscription: it writes nothing and ends with its connection. Redis 8.8 takes no subscriber
over maxmemory, and there the name of the connection stands in until there is room.

A connection can outlive its run, as when sshd keeps a dead tunnel open. So a run renews its lock, and a rival
closes one that has been idle for too long. By then its holder has stopped writing, if it is alive at all.
"""

import os
import random
import re
import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import printable
from remedis.core.units import format_duration
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.link import Link
from remedis.server.protocol import Argument, ErrorReply, pack
from remedis.server.refusals import explain
from remedis.state.folder import State

LAPSES_AFTER = 60.0  # seconds without a renewal, by the server's clock
_RENEW_AFTER = 1 / 6  # of that time
_GIVE_UP_AFTER = 3 / 4  # of that time, by our own clock
_TRIES = 6
_ASK_EVERY = 1.0  # seconds
_LIST_EVERY = 10.0  # seconds
_MOST_SUBSCRIBERS = 5000  # CLIENT LIST holds the server for about 2 µs for each
_SHARED_BY = {"rebalance": "rebalance, or a change of roles"}  # the locks that several tasks take


class LockTaken(Failure):
    """Another run holds the lock."""


class Lock:
    """One task's lock on all primaries of a keyspace."""

    def __init__(self, name: str) -> None:
        """Prepare the lock `name`, with a random token that tells this run from others. `acquire` takes it."""
        self._name = name
        self._channel = f"remedis:lock:{name}"
        self._token = os.urandom(8).hex()
        # A server can go on counting a subscription that we have lost. This channel tells ours from a rival's.
        self._own_channel = f"remedis:run:{self._token}"
        self._leases: dict[ReadOnlyServer, _Lease] = {}  # by the job's own connection to each primary
        self._rivals: list[_Rival] = []  # as last seen
        self._listed_at: dict[ReadOnlyServer, float] = {}
        self._asked_at = 0.0

    def acquire(self, primaries: Sequence[ReadOnlyServer]) -> Finding | None:
        """Take the lock on every primary, releasing any earlier hold. Raise LockTaken if another run has it.

        Return None on success. If the server forbids the commands that it needs, hold no lock and return a warning.
        It tries six times, with short random pauses, and kills the connection of a run whose lock has lapsed.
        """
        for _ in range(_TRIES):
            self.release()
            try:
                # Each node counts only its own subscribers, and any node can fail over.
                for primary in primaries:
                    if not self._take_on(primary):
                        break
                else:
                    return None
            except CommandError as refusal:
                if not refusal.forbidden:
                    raise
                self.release()
                return Finding(
                    "no-lock",
                    "warning",
                    primary.endpoint.address,
                    "cannot tell whether another run is at work here: "
                    "this user needs SUBSCRIBE, PUBSUB and the channels remedis:*, and CLIENT on a full server",
                )
            self.release()
            time.sleep(random.uniform(0.02, 0.2))  # two runs that start together see each other
        unnamed = ". Wait for it, or stop it; `CLIENT LIST TYPE pubsub` shows where it runs."
        holder = f": {self._rivals[0].describe()}" if self._rivals else unnamed
        tasks = _SHARED_BY.get(self._name, self._name)
        raise LockTaken(f"another remedis run ({tasks}) is at work on this keyspace{holder}")

    def is_held(self) -> bool:
        """Return whether the lock still holds: it has not lapsed, and no server has lost its connection.

        It is also True if no lock was taken, as where the server forbids it.
        At most once a second, it also asks the servers whether they still count our subscription.
        """
        if not all(lease.is_open() for lease in self._leases.values()):
            return False
        period = max([_ASK_EVERY, *(primary.link.poll_period for primary in self._leases)])
        if time.monotonic() - self._asked_at < period:
            return True
        self._asked_at = time.monotonic()
        subscribed = (primary for primary, lease in self._leases.items() if lease.is_subscribed)
        return all(primary.call("PUBSUB", "NUMSUB", self._own_channel)[1] for primary in subscribed)

    def release(self) -> None:
        """Give up the lock on all primaries, by closing its connections."""
        while self._leases:
            self._leases.popitem()[1].close()

    def close(self) -> None:
        """Release the lock."""
        self.release()

    def _take_on(self, primary: ReadOnlyServer) -> bool:
        """Open a connection that holds the lock on this primary, and return whether no other run holds it there.

        If another does, but has let its lock lapse, kill its connection and look again.
        """
        lease = self._leases[primary] = _Lease(primary, (self._channel, self._own_channel))
        holder = _as_word(f" process {os.getpid()} of {State(None).who}")
        lease.begin(f"{self._channel}:{self._token}{holder}")
        return self._is_alone_on(primary) or (self._close_lapsed(primary) and self._is_alone_on(primary))

    def _is_alone_on(self, primary: ReadOnlyServer) -> bool:
        """Return whether no other run holds this lock on the primary, or is trying to take it.

        It counts subscribers with PUBSUB NUMSUB. If we could not subscribe, it also searches CLIENT LIST by name.
        """
        if not self._leases[primary].is_subscribed and self._rivals_on(primary, "normal"):
            return False
        _, everyone, _, ours = primary.call("PUBSUB", "NUMSUB", self._channel, self._own_channel)
        return bool(everyone == ours)

    def _close_lapsed(self, primary: ReadOnlyServer) -> bool:
        """Kill the connections of other runs whose hold on this lock has lapsed, and return whether there were any.

        Also note the other holders, for the error message.
        Return False if this primary was checked in the last ten seconds, or if CLIENT LIST or KILL is refused.
        """
        if primary in self._listed_at and time.monotonic() - self._listed_at[primary] < _LIST_EVERY:
            return False
        self._listed_at[primary] = time.monotonic()
        self._rivals = []
        with suppress(CommandError):  # this user may not list or close connections
            clients = primary.info("clients")
            if int(clients.get("pubsub_clients", clients.get("connected_clients", 0))) <= _MOST_SUBSCRIBERS:
                self._rivals += self._rivals_on(primary, "pubsub")
            if not self._leases[primary].is_subscribed:
                self._rivals += self._rivals_on(primary, "normal")
            lapsed = [rival for rival in self._rivals if rival.has_lapsed]
            for rival in lapsed:
                Server(primary.link).call("CLIENT", "KILL", "ID", rival.id)
                self._rivals.remove(rival)
            return bool(lapsed)
        return False

    def _rivals_on(self, primary: ReadOnlyServer, kind: str) -> list["_Rival"]:
        """Return the other runs' connections for this lock, from CLIENT LIST TYPE `kind`: 'pubsub' or 'normal'."""
        clients = primary.call("CLIENT", "LIST", "TYPE", kind).decode(errors="replace")
        line = rf"(?m)^id=(\d+) addr=(\S+) .*? name={re.escape(self._channel)}:([0-9a-f]{{16}})(\w*) .*?\bidle=(\d+)"
        return [
            _Rival(int(client_id), address, _from_word(holder).strip(), int(idle), primary.endpoint.address)
            for client_id, address, token, holder, idle in re.findall(line, clients)
            if token != self._token
        ]


@dataclass(frozen=True)
class _Rival:
    """Another run's connection for the same lock."""

    id: int
    address: str
    holder: str  # empty for an older remedis, which does not renew its lock
    idle: int  # seconds
    server: str

    @property
    def has_lapsed(self) -> bool:
        """Whether its holder has stopped renewing it. An older remedis never renews, so its lock does not lapse."""
        return bool(self.holder) and self.idle >= LAPSES_AFTER

    def describe(self) -> str:
        """Return a message that says which run holds the lock, and what the operator can do about it."""
        who = f"{self.holder or 'an older remedis'}, connected from {self.address}"
        silent = f"{who}. It has been silent for {format_duration(self.idle)}"
        if self.has_lapsed:
            return f"{silent}, and this user may not close it. Run `CLIENT KILL ID {self.id}` on {self.server}."
        if self.holder and self.idle > LAPSES_AFTER * _RENEW_AFTER:
            return f"{silent}. If it stays so, its lock lapses in {format_duration(LAPSES_AFTER - self.idle)}."
        return f"{who}. Wait for it, or stop it."


class _Lease:
    """The connection that holds a lock on one server. A thread renews it, also while the job waits."""

    def __init__(self, primary: ReadOnlyServer, channels: tuple[str, str]) -> None:
        """Connect to the primary, and have the session's writes there refused once the lease has lapsed.

        `channels` are those that `begin` subscribes to: the lock's own, and one that is unique to this run.
        """
        self.is_subscribed = False
        self._channels = channels
        self._link = Link(primary.endpoint, primary.session)
        self._wire = self._link.wire()
        self._renewed_at = time.time()  # the monotonic clock stands still while a laptop sleeps
        self._lost_at: float | None = None
        self._has_refused_a_write = False
        self._in_use = threading.Lock()
        self._closed = threading.Event()
        self._link.session.write_guards.append(self._guard_write)

    def begin(self, name: str) -> None:
        """Name the connection, subscribe to the lock's channels, and start the thread that renews the lease.

        A server over maxmemory may refuse SUBSCRIBE. The name alone then holds the lock.
        Raise CommandError if the name is refused too, or if SUBSCRIBE is refused for another reason.
        """
        refusal = None
        try:
            self._call("CLIENT", "SETNAME", name)
        except CommandError as error:
            refusal = error
        self._renew()
        if refusal and not self.is_subscribed:
            raise refusal
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def is_open(self) -> bool:
        """Return whether the lease has neither lapsed nor lost its connection.

        If a full server has refused SUBSCRIBE so far, this tries it again.
        """
        if self._lost_at or self._has_lapsed():
            return False
        if not self._in_use.acquire(blocking=False):
            return True  # a renewal is on its way
        try:
            # Runs that find room look only for subscribers, so subscribe as soon as a full server lets us.
            if not self.is_subscribed:
                self._renew()
            # Nothing is ever published on our channels, so a readable socket is a closed one.
            sockets = select.poll()
            sockets.register(self._wire.socket, select.POLLIN)
            return not sockets.poll(0)
        except (Failure, ValueError):  # ValueError: the renewal has closed the socket just now
            return False
        finally:
            self._in_use.release()

    def close(self) -> None:
        """Stop renewing and guarding the session's writes, and close the connection, which releases the lock."""
        self._closed.set()
        self._link.session.write_guards.remove(self._guard_write)
        with suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RDWR)  # which ends a renewal that waits for its reply
        with self._in_use:
            self._link.close()

    def _has_lapsed(self) -> bool:
        """Return whether the lease has gone unrenewed for so long that another run may have killed its connection.

        The time stops counting when a renewal fails, as in a restart, since that loss was not another run's work.
        """
        return (self._lost_at or time.time()) - self._renewed_at > LAPSES_AFTER * _GIVE_UP_AFTER

    def _guard_write(self, link: Link) -> None:
        """Raise if `link` is about to write to the lease's server, and the lease has lapsed.

        The first refusal is a TransientError, so that the runner takes the lock again. Later ones are a Failure.
        """
        if link.run_id == self._link.run_id and self._has_lapsed():
            # After the first refusal the runner takes the task's lock again. It cannot take up a turn in the middle.
            kind = Failure if self._has_refused_a_write else TransientError
            self._has_refused_a_write = True
            raise kind(f"this run was silent for too long, and has lost {self._channels[0]}; run it again")

    def _keep_renewing(self) -> None:
        """Renew the lease at intervals, until it is closed, has lapsed, or a renewal fails.

        A failure is noted in `_lost_at`, after which `is_open` is False.
        """
        while not self._closed.wait(LAPSES_AFTER * _RENEW_AFTER) and not self._has_lapsed():
            with self._in_use:
                try:
                    timeout = self._wire.socket.gettimeout()
                    self._wire.socket.settimeout(None)  # a link that is dark for a while must not cost the lock
                    self._renew()
                    self._wire.socket.settimeout(timeout)
                except (Failure, OSError):
                    self._lost_at = time.time()
                    return

    def _renew(self) -> None:
        """Renew the lease by sending SUBSCRIBE. An OOM refusal renews it too, since that also resets the idle time.

        Success sets `is_subscribed`. The time of the last renewal moves on only if the lease has not lapsed yet.
        """
        sent_at = time.time()
        try:
            self._call("SUBSCRIBE", *self._channels)
            self._wire.receive(1)  # each channel has a reply of its own
            self.is_subscribed = True
        except CommandError as refusal:
            if refusal.code != "OOM":
                raise
        if not self._has_lapsed():  # else a rival's CLIENT KILL may be on its way
            self._renewed_at = sent_at

    def _call(self, *command: Argument) -> None:
        """Send one command on the lease's own connection, and read one reply. Raise if that is an error."""
        self._wire.send(pack([command]))
        if isinstance(reply := self._wire.receive(1)[0], ErrorReply):
            raise explain(reply, self._link.endpoint)


def _as_word(text: str) -> str:
    """Encode text as letters, digits and underscores, for the name of a lock's connection.

    An older remedis does not recognise a name with other characters.
    """
    return "".join(chr(byte) if bytes([byte]).isalnum() else f"_{byte:02x}" for byte in text.encode(errors="replace"))


def _from_word(word: str) -> str:
    """Return the text that `_as_word` has encoded."""
    return printable(unquote(word.replace("_", "%")))
