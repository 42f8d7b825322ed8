"""Hash slots, and a cluster as one of its nodes sees it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from remedis.server.connection import ReadOnlyServer

SLOTS = 16384


def slot_of(key: bytes) -> int:
    """Return the cluster slot of a key."""
    return _key_slot()(key)


@cache
def _key_slot() -> Callable[[bytes], int]:
    """Return redis-py's function for a key's slot. It is imported late, since redis-py is slow to load."""
    from redis.crc import key_slot  # slow to import, and --help does not need it

    return key_slot


def as_ranges(slots: Iterable[int]) -> list[tuple[int, int]]:
    """Return the slots as sorted (first, last) ranges of consecutive slots, both ends included."""
    ordered = sorted(slots)
    gaps = [slot for last, first in pairwise(ordered) if first - last > 1 for slot in (last, first)]
    ends = ordered[:1] + gaps + ordered[-1:]
    return list(zip(ends[::2], ends[1::2], strict=True))


@dataclass
class Node:
    """A line of CLUSTER NODES. Only a node's own line shows its open slots."""

    id: str
    host: str
    port: int
    hostname: str
    flags: set[str]
    primary_id: str | None
    ranges: list[tuple[int, int]] = field(default_factory=list)
    migrating: dict[int, str] = field(default_factory=dict)
    importing: dict[int, str] = field(default_factory=dict)
    bus_port: int = 0
    epoch: int = 0
    linked: bool = True
    awaits_pong: bool = False

    @property
    def is_primary(self) -> bool:
        """Whether its line has the flag `master`, with or without slots."""
        return "master" in self.flags

    @property
    def has_address(self) -> bool:
        """Whether the cluster knows an address for it. A node whose address a new node has taken over has none."""
        return "myself" in self.flags or (self.port > 0 and "noaddr" not in self.flags)

    @property
    def failing(self) -> bool:
        """Whether it is marked as failed, as possibly failed, or as having no address."""
        return bool(self.flags & {"fail", "fail?", "noaddr"})

    @property
    def slots(self) -> list[int]:
        """Every slot that it owns."""
        return [slot for first, last in self.ranges for slot in range(first, last + 1)]


def read_nodes(server: ReadOnlyServer) -> list[Node]:
    """Return a server's CLUSTER NODES as a list sorted by node id, without the nodes that are still in a handshake."""
    lines = server.call("CLUSTER", "NODES").decode(errors="replace").splitlines()
    nodes = [_parse_node(line) for line in lines if line]
    return sorted((node for node in nodes if "handshake" not in node.flags), key=lambda node: node.id)


def _parse_node(line: str) -> Node:
    """Return the node in one line of CLUSTER NODES."""
    identity, address, flags, primary, ping_sent, _, epoch, link, *slots = line.split()
    address, _, extras = address.partition(",")
    address, _, bus_port = address.partition("@")
    host, _, port = address.rpartition(":")
    hostname = extras.partition(",")[0]
    node = Node(identity, host, int(port), hostname, set(flags.split(",")), None if primary == "-" else primary)
    node.bus_port, node.epoch, node.linked = int(bus_port or 0), int(epoch), link == "connected"
    node.awaits_pong = ping_sent != "0"
    for entry in slots:
        if opened := re.fullmatch(r"\[(\d+)-([<>])-(\w+)\]", entry):
            (node.migrating if opened[2] == ">" else node.importing)[int(opened[1])] = opened[3]
        else:
            first, _, last = entry.partition("-")
            node.ranges.append((int(first), int(last or first)))
    return node
