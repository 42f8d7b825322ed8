"""Where the servers of a set-up listen, and how the link from remedis to some of them goes dark.

While a link is dark nothing passes it, and what was sent arrives afterwards, even if remedis has given up by then.
The application and the servers reach each other all the time.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from remedis.sandbox.servers import wait_until

_CLONE_NEWNET = 0x40000000
_BUS_OFFSET = 10_000
_SUBNET = "10.77.0"
_APPLICATION, _REMEDIS = f"{_SUBNET}.1", f"{_SUBNET}.2"
_PATH = os.environ["PATH"] + os.pathsep + "/usr/sbin"
_connect = socket.socket.connect


class Place(NamedTuple):
    """Where one server runs."""

    address: str
    port: int
    second_port: int
    launcher: tuple = ()  # runs a command on its machine


def settle_in(home, routing):
    """Give the process of remedis a home folder, for known_hosts, and its way to the servers."""
    os.environ["HOME"] = str(home)
    routing()


class Loopback(ExitStack):
    """Servers on the loopback, each behind a relay that only remedis goes through."""

    has_machines = False

    def __init__(self, sandbox):
        super().__init__()
        self._sandbox = sandbox
        self._relays = {}  # by their own port

    def new_place(self):
        place = Place("127.0.0.1", self._sandbox.free_port(), self._sandbox.free_port())
        for port in (place.port, place.second_port):
            relay = self.enter_context(_Relay(port))
            self._relays[relay.port] = relay
        return place

    def forwarded_port(self, port):
        """Return another port that leads to this one, as a port-forward does."""
        return next(relay.port for relay in self._relays.values() if relay.target == port)

    def routing(self):
        """Return a function that sends the connections of the process which calls it through the relays."""
        return partial(_take_detours, {relay.target: port for port, relay in self._relays.items()})

    def darken(self, peer, seconds):
        """Darken the link to the server at the other end of a connection, or with None to all."""
        for port, relay in self._relays.items():
            if peer is None or peer[1] == port:
                relay.dark_until = time.monotonic() + seconds

    def await_light(self):
        time.sleep(max(0, *(relay.dark_until - time.monotonic() + 0.1 for relay in self._relays.values())))


def _take_detours(detours):
    def connect(connection, address):
        is_ours = isinstance(address, tuple) and address[1] in detours
        _connect(connection, ("127.0.0.1", detours[address[1]]) if is_ours else address)

    socket.socket.connect = connect


class Partitioned(ExitStack):
    """Servers on the loopback that can be hidden from remedis, and with `can_part` be parted from each other.

    Parting takes a network namespace of our own. There each server runs in the Unix group that has the number of its
    port, by which nftables knows its packets.
    """

    has_machines = False

    def __init__(self, sandbox, *, can_part):
        super().__init__()
        self.can_part = can_part
        self._sandbox = sandbox
        self._detours = {}

    def new_place(self):
        port = self._sandbox.free_port()
        launcher = ("setpriv", "--regid", str(port), "--clear-groups", "--pdeathsig", "KILL") if self.can_part else ()
        return Place("127.0.0.1", port, 0, launcher)

    def routing(self):
        return partial(_take_detours, self._detours)

    def hide(self, place, *, is_silent):
        """Lead remedis to a port that never answers, or to one that refuses the connection."""
        self._detours[place.port] = port = self._sandbox.free_port()
        if is_silent:
            self.enter_context(socket.create_server(("127.0.0.1", port)))

    def part(self, some, others):
        """Drop what each side sends to the ports of the other, those of the cluster bus among them."""
        table, rules = f"table ip parted_{time.monotonic_ns()}", ""
        for senders, receivers in ((some, others), (others, some)) if some else ():
            groups = ", ".join(str(place.port) for place in senders)
            ports = ", ".join(f"{place.port}, {place.port + _BUS_OFFSET}" for place in receivers)
            rules += f"meta skgid {{ {groups} }} tcp dport {{ {ports} }} drop; "
        _nft(f"{table} {{ chain c {{ type filter hook output priority 0; {rules}}}; }}")
        self.callback(_nft, f"delete {table}")


class _Relay:
    def __init__(self, target):
        self.target, self.dark_until = target, 0.0
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._sockets[0].accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(max(0, self.dark_until - time.monotonic()))
                sink.sendall(data)
        time.sleep(max(0, self.dark_until - time.monotonic()))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def why_no_namespaces():
    """Return why this machine or user cannot run servers in network namespaces, or an empty text."""
    if missing := [
        name for name in ("unshare", "nsenter", "setpriv", "ip", "nft", "sshd") if not shutil.which(name, path=_PATH)
    ]:
        return f"{', '.join(missing)} is not on PATH"
    return "no right to make a network namespace" if subprocess.run(["unshare", "--net", "true"]).returncode else ""


def enter_own_network():
    """Move this process into a new network namespace with a bridge. Raises OSError without the right to."""
    os.environ["PATH"] = _PATH
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _ip("link set lo up", "link add lan type bridge", "link set lan up")
    _ip(*(f"addr add {address}/24 dev lan" for address in (_APPLICATION, _REMEDIS)))


class Namespaces(ExitStack):
    """Each server in a network namespace of its own, on port 6379. nftables drops the packets of a dark link."""

    has_machines = True

    def __init__(self, _sandbox):
        super().__init__()
        self._places = []
        self._timers = []
        self.callback(self.await_light)

    def new_place(self):
        holder = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "sleep", "infinity"])
        self.callback(holder.wait)
        self.callback(holder.kill)
        own = os.readlink("/proc/thread-self/ns/net")  # noqa: PTH115
        wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != own, "the namespace exists")  # noqa: PTH115
        launcher, link = ("nsenter", "--net", "--target", str(holder.pid)), f"v{holder.pid}"
        address = f"{_SUBNET}.{len(self._places) + 10}"
        _ip(f"link add {link} type veth peer name eth0 netns {holder.pid}", f"link set {link} master lan up")
        self.callback(_ip, f"link del {link}", "neigh flush dev lan")
        _ip("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up", launcher=launcher)
        self._places.append(Place(address, 6379, 6380, launcher))
        return self._places[-1]

    def routing(self):
        return _use_own_address

    def darken(self, peer, seconds):
        places = [place for place in self._places if peer is None or peer[0] == place.address]
        for place in places:
            _nft(
                f"table ip dark {{ chain c {{ type filter hook input priority 0; ip saddr {_REMEDIS} drop; }}; }}",
                place,
            )
        self._timers.append(threading.Timer(seconds, lambda: [_nft("delete table ip dark", each) for each in places]))
        self._timers[-1].start()

    def await_light(self):
        while self._timers:
            self._timers.pop().join()


def _use_own_address():
    def connect(connection, address):
        if isinstance(address, tuple) and address[0].startswith(_SUBNET):
            connection.bind((_REMEDIS, 0))
        _connect(connection, address)

    socket.socket.connect = connect


def _nft(rules, place=None):
    subprocess.run([*(place.launcher if place else ()), "nft", "-f", "-"], input=rules, text=True, check=True)


def _ip(*commands, launcher=()):
    subprocess.run([*launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
