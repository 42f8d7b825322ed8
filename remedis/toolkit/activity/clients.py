"""A server's connections. CLIENT LIST takes about 2 µs for each, so a long list is asked for in parts."""

import re
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.core.units import format_duration
from remedis.server.connection import ReadOnlyServer
from remedis.server.link import is_our_name
from remedis.server.protocol import ErrorReply

LISTED_AT_ONCE = 1000
_MOST_IDS = 3_000_000  # to ask about; a server that has seen more connections than this is not walked to its start
_FIELD = re.compile(r"(\S+?)=(\S*)")


class Client(NamedTuple):
    """One line of CLIENT LIST."""

    id: int
    address: str
    name: str
    user: str
    flags: str
    command: str
    idle: int  # seconds
    memory: int
    output: int  # bytes that it has not read yet

    @classmethod
    def parse(cls, line: str) -> "Client":
        """Return the client in one line of CLIENT LIST."""
        fields = dict(_FIELD.findall(line))
        output = int(fields.get("omem", 0))
        return cls(
            id=int(fields["id"]),
            address=fields.get("addr", ""),
            name=fields.get("name", ""),
            user=fields.get("user", ""),
            flags=fields.get("flags", ""),
            command=fields.get("cmd", ""),
            idle=int(fields.get("idle", 0)),
            memory=max(output, int(fields.get("tot-mem", 0))),
            output=output,
        )

    @property
    def machine(self) -> str:
        """Its address without the port."""
        return self.address.rpartition(":")[0]

    @property
    def is_waiting(self) -> bool:
        """Whether it is blocked, subscribed or monitoring. Such a client is silent by design, and so never idle."""
        return bool(set(self.flags) & set("bPO"))

    @property
    def is_remedis(self) -> bool:
        """Whether its name is one that remedis gives its own connections."""
        return is_our_name(self.name)

    @property
    def is_part_of_the_fleet(self) -> bool:
        """Whether it is a replica, a primary, a link of an atomic slot migration, a Sentinel or remedis.

        A MONITOR client does not count as a replica, though old servers give it that flag.
        """
        replicates = "M" in self.flags or ("S" in self.flags and "O" not in self.flags)
        migrates = bool(set(self.flags) & set("goEi"))  # export and import: g and o on Redis, E and i on Valkey
        is_sentinel = re.fullmatch(r"sentinel-\w{8}-(cmd|pubsub)", self.name) is not None
        return replicates or migrates or is_sentinel or self.is_remedis


class TooManyClients(Failure):
    """Listing the connections would stall the server."""


def read_clients(server: ReadOnlyServer, *, allow_stall: bool = False) -> list[Client]:
    """Return all connections. Raise TooManyClients if listing them would stall the server, unless `allow_stall`.

    A long list is read in batches of ids where the server allows that, which avoids the stall.
    """
    connected = int(server.info("clients").get("connected_clients", 0))
    if connected <= LISTED_AT_ONCE:
        return _parse(server.call("CLIENT", "LIST"))
    with closing(server.another_connection()) as newest:
        last_id = newest.call("CLIENT", "ID")
    if last_id <= _MOST_IDS and _takes_ids(server):
        return _by_ids(server, last_id)
    if allow_stall:
        return _parse(server.call("CLIENT", "LIST"))
    raise TooManyClients(
        f"listing its {connected:,} connections would hold the server for about {format_duration(connected * 3e-6)}. "
        "To accept that, add --allow-stall"
    )


def clients_with_ids(server: ReadOnlyServer, ids: Sequence[int]) -> list[Client] | None:
    """Return the clients with these ids that are still connected, or None before Redis 6.2."""
    (reply,) = server.pipeline([("CLIENT", "LIST", "ID", *ids)], allow=("ERR",))
    return None if isinstance(reply, ErrorReply) else _parse(reply)


def _takes_ids(server: ReadOnlyServer) -> bool:
    """Return whether the server answers CLIENT LIST ID without a walk over all its clients.

    It goes by the release, and then tries that command.
    """
    # Valkey 8.1 made the ids a filter, which it applies to every connection in turn.
    walks_all = server.release.engine == "valkey" and server.release.version >= (8, 1)
    return not walks_all and clients_with_ids(server, [1]) is not None


def _by_ids(server: ReadOnlyServer, last_id: int) -> list[Client]:
    """Return all clients, by CLIENT LIST ID for the ids from 1 to `last_id`, a batch at a time.

    Ids count up, and asking for one that is gone costs next to nothing.
    """
    found: list[Client] = []
    for ids in server.session.batches(start=128, limit=LISTED_AT_ONCE).split(range(1, last_id + 1)):
        found += clients_with_ids(server, ids) or ()
    return found


def _parse(reply: bytes) -> list[Client]:
    """Return the clients in a reply of CLIENT LIST."""
    return [Client.parse(line) for line in reply.decode(errors="replace").splitlines() if line]
