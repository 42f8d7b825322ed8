"""How much each slot holds, and how busy it is."""

import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from remedis.framework.events import Event, Progress
from remedis.keyspace.cluster import SLOTS, slot_of
from remedis.keyspace.members import Member
from remedis.keyspace.scan import scan_server
from remedis.server.info import as_dict
from remedis.toolkit.activity.traffic import sample_traffic
from remedis.toolkit.groups.slots.nodes import count_keys
from remedis.toolkit.keys.sizing.sizer import THOROUGH, KeySizer

By = Literal["keys", "bytes", "ops", "slots"]
STATS_SETTING = "cluster-slot-stats-enabled"
NOTABLE = 2**18  # bytes


@dataclass
class Contents:
    """What scans have found in each slot: its bytes, and its big keys."""

    scanned: set[str] = field(default_factory=set)  # node ids
    size: list[int] = field(default_factory=lambda: [0] * SLOTS)
    largest: list[int] = field(default_factory=lambda: [0] * SLOTS)
    notable: dict[int, tuple[int, bytes]] = field(default_factory=dict)  # a slot's largest key, if big: db and name

    def scan(self, peer: Member, *, may_read_keys: bool = True) -> Iterator[Event]:
        """Scan and size every key of a node in all databases, add that to the slots' totals, and yield progress.

        A node is scanned only once. Without `may_read_keys`, sizes come from MEMORY USAGE alone, and no key is read.
        """
        if peer.id in self.scanned:
            return
        for server in peer.databases():
            sizer = KeySizer(server, may_read_keys=may_read_keys)
            total = server.call("DBSIZE")
            for keys, visited, _ in scan_server(server, b"*", 4096):
                self.note(server.db, keys, sizer.measure(keys, THOROUGH))
                yield Progress(f"sizing the keys of {peer.name}", min(visited, total), total)
            yield from sizer.findings(peer.name)
        self.scanned.add(peer.id)

    def note(self, db: int, keys: Sequence[bytes], sizes: Sequence[int]) -> None:
        """Add these keys' sizes to their slots' totals, and remember each slot's largest key if it is big."""
        for key, slot, size in zip(keys, map(slot_of, keys), sizes, strict=True):
            self.size[slot] += size
            if size > self.largest[slot]:
                self.largest[slot] = size
                if size >= NOTABLE:
                    self.notable[slot] = db, key


def keys_by_slot(primaries: Sequence[Member]) -> Generator[Event, None, list[int]]:
    """Return the number of keys in each slot, as its owner counts them, and yield progress meanwhile."""
    counts = [0] * SLOTS
    for peer in primaries:
        for batch in count_keys(peer, peer.own.slots):
            for slot, keys in batch.items():
                counts[slot] = keys
            yield Progress(f"counting the keys of {peer.name}")
    return counts


def bytes_by_slot(
    primaries: Sequence[Member], contents: Contents, *, may_read_keys: bool
) -> Generator[Event, None, list[int]]:
    """Return the bytes in each slot, by CLUSTER SLOT-STATS or else by a scan into `contents`. Yield progress.

    Redis counts memory for each slot only if it was started so. Without `may_read_keys`, the scan sizes keys by
    MEMORY USAGE alone.
    """
    if counted := (yield from _statistic(primaries, "memory-bytes")):
        return counted
    for peer in primaries:
        yield from contents.scan(peer, may_read_keys=may_read_keys)
    return contents.size


def ops_by_slot(primaries: Sequence[Member], seconds: float) -> Generator[Event, None, list[int]]:
    """Watch for `seconds`, and return each slot's CPU time where the servers count it, or else its MONITOR count."""
    if before := (yield from _statistic(primaries, "cpu-usec")):
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
            yield Progress("sampling the traffic", int(seconds - left), int(seconds), "s")
        after = (yield from _statistic(primaries, "cpu-usec")) or before
        return [max(0, later - earlier) for earlier, later in zip(before, after, strict=True)]
    by_slot: Counter[int] = Counter()
    for traffic in (yield from sample_traffic([peer.server for peer in primaries], seconds)):
        for key, commands in traffic.items():
            by_slot[slot_of(key)] += commands
    return [by_slot[slot] for slot in range(SLOTS)]


def _statistic(primaries: Sequence[Member], name: str) -> Generator[Event, None, list[int] | None]:
    """Return the CLUSTER SLOT-STATS figure `name` for each slot, or None unless every primary keeps it."""
    values = [0] * SLOTS
    for peer in primaries:
        if not peer.server.offers("cluster|slot-stats"):
            return None
        for first, last in peer.own.ranges:
            for start in range(first, last + 1, 512):
                for slot, stats in peer.server.call(
                    "CLUSTER", "SLOT-STATS", "SLOTSRANGE", start, min(last, start + 511)
                ):
                    if name not in (figures := as_dict(stats)):
                        return None
                    values[slot] = figures[name]
                yield Progress(f"reading the statistics of {peer.name}")
    return values
