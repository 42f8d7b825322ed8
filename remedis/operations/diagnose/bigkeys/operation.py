"""The options and the plan of `bigkeys`."""

import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO, ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.destinations import check_destination
from remedis.core.errors import Failure, UsageError
from remedis.core.options import Count, File, Period, Repeated, Size, Url, as_typed
from remedis.core.results import Finding, Result, Table
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Bookkeeping, Delivery, Event, Progress, Step, Summary, Tally
from remedis.framework.operation import Behaviour, Impact, Operation
from remedis.framework.views import Layout, Sheet
from remedis.inventory.host import Host
from remedis.operations.diagnose.bigkeys import history
from remedis.operations.diagnose.bigkeys.forecast import forecast_table
from remedis.operations.diagnose.bigkeys.index import BigKey, BigKeyIndex, open_index
from remedis.operations.diagnose.bigkeys.live import LiveScan
from remedis.operations.diagnose.bigkeys.owners import open_owners
from remedis.operations.diagnose.bigkeys.report import Reporter
from remedis.server.memory import Memory
from remedis.toolkit.advice import notices
from remedis.toolkit.groups.replicas import healthy_replica
from remedis.toolkit.keys.dumps import snapshot
from remedis.toolkit.keys.dumps.snapshot import Download
from remedis.toolkit.keys.families import Families
from remedis.toolkit.keys.selection.choice import Databases, KeyFilters

if TYPE_CHECKING:
    from remedis.rdb.dump import DumpPage


class Bigkeys(Operation[Download], KeyFilters):
    """Find big keys and families of keys, on running servers or in a dump file.

    A live scan covers every database, reads from a replica where there is a healthy one, and changes
    nothing. The exit code is 3 if a key reaches --critical.
    """

    scope: ClassVar[Scope] = Scope.SHARD
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis bigkeys --owners owners.txt --html report.html"

    rdb: File | None = Field(None, description="Read this dump file, and no server.")
    snapshot: bool = Field(False, description="Fetch a fresh dump from a replica and read that.")
    allow_fork: bool = Field(False, description="With --snapshot: use the primary where it has no healthy replica.")
    db: Databases | None = Field(None, description="Only this database (default: all).")
    min_size: Size = Field(as_typed("1mb"), description="List keys from this size up.")
    top: Count = Field(20, description="How many keys and families to show. The CSV has them all.")
    warn: Size = Field(as_typed("5mb"), description="A key of this size is a warning.")
    critical: Size = Field(as_typed("10mb"), description="A key of this size is critical.")
    since: Period | None = Field(
        None, description="Show growth against the oldest report within this time (default: the last report)."
    )
    owners: File | None = Field(None, description="A file that maps key patterns to teams.")
    csv: File | None = Field(None, description="Write the keys here, in rdbtools' columns.")
    html: File | None = Field(None, description="Write a self-contained page here.")
    notify: Repeated[Url] = Field((), repr=False, description=notices.HELP)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Raise ValueError for options that do not go together, or that name the same file."""
        if self.rdb and self.snapshot:
            raise ValueError("give --rdb or --snapshot, not both")
        if self.type and (self.rdb or self.snapshot):
            raise ValueError("--type needs a live scan; the CSV of a dump has a column for the type")
        if self.allow_fork and not self.snapshot:
            raise ValueError("--allow-fork goes with --snapshot")
        if {"warn", "critical"} <= self.model_fields_set and self.warn > self.critical:
            raise ValueError("--warn must not be above --critical")
        files = [path.resolve() for path in (self.rdb, self.owners, self.csv, self.html) if path]
        if len(set(files)) < len(files):
            raise ValueError("--rdb, --owners, --csv and --html must name different files")
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. With --rdb the scope is local, since it needs no server."""
        return Behaviour(Scope.LOCAL if self.rdb else self.scope, self.impact)

    @property
    def _floor(self) -> int:
        """The smallest size at which a key is listed or warned of: the least of --min-size, --warn and --critical."""
        return min(self.min_size, self.warn, self.critical)

    @property
    def _is_filtered(self) -> bool:
        """Whether an option leaves some keys out of the report."""
        return bool(self.match or self.exclude or self.type or self.no_ttl or isinstance(self.db, int))

    def covers(self, db: int) -> bool:
        """Return whether --db includes this database."""
        return self.db in (None, "all", db)

    def output_layout(self, check: bool) -> Layout:
        """Return OVERVIEW: each host shows only a failure, and the run ends with one report on all hosts."""
        return Layout.OVERVIEW

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Read --owners, and refuse a bad --csv, --html or --notify before any scan.

        Except in a check, it also creates the state folder if that is missing.
        """
        run.opened(open_owners, self.owners)
        check_destination("--csv", self.csv)
        check_destination("--html", self.html)
        notices.check_urls(self.notify)
        if not run.check:
            run.state.prepare()

    def plan(self, context: PlanContext) -> Iterator[Step[Download] | Event]:
        """Measure the keys of the keyspace, of a snapshot or of a dump, and add the big ones to the run's index.

        The index also gets the host's families, total size, memory and earlier report, for `conclude`.
        Yield the counts, the findings and a table of the biggest keys. Unless a filter leaves keys out, store the
        sizes, to show growth next time. Raise UsageError if the file of --rdb cannot be opened.
        """
        index = context.run.opened(open_index)
        reporter = self._reporter(context.run)
        name = str(self.rdb) if self.rdb else context.host.name
        source = self.rdb.resolve() if self.rdb else context.keyspace
        index.start(name, {} if self.rdb else context.host.selector)
        if self.rdb:
            try:
                file = self.rdb.open("rb")
            except OSError as error:
                raise UsageError(f"cannot read {self.rdb}: {error.strerror}") from None
            with file:
                families = yield from self._read_dump(file, name, index)
            origin = ""
        elif found := (yield from self._read_server(context, index)):
            families, origin = found
        else:
            return
        index.families[name] = families
        index.earlier[name] = None
        if not self._is_filtered:  # a part of the keys says nothing about growth
            index.earlier[name] = history.recall(context.run.state, source, self.since)
        largest = families.largest()
        keys, size = sum(family.keys for _, family in largest), sum(family.size for _, family in largest)
        index.totals[name] = size
        if not self.rdb:
            index.memory[name] = Memory.of(context.keyspace.primaries[0])
        if not self._is_filtered:
            sizes = {(key.db, key.key): key.size for key in index.largest(0, name, history.REMEMBERED)}
            sizes |= {(history.FAMILY, pattern): family.size for pattern, family in largest}
            sizes |= {(history.OWNER, owner.encode()): share.size for owner, share in reporter.shares(name).items()}
            yield Bookkeeping(lambda _: history.remember(context.run.state, source, size, sizes))
        yield Tally(keys=keys, bytes=size, big_keys=(big := index.count(self.min_size, name)))
        yield from reporter.findings(name)
        yield reporter.key_table(self.top, name)
        yield Summary(
            f"{count(keys, 'key')} in {format_size(size)}, {big:,} of {format_size(self.min_size)} or more{origin}"
        )

    def apply(self, work: Download, context: ApplyContext) -> Iterator[Event]:
        """Fetch a server's dump into a file."""
        return snapshot.fetch(context.writable(work.server), work.file)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return "would fetch a dump" for a check with --snapshot, and else '', since `plan` yields the summary."""
        return "would fetch a dump" if check and self.snapshot else ""

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Sheet | Delivery]:
        """Yield the tables and the sheet about all hosts, and the files and notices that were asked for.

        With --check, there are no files and no notices.
        """
        reporter = self._reporter(run)
        scanned = bool(reporter.index.families)
        if scanned:
            yield reporter.key_table(self.top)
            yield reporter.family_table(self.top)
            yield reporter.owner_table()
            yield forecast_table(reporter.index)
        yield reporter.sheet(self.top, results)
        if run.check:
            return
        if self.csv and scanned:
            yield reporter.csv(self.csv)
        if self.html and scanned:
            yield reporter.html(self.html, self.top, results)
        if self.notify:
            yield reporter.notice(self.notify, self.top, results)

    def _reporter(self, run: Run) -> Reporter:
        """Return a Reporter on the run's index of big keys."""
        index, owners = run.opened(open_index), run.opened(open_owners, self.owners)
        return Reporter(index, owners, self.min_size, min(self.warn, self.critical), self.critical, self.since)

    def _read_server(
        self, context: PlanContext, index: BigKeyIndex
    ) -> Generator[Step[Download] | Event, None, tuple[Families, str] | None]:
        """Read one shard's keys into the index, from a healthy replica if it has one: by a scan, or by --snapshot.

        Return (their families, ", read from REPLICA" or ''), or None in a check with --snapshot, which fetches nothing.
        --snapshot yields its cost and its step. It raises Failure if it has neither a replica nor --allow-fork.
        """
        (shard,) = context.keyspace.topology.shards
        replica = healthy_replica(context, shard)
        host = replica or shard.primary
        origin = f", read from {replica.name}" if replica else ""
        if not self.snapshot:
            scan = LiveScan(context, host, index, self._floor, on_replica=bool(replica))
            yield from scan.run(self, self.covers)
            return scan.families, origin
        if not replica and not self.allow_fork:
            raise Failure(
                "there is no healthy replica, and a dump makes the primary fork. Scan it live, or add --allow-fork."
            )
        server = context.session.connect(host.endpoint)
        yield from snapshot.announce(context, host, server)
        if context.run.check:
            return None
        with tempfile.TemporaryFile(dir=context.run.state.folder) as file:
            yield Step(Download(server, file), idempotent=False)
            return (yield from self._read_dump(file, context.host.name, index)), origin

    def _read_dump(self, file: BinaryIO, name: str, index: BigKeyIndex) -> Generator[Event, None, Families]:
        """Add a dump's big keys to the index, yield progress and warnings, and return its families.

        `name` is the host or the file under which the index lists them. Keys that the filters leave out do not count.
        """
        from remedis.rdb.dump import Dump

        dump = Dump(file, name)
        families = Families()
        for whole_page in dump.pages(self._floor):
            page = self._filtered(whole_page) if self._is_filtered else whole_page
            families.add(page.names, page.sizes, page.with_ttl)
            now = dump.saved_at_ms
            found = []
            for key in page.big:
                value, expires_at = key.value, key.expires_at
                ttl = (expires_at - now) / 1000 if expires_at is not None and now else None
                what = value.type, value.encoding, value.size, value.elements, value.largest
                found.append(BigKey(name, key.db, key.name, *what, expires_at, ttl))
            index.add(found)
            yield Progress("reading the dump", dump.position, dump.size, "bytes")
        if dump.warnings:
            yield Finding("dump", "warning", name, "; ".join(dump.warnings))
        return families

    def _filtered(self, page: "DumpPage") -> "DumpPage":
        """Return a dump's page without the keys that the options leave out."""
        timed = {page.names[index] for index in page.with_ttl}
        kept = set(self.name_filter()(page.names) if self.covers(page.db) else ())
        if self.no_ttl:
            kept -= timed
        names = [name for name in page.names if name in kept]
        sizes = [size for name, size in zip(page.names, page.sizes, strict=True) if name in kept]
        with_ttl = [index for index, name in enumerate(names) if name in timed]
        return replace(
            page, names=names, sizes=sizes, with_ttl=with_ttl, big=[key for key in page.big if key.name in kept]
        )
