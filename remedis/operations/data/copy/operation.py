"""The options and the plan of `copy`."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import Failure
from remedis.core.globs import compile_globs
from remedis.core.options import File, Period, flag
from remedis.core.results import Finding, Table
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Event, Step
from remedis.framework.operation import Behaviour, Impact, PlanAgain
from remedis.inventory.host import Host
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.scan import Page
from remedis.operations.data.copy.departures import Departures
from remedis.operations.data.copy.drafts import without_drafts
from remedis.operations.data.copy.follow import Follow
from remedis.operations.data.copy.journal import CopyJournal, open_journal
from remedis.operations.data.copy.lane import Lane, protected_finding
from remedis.operations.data.copy.overlap import SharedSink
from remedis.server.memory import Memory
from remedis.state.history import UndoBy, UndoRecord
from remedis.toolkit.keys.removal.archive_sources import selects_other_keyspaces
from remedis.toolkit.keys.removal.archiving import prepare_archive, undo_by_archive
from remedis.toolkit.keys.selection.filters import ServerFilters
from remedis.toolkit.keys.selection.rule import KeyStep, PagePlanner
from remedis.toolkit.keys.selection.selector import KeySelector, scanning
from remedis.toolkit.keys.selection.sources import patterns_of
from remedis.toolkit.keys.transfer.builder import DRAFT_SUFFIX
from remedis.toolkit.keys.transfer.destination import TARGET_OF_COPY, Sides, TwoKeyspaces, for_reading
from remedis.toolkit.keys.transfer.differences import Clocks
from remedis.toolkit.keys.transfer.flushes import FlushWatch
from remedis.toolkit.keys.transfer.reader import KeyReader
from remedis.toolkit.keys.transfer.recheck import outside_the_plan, plan_found_keys_there
from remedis.toolkit.keys.transfer.sink import (
    OVERWRITE_MARK,
    Claims,
    KeyspaceSink,
    SinkOptions,
    as_steps,
    summary,
    unread,
)
from remedis.toolkit.keys.transfer.writes import Write, effects_of

_KEPT_BY_A_RESTART = 0.9  # the share of its keys below which a source counts as having lost data
_TARGET_MOVES = "the target keeps moving between servers"
# A key can stop passing these without a write, or by a write that says nothing of it.
_NOT_FOLLOWED = ("keys_from", "type", "no_ttl", "idle", "min_size")


@dataclass
class _Sources:
    """What a job knows of the run's sources. Its other connections do not know which hosts are its own."""

    are_several: bool = False


@dataclass
class _SourceAtStart:
    """The server processes of a job's source and its number of keys, when the job first looked."""

    terms: frozenset[str] = frozenset()
    keys: int = 0

    def require_its_data(self, context: PlanContext) -> None:
        """Raise Failure if the source has restarted or failed over, and lost over a tenth of its keys.

        The first call only notes the primaries' terms and the number of keys, for later calls to compare with.
        """
        terms = frozenset(context.keyspace.router.terms)
        keys = sum(context.keyspace.databases().values())
        if not self.terms:
            self.terms = terms
            self.keys = keys
        elif terms != self.terms and keys < self.keys * _KEPT_BY_A_RESTART:
            raise Failure(
                f"the source has restarted or failed over, and has {keys:,} of its {self.keys:,} keys left, so the "
                "copy may lack the others. Bring its data back, or run again to copy what it has now"
            )


class Copy(TwoKeyspaces[Write | Follow]):
    """Copy chosen keys to another keyspace, of any topology, engine and version. The source never changes.

    A key that exists there with other contents is a conflict, unless you add --replace. With --follow it then
    keeps the copies up to date, deletions included.
    """

    no_undo: ClassVar[str] = "only what --replace has overwritten can be put back, and that needs --archive"
    example: ClassVar[str] = "remedis copy --limit cache-a --match 'cart:*' --to new-a"

    replace: bool = Field(False, description="Overwrite keys that exist in the target with other contents.")
    archive: File | None = Field(None, description="Save what --replace overwrites to this file first, for `undo`.")
    follow: bool = Field(False, description="Then keep up with the source's changes, until it is stopped.")
    until_quiet: Period | None = Field(
        None, description="With --follow: end with a comparison once no chosen key has changed for this long."
    )
    allow_stall: bool = Field(False, description="Also copy elements that are too big to go gently.")

    @model_validator(mode="after")
    def _flags_agree(self) -> Self:
        """Raise ValueError for --archive without --replace, or --until-quiet without --follow.

        Also raise it for --follow with --keys-from, --max-keys, or a filter that does not go by the key's name.
        """
        if self.archive and not self.replace:
            raise ValueError("--archive saves what --replace overwrites; add --replace, or leave it out")
        if self.until_quiet and not self.follow:
            raise ValueError("--until-quiet goes with --follow")
        given = [name for name in _NOT_FOLLOWED if getattr(self, name)] + ["max_keys"] * (self.max_keys is not None)
        if self.follow and given:
            raise ValueError(
                f"--follow goes by names alone (--key, --match and --exclude), and takes no {flag(given[0])}"
            )
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The scope and the impact. A copy counts as removing with --replace or --follow.

        With --follow, all hosts run at once, and without end unless --until-quiet is given.
        """
        impact = Impact.REMOVES if self.replace or self.follow else Impact.CHANGES
        return Behaviour(self.scope, impact, endless=self.follow and not self.until_quiet, all_at_once=self.follow)

    @property
    def depends_on_selection(self) -> bool:
        """Whether the result depends on which other hosts are selected. That is so with --replace.

        A source must then know of the others, so as not to replace their copies.
        """
        return self.replace

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if the keys or the target are chosen wrongly, and Failure if --archive cannot be written."""
        super().prepare(run, hosts)
        prepare_archive(run, self.archive, for_replaced=True)

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return the target keyspace's identity for a saved plan, so that the plan holds for no other target.

        `earlier` is not used.
        """
        return {"target": self.target(context, context.db).identity().to_json()}

    def plan(self, context: PlanContext) -> Iterator[Step[Write | Follow] | Event]:
        """Yield the steps that copy the chosen keys once, or with --follow the one step that keeps copying.

        A check of --follow lists the first pass's copies and removals.
        Raise Failure if the target is not the approved plan's, and PlanAgain if its servers changed meanwhile.
        """
        context.job.kept(_Sources).are_several = selects_other_keyspaces(context)
        context.session.done_writing = True  # to the source, whose replicas need not hold us up
        sides = context.job.kept(Sides)
        with sides.recovering():
            target = self.target(context, context.db)
            if context.approved and not target.identity().match(KeyspaceIdentity.from_json(context.goal["target"])):
                raise Failure(f"not run: {target.host.name} is another keyspace than when the plan was made")
            self.require_databases(context)
            left_out = self.databases_left_out(context, target)
            if not context.approved:  # which has the findings of its plan
                yield from left_out
            if context.run.check or not self.follow:
                yield from context.job.kept(FlushWatch).look(target)
                yield from self._plan_once(context, target, said={finding.code for finding in left_out})
                yield from context.job.kept(FlushWatch).look(target)
                if not context.run.check and sides.refresh():
                    raise PlanAgain(_TARGET_MOVES)
        if self.follow and context.run.check:
            yield from self._check_removals(context, target)
            message = "then it would carry over each change to the chosen keys, and remove those that leave the source"
            yield Finding("follow", "info", context.host.name, message)
        if self.follow:
            yield Step(Follow(self), idempotent=False, undo_by=self.undo_by, once="follow")

    def planner(self, context: PlanContext, filters: ServerFilters) -> PagePlanner:
        """Return the planner that turns each page of chosen keys into steps that copy them to the target."""
        return _Planner(self, context)

    def apply(self, work: Write | Follow, context: ApplyContext) -> Iterator[Event]:
        """Write the undo record if there is an archive, and run the step. Raise PlanAgain if the target has moved."""
        with context.job.kept(Sides).recovering() as has_moved:
            if has_moved:
                raise PlanAgain(_TARGET_MOVES)
            if self.undo_by:
                self._record_target(self.undo_by, context)
            yield from work.run(context) if isinstance(work, Follow) else work.run()

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return what was copied, where replaced keys are saved, how many were verified, and what was left alone."""
        said = summary(counts, check, "copy", "copied")
        if self.archive and counts["replaced_keys"] and not check:
            said += f"; the old contents are in {self.archive}"
        if counts["verified_keys"]:
            said += f"; {counts['verified_keys']:,} compared at the end, and equal"
        return said + self.left_alone(counts)

    @property
    def undo_by(self) -> UndoBy | None:
        """How `undo` can take the copy back: by its archive, if it has one."""
        return undo_by_archive(self.archive) if self.archive else None

    def sink(self, source: PlanContext, target: PlanContext) -> KeyspaceSink:
        """Return the writer for the target. With several sources, it replaces no key that another source has too."""
        options = SinkOptions("copy", "copied", self.replace, self.archive, self.allow_stall)
        clocks = Clocks.between(source.keyspace, target.keyspace)
        if self.replace and source.job.kept(_Sources).are_several:
            return SharedSink(target, options, clocks, source)
        return KeyspaceSink(target, options, clocks, source)

    def named(self) -> Callable[[list[bytes]], list[bytes]]:
        """Return a function that picks, from any names, those that --key, --match and --exclude choose."""
        matches, keep = compile_globs(patterns_of(self)).fullmatch, self.name_filter()
        return lambda keys: keep([key for key in keys if matches(key)])

    def followed(self) -> Callable[[list[bytes]], list[bytes]]:
        """Return a function that picks, from any names, those that --follow keeps up to date.

        These are the chosen keys, without the names under which big keys are built (drafts).
        """
        named = self.named()
        return lambda keys: [key for key in named(keys) if not key.endswith(DRAFT_SUFFIX)]

    def followed_databases(self, context: PlanContext, journal: CopyJournal) -> list[int]:
        """Return the databases to follow. With `--db all`, those that have keys, or have had some copied."""
        return sorted({*context.keyspace.databases(), *journal.databases()}) if self.db == "all" else [context.db]

    def _check_removals(self, context: PlanContext, target: PlanContext) -> Iterator[Step[Any] | Event]:
        """Yield, for --check, the removals that --follow would make at its start: copied keys that left the source.

        Yield a finding if so many have left that it would stop instead.
        """
        with open_journal(context, target) as journal, closing(Departures()) as departures:
            lanes: dict[int, Lane] = {}
            for db in self.followed_databases(context, journal):
                source, side = context.job.kept(Sides).source(context, db, ""), self.target(context, db)
                lanes[db] = Lane(source, self.sink(source, side), journal.claims(db, side.db), lambda: None)
                yield from departures.find(lanes[db], self.followed())
            if excess := departures.excess():
                message = f"it would stop and remove nothing, since {excess}"
                if not journal.state.positions:
                    yield Finding("many-missing", "critical", context.host.name, message)
                    return
                message += ", unless the replica's stream shows each deletion"
                yield Finding("many-missing", "warning", context.host.name, message)
            for db, lane in lanes.items():
                for keys in departures.pages(db):
                    if lane.sink.context.may_read_keys:
                        yield from as_steps(lane.sink.plan_removal(keys, lane.claims), lane.sink, context, None)
                    elif held := sorted(lane.sink.reader.existing((yield from lane.sink.unprotected(keys)))):
                        yield Step(None, effects_of(held, existed=True, exists=False, foreign=False))

    def _plan_once(
        self, context: PlanContext, target: PlanContext, said: set[str]
    ) -> Iterator[Step[Write | Follow] | Event]:
        """Yield the steps that copy the chosen keys once, without the findings whose codes are in `said`.

        Under an approved plan, also report the keys that need copying now but are not in it.
        Raise Failure if the source has restarted or failed over during the job, and lost many keys.
        """
        context.job.kept(_SourceAtStart).require_its_data(context)
        # A scan goes on from its cursor only while the target is the same processes, which have lost no write.
        scan = {self.task(): self.options_for(context.host), "target": target.keyspace.router.fingerprint}
        selector = KeySelector([self], for_reading(context), scan)
        with closing(selector.run()) as events:
            for _, event in events:
                if isinstance(event, Finding) and event.code in said:
                    continue
                if not (isinstance(event, Table) and event.name == "memory"):  # that is the source's
                    yield event
        if plan_found_keys_there(context):
            unbound = for_reading(context)
            unbound.approved = None
            with closing(KeySelector([self], unbound, {**scan, "recheck": True}).run()) as events:
                yield from outside_the_plan((event for _, event in events), context)

    def _record_target(self, undo_by: UndoBy, context: PlanContext) -> None:
        """Add an undo record for the target keyspace to the run's history, once for a job.

        `undo_by` names the archive. The runner's own record is of the source, where there is nothing to undo.
        """
        if TARGET_OF_COPY not in context.job.finished:
            target = self.target(context, context.db)
            identity = target.identity().to_json()
            record = UndoRecord(TARGET_OF_COPY, target.host.name, [self.as_given()["to"]], identity, undo_by)
            context.run.history.add_undo_record(record)
            context.job.finished.add(TARGET_OF_COPY)


class _Planner(PagePlanner):
    """Gives the chosen keys of one database to the target's sink."""

    counts_done_as = "present_keys"

    def __init__(self, options: Copy, context: PlanContext) -> None:
        """Open the target's database that this one is copied to, and make its sink."""
        self._options = options
        self._context = context
        self._target = options.target(context, context.keyspace.db)
        self._reader = KeyReader(context.keyspace, allow_stall=options.allow_stall)
        self._sink = options.sink(context, self._target)
        self._needed = 0  # bytes

    def plan(self, page: Page) -> Iterator[Step[Any] | Event]:
        """Read a page of the source's keys, and yield the steps that copy them to the target.

        Also yield findings for conflicts, for named keys that are missing, and for protected or reserved names.
        A check lists the keys that the target lacks without reading them, and reads the others only if it may.
        """
        context, options = self._context, self._options
        keys = yield from without_drafts(context.keyspace, list(dict.fromkeys(page.keys)))
        if context.approved:
            keys = [key for key in keys if not key.endswith(OVERWRITE_MARK)]
        if options.key or options.keys_from:
            existing = self._reader.existing(keys)
            yield from options.missing([key for key in keys if key not in existing])
        yield from self._barred(keys)
        if context.run.check:
            keys = yield from self._check_absent(keys)
            if keys and not (context.may_read_keys and self._target.may_read_keys):
                yield from unread(keys, context, rule=1, overwrites=options.replace)
                return
        claims = self._claims(keys)
        for found in self._reader.read(keys):
            yield from as_steps(self._sink.plan(found, claims), self._sink, context, options.undo_by, scanning(page))

    def _barred(self, keys: list[bytes]) -> Iterator[Finding]:
        """Yield a critical finding for each key that is not copied because the target's redis_protect covers it."""
        if self._target.protected and (protected := list(filter(self._target.protects, keys))):
            yield from map(protected_finding, sorted(self._reader.existing(protected)))

    def findings(self) -> Iterator[Finding]:
        """Yield a warning if a check shows that the new keys do not fit below the target's maxmemory."""
        rooms = [Memory.of(primary).room for primary in self._target.keyspace.primaries] if self._needed else [None]
        if None not in rooms and self._needed > (room := sum(filter(None, rooms))):
            message = (
                f"the new keys take about {format_size(self._needed)}, and it has {format_size(room)} of room below "
                "its maxmemory. The copy would stop there, before any key is evicted"
            )
            yield Finding("no-room", "warning", self._target.host.name, message)

    def _check_absent(self, keys: list[bytes]) -> Generator[Step[Any] | Event, None, list[bytes]]:
        """Yield a step for --check that lists the keys which the target lacks, and return the keys that both have.

        No value is read. The sizes of the absent keys are added to the memory that the target needs.
        """
        keys = yield from self._sink.unprotected(keys)
        ours, theirs = self._reader.existing(keys), self._sink.reader.existing(keys)
        if absent := [key for key in keys if key in ours and key not in theirs]:
            sizes = dict(zip(absent, self._reader.sizes(absent), strict=True))
            self._needed += sum(sizes.values())
            yield KeyStep(None, effects_of(absent, existed=False, exists=True, foreign=False), sizes=sizes)
        return [key for key in keys if key in ours and key in theirs]

    def _claims(self, keys: list[bytes]) -> Claims:
        """Return, from the journal, the digests of what earlier --follow runs wrote to these keys.

        A target key that still has such contents may be overwritten. Without --follow there are none.
        """
        if not self._options.follow:
            return Claims()
        with open_journal(self._context, self._target) as journal:
            return Claims(journal.claims(self._context.keyspace.db, self._target.db).of(keys))
