"""remedis in a process of its own, which halts around some of its sends so that a fault can strike just there."""

import faulthandler
import multiprocessing
import os
import re
import resource
import signal
import socket
import ssl
import sys
import threading
import time
import traceback
from contextlib import suppress

from remedis.framework import registry
from tests.faults.partition import Partition
from tests.support.cli import Outcome, remedis

# A command that writes, as an argument or as a quoted word in a script.
_WRITE = re.compile(
    rb"""[\n'"](EXEC|SET|SETSLOT|UNLINK|RENAMENX|[LX]TRIM|[HX]DEL|[SZ]REM\w*|[LR]PUSH|[HSZX]ADD|HSET\w*|PEXPIRE\w*"""
    rb"""|MIGRATE\w*|RESTORE\S*|IMPORT|FAILOVER|REPLICAOF|PAUSE|MEET|FORGET|SETUSER|KILL|FLUSH)[\r'"]"""
)
_FORKS = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = ["remedis.cli.command", "remedis.server.wire", "remedis.inventory.sources", "remedis.inventory.jinja"]
_FORKS.set_forkserver_preload(
    [__name__, *_SLOW_TO_IMPORT, *(registry.load(task).__module__ for task in registry.summaries())]
)
_SENDALL = {kind: kind.sendall for kind in (socket.socket, ssl.SSLSocket)}
_ONE_THREAD = threading.Lock()
_PARTITION = Partition()


class Victim:
    """One run of remedis, as the harness controls it."""

    def __init__(self, words, halt_at, *, writes=True, only=b"", prepare=None, patience=120):
        """`halt_at` holds the numbers of sends, counted from the first write, or from the start if it never writes.

        Only the sends that match the pattern `only` are counted. `prepare` is called in the new process.
        """
        self._patience = patience  # seconds
        self.peer = None  # the address that it was last about to send to
        self._pipe, theirs = _FORKS.Pipe()
        arguments = ([str(word) for word in words], _Link(halt_at, writes, only, theirs), prepare)
        self._process = _FORKS.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._outcome = None

    def halts(self):
        """Wait until it is about to send. False if it has ended first."""
        self._outcome = self._outcome or self._receive()
        return self._outcome is None

    def send(self):
        """Let it send, and halt again before it reads the reply."""
        self._pipe.send(("send", None))
        self._receive()

    def resume(self, order="resume", argument=None):
        """Let it go on, after one of the orders that `_Link` knows."""
        self._pipe.send((order, argument))

    def run_for(self, seconds):
        """Let it go on, past any halt, for this long or until it ends."""
        deadline = time.monotonic() + seconds
        self.resume()
        while (left := deadline - time.monotonic()) > 0 and self._pipe.poll(left) and self.halts():
            self.resume()

    def ends_within(self, seconds):
        return self._pipe.poll(seconds)

    def interrupt(self):
        """Press Ctrl-C, and let it go on to its next safe point."""
        os.kill(self._process.pid, signal.SIGINT)
        self.resume()

    def kill(self):
        self._process.kill()
        self._outcome = self._outcome or Outcome(-9, "", "")

    def outcome(self):
        self._process.join()
        self._pipe.close()
        return self._outcome

    def _receive(self):
        if not self._pipe.poll(self._patience):
            os.kill(self._process.pid, signal.SIGUSR1)
            self._process.join(1)
            self._process.kill()
            raise AssertionError("remedis hangs; its threads' stacks are on standard error")
        message = self._pipe.recv()
        if isinstance(message, Outcome):
            return message
        self.peer = message or self.peer
        return None


class _Link:
    """Stands between remedis and its sockets, inside its process, and carries out the harness's orders.

    cut:  the connection breaks.
    fill: no file can grow beyond the given size.
    hold: the next write stays on the link while its connection breaks. It arrives just before the write after it.
    part: nothing reaches this server for the given number of seconds, and then all of it does.
    """

    def __init__(self, halt_at, writes, only, pipe):
        self._halt_at, self._only, self.pipe = halt_at, only, pipe
        self._sends = 0
        self._counting = not writes
        self._hold_next_write = False
        self._held = None

    def sendall(self, connection, data):
        is_write = bool(_WRITE.search(data))
        self._counting = self._counting or is_write
        if self._counting and re.search(self._only, data):
            with _ONE_THREAD:
                self._sends += 1
                if self._sends - 1 in self._halt_at and self._halt(connection, data):
                    return
        if _PARTITION.holds_back(connection, data):
            return
        if is_write:
            self.deliver_held_write()
        if is_write and self._hold_next_write:
            self._hold(connection, data)
        else:
            _sendall(connection, data)

    def deliver_held_write(self):
        held, self._held = self._held, None
        if held:
            connection, data = held
            with connection, suppress(OSError):
                connection.settimeout(5)
                _sendall(connection, data)
                connection.recv(1)  # the server has run it, or has closed the connection

    def _halt(self, connection, data):
        """Wait for an order. True if the data has been sent meanwhile."""
        self.pipe.send(_peer_of(connection))
        order, argument = self.pipe.recv()
        sent = order == "send"
        if sent:
            with suppress(OSError):
                if not _PARTITION.holds_back(connection, data):
                    _sendall(connection, data)
            self.pipe.send(None)
            order, argument = self.pipe.recv()
        if order == "cut":
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, as a network would
        elif order == "fill":
            resource.setrlimit(resource.RLIMIT_FSIZE, (argument, resource.RLIM_INFINITY))
        elif order == "hold":
            self._hold_next_write = True
        elif order == "part":
            _PARTITION.begin(_peer_of(connection), argument)
        return sent

    def _hold(self, connection, data):
        """Keep the server's side of the connection open, and leave remedis a socket whose peer has gone."""
        self._hold_next_write = False
        self._held = connection.dup(), bytes(data)
        broken, peer = socket.socketpair()
        with broken, peer:
            os.dup2(broken.fileno(), connection.fileno())


def _sendall(connection, data):
    _SENDALL[type(connection)](connection, data)


def _peer_of(connection):
    with suppress(OSError):
        return connection.getpeername()


def _run(words, link, prepare):
    faulthandler.register(signal.SIGUSR1, sys.__stderr__)
    for kind in _SENDALL:
        kind.sendall = lambda connection, data: link.sendall(connection, data)
    socket.socket.shutdown = lambda connection, how: _PARTITION.shutdown(connection, how)
    if prepare:
        prepare()
    try:
        outcome = remedis(*words)
    except BaseException:
        outcome = Outcome(os.EX_SOFTWARE, "", traceback.format_exc(-6))
    _PARTITION.await_end()
    link.deliver_held_write()
    link.pipe.send(outcome)
