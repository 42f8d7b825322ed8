"""A connection on which only the server talks."""

import select
import socket
import ssl

from remedis.core.errors import TransientError
from remedis.server.link import Link
from remedis.server.protocol import Command, ErrorReply, pack
from remedis.server.refusals import explain


class Feed:
    """What a server sends after one command such as MONITOR. Nothing more can be sent to it."""

    def __init__(self, link: Link, command: Command) -> None:
        """Send the command that starts the feed, such as MONITOR, and raise its error if the server refuses it."""
        self._link = link
        wire = link.wire()
        wire.send(pack([command]))
        if isinstance(reply := wire.receive(1)[0], ErrorReply):
            link.close()
            raise explain(reply, link.endpoint)
        self._socket: socket.socket = wire.socket
        self._socket.setblocking(False)

    def fileno(self) -> int:
        """Return the socket's file descriptor, so that `select` can wait on the feed."""
        return self._socket.fileno()

    def wait(self, seconds: float) -> bytes:
        """Wait up to `seconds` for data, and return the raw bytes that have arrived, or b"" if there are none."""
        select.select([self], [], [], seconds)
        return self.read(2**16)

    def read(self, most_bytes: int) -> bytes:
        """Return up to `most_bytes` raw bytes without waiting, or b"". Raise TransientError if the link is lost."""
        try:
            if data := self._socket.recv(most_bytes):
                return data
        except (BlockingIOError, ssl.SSLWantReadError):
            return b""
        except OSError:
            pass
        raise TransientError(f"lost the connection to {self._link.endpoint.address}")

    def close(self) -> None:
        """Close the connection, which ends the feed."""
        self._link.close()
