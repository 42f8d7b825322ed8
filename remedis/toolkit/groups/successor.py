"""Whether a replica has its primary's data, and would keep it once it is promoted."""

import time
from collections.abc import Callable
from contextlib import suppress

from remedis.core.errors import Failure, TransientError
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.server.connection import ReadOnlyServer
from remedis.server.replication_stream import head_of
from remedis.toolkit.groups.group import Peer
from remedis.toolkit.keys.headroom import Memory

_TICK = 0.005  # seconds
_CATCH_UP = 1.0  # seconds
_COMPARISONS = 3


def require_fit_successor(primary: Peer, replica: Peer) -> None:
    """The old primary will copy its successor, so whatever that one lacks or evicts is gone from both."""
    theirs, ours = Memory.of(replica.live), Memory.of(primary.live)
    # A replica ignores its maxmemory until it is promoted.
    is_stricter = not 0 < ours.limit <= theirs.limit or (theirs.evicts and not ours.evicts)
    if is_stricter and theirs.limit and theirs.used > theirs.limit - theirs.reserve:
        harm = f"evict keys ({theirs.policy})" if theirs.evicts else "refuse writes"
        raise Failure(
            f"{replica.name} holds {format_size(theirs.used)} and has a maxmemory of "
            f"{format_size(theirs.limit)}, so as "
            f"the primary it would {harm}. Give it the maxmemory and the policy of {primary.name}"
        )
    for _ in range(_COMPARISONS):  # a burst of writes can make one look wrong
        before = primary.live.key_count()
        if not has_caught_up(primary.live, replica.live, _CATCH_UP):
            return  # the hand-over waits for that, and asks again
        held = replica.live.key_count()
        if held >= (expected := min(before, primary.live.key_count())) * 0.99:
            return
    raise Failure(
        f"{replica.name} has caught up, and yet has only {count(held, 'key')} of the {expected:,} of {primary.name}. "
        "It has evicted some, or was written to; have it make a full sync"
    )


def has_caught_up(primary: ReadOnlyServer, replica: ReadOnlyServer, seconds: float) -> bool:
    """Whether the replica gets, within this time, all that the primary has now."""
    head = head_of(primary.info("replication"))

    def has_it() -> bool:
        theirs = replica.info("replication")
        linked = theirs.get("master_link_status") == "up" and theirs["master_replid"] == head.replication_id
        return linked and int(theirs["master_repl_offset"]) >= head.offset

    return within(seconds, has_it)


def within(seconds: float, condition: Callable[[], bool]) -> bool:
    """Writers may be waiting, so this is no place to stop or to pause at."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(TransientError):
            if condition():
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(_TICK)
