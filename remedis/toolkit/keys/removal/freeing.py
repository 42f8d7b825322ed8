"""When UNLINK frees a key on the command thread, and when that is a stall."""

from collections.abc import Sequence

from remedis.core.errors import CommandError
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.info import as_dict
from remedis.toolkit.keys.key_types import KeyInfo
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.removal.groups import ConsumerGroup, read_groups
from remedis.toolkit.keys.removal.stream_state import MOST_CONSUMERS
from remedis.toolkit.keys.sizing.sizer import FREED_AT_ONCE, KeySizer

# Even UNLINK frees a string on the command thread, at about 0.12 ms a megabyte. So it is with one element.
LARGEST_GENTLE_FREE = 32 * 2**20
_MOST_PENDING = 100_000  # they are freed at about 0.06 µs each


def has_few_parts(sizer: KeySizer, info: KeyInfo) -> bool | None:
    """Return whether a collection has so few elements or nodes that UNLINK frees it on the command thread.

    The nodes of a long list or stream are judged by samples of its memory. None means that those show nothing.
    """
    key, kind, length = info
    if length is None or length <= FREED_AT_ONCE or kind not in ("list", "stream"):
        return length is not None and length <= FREED_AT_ONCE
    # If few nodes are uneven, a larger sample changes nothing.
    one, some, many = (sizer.sample({key: length}, n).get(key, 0) for n in (1, FREED_AT_ONCE, 4096))
    if one == some == many:  # as on Redis 8.8, which samples nothing
        return None
    return some == many and abs(one - many) > many / 10


def heavy_groups(keyspace: ReadOnlyKeyspace, info: KeyInfo) -> list[ConsumerGroup]:
    """Return all groups of a stream if together they hold too much to free on the command thread, and else [].

    It is also [] for another type, for a key whose length was not read, and where XINFO is refused.
    """
    if info.type != "stream" or info.length is None:
        return []
    try:
        groups = run_reads(keyspace, read_groups(info.key))
    except CommandError:
        return []
    pending, consumers = _totals(groups)
    return groups if pending > _MOST_PENDING or consumers > MOST_CONSUMERS else []


def stall_of_groups(
    keyspace: ReadOnlyKeyspace, key: bytes, groups: Sequence[ConsumerGroup], *, is_emptied: bool = False
) -> str:
    """Return why unlinking a stream with these heavy groups stalls the server, or '' if it goes in the background.

    `is_emptied` says that its entries will have been removed by then.
    """
    # The server judges by the nodes, and by the pending entries of the first group alone (lazyfreeGetFreeEffort).
    effort = len(groups) * (1 + groups[0].pending)
    if is_emptied:
        effort += 1
    elif effort <= FREED_AT_ONCE:
        (about,) = keyspace.pipeline([("XINFO", "STREAM", key)], allow=("ERR", "WRONGTYPE"))
        effort += as_dict(about)["radix-tree-nodes"] if isinstance(about, list) else 0
    if effort > FREED_AT_ONCE and keyspace.offers("unlink"):
        return ""
    pending, consumers = _totals(groups)
    if consumers > MOST_CONSUMERS:
        return f"freeing its {consumers:,} consumers in one piece stalls the server"
    return f"freeing its {pending:,} pending entries in one piece stalls the server (`trim --drop-group` is gentle)"


def _totals(groups: Sequence[ConsumerGroup]) -> tuple[int, int]:
    """Return how many pending entries and how many consumers these groups have."""
    return sum(group.pending for group in groups), sum(group.consumers for group in groups)
