"""How a run tells the outside what is happening."""

from collections.abc import Sequence

from remedis.core.results import Finding, Result, Table
from remedis.framework.events import Delivery, Progress
from remedis.framework.views import Layout, View


class Observer:
    """Hears of a run as it goes, from several threads. This one stays silent."""

    def play(self, name: str) -> None: ...

    def task(self, name: str, check: bool, layout: Layout = Layout.EACH_HOST) -> None: ...

    def note(self, text: str) -> None: ...

    def warning(self, text: str) -> None: ...

    def progress(self, host: str, progress: Progress) -> None: ...

    def waiting(self, host: str, reason: str) -> None: ...

    def news(self, host: str, finding: Finding) -> None:
        """A finding from a task that runs until it is stopped, and so cannot wait for its result."""

    def result(self, result: Result, shared_tables: bool) -> None:
        """With `shared_tables`, the task will show its hosts' tables together when all are done."""

    def hosts_done(self, results: Sequence[Result]) -> None:
        """All results of the task, in the inventory's order."""

    def table(self, table: Table) -> None: ...

    def view(self, view: View) -> None: ...

    def deliver(self, delivery: Delivery) -> None:
        raise NotImplementedError


class ProgressOnly(Observer):
    """For a pass whose results are not the run's."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def progress(self, host: str, progress: Progress) -> None:
        self._observer.progress(host, progress)

    def waiting(self, host: str, reason: str) -> None:
        self._observer.waiting(host, reason)
