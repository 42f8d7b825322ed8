"""HOTKEYS, by which Redis 8.6 and later measure the time of the hottest keys. A server has one tracking at a time."""

import math
from collections import Counter
from dataclasses import dataclass, field

from remedis.server.connection import Server
from remedis.server.info import as_dict
from remedis.server.protocol import ErrorReply

_REFUSALS = ("ERR", "NOPERM")
_MOST_KEYS = 64
_TRACKED_PER_SECOND = 5000  # commands; beyond that it tracks a sample of them
_THEIRS_FOR = 3_600_000  # milliseconds in which someone may still want the results of their own tracking


@dataclass
class Tracking:
    """One tracking. It ends by itself, so a run that is killed leaves none running."""

    seconds: float
    commands_per_second: int
    is_ours: bool = False
    shares: Counter[bytes] = field(default_factory=Counter)

    def start(self, server: Server) -> None:
        (earlier,) = server.pipeline([("HOTKEYS", "GET")], allow=_REFUSALS)
        if isinstance(earlier, ErrorReply):
            return
        if earlier and server.now_ms() - as_dict(earlier[0])["collection-start-time-unix-ms"] < _THEIRS_FOR:
            return
        sample = 1 + self.commands_per_second // _TRACKED_PER_SECOND
        options = "METRICS", 1, "CPU", "COUNT", _MOST_KEYS, "DURATION", math.ceil(self.seconds) + 1, "SAMPLE", sample
        (reply,) = server.pipeline([("HOTKEYS", "START", *options)], allow=_REFUSALS)
        self.is_ours = not isinstance(reply, ErrorReply)

    def finish(self, server: Server) -> None:
        """End it, and take each key's share of the time of all commands."""
        if not self.is_ours:
            return
        _, reply, _ = server.pipeline([("HOTKEYS", "STOP"), ("HOTKEYS", "GET"), ("HOTKEYS", "RESET")], allow=_REFUSALS)
        self.is_ours = False
        if not reply or isinstance(reply, ErrorReply):
            return
        result = as_dict(reply[0])
        times = result.get("by-cpu-time-us") or []
        tracked = max(result["all-commands-all-slots-us"] / result["sample-ratio"], sum(times[1::2]), 1)
        self.shares = Counter({key: time / tracked for key, time in zip(times[::2], times[1::2], strict=True)})
