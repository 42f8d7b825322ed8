"""The restore task."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import ClassVar

from pydantic import Field

from remedis.archive.reader import Entry, Reader, open_for_reading
from remedis.errors import Failure, UsageError
from remedis.fleet.host import Host
from remedis.fleet.identity import KeyspaceIdentity
from remedis.globs import compile_glob
from remedis.operations.base import Run, Target
from remedis.operations.byte_budget import ElementTooLarge
from remedis.operations.events import Event, Progress, Step, Tally
from remedis.operations.key_types import describe
from remedis.operations.keys import DatabaseOperation
from remedis.operations.removal.sources import identified_sources, member_names, named_sources
from remedis.operations.restore.journal import open_journal
from remedis.operations.restore.planner import KeyPlanner
from remedis.operations.restore.restorer import SMALL_KEY_BYTES, SMALL_KEY_ELEMENTS, Fresh, Gradual, Restorer, restored
from remedis.options import Count, File, Glob, Text
from remedis.results import Finding
from remedis.text import count, did_you_mean, show

_PAGE = 1000

Work = tuple[Restorer, Fresh | Gradual]


class Restore(DatabaseOperation[Work]):
    """Put back what trim or delete saved with --archive, into any server or cluster.

    Trimmed elements rejoin their key, and a value that is there now always stays. A deleted key
    that exists again is reported and left alone, unless you add --merge.
    """

    example: ClassVar[str] = "remedis restore --archive coupons.ndjson --limit cache-a"

    archive: File = Field(description="The archive to read.")
    db: Count | None = Field(None, description="Restore into this database (default: the one each key came from).")
    match: Glob | None = Field(None, description="Only the keys that match this pattern.")
    source: Text | None = Field(None, description="Restore what came from this host, into the selected one.")
    merge: bool = Field(False, description="Add a deleted key's elements to a key that exists again.")
    ignore_ttl: bool = Field(False, description="Restore without TTLs, also keys whose time has passed.")
    unfinished: bool = Field(False, description="Accept an archive whose run was killed, or that was cut short.")
    allow_stall: bool = Field(False, description="Also restore strings and elements that are too big to go gently.")

    @property
    def plan_shows_all(self) -> bool:
        return False  # a plan may not be allowed to look inside the keys

    @property
    def needs_confirmation(self) -> bool:
        return True

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        reader = run.shared(open_for_reading, self.archive)
        if not reader.finished and not self.unfinished:
            raise UsageError(
                f"{self.archive} has no end: it was cut short, or the run that wrote it was killed. "
                "Repeat that run to finish it, or add --unfinished to restore what it holds."
            )
        if self.source and self.source not in reader.sources:
            hint = did_you_mean(self.source, reader.sources)
            raise UsageError(f"{self.archive} holds nothing from {self.source}.{hint}")

    def plan(self, target: Target) -> Iterator[Step[Work] | Event]:
        reader, keyspace = target.run.shared(open_for_reading, self.archive), target.keyspace
        identity = KeyspaceIdentity.of(keyspace)
        sources = self._sources(reader, target, identity)
        chosen_db = self.db is not None or target.host.db is not None
        if chosen_db and len(reader.databases(sources)) > 1:
            raise Failure("the archive holds several databases, which cannot all go into one; leave out --db")
        wanted = compile_glob(self.match or b"*").fullmatch
        total, done = reader.count_keys(sources), 0
        with open_journal(reader.identity, target, identity) as journal:
            restorer = Restorer(reader, journal, target, keep_ttls=not self.ignore_ttl, allow_stall=self.allow_stall)
            for db, entries in groupby(reader.entries(sources), attrgetter("db")):
                if not chosen_db and db != keyspace.db:
                    keyspace.await_replicas()
                    keyspace.use(db)
                while page := list(islice(entries, _PAGE)):
                    done += len(page)
                    progress = Progress("reading", done, total)
                    yield from self._plan_page(restorer, [e for e in page if wanted(e.key)], progress, target)
                    yield progress
            yield from restorer.presence.values.findings(target.host.name)

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        restorer, job = work
        if isinstance(job, Fresh):
            yield from restorer.create(job)
            return
        try:
            yield from restorer.extend(job)
        finally:
            job.resumed = True

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = (
            f"{'would restore' if check else 'restored'} {count(counts['keys'], 'key')}"
            if counts["keys"]
            else "nothing to restore"
        )
        if counts["unread_keys"]:
            unread = f"would compare {count(counts['unread_keys'], 'key')} that the server has"
            return f"{said}; {unread}" if counts["keys"] else unread
        return said + (f"; {counts['present_keys']:,} already there" if counts["present_keys"] else "")

    def _sources(self, reader: Reader, target: Target, identity: KeyspaceIdentity) -> list[str]:
        """Data goes back where it came from. It goes elsewhere only where that cannot be a mistake."""
        others = target.selected.keys() - member_names(target)
        if not self.source:
            own = identified_sources(reader.sources, identity, target) + named_sources(reader.sources, identity, target)
            if own or (others & reader.sources.keys() and target.host.name not in reader.sources):
                return sorted(set(own))
        if others:
            raise Failure("several keyspaces are selected, and the archive is not theirs; choose one with --limit")
        if not self.source and len(reader.sources) > 1:
            raise Failure(f"the archive is from {', '.join(reader.sources)}; choose one with --source")
        return [self.source] if self.source else list(reader.sources)

    def _plan_page(
        self, restorer: Restorer, entries: list[Entry], progress: Progress, target: Target
    ) -> Iterator[Step[Work] | Event]:
        keys, may_read = [entry.key for entry in entries], target.may_read_keys
        found = describe(target.keyspace, target.session.batches(start=128), keys, lengths=may_read)
        fresh: list[Entry] = []
        for entry, (key, kind, length) in zip(entries, found, strict=True):
            yield from self._choose_parts(entry)
            try:
                if kind == "none":
                    yield from self._plan_absent(restorer, entry, fresh)
                elif may_read or kind != entry.parts[0].type:
                    for event in KeyPlanner(restorer, entry, length or 0, merge=self.merge).plan(kind):
                        yield _step(restorer, event) if isinstance(event, Gradual) else event
                else:
                    yield from _not_read(target)
            except ElementTooLarge as error:
                yield Finding(error.code, "critical", show(key), f"not restored: {error.cause}")
        if fresh:
            effects = [e for new in fresh for e in restored(new.key, new.parts[0].type, None, new.parts[0].elements)]
            yield Step((restorer, Fresh(fresh, progress)), effects)

    def _choose_parts(self, entry: Entry) -> Iterator[Finding]:
        kind = entry.parts[0].type
        if self.merge and kind != "string":
            entry.parts += [part for part in entry.older if part.type == kind]
            entry.older = [part for part in entry.older if part.type != kind]
        if entry.older:
            message = "the archive also holds an earlier key of this name, which is left out"
            yield Finding("older-version", "warning", show(entry.key), message)

    def _plan_absent(self, restorer: Restorer, entry: Entry, fresh: list[Entry]) -> Iterator[Step[Work] | Event]:
        """A key that one batch brings back is added to `fresh`."""
        newest = entry.parts[0]
        small = len(entry.parts) == 1 and newest.elements <= SMALL_KEY_ELEMENTS and newest.size <= SMALL_KEY_BYTES
        if newest.expires_at and not self.ignore_ttl and newest.expires_at <= restorer.keyspace.primaries[0].now_ms():
            message = "not restored: its TTL has run out since; --ignore-ttl restores it without one"
            yield Finding("expired", "warning", show(entry.key), message)
        elif newest.type == "string" or (small and newest.type != "stream"):
            restorer.require_gentle(entry)
            fresh.append(entry)
        else:
            yield _step(restorer, restorer.whole_key(entry))


def _step(restorer: Restorer, work: Gradual) -> Step[Work]:
    restorer.require_gentle(entry := work.entry)
    after = (work.before or 0) + work.missing
    return Step((restorer, work), restored(entry.key, entry.parts[0].type, work.before, after))


def _not_read(target: Target) -> Iterator[Event]:
    """The plan for a key that exists, where a look inside it would reset its idle time."""
    if target.run.first_time(("keys-not-read", target.host.name)):
        yield target.keys_not_read()
    yield Tally(unread_keys=1)
