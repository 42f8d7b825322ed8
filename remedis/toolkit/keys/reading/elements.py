"""The commands for one element of a hash, a set or a sorted set. All three are treated as fields with values."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.reading.values import ValueReader

CollectionType = Literal["hash", "set", "zset"]
PRESENT = b"1"  # stands for the value of a set's member


def read_element(kind: CollectionType, key: bytes, name: bytes) -> Command:
    """Return the command that reads one element by its name: a value, a membership or a score."""
    return ({"hash": "HGET", "set": "SISMEMBER", "zset": "ZSCORE"}[kind], key, name)


def value_of_reply(reply: bytes | int | None) -> bytes | None:
    """Return the reply to `read_element` as a value: PRESENT for a set's member, and None for an absent element."""
    if isinstance(reply, int):
        return PRESENT if reply else None
    return reply


def element_is(kind: CollectionType, key: bytes, name: bytes, value: bytes | None) -> tuple[Command, Any]:
    """Return a guard, (read command, expected reply), that an element has this value. None means it is absent."""
    return read_element(kind, key, name), int(value is not None) if kind == "set" else value


def write_element(kind: CollectionType, key: bytes, name: bytes, value: bytes | None) -> Command:
    """Return the command that sets an element, or that removes it if the value is None."""
    if value is None:
        return ({"hash": "HDEL", "set": "SREM", "zset": "ZREM"}[kind], key, name)
    if kind == "hash":
        return ("HSET", key, name, value)
    return ("SADD", key, name) if kind == "set" else ("ZADD", key, value, name)


def add_element(kind: CollectionType, key: bytes, name: bytes, value: bytes) -> Command:
    """Return the command that adds an element unless it is there. It answers 1 if it has added it."""
    if kind == "hash":
        return ("HSETNX", key, name, value)
    return ("SADD", key, name) if kind == "set" else ("ZADD", key, "NX", value, name)


class ElementReader:
    """Reads the elements of a collection, in batches that are bounded by time and by bytes."""

    def __init__(self, keyspace: ReadOnlyKeyspace, values: ValueReader, kind: CollectionType) -> None:
        """Set up to read keys of the type `kind` through `values`, with a batch size that adapts to the server."""
        self._keyspace = keyspace
        self._values = values
        self._kind = kind
        self._batches = keyspace.session.batches(limit=1024)

    def pages(self, key: bytes) -> Iterator[Sequence[Any]]:
        """Scan a key, and yield pages of (name, value). An element that exists throughout comes at least once.

        The value is a hash field's value, a sorted set's score, or PRESENT for a set's member.
        """
        if self._kind == "hash":
            yield from self._values.pages(key, "hash")
            return
        cursor = b"0"
        while True:
            with self._batches.batch() as batch:
                cursor, names = run_reads(
                    self._keyspace, self._values.next_names(key, self._kind, cursor, b"*", batch.size)
                )
            if self._kind == "set" or not names:
                yield [(name, PRESENT) for name in names]
            else:  # ZSCAN can round a score that ZSCORE gives exactly
                yield from ([item for item in page if item[1] is not None] for page in self.read(key, names))
            if cursor == b"0":
                return

    def read(self, key: bytes, names: Sequence[bytes]) -> Iterator[list[tuple[bytes, bytes | None]]]:
        """Yield these names with their values, a batch at a time. A missing element has the value None."""
        if self._kind == "hash":
            yield from self._values.field_pages(key, names)
            return
        for batch in self._batches.split(names, len):
            replies = self._keyspace.pipeline([read_element(self._kind, key, name) for name in batch])
            yield list(zip(batch, map(value_of_reply, replies), strict=True))
