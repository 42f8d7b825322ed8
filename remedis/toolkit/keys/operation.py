"""KeyOperation: the base of the tasks that work on chosen keys."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, ClassVar

from pydantic import Field

from remedis.core.errors import UsageError
from remedis.core.options import Count
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.core.units import format_size
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Event, Progress, Step, Tally, Work
from remedis.framework.operation import Bound, Impact, Operation
from remedis.inventory.host import Host
from remedis.keyspace.scan import Page
from remedis.toolkit.keys.selection.choice import KeyChoice
from remedis.toolkit.keys.selection.filters import ServerFilters
from remedis.toolkit.keys.selection.key_file import load_key_file
from remedis.toolkit.keys.selection.rule import PagePlanner
from remedis.toolkit.keys.selection.selector import KeySelector

KEYS_PER_STEP = 256  # a step's effects are listed anew after each batch
_OWN_BAR = 10_000  # elements


class DatabaseOperation(Operation[Work]):
    """Works on one database of each keyspace."""

    scope: ClassVar[Scope] = Scope.KEYSPACE

    db: Count | None = Field(None, description="The database (default: the one in --url, else 0).")

    def database(self, host: Host) -> int:
        """Return the database that --db or the URL names, or else 0. Raise UsageError if they disagree."""
        if self.db is not None and host.db is not None and self.db != host.db:
            raise UsageError(f"--db says {self.db}, but the URL of {host.name} says {host.db}")
        return self.db or host.db or 0


class KeyOperation(Operation[Work], KeyChoice):
    """Works on the keys that its flags choose. Write `plan_page`, or `planner` for work that keeps state."""

    scope: ClassVar[Scope] = Scope.KEYSPACE
    impact: ClassVar[Impact] = Impact.REMOVES
    takes_keys_from_plan: ClassVar[bool] = True

    @classmethod
    def check_definition(cls) -> None:
        """Raise TypeError also if the task overrides none of `plan`, `plan_page` and `planner`."""
        super().check_definition()
        if all(getattr(cls, name) is getattr(KeyOperation, name) for name in ("plan", "plan_page", "planner")):
            raise TypeError("it has no plan_page method")

    def bounds(self, host: Host) -> Mapping[int, Bound]:
        """Return {1: the limit of --max-keys}, or {} without that flag. The 1 is the number of the task's only rule."""
        return {} if self.max_keys is None else {1: Bound("--max-keys", self.max_keys)}

    @property
    def choice(self) -> KeyChoice:
        """The options that choose keys. The task itself has them, and so serves as a rule."""
        return self

    def database(self, host: Host) -> int:
        """Return the database that --db or the URL names, or else 0. Raise UsageError if they disagree."""
        return self.chosen_database(host) or 0

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if --db disagrees with a host's URL, or if the --keys-from file cannot be used."""
        for host in hosts:
            self.database(host)
        if self.keys_from and not run.bound:
            load_key_file(self.keys_from)

    def plan(self, context: PlanContext) -> Iterator[Step[Work] | Event]:
        """Find the chosen keys, and yield the steps that the task's planner has for each page."""
        selector = KeySelector([self], context, {self.task(): self.options_for(context.host)})
        with closing(selector.run()) as events:
            for _, event in events:
                yield event

    def plan_page(self, page: Page, context: PlanContext) -> Iterator[Step[Work] | Event]:
        """Yield the steps and events for one page of chosen keys. A task overrides this, or else `planner`."""
        raise NotImplementedError

    def planner(self, context: PlanContext, filters: ServerFilters) -> PagePlanner:
        """Return the planner for one database. By default it passes each page of chosen keys to `plan_page`."""
        return _SimplePlanner(self, context)

    def missing(self, keys: Sequence[bytes]) -> Iterator[Event]:
        """Yield an info finding for each of these missing keys if --key named them, or their count for --keys-from.

        A name may be misspelt. Nothing is yielded for keys that a scan has found, or for --key with --db all.
        """
        if self.keys_from and keys:
            yield Tally(missing_keys=len(keys))
        elif self.key and self.db != "all":
            for key in keys:
                hint = "; --key is literal, and --match takes a pattern" if b"*" in key else ""
                yield Finding("no-such-key", "info", show(key), f"there is no such key{hint}")

    def left_alone(self, counts: Mapping[str, int]) -> str:
        """Return the end of a message: how many keys were left alone and why, and how many were not found."""
        return left_alone(counts, f"below {format_size(self.min_size or 0)}")


class _SimplePlanner(PagePlanner):
    """The planner of a task that plans each page on its own."""

    def __init__(self, operation: KeyOperation[Any], context: PlanContext) -> None:
        self._operation = operation
        self._context = context

    def plan(self, page: Page) -> Iterator[Step[Any] | Event]:
        """Return the steps and events that the task's `plan_page` yields for this page of keys."""
        return self._operation.plan_page(page, self._context)


def left_alone(counts: Mapping[str, int], too_small: str = "below the least size") -> str:
    """Return the end of a message: how many keys were left alone and why, and how many were not found.

    `too_small` is the wording for the keys below --min-size.
    """
    reasons = {
        "smaller_keys": too_small,
        "protected_keys": "that redis_protect covers",
        "undecided_keys": "whose idle time is not known",
        "spared_keys": "used or changed meanwhile",
    }
    said = "".join(f"; left {count(counts[name], 'key')} {why}" for name, why in reasons.items() if counts[name])
    if counts["missing_keys"]:
        said += f"; {counts['missing_keys']:,} of the listed keys not found"
    return said


def removing(key: bytes, goal: int, unit: str, done: int, overall: Progress) -> Progress:
    """Return the progress to show while `done` of a key's `goal` elements have been dealt with.

    A big key has a bar of its own. A small one shows `overall`, the scan's progress, which covers all keys.
    """
    if goal >= _OWN_BAR or not overall.total or overall.total <= 1:
        return Progress(show(key), min(done, goal), goal, unit)
    return Progress(show(key), overall.done, overall.total)
