"""A keyspace as a sink: what it lacks of a source's keys, and the steps that write that."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from remedis.core.errors import CommandError
from remedis.core.key_page import KeyPage
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event, Progress, Step, Tally
from remedis.state.history import UndoBy
from remedis.toolkit.keys.headroom import Headroom
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.removal.archiving import Archiver
from remedis.toolkit.keys.transfer.builder import KeyBuilder
from remedis.toolkit.keys.transfer.differences import Clocks, compare_keys, differing
from remedis.toolkit.keys.transfer.reader import KeyReader, LiveKey
from remedis.toolkit.keys.transfer.swap import PageSwapper
from remedis.toolkit.keys.transfer.whole_key import (
    GROUPS_IN_FLUX,
    Digest,
    PagedKey,
    WholeKey,
    digest_of_groups,
    digests_of,
    is_among,
    with_metadata,
)
from remedis.toolkit.keys.transfer.writes import KeyWrite, PageWrite, Write, is_key_change

OVERWRITE_MARK = b":remedis-overwrite"  # a plan lists a key once more with this ending, if it overwrites the key


class Conflict(NamedTuple):
    """Keys that exist with other contents, and may not be replaced."""

    keys: list[bytes]
    is_removal: bool = False


class Unread(NamedTuple):
    """Keys that exist, and that a check does not compare since that would reset their idle times."""

    keys: list[bytes]


Planned = Iterator[Write | Conflict | Unread | Event]


class Claims:
    """Which contents remedis has written itself, by their digests. Those may be replaced without --replace."""

    follows = False  # whether it wants to hear of each write, and a key that changes under one comes again

    def __init__(self, digests: Mapping[bytes, Collection[int]] | None = None) -> None:
        """Start with `digests`, which has for each key the digests of the contents that count as ours."""
        self._digests = digests or {}

    def of(self, keys: Sequence[bytes]) -> Mapping[bytes, Collection[int]]:
        """Return, by key, the digests of the values that are known to be ours, and so may be overwritten.

        The mapping may hold other keys than those that were asked for.
        """
        return self._digests

    def intend(
        self,
        keys: Sequence[bytes],
        new: Sequence[int],
        old: Sequence[int | None],
        expiries: Sequence[int],
        groups: int = 0,
    ) -> None:
        """Note, before a write, each key's `new` digest and its `old` one if that is ours. This base does nothing.

        The digests in `new` already include `expiries`, and `groups`, which is the digest of a stream's groups.
        """


@dataclass(frozen=True)
class SinkOptions:
    """What a task lets a sink do."""

    task: str
    done: str  # the task's word for a key that has arrived
    replace: bool = False
    archive: Path | None = None  # for what is replaced
    allow_stall: bool = False
    keep_ttls: bool = True
    ttls_may_be_extended: bool = False  # whether a key is the same if it only lives longer


class KeyspaceSink:
    """Plans the writes that make one database hold a source's keys. It writes nothing itself."""

    def __init__(
        self, context: PlanContext, options: SinkOptions, clocks: Clocks | None = None, job: PlanContext | None = None
    ) -> None:
        """Set up the reader, the writer of pages and the memory limits for the target in `context`.

        `clocks` says how the source's times read on the target. By default they are the same.
        `job` is the source's context, if that is another one. It has the approved plan.
        """
        self._job = job or context  # which has the approved plan
        self.context = context
        self.options = options
        self.keyspace = keyspace = context.keyspace
        self.reader = KeyReader(keyspace, allow_stall=options.allow_stall)
        self.budget = self.reader.values.budget
        self.swapper = PageSwapper(keyspace, self.budget)
        self.headroom = Headroom(keyspace)
        # Called between reading a big key of the source and changing the target's. It raises to stop that write.
        self.guard: Callable[[], None] = lambda: None
        self._clocks = clocks or Clocks.between(None, keyspace)
        # What a source gives is first put on the target's clock.
        self._all_ttls = replace(self._clocks, shift=0) if options.keep_ttls else None
        self.ttl_check = self._all_ttls and replace(self._all_ttls, may_be_extended=options.ttls_may_be_extended)

    @cached_property
    def archiver(self) -> Archiver | None:
        """The archiver for the keys that are replaced, if there is an archive."""
        return Archiver.of(self.context, self.options.archive, self.options.task)

    @cached_property
    def builder(self) -> KeyBuilder:
        """The builder that writes big keys in chunks."""
        return KeyBuilder(ApplyContext(self.context).keyspace, self.budget, self.headroom)

    def plan(self, source: KeyPage | WholeKey, claims: Claims | None = None) -> Planned:
        """Compare a source's keys with the target, and yield the writes, conflicts and counts. Nothing is written.

        Protected and expired keys are only counted.
        """
        keys = source.keys if isinstance(source, KeyPage) else [source.key]
        allowed = yield from self.unprotected(keys)
        if not allowed:
            return
        if isinstance(source, KeyPage) and len(allowed) < len(keys):
            source = source.pick(compress(range(len(keys)), map(set(allowed).__contains__, keys)))
        yield from self.compare(source, claims or Claims())

    def compare(self, source: KeyPage | WholeKey, claims: Claims) -> Planned:
        """Yield the writes, conflicts and counts for a source's keys, as `plan` does, but for protected keys too.

        The caller must not run a write to a protected key.
        """
        if isinstance(source, WholeKey):
            yield from self._plan_whole(AdaptedKey(source, self), claims)
        elif page := (yield from self._unexpired(source)):
            yield from self.plan_page(page, claims)

    def plan_removal(self, keys: Sequence[bytes], claims: Claims) -> Planned:
        """Read these keys on the target, and yield the writes that remove those which `claims` show as remedis's own.

        Other small keys give a Conflict. A big key always gets a write, which makes that check when it runs.
        Absent keys are passed over, and protected ones are only counted.
        """
        for held in self.reader.read((yield from self.unprotected(list(keys)))):
            if isinstance(held, LiveKey):
                yield KeyWrite(self, held.key, None, claims, exists=True)
            else:
                yield from self._plan_overwrite(held, None, claims)

    def unprotected(self, keys: list[bytes]) -> Generator[Event, None, list[bytes]]:
        """Return the keys that redis_protect does not cover, and yield a count of the others."""
        allowed = list(filterfalse(protected.fullmatch, keys)) if (protected := self.context.protected) else keys
        if len(allowed) < len(keys):
            yield Tally(protected_keys=len(keys) - len(allowed))
        return allowed

    def replaceable(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return the keys that may be overwritten: none without --replace, and only those an approved plan shows.

        Without an approved plan, --replace covers them all.
        """
        if not self.options.replace:
            return set()
        if not (approved := self._job.approved):
            return set(keys)
        marked = approved.listed([key + OVERWRITE_MARK for key in keys], self._job.database)
        return {name.removesuffix(OVERWRITE_MARK) for name in marked}

    def conflicts(self, keys: Sequence[bytes], *, is_removal: bool = False) -> Iterator[Event]:
        """Yield a critical finding for each of these keys, which stay since the target has other contents, and a count.

        `is_removal` says that they were to be removed, and not written.
        """
        if is_removal:
            message = "not removed: it has left the source, but someone has changed it in the target"
        elif self.options.replace:
            message = f"not {self.options.done}: it exists by now, and the plan does not overwrite it; plan again"
        else:
            message = f"not {self.options.done}: it exists with other contents or TTL; --replace overwrites it"
        yield from (Finding("conflict", "critical", show(key), message) for key in keys)
        yield Tally(conflicts=len(keys))

    def stalls(self, held: LiveKey) -> list[Finding]:
        """Return a critical finding if replacing or removing the target's key would stall the server, and else []."""
        if not (cause := self.reader.stall_of_unlink(held)):
            return []
        message = f"not {self.options.done}: the old value stays, since {cause}; add --allow-stall"
        return [Finding("would-stall", "critical", show(held.key), message)]

    def carry_out(self, planned: Planned) -> Iterator[Event]:
        """Run the planned writes at once, and yield their events and the findings for conflicts.

        Call this only while a step is applied.
        """
        for event in planned:
            if isinstance(event, Write):
                yield from event.run()
            elif isinstance(event, Conflict):
                yield from self.conflicts(event.keys, is_removal=event.is_removal)
            elif isinstance(event, Unread):
                yield from self.conflicts(event.keys)
            else:
                yield event

    def on_its_clock(self, expires_at: int) -> int:
        """Return an expiry of the source by the target's clock, or 0 if TTLs are not kept."""
        return self._clocks.on_target(expires_at) if self.options.keep_ttls else 0

    def plan_page(self, page: KeyPage, claims: Claims) -> Planned:
        """Compare a page of small keys with the target, and yield the writes, conflicts and counts.

        Absent keys get one write. Where keys may not be read, those that exist are yielded as Unread.
        The page's expiries must be on the target's clock already, and its protected keys left out.
        """
        absent = dict(zip(page.keys, range(len(page)), strict=True))
        if not self.context.may_read_keys:
            existing = list(self.reader.existing(list(absent)))
            for key in existing:
                del absent[key]
            if existing:
                yield Unread(existing)
        else:
            for held in self.reader.read(list(absent)):
                if isinstance(held, LiveKey):
                    yield from self._plan_against(PagedKey(page, absent.pop(held.key)), held, claims)
                else:
                    yield from self._plan_held(page.pick(map(absent.pop, held.keys)), held, claims)
        if absent:
            yield PageWrite(self, None, page if len(absent) == len(page) else page.pick(absent.values()), claims)

    def is_same(self, source: WholeKey, held: WholeKey | None) -> Generator[Progress, None, bool]:
        """Compare a key of the source with the one that the target holds, and return whether they are equal.

        TTLs count too, unless they are not kept. A `held` of None gives False. Progress is yielded meanwhile.
        """
        return not (yield from compare_keys(source, held, self.ttl_check))

    def own_digest(self, held: WholeKey, claims: Claims) -> Generator[Progress, None, int | None]:
        """Return the digest of the target's key if `claims` show that remedis wrote it as it is now, and else None.

        If there is a claim on the key, it is read whole, and progress is yielded.
        """
        if not (claimed := claims.of([held.key]).get(held.key)):
            return None
        contents = yield from self.digest_of_contents(held)
        digest = with_metadata(contents, held.expires_at, digest_of_groups(held.stream_state()))
        in_flux = with_metadata(contents, held.expires_at, GROUPS_IN_FLUX)
        return digest if is_among(digest, claimed) or is_among(in_flux, claimed) else None

    def digest_of_contents(self, held: WholeKey) -> Generator[Progress, None, int]:
        """Read a key whole, and return the digest of its elements."""
        digest = Digest(held.type)
        for items in held.batches():
            digest.add(items)
            yield Progress(f"reading {show(held.key)}")
        return digest.value

    def _unexpired(self, page: KeyPage) -> Generator[Event, None, KeyPage]:
        """Return the page with its expiries on the target's clock, less the expired keys. Yield their count."""
        if not any(page.expiries):
            return page
        if self._clocks.shift or not self.options.keep_ttls:
            page = replace(page, expiries=list(map(self.on_its_clock, page.expiries)))
        now = self.keyspace.primaries[0].now_ms()
        alive = [index for index, at in enumerate(page.expiries) if not 0 < at <= now]
        if len(alive) == len(page):
            return page
        yield Tally(expired_keys=len(page) - len(alive))
        return page.pick(alive)

    def _plan_held(self, page: KeyPage, held: KeyPage, claims: Claims) -> Planned:
        """Count the small keys that the target holds unchanged, and yield writes or a Conflict for the others.

        `page` is the source's, and `held` is the target's. With --follow, the equal keys are recorded as ours.
        """
        # Where remedis has written a key, its TTL is remedis's doing too.
        others = differing(page, held, self._all_ttls if claims.of(page.keys[:1]) else self.ttl_check)
        if len(others) < len(page):
            if claims.follows:
                same = held.pick(sorted(set(range(len(page))).difference(others)))
                claims.intend(same.keys, digests_of(same), [None] * len(same), same.expiries)
            yield Tally(present_keys=len(page) - len(others))
        if others:
            yield from self._plan_overwrite(held.pick(others), page.pick(others), claims)

    def _plan_overwrite(self, held: KeyPage, new: KeyPage | None, claims: Claims) -> Planned:
        """Yield writes for the keys that remedis wrote or --replace covers, and a Conflict for the others.

        `held` is what the target holds now. With `new` as None, the writes remove keys, and only remedis's own.
        """
        ours = [False] * len(held)
        if claimed := claims.of(held.keys):
            pairs = zip(held.keys, digests_of(held), strict=True)
            ours = [is_among(digest, claimed.get(key, ())) for key, digest in pairs]
        if own := list(compress(range(len(held)), ours)):
            yield PageWrite(self, held.pick(own), new and new.pick(own), claims)
        foreign = [index for index, is_ours in enumerate(ours) if not is_ours]
        allowed = self.replaceable(held.pick(foreign).keys) if new else set()
        if new and (replaced := [index for index in foreign if held.keys[index] in allowed]):
            yield PageWrite(self, held.pick(replaced), new.pick(replaced), claims, saves=True)
        if refused := [key for key in held.pick(foreign).keys if key not in allowed]:
            yield Conflict(refused, is_removal=not new)

    def _plan_whole(self, source: WholeKey, claims: Claims) -> Planned:
        """Yield the plan for one key: skip it if it has expired, write it if it is absent, and else compare it.

        Where keys may not be read, one that exists is yielded as Unread.
        """
        if 0 < source.expires_at <= self.keyspace.primary_of(source.key).now_ms():
            yield Tally(expired_keys=1)
        elif not self.reader.existing([source.key]):
            yield KeyWrite(self, source.key, source, claims, exists=False)
        elif not self.context.may_read_keys:
            yield Unread([source.key])
        else:
            yield from self._plan_against(source, self.reader.whole_key(source.key), claims)

    def _is_present(self, source: WholeKey, held: LiveKey, claims: Claims) -> Generator[Progress, None, bool]:
        """Return whether the target's key equals the source's. With --follow, record an equal one as ours.

        With --follow it also watches the target's key, and returns False if that is written during the comparison.
        """
        clocks = self._all_ttls if claims.of([held.key]) else self.ttl_check
        if not claims.follows:
            return not (yield from compare_keys(source, held, clocks))
        groups = digest_of_groups(held.stream_state())  # first, since WATCH does not notice what groups do
        has_changed = held.watch()
        is_equal = not (yield from compare_keys(source, held, clocks))
        contents = (yield from self.digest_of_contents(held)) if is_equal else 0
        if has_changed() or not is_equal:
            return False
        claims.intend([held.key], [with_metadata(contents, held.expires_at, groups)], [None], [held.expires_at], groups)
        return True

    def _plan_against(self, source: WholeKey, held: LiveKey | None, claims: Claims) -> Planned:
        """Compare a key with the target's. Yield a count if they are equal, else a write, a Conflict or a finding.

        It is a Conflict if --replace does not cover the target's key, and `claims` do not show it as remedis's own.
        It is a critical finding if an element is too large to compare, or if freeing the target's key is a stall.
        """
        key = source.key
        try:
            if held and (yield from self._is_present(source, held, claims)):
                yield Tally(present_keys=1)
                return
            if held and not self.replaceable([key]):
                claimed = claims.of([key]).get(key)
                if not claimed or (not claims.follows and (yield from self.own_digest(held, claims)) is None):
                    yield Conflict([key])
                    return
            if held and (stalls := self.stalls(held)):
                yield from stalls
                return
        except ElementTooLarge as error:
            yield Finding(error.code, "critical", show(key), f"not {self.options.done}: {error.cause}")
            return
        except CommandError as refusal:
            if not is_key_change(refusal):  # else the write looks again
                raise
        yield KeyWrite(self, key, source, claims, exists=bool(held))


class AdaptedKey(WholeKey):
    """A source's key as a target can hold it: on that server's clock, and without the TTLs that it has no place for."""

    def __init__(self, source: WholeKey, sink: KeyspaceSink) -> None:
        """Wrap the source's key, with its expiry put on the target's clock, or dropped if TTLs are not kept."""
        super().__init__(source.key, source.type, sink.on_its_clock(source.expires_at))
        self._source = source
        self._sink = sink

    def batches(self) -> Iterator[list[Any]]:
        """Yield the source's batches, without expired hash fields, and with field TTLs as the target can hold them."""
        return map(self.adapted, self._source.batches())

    def adapted(self, items: list[Any]) -> list[Any]:
        """Return the items with any field TTLs put on the target's clock or dropped, and without expired fields.

        If the target has no TTLs for fields, it sets `lost_field_ttls`.
        """
        if self.type != "hash" or max(map(len, items), default=0) < 3:
            return items
        sink = self._sink
        if not sink.options.keep_ttls:
            return [item[:2] for item in items]
        now = sink.keyspace.primary_of(self.key).now_ms()
        items = [[*item[:2], *map(sink.on_its_clock, item[2:])] for item in items]
        items = [item for item in items if len(item) < 3 or item[2] > now]
        if sink.keyspace.offers("hpexpireat"):
            return items
        self.lost_field_ttls = True
        return [item[:2] for item in items]

    def stream_state(self) -> dict[str, Any] | None:
        """Return the source's stream IDs and groups unchanged, or None if it is no stream."""
        return self._source.stream_state()

    def length(self) -> int:
        """Return the source's length. A hash is read through instead, since its expired fields do not count."""
        return super().length() if self.type == "hash" else self._source.length()

    def watch(self) -> Callable[[], bool]:
        """Watch the source's key, and return its function that tells whether the key has been written since.

        `expires_at` is taken from the source again, on the target's clock.
        """
        has_changed = self._source.watch()
        self.expires_at = self._sink.on_its_clock(self._source.expires_at)
        return has_changed

    def is_gone(self) -> bool:
        """Return whether the source no longer has the key."""
        return self._source.is_gone()

    def begins_as_watched(self) -> bool:
        """Return whether the source's key is a stream whose first entry is still the one that `watch` saw."""
        return self._source.begins_as_watched()


def summary(counts: Mapping[str, int], check: bool, verb: str, done: str) -> str:
    """Return the result's message for a task that writes to a sink. `verb` and `done` are like copy and copied.

    It counts the keys written, replaced, not compared, removed, already there, in conflict and expired.
    """
    keys, unread = counts["keys"], counts["unread_keys"]
    parts = [f"{f'would {verb}' if check else done} {count(keys, 'key')}"] if keys else []
    if counts["replaced_keys"] and parts:
        parts[0] += f", {counts['replaced_keys']:,} of them in place of other contents"
    if unread:
        parts.append(f"would compare {count(unread, 'key')} that the server has")
    parts = parts or [f"nothing to {verb}"]
    endings = {
        "removed_keys": "removed, as in the source",
        "present_keys": "already there",
        "conflicts": "in conflict",
        "expired_keys": "left out, whose TTL has run out",
    }
    return "; ".join(parts + [f"{counts[name]:,} {words}" for name, words in endings.items() if counts[name]])


def as_steps(
    planned: Planned, sink: KeyspaceSink, job: PlanContext, undo_by: UndoBy | None, progress: Progress | None = None
) -> Iterator[Step[Any] | Event]:
    """Yield a step for each planned write, findings and counts for conflicts and unread keys, and all other events.

    Keys to be overwritten are noted in the plan that `job`, the runner's context, is making.
    Each step is given `undo_by`, and its write shows `progress`.
    """
    for event in planned:
        if isinstance(event, Write):
            event.progress = progress or event.progress
            # Where a plan was approved, the keys have come from it.
            items = () if job.approved and not job.run.check else event.keys
            if event.overwrites:
                _plan_to_overwrite(event.keys, job)
            yield Step(event, event.effects() if job.run.check else (), undo_by=undo_by, items=items)
        elif isinstance(event, Conflict):
            yield from sink.conflicts(event.keys, is_removal=event.is_removal)
        elif isinstance(event, Unread):
            yield from unread(event.keys, job, overwrites=sink.options.replace)
        else:
            yield event


def unread(keys: Sequence[bytes], job: PlanContext, rule: int = 0, *, overwrites: bool = False) -> Iterator[Event]:
    """Add existing keys to the plan without comparing them, and yield a note and their count.

    A look inside them would reset their idle times.
    `rule` is the number that the plan lists them under. With `overwrites`, the plan allows replacing them.
    """
    yield job.keys_not_read()
    if job.planned:
        job.planned.add(keys, job.database, rule)
    if overwrites:
        _plan_to_overwrite(keys, job)
    yield Tally(unread_keys=len(keys))


def _plan_to_overwrite(keys: Sequence[bytes], job: PlanContext) -> None:
    """Note in the plan that is being made that these keys may be overwritten."""
    if job.planned:
        job.planned.add([key + OVERWRITE_MARK for key in keys], job.database)
