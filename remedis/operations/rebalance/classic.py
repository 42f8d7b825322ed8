"""Moving slots key by key with MIGRATE, a small window at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from remedis.errors import Disrupted, Failure, Refused
from remedis.operations.events import Event, Progress
from remedis.operations.rebalance.loads import Contents
from remedis.operations.rebalance.nodes import Peer
from remedis.results import Finding
from remedis.server.connection import Server
from remedis.server.wire import Argument, Command, ErrorReply
from remedis.text import show

WINDOW = 64  # each change of a window's state makes a node save its map to disk; more slots are hardly faster
WINDOW_KEYS = 5000  # so that Ctrl-C, which finishes the open slots, is quick
_BYTES_PER_KEY = 2048  # a bigger key counts as several
_MIGRATE_COST = 8  # what a MIGRATE costs beside its keys, in keys
_TIMEOUT_MS = 2000  # for each read or write, during which the source serves nobody
_STALL_TIMEOUT_MS = 60_000
_MAX_TIMEOUTS = 5


def windows(slots: Sequence[int], keys: Sequence[int], most_slots: int, most_keys: int) -> Iterator[list[int]]:
    window: list[int] = []
    held = 0
    for slot in slots:
        if window and (len(window) >= most_slots or held + keys[slot] > most_keys):
            yield window
            window, held = [], 0
        window.append(slot)
        held += keys[slot]
    yield window


class ClassicMover:
    def __init__(
        self,
        source: Peer,
        target: Peer,
        contents: Contents,
        *,
        allow_stall: bool,
        prefer: Literal["source", "target"] | None = None,
    ) -> None:
        self._source = source
        self._target = target
        self._contents = contents
        self._allow_stall = allow_stall
        self._prefer = prefer
        self._size = source.server.session.batch_size(start=64)
        self._claims = target.server.session.batch_size(start=8)
        self._timeouts = 0
        self._target_wants_password = True

    def move(self, slots: Sequence[int], progress: Progress) -> Iterator[Event]:
        """Any other order of these steps loses keys, or sends clients round in circles."""
        source, target = self._source, self._target
        set_slots(target.server, slots, "IMPORTING", source.id)
        set_slots(source.server, slots, "MIGRATING", target.id)
        if self._allow_stall:
            source.server.wire().socket.settimeout(2 * _STALL_TIMEOUT_MS / 1000)
        pending = self._keys_in(slots)
        while pending:
            batch, weight = self._next_batch(pending)
            # What is left is read in the same batch, before a client can change it.
            commands = [command for slot, keys in batch.items() for command in (self._migrate(keys), self._list(slot))]
            replies = source.server.pipeline(commands, allow=("IOERR", "ERR"))
            self._size.observe(source.server.spent, weight)
            for (slot, keys), outcome, left in zip(batch.items(), replies[::2], replies[1::2], strict=True):
                pending[slot] = left
                if isinstance(outcome, ErrorReply):
                    yield from self._mend(outcome, [key for key in keys if key in left])
                    pending[slot] = source.server.call(*self._list(slot))
                if not pending[slot]:
                    del pending[slot]
            yield progress
        self._claim(slots)
        try:
            set_slots(source.server, slots, "NODE", target.id)
        except Disrupted:
            # A node that has lost its last slot turns into a replica, and has no more use for the news.
            if source.server.info("replication")["role"] == "master":
                raise

    def _claim(self, slots: Sequence[int]) -> None:
        """In batches, since the target tells every node of the cluster about each slot."""
        while batch := slots[: self._claims.value]:
            set_slots(self._target.server, batch, "NODE", self._target.id)
            self._claims.observe(self._target.server.spent, len(batch))
            slots = slots[len(batch) :]

    def _keys_in(self, slots: Sequence[int]) -> dict[int, list[bytes]]:
        listed = self._source.server.pipeline([self._list(slot) for slot in slots])
        return {slot: keys for slot, keys in zip(slots, listed, strict=True) if keys}

    def _list(self, slot: int) -> Command:
        # Never fewer than a batch takes, so a key that a MIGRATE left behind is sure to be listed.
        return ("CLUSTER", "GETKEYSINSLOT", slot, 400)

    def _next_batch(self, pending: dict[int, list[bytes]]) -> tuple[dict[int, list[bytes]], int]:
        batch: dict[int, list[bytes]] = {}
        weight = 0
        for slot, keys in pending.items():
            each = 1 + self._contents.largest[slot] // _BYTES_PER_KEY
            room = (self._size.value - weight) // each
            if room < min(len(keys), _MIGRATE_COST) and batch:
                break
            batch[slot] = keys[: max(1, room)]
            weight += _MIGRATE_COST + each * len(batch[slot])
        return batch, weight

    def _migrate(self, keys: Sequence[bytes], *options: Argument) -> Command:
        # The address is the one by which the source knows the target, which need not be ours.
        node = next(node for node in self._source.view if node.id == self._target.id)
        login = self._target.host.endpoint
        if login.password and self._target_wants_password:
            password = login.password.encode(errors="surrogateescape")
            options += ("AUTH2", login.username, password) if login.username else ("AUTH", password)
        timeout = _STALL_TIMEOUT_MS if self._allow_stall else _TIMEOUT_MS
        return ("MIGRATE", node.host, node.port, "", 0, timeout, *options, "KEYS", *keys)

    def _mend(self, error: ErrorReply, keys: list[bytes]) -> Iterator[Event]:
        said = str(error)
        if "without any password configured" in said and self._target_wants_password:
            self._target_wants_password = False
        elif error.code == "IOERR":
            yield from self._after_timeout(keys)
        elif "BUSYKEY" in said:
            self._settle_copies(keys)
        elif "OOM" in said:
            raise Failure(
                f"{self._target.name} is out of memory. Raise its maxmemory and run again, which closes the open slots."
            )
        elif any(word in said for word in ("MOVED", "CLUSTERDOWN", "LOADING", "READONLY", "TRYAGAIN")):
            raise Disrupted(f"{self._target.name} is changing its role")
        else:
            raise Failure(f"MIGRATE from {self._source.name} to {self._target.name} failed: {said}")

    def _after_timeout(self, keys: list[bytes]) -> Iterator[Event]:
        """The keys may be on both nodes now. Clients have gone on using the source's, so those count."""
        self._timeouts += 1
        if self._timeouts > _MAX_TIMEOUTS:
            raise Failure(
                f"{self._source.name} keeps timing out on {self._target.name}; check the network between them"
            )
        self._target.server.call("PING")
        here = [key for key in keys if _exists(self._source.server, key)]
        if here and isinstance(
            outcome := self._source.server.pipeline([self._migrate(here, "REPLACE")], ("IOERR",))[0], ErrorReply
        ):
            yield from self._mend(outcome, here)
        for key in keys:
            if key not in here and _exists(self._target.server, key):
                message = (
                    f"it was deleted on {self._source.name} while its MIGRATE timed out, so the copy "
                    f"on {self._target.name} may be stale"
                )
                yield Finding("maybe-revived", "warning", show(key), message)

    def _settle_copies(self, keys: list[bytes]) -> None:
        source, target = self._source, self._target
        for key in keys:
            if not (_exists(source.server, key) and _exists(target.server, key)):
                continue
            if self._prefer == "target":
                source.server.call("UNLINK", key)
            elif self._prefer == "source" or _value(source.server, key) == _value(target.server, key):
                source.server.call(*self._migrate([key], "REPLACE"))
            else:
                raise Failure(
                    f"{show(key)} has different values on {source.name}, which clients read now, and on {target.name}. "
                    "Its slot stays open. Look at both, then run --repair with --prefer source or --prefer target."
                )


def set_slots(server: Server, slots: Sequence[int], *state: Argument) -> None:
    send_slot_commands(server, [("CLUSTER", "SETSLOT", slot, *state) for slot in slots])


def send_slot_commands(server: Server, commands: Sequence[Command]) -> list[Any]:
    try:
        return server.pipeline(commands)
    except Refused as refusal:
        if refusal.code != "ERR" or refusal.forbidden:
            raise
        # The slot's owner or a node's role is not what we saw.
        raise Disrupted(f"{server.endpoint.address}: {refusal}") from None


def _ask(server: Server, *command: Argument) -> Any:
    return server.pipeline([("ASKING",), command], allow=("ASK",))[1]


def _exists(server: Server, key: bytes) -> bool:
    return bool(_ask(server, "EXISTS", key) == 1)


def _value(server: Server, key: bytes) -> object:
    """Two servers dump the same hash or set in different orders."""
    if not (scan := {b"hash": "HSCAN", b"set": "SSCAN"}.get(_ask(server, "TYPE", key))):
        return _ask(server, "DUMP", key)
    cursor = b"0"
    items: set[tuple[bytes, ...]] = set()
    while True:
        cursor, flat = _ask(server, scan, key, cursor, "COUNT", 500)
        items.update(zip(flat[::2], flat[1::2], strict=True) if scan == "HSCAN" else zip(flat))
        if cursor == b"0":
            return items
