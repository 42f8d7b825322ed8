"""Where the names of keys come from: a scan, the command line, a file, or an approved plan."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from remedis.core.globs import covering_glob, escape_glob
from remedis.core.results import Finding
from remedis.core.text import first_few
from remedis.framework.context import PlanContext
from remedis.keyspace.scan import Page
from remedis.state.plan import JobPlan
from remedis.toolkit.keys.selection.choice import KeyChoice
from remedis.toolkit.keys.selection.key_file import KeyFile, load_key_file

_PAGE = 2000


class Names(NamedTuple):
    """A page of names. An approved plan also says which rule has chosen them."""

    page: Page
    rule: int | None = None


class NameSource(ABC):
    """Gives names one database at a time, and can go on from the position of an earlier page."""

    identity: object = None  # what tells it from another source with the same options

    @abstractmethod
    def databases(self) -> list[int]:
        """Return the databases in which it has names."""

    @abstractmethod
    def pages(self, db: int, position: Sequence[int] = ()) -> Iterator[Names]:
        """Yield the names in a database, a page at a time. The keyspace must be using `db`."""


def source_of(choices: Sequence[KeyChoice], context: PlanContext) -> NameSource:
    """Return where the names come from: the approved plan, else --keys-from, else --key, else a scan."""
    if context.approved:
        return ApprovedNames(context.approved)
    if len(choices) == 1 and choices[0].keys_from:
        return FileNames(choices[0], load_key_file(choices[0].keys_from), context)
    if all(choice.key for choice in choices):
        return GivenNames(choices, context)
    return ScannedNames(choices, context)


def patterns_of(choice: KeyChoice) -> list[bytes]:
    """Return globs for all names that a choice can select: those of --match, the escaped names of --key, or else *."""
    return [*choice.match, *map(escape_glob, choice.key)] or [b"*"]


class ScannedNames(NameSource):
    """One SCAN for any number of patterns. With several, it also gives names that match none."""

    def __init__(self, choices: Sequence[KeyChoice], context: PlanContext) -> None:
        self._choices = choices
        self._context = context

    def databases(self) -> list[int]:
        """Return the databases that the choices name. For --db all, ask the servers which ones hold keys."""
        named = {choice.chosen_database(self._context.host) or 0 for choice in self._choices if choice.db != "all"}
        if any(choice.db == "all" for choice in self._choices):
            named.update(self._context.keyspace.databases())
        return sorted(named)

    def pages(self, db: int, position: Sequence[int] = ()) -> Iterator[Names]:
        """Scan from `position` with one MATCH that covers all patterns for `db`. The caller must filter the names."""
        match = covering_glob([pattern for choice in self._here(db) for pattern in patterns_of(choice)])
        return map(Names, self._context.keyspace.scan(match, position=position))

    def _here(self, db: int) -> list[KeyChoice]:
        """Return the choices that cover this database."""
        return [choice for choice in self._choices if choice.covers_database(db, self._context.host)]


class GivenNames(ScannedNames):
    """The names of --key."""

    def pages(self, db: int, position: Sequence[int] = ()) -> Iterator[Names]:
        """Yield the names of --key for this database, without a scan. It ignores `position`, and starts anew."""
        keys = list(dict.fromkeys(key for choice in self._here(db) for key in choice.key))
        for start in range(0, len(keys), _PAGE):  # it is quick to start again, so no position is kept
            yield Names(Page(keys[start : start + _PAGE], min(start + _PAGE, len(keys)), len(keys)))


class FileNames(NameSource):
    """The names of --keys-from that are meant for this keyspace."""

    def __init__(self, choice: KeyChoice, file: KeyFile, context: PlanContext) -> None:
        """Choose the file's names for this keyspace, and warn if it names only other hosts."""
        self._file = file
        self._hosts = {host.name for host in context.member_hosts}
        self._in_file = file.databases(self._hosts)
        self._chosen = choice.chosen_database(context.host)
        # Where a name goes that has no database in the file.
        self._defaults = ScannedNames([choice], context).databases() if None in self._in_file else []
        self.identity = file.digest
        if file.hosts and not self._in_file:
            message = f"{file.name} has no key for this keyspace; its hosts are {first_few(sorted(file.hosts))}"
            context.report(Finding("other-hosts", "warning", context.host.name, message))

    def databases(self) -> list[int]:
        """Return the file's databases that --db allows, and those that its names without a database go to."""
        stated = {db for db in self._in_file if db is not None and self._chosen in (None, db)}
        return sorted({*stated, *self._defaults})

    def pages(self, db: int, position: Sequence[int] = ()) -> Iterator[Names]:
        """Yield the file's names for `db`, and then those without a database if they go there. Resume at `position`."""
        parts: list[int | None] = [db] if db in self._in_file else []
        if db in self._defaults:
            parts.append(None)
        total = sum(self._file.count(self._hosts, part) for part in parts)
        first, skip, done = position or (0, 0, 0)
        for index, part in enumerate(parts[first:], first):
            for number, keys in enumerate(self._file.pages(self._hosts, part, skip), skip + 1):
                done += len(keys)
                yield Names(Page(keys, done, total, (index, number, done)))
            skip = 0


class ApprovedNames(NameSource):
    """The keys of a plan, and no others."""

    def __init__(self, approved: JobPlan) -> None:
        """Take the names from this job's section of the approved plan."""
        self._plan = approved.plan
        self._section = approved.section
        self.identity = [self._plan.id, self._section.number]

    def databases(self) -> list[int]:
        """Return the databases in which the approved plan has keys for this job."""
        return self._plan.databases(self._section)

    def pages(self, db: int, position: Sequence[int] = ()) -> Iterator[Names]:
        """Yield the approved plan's keys in `db` in pages, each with its rule's number. No server is asked.

        `position` is (pages, keys) that were given already, to resume after them.
        """
        skip, done = position or (0, 0)
        for number, page in enumerate(self._plan.pages(self._section, db, skip), skip + 1):
            done += len(page.items)
            yield Names(Page(page.items, done, self._section.counts.total(), (number, done)), page.rule)
