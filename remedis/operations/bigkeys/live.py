"""Sizing every key of a running server."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from remedis.errors import Failure, Refused
from remedis.fleet.host import Host
from remedis.fleet.keyspace import scan_server
from remedis.fleet.topology import Shard
from remedis.operations.base import Target
from remedis.operations.bigkeys.census import BigKey, Census
from remedis.operations.element_walk import Weight, weigh_closely
from remedis.operations.events import Event, Progress
from remedis.operations.families import Families, sample_of
from remedis.operations.key_types import LENGTH_COMMANDS
from remedis.operations.measure import SAMPLES, Scales
from remedis.results import Finding
from remedis.server.connection import Server, parse_fields

_MOST_REPLICA_SILENCE = 15  # seconds; an idle primary pings every ten
_ALL_TTLS_UP_TO = 100_000  # keys in a database; beyond that, one TTL in `_TTL_STRIDE` is read
_TTL_STRIDE = 8
_DOUBT = 8  # a sample of 4,096 elements may still be this many times too small
_SLICE = 64


def healthy_replica(target: Target, shard: Shard) -> Host | None:
    lineage = target.keyspace.server(shard.primary).info("replication").get("master_replid")
    for replica in shard.replicas:
        with suppress(Failure):
            info = target.session.connect(replica.endpoint).info("replication")
            in_sync = info.get("master_link_status") == "up" and info.get("master_replid") == lineage
            if in_sync and int(info["master_last_io_seconds_ago"]) <= _MOST_REPLICA_SILENCE:
                return replica
    return None


def databases(server: Server) -> dict[int, dict[str, str]]:
    return {int(name[2:]): parse_fields(line) for name, line in server.info("keyspace").items()}


class _Page(NamedTuple):
    keys: list[bytes]
    sizes: list[int]
    with_ttl: Iterable[int]
    asked: list[int] | None


def _look_at(scales: Scales, keys: list[bytes], total: int, timed: int) -> _Page:
    sizes = scales.weigh(keys)
    if not all(sizes):
        keys, sizes = [key for key, size in zip(keys, sizes, strict=True) if size], [size for size in sizes if size]
    if not 0 < timed < total:
        return _Page(keys, sizes, range(len(keys) if timed else 0), None)
    asked = sample_of(keys, 1 if total <= _ALL_TTLS_UP_TO else _TTL_STRIDE)
    ttls = scales.ask(("PTTL",), [keys[index] for index in asked])
    with_ttl = [index for index, ttl in zip(asked, ttls, strict=True) if ttl is not None and ttl >= 0]
    return _Page(keys, sizes, with_ttl, asked)


class LiveScan:
    def __init__(self, target: Target, host: Host, census: Census, floor: int, *, on_replica: bool) -> None:
        self.families = Families()
        self._target = target
        self._host = host
        self._census = census
        self._floor = floor
        self._on_replica = on_replica

    def run(self) -> Iterator[Event]:
        stats = databases(self._connect(0))
        total, done = sum(int(db["keys"]) for db in stats.values()), 0
        for db, fields in stats.items():
            server, keys_here = self._connect(db), int(fields["keys"])
            scales, page = Scales(server), _Page([], [], (), None)
            for keys, visited in scan_server(server, b"*", 4096):
                yield from self._count(server, page)  # the one before, while the server works on the next SCAN
                page = _look_at(scales, keys, keys_here, int(fields["expires"]))
                yield Progress(f"scanning db {db}", done + min(visited, keys_here), total)
            yield from self._count(server, page)
            done += keys_here

    def _connect(self, db: int) -> Server:
        server = self._target.session.connect(self._host.endpoint, db)
        server.read_from_replica = self._on_replica and self._target.keyspace.is_cluster
        return server

    def _count(self, server: Server, page: _Page) -> Iterator[Event]:
        self.families.add(*page)
        # Below this, a key has too few elements for the sample to have missed any.
        least = min(self._floor, max(self._floor // _DOUBT, SAMPLES[-1] * 24))
        if max(page.sizes, default=0) >= least:
            candidates = [(key, size) for key, size in zip(page.keys, page.sizes, strict=True) if size >= least]
            for start in range(0, len(candidates), _SLICE):
                try:
                    yield from self._describe(server, dict(candidates[start : start + _SLICE]))
                except Refused as refusal:
                    if refusal.code != "WRONGTYPE":  # else a key was replaced under us, and is no longer what we saw
                        raise

    def _describe(self, server: Server, sizes: dict[bytes, int]) -> Iterator[Event]:
        may_touch = yield from self._may_touch(server)
        asks = [ask for key in sizes for ask in (("TYPE", key), ("OBJECT", "ENCODING", key), ("PTTL", key))]
        replies, now = server.pipeline(asks, allow=("MOVED", "ASK")), server.now_ms()
        found = []
        for index, (key, size) in enumerate(sizes.items()):
            raw_type, encoding, ttl = replies[3 * index : 3 * index + 3]
            if not isinstance(encoding, bytes) or not isinstance(ttl, int):  # gone, or moved to another node
                continue
            kind, weight, length = raw_type.decode(errors="replace"), Weight(size), None
            if may_touch and kind in LENGTH_COMMANDS and (size >= self._floor or kind != "string"):
                length = server.call(LENGTH_COMMANDS[kind], key)
                weight = yield from weigh_closely(server, key, kind, length, size)
                self.families.resize(key, weight.size - size)
            if weight.size >= self._floor:
                expiry = (now + ttl, ttl / 1000) if ttl >= 0 else (None, None)
                largest = length if kind == "string" else weight.largest
                what = kind, encoding.decode(), weight.size, length, largest
                found.append(BigKey(self._target.host.name, server.db, key, *what, *expiry))
        self._census.add(found)

    def _may_touch(self, server: Server) -> Generator[Event, None, bool]:
        """Before Redis 7.2, counting a key's elements resets its idle time. Sizing it never does."""
        if server.attempt("CLIENT", "NO-TOUCH", "ON") or self._on_replica:
            return True
        policy = server.info("memory").get("maxmemory_policy", "")
        if matters := policy.endswith(("lru", "lfu")):
            message = (
                "big keys are not counted, and sized by a sample: a closer look would "
                f"keep them from eviction ({policy})"
            )
        else:
            message = f"counting the big keys' elements reset their idle time, which {policy} does not use"
        yield Finding("no-touch-missing", "info", self._host.name, f"{message}. A replica or --snapshot avoids this")
        return not matters
