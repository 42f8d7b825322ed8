"""The `delete` task."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, ClassVar, Literal, cast

from pydantic import Field

from remedis.core.errors import CommandError, Failure
from remedis.core.results import Change, Finding
from remedis.core.text import count, show, singular
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.keyspace.conditional import ConditionalWrite, per_slot, run_conditionally
from remedis.keyspace.keyspace import Keyspace
from remedis.keyspace.scan import Page
from remedis.server.pacing import BYTES_PER_ELEMENT, Batches
from remedis.state.history import UndoBy
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, TYPE_NAMES, UNITS, KeyInfo, describe, is_module_type
from remedis.toolkit.keys.operation import KEYS_PER_STEP, removing
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import run_reads
from remedis.toolkit.keys.removal.archiving import Archiver, undo_by_archive
from remedis.toolkit.keys.removal.freeing import LARGEST_GENTLE_FREE, has_few_parts, heavy_groups, stall_of_groups
from remedis.toolkit.keys.removal.key_removal import KeyRemoval
from remedis.toolkit.keys.removal.operation import ArchivingOperation
from remedis.toolkit.keys.removal.ordered import EndRemoval
from remedis.toolkit.keys.removal.pages import PageRemoval
from remedis.toolkit.keys.removal.remover import BatchRemover
from remedis.toolkit.keys.removal.scanned import ScanRemoval
from remedis.toolkit.keys.removal.stream_state import MOST_CONSUMERS
from remedis.toolkit.keys.removal.streams import StreamRemoval
from remedis.toolkit.keys.removal.strings import StringRemoval
from remedis.toolkit.keys.selection.filters import ServerFilters
from remedis.toolkit.keys.selection.rule import KeyStep, PagePlanner
from remedis.toolkit.keys.selection.selector import scanning
from remedis.toolkit.keys.sizing.sizer import FREED_AT_ONCE
from remedis.toolkit.keys.transfer.reader import KeyReader
from remedis.toolkit.keys.transfer.swap import PageSwapper

_MOST_UNLINKED_IN_A_STEP = 8192
_BYTES_PER_KEY = 2**13  # freeing this much takes as long as removing a small key
_WORTH_DESCRIBING = 2**20
_SLOW_TO_FREE = 8 * 2**20
_MOST_IN_A_NODE = {"list": 4096, "stream": 100}  # elements, by default
_WORTH_CHUNKING = 8  # with fewer elements, finding them one by one stalls the server as long as freeing them all


@dataclass
class Deletion:
    """A page of keys to delete, and how far that has come."""

    remover: BatchRemover
    filters: ServerFilters
    batches: Batches
    progress: Progress
    sizes: dict[bytes, int]  # of the keys that are still to go by UNLINK
    memory: dict[bytes, int] = field(default_factory=dict)  # what each key takes, where that is known
    removals: list[KeyRemoval] = field(default_factory=list)  # the keys that go in chunks
    described: dict[bytes, str] = field(default_factory=dict)  # what the bigger ones are, for the report
    sent: list[bytes] = field(default_factory=list)  # the keys that UNLINK has answered for
    unlinked: int = 0  # how many of those it found
    freed: int = 0
    spared: int = 0  # keys that no longer passed the filters
    in_flight: Sequence[bytes] = ()

    def note_unlinked(self, keys: Sequence[bytes], found: int) -> None:
        """Record that UNLINK has answered for these keys: move them from `sizes` to `sent`, and add to the totals.

        `found` is how many of them existed. Only that many count as deleted, and their memory as freed.
        """
        for key in keys:
            del self.sizes[key]
        self.sent += keys
        self.unlinked += found
        if self.memory and keys:
            self.freed += sum(map(self.memory.__getitem__, keys)) * found // len(keys)
        self.in_flight = ()

    def spare(self, keys: Collection[bytes]) -> None:
        """Take these keys out of the deletion, so that they stay, and count them as spared."""
        for key in keys:
            del self.sizes[key]
        self.spared += len(keys)

    def planned(self, undo_by: UndoBy) -> KeyStep["Deletion | PageRemoval"]:
        """Return this deletion as a step for --check, with each key's memory, a change for each key, and their totals.

        Nothing is deleted. `undo_by` says how a real run could be taken back.
        """
        sizes = {key: self.memory.get(key, 0) for key in (*(removal.key for removal in self.removals), *self.sizes)}
        effects = [Tally(keys=len(sizes), bytes=sum(sizes.values())), *self._changes(list(sizes))]
        return KeyStep(self, effects, undo_by=undo_by, sizes=sizes)

    def so_far(self) -> list[Effect]:
        """Return the changes and counts of this deletion until now, for the report.

        They cover deleted, partly deleted and spared keys, removed elements, and freed bytes.
        """
        emptied = [removal.key for removal in self.removals if removal.deleted]
        effects = [Tally(keys=len(emptied) + self.unlinked), *self._changes(emptied + self.sent)]
        if freed := self.freed + sum(self.memory.get(key, 0) for key in emptied):
            effects.append(Tally(bytes=freed))
        if spared := self.spared + sum(removal.spared for removal in self.removals):
            effects.append(Tally(spared_keys=spared))
        if partial := [removal for removal in self.removals if removal.removed and not removal.deleted]:
            effects += [
                Change(show(removal.key), removal.before, removal.length, UNITS[removal.type]) for removal in partial
            ]
            effects.append(Tally(partly_deleted_keys=len(partial)))
        if removed := sum(removal.removed for removal in self.removals):
            effects.append(Tally(removed_elements=removed))
        return effects

    def _changes(self, keys: list[bytes]) -> list[Effect]:
        """Return the report's entries that show these keys as deleted.

        Each key in `described` gets a Change with its type and size. One Changes lists all the other keys.
        """
        if not self.described:
            return [Changes(keys, "key", None)]
        described: list[Effect] = [Change(show(k), self.described[k], None) for k in keys if k in self.described]
        return [*described, Changes([key for key in keys if key not in self.described], "key", None)]


class Delete(ArchivingOperation[Deletion | PageRemoval]):
    """Remove keys without stalling the server: by UNLINK, or a chunk at a time.

    With --archive, each chunk is saved, and then removed only if it is unchanged.
    """

    example: ClassVar[str] = "remedis delete --key promo:2020:coupons --archive coupons.ndjson"

    method: Literal["auto", "unlink", "chunks"] = Field(
        "auto", description="auto is UNLINK where the server has it; chunks empties each collection first."
    )
    allow_stall: bool = Field(False, description="Also remove strings and elements that are too big to go gently.")

    def planner(self, context: PlanContext, filters: ServerFilters) -> PagePlanner:
        """Return the planner that sizes each page of keys, and chooses UNLINK or chunks for each key.

        Raise Failure if --method unlink is given and the server has no UNLINK.
        """
        if self.method == "unlink" and not context.keyspace.offers("unlink"):
            raise Failure("this server has no UNLINK; use --method chunks")
        return _Planner(self, context, filters)

    def apply(self, work: Deletion | PageRemoval, context: ApplyContext) -> Iterator[Event]:
        """Delete one step's keys, and yield the progress with the changes so far, and any findings.

        A Deletion empties some keys in chunks and unlinks the rest. A PageRemoval archives and removes small keys.
        """
        if isinstance(work, PageRemoval):
            yield from work.run(context.keyspace)
            return
        for removal in work.remover.remove(work.removals, context.keyspace):
            progress = removing(removal.key, removal.goal, UNITS[removal.type], removal.worked, work.progress)
            yield replace(progress, so_far=work.so_far())
        for removal in work.removals:
            yield from removal.findings
        yield from _unlink(work, context.keyspace)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many keys were deleted, wholly or in part, where they are saved, and how many were left alone.

        It also says how much memory they took. With `check`, it says "would delete".
        """
        keys, partly = counts["keys"], counts["partly_deleted_keys"]
        said = f"{'would delete' if check else 'deleted'} {count(keys, 'key')}" if keys else "no key to delete"
        if counts["bytes"]:
            said += f" ({format_size(counts['bytes'])})"
        if partly:
            said = f"deleted {count(keys, 'key')} and part of {partly:,} more"
            said += f" ({count(counts['removed_elements'], 'element')} in all)"
        if self.archive and (keys or partly):
            said += f", saved in {self.archive}"
        return said + self.left_alone(counts)


def _unlink(work: Deletion, keyspace: Keyspace) -> Iterator[Progress]:
    """Unlink the keys in `work.sizes` in batches, and yield the progress, with the changes so far, after each.

    A key that no longer passes the filters is spared. After a lost reply, EXISTS tells which keys are gone.
    """
    progress = Progress("deleting", work.progress.done, work.progress.total)
    if work.in_flight:  # the last reply was lost
        exists = keyspace.each(("EXISTS",), work.in_flight)
        gone = [key for key, found in zip(work.in_flight, exists, strict=True) if not found]
        work.note_unlinked(gone, len(gone))
        yield replace(progress, so_far=work.so_far())
    batches = work.batches.split(
        list(work.sizes), work.sizes.__getitem__, max_bytes=2 * _SLOW_TO_FREE, bytes_per_element=_BYTES_PER_KEY
    )
    for planned in batches:
        batch = work.in_flight = work.filters.recheck(list(planned))
        if len(batch) < len(planned):
            work.spare(set(planned) - set(batch))
        if work.filters.has_conditions:
            unlink = keyspace.unlink()
            writes = [ConditionalWrite(key, work.filters.conditions(key), [(*unlink, key)]) for key in batch]
            outcomes = dict(zip(batch, run_conditionally(keyspace, writes), strict=True))
            work.spare([key for key, replies in outcomes.items() if replies is None])
            gone = [key for key, replies in outcomes.items() if replies is not None]
            work.note_unlinked(gone, sum(replies[0] for replies in outcomes.values() if replies))
        else:
            work.note_unlinked(batch, _unlink_all(keyspace, batch) if batch else 0)
        yield replace(progress, so_far=work.so_far())


def _unlink_all(keyspace: Keyspace, keys: Sequence[bytes]) -> int:
    """Unlink the keys, whatever their slots, and return how many existed."""

    def send(groups: list[range]) -> int:
        """Send one UNLINK for all keys, or one for each key if `groups` has several. Return how many existed."""
        if len(groups) > 1:
            return sum(keyspace.each(keyspace.unlink(), keys))
        return int(keyspace.call(*keyspace.unlink(*keys)))

    return per_slot(keyspace, len(keys), send)


class _Planner(PagePlanner):
    """Sorts the keys of one keyspace: those for UNLINK, those that go in chunks, and those that must stay."""

    def __init__(self, options: Delete, context: PlanContext, filters: ServerFilters) -> None:
        """Choose between UNLINK, chunks and whole pages, by the options and by what the servers offer.

        Also make the archiver for --archive, and the readers and the remover that all steps share.
        """
        self._options = options
        self._context = context
        self._filters = filters
        self._keyspace = keyspace = context.keyspace
        self._in_chunks = bool(options.archive) or options.method == "chunks" or not keyspace.offers("unlink")
        self._describe_all = self._in_chunks or bool(options.key and not filters.reading_hides_use)
        self._archiver = archiver = Archiver.of(context, options.archive, "delete")
        self._remover = BatchRemover(context, filters, archiver, allow_stall=options.allow_stall)
        self._sizer = filters.sizer
        self._lookups, self._unlinks = context.session.batches(), context.session.batches()
        self._reader = KeyReader(keyspace)
        self._swapper = PageSwapper(keyspace, self._reader.values.budget)
        # A page's script checks the type and the TTL, but not the idle time. Named keys are described one by one.
        by_pages = options.archive and not (options.key or options.idle or options.method == "chunks")
        self._by_pages = bool(by_pages) and keyspace.offers("unlink") and (not archiver or archiver.takes_pages)

    def plan(self, page: Page) -> Iterator[Step[Deletion | PageRemoval] | Event]:
        """Size a page of keys, and yield the steps that delete them. Named keys that are missing are reported.

        A key that would stall the server, or that cannot be archived, stays and gets a critical finding.
        """
        if self._by_pages and (self._context.may_read_keys or self._reader.knows_memory):
            page = replace(page, keys=(yield from self._plan_small_keys(page)))
        undo_by = undo_by_archive(self._options.archive)
        per_step = KEYS_PER_STEP if self._describe_all else _MOST_UNLINKED_IN_A_STEP
        for start in range(0, len(page.keys), per_step):
            keys = page.keys[start : start + per_step]
            work = self._sized(keys, scanning(page))
            if len(work.sizes) < len(keys):
                yield from self._options.missing([key for key in keys if key not in work.sizes])
            yield from self._sort(work)
            if work.sizes or work.removals:
                yield work.planned(undo_by) if self._context.run.check else Step(work, undo_by=undo_by)

    def _plan_small_keys(self, page: Page) -> Generator[Step[Deletion | PageRemoval] | Event, None, list[bytes]]:
        """Yield the steps that archive and delete small keys a page at a time, and return the keys still to plan.

        Those are the keys that do not fit into a page, and those that a page's step has left in place.
        Keys that fail --type or --no-ttl are counted as spared, and named keys that are missing are reported.
        """
        undo_by = undo_by_archive(self._options.archive)
        keys = list(dict.fromkeys(page.keys))
        survey = self._reader.survey(keys)
        others = survey.others
        if len(others) + sum(map(len, survey.small.values())) < len(keys):
            found = {*others, *survey.small_keys}
            yield from self._options.missing([key for key in keys if key not in found])
        for kind, sizes in survey.small.items():
            if self._options.type and kind not in self._options.type:
                yield Tally(spared_keys=len(sizes))
                continue
            if not self._archiver:  # a check
                yield Deletion(self._remover, self._filters, self._unlinks, scanning(page), sizes, sizes).planned(
                    undo_by
                )
                continue
            for small in self._reader.pages(kind, sizes, others):
                if self._options.no_ttl and any(small.expiries):
                    yield Tally(spared_keys=sum(map(bool, small.expiries)))
                    small = small.pick([index for index, at in enumerate(small.expiries) if not at])
                if small:
                    work = PageRemoval(small, sizes, self._archiver, self._swapper, scanning(page))
                    yield Step(work, undo_by=undo_by)
                    others += work.kept
        return others

    def findings(self) -> Iterator[Finding]:
        """Yield a note, after the last page, if the keys were read in small chunks because EVAL is not allowed."""
        return self._remover.reader.findings(self._context.host.name)

    def _sized(self, keys: list[bytes], progress: Progress) -> Deletion:
        """Return a Deletion of the keys that exist, with their sizes. `progress` is how far the scan has come.

        A plain UNLINK with --allow-stall needs no sizes. Then all keys are taken, without a lookup.
        """
        work = Deletion(self._remover, self._filters, self._unlinks, progress, {})
        if self._options.allow_stall and not (self._describe_all or self._context.run.check):
            work.sizes = dict.fromkeys(keys, 1)  # no size can hold a key back, and asking would double the work
            return work
        sizes = self._sizer.estimate(keys)
        work.sizes = dict(compress(zip(keys, cast(list[int], sizes), strict=True), sizes))  # less those that are gone
        if self._sizer.knows_sizes:
            work.memory = self._sizer.refine(work.sizes)
        return work

    def _sort(self, work: Deletion) -> Iterator[Finding]:
        """Decide how each key of `work` is deleted, and yield a finding for each key that must stay.

        Only the keys for a plain UNLINK remain in `work.sizes`. Those that go in chunks or through the archive move to
        `work.removals`. Big keys get a description for the report, and are spared if they no longer pass --idle.
        """
        least = 0 if self._describe_all else _WORTH_DESCRIBING
        if max(work.sizes.values(), default=-1) < least:
            return
        notable = [key for key, size in work.sizes.items() if size >= least]
        may_read = self._filters.may_read_keys
        if not self._context.may_read_keys:
            yield self._context.keys_not_read()
        if may_read and self._filters.reading_hides_use:  # the last look before we hide it
            passing = self._filters.recheck(notable)
            work.spare(set(notable) - set(passing))
            notable = passing
        found = describe(self._keyspace, self._lookups, notable, lengths=may_read)
        self._filters.note_read(notable if may_read else ())
        for info in found:
            size = work.sizes[info.key]
            if obstacle := self._obstacle(info, size):
                yield obstacle
            elif info.type != "none":
                work.described[info.key] = _description(info, size)
                if not (removal := self._removal(info, size)):
                    continue
                work.removals.append(removal)
            del work.sizes[info.key]

    def _obstacle(self, info: KeyInfo, size: int) -> Finding | None:
        """Return a critical finding if a key of `size` bytes must stay, or None if it can be deleted.

        It stays if --archive cannot save its type, or if it would stall the server and --allow-stall is not given.
        """
        options = self._options
        if options.archive and info.type not in (*LENGTH_COMMANDS, "none"):
            message = f"left in place: a value of type {info.type} cannot be archived"
            return Finding("cannot-archive", "critical", show(info.key), message)
        if options.allow_stall or size < _WORTH_DESCRIBING or not (problem := self._too_big(info, size)):
            return None
        flags = {"key": info.key, "db": self._keyspace.db or None, "archive": options.archive, "allow_stall": True}
        remedy = self._context.command("delete", **flags)
        return Finding(problem[0], "critical", show(info.key), f"left in place: {problem[1]}", remedy)

    def _too_big(self, info: KeyInfo, size: int) -> tuple[str, str] | None:
        """Return a finding's code and cause if freeing or archiving the key would stall the server, and else None.

        `size` is the key's memory in bytes. It may ask the server about the key's elements, nodes and groups.
        """
        key, kind, length = info
        if cause := self._stall_of_groups(info):
            return "would-stall", cause
        most_left_whole = FREED_AT_ONCE if self._options.method == "unlink" else _WORTH_CHUNKING - 1  # elements
        if kind == "string":
            at_once = size if length is None else length
        elif is_module_type(kind) and size > LARGEST_GENTLE_FREE:
            return "would-stall", f"a module may free its value of {format_size(size)} in one piece, which is a stall"
        elif not length:
            return None
        elif length <= most_left_whole and not self._in_chunks:
            at_once = size
        else:
            at_once = self._largest_element(key, kind, length, size)
        if at_once > LARGEST_GENTLE_FREE and (self._in_chunks or kind == "string" or self._freed_at_once(info)):
            return "would-stall", f"freeing {format_size(at_once)} in one piece holds the server for several ms"
        if self._options.archive and kind != "string":
            try:
                self._remover.reader.require_gentle(key, at_once)
            except ElementTooLarge as too_large:
                return too_large.code, too_large.cause
        return None

    def _stall_of_groups(self, info: KeyInfo) -> str:
        """Return why freeing or archiving a stream's consumer groups would stall the server, or '' if it would not."""
        if not (groups := heavy_groups(self._keyspace, info)):
            return ""
        if cause := stall_of_groups(self._keyspace, info.key, groups, is_emptied=self._in_chunks):
            return cause
        if self._options.archive and (consumers := max(group.consumers for group in groups)) > MOST_CONSUMERS:
            return f"listing the {consumers:,} consumers of a group stalls the server"
        return ""

    def _largest_element(self, key: bytes, kind: str, length: int, size: int) -> int:
        """Estimate the bytes of the largest element, in a key of `length` elements and `size` bytes.

        No value is read. Only a hash of few fields is measured; for any other key it is 3/4 of the mean.
        """
        reader = self._remover.reader
        try:
            names = run_reads(self._keyspace, reader.all_field_names(key, length)) if kind == "hash" else None
            sizes = run_reads(self._keyspace, reader.value_sizes(key, names)) if names else None
        except CommandError as refusal:
            if refusal.code != "WRONGTYPE":
                raise
            return 0
        return max(sizes) if sizes else size * 3 // 4 // length  # the allocator rounds up by as much as a quarter

    def _freed_at_once(self, info: KeyInfo) -> bool:
        """Return whether UNLINK would free a collection on the command thread, because it has few elements or nodes.

        Where samples show nothing of the nodes, it goes by the length. A stream's groups count too, if they are heavy.
        """
        if groups := heavy_groups(self._keyspace, info):
            return bool(stall_of_groups(self._keyspace, info.key, groups))
        if (is_few := has_few_parts(self._sizer, info)) is not None:
            return is_few
        return (info.length or 0) <= FREED_AT_ONCE * _MOST_IN_A_NODE[info.type]

    def _removal(self, info: KeyInfo, size: int) -> KeyRemoval | None:
        """Return the work that removes a key in chunks or through the archive, or None if it goes by a plain UNLINK.

        Without --archive, and where the server has UNLINK, --method auto uses chunks only for a big collection
        that UNLINK would free on the command thread. A string needs a removal only for an archive.
        """
        key, kind, length = info
        options = self._options
        if length is None:
            return None
        if not self._in_chunks:
            may_choose = options.method == "auto" and not options.allow_stall
            if not (may_choose and size > _SLOW_TO_FREE and length >= _WORTH_CHUNKING and self._freed_at_once(info)):
                return None
        archiving = options.archive is not None
        common: dict[str, Any] = {"keyspace": self._keyspace, "whole": True, "archiving": archiving}
        if kind == "string":
            return StringRemoval(key, kind, length, length // BYTES_PER_ELEMENT + 1, **common) if archiving else None
        if kind == "stream" and archiving:
            return StreamRemoval(key, kind, length, length, **common)
        return (ScanRemoval if kind in ("hash", "set") else EndRemoval)(key, kind, length, length, **common)


def _description(info: KeyInfo, size: int) -> str:
    """Return a key's type with its length or its size, such as 'list of 1,000 elements'."""
    name = TYPE_NAMES.get(info.type, info.type)
    if info.length is not None:
        return f"{name} of {count(info.length, singular(UNITS[info.type]))}"
    return f"{name} of {format_size(size)}" if size > 1 else name
