"""The `expire` task."""

import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import CommandError, Failure
from remedis.core.options import Duration, Period, as_typed
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.core.units import format_duration, format_size
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.keyspace.conditional import ConditionalWrite, write_conditionally
from remedis.keyspace.conditional_script import Between
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.keyspace.scan import Page
from remedis.keyspace.transaction import NoAtomicWrite
from remedis.keyspace.ttl import ttl_command
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.server.pacing import Batches
from remedis.state.history import GivenTtls, UndoBy
from remedis.toolkit.keys.operation import KeyOperation
from remedis.toolkit.keys.reading.round_trips import ask_each
from remedis.toolkit.keys.selection.filters import NO_TTL, ServerFilters
from remedis.toolkit.keys.selection.rule import KeyStep, PagePlanner
from remedis.toolkit.keys.selection.selector import scanning

_BIG = 2**20
_NEARLY_FULL = 0.9  # of maxmemory
_BYTES_PER_TTL = 48  # with its share of the table
_MARGIN = 2**19  # bytes, for the buffers of our own batches and the application's
_NEGLIGIBLE = 2**16  # bytes; a few new connections take as much
_LAZY_EXPIRE = "lazyfree-lazy-expire"
_SLOWEST_WRITE = 10_000  # ms, for a batch of which only the intent was recorded
_PTTL_ERROR = 250  # ms, where a server has no PEXPIRETIME
_LONGEST = 36_500 * 86_400  # on an old server, a TTL that overflows deletes its key


@dataclass
class Expiry:
    """A page of keys without a TTL, or of keys with too long a one, and how many of them have been dealt with."""

    keys: list[bytes]
    filters: ServerFilters
    batches: Batches
    progress: Progress
    shortens: bool = False
    position: int = 0
    in_flight: Sequence[bytes] = ()
    given: list[bytes] = field(default_factory=list)
    spared: int = 0  # keys that got a TTL from someone else, or no longer passed the filters


class Expire(KeyOperation[Expiry]):
    """Give a TTL to keys that have none. A TTL that a key already has is changed only with --cap."""

    example: ClassVar[str] = "remedis expire --match 'walletMember*' --ttl 5m --jitter 1m"

    ttl: Period = Field(description="How long the keys are to live.")
    jitter: Duration = Field(
        as_typed("0s"), description="Add up to this much at random, so that they do not all go at once."
    )
    cap: bool = Field(False, description="Also shorten the TTLs that are longer than --ttl and --jitter together.")
    allow_eviction: bool = Field(False, description="Go on where the TTLs' own memory takes a server past maxmemory.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Raise ValueError if --cap comes with --no-ttl, or --ttl and --jitter add up to too long a time."""
        if self.cap and self.no_ttl:
            raise ValueError("--cap is for keys that have a TTL, and --no-ttl leaves those out")
        if self.ttl + self.jitter > _LONGEST:
            raise ValueError(f"--ttl and --jitter may add up to {format_duration(_LONGEST)} at most")
        return self

    @property
    def longest_ms(self) -> int:
        """The longest TTL that this task gives: --ttl plus --jitter, in milliseconds.

        --cap leaves such a TTL alone, so that a second run changes nothing.
        """
        return round((self.ttl + self.jitter) * 1000)

    def planner(self, context: PlanContext, filters: ServerFilters) -> PagePlanner:
        """Return the planner that finds the keys without a TTL, and with --cap those with too long a one."""
        return _Planner(self, context, filters)

    def apply(self, work: Expiry, context: ApplyContext) -> Iterator[Event]:
        """Set the TTLs in batches and record them for `undo`, sparing the keys that no longer qualify.

        Yield the progress after each batch, with the changes so far.
        `work` keeps the position, so a retry goes on from there. After a lost reply, PTTL shows which TTLs were set.
        """
        keyspace = context.keyspace
        progress = Progress("expiring", work.progress.done, work.progress.total)
        if work.in_flight:  # the last reply was lost
            ttls = keyspace.each(("PTTL",), work.in_flight)
            ours = [key for key, ttl in zip(work.in_flight, ttls, strict=True) if 0 <= ttl <= self.longest_ms]
            work.given += ours
            done = set(ours)
            work.keys = [key for key in work.keys[work.position :] if key not in done]
            work.position = 0
            work.in_flight = ()
            yield replace(progress, so_far=self.effects([*work.given], work.shortens))
        for batch in work.batches.split(work.keys[work.position :]):
            keys = work.in_flight = work.filters.recheck(list(batch))
            lives = {key: max(1, round((self.ttl + random.uniform(0, self.jitter)) * 1000)) for key in keys}
            given = _expire_and_record(context, lives, work.filters, self.longest_ms if work.shortens else None)
            work.given += given
            work.spared += len(batch) - len(given)
            work.position = work.position + len(batch)
            work.in_flight = ()
            spared = [Tally(spared_keys=work.spared)] if work.spared else []
            yield replace(progress, so_far=[*self.effects([*work.given], work.shortens), *spared])

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many TTLs were given or shortened, and how many keys needed none or were left alone."""
        shortened = counts["shortened_keys"]
        given = counts["keys"] - counts["shortened_keys"]
        parts = (
            [f"{'would shorten' if check else 'shortened'} the TTL of {count(shortened, 'key')}"] if shortened else []
        )
        if given:
            parts.append(f"{'would give' if check else 'gave'} {count(given, 'key')} a TTL")
        said = "; ".join(parts) or ("no key lacks a TTL, or has a longer one" if self.cap else "no key lacks a TTL")
        if counts["keys_with_ttl"]:
            said += f"; {counts['keys_with_ttl']:,} had {'a short enough one' if self.cap else 'one'} already"
        return said + self.left_alone(counts)

    def effects(self, keys: list[bytes], shortens: bool) -> list[Effect]:
        """Return the report's entries for giving these keys the TTL: a change for each key, and their number.

        `shortens` says that the keys had a longer TTL, and not none. They then count as shortened too.
        """
        spread = f" + up to {format_duration(self.jitter)}" if self.jitter else ""
        changes = Changes(keys, "a longer TTL" if shortens else "no TTL", f"TTL {format_duration(self.ttl)}{spread}")
        return [changes, Tally(keys=len(keys), shortened_keys=len(keys)) if shortens else Tally(keys=len(keys))]


class _Planner(PagePlanner):
    """Finds the keys without a TTL, and with --cap those with too long a one."""

    def __init__(self, options: Expire, context: PlanContext, filters: ServerFilters) -> None:
        """Ask each primary whether it frees expired keys lazily, and whether it would evict keys that get a TTL.

        Also get the job's count of the memory left for TTLs. Without --idle, set `counts_done_as`.
        """
        self._options = options
        self._context = context
        self._filters = filters
        self._lookups, self._writes = context.session.batches(), context.session.batches()
        self._blocking = {server for server in context.keyspace.primaries if server.setting(_LAZY_EXPIRE) != "yes"}
        self._evictions = list(_eviction_warnings(context.keyspace))
        self._room = context.job.kept(_RoomForTtls, context.keyspace)
        if not options.idle:  # which a key no longer passes once it has got its TTL
            self.counts_done_as = "keys_with_ttl"

    def plan(self, page: Page) -> Iterator[Step[Expiry] | Event]:
        """Yield steps for a page's keys that have no TTL, and with --cap for those that have too long a one.

        Also count the keys that need no change, report missing keys, and warn of early eviction and of stalls.
        """
        keyspace, options = self._context.keyspace, self._options
        ttls = dict(zip(page.keys, ask_each(keyspace, self._lookups, ("PTTL",), page.keys), strict=True))
        yield from self._options.missing([key for key, ttl in ttls.items() if ttl < NO_TTL])
        too_long = [key for key, ttl in ttls.items() if ttl > options.longest_ms] if options.cap else []
        lasting = [key for key, ttl in ttls.items() if ttl == NO_TTL]
        yield Tally(keys_with_ttl=sum(ttl >= 0 for ttl in ttls.values()) - len(too_long))
        if lasting:
            yield from self._evictions
            yield from self._step(page, lasting, shortens=False)
        if too_long:
            yield from self._step(page, too_long, shortens=True)

    def _step(self, page: Page, keys: list[bytes], *, shortens: bool) -> Iterator[Step[Expiry] | Event]:
        """Yield the step that sets these keys' TTLs, after a warning for each whose expiry would stall the server.

        `shortens` says that they have a longer TTL now. Otherwise, raise Failure if a server lacks the memory
        for new TTLs, unless --allow-eviction is given.
        """
        context = self._context
        keyspace = self._context.keyspace
        sizer = self._filters.sizer
        at_risk = [key for key in keys if keyspace.primary_of(key) in self._blocking] if self._blocking else []
        measured = keys if context.run.check else at_risk
        sizes = dict(zip(measured, sizer.measure(measured), strict=True))
        yield from _stall_warnings(context, {key: sizes[key] for key in at_risk})
        if not (shortens or self._options.allow_eviction):  # a TTL that exists has its memory already
            self._room.take(keys)
        effects = [*self._options.effects(keys, shortens), Tally(expiring_bytes=sum(sizes.values()))]
        yield KeyStep(
            Expiry(keys, self._filters, self._writes, scanning(page), shortens),
            effects,
            undo_by=UndoBy("ttls"),
            sizes=sizes,
        )


class _RoomForTtls:
    """The memory below maxmemory that a job's TTLs may still take. Each TTL is an entry in a table of the server's."""

    def __init__(self, keyspace: ReadOnlyKeyspace) -> None:
        self._keyspace = keyspace
        self._left: dict[str, int] = {}  # by address
        self._unlimited: set[ReadOnlyServer] = set()

    def take(self, keys: Sequence[bytes]) -> None:
        """Subtract the memory that these keys' TTLs need from what each server has left below maxmemory.

        Raise Failure if the TTLs would make a server evict, or begin to refuse writes.
        A server without a maxmemory, or one that refuses writes already, is passed over.
        """
        if self._unlimited.issuperset(self._keyspace.primaries):
            return
        for server, number in Counter(map(self._keyspace.primary_of, keys)).items():
            memory = Memory.of(server)
            address = server.endpoint.address
            if not memory.limit or not (memory.free or memory.evicts):  # one that refuses writes already gets no worse
                self._unlimited.add(server)
                continue
            room = max(memory.free - _MARGIN, _NEGLIGIBLE)
            self._left[address] = min(self._left.get(address, room), room) - number * _BYTES_PER_TTL
            if self._left[address] < 0:
                harm = f"evict keys ({memory.policy})" if memory.evicts else "refuse writes"
                raise Failure(
                    f"{address} has too little room below its maxmemory: a TTL takes about {_BYTES_PER_TTL} bytes, "
                    f"and with more of them it would {harm}. Free some memory, or add --allow-eviction"
                )


def _stall_warnings(context: PlanContext, sizes: dict[bytes, int]) -> Iterator[Finding]:
    """Yield a warning for each key of 1 MB or more, other than a string. `sizes` has each key's bytes.

    Freeing such a key at expiry stalls a server that has no lazy expiry.
    """
    for key, size in sizes.items():
        if size >= _BIG and context.keyspace.call("TYPE", key) != b"string":
            message = (
                f"this key of {format_size(size)} will stall the server when it expires, unless {_LAZY_EXPIRE} is yes"
            )
            yield Finding("blocking-expiry", "warning", show(key), message, context.command("harden"))


def _eviction_warnings(keyspace: ReadOnlyKeyspace) -> Iterator[Finding]:
    """Yield a warning for each nearly full primary that would evict the keys which get a TTL.

    A volatile policy evicts only keys that have a TTL, so giving one takes away their protection.
    """
    for server in keyspace.primaries:
        memory = Memory.of(server)
        if memory.policy.startswith("volatile") and memory.evicts and memory.used >= memory.limit * _NEARLY_FULL:
            message = (
                f"is at {memory.used / memory.limit:.0%} of maxmemory under {memory.policy}: "
                "keys that get a TTL can be evicted at once, long before it runs out"
            )
            yield Finding("evicted-early", "warning", server.endpoint.address, message)


def _expire_and_record(
    context: ApplyContext, lives: dict[bytes, int], filters: ServerFilters, longer_than: int | None
) -> list[bytes]:
    """Set the TTLs in `lives` (ms), record their expiry times for `undo`, and return the keys that got one.

    Only keys without a TTL are changed or, with `longer_than`, only those whose TTL is above that many ms.
    `undo` knows a TTL as ours by the time at which it runs out.
    The intended times are recorded before the write, and the actual ones after it. On a server before 7.0, the TTLs are
    then set again as absolute times for the replicas.
    """
    keyspace = context.keyspace
    history = context.run.history
    host = context.host.name
    earlier: dict[bytes, int] = {}
    if longer_than is not None:
        earlier = {key: at for key, at in zip(lives, keyspace.expiries(list(lives)), strict=True) if at}
        lives = {key: lives[key] for key in earlier}
    clocks = {primary: primary.now_ms() for primary in keyspace.primaries}
    earliest = min(clocks.values())
    intended = {key: clocks.get(keyspace.primary_of(key), earliest) + life for key, life in lives.items()}
    record = history.save_ttls(host, keyspace.db, GivenTtls(intended, _SLOWEST_WRITE, earlier))
    started = time.monotonic()
    done = _expire(keyspace, lives, filters) if longer_than is None else _shorten(keyspace, lives, filters, longer_than)
    given = list(compress(lives, done))
    found = keyspace.expiries(given)
    most_off = (time.monotonic() - started) * 1000 + _SLOWEST_WRITE / 10
    ours = {key: at for key, at in zip(given, found, strict=True) if at and abs(at - intended[key]) <= most_off}
    slack = 0 if keyspace.offers("pexpiretime") else _PTTL_ERROR
    run_out = {key: intended[key] for key, at in zip(given, found, strict=True) if not at}  # undo has to name these
    history.save_ttls(host, keyspace.db, GivenTtls(ours | run_out, slack, earlier), replacing=record)
    if slack and ours:
        context.job.kept(_AbsoluteTtls).pin(keyspace, ours)
    return given


class _AbsoluteTtls:
    """Repeats TTLs as points in time, where that is allowed.

    Before 7.0 a primary sends PEXPIRE on as it is. A replica that restarts and replays it starts the TTL anew,
    so its keys would live too long, and `undo` would not know their TTLs.
    """

    def __init__(self) -> None:
        self._allowed: bool | None = None

    def pin(self, keyspace: Keyspace, expiries: dict[bytes, int]) -> None:
        """Set these TTLs again by PEXPIREAT where they are unchanged, so that the replicas get absolute times.

        `expiries` has the Unix time, in milliseconds, at which each key expires.
        Do nothing if there is no replica, or if a server has refused TIME or an earlier such write.
        """
        if self._allowed is None:  # without TIME, the expiries are by our own clock
            has_replicas = any(shard.replicas for shard in keyspace.topology.shards)
            self._allowed = has_replicas and all(primary.attempt("TIME") for primary in keyspace.primaries)
        if not self._allowed:
            return
        now = keyspace.primaries[0].now_ms()
        # `expiries` go by the first primary's clock, which may differ from that of a key's own.
        skews = {primary: primary.now_ms() - now for primary in keyspace.primaries}
        writes = [
            ConditionalWrite(
                key,
                [(("PTTL", key), Between(max(0, at - now - 4 * _PTTL_ERROR), at - now + _PTTL_ERROR))],
                [("PEXPIREAT", key, at + skews.get(keyspace.primary_of(key), 0))],
            )
            for key, at in expiries.items()
        ]
        try:
            write_conditionally(keyspace, writes)
        except (CommandError, NoAtomicWrite):
            self._allowed = False


def _shorten(keyspace: Keyspace, lives: dict[bytes, int], filters: ServerFilters, longer_than: int) -> list[bool]:
    """Set the TTLs in `lives` (ms) on the keys whose TTL is above `longer_than` ms and that pass the filters.

    Return for each key whether its TTL was set.
    """
    is_long = Between(longer_than + 1, 2**63 - 1)
    writes = [
        ConditionalWrite(key, [*filters.conditions(key), (("PTTL", key), is_long)], [ttl_command(keyspace, key, ms)])
        for key, ms in lives.items()
    ]
    return write_conditionally(keyspace, writes)


def _expire(keyspace: Keyspace, lives: dict[bytes, int], filters: ServerFilters) -> list[bool]:
    """Set the TTLs in `lives` (ms) on the keys that still have none and pass the filters.

    Return for each key whether its TTL was set.
    If the server offers no atomic way, set them all, and then put back any TTL that was overwritten.
    """
    if keyspace.offers("pexpiretime") and not filters.has_conditions:  # it came with PEXPIRE's NX
        return [
            reply == 1
            for reply in keyspace.pipeline([(*ttl_command(keyspace, key, ms), "NX") for key, ms in lives.items()])
        ]
    try:
        writes = [
            ConditionalWrite(key, [*filters.conditions(key), (("PTTL", key), NO_TTL)], [ttl_command(keyspace, key, ms)])
            for key, ms in lives.items()
        ]
        return write_conditionally(keyspace, writes)
    except NoAtomicWrite:
        if filters.has_conditions:
            raise
        # Read and set back to back, and put back a TTL that the application has just set.
        pairs = [command for key, ms in lives.items() for command in (("PTTL", key), ttl_command(keyspace, key, ms))]
        before = keyspace.pipeline(pairs)[::2]
        if overwritten := [ttl_command(keyspace, key, ttl) for key, ttl in zip(lives, before, strict=True) if ttl >= 0]:
            keyspace.pipeline(overwritten)
        return [ttl == NO_TTL for ttl in before]
