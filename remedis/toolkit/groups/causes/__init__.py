"""Why a group is broken. `doctor` reports these causes, and `repair` cures the same ones.

To add a cause, write a finder in its subject's module and list it here. Give its code a line in `CAUSES` of doctor's
catalog, and its cure one in `CURES` of repair. A finder gets every kind of group, even one of which no server answers.
"""

from remedis.framework.context import PlanContext
from remedis.toolkit.groups.causes import cluster, foreign, roles, sentinels, servers
from remedis.toolkit.groups.causes.cause import Cause, Finder
from remedis.toolkit.groups.picture import Group

__all__ = ["Cause", "causes_of"]

# In the order of their cures. A cause hides the later ones that it explains.
FINDERS: list[Finder] = [
    servers.busy_script,
    servers.wont_start,
    cluster.cloned_nodes,
    roles.unplaced_primary,
    foreign.foreign_primary,
    foreign.foreign_watch,
    roles.split_brain,
    roles.orphan_replica,
    sentinels.sentinel_blind,  # after the strays are saved, since a Sentinel that sees one erases it
    roles.no_primary,
    sentinels.stale_sentinels,
    cluster.moved_nodes,
    cluster.lost_shards,
    cluster.mixed_up_epochs,
    cluster.open_slots,
    cluster.retired_nodes,
    cluster.functions_differ,
    servers.sync_failing,
    roles.replica_diverged,
]


def causes_of(group: Group, context: PlanContext) -> list[Cause]:
    """Return why the group is broken, in the order of the cures, without the causes that an earlier one explains."""
    found: list[Cause] = []
    for finder in FINDERS:
        explained = {code for cause in found for code in cause.explains}
        found += [cause for cause in finder(group, context) if cause.code not in explained]
    return found
