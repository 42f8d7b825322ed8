"""How long a request has held a server, where the server's clock also counts the time on the link.

A request of several packets arrives piece by piece. The TIME before it runs with the first packet, and the command
with the last. The server's statistics count only the commands themselves.
"""

import re

from remedis.server.commands import in_capitals
from remedis.server.protocol import Request, pack

STATISTICS = pack([("INFO", "commandstats")])
ONE_PACKET = 1200  # bytes
_LINE = re.compile(r"cmdstat_([^|:]+)[^:]*:calls=(\d+),usec=(\d+)")
_PARSING = 1e-6  # seconds for each command, which the statistics leave out


def seconds_by_statistics(request: Request, before: object, after: object) -> float | None:
    """Return a request's seconds on the server, from INFO commandstats before and after it, or None if unknown.

    It is an upper bound, since other clients' commands of the same names count too.
    """
    if not (isinstance(before, bytes) and isinstance(after, bytes)):
        return None
    names = set(map(in_capitals, {command[0] for command in request.kinds}))
    calls_before, time_before = _totals(before, names)
    calls_after, time_after = _totals(after, names)
    if calls_after - calls_before < request.count:  # they have been reset, or a proxy has answered
        return None
    return (time_after - time_before) / 1e6 + request.count * _PARSING


def _totals(statistics: bytes, names: set[str]) -> tuple[int, int]:
    """Return how often the commands of these names have run, and for how many microseconds."""
    lines = [line for line in _LINE.findall(statistics.decode(errors="replace")) if line[0].upper() in names]
    return sum(int(calls) for _, calls, _ in lines), sum(int(usec) for _, _, usec in lines)
