"""Checks of the link between a primary and its replicas."""

import math
import time
from collections.abc import Iterator

from remedis.core.results import Finding
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event
from remedis.keyspace.members import replica_addresses, replicas_in
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable, watch
from remedis.toolkit.groups.replicas import lacks_masterauth

_ACK_WAIT = 2.2  # a replica reports its offset once a second
_RATE_WINDOW = 0.25  # seconds, at least, over which writes are measured
_SYNC_SPEED = 50 * 2**20  # bytes a second
_SYNC_START = 5  # seconds before a sync's first byte
_LEAST_LIMIT = 16 * 2**20
_STOCK_LIMIT = 256 * 2**20


def lag(check: CheckContext) -> Iterator[Event]:
    """Yield a critical finding if this replica's link is down, and a warning for each replica that is behind.

    Replicas get about two seconds to reach this server's present offset. The number that do not is recorded as a
    metric. Raise NotApplicable for a primary without replicas.
    """
    info = check.server.info("replication")
    if info.get("master_link_status") == "down":
        message = (
            "this replica has no link to its primary, "
            f"{info['master_host']}:{info['master_port']}, so its data grows stale. Its log says why"
        )
        yield Finding("replica-lag", "critical", "replication", message)
    if not replicas_in(info):
        if check.is_primary:
            raise NotApplicable
        return
    offset = int(info["master_repl_offset"])
    started = time.monotonic()
    ticks = watch(_ACK_WAIT, "waiting for the replicas")
    while (behind := [r for r in replicas_in(info) if r["state"] != "online" or int(r["offset"]) < offset]) and (
        tick := next(ticks, None)
    ):
        yield tick
        info = check.server.info("replication")
    check.metrics["replicas_behind"] = len(behind)
    for replica in behind:
        gap = format_size(int(info["master_repl_offset"]) - int(replica["offset"]))
        waited = format_duration(max(time.monotonic() - started, int(replica["lag"])))
        message = f"is {gap} and at least {waited} behind" if replica["state"] == "online" else "is still synchronising"
        message += ". Pause bulk writes until it has caught up"
        yield Finding("replica-lag", "warning", f"{replica['ip']}:{replica['port']}", message)


def resync(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if the replicas' output buffer limit looks too small for a full sync to finish.

    A replica's buffer must hold all writes that come during a full sync, or that sync starts again.
    The write rate is measured for a moment, and the remedy raises the limit.
    Raise NotApplicable unless this is a primary that has replicas or has served a full sync.
    """
    replicas = replicas_in(check.member.replication)
    syncs = int(check.stats.get("sync_full", 0))
    words = (check.server.setting("client-output-buffer-limit") or "").replace("replica", "slave").split()
    if not (check.is_primary and (replicas or syncs) and "slave" in words):
        raise NotApplicable
    if not (limit := int(words[words.index("slave") + 1])):
        return
    yield from watch(check.started + _RATE_WINDOW - time.monotonic(), "measuring writes")
    written = int(check.server.info("replication")["master_repl_offset"]) - int(
        check.member.replication["master_repl_offset"]
    )
    rate = written / (time.monotonic() - check.started)
    duration = _SYNC_START + check.memory.used / _SYNC_SPEED
    repeated = syncs > len(replicas) + 1
    overrun = repeated and int(check.stats.get("client_output_buffer_limit_disconnections", 0))
    needed = max(
        _LEAST_LIMIT, rate * duration, 2 * limit if overrun and any(r["state"] != "online" for r in replicas) else 0
    )
    if limit >= needed:
        return
    message = (
        f"a replica is dropped once it is {format_size(limit)} behind. Writes come at {format_size(rate)} a second, "
        f"and a full sync takes about {format_duration(duration)}"
    )
    if repeated:
        message += f"; there have been {syncs:,} full syncs"
    megabytes = math.ceil(max(_STOCK_LIMIT, 2 * needed) / 2**20)
    goal = f"client-output-buffer-limit=replica {megabytes}mb {megabytes // 2}mb 60"
    yield check.finding(
        "resync-risk", "warning", "client-output-buffer-limit", message, "harden", only=True, set=[goal]
    )


def masterauth(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if the group needs a password and this server has no masterauth.

    It may connect to one replica to find out. Raise NotApplicable for a primary without replicas.
    Without one it cannot follow another primary after a failover. The remedy is `harden --masterauth`.
    """
    context = check.context
    addresses = replica_addresses(check.member.replication)
    if check.is_primary and not addresses:
        raise NotApplicable
    peers = [check.server]
    if check.server.setting("masterauth") == "" and addresses and not check.server.setting("requirepass"):
        peers.extend(context.session.connect(replica.endpoint) for replica in check.member.replicas(context.fleet)[:1])
    if lacks_masterauth(check.server, peers):
        message = "its group wants a password and it has none to log in with, so after a failover it cannot follow"
        yield check.finding("no-masterauth", "warning", "masterauth", message, "harden", only=True, masterauth=True)
