"""The `trim` task."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from remedis.core.errors import Failure
from remedis.core.options import Count, File, Glob, Metavar, Number, Period, flag
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Effect, Event, Progress, Step, Tally
from remedis.inventory.host import Host
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.pacing import Batches
from remedis.toolkit.key_types import TYPE_NAMES, UNITS, KeyInfo, describe
from remedis.toolkit.reading.round_trips import ask_each
from remedis.toolkit.removal.archiving import Archiver, prepare_archive
from remedis.toolkit.removal.key_removal import KeyRemoval
from remedis.toolkit.removal.ordered import EndRemoval, ScoreRemoval
from remedis.toolkit.removal.remover import BatchRemover
from remedis.toolkit.removal.scanned import ScanRemoval
from remedis.toolkit.removal.streams import StreamRemoval
from remedis.toolkit.selection.options import KEYS_PER_STEP, KeyOperation, removing, scanning
from remedis.toolkit.sizing.sizer import KeySizer

_GOALS = {
    "keep_first": ("list",),
    "keep_last": ("list", "stream"),
    "keep_highest": ("zset",),
    "keep_lowest": ("zset",),
    "drop_below": ("zset",),
    "drop_matching": ("hash", "set", "zset"),
    "older_than": ("stream", "zset"),
}
# Scores that pass for a time between 1973 and 5138.
_PLAUSIBLE = {"s": (1e8, 1e11), "ms": (1e11, 1e14)}
# +inf is how applications say "never".
_ENDS = (("ZRANGEBYSCORE", ("-inf", "(+inf")), ("ZREVRANGEBYSCORE", ("(+inf", "-inf")))
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds"}


class Trimming(NamedTuple):
    """Some keys to trim, and how far the scan that found them has come."""

    remover: BatchRemover
    removals: list[KeyRemoval]
    progress: Progress


class Trim(KeyOperation[Trimming]):
    """Shrink lists, sorted sets, hashes, sets and streams in small batches.

    Give one goal. Under --match, keys of a type that the goal does not fit are skipped and counted.
    Stream entries that a consumer group has not read or not acknowledged always stay.
    """

    example: ClassVar[str] = "remedis trim --match 'rank:daily:*' --keep-highest 10000 --check"

    keep_first: Count | None = Field(None, description="Lists: keep the N elements at the head (left).")
    keep_last: Count | None = Field(
        None, description="Lists: keep the N elements at the tail (right). Streams: keep the N newest."
    )
    keep_highest: Count | None = Field(None, description="Sorted sets: keep the N highest scores.")
    keep_lowest: Count | None = Field(None, description="Sorted sets: keep the N lowest scores.")
    drop_below: Annotated[Number, Metavar("SCORE")] | None = Field(
        None, description="Sorted sets: drop the members with a score below this."
    )
    drop_matching: Glob | None = Field(
        None, description="Hashes, sets and sorted sets: drop the fields or members that match."
    )
    older_than: Period | None = Field(
        None, description="Streams, and sorted sets with --score-unit: drop what is older than this."
    )
    score_unit: Literal["s", "ms"] | None = Field(
        None, description="With --older-than: scores are Unix times in seconds, or in milliseconds."
    )
    archive: File | None = Field(None, description="Save what is removed to this file first, for `restore`.")
    allow_stall: bool = Field(False, description="Also remove elements that are too big to go gently.")

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        given = [goal for goal in _GOALS if getattr(self, goal) is not None]
        if not given:
            raise ValueError(f"give a goal: one of {', '.join(map(flag, _GOALS))}")
        if len(given) > 1:
            raise ValueError(f"give one goal, not {' and '.join(map(flag, given))}")
        if self.score_unit and self.older_than is None:
            raise ValueError("--score-unit goes with --older-than")
        return self

    @property
    def _goal(self) -> str:
        return next(goal for goal in _GOALS if getattr(self, goal) is not None)

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        super().prepare(run, hosts)
        prepare_archive(run, self.archive, self.task())

    def plan(self, context: PlanContext) -> Iterator[Step[Trimming] | Event]:
        keyspace, lookups = context.keyspace, context.session.batches()
        remover = BatchRemover(context, Archiver.of(context, self.archive, self.task()), allow_stall=self.allow_stall)
        now_ms, may_read = keyspace.primaries[0].now_ms(), context.may_read_keys
        for page in self.pages(context):
            found = describe(keyspace, lookups, list(dict.fromkeys(page.keys)), lengths=may_read)
            fitting = yield from self._fitting(found)
            if may_read:
                removals = yield from self._removals(keyspace, lookups, fitting, now_ms)
            else:
                removals = []
                yield from self._plan_unread(context, fitting)
            yield scanning(page)
            for start in range(0, len(removals), KEYS_PER_STEP):
                some = removals[start : start + KEYS_PER_STEP]
                if context.run.check:
                    yield from _preview(remover, some)
                yield Step(Trimming(remover, some, scanning(page)), _effects(some))
        yield from remover.reader.findings(context.host.name)

    def apply(self, work: Trimming, context: ApplyContext) -> Iterator[Event]:
        remover, removals, overall = work
        for removal in remover.remove(removals, context.keyspace):
            yield replace(
                removing(removal.key, removal.goal, UNITS[removal.type], removal.worked, overall),
                so_far=_effects(removals),
            )
        for removal in removals:
            yield from removal.findings

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if keys := counts["keys"]:
            removed = f"{count(counts['elements'], 'element')} from {count(keys, 'key')}"
            said = f"{'would remove' if check else 'removed'} {removed}"
            said += f", saved in {self.archive}" if self.archive else ""
        elif unread := counts["unread_keys"]:
            said = f"may trim {count(unread, 'key')}"
        else:
            matched = counts["matched_keys"]
            said = f"nothing to remove from {count(matched, 'key')}" if matched else "no key to trim"
        if skipped := counts["skipped_keys"]:
            said += f"; skipped {count(skipped, 'key')} of another type"
        return said

    def _fitting(self, found: list[KeyInfo]) -> Generator[Event, None, list[KeyInfo]]:
        """The keys whose type the goal fits."""
        fitting = []
        for info in found:
            if info.type == "none":
                yield from self.missing(info.key)
            elif self._fits(info.type):
                fitting.append(info)
            elif self.match is None:
                raise Failure(self._misfit(info.key, info.type))
            else:
                yield Tally(skipped_keys=1)
        return fitting

    def _removals(
        self, keyspace: ReadOnlyKeyspace, lookups: Batches, found: list[KeyInfo], now_ms: int
    ) -> Generator[Event, None, list[KeyRemoval]]:
        """A removal for each key that has something to remove."""
        bound = self._score_bound(now_ms)
        scored = [info.key for info in found if info.type == "zset" and bound is not None]
        below = dict(
            zip(scored, ask_each(keyspace, lookups, ("ZCOUNT",), scored, ("-inf", f"({bound!r}")), strict=True)
        )
        problems = self._implausible_scores(keyspace, lookups, scored)
        for key, problem in problems.items():
            if self.match is None:
                raise Failure(f"{show(key)}: {problem}")
            yield Finding("score-unit", "critical", show(key), problem)
        removals = [
            self._removal(keyspace, key, kind, length or 0, now_ms, below.get(key) or 0)
            for key, kind, length in found
            if key not in problems
        ]
        yield Tally(matched_keys=len(removals))
        return [removal for removal in removals if removal.goal > 0]

    def _plan_unread(self, context: PlanContext, found: list[KeyInfo]) -> Iterator[Event]:
        """The plan where a key's length cannot be had without resetting its idle time."""
        keep = getattr(self, self._goal) if self._goal.startswith("keep") else 0
        sizes = KeySizer(context.keyspace, may_read_keys=False).estimate([info.key for info in found])
        for (key, kind, _), size in zip(found, sizes, strict=True):
            yield Tally(matched_keys=1)
            name = TYPE_NAMES.get(kind, kind)
            outcome = f"at most {keep:,} {UNITS[kind]}" if keep else f"trimmed by {flag(self._goal)}"
            yield Change(show(key), f"{name} of {format_size(size)}" if size and size > 1 else name, outcome)
            yield Tally(unread_keys=1)
        if found:
            yield context.keys_not_read()

    def _fits(self, kind: str) -> bool:
        return kind in _GOALS[self._goal] and not (kind == "zset" and self.older_than and not self.score_unit)

    def _misfit(self, key: bytes, kind: str) -> str:
        what = f"{show(key)} is a {TYPE_NAMES.get(kind, kind)}"
        if kind in _GOALS[self._goal]:
            return f"{what}: say with --score-unit s or --score-unit ms what its scores count"
        fitting = [flag(goal) for goal, kinds in _GOALS.items() if kind in kinds]
        cure = f"use {' or '.join(fitting)}" if fitting else "it cannot be trimmed, but `delete` removes it"
        return f"{what}, which {flag(self._goal)} does not fit; {cure}"

    def _score_bound(self, now_ms: int) -> float | None:
        if self.older_than is not None and self.score_unit:
            return (now_ms - int(self.older_than * 1000)) / (1000 if self.score_unit == "s" else 1)
        return self.drop_below

    def _implausible_scores(self, keyspace: ReadOnlyKeyspace, lookups: Batches, keys: list[bytes]) -> dict[bytes, str]:
        """Seconds taken for milliseconds are all in 1970, and would all be dropped."""
        problems: dict[bytes, str] = {}
        if not self.score_unit:
            return problems
        for command, span in _ENDS:
            ends = ask_each(keyspace, lookups, (command,), keys, (*span, "WITHSCORES", "LIMIT", 0, 1))
            for key, end in zip(keys, ends, strict=True):
                if not isinstance(end, list) or not end:
                    continue
                score = float(end[1])
                unit = next((unit for unit, (low, high) in _PLAUSIBLE.items() if low <= score < high), None)
                if unit != self.score_unit:
                    seems = (
                        f"looks like {_UNIT_NAMES[unit]} (--score-unit {unit})" if unit else "does not look like a time"
                    )
                    problems.setdefault(
                        key, f"refused, since the score {score:.15g} {seems}; --drop-below takes a score as it is"
                    )
        return problems

    def _removal(
        self, keyspace: ReadOnlyKeyspace, key: bytes, kind: str, length: int, now_ms: int, below: int
    ) -> KeyRemoval:
        common: dict[str, Any] = {"key": key, "type": kind, "before": length, "keyspace": keyspace}
        common["archiving"] = self.archive is not None
        if self.drop_matching is not None:
            return ScanRemoval(**common, goal=length, pattern=self.drop_matching)
        if self.older_than is not None and kind == "stream":
            before_ms = now_ms - int(self.older_than * 1000)
            return StreamRemoval(**common, goal=length if before_ms > 0 else 0, before_ms=before_ms)
        if (bound := self._score_bound(now_ms)) is not None:
            return ScoreRemoval(**common, goal=below, bound=bound)
        keep = getattr(self, self._goal)
        if kind == "stream":
            return StreamRemoval(**common, goal=length - keep, keep=keep)
        side: Literal["head", "tail"] = "head" if self._goal in ("keep_last", "keep_highest") else "tail"
        return EndRemoval(**common, goal=length - keep, side=side, keep=keep)


def _preview(remover: BatchRemover, removals: list[KeyRemoval]) -> Iterator[Event]:
    """Work out what each removal would remove: by arithmetic, or else by walking the key."""
    walked = [removal for removal in removals if isinstance(removal, ScanRemoval | StreamRemoval)]
    for removal in removals:
        removal.archiving = False
        removal.removed = 0 if isinstance(removal, ScanRemoval | StreamRemoval) else removal.goal
    for removal in remover.count(walked):
        yield Progress(f"counting in {show(removal.key)}", removal.worked, removal.goal, UNITS[removal.type])
    for removal in removals:
        removal.length = removal.before - removal.removed
        yield from removal.findings


def _effects(removals: list[KeyRemoval]) -> list[Effect]:
    trimmed = [removal for removal in removals if removal.removed]
    changes: list[Effect] = [
        Change(show(removal.key), removal.before, removal.length, UNITS[removal.type]) for removal in trimmed
    ]
    return [*changes, Tally(keys=len(trimmed), elements=sum(removal.removed for removal in trimmed))]
