"""Notices a primary that Sentinel has replaced, in a run that has selected no Sentinel.

For some ten seconds after a failover, the old primary still takes writes. They are lost when it becomes a replica.
"""

from contextlib import closing, suppress

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.keyspace.members import connect_to_sentinel
from remedis.keyspace.replication import within
from remedis.keyspace.routing import Router
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.groups.sentinels import Sentinel, greeting_sentinel, is_down, is_watched

_RECONNECT = 2.0  # seconds; Sentinel tries once a second


class DeposedCheck:
    """Asks a Sentinel about a watched primary that has lost a replica or has none, which is how a deposed one looks."""

    def __init__(self) -> None:
        """Start with no Sentinel. None is looked for until `require_primary` needs one."""
        self._sentinel_host: Host | None = None
        self._has_given_up = False
        self._has_waited = False

    def require_primary(self, context: PlanContext) -> None:
        """Raise TransientError while Sentinel is about to make the keyspace's primary a replica.

        Sentinel is asked only if it watches the primary, and that has no replica or fewer than earlier in the job.
        Where the run has selected a Sentinel, reading the topology has asked it already.
        If no Sentinel can be asked, report a warning and go on.
        """
        router = context.keyspace.router
        shard, server = router.topology.shards[0], router.primaries[0]
        has_its_replicas = len(shard.replicas) >= max(1, router.most_replicas)
        if router.is_cluster or router.sentinels or has_its_replicas or self._has_given_up:
            return
        if not self._is_watched(server):
            return
        if not (sentinel := self._read_sentinel(router)):
            self._has_given_up = True
            message = (
                "it lacks a replica, and its Sentinel could not be asked. If it has just been failed over, "
                "its data is stale and changes to it are lost. List and select a Sentinel"
            )
            context.report(Finding("sentinel-not-asked", "warning", shard.primary.name, message))
            return
        run_id = server.about.get("run_id")
        names_another = bool(run_id) and sentinel.primary["runid"].decode() != run_id
        # Sentinel demotes no server while its own primary is down.
        if sentinel.is_failing_over or (names_another and not is_down(sentinel.primary)):
            raise TransientError(f"Sentinel does not take {shard.primary.name} for the primary of {sentinel.service}")

    def _is_watched(self, server: ReadOnlyServer) -> bool:
        """Return whether a Sentinel watches this server. Wait once, up to 2 s, if it may just have been failed over.

        At the end of a failover, Sentinel drops its connections for a moment.
        """
        if is_watched(server):
            return True
        if self._has_waited or not _may_have_been_failed_over(server):
            return False
        self._has_waited = True
        return within(_RECONNECT, lambda: is_watched(server))

    def _read_sentinel(self, router: Router) -> Sentinel | None:
        """Find a Sentinel by its hello message on the primary, and return its view of the service, or None."""
        with suppress(Failure):
            primary = router.topology.shards[0].primary
            for _ in range(2):  # the end of a failover starts Sentinel's wait for its next greeting anew
                self._sentinel_host = self._sentinel_host or greeting_sentinel(
                    primary, router.primaries[0], router.fleet
                )
            if host := self._sentinel_host:
                with closing(connect_to_sentinel(host, router.session)) as connection:
                    return Sentinel.read(host, connection)
        return None


def _may_have_been_failed_over(server: ReadOnlyServer) -> bool:
    """Return whether a primary has lately had a replica, and someone has published on it, as Sentinels do."""
    had_replica = server.info("replication").get("repl_backlog_active") == "1"
    return had_replica and "cmdstat_publish" in server.info("commandstats")
