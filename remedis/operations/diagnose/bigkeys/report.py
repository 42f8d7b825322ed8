"""The census as tables, files and a notice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

from remedis.core.results import ColumnKind, Finding, Result, Severity, Table, Value
from remedis.core.text import count, show
from remedis.core.units import format_size
from remedis.framework.events import CsvFile, HtmlFile, Notice
from remedis.operations.diagnose.bigkeys.history import FAMILY
from remedis.operations.diagnose.bigkeys.index import BigKey, BigKeyIndex
from remedis.operations.diagnose.bigkeys.owners import Owners
from remedis.toolkit.advice.notices import abridged, escape_markup
from remedis.toolkit.advice.remedies import Advice, advise
from remedis.toolkit.keys.families import Families, Family, family_of
from remedis.toolkit.keys.key_types import TYPE_NAMES, UNITS

_CSV_HEADER = "database,type,key,size_in_bytes,encoding,num_elements,len_largest_element,expiry,host,owner"
_KEY_COLUMNS: dict[str, ColumnKind] = {
    "host": "text",
    "db": "count",
    "type": "text",
    "size": "bytes",
    "growth": "growth",
    "elements": "count",
    "ttl": "seconds",
    "severity": "text",
    "owner": "text",
    "key": "text",
    "remedy": "command",
    "note": "detail",
}
_FAMILY_COLUMNS: dict[str, ColumnKind] = {
    "keys": "count",
    "size": "bytes",
    "growth": "growth",
    "without_ttl": "percent",
    "owner": "text",
    "family": "text",
}
_HTML_ROWS = 1000


@dataclass
class Reporter:
    """Judges and presents what a census holds."""

    index: BigKeyIndex
    owners: Owners
    min_size: int
    warn: int
    critical: int

    def severity(self, key: BigKey) -> Severity | None:
        return "critical" if key.size >= self.critical else "warning" if key.size >= self.warn else None

    def findings(self, host: str) -> Iterator[Finding]:
        for key in self.index.largest(self.warn, host):
            owner = self.owners.of(key.key)
            message = _description(key)
            if key.db:
                message += f" in db {key.db}"
            if owner:
                message += f", owned by {owner}"
            advice = self._advice(key)
            yield Finding("big-key", self.severity(key) or "info", show(key.key), advice.after(message), advice.remedy)

    def key_table(self, limit: int, host: str | None = None) -> Table:
        rows: list[list[Value]] = []
        for key in self.index.largest(self.min_size, host, limit):
            earlier = self.index.earlier.get(key.host)
            before = earlier.sizes.get((key.db, key.key)) if earlier else None
            measures = [key.size, None if before is None else key.size - before, key.elements, key.ttl]
            remedy, note = self._advice(key)
            labels = [self.severity(key), self.owners.of(key.key) or None, show(key.key), remedy, note]
            rows.append([key.host, key.db, key.type, *measures, *labels])
        return Table("keys", _KEY_COLUMNS, rows)

    def family_table(self, limit: int) -> Table:
        # A sum over hosts can be compared only if every one of them was in the last report.
        reports = [self.index.earlier.get(host) for host in self.index.families]
        rows: list[list[Value]] = []
        for name, family in self._families[:limit]:
            growth = None
            if all(reports):
                growth = family.size - sum(report.sizes.get((FAMILY, name), 0) for report in reports if report)
            owner = self.owners.of(family.example) or None
            rows.append([family.keys, family.size, growth, family.percent_without_ttl, owner, show(name)])
        return Table("families", _FAMILY_COLUMNS, rows)

    def csv(self, path: Path) -> CsvFile:
        rows = (
            [
                *(key.db, "sortedset" if key.type == "zset" else key.type, show(key.key), key.size),
                *("string" if key.type == "string" else key.encoding, key.elements, key.largest),
                *(_timestamp(key.expires_at), key.host, self.owners.of(key.key)),
            ]
            for key in self.index.largest(self.min_size)
        )
        return CsvFile(path, _CSV_HEADER.split(","), rows)

    def html(self, path: Path, top: int, results: Sequence[Result]) -> HtmlFile:
        taken = [earlier.taken for earlier in self.index.earlier.values() if earlier]
        values = {
            "headline": self._headline(),
            "taken": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "since": f"{datetime.fromtimestamp(min(taken), UTC):%Y-%m-%d %H:%M} UTC" if taken else None,
            "keys": self.key_table(top),
            "big_keys": self.index.count(self.min_size),
            "min_size": format_size(self.min_size),
            "families": self.family_table(_HTML_ROWS),
            "gaps": _gaps(results),
        }
        return HtmlFile(path, "bigkeys.html.j2", values)

    def notice(self, urls: Sequence[str], top: int, results: Sequence[Result]) -> Notice:
        lines = []
        for key in self.index.largest(self.min_size, limit=top):
            owner = self.owners.of(key.key)
            line = f"{escape_markup(show(key.key))} on {key.host}: {_description(key)}"
            lines.append(f"{line} ({owner})" if owner else line)
        critical = self.index.count(self.critical) > 0
        return Notice(urls, f"Big keys: {self._headline()}", [*abridged(_gaps(results)), *abridged(lines)], critical)

    @cached_property
    def _families(self) -> list[tuple[bytes, Family]]:
        together = Families()
        for families in self.index.families.values():
            together.absorb(families)
        return together.largest()

    def _headline(self) -> str:
        critical, keys = self.index.count(self.critical), sum(family.keys for _, family in self._families)
        size = format_size(sum(family.size for _, family in self._families))
        warnings = count(self.index.count(self.warn) - critical, "warning")
        return f"{critical:,} critical and {warnings} among {count(keys, 'key')} ({size})"

    @cached_property
    def _family_names(self) -> set[bytes]:
        return {name for name, _ in self._families}

    def _advice(self, key: BigKey) -> Advice:
        def exists(other: bytes) -> bool:
            return family_of(other) in self._family_names

        return advise(key.key, key.type, key.elements, key.db, self.index.selectors[key.host], exists)


def _description(key: BigKey) -> str:
    elements = (
        f" with {key.elements:,} {UNITS[key.type]}" if key.elements and key.type in UNITS.keys() - {"string"} else ""
    )
    return f"a {TYPE_NAMES.get(key.type, key.type)} of {format_size(key.size)}{elements}"


def _gaps(results: Sequence[Result]) -> list[str]:
    return [
        f"{result.host} is missing or incomplete: {result.message}"
        for result in results
        if result.failed or result.unfinished
    ]


def _timestamp(milliseconds: int | None) -> str:
    if milliseconds is None:
        return ""
    try:
        return (datetime(1970, 1, 1) + timedelta(milliseconds=milliseconds)).isoformat()
    except OverflowError:
        return datetime.max.isoformat()
