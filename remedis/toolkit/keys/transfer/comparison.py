"""A comparison as a sink: it takes the names of keys, and finds those that differ between two keyspaces."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from remedis.core.errors import CommandError
from remedis.core.globs import covering_glob
from remedis.core.key_page import KeyPage
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Pause, Progress, Tally
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.selection.choice import KeyFilters
from remedis.toolkit.keys.selection.filters import with_type_and_ttl
from remedis.toolkit.keys.transfer.differences import Clocks, Difference, Differences, compare_keys, differing
from remedis.toolkit.keys.transfer.reader import KeyReader, LiveKey
from remedis.toolkit.keys.transfer.whole_key import PagedKey, WholeKey
from remedis.toolkit.keys.transfer.writes import is_key_change

ONLY_IN_TARGET = "only in the target"
_LOOKS_AFTER = (0.05, 0.25, 1.0)  # seconds from the first look at a key that differs
_MOST_IN_A_KEY = 1000  # differences
_MOST_SUSPECTED = 20_000
_KEYS_AT_ONCE = 2000
_Look = Generator[Event, None, dict[bytes, Differences]]


@dataclass
class _Suspect:
    """A part of a key that has differed at every look so far."""

    last: Difference
    source_has_moved: bool = False
    target_has_moved: bool = False


class Comparison:
    """Compares one database of each of two keyspaces.

    A write that is on its way from one to the other is no difference. So a part of a key counts only if it differs
    at each of four looks, while at least one side stands still.
    """

    def __init__(
        self, source: PlanContext, target: PlanContext, report: Callable[[bytes, str], None], *, allow_stall: bool
    ) -> None:
        """Set up readers for both sides, and measure how their clocks differ.

        `report` is later called with each key that differs, and how. `allow_stall` allows reading huge elements.
        """
        self._source, self._target = (KeyReader(side.keyspace, allow_stall=allow_stall) for side in (source, target))
        self._may_read_keys = source.may_read_keys and target.may_read_keys
        self._clocks = Clocks.between(source.keyspace, target.keyspace)
        self._report = report
        self._lookups = target.session.batches(start=64)
        self._suspects: dict[bytes, dict[object, _Suspect]] = {}
        self._suspected = 0
        self._looked_at = 0.0

    def add(self, keys: Sequence[bytes]) -> Iterator[Event]:
        """Compare these keys once, and keep those that differ for `finish` to compare again.

        If very many differences have gathered, this runs `finish` itself.
        """
        for key, differences in (yield from self._look(keys)).items():
            self._suspects[key] = {part: _Suspect(difference) for part, difference in differences.items()}
            self._suspected += len(differences)
            self._looked_at = time.monotonic()
        if self._suspected >= _MOST_SUSPECTED:
            yield from self.finish()

    def add_keys_of_target(self, filters: KeyFilters) -> Iterator[Event]:
        """Scan the target, and compare the keys that pass the filters there but were not chosen in the source."""
        keep = filters.name_filter()
        for page in self._target.keyspace.scan(covering_glob(list(filters.match))):
            yield from self.add_unless_of_source(keep(page.keys), filters)
            yield Progress("scanning the target", page.scanned, page.total)

    def add_unless_of_source(self, keys: list[bytes], filters: KeyFilters) -> Iterator[Event]:
        """Compare those of the target's keys that the pass over the source has not covered.

        They pass --type and --no-ttl in the target, but are absent from the source or fail those filters there.
        """
        shared = self._source.existing(keys)
        taken = set(with_type_and_ttl(filters, self._source.keyspace, self._lookups, list(shared)))
        others = [key for key in keys if key not in taken]
        if passing := with_type_and_ttl(filters, self._target.keyspace, self._lookups, others):
            yield from self.add(passing)

    def finish(self) -> Iterator[Event]:
        """Compare the differing keys up to three more times, and pass those that still differ to `report`.

        A Pause comes before each comparison. A key that keeps changing on both sides gets a warning and a count.
        Afterwards all these keys are forgotten.
        """
        for delay in _LOOKS_AFTER:
            if keys := list(self._suspects):
                yield Pause(max(0.0, self._looked_at + delay - time.monotonic()), "")
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                some = keys[start : start + _KEYS_AT_ONCE]
                self._narrow(some, (yield from self._look(some, again=True)))
        for key, parts in self._suspects.items():
            real = [each.last.what for each in parts.values() if not (each.source_has_moved and each.target_has_moved)]
            if real:
                more = "more" if len(parts) >= _MOST_IN_A_KEY else f"{len(real) - 1:,} more"
                self._report(key, real[0] + (f", and {more}" if len(real) > 1 else ""))
            else:
                message = "not compared: it is being written on both sides, and was never seen alike"
                yield Finding("being-written", "warning", show(key), message)
                yield Tally(unsettled_keys=1)
        self._suspects = {}
        self._suspected = 0

    def _narrow(self, keys: Sequence[bytes], found: dict[bytes, Differences]) -> None:
        """Keep as suspects only the parts of these keys that still differ, and note which side has changed.

        `found` holds the differences of the latest comparison. A key with no such part left is dropped.
        But if a comparison was cut short or found the key missing, its new differences become the suspects instead.
        """
        for key in keys:
            now = found.get(key, {})
            parts = self._suspects.pop(key)
            left = {part: suspect for part, suspect in parts.items() if part in now}
            for part, suspect in left.items():
                suspect.source_has_moved |= now[part].source != suspect.last.source
                suspect.target_has_moved |= now[part].target != suspect.last.target
                suspect.last = now[part]
            # A look that was cut short, or that found the key missing, says nothing of the other parts.
            if not left and now and ("key" in now or "key" in parts or _MOST_IN_A_KEY in (len(now), len(parts))):
                left = {part: _Suspect(difference, True, True) for part, difference in now.items()}
            if left:
                self._suspects[key] = left

    def _look(self, keys: Sequence[bytes], *, again: bool = False) -> _Look:
        """Compare these keys on both sides, and return the differences by key. Yield progress, findings and counts.

        `again` says that they were counted before. Where values may not be read, only their existence is compared.
        """
        if not self._may_read_keys:
            return (yield from self._look_at_names(keys, again=again))
        found: dict[bytes, Differences] = {}
        absent = set(keys)
        for read in self._source.read(list(dict.fromkeys(keys))):
            if isinstance(read, KeyPage):
                absent.difference_update(read.keys)
                found |= yield from self._look_at_page(read)
            else:
                absent.discard(read.key)
                found |= yield from self._look_at_pair(read, self._target.whole_key(read.key))
        extra = self._target.existing(list(absent))
        if not again:
            yield Tally(keys=len(set(keys)) - len(absent) + len(extra))
        return found | {key: {"key": Difference(ONLY_IN_TARGET, False, True)} for key in extra}

    def _look_at_names(self, keys: Sequence[bytes], *, again: bool) -> _Look:
        """Return a difference for each key that exists on one side only, without reading any value.

        Unless `again`, yield a count of those keys, and of the keys on both sides as unread.
        """
        ours, theirs = self._source.existing(keys), self._target.existing(keys)
        if not again:
            yield Tally(keys=len(ours ^ theirs), unread_keys=len(ours & theirs))
        words = {True: "only in the source", False: ONLY_IN_TARGET}
        return {key: {"key": Difference(words[key in ours], key in ours, key in theirs)} for key in ours ^ theirs}

    def _look_at_page(self, page: KeyPage) -> _Look:
        """Compare a page of the source's small keys with the target, and return the differences by key.

        Keys that are equal are left out. Progress is yielded, and a finding for a key that is too large to compare.
        """
        found: dict[bytes, Differences] = {}
        places = dict(zip(page.keys, range(len(page)), strict=True))
        for held in self._target.read(page.keys):
            if isinstance(held, LiveKey):
                found |= yield from self._look_at_pair(PagedKey(page, places.pop(held.key)), held)
                continue
            ours = page.pick(map(places.pop, held.keys))
            for index in differing(ours, held, self._clocks):
                found |= yield from self._look_at_pair(PagedKey(ours, index), PagedKey(held, index))
        return found | {key: {"key": Difference("only in the source", True, False)} for key in places}

    def _look_at_pair(self, source: WholeKey, target: WholeKey | None) -> _Look:
        """Compare one key on both sides, and return {key: its differences}, or {} if they are equal.

        If an element is too large to read, yield a critical finding and return {}.
        """
        try:
            differences = yield from compare_keys(source, target, self._clocks, _MOST_IN_A_KEY)
        except ElementTooLarge as error:
            yield Finding(error.code, "critical", show(source.key), f"not compared: {error.cause}")
            yield Tally(unread_keys=1)
            return {}
        except CommandError as refusal:
            if not is_key_change(refusal):
                raise
            differences = {"key": Difference("changed while it was read", object(), object())}
        return {source.key: differences} if differences else {}
