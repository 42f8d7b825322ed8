"""The cure for each cause, by its code. A cause that has none is described, and left alone."""

from remedis.operations.topology.repair import cluster, full_sync, roles, sentinels, servers, takeover
from remedis.operations.topology.repair.case import Cure

# These cures let Sentinel or the cluster change roles, which can erase the very copy that a refusal has spared.
FREES_ROLES = ("sentinel-blind", "stale-sentinels", "moved-nodes")
# So they wait while any other cause is refused, except these, which leave no running server's data at stake.
SAFE_TO_LEAVE = ("wont-start", "open-slots", "ghost-node", "functions-differ")
# After these cures the group has other members, so a plan cannot tell whether they will be enough.
BRINGS_OR_DROPS_MEMBERS = ("busy-script", "wont-start", "stale-sentinels", "moved-nodes")

CURES: dict[str, Cure] = {
    "no-primary": lambda cause, case: (takeover.replace_primaries if case.group.is_cluster else roles.one_primary)(
        cause, case
    ),
    "split-brain": roles.one_primary,
    "orphan-replica": roles.one_primary,
    "replica-diverged": full_sync.full_sync,
    "sentinel-blind": sentinels.restore_sight,
    "stale-sentinels": sentinels.refresh,
    "moved-nodes": cluster.reunite,
    "majority-lost": takeover.replace_primaries,
    "open-slots": cluster.close_slots,
    "ghost-node": cluster.forget_retired,
    "functions-differ": cluster.load_library,
    "busy-script": servers.end_script,
    "wont-start": servers.mend_and_start,
    "sync-failing": servers.mend_sync,
}
