"""The cure for each cause, by its code. A cause that has none is described, and left alone."""

from remedis.operations.topology.repair import cluster, roles, sentinels, servers
from remedis.operations.topology.repair.case import Cure

CURES: dict[str, Cure] = {
    "no-primary": lambda cause, case: (cluster.replace_primaries if case.group.is_cluster else roles.one_primary)(
        cause, case
    ),
    "split-brain": roles.one_primary,
    "orphan-replica": roles.one_primary,
    "replica-diverged": roles.full_sync,
    "sentinel-blind": sentinels.restore_sight,
    "stale-sentinels": sentinels.refresh,
    "moved-nodes": cluster.reunite,
    "majority-lost": cluster.replace_primaries,
    "open-slots": cluster.close_slots,
    "ghost-node": cluster.forget_retired,
    "functions-differ": cluster.load_library,
    "busy-script": servers.end_script,
    "wont-start": servers.mend_and_start,
    "sync-failing": servers.mend_sync,
}
