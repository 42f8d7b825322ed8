"""HOTKEYS, by which Redis 8.6 and later measure the time of the hottest keys. A server has one tracking at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from remedis.server.connection import Server
from remedis.server.info import as_dict
from remedis.server.protocol import ErrorReply

_REFUSALS = ("ERR", "NOPERM")
_MOST_KEYS = 64
_TRACKED_PER_SECOND = 5000  # commands; beyond that it tracks a sample of them
_THEIRS_FOR = 3_600_000  # milliseconds in which someone may still want the results of their own tracking


@contextmanager
def tracking_hot_keys(server: Server, seconds: float) -> Iterator[Counter[bytes]]:
    """Run HOTKEYS during the block, and afterwards fill the yielded counter with each hot key's share of the time.

    The counter stays empty if the server refuses, or someone else uses HOTKEYS.
    If remedis is killed, the server ends the tracking by itself.
    """
    shares: Counter[bytes] = Counter()
    is_ours = _start(server, seconds)
    try:
        yield shares
    finally:
        if is_ours:
            shares.update(_finish(server))


def _start(server: Server, seconds: float) -> bool:
    """Start HOTKEYS tracking for a little over `seconds`, and return whether it has started.

    It does not if the server refuses, or if another tracking is running or began within the last hour.
    """
    (earlier,) = server.pipeline([("HOTKEYS", "GET")], allow=_REFUSALS)
    if isinstance(earlier, ErrorReply):
        return False
    if earlier:
        theirs = as_dict(earlier[0])
        if theirs["tracking-active"] or server.now_ms() - theirs["collection-start-time-unix-ms"] < _THEIRS_FOR:
            return False
    sample = 1 + int(server.info("stats").get("instantaneous_ops_per_sec", 0)) // _TRACKED_PER_SECOND
    options = "METRICS", 1, "CPU", "COUNT", _MOST_KEYS, "DURATION", math.ceil(seconds) + 1, "SAMPLE", sample
    (reply,) = server.pipeline([("HOTKEYS", "START", *options)], allow=_REFUSALS)
    return not isinstance(reply, ErrorReply)


def _finish(server: Server) -> dict[bytes, float]:
    """Stop and reset HOTKEYS tracking, and return each hot key's share of the time."""
    _, reply, _ = server.pipeline([("HOTKEYS", "STOP"), ("HOTKEYS", "GET"), ("HOTKEYS", "RESET")], allow=_REFUSALS)
    if not reply or isinstance(reply, ErrorReply):
        return {}
    result = as_dict(reply[0])
    times = result.get("by-cpu-time-us") or []
    tracked = max(result["all-commands-all-slots-us"] / result["sample-ratio"], sum(times[1::2]), 1)
    return {key: time / tracked for key, time in zip(times[::2], times[1::2], strict=True)}
