"""What a new value can do to clients and data. A setting that is not known to be harmless gets a warning."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.core.units import format_size, parse_size
from remedis.server.conf import canonical
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import buffer_limits, guard
from remedis.toolkit.groups.settings import UNRELATED, makes_keys_grow

_LEAST_BUFFER = 64 * 1024  # bytes; a connection takes some 20 KB when it is idle
_CLOSES = "the server closes each connection that passes it, at once"
_REDIRECTS = "clients and other servers are sent there from now on, and remedis has not tried that address"
_MOVES_FILES = "a restart loads the data from there, and finds none before the next save. Send BGSAVE now"
_GROWS = (
    "keys can take ten times the memory or more, from their next write, restart, full sync or slot move on. A server "
    "that then reaches its maxmemory evicts keys or refuses writes"
)
_TIMES_OUT = "a value below the usual delays breaks sound links, and can set off full syncs or failovers"
# What any change of a setting can do. A key with `=` is about that one value.
_SIDE_EFFECTS = {
    "appendonly=no": "a restart then loads the last dump, and loses all writes since",
    "save=": "without an AOF, a restart then loses all writes since the last dump",
    "dir": _MOVES_FILES,
    "dbfilename": _MOVES_FILES,
    "maxmemory-policy=allkeys-*": "at its maxmemory the server then evicts any key, also one without a TTL",
    "client-output-buffer-limit": _CLOSES,
    "client-query-buffer-limit": _CLOSES,
    "maxmemory-clients": _CLOSES,
    "proto-max-bulk-len": "the server refuses each value that is larger",
    "timeout": "the server closes each connection that is idle for so many seconds",
    "busy-reply-threshold": "all other clients get BUSY once a script has run for so many milliseconds",
    "protected-mode=yes": "while the default user has no password, only this machine can connect",
    "replica-read-only=no": "a replica then takes writes, and loses them in its next sync",
    "replica-ignore-maxmemory=no": "a replica then evicts keys that its primary still has",
    "cluster-require-full-coverage=yes": "the node then refuses all keys while any shard is down",
    "cluster-announce-*": _REDIRECTS,
    "replica-announce-*": _REDIRECTS,
    "cluster-node-timeout": _TIMES_OUT,
    "repl-timeout": _TIMES_OUT,
    "tls-*": "open connections stay, and a client or server that does not fit the new value cannot connect again",
}
# `harden` checks these itself, or they can cost neither a connection nor a write.
_CHECKED = """
    appendonly save maxmemory maxmemory-policy maxclients min-replicas-* stop-writes-on-bgsave-error port bind
    requirepass masterauth masteruser protected-mode replica-read-only replica-ignore-maxmemory replica-lazy-flush
    replica-serve-stale-data repl-backlog-* repl-diskless-sync*
"""
_UNKNOWN = "it bears on replication, failover, persistence or login, and remedis cannot tell whether the value is safe"


def warn_of_side_effects(changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield a warning for each change that can cut clients off or cost data, or that is not known to be harmless."""
    for change in (each for each in changes if not guard.user_of(each.subject)):
        name = canonical(change.subject)
        forms = name, f"{name}={change.after}".lower()
        known = (text for pattern, text in _SIDE_EFFECTS.items() if any(fnmatchcase(form, pattern) for form in forms))
        is_harmless = any(fnmatchcase(name, pattern) for pattern in (UNRELATED + _CHECKED).split())
        if makes_keys_grow(name, str(change.before), str(change.after)):
            yield Finding("side-effect", "warning", change.subject, _GROWS)
        elif message := next(known, None if is_harmless else _UNKNOWN):
            yield Finding("side-effect", "warning", change.subject, message)


def require_usable_limits(changes: Sequence[Change]) -> None:
    """Raise Failure if maxmemory-clients or a client-output-buffer-limit is to be above 0 and under 64 KB.

    Ordinary connections would be closed then. Such a value has usually lost its unit.
    """
    for change in changes:
        value = str(change.after).lower()
        limits = [value] if change.subject == "maxmemory-clients" else []
        if change.subject == buffer_limits.NAME:
            limits = [limit for words in buffer_limits.by_class(value).values() for limit in words[1:3]]
        for limit in limits:
            with suppress(ValueError):  # a percentage, or a value that the server will refuse
                if 0 < (size := parse_size(limit)) < _LEAST_BUFFER:
                    raise Failure(
                        f"a {change.subject} of {format_size(size)} would close ordinary connections; nothing was "
                        "changed. Give it a unit, such as 256mb"
                    )


def require_aof_in_place(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure for a new `dir` on a server with an AOF. The file stays behind, so a restart would load nothing."""
    if any(change.subject == "dir" for change in changes) and server.info("persistence").get("aof_enabled") == "1":
        raise Failure(
            "its AOF would stay in the old dir, so a restart would find no data; nothing was changed. Turn appendonly "
            "off, change dir, and turn it on again"
        )
