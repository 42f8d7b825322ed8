"""Room for new data. A server that evicts makes room by dropping keys that nobody asked to remove."""

from collections.abc import Iterator
from dataclasses import replace

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.units import format_size
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory

MOST_GROWTH = 10  # a collection that is loaded without its compact encoding takes up to so many times its memory


def is_out_of_memory(server: ReadOnlyServer, memory: Memory) -> bool:
    """Return whether a server is over its maxmemory and has no key that it may evict, so a primary refuses writes."""
    return 0 < memory.limit < memory.used and not evictable_keys(server, memory)


def evictable_keys(server: ReadOnlyServer, memory: Memory) -> int:
    """Return how many of a server's keys the policy in `memory` may evict: all, those with a TTL, or none."""
    field = "keys" if memory.policy.startswith("allkeys") else "expires"
    return sum(int(fields[field]) for fields in server.databases().values()) if memory.evicts else 0


def harm_of_larger_backlog(server: ReadOnlyServer, size: int, before: int) -> str | None:
    """Return a message if raising repl-backlog-size from `before` to `size` bytes would exceed maxmemory, or None.

    The backlog counts against maxmemory as it fills. A growth within the reserve is bearable.
    """
    info = server.info("memory")
    memory = Memory.from_info(info)
    growth = size - int(info.get("mem_replication_backlog", 0))
    if not memory.limit or size - before <= memory.reserve or growth <= memory.free:
        return None
    return (
        f"a repl-backlog-size of {format_size(size)} does not fit in the {format_size(memory.free)} left below its "
        f"maxmemory, so it would {memory.harm}"
    )


def check_backlog(name: str, server: ReadOnlyServer, incoming: int = 0) -> Iterator[Finding]:
    """Raise Failure if the replication backlog that a server makes for its first sync would not fit in maxmemory.

    Yield a warning instead if the server refuses writes already, or would evict no more than the reserve.
    `name` is the server's name in the message, and `incoming` the bytes of data that it gets before that sync.
    It does nothing for a server that has a backlog already, or has no maxmemory.
    """
    replication, memory = server.info("replication"), Memory.of(server)
    memory = replace(memory, used=memory.used + incoming)
    size = int(replication.get("repl_backlog_size", 0))
    if replication.get("repl_backlog_active") != "0" or not memory.limit or size <= memory.free:
        return
    shortage = (
        f"makes a replication backlog of {format_size(size)} for its first sync, and has {format_size(memory.free)} "
        f"left below its maxmemory, so it would {memory.harm}"
    )
    is_bearable = size - memory.free <= memory.reserve if memory.evicts else not memory.free
    if not is_bearable:
        raise Failure(f"{name} {shortage}. Raise its maxmemory, or lower its repl-backlog-size")
    yield Finding("near-maxmemory", "warning", name, shortage)


class Headroom:
    """Checks before each batch that it fits below maxmemory, on the servers that have one."""

    def __init__(self, keyspace: ReadOnlyKeyspace) -> None:
        """Set up for this keyspace. No server is asked yet, so none is known to be without a maxmemory."""
        self._keyspace = keyspace
        self._unlimited: set[ReadOnlyServer] = set()

    @property
    def matters(self) -> bool:
        """Whether some primary has a maxmemory, or has not been asked yet."""
        return not self._unlimited.issuperset(self._keyspace.primaries)

    def require(self, needed: int) -> None:
        """Raise Failure unless each primary has room for so many more bytes."""
        for server in self._keyspace.primaries:
            self._require_on(server, needed)

    def require_for(self, key: bytes, needed: int) -> None:
        """Raise Failure unless a key's primary has room for so many more bytes."""
        self._require_on(self._keyspace.primary_of(key), needed)

    def _require_on(self, server: ReadOnlyServer, needed: int) -> None:
        """Raise Failure unless the server has room for `needed` bytes. One without a limit is asked only once."""
        if server not in self._unlimited:
            memory = Memory.of(server)
            memory.require(needed, server.endpoint.address)
            if not memory.limit:
                self._unlimited.add(server)
