"""Checks of memory, and an account of where it is."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from remedis.core.results import Finding, Table
from remedis.core.text import show
from remedis.core.units import format_size
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext
from remedis.toolkit.keys.allocator import Footprint

_NEARLY_FULL, _FULL = 0.9, 0.98  # of maxmemory
_MANY_SCRIPTS = 2000  # no application writes this many by hand
_FRAGMENTED = 32 * 2**20  # bytes
_FRAGMENTED_SHARE = 0.5  # of the data
_HEADROOM = 1.25
_FAMILIES_SHOWN = 5
# The findings whose remedy gives back a part's memory.
_CURES = {
    "client buffers": ("client-buffer", "clients-near-limit"),
    "scripts": ("script-cache",),
    "fragmentation": ("fragmentation",),
}


class Part(NamedTuple):
    """Memory that one thing takes."""

    name: str
    size: int
    family: str | None = None


def scripts(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if the script cache holds very many scripts, or takes much memory.

    The number of cached scripts is recorded as a metric.
    """
    footprint = Footprint.of(check.memory_info)
    check.metrics["cached_scripts"] = footprint.script_count
    if footprint.script_count >= _MANY_SCRIPTS or (
        footprint.script_count > 100 and footprint.matters(footprint.scripts)
    ):
        message = (
            f"{footprint.script_count:,} scripts take {format_size(footprint.scripts)}. A client writes values into "
            "its scripts, and must pass them as KEYS and ARGV instead"
        )
        yield check.finding("script-cache", "warning", "scripts", message, "reclaim", scripts=True)


def fragmentation(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if much of the process's memory is lost to fragmentation.

    The remedy is `reclaim` with jemalloc, and `restart` with any other allocator.
    """
    footprint = Footprint.of(check.memory_info)
    # The Lua engine's memory is in the process, and not in used_memory.
    waste = (
        min(footprint.waste, footprint.fragmented) if footprint.has_jemalloc else footprint.waste - footprint.scripts
    )
    if waste < max(_FRAGMENTED, footprint.data * _FRAGMENTED_SHARE):
        return
    message = (
        f"the process takes {format_size(footprint.process)} for {format_size(footprint.data)} of data: removed keys "
        f"have left {format_size(waste)} of gaps"
    )
    if footprint.has_jemalloc:
        yield check.finding("fragmentation", "warning", "memory", message, "reclaim")
    else:
        message += f". With {footprint.allocator}, only a restart closes them"
        yield check.finding("fragmentation", "warning", "memory", message, "restart", check=True)


def account(check: CheckContext) -> Iterator[Event]:
    """Yield a table of what the memory is used for, and a finding if it is near maxmemory.

    The finding is critical if the server is full and refuses writes. Its remedy is that of an earlier finding about the
    largest part, or else a higher limit. The memory in use and the limit are recorded as metrics.
    """
    usage = check.memory
    check.metrics |= {"memory_used_bytes": usage.used, "memory_limit_bytes": usage.limit}
    parts = _parts(check, check.memory_info)
    yield Table("memory", {"part": "text", "size": "bytes"}, [[part.name, part.size] for part in parts])
    if not usage.limit or usage.used < usage.limit * _NEARLY_FULL:
        return
    refuses = usage.policy == "noeviction"
    message = f"{format_size(usage.used)} of {format_size(usage.limit)} is used; at the limit it "
    message += "refuses writes" if refuses else f"evicts keys ({usage.policy})"
    counted = [part for part in parts if part.name != "fragmentation"]  # that is outside maxmemory
    message += ". It is in " + ", ".join(f"{part.name} ({format_size(part.size)})" for part in counted[:4])
    if not (remedy := _cure_of(check, counted[0])):
        message += ". Raise the limit only if the machine has room"
        remedy = raise_limit(check, check_only=True)
    yield Finding(
        "memory",
        "critical" if refuses and usage.used >= usage.limit * _FULL else "warning",
        "maxmemory",
        message,
        remedy,
    )


def raise_limit(check: CheckContext, *, check_only: bool = False) -> str:
    """Return the `harden` command line that sets maxmemory a quarter above the limit or the use, whichever is more.

    `check_only` adds --check to it.
    """
    megabytes = math.ceil(max(check.memory.used, check.memory.limit) * _HEADROOM / 2**20) + 1
    return check.context.command("harden", only=True, set=[f"maxmemory={megabytes}mb"], check=check_only)


def _parts(check: CheckContext, info: Mapping[str, str]) -> list[Part]:
    """Return what the memory is used for, such as key families, buffers and scripts, the largest part first.

    `info` is the memory section of INFO. A family's size is an estimate from the sample.
    """

    def size(name: str) -> int:
        """Return a field of INFO memory in bytes, or 0 if the server lacks it."""
        return int(info.get(name, 0))

    footprint = Footprint.of(info)
    replication = max(
        size("mem_replication_backlog") + size("mem_clients_slaves"), size("mem_total_replication_buffers")
    )
    overheads = [
        Part("client buffers", size("mem_clients_normal")),
        Part("replication", replication),
        Part("the AOF buffer", size("mem_aof_buffer")),
        Part("the server itself", size("used_memory_startup")),
    ]
    keys = max(0, footprint.data - sum(part.size for part in overheads) - size("used_memory_scripts"))
    families = [
        Part(
            f"keys {show(name)}",
            round(sum(key.size for key in members) * (sample.scale if len(members) > 1 else 1)),
            show(name),
        )
        for sample in check.samples
        for name, members in sample.families.items()
    ]
    families = sorted(families, key=lambda part: -part.size)[:_FAMILIES_SHOWN]
    others = Part("other keys" if families else "keys", keys - sum(part.size for part in families))
    parts = [*families, others, *overheads, Part("scripts", footprint.scripts), Part("fragmentation", footprint.waste)]
    return sorted((part for part in parts if part.size > 0), key=lambda part: -part.size)


def _cure_of(check: CheckContext, part: Part) -> str:
    """Return the remedy that an earlier check of this server has found for this part of the memory, or ''.

    That is one for client buffers, scripts or fragmentation, or for the part's family of keys.
    """
    cures = (found for found in check.found if found.code in _CURES.get(part.name, ()) or found.subject == part.family)
    return next((found.remedy for found in cures if found.remedy), "")
