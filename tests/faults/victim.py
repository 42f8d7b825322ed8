"""remedis in a process of its own, which halts around some of its sends so that a fault can strike just there."""

import itertools
import multiprocessing
import os
import re
import resource
import socket
import threading
import traceback
from contextlib import suppress

from remedis import operations
from tests.support.cli import Outcome, remedis

_WRITE = re.compile(
    rb"\r\n(EVAL|EXEC|SET|SETSLOT|UNLINK|[LX]TRIM|[HX]DEL|[SZ]REM\w*|[LR]PUSH|[SZX]ADD|HSETNX|PEXPIRE|MIGRATE\w*|IMPORT)\r\n"
)
_PATIENCE = 180
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, *(f"remedis.operations.{task}" for task in operations.CATALOG)])


class Victim:
    def __init__(self, words, halt_at):
        """`halt_at` holds the numbers of sends, counted from the first write."""
        self._pipe, theirs = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_run, args=([str(word) for word in words], halt_at, theirs), daemon=True)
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

    def resume(self, order=None, argument=None):
        self._pipe.send((order or "resume", argument))

    def kill(self):
        self._process.kill()
        self._outcome = Outcome(-9, "", "")

    def outcome(self):
        self._process.join()
        self._pipe.close()
        return self._outcome

    def _receive(self):
        if not self._pipe.poll(_PATIENCE):
            self._process.kill()
            raise AssertionError("remedis hangs")
        return self._pipe.recv()


def _run(words, halt_at, pipe):
    sendall, sends, writing = socket.socket.sendall, itertools.count(), False
    one_thread = threading.Lock()

    def halting_sendall(connection, data):
        nonlocal writing
        writing = writing or bool(_WRITE.search(data))
        if not writing or next(sends) not in halt_at:
            return sendall(connection, data)
        with one_thread:
            return halt(connection, data)

    def halt(connection, data):
        pipe.send(None)
        order, argument = pipe.recv()
        if sent := order == "send":
            with suppress(OSError):
                sendall(connection, data)
            pipe.send(None)
            order, argument = pipe.recv()
        if order == "cut":
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        elif order == "fill":
            resource.setrlimit(resource.RLIMIT_FSIZE, (argument, resource.RLIM_INFINITY))
        return None if sent else sendall(connection, data)

    socket.socket.sendall = halting_sendall
    try:
        pipe.send(remedis(*words))
    except BaseException:
        pipe.send(Outcome(os.EX_SOFTWARE, "", traceback.format_exc(-6)))
