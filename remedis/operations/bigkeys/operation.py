import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import BinaryIO, ClassVar, Self

from pydantic import Field, model_validator

from remedis.errors import Failure, UsageError
from remedis.fleet.host import Host
from remedis.operations import notices
from remedis.operations.base import Operation, Run, Scope, Target
from remedis.operations.bigkeys import history, snapshot
from remedis.operations.bigkeys.census import BigKey, Census, open_census
from remedis.operations.bigkeys.live import LiveScan, healthy_replica
from remedis.operations.bigkeys.owners import open_owners
from remedis.operations.bigkeys.report import Reporter
from remedis.operations.events import Delivery, Event, Progress, Summary, Tally
from remedis.operations.families import Families
from remedis.operations.reports import check_destination
from remedis.options import Count, File, Repeated, Size, Url, as_typed
from remedis.results import Finding, Result, Table
from remedis.text import count
from remedis.units import format_size


class Bigkeys(Operation[None]):
    """Find big keys and families of keys, on running servers or in a dump file.

    A live scan covers every database, reads from a replica where there is a healthy one, and changes
    nothing. The exit code is 3 if a key reaches --critical.
    """

    scope: ClassVar[Scope] = Scope.SHARD
    example: ClassVar[str] = "remedis bigkeys --owners owners.txt --html report.html"
    rechecks: ClassVar[bool] = False

    rdb: File | None = Field(None, description="Read this dump file, and no server.")
    snapshot: bool = Field(False, description="Fetch a fresh dump from a replica and read that.")
    allow_fork: bool = Field(False, description="With --snapshot: use the primary where it has no healthy replica.")
    min_size: Size = Field(as_typed("1mb"), description="List keys from this size up.")
    top: Count = Field(20, description="How many keys and families to show. The CSV has them all.")
    warn: Size = Field(as_typed("5mb"), description="A key of this size is a warning.")
    critical: Size = Field(as_typed("10mb"), description="A key of this size is critical.")
    owners: File | None = Field(None, description="A file that maps key patterns to teams.")
    csv: File | None = Field(None, description="Write the keys here, in rdbtools' columns.")
    html: File | None = Field(None, description="Write a self-contained page here.")
    notify: Repeated[Url] = Field((), repr=False, description=notices.HELP)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.rdb and self.snapshot:
            raise ValueError("give --rdb or --snapshot, not both")
        if self.allow_fork and not self.snapshot:
            raise ValueError("--allow-fork goes with --snapshot")
        if {"warn", "critical"} <= self.model_fields_set and self.warn > self.critical:
            raise ValueError("--warn must not be above --critical")
        files = [path.resolve() for path in (self.rdb, self.owners, self.csv, self.html) if path]
        if len(set(files)) < len(files):
            raise ValueError("--rdb, --owners, --csv and --html must name different files")
        return self

    @property
    def reach(self) -> Scope:
        return Scope.LOCAL if self.rdb else Scope.SHARD

    @property
    def reports(self) -> bool:
        return True

    @property
    def _floor(self) -> int:
        return min(self.min_size, self.warn, self.critical)

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        run.shared(open_owners, self.owners)
        check_destination("--csv", self.csv)
        check_destination("--html", self.html)
        notices.check_urls(self.notify)

    def plan(self, target: Target) -> Iterator[Event]:
        census, reporter = target.run.shared(open_census), self._reporter(target.run)
        name = str(self.rdb) if self.rdb else target.host.name
        source = self.rdb.resolve() if self.rdb else target.keyspace
        census.start(name, {} if self.rdb else target.host.selector)
        if self.rdb:
            try:
                file = self.rdb.open("rb")
            except OSError as error:
                raise UsageError(f"cannot read {self.rdb}: {error.strerror}") from None
            with file:
                families = yield from self._read_dump(file, name, census)
            origin = ""
        elif found := (yield from self._read_server(target, census)):
            families, origin = found
        else:
            return
        census.families[name], census.earlier[name] = families, history.recall(target.run.state, source)
        largest = families.largest()
        if not target.run.check:
            sizes = [(key.db, key.key, key.size) for key in census.largest(0, name, history.REMEMBERED)]
            sizes += [(history.FAMILY, pattern, family.size) for pattern, family in largest]
            history.remember(target.run.state, source, sizes)
        keys, size = sum(family.keys for _, family in largest), sum(family.size for _, family in largest)
        yield Tally(keys=keys, bytes=size, big_keys=(big := census.count(self.min_size, name)))
        yield from reporter.findings(name)
        yield reporter.key_table(self.top, name)
        yield Summary(
            f"{count(keys, 'key')} in {format_size(size)}, {big:,} of {format_size(self.min_size)} or more{origin}"
        )

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        return "would fetch a dump" if check and self.snapshot else ""

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Delivery]:
        reporter = self._reporter(run)
        scanned = bool(reporter.census.families)
        if scanned:
            yield reporter.key_table(self.top)
            yield reporter.family_table(self.top)
        if run.check:
            return
        if self.csv and scanned:
            yield reporter.csv(self.csv)
        if self.html and scanned:
            yield reporter.html(self.html, self.top, results)
        if self.notify:
            yield reporter.notice(self.notify, self.top, results)

    def _reporter(self, run: Run) -> Reporter:
        census, owners = run.shared(open_census), run.shared(open_owners, self.owners)
        return Reporter(census, owners, self.min_size, min(self.warn, self.critical), self.critical)

    def _read_server(self, target: Target, census: Census) -> Generator[Event, None, tuple[Families, str] | None]:
        (shard,) = target.keyspace.layout.shards
        replica = healthy_replica(target, shard)
        host, origin = replica or shard.primary, f", read from {replica.name}" if replica else ""
        if not self.snapshot:
            scan = LiveScan(target, host, census, self._floor, on_replica=bool(replica))
            yield from scan.run()
            return scan.families, origin
        if not replica and not self.allow_fork:
            raise Failure(
                "there is no healthy replica, and a dump makes the primary fork. Scan it live, or add --allow-fork."
            )
        server = target.session.connect(host.endpoint)
        yield from snapshot.announce(target, host, server)
        if target.run.check:
            return None
        with tempfile.TemporaryFile(dir=target.run.state.folder) as file:
            yield from snapshot.fetch(server, file)
            return (yield from self._read_dump(file, target.host.name, census)), origin

    def _read_dump(self, file: BinaryIO, name: str, census: Census) -> Generator[Event, None, Families]:
        from remedis.rdb.dump import Dump

        dump, families = Dump(file, name), Families()
        for page in dump.pages(self._floor):
            families.add(page.names, page.sizes, page.with_ttl)
            now, found = dump.saved_at_ms, []
            for key in page.big:
                value, expires_at = key.value, key.expires_at
                ttl = (expires_at - now) / 1000 if expires_at is not None and now else None
                what = value.type, value.encoding, value.size, value.elements, value.largest
                found.append(BigKey(name, key.db, key.name, *what, expires_at, ttl))
            census.add(found)
            yield Progress("reading the dump", dump.position, dump.size, "bytes")
        if dump.warnings:
            yield Finding("dump", "warning", name, "; ".join(dump.warnings))
        return families
