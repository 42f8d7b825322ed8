"""Moving slots by the servers' own atomic migration: Redis 8.4 and Valkey 9 each have one."""

import re
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.framework.context import ApplyContext
from remedis.framework.events import Event, Progress
from remedis.keyspace.cluster import as_ranges
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict
from remedis.toolkit.groups.slots.replicas import ReplicaWatch

# Each task forks the source once. Between tasks the run can pause or stop.
TASK_SLOTS = 8192
TASK_KEYS = 1_000_000
TASK_RANGES = 500
# Where the target has replicas, a task's keys are copied first.
SPOOLED_TASK_KEYS = 100_000
SPOOLED_TASK_BYTES = 64 * 2**20
_DONE = (b"completed", b"success")
_FAILED = (b"failed", b"canceled", b"cancelled")
_MAX_RETRIES = 3  # Redis tries a failed import again for ever


def obstacle(source: Member, target: Member) -> str | None:
    """Return why these two nodes cannot use atomic migration, or None if they can.

    Their releases may have none in common, or a Valkey source may lack a masterauth or have several databases.
    """
    if not any(
        all(peer.server.offers(name) for peer in (source, target))
        for name in ("cluster|migration", "cluster|migrateslots")
    ):
        return f"{source.server.release} and {target.server.release} have no atomic migration in common"
    valkey = source.server.offers("cluster|migrateslots")
    if valkey and target.host.endpoint.password and source.server.setting("masterauth") == "":
        return f"{source.name} needs masterauth to log in to {target.name}"
    # Seen on 9.1.0: the changes that follow the snapshot go to its last database until one selects another.
    if valkey and (source.server.setting("cluster-databases") not in (None, "1") or any(source.server.databases())):
        return f"{source.name} has several databases, and Valkey can put writes into the wrong one during a migration"
    return None


def tasks(server: ReadOnlyServer) -> list[dict[str, Any]]:
    """Return the atomic migrations that a node lists, also ended ones. A node without that feature has none."""
    if server.offers("cluster|migration"):
        return [as_dict(task) for task in server.call("CLUSTER", "MIGRATION", "STATUS", "ALL")]
    if server.offers("cluster|migrateslots"):
        return [as_dict(task) for task in server.call("CLUSTER", "GETSLOTMIGRATIONS")]
    return []


def busy(server: ReadOnlyServer) -> bool:
    """Return whether an atomic migration is still at work on a node.

    A migration goes on after the client that started it has died, and so does the removal of what has moved.
    """
    if re.search(rb"active_trim_running:[1-9]", server.call("CLUSTER", "INFO")):
        return True
    return any(task["state"] not in (*_DONE, *_FAILED) for task in tasks(server))


def move(
    context: ApplyContext,
    source: Member,
    target: Member,
    slots: Sequence[int],
    watch: ReplicaWatch,
    progress: Progress,
) -> Iterator[Event]:
    """Move the slots from source to target by the servers' atomic migration, and yield `progress` until it ends.

    Raise Failure if it fails, and TransientError if the server refuses or forgets it. If `watch` shows that the target
    has lost a replica, cancel the migration and raise TransientError.
    """
    # Redis is told on the target, and Valkey on the source.
    on_target = target.server.offers("cluster|migration")
    server = context.writable((target if on_target else source).server)
    ends = list(chain.from_iterable(as_ranges(slots)))
    earlier = {_identity(task) for task in tasks(server)}
    try:
        if on_target:
            server.call("CLUSTER", "MIGRATION", "IMPORT", *ends)
        else:
            server.call("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", *ends, "NODE", target.id)
    except CommandError as refusal:
        if refusal.code != "ERR":
            raise
        raise TransientError(f"the migration was not taken: {refusal}") from None
    started = time.monotonic()
    while True:
        time.sleep(min(0.2, 0.002 + (time.monotonic() - started) / 50))
        if not (task := next((task for task in tasks(server) if _identity(task) not in earlier), None)):
            raise TransientError("the server has forgotten the migration")
        if task["state"] in _DONE:
            return
        if watch.replicas and not watch.all_connected():
            cancel = ("MIGRATION", "CANCEL", "ID", task["id"]) if on_target else ("CANCELSLOTMIGRATIONS",)
            server.pipeline([("CLUSTER", *cancel)], allow=("ERR",))  # it may have ended just now
            raise TransientError(f"a replica of {target.name} has stopped following it")
        if task.get("retries", 0) > _MAX_RETRIES:
            server.call("CLUSTER", "MIGRATION", "CANCEL", "ID", task["id"])
        elif task["state"] not in _FAILED or (on_target and task["state"] == b"failed"):
            yield progress
            continue
        target.server.call("PING")  # a target that is down is no final failure
        why = (task.get("last_error") or task.get("message") or task["state"]).decode(errors="replace")
        raise Failure(
            f"the migration from {source.name} to {target.name} failed, and its slots stay where they were: {why}"
        )


def _identity(task: dict[str, Any]) -> object:
    """Return what identifies an atomic migration: its id on Redis, and its name on Valkey."""
    return task.get("id") or task.get("name")
