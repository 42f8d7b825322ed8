"""The options and the plan of `top`."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, create_model, model_validator

from remedis.core.errors import TransientError
from remedis.core.options import Options, Period, Positive, as_typed
from remedis.core.results import Finding, Result, Table
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Pause, Step, Summary
from remedis.framework.operation import Behaviour, Impact, Operation
from remedis.framework.views import Layout, Redraw, Sheet
from remedis.operations.diagnose.top.board import Board, Look
from remedis.operations.diagnose.top.hot_keys import tracking_hot_keys
from remedis.toolkit.activity.attribution import Attribution
from remedis.toolkit.activity.counters import keep
from remedis.toolkit.activity.profile import Profile, watch_server

_KEEP_EVERY = 60  # seconds between the readings that --follow leaves for the timeline

if TYPE_CHECKING:
    _Window = Options
else:  # `for` is a keyword, so a class body cannot declare it
    _FOR = Field(as_typed("5s"), description="How long to watch; with --follow, how often to redraw.")
    _Window = create_model("_Window", __base__=Options, **{"for": (Period, _FOR)})


@dataclass
class TrackedWatch:
    """A watch with HOTKEYS. Starting that is a write, so it is a step."""

    profile: Profile | None = None
    fault: TransientError | None = None  # for the plan, which decides whether to wait for the server


class Top(Operation[TrackedWatch], _Window):
    """Show where the servers' time goes now: by command, family of keys and client.

    The servers measure each command's time. A short sample, taken in bursts, says whose time it is.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis top --limit cache --for 10s"

    follow: bool = Field(False, description="Redraw until stopped.")
    top: Positive = Field(5, description="How many rows of each table to show. --json has more.")

    @model_validator(mode="before")
    @classmethod
    def _as_python_spells_it(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Accept `for_` for the option `for`, which is a keyword in Python."""
        return {"for" if name == "for_" else name: value for name, value in given.items()}

    @property
    def seconds(self) -> float:
        """The value of --for, whose name is a keyword in Python."""
        return float(getattr(self, "for"))

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. It counts as endless even without --follow, so a stop is no failure."""
        # Only such jobs all start at once, and the shares are of one stretch of time on every server.
        return Behaviour(self.scope, self.impact, endless=True)

    def output_layout(self, check: bool) -> Layout:
        """Return OVERVIEW: each host shows only a failure, and the run ends with one screen on all servers."""
        return Layout.OVERVIEW

    def plan(self, context: PlanContext) -> Iterator[Step[TrackedWatch] | Event]:
        """Watch one server for --for, put the measurements on the shared board, and yield how busy it is.

        Its counters are stored for `timeline`. With --follow, repeat until stopped, yield each new screen,
        and wait for a server that stops answering.
        """
        board = context.run.shared(Board)
        name = context.host.name
        kept_at = 0.0
        while True:
            try:
                profile = yield from self._watch(context)
                look = Look.of(name, profile, Attribution(context.server, profile))
            except TransientError as fault:
                if not self.follow:
                    raise
                yield from self._wait_for_server(context, board, fault)
                continue
            board.add(look)
            yield Summary(f"{look.load:.0%} busy")
            if look.not_sampled:
                context.report(Finding("not-sampled", "info", name, look.not_sampled))
            if (reading := profile.after.reading).at - kept_at >= _KEEP_EVERY:
                kept_at = reading.at
                yield keep(context, reading)
            if not self.follow or context.run.check:
                return
            yield from self._redraw(board)

    def apply(self, work: TrackedWatch, context: ApplyContext) -> Iterator[Event]:
        """Watch the server with HOTKEYS tracking on, and leave the profile or the transient error in `work`.

        Yield only the progress of the watch. `plan` reports what was seen.
        """
        try:
            with tracking_hot_keys(context.server, self.seconds) as shares:
                work.profile = yield from watch_server(context.server, self.seconds, len(context.selected))
            work.profile.hot_keys = shares
        except TransientError as fault:
            work.fault = fault

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Sheet]:
        """Yield the tables and the sheet of all servers."""
        yield from (board := run.shared(Board)).tables()
        yield board.sheet(self.seconds, self.top)

    def _watch(self, context: PlanContext) -> Generator[Step[TrackedWatch] | Event, None, Profile]:
        """Watch the server for one period and return its profile. Where it has HOTKEYS, yield a step that uses it.

        Raise the TransientError that the step has met, if any.
        """
        tracked = TrackedWatch()
        if context.server.offers("hotkeys"):
            yield Step(tracked, idempotent=False)
        if tracked.fault:
            raise tracked.fault
        return tracked.profile or (yield from watch_server(context.server, self.seconds, len(context.selected)))

    def _wait_for_server(self, context: PlanContext, board: Board, fault: TransientError) -> Iterator[Event]:
        """Show on the board that the server does not answer, and try to reconnect at each --for until it does.

        `fault` is the error to show. Yield the pauses, and the new screens.
        """
        while True:
            board.lose(context.host.name, str(fault))
            yield from self._redraw(board)
            yield Pause(self.seconds, "")
            try:
                context.server.link.reconnect()
                return
            except TransientError as again:
                fault = again

    def _redraw(self, board: Board) -> Iterator[Event]:
        """Yield a new screen, if one is due."""
        if board.is_due(self.seconds):
            yield Redraw("watching", sheet=board.sheet(self.seconds, self.top))
