"""The `hosts` task."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, ClassVar

from remedis.core.errors import Failure
from remedis.core.results import ColumnKind, Result, Table, Value
from remedis.core.units import short_duration, short_number, short_size
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Event, Summary
from remedis.framework.operation import Impact, Operation
from remedis.framework.views import Branch, Layout, Tree
from remedis.inventory.host import Host
from remedis.keyspace.cluster import Node
from remedis.keyspace.members import connect_to_sentinel
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.activity.counters import Snapshot, baseline, hit_rate, keep, readings_until

_VITALS: dict[str, ColumnKind] = {
    "host": "text",
    "memory": "bytes",
    "memory_limit": "bytes",
    "keys": "count",
    "commands_per_second": "count",
    "hit_rate": "percent",
    "clients": "count",
    "link": "text",
    "replication_offset": "count",
    "uptime": "seconds",
    "seconds_since_save": "seconds",
}
_SENTINELS = ("host", "address", "engine", "version", "service", "primary")
_NUMBERS = ("slots", "memory", "keys", "ops/s", "hits", "conns", "lag", "up", "saved")
_HIT_RATE_OVER = 3600  # seconds


class Hosts(Operation[None]):
    """Show the fleet as a tree of primaries and replicas, with memory, keys, traffic, lag and uptime.

    A Sentinel stands for the current primary and replicas of its service.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis hosts --limit 'cache:!staging'"

    def output_layout(self, check: bool) -> Layout:
        """Return OVERVIEW: each host shows only a failure, and the run ends with one tree of the fleet."""
        return Layout.OVERVIEW

    def plan(self, context: PlanContext) -> Iterator[Event]:
        """Yield one server's role, version and state as tables, and store its counters for `timeline`.

        Its replication offset is kept in the run too, so that `conclude` can work out the lag of its replicas.
        """
        (member,) = context.members
        host = context.host
        release = context.server.release
        address = host.endpoint.address
        role = ("cluster " if member.nodes else "") + ("primary" if member.is_primary else "replica")
        primary = None if member.is_primary else member.primary(context.fleet).name
        own = [node for node in member.nodes if "myself" in node.flags]
        row = [host.name, address, ",".join(host.groups), release.engine, release.number, role]
        place = [host.name, primary, *((member.keyspace_id, _slot_count(own[0])) if own else (None, None))]
        snapshot = Snapshot(context.server)
        yield Summary(f"{release}, {role}, at {address}")
        yield Table("hosts", dict.fromkeys(["host", "address", "groups", "engine", "version", "role"], "text"), [row])
        yield Table("topology", dict.fromkeys(["host", "primary", "cluster", "slots"], "text"), [place])
        yield Table("vitals", _VITALS, [_vitals(context, snapshot)])
        yield keep(context, snapshot.reading)
        context.run.shared(_first_offsets)[host.name] = member.offset

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Tree]:
        """Yield the hosts' tables merged for the whole fleet, a table of the Sentinels, and the tree of all hosts.

        Each replica's lag is added, and each Sentinel is asked for its version. Yield nothing if no host has answered.
        """
        if not (answers := [result.tables for result in results if len(result.tables) == 3]):
            return
        records = {
            str(tables[0].rows[0][0]): {k: v for t in tables for k, v in t.records()[0].items()} for tables in answers
        }
        for record in records.values():
            record["lag_bytes"] = _lag(record, run.shared(_first_offsets))
        for tables in list(zip(*answers, strict=True))[:2]:
            yield Table(tables[0].name, tables[0].columns, [table.rows[0] for table in tables])
        columns: dict[str, ColumnKind] = {**_VITALS, "lag_bytes": "bytes"}
        yield Table("vitals", columns, [[record[name] for name in columns] for record in records.values()])
        sentinels = _sentinels(run, results)
        yield sentinels
        header = ["host", "address", "version", "role", *_NUMBERS, "groups"]
        yield Tree(header, _roots(records, sentinels, results), _NUMBERS, dispensable=("groups", "slots", "address"))


def _first_offsets() -> dict[str, int]:
    """Return an empty map from a server to its replication offset. `Run.shared` keeps it.

    Each offset is from when the run first asked the server, which was before any replica's job.
    """
    return {}


def _slot_count(node: Node) -> int:
    """Return how many slots a cluster node owns."""
    return sum(last - first + 1 for first, last in node.ranges)


def _vitals(context: PlanContext, snapshot: Snapshot) -> list[Value]:
    """Return one server's row of the vitals table: its memory, keys, traffic, clients, link, uptime and last save.

    The order is that of `_VITALS`. The hit rate is of the last hour where stored counters allow that.
    """
    now = snapshot.reading
    recent = [each for each in readings_until(context, now, _HIT_RATE_OVER)[:-1] if each.at >= now.at - _HIT_RATE_OVER]
    hits = hit_rate(baseline(recent[0] if recent else None, now), now)
    hits = hit_rate(baseline(None, now), now) if hits is None else hits
    # Until its first save, a server names the time of its start.
    since_save = (snapshot.clock if "server_time_usec" in snapshot.info else time.time()) - snapshot.number(
        "rdb_last_save_time"
    )
    has_saved = snapshot.number("rdb_saves") or 0 <= since_save < now.uptime - 2
    link = "syncing" if snapshot.number("master_sync_in_progress") else snapshot.info.get("master_link_status")
    return [
        context.host.name,
        now.memory,
        now.memory_limit or None,
        now.keys,
        snapshot.number("instantaneous_ops_per_sec"),
        None if hits is None else round(hits, 1),
        now.clients,
        link,
        snapshot.number("master_repl_offset"),
        now.uptime,
        max(0, round(since_save)) if has_saved else None,
    ]


def _lag(record: Mapping[str, Any], first_offsets: Mapping[str, int]) -> int | None:
    """Return how many bytes a replica is behind the offset that its primary had when the run began.

    Return None if its link is not up, or its primary's offset is not known.
    """
    if record["link"] != "up" or record["primary"] not in first_offsets:
        return None
    return max(0, first_offsets[record["primary"]] - int(record["replication_offset"]))


def _sentinels(run: Run, results: Sequence[Result]) -> Table:
    """Return the table of the selected Sentinels. It connects to each to ask for its version."""
    primaries = {result.host: result.same_as for result in results if result.same_as}
    hosts = [host for host in (run.fleet.sentinels if run.fleet and primaries else ()) if host.name in primaries]

    def describe(host: Host) -> list[Value]:
        """Connect to a Sentinel, and return its row. The engine and the version are None if it does not answer."""
        engine = number = None
        with suppress(Failure), closing(Session(network)) as session:
            release = connect_to_sentinel(host, session).release
            engine, number = release.engine, release.number
        return [host.name, host.endpoint.address, engine, number, host.sentinel_service, primaries[host.name]]

    with closing(Network()) as network, ThreadPoolExecutor(16) as pool:
        return Table("sentinels", dict.fromkeys(_SENTINELS, "text"), list(pool.map(describe, hosts)))


def _roots(records: Mapping[str, Mapping[str, Any]], sentinels: Table, results: Sequence[Result]) -> list[Branch]:
    """Return the top branches of the fleet's tree. `records` has each server's table cells, by its name.

    Replicas, Sentinels and aliases go under their primary, and the primaries of a cluster under one branch.
    """
    branches = {name: _branch(record) for name, record in records.items()}
    roots: dict[object, Branch] = {}
    for name, record in records.items():
        if record["primary"] in branches and not _is_in_a_ring(name, records):
            branches[record["primary"]].children.append(branches[name])
        elif record["cluster"]:
            roots.setdefault(record["cluster"], Branch(["cluster"])).children.append(branches[name])
        else:
            roots[name] = branches[name]
    watchers = {record["host"]: Branch([*_identity(record), "Sentinel"]) for record in sentinels.records()}
    for result in results:
        if result.same_as in branches:
            branches[result.same_as].children.append(
                watchers.get(result.host) or Branch([result.host, "", "", "alias"])
            )
    return list(roots.values())


def _is_in_a_ring(name: str, records: Mapping[str, Mapping[str, Any]]) -> bool:
    """Return whether a replica's chain of primaries leads back to itself. The tree shows each such one as a root."""
    above = name
    for _ in records:
        above = records[above]["primary"]
        if above == name or above not in records:
            break
    return above == name


def _identity(record: Mapping[str, Any]) -> list[str]:
    """Return the first cells of a host's line: its name, its address if that differs, and its version."""
    version = f"valkey {record['version']}" if record["engine"] == "valkey" else record["version"] or ""
    return [record["host"], "" if record["address"] == record["host"] else record["address"], version]


def _branch(record: Mapping[str, Any]) -> Branch:
    """Return one server's line of the tree, with no children yet."""
    limit, hits, saved, lag = (record[name] for name in ("memory_limit", "hit_rate", "seconds_since_save", "lag_bytes"))
    return Branch(
        [
            *_identity(record),
            "replica" if record["primary"] else "primary",
            str(record["slots"] or 0) if record["cluster"] and not record["primary"] else "",
            short_size(record["memory"]) + (f"/{short_size(limit)}" if limit else ""),
            short_number(record["keys"]),
            short_number(record["commands_per_second"]),
            "" if hits is None else f"{hits:.0f}%",
            short_number(record["clients"]),
            (record["link"] or "").replace("down", "DOWN") if lag is None else short_size(lag),
            short_duration(record["uptime"]),
            "never" if saved is None else short_duration(saved),
            record["groups"],
        ]
    )
