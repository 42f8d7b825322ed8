"""Results as lines of text with a style each, the same for a terminal and for a pipe."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from remedis.core.results import Change, ColumnKind, Finding, Report, Result, Table, Value
from remedis.core.text import count, printable, singular
from remedis.core.units import format_duration, format_size

SHOWN = 20
_BESIDE_A_PLAN = 5
_STATUS_STYLES = {
    "ok": "green",
    "changed": "yellow",
    "skipped": "cyan",
    "failed": "red",
    "unreachable": "bold red",
}
SEVERITY_STYLES = {"critical": "red", "warning": "magenta", "info": "cyan"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_NOT_INLINE = ("command", "detail", "hidden")
_ON_THE_LEFT = ("text", "prose", "bar")
_BAR_WIDTH = 12


class Line(NamedTuple):
    """One line of output, with rich's name for its style."""

    text: str
    style: str = ""
    prose: bool = False  # a terminal may break it between words
    indent: int = 6  # of the lines that come of that


def banner(title: str, width: int) -> Iterator[Line]:
    """Yield an empty line, and a title that stars fill up to the width."""
    yield Line("")
    yield Line(f"{printable(title)} ".ljust(width, "*").rstrip(), "bold")


def result_lines(result: Result, *, tables: bool) -> Iterator[Line]:
    """Yield a host's status line, its tables if asked for, its first changes, its diffs and its findings.

    Up to 20 changes are listed, and the others are counted. Findings that a table covers are left out.
    """
    ignored = " (ignored)" if result.ignored else ""
    yield Line(
        printable(f"{result.status}: [{result.host}] {result.message}{ignored}"),
        _STATUS_STYLES[result.status],
        prose=True,
    )
    if tables:
        yield from (line._replace(text="  " + line.text) for table in result.tables for line in table_lines(table))
    # A plan's table stands for its keys, and shows what the first few of them would hide.
    listed = _BESIDE_A_PLAN if any(table.name == "plan" for table in result.tables) else SHOWN
    for change in result.changes[:listed]:
        yield from _change_lines(change)
    if more := len(result.changes[listed:]) + result.changes_omitted:
        yield Line(f"  ... and {more:,} more", "dim")
    for diff in result.diffs:
        for text in diff.lines:
            yield Line("  " + printable(text.expandtabs()), _DIFF_STYLES.get(text[:1], ""))
    yield from _untabled_finding_lines(result)


def _untabled_finding_lines(result: Result) -> Iterator[Line]:
    """Yield the lines of the findings that the result's tables do not show, the most severe first.

    After SHOWN findings with the same code, the rest are only counted in a last line.
    """
    shown: Counter[str] = Counter()
    tabled = {cell for table in result.tables for row in table.rows for cell in row if cell}
    untabled = (finding for finding in result.findings if not _is_tabled(finding, tabled))
    for finding in sorted(untabled, key=lambda finding: list(SEVERITY_STYLES).index(finding.severity)):
        shown[finding.code] += 1
        if shown[finding.code] <= SHOWN:
            yield from finding_lines(finding, said=f"{finding.subject}: {finding.message}" in result.message)
    for code, number in shown.items():
        if number > SHOWN:
            yield Line(f"  ... and {number - SHOWN:,} more like these ({code}); see --json", "dim")


def _is_tabled(finding: Finding, cells: Collection[Value]) -> bool:
    """Return whether a table shows the finding already: `cells` hold its remedy, or the key of a big-key finding."""
    return finding.remedy in cells or (finding.code == "big-key" and finding.subject in cells)


def finding_lines(finding: Finding, *, said: bool = False) -> Iterator[Line]:
    """Yield a finding and its remedy. With `said`, the finding is shown already, so yield only the remedy."""
    if not said:
        text = f"  {finding.severity}: {finding.subject}: {finding.message}"
        yield Line(printable(text), SEVERITY_STYLES[finding.severity], prose=True)
    if finding.remedy:
        yield Line(printable(f"    $ {finding.remedy}"), "bold")


def table_lines(table: Table, gap: int = 2) -> Iterator[Line]:
    """Yield a table's lines, with `gap` spaces between columns. Commands and details get lines of their own.

    A cell is never cut or wrapped, so that a key can be copied. Beyond `most_shown`, the middle rows are left out.
    """
    half = (table.most_shown or 0) // 2
    left_out = max(0, len(table.rows) - 2 * half) if half else 0
    shown = [*table.rows[:half], *table.rows[-half:]] if left_out else table.rows
    kinds = list(table.columns.values())
    scale = max((v for row in shown for v, k in zip(row, kinds, strict=True) if k == "bar" and v), default=1)
    names = [name.replace("_", " ").upper() for name in table.columns]
    rows = [[format_cell(v, kind, float(scale)) for v, kind in zip(row, kinds, strict=True)] for row in shown]
    inline = [index for index, kind in enumerate(kinds) if kind not in _NOT_INLINE and any(row[index] for row in rows)]
    widths = {index: min(60, max(len(row[index]) for row in (names, *rows))) for index in inline}

    def aligned(row: list[str]) -> str:
        """Return a row's cells as one line, padded to the columns' widths, with text to the left and numbers right."""
        cells = (row[i].ljust(widths[i]) if kinds[i] in _ON_THE_LEFT else row[i].rjust(widths[i]) for i in inline)
        return (" " * gap).join(cells).rstrip()

    if rows:
        yield Line(aligned(names), "bold")
    for number, row in enumerate(rows):
        if left_out and number == half:
            yield Line(f"... and {left_out:,} rows between these; see --json", "dim")
        # A sentence in the last column may go on below its start.
        hangs = bool(inline) and kinds[inline[-1]] == "prose"
        yield Line(aligned(row), prose=hangs, indent=sum(widths[i] + gap for i in inline[:-1]))
        for name, cell, kind in zip(table.columns, row, kinds, strict=True):
            if cell and kind == "command":
                yield Line(f"    $ {cell}", "dim")
            elif cell and kind == "detail":
                yield Line(f"    {name}: {cell}", prose=True)


def format_cell(value: Value, kind: ColumnKind, scale: float = 1.0) -> str:
    """Return a table's cell as text. By its column's kind, a number becomes a size, duration, percentage or bar.

    For a "bar", `scale` is the value that fills it. None gives ''.
    """
    if value is None or isinstance(value, str):
        return printable(value or "")
    match kind:
        case "bytes":
            return format_size(value)
        case "growth":
            return ("+" if value > 0 else "") + format_size(value)
        case "seconds":
            return format_duration(value)
        case "percent":
            return f"{value:.0f}%" if value >= 10 or not value else f"{value:.2g}%"
        case "bar":
            return ("#" * round(_BAR_WIDTH * value / scale)).ljust(_BAR_WIDTH, ".") + f" {value:.2f}x"
    return f"{value:,}" if kind == "count" else str(value)


def recap_lines(report: Report, *, fold: bool = False) -> Iterator[Line]:
    """Yield each host's counts by status, and the totals of findings. With `fold`, equal hosts share a line."""
    tallies = {printable(host): tally for host, tally in report.recap.items()}
    if fold:
        alike: dict[frozenset[tuple[str, int]], list[str]] = {}
        for host, tally in tallies.items():
            alike.setdefault(frozenset(tally.items()), []).append(host)
        tallies = {
            hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts ({hosts[0]}, ...)": tallies[hosts[0]]
            for hosts in alike.values()
        }
    width = max(map(len, tallies), default=0)
    for host, tally in tallies.items():
        worst = next((status for status in ("unreachable", "failed", "changed", "ok") if tally[status]), "skipped")
        numbers = "  ".join(f"{name}={number}" for name, number in tally.items() if number or name != "rescued")
        yield Line(f"{host.ljust(width)} : {numbers}", _STATUS_STYLES[worst])
    found = Counter(finding.severity for result in report.results for finding in result.findings)
    if found["critical"] or found["warning"]:
        style = SEVERITY_STYLES["critical" if found["critical"] else "warning"]
        yield Line(f"Findings: {found['critical']:,} critical, {count(found['warning'], 'warning')}", style)


def _change_lines(change: Change) -> Iterator[Line]:
    """Yield a change as a line with `-` for before and one with `+` for after."""
    for sign, value in (("-", change.before), ("+", change.after)):
        if value is not None:
            unit = singular(change.unit) if value == 1 else change.unit
            shown = f"{value:,} {unit}".rstrip() if isinstance(value, int) else str(value) or '""'
            yield Line(printable(f"  {sign} {change.subject}  {shown}"), _DIFF_STYLES[sign])
