"""The second keyspace of a task that works on two: what --to names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from remedis.core.errors import Failure, NoSuchDatabase, TransientError, UsageError
from remedis.core.options import Count, Metavar, Text
from remedis.core.results import Finding
from remedis.core.text import count, did_you_mean
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Work
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import Host
from remedis.inventory.urls import host_from_url, url_without_password
from remedis.keyspace.members import Member, identify, service_hosts
from remedis.toolkit.keys.operation import KeyOperation
from remedis.toolkit.keys.selection.sources import source_of

TARGET_OF_COPY = "copy --to"  # the task of an undo record that is about a target


class TwoKeyspaces(KeyOperation[Work]):
    """Works on chosen keys of the selected keyspace, the source, and on those of the same names in a target."""

    to: Annotated[Text, Metavar("HOST")] = Field(
        description="The target: a host of the inventory, or a URL. It stands for its whole keyspace."
    )
    to_db: Count | None = Field(
        None, description="The target's database (default: the one in its URL, else the source's)."
    )

    def as_given(self) -> dict[str, Any]:
        """Return the options as they were given, without the password in the URL of --to."""
        given = super().as_given()
        return given | {"to": url_without_password(_from_url(self.to))} if "://" in self.to else given

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError also if --to or --to-db cannot be used, or if a source is its own target."""
        super().prepare(run, hosts)
        assert run.fleet
        target = self.target_host(run.fleet)
        _ = target.endpoint, target.sentinel_service, target.protected
        if self.to_db is not None and target.db not in (None, self.to_db):
            raise UsageError(f"--to-db says {self.to_db}, but the URL in --to says {target.db}")
        if self.db == "all" and (self.to_db is not None or target.db is not None):
            raise UsageError("--db all cannot go into one database; leave out the target's")
        for host in hosts:
            if host.name == target.name and self.target_db(target, self.database(host)) == self.database(host):
                cure = "choose the source with --limit" if len(hosts) > 1 else "name another with --to, or use --to-db"
                raise UsageError(f"{host.name} is both a source and the target; {cure}")

    def target_host(self, fleet: Fleet) -> Host:
        """Return the host that --to names. Raise UsageError unless that is a URL or a host of the inventory."""
        if "://" in self.to:
            return _from_url(self.to)
        if self.to not in fleet.names:
            hint = " Name one of its hosts." if self.to in fleet.groups else did_you_mean(self.to, fleet.names)
            # Not repeated, since a URL without its scheme may hold a password.
            raise UsageError(f"--to is neither a host of the inventory nor a URL such as redis://host:6379.{hint}")
        return fleet.host(self.to)

    def target_db(self, target: Host, source_db: int) -> int:
        """Return the target's database: that of --to-db, else of its URL, else the source's number."""
        return next(db for db in (self.to_db, target.db, source_db) if db is not None)

    def target(self, job: PlanContext, source_db: int, purpose: str = "") -> PlanContext:
        """Return a context for the target of a source's database. Raise Failure if both are the same database.

        Each `purpose` has connections of its own.
        """
        host = self.target_host(job.fleet)
        target = job.job.kept(Sides).open(job, f"--to {host.name}", host, self.target_db(host, source_db), purpose)
        if target.db == source_db and _share_a_primary(job, target):
            raise Failure(f"{host.name} is the same keyspace as the source; name another with --to, or use --to-db")
        return target

    def require_databases(self, job: PlanContext) -> None:
        """Raise Failure, before any write, if the target has no place for each database of --db all or --keys-from."""
        if self.keys_from:
            databases = source_of([self], job).databases()
        else:
            databases = list(job.keyspace.databases()) if self.db == "all" else []
        host = self.target_host(job.fleet)
        if len({self.target_db(host, db) for db in databases}) < len(databases):
            raise Failure(
                f"--keys-from has keys in db {', '.join(map(str, databases))}, which cannot go into one database. "
                "Leave out the target's, or take one at a time with --db"
            )
        if not (highest := max(databases, default=0)):
            return
        try:
            self.target(job, highest)
        except NoSuchDatabase:
            raise Failure(
                f"the source has keys in db {highest}, which the target {host.name} lacks. "
                "Take one database at a time with --db, and choose its place with --to-db"
            ) from None

    def databases_left_out(self, job: PlanContext, target: PlanContext, *, of_both: bool = False) -> list[Finding]:
        """Return a warning if --match covers only database 0, since none was chosen, and other databases hold keys.

        With `of_both`, the target's other databases count too, unless one of them was chosen.
        """
        if not self.match or self.keys_from or self.db is not None or job.host.db is not None:
            return []
        involved = {0, target.db} if _share_a_primary(job, target) else {0}
        held = job.keyspace.databases()
        others = [f"{db} ({count(keys, 'key')})" for db, keys in held.items() if db not in involved]
        if of_both and self.to_db is None and target.host.db is None:
            theirs = target.keyspace.databases().items()
            others += [f"the target's {db} ({count(keys, 'key')})" for db, keys in theirs if db and db not in held]
        message = (
            f"this covers only db 0. Other databases hold keys: {', '.join(others)}. "
            "Add --db all for those too, or --db 0 to leave them out"
        )
        return [Finding("other-databases", "warning", job.host.name, message)] if others else []


def _share_a_primary(*sides: PlanContext) -> bool:
    """Return whether all these sides have a primary process in common."""
    run_ids = (
        {primary.link.run_id or primary.endpoint.identity for primary in side.keyspace.primaries} for side in sides
    )
    return bool(set.intersection(*run_ids))


def _from_url(url: str) -> Host:
    """Return the host for a URL. Raise UsageError, in terms of --to, for a bad one."""
    try:
        return host_from_url(url)
    except UsageError as error:
        raise UsageError(str(error).replace("--url", "--to")) from None


def for_reading(job: PlanContext) -> PlanContext:
    """Return a job's context without redis_protect, which is about changing keys and not about reading them."""
    _ = job.keyspace  # so that the two share it
    reading = copy(job)
    reading.protected = None
    return reading


class Sides:
    """The keyspaces that a job has opened beside the runner's. The runner finds only its own again after a fault."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int, str], PlanContext] = {}
        self._targets: list[PlanContext] = []  # one for each other keyspace
        self._fingerprints: dict[tuple[str, int, str], object] = {}  # as `refresh` has last reported them
        self._is_stale = False

    def open(self, job: PlanContext, name: str, host: Host, db: int, purpose: str = "") -> PlanContext:
        """Return a context for database `db` of the host's keyspace. The first call connects, or raises Failure.

        `name` identifies the keyspace, here and in errors. Each `purpose` has connections of its own.
        """
        if (name, db, purpose) not in self._open:
            if known := next((side for (other, *_), side in self._open.items() if other == name), None):
                self._open[name, db, purpose] = another_context(known, db)
            else:
                try:
                    self._open[name, db, purpose] = _context_of(job, host, db)
                except Failure as failure:  # a wrong address is not worth waiting for
                    raise Failure(f"{name}: {str(failure).replace('with --db', 'with --to-db')}") from None
                self._targets.append(self._open[name, db, purpose])
        return self._open[name, db, purpose]

    def source(self, job: PlanContext, db: int, purpose: str) -> PlanContext:
        """Return a context for the job's own keyspace, with separate connections for this database and purpose.

        The first call for that database and purpose connects. Later calls return the same context.
        """
        if ("", db, purpose) not in self._open:
            self._open["", db, purpose] = another_context(job, db)
        return self._open["", db, purpose]

    def refresh(self) -> bool:
        """Read each open keyspace's topology again, and return whether any has changed.

        If so, keys may have moved, or writes may have been lost.
        Raise TransientError while Sentinel is replacing a target's primary. The next call then reports the change.
        """
        for place, side in self._open.items():
            self._fingerprints.setdefault(place, side.keyspace.router.fingerprint)
            side.keyspace.router.refresh()
        for target in self._targets:
            target.job.require_primary(target)
        before = self._fingerprints
        self._fingerprints = {place: side.keyspace.router.fingerprint for place, side in self._open.items()}
        self._is_stale = False
        return before != self._fingerprints

    @contextmanager
    def recovering(self) -> Iterator[bool]:
        """Run a block, after reading the topologies again if the previous such block raised TransientError.

        The value of the `with` is True if that has shown a changed topology.
        """
        try:
            yield self._is_stale and self.refresh()
        except TransientError:
            self._is_stale = True
            raise


def another_context(known: PlanContext, db: int) -> PlanContext:
    """Return a context for database `db` of the same keyspace, with connections of its own.

    It connects by way of the current primary, since the server that was reached first may be gone.
    """
    primary = known.keyspace.topology.shards[0].primary
    with known.session.connect_briefly(primary.endpoint) as server:
        member = replace(identify(primary, server), sentinels=known.keyspace.sentinels)
    context = _context(known, known.host, member, db)
    context.protected = known.protected
    return context


def _context_of(job: PlanContext, host: Host, db: int) -> PlanContext:
    """Connect to a host, or to a server that its Sentinel names, and return a context for that keyspace."""
    sentinels = [host] if host.sentinel_service else []
    first = service_hosts(host, job.session, job.fleet)[0] if sentinels else host
    with job.session.connect_briefly(first.endpoint) as server:
        member = replace(identify(first, server), sentinels=sentinels)
    return _context(job, host, member, db)


def _context(job: PlanContext, host: Host, member: Member, db: int) -> PlanContext:
    """Return a context within this job for database `db` of the keyspace that the server `member` belongs to.

    `host` is the host that stands for that keyspace. It connects at once, and so raises if the database is missing.
    """
    context = PlanContext(job.run, job.fleet, job.session, host, [member], job.selected, Scope.KEYSPACE, db)
    context.job = job.job
    context.report = job.report
    _ = context.keyspace  # so that a missing database shows now
    return context
