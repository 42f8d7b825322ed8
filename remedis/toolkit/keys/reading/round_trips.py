"""Work on many keys that shares its round trips."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from remedis.core.errors import Failure
from remedis.keyspace.keyspace import Readable, ReadOnlyKeyspace
from remedis.server.pacing import Batches
from remedis.server.protocol import Command, ErrorReply
from remedis.server.refusals import explain

T = TypeVar("T")

# A generator that yields read commands and is sent their replies. An error reply is raised inside it.
Reads = Generator[list[Command], list[Any], T]

_ERRORS_OF_ONE_KEY = ("WRONGTYPE", "NOGROUP", "NOPERM", "ERR")
_NO_LIMIT = 2**62


def ask_each(
    where: Readable,
    batches: Batches,
    prefix: Command,
    keys: Sequence[bytes],
    suffix: Command = (),
    weight_of: Callable[[bytes], int] | None = None,
) -> list[Any]:
    """Send `*prefix key *suffix` for each key, in batches, and return the replies in the order of the keys.

    A key of the wrong type gives None. So does one whose slot has moved, if `where` is a single server.
    `weight_of(key)` says how much a key adds to the size of its batch.
    """
    allowed = ("WRONGTYPE",) if isinstance(where, ReadOnlyKeyspace) else ("WRONGTYPE", "MOVED", "ASK")
    replies: list[Any] = []
    for batch in batches.split(keys, weight_of, max_bytes=_NO_LIMIT, bytes_per_element=1):
        replies += where.each(prefix, batch, suffix, allow=allowed)
    if ErrorReply not in map(type, replies):
        return replies
    return [None if isinstance(reply, ErrorReply) else reply for reply in replies]


def run_reads(where: Readable, reads: Reads[T]) -> T:
    """Run one generator of reads to its end, and return its result or raise its failure."""
    (outcome,) = run_together(where, [reads])
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


def run_together(where: Readable, all_reads: Sequence[Reads[T]]) -> list[T | Failure]:
    """Run generators of reads side by side, one pipeline a round, and return each one's result or its Failure."""
    endpoint = (where.primaries[0] if isinstance(where, ReadOnlyKeyspace) else where).endpoint
    outcomes: dict[int, T | Failure] = {}
    waiting: dict[int, Any] = dict.fromkeys(range(len(all_reads)))
    while waiting:
        commands: list[Command] = []
        spans = {}
        for index, replies in waiting.items():
            reads = all_reads[index]
            try:
                if replies and ErrorReply in map(type, replies):
                    error = next(reply for reply in replies if isinstance(reply, ErrorReply))
                    asked = reads.throw(explain(error, endpoint))
                else:
                    asked = reads.send(replies)
            except StopIteration as end:
                outcomes[index] = end.value
            except Failure as failure:
                outcomes[index] = failure
            else:
                spans[index] = slice(len(commands), len(commands) + len(asked))
                commands += asked
        answers = where.pipeline(commands, allow=_ERRORS_OF_ONE_KEY)
        waiting = {index: answers[span] for index, span in spans.items()}
    return [outcomes[index] for index in range(len(all_reads))]
