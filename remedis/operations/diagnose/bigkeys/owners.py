"""--owners: which team a key belongs to."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from remedis.core.documents import Map, parse_yaml, read_text
from remedis.core.errors import UsageError
from remedis.core.globs import compile_glob
from remedis.core.options import as_written
from remedis.core.text import parse_name

MAX_RULES = 10_000
MAX_LINE = 1000
_LINE = re.compile(
    r"""("(?:[^"\\]|\\.)*"|'[^']*'|(?>\[[^\s\]]*\]|[^\s,;=])+?)"""  # the pattern
    r"""(?:\s*(?:=>|=|[,;][,;\s]*)\s*|\s+(?:->?|\|)\s+|:?\s+)([^\s#].*?)(?:\s+#.*)?"""
)
_CURLY_QUOTES = "\u2018\u201c\u201e\u00ab"
_HEADINGS = {"pattern", "patterns", "key", "keys", "match", "glob", "key pattern"}
_TEAM_HEADINGS = {"team", "teams", "owner", "owners"}


class Owners:
    """The teams that own keys, by patterns. The pattern with the most literal characters wins."""

    def __init__(self, teams: dict[bytes, str]) -> None:
        """Compile `teams`, which maps each key pattern to its team's name."""
        ordered = sorted(teams, key=lambda pattern: -len(pattern.translate(None, b"*?")))
        self._rules = [(compile_glob(pattern).fullmatch, teams[pattern]) for pattern in ordered]

    def __bool__(self) -> bool:
        """Return whether any pattern has an owner, which is false without --owners."""
        return bool(self._rules)

    def of(self, key: bytes) -> str:
        """Return the team with the most specific pattern that matches a key, or ''."""
        return next((team for matches, team in self._rules if matches(key)), "")


@contextmanager
def open_owners(path: Path | None) -> Iterator[Owners]:
    """Yield one Owners with a file's rules, empty without a path. Raise UsageError for a bad rule or an empty file."""
    teams: dict[bytes, str] = {}
    if not path:
        yield Owners(teams)
        return
    for place, pattern, team in _rules(path):
        _validate_rule(place, pattern, team)
        if teams.setdefault(parse_name(pattern), team) != team:
            raise UsageError(f"{place}: {pattern} already belongs to {teams[parse_name(pattern)]}")
        if len(teams) > MAX_RULES:
            raise UsageError(f"{place}: more than the limit of {MAX_RULES:,} patterns")
    if not teams:
        raise UsageError(f"{path} names no owners")
    yield Owners(teams)


def _validate_rule(place: str, pattern: str, team: str) -> None:
    """Raise UsageError if the pattern or the team is missing, or looks mistyped. `place` is the file and line."""
    if len(pattern) > MAX_LINE:
        raise UsageError(f"{place}: the pattern is longer than the limit of {MAX_LINE:,} characters")
    if team and not pattern:
        raise UsageError(f"{place}: the team {team} has no pattern")
    if not pattern or not team:
        raise UsageError(f"{place}: expected a pattern and a team, such as `promo:*  marketing`")
    if "*" in team:
        raise UsageError(f"{place}: one pattern must come first, and the team second; quote one with , ; or =")
    if not pattern.isprintable():
        raise UsageError(f"{place}: {pattern!a} holds an invisible character; retype it")
    if pattern[0] in _CURLY_QUOTES:
        raise UsageError(f"{place}: {pattern} is in curly quotes, and would match no key; use straight ones")


def _rules(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (file and line, pattern, team) for each rule in a file. A malformed row has '' as pattern and team.

    The file is YAML or JSON by its suffix, and else a table, whose title and column headings are skipped.
    """
    text = read_text(path)
    if path.suffix.lower() in (".yml", ".yaml", ".json"):
        yield from _from_yaml(parse_yaml(text, path), path)
        return
    rows = list(_rows(text, path))
    columns: list[int] = []  # of the pattern and the team, where a heading names them
    for place, cells in rows[_title_rows(rows) :]:
        if heading := _columns(cells):
            columns = heading
            continue
        pair = [cells[at] for at in columns if at < len(cells)] if columns else [cell for cell in cells if cell]
        yield place, *((pair[0], pair[1]) if len(pair) == 2 else ("", ""))


def _rows(text: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield "path:line number" and the cells of each line that is not blank or a comment.

    Raise UsageError for a line that is longer than `MAX_LINE`.
    """
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        place = f"{path}:{number}"
        if not line.strip(',; \t"') or line.startswith(("#", "```")) or re.fullmatch(r"sep=.|---", line):
            continue
        if len(line) > MAX_LINE:
            raise UsageError(f"{place}: the line is longer than the limit of {MAX_LINE:,} characters")
        if path.suffix.lower() in (".csv", ".tsv"):
            readings = (next(csv.reader([raw], delimiter=mark, skipinitialspace=True)) for mark in ",;\t")
            yield place, [cell.strip() for cell in max(readings, key=len)]
        else:
            parts = _LINE.fullmatch(line.strip(",; \t"))
            yield place, [_unquoted(cell) for cell in parts.groups()] if parts else []


def _title_rows(rows: list[tuple[str, list[str]]]) -> int:
    """Return how many rows to skip as a title, since they stand above the row of column headings.

    It is 0 if there are no headings, or if a row above them has a `*` and so is a rule.
    """
    for index, (_, cells) in enumerate(rows):
        if _columns(cells):
            return index
        if any("*" in cell for cell in cells):
            break
    return 0


def _columns(cells: list[str]) -> list[int]:
    """Return the indexes of the pattern's and the team's column if the row is a heading, and else an empty list."""
    found = [[at for at, cell in enumerate(cells) if cell.lower() in names] for names in (_HEADINGS, _TEAM_HEADINGS)]
    return [places[0] for places in found] if all(found) else []


def _unquoted(cell: str) -> str:
    """Return a cell without the quotes around it, unless it has an escape."""
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'" and "\\" not in cell else cell


def _from_yaml(document: object, path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (file and line, pattern, team) for each rule in a YAML document. Raise UsageError for a malformed one.

    A line is `pattern: team`, `team: pattern` or `team: [patterns]`.
    """
    if not isinstance(document, Map):
        raise UsageError(f'{path}: expected lines such as `"promo:*": marketing`')
    for name, value in document.items():
        try:
            if isinstance(value, list):
                yield from ((document.place(name), as_written(pattern), name) for pattern in value)
            elif "*" in as_written(value) and "*" not in name:
                yield document.place(name), value, name
            else:
                yield document.place(name), name, as_written(value)
        except ValueError as error:
            raise UsageError(f"{document.place(name)}: {error}") from None
