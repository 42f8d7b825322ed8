"""The writes that a replica passes on, read as one of its own replicas would read them. It never asks for a dump."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import hiredis

from remedis.core.errors import Failure, TransientError
from remedis.server.connection import Server
from remedis.server.protocol import pack

# Sentinel remembers for ever each replica that it sees, even on port 0, but it skips one whose port is not valid.
NO_PORT = -1
_MARGIN = 0.25  # of the backlog, which must not be about to drop the offset that we ask for
_ACK_EVERY = 2.0  # seconds
_POLL = 0.2  # seconds
_SHUTTING_DOWN = "shutdown_in_milliseconds"  # in INFO server


class StreamPosition(NamedTuple):
    """How many bytes of one history of writes have been read."""

    replication_id: str
    offset: int


class NoStream(Failure):
    """This server cannot give its stream without a full synchronisation."""


def head_of(replication: Mapping[str, str]) -> StreamPosition:
    """Return a server's current replication id and offset, from its INFO replication."""
    return StreamPosition(replication["master_replid"], int(replication["master_repl_offset"]))


def can_continue(replication: Mapping[str, str], position: StreamPosition) -> bool:
    """Return whether, by INFO replication, PSYNC can safely resume from this position without a full sync.

    A position that the backlog is close to dropping gives False, since a full sync makes the server fork.
    """
    if replication.get("repl_backlog_active") != "1":
        return False
    inherited = position.replication_id == replication.get("master_replid2")
    if inherited and position.offset >= int(replication["second_repl_offset"]):
        return False
    if not inherited and position.replication_id != replication["master_replid"]:
        return False
    behind = head_of(replication).offset - position.offset
    size = int(replication["repl_backlog_size"])
    return 0 <= behind <= min(int(replication["repl_backlog_histlen"]), size * (1 - _MARGIN))


class _ShutdownWatch:
    """Asks a server whether it is shutting down, without waiting for the answer.

    From 7.0 on, a server waits up to 10 s for its replicas' offsets at a shutdown, and its stream does not say so.
    """

    def __init__(self, server: Server) -> None:
        """Begin to watch the server. Raise NoStream if it is shutting down already.

        The connection's socket gets a timeout of 1 ms, so that `look` does not block.
        """
        self._address = server.endpoint.address
        if _SHUTTING_DOWN in server.info("server"):
            raise NoStream(f"{self._address} is shutting down")
        self._socket = server.wire().socket
        self._socket.settimeout(0.001)
        self._reader = hiredis.Reader()
        self._asked_at = 0.0
        self._is_answered = True

    def look(self) -> None:
        """Poll INFO without waiting for the reply, and raise TransientError once a reply shows a shutdown.

        It does nothing if it ran in the last 0.2 s. A closed connection raises ConnectionResetError.
        """
        if time.monotonic() - self._asked_at < _POLL:
            return
        self._asked_at = time.monotonic()
        with suppress(TimeoutError):
            if self._is_answered:
                self._socket.sendall(pack([("INFO", "server")]))
                self._is_answered = False
            if not (data := self._socket.recv(2**16)):
                raise ConnectionResetError
            self._reader.feed(data)
        if (reply := self._reader.gets()) is not False:
            self._is_answered = True
            if isinstance(reply, bytes) and _SHUTTING_DOWN.encode() in reply:
                raise TransientError(f"{self._address} is shutting down")


class ReplicationStream:
    """A connection that has sent PSYNC. One thread at a time may read it."""

    def __init__(self, replica: Server, second: Server, position: StreamPosition) -> None:
        """Send PSYNC to a replica, to read on from `position`. Raise NoStream if it cannot do so, or is a primary.

        `second` is another connection to it, which watches for a shutdown. Closing the stream closes both.
        """
        self._replica = replica
        self._second = second
        self._shutdown = _ShutdownWatch(second)
        self._reader = hiredis.Reader()
        self._acknowledged_at = 0.0
        wire = replica.wire()
        replica.pipeline([("REPLCONF", "listening-port", NO_PORT), ("REPLCONF", "capa", "psync2")])
        replication = replica.info("replication")
        if replication["role"] == "master" or not can_continue(replication, position):
            raise NoStream(f"{replica.endpoint.address} has no backlog to go on from")
        self._socket = wire.socket
        wire.send(pack([("PSYNC", position.replication_id, position.offset + 1)]))
        self.position = position._replace(replication_id=self._await_continue() or position.replication_id)
        self._socket.settimeout(_POLL)

    def read(self) -> list[list[bytes]]:
        """Return the commands that have arrived, or [] after a short wait, and move `position` past them.

        Raise TransientError if the connection ends or the server is shutting down.
        Every two seconds it also sends REPLCONF ACK 0, which keeps the link alive.
        """
        try:
            self._shutdown.look()
            if time.monotonic() - self._acknowledged_at > _ACK_EVERY:
                # Offset 0 keeps the link alive, and can never pass for a replica that has the data.
                self._socket.sendall(pack([("REPLCONF", "ACK", 0)]))
                self._acknowledged_at = time.monotonic()
            if not (data := self._socket.recv(2**18)):
                raise ConnectionResetError
        except TimeoutError:
            return []
        except OSError:
            raise TransientError(f"{self._replica.endpoint.address} has ended its stream") from None
        self._reader.feed(data)
        commands = list(iter(self._reader.gets, False))
        # Only whole commands count, and a server sends each in the one form that we would.
        self.position = self.position._replace(offset=self.position.offset + len(pack(map(tuple, commands))))
        return commands

    def close(self) -> None:
        """Close the stream's connection, and the one that watches for a shutdown."""
        self._replica.close()
        self._second.close()

    def _await_continue(self) -> str:
        """Read the reply to PSYNC, and return its replication id or ''. Close and raise NoStream unless +CONTINUE."""
        line = b""
        try:
            while not line.endswith(b"\r\n") and (byte := self._socket.recv(1)):  # what follows it is the stream
                line += byte
        except OSError:
            line = b""
        answer, _, replication_id = line.decode(errors="replace").strip().partition(" ")
        if answer != "+CONTINUE":
            self.close()
            raise NoStream(f"{self._replica.endpoint.address} answers PSYNC with {answer.lstrip('+-') or 'nothing'}")
        return replication_id
