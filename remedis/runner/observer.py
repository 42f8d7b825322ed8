"""How a run tells the outside what is happening."""

from collections.abc import Callable, Sequence
from functools import partial

from remedis.core.results import Finding, Result, Table
from remedis.framework.events import Delivery, Progress
from remedis.framework.views import Layout, View


class Observer:
    """Hears of a run as it goes, from several threads. This one stays silent."""

    def play(self, name: str) -> None:
        """Show that a play begins."""

    def task(self, name: str, check: bool, layout: Layout = Layout.EACH_HOST) -> None:
        """Show that a task begins. With `check`, it only plans."""

    def note(self, text: str) -> None:
        """Show a remark to the operator."""

    def warning(self, text: str) -> None:
        """Show a warning about the run as a whole."""

    def progress(self, host: str, progress: Progress) -> None:
        """Show a host's progress."""

    def waiting(self, host: str, reason: str) -> None:
        """Show why a host's job waits."""

    def news(self, host: str, finding: Finding) -> None:
        """Show a finding from a task that runs until it is stopped, and so cannot wait for its result."""

    def result(self, result: Result, shared_tables: bool) -> None:
        """Show one host's result. With `shared_tables`, the hosts' tables are shown together when all are done."""

    def hosts_done(self, results: Sequence[Result]) -> None:
        """Show the end of a task, given all its results in the inventory's order."""

    def table(self, table: Table) -> None:
        """Show a table about all hosts."""

    def view(self, view: View) -> None:
        """Show an overview of all hosts."""

    def ask(self, prompt: str) -> str | None:
        """Ask the operator, and return the answer. Return None where there is nobody to ask."""
        return None

    def deliver(self, delivery: Delivery) -> None:
        """Write a report's file, or post a notice. A subclass must provide this."""
        raise NotImplementedError


class ProgressOnly(Observer):
    """An observer that shows only progress, for a pass whose results are not the run's."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def progress(self, host: str, progress: Progress) -> None:
        """Pass a host's progress on to the wrapped observer."""
        self._observer.progress(host, progress)

    def waiting(self, host: str, reason: str) -> None:
        """Pass the reason why a host's job waits on to the wrapped observer."""
        self._observer.waiting(host, reason)


class HeldBack(ProgressOnly):
    """Keeps a task's results back, until it is known which of them count and as what."""

    def __init__(self, observer: Observer) -> None:
        """Begin with nothing held back from `observer`."""
        super().__init__(observer)
        self._held: list[tuple[Result | None, Callable[[], None]]] = []
        self._dropped: set[int] = set()

    def task(self, name: str, check: bool, layout: Layout = Layout.EACH_HOST) -> None:
        """Hold back the start of a task until `show`."""
        self._held.append((None, partial(self._observer.task, name, check, layout)))

    def result(self, result: Result, shared_tables: bool) -> None:
        """Hold back a host's result until `show`."""
        self._held.append((result, partial(self._observer.result, result, shared_tables)))

    def hosts_done(self, results: Sequence[Result]) -> None:
        """Hold back the end of a task until `show`, which may leave some of these results out."""

        def show() -> None:
            """Pass the end of the task on to the wrapped observer, without the results that were dropped."""
            self._observer.hosts_done([result for result in results if id(result) not in self._dropped])

        self._held.append((None, show))

    def table(self, table: Table) -> None:
        """Hold back a table until `show`."""
        self._held.append((None, partial(self._observer.table, table)))

    def view(self, view: View) -> None:
        """Hold back an overview until `show`."""
        self._held.append((None, partial(self._observer.view, view)))

    def news(self, host: str, finding: Finding) -> None:
        """Pass a running task's finding on to the wrapped observer at once."""
        self._observer.news(host, finding)

    def warning(self, text: str) -> None:
        """Pass a warning on to the wrapped observer at once."""
        self._observer.warning(text)

    def ask(self, prompt: str) -> str | None:
        """Ask the operator through the wrapped observer at once, and return the answer, or None if nobody is there."""
        return self._observer.ask(prompt)

    def deliver(self, delivery: Delivery) -> None:
        """Have the wrapped observer write a report's file or post a notice at once."""
        self._observer.deliver(delivery)

    def show(self, without: Sequence[Result]) -> None:
        """Pass the held-back headings, results, tables and views on to the wrapped observer, in their order.

        The results in `without` are left out. If no result is left, nothing is passed on.
        """
        self._dropped = set(map(id, without))
        if any(result and id(result) not in self._dropped for result, _ in self._held):
            for result, show in self._held:
                if id(result) not in self._dropped:
                    show()
