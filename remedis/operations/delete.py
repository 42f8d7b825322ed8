from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, ClassVar, Literal

from pydantic import Field

from remedis.errors import Failure
from remedis.fleet.host import Host
from remedis.fleet.keyspace import Keyspace, Page
from remedis.operations.base import Run, Target
from remedis.operations.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.operations.keys import (
    KEYS_PER_STEP,
    LENGTH_COMMANDS,
    TYPE_NAMES,
    UNITS,
    KeyOperation,
    describe,
    removing,
    scanning,
)
from remedis.operations.measure import Scales
from remedis.operations.removal.cut import Cut
from remedis.operations.removal.ordered import EndCut
from remedis.operations.removal.scanned import ScanCut
from remedis.operations.removal.shredder import Shredder, prepare_archive
from remedis.operations.removal.streams import StreamCut
from remedis.operations.removal.strings import BYTES_PER_ELEMENT, StringCut
from remedis.options import File, Size
from remedis.results import Change, Finding
from remedis.server.pacing import BatchSize
from remedis.text import count, show
from remedis.units import format_size

# Even UNLINK frees a string on the command thread, at about 0.12 ms a megabyte.
HUGE_STRING = 32 * 2**20
_BYTES_PER_KEY = 2**13  # freeing this much takes as long as removing a small key
_WORTH_DESCRIBING = 2**20
# UNLINK also frees a collection of up to 64 elements on the command thread, however big they are.
# With fewer than 8, finding them one by one would stall the server for as long.
_FEW_ELEMENTS = range(8, 65)
_SLOW_TO_FREE = 8 * 2**20


@dataclass
class Work:
    shredder: Shredder
    size: BatchSize
    keys: list[bytes]
    described: dict[bytes, str]  # what the bigger ones are, for the report
    progress: Progress
    cuts: list[Cut] = field(default_factory=list)
    weights: Sequence[int] = ()  # of the keys before each position, counted in small keys
    position: int = 0
    in_flight: bool = False

    def take(self, sizes: Mapping[bytes, int]) -> None:
        self.keys, self.weights = list(sizes), range(len(sizes) + 1)
        if max(sizes.values(), default=0) >= _BYTES_PER_KEY:
            self.weights = [0, *accumulate(1 + size // _BYTES_PER_KEY for size in sizes.values())]

    def next_batch(self) -> tuple[list[bytes], int]:
        start, weights = self.position, self.weights
        end = max(start + 1, bisect_right(weights, weights[start] + self.size.value) - 1)
        return self.keys[start:end], weights[end] - weights[start]


class Delete(KeyOperation[Work]):
    """Remove keys without stalling the server: by UNLINK, or a chunk at a time.

    With --archive, each chunk is saved, and then removed only if it is unchanged.
    """

    example: ClassVar[str] = "remedis delete --key promo:2020:coupons --archive coupons.ndjson"

    method: Literal["auto", "unlink", "chunks"] = Field(
        "auto", description="auto is UNLINK where the server has it; chunks empties each collection first."
    )
    min_size: Size | None = Field(None, description="Only keys that take at least this much memory.")
    archive: File | None = Field(None, description="Save the keys to this file first, for `restore`.")
    allow_stall: bool = Field(False, description="Also remove strings over 32 MB, which no server frees gently.")

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        super().prepare(run, hosts)
        prepare_archive(run, self.archive, self.task())

    def plan(self, target: Target) -> Iterator[Step[Work] | Event]:
        keyspace = target.keyspace
        if self.method == "unlink" and not keyspace.offers("unlink"):
            raise Failure("this server has no UNLINK; use --method chunks")
        in_chunks = bool(self.archive) or self.method == "chunks" or not keyspace.offers("unlink")
        shredder = Shredder(target, self.archive, self.task(), allow_stall=self.allow_stall)
        scales, looks, unlinks = Scales(keyspace), target.session.batch_size(), target.session.batch_size()
        describe_all = in_chunks or self.match is None
        # Where no size can hold a key back, looking at each one would only double the work.
        blind = self.allow_stall and not (describe_all or self.min_size or target.run.check)
        pages = self.pages(keyspace)
        for page in _in_steps(pages) if describe_all else pages:
            if blind:
                sizes = dict.fromkeys(page.keys, 1)
            else:
                found = scales.weigh(page.keys) if self.min_size else scales.screen(page.keys)
                sizes = {key: size for key, size in zip(page.keys, found, strict=True) if size}
            if self.match is None:
                yield from (finding for key in page.keys if key not in sizes for finding in self.missing(key))
            if self.min_size:
                matched = len(sizes)
                sizes = {key: size for key, size in sizes.items() if size >= self.min_size}
                yield Tally(smaller_keys=matched - len(sizes))
            notable = []
            if describe_all or max(sizes.values(), default=0) >= _WORTH_DESCRIBING:
                notable = [key for key, size in sizes.items() if describe_all or size >= _WORTH_DESCRIBING]
            work = Work(shredder, unlinks, [], {}, scanning(page))
            for key, kind, length in describe(keyspace, looks, notable):
                if obstacle := self._obstacle(target, key, kind, length):
                    del sizes[key]
                    yield obstacle
                elif kind == "none":
                    del sizes[key]
                else:
                    work.described[key] = _description(kind, length)
                    few_but_big = length in _FEW_ELEMENTS and sizes[key] > _SLOW_TO_FREE
                    chunked = in_chunks or (few_but_big and self.method == "auto" and not self.allow_stall)
                    if chunked and (cut := self._cut(keyspace, key, kind, length)):
                        work.cuts.append(cut)
            work.take(sizes)
            yield (Step(work, _effects(work, work.keys) if target.run.check else ()) if sizes else work.progress)
            if target.run.check:
                yield work.progress

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        keyspace = target.keyspace
        for cut in work.shredder.rounds(work.cuts) if work.cuts else ():
            progress = removing(cut.key, cut.goal, UNITS[cut.type], cut.worked, work.progress)
            yield replace(progress, so_far=_effects(work, self._emptied(work)))
        for cut in work.cuts:
            yield from cut.findings
        if self.archive:  # never an UNLINK here: it could take data that has come since
            return
        while work.position < len(work.keys):
            batch, weight = work.next_batch()
            present = batch
            if work.in_flight:  # the last reply was lost
                present = [key for key, exists in zip(batch, keyspace.each(("EXISTS",), batch), strict=True) if exists]
            work.in_flight = True
            if keyspace.is_cluster:
                keyspace.each(keyspace.unlink(), present)
            elif present:
                keyspace.call(*keyspace.unlink(*present))
            work.size.observe(keyspace.spent, weight * len(present) // len(batch))
            work.position, work.in_flight = work.position + len(batch), False
            progress = work.progress
            yield Progress("deleting", progress.done, progress.total, so_far=_effects(work, work.keys[: work.position]))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = "no key to delete"
        if counts["keys"]:
            said = f"{'would delete' if check else 'deleted'} {count(counts['keys'], 'key')}"
        if counts["partly_deleted_keys"]:
            said = f"deleted {count(counts['keys'], 'key')} and part of {counts['partly_deleted_keys']:,} more"
        if self.archive and (counts["keys"] or counts["partly_deleted_keys"]):
            said += f", saved in {self.archive}"
        if counts["smaller_keys"]:
            said += f"; left {count(counts['smaller_keys'], 'key')} below {format_size(self.min_size or 0)}"
        return said

    def _obstacle(self, target: Target, key: bytes, kind: str, length: int) -> Finding | None:
        if self.archive and kind not in (*LENGTH_COMMANDS, "none"):
            message = f"left in place: a value of type {kind} cannot be archived"
            return Finding("cannot-archive", "critical", show(key), message)
        if kind == "string" and length > HUGE_STRING and not self.allow_stall:
            message = f"left in place: freeing a string of {format_size(length)} holds the server for several ms"
            flags = {"key": key, "db": target.db or None, "archive": self.archive, "allow_stall": True}
            return Finding("would-stall", "critical", show(key), message, target.command("delete", **flags))
        return None

    def _cut(self, keyspace: Keyspace, key: bytes, kind: str, length: int) -> Cut | None:
        common: dict[str, Any] = {
            "key": key,
            "type": kind,
            "before": length,
            "keyspace": keyspace,
            "whole": True,
        }
        common["archiving"] = self.archive is not None
        if kind == "string":
            return StringCut(**common, goal=length // BYTES_PER_ELEMENT + 1) if self.archive else None
        if kind == "stream" and self.archive:
            return StreamCut(**common, goal=length)
        if kind in ("hash", "set"):
            return ScanCut(**common, goal=length)
        return EndCut(**common, goal=length) if kind in LENGTH_COMMANDS else None

    def _emptied(self, work: Work) -> list[bytes]:
        return [cut.key for cut in work.cuts if cut.done and not cut.findings and (self.archive or not cut.length)]


def _in_steps(pages: Iterator[Page]) -> Iterator[Page]:
    for page in pages:
        for start in range(0, len(page.keys) or 1, KEYS_PER_STEP):
            yield replace(page, keys=page.keys[start : start + KEYS_PER_STEP])


def _description(kind: str, length: int) -> str:
    name = TYPE_NAMES.get(kind, kind)
    return f"{name} of {length:,} {UNITS[kind]}" if kind in UNITS else name


def _effects(work: Work, gone: list[bytes]) -> list[Effect]:
    effects: list[Effect] = [Tally(keys=len(gone))]
    if not work.described:
        return [*effects, Changes(gone, "key", None)]
    effects += [Change(show(key), work.described[key], None) for key in gone if key in work.described]
    effects.append(Changes([key for key in gone if key not in work.described], "key", None))
    finished = set(gone)
    if partial := [cut for cut in work.cuts if cut.removed and cut.key not in finished]:
        effects += [Change(show(cut.key), cut.before, cut.length, UNITS[cut.type]) for cut in partial]
        effects.append(Tally(partly_deleted_keys=len(partial)))
    return effects
