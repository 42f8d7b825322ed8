"""The census as tables, files and a notice."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from remedis.core.results import ColumnKind, Finding, Result, Severity, Table, Value
from remedis.core.text import count, first_few, show
from remedis.core.units import format_duration, format_size
from remedis.framework.events import CsvFile, HtmlFile, Notice
from remedis.framework.views import Sentence, Sheet
from remedis.operations.diagnose.bigkeys.forecast import forecast_sentences, forecast_table
from remedis.operations.diagnose.bigkeys.history import FAMILY, OWNER
from remedis.operations.diagnose.bigkeys.index import BigKey, BigKeyIndex
from remedis.operations.diagnose.bigkeys.owners import Owners
from remedis.operations.diagnose.bigkeys.ttls import ttls_by_family
from remedis.toolkit.advice.merging import findings_once
from remedis.toolkit.advice.notices import abridged, escape_markup
from remedis.toolkit.advice.remedies import Advice, advise
from remedis.toolkit.keys.families import OTHERS, Families, Family, family_of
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
    "median_ttl": "seconds",
    "longest_ttl": "seconds",
    "owner": "text",
    "family": "text",
}
_OWNER_COLUMNS: dict[str, ColumnKind] = {
    "keys": "count",
    "size": "bytes",
    "share": "percent",
    "growth": "growth",
    "big_keys": "count",
    "owner": "text",
}
_HTML_ROWS = 1000
_POSTED = 5  # families
_NOBODY = "(no owner)"


@dataclass
class Share:
    """What one owner has."""

    keys: int = 0
    size: int = 0
    big_keys: int = 0

    def add(self, keys: int, size: int, big_keys: int = 0) -> None:
        """Add keys, bytes and big keys to this owner's totals."""
        self.keys += keys
        self.size += size
        self.big_keys += big_keys


@dataclass
class Reporter:
    """Makes the tables, pages and notices of `bigkeys` from the run's index."""

    index: BigKeyIndex
    owners: Owners
    min_size: int
    warn: int
    critical: int
    since: float | None

    def severity(self, key: BigKey) -> Severity | None:
        """Return 'critical', 'warning' or None, by a key's size."""
        return "critical" if key.size >= self.critical else "warning" if key.size >= self.warn else None

    def findings(self, host: str) -> Iterator[Finding]:
        """Yield a finding, with its remedy, for each of a host's keys that reaches the warning size."""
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
        """Return the table of the `limit` biggest keys on one host or on all, with growth, owners and remedies."""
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
        """Return the table of the `limit` largest families of keys over all hosts, with growth, TTLs and owners."""
        ttls = ttls_by_family(self.index.ttls.values(), self._together)
        rows: list[list[Value]] = []
        for name, family in self._families[:limit]:
            owner = self.owners.of(family.example) or None
            measures = [family.keys, family.size, self._growth(FAMILY, name, family.size), family.percent_without_ttl]
            rows.append([*measures, *ttls.get(name, (None, None)), owner, show(name)])
        return Table("families", _FAMILY_COLUMNS, rows)

    def shares(self, host: str) -> dict[str, Share]:
        """Return each owner's keys, bytes and number of big keys on one host, or an empty map without --owners.

        A whole family counts for the owner of its example key. A big key counts for its own owner.
        """
        shares: dict[str, Share] = defaultdict(Share)
        if not self.owners:
            return shares
        families = self.index.families[host]
        owners = {}
        for name, family in families.largest():
            owners[name] = self.owners.of(family.example) or _NOBODY
            shares[owners[name]].add(family.keys, family.size)
        for key in self.index.largest(0, host):
            owner = self.owners.of(key.key) or _NOBODY
            shares[owners.get(families.name_of(key.key)) or owners.get(OTHERS, owner)].add(-1, -key.size)
            shares[owner].add(1, key.size, int(key.size >= self.min_size))
        return {owner: share for owner, share in shares.items() if share.keys > 0}

    def owner_table(self) -> Table:
        """Return the table of each owner's keys and share of the memory, the largest first."""
        totals: dict[str, Share] = defaultdict(Share)
        for host in self.index.families:
            for owner, share in self.shares(host).items():
                totals[owner].add(share.keys, share.size, share.big_keys)
        whole = sum(share.size for share in totals.values()) or 1
        rows: list[list[Value]] = [
            [
                s.keys,
                s.size,
                round(100 * s.size / whole, 1),
                self._growth(OWNER, owner.encode(), s.size),
                s.big_keys,
                owner,
            ]
            for owner, s in sorted(totals.items(), key=lambda item: -item[1].size)
        ]
        return Table("owners", _OWNER_COLUMNS, rows)

    def sheet(self, top: int, results: Sequence[Result]) -> Sheet:
        """Return the report for the terminal: the headline, forecasts, tables and notes.

        If no host was scanned to the end, it has only the hosts' messages and the notes.
        """
        notes = list(findings_once(results, lambda finding: finding.code not in ("big-key", "more-findings")))
        if not self.index.families:
            return Sheet([*(Sentence(f"{r.host}: {r.message}") for r in results if r.status == "ok"), *notes])
        parts: list[Sentence | Table] = [Sentence(f"{self._headline()}.", "heading")]
        parts += [Sentence(line, "warning") for line in abridged(self._forecasts())]
        parts.append(Sentence(self._growth_sentence(), "note"))
        if replicas := [
            result.message.rpartition("read from ")[2] for result in results if "read from " in result.message
        ]:
            parts.append(Sentence(f"Read from replicas: {first_few(replicas)}.", "note"))
        return Sheet([*parts, self._keys_for_reading(top), self.owner_table(), self.family_table(top), *notes])

    def csv(self, path: Path) -> CsvFile:
        """Return a CSV file of all big keys, in rdbtools' columns with host and owner. It is not written yet."""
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
        """Return the page for --html, with the `top` biggest keys, the families, the owners and the forecasts.

        It also names the hosts whose scan failed or did not finish. It is not written yet.
        """
        values = {
            "headline": self._headline(),
            "taken": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "growth": self._growth_sentence(),
            "forecasts": self._forecasts(),
            "owners": self.owner_table(),
            "keys": self.key_table(top),
            "big_keys": self.index.count(self.min_size),
            "min_size": format_size(self.min_size),
            "families": self.family_table(_HTML_ROWS),
            "gaps": _gaps(results),
        }
        return HtmlFile(path, "bigkeys.html.j2", values)

    def notice(self, urls: Sequence[str], top: int, results: Sequence[Result]) -> Notice:
        """Return the report as a chat message for these --notify URLs. It is not sent yet.

        It has the failed hosts, the forecasts, the `top` biggest keys, the growth, the owners and the families.
        """
        lines = []
        for key in self.index.largest(self.min_size, limit=top):
            owner = self.owners.of(key.key)
            line = f"{escape_markup(show(key.key))} on {key.host}: {_description(key)}"
            lines.append(f"{line} ({owner})" if owner else line)
        owners = [f"{row['owner']}: {_size_and_growth(row)}" for row in self.owner_table().records()]
        families = [
            f"{escape_markup(str(row['family']))}: {_size_and_growth(row)}, {_ttl_words(row)}"
            for row in self.family_table(_POSTED).records()
        ]
        # The most urgent first, since a service cuts a long post short.
        text = [*abridged(_gaps(results)), *abridged(self._forecasts()), *abridged(lines)]
        if self.index.families:
            text.append(self._growth_sentence())
        for heading, some in (("By owner:", abridged(owners)), ("The largest families:", families)):
            text += [heading, *some] if some else []
        return Notice(urls, f"Big keys: {self._headline()}", text, self.index.count(self.critical) > 0)

    def _keys_for_reading(self, top: int) -> Table:
        """Return the terminal's table of the `top` biggest keys.

        Among keys of the same family and type, only the first keeps its remedy and its note.
        """
        table = self.key_table(top)
        seen = set()
        rows = []
        for key, row in zip(self.index.largest(self.min_size, None, top), table.rows, strict=True):
            kind = self._together.name_of(key.key), key.type
            rows.append([*row[:-2], None, None] if kind in seen else row)
            seen.add(kind)
        return Table(table.name, table.columns, rows)

    def _growth(self, kind: int, name: bytes, size: int) -> int | None:
        """Return by how many bytes a family or an owner has grown over all hosts, or None if that is not known.

        `kind` is FAMILY or OWNER, and `size` is its size now.
        A sum over hosts can be compared only if every one of them has an earlier report.
        """
        reports = [self.index.earlier.get(host) for host in self.index.families]
        before = [report.size_of(kind, name) if report else None for report in reports]
        return None if None in before else size - sum(each or 0 for each in before)

    def _growth_sentence(self) -> str:
        """Return a sentence on the growth since the earlier reports, or on why it is not known."""
        reports = [report for host in self.index.families if (report := self.index.earlier.get(host))]
        if not reports:
            within = f" within {format_duration(self.since)}" if self.since else ""
            return f"Growth is not known: it needs an earlier report{within}, and both must be of all keys."
        taken = min(report.taken for report in reports)
        ago = format_duration(round(time.time() - taken))
        since = f"{datetime.fromtimestamp(taken, UTC):%Y-%m-%d %H:%M} UTC, {ago} ago"
        if len(reports) < len(self.index.families):
            return (
                f"Growth is since {since}; {count(len(self.index.families) - len(reports), 'host')} had no report then."
            )
        growth = sum(self.index.totals.values()) - sum(report.total for report in reports)
        return f"Growth is since {since}: {_signed(growth)} in all."

    def _forecasts(self) -> list[str]:
        """Return a sentence for each host whose keys grow, with the date on which it will reach its memory limit.

        The growth is measured against an earlier report, so a host without one gets no sentence.
        """
        return list(forecast_sentences(forecast_table(self.index)))

    @cached_property
    def _together(self) -> Families:
        """The families of all hosts, merged."""
        together = Families()
        for families in self.index.families.values():
            together.absorb(families)
        return together

    @cached_property
    def _families(self) -> list[tuple[bytes, Family]]:
        """The families of all hosts together, the largest first."""
        return self._together.largest()

    def _headline(self) -> str:
        """Return how many keys are critical and how many are warnings, with the number and size of all keys."""
        critical = self.index.count(self.critical)
        keys = sum(family.keys for _, family in self._families)
        size = format_size(sum(family.size for _, family in self._families))
        warnings = count(self.index.count(self.warn) - critical, "warning")
        return f"{critical:,} critical and {warnings} among {count(keys, 'key')} ({size})"

    @cached_property
    def _family_names(self) -> set[bytes]:
        """The patterns of all families of keys, on any host."""
        return {name for name, _ in self._families}

    def _advice(self, key: BigKey) -> Advice:
        """Return the command and the note that are suggested for a big key."""

        def exists(other: bytes) -> bool:
            """Return whether a key may exist, going by whether the scan has seen its family."""
            return family_of(other) in self._family_names

        return advise(key.key, key.type, key.elements, key.db, self.index.selectors[key.host], exists)


def _description(key: BigKey) -> str:
    """Return a key's type, size and length in words."""
    elements = (
        f" with {key.elements:,} {UNITS[key.type]}" if key.elements and key.type in UNITS.keys() - {"string"} else ""
    )
    return f"a {TYPE_NAMES.get(key.type, key.type)} of {format_size(key.size)}{elements}"


def _signed(size: int) -> str:
    """Return a change in bytes as a readable size, with + or - before it."""
    return ("+" if size >= 0 else "") + format_size(size)


def _size_and_growth(row: Mapping[str, Any]) -> str:
    """Return a row's size, growth and number of keys in words."""
    growth = "" if row["growth"] is None else f" ({_signed(row['growth'])})"
    return f"{format_size(row['size'])}{growth} in {count(row['keys'], 'key')}"


def _ttl_words(row: Mapping[str, Any]) -> str:
    """Return in words what share of a family has no TTL, and the median and longest TTL of the rest."""
    words = [f"{row['without_ttl']:.0f}% with no TTL"] if row["without_ttl"] else []
    if row["median_ttl"] is not None:
        words.append(f"TTLs of about {format_duration(row['median_ttl'])}, up to {format_duration(row['longest_ttl'])}")
    return ", ".join(words) or "with TTLs"


def _gaps(results: Sequence[Result]) -> list[str]:
    """Return a line for each host whose scan failed or did not finish."""
    return [
        f"{result.host} is missing or incomplete: {result.message}"
        for result in results
        if result.failed or result.unfinished
    ]


def _timestamp(milliseconds: int | None) -> str:
    """Return milliseconds since 1970 as an ISO time in UTC, or an empty string for None."""
    if milliseconds is None:
        return ""
    try:
        return (datetime(1970, 1, 1) + timedelta(milliseconds=milliseconds)).isoformat()
    except OverflowError:
        return datetime.max.isoformat()
