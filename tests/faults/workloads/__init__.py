"""For each writing task: its data, what the application does meanwhile, and what must be true at the end."""

from tests.faults.workloads import copy, fleet, removal, restore, roles, routines, split

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        removal.Trim,
        removal.TrimWithArchive,
        removal.TrimFullCache,
        removal.TrimVanishingKey,
        removal.Delete,
        removal.DeleteWithArchive,
        removal.DeleteFullCache,
        removal.DeleteKeyMadeAgain,
        removal.Expire,
        restore.Restore,
        restore.RestoreAfterOldDump,
        restore.RestoreOnTwoFleets,
        restore.RestoreDump,
        copy.CopyOut,
        copy.CopyIn,
        copy.CopyReplacing,
        split.Split,
        split.SplitOnTwoFleets,
        split.SplitSourceMadeAgain,
        split.SplitSourceVanishes,
        split.SplitTtlRenewed,
        split.SplitTtlRenewedTooLate,
        fleet.Rebalance,
        fleet.Harden,
        routines.Prune,
        routines.ApplySavedPlan,
        routines.Undo,
        routines.DropDangling,
        routines.Reclaim,
        roles.Failover,
        roles.Restart,
        roles.AddAndRemoveNode,
    )
}
