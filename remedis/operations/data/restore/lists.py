"""How much of an archived list is back. Elements can repeat, so their places and the list's length count too."""

from collections.abc import Iterator
from itertools import chain, islice

from remedis.archive.reader import ArchiveReader, Part
from remedis.operations.data.restore.journal import RestorePoint
from remedis.toolkit.keys.removal.additions import in_push_order
from remedis.toolkit.keys.removal.presence import CONVINCING, Presence

_PAGE = 1024


def parts_that_left(reader: ArchiveReader, parts: list[Part]) -> list[Part]:
    """Return a list's archived batches, without those that were saved but never removed from the list.

    Such a batch is marked as in doubt, and a later run has found its elements and archived them again.
    """
    left = parts[:1]
    for part in parts[1:]:
        if part.in_doubt:
            batch, later = reader.batch(part), reader.batch(left[-1])
            alike = all(a == b for a, b in zip(in_push_order(batch)[::-1], in_push_order(later)[::-1], strict=False))
            long_enough = later.length == batch.length if batch.repeats else later.length >= batch.length
            if alike and long_enough and later.side == batch.side:
                continue
        left.append(part)
    return left


class ArchivedList:
    """A list's archived elements, from the newest batch to the oldest. A position counts them in push order."""

    def __init__(self, reader: ArchiveReader, presence: Presence, key: bytes, parts: list[Part], length: int) -> None:
        """Take a list's archived batches, the newest first. `length` is the list's length on the server now."""
        self._reader = reader
        self._presence = presence
        self._key = key
        self._parts = parts
        self._length = length  # on the server
        self._newest = reader.batch(parts[0])
        self.total = sum(part.elements for part in parts)
        self._left_behind = self._newest.length - self._newest.count

    def position(self, mark: RestorePoint | None, *, current: bool) -> int | None:
        """Return how many archived elements are back in the server's list, or None if that cannot be told.

        `mark` is the journal's restore point, if any. The list's length and contents are checked against it.
        `current` says that the server has not restarted or failed over since the mark was saved.
        """
        if mark is None:
            return self._position_without_mark()
        base = self._left_behind if mark.base is None else mark.base
        by_length = self._length - base
        sent = mark.position + mark.in_flight
        if current and not mark.done and self._length and not self._newest.repeats:
            # This very process has confirmed the earlier pushes, so a consumer has taken those that are missing.
            has_landed = mark.in_flight and self._has_landed(mark, base)
            return sent if has_landed else mark.position
        by_mark = [sent, mark.position] if mark.in_flight and self._length != mark.length else [mark.position]
        if by_length == 0 and (not self._in_place(mark.position, base) or self.repeats(mark.position)):
            return 0
        guesses = [by_length] if 0 < by_length < mark.position or by_length in (mark.position, sent) else []
        for position in filter(None, by_mark + guesses if current else guesses + by_mark):
            if self._in_place(position, base):
                return position
        for position in by_mark:
            if self.scattered(position):
                return position
        if not current or not self.shows_in_list(mark.position):
            return self._position_without_mark()
        return None if mark.done else mark.position

    def _has_landed(self, mark: RestorePoint, base: int) -> bool:
        """Return whether the push that `mark` records as unconfirmed has reached the list, even if partly consumed.

        `base` is the list's length without the restored elements.
        """
        sent = mark.position + mark.in_flight
        if self._length != mark.length and self._in_place(sent, base):
            return True
        *_, (side, items) = self._pushes(sent)
        return self._presence.list_shows(self._key, side, items[-mark.in_flight :], mark.length + mark.in_flight)

    def is_certain(self, position: int, *, was_begun: bool) -> bool:
        """Return whether it is certain that exactly `position` archived elements are back in the list.

        That is uncertain where the list's values repeat, and the application has also changed its length.
        `was_begun` says that the journal has an earlier restore of these batches.
        """
        if self._length == self._left_behind + position and (was_begun or not position):
            return True
        return not (self._in_place(position or self.total, self._left_behind) and self.repeats(position or self.total))

    def repeats(self, position: int) -> bool:
        """Return whether the list's end would look the same with its outermost `position` elements taken off.

        If so, its values repeat, and its contents cannot show whether that many archived elements are back.
        """
        side = self._newest.side
        count = min(position, CONVINCING)
        beyond = self._length - position
        if position > self._length or self._newest.repeats:
            return self._newest.repeats
        if not (count := min(count, beyond)):
            return False
        outermost, further = (0, position) if side == "head" else (-count, -position - count)
        read = self._presence.values.range
        return read(self._key, "list", outermost, count) == read(self._key, "list", further, count)

    def scattered(self, position: int, pushed_later: "ArchivedList | None" = None) -> bool:
        """Return whether the first `position` archived elements are in the list in order, whatever lies between.

        The elements of `pushed_later`, which are other archived batches, count as if they had been pushed back too.
        """
        for side in ("head", "tail"):
            later = pushed_later.elements(side, pushed_later.total) if pushed_later else ()
            found = chain(self._outwards(side), later)
            if not all(element in found for element in self.elements(side, position)):
                return False
        return True

    def elements(self, side: str, position: int) -> Iterator[bytes]:
        """Yield those of the first `position` archived elements that go back on `side`, in push order."""
        return chain.from_iterable(items for its_side, items in self._pushes(position) if its_side == side)

    def _position_without_mark(self) -> int:
        """Return how many elements are back, judged by the list's length and contents, without the journal."""
        by_length = self._length - self._left_behind
        newest = self._parts[0]
        if by_length and self._in_place(self.total, self._left_behind):
            if by_length == self.total or not self.repeats(self.total):
                return self.total
        elif CONVINCING <= by_length < self.total:
            partly_back = self._in_place(by_length, self._left_behind) and not self.repeats(by_length)
            if partly_back:
                return by_length
        return newest.elements if newest.in_doubt and self._presence.holds(self._newest) else 0

    def _in_place(self, position: int, base: int) -> bool:
        """Return whether the first `position` archived elements are in the list, where a restore would put them.

        That is at its ends, or just inside what the application has pushed since.
        `base` is the list's length without the restored elements and without those pushes.
        """
        pushed_since = self._length - base - position
        if position > self._length:
            return False
        return self._at(position, 0) or (pushed_since > 0 and self._at(position, pushed_since))

    def _at(self, position: int, offset: int) -> bool:
        """Return whether the server's list has the first `position` archived elements, in order, near its ends.

        `offset` is the number of other elements that lie between them and the list's head or tail.
        """
        outside = {"head": offset, "tail": offset}
        for part, count in reversed(list(self._counts(position))):
            batch = self._reader.batch(part)
            items = in_push_order(batch)[:count]
            side = batch.side or "tail"
            start = outside[side] if side == "head" else -outside[side] - count
            if not self._presence.list_has(self._key, start, items[::-1] if side == "head" else items):
                return False
            outside[side] += count
        return True

    def shows_in_list(self, position: int) -> bool:
        """Return whether the server's list holds any of a sample of the first `position` archived elements.

        The sample is the elements at the ends of each batch.
        """
        ends: set[bytes] = set()
        for _, items in self._pushes(position):
            ends |= {items[0], items[-1]} if len(ends) < _PAGE else set()
            ends.add(items[-1])
        return any(element in ends for element in self._outwards("tail"))

    def _counts(self, position: int) -> Iterator[tuple[Part, int]]:
        """Yield (batch, count) for each batch that holds some of the first `position` archived elements."""
        for part in self._parts:
            if position > 0:
                yield part, min(position, part.elements)
            position -= part.elements

    def _pushes(self, position: int) -> Iterator[tuple[str, list[bytes]]]:
        """Yield the first `position` archived elements by batch, as the list's side and the elements in push order."""
        for part, count in self._counts(position):
            batch = self._reader.batch(part)
            yield batch.side or "tail", list(islice(in_push_order(batch), count))

    def _outwards(self, side: str) -> Iterator[bytes]:
        """Yield the elements of the server's list, starting at the end opposite `side` ("head" or "tail")."""
        for done in range(0, self._length, _PAGE):
            if side == "head":
                yield from reversed(self._presence.values.range(self._key, "list", -done - _PAGE, _PAGE))
            else:
                yield from self._presence.values.range(self._key, "list", done, _PAGE)
