"""The `delete` task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from remedis.core.errors import CommandError, Failure
from remedis.core.options import File, Size
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.inventory.host import Host
from remedis.keyspace.keyspace import Keyspace
from remedis.keyspace.scan import Page
from remedis.server.pacing import BYTES_PER_ELEMENT, Batches
from remedis.toolkit.key_types import LENGTH_COMMANDS, TYPE_NAMES, UNITS, KeyInfo, describe
from remedis.toolkit.reading.byte_budget import ElementTooLarge
from remedis.toolkit.reading.round_trips import run_reads
from remedis.toolkit.removal.archiving import Archiver, prepare_archive
from remedis.toolkit.removal.key_removal import KeyRemoval
from remedis.toolkit.removal.ordered import EndRemoval
from remedis.toolkit.removal.remover import LARGEST_GENTLE_FREE, BatchRemover
from remedis.toolkit.removal.scanned import ScanRemoval
from remedis.toolkit.removal.streams import StreamRemoval
from remedis.toolkit.removal.strings import StringRemoval
from remedis.toolkit.selection.options import KEYS_PER_STEP, KeyOperation, removing, scanning
from remedis.toolkit.sizing.sizer import FREED_AT_ONCE, KeySizer

_BYTES_PER_KEY = 2**13  # freeing this much takes as long as removing a small key
_WORTH_DESCRIBING = 2**20
_SLOW_TO_FREE = 8 * 2**20
_MOST_IN_A_NODE = {"list": 4096, "stream": 100}  # elements, by default
_WORTH_CHUNKING = 8  # with fewer elements, finding them one by one stalls the server as long as freeing them all


@dataclass
class Deletion:
    """A page of keys to delete, and how far that has come."""

    remover: BatchRemover
    batches: Batches
    progress: Progress
    sizes: dict[bytes, int]  # of the keys that are still to go by UNLINK
    removals: list[KeyRemoval] = field(default_factory=list)  # the keys that go in chunks
    described: dict[bytes, str] = field(default_factory=dict)  # what the bigger ones are, for the report
    sent: list[bytes] = field(default_factory=list)  # the keys that UNLINK has answered for
    unlinked: int = 0  # how many of those it found
    in_flight: Sequence[bytes] = ()

    def note_unlinked(self, keys: Sequence[bytes], found: int) -> None:
        for key in keys:
            del self.sizes[key]
        self.sent += keys
        self.unlinked += found
        self.in_flight = ()

    def planned(self) -> list[Effect]:
        keys = [*(removal.key for removal in self.removals), *self.sizes]
        return [Tally(keys=len(keys)), *self._changes(keys)]

    def so_far(self) -> list[Effect]:
        emptied = [removal.key for removal in self.removals if removal.deleted]
        effects = [Tally(keys=len(emptied) + self.unlinked), *self._changes(emptied + self.sent)]
        if partial := [removal for removal in self.removals if removal.removed and not removal.deleted]:
            effects += [
                Change(show(removal.key), removal.before, removal.length, UNITS[removal.type]) for removal in partial
            ]
            effects.append(Tally(partly_deleted_keys=len(partial)))
        if removed := sum(removal.removed for removal in self.removals):
            effects.append(Tally(removed_elements=removed))
        return effects

    def _changes(self, keys: list[bytes]) -> list[Effect]:
        if not self.described:
            return [Changes(keys, "key", None)]
        described: list[Effect] = [Change(show(k), self.described[k], None) for k in keys if k in self.described]
        return [*described, Changes([key for key in keys if key not in self.described], "key", None)]


class Delete(KeyOperation[Deletion]):
    """Remove keys without stalling the server: by UNLINK, or a chunk at a time.

    With --archive, each chunk is saved, and then removed only if it is unchanged.
    """

    example: ClassVar[str] = "remedis delete --key promo:2020:coupons --archive coupons.ndjson"

    method: Literal["auto", "unlink", "chunks"] = Field(
        "auto", description="auto is UNLINK where the server has it; chunks empties each collection first."
    )
    min_size: Size | None = Field(None, description="Only keys that take at least this much memory.")
    archive: File | None = Field(None, description="Save the keys to this file first, for `restore`.")
    allow_stall: bool = Field(False, description="Also remove strings and elements that are too big to go gently.")

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        super().prepare(run, hosts)
        prepare_archive(run, self.archive, self.task())

    def plan(self, context: PlanContext) -> Iterator[Step[Deletion] | Event]:
        if self.method == "unlink" and not context.keyspace.offers("unlink"):
            raise Failure("this server has no UNLINK; use --method chunks")
        return _Planner(self, context).steps()

    def apply(self, work: Deletion, context: ApplyContext) -> Iterator[Event]:
        for removal in work.remover.remove(work.removals, context.keyspace):
            progress = removing(removal.key, removal.goal, UNITS[removal.type], removal.worked, work.progress)
            yield replace(progress, so_far=work.so_far())
        for removal in work.removals:
            yield from removal.findings
        yield from _unlink(work, context.keyspace)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        keys, partly = counts["keys"], counts["partly_deleted_keys"]
        said = f"{'would delete' if check else 'deleted'} {count(keys, 'key')}" if keys else "no key to delete"
        if partly:
            said = f"deleted {count(keys, 'key')} and part of {partly:,} more"
            said += f" ({count(counts['removed_elements'], 'element')} in all)"
        if self.archive and (keys or partly):
            said += f", saved in {self.archive}"
        if counts["smaller_keys"]:
            said += f"; left {count(counts['smaller_keys'], 'key')} below {format_size(self.min_size or 0)}"
        return said


def _unlink(work: Deletion, keyspace: Keyspace) -> Iterator[Progress]:
    progress = Progress("deleting", work.progress.done, work.progress.total)
    if work.in_flight:  # the last reply was lost
        exists = keyspace.each(("EXISTS",), work.in_flight)
        gone = [key for key, found in zip(work.in_flight, exists, strict=True) if not found]
        work.note_unlinked(gone, len(gone))
        yield replace(progress, so_far=work.so_far())
    batches = work.batches.split(
        list(work.sizes), work.sizes.__getitem__, max_bytes=2 * _SLOW_TO_FREE, bytes_per_element=_BYTES_PER_KEY
    )
    for batch in batches:
        work.in_flight = batch
        if keyspace.is_cluster:
            work.note_unlinked(batch, sum(keyspace.each(keyspace.unlink(), batch)))
        else:
            work.note_unlinked(batch, keyspace.call(*keyspace.unlink(*batch)))
        yield replace(progress, so_far=work.so_far())


class _Planner:
    """Sorts the keys of one keyspace: those for UNLINK, those that go in chunks, and those that must stay."""

    def __init__(self, options: Delete, context: PlanContext) -> None:
        self._options = options
        self._context = context
        self._keyspace = keyspace = context.keyspace
        self._in_chunks = bool(options.archive) or options.method == "chunks" or not keyspace.offers("unlink")
        self._describe_all = self._in_chunks or options.match is None
        archiver = Archiver.of(context, options.archive, options.task())
        self._remover = BatchRemover(context, archiver, allow_stall=options.allow_stall)
        self._sizer = KeySizer(keyspace, may_read_keys=context.may_read_keys)
        self._lookups, self._unlinks = context.session.batches(), context.session.batches()

    def steps(self) -> Iterator[Step[Deletion] | Event]:
        pages, check = self._options.pages(self._context), self._context.run.check
        for page in _in_steps(pages) if self._describe_all else pages:
            work = Deletion(self._remover, self._unlinks, scanning(page), self._sizes(page.keys))
            yield from self._select(page, work.sizes)
            yield from self._sort(work)
            if work.sizes or work.removals:
                yield Step(work, work.planned() if check else ())
            yield work.progress
        yield from self._sizer.findings(self._context.host.name)
        yield from self._remover.reader.findings(self._context.host.name)

    def _sizes(self, keys: list[bytes]) -> dict[bytes, int]:
        options = self._options
        if options.allow_stall and not (self._describe_all or options.min_size or self._context.run.check):
            return dict.fromkeys(keys, 1)  # no size can hold a key back, and asking would double the work
        found = self._sizer.measure(keys) if options.min_size else self._sizer.estimate(keys)
        return {key: size for key, size in zip(keys, found, strict=True) if size}

    def _select(self, page: Page, sizes: dict[bytes, int]) -> Iterator[Event]:
        options = self._options
        if options.match is None:
            yield from (finding for key in page.keys if key not in sizes for finding in options.missing(key))
        if options.min_size and (self._sizer.has_memory_usage or self._context.may_read_keys):
            smaller = [key for key, size in sizes.items() if size < options.min_size]
            for key in smaller:
                del sizes[key]
            yield Tally(smaller_keys=len(smaller))

    def _sort(self, work: Deletion) -> Iterator[Finding]:
        """Takes the keys that UNLINK must not have out of `work.sizes`."""
        least = 0 if self._describe_all else _WORTH_DESCRIBING
        if max(work.sizes.values(), default=-1) < least:
            return
        notable = [key for key, size in work.sizes.items() if size >= least]
        may_read = self._context.may_read_keys
        if not may_read:
            yield self._context.keys_not_read()
        for info in describe(self._keyspace, self._lookups, notable, lengths=may_read):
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
        options = self._options
        if options.archive and info.type not in (*LENGTH_COMMANDS, "none"):
            message = f"left in place: a value of type {info.type} cannot be archived"
            return Finding("cannot-archive", "critical", show(info.key), message)
        if options.allow_stall or size < _WORTH_DESCRIBING or not (problem := self._too_big(info, size)):
            return None
        flags = {"key": info.key, "db": self._context.db or None, "archive": options.archive, "allow_stall": True}
        remedy = self._context.command("delete", **flags)
        return Finding(problem[0], "critical", show(info.key), f"left in place: {problem[1]}", remedy)

    def _too_big(self, info: KeyInfo, size: int) -> tuple[str, str] | None:
        """A finding's code and cause, where the key cannot go gently."""
        key, kind, length = info
        if kind == "string":
            at_once = size if length is None else length
        elif not length:
            return None
        elif length < _WORTH_CHUNKING and not self._in_chunks:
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

    def _largest_element(self, key: bytes, kind: str, length: int, size: int) -> int:
        """As far as that can be told without reading one."""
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
        """Whether UNLINK would free the key on the command thread."""
        key, kind, length = info
        if length is None or length <= FREED_AT_ONCE or kind not in ("list", "stream"):
            return length is not None and length <= FREED_AT_ONCE
        # These count their nodes, which no command tells. If few nodes are uneven, a larger sample changes nothing.
        one, some, many = (self._sizer.sample({key: length}, n).get(key, 0) for n in (1, FREED_AT_ONCE, 4096))
        if one == some == many:  # Redis 8.8 samples nothing, and so shows nothing of the nodes
            return length <= FREED_AT_ONCE * _MOST_IN_A_NODE[kind]
        return some == many and abs(one - many) > many / 10

    def _removal(self, info: KeyInfo, size: int) -> KeyRemoval | None:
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


def _in_steps(pages: Iterator[Page]) -> Iterator[Page]:
    for page in pages:
        for start in range(0, len(page.keys) or 1, KEYS_PER_STEP):
            yield replace(page, keys=page.keys[start : start + KEYS_PER_STEP])


def _description(info: KeyInfo, size: int) -> str:
    name = TYPE_NAMES.get(info.type, info.type)
    if info.length is not None:
        return f"{name} of {info.length:,} {UNITS[info.type]}"
    return f"{name} of {format_size(size)}" if size > 1 else name
