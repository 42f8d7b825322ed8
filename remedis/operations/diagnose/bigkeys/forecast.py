"""The day on which a server's memory is full, if its keys go on growing as they have."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from remedis.core.results import ColumnKind, Table, Value
from remedis.core.units import format_duration, format_size
from remedis.operations.diagnose.bigkeys.index import BigKeyIndex

_COLUMNS: dict[str, ColumnKind] = {
    "host": "text",
    "since": "text",
    "memory": "bytes",
    "memory_limit": "bytes",
    "growth_per_day": "growth",
    "days_left": "count",
    "full_on": "text",
}
_DAY = 86_400
_SHORTEST = 3600  # seconds between two reports; over less, a rate is noise
_FARTHEST = 3650  # days


def forecast_table(index: BigKeyIndex) -> Table:
    """Return each host's growth a day and the date on which its memory is full, the earliest date first.

    A host has a row only if its earlier report is at least an hour old.
    It has a date only if its keys grow and it has a maxmemory.
    """
    now = time.time()
    rows = list[list[Value]]()
    for host, memory in index.memory.items():
        if not (earlier := index.earlier.get(host)) or now - earlier.taken < _SHORTEST:
            continue
        rate = (index.totals[host] - earlier.total) / (now - earlier.taken) * _DAY
        days = memory.free / rate if memory.limit and rate > 0 and memory.free < rate * _FARTHEST else None
        full_on = None if days is None else f"{datetime.fromtimestamp(now + days * _DAY, UTC):%Y-%m-%d}"
        since = datetime.fromtimestamp(earlier.taken, UTC).isoformat(timespec="seconds")
        rows.append([host, since, memory.used, memory.limit or None, round(rate), days and round(days, 1), full_on])
    return Table("forecast", _COLUMNS, sorted(rows, key=lambda row: float("inf") if row[5] is None else float(row[5])))


def forecast_sentences(table: Table) -> Iterator[str]:
    """Yield a sentence for each host that has a date on which its memory is full."""
    for host, _, used, limit, rate, days, full_on in table.rows:
        if full_on:
            usage = f"{format_size(float(used or 0))} of {format_size(float(limit or 0))}"
            when = f"on {full_on}, in {format_duration(float(days) * _DAY)}" if days else "now"
            yield f"{host} is full {when}: it uses {usage}, and its keys grow by {format_size(float(rate or 0))} a day."
