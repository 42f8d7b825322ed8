"""A plan by database, family and type, so that one odd key among a million has a row of its own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from remedis.core.results import ColumnKind, Table, Value
from remedis.core.secrets import HIDDEN, hide_secrets
from remedis.core.text import show
from remedis.toolkit.keys.families import Families
from remedis.toolkit.keys.key_types import KeyInfo

_COLUMNS: dict[str, ColumnKind] = {
    "db": "count",
    "family": "text",
    "type": "text",
    "keys": "count",
    "bytes": "bytes",
    "example": "text",
}
_MOST_SHOWN = 50


class PlanTable:
    """Totals of the keys that a check has found."""

    def __init__(self) -> None:
        self._families: dict[tuple[int, str], Families] = defaultdict(Families)

    def __bool__(self) -> bool:
        """Return whether any key has been counted."""
        return bool(self._families)

    def add(self, db: int, keys: Sequence[KeyInfo], sizes: Mapping[bytes, int]) -> None:
        """Count these keys by type and family, except those that are gone."""
        by_type: dict[str, list[bytes]] = defaultdict(list)
        for key, kind, _ in keys:
            by_type[kind].append(key)
        by_type.pop("none", None)
        for kind, names in by_type.items():
            self._families[db, kind].add(names, [sizes.get(name, 0) for name in names], ())

    def table(self) -> Table:
        """Return the table of the planned keys by database, family and type, with the most keys first."""
        found = [
            (db, kind, *family) for (db, kind), families in self._families.items() for family in families.largest()
        ]
        # The rarest come last, where a terminal that leaves out the middle still shows them.
        found.sort(key=lambda row: (-row[3].keys, row[:3]))
        rows: list[list[Value]] = [
            [
                db,
                HIDDEN if _has_secret(family.example) else show(pattern),
                kind,
                family.keys,
                family.size,
                show(family.example),
            ]
            for db, kind, pattern, family in found
        ]
        has_sizes = any(family.size for *_, family in found)
        return Table("plan", _COLUMNS if has_sizes else {**_COLUMNS, "bytes": "hidden"}, rows, _MOST_SHOWN)


def _has_secret(key: bytes) -> bool:
    """Return whether a key's name holds a secret, of which its family's pattern would show most."""
    return hide_secrets(text := key.decode(errors="replace")) != text
