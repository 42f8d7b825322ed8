"""A key that travels on its own, in batches: a big one, a stream, or a hash with TTLs on its fields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from math import inf
from typing import Any

from remedis.core.key_page import KeyPage
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS

CLOCK_ERROR_MS = 1000  # clocks differ, and before 7.0 an expiry is worked out from PTTL, which varies a little
GROUPS_IN_FLUX = 2**62  # in place of a digest of groups, while remedis itself changes them
_MODULUS = 2**63  # SQLite's integers are signed


class WholeKey(ABC):
    """One key of a source. Its items have the shapes that an archive gives them, and a string's are its pieces.

    A value that only a server can read, such as a module's, is opaque. Its one item is a payload for RESTORE.
    """

    def __init__(self, key: bytes, kind: str, expires_at: int) -> None:
        """Describe the key. `expires_at` is in milliseconds since 1970, or 0 without a TTL."""
        self.key = key
        self.type = kind
        self.expires_at = expires_at  # 0 without a TTL
        self.lost_field_ttls = False  # whether `batches` has had to leave some out

    @property
    def is_opaque(self) -> bool:
        """Whether its type is one whose elements remedis cannot read, such as a module's."""
        return self.type not in LENGTH_COMMANDS

    @abstractmethod
    def batches(self) -> Iterator[list[Any]]:
        """Yield all items in batches, in the key's order. A hash, a set or a sorted set may give an item twice."""

    def stream_state(self) -> dict[str, Any] | None:
        """Return a stream's IDs and groups, or None for any other key. This default always returns None.

        Call it before `batches`, which then ends at the last ID that this gave.
        """
        return None

    def length(self) -> int:
        """Return its number of elements, or of bytes for a string. This default counts them by reading all batches."""
        return sum(sum(map(len, items)) if self.type == "string" else len(items) for items in self.batches())

    def watch(self) -> Callable[[], bool]:
        """Return a function that tells, once, whether the key has been written since this call. By default, never.

        An override also brings `expires_at` up to date, so that it belongs to the contents that are read next.
        """
        return lambda: False

    def is_gone(self) -> bool:
        """Return whether the source no longer has the key. False by default."""
        return False

    def begins_as_watched(self) -> bool:
        """Return whether this is a stream whose first entry is still the one that `watch` saw. False by default."""
        return False


class PagedKey(WholeKey):
    """One key of a page, for where it meets a big key of the same name."""

    def __init__(self, page: KeyPage, index: int) -> None:
        """Take the name, the type, the expiry and the items of the key at `index` of the page."""
        super().__init__(page.keys[index], page.type, page.expiries[index])
        self._items = page.items(index)

    def batches(self) -> Iterator[list[Any]]:
        """Yield all of the key's items as one batch, from memory."""
        yield self._items


class Digest:
    """A number that stands for a key's contents, whatever the server, the encoding and the batches.

    Archives and journals hold these, so the method must never change. It leaves out the fields that have a TTL, since
    they go by themselves. `with_metadata` adds the key's own TTL and a stream's groups.
    """

    def __init__(self, kind: str, start: int | None = None) -> None:
        """Begin an empty digest for a key of this type, or go on from `start`, the value of an earlier digest.

        Going on works only for a hash, a set, a sorted set or a stream.
        """
        self._type = kind
        self._sum = _hash(kind.encode()) if start is None else start
        self._in_order = blake2b(digest_size=8)

    def add(self, items: Sequence[Any]) -> "Digest":
        """Add a batch of elements, and return the digest itself."""
        if self._type == "list":
            self._in_order.update(b"".join([b"%d:%b" % (len(item), item) for item in items]))
        elif self._type in ("hash", "set", "zset", "stream"):
            self._sum += self._sum_of(items)
        else:
            self._in_order.update(b"".join(items))
        return self

    def remove(self, items: Sequence[Any]) -> "Digest":
        """Subtract elements of a hash, a set, a sorted set or a stream from the digest, and return it."""
        self._sum -= self._sum_of(items)
        return self

    @property
    def value(self) -> int:
        """The digest as a number."""
        in_order = 0 if self._type in ("hash", "set", "zset", "stream") else int.from_bytes(self._in_order.digest())
        return (self._sum + in_order) % _MODULUS

    def _sum_of(self, items: Sequence[Any]) -> int:
        """Return the sum of the items' hashes, which ignores their order. Fields that have a TTL are left out."""
        if self._type == "hash":
            items = [b"%d:%b%b" % (len(item[0]), item[0], item[1]) for item in items if len(item) == 2]
        elif self._type == "zset":
            items = [b"%a:%b" % (float(score) + 0.0, member) for member, score in items]  # -0 is stored as 0
        elif self._type == "stream":
            items = [b"".join(b"%d:%b" % (len(word), word) for word in (name, *words)) for name, words in items]
        return sum(map(_hash, items))


def digests_of(page: KeyPage) -> list[int]:
    """Return the digest of each key, with its TTL."""
    if page.type == "string":
        start = _hash(b"string")
        contents = [start + _hash(value) for value in page.values]
    else:
        contents = [Digest(page.type).add(page.items(index)).value for index in range(len(page))]
    return list(map(with_metadata, contents, page.expiries))


def with_metadata(digest: int, expires_at: int, groups: int = 0) -> int:
    """Return the digest of a key's contents plus its expiry (ms) and `groups`, the digest of a stream's groups.

    It is a plain sum, so that `is_among` can allow for an expiry that is a little off.
    """
    return (digest + expires_at + groups) % _MODULUS


def is_among(digest: int, known: Iterable[int]) -> bool:
    """Return whether a digest is one of these, allowing for an expiry that is up to a second off.

    Before Redis 7.0 an expiry reads a little different each time.
    """
    return any((digest - each + CLOCK_ERROR_MS) % _MODULUS <= 2 * CLOCK_ERROR_MS for each in known)


def digest_of_groups(stream: dict[str, Any] | None) -> int:
    """Return a number for a stream's groups: how far each has read, and its pending entries. Without any, it is 0."""
    total = 0
    for group in stream["groups"] if stream else ():
        place = b"%b %b" % (group["last_delivered_id"], group["name"])
        total += _hash(place)
        total += sum(_hash(b"%b %d %b %b" % (entry[0], entry[3], entry[1], place)) for entry in group["pending"])
    return total % _MODULUS


def _hash(data: bytes) -> int:
    """Return a 64-bit hash of the bytes."""
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def outlives(expires_at: int | None, other: int | None) -> bool:
    """Return whether `expires_at` is over a second later than `other`. Both are Unix ms, and 0 or None is never."""
    return (expires_at or inf) > (other or inf) + CLOCK_ERROR_MS
