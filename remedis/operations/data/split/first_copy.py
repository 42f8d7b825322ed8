"""A page of new fields, made ready for their first copy, in columns. Nothing here touches a server."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

from remedis.core.key_page import KeyPage
from remedis.operations.data.split.journal import FreshRows
from remedis.operations.data.split.json_objects import LayoutMismatch, hashes_of
from remedis.operations.data.split.layouts import Layout, Place, fingerprints
from remedis.operations.data.split.source import Fields
from remedis.operations.data.split.targets import Cell

_STRETCH = 128  # fields; about as long as a server takes to answer a short request


class NewFields:
    """Each field's target and fingerprints. They are worked out a stretch at a time, while the server is busy."""

    def __init__(self, layout: Layout, fields: Fields) -> None:
        """Start empty. Nothing is worked out until the caller iterates over `work`."""
        self.rows = FreshRows([], [], [], [])
        self.page = KeyPage("hash" if layout.kind == "json" else "string")  # the targets, and what they are to hold
        self.places: list[Place] = []  # only where targets are fields of shared keys
        self.sizes: list[int] = []  # a target holds no more than its field's name and value
        self.misfits: list[tuple[bytes, LayoutMismatch]] = []
        self._layout = layout
        self.work = self._prepare(fields)

    def cells(self, indexes: range) -> list[Cell]:
        """Return a Cell (place, value and expiry) for the fields at these indexes, in a layout with shared keys."""
        return [Cell(self.places[at], self.page.values[at], self.page.expiries[at] or None) for at in indexes]

    def leave_out(self, keys: set[bytes]) -> list[bytes]:
        """Drop the fields whose targets are in these keys, and return the names of the dropped fields."""
        stays = [key not in keys for key in self.page.keys]
        names = [name for name, is_kept in zip(self.rows.names, stays, strict=True) if not is_kept]
        self.rows = self.rows.only(stays)
        self.page = self.page.pick(compress(range(len(stays)), stays))
        self.places, self.sizes = list(compress(self.places, stays)), list(compress(self.sizes, stays))
        return names

    def _prepare(self, fields: Fields) -> Iterator[None]:
        """Work out each field's target and fingerprints, and yield after every few fields so that the work can pause.

        Fields that do not fit the layout go to `misfits`.
        """
        all_names = list(fields)
        for start in range(0, len(all_names), _STRETCH):
            names = all_names[start : start + _STRETCH]
            try:
                self._add(names, fields)
            except LayoutMismatch:
                self._add_one_by_one(names, fields)
            yield None

    def _add_one_by_one(self, names: list[bytes], fields: Fields) -> None:
        """Add each field on its own, and list those that do not fit the layout."""
        for name in names:
            try:
                self._add([name], fields)
            except LayoutMismatch as misfit:
                self.misfits.append((name, misfit))

    def _add(self, names: list[bytes], fields: Fields) -> None:
        """Append the target, contents and fingerprints of each named field.

        If one does not fit the layout, raise LayoutMismatch and append none.
        """
        layout = self._layout
        values = [fields[name][0] for name in names]
        places = list(map(layout.place, names)) if layout.shares_keys else []
        keys = [place.key for place in places] or layout.own_keys(names)
        contents: list[Any] = values
        sources = written = fingerprints(values)
        if layout.kind == "json":
            contents, spellings = hashes_of(values)
            written = fingerprints(spellings)
        expiries = [fields[name][1] or 0 for name in names]
        self.rows.names.extend(names)
        self.rows.sources.extend(sources)
        self.rows.expiries.extend(expiries)
        self.rows.written.extend(written)
        self.page.keys += keys
        self.page.values += contents
        self.page.expiries += expiries
        self.places += places
        self.sizes += [len(name) + len(value) for name, value in zip(names, values, strict=True)]
