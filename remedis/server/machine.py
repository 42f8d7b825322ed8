"""The files of the machine that a server runs on: read-only while a task plans, and writable while it applies."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import NamedTuple

from remedis.core.errors import FileAccessError, FileChanged
from remedis.server.process import Process
from remedis.server.shell import TIMEOUT, Shell

_BAD_LINE = "remedis-end-of-check"
MAX_FILE_SIZE = 8 * 2**20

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
if [ -e "$model" ]; then cp -a -- "$model" "$new"; else : >"$new"; chmod 644 "$new"; model=$new; fi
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

_locks: dict[str, threading.Lock] = {}


class Objection(NamedTuple):
    """A config line that a server program refuses, and its reason."""

    line: str
    reason: str


class ReadOnlyMachine:
    """A machine whose files and processes can be looked at."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self.name = shell.name

    def read(self, path: str) -> bytes:
        """Return a file's content. Raise FileAccessError if it is unreadable or larger than MAX_FILE_SIZE."""
        content = self._shell.run('head -c "$2" -- "$1"', path, MAX_FILE_SIZE + 1)
        if len(content) > MAX_FILE_SIZE:
            raise FileAccessError(f"{path} is larger than the limit of {MAX_FILE_SIZE >> 20} MB")
        return content

    def read_existing(self, paths: Sequence[str]) -> dict[str, str]:
        """Return the text of small files by path, in one round trip. Unreadable and empty files are left out."""
        texts = self._shell.run('for file; do cat -- "$file" 2>/dev/null; printf "\\0"; done', *paths)
        return {
            path: text for path, text in zip(paths, texts.decode(errors="replace").split("\0"), strict=False) if text
        }

    def expand(self, pattern: str) -> list[str]:
        """Return the files that match a glob, in the order in which a server includes them."""
        found = self._shell.run('IFS=; for file in $1; do [ ! -e "$file" ] || printf "%s\\0" "$file"; done', pattern)
        return found.decode(errors="surrogateescape").split("\0")[:-1]

    def check_replaceable(self, path: str) -> None:
        """Raise FileAccessError unless our user may write to the file's folder, and is root or the file's owner."""
        self._shell.run(_CAN_REPLACE, path)

    def real_path(self, path: str) -> str:
        """Return a path with all its symbolic links resolved, or '' if it cannot be resolved."""
        return self._shell.run('readlink -f -- "$1" || true', path).decode(errors="surrogateescape").rstrip("\n")

    def link_target(self, path: str) -> str | None:
        """Return where a symbolic link points, or None if it is no link."""
        return self._shell.run('readlink -- "$1" || true', path).decode(errors="surrogateescape").rstrip("\n") or None

    def missing(self, paths: Iterable[str]) -> list[str]:
        """Return those of `paths` that are neither an existing file or folder nor a program on the machine's PATH."""
        script = 'for path; do [ -e "$path" ] || command -v "$path" >/dev/null || echo "$path"; done'
        return self._shell.run(script, *paths).decode(errors="replace").splitlines()

    def sizes(self, prefix: str) -> dict[str, int]:
        """Return the size in bytes, by path, of each readable file whose path starts with `prefix`."""
        script = 'for file in "$1"*; do [ ! -f "$file" ] || wc -c -- "$file" 2>/dev/null || true; done'
        lines = self._shell.run(script, prefix).decode(errors="surrogateescape").splitlines()
        return {path: int(size) for size, path in (line.split(maxsplit=1) for line in lines)}

    def free_space(self, folder: str) -> int:
        """Return the bytes that are free on a folder's file system."""
        return int(self._shell.run('df -Pk -- "$1"', folder).splitlines()[-1].split()[3]) * 1024

    def objection_to(self, program: str, lines: Sequence[str]) -> Objection | None:
        """Have a server program parse config lines, and return the line that it rejects and why, or else None.

        An invalid line is added at the end, so the server never starts. A missing program also gives None.
        """
        script = '[ -x "$1" ] && { "$1" - 2>&1 || true; } || true'
        text = "".join(f"{line}\n" for line in (*lines, _BAD_LINE))
        said = self._shell.run(script, program, stdin=text.encode(errors="surrogateescape")).decode(errors="replace")
        if _BAD_LINE in said or not (quoted := re.search(r"^>>> '(.*)'$", said, re.MULTILINE)):
            return None
        return Objection(quoted[1], said.strip().rpartition("\n")[2])

    def public_key_of(self, path: str) -> bytes | None:
        """Return the public half of the private key in a file, in DER format, or b'' if the file holds no key.

        The private key stays on its machine. Return None without `openssl`, or if the key is unreadable or encrypted.
        """
        script = """
            [ -r "$1" ] && openssl version >/dev/null 2>&1 && ! grep -q ENCRYPTED -- "$1" || exit 0
            printf +; openssl pkey -in "$1" -passin pass: -pubout -outform DER 2>/dev/null || true
        """
        said = self._shell.run(script, path)
        return said[1:] if said else None

    def lacks(self, path: str) -> bool:
        """Return whether an absolute path surely does not exist. It is False below a folder that we may not enter."""
        script = """
            [ ! -e "$1" ] || exit 0
            above=$1; until [ -e "$above" ]; do above=$(dirname -- "$above"); done
            [ -d "$above" ] && [ ! -x "$above" ] || echo absent
        """
        return bool(self._shell.run(script, path))

    def runs(self, about: Mapping[str, str]) -> bool:
        """Return whether the process id in a server's INFO belongs to a Redis or Valkey process on this machine.

        A server in a container normally gives False, since its process id means another process here.
        """
        title = self.process(about.get("process_id", "0")).title()
        return any(
            name in title for name in (PurePosixPath(about.get("executable") or "redis").name, "redis", "valkey")
        )

    def parent_of(self, pid: str) -> str:
        """Return the id of a process's parent, or '' if that is not known."""
        return self._shell.run('sed -n "s/^PPid:[[:space:]]*//p" "/proc/$1/status" || true', pid).decode().strip()

    def version_of(self, program: str) -> str:
        """Return what a program prints for --version."""
        return self._shell.run('"$1" --version', program).decode(errors="replace")

    def tail(self, path: str, lines: int = 20) -> str:
        """Return the last lines of a regular file, or '' if there is no such file."""
        return self._shell.run('[ ! -f "$1" ] || tail -n "$2" -- "$1"', path, lines).decode(errors="replace")

    def unit_properties(self, unit: str) -> dict[str, str]:
        """Return a systemd unit's MainPID and ExecStart by those names, from `systemctl show`."""
        shown = self._shell.run('systemctl show --property=MainPID --property=ExecStart -- "$1"', unit)
        return dict(line.split("=", 1) for line in shown.decode(errors="replace").splitlines() if "=" in line)

    def journal_of(self, unit: str, lines: int = 20) -> str:
        """Return the last lines of a systemd unit's log, from `journalctl`."""
        script = 'journalctl --quiet --no-pager -n "$2" -o cat --unit="$1"'
        return self._shell.run(script, unit, lines).decode(errors="replace")

    def process(self, pid: str) -> Process:
        """Return a Process for reading the command line of the process with this id. Nothing checks that it exists."""
        return Process(self._shell, pid)


class Machine(ReadOnlyMachine):
    """A machine whose files can be changed, and which runs commands."""

    @property
    def lock(self) -> threading.Lock:
        """The thread lock for edits on this machine, whose servers can share files.

        It does not keep other processes out. For those, pass `expected` to `replace`.
        """
        return _locks.setdefault(self.name, threading.Lock())

    def back_up(self, path: str, *, hidden: bool, timeout: float = TIMEOUT) -> str:
        """Copy a file to a timestamped .bak file beside it, and return the copy's path.

        With `hidden`, the name starts with a dot, so that `include conf.d/*` does not read it.
        """
        file = PurePosixPath(self.real_path(path) or path)
        name = f".{file.name}" if hidden else file.name
        backup = file.with_name(f"{name}.remedis-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.bak")
        self._shell.run('cp -a -- "$1" "$2" || { rm -f -- "$2"; exit 1; }', file, backup, timeout=timeout)
        return str(backup)

    def replace(self, path: str, content: bytes, like: str = "", *, expected: bytes | None = None) -> None:
        """Replace or create a file atomically. With `expected`, raise FileChanged if it holds anything else.

        The file keeps its mode and owner, or gets those of the file `like`. Without either, it is readable by all.
        A symbolic link stays, and its target is replaced.
        """
        expected_size = "" if expected is None else len(expected)
        if self._shell.run(_REPLACE, path, len(content), like, expected_size, stdin=content + (expected or b"")):
            raise FileChanged(f"someone else has just edited {path}; run again")

    def remove(self, path: str) -> None:
        """Remove a file, if it exists."""
        self._shell.run('rm -f -- "$1"', path)

    def relink(self, path: str, target: str) -> None:
        """Make a path a symbolic link to the target, in one atomic step."""
        self._shell.run('ln -s -- "$2" "$1.$$" && mv -f -- "$1.$$" "$1"', path, target)

    def run(self, script: str, *arguments: object, stdin: bytes = b"", timeout: float = TIMEOUT) -> bytes:
        """Run a shell script with these arguments, and return its output. Raise Failure if the script fails."""
        return self._shell.run(script, *arguments, stdin=stdin, timeout=timeout)
