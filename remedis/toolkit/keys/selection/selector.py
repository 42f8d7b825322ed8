"""Takes rules through a keyspace in one pass. The first rule that selects a key takes it."""

import re
import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, filterfalse
from typing import Any

from remedis.core.results import ColumnKind, Finding, Table, Value
from remedis.core.text import count, show
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext
from remedis.framework.events import Bookkeeping, Event, Progress, Step, Tally
from remedis.keyspace.scan import Page
from remedis.server.connection import ReadOnlyServer
from remedis.state.cursors import SavedCursor, open_cursor
from remedis.toolkit.keys.key_types import describe
from remedis.toolkit.keys.selection.plan_table import PlanTable
from remedis.toolkit.keys.selection.rule import ActiveRule, KeyStep, Rule, RuleMatcher
from remedis.toolkit.keys.selection.sources import GivenNames, Names, ScannedNames, source_of

_KEYS_PER_RULE = 1000  # to gather before the rules go to work, so that each has a full batch
_LONGEST_GATHERING = 0.5  # seconds
_LAZY_FREE_WAIT = 5.0  # seconds
_MEMORY_COLUMNS: dict[str, ColumnKind] = {"server": "text", "memory_before": "bytes", "memory_after": "bytes"}

# A step or an event, with the number of the rule that it comes from. The first rule is 1, and 0 is none.
RuleEvents = Generator[tuple[int, Step[Any] | Event], None, None]


class _DoneKeys(Counter[tuple[int, int]]):
    """How many keys a job has dealt with, by database and rule.

    It scans again after finishing a stopped run's scan, after a failover, and where a slot is open.
    """


class KeySelector:
    """Finds the keys, and has each rule's planner plan the work on them. `options` is all that defines the task."""

    def __init__(self, rules: Sequence[Rule], context: PlanContext, options: Mapping[str, Any]) -> None:
        """Choose where the names come from: the approved plan, --keys-from (which is read now), --key or a scan."""
        self._rules = dict(enumerate(rules, 1))
        self._context = context
        self._keyspace = context.keyspace
        self._options = options
        self._source = source_of([rule.choice for rule in rules], context)
        self._table = PlanTable()
        self._types = context.session.batches(start=64)
        self._refused = context.job.over_limit
        self._found_names = False
        self._done = context.job.kept(_DoneKeys)
        self._to_meet_again = _DoneKeys()
        self._memory_before: dict[str, int] = {}

    def run(self) -> RuleEvents:
        """Find the keys, and yield (rule number, step or event) for the work on them. 0 stands for no rule.

        A stopped run's scan is finished first. At the end come a check's table of keys, or a run's table of memory.
        A rule over --max-keys gets a critical finding. If no name matched, a hint names the other databases with keys.
        """
        context = self._context
        yield from self._refusals()
        with self._cursor() as cursor:
            if cursor and cursor.position and cursor.began < context.job.started_at:
                yield from self._finish_earlier_scan(cursor)
            start = cursor.position if cursor else None
            if not (start or context.run.check):
                self._to_meet_again.update(self._done)
            yield from self._scan(cursor)
        if not (self._found_names or start or context.approved):
            yield from self._other_databases()
        if self._table:
            yield 0, self._table.table()
        yield from self._memory()

    def _finish_earlier_scan(self, cursor: SavedCursor) -> RuleEvents:
        """Yield the work on the rest of a stopped run's scan, so that a series of short runs reaches every key.

        Its counts are left out, since a whole scan follows.
        """
        ago = format_duration(time.time() - cursor.began)
        message = f"went on with a scan that began {ago} ago, and then looked at the rest again"
        yield 0, Finding("resumed", "info", self._context.host.name, message)
        for number, event in self._scan(cursor):
            if not isinstance(event, Tally):  # the whole scan that follows counts these keys
                yield number, event

    def _scan(self, cursor: SavedCursor | None) -> RuleEvents:
        """Yield the steps and events for each database, from the saved cursor's position on if there is one.

        The last event has the runner delete the saved cursor.
        """
        start = cursor.position if cursor else None
        for db in self._source.databases():
            if not start or db >= start[0]:
                yield from self._database(db, start[1:] if start and db == start[0] else [], cursor)
        if cursor:
            yield 0, Bookkeeping(lambda _: cursor.forget())

    def _cursor(self) -> AbstractContextManager[SavedCursor | None]:
        """Open the scan's saved cursor, or give None in a check and where no position can be kept.

        A cursor means nothing to another server process, and slots that have moved take keys past it.
        """
        context = self._context
        if context.run.check or not all(primary.about.get("run_id") for primary in self._keyspace.primaries):
            return nullcontext()
        if type(self._source) is GivenNames:
            return nullcontext()
        scan = [self._options, self._source.identity, context.db, self._keyspace.router.fingerprint]
        return open_cursor(context.run.state, scan)

    def _database(self, db: int, position: Sequence[int], cursor: SavedCursor | None) -> RuleEvents:
        """Switch to a database, and yield each rule's steps and events for its keys from `position` on.

        After each group of pages, an event saves the position in `cursor`. The rules' closing findings come last.
        """
        if db != self._keyspace.db:
            self._keyspace.use(db)
        scanning_all = isinstance(self._source, ScannedNames)
        rules = [
            ActiveRule(number, rule, self._context)
            for number, rule in self._rules.items()
            if not scanning_all or rule.choice.covers_database(db, self._context.host)
        ]
        matcher = RuleMatcher(rules)
        for pages in _gathered(self._source.pages(db, position), len(rules)):
            last = pages[-1].page
            yield 0, scanning(last)  # any wait comes before the look at the keys, not after it
            waiting = self._distribute(pages, rules, matcher)
            for index, rule in enumerate(rules):
                if names := waiting[index]:
                    self._found_names = True
                    passed_on = yield from self._apply_rule(rule, names, last)
                    if not self._context.approved:
                        matcher.distribute(passed_on, waiting, index + 1)
            if cursor:
                yield 0, _saving(cursor, [db, *last.position])
        for rule in rules:
            for bookkeeping in rule.filters.begun.tidy():
                yield 0, bookkeeping
            for finding in chain(rule.filters.sizer.findings(self._context.host.name), rule.planner.findings()):
                yield rule.number, finding

    def _distribute(self, pages: list[Names], rules: list[ActiveRule], matcher: RuleMatcher) -> list[list[bytes]]:
        """Return a list of names for each rule. A name goes to the first rule that matches it, or as the plan says.

        Outside a check, the plan's names for a rule over --max-keys are left out.
        """
        waiting: list[list[bytes]] = [[] for _ in rules]
        matched_by_server = isinstance(self._source, ScannedNames) and [len(rule.choice.match) for rule in rules] == [1]
        all_match = len(rules) == 1 and (matched_by_server or type(self._source) is GivenNames)
        for page, number in pages:
            if number is not None:
                if number not in self._refused or self._context.run.check:  # which shows what there is too much of
                    waiting[number - 1] += page.keys
            elif all_match:
                waiting[0] += page.keys
            else:
                matcher.distribute(page.keys, waiting)
        return waiting

    def _apply_rule(
        self, rule: ActiveRule, names: list[bytes], page: Page
    ) -> Generator[tuple[int, Step[Any] | Event], None, list[bytes]]:
        """Filter these names by one rule, and yield its planner's steps and events. Return the names for later rules.

        Protected and undecided keys are only counted, and a half-removed one that fails the filters gets a finding.
        A rule over --max-keys yields no steps. `page` gives the scan's progress.
        """
        keys, undecided, too_small = rule.select(names)
        begun = rule.filters.begun
        half_removed = begun.unfinished(sorted(set(left).difference(keys))) if (left := begun.among(names)) else []
        for key in half_removed:
            yield rule.number, begun.finding(key)
        passed_on = []
        if len(keys) < len(names) and len(self._rules) > 1:
            taken = {*keys, *undecided, *half_removed}
            passed_on = [name for name in names if name not in taken]
        if undecided or too_small:
            yield rule.number, Tally(undecided_keys=len(undecided), smaller_keys=too_small)
        if protected := self._context.protected:
            keys = yield from self._unprotected(rule, keys, protected)
        if keys:
            for event in rule.planner.plan(replace(page, keys=keys)):
                if isinstance(event, Tally):
                    yield rule.number, self._without_own_work(rule, event)
                elif not isinstance(event, Step):
                    yield rule.number, event
                elif rule.number in self._refused:
                    self._add_to_table(event)
                else:
                    done = len(event.work.keys) if rule.planner.counts_done_as and event.work else 0
                    yield rule.number, self._noted(rule, event)
                    self._done[self._keyspace.db, rule.number] += done
        return passed_on

    def _without_own_work(self, rule: ActiveRule, tally: Tally) -> Tally:
        """Return the tally with its count of already-done keys lowered by those that this job has changed itself.

        A job that scans twice meets such keys again, and would count them twice.
        """
        name, place = rule.planner.counts_done_as, (self._keyspace.db, rule.number)
        if not (own := min(tally.get(name, 0), self._to_meet_again[place])):
            return tally
        self._to_meet_again[place] -= own
        return Tally(tally | {name: tally[name] - own})

    def _unprotected(
        self, rule: ActiveRule, keys: list[bytes], protected: re.Pattern[bytes]
    ) -> Generator[tuple[int, Event], None, list[bytes]]:
        """Return the keys that redis_protect does not cover, and yield a count of the others.

        With --key, also yield a warning for each protected key.
        """
        if not (left := list(filter(protected.fullmatch, keys))):
            return keys
        yield rule.number, Tally(protected_keys=len(left))
        if rule.choice.key:
            for key in left:
                yield rule.number, Finding("protected", "warning", show(key), "left as it is: redis_protect covers it")
        return list(filterfalse(protected.fullmatch, keys))

    def _noted(self, rule: ActiveRule, step: Step[Any]) -> Step[Any]:
        """Record a step before it goes to the runner, and return a copy of it with empty `items`.

        In a check, add its keys to the plan. In a run, note the primaries' memory before the first step.
        """
        context, db = self._context, self._keyspace.db
        if context.run.check:
            keys = self._add_to_table(step)
            if context.planned:
                context.planned.add(keys, db, rule.number)
        elif not (self._memory_before or context.run.in_loop):  # there it would take as long as the work
            self._memory_before = {server.endpoint.address: _used_memory(server) for server in self._keyspace.primaries}
        return replace(step, items=())  # the keys come from the approved plan, where there is one

    def _add_to_table(self, step: Step[Any]) -> list[bytes]:
        """Count a step's keys in the plan's table, and return them."""
        sizes = step.sizes if isinstance(step, KeyStep) else {}
        keys = list(sizes or step.plan_items())
        self._table.add(self._keyspace.db, describe(self._keyspace, self._types, keys, lengths=False), sizes)
        return keys

    def _refusals(self) -> RuleEvents:
        """Yield a critical finding for each rule that would change more keys than --max-keys allows."""
        for number, total in self._refused.items():
            most = self._rules[number].choice.max_keys
            where = " on all hosts together" if total > self._approved_here(number) else ""
            subject = f"rule {number}" if len(self._rules) > 1 else "--max-keys"
            message = f"{count(total, 'key')} would change{where}, and the limit is {most:,}, so none is changed"
            yield number, Finding("too-many-keys", "critical", subject, message)

    def _approved_here(self, rule: int) -> int:
        """Return how many keys the approved plan has for a rule in this job, or 0."""
        return self._context.approved.section.counts[rule] if self._context.approved else 0

    def _other_databases(self) -> RuleEvents:
        """Yield a hint if databases that were not searched hold keys."""
        searched = self._source.databases()
        others = [
            f"{db} ({count(keys, 'key')})" for db, keys in self._keyspace.databases().items() if db not in searched
        ]
        if others and searched:
            message = f"nothing matches in db {', '.join(map(str, searched))}. Other databases hold keys: "
            message += f"{', '.join(others)}. Choose one with --db, or --db all"
            yield 0, Finding("other-databases", "info", self._context.host.name, message)

    def _memory(self) -> RuleEvents:
        """Wait briefly for lazy freeing, and yield a table of each primary's memory before and after the work.

        Yield nothing if no memory was noted before the work, as in a check or a run without steps.
        """
        if not self._memory_before:
            return
        deadline = time.monotonic() + _LAZY_FREE_WAIT
        rows: list[list[Value]] = []
        for server in self._keyspace.primaries:
            while int(server.info("memory").get("lazyfree_pending_objects", 0)) and time.monotonic() < deadline:
                time.sleep(0.01)  # the work is done, so this is no place to stop at
            address = server.endpoint.address
            rows.append([address, self._memory_before.get(address), _used_memory(server)])
        yield 0, Table("memory", _MEMORY_COLUMNS, rows)


def scanning(page: Page) -> Progress:
    """Return the progress of a scan that has reached this page."""
    return Progress("scanning", page.scanned, page.total)


def _gathered(pages: Iterator[Names], rules: int) -> Iterator[list[Names]]:
    """Yield pages in groups that are big enough to give each rule a full batch. `rules` is the number of rules.

    The first groups are small, so that even a very short run gets something done.
    """
    gathered: list[Names] = []
    keys = 0
    patience = 0.0
    started = time.monotonic()
    for names in pages:
        gathered.append(names)
        keys += len(names.page.keys)
        if keys >= _KEYS_PER_RULE * (rules - 1) or time.monotonic() - started >= patience:
            yield gathered
            gathered = []
            keys = 0
            started = time.monotonic()
            patience = min(_LONGEST_GATHERING, 2 * patience + 0.01)
    if gathered:
        yield gathered


def _saving(cursor: SavedCursor, position: list[int]) -> Bookkeeping:
    """Return the event that has the runner store the scan's position."""
    return Bookkeeping(lambda _: cursor.save(position))


def _used_memory(server: ReadOnlyServer) -> int:
    """Return the server's `used_memory` in bytes, or 0 if INFO does not have it."""
    return int(server.info("memory").get("used_memory", 0))
