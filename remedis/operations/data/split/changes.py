"""Which fields of the source a command from a replica's stream changes."""

from collections.abc import Sequence

from remedis.toolkit.keys.transfer.feed import flushes_a_slot, named_elements

_EMPTYING = {b"FLUSHALL", b"FLUSHDB", b"SWAPDB"}
_ACROSS_DATABASES = {b"FLUSHALL", b"SWAPDB", b"MOVE", b"COPY"}


def changed_fields(command: Sequence[bytes], key: bytes) -> Sequence[bytes] | None:
    """Return the fields of `key` that a command changes: empty if it changes none, and None if it may be any."""
    name = command[0].upper()
    if named := named_elements(command):
        return named[1] if key in named[0] else ()
    if name in (b"SET", b"PUBLISH"):  # the key's name is a likely value
        return None if command[1] == key else ()
    return None if name in _EMPTYING or key in command else ()


def changes_in(key: bytes, db: int, command: Sequence[bytes], selected: int | None) -> Sequence[bytes] | None:
    """Return the fields of `key` in database `db` that a command changes, or None if that may be any of them.

    `selected` is the stream's database. While that is None it counts as `db`: a field too many only costs a read.
    """
    if flushes_a_slot(command):
        return None
    return changed_fields(command, key) if selected in (None, db) or command[0].upper() in _ACROSS_DATABASES else ()
