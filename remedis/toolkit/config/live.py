"""Settings on the running server."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf

from remedis.core.errors import CommandError, Failure
from remedis.core.results import Change
from remedis.core.text import is_secret
from remedis.core.units import format_size, parse_size
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.memory import Memory
from remedis.toolkit.config import guard
from remedis.toolkit.keys.headroom import evictable_keys

BACKLOG = "repl-backlog-size"
MEMORY_SETTINGS = ("maxmemory", "maxmemory-policy", BACKLOG)
PORTS = ("port", "tls-port")
DATA_PLACES = ("dir", "dbfilename")


def stops_writes_after_failed_save(settings: Mapping[str, str]) -> bool:
    """Return whether a server with these settings refuses writes after a failed snapshot."""
    has_save_points = bool(settings.get("save", "").strip('" '))
    # The server refuses a word such as `false`, which must not pass for `no`.
    return has_save_points and settings.get("stop-writes-on-bgsave-error", "no").lower() != "no"


def read_live(server: ReadOnlyServer, names: Iterable[str]) -> dict[str, str]:
    """Return the live values of these settings, without those that the server lacks.

    For a name such as `user app`, the value says which of KEYS, FLUSHALL and FLUSHDB that user may run.
    """
    values = {}
    settings = []
    for name in names:
        if not (user := guard.user_of(name)):
            settings.append(name)
        elif (rules := guard.live_rules(server).get(user)) is not None:
            values[name] = guard.allowed(rules, server)
    # Before 7.0, CONFIG GET takes one name.
    for name, reply in zip(settings, server.pipeline([("CONFIG", "GET", name) for name in settings]), strict=True):
        if reply:
            values[name] = (reply[1] or b"").decode(errors="surrogateescape")
    return values


def require_room(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if a new maxmemory, policy or backlog would evict or refuse writes, as `3mb` for `3gb` would."""
    new = {change.subject: str(change.after).lower() for change in changes}
    if not new.keys() & MEMORY_SETTINGS:
        return
    memory = Memory.of(server)
    try:
        limit = parse_size(new.get("maxmemory", str(memory.limit)))
    except ValueError:
        return  # the server will refuse it, before the other two are set
    growth = _backlog_growth(server, new.get(BACKLOG), is_limit_lower=0 < limit < (memory.limit or inf))
    then = replace(memory, limit=limit, policy=new.get("maxmemory-policy", memory.policy))
    # A cache that evicts stays just below its limit, so the next few writes would pass it.
    if then.room == 0 and _can_evict(server, memory) and not _can_evict(server, then):
        raise Failure(
            f"{format_size(memory.used)} of {format_size(limit)} is in use, and under {then.policy} the server could "
            "make no room, so it would soon refuse writes; nothing was changed. Raise maxmemory with it, or free some "
            "memory first. If that is what you want, add --allow-eviction."
        )
    harm = "evict keys" if then.evicts else "refuse writes"
    if 0 < limit < memory.used and ("maxmemory" in new or (then.evicts and "maxmemory-policy" in new)):
        raise Failure(
            f"{format_size(memory.used)} is in use, so with a maxmemory of {format_size(limit)} the server would "
            f"{harm} at once; nothing was changed. If that is what you want, add --allow-eviction."
        )
    if growth and 0 < limit < memory.used + growth:
        raise Failure(
            f"{format_size(memory.used)} is in use, and the replication backlog takes {format_size(growth)} more as it "
            f"fills, so with a maxmemory of {format_size(limit)} the server would {harm}; nothing was changed. Choose "
            f"a higher maxmemory or a smaller {BACKLOG}. If that is what you want, add --allow-eviction."
        )


def setting_order(name: str, before: str, after: str) -> int:
    """Return the sort key for the change of a setting, so that the server comes to no harm between two changes.

    A server acts on each value at once. So a higher maxmemory comes before the policy, and a lower one after it.
    The backlog comes after both, since Redis 6.2 allocates it at once.
    A new dir or dbfilename is first, since an AOF or a snapshot must not start in the old place.
    A port is closed after all else, since the one that replaces it may be refused.
    """
    if name in PORTS and after == "0":
        return 3
    if name in DATA_PLACES:
        return -2
    if name != "maxmemory":
        return 2 if name == BACKLOG else 0
    try:
        old, new = (parse_size(value.lower()) or inf for value in (before, after))
    except ValueError:
        return -1  # the server will refuse it
    return (new < old) - (new > old)


def _backlog_growth(server: ReadOnlyServer, new_size: str | None, *, is_limit_lower: bool) -> int:
    """Return the bytes that the replication backlog has yet to take, which count against maxmemory.

    `new_size` is the new repl-backlog-size, if any, and `is_limit_lower` says whether maxmemory is being lowered.
    The result is 0 unless the backlog gets bigger, or is in use under a lower limit: nothing else makes it worse.
    """
    replication = server.info("replication")
    old = int(replication.get("repl_backlog_size", 0))
    try:
        size = parse_size(new_size or str(old))
    except ValueError:
        size = old  # the server will refuse it
    if size <= old and not (is_limit_lower and replication.get("repl_backlog_active") == "1"):
        return 0
    return max(0, size - int(server.info("memory").get("mem_replication_backlog", 0)))


def _can_evict(server: ReadOnlyServer, memory: Memory) -> bool:
    """Return whether the policy evicts keys. A volatile policy counts only if over 1% of the keys have a TTL."""
    if not memory.policy.startswith("volatile"):
        return memory.evicts
    return evictable_keys(server, memory) > server.key_count() / 100


def set_live(server: Server, name: str, value: str) -> str | None:
    """Change a setting, or a guarded user's rights, on the running server. Return why it refuses, or None.

    Raise CommandError if the command itself is forbidden.
    """
    try:
        if user := guard.user_of(name):
            server.call("ACL", "SETUSER", user, *guard.rules_for(value, server))
        else:
            server.call("CONFIG", "SET", name, value.encode(errors="surrogateescape"))
    except CommandError as refusal:
        if refusal.forbidden:
            raise
        if is_secret(name):
            return "the server refuses this value"
        return f"the server refuses {value!r}: {refusal.reply.removeprefix('ERR ').rpartition(' - ')[2]}"
    return None
