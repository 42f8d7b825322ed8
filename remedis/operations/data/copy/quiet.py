"""When `copy --follow --until-quiet` may end. A source that ended alone would miss the writes that come later."""

import time
from collections.abc import Iterable


class QuietSources:
    """The last change on any source of a run, and the sources that have been compared with the target since."""

    def __init__(self) -> None:
        """Start as if a source had just changed, with none compared yet."""
        self.changed_at = time.monotonic()
        self.compared_after: dict[str, float] = {}  # by source: `changed_at` when its comparison began

    def note_change(self) -> None:
        """Note that a chosen key has just changed on a source. All comparisons so far are then out of date."""
        self.changed_at = time.monotonic()

    def are_compared(self, sources: Iterable[str]) -> bool:
        """Return whether each of these sources has been compared since the last change on any source."""
        return all(self.compared_after.get(source) == self.changed_at for source in sources)
