"""What a value takes in memory, for an engine and version, as MEMORY USAGE would say.

The layouts are those of 64-bit builds with jemalloc. The tests hold each one to a real server.
"""

from dataclasses import dataclass
from functools import lru_cache

_DICT_ENTRY = 24
_LIST_NODE = 40
_LEVEL_ODDS = (0.75, 0.1875, 0.0469, 0.0156)  # of a skiplist node having one level, two, and so on


def allocated(size: int) -> int:
    """Round a size up to jemalloc's classes: steps of 8 up to 64, then four to each doubling."""
    step = 8 if size <= 64 else 1 << ((size - 1).bit_length() - 3)
    return -(-size // step) * step


def _sds(length: int) -> int:
    """Return the bytes of an SDS string of this length with its header and terminator, before the allocator rounds."""
    return length + (2 if length < 32 else 4 if length < 253 else 6 if length < 65_531 else 10)


def string_size(length: int) -> int:
    """Return the bytes that a string of this length takes in a server's memory."""
    return allocated(_sds(length))


@dataclass(frozen=True)
class Model:
    """How much memory one release takes for keys and elements."""

    valkey: bool
    version: tuple[int, ...]

    @property
    def _embeds_keys(self) -> bool:
        """Whether this release stores a key's name inside its object."""
        return self.version >= ((8, 1) if self.valkey else (8, 2))

    @property
    def _embeds_elements(self) -> bool:
        """Whether this release stores a collection's elements in its newer, denser form."""
        return self.version >= ((8, 1) if self.valkey else (8, 6))

    @property
    def _counts_requested_bytes(self) -> bool:
        """Whether this release's MEMORY USAGE is a running total, which leaves out some of the allocator's rounding."""
        return not self.valkey and self.version >= (8, 4)

    def key(self, length: int) -> int:
        """Return the bytes in memory of a key whose name has this length: the name, its object and its table entry."""
        if self._embeds_keys:
            return allocated(17 + _sds(length))
        return _DICT_ENTRY + 16 + allocated(_sds(length))

    def blob(self, length: int) -> int:
        """Return the memory that a listpack or a ziplist of `length` bytes takes inside a list or a stream."""
        exact = self._counts_requested_bytes or self.version < (7,)
        return length if exact else allocated(length)

    def list_node(self, length: int) -> int:
        """Return the bytes in memory of a list's node that has this many packed bytes."""
        return _LIST_NODE + self.blob(length)

    def stream_node(self, length: int) -> int:
        """Return the bytes in memory of a stream's node that has this many packed bytes."""
        return self.blob(length) + (40 if self._embeds_elements else 400)

    @property
    def pending_entry(self) -> int:
        """The bytes of a pending entry, in the group's tree and in its consumer's."""
        return 90 if self._embeds_elements else 560

    def table(self, count: int) -> int:
        """Return the bytes in memory of a hash table for this many entries, without the entries."""
        if self.valkey and self._embeds_elements:  # buckets of seven, and some overflow
            return int(64 * 1.12 * (1 << max(0, count // 7).bit_length()))
        return 8 * (1 << max(2, (count - 1).bit_length()))

    @lru_cache(maxsize=4096)  # noqa: B019
    def element(self, kind: str, length: int, value: int = 0) -> float:
        """Return the bytes in memory of one member or hash field of `length` bytes, in a key of the type `kind`.

        `value` is the length of a hash field's value.
        """
        entry = 0 if self.valkey and self._embeds_elements else _DICT_ENTRY
        exact = self._counts_requested_bytes
        name = _sds(length) if exact and length < 32 else allocated(_sds(length))
        if kind == "set":
            return entry + name
        if kind == "list":
            return (length + (2 if length < 64 else 4)) * (1.005 if exact or self.version < (7,) else 1.02)
        if kind == "zset":
            if not self._embeds_elements:
                return entry + name + 46
            head = 18 if self.valkey else 24
            sizes = (allocated(head + 16 * levels + _sds(length)) for levels in range(1, 5))
            return (0 if self.valkey else 16) + sum(odds * size for odds, size in zip(_LEVEL_ODDS, sizes, strict=True))
        if not self._embeds_elements:
            return entry + name + allocated(_sds(value))
        if (together := _sds(length) + value + 4) <= 128:
            return entry + (together if exact else allocated(together))
        return entry + allocated(_sds(length) + 8) + allocated(_sds(value))

    @property
    def field_ttl(self) -> int:
        """The bytes that a hash field's own TTL adds."""
        return 16
