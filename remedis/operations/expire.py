import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

from pydantic import Field, model_validator

from remedis.fleet.guarded import Guarded, NoAtomicWrite, write_guarded
from remedis.fleet.keyspace import Keyspace
from remedis.operations.base import Target
from remedis.operations.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.operations.keys import KeyOperation, ask_each, scanning
from remedis.operations.measure import Scales
from remedis.options import Duration, Period, as_typed
from remedis.results import Finding
from remedis.server.pacing import BatchSize
from remedis.text import count, show
from remedis.units import format_duration, format_size

_BIG = 2**20
_NO_TTL = -1
_LONGEST = 36_500 * 86_400  # on an old server, a TTL that overflows deletes its key


@dataclass
class Work:
    keys: list[bytes]
    size: BatchSize
    progress: Progress
    position: int = 0
    in_flight: bool = False
    given: list[bytes] = field(default_factory=list)


class Expire(KeyOperation[Work]):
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

    def plan(self, target: Target) -> Iterator[Step[Work] | Event]:
        keyspace = target.keyspace
        looks, writes, scales = target.session.batch_size(), target.session.batch_size(), Scales(keyspace)
        name = "lazyfree-lazy-expire"
        blocking = {server for server in keyspace.primaries if server.config(name).get(name) != "yes"}
        for page in self.pages(keyspace):
            ttls = dict(zip(page.keys, ask_each(keyspace, looks, ("PTTL",), page.keys), strict=True))
            keys = [key for key, ttl in ttls.items() if ttl == _NO_TTL]
            yield from (finding for key, ttl in ttls.items() if ttl < _NO_TTL for finding in self.missing(key))
            yield Tally(keys_with_ttl=sum(ttl >= 0 for ttl in ttls.values()))
            at_risk = [key for key in keys if keyspace.primary_of(key) in blocking] if blocking else []
            for key, size in zip(at_risk, scales.weigh(at_risk), strict=True):
                if size >= _BIG and keyspace.call("TYPE", key) != b"string":
                    message = (
                        f"this key of {format_size(size)} will stall the server when it expires, unless {name} is yes"
                    )
                    yield Finding("blocking-expiry", "warning", show(key), message, target.command("harden"))
            yield scanning(page)
            if keys:
                yield Step(Work(keys, writes, scanning(page)), self._effects(keys))

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        keyspace = target.keyspace
        while batch := work.keys[work.position : work.position + work.size.value]:
            todo = batch
            if work.in_flight:  # the last reply was lost
                ttls = dict(zip(batch, keyspace.each(("PTTL",), batch), strict=True))
                todo = [key for key, ttl in ttls.items() if ttl == _NO_TTL]
            work.in_flight = True
            lives = {key: max(1, round((self.ttl + random.uniform(0, self.jitter)) * 1000)) for key in todo}
            passed_over = {key for key, given in zip(todo, _expire(keyspace, lives), strict=True) if not given}
            work.size.observe(keyspace.spent, len(todo))
            work.given += [key for key in batch if key not in passed_over]
            work.position, work.in_flight = work.position + len(batch), False
            yield Progress("expiring", work.progress.done, work.progress.total, so_far=self._effects([*work.given]))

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


def _expire(keyspace: Keyspace, lives: dict[bytes, int]) -> list[bool]:
    """Set each TTL only if the key still has none, and tell which were set."""
    if keyspace.offers("pexpiretime"):  # it came with PEXPIRE's NX
        return [reply == 1 for reply in keyspace.pipeline([("PEXPIRE", key, ms, "NX") for key, ms in lives.items()])]
    try:
        units = [Guarded(key, [(("PTTL", key), _NO_TTL)], [("PEXPIRE", key, ms)]) for key, ms in lives.items()]
        return write_guarded(keyspace, units)
    except NoAtomicWrite:
        # Read and set back to back, and put back a TTL that the application has just set.
        pairs = [command for key, ms in lives.items() for command in (("PTTL", key), ("PEXPIRE", key, ms))]
        before = keyspace.pipeline(pairs)[::2]
        if overwritten := [("PEXPIRE", key, ttl) for key, ttl in zip(lives, before, strict=True) if ttl >= 0]:
            keyspace.pipeline(overwritten)
        return [ttl == _NO_TTL for ttl in before]
