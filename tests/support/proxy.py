"""A loopback proxy in front of a sandbox server: a slow link, cut connections, and actions at exact moments.

    with Proxy(server, delay=0.02) as proxy:
        proxy.cut_after("LTRIM", at=[3])  # the server runs the third LTRIM, and its reply never comes
        proxy.before("EVAL", lambda: db.rpush("log", "late"))
        remedis("trim", "--url", proxy.url, ...)

A word matches a command that has it as any argument, so "LTRIM" also matches a script that is told to LTRIM.
"""

import queue
import socket
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import hiredis

from remedis.sandbox.servers import HOST

EVERY = range(1, 2**62)


@dataclass
class Rule:
    word: bytes
    at: Container[int]  # which matches, counted from 1
    action: Callable[[], object] | None = None
    cut: Literal["before", "after", "hold", None] = None
    seen: int = 0
    fired: int = 0
    held: list = field(default_factory=list)

    def release(self):
        """Deliver the requests that were held, and wait until the server has run them, unless it has hung up."""
        while self.held:
            link, request, replies = self.held.pop()
            with suppress(OSError):
                link.upstream.sendall(request)
                link.upstream.shutdown(socket.SHUT_WR)
            replies.join()


class Proxy:
    def __init__(self, server, delay=0.0):
        """`delay` is added to each round trip, in seconds. It does not limit throughput."""
        self.delay = delay
        self.down = False  # while set, new connections are dropped
        self._dark_until = 0.0
        self._server = server
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = server.url.replace(f":{server.port}", f":{self.port}")
        self._rules = []
        self._rewrites = []
        self._links = []
        self._errors = []
        self._lock = threading.Lock()
        _spawn(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        for link in self._links:
            _hang_up(*link)
        if self._errors:
            raise self._errors[0]

    def before(self, word, action, at=(1,)):
        """Call `action`, in the proxy's thread, before the command goes on to the server."""
        return self._add(Rule(word.encode(), at, action))

    def cut_before(self, word, at=(1,), then=None):
        """Cut the connection so that the server never gets the command. `then` runs before the client notices."""
        return self._add(Rule(word.encode(), at, then, "before"))

    def cut_after(self, word, at=(1,), then=None):
        """Cut the connection once the server has run the command. `then` runs before the client notices."""
        return self._add(Rule(word.encode(), at, then, "after"))

    def hold(self, word, at=(1,)):
        """Cut the client off, and keep its request. The rule's `release()` delivers it late, on the old connection."""
        return self._add(Rule(word.encode(), at, None, "hold"))

    def darken(self, word, seconds, at=(1,)):
        """Let nothing pass for a while from this command on. All that was sent arrives afterwards, as over TCP."""
        return self.before(word, lambda: self.go_dark(seconds), at)

    def go_dark(self, seconds):
        self._dark_until = time.monotonic() + seconds

    def await_light(self):
        time.sleep(max(0.0, self._dark_until - time.monotonic()))

    def rewrite(self, old, new):
        """Change replies on their way. The two words must have the same length."""
        self._rewrites.append((old, new))

    def strand(self):
        """Cut every connection on the client's side only, as a firewall does that forgets them."""
        for link in list(self._links):
            link.stranded = True
            _hang_up(link.client)

    def _add(self, rule):
        self._rules.append(rule)
        return rule

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self.down:
                        raise ConnectionRefusedError
                    link = _Link(client, socket.create_connection((HOST, self._server.port)))
                except OSError:
                    _hang_up(client)
                    continue
                self._links.append(link)
                _spawn(self._carry_requests, link)

    def _carry_requests(self, link):
        replies = _spawn(self._carry_replies, link)
        reader = hiredis.Reader()
        with suppress(OSError):
            while data := link.client.recv(2**20):
                reader.feed(data)
                packed = []
                while (command := reader.gets()) is not False:
                    for rule in self._due(command):
                        if rule.cut == "hold":
                            link.muted = True
                            packed += map(hiredis.pack_command, map(tuple, [command, *iter(reader.gets, False)]))
                            rule.held.append((link, b"".join(packed), replies))
                            self._act(rule)
                            _hang_up(link.client)
                            return
                        if rule.cut:
                            link.muted = True
                            packed += [hiredis.pack_command(tuple(command))] * (rule.cut == "after")
                            link.upstream.sendall(b"".join(packed))
                            # The server hangs up in turn only when it has run all that it got.
                            link.upstream.shutdown(socket.SHUT_WR)
                            replies.join()
                        self._act(rule)
                        if rule.cut:
                            _hang_up(*link)
                            return
                    packed.append(hiredis.pack_command(tuple(command)))
                self.await_light()
                link.upstream.sendall(b"".join(packed))
        if not link.stranded:
            _hang_up(*link)

    def _carry_replies(self, link):
        line = queue.SimpleQueue()
        _spawn(_deliver, line, link)
        with suppress(OSError):
            while data := link.upstream.recv(2**20):
                for old, new in self._rewrites:
                    data = data.replace(old, new)
                if not link.muted:
                    line.put((time.monotonic() + self.delay, data))
        line.put(None)

    def _due(self, command):
        with self._lock:
            matching = [rule for rule in self._rules if rule.word in command]
            for rule in matching:
                rule.seen += 1
            return [rule for rule in matching if rule.seen in rule.at]

    def _act(self, rule):
        rule.fired += 1
        try:
            if rule.action:
                rule.action()
        except Exception as error:
            self._errors.append(error)


class _Link:
    def __init__(self, client, upstream):
        self.client, self.upstream = client, upstream
        self.muted = self.stranded = False
        for end in self:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __iter__(self):
        return iter((self.client, self.upstream))


def _deliver(line, link):
    with suppress(OSError):
        while item := line.get():
            due, data = item
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            link.client.sendall(data)
    if not link.muted:
        _hang_up(link.client)


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()


def _spawn(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
