"""Counting the bytes that remedis sends and receives in this process, on every socket, so on a cluster's nodes too."""

import socket
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from tests.support.scenarios import LARGE, LARGE_KEY


@dataclass(order=True)
class Transfer:
    """The bytes that went one way on a connection before any went the other way."""

    size: int = 0
    request: bytes = field(default=b"", compare=False)  # its two ends, to name it in a failure


class Meter:
    """Keeps the largest request and the largest reply. A pipeline counts as one."""

    def __init__(self):
        self.largest_request, self.largest_reply = Transfer(), Transfer()
        self._requests, self._replies = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()

    def sent(self, connection, data):
        data = bytes(data)
        request = self._requests.setdefault(connection, Transfer(0, data[:100] + b" ... " + data[-100:]))
        request.size += len(data)
        if b"\nMIGRATE\r" in data:  # it makes the server send the values
            request.size += data.count(LARGE_KEY) * LARGE
        self._replies[connection] = Transfer(0, request.request)
        self.largest_request = max(self.largest_request, request)

    def received(self, connection, size):
        self._requests.pop(connection, None)
        reply = self._replies.setdefault(connection, Transfer())
        reply.size += size
        self.largest_reply = max(self.largest_reply, reply)


@contextmanager
def metered():
    meter = Meter()
    real_sendall, real_recv, real_recv_into = socket.socket.sendall, socket.socket.recv, socket.socket.recv_into

    def sendall(connection, data):
        meter.sent(connection, data)
        real_sendall(connection, data)

    def recv(connection, *arguments):
        data = real_recv(connection, *arguments)
        meter.received(connection, len(data))
        return data

    def recv_into(connection, *arguments):
        size = real_recv_into(connection, *arguments)
        meter.received(connection, size)
        return size

    with patch.multiple(socket.socket, sendall=sendall, recv=recv, recv_into=recv_into):
        yield meter
