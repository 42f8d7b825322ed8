"""How many targets may be deleted, or be missing, before a split stops and asks."""

from dataclasses import dataclass

from remedis.core.errors import Failure
from remedis.core.text import count, show
from remedis.framework.context import PlanContext
from remedis.operations.data.split.journal import SplitJournal
from remedis.operations.data.split.source import Source

_FEW = 10


def is_mass_deletion(deleted: int, total: int) -> bool:
    """Return whether `deleted` is too big a share of `total` fields to be the application's normal deletions.

    That is over half and over 10, or over a tenth and over 5,000, or all of two or more.
    """
    return deleted > max(_FEW, total // 2) or deleted > max(5000, total // 10) or deleted >= total > 1


def many_are_gone(gone: int, total: int) -> bool:
    """Return whether more of `total` targets are gone than the application is likely to have deleted.

    That is over 1,000, or over half, or over a tenth and over 10. The source is their last copy, so the limit is low.
    """
    return gone > min(1000, max(_FEW, total // 10), total // 2)


@dataclass
class _Approval:
    """What is left of --prefer source in this run. It covers the source as the run found it, for one pass."""

    unused: bool
    measured: bool = False


class DeletionLimit:
    """Stops a pass before it deletes many targets, as it would after the source was deleted, expired or evicted."""

    def __init__(self, context: PlanContext, journal: SplitJournal, *, approved: bool) -> None:
        """Set up the limit. `approved` stands for --prefer source, which allows one pass of many deletions."""
        self._journal = journal
        self._approval = context.job.kept(_Approval, approved)

    def begin_pass(self, source: Source) -> None:
        """Note the source's length in the journal's state if it is the greatest yet. Deletions are judged against it.

        --prefer source resets it to the present length, once.
        Raise Failure if the source is gone and the journal still has fields.
        """
        about, approval = self._journal.about, self._approval
        if approval.unused and not approval.measured:
            about.most_fields = source.length
            approval.measured = True
        about.most_fields = max(about.most_fields, source.length)
        if not source.length:
            self.require(source, len(self._journal), 0)

    def end_pass(self, length: int) -> None:
        """Note the source's `length` if it is its greatest yet, and end the one-pass permission of --prefer source."""
        about = self._journal.about
        about.most_fields = max(about.most_fields, length)
        self._approval.unused = False

    def allows(self, deletions: int, length: int) -> bool:
        """Return whether this many targets may be deleted, now that the source has `length` fields.

        All that the source has lost since it was longest counts too, so the deletions of several passes add up.
        --prefer source allows a mass deletion for one pass, judged from the length that this run found.
        """
        most = self._journal.about.most_fields
        if not deletions:
            return True
        if most and (not length or is_mass_deletion(most - length, most)):
            return False
        return self._approval.unused or (length > 0 and not is_mass_deletion(deletions, most))

    def require(self, source: Source, deletions: int, length: int) -> None:
        """Raise Failure unless this many targets may be deleted, now that the source has `length` fields."""
        if self.allows(deletions, length):
            return
        state = f"has lost many fields, and has {length:,} now" if length else "is gone"
        raise Failure(
            f"{show(source.key)} {state}. Carrying that over would delete {count(deletions, 'target')}, "
            "so none is deleted. If the source was deleted, has expired or was evicted, the targets may be the "
            "last copy. To delete them all the same, run --phase copy with --prefer source."
        )

    def require_intact(self, source: Source) -> int:
        """Return the source's length now. Raise Failure if it has gone or lost many fields during this pass."""
        length = source.current_length()
        if source.length and (not length or is_mass_deletion(source.length - length, source.length)):
            raise Failure(
                f"{show(source.key)} went from {count(source.length, 'field')} to {length:,} during the pass, "
                "so no more targets are deleted. If that is right, run again with --prefer source."
            )
        return length
