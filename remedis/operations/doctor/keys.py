"""Checks of the data, from a bounded sample."""

import math
from collections import defaultdict
from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event, Progress, Tally
from remedis.keyspace.scan import scan_server
from remedis.operations.doctor.check import CheckContext, NotApplicable
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.families import Families
from remedis.toolkit.headroom import Memory
from remedis.toolkit.key_types import TYPE_NAMES
from remedis.toolkit.remedies import remedy_for
from remedis.toolkit.sizing.sizer import KeySizer, has_memory_usage
from remedis.toolkit.traffic import MOST_BYTES, sample_traffic

SAMPLE = 20_000  # keys of each primary
_BIG, _HUGE, _SLOW_TO_FREE = 5 * 2**20, 10 * 2**20, 2**20
_LEAST_FAMILY = 20
_FEW = 0.2  # the share of a family, at most, whose missing TTL looks like an accident
_BUSY = 100  # commands a second
_HOT = 0.25


def sampled_keys(check: CheckContext) -> Iterator[Event]:
    if not check.is_primary:
        raise NotApplicable
    sizes = {db: int(stats["keys"]) for db, stats in check.server.databases().items()}
    may_read_keys = check.server.keeps_idle_times or check.context.run.allow_touch
    for db, total in sizes.items():
        server = check.context.session.connect(check.server.endpoint, db)
        quota, sizer = max(500, SAMPLE * total // sum(sizes.values())), KeySizer(server, may_read_keys=may_read_keys)
        sample: dict[bytes, tuple[int, int]] = {}
        for keys, _, _ in scan_server(server, b"*", 1000):
            found = zip(keys, sizer.measure(keys), sizer.ask(("PTTL",), keys), strict=True)
            sample |= {key: (size, ttl) for key, size, ttl in found if size and ttl is not None and ttl != -2}
            yield Progress("sampling keys", len(sample), min(quota, total))
            if len(sample) >= quota:
                break
        yield Tally(keys=total, sampled_keys=min(total, len(sample)))
        yield from _big_keys(check, server, sample)
        yield from _missing_ttls(check, db, sample)
        if may_read_keys and check.context.run.first_time(("sizes", check.context.host.name)):
            yield from sizer.findings(check.context.host.name)
    if sizes and not may_read_keys and not has_memory_usage(check.server):
        raise Failure("without MEMORY USAGE, looking for big keys resets idle times; --allow-touch accepts that")


def hot_keys(check: CheckContext) -> Iterator[Event]:
    if check.commands_per_second < _BUSY:
        return
    memory = Memory.of(check.server)
    if memory.limit and memory.free < 2 * MOST_BYTES:
        raise Failure(
            f"MONITOR buffers the clients' values on the server, which has only {format_size(memory.free)} free"
        )
    (traffic,) = yield from sample_traffic([check.server], check.sample_for, SAMPLE)
    for key, commands in traffic.most_common(3):
        if commands >= max(_BUSY * check.sample_for / 2, traffic.total() * _HOT, 50):
            message = f"takes {commands / traffic.total():.0%} of the {traffic.total():,} commands that were sampled"
            if check.context.members[0].nodes:
                yield check.finding("hot-key", "warning", show(key), message, "rebalance", by="ops", check=True)
            else:
                yield check.finding("hot-key", "warning", show(key), message, "slowlog")


def _big_keys(check: CheckContext, server: ReadOnlyServer, sample: dict[bytes, tuple[int, int]]) -> Iterator[Finding]:
    for key, (size, ttl) in sorted(sample.items(), key=lambda item: -item[1][0])[:20]:
        if size < _SLOW_TO_FREE:
            return
        kind = server.call("TYPE", key).decode(errors="replace")
        what = f"a {TYPE_NAMES.get(kind, kind)} of about {format_size(size)}"
        if size >= _BIG:
            remedy = remedy_for(key, kind, None, server.db, check.context.host.selector)
            yield Finding("big-key", "critical" if size >= _HUGE else "warning", show(key), what, remedy)
        if ttl >= 0 and kind != "string" and _expiry_blocks(server):
            message = f"{what} expires in {format_duration(ttl / 1000)}, and without lazy expiry that stalls the server"
            yield check.finding("blocking-expiry", "warning", show(key), message, "harden")


def _expiry_blocks(server: ReadOnlyServer) -> bool:
    return server.setting("lazyfree-lazy-expire") == "no"


def _missing_ttls(check: CheckContext, db: int, sample: dict[bytes, tuple[int, int]]) -> Iterator[Finding]:
    families = Families()
    families.add(
        list(sample),
        [size for size, _ in sample.values()],
        [i for i, (_, ttl) in enumerate(sample.values()) if ttl >= 0],
    )
    suspects = {
        name for name, f in families.largest() if f.keys >= _LEAST_FAMILY and 0 < f.keys - f.with_ttl <= f.keys * _FEW
    }
    if not suspects:
        return
    members: dict[bytes, dict[bytes, int]] = defaultdict(dict)
    for key, (_, ttl) in sample.items():
        members[families.name_of(key)][key] = ttl
    for name in sorted(suspects & members.keys() - {b"*"}):
        lasting = [key for key, ttl in members[name].items() if ttl < 0]
        longest = f"{math.ceil(max(members[name].values()) / 1000)}s"
        message = (
            f"{len(lasting):,} of {len(members[name]):,} sampled keys lack the TTL that the "
            f"rest have, such as {show(lasting[0])}"
        )
        yield check.finding(
            "missing-ttl", "warning", show(name), message, "expire", match=name, ttl=longest, db=db or None
        )
