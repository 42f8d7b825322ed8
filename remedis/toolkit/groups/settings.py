"""What each setting of the supported servers means for a change of roles. A test holds it to the servers' own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from math import inf
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.units import parse_size
from remedis.keyspace.members import Member
from remedis.server.conf import canonical
from remedis.toolkit.config import buffer_limits

Settings = Mapping[str, str]


class _Default(NamedTuple):
    value: str
    harm: str  # of any other value


# Any other value of these is refused, on every server of a shard.
ONLY_AT_DEFAULT = {
    "replica-read-only": _Default("yes", "as a replica it would take writes, and lose them"),
    "replica-ignore-maxmemory": _Default("yes", "as a replica it evicts keys that its primary still has"),
    "import-mode": _Default("no", "as a primary it would neither expire nor evict keys"),
    "lua-replicate-commands": _Default("yes", "its replicas run scripts again, and may get other results"),
}
# A successor must have its primary's value of these.
MUST_MATCH = ("tls-replication", "tls-cluster")
# A successor must allow at least as much as its primary.
AT_LEAST = ("proto-max-bulk-len", "client-query-buffer-limit")
# Clients can notice a difference in these after a failover, but lose no write by it. It gets a warning.
WARNED_OF = ("appendonly", "notify-keyspace-events", "maxmemory-policy", "cluster-preferred-endpoint-type")
# A server closes each client that passes one of these. A lower value gets a warning too.
_CLOSING_LIMITS = (buffer_limits.NAME, "maxmemory-clients", "timeout")
# These get one only where the primary has them on, and its successor has them off.
_WARNED_OF_IF_OFF = ("port", "tls-port", "save")

# Each of these is looked at, or made harmless, in the way that its key says.
HANDLED = {
    "the login of each replica is tried against the users of its primary, now and as the files have them": (
        "masterauth masteruser requirepass aclfile acl-pubsub-default"
    ),
    "a successor must have room for the data and the clients, and must not refuse writes": (
        "maxmemory maxclients databases cluster-databases min-replicas-to-write min-replicas-max-lag "
        "stop-writes-on-bgsave-error"
    ),
    "they decide which replica is promoted, and Sentinel's choice is steered and checked": (
        "replica-priority replica-announced cluster-replica-no-failover"
    ),
    "servers are known by their ids, and are given the address and the port that their own kind of link needs": (
        "port tls-port replicaof replica-announce-ip replica-announce-port cluster-port unixsocket"
    ),
    "a node that takes over slots must answer where clients are sent for them": "cluster-announce-*",
    "a hand-over or a join that cannot connect is taken back": (
        "bind bind-source-addr protected-mode tls-auth-clients* tls-ca-* tls-cert-file tls-key-* tls-client-* "
        "tls-ciphers tls-ciphersuites tls-protocols repl-mptcp"
    ),
    "a restart needs the files to name the data that the server writes now": (
        "dir dbfilename appendfilename appenddirname cluster-enabled cluster-config-file cluster-config-save-behavior"
    ),
    "a server without a replica is saved while its writes are held, and its keys are counted afterwards": (
        "save appendfsync no-appendfsync-on-rewrite shutdown-on-sigint shutdown-on-sigterm shutdown-timeout "
        "aof-load-truncated aof-load-corrupt-tail-max-size rdbchecksum sanitize-dump-payload rdb-del-sync-files"
    ),
    "a replica that has rejected a command is not promoted, and dump versions are compared in any case": (
        "propagation-error-behavior replica-ignore-disk-write-errors rdb-version-check extended-redis-compatibility"
    ),
    "they make a sync partial or full, quick or slow, and a wait lasts while it gets on": (
        "repl-backlog-* repl-diskless-* repl-timeout repl-ping-replica-period repl-disable-tcp-nodelay "
        "client-output-buffer-limit replica-full-sync-buffer-limit dual-channel-replication-enabled "
        "replica-lazy-flush key-load-delay rdb-key-save-delay"
    ),
    "the successor of a Redis 6.2 must serve stale data, or it refuses the order to take over": (
        "replica-serve-stale-data"
    ),
    "a failover in a cluster starts once all nodes agree, and is given the time that the servers give it": (
        "cluster-manual-failover-timeout cluster-node-timeout cluster-replica-validity-factor cluster-blacklist-ttl "
        "cluster-allow-replica-migration cluster-migration-barrier cluster-require-full-coverage"
    ),
}
# These have no bearing on replication, failover, persistence or login.
UNRELATED = """
    acllog-max-len active-defrag-* activedefrag active-expire-effort activerehashing always-show-logo
    aof-disable-auto-gc aof-rewrite-incremental-fsync aof-timestamp-enabled aof-use-rdb-preamble auto-aof-rewrite-*
    array-slice-size array-sparse-* availability-zone *cpulist busy-reply-threshold
    cluster-allow-pubsubshard-when-down cluster-allow-reads-when-down cluster-compatibility-sample-ratio
    cluster-link-sendbuf-limit cluster-slot-* slot-migration-* commandlog-* crash-* daemonize disable-thp dynamic-hz
    enable-debug-command enable-module-command enable-protected-configs gopher-enabled hash-max-* hash-seed
    hide-user-data-from-log hll-sparse-max-bytes hz ignore-warnings io-threads io-threads-do-reads jemalloc-bg-thread
    key-memory-histograms latency-* lazyfree-* lfu-* list-compress-depth list-max-* locale-collate log-format
    log-timestamp-format logfile loglevel lookahead max-new-* maxmemory-clients maxmemory-eviction-tenacity
    maxmemory-samples mptcp oom-score-adj* pidfile prefetch-batch-max-size proc-title-template
    rdb-save-incremental-fsync rdbcompression rdma-* set-max-* set-proc-title slowlog-* socket-mark-id stream-*
    supervised syslog-* tcp-backlog tcp-keepalive timeout tls-auto-reload-interval tls-dh-params-file
    tls-prefer-server-ciphers tls-session-* tracking-table-max-keys unixsocketgroup unixsocketperm use-exit-on-panic
    vset-force-single-threaded-execution watchdog-period zset-max-*
"""
# A restart may change these, beside the unrelated ones. They only tune, or a check of their own decides.
_MAY_CHANGE_AT_START = """
    repl-* client-output-buffer-limit replica-full-sync-buffer-limit dual-channel-replication-enabled
    replica-lazy-flush replica-priority key-load-delay rdb-key-save-delay rdb-del-sync-files rdbchecksum shutdown-*
    sanitize-dump-payload no-appendfsync-on-rewrite aof-load-* cluster-manual-failover-timeout cluster-blacklist-ttl
    masterauth masteruser requirepass aclfile replicaof port tls-port dir dbfilename appendfilename appenddirname
    databases cluster-enabled cluster-config-file include rename-command loadmodule user
"""
# A key above these limits loses its compact encoding when it is written or loaded, and takes several times the memory.
ENCODING_LIMITS = {
    **dict.fromkeys(("hash-max-listpack-entries", "set-max-intset-entries"), "512"),
    **dict.fromkeys(("set-max-listpack-entries", "zset-max-listpack-entries"), "128"),
    **dict.fromkeys(("hash-max-listpack-value", "set-max-listpack-value", "zset-max-listpack-value"), "64"),
    "hll-sparse-max-bytes": "3000",
}
COMPRESSION = "list-compress-depth"  # how many nodes at each end of a list are not compressed; 0 means all
# What a server starts with where no file names a setting, for those that are the same on all supported servers.
DEFAULTS = {
    **{name: default.value for name, default in ONLY_AT_DEFAULT.items()},
    **ENCODING_LIMITS,
    COMPRESSION: "0",
    **dict.fromkeys(("appendonly", "cluster-replica-no-failover", "tls-cluster", "tls-replication"), "no"),
    **dict.fromkeys(("cluster-require-full-coverage", "replica-announced", "replica-serve-stale-data"), "yes"),
    **dict.fromkeys(("cluster-announce-hostname", "cluster-announce-ip", "replica-announce-ip"), ""),
    **dict.fromkeys(("cluster-announce-bus-port", "cluster-announce-port", "replica-announce-port"), "0"),
    "appendfsync": "everysec",
    "bind": "* -::*",
    buffer_limits.NAME: buffer_limits.DEFAULT,
    "client-query-buffer-limit": "1gb",
    "cluster-node-timeout": "15000",
    "cluster-preferred-endpoint-type": "ip",
    "masterauth": "",
    "maxclients": "10000",
    "maxmemory": "0",
    "maxmemory-policy": "noeviction",
    "min-replicas-max-lag": "10",
    "min-replicas-to-write": "0",
    "notify-keyspace-events": "",
    "proto-max-bulk-len": "512mb",
    "replica-priority": "100",
    "stop-writes-on-bgsave-error": "yes",
}
# Those of SENTINEL CONFIG GET, and those of a service that SENTINEL MASTER shows.
SENTINEL_HANDLED = {
    "servers and Sentinels are known by run id": "resolve-hostnames announce-hostnames announce-ip announce-port",
    "a Sentinel is restarted only while enough others see each other": "sentinel-user sentinel-pass quorum",
    "writes are held for less than a third of it, so that no Sentinel misses the primary": "down-after-milliseconds",
    "the servers have switched before Sentinel is told, and the result is waited for": (
        "failover-timeout parallel-syncs notification-script client-reconfig-script"
    ),
    "it has no bearing": "loglevel",
}


def is_accounted_for(name: str, *, of_sentinel: bool = False) -> bool:
    """Return whether one of this module's tables says what the setting `name` means for a change of roles.

    With `of_sentinel`, `name` is a Sentinel's setting. A test uses this to find settings that nobody has judged.
    """
    named = [*ONLY_AT_DEFAULT, *MUST_MATCH, *AT_LEAST, *WARNED_OF, *HANDLED.values(), UNRELATED]
    patterns = " ".join(SENTINEL_HANDLED.values() if of_sentinel else named).split()
    return any(fnmatchcase(canonical(name), pattern) for pattern in patterns)


def may_change_at_start(name: str, live: str, saved: str) -> bool:
    """Return whether it is known to be harmless that a restart changes a setting from its `live` to its `saved` value.

    Harmless means that no client is locked out and no write is lost.
    A size limit may only rise, and a setting that this module does not list gives False.
    """
    if name in (*AT_LEAST, "cluster-databases", "maxclients", "maxmemory"):
        with suppress(ValueError):
            return (parse_size(saved.lower()) or inf) >= (int(live) or inf)
    if makes_keys_grow(name, live, saved) or _closes_clients_sooner(name, live, saved):
        return False
    if name == "save":
        return bool(saved) or not live
    if name == "unixsocket":
        return not live
    if name == "bind":  # Redis 6.2 shows its default as nothing
        return set((live or DEFAULTS[name]).split()) == set(saved.split())
    return any(fnmatchcase(name, pattern) for pattern in (UNRELATED + _MAY_CHANGE_AT_START).split())


def makes_keys_grow(name: str, old: str, new: str) -> bool:
    """Return whether the same keys can take more memory under a setting's new value: less compact or compressed."""
    with suppress(ValueError):
        if name == COMPRESSION:
            return (int(new) or inf) > (int(old) or inf)
        return name in ENCODING_LIMITS and parse_size(new.lower()) < parse_size(old.lower())
    return False


def _closes_clients_sooner(name: str, old: str, new: str) -> bool:
    """Return whether a change from `old` to `new` lowers `timeout`, maxmemory-clients or a client output buffer limit.

    The server then closes connections that it would have kept. A percentage cannot be compared with a size, so such
    a change counts as lower, unless it is to 0.
    """
    if name not in _CLOSING_LIMITS:
        return False
    pairs = [(old, new)]
    if name == buffer_limits.NAME:
        pairs = list(zip(*map(buffer_limits.limits_of_applications, (old, new)), strict=False))
    elif old.endswith("%") != new.endswith("%"):
        return new not in ("0", "0%")
    with suppress(ValueError):
        return any(_as_limit(after) < _as_limit(before) for before, after in pairs)
    return False


def _as_limit(value: str) -> float:
    """Return a size, a number or a percentage as a number. 0 means no limit, and gives infinity."""
    return parse_size(value.lower().removesuffix("%")) or inf


def replicas_needed(settings: Settings) -> int:
    """Return how many replicas a primary needs to take writes: min-replicas-to-write, or 0 if the max lag is 0."""
    return 0 if settings.get("min-replicas-max-lag") == "0" else int(settings.get("min-replicas-to-write", 0))


def read_settings(member: Member) -> Settings:
    """Return all of a member's settings, by CONFIG GET. Raise Failure if the server does not show them.

    A cluster node that hides them gives an empty mapping instead, since no setting can make it lose a write.
    """
    settings = {canonical(name): value for name, value in member.server.config("*").items()}
    if not (settings or member.node):
        raise Failure(
            f"{member.name} does not show its settings, so remedis cannot tell whether it would lose writes as a "
            "replica. CONFIG is renamed there, or the user lacks +config|get"
        )
    return settings


def require_defaults(members: Sequence[Member]) -> None:
    """Raise Failure if a server has a setting that makes replication unsafe, such as `replica-read-only no`.

    Those are the settings in ONLY_AT_DEFAULT, at any value but their default. replica-read-only does not count on a
    cluster node, nor replica-ignore-maxmemory without a maxmemory.
    """
    for member in members:
        settings = read_settings(member)
        for name, (default, harm) in ONLY_AT_DEFAULT.items():
            # A cluster's replica sends writes on to its primary, and a server without a limit evicts nothing.
            is_moot = member.node if name == "replica-read-only" else "maxmemory" in name and not _limit(settings)
            if settings.get(name, default) != default and not is_moot:
                raise Failure(
                    f"{member.name} has {name} {settings[name]}, so {harm}. Run `remedis harden --only --set "
                    f"{name}={default}` first"
                )


def compare_settings(primary: Member, successor: Member) -> Iterator[Finding]:
    """Compare a successor's settings with its primary's, and yield a warning for what clients may notice.

    Raise Failure for a difference that would break clients or replication.
    Those are another tls-replication or tls-cluster, a lower limit on the size of requests or, under a primary of Redis
    6.2, replica-serve-stale-data no.
    """
    ours, theirs = read_settings(primary), read_settings(successor)
    if not (ours and theirs):
        yield Finding("not-checked", "info", successor.name, "its settings were not checked, since CONFIG is hidden")
    require_as_much(primary, successor, MUST_MATCH)
    # Redis 6.2 closes its replicas' links before it sends that order.
    if theirs.get("replica-serve-stale-data") == "no" and primary.server.release.version < (7,) and not primary.node:
        raise Failure(
            f"{successor.name} has replica-serve-stale-data no, so it would refuse to take over from "
            f"{primary.server.release}. Run `remedis harden --only --set replica-serve-stale-data=yes` first"
        )
    yield from noticeable_differences(primary, successor)


def noticeable_differences(primary: Member, successor: Member) -> Iterator[Finding]:
    """Yield one warning if the successor differs from its primary in settings that clients may notice.

    Those are about ports, TLS, persistence, eviction, limits on clients, keyspace notifications and endpoint types.
    """
    ours, theirs = read_settings(primary), read_settings(successor)
    shared = ours.keys() & theirs.keys()
    different = [name for name in WARNED_OF if name in shared and ours[name] != theirs[name]]
    different += [name for name in _WARNED_OF_IF_OFF if name in shared and _is_on(ours, name) > _is_on(theirs, name)]
    different += [name for name in sorted(shared) if _closes_clients_sooner(name, ours[name], theirs[name])]
    if (
        _is_on(ours, "tls-port")
        and _is_on(theirs, "tls-port")
        and ours["tls-auth-clients"] != theirs["tls-auth-clients"]
    ):
        different.append("tls-auth-clients")
    if different:
        values = ", ".join(f"{name} {theirs[name] or 'none'}" for name in different)
        yield Finding("replica-differs", "warning", successor.name, f"has {values}, unlike {primary.name}")


def require_as_much(primary: Member, successor: Member, equal: Sequence[str] = ()) -> None:
    """Raise Failure if the successor has a lower limit on the size of requests, or differs in a setting in `equal`.

    The limits are proto-max-bulk-len and client-query-buffer-limit.
    """
    ours, theirs = read_settings(primary), read_settings(successor)
    for name in sorted(ours.keys() & theirs.keys()):
        is_less = name in AT_LEAST and int(theirs[name]) < int(ours[name])
        if is_less or (name in equal and theirs[name] != ours[name]):
            raise Failure(
                f"{successor.name} has {name} {theirs[name]}, and {primary.name} has {ours[name]}. Give both the same"
            )


def _is_on(settings: Settings, name: str) -> bool:
    """Return whether a setting has a value other than nothing or 0."""
    return settings.get(name, "") not in ("", "0")


def _limit(settings: Settings) -> int:
    """Return the maxmemory in these settings, or 0."""
    return int(settings.get("maxmemory", 0))
