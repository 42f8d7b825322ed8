"""Whether someone has emptied a keyspace while a job was filling it."""

from collections import Counter
from collections.abc import Iterator

from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer

# No counter names the database, so a flush of another one counts too.
FLUSHES = ("flushall", "flushdb", "swapdb", "cluster|flushslot")


def flushes_of(server: ReadOnlyServer) -> Counter[str]:
    """Return how often a server has run each command that empties or replaces a database, or empties a slot."""
    calls = server.command_calls()
    return Counter({command: calls[command] for command in FLUSHES if command in calls})


class FlushWatch:
    """The flushes that a keyspace's primaries had run when a job first looked, by run id and command."""

    def __init__(self) -> None:
        self._before: dict[str, Counter[str]] = {}

    def look(self, target: PlanContext) -> Iterator[Finding]:
        """Yield a critical finding if a target's primary has run one of the FLUSHES since the first call.

        The first call only notes the counts. In a check it does nothing.
        """
        for primary in () if target.run.check else target.keyspace.primaries:
            flushes = flushes_of(primary)
            for command in flushes - self._before.setdefault(primary.link.run_id, flushes):
                name = command.upper().replace("|", " ")
                message = f"has run {name} meanwhile, so keys that were written may be gone. Run again"
                yield Finding("flushed", "critical", target.host.name, message)
