"""The options and the plan of `restore`."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, ClassVar

from pydantic import Field

from remedis.archive.reader import ArchivedKey, ArchiveReader, RunPart, open_for_reading
from remedis.core.destinations import check_destination
from remedis.core.errors import Failure, UsageError
from remedis.core.globs import compile_glob
from remedis.core.options import Count, File, Glob, Text
from remedis.core.results import Finding, Result
from remedis.core.text import count, did_you_mean, show
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Bookkeeping, CsvFile, Event, Progress, Step, Tally
from remedis.framework.operation import Impact
from remedis.inventory.host import Host
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.operations.data.restore.context import KeyRestore, NewKeys, RestoreContext
from remedis.operations.data.restore.findings import open_finding_list
from remedis.operations.data.restore.groups import GroupRestore, plan_groups, restore_groups
from remedis.operations.data.restore.journal import create_journal, open_journal
from remedis.operations.data.restore.order import Removal, RemovalOrder
from remedis.operations.data.restore.planner import PARTLY_BACK, KeyPlanner, conflict
from remedis.operations.data.restore.restorer import SMALL_KEY_BYTES, SMALL_KEY_ELEMENTS, Restorer, restored
from remedis.toolkit.keys.key_types import describe
from remedis.toolkit.keys.operation import DatabaseOperation, left_alone
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.removal.archive_sources import identified_sources, member_names, named_sources
from remedis.toolkit.keys.removal.archiving import ARCHIVE_TURN

_PAGE = 1000
# With --run the goal is to take that run back, so whatever is left out is a failure.
_LEFT_UNDONE = {"changed-since", "expired", "newer-data", "older-version", "stream-state-lost", "field-ttls-lost"}

RestoreStep = tuple[RestoreContext, NewKeys | KeyRestore | GroupRestore]


class Restore(DatabaseOperation[RestoreStep]):
    """Put back what trim or delete saved with --archive, into any server or cluster.

    Trimmed elements rejoin their key, and a value that is there now always stays. A deleted key
    that exists again is reported and left alone, unless you add --merge.
    """

    impact: ClassVar[Impact] = Impact.REMOVES
    takes_keys_from_plan: ClassVar[bool] = True
    no_undo: ClassVar[str] = "what it put back cannot be told from the application's data; use trim or delete"
    example: ClassVar[str] = "remedis restore --archive coupons.ndjson --limit cache-a"

    archive: File = Field(description="The archive to read.")
    db: Count | None = Field(None, description="Restore into this database (default: the one each key came from).")
    match: Glob | None = Field(None, description="Only the keys that match this pattern.")
    source: Text | None = Field(None, description="Restore what came from this host, into the selected one.")
    run: Text | None = Field(None, description="Only what this run saved, and no key that has changed since.")
    merge: bool = Field(False, description="Add a deleted key's elements to a key that exists again.")
    ignore_ttl: bool = Field(False, description="Restore without TTLs, also keys whose time has passed.")
    unfinished: bool = Field(False, description="Accept an archive whose run was killed, or that was cut short.")
    allow_stall: bool = Field(False, description="Also restore strings and elements that are too big to go gently.")
    csv: File | None = Field(None, description="Write every conflict and other finding here, however many there are.")

    @property
    def _only(self) -> RunPart | None:
        return RunPart.parse(self.run) if self.run else None

    def released_options_for(self, host: Host) -> dict[str, Any] | None:
        return {**self.options_for(host), "run": self._only.run_id} if self._only else None

    def turn_name(self, host: Host) -> str:
        return ARCHIVE_TURN

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        if self.csv and self.csv.resolve() == self.archive.resolve():
            raise UsageError("--csv and --archive must name different files")
        check_destination("--csv", self.csv)
        reader = run.opened(open_for_reading, self.archive)
        if not reader.finished and not self.unfinished:
            raise UsageError(
                f"{self.archive} has no end: it was cut short, or the run that wrote it was killed. "
                "Repeat that run to finish it, or add --unfinished to restore what it holds."
            )
        if self.source and self.source not in reader.sources:
            hint = did_you_mean(self.source, reader.sources)
            raise UsageError(f"{self.archive} holds nothing from {self.source}.{hint}")

    def plan(self, context: PlanContext) -> Iterator[Step[RestoreStep] | Event]:
        yield Bookkeeping(lambda _: create_journal(context.run.state))
        for event in self._plan(context):
            yield self._judged(event, context) if isinstance(event, Finding) else event

    def apply(self, work: RestoreStep, context: ApplyContext) -> Iterator[Event]:
        for event in _apply(work, context):
            yield self._judged(event, context) if isinstance(event, Finding) else event

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[CsvFile]:
        if self.csv:
            yield run.opened(open_finding_list).as_csv(self.csv)

    def _judged(self, finding: Finding, context: PlanContext) -> Finding:
        """Return a finding with its severity for this restore, and list it for --csv."""
        if self.run and finding.code in _LEFT_UNDONE:
            finding = replace(finding, severity="critical")
        if self.csv:
            context.run.opened(open_finding_list).add(context.host.name, context.database, finding)
        return finding

    def _plan(self, context: PlanContext) -> Iterator[Step[RestoreStep] | Event]:
        reader, keyspace = context.run.opened(open_for_reading, self.archive), context.keyspace
        identity = KeyspaceIdentity.of(keyspace)
        sources = self._sources(reader, context, identity)
        chosen_db = self.db is not None or context.host.db is not None
        if chosen_db and len(reader.databases(sources)) > 1:
            raise Failure("the archive holds several databases, which cannot all go into one; leave out --db")
        wanted = compile_glob(self.match or b"*").fullmatch
        total, done = reader.count_keys(sources), 0
        with open_journal(reader.identity, self.run, context, identity) as journal:
            restore = RestoreContext(
                reader, journal, context, keep_ttls=not self.ignore_ttl, allow_stall=self.allow_stall
            )
            order = RemovalOrder(restore, sources, identity, context)
            for db, entries in groupby(reader.entries(sources, self._only), attrgetter("db")):
                if not chosen_db and db != keyspace.db:
                    keyspace.await_replicas()
                    keyspace.use(db)
                while page := list(islice(entries, _PAGE)):
                    done += len(page)
                    progress = Progress("reading", done, total)
                    chosen = yield from self._unprotected([entry for entry in page if wanted(entry.key)], context)
                    approved, others = _by_approval(chosen, context)
                    yield from self._plan_page(restore, order, approved, progress, context)
                    if self.csv and others:  # the plan has handed down no more than a thousand of their findings
                        yield from self._list_only(self._plan_page(restore, order, others, progress, context), context)
                    yield progress
            yield from restore.presence.values.findings(context.host.name)

    def _list_only(self, events: Iterator[Step[RestoreStep] | Event], context: PlanContext) -> Iterator[Progress]:
        for event in events:
            if isinstance(event, Finding):
                self._judged(event, context)
            elif isinstance(event, Progress):
                yield event

    def _unprotected(
        self, entries: list[ArchivedKey], context: PlanContext
    ) -> Generator[Event, None, list[ArchivedKey]]:
        allowed = [entry for entry in entries if not context.protects(entry.key)]
        if len(allowed) < len(entries):
            yield Tally(protected_keys=len(entries) - len(allowed))
            if self.run:
                message = "some of its keys are not restored, since redis_protect covers them"
                yield Finding("protected", "critical", f"run {self.run}", message)
        return allowed

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = (
            f"{'would restore' if check else 'restored'} {count(counts['keys'], 'key')}"
            if counts["keys"]
            else "nothing to restore"
        )
        if counts["unread_keys"]:
            unread = f"would compare {count(counts['unread_keys'], 'key')} that the server has"
            return f"{said}; {unread}" if counts["keys"] else unread
        if counts["present_keys"]:
            said += f"; {counts['present_keys']:,} already there"
        return said + left_alone(counts)

    def _sources(self, reader: ArchiveReader, context: PlanContext, identity: KeyspaceIdentity) -> list[str]:
        """Data goes back where it came from. It goes elsewhere only where that cannot be a mistake."""
        others = context.selected.keys() - member_names(context)
        if not self.source:
            own = identified_sources(reader.sources, identity, context) + named_sources(
                reader.sources, identity, context
            )
            if own or self.run or (others & reader.sources.keys() and context.host.name not in reader.sources):
                return sorted(set(own))
        if others:
            raise Failure("several keyspaces are selected, and the archive is not theirs; choose one with --limit")
        if not self.source and len(reader.sources) > 1:
            raise Failure(f"the archive is from {', '.join(reader.sources)}; choose one with --source")
        return [self.source] if self.source else list(reader.sources)

    def _plan_page(
        self,
        restore: RestoreContext,
        order: RemovalOrder,
        page: list[ArchivedKey],
        progress: Progress,
        context: PlanContext,
    ) -> Iterator[Step[RestoreStep] | Event]:
        entries, may_read = [entry for entry in page if entry.parts], context.may_read_keys
        keys = [entry.key for entry in entries]
        found = describe(context.keyspace, context.session.batches(start=128), keys, lengths=may_read)
        fresh: list[ArchivedKey] = []
        for entry, (key, kind, length) in zip(entries, found, strict=True):
            yield from self._choose_parts(entry)
            try:
                if kind == "none":
                    yield from self._plan_absent(restore, order, entry, fresh, context)
                elif may_read or kind != entry.parts[0].type:
                    yield from self._plan_present(restore, order, entry, (kind, length or 0), context)
                else:
                    yield from _not_read(key, context)
            except ElementTooLarge as error:
                yield Finding(error.code, "critical", show(key), f"not restored: {error.cause}")
        if fresh:
            effects = [e for new in fresh for e in restored(new.key, new.parts[0].type, None, new.parts[0].elements)]
            yield Step((restore, NewKeys(fresh, progress)), effects)
        yield from _plan_groups(restore, [entry for entry in page if entry.groups], context)

    def _choose_parts(self, entry: ArchivedKey) -> Iterator[Finding]:
        kind = entry.parts[0].type
        if self.merge and kind != "string":
            entry.parts += [part for part in entry.older if part.type == kind]
            entry.older = [part for part in entry.older if part.type != kind]
        if entry.older:
            message = "the archive also holds an earlier key of this name, which is left out"
            yield Finding("older-version", "warning", show(entry.key), message)

    def _plan_present(
        self,
        restore: RestoreContext,
        order: RemovalOrder,
        entry: ArchivedKey,
        found: tuple[str, int],
        context: PlanContext,
    ) -> Iterator[Step[RestoreStep] | Event]:
        kind, length = found
        is_list = kind == entry.parts[0].type == "list"
        events: Iterable[Event | KeyRestore]
        if is_list and not self.merge and (other := restore.journal.cut_off_restore(entry.key)) is not None:
            first_command = f"the undo of run {other}" if other else "a restore of the whole archive"
            events = [
                conflict(entry.key, f"{first_command} stopped in the middle of it; repeat that first", mergeable=True)
            ]
        elif is_list and not order.leave_out_restored(entry, length) and not self.merge:
            events = [conflict(entry.key, PARTLY_BACK, mergeable=True)]
        elif not entry.parts:
            events = [Tally(present_keys=1)]
        else:
            events = KeyPlanner(restore, entry, length, merge=self.merge).plan(kind)
        for event in events:
            if isinstance(event, KeyRestore):
                first = is_list and event.missing and order.first_not_back(entry, event.mark.floor, length)
                if first and not self.merge:
                    yield from self._after(first, entry, context)
                else:
                    yield _step(restore, event)
            elif self.run and isinstance(event, Finding) and event.code == "conflict" and kind != "stream":
                yield from _leave(replace(event, code="changed-since"))
            else:
                yield event

    def _plan_absent(
        self,
        restore: RestoreContext,
        order: RemovalOrder,
        entry: ArchivedKey,
        fresh: list[ArchivedKey],
        context: PlanContext,
    ) -> Iterator[Step[RestoreStep] | Event]:
        """A key that one batch brings back is added to `fresh`."""
        newest = entry.parts[0]
        small = len(entry.parts) == 1 and newest.elements <= SMALL_KEY_ELEMENTS and newest.size <= SMALL_KEY_BYTES
        is_deleted_since = bool(self.run) and _is_deleted_since(restore, entry)
        needs_order = is_deleted_since or (newest.type == "list" and not self.merge)
        # Nothing of an absent key is back, whatever the journal says.
        if later := order.later(entry) if needs_order else []:
            yield from self._after(later[0], entry, context)
        elif is_deleted_since:
            message = "not restored: it has been deleted since"
            yield from _leave(Finding("changed-since", "warning", show(entry.key), message))
        elif newest.expires_at and not self.ignore_ttl and newest.expires_at <= restore.keyspace.primaries[0].now_ms():
            message = "not restored: its TTL has run out since; --ignore-ttl restores it without one"
            yield Finding("expired", "warning", show(entry.key), message)
        elif newest.type == "string" or (small and newest.type != "stream"):
            restore.require_gentle(entry)
            fresh.append(entry)
        else:
            yield _step(restore, restore.whole_key(entry))

    def _after(self, first: Removal, entry: ArchivedKey, context: PlanContext) -> Iterator[Event]:
        """Plan a key that has to wait until a later removal is put back."""
        run_id, only = first.section.run_id, self._only
        if context.run.check and only and only.sections and only.run_id == run_id:
            # An earlier step of this undo puts that back, which a check cannot see.
            context.run.has_work = True
            if context.planned:
                context.planned.add([entry.key], context.database)
            yield Tally(keys=1)
            return
        message = (
            f"not restored: run {run_id} has taken from it since, into {first.reader.path}; undo that one first. "
            "`restore --merge` goes without that"
        )
        remedy = f"remedis undo {run_id}" if run_id else ""
        yield from _leave(Finding("changed-since", "critical", show(entry.key), message, remedy))


def _apply(work: RestoreStep, context: ApplyContext) -> Iterator[Event]:
    restore, job = work
    restorer = Restorer(restore, context.keyspace)
    if isinstance(job, NewKeys):
        yield from restorer.create(job)
        return
    if isinstance(job, GroupRestore):
        yield from restore_groups(job, restore, context.keyspace)
        return
    try:
        yield from restorer.extend(job)
    finally:
        job.resumed = True


def _step(restore: RestoreContext, work: KeyRestore) -> Step[RestoreStep]:
    restore.require_gentle(entry := work.entry)
    after = (work.before or 0) + work.missing
    return Step((restore, work), restored(entry.key, entry.parts[0].type, work.before, after))


def _not_read(key: bytes, context: PlanContext) -> Iterator[Event]:
    """The plan for a key that exists, where a look inside it would reset its idle time."""
    yield context.keys_not_read()
    if context.planned:
        context.planned.add([key], context.database)
    yield Tally(unread_keys=1)


def _by_approval(entries: list[ArchivedKey], context: PlanContext) -> tuple[list[ArchivedKey], list[ArchivedKey]]:
    """Return the entries that this run may restore, and those that its approved plan lacks."""
    if not context.approved:
        return entries, []
    listed = context.approved.listed((entry.key for entry in entries), context.database)
    return [entry for entry in entries if entry.key in listed], [entry for entry in entries if entry.key not in listed]


def _plan_groups(
    restore: RestoreContext, entries: list[ArchivedKey], context: PlanContext
) -> Iterator[Step[RestoreStep] | Event]:
    for entry in entries:
        if not context.may_read_keys:
            yield from _not_read(entry.key, context)
            continue
        for event in plan_groups(restore, entry):
            yield Step((restore, event), event.effects()) if isinstance(event, GroupRestore) else event


def _is_deleted_since(restore: RestoreContext, entry: ArchivedKey) -> bool:
    """Return whether an absent key was still there after the run, or after the restore that has put it back."""
    newest = entry.parts[0]
    if newest.empties or newest.in_doubt:
        return False
    mark = restore.journal.mark(entry)
    return not mark or bool(mark.done)


def _leave(finding: Finding) -> Iterator[Event]:
    yield finding
    yield Tally(spared_keys=1)
