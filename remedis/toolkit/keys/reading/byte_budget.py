"""How many bytes of users' values may travel at once, without a stall and without an eviction."""

from remedis.core.errors import Failure
from remedis.core.text import show
from remedis.core.units import format_size
from remedis.keyspace.keyspace import Readable, ReadOnlyKeyspace
from remedis.server.memory import COPIES_OF_A_BATCH, Memory
from remedis.server.pacing import MAX_BATCH_BYTES

# An element cannot be divided. One of this size holds the server for up to 30 ms.
LARGEST_GENTLE_ELEMENT = 8 * 2**20
_MIN_BATCH_BYTES = 8 * 1024  # this much fits in the reply buffer that a connection has anyway
_COPIES_OF_AN_ELEMENT = 3
_MEMBERS_OF_A_BUCKET = 8  # a scan returns whole buckets, and Valkey's hold seven or more
_NO_LIMIT = 2**40


class ElementTooLarge(Failure):
    """One element cannot be read or written without a stall or an eviction."""

    def __init__(self, key: bytes, size: int, *, would_evict: bool = False, is_scanned: bool = False) -> None:
        """Explain that an element of `size` bytes would stall the server or, with `would_evict`, evict keys.

        `is_scanned` says that it would do so only with the others that one step of a scan returns.
        """
        if would_evict:
            harm = "does not fit in the server's free memory, so keys would be evicted. Raise maxmemory, or add"
            harm = f"comes with several others in each step of a scan. That {harm}" if is_scanned else harm
        else:
            harm = "cannot be handled without a stall. To accept that, add"
        self.cause = f"an element of {format_size(size)} {harm} --allow-stall"
        self.key = key
        self.size = size
        self.code = "would-evict" if would_evict else "would-stall"
        super().__init__(f"{show(key)}: {self.cause}")


class ByteBudget:
    """How many bytes a batch or one element may have, on a keyspace or one server. That follows its free memory."""

    def __init__(self, where: Readable, *, allow_stall: bool = False) -> None:
        """Set up a budget for a keyspace or one server. With `allow_stall`, no single element is too large."""
        self._where = where
        self.allow_stall = allow_stall

    def for_batch(self, key: bytes) -> int:
        """Return the most bytes of a batch of several elements, by the free memory of the key's server."""
        memory = self._memory_of(key)
        if not memory.limit:
            return MAX_BATCH_BYTES
        return max(_MIN_BATCH_BYTES, min(MAX_BATCH_BYTES, memory.free // COPIES_OF_A_BATCH))

    def for_element(self, key: bytes) -> int:
        """Return the most bytes that one element may have without stalling the key's server or making it evict.

        With `allow_stall` there is no limit.
        """
        if self.allow_stall:
            return _NO_LIMIT
        memory = self._memory_of(key)
        if not memory.evicts:
            return LARGEST_GENTLE_ELEMENT
        return max(_MIN_BATCH_BYTES, min(LARGEST_GENTLE_ELEMENT, memory.free // _COPIES_OF_AN_ELEMENT))

    def require_gentle(self, key: bytes, size: int) -> None:
        """Raise ElementTooLarge if an element of this size would stall the server, or make it evict keys.

        Before it refuses, it reads the server's memory again.
        """
        if size > self.for_element(key):
            self._memory_of(key, fresh=True)  # what was removed since the last look has made room
            if size > self.for_element(key):
                raise ElementTooLarge(key, size, would_evict=size <= LARGEST_GENTLE_ELEMENT)

    def is_short_of_memory(self, key: bytes) -> bool:
        """Return whether the key's server is so near its maxmemory that eviction, not a stall, limits an element."""
        return self.for_element(key) < LARGEST_GENTLE_ELEMENT

    def require_room_for_scan(self, key: bytes, members: int, size: int) -> None:
        """Raise ElementTooLarge if the members in one SSCAN or ZSCAN reply could make the server evict keys.

        `members` is the key's number of members, and `size` is its memory in bytes.
        """
        mean = size // max(1, members)
        if mean <= _MIN_BATCH_BYTES:
            return
        self._memory_of(key, fresh=True)  # what was removed since the last look has made room
        if self.is_short_of_memory(key) and mean * min(members, _MEMBERS_OF_A_BUCKET) > self.for_element(key):
            raise ElementTooLarge(key, mean, would_evict=True, is_scanned=members > 1)

    def _memory_of(self, key: bytes, *, fresh: bool = False) -> Memory:
        """Return the memory of the server that holds the key, from a recent reading or with `fresh` from a new one."""
        server = self._where.primary_of(key) if isinstance(self._where, ReadOnlyKeyspace) else self._where
        return server.link.recent_memory(fresh=fresh)
