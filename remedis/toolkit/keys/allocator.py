"""How a server's process compares with its data, by INFO memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from remedis.server.connection import ReadOnlyServer

_WORTH_RECLAIMING = 8 * 2**20  # bytes; an empty server wastes less
_WORTH_RECLAIMING_SHARE = 0.1


@dataclass(frozen=True)
class Footprint:
    """The memory of one server, in bytes."""

    allocator: str
    data: int
    process: int
    fragmented: int  # unused, in pages that still hold something
    retained: int  # in empty pages that the allocator has not given back yet
    scripts: int
    script_count: int
    defragmenting: bool

    @classmethod
    def of(cls, memory: Mapping[str, str]) -> "Footprint":
        """Return a server's sizes of data, process, fragmentation and scripts, from the fields of INFO memory."""

        def number(*names: str) -> int:
            """Return the first of these fields that INFO has, as a number of at least 0. Return 0 if it has none."""
            return next((max(0, int(memory[name])) for name in names if name in memory), 0)

        return cls(
            allocator=memory.get("mem_allocator", "unknown"),
            data=number("used_memory"),
            process=number("used_memory_rss"),
            fragmented=number("allocator_frag_bytes"),
            retained=number("allocator_rss_bytes"),
            scripts=number("used_memory_scripts_eval", "used_memory_scripts")
            + number("used_memory_vm_eval", "used_memory_lua"),
            script_count=number("number_of_cached_scripts"),
            defragmenting=bool(number("active_defrag_running")),
        )

    @property
    def has_jemalloc(self) -> bool:
        """Whether the server's memory allocator is jemalloc."""
        return self.allocator.startswith("jemalloc")

    @property
    def waste(self) -> int:
        """The most bytes that MEMORY PURGE and a defragmentation could give back to the operating system."""
        beyond_data = max(0, self.process - self.data)
        return min(beyond_data, self.fragmented + self.retained) if self.has_jemalloc else beyond_data

    @property
    def is_worth_reclaiming(self) -> bool:
        """Whether the server wastes enough memory for a purge or a defragmentation to pay off.

        Empty pages count only in part, since jemalloc gives them back by itself within seconds.
        """
        if not self.has_jemalloc:
            return self.matters(self.waste)
        return self.matters(min(self.waste, self.fragmented + self.retained // 8))

    def matters(self, size: int) -> bool:
        """Return whether `size` wasted bytes are worth reclaiming: many in themselves, and as a share of the data."""
        return size > max(_WORTH_RECLAIMING, self.data * _WORTH_RECLAIMING_SHARE)


def has_forked(server: ReadOnlyServer) -> bool:
    """Return whether the server has a child process, as for a dump or an AOF rewrite.

    Meanwhile the server does not update idle times, and does not defragment.
    """
    info = server.info("persistence")
    return "1" in (info.get(f"{child}_in_progress") for child in ("rdb_bgsave", "aof_rewrite", "module_fork"))
