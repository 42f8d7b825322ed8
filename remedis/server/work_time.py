"""How long a request has held a server, where the server's clock also counts the time on the link.

A request of several packets arrives piece by piece. The TIME before it runs with the first packet, and the command
with the last. The server's statistics count only the commands themselves.
"""

import re

from remedis.server.info import parse_fields, parse_info
from remedis.server.protocol import pack

STATISTICS = pack([("INFO", "commandstats")])
ONE_PACKET = 1200  # bytes
_NAME = re.compile(rb"(?:\A|\r\n)\*\d+\r\n\$\d+\r\n(\w+)\r")
_PARSING = 1e-6  # seconds for each command, which the statistics leave out


def seconds_by_statistics(packed: bytes, count: int, before: object, after: object) -> float | None:
    """Return the most that `count` packed commands can have taken, or None if two replies to STATISTICS do not say.

    Other clients' commands of the same names count too, so it is never too little.
    """
    if not (isinstance(before, bytes) and isinstance(after, bytes)):
        return None
    names = {f"cmdstat_{name.decode().lower()}" for name in set(_NAME.findall(packed))}
    (calls_before, time_before), (calls_after, time_after) = (
        _totals(parse_info(each), names) for each in (before, after)
    )
    if calls_after - calls_before < count:  # they have been reset, or a proxy has answered
        return None
    return (time_after - time_before) / 1e6 + count * _PARSING


def _totals(statistics: dict[str, str], names: set[str]) -> tuple[int, int]:
    ours = [parse_fields(line) for name, line in statistics.items() if name.partition("|")[0] in names]
    return sum(int(each.get("calls", 0)) for each in ours), sum(int(each.get("usec", 0)) for each in ours)
