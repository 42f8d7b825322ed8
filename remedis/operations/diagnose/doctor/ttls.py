"""Checks of how long keys live: too many that end together, and lives that fill the memory."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from statistics import median_low

from remedis.core.results import Finding, Severity
from remedis.core.text import show
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext
from remedis.operations.diagnose.doctor.families import expire_family
from remedis.operations.diagnose.doctor.sample import KeySample, SampledKey
from remedis.toolkit.advice.queues import shape_of
from remedis.toolkit.keys.families import OTHERS

_WAVE = 10_000  # milliseconds
_WAVE_KEYS = 50_000  # that expire in that time
_LEAST_SAMPLED = 30  # keys
_ABOVE_STEADY = 5  # times as many as an even flow of the family's keys would give
_LONG = 14 * 86_400_000  # milliseconds
_SHORTER = "7d"
_LARGE_SHARE = 0.25  # of the data
_SHORT_OF_MEMORY = 0.5  # of maxmemory
_VERY_LARGE = 2**30  # bytes
_TOO_SOON = 4000  # milliseconds; such a wave is over before anyone can spread it out


def lengths(check: CheckContext) -> Iterator[Event]:
    """Yield findings for families whose keys expire all at once, or whose long TTLs hold much memory.

    It judges the sampled keys of a primary, without those of job queues. On a replica, raise NotApplicable.
    """
    for sample in check.each_sample():
        for name, keys in sample.families.items():
            timed = [key for key in keys if key.ttl >= 0]
            if name == OTHERS or len(timed) < _LEAST_SAMPLED:
                continue
            if not ((shape := shape_of(timed[0].name, timed[0].type)) and shape.holds_jobs):
                yield from _wave(check, sample, name, sorted(key.ttl for key in timed))
                yield from _long(check, sample, name, [key for key in timed if key.ttl >= _LONG])


def _wave(check: CheckContext, sample: KeySample, name: bytes, ttls: Sequence[int]) -> Iterator[Finding]:
    """Yield a finding if many keys of one family expire at about the same time. `ttls` is sorted, in milliseconds.

    The remedy shortens their TTLs with jitter. There is none if they expire too soon for that.
    """
    due, first = max((bisect_right(ttls, ttl + _WAVE) - index, ttl) for index, ttl in enumerate(ttls))
    steady = len(ttls) * _WAVE / max(ttls[-1], _WAVE)
    if due < max(_LEAST_SAMPLED, _WAVE_KEYS / sample.scale, steady * _ABOVE_STEADY):
        return
    message = (
        f"about {round(due * sample.scale):,} keys expire within the same {format_duration(_WAVE / 1000)}, in "
        f"{format_duration(first / 1000)}. The server will be busy freeing them, and their misses will come at once. "
        "The remedy spreads them out, by ending them sooner; have the application add some jitter too"
    )
    remedy = expire_family(check, sample, name, f"{first // 2000}s", cap=True, jitter=f"{first // 4000}s")
    yield Finding("expiry-wave", "warning", show(name), message, remedy if first >= _TOO_SOON else "")


def _long(check: CheckContext, sample: KeySample, name: bytes, keys: Sequence[SampledKey]) -> Iterator[Finding]:
    """Yield a finding if these keys of the family `name`, which have long TTLs, take a large share of the memory.

    It does so only if the server uses at least half of maxmemory, or the keys take at least a gigabyte.
    """
    size = sum(key.size for key in keys) * sample.scale
    memory = check.memory
    is_short = bool(memory.limit) and memory.used >= memory.limit * _SHORT_OF_MEMORY
    if size < memory.used * _LARGE_SHARE or not (is_short or size >= _VERY_LARGE):
        return
    severity: Severity = "warning" if is_short else "info"
    message = (
        f"about {round(len(keys) * sample.scale):,} keys take {format_size(size)} of the {format_size(memory.used)} in "
        f"use, and stay for some {format_duration(median_low(key.ttl for key in keys) / 1000)} more. The number after "
        "--ttl is yours to choose; lower the application's too"
    )
    yield Finding(
        "long-ttl", severity, show(name), message, expire_family(check, sample, name, _SHORTER, cap=True, jitter="1h")
    )
