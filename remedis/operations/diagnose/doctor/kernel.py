"""Checks of the machine's kernel, where remedis can reach its files."""

import re
from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.units import format_size
from remedis.framework.events import Event
from remedis.keyspace.members import replicas_in
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable

_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
_OVERCOMMIT = "/proc/sys/vm/overcommit_memory"
_MUCH_SWAP = 4 * 2**20


def kernel(check: CheckContext) -> Iterator[Event]:
    """Yield findings if the server is in swap, transparent huge pages are on, or it forks and overcommit is not 1.

    Without file access to the server's machine, raise NotApplicable.
    Raise Failure if the machine has no /proc.
    """
    server = check.server
    if not check.context.host.file_access:
        raise NotApplicable
    status = f"/proc/{server.about.get('process_id')}/status"
    files = check.context.machine.read_existing([_HUGE_PAGES, _OVERCOMMIT, "/proc/meminfo", status])
    if _OVERCOMMIT not in files:
        raise Failure("its machine has no /proc")
    process = files.get(status, "")
    # In a container, a server's process id means another process on the machine.
    if re.search(r"Name:\s*(redis|valkey)", process) and (swapped := _size(process, "VmSwap")) >= _MUCH_SWAP:
        message = (
            f"{format_size(swapped)} of it is in swap, and a read from there stalls it. Free memory on the machine"
        )
        yield Finding("kernel", "warning", "swap", message, "sudo sysctl -w vm.swappiness=1")
    if "[always]" in files.get(_HUGE_PAGES, "") and server.setting("disable-thp") != "yes":
        message = "they make each write after a fork copy 2 MB. Set this at boot too, and restart the server"
        yield Finding("kernel", "warning", "transparent huge pages", message, f"echo madvise | sudo tee {_HUGE_PAGES}")
    forks = server.setting("save") or server.setting("appendonly") == "yes" or replicas_in(check.member.replication)
    if forks and (mode := files[_OVERCOMMIT].strip()) != "1":
        is_tight = mode == "2" or check.memory.used > _size(files.get("/proc/meminfo", ""), "MemAvailable")
        severity: Severity = "warning" if is_tight else "info"
        message = f"is {mode}, so a snapshot or a full sync can fail when memory is short. Set it in /etc/sysctl.d too"
        yield Finding("kernel", severity, "vm.overcommit_memory", message, "sudo sysctl -w vm.overcommit_memory=1")


def _size(text: str, name: str) -> int:
    """Return the field `name` of /proc/meminfo or /proc/PID/status in bytes, or 0 if `text` lacks it."""
    found = re.search(rf"^{name}:\s*(\d+) kB", text, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
