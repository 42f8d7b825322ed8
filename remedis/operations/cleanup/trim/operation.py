"""The steps of `trim`, and its message."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event, Tally
from remedis.operations.cleanup.trim.options import TrimOptions
from remedis.operations.cleanup.trim.planner import Trimming, TrimPlanner
from remedis.toolkit.keys.operation import removing
from remedis.toolkit.keys.selection.filters import ServerFilters
from remedis.toolkit.keys.selection.rule import PagePlanner


class Trim(TrimOptions):
    """Shrink lists, sorted sets, hashes, sets and streams in small batches.

    Give one goal. Under --match, keys of a type that the goal does not fit are skipped and counted.
    Stream entries that a consumer group has not read or not acknowledged always stay.
    """

    example: ClassVar[str] = "remedis trim --match 'rank:daily:*' --keep-highest 10000 --check"

    def planner(self, context: PlanContext, filters: ServerFilters) -> PagePlanner:
        """Return the planner that works out, for each key, which elements the goal removes."""
        return TrimPlanner(self, context, filters)

    def apply(self, work: Trimming, context: ApplyContext) -> Iterator[Event]:
        """Trim the step's keys a batch at a time, and yield the progress, the findings and the counts.

        The keys are measured before and after, to count the freed bytes.
        """
        work.before = work.before or work.sizes()
        for removal in work.remover.remove(work.removals, context.keyspace):
            progress = removing(removal.key, removal.goal, removal.unit, removal.worked, work.progress)
            yield replace(progress, so_far=work.effects())
        for removal in work.removals:
            yield from removal.findings
        if work.before and (after := work.sizes()):
            trimmed = (removal.key for removal in work.removals if removal.removed)
            yield Tally(bytes=sum(max(0, work.before[key] - after[key]) for key in trimmed))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return what was removed from how many keys, or how many unread keys may be trimmed, and what was left."""
        if keys := counts["keys"]:
            removed = count(counts["elements"], "pending entry" if self.is_about_groups else "element")
            if counts["groups"]:
                removed = f"{count(counts['groups'], 'group')} and {removed}"
            said = f"{'would remove' if check else 'removed'} {removed} from {count(keys, 'key')}"
            said += f" ({format_size(counts['bytes'])})" if counts["bytes"] else ""
            said += f", saved in {self.archive}" if self.archive else ""
        elif unread := counts["unread_keys"]:
            said = f"may trim {count(unread, 'key')}"
        else:
            matched = counts["matched_keys"]
            said = f"nothing to remove from {count(matched, 'key')}" if matched else "no key to trim"
        if skipped := counts["skipped_keys"]:
            said += f"; skipped {count(skipped, 'key')} of another type"
        return said + self.left_alone(counts)
