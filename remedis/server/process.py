"""A server's process, as its machine shows it."""

import struct

from remedis.core.errors import FileAccessError
from remedis.server.shell import Shell

_READ_MEMORY = """
pid=$1; size=$2; shift 2
for at; do dd if=/proc/$pid/mem bs=1 skip=$at count=$size 2>/dev/null | od -An -v -tx1; echo ,; done
"""


class Process:
    """One process. Looking at it changes nothing."""

    def __init__(self, shell: Shell, pid: str) -> None:
        self._shell = shell
        self._pid = pid

    def title(self) -> str:
        """Return the process's command line as `ps` shows it, or '' if there is no such process."""
        script = 'if [ -d /proc/self ]; then cat "/proc/$1/cmdline"; else ps -o args= -p "$1"; fi 2>/dev/null || true'
        return self._shell.run(script, self._pid).decode(errors="replace").replace("\0", " ")

    def arguments(self) -> list[str] | None:
        """Return the command line that the process started with, or None if it cannot be read.

        Redis overwrites its command line with a title, but argv on the stack still points to copies of the words.
        On Linux, whoever may debug the process can read them there without stopping it.
        """
        try:
            status, _, listed = self._shell.run('cat "/proc/$1/stat" "/proc/$1/cmdline"', self._pid).partition(b"\n")
            words = listed.rstrip(b"\0").split(b"\0")
            if len(words) == 1:
                stack = int(status.rpartition(b")")[2].split()[25])
                (count,) = struct.unpack("<Q", self._peek(8, [stack])[0])
                if not 0 < count < 1000:
                    return None
                pointers = struct.unpack(f"<{count}Q", self._peek(8 * count, [stack + 8])[0])
                words = [word.partition(b"\0")[0] for word in self._peek(256, list(pointers))]
        except (FileAccessError, struct.error, IndexError, ValueError):
            return None
        return [word.decode(errors="replace") for word in words]

    def _peek(self, size: int, addresses: list[int]) -> list[bytes]:
        """Return `size` bytes of the process's memory at each of these addresses."""
        dumps = self._shell.run(_READ_MEMORY, int(self._pid), size, *addresses).decode().split(",")
        return [bytes.fromhex(dump) for dump in dumps[:-1]]
