"""What a goal of `trim` means for each key."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from remedis.archive.format import Side
from remedis.core.errors import CommandError, Failure
from remedis.core.options import flag
from remedis.core.results import Change, Finding
from remedis.core.text import first_few, show
from remedis.core.units import format_size
from remedis.framework.context import PlanContext
from remedis.framework.events import Effect, Event, Progress, Step, Tally
from remedis.keyspace.scan import Page
from remedis.operations.cleanup.trim.freed import would_free
from remedis.operations.cleanup.trim.options import TrimOptions
from remedis.operations.cleanup.trim.scores import implausible_ids, implausible_scores
from remedis.toolkit.keys.key_types import TYPE_NAMES, UNITS, KeyInfo, describe
from remedis.toolkit.keys.operation import KEYS_PER_STEP
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.round_trips import ask_each, run_reads, run_together
from remedis.toolkit.keys.removal.archiving import Archiver, undo_by_archive
from remedis.toolkit.keys.removal.dangling import DanglingRemoval, keys_named_by
from remedis.toolkit.keys.removal.groups import ConsumerGroup, GroupRemoval, OrphanRemoval, judge_group, read_groups
from remedis.toolkit.keys.removal.key_removal import KeyRemoval
from remedis.toolkit.keys.removal.ordered import EndRemoval, ScoreRemoval
from remedis.toolkit.keys.removal.remover import BatchRemover
from remedis.toolkit.keys.removal.scanned import ScanRemoval
from remedis.toolkit.keys.removal.streams import StreamRemoval
from remedis.toolkit.keys.selection.filters import ServerFilters
from remedis.toolkit.keys.selection.rule import KeyStep, PagePlanner
from remedis.toolkit.keys.selection.selector import scanning
from remedis.toolkit.keys.sizing.sizer import KeySizer

Removals = Generator[Event, None, list[KeyRemoval]]


@dataclass
class Trimming:
    """Some keys to trim, and how far the scan that found them has come."""

    remover: BatchRemover
    removals: list[KeyRemoval]
    progress: Progress
    sizer: KeySizer
    before: dict[bytes, int] = field(default_factory=dict)  # the keys' sizes

    def sizes(self) -> dict[bytes, int]:
        """Measure its keys on the server, and return the bytes by key. Empty where the server has no MEMORY USAGE."""
        keys = [removal.key for removal in self.removals]
        sizes = self.sizer.measure(keys) if self.sizer.has_memory_usage else []
        return dict(zip(keys, sizes, strict=True)) if self.sizer.has_memory_usage else {}

    def effects(self) -> list[Effect]:
        """Return a change for each key trimmed or group dropped until now, and the counts for the summary.

        The counts are of trimmed keys, removed elements, dropped groups and spared keys.
        """
        trimmed = [removal for removal in self.removals if removal.removed]
        tally = Tally(keys=len(trimmed), elements=sum(removal.removed for removal in trimmed))
        changes: list[Effect] = []
        for removal in trimmed:
            if isinstance(removal, GroupRemoval) and removal.dropped:
                changes += [Change(show(removal.key), f"group {show(name)}", None) for name in removal.dropped]
                tally["groups"] = tally.get("groups", 0) + len(removal.dropped)
                tally["elements"] -= len(removal.dropped)
            else:
                changes.append(Change(show(removal.key), removal.before, removal.length, removal.unit))
        if spared := sum(removal.spared for removal in self.removals):
            tally["spared_keys"] = spared
        return [*changes, tally]


class TrimPlanner(PagePlanner):
    """Makes a removal for each key that has something to remove."""

    def __init__(self, options: TrimOptions, context: PlanContext, filters: ServerFilters) -> None:
        """Set up the archive and the remover, and fix the time from which ages such as --older-than are measured.

        With an approved plan that is the plan's time, so what was not old enough then stays.
        """
        self._options = options
        self._context = context
        self._keyspace = context.keyspace
        self._filters = filters
        self._lookups = context.session.batches()
        self._archiver = Archiver.of(context, options.archive, "trim")
        self._remover = BatchRemover(context, filters, self._archiver, allow_stall=options.allow_stall)
        # What was not old enough for the plan that was approved stays.
        self._now_ms = context.clock_ms()

    def plan(self, page: Page) -> Iterator[Step[Trimming] | Event]:
        """Yield the steps that trim a page's keys which exceed the goal, and findings on keys that it does not fit.

        In a check, the steps only count what would go. If keys may not be read, they only name what may be trimmed.
        """
        may_read = self._filters.may_read_keys
        keys = list(dict.fromkeys(page.keys))
        found = describe(self._keyspace, self._lookups, keys, lengths=may_read)
        self._filters.note_read(keys if may_read else ())
        fitting = yield from self._fitting(found)
        if not may_read:
            yield from self._plan_unread(fitting)
            return
        if self._options.drop_missing is not None:
            fitting = yield from self._fitting_the_template(fitting, self._options.drop_missing)
        removals = yield from self._removals(fitting)
        for start in range(0, len(removals), KEYS_PER_STEP):
            work = Trimming(self._remover, removals[start : start + KEYS_PER_STEP], scanning(page), self._filters.sizer)
            if self._context.run.check:
                yield from self._preview(work)
            else:
                yield Step(work, undo_by=undo_by_archive(self._options.archive))

    def findings(self) -> Iterator[Finding]:
        """Yield a note, after the last page, if the keys were read in small chunks because EVAL is not allowed."""
        return self._remover.reader.findings(self._context.host.name)

    def _fitting(self, found: list[KeyInfo]) -> Generator[Event, None, list[KeyInfo]]:
        """Return the keys whose type the goal fits. Count those of other types as skipped, and report missing ones.

        With --key, a key of another type raises Failure.
        """
        options = self._options
        fitting = []
        yield from options.missing([info.key for info in found if info.type == "none"])
        for info in found:
            if options.fits(info.type):
                fitting.append(info)
            elif info.type != "none" and options.key:
                raise Failure(options.misfit(info.key, info.type))
            elif info.type != "none":
                yield Tally(skipped_keys=1)
                if info.type == "zset" and options.older_than is not None:
                    message = "are skipped. Say with --score-unit s or --score-unit ms what their scores count"
                    yield Finding("score-unit", "warning", "sorted sets", message)
        return fitting

    def _removals(self, found: list[KeyInfo]) -> Removals:
        """Return a removal for each of these keys that may have something to remove.

        With --older-than, a key whose scores or ids are not times gets a finding. With --key, it raises Failure.
        The number of keys that were looked at is yielded as `matched_keys`.
        """
        options = self._options
        if options.is_about_groups:
            yield Tally(matched_keys=len(found))
            return (yield from self._group_removals([info.key for info in found]))
        bound = options.score_bound(self._now_ms)
        scored = [info.key for info in found if info.type == "zset" and bound is not None]
        counted = ask_each(self._keyspace, self._lookups, ("ZCOUNT",), scored, ("-inf", f"({bound!r}"))
        below = dict(zip(scored, counted, strict=True))
        problems = (
            implausible_scores(options.score_unit, self._keyspace, self._lookups, scored) if options.score_unit else {}
        )
        if options.older_than is not None:
            streams = [info.key for info in found if info.type == "stream"]
            problems |= implausible_ids(self._keyspace, self._lookups, streams)
        for key, problem in problems.items():
            if options.key:
                raise Failure(f"{show(key)}: {problem}")
            yield Finding("score-unit", "critical", show(key), problem)
        removals = [self._removal(info, below.get(info.key) or 0) for info in found if info.key not in problems]
        yield Tally(matched_keys=len(removals))
        return [removal for removal in removals if removal.goal > 0]

    def _removal_arguments(self, key: bytes, kind: str, length: int) -> dict[str, Any]:
        """Return the keyword arguments that every KeyRemoval takes: key, type, before, keyspace and archiving."""
        archiving = self._archiver is not None
        return {"key": key, "type": kind, "before": length, "keyspace": self._keyspace, "archiving": archiving}

    def _removal(self, info: KeyInfo, below: int) -> KeyRemoval:
        """Return the KeyRemoval that trims this key to the goal. Nothing is removed yet.

        `below` is how many members of a sorted set have a score that --drop-below or --older-than removes.
        """
        options = self._options
        length = info.length or 0
        common = self._removal_arguments(info.key, info.type, length)
        if options.drop_matching is not None:
            return ScanRemoval(**common, goal=length, pattern=options.drop_matching)
        if options.drop_missing is not None:
            return DanglingRemoval(**common, goal=length, template=options.drop_missing)
        if options.older_than is not None and info.type == "stream":
            before_ms = self._now_ms - int(options.older_than * 1000)
            return StreamRemoval(**common, goal=length if before_ms > 0 else 0, before_ms=before_ms)
        if (bound := options.score_bound(self._now_ms)) is not None:
            return ScoreRemoval(**common, goal=below, bound=bound)
        if info.type == "stream":
            return StreamRemoval(**common, goal=length - options.keep, keep=options.keep)
        side: Side = "head" if options.goal in ("keep_last", "keep_highest") else "tail"
        return EndRemoval(**common, goal=length - options.keep, side=side, keep=options.keep)

    def _group_removals(self, keys: list[bytes]) -> Removals:
        """Return a removal of groups, or of orphaned pending entries, for each stream that has a chosen group.

        Yield the findings on the groups that stay.
        """
        options = self._options
        removals: list[KeyRemoval] = []
        for batch in self._lookups.split(keys):
            for key, groups in zip(batch, run_together(self._keyspace, list(map(read_groups, batch))), strict=True):
                if isinstance(groups, CommandError) and re.search("no such key|WRONGTYPE", groups.reply):
                    continue
                if isinstance(groups, Failure):
                    raise groups
                if not (chosen := (yield from self._chosen_groups(key, groups))):
                    continue
                pending = sum(group.pending for group in chosen)
                names = [group.name for group in chosen]
                if options.drop_orphans:
                    removals.append(
                        OrphanRemoval(**self._removal_arguments(key, "stream", pending), goal=pending, groups=names)
                    )
                else:
                    total = pending + len(names)
                    idle = options.drop_groups_idle
                    removals.append(
                        GroupRemoval(
                            **self._removal_arguments(key, "stream", total), goal=total, groups=names, idle=idle
                        )
                    )
        self._filters.note_read(keys)
        return removals

    def _chosen_groups(self, key: bytes, groups: list[ConsumerGroup]) -> Generator[Event, None, list[ConsumerGroup]]:
        """Return the consumer groups that the goal is about: those with pending entries, the named one, or the idle.

        Yield a finding if a group's idle time is unknown, or if a stream named by --key lacks the named group.
        """
        options = self._options
        if options.drop_orphans:
            return [group for group in groups if group.pending]
        if not options.drop_groups_idle:
            named = [group for group in groups if group.name == options.drop_group]
            if options.key and not named:
                has = first_few([show(group.name) for group in groups]) or "none"
                yield Finding("no-such-group", "info", show(key), f"it has no such group; its groups: {has}")
            return named
        chosen = []
        server = self._keyspace.primary_of(key)
        for group in groups:
            reads = judge_group(server, self._remover.reader, key, group, options.drop_groups_idle, self._now_ms)
            if is_idle := run_reads(self._keyspace, reads):
                chosen.append(group)
            elif is_idle is None:
                message = "it stays: no entry has waited that long, and the server cannot tell whether anyone reads it"
                flags = {"key": key, "db": self._keyspace.db or None, "drop_group": group.name, "check": True}
                subject = f"group {show(group.name)} of {show(key)}"
                yield Finding("idle-unknown", "warning", subject, message, self._context.command("trim", **flags))
        return chosen

    def _fitting_the_template(self, found: list[KeyInfo], template: bytes) -> Generator[Event, None, list[KeyInfo]]:
        """Return the collections in which --drop-missing names an existing key for at least one member.

        In any other, the members may mean something else, so it is reported and not trimmed.
        One with a member that is too large to read is left out too, with a critical finding.
        """
        fitting = []
        for info in found:
            try:
                if (yield from self._some_member_has_its_key(info, template)):
                    fitting.append(info)
            except ElementTooLarge as failure:
                yield Finding(failure.code, "critical", show(info.key), f"left in place: {failure.cause}")
        return fitting

    def _some_member_has_its_key(self, info: KeyInfo, template: bytes) -> Generator[Event, None, bool]:
        """Return whether the --drop-missing template names an existing key for at least one member.

        If the collection has members and none has its key, yield a critical finding.
        """
        example = None
        for names in self._names_in(info):  # with the right template, the first page nearly always has one
            named = keys_named_by(names, template)
            exists = any(ask_each(self._keyspace, self._lookups, ("EXISTS",), named))
            yield Progress("checking --drop-missing")
            if exists:
                return True
            example = example or next(iter(named), None)
        if example is not None:
            message = (
                f"it stays: no member has its key (such as {show(example)}), so --drop-missing {show(template)} "
                "probably does not fit it. Exclude it, or use `delete` if all of those keys are gone"
            )
            yield Finding("no-member-has-key", "critical", show(info.key), message)
        return False

    def _names_in(self, info: KeyInfo) -> Iterator[list[bytes]]:
        """Scan a key, and yield its field or member names a batch at a time.

        The filters are told of the read, since it resets the key's idle time.
        """
        cursor = b"0"
        for batch in self._lookups.without_end():
            reads = self._remover.reader.next_names(info.key, info.type, cursor, b"*", batch.size)
            cursor, names = run_reads(self._keyspace, reads)
            self._filters.note_read([info.key])
            yield names
            if cursor == b"0":
                return

    def _plan_unread(self, found: list[KeyInfo]) -> Iterator[Step[Any] | Event]:
        """Yield a step that only reports these keys as ones that may be trimmed, with their estimated sizes.

        It is for a check in which reading a key's length would reset its idle time.
        """
        options = self._options
        keys = [info.key for info in found]
        sizes = {key: size or 0 for key, size in zip(keys, self._filters.sizer.estimate(keys), strict=True)}
        effects: list[Effect] = [Tally(matched_keys=len(found), unread_keys=len(found))]
        for key, kind, _ in found:
            name = TYPE_NAMES.get(kind, kind)
            outcome = f"at most {options.keep:,} {UNITS[kind]}" if options.keep else f"trimmed by {flag(options.goal)}"
            effects.append(
                Change(show(key), f"{name} of {format_size(sizes[key])}" if sizes[key] > 1 else name, outcome)
            )
        if found:
            yield KeyStep(None, effects, sizes=sizes)
            yield self._context.keys_not_read()

    def _preview(self, work: Trimming) -> Iterator[Step[Trimming] | Event]:
        """Count what each removal would remove and free, and yield the step that --check shows. Nothing is removed.

        Where a key's length does not give the count, the key is read.
        The counts are stored in the removals, and those with nothing to remove are dropped from `work`.
        """
        walked: list[KeyRemoval] = []
        for removal in work.removals:
            if isinstance(removal, ScanRemoval | StreamRemoval | OrphanRemoval):
                walked.append(removal)
            else:
                removal.removed = removal.goal
            if isinstance(removal, GroupRemoval):
                removal.dropped = removal.groups
        for removal in self._remover.count(walked):
            yield Progress(f"counting in {show(removal.key)}", removal.worked, removal.goal, removal.unit)
        for removal in work.removals:
            removal.length = removal.before - removal.removed
            yield from removal.findings
        work.removals = [removal for removal in work.removals if removal.removed]
        if work.removals:
            sizes = work.sizes()
            reader = self._remover.reader
            freed = {removal.key: would_free(reader, removal, sizes.get(removal.key, 0)) for removal in work.removals}
            yield KeyStep(work, [*work.effects(), Tally(bytes=sum(freed.values()))], sizes=freed)
