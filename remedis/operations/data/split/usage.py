"""Whether the application still reads or writes the source, by a short look at the traffic."""

import re
from collections.abc import Generator
from typing import NamedTuple

from remedis.core.errors import CommandError, TransientError
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.framework.events import Event
from remedis.toolkit.activity.traffic import commands_on_key

LOOK = 1.0  # seconds
# Not those that only ask for a length, a size or a TTL, as exporters do.
_READS = re.compile(
    rb"h(get|getex|mget|getall|keys|vals|exists|scan|strlen|randfield)"
    rb"|s(members|m?ismember|scan|randmember)|z(m?score|(rev)?ran[gk]\w*|(lex)?count|scan|randmember)"
    rb"|[sz](inter|union|diff)\w*|geo(pos|dist|hash|radius\w*|search\w*)|sort(_ro)?"
)
_WRITES = re.compile(
    rb"h(m?set\w*|del|incrby\w*|getdel)|s(add|rem|pop|move)|z(add|rem\w*|incrby|pop\w+)|geoadd|del|unlink"
)


class SourceUsage(NamedTuple):
    """The application's commands on the source, within `LOOK`."""

    reads: int
    writes: int


def look_at_usage(context: PlanContext, key: bytes) -> Generator[Event, None, SourceUsage | None]:
    """Watch the traffic for a second with MONITOR, and return the numbers of reads and writes of `key`.

    Reads on its replicas count too. Return None if MONITOR or CLIENT LIST is denied.
    Yield progress, and a warning for each replica that cannot be reached.
    """
    keyspace = context.keyspace
    primary = keyspace.primary_of(key)
    replicas = [
        host
        for shard, its in zip(keyspace.topology.shards, keyspace.primaries, strict=True)
        if its == primary
        for host in shard.replicas
    ]
    servers = [primary]
    for host in replicas:
        try:
            with context.session.connect_briefly(host.endpoint) as replica:
                replica.info("server")
            servers.append(keyspace.server(host))
        except TransientError as fault:
            yield Finding("not-checked", "warning", host.name, f"its reads of the source are not counted: {fault}")
    try:
        seen = yield from commands_on_key(servers, key, keyspace.db, LOOK)
    except CommandError as refusal:
        if not refusal.forbidden:
            raise
        return None
    reads = sum(times for commands in seen for name, times in commands.items() if _READS.fullmatch(name))
    return SourceUsage(reads, sum(times for name, times in seen[0].items() if _WRITES.fullmatch(name)))
