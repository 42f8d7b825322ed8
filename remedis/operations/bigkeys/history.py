"""Sizes from the last report, for the growth since."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from remedis.state import State

REMEMBERED = 10_000  # keys of each host
FAMILY = -1  # in place of a database
_SCHEMA = """
CREATE TABLE IF NOT EXISTS reports (source TEXT PRIMARY KEY, taken REAL);
CREATE TABLE IF NOT EXISTS sizes (source TEXT, db INTEGER, name BLOB, size INTEGER, PRIMARY KEY (source, db, name));
"""


@dataclass(frozen=True)
class Earlier:
    taken: float
    sizes: dict[tuple[int, bytes], int]


def recall(state: State, source: str) -> Earlier | None:
    with state.database("bigkeys", [_SCHEMA], create=False) as database:
        report = database.execute("SELECT taken FROM reports WHERE source = ?", (source,)).fetchone()
        rows = database.execute("SELECT db, name, size FROM sizes WHERE source = ?", (source,))
        return Earlier(report[0], {(db, name): size for db, name, size in rows}) if report else None


def remember(state: State, source: str, sizes: Iterable[tuple[int, bytes, int]]) -> None:
    with state.database("bigkeys", [_SCHEMA]) as database, database:
        database.execute("REPLACE INTO reports VALUES (?, ?)", (source, time.time()))
        database.execute("DELETE FROM sizes WHERE source = ?", (source,))
        database.executemany("REPLACE INTO sizes VALUES (?, ?, ?, ?)", ((source, *row) for row in sizes))
