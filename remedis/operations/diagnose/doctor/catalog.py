"""Every check: those that are built in, and those that other packages add through an entry point."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any, NoReturn

from remedis.core.errors import Failure
from remedis.operations.diagnose.doctor import (
    cluster,
    connections,
    exposure,
    families,
    kernel,
    keys,
    leftovers,
    load,
    memory,
    recent,
    redundancy,
    replication,
    settings,
    ttls,
    users,
    vitals,
    writes,
)
from remedis.operations.diagnose.doctor.declaration import Check, Urgency

ENTRY_POINT_GROUP = "remedis.checks"
CAUSE, OUTAGE, SLOW, RECENT, RISK, WASTE, SETTINGS = Urgency

# The codes of `toolkit.groups.causes`, which are found once for each group.
CAUSES = {
    "busy-script": CAUSE,
    "wont-start": CAUSE,
    "sync-failing": CAUSE,
    "no-primary": CAUSE,
    "split-brain": CAUSE,
    "orphan-replica": CAUSE,
    "sentinel-blind": CAUSE,
    "stale-sentinels": CAUSE,
    "replica-diverged": RISK,
    "moved-nodes": CAUSE,
    "majority-lost": CAUSE,
    "open-slots": RISK,
    "functions-differ": RISK,
}
# They run in this order: those that watch the traffic before those that add to it, and memory after its parts.
BUILT_IN = (
    Check("load", load.saturation, {"saturated": SLOW}, gauges={"main_thread_load": "The share of time at work."}),
    Check("new connections", load.connection_storm, {"connection-storm": SLOW}),
    Check("hot keys", load.hot_keys, {"hot-key": WASTE}),
    Check(
        "recent events",
        recent.events,
        dict.fromkeys(["restarted", "failed-over", "errors", "evicting"], RECENT),
    ),
    Check(
        "lazy-free backlog",
        vitals.lazy_free_backlog,
        {"lazy-free-backlog": WASTE},
        gauges={"lazyfree_pending_objects": "Keys that wait to be freed in the background."},
    ),
    Check(
        "slow commands",
        vitals.slow_commands,
        {"stall": SLOW},
        gauges={"worst_stall_seconds": "The longest recent stall."},
    ),
    Check("latency events", vitals.latency_events, {"stall": SLOW}),
    Check("hardening", settings.hardening, {"not-hardened": SETTINGS}),
    Check("replica settings", settings.drift, {"replica-differs": SETTINGS}, names_hosts=True),
    Check(
        "persistence",
        settings.persistence,
        {"restart-would-lose": RISK, "not-persisted": SETTINGS, "awaits-restart": SETTINGS},
    ),
    Check("password", exposure.password, {"no-password": RISK}),
    Check("certificate", exposure.certificate, {"cert-expiring": RISK}),
    Check("memory limit", exposure.memory_limit, {"no-maxmemory": RISK}),
    Check("copy on disk", exposure.copy_on_disk, {"no-persistence": RISK}),
    Check("kernel", kernel.kernel, {"kernel": SETTINGS}),
    Check(
        "replication",
        replication.lag,
        {"replica-lag": RISK},
        gauges={"replicas_behind": "Replicas that are more than two seconds behind."},
        names_hosts=True,
    ),
    Check("replica buffer", replication.resync, {"resync-risk": RISK}),
    Check("masterauth", replication.masterauth, {"no-masterauth": RISK}),
    Check("users", users.in_the_group, {"users-differ": RISK}, names_hosts=True),
    Check("saved users", users.in_the_files, {"users-differ": RISK}),
    Check(
        "connections",
        connections.near_limit,
        {"clients-near-limit": OUTAGE},
        gauges={"connections": "Connections that count towards maxclients.", "connections_limit": "maxclients."},
    ),
    Check("client buffers", connections.large_buffers, {"client-buffer": CAUSE}, {"client-buffer": ["evicting"]}),
    Check("scripts", memory.scripts, {"script-cache": OUTAGE}, gauges={"cached_scripts": "Scripts in the cache."}),
    Check("fragmentation", memory.fragmentation, {"fragmentation": WASTE}),
    Check("sampled keys", keys.sampled_keys, {"blocking-expiry": RISK, "big-key": WASTE}),
    Check("TTLs", families.missing_ttls, {"family-without-ttl": WASTE, "missing-ttl": WASTE}),
    Check("lengths of TTLs", ttls.lengths, {"expiry-wave": RISK, "long-ttl": WASTE}),
    Check("eviction policy", families.eviction, {"eviction-risk": RISK}),
    Check("streams", leftovers.streams, {"orphan-pending": WASTE, "dead-group": WASTE}),
    Check("sets", leftovers.dangling_members, {"dangling-members": WASTE}),
    Check(
        "memory",
        memory.account,
        {"memory": SLOW},
        gauges={
            "memory_used_bytes": "Memory that counts towards maxmemory.",
            "memory_limit_bytes": "maxmemory; 0 where there is none.",
        },
    ),
    Check("writes", writes.refusals, {"writes-refused": OUTAGE, "save-failing": RISK}, {"writes-refused": ["errors"]}),
    Check(
        "cluster nodes",
        cluster.nodes,
        {"cluster-down": CAUSE, "node-down": CAUSE, "ghost-node": RISK, "not-joined": SETTINGS},
        names_hosts=True,
    ),
    Check("stranded keys", cluster.keys_out_of_place, {"keys-stranded": RISK}, names_hosts=True),
    Check(
        "redundancy",
        redundancy.redundancy,
        {"no-quorum": OUTAGE, "no-replica": RISK, "sentinel-down": RISK, "same-machine": RISK},
        names_hosts=True,
    ),
    Check(
        "cluster skew", cluster.skew, dict.fromkeys(["skew-ops", "skew-bytes", "skew-keys"], WASTE), names_hosts=True
    ),
)


@cache
def checks() -> tuple[Check, ...]:
    """Return the built-in checks, and then those of other packages."""
    added = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name)
    return *BUILT_IN, *map(_plug_in, added)


def codes() -> list[str]:
    """Return the code of every kind of finding that doctor can report, the most urgent first."""
    urgencies = CAUSES | {code: urgency for check in checks() for code, urgency in check.codes.items()}
    return [*sorted(urgencies, key=urgencies.__getitem__), "not-checked"]


def _plug_in(entry_point: Any) -> Check:
    """Load the check that another package's entry point names.

    If that fails, return a check that raises Failure when it runs, so that it never seems to pass.
    """
    try:
        check = entry_point.load()
        if not isinstance(check, Check):
            raise TypeError("it is no remedis.Check")
    except (Exception, SystemExit) as error:  # whatever another package does, our own checks must run
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]

        def refuse(_: object) -> NoReturn:
            """Raise Failure with the reason why the plug-in could not be loaded."""
            raise Failure(f"the plug-in {entry_point.value} cannot be loaded: {cause}")

        return Check(entry_point.name, refuse, {})
    return check
