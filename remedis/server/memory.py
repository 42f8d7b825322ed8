"""A server's memory against its maxmemory."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from remedis.core.errors import Failure
from remedis.core.units import format_size

if TYPE_CHECKING:
    from remedis.server.connection import ReadOnlyServer

COPIES_OF_A_BATCH = 8  # in replies, requests and Lua's heap, with room to spare
REPLY_BUFFER = 16 * 1024  # a connection has this much anyway
_PLENTY = 64 * 2**20  # a batch that keeps to its time is far smaller than this
_RESERVE = 0.05  # of maxmemory, for the application's own growth and for buffers
_LEAST_RESERVE = 2**20  # a few connections with a batch each


@dataclass(frozen=True)
class Memory:
    """A server's memory in use, its maxmemory and its eviction policy."""

    used: int
    limit: int  # 0 where there is none
    policy: str

    @classmethod
    def of(cls, server: "ReadOnlyServer") -> "Memory":
        """Ask a server for its memory now."""
        return cls.from_info(server.info("memory"))

    @classmethod
    def from_info(cls, info: dict[str, str]) -> "Memory":
        """Return the memory in a server's INFO, without the buffers that do not count for eviction."""
        used = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
        return cls(used, int(info.get("maxmemory", 0)), info.get("maxmemory_policy", "noeviction"))

    @property
    def free(self) -> int:
        """The bytes left below maxmemory."""
        return max(0, self.limit - self.used)

    @property
    def evicts(self) -> bool:
        """Whether going over the limit costs keys."""
        return bool(self.limit) and self.policy != "noeviction"

    @property
    def harm(self) -> str:
        """What the server does above its maxmemory, in words that follow "it would"."""
        return f"evict keys ({self.policy})" if self.evicts else "refuse writes"

    @property
    def reserve(self) -> int:
        """The bytes below maxmemory that remedis leaves to the application: a share of it, with a minimum."""
        return max(_LEAST_RESERVE, int(self.limit * _RESERVE))

    @property
    def room(self) -> int | None:
        """The bytes that remedis may use, or None where there is no maxmemory."""
        return max(0, self.free - self.reserve) if self.limit else None

    @property
    def for_traffic(self) -> int | None:
        """The most bytes for one command and a request's replies, or None unless the server is a nearly full cache."""
        if not self.evicts or self.free >= _PLENTY:
            return None
        return max(REPLY_BUFFER, self.free // COPIES_OF_A_BATCH)

    def require(self, needed: int, address: str) -> None:
        """Raise Failure unless `needed` more bytes fit below maxmemory, less the reserve.

        `address` names the server in the error.
        """
        if self.room is not None and needed > self.room:
            raise Failure(
                f"{address} has {format_size(self.room)} of room below its maxmemory, less a reserve of "
                f"{format_size(self.reserve)}, and about {format_size(needed)} is needed: it would {self.harm}. "
                "Raise maxmemory or free some memory, then run again."
            )
