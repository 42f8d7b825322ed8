"""Moving slots key by key with MIGRATE, a small window at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Literal

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import ApplyContext
from remedis.framework.events import Event, Progress
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.memory import Memory
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.server.protocol import Argument, Command, ErrorReply
from remedis.toolkit.groups.slots import copies
from remedis.toolkit.groups.slots.loads import NOTABLE
from remedis.toolkit.groups.slots.nodes import list_keys, migration_address, set_slots
from remedis.toolkit.groups.slots.replicas import ReplicaWatch
from remedis.toolkit.groups.slots.spool import NOT_SAVED, REDIRECTS, Spool
from remedis.toolkit.keys.sizing.sizer import THOROUGH, KeySizer

WINDOW = 64  # each change of a window's state makes a node save its map to disk; more slots are hardly faster
WINDOW_KEYS = 5000  # so that Ctrl-C, which finishes the open slots, is quick
_LISTED_KEYS = 2000  # of one slot at a time
_ROUND_BYTES = 16 * 2**20  # the most that is on its way before the target's replicas must confirm it
_BYTES_PER_KEY = 2048  # a bigger key counts as several
_TIMEOUT_MS = 2000  # for each read or write, during which the source serves nobody
_STALL_TIMEOUT_MS = 60_000
_MAX_TIMEOUTS = 5


def windows(slots: Sequence[int], keys: Sequence[int], most_slots: int, most_keys: int) -> Iterator[list[int]]:
    """Yield the slots in batches of at most `most_slots` slots and `most_keys` keys.

    `keys` has the number of keys in each slot. A slot with more than `most_keys` is a batch of its own.
    """
    window: list[int] = []
    held = 0
    for slot in slots:
        if window and (len(window) >= most_slots or held + keys[slot] > most_keys):
            yield window
            window = []
            held = 0
        window.append(slot)
        held += keys[slot]
    yield window


class ClassicMover:
    """Moves keys in rounds: copy them to the spool, MIGRATE them, and wait until the target's replicas have them."""

    def __init__(
        self,
        context: ApplyContext,
        source: Member,
        target: Member,
        require_gentle: Callable[[ReadOnlyServer, bytes, int], None],
        *,
        allow_stall: bool,
        prefer: Literal["source", "target"] | None = None,
    ) -> None:
        """Prepare a move. `require_gentle(server, key, size)` must raise if a key is too big to MIGRATE.

        `allow_stall` raises MIGRATE's timeout for a big key from 2 s to a minute.
        `prefer` says which copy to keep of a key that both nodes have.
        """
        self._source = source
        self._target = target
        self._context = context
        self._folder = context.run.state.folder
        self._require_gentle = require_gentle
        self._allow_stall = allow_stall
        self._prefer = prefer
        self._address = migration_address(source, target)
        self._batches = source.server.session.batches(start=32)
        self._claims = target.server.session.batches(start=8)
        self._sizer: dict[int, KeySizer] = {}
        self._timeouts = 0
        self._target_wants_password = True
        # The round under way: the source's database, and each key's slot and size.
        self._server = context.writable(source.server)
        self._slots: dict[bytes, int] = {}
        self._sizes: dict[bytes, int] = {}

    def move(self, slots: Sequence[int], watch: ReplicaWatch, progress: Progress) -> Iterator[Event]:
        """Move slots by MIGRATE: open them on both sides, send every key, and give them to the target.

        If the cluster has replicas, keys stay in a spool file until `watch` shows that the target's replicas have them.
        Any other order of these steps loses keys, or sends clients round in circles.
        Yield `progress`, and warnings on single keys. After a failure the slots stay open.
        """
        source, target = self._source, self._target
        giver, taker = self._context.writable(source.server), self._context.writable(target.server)
        set_slots(taker, slots, "IMPORTING", source.id)
        set_slots(giver, slots, "MIGRATING", target.id)
        # From here on the source takes no new key in these slots, so no other database can get one.
        for server in map(self._context.writable, source.databases()):
            if self._allow_stall:
                server.wire().socket.settimeout(2 * _STALL_TIMEOUT_MS / 1000)
            while self._begin_round(server, slots):
                if watch.may_fail_over:
                    yield from self._send_with_spool(watch, progress)
                else:
                    yield from self._send(None, set(), progress)
        # In batches, since the target tells every node of the cluster about each slot.
        for batch in self._claims.split(slots):
            set_slots(taker, batch, "NODE", target.id)
        try:
            set_slots(giver, slots, "NODE", target.id)
        except TransientError:
            # A node that has lost its last slot turns into a replica, and has no more use for the news.
            if source.server.info("replication")["role"] == "master":
                raise

    def _begin_round(self, server: Server, slots: Sequence[int]) -> bool:
        """Choose the next round's keys, up to 16 MB from these slots on `server`, and return whether there are any.

        Store `server` and each key's slot and size for `_send`. The keys are sized anew, since they may have grown
        since the plan. Raise Failure if a key would stall a server, or if the target has no room for the round.
        """
        listed = list_keys(server, slots, _LISTED_KEYS)
        self._server = server
        self._sizes = {}
        self._slots = {key: slot for slot, listing in zip(slots, listed, strict=True) for key in listing.keys}
        if server.db not in self._sizer:
            self._sizer[server.db] = KeySizer(server)
        total = 0
        for key, size in zip(self._slots, self._sizer[server.db].measure(list(self._slots), THOROUGH), strict=True):
            if total and total + size > _ROUND_BYTES:
                break
            if size >= NOTABLE:
                self._require_gentle(server, key, size)
            self._sizes[key] = size
            total += size
        if total:  # the plan has checked this, but clients fill the target too
            Memory.of(self._target.server).require(total, self._target.name)
        return bool(self._sizes)

    def _send_with_spool(self, watch: ReplicaWatch, progress: Progress) -> Iterator[Event]:
        """Save the round's keys to a spool, send them, and delete the spool once the target's replicas have them.

        Yield `progress`, and a warning for each key that is too big for the spool.
        After an error the spool's file stays, with only the keys that were sent.
        """
        spool = Spool(self._source.id, watch.position(), atomic=False)
        for _ in spool.copy(self._server, self._sizes, float("inf")):
            yield progress
        yield from spool.findings()
        spool.save(self._folder)
        sent: set[bytes] = set()
        try:
            yield from self._send(spool, sent, progress)
            spool.offset_after = watch.position().offset
            watch.find_replicas()  # one may have joined during the round
            yield from watch.confirm(progress)
        except BaseException:
            # Keys that have not left may yet be deleted on the source, and must not come back then.
            spool.keys = {(db, key): saved for (db, key), saved in spool.keys.items() if key in sent}
            spool.save(self._folder)
            raise
        spool.remove(self._folder)

    def _send(self, spool: Spool | None, sent: set[bytes], progress: Progress) -> Iterator[Event]:
        """MIGRATE the round's keys in batches, add each to `sent`, and yield `progress` after each batch.

        With a `spool`, each key's copy in it is read again just before the key leaves. Errors go to `_handle_error`.
        """
        server, sizes = self._server, self._sizes
        most_bytes = spool.batch_bytes if spool else MAX_BATCH_BYTES
        # One MIGRATE a request. If the target hangs, each one in a pipeline would hold the source for its own timeout.
        for slot, keys in groupby(sizes, self._slots.__getitem__):
            for batch in self._batches.split(
                list(keys), sizes.__getitem__, max_bytes=most_bytes, bytes_per_element=_BYTES_PER_KEY
            ):
                # The values are read again as they leave, so that the spool has what clients wrote in between.
                saved = [key for key in batch if spool.keys.get((server.db, key)) != NOT_SAVED] if spool else []
                # What is left is read in the same request, before a client can change it.
                commands = [
                    *Spool.reads(saved),
                    self._migrate(batch),
                    ("CLUSTER", "GETKEYSINSLOT", slot, 2 * len(batch)),
                ]
                sent.update(batch)
                *replies, outcome, left = server.pipeline(commands, allow=("IOERR", "ERR", *REDIRECTS))
                if spool:
                    spool.note(server, saved, replies)
                if isinstance(outcome, ErrorReply):
                    yield from self._handle_error(outcome, [key for key in batch if key in left])
                yield progress

    def _migrate(self, keys: Sequence[bytes], *options: Argument) -> Command:
        """Return the MIGRATE command for these keys, with the target's login. Nothing is sent."""
        login = self._target.host.endpoint
        if self._target_wants_password and (accepted := self._target.server.link.password):
            password = accepted.encode(errors="surrogateescape")
            options += ("AUTH2", login.username, password) if login.username else ("AUTH", password)
        may_take_long = self._allow_stall and any(self._sizes[key] >= NOTABLE for key in keys)
        timeout = _STALL_TIMEOUT_MS if may_take_long else _TIMEOUT_MS
        return ("MIGRATE", *self._address, "", self._server.db, timeout, *options, "KEYS", *keys)

    def _handle_error(self, error: ErrorReply, keys: list[bytes]) -> Iterator[Event]:
        """Recover from the error that a MIGRATE of `keys` got, or raise Failure (TransientError if roles are changing).

        After a needless password, later MIGRATEs send none. After a timeout the keys are sent again, which may yield
        warnings. Of a key that both nodes have, one copy is kept.
        """
        said = str(error)
        if "without any password configured" in said:
            self._target_wants_password = False
        elif error.code == "IOERR":
            yield from self._after_timeout(keys)
        elif "BUSYKEY" in said:
            self._resolve_duplicates(keys)
        elif "OOM" in said:
            raise Failure(
                f"{self._target.name} is out of memory. Raise its maxmemory and run again, which closes the open slots."
            )
        elif any(word in said for word in ("MOVED", "CLUSTERDOWN", "LOADING", "READONLY", "TRYAGAIN")):
            raise TransientError(f"{self._target.name} is changing its role")
        else:
            raise Failure(f"MIGRATE from {self._source.name} to {self._target.name} failed: {said}")

    def _after_timeout(self, keys: list[bytes]) -> Iterator[Event]:
        """Send again, with REPLACE, the keys that the source still has after a MIGRATE timed out.

        Clients use the source's copies. Yield a warning for each key that only the target has. Raise Failure after
        too many timeouts.
        """
        self._timeouts += 1
        if self._timeouts > _MAX_TIMEOUTS:
            raise Failure(
                f"{self._source.name} keeps timing out on {self._target.name}; check the network between them"
            )
        self._target.server.call("PING")
        here = [key for key in keys if copies.exists(self._server, key)]
        if here and isinstance(
            outcome := self._server.pipeline([self._migrate(here, "REPLACE")], ("IOERR",))[0], ErrorReply
        ):
            yield from self._handle_error(outcome, here)
        for key in keys:
            if key not in here and copies.exists(self._target.database(self._server.db), key):
                message = (
                    f"it was deleted on {self._source.name} while its MIGRATE timed out, so the copy "
                    f"on {self._target.name} may be stale"
                )
                yield Finding("maybe-revived", "warning", show(key), message)

    def _resolve_duplicates(self, keys: list[bytes]) -> None:
        """Leave one copy, on the target, of each of these keys that both nodes have. --prefer says whose value stays.

        Without --prefer, raise Failure if the two values differ.
        """
        source = self._server
        target = self._target.database(self._server.db)
        for key in keys:
            if not (copies.exists(source, key) and copies.exists(target, key)):
                continue
            if self._prefer == "target":
                source.call("UNLINK", key)
            elif self._prefer == "source" or copies.are_equal(source, target, key, self._sizes[key]):
                source.call(*self._migrate([key], "REPLACE"))
            else:
                raise Failure(
                    f"{show(key)} has different values on {self._source.name}, which clients read now, and on "
                    f"{self._target.name}. Its slot stays open. Look at both, then run `rebalance --repair` with "
                    "--prefer source or --prefer target."
                )
