"""Whether a server refuses writes, found out without sending one."""

from collections.abc import Iterator, Mapping

from remedis.core.results import Finding
from remedis.core.units import format_size
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext
from remedis.operations.diagnose.doctor.memory import raise_limit
from remedis.server.info import parse_fields
from remedis.toolkit.groups.writes import disk_refusal
from remedis.toolkit.keys.headroom import is_out_of_memory

_CODE = "writes-refused"
_REFUSALS = {
    "OOM": "it is over maxmemory now and then; free memory, or raise the limit",
    "MISCONF": "it cannot write to its disk; its log has the cause",
    "NOREPLICAS": "too few replicas keep up with it (min-replicas-to-write)",
    "READONLY": "it is a replica; point these clients at its primary",
    "CLUSTERDOWN": "its cluster is down",
}


def refusals(check: CheckContext) -> Iterator[Event]:
    """Yield a finding for each reason why the server refuses writes or cannot save.

    It looks at the disk, maxmemory, min-replicas-to-write, the cluster's state and CLIENT PAUSE.
    If none of them stops writes, it reports the refusals that clients have got while doctor looked.
    """
    causes = [*_disk(check), *_memory(check), *_replicas(check), *_cluster(check), *_paused(check)]
    yield from causes
    if not any(cause.code == _CODE for cause in causes):
        yield from _seen_by_clients(check)


def _disk(check: CheckContext) -> Iterator[Finding]:
    """Yield a finding if the last AOF write or snapshot failed, or the server answers MISCONF.

    It is critical, except for a failed snapshot that does not stop writes. If a failed snapshot does stop them, the
    remedy turns stop-writes-on-bgsave-error off.
    """
    server = check.server
    info = check.server.info("persistence")
    refusal = disk_refusal(server)
    if info.get("aof_last_write_status") == "err":
        message = "it cannot write its AOF. Free space on that disk, and it takes writes again by itself"
        yield Finding(_CODE if refusal else "save-failing", "critical", "disk", message)
    elif info.get("rdb_last_bgsave_status") == "err":
        folder = server.setting("dir")
        cause = (
            "its folder has been removed"
            if not folder and server.setting("save") is not None
            else f"look at the space and the rights in {folder or 'its folder'}"
        )
        if refusal:
            message = (
                f"it refuses all writes, since its last snapshot failed: {cause}. The remedy lets it take "
                "them, with no "
                "copy on disk; set that back once it saves again"
            )
            goal = ["stop-writes-on-bgsave-error=no"]
            yield check.finding(_CODE, "critical", "disk", message, "harden", only=True, set=goal, persist="none")
        else:
            message = f"its last snapshot failed, so a restart would lose data: {cause}"
            if server.setting("stop-writes-on-bgsave-error") == "no":
                message += ". Once it saves again, see whether stop-writes-on-bgsave-error is to stay off"
            yield Finding("save-failing", "warning", "disk", message)
    elif refusal:
        yield Finding(_CODE, "critical", "disk", f"it answers: {refusal}")


def _memory(check: CheckContext) -> Iterator[Finding]:
    """Yield a finding if a primary is over maxmemory and can evict nothing.

    It is critical, since writes are refused. The remedy raises the limit.
    """
    usage = check.memory
    if not (check.is_primary and is_out_of_memory(check.server, usage)):
        return
    message = (
        f"it uses {format_size(usage.used)}, which is over its maxmemory of {format_size(usage.limit)}, and can evict "
        f"nothing ({usage.policy}). If the machine has room, raise the limit, and then free memory in peace"
    )
    yield Finding(_CODE, "critical", "maxmemory", message, raise_limit(check))


def _replicas(check: CheckContext) -> Iterator[Finding]:
    """Yield a finding if a primary has fewer good replicas than min-replicas-to-write.

    INFO shows their number only while that setting is on. So where CONFIG is hidden, it is known to be at least 1.
    The finding is critical, and its remedy lowers the live setting to the number of good replicas.
    """
    good = check.member.replication.get("min_slaves_good_slaves")
    if check.is_primary and good and int(good) < int(needed := check.server.setting("min-replicas-to-write") or 1):
        message = (
            f"it takes writes only with {needed} replicas in step, and has {good}. Bring them back. The remedy lets it "
            "take writes until then, which a failure could lose"
        )
        goal = [f"min-replicas-to-write={good}"]
        yield check.finding(_CODE, "critical", "replicas", message, "harden", only=True, set=goal, persist="none")


def _cluster(check: CheckContext) -> Iterator[Finding]:
    """Yield a finding if a primary reports cluster_state:fail, in a cluster that has slots."""
    has_slots = any(node.ranges for node in check.member.nodes)
    if check.is_primary and has_slots and b"cluster_state:fail" in check.server.call("CLUSTER", "INFO"):
        message = "it holds the cluster to be down: a slot has no live owner, or it cannot reach most primaries"
        yield Finding(_CODE, "critical", "cluster", message)


def _paused(check: CheckContext) -> Iterator[Finding]:
    """Yield a critical finding if INFO clients shows that a CLIENT PAUSE still has more than 10 seconds to run.

    INFO is read once, with no waiting. Only Valkey shows a pause there.
    A shorter pause is ignored, since it may be that of a failover, which is over in a moment.
    """
    info = check.server.info("clients")
    if (left := int(info.get("paused_timeout_milliseconds", 0)) // 1000) > 10:
        yield Finding(_CODE, "critical", "pause", f"writes are paused for {left:,} s more; CLIENT UNPAUSE ends that")


def _seen_by_clients(check: CheckContext) -> Iterator[Finding]:
    """Yield a finding for each kind of refusal, such as OOM, whose count has risen while doctor looked."""
    now = check.server.info("errorstats")
    for code, cause in _REFUSALS.items():
        if (new := _errors(now, code) - _errors(check.errors, code)) > 0:
            yield Finding(_CODE, "critical", code, f"it refused {new:,} commands while doctor looked: {cause}")


def _errors(statistics: Mapping[str, str], code: str) -> int:
    """Return how often the server has answered with this error code. `statistics` is its INFO errorstats."""
    return int(parse_fields(statistics.get(f"errorstat_{code}", "count=0"))["count"])
