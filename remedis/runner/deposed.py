"""Notices a primary that Sentinel has replaced, in a run that has selected no Sentinel.

For some ten seconds after a failover, the old primary still takes writes. They are lost when it becomes a replica.
"""

from contextlib import closing, suppress

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.keyspace.members import connect_to_sentinel
from remedis.toolkit.groups.sentinels import Sentinel, greeting_sentinel, is_down, is_watched


class DeposedCheck:
    """Asks a Sentinel about a watched primary that has no replica, which is how a deposed one looks."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self._sentinel_host: Host | None = None
        self._has_given_up = False

    def require_primary(self) -> None:
        """Raise TransientError while Sentinel is about to make the keyspace's primary a replica."""
        router = self._context.keyspace.router
        shard, server = router.topology.shards[0], router.primaries[0]
        if router.is_cluster or router.sentinels or shard.replicas or self._has_given_up or not is_watched(server):
            return
        if not (sentinel := self._read_sentinel()):
            self._has_given_up = True
            message = (
                "it has no replica, and its Sentinel could not be asked. If it has just been failed over, "
                "these changes are lost. List and select a Sentinel"
            )
            self._context.report(Finding("sentinel-not-asked", "warning", shard.primary.name, message))
            return
        run_id = server.about.get("run_id")
        names_another = bool(run_id) and sentinel.primary["runid"].decode() != run_id
        # Sentinel demotes no server while its own primary is down.
        if sentinel.is_failing_over or (names_another and not is_down(sentinel.primary)):
            raise TransientError(f"Sentinel does not take {shard.primary.name} for the primary of {sentinel.service}")

    def _read_sentinel(self) -> Sentinel | None:
        router = self._context.keyspace.router
        with suppress(Failure):
            primary = router.topology.shards[0].primary
            self._sentinel_host = self._sentinel_host or greeting_sentinel(primary, router.primaries[0], router.fleet)
            if host := self._sentinel_host:
                with closing(connect_to_sentinel(host, router.session)) as connection:
                    return Sentinel.read(host, connection)
        return None
