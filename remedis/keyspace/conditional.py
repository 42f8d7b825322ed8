"""Writes that happen only if a key still holds what was read from it.

A script does this without minding writes to other parts of the key, and it runs over maxmemory, where
MULTI fails on Redis 7.0 and earlier. WATCH takes its place where scripting is forbidden. It also goes first
for big values, which Lua is slow to take in: the comparison is then made here, not on the server.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import Any, TypeVar

from remedis.core.errors import CommandError
from remedis.keyspace.cluster import slot_of
from remedis.keyspace.conditional_script import MAX_ARGUMENTS as MAX_ARGUMENTS
from remedis.keyspace.conditional_script import AtLeast as AtLeast
from remedis.keyspace.conditional_script import Between, IfTimeAllows, OneOf, as_script, flatten, script_arguments
from remedis.keyspace.keyspace import Keyspace
from remedis.keyspace.transaction import NoAtomicWrite, Transaction
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.server.protocol import Argument, Command, ErrorReply

T = TypeVar("T")

_SCRIPTS_AT_ONCE = 100  # each carries 2 KB of Lua

# The replies of a change's writes, or None if they were not made.
Replies = list[Any] | None


@dataclass(frozen=True, slots=True)
class ConditionalWrite:
    """Writes to one key, and the reads that must first give the expected replies."""

    key: bytes
    guards: Sequence[tuple[Command, Any]]
    writes: Sequence[Command]
    heavy: bool = False  # the guards are too much for one batch, so only WATCH will do

    @property
    def needs_script(self) -> bool:
        """Whether it has a guard or an `IfTimeAllows` write. A plain pipeline can handle neither."""
        return bool(self.guards) or IfTimeAllows in map(type, self.writes)

    @property
    def compares_big_values(self) -> bool:
        """Whether it is marked `heavy`, or its guards expect more than twice MAX_BATCH_BYTES of data."""
        values = (flatten(expected) for _, expected in self.guards if isinstance(expected, bytes | list))
        return self.heavy or sum(sum(map(len, some)) for some in values) > 2 * MAX_BATCH_BYTES


def still_expires(keyspace: Keyspace, key: bytes, at: int, slack_ms: int) -> tuple[Command, Between]:
    """Return a guard that holds if the key still expires within `slack_ms` of `at`, in milliseconds since 1970.

    The guard is a (command, expected reply) pair for a ConditionalWrite. Without PEXPIRETIME, it goes by PTTL.
    """
    if keyspace.offers("pexpiretime"):
        return ("PEXPIRETIME", key), Between(at - slack_ms, at + slack_ms)
    left = at - keyspace.primary_of(key).now_ms()
    return ("PTTL", key), Between(max(0, left - slack_ms - 1000), left + slack_ms)  # time passes until the write


def write_conditionally(keyspace: Keyspace, changes: Sequence[ConditionalWrite]) -> list[bool]:
    """Make each change only if its key still holds what was read. Return for each whether it was made."""
    return [outcome is not None for outcome in run_conditionally(keyspace, changes)]


def run_conditionally(keyspace: Keyspace, changes: Sequence[ConditionalWrite]) -> list[Replies]:
    """Make each change whose guards hold, and return for each its writes' replies, or None if it was not made.

    A change is also not made if its key is written during a WATCH, or now has another type.
    It uses a script, a plain pipeline for changes without guards, and WATCH and MULTI for big values or where scripts
    are forbidden. So the changes need not run in the order given.
    """
    outcomes: dict[int, Replies] = {}
    light = {index: change for index, change in enumerate(changes) if not change.compares_big_values}
    scripted = {index: change for index, change in light.items() if change.needs_script}
    if scripted and (replies := _by_script(keyspace, list(scripted.values()))) is not None:
        outcomes.update(zip(scripted, replies, strict=True))
    if plain := {index: change for index, change in light.items() if index not in outcomes and not change.guards}:
        outcomes.update(zip(plain, _unguarded(keyspace, list(plain.values())), strict=True))
    by_slot: dict[int, list[int]] = {}
    for index in sorted(light.keys() - outcomes.keys()):
        by_slot.setdefault(slot_of(changes[index].key) if keyspace.is_cluster else 0, []).append(index)
    for indexes in by_slot.values():
        outcomes.update(zip(indexes, _by_watch(keyspace, [changes[index] for index in indexes]), strict=True))
    return [
        outcomes[index] if index in light else _with_big_values(keyspace, change)
        for index, change in enumerate(changes)
    ]


def run_spaced(keyspace: Keyspace, changes: Sequence[ConditionalWrite], interval: float) -> list[Replies]:
    """Send changes to one key as a script each, `interval` seconds apart, and only then read the replies.

    Return each change's replies, or None if a guard failed or the key has moved to another node.
    """
    key = changes[0].key
    budget = keyspace.session.budget
    scripts = [as_script([key], [script_arguments(change.guards, change.writes)], budget) for change in changes]
    replies = keyspace.writable(keyspace.primary_of(key)).write_spaced(scripts, interval, allow=("MOVED", "ASK"))
    return [reply[0] if isinstance(reply, list) and isinstance(reply[0], list) else None for reply in replies]


def per_slot(keyspace: Keyspace, count: int, send: Callable[[list[range]], T]) -> T:
    """Call `send` with the indexes of `count` keys, in groups that may share a command, and return its result.

    One server gets one group of all keys. A cluster or a sharded endpoint gets a group for each key.
    A CROSSSLOT error reveals a sharded endpoint, and sets `session.sharded`. Nothing has run then, so `send` is called
    again.
    """
    session = keyspace.session
    if not (keyspace.is_cluster or session.sharded):
        try:
            return send([range(count)])
        except CommandError as refusal:
            if "CROSSSLOT" not in refusal.reply:
                raise
            session.sharded = True
    return send([range(index, index + 1) for index in range(count)])


def in_slices(prefix: Command, arguments: Sequence[Argument], width: int = 1) -> list[Command]:
    """Return commands that each have `prefix` and a slice of the arguments that is short enough for Lua's unpack.

    A group of `width` arguments, such as a field and its value, is never split.
    """
    most = MAX_ARGUMENTS // width * width
    return [(*prefix, *arguments[start : start + most]) for start in range(0, len(arguments), most)]


def _by_script(keyspace: Keyspace, changes: Sequence[ConditionalWrite]) -> list[Replies] | None:
    """Make the changes by EVAL, and return each one's replies, or None for one whose guards failed.

    If scripts are forbidden, note that in the session, and return None in place of the list.
    """
    session = keyspace.session
    if not session.scripting:
        return None
    arguments = [script_arguments(change.guards, change.writes) for change in changes]

    def send(groups: list[range]) -> list[Any]:
        """Run one script for each group of indexes into `changes`, and return the outcome of each change."""
        scripts = [
            as_script([changes[index].key for index in group], map(arguments.__getitem__, group), session.budget)
            for group in groups
        ]
        replies: list[Any] = []
        for start in range(0, len(scripts), _SCRIPTS_AT_ONCE):
            replies += chain.from_iterable(keyspace.pipeline(scripts[start : start + _SCRIPTS_AT_ONCE]))
        return replies

    try:
        replies = per_slot(keyspace, len(changes), send)
    except CommandError as refusal:
        if not refusal.forbids("eval"):
            raise
        session.scripting = False
        return None
    return [reply if isinstance(reply, list) else None for reply in replies]


def _unguarded(keyspace: Keyspace, changes: Sequence[ConditionalWrite]) -> list[Replies]:
    """Send the writes in a plain pipeline, and return each change's replies, or None if it met WRONGTYPE."""
    replies = iter(keyspace.pipeline([write for change in changes for write in change.writes], allow=("WRONGTYPE",)))
    outcomes = [[next(replies) for _ in change.writes] for change in changes]
    # The error means that a key of another type has taken its place.
    return [None if ErrorReply in map(type, outcome) else outcome for outcome in outcomes]


def _with_big_values(keyspace: Keyspace, change: ConditionalWrite) -> Replies:
    """Make a change by WATCH and MULTI, and return its replies, or None if it was not made.

    If the key is written meanwhile, or the server is too full for MULTI, use a script, unless the change is `heavy`.
    Raise NoAtomicWrite if the server refuses the transaction and no script makes the change.
    """
    refusal = None
    try:
        if (outcomes := _transact(keyspace, [change])) is not None:
            return outcomes[0]
    except NoAtomicWrite as no_transaction:
        refusal = no_transaction
    if not change.heavy and (outcomes := _by_script(keyspace, [change])) is not None:
        return outcomes[0]
    if refusal:
        raise refusal
    return None


def _by_watch(keyspace: Keyspace, changes: list[ConditionalWrite]) -> list[Replies]:
    """Make the changes by WATCH and MULTI, and return each one's replies, or None if it was not made.

    They go together, or one by one where a sharded endpoint refuses that.
    """
    if keyspace.is_cluster:  # the keys are of one slot
        return _watch_together(keyspace, changes)
    return per_slot(
        keyspace,
        len(changes),
        lambda groups: [each for some in groups for each in _watch_together(keyspace, changes[some.start : some.stop])],
    )


def _watch_together(keyspace: Keyspace, changes: list[ConditionalWrite]) -> list[Replies]:
    """Make the changes in one transaction, and return each one's replies, or None if it was not made.

    If a watched key is written meanwhile, or a slot is migrating, each change gets a transaction of its own.
    """
    # While a slot is open, its keys may be on two nodes.
    if (len(changes) == 1 or not keyspace.has_open_slots) and (outcomes := _transact(keyspace, changes)) is not None:
        return outcomes
    if len(changes) == 1:
        return [None]
    # One busy key must not hold up the others.
    return [outcome for change in changes for outcome in _watch_together(keyspace, [change])]


def _transact(keyspace: Keyspace, changes: list[ConditionalWrite]) -> list[Replies] | None:
    """WATCH the keys, and make the changes whose guards hold in one transaction.

    Return each change's replies, or None for one whose guards failed. If a watched key was written meanwhile,
    nothing is changed, and the whole result is None.
    """
    transaction = _transaction_on(keyspace, changes[0].key)
    held = _watch_and_compare(transaction, changes)
    replies = transaction.commit([write for change in compress(changes, held) for write in change.writes])
    if replies is None:
        return None
    remaining = iter(replies)
    return [
        list(islice(remaining, len(change.writes))) if holds else None
        for change, holds in zip(changes, held, strict=True)
    ]


def _transaction_on(keyspace: Keyspace, key: bytes) -> Transaction:
    """Return a Transaction, not yet begun, on the server that has the key now.

    In a cluster, it sends EXISTS for the key, and follows a MOVED or an ASK.
    """
    server = keyspace.primary_of(key)
    asking = False
    if keyspace.is_cluster:
        (answer,) = server.pipeline([("EXISTS", key)], allow=("MOVED", "ASK"))
        if isinstance(answer, ErrorReply):
            server, asking = keyspace.router.follow(answer)
    return Transaction(keyspace.writable(server), asking=asking)


def _watch_and_compare(transaction: Transaction, changes: list[ConditionalWrite]) -> list[bool]:
    """WATCH the keys, send the guards' reads, and return for each change whether all its guards hold.

    A change that compares big values must come alone. Its reads go one at a time, up to the first mismatch.
    """
    keys = [change.key for change in changes]
    if changes[0].compares_big_values:
        transaction.watch(keys)
        return [all(_holds(transaction.read([read])[0], expected) for read, expected in changes[0].guards)]
    replies = iter(transaction.watch(keys, [read for change in changes for read, _ in change.guards]))
    matches = [[_holds(next(replies), expected) for _, expected in change.guards] for change in changes]
    return list(map(all, matches))


def _holds(reply: Any, expected: Any) -> bool:
    """Return whether a reply is the expected one, or satisfies an AtLeast, a Between or a OneOf."""
    if isinstance(expected, AtLeast):
        return isinstance(reply, int) and reply >= expected.minimum
    if isinstance(expected, Between):
        return isinstance(reply, int) and expected.minimum <= reply <= expected.maximum
    if isinstance(expected, OneOf):
        return reply in expected.replies
    return bool(reply == expected)
