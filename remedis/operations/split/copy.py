"""The step that brings the targets up to date, once or until it is stopped."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from remedis.core.results import Finding
from remedis.core.text import count
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Pause, Progress
from remedis.framework.steps import Action
from remedis.operations.split.comparer import FieldState
from remedis.operations.split.limits import many_are_gone
from remedis.operations.split.migration import SplitRun
from remedis.operations.split.reconciler import Reconciler
from remedis.operations.split.source import SourceWatch
from remedis.operations.split.verification import gone_finding

POLL = 0.05  # seconds between two looks at the source
_PASS_ANYWAY = 60.0  # seconds; a write can fall between one WATCH and the next
_SAMPLE = 500  # targets


class SplitStep(Action):
    """A step of a split. It can be run again, from wherever it was cut off."""

    idempotent = True

    def __init__(self, split: SplitRun, effects: Sequence[Effect] = ()) -> None:
        self._split = split
        self._effects = effects
        self._reconciler: Reconciler | None = None  # it remembers unanswered writes from one try to the next
        self._reported: set[Finding] = set()
        self._first_pass_done = False

    def effects(self) -> Sequence[Effect]:
        return self._effects

    def reconciler(self, context: ApplyContext) -> Reconciler:
        self._reconciler = self._reconciler or Reconciler(self._split, context.keyspace)
        return self._reconciler

    def copy(self, context: ApplyContext, label: str = "copying", *, delete: bool = True) -> Iterator[Event]:
        """One pass over the source."""
        if not self._split.stages.retired:
            self._split.journal.enter("copying")
        self._split.journal.merge()
        gone = 0
        if not self._first_pass_done:
            gone = yield from self._count_if_many_gone()
        source, copy_gone = self._split.open_source(), gone > 0 and self._split.prefer == "source"
        for event in self.reconciler(context).run(source, label, copy_gone=copy_gone, delete=delete):
            if not isinstance(event, Finding) or event not in self._reported:
                yield event
            if isinstance(event, Finding) and len(self._reported) < 10_000:
                self._reported.add(event)
        self._first_pass_done = True
        if gone and not copy_gone:
            yield gone_finding(source, gone, "warning")

    def _count_if_many_gone(self) -> Generator[Progress, None, int]:
        """A pass trusts the journal for fields that have not changed, so the first one checks that trust."""
        if not self._split.journal.last_id:
            return 0
        if self._split.prefer != "source":
            names, gone = self._split.journal.sample(_SAMPLE), 0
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

    def run(self, context: ApplyContext) -> Iterator[Event]:
        return self.copy(context, delete=not self._split.stages.retired)


class FollowByScanning(SplitStep):
    """Copy, and make another pass whenever the source has been written."""

    def run(self, context: ApplyContext) -> Iterator[Event]:
        problems = self._split.comparer.problems
        with closing(SourceWatch(context.keyspace, self._split.key)) as watch:
            label = "copying"
            while True:
                started = time.monotonic()
                yield from self.copy(context, label)
                # A write just after the scan passed its field waits for the rest of this pass, and then the next.
                label = f"following, lag {format_duration(time.monotonic() - started)}"
                waiting = "in sync, lag 0s"
                if problems.total():
                    waiting += f", but for {count(problems.total(), 'field')}"
                while not watch.changed() and not problems["raced"] and time.monotonic() - started < _PASS_ANYWAY:
                    yield Pause(POLL, waiting)
