from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import ClassVar

from pydantic import Field

from remedis.archive.reader import Entry, Reader, open_for_reading
from remedis.errors import Failure, UsageError
from remedis.fleet.host import Host
from remedis.globs import compile_glob
from remedis.operations.base import Run, Target
from remedis.operations.events import Event, Progress, Step, Tally
from remedis.operations.key_types import TYPE_NAMES, describe
from remedis.operations.keys import DatabaseOperation
from remedis.operations.restore.journal import open_journal
from remedis.operations.restore.restorer import Fresh, Gradual, Restorer, restored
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
        sources = self._sources(reader, target)
        chosen_db = self.db is not None or target.host.db is not None
        if chosen_db and len(reader.databases(sources)) > 1:
            raise Failure("the archive holds several databases, which cannot all go into one; leave out --db")
        wanted = compile_glob(self.match or b"*").fullmatch
        total, done = reader.count_keys(sources), 0
        with open_journal(reader.identity, target) as journal:
            restorer = Restorer(reader, journal, target, keep_ttls=not self.ignore_ttl)
            for db, entries in groupby(reader.entries(sources), attrgetter("db")):
                if not chosen_db and db != keyspace.db:
                    keyspace.await_replicas()
                    keyspace.use(db)
                while page := list(islice(entries, _PAGE)):
                    done += len(page)
                    progress = Progress("reading", done, total)
                    yield from self._plan_page(restorer, [e for e in page if wanted(e.key)], progress, target)
                    yield progress

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        restorer, job = work
        return restorer.create(job) if isinstance(job, Fresh) else restorer.extend(job)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = (
            f"{'would restore' if check else 'restored'} {count(counts['keys'], 'key')}"
            if counts["keys"]
            else "nothing to restore"
        )
        return said + (f"; {counts['present_keys']:,} already there" if counts["present_keys"] else "")

    def _sources(self, reader: Reader, target: Target) -> list[str]:
        """Data goes back where it came from. It goes elsewhere only where that cannot be a mistake."""
        names = target.keyspace.names
        if not self.source and (own := target.keyspace.recognise(reader.sources)):
            return own
        if not self.source and any(source in target.selected for source in reader.sources):
            return []
        if not target.selected.keys() <= names:
            raise Failure("several keyspaces are selected, and the archive is not theirs; choose one with --limit")
        if not self.source and len(reader.sources) > 1:
            raise Failure(f"the archive is from {', '.join(reader.sources)}; choose one with --source")
        return [self.source] if self.source else list(reader.sources)

    def _plan_page(
        self, restorer: Restorer, entries: list[Entry], progress: Progress, target: Target
    ) -> Iterator[Step[Work] | Event]:
        keyspace, fresh = target.keyspace, []
        now = keyspace.primaries[0].now_ms()
        found = describe(keyspace, target.session.batches(start=128), [entry.key for entry in entries])
        for entry, (key, kind, length) in zip(entries, found, strict=True):
            if self.merge and entry.parts[0].type != "string":
                entry.parts += [part for part in entry.older if part.type == entry.parts[0].type]
                entry.older = [part for part in entry.older if part.type != entry.parts[0].type]
            newest = entry.parts[0]
            if entry.older:
                message = "the archive also holds an earlier key of this name, which is left out"
                yield Finding("older-version", "warning", show(key), message)
            if kind != "none":
                yield from self._plan_existing(restorer, entry, kind, length or 0)
            elif newest.expires_at and newest.expires_at <= now and not self.ignore_ttl:
                message = "not restored: its TTL has run out since; --ignore-ttl restores it without one"
                yield Finding("expired", "warning", show(key), message)
            elif newest.type == "string" or (len(entry.parts) == 1 and newest.type != "stream"):
                fresh.append(entry)
            else:
                yield _step(restorer, restorer.gradual(entry, restorer.journal.mark(entry), None))
        if fresh:
            effects = [
                effect
                for entry in fresh
                for effect in restored(entry.key, entry.parts[0].type, None, entry.parts[0].elements)
            ]
            yield Step((restorer, Fresh(fresh, progress)), effects)

    def _plan_existing(self, restorer: Restorer, entry: Entry, kind: str, length: int) -> Iterator[Step[Work] | Event]:
        newest, mark = entry.parts[0], restorer.journal.mark(entry)
        if kind != newest.type:
            yield self._conflict(entry, f"it is a {TYPE_NAMES.get(kind, kind)} now", mergeable=False)
            return
        if mark and mark.newest == newest.number:
            yield Tally(present_keys=1) if mark.done else _step(restorer, Gradual(entry, mark, length))
            return
        missing = different = 0
        if kind == "list":  # a restore ends with the oldest batch
            missing = not restorer.is_whole(restorer.reader.batch(entry.parts[-1])) or bool(mark)
        else:
            for part in entry.parts:
                absent, changed = restorer.compare(restorer.reader.batch(part))
                missing, different = missing + absent, different + changed
                yield Progress(f"comparing {show(entry.key)}")
        deleted = newest.deletes and not newest.in_doubt
        if not missing and not different:
            yield Tally(present_keys=1)
        elif kind in ("string", "stream"):
            reason = "it has another value now" if kind == "string" else "a stream takes no entries before those it has"
            yield self._conflict(entry, reason, mergeable=False)
        elif deleted and not self.merge:
            yield self._conflict(entry, "it exists again, with other contents", mergeable=True)
        elif missing:
            yield _step(restorer, restorer.gradual(entry, mark, length), None if kind == "list" else missing)
        else:
            message = f"kept the server's newer value of {count(different, 'archived element')}"
            yield Finding("newer-data", "warning", show(entry.key), message)

    def _conflict(self, entry: Entry, reason: str, *, mergeable: bool) -> Finding:
        cure = "--merge adds what it lacks, and " * mergeable + "--db or another server takes it as it was"
        return Finding("conflict", "critical", show(entry.key), f"not restored: {reason}; {cure}")


def _step(restorer: Restorer, work: Gradual, missing: int | None = None) -> Step[Work]:
    entry, mark = work.entry, work.mark
    if missing is None:
        missing = sum(part.elements for part in entry.parts if part.number > mark.floor) - mark.position
    return Step((restorer, work), restored(entry.key, entry.parts[0].type, work.before, (work.before or 0) + missing))
