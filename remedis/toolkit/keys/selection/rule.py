"""One task's choice of keys on one database, and what plans the work on them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from typing import Any, Protocol

from remedis.core.globs import compile_globs
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Step, Work
from remedis.keyspace.scan import Page
from remedis.toolkit.keys.selection.choice import KeyChoice
from remedis.toolkit.keys.selection.filters import Selected, ServerFilters
from remedis.toolkit.keys.selection.sources import patterns_of


@dataclass(frozen=True, slots=True)
class KeyStep(Step[Work]):
    """A step that knows how many bytes it is about, for the plan's table."""

    sizes: Mapping[bytes, int] = field(default_factory=dict)


class PagePlanner(ABC):
    """Plans the work on the chosen keys of one database, a page at a time."""

    # The count that a key falls under once a step has dealt with it. Each step's work must then have `keys`.
    counts_done_as = ""

    @abstractmethod
    def plan(self, page: Page) -> Iterator[Step[Any] | Event]:
        """Look at a page of chosen keys, and yield the steps that change them, with any findings and counts."""

    def findings(self) -> Iterator[Finding]:
        """Yield the findings to report after a database's last page. By default there are none."""
        return iter(())


class Rule(Protocol):
    """A choice of keys, and what to do with them."""

    @property
    def choice(self) -> KeyChoice:
        """The options that choose its keys."""

    def planner(self, context: PlanContext, filters: ServerFilters) -> PagePlanner:
        """Return the planner of its work in one database."""


class ActiveRule:
    """A rule at work on one database."""

    def __init__(self, number: int, rule: Rule, context: PlanContext) -> None:
        """Make the rule's filters and its planner, which may ask the servers. `number` counts the rules from 1."""
        self.number = number
        self.choice = rule.choice
        self.filters = ServerFilters(self.choice, context)
        self.planner = rule.planner(context, self.filters)
        self._excluded = compile_globs(self.choice.exclude).fullmatch

    def select(self, matching: list[bytes]) -> Selected:
        """Apply --exclude and the server's filters to names that match the rule's patterns.

        Return the keys that pass, those that cannot be judged, and the number that are too small.
        """
        names = list(filterfalse(self._excluded, matching)) if self.choice.exclude else matching
        return self.filters.select(names)


class RuleMatcher:
    """Finds for each name the first rule that has a pattern for it, with one match however many rules there are."""

    def __init__(self, rules: Sequence[ActiveRule]) -> None:
        self._rules = rules

    @cached_property
    def _from(self) -> list[re.Pattern[bytes]]:
        """One regex for each rule, which matches the patterns of that rule and of all later ones.

        An empty group after each rule's patterns tells which rule matched.
        """
        patterns = [b"(?:%b)()" % compile_globs(patterns_of(rule.choice)).pattern for rule in self._rules]
        return [re.compile(b"|".join(patterns[first:]), re.DOTALL) for first in range(len(patterns))]

    def distribute(self, names: Iterable[bytes], waiting: Sequence[list[bytes]], first: int = 0) -> None:
        """Append each name to `waiting[i]`, where i is the first rule from index `first` on that matches the name."""
        if first < len(self._rules):
            for found in filter(None, map(self._from[first].fullmatch, names)):
                waiting[first + (found.lastindex or 1) - 1].append(found.string)
