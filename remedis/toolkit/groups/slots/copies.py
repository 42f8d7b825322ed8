"""A key that is on both nodes of an open slot. No more is read from the target than the source's copy holds."""

from collections.abc import Sequence
from typing import Any

from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Argument, Command

_PAGE = 32  # elements


def exists(server: ReadOnlyServer, key: bytes) -> bool:
    """Return whether a node itself has a key, also in a slot that it is importing."""
    return bool(_ask(server, "EXISTS", key) == 1)


def are_equal(source: ReadOnlyServer, target: ReadOnlyServer, key: bytes, size: int) -> bool:
    """Return whether two nodes hold the same value under this key. Its TTL is not compared.

    `size` is the bytes of the source's copy, which is small enough to move. A far larger copy on the target counts
    as different, and is not read.
    """
    if (kind := _ask(source, "TYPE", key)) != _ask(target, "TYPE", key):
        return False
    if kind in (b"hash", b"set"):
        return _same_elements(source, target, key, is_hash=kind == b"hash")
    theirs = target.pipeline([("ASKING",), ("MEMORY", "USAGE", key, "SAMPLES", 4096)], allow=("ERR", "NOPERM"))[1]
    if isinstance(theirs, int) and theirs > 4 * size + 4096:
        return False
    return bool(_ask(source, "DUMP", key) == _ask(target, "DUMP", key))


def _same_elements(source: ReadOnlyServer, target: ReadOnlyServer, key: bytes, *, is_hash: bool) -> bool:
    """Return whether two nodes have the same elements in a hash or a set.

    Two servers dump the same hash or set in different orders.
    """
    length, scan = ("HLEN", "HSCAN") if is_hash else ("SCARD", "SSCAN")
    if _ask(source, length, key) != _ask(target, length, key):
        return False
    cursor = b"0"
    for batch in source.session.batches(limit=_PAGE).without_end():
        if not isinstance(page := _ask(source, scan, key, cursor, "COUNT", batch.size), list):
            return False
        cursor, flat = page
        if not _holds(target, key, flat, is_hash=is_hash):
            return False
        if cursor == b"0":
            break
    return True


def _holds(target: ReadOnlyServer, key: bytes, flat: Sequence[bytes], *, is_hash: bool) -> bool:
    """Return whether the target's set or hash `key` has everything in `flat`, one page of an SSCAN or HSCAN reply.

    `flat` has members or, with `is_hash`, fields and values in turn.
    """
    if not is_hash:
        return all(reply == 1 for reply in _ask_all(target, [("SISMEMBER", key, member) for member in flat]))
    names = flat[::2]
    values = list(flat[1::2])
    if _ask_all(target, [("HSTRLEN", key, name) for name in names]) != list(map(len, values)):
        return False
    return _ask_all(target, [("HGET", key, name) for name in names]) == values


def _ask(server: ReadOnlyServer, *command: Argument) -> Any:
    """Send one command after ASKING, and return its reply."""
    return _ask_all(server, [command])[0]


def _ask_all(server: ReadOnlyServer, commands: Sequence[Command]) -> list[Any]:
    """Send each command after ASKING, and return their replies. An ASK error counts as a reply."""
    return server.pipeline([part for command in commands for part in (("ASKING",), command)], allow=("ASK",))[1::2]
