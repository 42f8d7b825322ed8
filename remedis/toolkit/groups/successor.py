"""Whether a server would keep and serve the keys that it takes over, by a promotion or by a move of slots."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from remedis.core.errors import CommandError, Failure
from remedis.core.results import Finding
from remedis.core.text import command_line, count, first_few
from remedis.core.units import format_size
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.keyspace.replication import catches_up, has_as_many_keys
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict
from remedis.server.memory import Memory
from remedis.toolkit.config.live import stops_writes_after_failed_save
from remedis.toolkit.config.logins import DEFAULT_USER, live_users, lost_access, refused_login
from remedis.toolkit.config.risks import loaded_modules
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Role
from remedis.toolkit.groups.redirects import require_reachable
from remedis.toolkit.groups.settings import (
    COMPRESSION,
    compare_settings,
    makes_keys_grow,
    noticeable_differences,
    read_settings,
    replicas_needed,
    require_as_much,
)
from remedis.toolkit.keys.headroom import harm_of_larger_backlog, is_out_of_memory

# The record of a replica that may have gaps, from before the restart that clears its count of rejected commands.
AWAITS_FULL_SYNC = "awaits-full-sync"
ALL_KEYS = 0.99  # the share of the keys that a whole copy has at least
_CATCH_UP = 1.0  # seconds
# Operators and the servers themselves send these, so their use says nothing of what applications need.
_ADMINISTRATIVE = """
    acl bgrewriteaof bgsave client command commandlog config debug failover hotkeys latency memory migrate module
    monitor psync replconf replicaof save shutdown slaveof slowlog sync
""".split()  # noqa: SIM905


def roles_of(context: PlanContext, group: Group) -> dict[str, Role]:
    """Return the group's roles, with each replica marked `diverged` that a record says still needs a full sync."""
    roles = group.roles()
    for member in group.live:
        if not member.is_primary and context.records.get(member.server, AWAITS_FULL_SYNC):
            roles[member.name] = replace(roles[member.name], diverged=True)
    return roles


def check_successor(primary: Member, successor: Member, followers: Sequence[Member]) -> Iterator[Finding]:
    """Raise Failure unless the successor can take the primary's place, with `followers` as its replicas.

    It checks settings, memory, modules, functions, users and commands. Lesser differences yield a warning.
    """
    yield from compare_settings(primary, successor)
    require_room(primary, successor)
    _require_room_for_backlog(primary, successor)
    require_same_code(primary, successor)
    _require_logins(primary, successor)
    for follower in followers:
        require_login(follower, successor)
    require_serves_alike(primary, successor, len(followers))


def check_slot_taker(context: PlanContext, source: Member, target: Member) -> Iterator[Finding]:
    """Raise Failure unless the target can serve the source's clients, once it has some of its slots.

    It checks limits, address, databases, modules, functions, users, eviction and commands. Yield a warning for
    settings that clients may notice, and a note if the users cannot be compared.
    """
    require_as_much(source, target)
    _require_as_compressed(source, target)
    require_reachable(context, source, target)
    yield from noticeable_differences(source, target)
    require_databases(source, target)
    require_modules(source, target)
    if lacking := libraries_lacking(source, target):
        raise Failure(
            f"{target.name} lacks {lacking}, which {source.name} has, so FCALL would fail for the keys that move. "
            "Functions do not move with slots: FUNCTION LOAD the same code there"
        )
    if all(member.server.attempt("ACL", "LIST") for member in (source, target)):
        _require_logins(source, target)
    else:
        yield Finding("not-checked", "info", target.name, "its users were not checked, since ACL LIST is not allowed")
    require_serves_alike(source, target, sum(node.primary_id == target.id for node in target.nodes))


def _require_as_compressed(source: Member, target: Member) -> None:
    """Raise Failure if the target has a maxmemory, and its list-compress-depth compresses less than the source's.

    Lists could then take many times their memory there, and their size on the source does not tell how much.
    """
    ours, theirs = (member.server.setting(COMPRESSION) or "0" for member in (source, target))
    if makes_keys_grow(COMPRESSION, ours, theirs) and (memory := Memory.of(target.server)).limit:
        raise Failure(
            f"{target.name} has {COMPRESSION} {theirs}, and {source.name} has {ours}. Lists could take many times the "
            f"memory there, and it would {memory.harm}. Give both the same"
        )


def require_serves_alike(primary: Member, successor: Member, replicas: int) -> None:
    """Raise Failure if the successor would evict more than the primary, lack a command in use, or refuse writes.

    `replicas` is the number of replicas that the successor will have.
    """
    _require_no_new_eviction(primary, successor)
    _require_commands(primary, successor)
    _require_takes_writes(primary, successor, replicas)


def _require_no_new_eviction(primary: Member, successor: Member) -> None:
    """Raise Failure if the successor's maxmemory-policy would evict keys that the primary keeps."""
    ours, theirs = Memory.of(primary.server), Memory.of(successor.server)
    evicts_lasting_keys = theirs.policy.startswith("allkeys") and not ours.policy.startswith("allkeys")
    if theirs.evicts and (evicts_lasting_keys or not ours.evicts):
        raise Failure(
            f"{successor.name} has maxmemory-policy {theirs.policy} and a maxmemory of {format_size(theirs.limit)}, "
            f"so it would evict keys that {primary.name} keeps. Give both the same maxmemory and policy"
        )


def _require_commands(primary: Member, successor: Member) -> None:
    """Raise Failure if the successor lacks a command that the primary's clients have used."""
    if not (names := commands_in_use(primary)):
        return
    ours, theirs = (member.server.attempt("COMMAND", "INFO", *names) for member in (primary, successor))
    if not (ours and theirs):
        return
    if lacking := [name.upper() for name, here, there in zip(names, ours, theirs, strict=True) if here and not there]:
        raise Failure(
            f"{successor.name} lacks {first_few(lacking)}, which clients of {primary.name} have used. Give both the "
            "same release and rename-command lines; if no client needs that any more, run CONFIG RESETSTAT on "
            f"{primary.name}"
        )


def commands_in_use(member: Member) -> list[str]:
    """Return the sorted names of the commands in a server's INFO commandstats, without the administrative ones."""
    return sorted({name.partition("|")[0] for name in member.server.command_calls()}.difference(_ADMINISTRATIVE))


def library_count(member: Member) -> int:
    """Return how many libraries of functions a server has."""
    return int(member.server.info("memory").get("number_of_libraries", 0))


def libraries_of(member: Member) -> dict[bytes, bytes]:
    """Return the code of each library of functions, by its name."""
    listed = member.server.call("FUNCTION", "LIST", "WITHCODE") if library_count(member) else []
    return {library["library_name"]: library["library_code"] for library in map(as_dict, listed)}


def libraries_lacking(holder: Member, other: Member) -> str | None:
    """Return, in words, one library of functions that `holder` has and `other` lacks or has with other code, or None.

    Where FUNCTION LIST is not allowed, only the numbers of libraries are compared.
    """
    try:
        lacking = libraries_of(holder).items() - libraries_of(other).items()
    except CommandError as refusal:
        if not refusal.forbidden:
            raise
        return "a library of functions" if library_count(other) < library_count(holder) else None
    return f"the library {min(lacking)[0].decode(errors='replace')}" if lacking else None


def _require_logins(primary: Member, successor: Member) -> None:
    """Raise Failure if the successor lacks a user, a password or a right that the primary has."""
    if lost := missing_logins(primary, successor):
        raise Failure(
            f"{successor.name} lacks {first_few(lost)}, which {primary.name} has, so clients would be locked out. "
            f"Users do not replicate: run `{users_from(primary)}` first"
        )


def users_from(model: Member, primary: Member | None = None) -> str:
    """Return the `remedis users --from` command line that copies the users of the server `model` to its group.

    If `primary` has every user, password and right of `model`, the command copies from `primary` instead.
    """
    source = primary if primary and not missing_logins(model, primary) else model
    return command_line("users", **{"from": source.name}, **source.host.selector)


def missing_logins(primary: Member, other: Member, but: Collection[str] = ()) -> list[str]:
    """Return a phrase for each user, password or right that the primary has and `other` lacks.

    The users in `but` are left out.
    """
    had = {name: user for name, user in live_users(primary.server, primary.name).items() if name not in but}
    has = live_users(other.server, other.name)
    return list(lost_access(had, primary.server.release, has, other.server))


def require_login(follower: Member, primary: Member) -> None:
    """Raise Failure if the follower could not log in to this primary, and replicate."""
    if problem := login_obstacle(follower, primary):
        has_password = read_settings(follower)["masterauth"]
        cure = "Set its masteruser and masterauth" if has_password else "Run `remedis harden --masterauth` first"
        raise Failure(f"{follower.name} could not follow {primary.name}: {problem}. {cure}")


def login_obstacle(follower: Member, primary: Member) -> str | None:
    """Return why the primary would refuse this follower's masteruser and masterauth, or its PSYNC. Else None.

    A cluster node that hides its settings gives None.
    """
    settings = read_settings(follower)
    return replication_obstacle(primary, settings["masteruser"], settings["masterauth"]) if settings else None


def replication_obstacle(primary: Member, username: str, password: str) -> str | None:
    """Return why the primary would refuse a replica with this masteruser and masterauth, or its PSYNC. Else None.

    No login is tried. It goes by the primary's ACL users.
    """
    problem = refused_login(live_users(primary.server, primary.name), username, password)
    return problem or _lacking_right(primary.server, (password and username) or DEFAULT_USER)


def _lacking_right(server: ReadOnlyServer, username: str) -> str | None:
    """Return a message if ACL DRYRUN says that this user may not run PSYNC on the server, or else None.

    Servers before 7.0 have no ACL DRYRUN, and so give None.
    """
    (reply,) = server.pipeline([("ACL", "DRYRUN", username, "PSYNC", "?", -1)], allow=("ERR", "NOPERM"))
    return f"the user {username} may not run PSYNC there" if isinstance(reply, bytes) and reply != b"OK" else None


def require_room(primary: Member, replica: Member) -> None:
    """Raise Failure if the replica's maxmemory or number of databases is too low for it to replace the primary."""
    theirs, ours = Memory.of(replica.server), Memory.of(primary.server)
    # A replica ignores its maxmemory until it is promoted.
    is_stricter = not 0 < ours.limit <= theirs.limit or (theirs.evicts and not ours.evicts)
    if is_stricter and theirs.limit and theirs.used > theirs.limit - theirs.reserve:
        raise Failure(
            f"{replica.name} holds {format_size(theirs.used)} and has a maxmemory of {format_size(theirs.limit)}, so "
            f"as the primary it would {theirs.harm}. Give it the maxmemory and the policy of {primary.name}"
        )
    # The same data can take more memory there, as where its collections are not in a compact encoding.
    bearable = theirs.limit + (theirs.reserve if theirs.evicts else 0)
    if theirs.limit and theirs.used > max(bearable, ours.used + theirs.reserve):
        raise Failure(
            f"{replica.name} holds {format_size(theirs.used)}, against {format_size(ours.used)} on {primary.name}, "
            f"and has a maxmemory of {format_size(theirs.limit)}. As the primary it would {theirs.harm}. Raise its "
            f"maxmemory, or compare their hash-max-*, set-max-*, zset-max-* and {COMPRESSION} settings"
        )
    require_databases(primary, replica)


def _require_room_for_backlog(primary: Member, successor: Member) -> None:
    """Raise Failure if the successor's replication backlog is larger than the primary's, and would overfill it."""
    ours, theirs = (int(member.info.get("repl_backlog_size", 0)) for member in (primary, successor))
    if harm := harm_of_larger_backlog(successor.server, theirs, ours):
        raise Failure(f"{successor.name} has no room as the primary: {harm}. Give it the value of {primary.name}")


def require_databases(primary: Member, replica: Member) -> None:
    """Raise Failure if a server has too few databases for another's keys. It would exit in a full sync."""
    name = "cluster-databases" if replica.node else "databases"
    highest = max(primary.server.databases(), default=0)
    if highest and highest >= int(replica.server.setting(name) or highest + 1):
        raise Failure(
            f"{primary.name} has keys in database {highest}, and the {name} of {replica.name} are too few. Give both "
            "the same, which takes a restart"
        )


def require_same_code(primary: Member, replica: Member) -> None:
    """Raise Failure if the replica lacks a module of the primary, or is in sync and has fewer function libraries."""
    require_modules(primary, replica)
    ours, theirs = (int(member.info.get("number_of_libraries", 0)) for member in (primary, replica))
    if theirs < ours and replica.is_healthy:
        raise Failure(f"{replica.name} has {theirs} of the {ours} libraries of functions of {primary.name}")


def require_modules(primary: Member, other: Member) -> None:
    """Raise Failure if the other server lacks a module that the primary has loaded."""
    if missing := loaded_modules(primary.server) - loaded_modules(other.server):
        raise Failure(f"{other.name} lacks the module {min(missing)}, which {primary.name} has. Load it there")


def _require_takes_writes(primary: Member, successor: Member, replicas: int) -> None:
    """Raise Failure if the successor would refuse writes with so many replicas, or its maxclients is too low."""
    cause = refusal_by_settings(successor, replicas)
    most = int(read_settings(successor).get("maxclients", 2**31))
    if not cause and int(primary.info.get("connected_clients", 0)) > most:
        cause = f"its maxclients is {most}, which is less than the clients of {primary.name}"
    if cause:
        raise Failure(f"{successor.name} would refuse writes as the primary: {cause}")


def refusal_by_settings(member: Member, replicas: int) -> str | None:
    """Return why a primary with so many replicas would refuse writes, or None.

    The causes are min-replicas-to-write, a failed AOF write and a failed snapshot. `refusal_of_writes` adds maxmemory.
    """
    settings = read_settings(member)
    if (needed := replicas_needed(settings)) > replicas:
        return f"it has min-replicas-to-write {needed}, with {count(replicas, 'replica')}"
    if member.info.get("aof_last_write_status") == "err":
        return "it cannot write its AOF"
    return "its last snapshot has failed" if is_stopped_by_a_snapshot(member) else None


def is_stopped_by_a_snapshot(member: Member) -> bool:
    """Return whether a server's last BGSAVE has failed, and stop-writes-on-bgsave-error makes it refuse writes."""
    return member.info.get("rdb_last_bgsave_status") == "err" and stops_writes_after_failed_save(read_settings(member))


def gives_stale_reads(member: Member) -> bool:
    """Return whether a server has served reads, and replica-serve-stale-data lets it do so as an unsynced replica."""
    has_readers = member.server.info("stats").get("keyspace_hits", "0") != "0"
    return has_readers and member.server.setting("replica-serve-stale-data") != "no"


def refusal_of_writes(member: Member, replicas: int) -> str | None:
    """Return why a server would refuse writes as a primary with so many replicas, or None.

    It adds maxmemory to the causes of `refusal_by_settings`. Where CONFIG is hidden, it goes by INFO alone.
    """
    if is_out_of_memory(member.server, Memory.of(member.server)):
        return "it is over its maxmemory"
    if member.server.config("port"):
        return refusal_by_settings(member, replicas)
    # CONFIG is hidden. INFO has this figure only where min-replicas-to-write is set.
    gains_replicas = replicas > int(member.info["connected_slaves"])
    is_short = not gains_replicas and member.info.get("min_slaves_good_slaves") == "0"
    return "it has no replica, and min-replicas-to-write" if is_short else None


def require_same_keys(primary: Member, replica: Member) -> None:
    """Raise Failure if a replica has caught up and has under 99% of its primary's keys. Only counts are compared.

    After a failover the old primary would copy that replica, and lose the keys too.
    """
    if lack := lack_of_keys(primary, replica):
        raise Failure(
            f"{replica.name} {lack}. It has evicted some, or was written to; `remedis repair` gives it a full sync"
        )


def lack_of_keys(primary: Member, replica: Member) -> str | None:
    """Return a complaint, with both counts, if a replica has caught up and has under 99% of its primary's keys.

    Return None if it has enough, or is still behind.
    It waits briefly for the replica to catch up.
    """
    ours, theirs = primary.server, replica.server
    is_caught_up = partial(catches_up, ours, theirs, _CATCH_UP)
    # One that is behind, or falls behind meanwhile, shows nothing. A hand-over waits for it, and asks again.
    if not is_caught_up() or has_as_many_keys(ours, theirs, _CATCH_UP, ALL_KEYS) or not is_caught_up():
        return None
    held = count(theirs.key_count(), "key")
    return f"has caught up, and yet has only {held} of the {ours.key_count():,} of {primary.name}"
