"""Whether someone has emptied a keyspace while a job was filling it."""

from collections import Counter
from collections.abc import Iterator

from remedis.core.results import Finding
from remedis.framework.context import PlanContext

# No counter names the database, so a flush of another one counts too.
_FLUSHES = ("flushall", "flushdb", "swapdb")


class FlushWatch:
    """The flushes that a keyspace's primaries had run when a job first looked, by run id and command."""

    def __init__(self) -> None:
        self._before: dict[str, Counter[str]] = {}

    def look(self, target: PlanContext) -> Iterator[Finding]:
        """Yield a critical finding for each kind of flush on a primary since the first look. A check does not look."""
        for primary in () if target.run.check else target.keyspace.primaries:
            calls = Counter(primary.command_calls())
            before = self._before.setdefault(primary.link.run_id, calls)
            for command in _FLUSHES:
                if calls[command] > before[command]:
                    message = f"has run {command.upper()} meanwhile, so keys that were written may be gone. Run again"
                    yield Finding("flushed", "critical", target.host.name, message)
