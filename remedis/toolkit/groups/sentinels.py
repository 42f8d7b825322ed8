"""The Sentinels that watch a primary."""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from remedis.core.errors import Failure, TransientError
from remedis.framework.context import PlanContext
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.keyspace.members import connect_to_sentinel
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict
from remedis.server.session import Session

_HELLO_CHANNEL = "__sentinel__:hello"
_HELLO_PERIOD = 2.3  # seconds; each Sentinel speaks every two
_HELLO = re.compile(rb"\r\n([^,\r\n]+),(\d+),[0-9a-f]{40},\d+,([^,\r\n]+),")


@dataclass
class Sentinel:
    """One Sentinel, and what it says of one service. Without a `server`, it does not answer."""

    host: Host
    server: ReadOnlyServer | None = None
    about: dict[str, Any] = field(default_factory=dict)  # SENTINEL MASTER

    @property
    def service(self) -> str:
        return self.host.sentinel_service or ""

    @property
    def is_failing_over(self) -> bool:
        return b"failover_in_progress" in self.about.get("flags", b"")

    def ask(self, subcommand: str) -> list[dict[str, Any]]:
        """SENTINEL SLAVES or SENTINEL SENTINELS."""
        assert self.server
        return list(map(as_dict, self.server.call("SENTINEL", subcommand, self.service)))

    def located(self, fleet: Fleet, entry: Mapping[str, Any]) -> Host:
        return fleet.locate(self.host, entry["ip"].decode(), int(entry["port"]))


@dataclass
class Sentinels:
    """All that watch one service. It is empty, and false, where none does."""

    all: list[Sentinel] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.all)

    @property
    def live(self) -> list[Sentinel]:
        return [sentinel for sentinel in self.all if sentinel.server]

    @property
    def needed(self) -> int:
        """A failover takes the quorum to begin, and a majority to elect its leader."""
        return max([len(self.all) // 2 + 1, *(int(sentinel.about["quorum"]) for sentinel in self.live)])


def is_watched(server: ReadOnlyServer) -> bool:
    reply = server.attempt("PUBSUB", "NUMSUB", _HELLO_CHANNEL)
    return bool(reply and reply[1])


def find_sentinels(context: PlanContext, members: Collection[Host], server: ReadOnlyServer) -> list[Host]:
    """Those of the inventory that watch one of these servers, or else those that greet on `server`."""
    known = [sentinel for member in context.members for sentinel in member.sentinels]
    if not known and not is_watched(server):
        return []
    names = {host.name for host in members}
    listed = [host for host in context.fleet.sentinels if _watches(context, host, names)]
    return list({host.name: host for host in (*known, *listed)}.values()) or _greeting(context, server)


def read_sentinels(context: PlanContext, known: Sequence[Host], session: Session) -> Sentinels:
    """The known ones, and the others that they know of."""
    found: dict[str, Sentinel] = {}  # by run id, or by name if it does not answer
    waiting, seen = list(known), {host.name for host in known}
    for host in waiting:
        sentinel = _read(host, session)
        found.setdefault(sentinel.server.about.get("run_id", host.name) if sentinel.server else host.name, sentinel)
        for entry in sentinel.ask("SENTINELS") if sentinel.server else []:
            other = context.fleet.locate_sentinel(host, entry["ip"].decode(), int(entry["port"]))
            if other.name not in seen and entry["runid"].decode() not in found:
                seen.add(other.name)
                waiting.append(other)
    return Sentinels(sorted(found.values(), key=lambda sentinel: sentinel.host.name))


def _read(host: Host, session: Session) -> Sentinel:
    try:
        server = connect_to_sentinel(host, session)
        return Sentinel(host, server, as_dict(server.call("SENTINEL", "MASTER", host.sentinel_service or "")))
    except TransientError:
        return Sentinel(host)


def _watches(context: PlanContext, host: Host, names: Collection[str]) -> bool:
    with closing(Session(context.session.network)) as session, suppress(Failure):
        sentinel = _read(host, session)
        return bool(sentinel.server) and sentinel.located(context.fleet, sentinel.about).name in names
    return False


def _greeting(context: PlanContext, server: ReadOnlyServer) -> list[Host]:
    deadline, heard = time.monotonic() + _HELLO_PERIOD, b""
    with closing(server.listen(_HELLO_CHANNEL)) as feed:
        while (left := deadline - time.monotonic()) > 0 and not _HELLO.search(heard):
            heard += feed.wait(left)
    if not (hello := _HELLO.search(heard)):
        return []
    address, port, service = (part.decode(errors="replace") for part in hello.groups())
    return [context.fleet.locate_sentinel(context.host, address, int(port), service)]
