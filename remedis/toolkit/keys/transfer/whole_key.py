"""A key that travels on its own, in batches: a big one, a stream, or a hash with TTLs on its fields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

from remedis.core.key_page import KeyPage
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS

_MODULUS = 2**63  # SQLite's integers are signed


class WholeKey(ABC):
    """One key of a source. Its items have the shapes that an archive gives them, and a string's are its pieces.

    A value that only a server can read, such as a module's, is opaque. Its one item is a payload for RESTORE.
    """

    def __init__(self, key: bytes, kind: str, expires_at: int) -> None:
        self.key = key
        self.type = kind
        self.expires_at = expires_at  # 0 without a TTL
        self.lost_field_ttls = False  # whether `batches` has had to leave some out

    @property
    def is_opaque(self) -> bool:
        return self.type not in LENGTH_COMMANDS

    @abstractmethod
    def batches(self) -> Iterator[list[Any]]:
        """Yield all items, in the key's order. A hash, a set or a sorted set may give an item twice."""

    def stream_state(self) -> dict[str, Any] | None:
        """Return a stream's IDs and groups. Ask before `batches`, which then ends at the last ID that this gave."""
        return None

    def length(self) -> int:
        return sum(sum(map(len, items)) if self.type == "string" else len(items) for items in self.batches())

    def watch(self) -> Callable[[], bool]:
        """Return a function that tells, once, whether the key has been written since this call."""
        return lambda: False


class PagedKey(WholeKey):
    """One key of a page, for where it meets a big key of the same name."""

    def __init__(self, page: KeyPage, index: int) -> None:
        super().__init__(page.keys[index], page.type, page.expiries[index])
        self._items = page.items(index)

    def batches(self) -> Iterator[list[Any]]:
        yield self._items


class Digest:
    """A number that stands for a key's contents, whatever the server, the encoding and the batches.

    Archives and journals hold these, so the method must never change. It leaves out what changes by itself or by
    reading: TTLs, fields that have one, and a stream's groups.
    """

    def __init__(self, kind: str, start: int | None = None) -> None:
        self._type = kind
        self._sum = _hash(kind.encode()) if start is None else start
        self._in_order = blake2b(digest_size=8)

    def add(self, items: Sequence[Any]) -> "Digest":
        if self._type == "list":
            self._in_order.update(b"".join([b"%d:%b" % (len(item), item) for item in items]))
        elif self._type in ("hash", "set", "zset", "stream"):
            self._sum += self._sum_of(items)
        else:
            self._in_order.update(b"".join(items))
        return self

    def remove(self, items: Sequence[Any]) -> "Digest":
        """Take out elements of a hash, a set, a sorted set or a stream."""
        self._sum -= self._sum_of(items)
        return self

    @property
    def value(self) -> int:
        in_order = 0 if self._type in ("hash", "set", "zset", "stream") else int.from_bytes(self._in_order.digest())
        return (self._sum + in_order) % _MODULUS

    def _sum_of(self, items: Sequence[Any]) -> int:
        if self._type == "hash":
            items = [b"%d:%b%b" % (len(item[0]), item[0], item[1]) for item in items if len(item) == 2]
        elif self._type == "zset":
            items = [b"%a:%b" % (float(score) + 0.0, member) for member, score in items]  # -0 is stored as 0
        elif self._type == "stream":
            items = [b"".join(b"%d:%b" % (len(word), word) for word in (name, *words)) for name, words in items]
        return sum(map(_hash, items))


def digests_of(page: KeyPage) -> list[int]:
    if page.type == "string":
        start = _hash(b"string")
        return [(start + _hash(value)) % _MODULUS for value in page.values]
    return [Digest(page.type).add(page.items(index)).value for index in range(len(page))]


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())
