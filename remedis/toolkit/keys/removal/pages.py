"""Archives and removes small keys a page at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress

from remedis.core.errors import Failure
from remedis.core.key_page import KeyPage, words_per_item
from remedis.framework.events import Changes, Effect, Event, Progress, Tally
from remedis.keyspace.keyspace import Keyspace
from remedis.toolkit.keys.reading.round_trips import ask_each
from remedis.toolkit.keys.removal.archiving import Archiver
from remedis.toolkit.keys.transfer.swap import PageSwapper


@dataclass
class PageRemoval:
    """The removal of one page: it is saved, and then each key goes if it is unchanged."""

    page: KeyPage
    memory: Mapping[bytes, int]  # what each key takes
    archiver: Archiver
    swapper: PageSwapper
    progress: Progress
    kept: list[bytes] = field(default_factory=list)  # the keys that are still there, and need another look
    _number: int | None = None  # in the archive
    _counted: int = 0  # how many keys, from the first on, have had their reply
    _refused: list[int] = field(default_factory=list)

    def run(self, keyspace: Keyspace) -> Iterator[Event]:
        """Archive the page, and remove its unchanged keys. After a lost reply, only find out which have gone.

        Yield the effects of the removal, and then the progress. The keys that stay are left in `kept`.
        """
        page = self.page
        if self._number is not None:
            yield from self._after_lost_reply(keyspace)
            return
        self._number = self.archiver.save_page(page)
        try:
            for batch in self.swapper.batches(page, None):
                self._refused += (batch[index] for index in self.swapper.swap(keyspace, page.pick(batch), None))
                self._counted = batch.stop
        except Failure:
            yield from self._answered()
            raise
        yield from self._answered()
        # A stop comes only between pages, so that the archive says of each key whether it has left.
        self.archiver.confirm_page(self._number, self._refused)
        self.kept = page.pick(self._refused).keys
        yield self.progress

    def _answered(self) -> Iterator[Effect]:
        """Yield the changes and counts for the keys that the server has confirmed as removed so far."""
        answered = range(self._counted)
        return self._effects(self.page.pick(sorted({*answered} - {*self._refused}) if self._refused else answered))

    def _after_lost_reply(self, keyspace: Keyspace) -> Iterator[Event]:
        """Find out which of the page's keys have gone, mark that in the archive, and yield their changes and counts.

        The keys that still exist are noted in `kept`. The progress is yielded last.
        """
        self.archiver.resolve_unconfirmed()
        page = self.page
        exists = ask_each(keyspace, keyspace.session.batches(start=128), ("EXISTS",), page.keys)
        gone = page.pick([index for index in range(self._counted, len(page)) if not exists[index]])
        self.kept, self._counted = list(compress(page.keys, exists)), len(page)
        yield from self._effects(gone)
        yield self.progress

    def _effects(self, gone: KeyPage) -> Iterator[Effect]:
        """Yield a change that lists these keys as removed, and a tally of the keys, their bytes and their elements."""
        if not gone:
            return
        counts = Tally(keys=len(gone), bytes=sum(map(self.memory.__getitem__, gone.keys)))
        if gone.type != "string":
            counts["removed_elements"] = sum(map(len, gone.values)) // words_per_item(gone.type)
        yield Changes(gone.keys, "key", None)
        yield counts
