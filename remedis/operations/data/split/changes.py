"""Which fields of the source have changed, by a replica's stream. Their values are read from the primary."""

import threading
import time
from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from remedis.server.replication_stream import ReplicationStream, StreamPosition

_MOST_PENDING = 200_000  # fields; beyond that a full pass is as quick, and takes no memory
_EMPTYING = {b"FLUSHALL", b"FLUSHDB", b"SWAPDB"}
_ZADD_OPTIONS = {b"NX", b"XX", b"GT", b"LT", b"CH", b"INCR"}
# Where the fields are among the words of a command.
_FIELDS = {
    **dict.fromkeys([b"HSET", b"HMSET", b"HSETNX"], slice(2, None, 2)),
    **dict.fromkeys([b"HDEL", b"SADD", b"SREM", b"ZREM"], slice(2, None)),
    **dict.fromkeys([b"HINCRBY", b"HINCRBYFLOAT"], slice(2, 3)),
    **dict.fromkeys([b"ZINCRBY", b"SMOVE"], slice(3, 4)),
}
_WITH_FIELDS_CLAUSE = {b"HSETEX": 2, b"HGETEX": 1, b"HGETDEL": 1, b"HPEXPIREAT": 1, b"HPERSIST": 1}  # words a field


def changed_fields(command: Sequence[bytes], key: bytes) -> Sequence[bytes] | None:
    """The fields of the key that a command from the stream changes. None if that may be any of them."""
    name = command[0].upper()
    if name in _FIELDS:
        return command[_FIELDS[name]] if key in command[1 : 3 if name == b"SMOVE" else 2] else ()
    if name == b"ZADD":
        return (
            list(dropwhile(lambda word: word.upper() in _ZADD_OPTIONS, command[2:]))[1::2] if command[1] == key else ()
        )
    if name in _WITH_FIELDS_CLAUSE and command[1] == key:
        clause = list(dropwhile(lambda word: word.upper() != b"FIELDS", command[2:]))
        return clause[2 :: _WITH_FIELDS_CLAUSE[name]] or None
    if name in (b"SET", b"PUBLISH"):  # the key's name is a likely value
        return None if command[1] == key else ()
    return None if name in _EMPTYING or key in command else ()


class PendingChanges(NamedTuple):
    """What has changed up to a position in the stream, and when the first of it arrived."""

    fields: list[bytes]
    everything: bool
    position: StreamPosition
    since: float


class ChangeFeed:
    """Reads the stream in a thread, so that the replica never has to buffer it while we copy or wait."""

    def __init__(self, stream: ReplicationStream, key: bytes, db: int) -> None:
        self._stream = stream
        self._key = key
        self._db = b"%d" % db
        self._selected = self._db  # until the stream says; a field too many only costs a look
        self._arrived = threading.Condition()
        self._fields: set[bytes] = set()
        self._everything = False
        self._since: float | None = None
        self._closing = False
        self.position = stream.position
        self.fault: Exception | None = None
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def take(self, wait: float) -> PendingChanges:
        with self._arrived:
            self._arrived.wait_for(lambda: self._since or self.fault, wait)
            pending = PendingChanges(
                list(self._fields), self._everything, self.position, self._since or time.monotonic()
            )
            self._fields, self._everything, self._since = set(), False, None
            return pending

    def close(self) -> None:
        self._closing = True
        self._thread.join()

    def _read(self) -> None:
        try:
            while not self._closing:
                self._note(self._stream.read())
        except Exception as fault:
            with self._arrived:
                self.fault = fault
                self._arrived.notify()
        finally:
            self._stream.close()

    def _note(self, commands: list[list[bytes]]) -> None:
        fields: list[bytes] = []
        everything = False
        for command in commands:
            name = command[0].upper()
            if name == b"SELECT":
                self._selected = command[1]
            elif self._selected == self._db or name in (b"FLUSHALL", b"SWAPDB", b"MOVE", b"COPY"):
                changed = changed_fields(command, self._key)
                everything |= changed is None
                fields += changed or ()
        with self._arrived:
            self._fields.update(fields)
            self._everything |= everything or len(self._fields) > _MOST_PENDING
            if self._everything:
                self._fields.clear()
            self.position = self._stream.position
            if fields or everything:
                self._since = self._since or time.monotonic()
                self._arrived.notify()
