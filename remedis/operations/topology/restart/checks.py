"""What must hold before a server is restarted."""

import shlex
from collections.abc import Collection, Iterator

from remedis.core.errors import Failure, FileAccessError, UnusableConfig
from remedis.core.results import Finding
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import ledger
from remedis.toolkit.config.at_start import harm_at_start
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.goals import Goal, right_by_default, same, shown
from remedis.toolkit.config.live import read_live
from remedis.toolkit.config.risks import startup_faults
from remedis.toolkit.groups.group import Peer, ServerGroup
from remedis.toolkit.groups.persistence import config_files, role_obstacle
from remedis.toolkit.groups.planner import Roles, replicas_of

# The settings whose loss would hurt most, with the value that a server has if no file names them.
_DEFAULTS = {
    "maxmemory": "0",
    "maxmemory-policy": "noeviction",
    "appendonly": "no",
    "masterauth": "",
    "requirepass": "",
    "min-replicas-to-write": "0",
    "notify-keyspace-events": "",
    "stop-writes-on-bgsave-error": "yes",
}


def restart_script(host: Host) -> str | None:
    if command := host.text("redis_restart_command"):
        return command
    service = host.text("redis_service")
    return f"systemctl restart -- {shlex.quote(service)}" if service else None


def is_durable(context: PlanContext, peer: Peer) -> bool:
    """Whether it would come back with its data from its own disk, or has none to lose."""
    server = peer.live
    if not server.databases():
        return True
    persistence, files = server.info("persistence"), config_files(context, peer)
    try:
        saved_aof = files.lasts(files.load(), Goal("appendonly", "yes")) if files.main else None
    except UnusableConfig:  # as in a container
        saved_aof = None
    if saved_aof is not None and not _would_load_its_own_files(server, files):
        return False
    has_aof = persistence.get("aof_enabled") == "1"
    if saved_aof is not None and saved_aof != has_aof:  # it would start from the wrong file
        return False
    if has_aof:
        return persistence.get("aof_last_write_status") == "ok" and persistence.get("aof_rewrite_in_progress") == "0"
    saves_as_it_stops = "nosave" not in (server.setting("shutdown-on-sigterm") or "")
    return saves_as_it_stops and bool(server.setting("save")) and persistence.get("rdb_last_bgsave_status") == "ok"


def _would_load_its_own_files(server: ReadOnlyServer, files: ConfigFiles) -> bool:
    """A CONFIG SET may have had it save elsewhere than its files say."""
    configuration = files.load()
    name, folder = (files.on_command_line(each) or files.saved(configuration, each) for each in ("dbfilename", "dir"))
    if server.setting("dbfilename") not in (None, name or "dump.rdb"):
        return False
    live_folder = server.setting("dir")
    if not (folder and live_folder and folder.startswith("/")) or folder.rstrip("/") == live_folder:
        return True
    return files.machine.real_path(folder) == live_folder


def check_server(context: PlanContext, group: ServerGroup, peer: Peer, roles: Roles) -> Iterator[Finding]:
    """Raises Failure where the restart would go wrong."""
    files, role = config_files(context, peer), roles[peer.name]
    try:
        fault = next(startup_faults(files.load(), peer.live.release), None) if files.main else None
    except FileAccessError as error:
        fault = None
        yield Finding("not-checked", "info", peer.name, f"its config file was not checked: {error}")
    if fault:
        raise Failure(f"{peer.name} would not start with its files as they are: {fault}")
    yield from _unsaved_settings(context, peer)
    primary = group.peers[role.primary or peer.name]
    replicas = sum(replica.healthy for replica in replicas_of(roles, primary.name))
    for possible_primary in (primary, peer):
        if replicas and int(possible_primary.live.setting("min-replicas-to-write") or 0) >= replicas:
            raise Failure(
                f"{possible_primary.name} has min-replicas-to-write {replicas} or more, so it would refuse "
                "writes meanwhile"
            )
    if (
        replicas
        and not (group.is_cluster or group.sentinels or role.primary)
        and (obstacle := role_obstacle(context, peer))
    ):
        raise Failure(f"{peer.name} would come back as a second primary, since its role cannot be saved: {obstacle}")
    if replicas and not (group.is_cluster or group.sentinels or role.primary):
        message = "nothing tells its clients of a failover, so their writes fail until it is back and has caught up"
        yield Finding("downtime", "warning", peer.name, message)
    if not role.primary and role.serves and not replicas:
        yield Finding("downtime", "warning", peer.name, "has no replica, so its keys are away until it has loaded them")


def _unsaved_settings(context: PlanContext, peer: Peer) -> Iterator[Finding]:
    """Those that were set live, and that the restart will take back. Raises Failure where that would cost data."""
    files, record = config_files(context, peer), ledger.load(context.on(peer.host))
    try:
        configuration = files.load()
    except FileAccessError:
        return
    for name in ("maxmemory", "databases"):
        value = files.on_command_line(name) or files.saved(configuration, name)
        if value and (harm := harm_at_start(peer.live, name, value)):
            raise Failure(f"{peer.name} is not restarted with its files as they are: {harm}")
    lost = []
    for name, live in read_live(peer.live, {*_DEFAULTS, *record.unsaved} - record.at_restart.keys()).items():
        saved = files.saved(configuration, name)
        if not same(name, (_DEFAULTS.get(name, "") if saved is None else saved), live) and not right_by_default(
            Goal(name, live), peer.live.release
        ):
            lost.append(f"{name} {shown(name, live)}")
    if lost:
        message = (
            f"its config file lacks {first_few(sorted(lost), 5)}, so the restart takes that back. `harden --set` "
            "saves it"
        )
        yield Finding("not-persisted", "warning", peer.name, message)


def require_quorum(group: ServerGroup, roles: Roles, names: Collection[str]) -> None:
    """Of the primaries that vote in a cluster. One that hands over first is never missed."""
    voters = [role for role in roles.values() if role.serves and not role.primary]
    alone = [role for role in voters if role.name in names and not replicas_of(roles, role.name)]
    if group.is_cluster and alone and len(voters) > 1 and sum(role.healthy for role in voters) - 1 <= len(voters) // 2:
        raise Failure(f"without {alone[0].name} most primaries would be away, and the whole cluster would stop")


def require_sentinel_quorum(group: ServerGroup, name: str) -> None:
    sentinels = group.sentinels
    if (left := len(sentinels.live) - 1) < sentinels.needed:
        raise Failure(
            f"without {name} {count(left, 'Sentinel')} would be left, and a failover needs {sentinels.needed}"
        )
