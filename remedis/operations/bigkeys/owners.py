"""--owners: which team a key belongs to."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from remedis.documents import Map, parse_yaml, read_text
from remedis.errors import UsageError
from remedis.globs import compile_glob
from remedis.options import as_written
from remedis.text import parse_name

MAX_RULES = 10_000
_LINE = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*'|[^\s,;=]+?)(?:\s*[,;=]\s*|:?\s+)(\S.*?)(?:\s+#.*)?""")
_CURLY_QUOTES = "\u2018\u201c\u201e\u00ab"
_HEADINGS = {"pattern", "patterns", "key", "keys", "match", "glob"}


class Owners:
    """The most specific pattern wins: the one with the most literal characters."""

    def __init__(self, teams: dict[bytes, str]) -> None:
        ordered = sorted(teams, key=lambda pattern: -len(pattern.translate(None, b"*?")))
        self._rules = [(compile_glob(pattern).fullmatch, teams[pattern]) for pattern in ordered]

    def of(self, key: bytes) -> str:
        return next((team for matches, team in self._rules if matches(key)), "")


@contextmanager
def open_owners(path: Path | None) -> Iterator[Owners]:
    teams: dict[bytes, str] = {}
    for place, pattern, team in _rules(path) if path else ():
        if not pattern or not team:
            raise UsageError(f"{place}: expected a pattern and a team, such as `promo:*  marketing`")
        if "*" in team and "*" not in pattern:
            raise UsageError(f"{place}: the pattern must come first, and the team second")
        if pattern[0] in _CURLY_QUOTES:
            raise UsageError(f"{place}: {pattern} is in curly quotes, and would match no key; use straight ones")
        if teams.setdefault(parse_name(pattern), team) != team:
            raise UsageError(f"{place}: {pattern} already belongs to {teams[parse_name(pattern)]}")
        if len(teams) > MAX_RULES:
            raise UsageError(f"{place}: more than the limit of {MAX_RULES:,} patterns")
    if path and not teams:
        raise UsageError(f"{path} names no owners")
    yield Owners(teams)


def _rules(path: Path) -> Iterator[tuple[str, str, str]]:
    text = read_text(path)
    if path.suffix.lower() in (".yml", ".yaml", ".json"):
        yield from _from_yaml(parse_yaml(text, path), path)
        return
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if not line.strip(",; \t") or line.startswith("#") or re.fullmatch(r"sep=.|---", line):
            continue
        if path.suffix.lower() in (".csv", ".tsv"):
            rows = (next(csv.reader([line[:4096]], delimiter=mark, skipinitialspace=True)) for mark in ",;\t")
            cells = [cell.strip() for cell in max(rows, key=len) if cell.strip()]
        else:
            cells = [_unquoted(cell) for cell in parts.groups()] if (parts := _LINE.fullmatch(line)) else []
        if len(cells) == 2 and cells[1].lower() in _HEADINGS:
            raise UsageError(f"{path}:{number}: the pattern must come first, and the team second")
        if not cells or cells[0].lower() not in _HEADINGS:
            yield f"{path}:{number}", *((cells[0], cells[1]) if len(cells) == 2 else ("", ""))


def _unquoted(cell: str) -> str:
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'" and "\\" not in cell else cell


def _from_yaml(document: object, path: Path) -> Iterator[tuple[str, str, str]]:
    """`pattern: team`, or `team: [patterns]`."""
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
