"""The base of the operations that take --key or --match."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.errors import UsageError
from remedis.core.options import Count, Glob, Name, Repeated
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Progress, Work
from remedis.framework.operation import Impact, Operation
from remedis.inventory.host import Host
from remedis.keyspace.scan import Page

KEYS_PER_STEP = 256  # a step's effects are listed anew after each batch
_OWN_BAR = 10_000  # elements


class DatabaseOperation(Operation[Work]):
    """Works on one database of each keyspace."""

    scope: ClassVar[Scope] = Scope.KEYSPACE

    db: Count | None = Field(None, description="The database (default: the one in --url, else 0).")

    def database(self, host: Host) -> int:
        if self.db is not None and host.db is not None and self.db != host.db:
            raise UsageError(f"--db says {self.db}, but the URL of {host.name} says {host.db}")
        return self.db or host.db or 0


class KeyOperation(DatabaseOperation[Work]):
    """Works on the keys that --key or --match names."""

    impact: ClassVar[Impact] = Impact.REMOVES

    key: Repeated[Name] = Field((), description="A key, taken literally even if it holds *. Repeatable.")
    match: Glob | None = Field(None, description="Every key that matches this pattern, as in SCAN.")

    @model_validator(mode="after")
    def _one_way_to_name_keys(self) -> Self:
        if bool(self.key) == (self.match is not None):
            both = ", not both" if self.key else ""
            raise ValueError(f"name the keys with --key NAME or with --match GLOB{both}")
        return self

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        for host in hosts:
            self.database(host)

    def pages(self, context: PlanContext) -> Iterator[Page]:
        if self.match is None:
            keys = list(dict.fromkeys(self.key))
            return iter([Page(keys, len(keys), len(keys))])
        return context.keyspace.scan(self.match)

    def missing(self, key: bytes) -> Iterator[Finding]:
        """A named key that is not there deserves a word, since its name may be misspelt."""
        if self.match is None:
            hint = "; --key is literal, and --match takes a pattern" if b"*" in key else ""
            yield Finding("no-such-key", "info", show(key), f"there is no such key{hint}")


def scanning(page: Page) -> Progress:
    return Progress("scanning", page.scanned, page.total)


def removing(key: bytes, goal: int, unit: str, done: int, overall: Progress) -> Progress:
    """A big key has a bar of its own. Small ones move the scan's, which knows how much is left in all."""
    if goal >= _OWN_BAR or not overall.total or overall.total <= 1:
        return Progress(show(key), min(done, goal), goal, unit)
    return Progress(show(key), overall.done, overall.total)
