"""Checks of a server's clients. CLIENT LIST is sent only once INFO has shown a reason."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from remedis.core.errors import CommandError
from remedis.core.globs import escape_glob
from remedis.core.results import Finding, Severity
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext, watch
from remedis.toolkit.activity.clients import Client, TooManyClients, clients_with_ids, read_clients

_NEAR_LIMIT, _AT_LIMIT = 0.8, 0.98  # of maxclients
_LARGE_BUFFER = 32 * 2**20
_LEAST_BUFFER = 4 * 2**20
_SHARE_OF_LIMIT = 0.1  # of maxmemory, from which a smaller buffer counts
_DRAIN_TIME = 0.3  # seconds; a client that reads its replies has most of them by then


def near_limit(check: CheckContext) -> Iterator[Event]:
    """Yield a finding if 80% of maxclients or more are in use, and record both numbers as metrics.

    If one client holds many idle connections, the remedy closes those. Otherwise it doubles maxclients.
    """
    info = check.server.info("clients")
    connected = int(info.get("connected_clients", 0)) + int(info.get("cluster_connections", 0))
    limit = int(info.get("maxclients") or check.server.setting("maxclients") or 0)
    check.metrics |= {"connections": connected, "connections_limit": limit}
    if not limit or connected < limit * _NEAR_LIMIT:
        return
    severity: Severity = "critical" if connected >= limit * _AT_LIMIT else "warning"
    message = f"{connected:,} of {limit:,} connections are taken"
    try:
        leaked = _largest_idle_group(check.clients)
    except (TooManyClients, CommandError) as obstacle:
        leaked = []
        message = f"{message}; they were not listed, since {obstacle}"
    if len(leaked) < connected / 4:
        message += ". Make the clients' pools smaller, or allow more"
        yield check.finding(
            "clients-near-limit", severity, "maxclients", message, "harden", only=True, set=[f"maxclients={2 * limit}"]
        )
        return
    first = leaked[0]
    idle = max(1, median_low(client.idle for client in leaked) // 2)
    message += (
        f"; {len(leaked):,} are from {first.machine}{first.name and f' ({first.name})'} and idle, as if they had "
        "leaked. The number after --idle is yours to choose"
    )
    flags = {"addr": escape_glob(first.machine.encode()), "name": escape_glob(first.name.encode()) or None}
    yield check.finding(
        "clients-near-limit",
        severity,
        "maxclients",
        message,
        "clients",
        **flags,
        idle=f"{idle}s",
        kill=True,
        check=True,
    )


def large_buffers(check: CheckContext) -> Iterator[Event]:
    """Yield a finding for each client whose buffers are large, and do not drain during a short wait.

    The remedy closes that connection. The finding is critical if the buffers take half of maxmemory or more.
    """
    limit = check.memory.limit
    info = check.server.info("clients")
    large = max(_LEAST_BUFFER, min(_LARGE_BUFFER, limit * _SHARE_OF_LIMIT)) if limit else _LARGE_BUFFER
    if max(int(info.get(f"client_recent_max_{side}_buffer", 0)) for side in ("input", "output")) < large:
        return
    if not (before := {client.id: client.memory for client in check.clients if client.memory >= large}):
        return
    yield from watch(_DRAIN_TIME, "watching client buffers")
    evicted = int(check.stats.get("evicted_keys", 0))
    for client in clients_with_ids(check.server, list(before)) or read_clients(check.server):
        if client.id in before and client.memory >= before[client.id] * 0.9:
            severity: Severity = "critical" if limit and client.memory >= limit / 2 else "warning"
            message = _description(client) + (f"; the server has evicted {evicted:,} keys" if evicted else "")
            flags = {"id": client.id, "addr": escape_glob(client.address.encode())}  # ids start anew at a restart
            yield check.finding(
                "client-buffer", severity, f"client {client.id}", message, "clients", **flags, kill=True
            )


def refused_connection(message: str) -> Finding | None:
    """Return a finding if this error message says that the server is at maxclients, and else None."""
    if "max number of clients" not in message:
        return None
    cure = (
        "it refuses every new connection, ours too. Stop or restart the application that holds the most, and run again"
    )
    return Finding("clients-near-limit", "critical", "maxclients", cure)


def _largest_idle_group(clients: list[Client]) -> list[Client]:
    """Return the largest group of idle connections that share a machine and a name."""
    groups: dict[tuple[str, str], list[Client]] = defaultdict(list)
    for client in clients:
        if client.idle and not client.is_waiting:
            groups[client.machine, client.name].append(client)
    return max(groups.values(), key=len, default=[])


def _description(client: Client) -> str:
    """Return words for who a client is, what its buffers hold, and its last command."""
    what = "replies that it does not read" if client.output > client.memory / 2 else "an unfinished request"
    return (
        f"{client.address}{client.name and f' ({client.name})'} holds {format_size(client.memory)} of {what}; its last "
        f"command was {client.command.upper()}, {format_duration(max(1, client.idle))} ago"
    )
