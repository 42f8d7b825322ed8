"""A link to one server that goes dark, inside remedis's process. What was sent meanwhile arrives afterwards."""

import socket
import threading
from contextlib import suppress

_SENDALL = socket.socket.sendall
_SHUTDOWN = socket.socket.shutdown
_PATIENCE = 0.5  # seconds; remedis would wait 10 for a reply, which would make every trial slow


class Partition:
    """Holds back what any connection sends to one address, old or new, and its closing too."""

    def __init__(self):
        self._lock = threading.Lock()
        self._peer = None
        self._timer = None
        self._held = {}  # by remedis's socket: our copy of it, its timeout, and the data

    def begin(self, peer, seconds):
        """Go dark, unless a link is dark already."""
        with self._lock:
            if peer and not self._peer:
                self._peer = peer
                self._timer = threading.Timer(seconds, self._end)
                self._timer.start()

    def holds_back(self, connection, data):
        """Keep the data if its link is dark, and return whether it is."""
        with self._lock, suppress(OSError):
            if self._peer and connection.getpeername() == self._peer:
                if connection not in self._held:
                    self._held[connection] = connection.dup(), connection.gettimeout(), bytearray()
                    connection.settimeout(_PATIENCE)
                self._held[connection][-1].extend(data)
                return True
        return False

    def shutdown(self, connection, how):
        """Shut a socket down, unless that would overtake what it has sent. It then ends when remedis closes it."""
        if connection not in self._held:
            _SHUTDOWN(connection, how)

    def await_end(self):
        if self._timer:
            self._timer.join()

    def _end(self):
        with self._lock:
            for connection, (copy, timeout, data) in self._held.items():
                with suppress(OSError):
                    connection.settimeout(timeout)
                with copy, suppress(OSError):
                    _SENDALL(copy, data)
                    if connection.fileno() < 0:
                        copy.recv(1)  # the server has run it, or has closed the connection
            self._held.clear()
            self._peer = None
