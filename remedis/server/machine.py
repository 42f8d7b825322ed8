"""The machine that a server runs on: its files and its processes, here or over SSH.

Everything is a short POSIX shell script, so that one code path serves both, with or without sudo.
"""

import shlex
import struct
import subprocess
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath

from remedis.errors import Failure
from remedis.server.endpoint import SshTarget
from remedis.server.network import Network

MAX_FILE_SIZE = 8 * 2**20
_TIMEOUT = 30.0
_MARK = b"remedis-output\n"  # a login shell may print a greeting first

_CAN_REPLACE = """
file=$(readlink -f -- "$1") && folder=$(dirname -- "$file") || exit 1
[ -w "$folder" ] || { echo "the folder $folder is read-only for user $(id -un)" >&2; exit 1; }
owner=$(ls -lnd -- "$file" | awk '{print $3}')
[ "$(id -u)" = 0 ] || [ "$(id -u)" = "$owner" ] ||
    { echo "$file belongs to another user than $(id -un)" >&2; exit 1; }
"""
# The new file starts as a copy of the model, which gives it the mode, the owner and the attributes.
# The input is the new content, and then, if $4 is given, the $4 bytes that the file must still hold.
_REPLACE = """
set -e
file=$(readlink -f -- "$1"); model=${3:-$file}; new=$(dirname -- "$file")/.remedis.$$.new
trap 'rm -f -- "$new"' EXIT
identity() { ls -lnd -- "$1" | awk '{print substr($1, 1, 10), $3, $4}'; }
cp -a -- "$model" "$new"
read_only=; [ -w "$new" ] || { read_only=yes; chmod u+w "$new"; }
cat >"$new"
[ "$(wc -c <"$new")" -eq $(($2 + ${4:-0})) ] || { echo "the transfer was cut short" >&2; exit 1; }
expected=$(tail -c +$(($2 + 1)) "$new" | cksum)
dd if=/dev/null of="$new" bs=1 seek="$2" 2>/dev/null
[ -z "$read_only" ] || chmod u-w "$new"
[ "$(identity "$new")" = "$(identity "$model")" ] || { echo "cannot keep its owner and mode" >&2; exit 1; }
sync "$new" 2>/dev/null || sync
# The kernel frees this lock on the folder however the script ends. Some file systems have no such locks.
if command -v flock >/dev/null; then exec 9<"$(dirname -- "$file")"; flock 9 2>/dev/null || true; fi
[ -z "$4" ] || [ "$(cksum <"$file")" = "$expected" ] || { echo changed; exit; }
mv -f -- "$new" "$file"
sync "$(dirname -- "$file")" 2>/dev/null || true
"""
_READ_MEMORY = """
pid=$1; size=$2; shift 2
for at; do dd if=/proc/$pid/mem bs=1 skip=$at count=$size 2>/dev/null | od -An -v -tx1; echo ,; done
"""

_locks: dict[str, threading.Lock] = {}


@dataclass(frozen=True)
class Machine:
    network: Network
    ssh: SshTarget | None
    become: str | None

    @property
    def name(self) -> str:
        return self.ssh.host if self.ssh else "this machine"

    @property
    def lock(self) -> threading.Lock:
        """Held during an edit, since servers on one machine can share files. Other processes meet `replace`."""
        return _locks.setdefault(self.name, threading.Lock())

    def run(self, script: str, *arguments: object, stdin: bytes = b"") -> bytes:
        script = f"export LC_ALL=C; echo {_MARK.decode()}{script}"
        words = ["sh", "-c", script, "sh", *map(str, arguments)]
        if self.become:
            words = ["sudo", "-n", "-u", self.become, "--", *words]
        if self.ssh:
            code, output, errors = self.network.ssh.run(self.ssh, shlex.join(words), stdin, _TIMEOUT)
        else:
            try:
                # In a session of its own, Ctrl-C cannot cut an edit in half.
                raw = [word.encode(errors="surrogateescape") for word in words]  # UTF-8 whatever the locale
                done = subprocess.run(raw, input=stdin, capture_output=True, timeout=_TIMEOUT, start_new_session=True)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise Failure(f"cannot run {words[0]}: {getattr(error, 'strerror', 'no answer in time')}") from None
            code, output, errors = done.returncode, done.stdout, done.stderr
        said = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {code}"
        if _MARK not in output:
            cure = " ansible_become needs sudo without a password." if self.become else ""
            raise Failure(f"cannot run commands on {self.name}: {said}.{cure}")
        if code:
            raise FileTrouble(said)
        return output.partition(_MARK)[2]

    def read(self, path: str) -> bytes:
        content = self.run('head -c "$2" -- "$1"', path, MAX_FILE_SIZE + 1)
        if len(content) > MAX_FILE_SIZE:
            raise FileTrouble(f"{path} is larger than the limit of {MAX_FILE_SIZE >> 20} MB")
        return content

    def expand(self, pattern: str) -> list[str]:
        """The files that match a glob, in the order in which a server includes them."""
        found = self.run('IFS=; for file in $1; do [ ! -e "$file" ] || printf "%s\\0" "$file"; done', pattern)
        return found.decode(errors="surrogateescape").split("\0")[:-1]

    def check_replaceable(self, path: str) -> None:
        self.run(_CAN_REPLACE, path)

    def back_up(self, path: str, *, hidden: bool) -> str:
        """A hidden backup stays out of `include conf.d/*`."""
        file = PurePosixPath(self.run('readlink -f -- "$1"', path).decode(errors="surrogateescape").rstrip("\n"))
        backup = file.with_name(f"{'.' * hidden}{file.name}.remedis-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.bak")
        self.run('cp -a -- "$1" "$2" || { rm -f -- "$2"; exit 1; }', file, backup)
        return str(backup)

    def replace(self, path: str, content: bytes, like: str = "", *, expected: bytes | None = None) -> None:
        """Swap the content atomically. A symlink stays one; the mode and owner stay, or become those of `like`.

        With `expected` it is a compare-and-set, which raises FileChanged if the file holds anything else.
        """
        expected_size = "" if expected is None else len(expected)
        if self.run(_REPLACE, path, len(content), like, expected_size, stdin=content + (expected or b"")):
            raise FileChanged(f"someone else has just edited {path}; run again")

    def remove(self, path: str) -> None:
        self.run('rm -f -- "$1"', path)

    def link_target(self, path: str) -> str | None:
        return self.run('readlink -- "$1" || true', path).decode(errors="surrogateescape").rstrip("\n") or None

    def relink(self, path: str, target: str) -> None:
        self.run('ln -s -- "$2" "$1.$$" && mv -f -- "$1.$$" "$1"', path, target)

    def title(self, pid: str) -> str:
        """How a process is listed; empty if there is none."""
        script = 'if [ -d /proc/self ]; then cat "/proc/$1/cmdline"; else ps -o args= -p "$1"; fi 2>/dev/null || true'
        return self.run(script, pid).decode(errors="replace").replace("\0", " ")

    def arguments(self, pid: str) -> list[str] | None:
        """The command line that a process started with, or None where that cannot be read.

        A server overwrites it with its title, but first points argv at copies. On Linux, argc and argv are
        at the start of the stack, and whoever may debug the process can read them there without stopping it.
        """
        try:
            status, _, listed = self.run('cat "/proc/$1/stat" "/proc/$1/cmdline"', pid).partition(b"\n")
            words = listed.rstrip(b"\0").split(b"\0")
            if len(words) == 1:
                stack = int(status.rpartition(b")")[2].split()[25])
                (count,) = struct.unpack("<Q", self._peek(pid, 8, [stack])[0])
                if not 0 < count < 1000:
                    return None
                pointers = struct.unpack(f"<{count}Q", self._peek(pid, 8 * count, [stack + 8])[0])
                words = [word.partition(b"\0")[0] for word in self._peek(pid, 256, list(pointers))]
        except (FileTrouble, struct.error, IndexError, ValueError):
            return None
        return [word.decode(errors="replace") for word in words]

    def _peek(self, pid: str, size: int, addresses: list[int]) -> list[bytes]:
        dumps = self.run(_READ_MEMORY, int(pid), size, *addresses).decode().split(",")
        return [bytes.fromhex(dump) for dump in dumps[:-1]]


class FileTrouble(Failure):
    """The machine was reached, but a file could not be read or written."""


class FileChanged(FileTrouble):
    """A file was edited between our reading it and our writing it."""
