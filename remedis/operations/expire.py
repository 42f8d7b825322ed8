"""The `expire` task."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.options import Duration, Period, as_typed
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.core.units import format_duration, format_size
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.keyspace.conditional import ConditionalWrite, write_conditionally
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.keyspace.transaction import NoAtomicWrite
from remedis.server.pacing import Batches
from remedis.toolkit.headroom import Memory
from remedis.toolkit.reading.round_trips import ask_each
from remedis.toolkit.selection.options import KeyOperation, scanning
from remedis.toolkit.sizing.sizer import KeySizer

_BIG = 2**20
_NO_TTL = -1
_NEARLY_FULL = 0.9  # of maxmemory
_LAZY_EXPIRE = "lazyfree-lazy-expire"
_LONGEST = 36_500 * 86_400  # on an old server, a TTL that overflows deletes its key


@dataclass
class Expiry:
    """A page of keys without a TTL, and how many of them have been dealt with."""

    keys: list[bytes]
    batches: Batches
    progress: Progress
    position: int = 0
    in_flight: Sequence[bytes] = ()
    given: list[bytes] = field(default_factory=list)


class Expire(KeyOperation[Expiry]):
    """Give a TTL to keys that have none. A TTL that a key already has is never changed."""

    example: ClassVar[str] = "remedis expire --match 'walletMember*' --ttl 5m --jitter 1m"

    ttl: Period = Field(description="How long the keys are to live.")
    jitter: Duration = Field(
        as_typed("0s"), description="Add up to this much at random, so that they do not all go at once."
    )

    @model_validator(mode="after")
    def _within_a_century(self) -> Self:
        if self.ttl + self.jitter > _LONGEST:
            raise ValueError(f"--ttl and --jitter may add up to {format_duration(_LONGEST)} at most")
        return self

    def plan(self, context: PlanContext) -> Iterator[Step[Expiry] | Event]:
        keyspace, lookups, writes = context.keyspace, context.session.batches(), context.session.batches()
        sizer = KeySizer(keyspace, may_read_keys=context.may_read_keys)
        blocking = {server for server in keyspace.primaries if server.setting(_LAZY_EXPIRE) != "yes"}
        evictions = list(_eviction_warnings(keyspace))
        for page in self.pages(context):
            ttls = dict(zip(page.keys, ask_each(keyspace, lookups, ("PTTL",), page.keys), strict=True))
            keys = [key for key, ttl in ttls.items() if ttl == _NO_TTL]
            yield from (finding for key, ttl in ttls.items() if ttl < _NO_TTL for finding in self.missing(key))
            yield Tally(keys_with_ttl=sum(ttl >= 0 for ttl in ttls.values()))
            if blocking:
                yield from _stall_warnings(context, sizer, [k for k in keys if keyspace.primary_of(k) in blocking])
            yield scanning(page)
            if keys:
                yield from evictions
                yield Step(Expiry(keys, writes, scanning(page)), self._effects(keys))
        yield from sizer.findings(context.host.name)

    def apply(self, work: Expiry, context: ApplyContext) -> Iterator[Event]:
        keyspace = context.keyspace
        progress = Progress("expiring", work.progress.done, work.progress.total)
        if work.in_flight:  # the last reply was lost
            ttls = keyspace.each(("PTTL",), work.in_flight)
            longest = (self.ttl + self.jitter) * 1000
            ours = [key for key, ttl in zip(work.in_flight, ttls, strict=True) if 0 <= ttl <= longest]
            work.given += ours
            done = set(ours)
            work.keys, work.position = [key for key in work.keys[work.position :] if key not in done], 0
            work.in_flight = ()
            yield replace(progress, so_far=self._effects([*work.given]))
        for batch in work.batches.split(work.keys[work.position :]):
            work.in_flight = batch
            lives = {key: max(1, round((self.ttl + random.uniform(0, self.jitter)) * 1000)) for key in batch}
            work.given += compress(batch, _expire(keyspace, lives))
            work.position, work.in_flight = work.position + len(batch), ()
            yield replace(progress, so_far=self._effects([*work.given]))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = (
            f"{'would give' if check else 'gave'} {count(counts['keys'], 'key')} a TTL"
            if counts["keys"]
            else "no key lacks a TTL"
        )
        return said + (f"; {counts['keys_with_ttl']:,} had one already" if counts["keys_with_ttl"] else "")

    def _effects(self, keys: list[bytes]) -> list[Effect]:
        spread = f" + up to {format_duration(self.jitter)}" if self.jitter else ""
        return [Changes(keys, "no TTL", f"TTL {format_duration(self.ttl)}{spread}"), Tally(keys=len(keys))]


def _stall_warnings(context: PlanContext, sizer: KeySizer, keys: list[bytes]) -> Iterator[Finding]:
    for key, size in zip(keys, sizer.measure(keys), strict=True):
        if size >= _BIG and context.keyspace.call("TYPE", key) != b"string":
            message = (
                f"this key of {format_size(size)} will stall the server when it expires, unless {_LAZY_EXPIRE} is yes"
            )
            yield Finding("blocking-expiry", "warning", show(key), message, context.command("harden"))


def _eviction_warnings(keyspace: ReadOnlyKeyspace) -> Iterator[Finding]:
    """A volatile policy evicts only keys that have a TTL, so giving one takes away their protection."""
    for server in keyspace.primaries:
        memory = Memory.of(server)
        if memory.policy.startswith("volatile") and memory.evicts and memory.used >= memory.limit * _NEARLY_FULL:
            message = (
                f"is at {memory.used / memory.limit:.0%} of maxmemory under {memory.policy}: "
                "keys that get a TTL can be evicted at once, long before it runs out"
            )
            yield Finding("evicted-early", "warning", server.endpoint.address, message)


def _expire(keyspace: Keyspace, lives: dict[bytes, int]) -> list[bool]:
    """Set each TTL only if the key still has none, and tell which were set."""
    if keyspace.offers("pexpiretime"):  # it came with PEXPIRE's NX
        return [reply == 1 for reply in keyspace.pipeline([("PEXPIRE", key, ms, "NX") for key, ms in lives.items()])]
    try:
        writes = [
            ConditionalWrite(key, [(("PTTL", key), _NO_TTL)], [("PEXPIRE", key, ms)]) for key, ms in lives.items()
        ]
        return write_conditionally(keyspace, writes)
    except NoAtomicWrite:
        # Read and set back to back, and put back a TTL that the application has just set.
        pairs = [command for key, ms in lives.items() for command in (("PTTL", key), ("PEXPIRE", key, ms))]
        before = keyspace.pipeline(pairs)[::2]
        if overwritten := [("PEXPIRE", key, ttl) for key, ttl in zip(lives, before, strict=True) if ttl >= 0]:
            keyspace.pipeline(overwritten)
        return [ttl == _NO_TTL for ttl in before]
