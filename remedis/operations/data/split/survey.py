"""Looking at the keys that --into matches, for what the source and the journal do not tell of."""

from collections.abc import Generator, Iterator
from dataclasses import replace

from remedis.core.globs import escape_glob
from remedis.framework.events import Progress
from remedis.operations.data.split.journal import SeenRows
from remedis.operations.data.split.layouts import Place
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.source import Source
from remedis.toolkit.keys.key_types import describe
from remedis.toolkit.keys.reading.elements import ElementReader

_LOOKING = Progress("looking at the targets")


def note_earlier_keys(split: SplitRun) -> Iterator[Progress]:
    """Record in the journal the keys that match --into before a split begins. It does so only once.

    Later, they would pass for targets that the application has made.
    """
    journal, layout = split.journal, split.layout
    if journal.marks.get("surveyed") or (journal.about.copied and not journal.about.dual_write):
        return
    for keys in _matching_keys(split):
        if layout.shares_keys:
            journal.add_earlier(keys)
        else:
            fields = {key: name for key in keys if (name := layout.field_at(Place(key, None))) is not None}
            known = journal.rows(list(fields.values()))
            journal.add_earlier(key for key, name in fields.items() if name not in known)
        yield _LOOKING
    journal.marks.set("surveyed", True)


def unknown_fields(split: SplitRun) -> Iterator[list[bytes]]:
    """Scan the keys that match --into, and yield in pages the fields that have a target but no journal row.

    Keys that are older than the split are left out. A page may be empty.
    """
    for keys in _matching_keys(split):
        earlier = split.journal.earlier(keys)
        for places in _places(split, [key for key in keys if key not in earlier]):
            names = [name for name in map(split.layout.field_at, places) if name is not None]
            known = split.journal.rows(names)
            yield [name for name in names if name not in known]
        yield []  # so that the caller can rest


def find_orphans(split: SplitRun, source: Source) -> Generator[Progress, None, list[bytes]]:
    """Return the names of the fields that have a target, but are in neither the source nor the journal.

    That happens when new code has written both, and old code has then deleted only the field.
    """
    orphans: dict[bytes, None] = {}
    for unknown in unknown_fields(split):
        for names, fields in source.read(unknown):
            orphans |= dict.fromkeys(name for name in names if name not in fields)
        yield _LOOKING
    return list(orphans)


def removable_orphans(split: SplitRun, source: Source) -> Generator[Progress, None, list[bytes]]:
    """Return the fields from `find_orphans` whose targets a copy may delete, while a dual-write source leads.

    That is all with --prefer source, and none with --prefer target.
    Otherwise it is those in shared keys that remedis made, since any other key may be another program's.
    It is none while the source does not lead, or before the survey of the targets is done.
    """
    may_remove = split.prefer == "source" or (split.layout.shares_keys and split.prefer is None)
    if not (may_remove and split.comparer.lead == "source" and split.journal.marks.get("surveyed")):
        return []
    orphans = yield from find_orphans(split, source)
    if split.prefer == "source":
        return orphans
    owned = split.journal.owned([split.layout.place(name).key for name in orphans])
    return [name for name in orphans if split.layout.place(name).key in owned]


def has_targets(split: SplitRun) -> Generator[Progress, None, bool]:
    """Return whether any target that the journal knows still exists."""
    layout = replace(split.layout, protected=None)
    for names in SeenRows(split.journal).unseen():
        if split.comparer.targets.existing(list({layout.place(name).key for name in names})):
            return True
        yield _LOOKING
    return False


def _matching_keys(split: SplitRun) -> Iterator[list[bytes]]:
    """Scan for the keys that match the targets' pattern, and yield them in pages.

    The key that is being split is left out, also under its retired name.
    """
    layout = split.layout
    for page in split.keyspace.scan(escape_glob(layout.head) + b"*" + escape_glob(layout.tail)):
        yield [key for key in page.keys if key not in (layout.source, layout.retired)]


def _places(split: SplitRun, keys: list[bytes]) -> Iterator[list[Place]]:
    """Yield in batches the targets in these keys: the keys themselves, or a shared key's fields.

    Keys of another type than the layout's are left out.
    """
    layout = split.layout
    wanted = "string" if layout.kind == "string" else layout.type
    found = describe(split.keyspace, split.keyspace.session.batches(start=128, limit=512), keys, lengths=False)
    keys = [info.key for info in found if info.type == wanted]
    if not layout.shares_keys:
        yield [Place(key, None) for key in keys]
        return
    reader = ElementReader(split.keyspace, split.comparer.values, layout.type)
    for key in keys:
        for items in reader.pages(key):
            yield [Place(key, name) for name, _ in items]
