"""What every check gets to look at."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from remedis.core.results import Finding, Severity
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Progress
from remedis.server.connection import ReadOnlyServer


@dataclass
class CheckContext:
    """One server, the thresholds of this run, and the metrics that its checks collect."""

    context: PlanContext
    client_timeout: float
    since: float
    sample_for: float
    commands_per_second: int  # from before our own looking added to it
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def server(self) -> ReadOnlyServer:
        return self.context.server

    @property
    def is_primary(self) -> bool:
        return self.context.members[0].is_primary

    def finding(self, code: str, severity: Severity, subject: str, message: str, task: str, **flags: object) -> Finding:
        return Finding(code, severity, subject, message, self.context.command(task, **flags))


Check = Callable[[CheckContext], Iterator[Event]]


class NotApplicable(Exception):
    """The check has nothing to say of this kind of server, and so neither passes nor fails."""


def watch(seconds: float, label: str) -> Iterator[Progress]:
    """Ticks for that long."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        yield Progress(label)
