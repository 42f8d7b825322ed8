"""A plan as a list of all that it would change, kept in a temporary file. Once approved, it limits a run."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from remedis.core.errors import Failure
from remedis.core.results import Finding, Result
from remedis.core.secrets import without_secrets
from remedis.core.text import parse_name, show_all

_PAGE = 2000


@dataclass(eq=False)
class PlanSection:
    """What one task, with one set of options, would change on one server or keyspace.

    Its items are keys, or for other tasks a line each, such as a setting with its value.
    """

    task: str
    options: dict[str, Any]
    host: str
    identity: dict[str, Any]
    clock_ms: int  # the server's, for goals such as --older-than
    unread: bool = False  # it was made without a look inside the keys
    problem: str = ""  # why it could not be planned to the end
    goal: Any = None
    # What the check found, and its counts of the keys that it left out.
    findings: list[Finding] = field(default_factory=list)
    seen: dict[str, int] = field(default_factory=dict)
    result: Result | None = None  # of the check that made it
    counts: Counter[int] = field(default_factory=Counter)  # of items, by the number of their rule
    number: int = 0
    used: bool = False


class ItemPage(NamedTuple):
    """Some items of one database, which one rule has chosen."""

    db: int
    rule: int
    items: list[bytes]


class Plan:
    """The sections of one run. Threads may share it."""

    def __init__(self) -> None:
        """Start an empty plan with a new id. Its items go to a temporary SQLite database."""
        self.sections: list[PlanSection] = []
        self.id = os.urandom(16).hex()
        self.made_at = time.time()
        self.applied_at: float | None = None  # for a plan from a file
        self.has_outcome_to_verify = False  # one of its tasks has a `verify`, which a check skips
        self.allows_steps = True  # not for a run that nobody has confirmed, which only verifies
        self.tasks_with_work: set[str] = set()
        self.tasks_begun: set[str] = set()  # those with work that the approved run has come to
        self._by_step: dict[str, list[PlanSection]] = {}
        self._lock = threading.RLock()
        self._indexed: set[int] = set()
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            """
            PRAGMA journal_mode=OFF;
            CREATE TABLE pages (section, db, rule, items);
            CREATE INDEX by_section ON pages (section, db);
            CREATE TABLE items (section, db, item, PRIMARY KEY (section, db, item)) WITHOUT ROWID;
            """
        )

    def begin_applying(self) -> None:
        """Set `applied_at` to now, and mark every section as unused and every task as not begun."""
        self.applied_at = time.time()
        self.tasks_begun.clear()
        for section in self.sections:
            section.used = False

    def add_section(self, section: PlanSection) -> PlanSection:
        """Give the section its number, add it to the plan, and return it."""
        with self._lock:
            section.number = len(self.sections)
            self.sections.append(section)
            self._by_step.setdefault(_step(section.task, section.options), []).append(section)
        return section

    def sections_for(self, task: str, options: Mapping[str, Any]) -> list[PlanSection]:
        """Return the sections, one for each server or keyspace, that this task has with these options."""
        return self._by_step.get(_step(task, options), [])

    def add(self, section: PlanSection, page: ItemPage) -> None:
        """Add a page of items to a section, count them for their rule, and note the task in `tasks_with_work`.

        An empty page changes nothing.
        """
        if page.items:
            self.add_shown(section, page.db, page.rule, show_all(page.items))

    def add_shown(self, section: PlanSection, db: int, rule: int, shown: Sequence[str]) -> None:
        """Add one page of items to a section, for database `db`, and count them for the rule with the number `rule`.

        `shown` has the items as printable text, as `show_all` gives them.
        The section's task is noted in `tasks_with_work`.
        """
        self._execute("INSERT INTO pages VALUES (?, ?, ?, ?)", section.number, db, rule, "\n".join(shown))
        section.counts[rule] += len(shown)
        self.tasks_with_work.add(section.task)

    def clear(self, section: PlanSection) -> None:
        """Remove all items of a section."""
        self._execute("DELETE FROM pages WHERE section = ?", section.number)
        section.counts.clear()

    def databases(self, section: PlanSection) -> list[int]:
        """Return the databases in which a section has items."""
        query = "SELECT DISTINCT db FROM pages WHERE section = ? ORDER BY db"
        return [db for (db,) in self._execute(query, section.number)]

    def pages(self, section: PlanSection, db: int, skip: int = 0) -> Iterator[ItemPage]:
        """Yield a section's items in one database, in pages as they were added, after the first `skip` pages."""
        query = "SELECT rowid FROM pages WHERE section = ? AND db = ? ORDER BY rowid"
        for (row,) in self._execute(query, section.number, db)[skip:]:
            ((rule, text),) = self._execute("SELECT rule, items FROM pages WHERE rowid = ?", row)
            items = list(map(parse_name, text.split("\n"))) if '"' in text else text.encode().split(b"\n")
            yield ItemPage(db, rule, items)

    def sorted_pages(self, section: PlanSection) -> Iterator[ItemPage]:
        """Yield a section's items in pages, sorted by database, rule and item, without repeats.

        That makes plans easy to diff.
        """
        with closing(sqlite3.connect("")) as sorter:
            sorter.execute("CREATE TABLE items (db, rule, item)")
            for db in self.databases(section):
                for page in self.pages(section, db):
                    sorter.executemany(f"INSERT INTO items VALUES ({db:d}, {page.rule:d}, ?)", zip(page.items))
            rows = sorter.execute("SELECT * FROM items GROUP BY db, rule, item ORDER BY db, rule, item")
            for (db, rule), group in groupby(rows, itemgetter(0, 1)):
                while items := list(map(itemgetter(2), islice(group, _PAGE))):
                    yield ItemPage(db, rule, items)

    def listed(self, section: PlanSection, db: int, items: Iterable[bytes]) -> set[bytes]:
        """Return those of `items` that the section lists for this database.

        The first call indexes the section, so items that are added later are not found.
        """
        with self._lock:
            if section.number not in self._indexed:
                self._index(section)
            query = "SELECT 1 FROM items WHERE section = ? AND db = ? AND item = ?"
            return {item for item in items if self._execute(query, section.number, db, item)}

    def _index(self, section: PlanSection) -> None:
        """Copy a section's items into the table in which `listed` looks them up."""
        for page in self.sorted_pages(section):
            insert = f"INSERT OR IGNORE INTO items VALUES ({section.number:d}, {page.db:d}, ?)"
            self._database.executemany(insert, zip(page.items))
        self._indexed.add(section.number)

    def _execute(self, query: str, *values: object) -> list[Any]:
        """Run one query under the lock, and return its rows. Raise Failure if the temporary file cannot be written."""
        try:
            with self._lock:
                return self._database.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise Failure(f"cannot keep the plan in the temporary folder: {error}") from None


@dataclass(frozen=True)
class JobPlan:
    """The section of a plan that is about one task on one server or keyspace."""

    plan: Plan
    section: PlanSection

    def add(self, items: Sequence[bytes], db: int = 0, rule: int = 0) -> None:
        """Add items, such as keys, to the job's section. `rule` is the number of the task's rule that chose them."""
        self.plan.add(self.section, ItemPage(db, rule, list(items)))

    def listed(self, items: Iterable[bytes], db: int = 0) -> set[bytes]:
        """Return those of these items that the job's section has in this database."""
        return self.plan.listed(self.section, db, items)

    def items(self, db: int = 0) -> list[bytes]:
        """Return all items of the job's section in this database."""
        return [item for page in self.plan.pages(self.section, db) for item in page.items]

    def total(self, rule: int) -> int:
        """Return how many items the rule with this number has on all hosts, for this task with these options."""
        return sum(each.counts[rule] for each in self.plan.sections_for(self.section.task, self.section.options))


def _step(task: str, options: Mapping[str, Any]) -> str:
    """Return a text that identifies a step: its task, and its options without secrets."""
    return json.dumps([task, without_secrets(dict(options))], sort_keys=True)
