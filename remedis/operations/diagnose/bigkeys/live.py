"""Sizing every key of a running server."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from remedis.core.errors import CommandError, Failure
from remedis.core.globs import covering_glob
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Progress
from remedis.inventory.host import Host
from remedis.keyspace.scan import scan_server
from remedis.operations.diagnose.bigkeys.index import BigKey, BigKeyIndex
from remedis.operations.diagnose.bigkeys.ttls import TtlSample
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.toolkit.keys.families import Families, sample_of
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS
from remedis.toolkit.keys.selection.choice import KeyFilters
from remedis.toolkit.keys.selection.filters import with_type_and_ttl
from remedis.toolkit.keys.sizing.element_walk import KeySize, measure_closely
from remedis.toolkit.keys.sizing.sizer import SAMPLES, KeySizer, has_memory_usage

_ALL_TTLS_UP_TO = 100_000  # keys in a database; beyond that, one TTL in `_TTL_STRIDE` is read
_TTL_STRIDE = 8
_ALL_LENGTHS_UP_TO, _LENGTH_STRIDE = 10_000, 64  # the same, for how long the TTLs are
_DOUBT = 8  # a sample of 4,096 elements may still be this many times too small
_LEAST_ELEMENT = 16  # bytes
_IN_USE = 1  # seconds of idle time, which is the resolution of the server's clock for it


class _SizedKeys(NamedTuple):
    """The keys of one SCAN reply, as `Families.add` takes them."""

    keys: list[bytes]
    sizes: list[int]
    with_ttl: Iterable[int]
    asked: list[int] | None


def _look_at(sizer: KeySizer, keys: list[bytes], total: int, timed: int, sample: TtlSample) -> _SizedKeys:
    """Size the keys that still exist, find out which have a TTL, and add some of the TTLs to `sample`.

    `total` is the number of keys in the database, and `timed` is how many of them have a TTL.
    The result has those keys, their sizes, the indexes of those with a TTL, and the indexes that were asked for one.
    The last is None if all keys of the database have a TTL, or none has.
    """
    sizes = sizer.measure(keys)
    if not all(sizes):
        keys, sizes = [key for key, size in zip(keys, sizes, strict=True) if size], [size for size in sizes if size]
    if timed >= total and (some := keys if total <= _ALL_LENGTHS_UP_TO else keys[::_LENGTH_STRIDE]):
        sample.add(_seconds(some, sizer.ask(("PTTL",), some)))
    if not 0 < timed < total:
        return _SizedKeys(keys, sizes, range(len(keys) if timed else 0), None)
    asked = sample_of(keys, 1 if total <= _ALL_TTLS_UP_TO else _TTL_STRIDE)
    ttls = sizer.ask(("PTTL",), [keys[index] for index in asked])
    with_ttl = [index for index, ttl in zip(asked, ttls, strict=True) if ttl is not None and ttl >= 0]
    stride = 1 if total <= _ALL_LENGTHS_UP_TO else _TTL_STRIDE
    sample.add(_seconds([keys[index] for index in asked], ttls)[::stride])
    return _SizedKeys(keys, sizes, with_ttl, asked)


def _seconds(keys: Sequence[bytes], ttls: Sequence[int | None]) -> list[tuple[bytes, float]]:
    """Return (key, TTL in seconds) for each key that has a TTL. `ttls` are the replies of PTTL."""
    return [(key, ttl / 1000) for key, ttl in zip(keys, ttls, strict=True) if ttl is not None and ttl >= 0]


class LiveScan:
    """A scan of every database of one server."""

    def __init__(self, context: PlanContext, host: Host, index: BigKeyIndex, floor: int, *, on_replica: bool) -> None:
        """Prepare to scan `host`, which may be a replica. Keys of at least `floor` bytes go into the index."""
        self.families = Families()
        self._context = context
        self._host = host
        self._index = index
        self._floor = floor
        self._on_replica = on_replica
        self._batches = context.session.batches(limit=64)
        self._touches_all = False
        self._unread = 0  # big keys that were not read, to keep their idle times

    def run(self, filters: KeyFilters, covers: Callable[[int], bool]) -> Iterator[Event]:
        """Size each key that passes the filters, add it to `families`, and add the big ones to the index.

        Only the databases whose number `covers` accepts are scanned.
        Yield the progress, and a note if some sizes are only estimates.
        """
        stats = {db: fields for db, fields in self._connect(0).databases().items() if covers(db)}
        match = covering_glob(filters.match or [b"*"])
        passing_names = filters.name_filter()
        lookups = self._context.session.batches(start=64)
        total = sum(int(db["keys"]) for db in stats.values())
        done = 0
        for db, fields in stats.items():
            server = self._connect(db)
            keys_here = int(fields["keys"])
            sizer = yield from self._sizer(server)
            page = _SizedKeys([], [], (), None)
            for names, visited, _ in scan_server(server, match, 4096):
                yield from self._count(server, page)  # the one before, while the server works on the next SCAN
                keys = with_type_and_ttl(filters, server, lookups, passing_names(names))
                page = _look_at(
                    sizer, keys, keys_here, int(fields["expires"]), self._index.ttls[self._context.host.name]
                )
                yield Progress(f"scanning db {db}", done + min(visited, keys_here), total)
            yield from self._count(server, page)
            done += keys_here
            yield from sizer.findings(self._host.name)
        if self._unread:
            message = (
                "some big keys are not counted, and sized by a sample: without CLIENT NO-TOUCH (Redis 7.2), reading "
                "a key resets its idle time. Use a replica or --snapshot, or add --allow-touch"
            )
            yield Finding("no-touch-missing", "info", self._host.name, message)

    def _sizer(self, server: ReadOnlyServer) -> Generator[Event, None, KeySizer]:
        """Return the KeySizer for a server, after making sure that sizing its keys does no harm to their idle times.

        Without MEMORY USAGE each key must be read. If `_may_read_all` forbids that, raise Failure in a check or
        under an LRU or LFU policy. Under any other policy, yield a note and allow reads for the rest of the scan.
        """
        if not self._may_read_all(server) and not has_memory_usage(server):
            cause = "there is neither MEMORY USAGE nor CLIENT NO-TOUCH, so sizing the keys resets their idle time"
            if self._context.run.check or Memory.of(server).policy.endswith(("lru", "lfu")):
                raise Failure(f"{cause}. Use a replica or --snapshot, or add --allow-touch.")
            yield Finding("no-touch-missing", "info", self._host.name, f"{cause}, which its policy does not use")
            self._touches_all = True
        return KeySizer(server)

    def _may_read_all(self, server: ReadOnlyServer) -> bool:
        """Return whether every key may be read: reads keep idle times, or resetting them is accepted.

        A read on a replica leaves the primary's idle times alone, so it is accepted unless the run is a check.
        """
        run = self._context.run
        return server.keeps_idle_times or run.allow_touch or self._touches_all or (self._on_replica and not run.check)

    def _may_read(self, server: ReadOnlyServer, key: bytes) -> bool:
        """Return whether a key may be read: all keys may be, or this one is in use and the run is no check."""
        if self._may_read_all(server):
            return True
        (idle,) = server.pipeline([("OBJECT", "IDLETIME", key)], allow=("ERR", "NOPERM", "MOVED", "ASK"))
        return isinstance(idle, int) and idle <= _IN_USE and not self._context.run.check

    def _connect(self, db: int) -> ReadOnlyServer:
        """Return a connection to one database of the scanned server, which may be a cluster's replica."""
        in_cluster = self._on_replica and self._context.keyspace.is_cluster
        return self._context.session.connect(self._host.endpoint, db, as_replica_reader=in_cluster)

    def _count(self, server: ReadOnlyServer, page: _SizedKeys) -> Iterator[Event]:
        """Add a page of keys to the families, measure closely those that may be big, and index those that are.

        Yield the progress of the measuring.
        """
        self.families.add(*page)
        # Below this, a key has too few elements for the sample to have missed any.
        least = min(self._floor, max(self._floor // _DOUBT, SAMPLES[-1] * 24))
        if max(page.sizes, default=0) >= least:
            candidates = [(key, size) for key, size in zip(page.keys, page.sizes, strict=True) if size >= least]
            for batch in self._batches.split(candidates):
                yield from self._describe(server, dict(batch))

    def _describe(self, server: ReadOnlyServer, sizes: dict[bytes, int]) -> Iterator[Event]:
        """Measure these keys closely, correct their families' sizes, and add the big ones to the index.

        `sizes` has each key's first estimate, in bytes.
        """
        asks = [ask for key in sizes for ask in (("TYPE", key), ("OBJECT", "ENCODING", key), ("PTTL", key))]
        # A managed service may lack OBJECT.
        replies, now = server.pipeline(asks, allow=("MOVED", "ASK", "ERR")), server.now_ms()
        found = []
        for position, (key, size) in enumerate(sizes.items()):
            raw_type, raw_encoding, ttl = replies[3 * position : 3 * position + 3]
            if not isinstance(raw_type, bytes) or not isinstance(ttl, int) or raw_type == b"none" or ttl == -2:
                continue  # gone, or moved to another node
            kind = raw_type.decode(errors="replace")
            try:
                weight, length = yield from self._measure(server, key, kind, size)
            except CommandError as refusal:
                if refusal.code != "WRONGTYPE":
                    raise
                continue  # it was replaced under us, and is no longer what we saw
            self.families.resize(key, weight.size - size)
            if weight.size >= self._floor:
                expiry = (now + ttl, ttl / 1000) if ttl >= 0 else (None, None)
                largest = length if kind == "string" else weight.largest
                encoding = raw_encoding.decode() if isinstance(raw_encoding, bytes) else ""
                what = kind, encoding, weight.size, length, largest
                found.append(BigKey(self._context.host.name, server.db, key, *what, *expiry))
        self._index.add(found)

    def _measure(
        self, server: ReadOnlyServer, key: bytes, kind: str, sampled: int
    ) -> Generator[Event, None, tuple[KeySize, int | None]]:
        """Return a key's size, measured closely, and its length or None if that was not read.

        `sampled` is the first estimate of the size, in bytes.
        A key that may not be read is sized without a look inside, and is counted for the scan's closing note.
        """
        if kind not in LENGTH_COMMANDS or (kind == "string" and sampled < self._floor):
            return KeySize(sampled), None
        if self._may_read(server, key):
            length = server.call(LENGTH_COMMANDS[kind], key)
            return (yield from measure_closely(server, key, kind, length, sampled)), length
        self._unread += 1
        most_elements = sampled // _LEAST_ELEMENT
        return (yield from measure_closely(server, key, kind, most_elements, sampled, may_read_keys=False)), None
