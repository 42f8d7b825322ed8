"""Checks of families of keys: which never expire, and which an eviction policy would take."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from remedis.core.globs import compile_glob
from remedis.core.results import Finding, Severity
from remedis.core.text import show
from remedis.core.units import format_size
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.operations.diagnose.doctor.sample import KeySample, SampledKey
from remedis.toolkit.advice.queues import TELLTALE_KEYS, Shape, shape_of
from remedis.toolkit.keys.families import OTHERS
from remedis.toolkit.keys.key_types import TYPE_NAMES

_LEAST_FAMILY = 20
_FEW = 0.2  # the share of a family, at most, whose missing TTL looks like an accident
_MANY_RESULTS = 1000  # keys that are known to be the results of finished jobs
_MANY, _VERY_MANY = 10_000, 100_000  # keys of any other family
_SHORT_OF_MEMORY = 0.75  # of maxmemory
_SHORT_LIVED = re.compile(
    rb"(?i)(?<![a-z])(sess|sessions?|cached?|te?mp|tokens?|locks?|otp|nonce|results?|ratelimit)(?![a-z])"
)
_LONG_TTL = "365d"  # a stand-in, which no application is likely to miss


def missing_ttls(check: CheckContext) -> Iterator[Event]:
    """Yield findings for families in which a few keys lack the TTL of the rest, or very many never expire.

    It judges the sampled keys of a primary, and raises NotApplicable on a replica.
    """
    for sample in check.each_sample():
        for name, keys in sample.families.items():
            lasting = [key for key in keys if key.ttl < 0]
            if name == OTHERS or len(keys) < _LEAST_FAMILY or not lasting:
                continue
            shape = shape_of(lasting[0].name, lasting[0].type)
            if len(lasting) > len(keys) * _FEW:
                yield from _family_without_ttl(check, sample, name, lasting, shape)
            elif not (shape and shape.holds_jobs):  # the jobs that wait have no TTL, and must get none
                yield _stragglers(check, sample, name, lasting)


def eviction(check: CheckContext) -> Iterator[Event]:
    """Yield a finding if the eviction policy may evict jobs, or has almost no keys that it may evict.

    The remedy sets another maxmemory-policy. Raise NotApplicable for a replica, or a server that does not evict.
    """
    memory = check.memory
    if not (check.is_primary and memory.evicts):
        raise NotApplicable
    databases = check.server.databases().values()
    keys, with_ttl = (sum(int(fields[name]) for fields in databases) for name in ("keys", "expires"))
    is_stuck = memory.policy.startswith("volatile") and with_ttl < keys / 100
    queue = _a_queue(check, check.samples if is_stuck else check.each_sample())
    if memory.policy.startswith("allkeys") and queue:
        safe = memory.policy.replace("allkeys", "volatile") if with_ttl > keys / 2 else "noeviction"
        message = (
            f"{memory.policy} may evict jobs, such as {show(queue[0])} of {queue[1].library}. Under {safe} they "
            "stay, and a full server refuses writes instead"
        )
        yield check.finding(
            "eviction-risk",
            "warning",
            "maxmemory-policy",
            message,
            "harden",
            only=True,
            set=[f"maxmemory-policy={safe}"],
        )
    elif is_stuck:
        severity: Severity = "warning" if memory.used >= memory.limit / 2 else "info"
        message = (
            f"{memory.policy} evicts only keys with a TTL, and {with_ttl:,} of {keys:,} have one, so a full "
            "server refuses writes. "
        )
        if queue:
            policy = "noeviction"
            message = message + "It holds jobs, so give it memory enough for them all"
        else:
            policy = memory.policy.replace("volatile", "allkeys").replace("ttl", "lru")
            message = message + "Let it evict any key only if it is a cache"
        yield check.finding(
            "eviction-risk",
            severity,
            "maxmemory-policy",
            message,
            "harden",
            only=True,
            set=[f"maxmemory-policy={policy}"],
            check=not queue,
        )


def _stragglers(check: CheckContext, sample: KeySample, name: bytes, lasting: Sequence[SampledKey]) -> Finding:
    """Return the warning that a few keys of the family `name` lack the TTL that the rest have.

    `lasting` are those keys. The remedy gives them the longest TTL of the family.
    """
    keys = sample.families[name]
    longest = f"{math.ceil(max(key.ttl for key in keys) / 1000)}s"
    message = (
        f"{len(lasting):,} of {len(keys):,} sampled keys lack the TTL that the rest have, such as "
        f"{show(lasting[0].name)}. The number after --ttl is yours to choose; this is the longest of theirs"
    )
    return Finding("missing-ttl", "warning", show(name), message, expire_family(check, sample, name, longest))


def _family_without_ttl(
    check: CheckContext, sample: KeySample, name: bytes, lasting: Sequence[SampledKey], shape: Shape | None
) -> Iterator[Finding]:
    """Yield a finding if many keys of a family never expire. It is a warning if they look like a leak.

    `lasting` are its sampled keys without a TTL. `shape` is set if they belong to a job queue.
    The remedy gives them a long TTL. Keys that may hold waiting jobs get no remedy.
    """
    number = round(len(lasting) * sample.scale)
    size = sum(key.size for key in lasting) * sample.scale
    holds_results = bool(shape and not shape.holds_jobs)
    memory = check.memory
    if number < (_MANY_RESULTS if holds_results else _MANY):
        return
    is_short = memory.limit and not memory.evicts and memory.used >= memory.limit * _SHORT_OF_MEMORY
    # Many servers are databases, whose keys are meant to stay.
    suspect = (
        holds_results or (is_short and size >= memory.used / 4) or (_SHORT_LIVED.search(name) and not memory.evicts)
    )
    if not suspect and number < _VERY_MANY:
        return
    severity: Severity = "warning" if suspect else "info"
    message = f"about {number:,} keys, of {format_size(size)} in all, never expire. "
    if shape and shape.holds_jobs:
        message += f"Some may be jobs of {shape.library} that still wait, so give them no TTL: {shape.cure}"
        yield Finding("family-without-ttl", severity, show(name), message)
        return
    message += f"They are results of {shape.library}: {shape.cure} for new ones. " if shape else "If they should, "
    message += f"{'The' if shape else 'the'} number after --ttl is yours to choose"
    yield Finding("family-without-ttl", severity, show(name), message, expire_family(check, sample, name, _LONG_TTL))


def expire_family(check: CheckContext, sample: KeySample, name: bytes, ttl: str, **more: object) -> str:
    """Return the `expire --check` command line that gives this TTL to the family `name`, with `more` as further flags.

    It excludes other sampled families that the pattern covers: user:* covers user:1:cart too.
    """
    covers = compile_glob(name).fullmatch
    others = [other for other, keys in sample.families.items() if other != name and covers(keys[0].name)]
    types = sorted({key.type for key in sample.families[name]} & set(TYPE_NAMES))
    return check.context.command(
        "expire", match=name, exclude=others, type=types, ttl=ttl, **more, db=sample.server.db or None, check=True
    )


def _a_queue(check: CheckContext, samples: Iterable[KeySample]) -> tuple[bytes, Shape] | None:
    """Return the name and shape of a key that holds a job queue's jobs, or None if none is found.

    It looks at one sampled key of each family. Outside a cluster, it also asks TYPE for well-known names of queues.
    """
    for sample in samples:
        candidates = [(keys[0].name, keys[0].type) for keys in sample.families.values()]
        if not check.member.nodes:
            types = sample.server.each(("TYPE",), TELLTALE_KEYS)
            candidates = [
                *zip(TELLTALE_KEYS, (kind.decode(errors="replace") for kind in types), strict=True),
                *candidates,
            ]
        for name, kind in candidates:
            if (shape := shape_of(name, kind)) and shape.holds_jobs:
                return name, shape
    return None
