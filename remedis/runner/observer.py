"""How a run tells the outside what is happening."""

from remedis.core.results import Finding, Result, Table
from remedis.framework.events import Delivery, Progress


class Observer:
    """Hears of a run as it goes, from several threads. This one stays silent."""

    def play(self, name: str) -> None: ...

    def task(self, name: str, check: bool) -> None: ...

    def note(self, text: str) -> None: ...

    def warning(self, text: str) -> None: ...

    def progress(self, host: str, progress: Progress) -> None: ...

    def waiting(self, host: str, reason: str) -> None: ...

    def news(self, host: str, finding: Finding) -> None:
        """A finding from a task that runs until it is stopped, and so cannot wait for its result."""

    def result(self, result: Result, shared_tables: bool) -> None:
        """With `shared_tables`, the task will show its hosts' tables together when all are done."""

    def table(self, table: Table) -> None: ...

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
