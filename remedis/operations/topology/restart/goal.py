"""The goal of a rolling restart: these processes are gone, and this server is the primary."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.groups.operation import CHOSEN_PRIMARY

_RELEASED_RECORD = "restart"  # the run id, whether it was a primary, and when its command was sent
_RELEASED_KEPT_FOR = 86_400  # seconds


@dataclass
class RestartGoal:
    """`primary` is to have its role back. It is None where Sentinel or the cluster tells the clients of a change."""

    run_ids: dict[str, str]  # by host
    primary: str | None
    since: float  # in seconds since 1970

    @classmethod
    def resolve(
        cls, context: PlanContext, servers: Mapping[str, ReadOnlyServer], primary: str | None, earlier: Any
    ) -> Self:
        kept = cls(**earlier) if earlier else cls._released(context, servers)
        run_ids = {name: kept.run_ids.get(name) or run_id_of(server) for name, server in servers.items()}
        # A failover since then is the operator's last word on who is the primary.
        is_overruled = context.records.get(context.keyspace, CHOSEN_PRIMARY, time.time() - kept.since)
        if primary and kept.primary and not is_overruled:
            return cls(run_ids, kept.primary, kept.since)
        return cls(run_ids, primary, time.time())

    def is_restarted(self, name: str, server: ReadOnlyServer) -> bool:
        return run_id_of(server) != self.run_ids[name]

    @classmethod
    def _released(cls, context: PlanContext, servers: Mapping[str, ReadOnlyServer]) -> Self:
        """Return what an earlier release has noted of an unfinished restart."""
        goal = cls({}, None, time.time())
        for name, server in servers.items():
            for record in context.records.starting_with(server, _RELEASED_RECORD):
                if record.name == _RELEASED_RECORD and time.time() - record.written < _RELEASED_KEPT_FOR:
                    goal.run_ids[name], was_primary, _ = record.value
                    goal.since = min(goal.since, record.written)
                    goal.primary = name if was_primary else goal.primary
        return goal


def released_records(context: PlanContext, servers: Mapping[str, ReadOnlyServer]) -> list[int]:
    """Return the ids of an earlier release's records, which go when the goal does."""
    found = (each for server in servers.values() for each in context.records.starting_with(server, _RELEASED_RECORD))
    return [record.id for record in found if record.name == _RELEASED_RECORD]


def run_id_of(server: ReadOnlyServer) -> str:
    if not (run_id := server.about.get("run_id")):
        raise Failure(f"{server.endpoint.address} has no run id, so its restart could not be verified")
    return run_id
