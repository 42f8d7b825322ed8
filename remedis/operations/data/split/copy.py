"""The step that brings the targets up to date, once or until it is stopped."""

from collections.abc import Generator, Iterator, Sequence

from remedis.core.results import Finding, Severity
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Progress
from remedis.framework.steps import Action
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.limits import many_are_gone
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.reconciler import Reconciler
from remedis.operations.data.split.survey import note_earlier_keys
from remedis.operations.data.split.verification import gone_finding

POLL = 0.05  # seconds between two looks at the source
_MOST_REMEMBERED = 10_000  # findings
_SAMPLE = 500  # targets


class SplitStep(Action):
    """A step of a split. It can be run again, from wherever it was cut off."""

    idempotent = True
    is_last_step = False  # whether the run ends with its pass
    _gone_severity: Severity = "warning"  # of the finding that many targets are gone

    def __init__(self, split: SplitRun, effects: Sequence[Effect] = ()) -> None:
        """Keep the split and `effects`, which are the changes that the plan shows for this step."""
        self._split = split
        self._effects = effects
        self._reconciler: Reconciler | None = None  # it remembers unanswered writes from one try to the next
        self._reported: set[Finding] = set()
        self._first_pass_done = False

    def effects(self) -> Sequence[Effect]:
        """Return the changes that the plan shows for this step, as they were given to the constructor."""
        return self._effects

    def reconciler(self, context: ApplyContext) -> Reconciler:
        """Return this step's Reconciler, and make it at the first call."""
        self._reconciler = self._reconciler or Reconciler(self._split, context.keyspace)
        return self._reconciler

    def copy(
        self, context: ApplyContext, label: str = "copying", *, delete: bool = True, look_at_all: bool = False
    ) -> Iterator[Event]:
        """Make one pass over the source, write the targets that differ, and yield the changes and the findings.

        Before the cutover, it first sets the journal's stage to "copying". The first pass of a split also records the
        keys that match --into already. If many targets are gone, say so, or with --prefer source copy them again.
        With `delete`, also delete the targets of fields that have left the source. With `look_at_all`, also read the
        targets of unchanged fields. `label` names the progress.
        """
        if not self._split.stages.retired:
            self._split.journal.enter("copying")
        self._split.journal.merge()
        yield from note_earlier_keys(self._split)
        gone = 0
        if not self._first_pass_done:
            gone = yield from self._count_if_many_gone()
        source = self._split.open_source()
        copy_gone = gone > 0 and self._split.prefer == "source"
        reconciler = self.reconciler(context)
        yield from self.once_each(
            reconciler.run(
                source,
                label,
                copy_gone=copy_gone,
                delete=delete,
                look_at_all=look_at_all,
                is_last_step=self.is_last_step,
            )
        )
        self._first_pass_done = True
        if gone and not copy_gone:
            yield gone_finding(source, gone, self._gone_severity)

    def once_each(self, events: Iterator[Event]) -> Iterator[Event]:
        """Pass the events on, without the findings that this step has already reported. Up to 10,000 are remembered."""
        for event in events:
            if not isinstance(event, Finding) or event not in self._reported:
                yield event
            if isinstance(event, Finding) and len(self._reported) < _MOST_REMEMBERED:
                self._reported.add(event)

    def _count_if_many_gone(self) -> Generator[Progress, None, int]:
        """Return the number of copied targets that no longer exist, or 0 if they are few or --prefer target is given.

        A pass does not read the targets of unchanged fields, so it would not notice that they are gone.
        Without --prefer source, a sample is looked at first, and all targets only if many of the sample are gone.
        It yields progress while it reads the targets.
        """
        if not self._split.journal.last_id:
            return 0
        if self._split.prefer != "source":
            names = self._split.journal.sample(_SAMPLE)
            gone = 0
            for state in self._split.comparer.look_up(
                self._split.open_source(), names, Progress("sampling the targets")
            ):
                if isinstance(state, Progress):
                    yield state
                elif isinstance(state, FieldState):
                    gone += state.is_gone
            if not many_are_gone(gone, len(names)):
                return 0
        verification = yield from self._split.verify(departed=False)
        return verification.counts["deleted_targets"] if verification.many_gone else 0


class CopyFields(SplitStep):
    """Carry over every field that differs. After the cutover, no target is deleted."""

    _gone_severity = "critical"

    def __init__(self, split: SplitRun, effects: Sequence[Effect] = (), *, is_last_step: bool = False) -> None:
        """Set up the step for one pass. `effects` are the changes that the plan shows for it.

        `is_last_step` says that the run ends after it, so a first copy may leave `SplitJournal.merge` to a later run.
        """
        super().__init__(split, effects)
        self.is_last_step = is_last_step

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Make one pass that brings the targets in line with the source, and yield the changes and the findings.

        In a dual-write split, --prefer source or an earlier rollback first makes the source the truth again.
        """
        take_back_the_lead(self._split)
        return self.copy(
            context, delete=not self._split.stages.retired, look_at_all=self._split.comparer.lead == "source"
        )


def takes_back_the_lead(split: SplitRun) -> bool:
    """Return whether a copy makes the source the truth again, in a dual-write split before its cutover.

    It does with --prefer source, and after a rollback.
    """
    about = split.journal.about
    return about.dual_write and not split.stages.retired and (split.prefer == "source" or about.stage == "rolled-back")


def take_back_the_lead(split: SplitRun) -> None:
    """Record in the journal that the source, not the targets, is the truth again in a dual-write split.

    It does so only before the cutover, and only with --prefer source or after a rollback.
    """
    if takes_back_the_lead(split):
        split.journal.marks.set("lead", "source")
