"""What the steps so far have set on each host, and the variables that a step sees."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from remedis.inventory.host import LOCALHOST, Host, localhost
from remedis.inventory.jinja import now
from remedis.inventory.templating import Definition, HostVars, Variables
from remedis.playbook.book import Book
from remedis.playbook.model import Play, PlaybookStep
from remedis.playbook.rendering import NO_ITEM


@dataclass(frozen=True)
class IncludeArguments:
    """What the includes around a step have passed to it."""

    variables: dict[str, Definition] = field(default_factory=dict)
    item: Any = NO_ITEM
    # The item's place in each loop around it, from the first loop over a keyspace's result. Only under `serial`.
    positions: tuple[int, ...] = ()

    def entering(self, include: PlaybookStep, item: Any, position: int | None = None) -> "IncludeArguments":
        """Return the arguments for the steps inside an include: these, plus the include's `vars` and loop item.

        `position` is the item's index in the loop. It identifies an item that may differ between batches of hosts.
        """
        own = {name: include.inherited.variables[name] for name in include.source.get("vars") or ()}
        positions = self.positions if position is None else (*self.positions, position)
        return IncludeArguments(self.variables | own, self.item if item is NO_ITEM else item, positions)


class Facts:
    """The variables that set_fact and register have set on each host."""

    def __init__(self, book: Book, clock: float | None = None) -> None:
        """Start with no facts.

        `clock` is a fixed Unix time for now() in templates, so that a run names the same files as its plan did.
        """
        self._book = book
        self._clock = clock
        self._moment: float | None = None
        self._facts: dict[str, dict[str, Definition]] = defaultdict(dict)
        self._results: dict[str, dict[str, Any]] = defaultdict(dict)
        self._of_plays: dict[tuple[int, str], Variables] = {}

    @contextmanager
    def at(self, moment: float) -> Iterator[None]:
        """Have now() give this Unix time during the block, unless the run has a fixed clock."""
        before = self._moment
        self._moment = moment
        try:
            yield
        finally:
            self._moment = before

    def set(self, host: Host, facts: Mapping[str, Definition]) -> None:
        """Set facts for a host. They replace registered results of the same names."""
        self._facts[host.name] |= facts
        for name in facts:
            self._results[host.name].pop(name, None)

    def register(self, host: Host, name: str, result: Any) -> None:
        """Keep a step's result for a host under this name."""
        self._results[host.name][name] = result

    def variables(self, play: Play, step: PlaybookStep, host: Host, arguments: IncludeArguments) -> Variables:
        """Return the variables that a step sees on a host.

        From weakest to strongest: the inventory, the play, the step, facts and results, the includes, and --var.
        """
        stronger = arguments.variables | self._book.extra
        results = {name: value for name, value in self._results[host.name].items() if name not in stronger}
        if arguments.item is not NO_ITEM:
            results["item"] = arguments.item
        return self._of_play(play, host).extended(step.inherited.variables | self._facts[host.name] | stronger, results)

    def of_host(self, name: str) -> Variables:
        """Return a host's variables as `hostvars` has them: those of the inventory, and what the steps have set."""
        fleet = self._book.fleet
        host = localhost() if name == LOCALHOST and name not in fleet.names else fleet.host(name)
        return host.variables.extended(self._facts[name] | self._book.extra, self._results[name])

    def _now(self, utc: bool = False, fmt: str | None = None) -> datetime | str:
        """Return the time for now() in a template: the run's fixed clock, else the time from `at`, else the present."""
        return now(utc, fmt, at=self._clock or self._moment)

    def _of_play(self, play: Play, host: Host) -> Variables:
        """Return a host's variables with the play's vars and vars_files, and without what steps have set."""
        if (id(play), host.name) not in self._of_plays:
            book = self._book
            facts = {
                "playbook_dir": str(play.folder.absolute()),
                "ansible_check_mode": book.settings.check,
                "groups": book.fleet.groups,
                "hostvars": HostVars(book.fleet.names, self.of_host, unlisted=[LOCALHOST]),
            }
            functions = {"now": Definition(self._now, "")}
            variables = Variables(
                functions | dict(host.variables.defined) | play.variables,
                {**host.variables.facts, **facts},
                host.variables.encrypted,
                book.fleet.vault,
            )
            self._of_plays[id(play), host.name] = variables.extended(book.from_vars_files(play, variables))
        return self._of_plays[id(play), host.name]
