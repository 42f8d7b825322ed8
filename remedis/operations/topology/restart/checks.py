"""What must hold before a server is restarted."""

import shlex
from collections.abc import Collection, Generator, Iterator

from remedis.core.errors import Failure, FileAccessError
from remedis.core.results import Finding
from remedis.core.text import count, first_few
from remedis.core.units import format_duration, format_size
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.operations.topology.restart.growth import check_growth
from remedis.server.certificate import served_certificate
from remedis.server.conf import canonical
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import Release
from remedis.server.memory import Memory
from remedis.toolkit.config import guard, ledger
from remedis.toolkit.config.at_start import harms_at_start, needs_restart, return_as_replica
from remedis.toolkit.config.borrowed import still_borrowed
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.goals import Goal, right_by_default, same, shown
from remedis.toolkit.config.live import read_live
from remedis.toolkit.config.logins import DEFAULT_USER, User, live_users, lost_logins, refused_login, unsaved_logins
from remedis.toolkit.config.neighbours import shared_data_file
from remedis.toolkit.config.restart_command import unit_of
from remedis.toolkit.config.tls import TlsFiles, faults_of, settings_at_start, uses_tls
from remedis.toolkit.groups.comeback import obstacles_to_comeback
from remedis.toolkit.groups.persistence import config_files, has_its_role_saved, role_obstacle
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Roles, replicas_of
from remedis.toolkit.groups.settings import (
    DEFAULTS,
    makes_keys_grow,
    may_change_at_start,
    read_settings,
    replicas_needed,
    require_defaults,
)
from remedis.toolkit.groups.successor import commands_in_use, gives_stale_reads, library_count, users_from
from remedis.toolkit.groups.tls_links import check_links
from remedis.toolkit.keys.headroom import MOST_GROWTH

# These are renamed away in order to stop the clients that send them.
_RENAMED_ON_PURPOSE = ("flushall", "flushdb", "keys")
# A server writes these to its AOF and its replicas by itself: when keys expire, or in the place of other commands.
_WRITTEN_BY_SERVERS = "del unlink select ping multi exec set pexpireat persist srem hdel hpexpireat xclaim xgroup"
# Without its RDB preamble, a new AOF is made of these.
_IN_A_PLAIN_AOF = "select set rpush sadd zadd hmset pexpireat hpexpireat xadd xsetid xgroup xclaim function"


def saves_its_data(member: Member) -> bool:
    """Return whether a server has an AOF or else save points, and its last write of that file has succeeded."""
    info = member.server.info("persistence")
    if info.get("aof_enabled") == "1":
        return info.get("aof_last_write_status") == "ok"
    return bool(member.server.setting("save")) and info.get("rdb_last_bgsave_status") == "ok"


def is_durable(member: Member) -> bool:
    """Return whether a server saves its data to its own disk, or has none to lose."""
    return not _holds_data(member) or saves_its_data(member)


def _holds_data(member: Member) -> bool:
    """Return whether a server has keys or functions."""
    return bool(member.server.databases() or library_count(member))


def check_server(context: PlanContext, group: Group, member: Member, roles: Roles) -> Iterator[Finding]:
    """Raise Failure if a restart of this server would lose data, logins, settings or its role, or stop writes.

    Yield findings for what it will cost: downtime, a fork, stale reads, evictions, or settings that are not saved.
    Another says if its files cannot be checked. `roles` are those just before the restart.
    """
    role = roles[member.name]
    primary = group.members.get(role.primary or "")
    if primary:
        require_defaults([member, *group.chain_below(member)])
        _require_enough_replicas(group, roles, member, primary)
        _require_lasting_role(context, group, member, primary)
    try:
        yield from _check_files(context, member, primary, role.next_release)
    except FileAccessError as error:
        _require_nothing_to_lose(member, error, has_the_only_copy=not primary)
        yield Finding("not-checked", "info", member.name, f"its config file was not checked: {error}")
    if not primary and _holds_data(member):
        _require_own_data_file(context, member)
    has_aof = member.info.get("aof_enabled") == "1"
    is_saved_first = has_aof if primary else role.serves and saves_its_data(member)
    command = "BGREWRITEAOF" if has_aof else "BGSAVE"
    if is_saved_first and member.server.offers("info") and not member.server.offers(command.lower()):
        raise Failure(f"{member.name} must save its data before its restart, and {command} is renamed away")
    if primary and is_saved_first:
        yield Finding("forks", "info", member.name, "forks to write its AOF anew first, and lags behind meanwhile")
    if not primary and role.serves:
        saving = f". Before that it forks for {command}, and writes wait until that has ended"
        yield Finding("downtime", "warning", member.name, _downtime(group, member) + saving * is_saved_first)
    elif member.is_primary and not (group.is_cluster or group.sentinels):
        message = "nothing tells its clients of a failover, so their writes fail until it is back and has caught up"
        yield Finding("downtime", "warning", member.name, message)
    if primary and _would_answer_without_its_data(group, member):
        message = (
            "saves nothing to disk, so from its start until its sync it tells readers that keys are missing, or gives "
            "them the values of an old dump. Keep readers away from it, or set `save` first"
        )
        yield Finding("stale-reads", "warning", member.name, message)
    if member.is_primary and (memory := Memory.of(member.server)).evicts and not memory.room:
        message = (
            f"is about at its maxmemory, so the restart can make it evict keys ({memory.policy}). To keep them, raise "
            "maxmemory on it and its replicas first"
        )
        yield Finding("near-maxmemory", "warning", member.name, message)


def _downtime(group: Group, member: Member) -> str:
    """Return the warning text that a primary has no replica, so that its keys are away during its restart.

    With cluster-require-full-coverage, the text adds that a long restart stops all shards.
    """
    message = "has no replica, so its keys are away until it has loaded them"
    if len(group.primaries) > 1 and member.server.setting("cluster-require-full-coverage") == "yes":
        timeout = format_duration(int(member.server.setting("cluster-node-timeout") or 0) / 1000)
        message += f". If that takes over {timeout}, ALL shards stop meanwhile, by cluster-require-full-coverage"
    return message


def _would_answer_without_its_data(group: Group, member: Member) -> bool:
    """Return whether clients read from a server that would come back as a replica, and answer before it has data."""
    if not member.is_primary:
        return gives_stale_reads(member) and not is_durable(member)
    keeps_its_clients = not (group.is_cluster or group.sentinels)
    return keeps_its_clients and not is_durable(member) and member.server.setting("replica-serve-stale-data") != "no"


def _require_own_data_file(context: PlanContext, member: Member) -> None:
    """Raise Failure if this server and another listed one have a data file in common."""
    if shared := shared_data_file(context, member.host, member.server):
        raise Failure(
            f"{member.name} and {shared.neighbour} both save to {shared.path}, so one could come back with the other's "
            "data. Give each its own dir"
        )


def _require_enough_replicas(group: Group, roles: Roles, member: Member, primary: Member) -> None:
    """Raise Failure if the primary would fall below its min-replicas-to-write while this replica is away."""
    left = sum(replica.healthy for replica in replicas_of(roles, primary.name)) - 1
    needed = replicas_needed(read_settings(primary))
    if needed > left and not roles[primary.name].primary:
        raise Failure(f"{primary.name} has min-replicas-to-write {needed}, so it would refuse writes meanwhile")


def _require_lasting_role(context: PlanContext, group: Group, member: Member, primary: Member) -> None:
    """Raise Failure if a replica could come back as a second primary, since its role cannot be saved.

    In a cluster or under Sentinel nothing is raised, since those make it a replica again.
    """
    is_saved = group.primary_of(member) == primary.name and has_its_role_saved(context, member)
    if not (group.is_cluster or group.sentinels or is_saved) and (obstacle := role_obstacle(context, member)):
        raise Failure(f"{member.name} could come back as a second primary, since its role cannot be saved: {obstacle}")


def _check_files(
    context: PlanContext, member: Member, primary: Member | None, upgrade: Release | None
) -> Iterator[Finding]:
    """Read a server's config files, and raise Failure if it must not be restarted from them.

    It must not if it would fail to start, come back at another address or in another role, miss its data, or refuse
    writes. Nor if it would lose commands in use, logins, TLS links or a live setting that matters, or if its keys would
    outgrow its maxmemory. Yield findings on lesser settings that it would lose, and on what could not be checked. Raise
    FileAccessError if the files cannot be read.

    `primary` is the server that it follows at its restart, or None. `upgrade` is its next release, if that changes.
    """
    files = config_files(context, member)
    server = member.server
    has_the_only_copy = not primary and _holds_data(member)
    harms = [harm.text for harm in harms_at_start(files, server, has_the_only_copy=has_the_only_copy)]
    harms += obstacles_to_comeback(files, member)
    harms += _lost_commands(files, member, primary)
    if not primary and not has_its_role_saved(context, member):
        harms += [harm.text for harm in return_as_replica(files)]
    if not primary and _needs_replicas_at_start(files, member):
        harms.append(
            "it has no replica, so with their min-replicas-to-write it would refuse all writes. Run `remedis harden "
            "--only --set min-replicas-to-write=0` first"
        )
    if unknown_folder := _unknown_folder(files, member):
        if has_the_only_copy or member.node:
            harms.append(unknown_folder)
        else:
            yield Finding("not-checked", "warning", member.name, unknown_folder)
    try:
        harms += [] if harms else (yield from _tls_faults(context, files, member))
    except FileAccessError as error:
        yield Finding("not-checked", "warning", member.name, f"its TLS files are not checked: {error}")
    if harms:
        raise Failure(f"{member.name} is not restarted with its files as they are: {harms[0]}")
    _require_lasting_logins(files, member, primary, upgrade)
    yield from _check_settings(context, files, member)
    if has_the_only_copy:
        yield from check_growth(context, files, member)


def _tls_faults(context: PlanContext, files: ConfigFiles, member: Member) -> Generator[Finding, None, list[str]]:
    """Return the reasons why a server would not start with its TLS files, or would be cut off by them.

    Yield a warning if the files of others in its group cannot be read.
    """
    setting = settings_at_start(files, member.server)
    if not uses_tls(setting):
        return []
    tls = TlsFiles.read(files.machine, setting)
    served = served_certificate(member.server) if member.host.endpoint.tls else None
    links = check_links(context, member.server, tls)
    yield from links.warnings(member.name)
    return [*faults_of(context.on(member.host), tls, served), *links.faults]


def _unknown_folder(files: ConfigFiles, member: Member) -> str | None:
    """Return a message if the server's files name no absolute `dir`, so that a restart may miss its data.

    Return None for a systemd unit too, since that always starts the server in the same folder.
    """
    if unit_of(member.host) or (files.at_start("dir") or "").startswith("/"):
        return None
    now = shlex.quote(f"dir={member.server.setting('dir') or 'FOLDER'}")
    return (
        "its files name no absolute `dir`, so where it looks for its data may depend on its restart command. Run "
        f"`remedis harden --only --set {now}` first"
    )


def _lost_commands(files: ConfigFiles, member: Member, primary: Member | None) -> Iterator[str]:
    """Yield a complaint for each command that the files rename, and that clients use or the AOF may need."""
    lines = [*files.as_first_read.all("rename-command"), *files.command_line.all("rename-command")]
    if not (renamed := sorted({line.arguments[0].lower() for line in lines if line.arguments})):
        return
    server = member.server
    used = set(commands_in_use(primary or member)).difference(() if primary else _RENAMED_ON_PURPOSE)
    has_plain_aof = server.setting("appendonly") == "yes" and server.setting("aof-use-rdb-preamble") == "no"
    replays = bool(primary or member.has_replicas) or server.setting("appendonly") == "yes"
    for name in renamed:
        if replays and name in _WRITTEN_BY_SERVERS.split() and server.offers(name):
            yield f"they rename {name.upper()}, which replication and the AOF need. Forbid it by an ACL rule instead"
        elif name in used and server.offers(name):
            yield (
                f"they rename {name.upper()}, which clients have used. If none needs it any more, run CONFIG "
                f"RESETSTAT on {(primary or member).name}"
            )
        if has_plain_aof and name in _IN_A_PLAIN_AOF.split():
            yield (
                f"they rename {name.upper()}, so it might not load its AOF. Run `remedis harden --only --set "
                "aof-use-rdb-preamble=yes` first"
            )


def _needs_replicas_at_start(files: ConfigFiles, member: Member) -> bool:
    """Return whether min-replicas-to-write in its files would make a restarted server refuse writes while alone.

    That is False for a cluster node without slots.
    """
    needed = files.at_start("min-replicas-to-write") or "0"
    lag = files.at_start("min-replicas-max-lag")
    return needed != "0" and lag != "0" and (not member.node or bool(member.node.ranges))


def _gives_channels(files: ConfigFiles, server: ReadOnlyServer, upgrade: Release | None) -> bool:
    """Return whether, after the restart, a user whose rules name no channel may use all channels.

    `upgrade` is the server's next release, if that changes. From 7.0 on, such a user has none by default.
    """
    value = files.at_start("acl-pubsub-default")
    if not value and files.arguments is None and not upgrade:  # an unread command line may name it
        value = server.setting("acl-pubsub-default")
    return value.lower() == "allchannels" if value else (upgrade or server.release).version < (7,)


def _require_lasting_logins(
    files: ConfigFiles, member: Member, primary: Member | None, upgrade: Release | None
) -> None:
    """Raise Failure if a restart would lose unsaved users or passwords, or the login to its primary."""
    gives_channels = _gives_channels(files, member.server, upgrade)
    if lost := unsaved_logins(member.server, member.name, files.users_at_start(), gives_channels=gives_channels):
        save = "ACL SAVE" if member.server.setting("aclfile") else "CONFIG REWRITE"
        raise Failure(
            f"{member.name} would lose {first_few(lost)}, which its files lack, so clients or replicas would be "
            f"locked out. Save that first, with {save}, or for the whole group with `{users_from(member, primary)}`"
        )
    login = files.at_start("masteruser"), files.at_start("masterauth")
    is_known = files.arguments is not None or any(login)
    if primary and is_known and (problem := refused_login(live_users(primary.server, primary.name), *login)):
        raise Failure(
            f"{member.name} could not follow {primary.name} after a restart: by its files, {problem}. Save its "
            "masteruser and masterauth with `remedis harden`"
        )


def _require_nothing_to_lose(member: Member, error: FileAccessError, *, has_the_only_copy: bool) -> None:
    """Raise Failure if a server whose config files cannot be read might lose data or logins in a restart.

    That is so if it has the only copy of some data, or logins other than its requirepass.
    """
    users = live_users(member.server, member.name)
    password = member.server.setting("requirepass")
    if has_the_only_copy and _holds_data(member):
        at_stake = "its data"
    elif not (lost := next(lost_logins(users, {DEFAULT_USER: User.with_password(password)}, with_rights=False), None)):
        return
    else:
        at_stake = lost
    raise Failure(f"cannot tell whether {member.name} would come back with {at_stake}: {error}")


def _check_settings(context: PlanContext, files: ConfigFiles, member: Member) -> Iterator[Finding]:
    """Raise Failure if the restart would change a live setting, unless that is harmless or was asked for.

    Yield a warning for other notable values that are not saved, and that the restart takes back. Also raise Failure if
    a change that was asked for could make its keys outgrow its maxmemory.
    """
    record = ledger.load(context.on(member.host))
    lost = []
    borrowed = {change.subject for change in still_borrowed(context, member.server)}
    unsaved = read_live(member.server, (name if guard.user_of(name) else canonical(name) for name in record.unsaved))
    asked = {canonical(name): value for name, value in record.at_restart.items()}
    for name, live in sorted({**read_settings(member), **unsaved}.items()):
        named = files.at_start(name)
        saved = DEFAULTS.get(name, "" if name in unsaved else live) if named is None else named
        is_asked = name in asked and same(name, asked[name], shown(name, saved) or "")
        if is_asked and makes_keys_grow(name, live, saved):
            _require_room_to_grow(member, name)
        if is_asked or name in borrowed or same(name, saved, live):
            continue
        is_known = named is not None or files.arguments is not None  # an unread command line may name it
        if is_known and name not in unsaved and not may_change_at_start(name, live, saved):
            now, then = (shlex.quote(f"{name}={shown(name, value)}") for value in (live, saved))
            to_take = f"run `remedis harden --only --set {then}` instead"
            if needs_restart(name, member.server):
                to_take = f"follow that with `remedis harden --only --at-restart --set {then}`"
            raise Failure(
                f"{member.name} has {now}, and would come back with {then}. Keep the first with `remedis harden "
                f"--only --set {now}`; for the second, {to_take}"
            )
        is_notable = name in unsaved or (name in DEFAULTS and name != "bind")
        if is_notable and not right_by_default(Goal(name, live), member.server.release):
            lost.append(f"{name} {shown(name, live)}")
    if lost:
        message = f"its config file lacks {first_few(lost, 5)}, so the restart takes that back. `harden --set` saves it"
        yield Finding("not-persisted", "warning", member.name, message)


def _require_room_to_grow(member: Member, name: str) -> None:
    """Raise Failure if a primary without a replica might not fit in its maxmemory once the setting `name` changes.

    That is a setting by which keys can grow, such as an encoding limit. The worst growth is assumed.
    """
    memory = Memory.of(member.server)
    growth = int(member.server.info("memory").get("used_memory_dataset", memory.used)) * (MOST_GROWTH - 1)
    if member.is_primary and not member.has_replicas and memory.limit and growth > memory.free:
        raise Failure(
            f"{member.name} would come back with another {name}, so its keys could take {format_size(growth)} "
            f"more, and it would {memory.harm}. Raise its maxmemory, or try the value on a replica first"
        )


def require_quorum(group: Group, roles: Roles, names: Collection[str]) -> None:
    """Raise Failure if restarting one of `names` would leave a cluster without a majority of its primaries.

    Only a primary without a replica counts, since any other hands over first.
    """
    voters = [role for role in roles.values() if role.serves and not role.primary]
    alone = [role for role in voters if role.name in names and not replicas_of(roles, role.name)]
    if group.is_cluster and alone and len(voters) > 1 and sum(role.healthy for role in voters) - 1 <= len(voters) // 2:
        raise Failure(f"without {alone[0].name} most primaries would be away, and the whole cluster would stop")


def require_sentinel_quorum(group: Group, name: str) -> None:
    """Raise Failure if too few Sentinels for a failover would be left while this one is away."""
    if (left := len(group.live_sentinels) - 1) < group.sentinels_needed:
        raise Failure(
            f"without {name} {count(left, 'Sentinel')} would be left, and a failover needs {group.sentinels_needed}"
        )
