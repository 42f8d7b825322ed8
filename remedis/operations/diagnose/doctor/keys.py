"""Checks of single keys."""

from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.text import show
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event, Tally
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.operations.diagnose.doctor.sample import KeySample, SampledKey, take_sample
from remedis.toolkit.advice.remedies import Advice, advise
from remedis.toolkit.keys.families import family_of
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, TYPE_NAMES
from remedis.toolkit.keys.sizing.sizer import KeySizer, has_memory_usage

_SAMPLE = 20_000  # keys of one primary, at most
_LEAST_SAMPLE = 500
_FLEET_SAMPLE = 100_000  # so that a large fleet is still examined in seconds
_MOST_FAMILIES = 20
_BIG = 5 * 2**20
_HUGE = 10 * 2**20
_SLOW_TO_FREE = 2**20


def sampled_keys(check: CheckContext) -> Iterator[Event]:
    """Sample a primary's databases into `check.samples`, for later checks too, and yield findings about big keys.

    Raise Failure if keys cannot be sized without resetting their idle times, unless --allow-touch is given.
    On a replica, raise NotApplicable.
    """
    if not check.is_primary:
        raise NotApplicable
    sizes = {db: int(stats["keys"]) for db, stats in check.server.databases().items()}
    may_read_keys = check.server.keeps_idle_times or check.context.run.allow_touch
    for db, total in sizes.items():
        server = check.context.session.connect(check.server.endpoint, db)
        quota = max(_LEAST_SAMPLE, _share_of_sample(check) * total // sum(sizes.values()))
        sizer = KeySizer(server, may_read_keys=may_read_keys)
        sample = yield from take_sample(server, sizer, quota, total)
        check.samples.append(sample)
        yield Tally(keys=total, sampled_keys=min(total, len(sample.keys)))
        yield from _big_keys(check, sample, may_read_keys)
        if may_read_keys:
            yield from sizer.findings(check.context.host.name)
    check.is_sampled = True
    if sizes and not may_read_keys and not has_memory_usage(check.server):
        raise Failure("without MEMORY USAGE, looking for big keys resets idle times; --allow-touch accepts that")


def advice_on(check: CheckContext, sample: KeySample, key: SampledKey, may_read_keys: bool) -> Advice:
    """Return the remedy for a sampled big key, with a note: a trim, a split or a delete, by the key's type.

    It asks for the key's length only with `may_read_keys`. To recognise a job queue, it may send EXISTS for other keys.
    """
    server = sample.server

    def exists(other: bytes) -> bool:
        """Return whether the server has a key of this name. In a cluster, return False without asking."""
        return not check.member.nodes and bool(server.attempt("EXISTS", other))

    length = (
        server.attempt(LENGTH_COMMANDS[key.type], key.name) if may_read_keys and key.type in LENGTH_COMMANDS else None
    )
    return advise(key.name, key.type, length, server.db, check.context.host.selector, exists)


def _share_of_sample(check: CheckContext) -> int:
    """Return how many keys to sample on one server. It is fewer in a large fleet."""
    return max(_LEAST_SAMPLE, min(_SAMPLE, _FLEET_SAMPLE // len(check.context.selected)))


def _big_keys(check: CheckContext, sample: KeySample, may_read_keys: bool) -> Iterator[Finding]:
    """Yield findings for sampled keys of 5 MB or more, and for large ones whose expiry would stall the server.

    Each is about the largest such key of one family. `may_read_keys` lets the advice read a key's length.
    """
    large = [key for key in sample.keys if key.size >= _SLOW_TO_FREE]
    for key, what in _largest_of_each_family([key for key in large if key.size >= _BIG]):
        advice = advice_on(check, sample, key, may_read_keys)
        severity: Severity = "critical" if key.size >= _HUGE else "warning"
        yield Finding("big-key", severity, show(key.name), advice.after(what), advice.remedy)
    timed = [key for key in large if key.ttl >= 0 and key.type != "string"]
    if timed and check.server.setting("lazyfree-lazy-expire") == "no":
        for key, what in _largest_of_each_family(timed):
            message = f"{what} expires in {format_duration(key.ttl / 1000)}; without lazy expiry that stalls the server"
            yield check.finding("blocking-expiry", "warning", show(key.name), message, "harden")


def _largest_of_each_family(keys: Sequence[SampledKey]) -> Iterator[tuple[SampledKey, str]]:
    """Yield the first key of each family, with words that describe it. `keys` must have the largest first."""
    families: dict[bytes, list[SampledKey]] = {}
    for key in keys:
        families.setdefault(family_of(key.name), []).append(key)
    for name, (key, *others) in list(families.items())[:_MOST_FAMILIES]:
        what = f"a {TYPE_NAMES.get(key.type, key.type)} of about {format_size(key.size)}"
        yield key, what + (f" (the largest of {len(others) + 1:,} such keys {show(name)})" if others else "")
