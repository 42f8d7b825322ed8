"""The end of a server's log. Only known phrases are taken from it, since a line may hold a value or a password."""

import calendar
import posixpath
import re
import time
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext

_MOST_BYTES = 2**20  # of the log, and as much of the one that it was rotated to
_ZONE_STEP = 900
_ZONE_SLACK = 60
_FARTHEST_ZONE = 14 * 3600  # seconds
_MONTHS = [name.encode() for name in ("Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec").split()]  # noqa: SIM905
_LINE = re.compile(
    rb"^(\d{1,10}):([MSC]) (\d\d) (\w{3}) (\d{4}) (\d\d):(\d\d):(\d\d\.\d+) [-.*#] (.{0,200})", re.MULTILINE
)
_PORT = re.compile(rb"Running mode=\w+, port=(\d+)")
# Prints the log's time of change, the machine's zone, and then the rotated log and the log.
_TAIL = """
[ -f "$1" ] || { echo "there is no such file" >&2; exit 1; }
[ -r "$1" ] || { echo "user $(id -un) may not read it" >&2; exit 1; }
echo "$(date -r "$1" +%s 2>/dev/null || echo 0) $(date +%z)"
if [ -f "$1.1" ] && [ "$(wc -c <"$1")" -lt "$2" ]; then tail -c "$2" -- "$1.1" 2>/dev/null; echo; fi
tail -c "$2" -- "$1"
"""


class LogLine(NamedTuple):
    """A line that the server's main process wrote."""

    at: float  # by our clock
    pid: int
    text: str


def read_log(context: PlanContext) -> list[LogLine]:
    """Return this server's last log lines, the oldest first, with their times converted to our clock.

    The file is read through the host's file access. Lines of child processes, and of other servers that share the file,
    are left out. Raise Failure with the cause if it cannot be read.
    """
    host, server = context.host, context.server
    if not host.file_access:
        raise Failure("there is no file access (ansible_connection)")
    pid = int(server.about.get("process_id", 0))
    named = host.text("redis_log_file") or server.setting("logfile")
    # Without a logfile the server writes to its standard output, which a supervisor may have led to a file.
    path = posixpath.join(server.setting("dir") or "", named) if named else f"/proc/{pid}/fd/1"
    try:
        output = host.file_access.shell(context.session.network).run(_TAIL, path, _MOST_BYTES)
    except Failure as failure:
        raise Failure(f"{path}: {failure}" if named else "it goes to no file; redis_log_file can name one") from None
    head, _, text = output.partition(b"\n")
    matches = [match for match in _LINE.findall(text) if match[3] in _MONTHS]
    if not matches or not (named or any(int(match[0]) == pid for match in matches)):
        raise Failure(f"{path} has no line of this server in the usual format")
    offset = _zone(head, _as_if_utc(matches[-1])) + server.now_ms() / 1000 - time.time()
    # Several servers may share one file.
    ports = {int(match[0]): found[1].decode() for match in matches if (found := _PORT.match(match[8]))}
    own = ports.get(pid, server.about.get("tcp_port"))
    is_shared = len({*ports.values(), own}) > 1
    return [
        LogLine(_as_if_utc(match) - offset, int(match[0]), match[8].decode(errors="replace"))
        for match in matches
        if match[1] != b"C" and (int(match[0]) == pid or ports.get(int(match[0]), None if is_shared else own) == own)
    ]


def _as_if_utc(match: tuple[bytes, ...]) -> float:
    """Return a log line's time as a Unix time, as if the log were written in UTC. `match` has the groups of `_LINE`."""
    _, _, day, month, year, hour, minute, second, _ = match
    return calendar.timegm((max(1, int(year)), _MONTHS.index(month) + 1, int(day), int(hour), int(minute), 0)) + float(
        second
    )


def _zone(head: bytes, last_line: float) -> float:
    """Return how many seconds the log's clock is ahead of UTC, or raise Failure if that is not known.

    `last_line` is the last line's time, read as UTC. `head` has the file's mtime and the machine's zone.
    A container may have its own zone, so the two times are compared, and the machine's zone is only the fallback.
    """
    changed, _, zone = head.decode(errors="replace").partition(" ")
    ahead = last_line - (int(changed) if changed.isdecimal() else 0)
    nearest = round(ahead / _ZONE_STEP) * _ZONE_STEP
    if abs(ahead - nearest) <= _ZONE_SLACK and abs(nearest) <= _FARTHEST_ZONE:
        return nearest
    if not re.fullmatch(r"[+-]\d{4}", zone):
        raise Failure("its time zone is not known")
    return (-1 if zone[0] == "-" else 1) * (int(zone[1:3]) * 3600 + int(zone[3:]) * 60)
