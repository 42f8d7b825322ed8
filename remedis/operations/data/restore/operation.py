"""The options of `restore`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from remedis.archive.reader import RunPart, open_for_reading
from remedis.core.destinations import check_destination
from remedis.core.errors import UsageError
from remedis.core.globs import compile_glob, compile_globs
from remedis.core.options import Count, File, Folder, Glob, Name, Repeated, Text, flag
from remedis.core.results import Finding, Result
from remedis.core.text import did_you_mean
from remedis.framework.context import ApplyContext, PlanContext, Run
from remedis.framework.events import Bookkeeping, CsvFile, Event, Step
from remedis.framework.operation import Behaviour, Impact
from remedis.inventory.host import Host
from remedis.operations.data.restore import from_archive
from remedis.operations.data.restore.findings import open_finding_list
from remedis.operations.data.restore.from_archive import ArchivePlan, RestoreStep
from remedis.operations.data.restore.from_dumps import DumpPlan, candidates, choose_backup, dumps_of, fingerprints
from remedis.operations.data.restore.journal import create_journal
from remedis.toolkit.keys.dumps.manifest import Manifest
from remedis.toolkit.keys.dumps.source import open_dump
from remedis.toolkit.keys.operation import DatabaseOperation, left_alone
from remedis.toolkit.keys.removal.archiving import ARCHIVE_TURN, prepare_archive
from remedis.toolkit.keys.selection.choice import Exclusion
from remedis.toolkit.keys.transfer.flushes import FlushWatch
from remedis.toolkit.keys.transfer.sink import SinkOptions, summary
from remedis.toolkit.keys.transfer.writes import Write

# With --run the goal is to take that run back, so whatever is left out is a failure.
_LEFT_UNDONE = {"changed-since", "expired", "newer-data", "older-version", "stream-state-lost", "field-ttls-lost"}
_STARTED_OVER = (
    "the restore started over after a fault. A key that the application had removed meanwhile, "
    "such as an emptied queue, may have come back twice"
)


class _WritingPlans(set[int]):
    """The numbers of a job's plans that had something to write."""


class Restore(DatabaseOperation[RestoreStep]):
    """Put keys back from an archive, a dump or a backup, into any server or cluster.

    Trimmed elements rejoin their key, and a value that is there now always stays. A key that exists
    with other contents is reported and left alone, unless you add --replace or --merge.
    """

    impact: ClassVar[Impact] = Impact.REMOVES
    takes_keys_from_plan: ClassVar[bool] = True
    no_undo: ClassVar[str] = "what it put back cannot be told from the application's data; use trim or delete"
    example: ClassVar[str] = "remedis restore --rdb dump.rdb --match 'cart:*' --limit cache-a"

    archive: File | None = Field(
        None, description="The archive to read. With --rdb or --backup: the file that saves what --replace overwrites."
    )
    rdb: Repeated[File] = Field((), description="A dump to read. Repeatable, as for the shards of a cluster.")
    backup: Folder | None = Field(None, description="A backup to read, or the folder that `backup` keeps them in.")
    db: Count | None = Field(None, description="Restore into this database (default: the one each key came from).")
    from_db: Count | None = Field(None, description="Only the keys that came from this database.")
    match: Glob | None = Field(None, description="Only the keys that match this pattern.")
    key: Repeated[Name] = Field((), description="Only this key, taken literally even if it holds *. Repeatable.")
    exclude: Repeated[Exclusion] = Field((), description="Not the keys that match this pattern. Repeatable.")
    source: Text | None = Field(None, description="Restore what came from this host, into the selected one.")
    run: Text | None = Field(None, description="Only what this run saved, and no key that has changed since.")
    replace: bool = Field(False, description="Overwrite keys that exist with other contents.")
    merge: bool = Field(False, description="Add a deleted key's elements to a key that exists again.")
    ignore_ttl: bool = Field(False, description="Restore without TTLs, also keys whose time has passed.")
    unfinished: bool = Field(False, description="Accept an archive whose run was killed, or that was cut short.")
    allow_stall: bool = Field(False, description="Also restore strings and elements that are too big to go gently.")
    csv: File | None = Field(None, description="Write every conflict and other finding here, however many there are.")

    @field_validator("db", "from_db", mode="before")
    @classmethod
    def _is_one_database(cls, given: object) -> object:
        """Return the value as it is, but raise ValueError for `all`, which other tasks take and this one does not."""
        if given == "all":
            raise ValueError("takes the number of one database; leave it out to restore all")
        return given

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        """Raise ValueError if none of --archive, --rdb and --backup is given, or the flags do not go together.

        Examples are --replace with --merge, --key with --match, and a dump with a flag for archives, such as --run.
        """
        if not (self.archive or self._reads_dumps):
            raise ValueError("name what to restore from: --archive FILE, --rdb FILE or --backup DIR")
        if "key" in self.model_fields_set and not self.key:
            raise ValueError("--key is an empty list, which would restore every key")
        for one, other in (("rdb", "backup"), ("replace", "merge"), ("key", "match")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"give {flag(one)} or {flag(other)}, not both")
        if self._reads_dumps and (
            given := [name for name in ("source", "run", "merge", "unfinished") if getattr(self, name)]
        ):
            raise ValueError(f"{flag(given[0])} is for restoring from an archive, and not from a dump")
        if self._reads_dumps and self.archive and not self.replace:
            raise ValueError("with a dump, --archive saves what --replace overwrites; add --replace, or leave it out")
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The scope and the impact. It counts as removing, except for a restore from dumps without --replace."""
        impact = Impact.CHANGES if self._reads_dumps and not self.replace else Impact.REMOVES
        # A needless second pass would put back what the application has taken since the first, such as a queue's jobs.
        return Behaviour(self.scope, impact, names_its_keys=True)

    @property
    def depends_on_selection(self) -> bool:
        """Whether the result depends on which other hosts are selected. That is so unless --rdb or --source is given.

        Keys go back to their own keyspace, and only a keyspace that is selected alone takes those of another.
        """
        return not (self.rdb or self.source)

    @property
    def only(self) -> RunPart | None:
        """The part of the archive that --run chooses: a run, or some of its sections. It is None without --run."""
        return RunPart.parse(self.run) if self.run else None

    @property
    def sink_options(self) -> SinkOptions:
        """The options for the KeyspaceSink that writes the keys, from --replace, --ignore-ttl and the other flags."""
        return SinkOptions(
            "restore",
            "restored",
            replace=self.replace,
            archive=self.archive if self._reads_dumps else None,
            allow_stall=self.allow_stall,
            keep_ttls=not self.ignore_ttl,
            ttls_may_be_extended=not self.replace,
        )

    @property
    def _reads_dumps(self) -> bool:
        """Whether the source is --rdb or --backup, and not an archive."""
        return bool(self.rdb or self.backup)

    def name_filter(self) -> Callable[[bytes], object] | None:
        """Return a function that tells whether --key, --match and --exclude choose a key, or None if none is given."""
        chooses = set(self.key).__contains__ if self.key else self.match and compile_glob(self.match).fullmatch
        if not self.exclude:
            return chooses or None
        excludes = compile_globs(self.exclude).fullmatch
        return lambda key: (not chooses or chooses(key)) and not excludes(key)

    def released_options_for(self, host: Host) -> dict[str, Any] | None:
        """Return the options with --run as a bare run id, as earlier releases saved it. Without --run, return None."""
        return {**self.options_for(host), "run": self.only.run_id} if self.only else None

    def turn_name(self, host: Host) -> str:
        """Return the name of the lock that restores share with archiving runs, so that a list's batches do not mix."""
        return ARCHIVE_TURN

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if the dumps, the backup, the archive or the --csv file cannot be used."""
        if self.csv and self.archive and self.csv.resolve() == self.archive.resolve():
            raise UsageError("--csv and --archive must name different files")
        check_destination("--csv", self.csv)
        for path in self.rdb:
            run.opened(open_dump, path)
        # Of several keyspaces' backups, only the servers can tell which is needed. Each job checks its own.
        if self.backup and not run.bound and len(found := run.shared(candidates, self.backup)) == 1:
            dumps_of(run, found[0].folder)
        if self._reads_dumps:
            prepare_archive(run, self.archive, for_replaced=True)
        elif self.archive:
            self._check_archive(run, self.archive)

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return the fingerprints of the --rdb files, or the chosen backup's folder and start time, or else None.

        A saved plan keeps this, so that a dump or a backup that is made meanwhile does not take its place.
        `earlier` is not used.
        """
        if self.rdb:
            return fingerprints(self.rdb)
        if not (self.backup and (folder := choose_backup(self.backup, context))):
            return None
        return {"backup": str(folder.absolute()), "started": Manifest.read(folder).started}

    def plan(self, context: PlanContext) -> Iterator[Step[RestoreStep] | Event]:
        """Yield the steps that restore the keys of the archive, or of the dumps.

        Warn if a new plan starts over after an earlier one has begun to write.
        Yield a critical finding if the keyspace is flushed meanwhile. With --csv, store every finding.
        """
        if self.archive and not self._reads_dumps:
            yield Bookkeeping(lambda _: create_journal(context.run.state))
            events = ArchivePlan(self).events(self.archive, context)
        else:
            events = DumpPlan(self, context).events()
        writing = context.job.kept(_WritingPlans)
        flushes = context.job.kept(FlushWatch)
        for event in chain(flushes.look(context), events, flushes.look(context)):
            if isinstance(event, Step) and not context.run.check and context.job.plans not in writing:
                if writing:
                    yield self.judged(Finding("started-over", "warning", context.host.name, _STARTED_OVER), context)
                writing.add(context.job.plans)
            yield self.judged(event, context) if isinstance(event, Finding) else event

    def apply(self, work: RestoreStep, context: ApplyContext) -> Iterator[Event]:
        """Write one step's keys, and yield its progress and its findings."""
        for event in work.run() if isinstance(work, Write) else from_archive.apply(work, context):
            yield self.judged(event, context) if isinstance(event, Finding) else event

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return what was restored, where the keys that a dump replaced are saved, and what was left alone."""
        said = summary(counts, check, "restore", "restored")
        if self._reads_dumps and self.archive and counts["replaced_keys"] and not check:
            said += f"; the old contents are in {self.archive}"
        return said + left_alone(counts)

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[CsvFile]:
        """Yield the CSV file of all hosts' findings, if --csv is given."""
        if self.csv:
            yield run.opened(open_finding_list).as_csv(self.csv)

    def judged(self, finding: Finding, context: PlanContext) -> Finding:
        """Return the finding, and with --csv also store it.

        With --run, a finding that something is not restored is made critical, since that run is then not undone.
        """
        if self.run and finding.code in _LEFT_UNDONE:
            finding = replace(finding, severity="critical")
        if self.csv:
            context.run.opened(open_finding_list).add(context.host.name, context.database, finding)
        return finding

    def _check_archive(self, run: Run, path: Path) -> None:
        """Raise UsageError if the archive holds nothing of --source or --run, or is cut short without --unfinished."""
        reader = run.opened(open_for_reading, path)
        if not reader.finished and not self.unfinished:
            raise UsageError(
                f"{path} has no end: it was cut short, or the run that wrote it was killed. "
                "Repeat that run to finish it, or add --unfinished to restore what it holds."
            )
        if self.source and self.source not in reader.sources:
            raise UsageError(f"{path} holds nothing from {self.source}.{did_you_mean(self.source, reader.sources)}")
        if self.only and not reader.sources_of(self.only):
            raise UsageError(f"{path} holds nothing of run {self.run}. `remedis history` has the whole ids.")
        if self.source and self.source not in reader.sources_of(self.only):
            raise UsageError(f"{path} holds nothing that run {self.run} saved from {self.source}")
