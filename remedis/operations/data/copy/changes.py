"""Which keys a command from the source's stream changes, and which of their elements."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from remedis.toolkit.keys.transfer.feed import flushes_a_slot, named_elements

# Their only key is the first argument. Of any other command, each argument may be a key: one too many costs a look.
_ON_ONE_KEY = frozenset(
    b"""
    SET SETEX PSETEX SETNX GETSET APPEND SETRANGE SETBIT BITFIELD INCR INCRBY DECR DECRBY PFADD RESTORE
    LPUSH RPUSH LPUSHX RPUSHX LPOP RPOP LTRIM LREM LSET LINSERT XDEL XSETID GEOADD
    ZPOPMIN ZPOPMAX ZREMRANGEBYRANK ZREMRANGEBYSCORE ZREMRANGEBYLEX
    """.split()
)
# They leave what a key holds by name as it is: they set its TTL, or work at the ends of a stream or on its groups.
_AT_THE_EDGES = frozenset(b"PEXPIREAT PEXPIRE EXPIRE EXPIREAT PERSIST XADD XTRIM XACK XCLAIM".split())
_ON_NO_KEY = frozenset(b"PING MULTI EXEC REPLCONF PUBLISH SPUBLISH SCRIPT FUNCTION".split())
_ENTRY_ID = re.compile(rb"\d+-\d+")


class KeyChange(NamedTuple):
    """A change to a key. `db` is None where the stream has not said which database it is in."""

    db: int | None
    key: bytes
    is_whole: bool  # whether any part of the key may have changed
    name: bytes | None = None  # the field or member that has


class Flushed(Exception):
    """The source has been emptied, or swapped for other data."""


def changes_of(
    command: Sequence[bytes],
    db: int | None,
    covers: Callable[[int], bool],
    chosen: Callable[[list[bytes]], list[bytes]],
) -> list[KeyChange]:
    """Return the changes that one command of the replication stream may make to the chosen keys.

    `db` is the stream's database, if known. `covers` tells whether a database is followed, and `chosen` filters names.
    Raise Flushed if the command empties or swaps a database that is followed, or empties a slot.
    Each KeyChange has the database, the key, whether any part of it may have changed, and else the field or member, if
    the command names one.
    """
    name = command[0].upper()
    is_here = db is None or covers(db)
    if name == b"FLUSHALL" or (name == b"FLUSHDB" and is_here):
        raise Flushed(name.decode())
    if name == b"SWAPDB" and any(covers(int(word)) for word in command[1:]):
        raise Flushed(name.decode())
    if flushes_a_slot(command):
        raise Flushed("CLUSTER FLUSHSLOT")
    if name in (b"MOVE", b"COPY"):
        return [KeyChange(None, key, True) for key in chosen(list(command[1:3]))]
    if name in _ON_NO_KEY or not is_here:
        return []
    if name in (b"XADD", b"XTRIM") and _trims_only_acknowledged(command):
        return [KeyChange(db, key, True) for key in chosen([command[1]])]
    if name in _AT_THE_EDGES or name == b"XGROUP":
        return [KeyChange(db, key, False) for key in chosen([command[2 if name == b"XGROUP" else 1]])]
    if named := named_elements(command):
        keys, names = named
        return [KeyChange(db, key, False, each) for key in chosen(list(keys)) for each in names]
    candidates = command[1:2] if name in _ON_ONE_KEY else command[1::2] if name == b"MSET" else command[1:]
    return [KeyChange(db, key, True) for key in chosen(list(candidates))]


def _trims_only_acknowledged(command: Sequence[bytes]) -> bool:
    """Return whether an XADD or XTRIM has the option ACKED, which also removes entries from a stream's middle."""
    for before, word in pairwise(map(bytes.upper, command[1:])):
        if word == b"ACKED":
            return True
        if _ENTRY_ID.fullmatch(word) and before not in (b"MINID", b"=", b"~"):  # the new entry's fields come next
            break
    return False
