"""The `compare` task."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, model_validator

from remedis.core.destinations import check_destination
from remedis.core.errors import NoSuchDatabase, UsageError
from remedis.core.options import File
from remedis.core.results import ColumnKind, Finding, Result, Table
from remedis.core.text import count, show
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import CsvFile, Event, Progress, Step, Tally
from remedis.framework.operation import Impact, PlanAgain
from remedis.inventory.host import Host
from remedis.toolkit.keys.selection.filters import ServerFilters, with_type_and_ttl
from remedis.toolkit.keys.selection.sources import NameSource, source_of
from remedis.toolkit.keys.transfer.comparison import ONLY_IN_TARGET, Comparison
from remedis.toolkit.keys.transfer.destination import Sides, TwoKeyspaces
from remedis.toolkit.keys.transfer.reader import KeyReader

_COLUMNS: dict[str, ColumnKind] = {"key": "text", "db": "count", "what": "prose"}
_MOST_LISTED = 1000


class Compare(TwoKeyspaces[None]):
    """Find the keys that differ between two keyspaces, down to one element. The exit code is 3 if any does.

    It looks in both directions, at values, TTLs and stream groups. A key that is being written is looked at again.
    """

    impact: ClassVar[Impact] = Impact.REPORTS
    takes_keys_from_plan: ClassVar[bool] = False
    example: ClassVar[str] = "remedis compare --limit cache-a --to new-a --match 'cart:*'"

    csv: File | None = Field(None, description="Write every difference here, however many there are.")
    allow_stall: bool = Field(False, description="Also read elements that are too big to go gently.")

    @model_validator(mode="before")
    @classmethod
    def _all_keys_by_default(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Add `--match *` if no option chooses keys."""
        return given if any(map(given.get, ("key", "match", "keys_from"))) else {**given, "match": "*"}

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if --max-keys is given, or the --csv file or the target cannot be used."""
        if self.max_keys is not None:
            raise UsageError("--max-keys bounds changes, and compare makes none")
        check_destination("--csv", self.csv)
        super().prepare(run, hosts)

    def plan(self, context: PlanContext) -> Iterator[Step[None] | Event]:
        """Compare each database with the target, and yield progress, the counts and the differences. It yields no step.

        The differences also replace this host's earlier ones in the run's store, which `conclude` reads. Warn if
        neither side has any of the chosen keys. Raise PlanAgain if the target's servers changed meanwhile.
        """
        found, sides = context.run.opened(_open_differences), context.job.kept(Sides)
        found.clear(context.host.name)
        with sides.recovering():
            target = self.target(context, context.db)
            self.require_databases(context)
            yield from self.databases_left_out(context, target, of_both=True)
            names = source_of([self], context)
            databases = {*names.databases(), *(target.keyspace.databases() if self.db == "all" else ())}
            has_keys = False
            for db in sorted(databases):
                events = (
                    self._compare(context, names) if _try_database(context, db) else self._only_in_target(context, db)
                )
                for event in events:
                    has_keys |= isinstance(event, Tally) and any(event.values())
                    yield event
            if sides.refresh():
                raise PlanAgain("the target keeps moving between servers")
        if not (context.may_read_keys and target.may_read_keys):
            yield context.keys_not_read()
        if not has_keys:
            message = f"has none of the chosen keys, nor has {target.host.name}. Check the pattern and --db"
            yield Finding("nothing-compared", "warning", context.host.name, message)
        yield from found.events(context.host.name, target.host.name)

    def _compare(self, context: PlanContext, names: NameSource) -> Iterator[Event]:
        """Compare the chosen keys of the database in use with the target, and store the differences.

        Yield progress, counts, and findings for keys that are on neither side or could not be compared.
        No scan cursor is saved, because a run that resumed from it could call keys equal without reading them.
        """
        db = context.keyspace.db
        filters = ServerFilters(self, context)
        keep = self.name_filter()
        report = partial(context.run.opened(_open_differences).add, context.host.name, db)
        target = self.target(context, db)
        comparison = Comparison(context, target, report, allow_stall=self.allow_stall)
        scans_target = self.match and not self.keys_from
        for page, _ in names.pages(db):
            if self.key:
                found = {key for side in (context, target) for key in KeyReader(side.keyspace).existing(page.keys)}
                yield from self.missing([key for key in page.keys if key not in found])
            selected = filters.select(keep(page.keys))
            yield from comparison.add(selected.keys + selected.undecided)
            if (self.type or self.no_ttl) and not scans_target:
                yield from comparison.add_unless_of_source(keep(page.keys), self)
            yield Progress("comparing", page.scanned, page.total)
        if scans_target:
            yield from comparison.add_keys_of_target(self)
        yield from comparison.finish()

    def _only_in_target(self, context: PlanContext, db: int) -> Iterator[Event]:
        """Store each chosen key in the target's database `db` as a difference, and yield their count and progress.

        It is for a database that the source cannot have, as when the source is a cluster.
        """
        target = self.target(context, db)
        keep = self.name_filter()
        lookups = target.session.batches(start=64)
        reader = KeyReader(target.keyspace)
        for page, _ in source_of([self], target).pages(db):
            keys = with_type_and_ttl(self, target.keyspace, lookups, sorted(reader.existing(keep(page.keys))))
            for key in keys:
                context.run.opened(_open_differences).add(context.host.name, db, key, ONLY_IN_TARGET)
            yield Tally(keys=len(keys))
            yield Progress("scanning the target", page.scanned, page.total)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many keys were compared, and how many differ, keep changing on both sides, or were not read."""
        said = f"compared {count(counts['keys'], 'key')}: "
        said += f"{counts['different_keys']:,} different" if counts["different_keys"] else "no difference found"
        if not counts["different_keys"] and (counts["unsettled_keys"] or counts["unread_keys"]):
            said += " in those that could be compared"
        endings = {"unsettled_keys": "being written on both sides", "unread_keys": "not read"}
        return said + "".join(f"; {counts[name]:,} {words}" for name, words in endings.items() if counts[name])

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | CsvFile]:
        """Yield a table of the first 1,000 differences of all hosts, and outside a check the --csv file with all."""
        rows = run.opened(_open_differences).rows().fetchmany(_MOST_LISTED)
        yield Table(
            "differences",
            {**_COLUMNS, "host": "text" if len({row[-1] for row in rows}) > 1 else "hidden"},
            rows,
            most_shown=40,
        )
        if self.csv and not run.check:
            yield CsvFile(self.csv, (*_COLUMNS, "host"), run.opened(_open_differences).rows())


def _try_database(context: PlanContext, db: int) -> bool:
    """Switch the source to database `db`, and return True. If it has no such database, stay and return False."""
    before = context.keyspace.db
    try:
        if db != before:
            context.keyspace.use(db)
    except NoSuchDatabase:
        context.keyspace.use(before)
        return False
    return True


class _Differences:
    """The differences that all hosts have found, in a temporary file."""

    def __init__(self, database: sqlite3.Connection) -> None:
        """Create the table in this empty database."""
        self._database = database
        self._lock = threading.Lock()
        database.execute("CREATE TABLE found (key, db, what, host, UNIQUE (host, db, key))")

    def clear(self, host: str) -> None:
        """Forget a host's differences, since its comparison starts again."""
        self._execute("DELETE FROM found WHERE host = ?", host)

    def add(self, host: str, db: int, key: bytes, what: str) -> None:
        """Store one key's difference. `what` describes it in words."""
        self._execute("REPLACE INTO found VALUES (?, ?, ?, ?)", show(key), db, what, host)

    def events(self, host: str, target: str) -> Iterator[Event]:
        """Yield a host's first 1,000 differences as a table, the count of all, and a critical finding if there are any.

        `host` and `target` are the names of the two hosts that were compared.
        """
        ((total,),) = self._execute("SELECT count(*) FROM found WHERE host = ?", host)
        rows = self._execute(
            "SELECT key, db, what FROM found WHERE host = ? ORDER BY db, key LIMIT ?", host, _MOST_LISTED
        )
        yield Table("differences", _COLUMNS, rows)
        yield Tally(different_keys=total)
        if total:
            rest = f"; the table has the first {_MOST_LISTED:,}, and --csv takes all" if total > len(rows) else ""
            yield Finding("different", "critical", host, f"differs from {target} in {count(total, 'key')}{rest}")

    def rows(self) -> sqlite3.Cursor:
        """Return a cursor over all differences as (key, db, description, host), sorted by host, database and key."""
        return self._database.execute("SELECT * FROM found ORDER BY host, db, key")

    def _execute(self, query: str, *values: object) -> list[Any]:
        """Run one query under the lock, and return its rows."""
        with self._lock:
            return self._database.execute(query, values).fetchall()


@contextmanager
def _open_differences() -> Iterator[_Differences]:
    """Open a temporary database for a run's differences."""
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        yield _Differences(database)
