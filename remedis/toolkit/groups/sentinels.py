"""One Sentinel, and what it believes of one service."""

import re
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from remedis.core.errors import TransientError
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host, is_port
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict

HELLO_CHANNEL = "__sentinel__:hello"
_HELLO_PERIOD = 2.3  # seconds; each Sentinel speaks every two
_MISSED_PINGS = 3000  # milliseconds; it sends one each second
_HELLO = re.compile(rb"\r\n([^,\r\n]+),(\d+),[0-9a-f]{40},\d+,([^,\r\n]+),")
_WATCHED = re.compile(r"name=([^,]+),status=\w+,address=([^,]+)")  # a line of INFO sentinel

# What a Sentinel says of one server, or of another Sentinel.
Entry = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Sentinel:
    """One Sentinel at one moment. Without a `connection`, it did not answer."""

    host: Host
    connection: ReadOnlyServer | None = None
    info: Mapping[str, str] = field(default_factory=dict)  # INFO sentinel
    primary: Entry = field(default_factory=dict)
    replicas: list[Entry] = field(default_factory=list)
    others: list[Entry] = field(default_factory=list)
    refusal: str = ""  # where it answers, and will not tell of the service

    @classmethod
    def read(cls, host: Host, server: ReadOnlyServer) -> "Sentinel":
        """Ask a Sentinel for its service's primary, replicas and other Sentinels, and return what it says."""
        asked = [("SENTINEL", what, host.sentinel_service or "") for what in ("MASTER", "SLAVES", "SENTINELS")]
        primary, replicas, others = server.pipeline(asked)
        entries: list[list[Entry]] = [list(map(as_dict, listed)) for listed in (replicas, others)]
        return cls(host, server, server.info("sentinel"), as_dict(primary), entries[0], entries[1])

    @property
    def name(self) -> str:
        """The name of the Sentinel's host."""
        return self.host.name

    @property
    def server(self) -> ReadOnlyServer:
        """The connection to it. Raises TransientError if it did not answer."""
        if not self.connection:
            raise TransientError(f"{self.name} does not answer")
        return self.connection

    @cached_property
    def id(self) -> str | None:
        """What the other Sentinels list as its run id. Redis 6.0 does not tell."""
        (reply,) = self.server.pipeline([("SENTINEL", "MYID")], allow=("ERR", "NOPERM"))
        return reply.decode() if type(reply) is bytes else None

    @property
    def service(self) -> str:
        """The name under which it watches the group: its host's redis_sentinel_master."""
        return self.host.sentinel_service or ""

    @property
    def services(self) -> set[str]:
        """The names under which it watches this primary."""
        watched = {found[1]: found[2] for line in self.info.values() if (found := _WATCHED.match(line))}
        return {self.service, *(name for name, address in watched.items() if address == watched.get(self.service))}

    @property
    def is_failing_over(self) -> bool:
        """Whether it has a failover of its service's primary in progress."""
        return b"failover_in_progress" in self.primary.get("flags", b"")

    @property
    def candidates(self) -> list[Entry]:
        """Its entries of the replicas that it could promote now: they are up, and their priority is not 0."""
        reachable = (entry for entry in self.replicas if entry["flags"] == b"slave" and is_port(int(entry["port"])))
        return [entry for entry in reachable if int(entry["slave-priority"])]

    @property
    def unlisted_replicas(self) -> int:
        """How many replicas it knows and does not list, since they have `replica-announced no`."""
        return int(self.primary["num-slaves"]) - len(self.replicas)

    @property
    def inability(self) -> str | None:
        """Why it would not carry out a failover now, or None: TILT, a simulated crash, or a failover under way."""
        if self.info.get("sentinel_tilt", "0") != "0":
            return f"{self.name} is in TILT"
        if self.info.get("sentinel_simulate_failure_flags", "0") != "0":
            return f"{self.name} is set to crash in a failover, by SENTINEL SIMULATE-FAILURE"
        return f"{self.name} is in the middle of a failover" if self.is_failing_over else None


def is_down(entry: Entry) -> bool:
    """Return whether a Sentinel itself takes the server in this entry for down: it has the flag s_down."""
    return b"s_down" in entry["flags"]


def is_lost(entry: Entry) -> bool:
    """Return whether a Sentinel has no link to the server in this entry, or no reply from it for three seconds.

    That can be so before the Sentinel calls the server down.
    """
    return b"disconnected" in entry["flags"] or int(entry["last-ping-reply"]) > _MISSED_PINGS


def is_watched(server: ReadOnlyServer) -> bool:
    """Return whether a Sentinel is subscribed to this server's hello channel."""
    reply = server.attempt("PUBSUB", "NUMSUB", HELLO_CHANNEL)
    return bool(reply and reply[1])


def greeting_sentinel(host: Host, server: ReadOnlyServer, fleet: Fleet) -> Host | None:
    """Listen on a server's hello channel for about two seconds, and return the first Sentinel heard, or None."""
    deadline, heard = time.monotonic() + _HELLO_PERIOD, b""
    with closing(server.listen(HELLO_CHANNEL)) as feed:
        while (left := deadline - time.monotonic()) > 0 and not _HELLO.search(heard):
            heard += feed.wait(left)
    if not (hello := _HELLO.search(heard)):
        return None
    address, port, service = (part.decode(errors="replace") for part in hello.groups())
    return fleet.locate_sentinel(host, address, int(port), service)
