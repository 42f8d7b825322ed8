"""Whether nobody has used a key for a time. A key counts as idle only where every server can vouch for it."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.keyspace.conditional_script import AtLeast
from remedis.keyspace.members import replica_addresses, replicas_in
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.server.protocol import Command
from remedis.toolkit.keys.allocator import has_forked
from remedis.toolkit.keys.reading.round_trips import ask_each

_IDLE_TIME, _REFCOUNT = ("OBJECT", "IDLETIME"), ("OBJECT", "REFCOUNT")
# Under these, every read resets a key's idle time. LFU keeps no such time, and Redis's LRM notes only writes.
_POLICIES_THAT_NOTE_READS = (
    "noeviction",
    "allkeys-lru",
    "volatile-lru",
    "allkeys-random",
    "volatile-random",
    "volatile-ttl",
)
_CLOCK_ERROR = 1.2  # seconds: idle times are whole seconds, by a clock that is set ten times a second
_SHARED = (
    "hold small integers, which this server shares between keys, with one idle time for all. Under an LRU policy "
    "with a maxmemory, new values are not shared"
)
_FALSE_TIMES = "are on a server that gives idle times beyond its uptime, as it does after it has left an LFU policy"
_BLOCKED = "are streams, on a server where a client is blocked. No command tells whether it waits for one of them"
_UNSEEN_READS = Finding(
    "idle-blind-spot",
    "info",
    "--idle",
    "a key looks idle if it is only checked, by EXISTS, TTL or TYPE, or only read from a client's own cache. "
    "Use --exclude for such keys, as bans and revoked tokens are. "
    "If a server has left an LFU or LRM policy within --idle, any key can look idle",
)


class IdleVerdict(NamedTuple):
    """The keys that are idle, and those of which that cannot be known. The others are in use, or gone."""

    idle: list[bytes]
    unknown: list[bytes]


class IdleCheck:
    """Finds the idle keys. It asks the replicas too, since a read on one server leaves no trace on the others."""

    def __init__(self, context: PlanContext, seconds: float, *, trust_promoted: bool) -> None:
        """Look for keys unused for `seconds`. `trust_promoted` accepts a primary that may be newly promoted."""
        self._context = context
        self._keyspace = context.keyspace
        self._seconds = math.ceil(seconds)
        self._trust_promoted = trust_promoted
        self._batches = context.session.batches(start=64)
        self._replicas: dict[str, list[ReadOnlyServer]] = {}  # by their primary's address
        self._obstacles: dict[str, Finding | None] = {}
        self._watched_briefly: dict[ReadOnlyServer, int] = {}  # with the seconds for which each has seen reads
        self._has_false_times: set[ReadOnlyServer] = set()
        self._read_at: dict[bytes, float] = {}
        self.reading_resets = not all(primary.keeps_idle_times for primary in self._keyspace.primaries)

    def judge(self, keys: Sequence[bytes], *, ask_replicas: bool = True) -> IdleVerdict:
        """Return the keys that are idle on their primary and its replicas, and those of which that is not known.

        A finding is reported for each reason why it is not known. Without `ask_replicas`, only the primary is asked.
        If any key is idle, a note is reported too, on the kinds of use that an idle time does not show.
        """
        by_primary: dict[ReadOnlyServer, list[bytes]] = defaultdict(list)
        for key in keys:
            by_primary[self._keyspace.primary_of(key)].append(key)
        verdict = IdleVerdict([], [])
        for primary, candidates in by_primary.items():
            if obstacle := self._obstacle(primary):
                self._context.report(obstacle)
                verdict.unknown.extend(candidates)
                continue
            for server in (primary, *(self._replicas[primary.endpoint.address] if ask_replicas else ())):
                candidates = self._idle_on(server, server is primary, candidates, verdict.unknown)
            verdict.idle.extend(candidates)
        if verdict.idle:
            self._context.report(_UNSEEN_READS)
        return verdict

    def conditions(self, key: bytes) -> list[tuple[Command, Any]]:
        """Return the guards that let a write through only if the key is still idle on its primary.

        There are none for a key whose idle time our own read has reset.
        """
        if key in self._read_at:
            return []
        return [((*_IDLE_TIME, key), AtLeast(self._seconds)), ((*_REFCOUNT, key), 1)]

    def note_read(self, keys: Iterable[bytes]) -> None:
        """Note when we have read these keys, on servers where our own read resets the idle time (before Redis 7.2).

        Such a key then counts as idle unless someone has used it after our read.
        """
        if self.reading_resets:
            self._read_at.update(dict.fromkeys(keys, time.monotonic()))

    def forget_reads(self) -> None:
        """Forget the reads that `note_read` has recorded, so that those keys need the full idle time again."""
        self._read_at.clear()

    def _idle_on(
        self, server: ReadOnlyServer, is_primary: bool, keys: list[bytes], unknown: list[bytes]
    ) -> list[bytes]:
        """Return the keys that OBJECT IDLETIME shows as idle on this server, where that can be trusted.

        Others that look idle are added to `unknown`, with a finding that says why, such as a fork or a shared integer.
        A server that gives an impossible idle time is remembered, and is not trusted from then on.
        """
        if not keys:
            return []
        where = self._keyspace if is_primary else server
        now = time.monotonic()
        was_forked = has_forked(server)
        someone_waits = _has_blocked_client(server)  # first, since one who blocks later resets the idle time
        read_at = self._read_at if is_primary else {}
        idle_times = ask_each(where, self._batches, _IDLE_TIME, keys)
        if server not in self._has_false_times and _is_impossible(server, max(filter(None, idle_times), default=0)):
            self._has_false_times.add(server)
        idle = [
            key
            for key, seconds in zip(keys, idle_times, strict=True)
            if seconds is not None
            and seconds >= (int(now - read_at[key] - _CLOCK_ERROR) if key in read_at else self._seconds)
        ]
        if idle and (was_forked or has_forked(server)):
            self._leave(
                server, "saving", "were looked at while it saved a dump or rewrote its AOF, when it notes no read"
            )
            unknown += idle
            return []
        if idle and server in self._has_false_times:
            self._leave(server, "times", _FALSE_TIMES)
            unknown += idle
            return []
        if idle and server in self._watched_briefly:
            self._context.report(_inherited(server, self._watched_briefly[server]))
            unknown += idle
            return []
        if idle and someone_waits:  # of all types, only a stream exists while a client waits for it
            types = dict(zip(idle, ask_each(where, self._batches, ("TYPE",), idle), strict=True))
            if streams := [key for key in idle if types[key] == b"stream"]:
                self._leave(server, "streams", _BLOCKED)
                unknown += streams
                idle = [key for key in idle if types[key] != b"stream"]
        references = ask_each(where, self._batches, _REFCOUNT, idle)
        if shared := [key for key, count in zip(idle, references, strict=True) if count and count > 1]:
            self._leave(server, "integers", _SHARED)
            unknown += shared
        return [key for key, count in zip(idle, references, strict=True) if count == 1]

    def _leave(self, server: ReadOnlyServer, topic: str, cause: str) -> None:
        """Warn that some keys stay, since a server cannot vouch for their idle time.

        `topic` is a word for the warning's subject. `cause` completes "some keys stay, since they".
        """
        subject = f"{server.endpoint.address} ({topic})"
        self._context.report(Finding("idle-unknown", "warning", subject, f"some keys stay, since they {cause}"))

    def _obstacle(self, primary: ReadOnlyServer) -> Finding | None:
        """Return the finding that no key of this primary can be called idle, or None.

        The causes are a replica that cannot be asked, an LFU or LRM policy, and a promotion that may be recent.
        The first call for a primary connects to its replicas, and keeps those connections and the answer.
        """
        address = primary.endpoint.address
        if address not in self._obstacles:
            try:
                self._replicas[address] = self._connect_to_replicas(primary)
                cause = self._blind_spot(primary, self._replicas[address])
            except Failure as failure:
                cause = f"a replica cannot be asked whether it serves reads of them: {failure}"
            self._obstacles[address] = (
                Finding("idle-unknown", "critical", address, f"its keys stay, since {cause}") if cause else None
            )
        return self._obstacles[address]

    def _blind_spot(self, primary: ReadOnlyServer, replicas: list[ReadOnlyServer]) -> str | None:
        """Return why the idle times cannot be trusted (the eviction policy, or a recent promotion), or None.

        Also note the servers whose idle times may come from a dump, and report those that started recently.
        """
        policies = {server: Memory.of(server).policy for server in (primary, *replicas)}
        under_lru = any(policy.endswith("lru") for policy in policies.values())
        for server, policy in policies.items():
            if policy not in _POLICIES_THAT_NOTE_READS:
                return (
                    f"{server.endpoint.address} does not note the time of a read under {policy}. Changing the policy "
                    f"makes keys in use look idle, so wait {format_duration(self._seconds)} after such a change"
                )
            if server is not primary or not self._trust_promoted:
                self._note_short_watch(server, is_primary=server is primary, under_lru=under_lru)
            if (uptime := int(server.about.get("uptime_in_seconds", self._seconds))) < self._seconds:
                message = f"it started {format_duration(uptime)} ago, and a key that it loaded may count as used then"
                self._context.report(Finding("idle-since-start", "info", server.endpoint.address, message))
        if not self._trust_promoted and may_be_newly_promoted(primary, self._seconds):
            return (
                "it has taken over from another primary, or from a dump, and knows nothing of the reads before that. "
                f"If that was over {format_duration(self._seconds)} ago, add --trust-idle"
            )
        return None

    def _note_short_watch(self, server: ReadOnlyServer, *, is_primary: bool, under_lru: bool) -> None:
        """Mark a server as unable to vouch for idle times, if it may have loaded a dump within the --idle period.

        A dump made under an LRU policy carries idle times along, from the past or from another server.
        `under_lru` says whether the primary or one of its replicas has such a policy.
        """
        loaded = server.info("persistence").get("rdb_last_load_keys_loaded")  # since Redis 7.0
        if not (under_lru if loaded is None else int(loaded)):
            return
        watched = int(server.about.get("uptime_in_seconds", self._seconds))
        if not is_primary:  # its link keeps its age through a partial resync, and starts anew with a full one
            watched = min(watched, max(_link_ages(server, "master"), default=0 if under_lru else watched))
        if watched < self._seconds:
            self._watched_briefly[server] = watched

    def _connect_to_replicas(self, primary: ReadOnlyServer) -> list[ReadOnlyServer]:
        """Connect to all replicas below a primary, and return them. Raise Failure if one cannot be found.

        Selected replicas count even if their link is down. Others must have the primary's replication id, since
        behind a sidecar or NAT the address that a primary has for a replica leads elsewhere.
        """
        context, keyspace = self._context, self._keyspace
        shard = keyspace.topology.shards[keyspace.primaries.index(primary)]
        known = [shard.primary, *(shard.replicas if keyspace.is_cluster else (each.host for each in context.members))]
        known += [] if keyspace.is_cluster else self._stated_replicas(known)
        replication_id = primary.info("replication").get("master_replid")
        servers: dict[str, ReadOnlyServer] = {}  # by run id, since one server can have several names
        hosts = list(known)
        counted = 0
        linked = 0
        dead_ends = []
        while hosts:
            host = hosts.pop(0)
            try:
                server = context.session.connect(host.endpoint, keyspace.db, as_replica_reader=keyspace.is_cluster)
                replication = server.info("replication")
            except Failure as failure:
                if host in known:
                    raise
                dead_ends.append(str(failure))
                continue
            is_ours = replication.get("master_replid") == replication_id
            if not (is_ours or host in known) or (run_id := server.about.get("run_id", host.name)) in servers:
                server.close()
                if host not in known and not (is_ours and replication["role"] != "master"):
                    dead_ends.append(f"another server answers at {host.endpoint.address}")
                continue
            servers[run_id] = server
            counted += len(replicas_in(replication))
            linked += is_ours and replication.get("master_link_status") == "up"
            hosts += [] if keyspace.is_cluster else self._announced_by(host, replication)
        if linked < counted:
            detail = f" ({dead_ends[0]})" if dead_ends else ""
            raise Failure(f"{linked} of {counted} were found in sync{detail}. List and select them all")
        own, *replicas = servers.values()
        own.close()
        return replicas

    def _stated_replicas(self, known: Sequence[Host]) -> list[Host]:
        """Return the other listed replicas whose redis_replica_of names a known host. Raise Failure if one is down."""
        names = {name for host in known for name in (host.name, host.endpoint.address)}
        found = []
        for host in self._context.fleet.usable:
            if host not in known and host.text("redis_replica_of") in names:
                with self._context.session.connect_briefly(host.endpoint) as server:
                    found += [host] if server.info("replication").get("role") != "master" else []
        return found

    def _announced_by(self, host: Host, replication: dict[str, str]) -> list[Host]:
        """Return the hosts at the addresses by which a server knows its replicas."""
        return [self._context.fleet.locate(host, *address) for address in replica_addresses(replication)]


def may_be_newly_promoted(primary: ReadOnlyServer, seconds: float) -> bool:
    """Return whether a primary may have had its role for less than `seconds`.

    No server tells when it was promoted. But that was before its replicas connected to it.
    """
    if int(primary.info("replication").get("second_repl_offset", -1)) < 0:
        return False
    return max(_link_ages(primary, "replica"), default=0) < seconds


def _is_impossible(server: ReadOnlyServer, idle_time: int) -> bool:
    """Return whether a key's idle time is above the server's uptime, though no dump or RESTORE can have set it."""
    if idle_time <= int(server.about.get("uptime_in_seconds", idle_time)):
        return False
    if idle_time <= int(server.info("server")["uptime_in_seconds"]) + _CLOCK_ERROR:  # `about` is of our login
        return False
    is_replica = server.info("replication").get("role") != "master"
    has_loaded = server.info("persistence").get("rdb_last_load_keys_loaded") != "0"  # not known before Redis 7.0
    return not (is_replica or has_loaded or "restore" in server.command_calls())


def _has_blocked_client(server: ReadOnlyServer) -> bool:
    """Return whether a client may be blocked on a key. Before Redis 7.2, one in WAIT counts too."""
    clients = server.info("clients")
    return clients.get("total_blocking_keys", clients.get("blocked_clients")) != "0"


def _link_ages(server: ReadOnlyServer, kind: str) -> list[int]:
    """Return the age in seconds of each client of type `kind` (master or replica). Empty if CLIENT is forbidden."""
    links = server.attempt("CLIENT", "LIST", "TYPE", kind) or b""
    return [int(age) for age in re.findall(rb" age=(\d+) ", links)]


def _inherited(server: ReadOnlyServer, watched: int) -> Finding:
    """Return the finding that keys stay, since a server has seen only the last `watched` seconds of reads.

    Its older idle times may come from a dump.
    """
    message = (
        f"some keys stay: it vouches only for the reads of the last {format_duration(watched)}, and may have its older "
        "idle times from a dump. Run again when it has served for as long as --idle"
    )
    return Finding("idle-unknown", "critical", f"{server.endpoint.address} (loaded)", message)
