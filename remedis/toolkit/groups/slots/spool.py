"""A synced copy of the keys on their way to a target, kept until the target's replicas have them.

The file is a line of JSON and then one RESP array, with four items for each key: database, name, expiry, payload.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import hiredis

from remedis.core.errors import Failure
from remedis.core.files import replacing
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.server.protocol import Command, pack
from remedis.toolkit.groups.slots.replicas import Position

VERSION = 1
REDIRECTS = ("ASK", "MOVED")
NOT_SAVED = (0, b"")  # for a key that could not be read gently: its name still shows whether it was lost
_LEAST_REPLY = 16 * 1024  # fits in the buffer that a connection has anyway


@dataclass
class Spool:
    """The keys of one round of a move, and the target's place in its replication stream."""

    source: str
    before: Position  # the target's, when the replicas had everything
    atomic: bool
    offset_after: int | None = None  # the target's, once it had all of these keys
    partial_slots: list[int] = field(default_factory=list)  # with more keys than could be listed
    # By database and name: when the key expires, in milliseconds since 1970 or 0, and its DUMP payload.
    keys: dict[tuple[int, bytes], tuple[int, bytes]] = field(default_factory=dict)
    batch_bytes: int = MAX_BATCH_BYTES  # the most that the source has room to reply with

    @classmethod
    def left_behind(cls, context: PlanContext, sources: Iterable[str]) -> Iterator[Self]:
        """Yield each spool that an earlier run on this cluster has left in the state folder.

        A file counts if its name has the id of a cluster node, or one in `sources`, the journal's source nodes.
        Those count since the cluster may have forgotten both source and target after their failovers.
        """
        nodes = {*context.keyspace.topology.hosts_by_id, *sources}
        for path in sorted(context.run.state.folder.glob("rebalance-*.spool")):
            if any(node in nodes for node in path.stem.split("-")[1:]):
                yield cls._read(path)

    def copy(self, server: ReadOnlyServer, sizes: dict[bytes, int], most_bytes: float) -> Iterator[None]:
        """Read the DUMP and the expiry of each key in `sizes` into memory, and yield after each batch.

        Of a key above `most_bytes`, or whose reply the server has no memory for, only the name is kept.
        `sizes` has each key's bytes. The copies go to `keys`, and `batch_bytes` is set to fit the server's free memory.
        """
        memory = Memory.of(server)
        room = max(_LEAST_REPLY, memory.free // 2) if memory.evicts else 2**62
        self.batch_bytes = min(MAX_BATCH_BYTES, room)
        self.keys |= {(server.db, key): NOT_SAVED for key in sizes}
        fitting = [key for key, size in sizes.items() if size <= min(most_bytes, room)]
        batches = server.session.batches(start=256)
        for batch in batches.split(fitting, sizes.__getitem__, max_bytes=self.batch_bytes):
            expiries = server.each(("PTTL",), batch, allow=REDIRECTS)
            self.note(server, batch, [*server.each(("DUMP",), batch, allow=REDIRECTS), *expiries])
            yield

    @staticmethod
    def reads(keys: Sequence[bytes]) -> list[Command]:
        """Return the commands that read these keys for the spool: every DUMP, and then every PTTL."""
        return [(name, key) for name in ("DUMP", "PTTL") for key in keys]

    def note(self, server: ReadOnlyServer, keys: Sequence[bytes], replies: Sequence[Any]) -> None:
        """Store each key's payload and expiry from the replies to `reads`. Drop a key that the server no longer has."""
        now = server.now_ms()
        db = server.db
        for key, payload, ttl in zip(keys, replies, replies[len(keys) :], strict=False):
            if isinstance(payload, bytes) and isinstance(ttl, int) and ttl != -2:
                self.keys[db, key] = (now + ttl if ttl >= 0 else 0, payload)
            else:
                self.keys.pop((db, key), None)

    def findings(self) -> Iterator[Finding]:
        """Yield a warning for each key, and each part of a slot, that the spool has no copy of."""
        risk = "so it is lost if the target fails before its replicas have it"
        for (_, key), saved in self.keys.items():
            if saved == NOT_SAVED:
                yield Finding("not-spooled", "warning", show(key), f"is too big to copy gently, {risk}")
        for slot in self.partial_slots:
            yield Finding("not-spooled", "warning", f"slot {slot}", f"part of it is too much to copy, {risk}")

    def save(self, folder: Path) -> None:
        """Write the spool to its file in `folder`, atomically, and readable by the current user only."""
        header = {
            "version": VERSION,
            "source": self.source,
            "before": asdict(self.before),
            "atomic": self.atomic,
            "offset_after": self.offset_after,
            "partial_slots": self.partial_slots,
        }
        items: Command = tuple(item for name, saved in self.keys.items() for item in (*name, *saved))
        path = self._path(folder)
        with _file_errors(path), replacing(path, 0o600) as file:
            file.write(json.dumps(header).encode() + b"\n")
            file.write(pack([items]) if items else b"*0\r\n")

    def remove(self, folder: Path) -> None:
        """Remove the spool's file, if it exists."""
        with _file_errors(path := self._path(folder)):
            path.unlink(missing_ok=True)

    def _path(self, folder: Path) -> Path:
        """Return the path of the spool's file, which has the ids of both nodes."""
        return folder / f"rebalance-{self.source}-{self.before.node}.spool"

    @classmethod
    def _read(cls, path: Path) -> Self:
        """Return the spool in a file. Raise Failure if it is unreadable, damaged, or of a newer format."""
        with _file_errors(path):
            line, _, body = path.read_bytes().partition(b"\n")
        try:
            header = json.loads(line)
            if (version := header.pop("version")) > VERSION:
                raise Failure(f"{path} was written by a newer remedis (format {version}); upgrade this one")
            (reader := hiredis.Reader()).feed(body)
            items = iter(reader.gets())
            rows = zip(items, items, items, items, strict=True)
            keys = {(int(db), key): (int(expiry), payload) for db, key, expiry, payload in rows}
            return cls(**{**header, "before": Position(**header["before"])}, keys=keys)
        except (ValueError, KeyError, TypeError, AttributeError, hiredis.ProtocolError):
            raise Failure(f"{path} is damaged. It held keys of an unfinished move; move it away to go on.") from None


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a Failure that names the spool file."""
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot use {path}, which keeps moving keys safe: {error.strerror}") from None
