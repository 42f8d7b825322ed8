"""The plan of a restore from an archive."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remedis.archive.reader import ArchivedKey, ArchivedPage, ArchiveReader, open_for_reading
from remedis.core.errors import CommandError, Failure
from remedis.core.key_page import PAGE_BYTES, SMALL_KEY_BYTES, KeyPage, words_per_item
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event, Progress, Step, Tally
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.operations.data.restore.archived_key import KeyInArchive, as_before_the_run
from remedis.operations.data.restore.context import KeyRestore, RestoreContext
from remedis.operations.data.restore.groups import GroupRestore, plan_groups, restore_group
from remedis.operations.data.restore.journal import open_journal
from remedis.operations.data.restore.order import Removal, RemovalOrder
from remedis.operations.data.restore.planner import PARTLY_BACK, KeyPlanner, conflict
from remedis.operations.data.restore.protected import compare_protected, not_restored
from remedis.operations.data.restore.restorer import Restorer, restored
from remedis.operations.data.restore.saved_twice import saved_once
from remedis.toolkit.keys.key_types import describe
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.removal.archive_sources import (
    identified_sources,
    named_sources,
    other_hosts,
    selects_other_keyspaces,
)
from remedis.toolkit.keys.transfer.recheck import outside_the_plan, plan_found_keys_there
from remedis.toolkit.keys.transfer.sink import Claims, Conflict, KeyspaceSink, Planned, as_steps, unread
from remedis.toolkit.keys.transfer.writes import PageWrite, Write

if TYPE_CHECKING:
    from remedis.operations.data.restore.operation import Restore

_PAGE = 1000
_SMALL_KEY_ELEMENTS = 256  # a key of one batch, with up to this many, is made in one go
RestoreStep = tuple[RestoreContext, KeyRestore | GroupRestore] | Write
_Steps = Iterator[Step[RestoreStep] | Event]


class ArchivePlan:
    """Takes what an archive holds back to one keyspace."""

    _sink: KeyspaceSink  # of the database in use

    def __init__(self, options: "Restore") -> None:
        """Build the filter of key names from the options. Every --key counts as not found until it is seen."""
        self._options = options
        self._chooses = options.name_filter()
        self._done = self._total = 0
        self._not_found = set(options.key)
        self._has_chosen = False

    def events(self, path: Path, context: PlanContext) -> _Steps:
        """Yield the steps that restore the chosen keys of the archive at `path`, database by database, and findings.

        Raise Failure if several databases would go into one, or if it is unclear whose data belongs in this keyspace.
        """
        options = self._options
        reader = context.run.opened(open_for_reading, path)
        keyspace = context.keyspace
        identity = KeyspaceIdentity.of(keyspace)
        sources = self._sources(reader, context, identity)
        databases = [db for db in reader.databases(sources) if options.from_db in (None, db)]
        chosen_db = options.db is not None or (context.host.db is not None and not context.run.is_undo)
        if chosen_db and len(databases) > 1:
            raise Failure(
                "the archive holds several databases, which cannot all go into one; "
                "leave out --db, or choose one with --from-db"
            )
        self._total = reader.count_keys(sources)
        with open_journal(reader.identity, options.run, context, identity) as journal:
            restore = RestoreContext(
                reader, journal, context, keep_ttls=not options.ignore_ttl, allow_stall=options.allow_stall
            )
            order = RemovalOrder(restore, sources, identity, context)
            for db in databases:
                if not chosen_db and db != keyspace.db:
                    keyspace.await_replicas()
                    keyspace.use(db)
                self._sink = KeyspaceSink(context, options.sink_options)
                for saved in reader.pages(sources, db, options.only):
                    yield from self._plan_saved_page(restore, order, saved, context)
                entries = reader.entries(sources, db, options.only)
                while page := list(islice(entries, _PAGE)):
                    self._done += len(page)
                    yield from self._plan_entries(restore, order, page, context)
            yield from restore.presence.values.findings(context.host.name)
        yield from self._not_in_archive(reader, sources, context)

    def _not_in_archive(self, reader: ArchiveReader, own: list[str], context: PlanContext) -> Iterator[Finding]:
        """Yield a finding for each --key that the archive lacks, or a warning if the filters chose no key at all.

        `own` names the archive's sources that go into this keyspace.
        Where several keyspaces are selected, a key that was archived from another one is not reported.
        """
        options = self._options
        others = sorted(reader.sources.keys() - own) if selects_other_keyspaces(context) else []
        databases = [db for db in reader.databases(others) if options.from_db in (None, db)]
        for key in sorted(filter(self._chooses, self._not_found)):
            if not any(reader.parts_of(others, db, key) for db in databases):
                yield Finding("no-such-key", "critical", show(key), "not restored: the archive has no such key")
        is_narrowed = options.match or options.exclude or options.from_db is not None
        if own and is_narrowed and not (self._has_chosen or options.key):
            yield Finding("nothing-chosen", "warning", context.host.name, "none of the archive's keys is chosen")

    def _note_chosen(self, keys: Iterable[bytes]) -> None:
        """Note that something was chosen, and take these keys off the list of --key names not yet found."""
        for key in keys:
            self._has_chosen = True
            if not self._not_found:
                return
            self._not_found.discard(key)

    @property
    def _progress(self) -> Progress:
        """How many of the archive's keys have been dealt with."""
        return Progress("restoring", self._done, self._total)

    def _plan_saved_page(
        self, restore: RestoreContext, order: RemovalOrder, archived: ArchivedPage, context: PlanContext
    ) -> _Steps:
        """Yield the steps that restore the chosen keys of one archived page of small keys, in bulk where possible.

        Keys that have expired, are protected, are not approved or are in conflict are then handled one by one.
        The page's keys count towards the progress, and the chosen ones are noted as found.
        """
        page, indexes = archived.saved.page, archived.indexes
        self._done += len(indexes)
        if chooses := self._chooses:
            indexes = [index for index in indexes if chooses(page.keys[index])]
        self._note_chosen(page.keys[index] for index in indexes)
        apart = self._set_apart(page, indexes, context)
        if plain := page.pick([index for index in indexes if index not in apart] if apart else indexes):
            digests = archived.saved.replaced_by if self._options.run else None
            claims = Claims(
                {key: [digest] for key, digest in zip(page.keys, digests, strict=True)} if digests else None
            )
            for event in self._plan_in_sink(plain, claims):
                if isinstance(event, Conflict):
                    in_conflict = set(event.keys)
                    apart.update(index for index in indexes if page.keys[index] in in_conflict)
                else:
                    yield from self._as_steps([event], context)
        entries = [restore.reader.single(archived, index) for index in sorted(apart)]
        yield from self._plan_entries(restore, order, entries, context)

    def _set_apart(self, page: KeyPage, indexes: Sequence[int], context: PlanContext) -> set[int]:
        """Return those of the page's `indexes` whose keys have expired, are protected, or are not in an approved plan.

        With --ignore-ttl, no key counts as expired.
        """
        apart: set[int] = set()
        if any(page.expiries) and not self._options.ignore_ttl:
            now = context.keyspace.primaries[0].now_ms()
            apart.update(index for index in indexes if 0 < page.expiries[index] <= now)
        if context.protected:
            apart.update(index for index in indexes if context.protects(page.keys[index]))
        if context.approved:
            listed = context.approved.listed(page.keys, context.database)
            apart.update(index for index in indexes if page.keys[index] not in listed)
        return apart

    def _plan_in_sink(self, page: KeyPage, claims: Claims) -> Planned:
        """Return the planned writes and conflicts for a page of small keys.

        `claims` has, by key, the digests of live contents that may be overwritten. If nothing may be overwritten and
        the ACL denies a command, return all keys as one Conflict, to be planned one by one.
        """
        if self._options.replace or claims.of(page.keys):
            return self._sink.plan(page, claims)
        try:
            return iter(list(self._sink.plan(page)))
        except CommandError as refusal:
            if not refusal.forbidden:
                raise
            return iter([Conflict(page.keys)])  # a look at one key gets by with fewer rights

    def _as_steps(self, planned: Iterable[Any], context: PlanContext) -> _Steps:
        """Yield the sink's planned writes as steps of the restore."""
        return as_steps(iter(planned), self._sink, context, None, self._progress)

    def _plan_entries(
        self, restore: RestoreContext, order: RemovalOrder, entries: list[ArchivedKey], context: PlanContext
    ) -> _Steps:
        """Yield the steps that restore these archived keys, if they are chosen, unprotected and in any approved plan.

        Also report the protected keys, and those that need restoring but are not in the approved plan.
        """
        chosen = [entry for entry in entries if not self._chooses or self._chooses(entry.key)]
        self._note_chosen(entry.key for entry in chosen)
        approved, others = _by_approval((yield from self._unprotected(restore, order, chosen, context)), context)
        yield from self._plan_page(restore, order, approved, context)
        if others and plan_found_keys_there(context):
            yield from outside_the_plan(self._plan_page(restore, order, others, context), context, _keys_of)
        if self._options.csv and others:  # the plan has handed down no more than a thousand of their findings
            yield from self._list_only(self._plan_page(restore, order, others, context), context)
        yield self._progress

    def _list_only(self, events: _Steps, context: PlanContext) -> Iterator[Progress]:
        """Store the findings among these events for --csv, and yield only the progress. The steps are dropped."""
        for event in events:
            if isinstance(event, Finding):
                self._options.judged(event, context)
            elif isinstance(event, Progress):
                yield event

    def _unprotected(
        self, restore: RestoreContext, order: RemovalOrder, entries: list[ArchivedKey], context: PlanContext
    ) -> Generator[Event, None, list[ArchivedKey]]:
        """Return the entries that redis_protect does not cover, and yield the count of the others.

        Also yield a critical finding for each of those that needs restoring.
        With --run, yield a single one if there are any, since that run is then not wholly undone.
        """
        allowed = [entry for entry in entries if not context.protects(entry.key)]
        if len(allowed) < len(entries):
            yield Tally(protected_keys=len(entries) - len(allowed))
            if self._options.run:
                message = "some of its keys are not restored, since redis_protect covers them"
                yield Finding("protected", "critical", f"run {self._options.run}", message)
            else:
                protected = [entry for entry in entries if context.protects(entry.key)]
                yield from self._compare_protected(restore, order, protected, context)
        return allowed

    def _compare_protected(
        self, restore: RestoreContext, order: RemovalOrder, entries: list[ArchivedKey], context: PlanContext
    ) -> Iterator[Event]:
        """Yield a critical finding for each of these protected keys that would otherwise be written, or in conflict."""
        others = []
        for entry in entries:
            if entry.parts and self._overwrites(entry):
                yield from compare_protected(self._sink, KeyInArchive(restore.reader, entry))
            else:
                others.append(entry)
        for event in self._plan_page(restore, order, others, context):
            if isinstance(event, Step):
                yield from (not_restored(show(key)) for key in _keys_of(event.work))
            elif isinstance(event, Finding) and event.severity == "critical":
                yield not_restored(event.subject)
            elif not (isinstance(event, Tally) and "present_keys" in event):  # it is counted as protected
                yield event

    def _sources(self, reader: ArchiveReader, context: PlanContext, identity: KeyspaceIdentity) -> list[str]:
        """Return the names of the archive's source hosts whose data is to be restored into this keyspace.

        Data goes back where it came from, and elsewhere only if this keyspace alone is selected.
        With --run, it goes elsewhere only under --source.
        Raise Failure where the operator has to choose, with --limit or --source.
        """
        others = other_hosts(context)
        saved = reader.sources_of(self._options.only)
        if not self._options.source:
            own = identified_sources(reader.sources, identity, context) + named_sources(
                reader.sources, identity, context
            )
            # An undo visits every keyspace that its run has changed, even one from which nothing was saved.
            if saved & set(own) or context.run.is_undo or (others & saved and context.host.name not in saved):
                return sorted(set(own))
        if others:
            raise Failure("several keyspaces are selected, and the archive is not theirs; choose one with --limit")
        if not self._options.source and self._options.run:
            raise Failure(
                f"run {self._options.run} saved nothing from this keyspace, only from {', '.join(sorted(saved))}. "
                "To restore that here, name it with --source"
            )
        if not self._options.source and len(reader.sources) > 1:
            raise Failure(f"the archive is from {', '.join(reader.sources)}; choose one with --source")
        return [self._options.source] if self._options.source else list(reader.sources)

    def _plan_page(
        self,
        restore: RestoreContext,
        order: RemovalOrder,
        page: list[ArchivedKey],
        context: PlanContext,
    ) -> _Steps:
        """Yield the steps that restore these archived keys and their consumer groups, or findings on why not.

        Each key is looked up on the server, and is then created, overwritten, or given the elements that it lacks.
        """
        entries = [entry for entry in page if entry.parts]
        may_read = context.may_read_keys
        keys = [entry.key for entry in entries]
        found = describe(context.keyspace, context.session.batches(start=128), keys, lengths=may_read)
        fresh: list[ArchivedKey] = []
        for newest, (key, kind, length) in zip(entries, found, strict=True):
            entry, digests = as_before_the_run(restore.reader, newest) if self._options.run else (newest, [])
            yield from self._choose_parts(entry)
            if entry.parts[0].type == "list" and not self._options.merge:
                yield from _leave_out_saved_twice(restore.reader, entry)
            try:
                if kind == "none":
                    yield from self._plan_absent(restore, order, entry, fresh, context)
                elif self._overwrites(entry):
                    yield from self._plan_overwrite(restore, entry, digests, context)
                elif may_read or kind != entry.parts[0].type:
                    yield from self._plan_present(restore, order, entry, (kind, length or 0), context)
                else:
                    yield from unread([key], context)
            except ElementTooLarge as error:
                yield Finding(error.code, "critical", show(key), f"not restored: {error.cause}")
        yield from self._plan_fresh(restore, fresh, context)
        yield from _plan_groups(restore, [entry for entry in page if entry.groups], context)

    def _plan_fresh(self, restore: RestoreContext, entries: list[ArchivedKey], context: PlanContext) -> _Steps:
        """Yield the steps that create these absent keys in bulk. Each key has a single batch in the archive."""
        pages: dict[str, KeyPage] = {}
        size = 0
        for entry in entries:
            batch = restore.reader.batch(entry.parts[0])
            words = list(chain.from_iterable(batch.items)) if words_per_item(batch.type) > 1 else batch.items
            page = pages.setdefault(batch.type, KeyPage(batch.type))
            page.add(
                batch.key, words[0] if batch.type == "string" else words, self._sink.on_its_clock(batch.expires_at or 0)
            )
            size += entry.parts[0].size
            if size >= PAGE_BYTES or entry is entries[-1]:
                yield from self._as_steps(
                    [PageWrite(self._sink, None, each, Claims()) for each in pages.values()], context
                )
                pages = {}
                size = 0

    def _overwrites(self, entry: ArchivedKey) -> bool:
        """Return whether the archived key is to take the place of one that exists.

        It is with --replace if the archive has the whole key, and with --run if that run had overwritten it.
        """
        newest = entry.parts[0]
        is_undo = bool(self._options.run) and newest.replaced_by is not None
        return is_undo or (self._options.replace and newest.deletes)

    def _plan_overwrite(
        self, restore: RestoreContext, entry: ArchivedKey, digests: list[int], context: PlanContext
    ) -> _Steps:
        """Yield the steps that overwrite a live key with its archived copy, or a finding if that copy has expired.

        `digests` are those of the contents that the run of --run has given the key.
        Without --replace, a live key with other contents gets a critical finding instead.
        """
        claims = Claims({entry.key: digests} if digests else None)
        for event in self._sink.plan(KeyInArchive(restore.reader, entry), claims):
            if isinstance(event, Conflict) and not self._options.replace:
                message = "not restored: it has changed since it was replaced; `restore --replace` overwrites it"
                yield from _leave(Finding("changed-since", "critical", show(entry.key), message))
            elif isinstance(event, Tally) and "expired_keys" in event:
                yield _expired(entry.key)
            else:
                yield from self._as_steps([event], context)

    def _choose_parts(self, entry: ArchivedKey) -> Iterator[Finding]:
        """With --merge, add to the entry the batches of earlier keys that had its name and type.

        Yield a warning if the archive holds an earlier key of that name which is still left out.
        """
        kind = entry.parts[0].type
        if self._options.merge and kind != "string" and entry.parts[0].replaced_by is None:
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
    ) -> _Steps:
        """Yield the step that adds what an existing key lacks, a count if it lacks nothing, or why it is left alone.

        `found` is the key's type and length on the server. A list waits until later removals from it are undone.
        """
        kind, length = found
        is_list = kind == entry.parts[0].type == "list"
        events: Iterable[Event | KeyRestore]
        if is_list and not self._options.merge and (other := restore.journal.cut_off_restore(entry)) is not None:
            first_command = f"the undo of run {other}" if other else "a restore of the whole archive"
            events = [
                conflict(entry.key, f"{first_command} stopped in the middle of it; repeat that first", mergeable=True)
            ]
        elif is_list and not order.leave_out_restored(entry, length) and not self._options.merge:
            events = [conflict(entry.key, PARTLY_BACK, mergeable=True)]
        elif not entry.parts:
            events = [Tally(present_keys=1)]
        else:
            events = KeyPlanner(restore, entry, length, merge=self._options.merge).plan(kind)
        for event in events:
            if isinstance(event, KeyRestore):
                first = is_list and event.missing and order.first_not_back(entry, event.mark.floor, length)
                if first and not self._options.merge:
                    yield from self._after(first, entry, context)
                elif event.missing and self._was_undone(restore, entry):
                    yield from _leave_changed(entry)
                else:
                    yield _step(restore, event)
            elif self._options.run and isinstance(event, Finding) and event.code == "conflict" and kind != "stream":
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
    ) -> _Steps:
        """Yield the step that restores a key which the server lacks, or a finding on why it is not restored.

        A string or another small key gets no step here. It is added to `fresh`, to be written in bulk.
        """
        newest = entry.parts[0]
        small = len(entry.parts) == 1 and newest.elements <= _SMALL_KEY_ELEMENTS and newest.size <= SMALL_KEY_BYTES
        is_deleted_since = bool(self._options.run) and _is_deleted_since(restore, entry)
        needs_order = is_deleted_since or (newest.type == "list" and not self._options.merge)
        needs_mark = bool(self._options.run) and newest.type == "list"  # a page leaves none for `_was_undone`
        # Nothing of an absent key is back, whatever the journal says.
        if later := order.later(entry) if needs_order else []:
            yield from self._after(later[0], entry, context)
        elif is_deleted_since:
            message = "not restored: it has been deleted since"
            yield from _leave(Finding("changed-since", "warning", show(entry.key), message))
        elif self._was_undone(restore, entry):
            yield from _leave_changed(entry)
        elif (
            newest.expires_at
            and not self._options.ignore_ttl
            and newest.expires_at <= restore.keyspace.primaries[0].now_ms()
        ):
            yield _expired(entry.key)
        elif newest.type == "string" or (small and _fits_a_page(restore, entry) and not needs_mark):
            restore.require_gentle(entry)
            fresh.append(entry)
        else:
            if newest.type == "list":
                order.leave_out_archived_again(entry)
            yield _step(restore, restore.whole_key(entry))

    def _was_undone(self, restore: RestoreContext, entry: ArchivedKey) -> bool:
        """Return whether the undo of --run has already restored this key, with no restart or failover since.

        What it lacks now was taken by the application, and must not come back. With --merge it is always False.
        """
        mark = restore.journal.mark(entry) if self._options.run and not self._options.merge else None
        return mark is not None and bool(mark.done) and restore.journal.is_current(entry, mark)

    def _after(self, first: Removal, entry: ArchivedKey, context: PlanContext) -> Iterator[Event]:
        """Yield a critical finding that the key is not restored until `first`, a later removal from it, is undone.

        If this is a check, and an earlier step of the same undo would put `first` back, count the key as restorable.
        """
        run_id = first.section.run_id
        only = self._options.only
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


def apply(work: tuple[RestoreContext, KeyRestore | GroupRestore], context: ApplyContext) -> Iterator[Event]:
    """Put back one key's elements, or one consumer group, and yield the progress and the findings.

    However it ends, a key's work is marked as `resumed`, so that a retry knows that part of it may be done.
    """
    restore, job = work
    if isinstance(job, GroupRestore):
        yield from restore_group(job, restore, context.keyspace)
        return
    try:
        yield from Restorer(restore, context.keyspace).extend(job)
    finally:
        job.resumed = True


def _keys_of(work: RestoreStep) -> Sequence[bytes]:
    """Return the keys that a step's work would write."""
    return work.keys if isinstance(work, Write) else [work[1].entry.key]


def _step(restore: RestoreContext, work: KeyRestore) -> Step[RestoreStep]:
    """Return the step that restores one key. Raise Failure if an element of it would stall the server."""
    restore.require_gentle(entry := work.entry)
    after = (work.before or 0) + work.missing
    return Step((restore, work), restored(entry.key, entry.parts[0].type, work.before, after))


def _leave_out_saved_twice(reader: ArchiveReader, entry: ArchivedKey) -> Iterator[Finding]:
    """Drop from a list's entry the batches whose elements were archived again later. Warn if that is uncertain."""
    once = saved_once(reader, entry.parts)
    left_out = sum(part.elements for part in entry.parts) - sum(part.elements for part in once.parts)
    entry.parts = once.parts
    if not once.is_certain:
        message = (
            "its server seems to have gone back to older data, so some elements may be in the archive twice. "
            f"{left_out:,} are taken to be such copies, and left out; `restore --merge` takes all"
        )
        yield Finding("list-uncertain", "warning", show(entry.key), message)


def _expired(key: bytes) -> Finding:
    """Return the warning for a key whose TTL has run out since it was archived."""
    message = "not restored: its TTL has run out since; --ignore-ttl restores it without one"
    return Finding("expired", "warning", show(key), message)


def _fits_a_page(restore: RestoreContext, entry: ArchivedKey) -> bool:
    """Return whether a small key can be written in bulk: it is no stream, and has no hash field with a TTL."""
    newest = entry.parts[0]
    if newest.type == "hash":
        return all(len(item) == 2 for item in restore.reader.batch(newest).items)
    return newest.type != "stream"


def _by_approval(entries: list[ArchivedKey], context: PlanContext) -> tuple[list[ArchivedKey], list[ArchivedKey]]:
    """Return (the entries that the approved plan lists, the others). Without a plan, all are in the first list."""
    if not context.approved:
        return entries, []
    listed = context.approved.listed((entry.key for entry in entries), context.database)
    return [entry for entry in entries if entry.key in listed], [entry for entry in entries if entry.key not in listed]


def _plan_groups(restore: RestoreContext, entries: list[ArchivedKey], context: PlanContext) -> _Steps:
    """Yield the steps that put back the consumer groups of these streams, and warnings for those that cannot be.

    A check that may not read keys only reports each stream as unread.
    """
    for entry in entries:
        if not context.may_read_keys:
            yield from unread([entry.key], context)
            continue
        for event in plan_groups(restore, entry):
            yield Step((restore, event), event.effects()) if isinstance(event, GroupRestore) else event


def _is_deleted_since(restore: RestoreContext, entry: ArchivedKey) -> bool:
    """Return whether a key that is absent now was deleted by someone else, after the archiving run or a restore.

    That is so if the run cannot have emptied the key, and no restore of it is unfinished.
    """
    newest = entry.parts[0]
    if newest.empties or newest.in_doubt:
        return False
    mark = restore.journal.mark(entry)
    return not mark or bool(mark.done)


def _leave_changed(entry: ArchivedKey) -> Iterator[Event]:
    """Yield a warning and a count of one spared key, for a key that was restored once and has changed after that."""
    message = "not restored again: it was put back before, and has changed since; `restore --merge` adds what it lacks"
    return _leave(Finding("changed-since", "warning", show(entry.key), message))


def _leave(finding: Finding) -> Iterator[Event]:
    """Yield a finding about a key that is left as it is, and count the key as spared."""
    yield finding
    yield Tally(spared_keys=1)
