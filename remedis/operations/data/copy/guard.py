"""Tells a source that has lost its data from one whose application deletes keys."""

from collections.abc import Sequence
from contextlib import suppress

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.operations.data.copy.changes import Flushed
from remedis.operations.data.copy.journal import CopyJournal
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.keys.transfer.feed import ChangeFeed

_EMPTYING = ("flushall", "flushdb", "swapdb")


class SourceGuard:
    """Counts the flushes that each process of the source has run. A stream tells of one only after it has happened."""

    def __init__(self, source: PlanContext, journal: CopyJournal) -> None:
        self._source = source
        self._journal = journal

    @property
    def knows_primaries(self) -> bool:
        """Whether each is a process that was seen before. Another may have started without the data."""
        return all(primary.link.run_id in self._journal.state.flushes for primary in self._source.keyspace.primaries)

    def require_no_flush(self, feeds: Sequence[ChangeFeed[object]]) -> None:
        """Call this between reading the source and writing the target. `feeds` has one for each shard, or none."""
        known = self._journal.state.flushes
        for index, primary in enumerate(self._source.keyspace.primaries):
            flushes = _flushes(primary)
            if flushes > known.get(primary.link.run_id, flushes):
                if not feeds:
                    raise Flushed("FLUSHALL, FLUSHDB or SWAPDB")
                feeds[index].catch_up(primary)  # which raises Flushed, unless that was of another database
            if primary.link.run_id in known:
                known[primary.link.run_id] = flushes

    def note_members(self) -> None:
        """Note today's processes. A replica counts its primary's flushes, and may be the next primary."""
        keyspace, known = self._source.keyspace, self._journal.state.flushes
        now = {each.link.run_id: known.get(each.link.run_id, _flushes(each)) for each in keyspace.primaries}
        for replica in (replica for shard in keyspace.topology.shards for replica in shard.replicas):
            with suppress(Failure), self._source.session.connect_briefly(replica.endpoint) as server:
                if server.info("replication").get("master_link_status") == "up":
                    now[server.link.run_id] = _flushes(server)
        self._journal.state.flushes = now
        self._journal.save()


def _flushes(server: ReadOnlyServer) -> int:
    return sum(calls for name, calls in server.command_calls().items() if name in _EMPTYING)
