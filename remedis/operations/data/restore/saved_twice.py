"""A list's batches that an archive holds twice, since the server went back to older data."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from remedis.archive.format import Batch
from remedis.archive.reader import ArchiveReader, Part
from remedis.toolkit.keys.removal.additions import in_push_order
from remedis.toolkit.keys.removal.presence import CONVINCING


class SavedOnce(NamedTuple):
    """A list's batches without those that were saved again, from the newest to the oldest."""

    parts: list[Part]
    is_certain: bool  # False where the application may have pushed the same elements, or some may still be twice


def saved_once(reader: ArchiveReader, parts: Sequence[Part]) -> SavedOnce:
    """Return a list's batches without those that were archived again, and whether that result is certain.

    A restart or a failover can bring removed elements back, and they are then archived a second time.
    """
    kept: list[Part] = []
    is_certain = True
    oldest_first = parts[::-1]
    for index, part in enumerate(oldest_first):
        is_first_since = kept and reader.servers_changed_between(kept[-1], part)
        if is_first_since and (start := _gone_back_to(reader, kept, part)) is not None:
            earlier = kept[start:]
            repeated = _repeated(reader, earlier, oldest_first[index:])
            batch = reader.batch(part)
            is_as_long = reader.batch(earlier[0]).length == batch.length
            if is_as_long or sum(each.elements for each in repeated) >= CONVINCING:
                del kept[start : start + len(repeated)]
            is_certain &= is_as_long and repeated == earlier and earlier[0].run == part.run and not batch.repeats
        kept.append(part)
    return SavedOnce(kept[::-1], is_certain)


def _gone_back_to(reader: ArchiveReader, earlier: Sequence[Part], part: Part) -> int | None:
    """Return the index in `earlier` of the batch that `part` seems to archive again, or None if none clearly fits.

    `earlier` has the list's older batches, the oldest first. The one that fits starts with the same element. If that
    value occurs more than once in them, the batch must also be of the same run and have the same list length.
    """
    batch = reader.batch(part)
    outermost = _inwards(batch)[:1]
    found = None
    occurrences = 0
    for index, each in enumerate(earlier):
        before = reader.batch(each)
        occurrences += sum(map(before.items.count, outermost))
        if before.side == batch.side and _inwards(before)[:1] == outermost:
            if before.length == batch.length and each.run == part.run:
                return index
            found = index
    return found if occurrences == 1 else None


def _repeated(reader: ArchiveReader, earlier: Sequence[Part], later: Sequence[Part]) -> list[Part]:
    """Return the leading batches of `earlier` whose elements `later` holds again, in the same order."""
    again = _elements(reader, later)
    repeated = []
    for part in earlier:
        if list(islice(again, part.elements)) != list(_elements(reader, [part])):
            break
        repeated.append(part)
    return repeated


def _elements(reader: ArchiveReader, parts: Sequence[Part]) -> Iterator[tuple[str | None, bytes]]:
    """Yield the elements of these list batches as ("head" or "tail", element), in the order in which they left."""
    for batch in map(reader.batch, parts):
        yield from ((batch.side, element) for element in _inwards(batch))


def _inwards(batch: Batch) -> list[bytes]:
    """Return a list batch's elements in the order in which they left the list: from the trimmed end inwards."""
    return in_push_order(batch)[::-1]
